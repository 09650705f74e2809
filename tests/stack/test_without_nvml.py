"""Open WebUI cannot see the card, as in a container: with no sensor at all, and with an exporter."""

import re
import time

import pytest
from typer.testing import CliRunner

from gpu_scaler.cli.app import app
from gpu_scaler.core.memory.cards import Card
from rig.card import GIB, MIB
from rig.ollama import DICTATION, SMOL, Ollama
from rig.page import Page
from rig.scripted import Exporter
from rig.webui import OpenWebUI

SCRATCH = 32 * MIB


@pytest.fixture(scope="module")
def webui_server(ollama_server, tmp_path_factory):
    with OpenWebUI(tmp_path_factory.mktemp("container"), ollama_server.url) as server:
        yield server


@pytest.fixture
def exporter(ollama):
    with Exporter(ollama.card) as server:
        yield server


@pytest.mark.slow
def test_a_quiet_card_with_titles_loads_once(smol, ollama, webui):
    webui.set_valves(cooldown_seconds=0)
    chat = smol(num_ctx=6144)
    assert all(chat.ask(tasks=["title_generation"]).statuses == [] for _ in range(3))
    assert (ollama.loads, webui.said()) == ([-1], [])


def test_a_squeeze_is_survived_and_the_model_returns(smol, ollama, webui):
    ollama.card.set(scratch=SCRATCH)
    chat = smol()
    chat.ask()
    ollama.card.fill()
    assert all(chat.ask().whole for _ in range(3))
    assert (ollama.crashes, ollama.layers, len(ollama.loads)) == (1, 0, 2)
    ollama.card.set(other=0)
    webui.set_valves(cooldown_seconds=1)
    time.sleep(1)
    assert chat.ask().statuses == ["GPU memory is free again: running all 31 layers on the GPU"]


@pytest.mark.slow
def test_a_squeeze_in_mid_reply(smol, ollama):
    undisturbed = smol(max_tokens=24).ask(DICTATION).text
    ollama.card.set(scratch=SCRATCH)
    reply = smol(max_tokens=24).send(DICTATION).wait_for_words()
    ollama.card.fill()
    assert (reply.wait().text, ollama.crashes) == (undisturbed, 1)


@pytest.mark.slow
def test_a_remembered_count_is_never_sent_to_a_card_that_it_would_hang(smol, ollama, smol_bytes):
    ollama.card.set(scratch=2 * GIB - smol_bytes + 20 * MIB)
    easy, demanding = smol(), smol()
    assert demanding.ask().whole
    assert 0 < ollama.layers < 31
    ollama.mark()
    assert easy.ask().whole and demanding.ask().whole
    assert ollama.loads == []
    ollama.unload()
    ollama.card.set(scratch=0)
    ollama.card.fill(leave=645 * MIB)
    assert demanding.ask().whole
    assert ollama.loads == [-1]


@pytest.mark.slow
def test_a_users_count_that_is_too_high_fails_once(smol, ollama, smol_bytes):
    ollama.card.set(runtime=400 * MIB)
    ollama.card.fill(leave=smol_bytes + 360 * MIB)
    chat = smol(num_gpu=99)
    assert all(chat.ask().whole for _ in range(3))
    ollama.unload()
    assert chat.ask().whole
    assert ollama.loads.count(99) == 1


def test_the_size_valve_enforces_a_limit(smol, ollama, webui):
    ollama.card.set(total=1300 * MIB)
    chat = smol()
    chat.ask()
    webui.set_valves(vram_size="1300 mb", scaling_start=35, tolerance=0)
    assert all(chat.ask().whole for _ in range(2))
    assert ollama.card.used < 0.35 * 1300 * MIB
    assert len(ollama.loads) == 2


@pytest.mark.slow
def test_wavering_memory_reloads_nothing(smol, ollama):
    for turn in range(6):
        assert smol(max_tokens=1).ask("Hi").whole
        ollama.card.fill(leave=(150, 250)[turn % 2] * MIB)
    assert ollama.loads == [-1]


