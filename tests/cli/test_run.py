"""gpu-scaler run, with nothing to make room."""

import json
import os
import signal
import subprocess
import sys

import pytest
from aiohttp import web

from gpu_scaler.cli import webui
from rig.process import wait_for
from rig.scripted import ScriptedOllama, ThreadedServer
from rig.serve import COMMAND

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signal")


def start(*command, flags=()):
    words = [*COMMAND, "run", "--url", "127.0.0.1:1", *flags, "--", *command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(words, env=os.environ | {"OPEN_WEBUI_API_KEY": "secret"}, text=True, **pipes)


def in_python(program):
    return sys.executable, "-c", program


def launcher_of(program):
    return f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {program!r}]); sys.exit(3)"


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("raise SystemExit(3)", 3),
        pytest.param("import os; os.kill(os.getpid(), 9)", 137, marks=not_on_windows),
        (None, 127),
    ],
    ids=["exits", "is killed", "is missing"],
)
def test_it_passes_on_the_exit_status_even_if_open_webui_is_down(program, status, tmp_path):
    with start(*(in_python(program) if program else [tmp_path / "absent"])) as run:
        assert "no GPU memory was set aside: cannot reach" in run.communicate(timeout=60)[1]
    assert run.returncode == status


def test_it_lasts_until_the_last_child_of_a_launcher_has_ended(tmp_path):
    game = f"import time; time.sleep(2); open({str(tmp_path / 'ended')!r}, 'w')"
    with start(*in_python(launcher_of(launcher_of(game)))) as run:
        assert run.wait(60) == 3 and (tmp_path / "ended").exists()


@not_on_windows
def test_a_signal_ends_the_wait_for_what_was_left_behind(tmp_path):
    left_behind = f"import sys; open({str(tmp_path / 'started')!r}, 'w'); sys.stdin.read()"
    with start(*in_python(launcher_of(left_behind))) as run:
        wait_for((tmp_path / "started").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(1)
        run.send_signal(signal.SIGINT)
        assert run.wait(10) == 3


@pytest.mark.parametrize(("flags", "cause"), [((), "cannot reach Open WebUI"), (("--vram", "8"), "needs a unit")])
def test_a_failure_that_steam_would_hide_is_shown_by_status(flags, cause):
    with start(*in_python("pass"), flags=flags) as run, ScriptedOllama() as ollama:
        run.communicate(timeout=60)
        text, as_json = (
            subprocess.run([*COMMAND, "status", "--ollama", ollama.url, *more], capture_output=True, text=True).stdout
            for more in ([], ["--json"])
        )
    (failure,) = json.loads(as_json)["failures"]
    assert "gpu-scaler run said" in failure and cause in failure and failure in text and "secret" not in text


def test_with_no_address_the_second_port_is_tried_and_no_login_goes_to_the_first(monkeypatch):
    logins = []

    def server(status):
        async def answer(request):
            logins.append(request.headers.get("Authorization"))
            return web.json_response({"version": "0.12.4"}, status=status)

        (application := web.Application()).router.add_get("/api/version", answer)
        return ThreadedServer(application)

    with server(404) as another_program, server(200) as open_webui:
        monkeypatch.setattr(webui, "USUAL_PORTS", (another_program.port, open_webui.port))
        assert webui.usual_address() == f"http://127.0.0.1:{open_webui.port}" and logins == [None, None]
