"""Choosing a server: the rules as a pure function, and the service in front of scripted servers."""

import asyncio
import time
from dataclasses import replace

import pytest

from gpu_scaler.core.errors import failure_from
from gpu_scaler.core.planner.forecast import Candidate, LoadedCopy, RequestNeeds, ServerSummary
from gpu_scaler.core.planner.route import (
    book,
    can_be_cured_in_place,
    choose_server,
    is_the_servers_fault,
    model_on,
    note_queueing,
    rest,
)
from gpu_scaler.core.settings.names import server_key
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import FleetState, Pace
from gpu_scaler.core.state.observation import Role
from gpu_scaler.service.findings import valve_problems
from gpu_scaler.store import MemoryBackend
from rig.card import GIB
from rig.fleet import fleet_service, paced_servers
from rig.scripted import Fault, counted
from rig.service import until

PACE = Pace(load_seconds=6, token_seconds=0.02, reply_tokens=200)


def server(key, share=None, room=12, lasting=None, pace=PACE, answers=True, in_use=0, **traffic):
    summary = ServerSummary(
        answers=answers,
        loaded={} if share is None else {"m": LoadedCopy(share, 4096)},
        room_bytes=None if room is None else room * GIB,
        lasting_room_bytes=None if room is None else (lasting or room) * GIB,
        in_use_bytes=in_use * GIB,
        paces={"m": pace} if pace else {},
    )
    return Candidate(key, "m", summary, **traffic)


