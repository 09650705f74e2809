"""A request's whole course against the scripted Ollama, with no Open WebUI: placing, retrying and giving up."""

import asyncio
import gc
import weakref

import pytest

from gpu_scaler.service.placer import Origin
from rig.card import GIB, MIB
from rig.scripted import LATER, MODEL, NO_RAM, OUT_OF_MEMORY, Fault, counted
from rig.service import until

ASK, ANSWER = "count 1000 1020", counted(1000, 1020)
both_generations = pytest.mark.parametrize("version", ["0.24.0", LATER])


def counts_sent(ollama):
    return [chat["options"].get("num_gpu") for chat in ollama.chats]


@both_generations
async def test_quiet_then_squeezed_then_free(start, version):
    ollama, service = await start("llama-8b", version=version, cooldown_seconds=0)
    assert [(await service.ask()).statuses for _ in range(2)] == [[], []]
    ollama.card.fill()
    (status,) = (await service.ask()).statuses
    assert f"GPU memory is 100% full: running {ollama.loaded.layers} of 33 layers on the GPU, about " in status
    assert 2 < float(status.partition("about ")[2].split()[0]) < 4 and ollama.card.used <= 0.9 * 8 * GIB
    ollama.card.set(other=0)
    assert (await service.ask()).statuses == ["GPU memory is free again: running all 33 layers on the GPU"]
    assert (len(ollama.loads), len(ollama.chats)) == (3, 4)


@both_generations
@pytest.mark.parametrize("sensor", ["nvidia", None])
@pytest.mark.parametrize("fault", [Fault(), Fault(tokens=7), Fault("", 12)], ids=["at once", "in mid-word", "dropped"])
async def test_a_failed_reply_goes_on_exactly(start, version, sensor, fault):
    ollama, service = await start(version=version, sensor=sensor)
    ollama.faults = [fault]
    answer = await service.ask(ASK)
    assert (answer.text, answer.whole, len(ollama.chats)) == (ANSWER, True, 2)
    assert not await service.leases()


@both_generations
async def test_when_nothing_works_the_text_so_far_and_the_cause_are_kept(start, version):
    ollama, service = await start(version=version)
    ollama.faults = [Fault(tokens=7), *[Fault()] * 3]
    answer = await service.ask(ASK)
    assert (answer.text, answer.error, counts_sent(ollama)) == ("1000 1001 1002", OUT_OF_MEMORY, [None, None, 10, 0])
    assert (await service.ask()).whole and ollama.loads[-1] == -1


async def test_with_no_retries_the_error_is_passed_on(start):
    ollama, service = await start(max_retries=0)
    ollama.faults = [Fault()]
    assert ((await service.ask()).error, len(ollama.chats)) == (OUT_OF_MEMORY, 1)


async def test_two_answers_are_not_spliced(start):
    ollama, service = await start(version="0.24.0")
    ollama.faults, ollama.restarts_with = [Fault(tokens=21)], "and now something else"
    answer = await service.ask(ASK)
    assert answer.text == counted(1000, 1009)
    assert OUT_OF_MEMORY in answer.error and "cannot continue" in answer.error


async def test_a_lack_of_system_memory_is_explained_and_not_retried(start):
    ollama, service = await start(total=2 * GIB, version="0.24.0")
    ollama.card.set(other=0)
    ollama.faults = [Fault(NO_RAM)]
    error = (await service.ask(num_ctx=131072)).error
    assert error.startswith(NO_RAM)
    assert "4.0 GiB for a 131072-token context" in error and "a context (num_ctx) of" in error
    assert len(ollama.chats) == 1


@both_generations
async def test_requests_that_fail_together_take_one_step(start, version):
    ollama, service = await start("llama-8b", version=version)
    await service.ask()
    ollama.token_seconds = 0.01
    asking = asyncio.gather(*(service.ask(ASK, conversation=str(number)) for number in range(5)))
    await until(lambda: ollama.open_streams == 5)
    ollama.card.fill()
    assert [answer.text for answer in await asking] == [ANSWER] * 5
    assert len(ollama.loads) == 2 and len((await service.state()).notes) == 1


async def test_a_lesson_is_stored_with_its_conversation_and_spares_it_the_next_failure(start):
    ollama, service = await start("llama-8b", version="0.24.0", conversation_idle_seconds=0, cooldown_seconds=0)
    ollama.faults = [Fault(), Fault()]
    for conversation in ("hard", "easy", "hard"):
        assert (await service.ask(conversation=conversation)).whole
    assert counts_sent(ollama) == [None, None, 23, None, 23]


@both_generations
async def test_a_least_share_turns_a_crawl_into_a_message(start, version):
    ollama, service = await start(version=version, min_gpu_percent=50)
    ollama.card.fill(leave=600 * MIB)
    assert (await service.ask()).error.startswith("The GPU is busy: only 0 of this model's 17 layers fit")
    assert not ollama.chats
    ollama.card.set(other=0)
    assert (await service.ask()).whole


@both_generations
async def test_observing_changes_nothing(start, version, caplog):
    caplog.set_level("INFO", "gpu_scaler")
    ollama, service = await start(version=version, observe_only=True, grow_context=True, pinned_models="pin")
    ollama.add("pin", "bert-large")
    await service.ask()
    ollama.card.fill(leave=40 * MIB)
    ollama.faults = [None, Fault()]
    assert (await service.ask()).statuses == []
    assert (await service.ask()).error == OUT_OF_MEMORY
    assert ollama.loads == [-1] and [chat["options"] for chat in ollama.chats] == [{}] * 3
    (line,) = caplog.messages
    assert "Observed only. GPU memory is 100% full: running" in line


