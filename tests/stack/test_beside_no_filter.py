"""The filter does no harm on real Ollama either. `scripts/bench harm --real` plays more traces."""

import pytest

from differential.real import compare, real_trace
from differential.verdict import nothing_fails, totals
from rig import hollow
from rig.card import GIB, MIB
from rig.hollow import say
from rig.marks import slow


@pytest.mark.parametrize("seed", [11, slow(13), slow(47)])
def test_a_seeded_trace(webui, ollama, tmp_path, hollow_models, seed):
    trace = real_trace(seed, shapes=("llama-1b", "qwen3-1.7b"), cards_gib=(4, 6))
    plain, _, harms = compare(trace, webui, ollama.card, tmp_path, hollow_models)
    assert trace.is_calm and len(trace.models) > 1 and all(played.chats[0].is_whole for played in plain)
    assert nothing_fails(plain) and totals(plain)["seconds"] and harms == []


@pytest.mark.slow
def test_a_seeded_trace_on_windows(webui, ollama, tmp_path, hollow_models, later_ollama):
    trace = real_trace(20, shapes=("llama-1b", "qwen3-1.7b"), cards_gib=(4, 6), spills=True)
    plain, filtered, harms = compare(trace, webui, ollama.card, tmp_path, hollow_models)
    assert totals(plain)["spills"] > 3 and not totals(filtered)["spills"] and harms == []


@pytest.mark.slow
def test_a_desktop_that_wavers_on_a_large_full_card_moves_nothing(hollow_ollama, page):
    server = hollow_ollama("llama-1b", total=24 * GIB)
    say(page, "llama-1b", num_ctx=4096)
    steady = int(0.91 * 24 * GIB) - server.card.held
    server.unload()
    server.mark()
    for moved_mib in (0, 100, 20, 250, 60):
        server.card.set(other=steady + moved_mib * MIB)
        assert say(page, "llama-1b", num_ctx=4096).statuses == []
    assert (server.loads, server.layers) == ([-1], 17)


@pytest.mark.slow
def test_a_little_growth_beside_a_large_model_moves_nothing(hollow_ollama, page, later_ollama):
    server = hollow_ollama("mistral-24b", total=16 * GIB)
    server.card.set(runtime=300 * MIB, other=300 * MIB)
    for other_mib in (300, 400):
        server.card.set(other=other_mib * MIB)
        say(page, "mistral-24b")
    assert (server.loads, server.layers) == ([-1], 41) and server.card.used > 0.9 * 16 * GIB


def test_a_small_model_does_not_push_out_a_large_pin(hollow_ollama, webui, page):
    server = hollow_ollama("qwen3-14b", "qwen3-1.7b", total=12 * GIB)
    server.card.set(runtime=300 * MIB, other=500 * MIB)
    webui.set_valves(pinned_models="qwen3-14b")
    say(page, "qwen3-14b")
    say(page, "qwen3-1.7b")
    assert (set(server.resident()), len(server.loads)) == ({"qwen3-14b:latest", "qwen3-1.7b:latest"}, 2)


def test_a_message_and_its_title_both_wait_for_a_pin(hollow_ollama, short_titles, webui, page):
    server = hollow_ollama("llama-1b", "bert-large", total=1900 * MIB)
    webui.set_valves(pinned_models="bert-large")
    short_titles("llama-1b:latest")
    chat = page.chat("llama-1b:latest", **hollow.SHORT_REPLY, num_ctx=16384)
    assert chat.ask("Hi", tasks=["title_generation"]).whole
    assert (set(server.resident()), len(server.loads)) == ({"bert-large:latest", "llama-1b:latest"}, 2)
    assert webui.said("WARNING") == []
