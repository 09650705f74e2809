"""What an image is found to need, when a reading or an answer is missing or another program is in the way."""

import asyncio

import pytest

from gpu_scaler.service.turns import Turn
from gpu_scaler.tenants.asking import Sight
from gpu_scaler.tenants.comfyui import ComfyUI as Client
from rig.card import GIB, MIB
from rig.programs import ComfyUI, Game


@pytest.fixture
async def drawing(start):
    """Gives the generator, and a function that draws 2 GiB and says what the filter then takes an image to need."""
    ollama, service = await start(total=24 * GIB)
    with ComfyUI(ollama.card) as generator:
        client = Client(service.runtime.http, generator.url, "")

        async def needed():
            async def draw():
                generator.memory.hold(2 * GIB)
                await asyncio.sleep(0.5)
                return ["an image"]

            await Turn(client, service.valves, [service.server]).draw(draw)
            return pytest.approx((await service.ledger()).tenants[f"{client.key} "].need_bytes, abs=100 * MIB)

        yield generator, client, needed


async def test_weights_that_were_kept_still_count(drawing):
    *_, needed = drawing
    assert [await needed() for _ in range(3)] == [2 * GIB] * 3


async def test_a_generator_that_stops_answering_is_measured_by_the_sensor(drawing, monkeypatch):
    _, client, needed = drawing
    answers = [await client.holdings()]

    async def only_once():
        if not answers:
            raise TimeoutError
        return answers.pop()

    monkeypatch.setattr(client, "holdings", only_once)
    assert await needed() == 2 * GIB


async def test_a_game_that_took_its_place_is_not_counted(drawing):
    generator, _, needed = drawing
    await needed()
    generator.memory.hold(0)
    Game(generator.memory.card).hold(2 * GIB)
    assert await needed() == 2 * GIB


def test_a_sensors_cards_are_never_compared_with_the_generators_one():
    at_start, blind = Sight((48 * GIB, 24 * GIB), 0, 0), Sight((None, 16 * GIB), 0, 0)
    assert blind.gain_since(at_start) == -8 * GIB and blind.gain_since(Sight((48 * GIB, None), 0, 0)) is None
