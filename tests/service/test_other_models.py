"""Idle models and pins, against the scripted Ollama."""

import asyncio

import pytest

from rig.card import GIB, MIB
from rig.scripted import LATER, MODEL
from rig.service import until

pytestmark = pytest.mark.parametrize("version", ["0.24.0", LATER])
PIN, OTHER = "pin:latest", "other:latest"
DAY = 86400


async def test_an_idle_model_goes_before_layers_do(start, version):
    ollama, service = await start(version=version)
    ollama.add("other", "llama-1b")
    await service.ask(model=OTHER)
    await service.ask()
    ollama.card.fill(leave=100 * MIB)
    assert (await service.ask()).whole
    assert (list(ollama.runners), ollama.loads) == ([MODEL], [-1, -1])


async def test_unloading_can_be_turned_off(start, version):
    ollama, service = await start(version=version, unload_idle_models=False)
    ollama.add("other", "llama-1b")
    await service.ask(model=OTHER)
    await service.ask()
    ollama.card.fill(leave=100 * MIB)
    await service.ask()
    assert not any("unloading" in note.text for note in (await service.state()).notes)
    assert ollama.loaded.layers < 17


async def test_a_pin_is_loaded_before_the_chat_and_kept_for_a_day(start, version):
    ollama, service = await start(version=version, pinned_models="pin")
    ollama.add("pin", "bert-large")
    for _ in range(2):
        await service.ask()
    assert (list(ollama.runners), len(ollama.loads)) == ([PIN, MODEL], 2)
    assert (ollama.runners[PIN].kept_seconds, ollama.runners[MODEL].kept_seconds) == (DAY, 300)
    assert not await service.leases()


async def test_room_is_left_for_a_pin(start, version):
    ollama, service = await start("llama-8b", 6 * GIB, version=version, pinned_models="pin")
    ollama.add("pin", "bert-large")
    await service.ask()
    assert list(ollama.runners) == [PIN, MODEL] and 0 < ollama.loaded.layers < 33


async def test_a_pin_outlasts_models_that_ollama_keeps_for_ever(start, version):
    ollama, service = await start(version=version, pinned_models="pin")
    ollama.add("pin", "bert-large")
    ollama.keep_alive = -1
    await service.ask()
    assert ollama.runners[PIN].kept_seconds > ollama.runners[MODEL].kept_seconds > 10_000 * DAY
    assert len(ollama.loads) == 2


async def test_pins_that_do_not_fit_together_are_named(start, version):
    ollama, service = await start(version=version, pinned_models="pin, other")
    ollama.add("pin", "llama-8b")
    ollama.add("other", "llama-8b")
    answer = await service.ask()
    assert answer.whole and answer.statuses[0].startswith(f"The pinned models do not fit together: {OTHER} needs")
    assert PIN in ollama.runners


async def test_without_a_sensor_a_pin_and_a_model_do_not_push_each_other_out_for_ever(start, version):
    ollama, service = await start("llama-8b", version=version, sensor=None, pinned_models="pin")
    ollama.add("pin", "llama-8b")
    said = [status for _ in range(3) for status in (await service.ask()).statuses]
    assert len(ollama.loads) == 2 and len(said) == 1 and "does not fit beside" in said[0]


async def test_a_pin_that_the_server_lacks_is_passed_over(start, version):
    ollama, service = await start(version=version, pinned_models="absent")
    answer = await service.ask()
    assert (answer.whole, answer.statuses, ollama.loads) == (True, [], [-1])


async def test_a_small_pin_ends_up_beside_a_mixture_of_experts(start, version):
    ollama, service = await start("qwen3-30b-a3b", 12 * GIB, version=version, pinned_models="pin")
    ollama.add("pin", "nomic-embed")
    assert (await service.ask()).whole
    assert set(ollama.runners) == {PIN, MODEL}
    assert ollama.runners[MODEL].loaded.experts_in_ram == (version == LATER)


async def test_requests_that_come_together_both_wait_for_a_pin(start, version):
    ollama, service = await start("llama-8b", 6 * GIB, version=version, pinned_models="pin")
    ollama.add("pin", "bert-large")
    ollama.load_seconds = 0.2
    answers = await asyncio.gather(service.ask(), service.ask(conversation="its title"))
    assert all(answer.whole for answer in answers)
    assert (list(ollama.runners), len(ollama.loads)) == ([PIN, MODEL], 2)


async def test_a_pin_is_loaded_by_the_next_request_if_the_first_is_stopped(start, version):
    ollama, service = await start(version=version, pinned_models="pin")
    ollama.add("pin", "bert-large")
    ollama.load_seconds = 60
    stopped = asyncio.create_task(service.ask())
    await until(lambda: ollama.loads)
    ollama.load_seconds = 0
    stopped.cancel()
    assert (await service.ask()).whole and PIN in ollama.runners
