"""The history and the status page, as an admin gets them."""

import html
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpu_scaler.cli.making_room import Orders
from gpu_scaler.cli.webui import FUNCTION_FILE
from rig import hollow, install
from rig.card import GIB, MIB
from rig.ollama import SMOL
from rig.page import Page
from rig.process import wait_for
from rig.programs import ComfyUI, Game
from rig.scripted import MODEL, Fault

COMMAND = Path(sys.executable).with_name("gpu-scaler")


def test_asking_for_the_page_loads_no_model_not_even_for_its_title(scripted, webui, page):
    reply = page.chat(MODEL).ask(
        "gpu-scaler status", tasks=["title_generation", "tags_generation", "follow_up_generation"]
    )
    (shown,) = reply.saved["embeds"]
    assert "<svg" in shown and "No model is loaded" in reply.text and (scripted.loads, scripted.chats) == ([], [])
    with Page(webui, webui.add_user("curious")) as other:
        assert not other.chat(MODEL).ask("gpu-scaler status").saved.get("embeds")


def test_the_command_shows_open_webuis_view_with_its_history(scripted, webui, page):
    def status(*flags):
        env = os.environ | {"OPEN_WEBUI_API_KEY": webui.token}
        return subprocess.check_output([COMMAND, "status", webui.url, *flags], env=env, text=True, timeout=60)

    scripted.card.set(total=4 * GIB, other=700 * MIB, game=os.getpid())
    scripted.token_seconds, scripted.faults = 0.1, [Fault(tokens=3)]
    assert page.chat(MODEL).ask("count 1000 1010 with secret words").whole
    time.sleep(1)
    (server,) = json.loads(status("--json", "--since", "1 day"))["open_webui"]["servers"]
    assert [entry["kind"] for entry in server["entries"] if entry["kind"] != "decision"] == ["load", "crash", "load"]
    (card,) = server["snapshots"][-1]["cards"]
    assert list(card["models_mib"]) == [MODEL] and [name[:6] for name in card["programs_mib"]] == ["python"]
    shown = status("--since", "2h")
    assert "As Open WebUI sees it" in shown and "A request failed (gpu memory), and was retried" in shown
    assert "secret" not in str(webui.stored()) and len(scripted.chats) == 2


def test_doctor_the_text_and_the_page_list_the_same_findings(scripted, webui, page):
    webui.set_valves(image_server="gpu-box", max_retries=0)
    webui.add_function("second", FUNCTION_FILE.read_text())
    webui.toggle(function_id="second")
    try:
        reply = page.chat(MODEL).ask("gpu-scaler status")
        env = os.environ | {"OPEN_WEBUI_API_KEY": webui.token}
        doctor = subprocess.run([COMMAND, "doctor", webui.url], env=env, text=True, capture_output=True, timeout=60)
    finally:
        webui.call("/api/v1/functions/id/second/delete", method="DELETE")
    findings = re.findall(r"(?m)^(?:warning|problem) +(.*)\n +(.*)", doctor.stdout)
    expected = ("Several copies of the function", "names http://gpu-box:11434", "are not retried")
    assert doctor.returncode == 1
    for words, finding in zip(expected, findings, strict=True):
        assert words in finding[0]
        assert all(part in reply.text and part in html.unescape(reply.saved["embeds"][0]) for part in finding)


