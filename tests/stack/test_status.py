"""The history and the status page, as an admin gets them."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from rig import install
from rig.card import GIB, MIB
from rig.page import Page
from rig.scripted import MODEL, Fault

COMMAND = Path(sys.executable).with_name("gpu-scaler")


def test_asking_for_the_page_loads_no_model_not_even_for_its_title(scripted, webui, page):
    reply = page.chat(MODEL).ask(
        "gpu-scaler status", tasks=["title_generation", "tags_generation", "follow_up_generation"]
    )
    (html,) = reply.saved["embeds"]
    assert "<svg" in html and "No model is loaded" in reply.text and (scripted.loads, scripted.chats) == ([], [])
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


def doctors_report(server):
    env = os.environ | {"LD_LIBRARY_PATH": str(install.nvml()), "VGPU_DIR": str(server.card.folder)}
    words = [COMMAND, "doctor", "--load", "--ollama", server.url]
    return subprocess.check_output(words, env=env, text=True, timeout=120)


def test_doctor_compares_a_real_load_and_tells_nothing_personal(ollama):
    ollama.card.set(runtime=300 * MIB, other=100 * MIB, windows=1)
    report = doctors_report(ollama)
    rest_mib = int(re.search(r"Sensor +\d+ MiB, which leaves (\d+) MiB", report)[1])
    assert "31 of 31 are on the GPU, and 31 were expected" in report and 280 < rest_mib < 320
    assert "spills when full" in report and report.endswith("they agree\n") and not ollama.resident()
    assert not re.search(rf"smol|GPU-0|127\.0|{ollama.port}|{socket.gethostname()}|/tmp", report)
    ollama.card.set(runtime=1200 * MIB)
    assert "they differ" in doctors_report(ollama)