def test_an_exporter_prevents_the_crash_and_only_its_server_is_touched(ollama, webui, exporter, tmp_path):
    with Ollama(tmp_path).with_smol() as other, Exporter(other.card) as other_exporter:
        webui.connect(ollama.url, other.url, configs={"1": {"prefix_id": "other"}})
        sources = f"{ollama.url.upper()}/ = {exporter.url[7:]} cards 0; localhost:{other.port}={other_exporter.url}"
        webui.set_valves(gpu_sources=sources)
        with Page(webui) as page:
            chats = [page.chat(model, num_ctx=8192, max_tokens=4) for model in (SMOL, f"other.{SMOL}")]
            assert all(chat.ask().whole for chat in chats)
            ollama.card.set(scratch=SCRATCH)
            ollama.card.fill()
            assert all(chat.ask().whole for chat in chats * 2)
        assert (len(ollama.loads), ollama.crashes, other.loads) == (2, 0, [-1])


def test_a_load_that_no_reading_saw_is_protected_from_the_next_reading_on(smol, ollama, webui, exporter):
    webui.set_valves(gpu_sources=f"{ollama.url} = {exporter.url}")
    ollama.card.set(scratch=SCRATCH)
    chat, exporter.page = smol(), "DCGM_FI_DEV_FB_USED{gpu= x"
    assert chat.ask().whole
    exporter.page = None
    assert chat.ask().whole
    ollama.card.fill()
    assert (chat.ask().whole, len(ollama.loads), ollama.crashes) == (True, 2, 0)


@pytest.mark.slow
def test_a_late_first_reading_does_not_keep_a_model_on_the_cpu(smol, ollama, webui, exporter):
    webui.set_valves(gpu_sources=f"{ollama.url} = {exporter.url}", cooldown_seconds=4)
    ollama.card.fill()
    chat, exporter.page = smol(max_tokens=1), "DCGM_FI_DEV_FB_USED{gpu= x"
    assert chat.ask().whole and ollama.layers == 0
    ollama.card.set(other=0)
    exporter.page = None
    assert chat.ask().whole
    time.sleep(4)
    assert chat.ask().whole and ollama.layers == 31


@pytest.mark.parametrize(
    ("page_text", "seconds", "cause"),
    [
        ("#" * (5 * MIB), 0, "over the limit of 4 MiB"),
        ("DCGM_FI_DEV_FB_USED{gpu= x", 0, "malformed"),
        (None, 30, "takes over"),
    ],
    ids=["oversized", "malformed", "slow"],
)
def test_a_bad_exporter_is_named_and_chats_go_on(smol, ollama, webui, exporter, page_text, seconds, cause):
    exporter.page, exporter.delay_seconds = page_text, seconds
    webui.set_valves(gpu_sources=f"{ollama.url} = {exporter.url}")
    assert all(smol(max_tokens=1).ask().whole for _ in range(2))
    (line,) = webui.said()
    assert cause in line and f"localhost:{exporter.port}" in line


def test_doctor_and_status(smol, ollama, webui, exporter, monkeypatch):
    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, webui.url], env={"OPEN_WEBUI_API_KEY": webui.token})

    # From here the card can be read, as it can on the host of a container.
    monkeypatch.setattr("gpu_scaler.sensors.local.LocalSensor.read", lambda _: [Card("id", "0", "GPU", GIB, GIB)])
    assert re.search(r"warning +Games get no help .*\n.*gpu-scaler serve --at-login", run("doctor").output)
    webui.set_valves(gpu_sources=f"{ollama.url} = {exporter.url}")
    healthy = run("doctor")
    assert healthy.exit_code == 0 and "warning" not in healthy.output and "from the exporter" in healthy.output
    # As from the host of a container, where Ollama has another address than the valves know.
    assert run("doctor", "--ollama", f"{ollama.url}/other").output.count("not a connection") == 0
    smol(num_gpu=12).ask()
    status = run("status").output
    assert f"{SMOL}: 12 of 31 layers on the GPU, context 8192" in status
    assert f"{100 * ollama.card.used / (2 * GIB):.0f}%" in status

    webui.toggle()
    webui.set_valves(gpu_sources="http://typo:11434 = local", pinned_models="absent")
    sick = run("doctor")
    assert sick.exit_code == 1
    for words in ("switched off", "gpu-scaler install", "typo:11434, which is not a connection", "ollama pull absent"):
        assert words in sick.output
    refused = CliRunner().invoke(app, ["doctor", webui.url], env={"OPEN_WEBUI_API_KEY": "wrong"})
    assert refused.exit_code == 1 and "did not accept the key" in refused.output
