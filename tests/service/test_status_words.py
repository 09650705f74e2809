"""What the status says first, and that it is true."""

import re

import pytest

from gpu_scaler.core.state.history import CardUse, Hour, Snapshot
from gpu_scaler.core.state.holds import AN_ADMIN
from gpu_scaler.core.steps.records import AttemptFailed
from gpu_scaler.faults import forget_faults
from gpu_scaler.page.digest import Digest
from gpu_scaler.page.page import status_page
from gpu_scaler.page.report import Report, ServerReport
from gpu_scaler.page.text import headlines
from gpu_scaler.service.findings import way_past_serve
from gpu_scaler.service.status import full_report
from rig.scripted import MODEL
from rig.serve import Serve


async def report_of(service, *urls):
    servers = [service.runtime.server(service.valves, url, {}) for url in urls or [service.url]]
    return await full_report(servers, service.valves, service.runtime.store, 3600)


async def test_through_serve_all_is_well_until_ollama_is_also_connected_directly(start, real_stack, tmp_path):
    ollama, service = await start(sensor=None)
    service.valves.gpu_sources = ""
    forget_faults()
    with Serve(tmp_path / "home", ollama.url, ollama.card) as serve:
        assert headlines(await report_of(service, serve.url), str) == [
            "All is well: no reply was seen to be slow or lost. gpu-scaler serve is in use."
        ]
        (problem,) = (await report_of(service, serve.url, ollama.url)).problems
    assert problem.remedy.startswith(f"Remove the direct connection, http://localhost:{ollama.port},")


@pytest.mark.parametrize(
    ("direct", "behind", "is_the_same"),
    [
        ("desktop:11434", "localhost:11434", True),
        ("ollama:11434", "ollama:11434", True),
        ("localhost:11434", "localhost:11434", False),
        ("desktop:11436", "localhost:11434", False),
    ],
)
def test_the_ollama_behind_a_serve_is_told_from_others(direct, behind, is_the_same):
    reports = [ServerReport(f"http://{direct}"), ServerReport("http://desktop:11435", behind=f"http://{behind}")]
    assert [bool(way_past_serve(each, reports)) for each in reports] == [is_the_same, False]


def test_a_release_is_the_cause_whatever_still_lay_on_the_card_as_it_began():
    def snapshot(at, generator_mib, set_aside_for):
        card = CardUse(index="0", total_mib=8192, generator_mib=generator_mib, programs_mib={"": 100})
        return Snapshot(at=at, cards=[card], on_gpu={"m": 0}, set_aside_for=set_aside_for)

    snapshots = [snapshot(0, 2600, ""), snapshot(10, 2600, AN_ADMIN), snapshot(50, 0, AN_ADMIN)]
    (digest := Digest(0, 60, 100)).add(Hour(snapshots=snapshots))
    report = Report(60, 0, [digest.fill_in(ServerReport("here"))], "")
    assert (
        headlines(report, str)[0]
        == "Slow for 40 s, starting 10.0: an admin had released the GPU, and m ran on the CPU."
    )
    page = status_page(report)
    assert re.findall(r"</i>(.*?)</span>", page) == ["other programs", "the image generator", "m"]
    assert "<label" not in page


async def test_a_title_that_fails_with_its_chat_is_no_second_loss(start):
    _, service = await start()
    for is_a_task in (False, True):
        service.server.journal.note(MODEL, AttemptFailed("runner_crash", is_retried=False, is_a_task=is_a_task))
    assert "ended in an error: 1," in headlines(await report_of(service), str)[0]


async def test_only_a_chat_that_was_slow_hears_that_memory_is_free_again(start):
    ollama, service = await start("llama-8b", cooldown_seconds=0)
    await service.ask()
    ollama.card.fill()
    assert (await service.ask()).statuses
    ollama.card.set(other=0)
    assert (await service.ask(conversation="new")).statuses == [] and ollama.loaded.layers == 33
    assert (await service.ask()).statuses == ["GPU memory is free again: running all 33 layers on the GPU"]
