"""The week of history, and the page that shows it."""

import json
import random
import re
import time
from html.parser import HTMLParser
from unittest.mock import Mock

import pytest

from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.history import (
    CRASH,
    HOUR_SECONDS,
    HOURS_KEPT,
    LOAD,
    MAX_ENTRIES,
    MAX_SNAPSHOTS,
    WEEK_SECONDS,
    CardUse,
    Entry,
    Hour,
    Rate,
    Snapshot,
    add_to_hour,
)
from gpu_scaler.core.state.holders import snapshot_of
from gpu_scaler.core.state.ledger import Cause, Hold, HoldKind, Ledger, ModelState, Placement, ServerState
from gpu_scaler.core.state.observation import Observation, Occupant, Request, Survey
from gpu_scaler.core.state.view import MachineView
from gpu_scaler.core.steps.records import Noted, Settled
from gpu_scaler.page.digest import Digest
from gpu_scaler.page.page import PAGE_DETAILS, status_page
from gpu_scaler.page.report import LoadedModel, Problem, Report, ServerReport
from gpu_scaler.page.text import headlines, report_text
from gpu_scaler.service.journal import Journal, Metrics
from gpu_scaler.service.status import full_report
from gpu_scaler.store import MemoryBackend, Store
from rig.card import GIB, MIB
from rig.fleet import paced_servers
from rig.service import service_for
from rig.weeks import full_weeks

HOSTILE = '"><script>alert(1)</script><img src=//example.com>'


def snapshot(at, mib=1000, name="m"):
    card = CardUse(index="0", total_mib=8192, models_mib={name: mib}, programs_mib={name: 500}, unnamed_mib=300)
    return Snapshot(at=at, cards=[card], on_gpu={name: 100})


def view_of(ledger, observation):
    return MachineView(ledger, observation, Request(id="", server="here", valves=AdminValves()), observation.at)


def nine_layers(**times):
    return Placement(
        epoch=1, options={}, num_gpu=None, layers=9, total_layers=9, context=0, cause=Cause.PRESSURE, **times
    )


def test_a_crowded_hour_keeps_its_peak_its_crash_and_its_counts():
    hour, rng = Hour(), random.Random(1)
    add_to_hour(hour, Hour(snapshots=[snapshot(0.5, 7000)], entries=[Entry(at=0, kind=CRASH, model="m", text="lost")]))
    for start in range(0, 3600, 60):
        loads = [Entry(at=start + n, kind=LOAD, model=f"m{n % 2}", text="Loaded") for n in range(60)]
        add_to_hour(
            hour, Hour(snapshots=[snapshot(start + n, rng.randrange(5000)) for n in range(0, 60, 3)], entries=loads)
        )
    assert len(hour.snapshots) == MAX_SNAPSHOTS and max(s.cards[0].models_mib["m"] for s in hour.snapshots) == 7000
    assert len(hour.entries) <= MAX_ENTRIES and hour.entries[0].kind == CRASH
    assert sum(entry.times for entry in hour.entries) == 3601


@pytest.mark.parametrize(("per_write", "seconds", "most_seconds_off"), [(5, 600, 15), (5, 3600, 60), (40, 3600, 60)])
def test_joined_events_stay_near_the_time_when_they_happened(per_write, seconds, most_seconds_off):
    hour, rng, times = Hour(), random.Random(2), []
    for start in range(0, seconds, 5):
        news = [start + rng.uniform(0, 5) for _ in range(per_write)]
        add_to_hour(hour, Hour(entries=[Entry(at=at, kind=CRASH, model="m", text="lost") for at in news]))
        times += news
    shown = [entry.at for entry in hour.entries for _ in range(entry.times)]
    assert max(abs(one - other) for one, other in zip(shown, sorted(times), strict=True)) <= most_seconds_off


async def test_a_week_is_kept_and_no_more(monkeypatch):
    store, start = Store(MemoryBackend()), time.time()
    journal = Journal("server", store, None)
    for hour in range(HOURS_KEPT + 30):
        monkeypatch.setattr(time, "time", lambda now=start + hour * HOUR_SECONDS: now)
        journal.note("m", Noted(str(hour)))
    assert await journal.read(0, (hours := []).append)
    assert [entry.text for hour in hours for entry in hour.entries] == [str(n) for n in range(30, HOURS_KEPT + 30)]
    assert len(store.backend.texts) == HOURS_KEPT


