"""A failure names where it came from: Ollama, `serve`, the connection, a key, or the model's own text."""

import signal
import subprocess

import pytest

from gpu_scaler.cli.webui import FUNCTION_FILE
from rig.card import GIB
from rig.games import COMMAND, environment
from rig.ollama import SMOL
from rig.programs import ComfyUI
from rig.scripted import MODEL, Fault
from rig.serve import Serve

QUOTED = "error parsing tool call: raw='Cannot connect to host db:5432', err=invalid character 'C'"


def with_less_patience(webui):
    source, changes = (
        FUNCTION_FILE.read_text(),
        (("RESTART_SECONDS = 30.0", "30.0"), ("_SIGN_OF_LIFE_SECONDS = 10", "10")),
    )
    for line, seconds in changes:
        assert source.count(line) == 1
        source = source.replace(line, line.replace(seconds, "1"))
    webui.admin.install(source)


@pytest.mark.parametrize("tokens", [0, 3])
def test_what_a_model_says_of_a_connection_is_not_believed(scripted, deferring, webui, page, tokens):
    def asked(server):
        server.faults = [Fault(QUOTED, tokens)]
        return page.chat(MODEL).ask("count 1 9").error, len(server.chats)

    assert asked(scripted) == (QUOTED, 1)
    ((_, behind_serve),) = deferring()
    assert asked(behind_serve) == (QUOTED, 1)


@pytest.mark.usefixtures("later_ollama")
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hangs"])
def test_a_serve_that_goes_away_in_mid_reply_is_named(webui, ollama, smol, tmp_path, how):
    with Serve(tmp_path, ollama.url, ollama.card) as serve:
        with_less_patience(webui)
        webui.connect(serve.url)
        reply = smol(max_tokens=400).send("Tell me a long story about a fox.").wait_for_words()
        serve.process.send_signal(how)
        for error in (reply.wait().error, smol().ask().error):
            assert "gpu-scaler serve" in error and "Ollama" not in error and "Error" not in error
        assert reply.text


@pytest.mark.usefixtures("later_ollama")
def test_with_no_model_to_chat_with_the_command_still_names_the_cause(webui, ollama, smol, tmp_path):
    with Serve(tmp_path, ollama.url, ollama.card) as serve:
        webui.connect(serve.url)
        assert smol().ask().whole
    assert SMOL not in webui.models()
    status = subprocess.run([COMMAND, "status", webui.url], env=environment(webui), capture_output=True, text=True)
    assert f"gpu-scaler serve at http://localhost:{serve.port} gives no report" in status.stdout
    assert '| "Model was not found"' in (FUNCTION_FILE.parents[1] / "docs/troubleshooting.md").read_text()


@pytest.mark.parametrize("whose", ["serve", "the generator"])
def test_an_image_that_fails_for_a_wrong_key_says_so(scripted, deferring, webui, whose):
    ((serve, behind_serve),) = deferring()
    if whose == "serve":
        # As from a container.
        webui.connect(serve.url, configs={"0": {"key": "wrong", "headers": {"X-Forwarded-For": "192.0.2.1"}}})
    with ComfyUI(behind_serve.card, 5 * GIB, None if whose == "serve" else "Bearer right") as generator:
        webui.use_generator(generator, "wrong")
        try:
            answer = webui.http.post("/api/v1/images/generations", json={"prompt": "A fox"}).text
        finally:
            webui.use_generator(None)
    assert whose in answer and "is wrong" in answer and "Close other programs" not in answer
