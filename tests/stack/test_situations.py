"""The situations that the filter is for, on real Open WebUI and real Ollama with the simulated card."""

import random
import time

import pytest

from rig.card import GIB, MIB
from rig.marks import slow
from rig.ollama import DICTATION, SMOL
from rig.page import Page, text_of
from rig.process import wait_for
from rig.webui import leases_in

SCRATCH = 32 * MIB
# Of the working memory that a reply needs, the whole model leaves this much too little.
LACKING = 50 * MIB


def test_a_quiet_card_is_left_alone(smol, ollama, webui):
    chat = smol()
    replies = [chat.ask() for _ in range(6)]
    assert all(reply.whole and not reply.statuses for reply in replies)
    assert ollama.loads == [-1]
    assert webui.said() == []


def test_title_tasks_use_the_chats_options(smol, ollama, webui):
    chat = smol(num_ctx=6144)
    for _ in range(3):
        assert chat.ask(tasks=["title_generation"]).whole
    # A title that its chat overtakes is sent twice.
    assert ollama.recent_log.count('"/api/chat"') >= 6
    assert ollama.loads == [-1]


def test_without_the_filter_a_full_card_costs_a_reply(smol, ollama, webui):
    webui.toggle()
    chat = smol()
    assert chat.ask().whole
    ollama.card.set(scratch=SCRATCH)
    ollama.card.fill()
    assert not chat.ask().whole


@pytest.mark.parametrize("driver_context", [0, slow(300 * MIB)])
def test_a_card_filled_between_messages_costs_one_planned_reload(smol, ollama, driver_context):
    ollama.card.set(runtime=driver_context, scratch=SCRATCH)
    chat = smol()
    replies = [chat.ask()]
    ollama.card.fill()
    replies += [chat.ask() for _ in range(3)]
    assert all(reply.whole for reply in replies)
    assert len(ollama.loads) == 2
    assert not ollama.crashes
    assert ollama.card.used <= 0.9 * 2 * GIB
    said = f"running {ollama.layers} of 31 layers on the GPU" if ollama.layers else "running on the CPU"
    assert [len(reply.statuses) for reply in replies] == [0, 1, 0, 0]
    assert "GPU memory is 100% full" in replies[1].statuses[0]
    assert said in replies[1].statuses[0]
    assert ollama.layers or not driver_context


def test_a_card_filled_in_mid_reply_gives_the_same_reply(smol, ollama):
    undisturbed = smol(max_tokens=40).ask(DICTATION)
    ollama.card.set(scratch=SCRATCH)
    reply = smol(max_tokens=40).send(DICTATION).wait_for_words()
    ollama.card.fill()
    assert reply.wait().whole
    assert ollama.crashes == 1
    assert reply.text == text_of(reply.saved) == undisturbed.text
    assert reply.usage["output_tokens"] == 40
    assert len(reply.statuses) == 1


@pytest.mark.slow
def test_lacking_working_memory_is_learned_once(smol, ollama, webui, smol_bytes):
    ollama.card.set(scratch=2 * GIB - smol_bytes + LACKING)
    chat = smol()
    assert chat.ask().whole
    crashes = ollama.crashes
    assert 1 <= crashes <= 3
    assert ollama.layers > 0
    webui.set_valves(cooldown_seconds=0)
    assert all(chat.ask().whole for _ in range(2))
    webui.restart()
    ollama.unload()
    with Page(webui) as chat.page:
        assert chat.ask().whole
    assert ollama.crashes == crashes


@pytest.mark.parametrize("free", [slow(500 * MIB), 645 * MIB, slow(660 * MIB), slow(700 * MIB)])
def test_a_users_count_that_is_too_high(smol, ollama, free):
    """With a little over Ollama's reserve free, such a count would hang it."""
    ollama.card.fill(leave=free)
    ollama.card.set(scratch=SCRATCH)
    chat = smol(num_gpu=99)
    assert all(chat.ask().whole for _ in range(3))
    assert len(ollama.loads) == 1


@pytest.mark.slow
def test_a_users_count_is_a_ceiling(smol, ollama, webui):
    webui.set_valves(cooldown_seconds=0)
    for count in (10, 10, 20, 0, 0):
        assert smol(num_gpu=count).ask().statuses == []
    assert ollama.loads == [10, 20, 0]


def test_the_model_returns_when_the_other_program_quits(smol, ollama, webui):
    webui.set_valves(cooldown_seconds=4)
    ollama.card.fill(leave=300 * MIB)
    chat = smol(max_tokens=2)
    assert chat.ask().whole
    time.sleep(4)
    ollama.card.set(other=0)
    assert chat.ask().whole
    assert ollama.layers == 0
    time.sleep(4)
    assert chat.ask().statuses == ["GPU memory is free again: running all 31 layers on the GPU"]
    assert chat.ask().whole
    assert (ollama.layers, len(ollama.loads)) == (31, 2)


