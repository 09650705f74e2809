from functools import partial

import pytest

from rig.card import GIB, MIB, Card
from rig.scripted import LATER, ScriptedOllama
from rig.serve import Serve
from rig.wine import WindowsServe


@pytest.fixture
def card(real_stack, tmp_path):
    card = Card(tmp_path / "card", 4 * GIB)
    card.set(runtime=300 * MIB, scratch=32 * MIB)
    return card


@pytest.fixture
def scripted(card):
    with ScriptedOllama(card, version=LATER) as server:
        yield server


@pytest.fixture(scope="session", params=["here", pytest.param("under Wine", marks=pytest.mark.wine)])
def kind_of_serve(request):
    return Serve if request.param == "here" else partial(WindowsServe, request.getfixturevalue("wine"))


@pytest.fixture
def serve(kind_of_serve, scripted, tmp_path):
    with kind_of_serve(tmp_path / "home", scripted.url, scripted.card, cooldown_seconds=1) as server:
        yield server
