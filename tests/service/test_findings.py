"""Each finding appears with its cause, and goes when its remedy is followed."""

import time

import pytest

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.faults import recent_faults, report_fault
from gpu_scaler.service.status import full_report
from gpu_scaler.tenants.comfyui import ComfyUI
from rig import programs
from rig.card import GIB, MIB, Card
from rig.scripted import MODEL, Exporter, Fault


@pytest.fixture(autouse=True)
def no_earlier_faults():
    recent_faults.clear()


async def report_of(service):
    await service.runtime.watcher.refresh()
    return await full_report([service.server], service.valves, service.runtime.store, 3600)


async def findings(service):
    problems = (await report_of(service)).problems
    assert all(problem.remedy for problem in problems)
    return [f"{problem.text}. {problem.remedy}" for problem in problems]


def with_valves(service, **changes):
    service.valves = AdminValves(**service.valves.changed | changes)


async def test_an_exporter_that_was_replaced_leaves_no_fault(start):
    ollama, service = await start()
    with Exporter(ollama.card) as dead:
        pass
    sound = service.valves.gpu_sources
    with_valves(service, gpu_sources=f"{ollama.url} = {dead.url}")
    await service.ask()
    (finding,) = await findings(service)
    assert "no GPU reading: the exporter cannot be reached" in finding and (await report_of(service)).faults
    with_valves(service, gpu_sources=sound)
    assert (await findings(service), (await report_of(service)).faults) == ([], [])


async def test_any_other_fault_has_a_remedy_and_is_listed_for_an_hour(start):
    _, service = await start()
    report_fault("cannot do this", OSError("the disk is full"))
    assert "the disk is full" in (await findings(service))[0]
    recent_faults["cannot do this"] = recent_faults["cannot do this"]._replace(at=time.time() - 3700)
    assert await findings(service) == []


async def test_a_generator_that_is_down_elsewhere_or_on_another_card(start, tmp_path):
    ollama, service = await start()
    with programs.ComfyUI(ollama.card) as beside, programs.ComfyUI(Card(tmp_path / "other", 24 * GIB)) as other:
        for url, words in (
            (beside.url, ""),
            (other.url, "a card of 24.0 GiB"),
            ("http://comfyui.invalid", "gets no room"),
        ):
            service.tenants = [ComfyUI(service.runtime.http, url, "")]
            assert [words in text for text in await findings(service)] == [True] * bool(words)
        service.tenants[0].beside = ("none",)
        assert await findings(service) == []
    service.tenants = [ComfyUI(service.runtime.http, beside.url, "")]
    assert "does not answer" in (await findings(service))[0]


@pytest.mark.parametrize("calls_ollama_directly", [False, True])
async def test_clients_that_differ_are_named_with_the_option(start, calls_ollama_directly):
    ollama, service = await start()
    await service.ask()
    for context in (8192, 2048, 8192):
        assert await findings(service) == []
        if calls_ollama_directly:
            await service.server.client.load(MODEL, {"num_ctx": context})
        else:
            await service.ask(num_ctx=context)
    (finding,) = await findings(service)
    assert "reloaded 3 times in the last hour, because clients differ in num_ctx" in finding
    (server,) = (await report_of(service)).servers
    assert [entry.kind for entry in server.entries].count("load") == len(ollama.loads) == 4


async def test_the_cards_size_is_named_for_a_model_that_stays_slow_and_helps(start):
    ollama, service = await start("llama-8b", sensor=None, cooldown_seconds=0)
    ollama.card.fill(leave=3 * GIB)
    await service.ask()
    ollama.card.set(other=300 * MIB)
    await service.ask()
    assert ollama.loaded.layers < 33 and "(vram_size)" in (await findings(service))[-1]
    with_valves(service, vram_size="8GB")
    await service.ask()
    assert ollama.loaded.layers == 33 and "vram_size" not in str(await findings(service))


async def test_a_slow_model_is_explained_in_the_words_of_its_status_line(start):
    ollama, service = await start("llama-8b")
    ollama.card.fill(leave=3 * GIB)
    (line,) = (await service.ask()).statuses
    (finding,) = await findings(service)
    assert all(sentence in finding for sentence in line.split(". "))


async def test_a_request_is_one_crash_however_often_it_fails_and_other_errors_are_none(start):
    ollama, service = await start(sensor=None)
    ollama.faults = [Fault(), Fault()]
    assert (await service.ask()).whole
    ollama.faults = [Fault("model 'counter' not found", 2)]
    assert (await service.ask("count 100 120")).error
    (server,) = (await report_of(service)).servers
    assert [(entry.kind, entry.is_a_loss) for entry in server.entries if "failed (" in entry.text] == [
        ("crash", False),
        ("decision", False),
        ("decision", True),
    ]


async def test_a_release_that_ran_out_has_its_end_at_the_right_time(start, monkeypatch):
    _, service = await start()
    await service.order("release 10m")
    (promise,) = (await report_of(service)).servers[0].promises
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 1800)
    (server,) = (await report_of(service)).servers
    assert (server.promises, server.entries[-1].at) == ([], pytest.approx(promise.until, abs=1))


async def test_a_history_that_cannot_be_read_is_said_to_be_incomplete(start, monkeypatch):
    _, service = await start()

    async def hang_up(_):
        raise TimeoutError

    monkeypatch.setattr(service.runtime.store.backend, "get_many", hang_up)
    assert "Part of the history" in (await findings(service))[0]


async def test_an_ollama_with_two_names_shows_no_loads_that_did_not_happen(start):
    ollama, service = await start()
    service.urls.append(second := ollama.url.replace("127.0.0.1", "[::ffff:127.0.0.1]"))
    with_valves(
        service, gpu_sources=f"{service.valves.gpu_sources}; {service.valves.gpu_sources.replace(ollama.url, second)}"
    )
    await service.ask()
    servers = [service.runtime.server(service.valves, url, {}) for url in service.urls]
    for _ in range(4):
        report = await full_report(servers, service.valves, service.runtime.store, 3600)
    assert report.servers[1].version and [entry.kind for entry in report.servers[0].entries] == ["load"]