def test_after_an_evening_the_page_agrees_with_the_cards_ledger_and_ollamas_log(
    household, short_titles, webui, page, pool
):
    server, model = household("llama-3b", "llama-1b", total=5 * GIB), "llama-3b:latest"
    card, game, replies, moments = server.card, Game(server.card), [], {}
    short_titles(model)

    def chat(**extra):
        replies.append(page.chat(model, **hollow.SHORT_REPLY, **hollow.QUICK_LOAD).ask("Hi", **extra))
        assert replies[-1].whole

    def status():
        return json.loads(Orders(webui.url, webui.token).ask("status --json"))["servers"][0]

    def note(name, generator_bytes=0):
        """What the ledger has now, once the history has a snapshot of this moment."""
        ledger = [card.held, generator_bytes, card.get("other") - generator_bytes]

        def agrees():
            (use,) = (latest := status()["snapshots"][-1])["cards"]
            shown = [sum(use["models_mib"].values()), use["generator_mib"], use["unnamed_mib"]]
            moments[name] = shown, [size // MIB for size in ledger]
            # The driver's context of another client's model is a guess, which is 100 MiB off here.
            are_near = all(abs(mib - size / MIB) < 128 for mib, size in zip(shown, ledger, strict=True))
            return are_near and latest["on_gpu"].keys() == server.resident().keys()

        wait_for(agrees, 20, moments)

    chat(tasks=["title_generation"])
    # The crash below is meant for a chat, and not for this title.
    wait_for(lambda: len(re.findall(r'GIN\].*"/api/chat"', server.log)) >= 2)
    note("a chat")
    # For a moment there is no room to compute in. The reply crashes, and is retried.
    card.set(scratch=5 * GIB)
    crashing = pool.submit(chat)
    wait_for(lambda: server.crashes)
    card.set(scratch=32 * MIB)
    crashing.result()
    # A game grows, and the model leaves for it. A chat runs in what it leaves.
    game.grow_to(2560 * MIB, 384 * MIB)
    assert not game.refusals
    chat()
    note("a game")
    game.hold(0)
    webui.http.post("/ollama/api/chat/0", json={"model": "absent", "messages": [{"role": "user", "content": "Hi"}]})
    server.unload()
    server.http.post("/api/generate", json={"model": "llama-1b", "options": hollow.QUICK_LOAD}).raise_for_status()
    note("another client's model")
    with ComfyUI(card, 4 * GIB) as generator:
        generator.job_seconds = 4
        webui.use_generator(generator)
        try:
            drawing = pool.submit(webui.draws)
            wait_for(lambda: generator.memory.held)
            note("an image", generator.memory.held)
            assert drawing.result()
            wait_for(lambda: webui.said("loaded for the next message"), what="the model to come back")
            note("after it", generator.memory.held)
            generator.memory.hold(0)
            note("the generator has let go by itself")
        finally:
            webui.use_generator(None)
    page.chat(model).ask("gpu-scaler release 1h30m")
    shown = html.unescape(page.chat(model).ask("gpu-scaler status").saved["embeds"][0])

    counts = dict(re.findall(r"(loads|hand-overs|crashed requests): (\d+)", shown))
    assert (
        counts == {"loads": str(len(server.loads)), "hand-overs": "3", "crashed requests": "1"} and server.crashes == 1
    )
    assert sum(map(int, re.findall(r"<td>(\d+)</td></tr>", shown))) == len(replies)
    # The game lasts a second or two after the chat, which is one snapshot or more.
    answer = r'<body><p class="answer">Slow for [^<]+ <time.*</time>: other programs held 2.8 GiB'
    assert re.search(answer, shown), status()["spells"]
    assert "GPU memory is set aside for an admin, for another 90 min" in shown and "ended in an error" not in shown
    page.chat(model).ask("gpu-scaler resume")
    assert (status()["promises"], status()["entries"][-1]["text"]) == (
        [],
        "GPU memory is no longer set aside for an admin",
    )


def doctor_with_a_load(server, *flags, answer=""):
    env = os.environ | {"LD_LIBRARY_PATH": str(install.nvml()), "VGPU_DIR": str(server.card.folder)}
    words = [COMMAND, "doctor", "--load", "--ollama", server.url, *flags]
    return subprocess.run(words, env=env, input=answer, capture_output=True, text=True, timeout=200)


def test_doctor_tries_the_card_once_it_may_unload_and_tells_nothing_personal(ollama):
    ollama.card.set(runtime=300 * MIB, other=100 * MIB, windows=1)
    ollama.http.post("/api/generate", json={"model": SMOL}).raise_for_status()
    for answer in ("", "n\n"):
        refused = doctor_with_a_load(ollama, answer=answer)
        assert refused.returncode and f"Unload {SMOL}?" in refused.stderr and ollama.resident()
    report = doctor_with_a_load(ollama, answer="y\n").stdout
    print(report)
    assert re.findall(r"Layers +(.*)", report) == [
        "31 of 31 are on the GPU, and 31 were expected",
        "20 of 31 are on the GPU",
        "10 of 31 are on the GPU",
    ]
    assert [270 < int(mib) < 330 for mib in re.findall(r"which leaves (\d+) MiB", report)] == [True] * 3
    assert len(re.findall(r"tokens/s, and [\d.]+ were predicted\n +Unload +the memory was back after", report)) == 3
    assert "the reply went on after" in report and "spills when full" in report
    assert report.endswith("the sizes agree\n") and not ollama.resident()
    assert not re.search(rf"smol|GPU-0|127\.0|{ollama.port}|{socket.gethostname()}|/tmp", report)


@pytest.mark.slow
def test_doctor_says_when_the_card_is_not_as_it_was_simulated(ollama):
    ollama.card.set(runtime=1200 * MIB)
    ollama.http.post("/api/generate", json={"model": SMOL}).raise_for_status()
    assert "the sizes differ" in doctor_with_a_load(ollama, "--yes").stdout