async def test_an_hour_in_a_later_format_is_left_as_it_is(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    store = Store(MemoryBackend())
    journal = Journal("server", store, None)
    journal.note("m", Noted("first"))
    await journal.flush()
    (key,) = store.backend.texts
    store.backend.keep(key, later := '{"format": 2}')
    journal.note("m", Noted("second"))
    assert not await journal.read(0, (hours := []).append)
    assert hours[0].entries[-1].text == "second" and await store.backend.get(key) == later


def test_a_cards_memory_is_dealt_out_among_its_holders():
    reading = (Card("id", "0", "GPU", 12 * GIB, GIB),)
    generator = Occupant(tenant="images", label="", least_bytes=4 * GIB)
    listings, survey = {"here": [Resident("m", "", 4 * GIB, 2 * GIB)]}, Survey(occupants=(generator,))
    programs = {"id": {"ollama.exe": 2 * GIB, "python3": 5 * GIB, "Game.exe": 3 * GIB, "tiny": MIB}}
    found = snapshot_of(
        view_of(Ledger(), Observation(at=1, listings=listings, reading=reading, survey=survey)), programs, {}
    )
    (card,) = found.cards
    assert (card.models_mib, card.generator_mib, card.programs_mib) == ({"m": 2048}, 5120, {"Game.exe": 3072})
    assert (card.unnamed_mib, found.on_gpu) == (1024, {"m": 50})


@pytest.mark.parametrize(
    ("at", "settled_at", "is_loading", "is_caught"),
    [
        (5, 20, False, False),
        (15, 20, False, True),
        (25, 20, False, False),
        (15, None, True, True),
        (15, None, False, False),
    ],
)
def test_a_load_under_way_is_not_put_down_to_another_program(at, settled_at, is_loading, is_caught):
    model = ModelState(names=["m"], placement=nine_layers(made_at=10, settled_at=settled_at))
    holds = {"request": Hold(kind=HoldKind.LOAD, since=10, until=40, size_bytes=GIB)} if is_loading else {}
    ledger = Ledger(servers={"here": ServerState(models={"m": model})}, holds=holds)
    assert view_of(ledger, Observation(at=at)).has_caught_a_load == is_caught


def test_the_gauge_of_layers_is_not_zeroed_by_a_snapshot_from_before_the_load():
    meter = Mock()
    metrics = Metrics(meter)
    metrics.count("here", "m", Settled(nine_layers(made_at=10, settled_at=20)))
    for at, on_gpu in ((5, {}), (25, {"m": 100}), (30, {}), (35, {})):
        metrics.show("here", Snapshot(at=at, cards=[], on_gpu=on_gpu))
    assert [call.args[0] for call in meter.create_gauge().set.call_args_list] == [9, 9, 9, 0]


async def test_the_speed_is_kept_for_each_placement(tmp_path):
    with paced_servers(tmp_path, 1) as (ollama,):
        async with service_for(ollama.url, ollama.exporter) as service:
            await service.ask("count 1 5")
            ollama.card.fill()
            await service.ask("count 1 9"), await service.ask("count 1 9")
            await service.until_leases(0)
            (server,) = (await full_report([service.server], service.valves, service.runtime.store, 60)).servers
            expected = [(17, 1, 5), (ollama.loaded.layers, 2, 18)]
    assert [(rate.layers, rate.replies, rate.tokens) for rate in server.rates] == expected


async def test_a_quiet_card_spares_the_list_of_models_and_any_change_does_not(tmp_path):
    with paced_servers(tmp_path, 1) as (ollama,):
        async with service_for(ollama.url, ollama.exporter) as service:
            await service.ask()
            looks = ollama.looks
            assert (await service.ask()).whole and ollama.looks == looks
            ollama.crash()
            assert (await service.ask()).whole and ollama.looks > looks


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.found.append((tag, dict(attrs)))


def report_of(name, days):
    now = 1e9
    times = range(int(now - days * 86400), int(now), 30)
    server = ServerReport(
        name,
        name,
        models=[LoadedModel(name, 3, 17, 4096, GIB, False)],
        snapshots=[snapshot(at, at // 600 % 50 * 100, name) for at in times],
        entries=[Entry(at=at, kind=CRASH, model=name, text=name) for at in times[::10]],
        rates=[Rate(model=name, layers=3, total_layers=17, replies=1, tokens=50, seconds=4)],
    )
    return Report(now, times[0], [server], "SQLite", [name], [Problem(name, name)])


def test_every_name_stays_text_and_nothing_is_loaded():
    tags = Tags(html := status_page(report_of(HOSTILE, 0.01))).found
    assert [tag for tag, _ in tags if tag in ("script", "img")] == ["script"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in tags) and "<td>12.5</td>" in html


def test_a_week_makes_a_small_page():
    html = status_page(report_of("m", 7))
    assert re.findall(r'<label for="(\w+)"', html) == ["Hour", "Day", "Week"] and len(html) < 100_000


async def test_ten_servers_weeks_are_counted_whole_and_fit_into_a_chat(tmp_path):
    with paced_servers(tmp_path, 10) as ollamas:
        async with service_for(ollamas[0].url, backend=MemoryBackend()) as service:
            servers = [service.runtime.server(service.valves, each.url, {}) for each in ollamas]
            for key, text in full_weeks([server.key for server in servers], time.time(), share=0.05):
                service.runtime.store.backend.keep(key, text)
            report = await full_report(servers, service.valves, service.runtime.store, WEEK_SECONDS, PAGE_DETAILS)
    html, hours = status_page(report), HOURS_KEPT - 1
    assert len(json.dumps([html, report_text(report, with_history=True)])) < 100_000
    assert re.findall(r' Week">.*?crashed requests: (\d+)', html) == [str(hours * 3)] * 10
    assert sum(len(server.snapshots) + len(server.entries) for server in report.servers) <= 2 * PAGE_DETAILS


def test_thinning_keeps_the_peak_and_the_times_of_a_slow_spell():
    digest, now = Digest(0, WEEK_SECONDS, 30), WEEK_SECONDS
    for start in range(0, now, HOUR_SECONDS):
        snapshots = [snapshot(at, 7000 if at == 300_000 else 1000) for at in range(start, start + HOUR_SECONDS, 300)]
        for each in snapshots:
            each.on_gpu |= {"m": 25} if 72_600 <= each.at <= 81_600 else {"titles": 0}
            each.cards[0].programs_mib, each.helpers = {"Fox Hunt": 8192 * (each.on_gpu["m"] < 100)}, ("titles",)
        digest.add(Hour(snapshots=snapshots))
    server = digest.fill_in(ServerReport("here"))
    assert len(server.snapshots) <= 30 and max(each.cards[0].models_mib["m"] for each in server.snapshots) == 7000
    assert headlines(Report(now, 0, [server], ""), lambda at: time.strftime("%H:%M", time.gmtime(at))) == [
        "Slow for 150 min, starting 20:10: Fox Hunt held 8.0 GiB, and m was down to 25% on the GPU."
    ]


def test_a_game_that_the_driver_does_not_name_is_named_by_what_serve_has_measured():
    seen = Observation(at=1, listings={"here": []}, reading=(Card("id", "0", "GPU", 12 * GIB, 3 * GIB),))
    (card,) = snapshot_of(view_of(Ledger(), seen), {}, {"Fox Hunt": 8 * GIB, "Toy": 0}).cards
    assert (card.programs_mib, card.unnamed_mib) == ({"Fox Hunt": 8192}, 1024)


def test_a_game_that_passes_is_not_blamed_for_a_model_that_is_too_large():
    def causes(percent_beside_the_game):
        snapshots = [snapshot(at) for at in range(0, 3000, 100)]
        for each in snapshots:
            is_playing = 1000 <= each.at <= 1500
            each.on_gpu = {"m": percent_beside_the_game if is_playing else 60}
            each.cards[0].programs_mib = {"Fox Hunt": 4000 * is_playing}
        (digest := Digest(0, 3000, 100)).add(Hour(snapshots=snapshots))
        return [(spell.start, spell.end, spell.holder) for spell in digest.fill_in(ServerReport("here")).spells]

    assert causes(60) == [(0, 2900, "")]
    assert causes(20) == [(0, 900, ""), (1000, 1500, "Fox Hunt"), (1600, 2900, "")]


def test_of_two_games_in_a_row_each_is_blamed_for_its_own_time():
    snapshots = [snapshot(at) for at in range(0, 600, 100)]
    games = [("Fox Hunt", 0), ("Fox Hunt", 4000), ("Fox Hunt", 4000), ("Owl", 0), ("Owl", 3000), ("Owl", 3000)]
    for each, (name, mib) in zip(snapshots, games, strict=True):
        each.on_gpu, each.set_aside_for, each.cards[0].programs_mib = {"m": 0}, name, {name: mib}
    # The generator has not let go yet.
    snapshots[0].cards[0].generator_mib = 7000
    (digest := Digest(0, 600, 100)).add(Hour(snapshots=snapshots))
    spells = [
        (each.start, each.end, each.holder, each.held_mib) for each in digest.fill_in(ServerReport("here")).spells
    ]
    assert spells == [(0, 200, "Fox Hunt", 4000), (300, 500, "Owl", 3000)]
