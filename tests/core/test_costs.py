"""What the cost model learns from replies."""

import pytest

from gpu_scaler.core.planner.costs import Costs
from gpu_scaler.core.steps.events import Finished, FirstToken, Timing
from gpu_scaler.core.steps.measure import measure
from rig.card import GIB
from rig.world import World


def reply(world, token_seconds, is_seen=True):
    placement = world.send(world.admit())
    if is_seen:
        world.play(FirstToken(world.request(), placement, measure(world.view(), placement)))
    world.play(Finished(world.request(), placement, Timing(0.1, 100 * token_seconds, 100, 10)))


def foreseen_token_seconds(world, layers):
    view = world.view(prompt_tokens=60)
    return Costs(view, view.sizing(view.request.options)).token_seconds(layers, layers)


@pytest.mark.parametrize(("total", "token_seconds"), [(8 * GIB, 0.005), (8 * GIB, 0.05), (4 * GIB, 0.4)])
def test_one_reply_teaches_what_its_placement_takes(total, token_seconds):
    world = World(total=total)
    reply(world, token_seconds)
    assert foreseen_token_seconds(world, world.layers) == pytest.approx(token_seconds, rel=0.01)


def test_a_load_that_was_gone_before_it_could_be_seen_teaches_no_speed():
    world = World(total=4 * GIB)
    before = foreseen_token_seconds(world, 0)
    reply(world, 0.001, is_seen=False)
    assert foreseen_token_seconds(world, 0) == before