FAST = PACE.model_copy(update={"token_seconds": 0.005})
CHOICES = {
    "a loaded model": ([server("a"), server("b", 1)], {}, "b", "loaded there"),
    "a load under way": ([server("a"), server("b", is_on_its_way=True)], {}, "b", "soonest"),
    "the prompt cache": ([server("a", 1), server("b", 1)], {"home": "b"}, "b", "conversation is there"),
    "a queue that costs less than a load": ([server("a"), server("b", 1, queue=2)], {"home": "b"}, "b", "is there"),
    "a queue that costs more": ([server("a"), server("b", 1, queue=4)], {"home": "b"}, "a", "queue is shorter"),
    "short queues that add up": ([server("a"), server("b", 1, queue=1)], {"queued_seconds": 5}, "a", "is shorter"),
    "but none just now": ([server("a"), server("b", 1)], {"queued_seconds": 50}, "b", "loaded there"),
    "or no spare server": ([server("a", in_use=9), server("b", 1, queue=1)], {"queued_seconds": 50}, "b", "loaded"),
    "or only a small card": ([server("a", room=3), server("b", 1, queue=1)], {"queued_seconds": 50}, "b", "loaded"),
    "parallel slots": ([server("a"), server("b", 1, queue=4)], {"home": "b", "slots": 4}, "b", "is there"),
    "a much faster server": ([server("a", 1), server("b", 1, pace=FAST)], {"home": "a"}, "b", "loaded there"),
    "an untried server": ([server("a", pace=None), server("b", 1)], {"home": "b"}, "b", "is there"),
    "a GPU against a CPU": ([server("a", 0.3, room=3), server("b")], {"home": "a"}, "b", "more of the model"),
    "the same, with no sensors": ([server("a", 0.3, None), server("b", room=None)], {"home": "a"}, "b", "more of"),
    "two small cards": ([server("a", room=4), server("b", 0.5, room=4)], {"home": "b"}, "b", "is there"),
    "another model in use": ([server("a", in_use=9), server("b")], {}, "b", "soonest"),
    "another context": ([server("a"), server("b", 1)], {"context": 8192}, "a", "soonest"),
    "a preference": ([server("a", 1), server("b", rank=1), server("c", rank=0)], {"home": "a"}, "c", "preferred"),
    "a preferred server with a game": ([server("a"), server("b", room=3, rank=0)], {}, "a", "soonest"),
    "a lull in that game": ([server("a", 1), server("b", lasting=3, rank=0)], {"home": "a"}, "a", "is there"),
    "a crowded preferred server": ([server("a", 1), server("b", 1, rank=0, queue=5)], {}, "a", "loaded there"),
    "a title": ([server("a", rank=0), server("b", 0, queue=3)], {"is_chat": False}, "b", "no load"),
    "a silent home": ([server("a", 1, answers=False), server("b")], {"home": "a"}, "b", "not available"),
    "a resting server": ([server("a", 1, is_resting=True), server("b")], {}, "b", "soonest"),
    "only a resting one": ([server("a", answers=False), server("b", is_resting=True)], {}, "b", "soonest"),
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_choice_and_its_reason(case):
    candidates, asked, key, reason = CHOICES[case]
    choice = choose_server(RequestNeeds(need_bytes=6 * GIB, reserve_bytes=GIB, prompt_tokens=500, **asked), candidates)
    assert choice.key == key and reason in choice.reason


@pytest.mark.parametrize(("prompt_tokens", "key"), [(200, "a"), (12_000, "b")])
def test_a_long_chat_leaves_a_server_that_would_read_it_again_on_the_cpu(prompt_tokens, key):
    needs = RequestNeeds(home="a", need_bytes=10 * GIB, reserve_bytes=GIB, prompt_tokens=prompt_tokens)
    assert choose_server(needs, [server("a", room=0), server("b", room=3)]).key == key


def test_models_that_cannot_be_estimated_spread_out_too():
    candidates = [server("a", 1, pace=None, queue=40), server("b", 1, pace=None)]
    assert choose_server(RequestNeeds(home="a"), candidates).key == "b"


@pytest.mark.parametrize("status", [401, 403, 429, 502, 503, 504])
def test_a_proxys_refusal_moves_a_request(status):
    failure = failure_from("Open WebUI: Server Connection Error", status)
    assert is_the_servers_fault(failure, is_loaded=True, is_last_resort=False) and not can_be_cured_in_place(failure)


def test_a_server_that_failed_with_one_model_keeps_its_other_chats():
    def chosen(resting_model):
        fleet = FleetState()
        rest(fleet, model_on("a", resting_model), 120, 0)
        return book(fleet, "request", True, RequestNeeds(home="a"), [server("a", 1), server("b")], 1).key

    assert (chosen("other"), chosen("m")) == ("a", "b")


@pytest.mark.parametrize(("pause_seconds", "keys"), [(10, "bbbabbba"), (200, "bbbbbbbb")])
def test_queues_are_added_up_until_a_load_or_a_quiet_spell(pause_seconds, keys):
    fleet, chosen = FleetState(), ""
    for now in range(0, 8 * pause_seconds, pause_seconds):
        busy = replace(server("b", 1).summary, requests=frozenset({"another"}))
        choice = book(fleet, "request", True, RequestNeeds(model="m"), [server("a"), Candidate("b", "m", busy)], now)
        note_queueing(fleet, "m", choice, now)
        chosen += choice.key
    assert chosen == keys


def test_there_is_no_choice_when_no_server_answers():
    assert choose_server(RequestNeeds(), [server("a", answers=False)]) is None


def test_a_rest_doubles_but_not_for_requests_that_fail_together():
    fleet, seconds = FleetState(), []
    for now in (0, 1, 11, 40, 100, 200, 400):
        rest(fleet, "a", 10, now)
        seconds.append(fleet.rests["a"].seconds)
    assert seconds == [10, 10, 20, 40, 80, 160, 160]


def test_preferred_servers_as_people_type_them():
    ranks = AdminValves(preferred_servers=" Desktop, http://NAS:11434/ ; 127.0.0.1:8").typed.server_ranks
    assert [ranks[key] for key in ("http://desktop:11434", "http://nas:11434", "http://localhost:8")] == [0, 1, 2]
    assert "Preferred servers" in AdminValves(preferred_servers="ftp://x").mistakes[0]


async def test_a_preferred_server_that_is_no_connection_is_named():
    (problem,) = await valve_problems(AdminValves(preferred_servers="desktp"), [])
    assert "http://desktp:11434, which is not a connection" in problem


@pytest.fixture
def two(tmp_path):
    with paced_servers(tmp_path, 2) as servers:
        yield servers


def loads(servers):
    return [len(each.loads) for each in servers]


@pytest.mark.parametrize("has_sensors", [True, False])
async def test_two_workers_agree_and_a_title_with_its_chat_costs_one_load(two, has_sensors):
    two[0].load_seconds = two[1].load_seconds = 0.2
    backend = MemoryBackend()
    async with (
        fleet_service(two, has_sensors, backend) as first,
        fleet_service(two[::-1], has_sensors, backend) as second,
    ):
        answers = await asyncio.gather(first.ask(role=Role.LEADING_TASK), second.ask())
        answers += [await worker.ask() for worker in (first, second) * 3]
        answers.append(await second.ask(conversation="another", role=Role.LONE_TASK))
    assert all(answer.whole for answer in answers) and sorted(loads(two)) == [0, 1]


async def test_a_burst_spreads_out_once_the_queue_costs_more_than_a_load(two):
    # A load costs 30 replies, so that a busy machine, which slows the replies, does not change the answer.
    for each in two:
        each.token_seconds, each.load_seconds = 0.01, 1.5
    async with fleet_service(two) as service:
        await service.ask("count 1 5")
        await asyncio.gather(*(service.ask("count 1 5", f"chat {n}") for n in range(2)))
        assert loads(two) == [1, 0]
        # On a slow machine, the queue would otherwise drain as fast as the burst is routed.
        two[0].holds_at_token = two[0].tokens_written
        burst = asyncio.gather(*(service.ask("count 1 5", f"chat {n}") for n in range(2, 62)))
        await until(lambda: len(two[1].chats) >= 3)
        two[0].holds_at_token = None
        assert all(answer.whole for answer in await burst)
    assert loads(two) == [1, 1]


@pytest.mark.parametrize("has_sensors", [True, False])
async def test_a_card_that_fills_up_in_mid_reply_moves_the_reply(two, has_sensors):
    two[0].holds_at_token = 10
    async with fleet_service(two, has_sensors) as service:
        asking = asyncio.create_task(service.ask("count 1000 1030"))
        await until(lambda: two[0].tokens_written == 10)
        two[0].card.set(other=4 * GIB)
        two[0].holds_at_token = None
        answer = await asking
        assert (answer.text, answer.url, two[1].loaded.layers) == (counted(1000, 1030), two[1].url, 17)
        assert answer.statuses == ["The server ran out of GPU memory, so another one is answering"]
        assert (await service.ask()).url == two[1].url and loads(two) == [1, 1]


@pytest.mark.parametrize("fault", [Fault("", 3, spares_runner=True), Fault(tokens=3)], ids=["dropped", "roomy crash"])
async def test_a_failure_that_says_nothing_against_the_server_is_retried_there(two, fault):
    two[0].faults = [fault]
    async with fleet_service(two) as service:
        assert (await service.ask("count 1000 1010")).text == counted(1000, 1010)
    assert not two[1].chats


@pytest.mark.parametrize(
    ("text", "is_moved"),
    [("no kernel image is available", True), ("exceeds the context", False), ("invalid format", False)],
)
async def test_an_error_of_the_server_moves_a_request_and_one_of_the_request_does_not(two, text, is_moved):
    two[0].faults = [Fault(text)]
    async with fleet_service(two) as service:
        assert ((await service.ask()).whole, bool(two[1].chats)) == (is_moved, is_moved)


async def test_a_reply_is_not_continued_on_other_weights(two):
    two[0].faults, two[1].digest_start = [Fault(tokens=6)], 7
    async with fleet_service(two, has_sensors=False) as service:
        assert (await service.ask("count 1000 1010")).text == counted(1000, 1010)
    assert not two[1].chats


async def test_a_server_that_falls_asleep_in_mid_reply(two, monkeypatch):
    monkeypatch.setattr("gpu_scaler.service.job._ASK_AFTER_SECONDS", 0.1)
    two[0].holds_at_token = 10
    async with fleet_service(two, preferred_servers=two[0].url) as service:
        asking = asyncio.create_task(service.ask("count 1000 1030"))
        await until(lambda: two[0].tokens_written == 10)
        two[0].is_asleep, two[0].holds_at_token = True, None
        answer = await asking
        assert (answer.text, answer.url) == (counted(1000, 1030), two[1].url)
        assert not service.runtime.watcher.summaries.summary(server_key(two[0].url)).answers
        assert (await service.ask()).url == two[1].url
        two[0].is_asleep, deadline = False, time.monotonic() + 20
        while (await service.ask()).url != two[0].url:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.2)


