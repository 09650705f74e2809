"""Resident models, the context and learning, with full-size hollow models on real Ollama."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest

from rig import hollow
from rig.card import GIB, MIB, Card
from rig.marks import slow
from rig.page import Page
from rig.process import wait_for
from rig.shapes import SHAPES

SMALL = replace(SHAPES["llama-1b"], vocab=8192, blocks=8)


@pytest.fixture
def by_engine(ollama):
    """From 0.30 on, Ollama leaves more of a card free and evicts by another rule, so a situation needs other sizes."""
    return lambda older, later: later if ollama.runs_llama_server else older


def install_small(hollow_models, *names):
    for name in names:
        hollow.install(name, hollow_models, SMALL)


def say(page, model, text="Hi", **params):
    reply = page.chat(f"{model}:latest", **hollow.SHORT_REPLY, **params).ask(text)
    assert reply.whole, reply.error
    return reply


def wholly_on_gpu(server):
    return {name.removesuffix(":latest") for name, row in server.resident().items() if row["size"] == row["size_vram"]}


def test_the_least_recently_used_model_goes_and_the_pinned_one_stays(
    hollow_ollama, hollow_models, webui, page, by_engine
):
    install_small(hollow_models, "a", "b", "c")
    server = hollow_ollama("bert-large", OLLAMA_MAX_LOADED_MODELS=8, total=by_engine(2200, 1800) * MIB)
    webui.set_valves(pinned_models=" BERT-large ")
    for model in "aba":
        say(page, model)
    assert wholly_on_gpu(server) == {"bert-large", "a", "b"}
    say(page, "c")
    assert wholly_on_gpu(server) == {"bert-large", "a", "c"}

    server.mark()
    for _ in range(3):
        assert server.http.post("/api/embed", json={"model": "bert-large", "input": "ok"}).is_success
        say(page, "c")
    assert server.loads == []

    server.card.fill(leave=20 * MIB)
    say(page, "c")
    assert (wholly_on_gpu(server), server.loads) == ({"bert-large", "c"}, [])


def test_room_is_left_for_a_pinned_model(hollow_ollama, hollow_models, webui, page, by_engine):
    install_small(hollow_models, "a")
    server = hollow_ollama("bert-large", total=by_engine(1350, 1800) * MIB)
    webui.set_valves(pinned_models="bert-large", flexible_context=False)
    say(page, "a", num_ctx=by_engine(4096, 65536))
    assert set(server.resident()) == {"bert-large:latest", "a:latest"}
    assert 0 < server.layers < 9


@pytest.mark.slow
def test_without_a_sensor_a_pin_and_a_model_do_not_push_each_other_out_for_ever(
    hollow_ollama, hollow_models, webui, page, by_engine
):
    install_small(hollow_models, "a")
    server = hollow_ollama("bert-large", total=1350 * MIB, OLLAMA_CONTEXT_LENGTH=by_engine(4096, 65536))
    webui.set_valves(pinned_models="bert-large", gpu_sources=f"{server.url} = none", flexible_context=False)
    say(page, "a")
    server.mark()
    said = [status for _ in range(2) for status in say(page, "a").statuses]
    assert server.loads == [] and "does not fit beside" in said[0]


def test_pins_that_do_not_fit_together_are_named(hollow_ollama, hollow_models, webui, page, by_engine):
    install_small(hollow_models, "a", "b", "c")
    context = by_engine(4096, 65536)
    server = hollow_ollama(total=1500 * MIB, OLLAMA_CONTEXT_LENGTH=context)
    webui.set_valves(pinned_models="a, b", default_context=context)
    assert say(page, "c").statuses[0].startswith("The pinned models do not fit together: b:latest needs")
    assert "a:latest" in server.resident()


@pytest.mark.slow
def test_unloading_can_be_turned_off(hollow_ollama, hollow_models, webui, page):
    install_small(hollow_models, "a", "b")
    server = hollow_ollama(total=4 * GIB)
    webui.set_valves(unload_idle_models=False)
    for model in "ab":
        say(page, model)
    server.card.fill(leave=20 * MIB)
    say(page, "b")
    assert not any("unloading" in line for line in webui.said())
    assert server.layers < 9


@pytest.mark.slow
def test_the_context_starts_short_and_grows_before_a_prompt_is_cut(hollow_ollama, hollow_models, webui):
    install_small(hollow_models, "a")
    server = hollow_ollama(OLLAMA_CONTEXT_LENGTH=32768, total=1500 * MIB)
    with Page(webui) as page:
        advice = say(page, "a").statuses
        assert not wholly_on_gpu(server)
        assert "The context takes 512 MiB" in advice[0] and "a context (num_ctx) of" in advice[0]
        webui.set_valves(grow_context=True)
        server.mark()
        chat, counts, contexts = page.chat("a:latest", **hollow.SHORT_REPLY), [], []
        # This vocabulary has a token for each letter, far more than the filter first guesses.
        for words in (1, 400, 400, 400, 400):
            counts.append(chat.ask("many words " * words).usage["input_tokens"])
            contexts.append(server.resident()["a:latest"]["context_length"])
            assert words > 1 or wholly_on_gpu(server) == {"a"}
        assert all(later - earlier >= 4400 for earlier, later in pairwise(counts))
        assert contexts == sorted(contexts) and contexts[-1] == 32768
        assert len(server.loads) == len(set(contexts))

        server.unload()
        webui.admin.install(webui.admin.installed()["content"] + "\n# A new Filter, with only the store to go by.")
        webui.set_valves(grow_context=True, conversation_idle_seconds=0)
        assert chat.ask("Hi").usage["input_tokens"] > counts[-1]
        say(page, "a", num_ctx=2048)
        assert server.resident()["a:latest"]["context_length"] == 2048


@pytest.mark.slow
def test_a_model_that_ollama_placed_too_cautiously_is_raised(hollow_ollama, webui, page, by_engine):
    server = hollow_ollama("llama-8b", total=8 * GIB)
    server.card.set(runtime=300 * MIB)
    webui.set_valves(cooldown_seconds=0, seek_more_layers=True, flexible_context=False)
    say(page, "llama-8b", num_ctx=32768)
    # Before 0.30, Ollama itself would place 20.
    assert server.layers == by_engine(25, 27)
    say(page, "llama-8b", num_ctx=32768)
    assert server.loads == by_engine([25], [-1])
    assert server.card.used < by_engine(0.9, 0.92) * 8 * GIB


@pytest.mark.parametrize(
    ("settings", "learned"),
    [
        ({"OLLAMA_NUM_PARALLEL": 4}, [None, "f16", 4]),
        slow({"OLLAMA_FLASH_ATTENTION": 0}, [False, "f16", 1]),
        slow({"OLLAMA_FLASH_ATTENTION": 1, "OLLAMA_KV_CACHE_TYPE": "q4_0"}, [True, "q4_0", 1]),
    ],
)
def test_wrong_server_valves_mend_themselves(hollow_ollama, hollow_models, webui, page, settings, learned):
    install_small(hollow_models, "a")
    server = hollow_ollama(total=8 * GIB, **settings)
    server.card.set(runtime=350 * MIB, scratch=32 * MIB)
    say(page, "a", num_ctx=16384)
    state = webui.state_of(server)
    *hidden, _, overhead, _ = state["models"]["a:latest"]["calibration"].values()
    assert (hidden, overhead) == (learned, pytest.approx(350 * MIB, abs=10 * MIB))
    server.card.fill(leave=100 * MIB)
    say(page, "a", num_ctx=16384)
    assert server.card.used <= 0.9 * 8 * GIB or not server.layers
    assert (len(server.loads), server.crashes) == (2, 0)


def test_two_cards_are_each_kept_under_the_limit(ollama, hollow_ollama, hollow_models, webui, page, by_engine):
    cards = [ollama.card, Card(ollama.card.folder, by_engine(1700, 2300) * MIB, index=1)]
    try:
        server = hollow_ollama("qwen3-1.7b", total=by_engine(2048, 2300) * MIB)
        say(page, "qwen3-1.7b", num_ctx=8192)
        assert server.layers == 29 and all(card.held for card in cards)
        for card in cards:
            card.set(scratch=16 * MIB)
        cards[1].fill()
        say(page, "qwen3-1.7b", num_ctx=8192)
        assert all(card.used <= 0.9 * card.get("total") for card in cards)
        assert (len(server.loads), server.crashes) == (2, 0) and server.layers >= 20
    finally:
        (ollama.card.folder / "gpu1.total").unlink()


@pytest.mark.parametrize("first", ["pin", "a"])
@pytest.mark.slow
def test_a_pin_is_evicted_last_where_ollama_keeps_models_for_ever(hollow_ollama, hollow_models, webui, page, first):
    install_small(hollow_models, "a", "b", "c", "pin")
    server = hollow_ollama(total=8 * GIB, OLLAMA_KEEP_ALIVE=-1, OLLAMA_MAX_LOADED_MODELS=2)
    webui.set_valves(pinned_models="pin")
    for model in (first, "a", "b", "c"):
        say(page, model)
        assert set(server.resident()) == {"pin:latest", f"{model}:latest"}
    assert len(server.loads) == 4


def test_a_model_that_answers_another_client_is_not_waited_for(hollow_ollama, hollow_models, webui, page):
    install_small(hollow_models, "a", "b")
    server = hollow_ollama(total=4 * GIB)
    say(page, "a")
    before = set(server.card.holders())
    say(page, "b")
    (runner,) = set(server.card.holders()) - before
    asked = {"model": "b", "prompt": "Hi", "options": {"num_predict": 1_000_000}}
    with server.http.stream("POST", "/api/generate", json=asked) as reply:
        lines = reply.iter_lines()
        next(lines)
        # Stopped, it goes on answering for as long as the test needs.
        os.kill(runner, signal.SIGSTOP)
        try:
            server.card.fill(leave=100 * MIB)
            server.mark()
            say(page, "a")
            looks = server.recent_log.count('"/api/ps"')
        finally:
            os.kill(runner, signal.SIGCONT)
    # The filter asks twenty times a second while it waits.
    assert looks < 60 and len([line for line in webui.said() if "unloading" in line]) == 1


@pytest.mark.slow
def test_a_model_whose_unload_waits_for_an_earlier_one_is_not_taken_for_busy(hollow_ollama, hollow_models, webui, page):
    install_small(hollow_models, "a", "b", "c")
    server = hollow_ollama(total=3 * GIB)
    for model in "abc":
        say(page, model)
    server.card.fill(leave=20 * MIB)
    server.mark()

    def take_what_the_first_one_frees(held):
        wait_for(lambda: server.card.held < held, what="the first eviction")
        server.card.fill(leave=20 * MIB)

    with ThreadPoolExecutor(1) as game:
        taken = game.submit(take_what_the_first_one_frees, server.card.held)
        say(page, "c")
        taken.result()
    assert (wholly_on_gpu(server), server.loads) == ({"c"}, [])


@pytest.mark.parametrize("told", [False, True], ids=["learned", "told"])
@pytest.mark.slow
def test_what_ollama_is_told_to_leave_free_stays_free(hollow_ollama, webui, page, told):
    server = hollow_ollama("llama-3b", total=5 * GIB, OLLAMA_GPU_OVERHEAD=1536 * MIB, LLAMA_ARG_FIT_TARGET=2048)
    webui.set_valves(cooldown_seconds=0, **{"gpu_overhead": "1.5 GB", "fit_target": "2048"} if told else {})
    for _ in range(3):
        say(page, "llama-3b", num_ctx=16384)
        assert server.layers > 0 and server.card.used <= 3584 * MIB
