"""Never slow without a word: what users and the log are told, against the scripted Ollama."""

import re

import pytest

from gpu_scaler.faults import recent_faults
from rig.card import GIB, MIB
from rig.scripted import LATER, MODEL, Fault

both_generations = pytest.mark.parametrize("version", ["0.24.0", LATER])


@both_generations
@pytest.mark.parametrize("sensor", ["nvidia", None])
@pytest.mark.parametrize("leave_mib", [2500, 300], ids=["a few layers", "none"])
async def test_each_conversation_that_a_game_slows_is_told_once(start, version, sensor, leave_mib, caplog):
    caplog.set_level("INFO", "gpu_scaler")
    ollama, service = await start("llama-8b", version=version, sensor=sensor)
    ollama.card.fill(leave=leave_mib * MIB)
    said = [(await service.ask(conversation=name)).statuses for name in "aabab"]
    assert list(map(len, said)) == [1, 0, 1, 0, 0] and said[0] == said[2]
    (line,), layers = said[0], ollama.loaded.layers
    assert ("Other programs hold" if sensor else "Ollama found too little") in line
    assert (f"running {layers} of 33 layers" if layers else "running on the CPU") in line
    assert [message.endswith(line) for message in caplog.messages] == [True]


@pytest.mark.parametrize("earlier_model", [None, MODEL, "small:latest"])
async def test_with_no_sensor_other_programs_are_blamed_only_once_a_gpu_has_been_seen(start, earlier_model):
    ollama, service = await start("llama-8b", sensor=None)
    ollama.add("small", "llama-1b")
    if earlier_model:
        await service.ask(model=earlier_model, conversation="earlier")
        ollama.crash()
    ollama.card.fill(leave=300 * MIB)
    (line,) = (await service.ask()).statuses
    assert ("or no GPU" in line, "other programs" in line) == (not earlier_model, bool(earlier_model))


async def test_each_slowed_conversation_hears_of_the_return_and_no_other(start):
    ollama, service = await start("llama-8b", cooldown_seconds=0)
    ollama.card.fill(leave=3 * GIB)
    for name in "ab":
        await service.ask(conversation=name)
    ollama.card.set(other=0)
    said = [(await service.ask(conversation=name)).statuses for name in "abcab"]
    assert [len(lines) for lines in said] == [1, 1, 0, 0, 0] and "all 33 layers" in said[1][0]


async def test_a_later_conversation_is_not_told_of_a_card_that_is_no_longer_full(start):
    ollama, service = await start("llama-8b")
    await service.ask()
    ollama.card.fill()
    await service.ask()
    ollama.card.set(other=0)
    assert "GPU memory was short a moment ago" in (await service.ask(conversation="later")).statuses[0]


async def test_a_low_count_is_news_to_all_but_the_one_who_set_it(start):
    _, service = await start()
    assert (await service.ask(num_gpu=5)).statuses == []
    assert "Another chat set num_gpu: running 5 of" in (await service.ask(conversation="other")).statuses[0]


@both_generations
@pytest.mark.parametrize("count", [{}, {"num_gpu": 99}], ids=["own fit", "with num_gpu"])
@pytest.mark.parametrize("other_mib", [300, 700])
async def test_advice_on_the_context_names_it_and_is_true(start, version, count, other_mib):
    ollama, service = await start("llama-8b", version=version)
    ollama.card.set(other=other_mib * MIB)
    for conversation in "ab":
        (line,) = (await service.ask(conversation=conversation, num_ctx=65536, **count)).statuses
        assert "The context takes 8.0 GiB: running" in line and "num_gpu" not in line
    advised = int(re.search(r"^Use a context \(num_ctx\) of (\d+)", line)[1])
    await service.ask(num_ctx=advised, **count)
    assert ollama.loaded.layers == 33


async def test_a_lost_connection_is_explained_with_no_dump_of_its_exception(start):
    ollama, service = await start()
    ollama.faults = [Fault("", 7, spares_runner=True)] + [Fault("", spares_runner=True)] * 3
    error = (await service.ask("count 1000 1020")).error
    assert error.startswith("The connection to Ollama was lost. Check that Ollama is running")
    assert error.endswith("ask again.")


async def test_without_a_sensor_the_report_has_the_size_and_what_was_decided_by_it(start):
    _, service = await start("llama-8b", sensor=None, vram_size="8GB", scaling_start=50, tolerance=0)
    await service.ask()
    report = await service.report()
    assert "the size of 8.0 GiB" in report and "Keeping GPU memory under 50%: running" in report


async def test_a_fault_leaves_the_report_once_it_is_mended(start):
    ollama, service = await start()
    recent_faults.clear()
    total = ollama.card.folder / "gpu0.total"
    total.rename(hidden := total.with_name("hidden"))
    await service.server.machine.look(service.server)
    assert [subject[:15] for subject in recent_faults] == ["no reading from"]
    hidden.rename(total)
    await service.ask()
    assert not recent_faults


@both_generations
async def test_with_a_huge_context_and_a_game_both_are_named(start, version):
    ollama, service = await start("llama-8b", version=version, cooldown_seconds=0)
    ollama.card.fill(leave=3 * GIB)
    (line,) = (await service.ask(num_ctx=65536)).statuses
    assert (
        "The context takes 8.0 GiB, and other programs hold 5.0 GiB" in line and "until other programs let go" in line
    )
    ollama.card.set(other=300 * MIB)
    await service.ask(num_ctx=int(re.match(r"Use a context \(num_ctx\) of (\d+)", line)[1]))
    assert ollama.loaded.layers == 33


@both_generations
@pytest.mark.parametrize("sensor", ["nvidia", None])
@pytest.mark.parametrize("leave_mib", [3000, 5200])
async def test_a_high_count_beside_a_game_is_put_down_to_the_game(start, version, sensor, leave_mib):
    ollama, service = await start("llama-8b", version=version, sensor=sensor)
    ollama.card.fill(leave=leave_mib * MIB)
    line = (await service.ask(num_gpu=256)).statuses[-1]
    assert line.startswith("Slower until other programs let go" if sensor else "Close other programs")


async def test_a_user_is_told_when_a_release_ends(start):
    _, service = await start()
    await service.order("release 1h30m")
    assert (await service.ask()).statuses[0].startswith("Slower for the next 90 min. GPU memory is set aside")
