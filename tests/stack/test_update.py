"""Earlier releases are updated in place: those of commits 3231925 and 4a905f1, in state format 1, and of 5a72d95."""

import gzip
import json
from contextlib import ExitStack
from pathlib import Path

import httpx
import prometheus_client
import pytest

from gpu_scaler.cli.webui import FUNCTION_FILE
from gpu_scaler.core.state.ledger import Calibration
from rig.card import GIB, MIB
from rig.page import Page
from rig.process import wait_for
from rig.redis import Redis
from rig.scripted import MODEL, Exporter, Fault, ScriptedOllama, counted
from rig.webui import OpenWebUI, leases_in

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


def released(commit):
    return gzip.decompress((Path(__file__).parents[1] / f"data/function-{commit}.py.gz").read_bytes()).decode()


@pytest.fixture
def webui(ollama, tmp_path):
    """One that has never run today's function, so that the wrapper in it is the released one."""
    # That function had Open WebUI install this package, which it does not do offline.
    (packages := tmp_path / "packages").mkdir()
    (packages / "prometheus_client").symlink_to(Path(prometheus_client.__file__).parent)
    with OpenWebUI(tmp_path, ollama.url, PYTHONPATH=packages) as server:
        yield server


def learned(webui, file):
    wait_for(lambda: not leases_in(webui.stored(file=file)), 10)
    documents = {key.split()[0]: json.loads(text) for key, text in webui.stored(file=file).items()}
    (server,) = documents["ledger"]["servers"].values() if "ledger" in documents else [documents["server"]]
    return Calibration(**server["models"][MODEL]["calibration"]), documents["conversation"]["lesson"]


def test_chats_valves_and_lessons_go_on_through_an_update(webui, ollama):
    ollama.card.set(total=8 * GIB, runtime=300 * MIB)
    with ScriptedOllama(ollama.card) as scripted, Exporter(ollama.card) as exporter, Page(webui) as page:
        webui.admin.install(released("3231925"))
        webui.set_valves(**(valves := VALVES | {"gpu_sources": f"{scripted.url} = {exporter.url}"}))
        webui.connect(scripted.url)
        taught, scripted.faults = page.chat(MODEL), [Fault()]
        assert taught.ask().whole and scripted.loads == [-1, 13]
        before = learned(webui, webui.former_state_file)
        assert before[0].overhead_bytes == pytest.approx(300 * MIB, abs=5 * MIB) and before[1]["layers"] == 13
        assert len(downloads(webui, user := webui.add_user("nosy"))) == 3

        webui.admin.install()
        assert webui.admin.installed()["content"] != released("3231925") and webui.admin.valves("gpu_scaler") == valves
        assert taught.ask().whole and scripted.loads == [-1, 13]
        assert learned(webui, webui.state_file) == before
        assert downloads(webui, user) == [] and list((webui.data / "cache").rglob("*sqlite3*")) == []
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


@pytest.mark.slow
@pytest.mark.parametrize("store", ["SQLite", "Redis"])
def test_a_release_and_the_history_go_on_through_an_update(ollama, tmp_path, store):
    ollama.card.set(total=8 * GIB, runtime=300 * MIB)
    with ExitStack() as stack:
        redis = stack.enter_context(Redis(tmp_path)) if store == "Redis" else None
        settings = {"REDIS_URL": redis.address} if redis else {}
        (folder := tmp_path / "webui").mkdir()
        scripted = stack.enter_context(ScriptedOllama(ollama.card))
        webui = stack.enter_context(OpenWebUI(folder, scripted.url, ollama.card, **settings))
        page = stack.enter_context(Page(webui))
        webui.admin.install(released("4a905f1"))
        webui.models()
        chat, scripted.faults = page.chat(MODEL), [Fault()] * 2
        assert chat.ask().whole and "set aside" in page.chat(MODEL).ask("gpu-scaler release").text
        assert chat.ask().whole and scripted.loaded.layers == 0
        assert "failed (gpu memory)" in page.chat(MODEL).ask("gpu-scaler status --since 1h").text

        webui.admin.install()
        loads = len(scripted.loads)
        assert chat.ask().whole and (scripted.loaded.layers, len(scripted.loads)) == (0, loads)
        assert "failed (gpu memory)" in page.chat(MODEL).ask("gpu-scaler status --since 1h").text
        page.chat(MODEL).ask("gpu-scaler resume")
        webui.admin.install(FUNCTION_FILE.read_text() + "# a later one\n")
        assert chat.ask().whole and scripted.loaded.layers > 0 and webui.said("WARNING") == []


@pytest.fixture
def two_workers(webui_server, ollama, tmp_path):
    webui_server.admin.uninstall()
    (data := tmp_path / "data").mkdir()
    with OpenWebUI(tmp_path, ollama.url, workers=2, data=webui_server.copy_data(data)) as server:
        yield server


def downloads(webui, token):
    files = [f"/cache/functions/gpu_scaler/state.sqlite3{suffix}" for suffix in ("", "-wal", "-shm")]
    above = [f"/cache/{up}gpu_scaler/state.sqlite3" for up in ("", "%2e%2e/", "..%2f")]
    answers = (webui.http.get(path, headers={"Authorization": f"Bearer {token}"}) for path in files + above)
    return [answer.url.path for answer in answers if answer.is_success and b"<html" not in answer.content[:100]]


def count_on_a_new_connection(webui, last):
    """Which any worker may take."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": f"count 1 {last}"}], "stream": False}
    asking = {"json": body, "headers": webui.http.headers, "timeout": 120, "trust_env": False}
    return httpx.post(f"{webui.url}/api/chat/completions", **asking).json()["choices"][0]["message"]["content"]


def test_an_update_during_requests_keeps_the_state_whole_and_lets_no_secret_out(two_workers, ollama, pool):
    webui = two_workers
    ollama.card.set(total=8 * GIB, runtime=300 * MIB)
    with ScriptedOllama(ollama.card) as scripted, Exporter(ollama.card) as exporter:
        webui.admin.install(released("5a72d95"))
        with_logins = [server.url.replace("//", "//me:hunter2@") for server in (scripted, exporter)]
        webui.set_valves(gpu_sources=f"{scripted.url} = {with_logins[1]}/metrics?token=hunter2")
        webui.connect(with_logins[0])
        assert all(pool.map(lambda _: count_on_a_new_connection(webui, 3), range(12)))
        wait_for(lambda: not leases_in(webui.stored()), 10)
        before, calibration = webui.stored(), webui.state_of(scripted)["models"][MODEL]["calibration"]

        for content in (FUNCTION_FILE.read_text(), FUNCTION_FILE.read_text() + "# a later one\n"):
            scripted.token_seconds, scripted.faults = 0.05, [Fault(tokens=80, spares_runner=True)] * 2
            running = [pool.submit(count_on_a_new_connection, webui, 90) for _ in range(2)]
            wait_for(lambda: scripted.open_streams == 2)
            webui.admin.install(content)
            assert all(pool.map(lambda _: count_on_a_new_connection(webui, 1), range(8)))
            assert [reply.result() for reply in running] == [counted(1, 90)] * 2

        wait_for(lambda: not leases_in(webui.stored()), 10)
        assert before.keys() <= webui.stored().keys()
        assert calibration and webui.state_of(scripted)["models"][MODEL]["calibration"].items() >= calibration.items()
        # Open WebUI itself logs the address of a request that has failed.
        assert [line for line in webui.log.splitlines() if "hunter2" in line and "open_webui.events" not in line] == []