@pytest.mark.slow
def test_a_lower_limit_is_obeyed_at_once(smol, ollama, webui):
    ollama.card.set(runtime=400 * MIB, other=800 * MIB, total=2 * GIB)
    chat = smol()
    chat.ask()
    assert 0.6 < ollama.card.used / (2 * GIB) < 0.9
    webui.set_valves(scaling_start=50)
    assert all(chat.ask().whole for _ in range(3))
    assert ollama.card.used < GIB
    assert len(ollama.loads) == 2


@pytest.mark.slow
def test_alternating_conversations_share_the_lower_placement(smol, ollama, webui, smol_bytes):
    webui.set_valves(cooldown_seconds=0, flexible_context=False)
    easy, demanding = smol(), smol()
    assert easy.ask().whole
    ollama.card.set(scratch=2 * GIB - smol_bytes + LACKING)
    assert demanding.ask().whole
    lowered = ollama.layers
    ollama.mark()
    for _ in range(3):
        ollama.card.set(scratch=0)
        assert easy.ask().whole
        ollama.card.set(scratch=2 * GIB - smol_bytes + LACKING)
        assert demanding.ask().whole
    assert ollama.loads == []

    webui.set_valves(cooldown_seconds=0, flexible_context=False, conversation_idle_seconds=0)
    ollama.card.set(scratch=0)
    assert easy.ask().whole
    assert ollama.layers == 31
    ollama.card.set(scratch=2 * GIB - smol_bytes + LACKING)
    assert demanding.ask().whole
    assert (ollama.layers, ollama.crashes) == (lowered, 0)


@pytest.mark.slow
def test_wavering_memory_does_not_thrash(smol, ollama):
    ollama.card.set(total=8 * GIB)
    assert smol().ask().whole
    ollama.mark()
    rng, whole_model = random.Random(1), ollama.card.held
    for turn in range(50):
        ollama.card.set(other=8 * GIB * (0.9 + (-1) ** turn * rng.uniform(0.001, 0.02)) - whole_model)
        assert smol(max_tokens=1).ask("Hi").whole
    assert len(ollama.loads) <= 2


@pytest.mark.parametrize("pinned", ["", slow(SMOL)])
def test_two_names_for_one_weights_file_are_one_model(page, ollama, webui, pinned):
    ollama.http.post("/api/create", json={"model": "pirate", "from": SMOL, "system": "Talk like a pirate."})
    try:
        webui.connect(ollama.url)
        webui.set_valves(pinned_models=pinned)
        ollama.card.set(total=1300 * MIB, runtime=300 * MIB, scratch=SCRATCH)
        chats = [page.chat(model, num_ctx=4096, max_tokens=2) for model in (SMOL, "pirate:latest")]
        assert all(chat.ask().whole for chat in chats * 2)
        assert ollama.loads == [-1] and all("too large for the GPU" in line for line in webui.said())
        ollama.card.fill()
        assert all(chat.ask().whole for chat in chats[::-1] * 2)
        assert (len(ollama.loads), ollama.crashes) == (2, 0)
        ollama.card.set(other=0)
        webui.set_valves(pinned_models=pinned, cooldown_seconds=0)
        assert chats[0].ask().whole and chats[1].ask().whole
        assert (len(ollama.loads), ollama.layers) == (3, 31)
    finally:
        ollama.unload()
        ollama.http.request("DELETE", "/api/delete", json={"model": "pirate"})


def test_an_unknown_model_gets_ollamas_own_error(page, ollama, webui):
    ollama.http.post("/api/copy", json={"source": SMOL, "destination": "gone"})
    assert "gone:latest" in webui.connect(ollama.url)
    ollama.http.request("DELETE", "/api/delete", json={"model": "gone"})
    assert page.chat("gone:latest").ask().error == "model 'gone:latest' not found"
    assert ollama.recent_log.count('"/api/chat"') == 1
    assert webui.said() == []


def test_stop_ends_the_request_and_nothing_is_retried(smol, ollama, webui):
    chat = smol(max_tokens=2000)
    reply = chat.send("Tell me a very long story about a fox.").wait_for_words()
    chat.stop()
    reply.wait()
    assert smol().ask().whole
    assert ollama.recent_log.count('"/api/chat"') == 2
    assert (ollama.loads, reply.error, webui.said()) == ([-1], "", [])
    wait_for(lambda: not leases_in(webui.stored()), 10)