async def test_a_silent_server_is_waited_for_when_the_other_is_silent_too(two, monkeypatch):
    monkeypatch.setattr("gpu_scaler.service.job._ASK_AFTER_SECONDS", 0.1)
    two[0].holds_at_token, two[1].is_asleep = 10, True
    async with fleet_service(two, preferred_servers=two[0].url) as service:
        await service.ask()
        service.runtime.watcher.summaries.note_silence(server_key(two[1].url), time.time())
        asking = asyncio.create_task(service.ask("count 1000 1030"))
        await until(lambda: two[0].tokens_written == 10)
        two[0].is_asleep, two[0].holds_at_token = True, None
        await asyncio.sleep(3)
        two[0].is_asleep = two[1].is_asleep = False
        assert ((await asking).text, len(two[0].chats)) == (counted(1000, 1030), 2)


async def test_a_request_looks_at_one_server_however_many_there_are(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_scaler.service.watcher._ROUND_SECONDS", 600)
    with paced_servers(tmp_path, 8) as servers:
        async with fleet_service(servers, share_gpu=False) as service:
            await service.ask()
            await until(lambda: all(each.looks for each in servers))
            # The watcher looks once more at a server on which a model has appeared.
            await asyncio.sleep(1.5)
            before = sum(each.looks for each in servers)
            for number in range(5):
                await service.ask(conversation=f"chat {number % 2}")
            assert sum(each.looks for each in servers) - before == 5
