"""With intercept_requests off, the public hooks recover alone."""

import pytest

from rig.card import MIB
from rig.ollama import DICTATION
from rig.page import text_of
from rig.process import wait_for
from rig.scripted import MODEL, Fault, counted
from rig.webui import leases_in


@pytest.fixture(autouse=True)
def hooks_only(webui):
    webui.set_valves(intercept_requests=False, max_retries=2)


def test_a_quiet_card_is_left_alone(smol, ollama):
    chat = smol()
    assert all(chat.ask().whole for _ in range(2))
    assert ollama.loads == [-1]


def test_a_load_failure_is_survived(smol, ollama):
    ollama.card.set(runtime=1700 * MIB)
    reply = smol(num_gpu=99).ask()
    assert reply.whole and text_of(reply.saved) == reply.text
    assert ollama.crashes and reply.statuses


def test_a_crash_in_mid_reply_is_mended_shown_and_saved(smol, ollama):
    undisturbed = smol(max_tokens=30).ask(DICTATION).text
    ollama.card.set(scratch=32 * MIB)
    reply = smol(max_tokens=30).send(DICTATION).wait_for_words()
    ollama.card.fill()
    reply.wait()
    assert ollama.crashes == 1
    assert reply.text == text_of(reply.saved)
    assert reply.text.startswith(undisturbed)


@pytest.mark.parametrize("temporary", [False, True])
def test_the_join_is_exact(scripted, page, temporary):
    scripted.faults = [None, Fault(tokens=7)]
    assert page.chat(MODEL, temporary=temporary).ask("count 1000 1020").text == counted(1000, 1020)


@pytest.mark.parametrize("fault", [None, Fault(tokens=5), Fault()], ids=["whole", "in mid-reply", "at once"])
def test_the_round_after_a_tool_call(scripted, page, fault):
    scripted.tool_call, scripted.faults = {"name": "get_current_timestamp", "arguments": {}}, [None, None, fault]
    reply = page.chat(MODEL, function_calling="native").ask("count 1000 1005")
    assert reply.text == text_of(reply.saved) == 2 * counted(1000, 1005)
    assert len(scripted.chats) == 3 + bool(fault)
    assert [message["role"] for message in scripted.chats[-1]["messages"]].count("tool") == 1


def test_a_loop_inside_a_tool_call_is_no_crash(scripted, page):
    scripted.faults = [None, *[Fault(silent=True)] * 3]
    reply = page.chat(MODEL, function_calling="native").ask()
    assert (reply.statuses, scripted.loads, len(scripted.chats)) == ([], [-1], 3)


@pytest.mark.parametrize("stopped", [False, True], ids=["to its end", "stopped"])
def test_the_lease_lasts_as_long_as_the_real_request(scripted, page, webui, stopped):
    scripted.token_seconds, chat = 0.02, page.chat(MODEL)
    reply = chat.send("count 1 100000" if stopped else "count 1 60").wait_for_words()
    assert leases_in(webui.stored()) == 1
    if stopped:
        chat.stop()
    reply.wait()
    wait_for(lambda: not leases_in(webui.stored()), 10)


def test_the_real_request_keeps_a_pin_for_a_day(scripted, page, webui):
    webui.set_valves(intercept_requests=False, pinned_models=MODEL)
    assert page.chat(MODEL, keep_alive="5m").ask().whole
    assert scripted.chats[-1]["keep_alive"] == "24h"


def test_the_context_grows_before_the_real_request_is_cut(scripted, page, webui):
    webui.set_valves(intercept_requests=False, grow_context=True)
    chat = page.chat(MODEL)
    assert chat.ask().whole
    short = scripted.chats[-1]["options"]["num_ctx"]
    scripted.faults = [Fault("the prompt exceeds the context length")]
    assert chat.ask().whole
    assert scripted.chats[-1]["options"]["num_ctx"] == 2 * short