async def test_the_context_grows_when_ollama_refuses_a_prompt(start):
    ollama, service = await start("llama-8b", 7 * GIB, version="0.24.0", grow_context=True)
    ollama.faults = [Fault("the prompt exceeds the context length")]
    assert (await service.ask()).whole
    first, second = (chat["options"]["num_ctx"] for chat in ollama.chats)
    assert second == 2 * first and ollama.chats[0]["truncate"] is False


async def test_a_long_chat_gets_a_longer_context_and_keeps_it(start):
    ollama, service = await start("llama-8b", 7 * GIB, version="0.24.0", grow_context=True)
    for text in ("Hi", "many words " * 4000, "Hi"):
        assert (await service.ask(text)).whole
    first, second, third = (chat["options"]["num_ctx"] for chat in ollama.chats)
    assert first < second == third == 16384 and len(ollama.loads) == 2


async def test_a_model_gets_more_layers_than_ollama_would_place_if_the_admin_asks(start):
    ollama, service = await start("llama-8b", version="0.24.0", cooldown_seconds=0, seek_more_layers=True)
    ollama.card.set(other=0)
    for _ in range(3):
        await service.ask(num_ctx=32768)
    assert ollama.loads == [25] and ollama.card.used < 0.9 * 8 * GIB


async def test_waiting_requests_go_on_once_the_loading_one_is_stopped(start):
    ollama, service = await start()
    ollama.load_seconds = 60
    stopped = asyncio.create_task(service.ask())
    await until(lambda: ollama.loads)
    ollama.load_seconds = 0
    waiting = asyncio.gather(*(service.ask(conversation=name, num_ctx=8192) for name in "ab"))
    await service.until_leases(3)
    stopped.cancel()
    assert all(answer.whole for answer in await asyncio.wait_for(waiting, 30))
    assert len(ollama.loads) == 2


@both_generations
async def test_two_models_that_load_together_keep_to_a_strict_limit(start, version):
    ollama, service = await start("llama-8b", 12 * GIB, version=version, scaling_start=50, tolerance=0)
    ollama.add("other", "llama-8b")
    ollama.load_seconds, ollama.token_seconds = 0.3, 0.02
    answers = await asyncio.gather(service.ask(ASK), service.ask(ASK, model="other"))
    assert all(answer.whole for answer in answers) and ollama.card.used <= 6 * GIB


async def test_a_second_worker_raises_by_what_the_first_has_sampled(start):
    ollama, first = await start("llama-8b", cooldown_seconds=1)
    ollama.card.fill(leave=4 * GIB)
    await first.ask()
    await asyncio.sleep(1)
    ollama.card.set(other=0)
    async with first.another_worker() as second:
        assert (await second.ask()).statuses == []
    await asyncio.sleep(1.1)
    async with first.another_worker() as third:
        assert (await third.ask()).statuses == ["GPU memory is free again: running all 33 layers on the GPU"]


@both_generations
@pytest.mark.parametrize("sensor", ["nvidia", None])
async def test_a_proxy_that_drops_the_connection_costs_no_layers(start, version, sensor):
    ollama, service = await start(version=version, sensor=sensor)
    ollama.faults = [Fault("", 7, spares_runner=True)] * 2
    answer = await service.ask(ASK)
    assert (answer.text, answer.statuses, ollama.loads) == (ANSWER, [], [-1])
    assert not (await service.state()).models[MODEL].demands


@pytest.mark.parametrize(("kills", "is_whole"), [(1, True), (2, False)])
async def test_a_load_that_is_killed_is_tried_once_more_as_it_was(start, kills, is_whole):
    ollama, service = await start()
    ollama.faults = [Fault("llama-server process has terminated: signal: killed")] * kills
    assert ((await service.ask()).whole, counts_sent(ollama)) == (is_whole, [None, None])


async def test_a_message_that_always_crashes_on_a_roomy_card_is_tried_twice(start):
    ollama, service = await start()
    ollama.faults = [Fault(crash := "llama runner process has terminated: GGML_ASSERT failed")] * 2
    assert ((await service.ask()).error, counts_sent(ollama)) == (crash, [None, None])
    assert (await service.ask()).statuses == []


async def test_lowered_models_are_unloaded_when_the_filter_leaves(start):
    ollama, service = await start("llama-8b")
    await service.ask()
    await service.runtime.watcher.leave()
    ollama.card.fill()
    await service.ask()
    assert ollama.runners and len(ollama.loads) == 2
    await service.runtime.watcher.leave()
    assert not ollama.runners


@both_generations
@pytest.mark.parametrize("sensor", ["nvidia", None])
@pytest.mark.parametrize("text", ["<html>Bad Gateway</html>", "upstream closed"])
async def test_a_proxys_single_502_is_retried_and_moves_no_layer(start, version, sensor, text):
    ollama, service = await start(version=version, sensor=sensor)
    ollama.faults = [Fault(text, status=502)]
    answer = await service.ask(ASK)
    assert (answer.text, answer.statuses, ollama.loads) == (ANSWER, [], [-1])


async def test_a_job_is_let_go_although_its_status_lines_go_to_what_holds_it(start):
    _, service = await start()

    class Call:
        async def tell(self, line):
            pass

    call = Call()
    origin = Origin(conversation="chat", tell=call.tell)
    call.job = service.runtime.job(service.valves, service.server, {"model": MODEL, "messages": []}, origin)
    job = weakref.ref(call.job)
    del call, origin
    gc.collect()
    assert job() is None
