"""The function of commit 3231925, which wrote state format 1, is updated in place."""

import gzip
import json
from pathlib import Path

import prometheus_client
import pytest

from rig.card import GIB, MIB
from rig.page import Page
from rig.process import wait_for
from rig.scripted import MODEL, Exporter, Fault, ScriptedOllama, counted
from rig.webui import OpenWebUI, leases_in

RELEASED = gzip.decompress((Path(__file__).parents[1] / "data/function-3231925.py.gz").read_bytes()).decode()
COUNT_WRAPPERS = """
class Pipe:
    def pipe(self, body):
        import open_webui.routers.ollama as router

        send, count = router.send_request, 0
        while hasattr(send, "__wrapped__"):
            send, count = send.__wrapped__, count + 1
        return str(count)
"""
VALVES = {"max_retries": 2, "scaling_step": 4, "cooldown_seconds": 0, "conversation_idle_seconds": 0}


@pytest.fixture
def webui(ollama, tmp_path):
    """One that has never run today's function, so that the wrapper in it is the released one."""
    # That function had Open WebUI install this package, which it does not do offline.
    (packages := tmp_path / "packages").mkdir()
    (packages / "prometheus_client").symlink_to(Path(prometheus_client.__file__).parent)
    with OpenWebUI(tmp_path, ollama.url, PYTHONPATH=packages) as server:
        yield server


def learned(webui):
    wait_for(lambda: not leases_in(webui.stored()), 10)
    documents = {key.split()[0]: json.loads(text) for key, text in webui.stored().items()}
    return documents["server"]["models"][MODEL]["calibration"], documents["conversation"]["lesson"]


def test_chats_valves_and_lessons_go_on_through_an_update(webui, ollama):
    ollama.card.set(total=8 * GIB, runtime=300 * MIB)
    with ScriptedOllama(ollama.card) as scripted, Exporter(ollama.card) as exporter, Page(webui) as page:
        webui.admin.install(RELEASED)
        webui.set_valves(**(valves := VALVES | {"gpu_sources": f"{scripted.url} = {exporter.url}"}))
        webui.connect(scripted.url)
        taught, scripted.faults = page.chat(MODEL), [Fault()]
        assert taught.ask().whole and scripted.loads == [-1, 13]
        before = learned(webui)
        assert before[0]["overhead_bytes"] == pytest.approx(300 * MIB, abs=5 * MIB) and before[1]["layers"] == 13

        webui.admin.install()
        assert webui.admin.installed()["content"] != RELEASED and webui.admin.valves("gpu_scaler") == valves
        assert taught.ask().whole and scripted.loads == [-1, 13]
        assert learned(webui) == before
        # Another chat gets all layers back, and then the first one its count, with no failure.
        assert page.chat(MODEL).ask().whole and taught.ask().whole
        assert scripted.loads[2:] == [-1, 13]

        scripted.faults = [Fault(tokens=7)]
        assert taught.ask("count 1000 1020").text == counted(1000, 1020)
        scripted.faults, scripted.chats = [Fault()] * 9, []
        asked = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]}
        assert not webui.http.post("/ollama/api/chat", json=asked).is_success and len(scripted.chats) == 3

        webui.add_function("wrappers", COUNT_WRAPPERS)
        webui.toggle(function_id="wrappers")
        webui.models()
        assert page.chat("wrappers").ask().text == "1"
        assert webui.said("WARNING") == []
