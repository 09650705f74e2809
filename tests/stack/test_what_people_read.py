"""Status lines, errors and the report, as they reach the page."""

import pytest

from rig.card import GIB, MIB
from rig.page import Page, text_of
from rig.process import wait_for
from rig.programs import ComfyUI
from rig.scripted import ECHOING, LATER, MODEL, OUT_OF_MEMORY, Fault, ScriptedOllama, counted

HIDE_LINES = "/api/v1/functions/id/gpu_scaler/valves/user/update"


def test_a_user_who_hides_status_lines_uses_up_nobody_elses(webui, scripted, page):
    scripted.card.fill(leave=GIB)
    with Page(webui, webui.add_user("discreet")) as quiet:
        quiet.call(HIDE_LINES, {"show_status": False})
        assert quiet.chat(MODEL).ask().statuses == []
    chat = page.chat(MODEL)
    (line,), later = chat.ask().statuses, chat.ask().statuses
    assert "Other programs hold 1.0 GiB of the GPU: running" in line and later == []
    assert [said.endswith(line) for said in webui.said()] == [True]


def test_a_saved_error_ends_with_a_continue_that_works(webui, scripted, page):
    webui.set_valves(max_retries=0)
    scripted.faults = [Fault(tokens=7)]
    broken = (chat := page.chat(MODEL)).ask("count 1000 1020")
    assert broken.saved["error"] == {"content": OUT_OF_MEMORY}
    chat.press_continue()
    wait_for(lambda: counted(1019, 1020) in str(broken.saved), 20)
    assert not broken.saved["error"]


@pytest.mark.parametrize("intercepts", [True, False])
@pytest.mark.parametrize("version", [ECHOING, LATER])
def test_continue_saves_the_beginning_once(webui, ollama, page, version, intercepts):
    with ScriptedOllama(ollama.card, version=version) as scripted:
        scripted.use_own_template()
        webui.connect(scripted.url)
        webui.set_valves(intercept_requests=intercepts)
        reply = (chat := page.chat(MODEL, max_tokens=12)).ask("count 1000 1010")
        assert text_of(reply.saved) == counted(1000, 1005)
        assert text_of(chat.press_continue().wait().saved) == counted(1000, 1010)


def test_valves_are_taken_as_typed_and_mistakes_are_named_until_they_are_mended(webui, scripted, page):
    webui.set_valves(scaling_start=150, cooldown_seconds="2m", pinned_models="countre")
    assert webui.admin.valves("gpu_scaler") == {
        "scaling_start": 150,
        "cooldown_seconds": 120,
        "pinned_models": "countre",
    }
    reply = page.chat(MODEL).ask()
    shown = reply.statuses[-1]
    assert reply.whole and "'Memory limit (%)' is ignored: '150'" in shown and "countre:latest" in shown
    webui.set_valves(scaling_start=80)
    webui.set_valves(scaling_start="lots")
    report = page.chat(MODEL).ask("gpu-scaler status").text
    assert "'lots'" in report and "It stays at 80" in report and "'150'" not in report and "countre" not in report
    page.call(HIDE_LINES, {"show_status": False})
    assert "'lots'" in page.chat(MODEL).ask().statuses[-1]
    page.call(HIDE_LINES, {"show_status": True})
    webui.set_valves(scaling_start="85%")
    assert "Findings" not in page.chat(MODEL).ask("gpu-scaler status").text


def test_a_lowered_model_is_put_back_after_uninstalling(webui, scripted, page):
    scripted.card.set(total=4 * GIB)
    for waits_for_a_chat in (True, False):
        webui.admin.install()
        assert page.chat(MODEL).ask().whole
        scripted.card.fill()
        assert page.chat(MODEL).ask().whole and scripted.loaded.layers < 17
        scripted.card.set(other=0)
        webui.admin.uninstall()
        webui.models()
        if not waits_for_a_chat:
            wait_for(lambda: not scripted.runners, 20)
        assert page.chat(MODEL).ask().whole and scripted.loaded.layers == 17


def test_a_slow_reply_has_its_line_in_every_branch_and_every_temporary_chat(scripted, page):
    scripted.card.fill(leave=GIB)
    chat = page.chat(MODEL)
    assert chat.ask().statuses and not chat.ask().statuses
    # Regenerate on the first reply, and an edit of the first message, begin a branch that has no earlier message.
    chat.history, chat.last = [], None
    assert chat.ask().statuses and not chat.ask().statuses
    assert all(page.chat(MODEL, temporary=True).ask().statuses for _ in range(2))


@pytest.mark.parametrize("intercepts", [True, False])
def test_with_ollama_down_the_user_reads_what_to_do(webui, ollama, page, intercepts):
    webui.set_valves(intercept_requests=intercepts)
    with ScriptedOllama(ollama.card) as scripted:
        webui.connect(scripted.url)
    assert page.chat(MODEL).ask().error.startswith("Ollama does not answer. Check that it is running at")


def test_an_image_that_ran_out_of_memory_says_so_and_an_order_draws_none(scripted, webui, page):
    drawing = {"features": {"image_generation": True}}
    with ComfyUI(scripted.card, 3000 * MIB) as generator:
        webui.use_generator(generator)
        try:
            reply = page.chat(MODEL).ask(**drawing)
            assert "Image created" not in reply.statuses and "the GPU ran out of memory" in reply.statuses[-1]
            assert "An image failed, for lack of GPU memory" in page.chat(MODEL).ask("gpu-scaler status 1h").text
            jobs, chats = generator.jobs, len(scripted.chats)
            notes = {"type": "text", "id": "notes", "url": "notes", "name": "notes", "content": "Under the blue pot."}
            for words, answer in (("resume.", "may use the GPU"), ("relase", "Did you mean"), ("help", "release 2h")):
                for calling in ("legacy", "native"):
                    reply = page.chat(MODEL, function_calling=calling).ask(
                        f"gpu-scaler {words}", files=[notes], **drawing
                    )
                    assert answer in reply.text and not reply.saved.get("statusHistory")
            assert (generator.jobs, len(scripted.chats)) == (jobs, chats)
        finally:
            webui.use_generator(None)
