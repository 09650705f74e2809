"""The watcher's rules, holds for other programs, and small jobs, in memory."""

from dataclasses import replace
from functools import reduce
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_scaler.core.errors import FailureKind, failure_from
from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.memory.series import extended, is_filling_up, left_since
from gpu_scaler.core.state.holds import holds_of
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES, HoldKind, Lesson, ModelState
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.events import AskTenants, Defer, Requested, Watched
from gpu_scaler.core.steps.preempt import LEAD_SECONDS, WATCH_OWNER
from gpu_scaler.core.steps.records import Action, DueBack
from rig.card import GIB, MIB
from rig.world import NAME, World

both_generations = pytest.mark.parametrize("version", ["0.24.0", "0.32.15"])


def falling(*free_mib, seconds=0.5):
    return [(index * seconds, free * MIB) for index, free in enumerate(free_mib)]


@pytest.mark.parametrize(
    ("free_lately", "is_a_sign"),
    [
        (falling(*range(1900, 700, -128)), True),
        (falling(*range(1900, 1000, -128)), False),
        (falling(2540, 2240, 1940, 1640, seconds=1), False),
        (falling(*range(750, 100, -100), seconds=2.5), True),
        (falling(*range(1050, 300, -100), seconds=2.5), False),
        (falling(*range(750, 100, -100), seconds=30), False),
        (falling(1800, 1544, 1288, 1032, 776, seconds=1), True),
        (falling(700, 572, 444, 316, 188), True),
        (falling(*range(1300, 50, -10)), True),
        (falling(1900, 1900, 100, 100), False),
        (falling(500, 400, 300, 200, 100), False),
        (falling(9000, 8872, 8744, 8616, 8488, 8360, 8232, 8104), False),
        (falling(1400, 1000, 1400, 1000, 550), False),
        (falling(2000, 1992, 1984, 1084), False),
        (falling(12000, 11600, 6900, 5900, 5600), False),
        ([], False),
    ],
    ids=[
        "a game",
        "a game with time to spare",
        "three video streams",
        "a slow creep",
        "a slow creep with time to spare",
        "steps that are far apart",
        "in jumps",
        "little room",
        "creeping",
        "one jump",
        "a desktop",
        "much room",
        "swinging",
        "a waver and a jump",
        "another client's load",
        "nothing",
    ],
)
def test_what_is_a_sign_that_the_card_is_filling_up(free_lately, is_a_sign):
    series = reduce(lambda points, sample: extended(points, *sample), free_lately, [])
    now, free_bytes = free_lately[-1] if free_lately else (0, 0)
    assert is_filling_up(series, Card("gpu", "0", "GPU", 24 * GIB, free_bytes), now, leaving_seconds=2.6) == is_a_sign


@given(st.lists(st.tuples(st.floats(0.25, 600), st.integers(0, 8000)), min_size=60, max_size=200), st.floats(0, 1))
def test_a_thinned_series_is_bounded_and_never_hides_a_peak_of_use(moves, share):
    samples = list(zip(accumulate(seconds for seconds, _ in moves), (mib * 16 * MIB for _, mib in moves), strict=True))
    series, start = reduce(lambda points, sample: extended(points, *sample), samples, []), samples[-1][0] * share
    assert len(series) <= 48 and min(left_since(series, start)) <= min(left_since(samples, start))


def watch(world, worker="one"):
    """The models that leave, and the one that is due back."""
    left, event = [], Watched(world.request(worker, model=""))
    while (outcome := world.play(event)).effects:
        (eviction,) = outcome.effects
        left.append(name := eviction.occupant.model)
        world.unload(eviction.occupant)
        assert left.count(name) == 1
    world.asked_to_leave = frozenset()
    return left, next((record.hold.model for record in outcome.records if isinstance(record, DueBack)), "")


def grow(world, steps=4, step_bytes=256 * MIB):
    """Returns the models that left for it."""
    left = []
    for _ in range(steps):
        world.wait(0.5)
        world.other += min(step_bytes, world.free)
        left += watch(world)[0]
    return left


def chatted_with(**settings):
    world = World(**settings)
    world.expires_at = world.now + 300
    world.chat()
    return world


def test_one_worker_leads_and_another_takes_over_when_it_dies():
    world = World()

    def leader_after(seconds, *workers):
        world.wait(seconds)
        for worker in workers:
            watch(world, worker)
        return world.ledger.holds[WATCH_OWNER].place

    assert leader_after(0, "one", "two") == leader_after(LEAD_SECONDS - 1, "one", "two") == "one"
    assert leader_after(LEAD_SECONDS + 1, "two", "one") == "two"


def test_with_two_cards_a_model_does_not_leave_for_a_game_on_the_other():
    world = World()
    world.hidden_cards = (second := Card("second", "1", "GPU", 4 * GIB, 4 * GIB),)
    world.chat()
    for free_mib in range(4096, 0, -256):
        world.wait(0.5)
        world.hidden_cards = (replace(second, free_bytes=free_mib * MIB),)
        assert watch(world)[0] == []
    assert not holds_of(world.ledger, HoldKind.GROWTH) and grow(world, 8) == [NAME]


def beside_an_older_model(size):
    world = chatted_with(total=24 * GIB)
    world.neighbours = [Resident("older:latest", "", size, size, expires_at=world.now + 100)]
    world.fill(leave=1900 * MIB)
    world.wait(61)
    return world


@pytest.mark.parametrize("is_ordered", [False, True], ids=["growing", "ordered"])
@pytest.mark.parametrize(("older_gib", "leaves"), [(1, NAME), (6, "older:latest"), (9, "older:latest")])
def test_the_first_to_leave_is_the_oldest_that_makes_the_room_alone(older_gib, leaves, is_ordered):
    world = beside_an_older_model(older_gib * GIB)
    if is_ordered:
        world.claim("a game", 4 * GIB)
    assert (watch(world)[0] if is_ordered else grow(world)) == [leaves]


def test_a_second_model_leaves_at_once_if_the_first_made_too_little_room():
    world = chatted_with(shape="llama-1b")
    world.neighbours = [Resident("older:latest", "", GIB // 2, GIB // 2, expires_at=world.now + 100)]
    world.other += 3 * GIB
    world.wait(10)
    grow(world, 3, 512 * MIB)
    assert world.layers is None and not world.neighbours


def a_cool_down_after_a_game():
    world = chatted_with()
    assert grow(world, 8) == [NAME]
    world.other = 0
    world.wait(130)
    return world


def test_no_model_comes_back_while_a_program_has_begun_to_grow():
    world = a_cool_down_after_a_game()
    for _ in range(3):
        world.other += 100 * MIB
        world.wait(0.5)
    assert watch(world) == ([], "")
    world.wait(5)
    assert watch(world) == ([], NAME)


def test_no_model_comes_back_to_push_out_one_that_somebody_has_turned_to():
    world = a_cool_down_after_a_game()
    world.neighbours = [Resident("other:latest", "", GIB, GIB, expires_at=world.now + 280)]
    assert watch(world) == ([], "")
    world.neighbours = []
    assert watch(world) == ([], NAME)


def test_no_model_comes_back_while_a_request_for_another_is_waiting():
    world = a_cool_down_after_a_game()
    world.server.models["other:latest"] = ModelState(used_at=world.now)
    assert watch(world) == ([], "")
    world.wait(5)
    assert watch(world) == ([], NAME)


def test_a_return_is_given_up_if_a_request_comes_first():
    world = a_cool_down_after_a_game()
    world.keep_busy(5)
    assert world.admit(is_a_return=True).placement is None
    world.wait(6)
    assert world.admit(is_a_return=True).placement


def test_requests_that_wait_for_a_load_leave_a_game_its_hold():
    world = World()
    world.claim("a game", GIB)
    for number in range(300):
        world.admit(request=str(number))
    assert "a game" in world.ledger.holds


def test_a_model_that_is_answering_is_not_sent_away():
    world = chatted_with()
    world.admit()
    assert grow(world, 12) == []


@pytest.mark.parametrize(("game_seconds", "is_due"), [(10, True), (200, False)])
def test_a_model_is_due_back_after_the_cool_down_if_ollama_would_still_keep_it(game_seconds, is_due):
    world = chatted_with()
    assert grow(world, 8) == [NAME]
    world.other = 6 * GIB
    world.wait(game_seconds)
    world.other = 0
    world.wait(110)
    assert watch(world)[1] == ""
    world.wait(15)
    assert [watch(world)[1] for _ in range(2)] == [NAME if is_due else "", ""]


@both_generations
@pytest.mark.parametrize("sighted", [True, False])
def test_a_chat_keeps_out_of_a_hold_and_returns_with_no_wait(version, sighted):
    world = World(version=version)
    world.sighted = sighted
    world.chat()
    world.claim("a game", 5 * GIB)
    assert "set aside" in world.chat().reason and world.free >= 5 * GIB and bool(world.layers) == sighted
    assert world.chat().action is Action.KEEP
    world.give_up("a game")
    world.chat()
    assert world.layers == 33


@pytest.mark.parametrize(("needs_free_gib", "is_short"), [(1, False), (4, True)])
def test_a_lesson_that_would_cost_layers_is_cause_to_ask_a_generator_for_its_memory(needs_free_gib, is_short):
    world = World()
    world.chat()
    lesson = Lesson(layers=20, free_bytes=needs_free_gib * GIB, context=8192, digest="digest", learned_at=world.now)
    world.survey = None
    assert (world.play(Requested(world.request(lesson=lesson), world.now)).effects == (AskTenants(),)) == is_short


def beside_a_large_model(version, used_seconds_ago=5, **valves):
    world = World("qwen3-1.7b", 12 * GIB, version, **valves)
    world.neighbours = [Resident("large:latest", "", *[11 * GIB] * 2, expires_at=world.now + 300 - used_seconds_ago)]
    return world


@both_generations
@pytest.mark.parametrize(
    ("role", "valves", "stays"),
    [
        (Role.LONE_TASK, {}, True),
        (Role.LONE_TASK, {"min_gpu_percent": 50}, True),
        (Role.EMBEDDING, {}, True),
        (Role.CHAT, {}, False),
        (Role.LONE_TASK, {"share_gpu": False}, False),
        (Role.LONE_TASK, {"conversation_idle_seconds": 1}, False),
    ],
)
def test_a_small_job_leaves_a_model_in_use_where_it_is(version, role, valves, stays):
    world = beside_a_large_model(version, **valves)
    assert world.chat(role=role).action is Action.LOAD and bool(world.neighbours) == stays


@both_generations
@pytest.mark.parametrize(("prompt_tokens", "takes_room"), [(300, False), (8000, True)])
def test_a_small_job_puts_some_layers_on_the_gpu_only_to_save_more_than_a_load(version, prompt_tokens, takes_room):
    world = beside_a_large_model(version)
    world.total += 1280 * MIB
    world.chat(role=Role.LONE_TASK, prompt_tokens=prompt_tokens)
    assert world.neighbours and world.layers < 29 and bool(world.layers) == takes_room


@both_generations
def test_a_small_job_leaves_a_model_that_a_game_has_pushed_onto_the_cpu(version):
    world = beside_a_large_model(version)
    world.neighbours, world.other = [replace(world.neighbours[0], vram_bytes=0)], 11 * GIB
    assert world.chat(role=Role.EMBEDDING).action is Action.LOAD and world.neighbours


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ('do embedding request: Post "http://127.0.0.1:41135/v1/embeddings": EOF', FailureKind.RUNNER_CRASH),
        ('Post "http://127.0.0.1:41135/tokenize": EOF', FailureKind.RUNNER_CRASH),
        ('do embedding request: Post "http://127.0.0.1:41135/embedding": context canceled', FailureKind.UNRELATED),
        ("the input length exceeds the context length", FailureKind.UNRELATED),
        ("unexpected EOF", FailureKind.UNRELATED),
    ],
)
def test_a_runner_that_dies_on_an_embedding_is_known_despite_status_400(text, kind):
    assert failure_from(text, 400).kind is kind


@both_generations
@pytest.mark.parametrize(("pause_seconds", "earns_it"), [(1, True), (5, False)])
def test_a_long_indexing_run_earns_the_card(version, pause_seconds, earns_it):
    world = beside_a_large_model(version)
    for number in range(30):
        world.chat(after=pause_seconds, request=str(number), role=Role.EMBEDDING)
    assert (world.layers == 29, len(world.loads)) == (earns_it, 1 + earns_it)


def test_a_model_that_made_do_for_an_order_needs_no_cool_down_for_what_a_smaller_promise_leaves():
    world = World(total=12 * GIB, version="0.32.15")
    world.claim("game", 12 * GIB)
    assert world.chat().layers == 0
    world.other = 2 * GIB
    world.claim("game", 3 * GIB)
    assert world.chat(after=6).layers == world.pricing.total_layers


def test_a_raise_waits_in_line_for_the_running_reply():
    world = World(total=12 * GIB, version="0.32.15")
    world.claim("game", 12 * GIB)
    assert world.chat().layers == 0
    world.give_up("game")
    world.keep_busy(10)
    assert world.play(Requested(world.request(put_off_seconds=0), world.now)).effects == (
        Defer("the replies before it"),
    )
    world.wait(11)
    assert world.chat(put_off_seconds=11).layers == world.pricing.total_layers


@pytest.mark.parametrize("free_mib", range(400, 2400, 400))
def test_the_last_of_a_promised_card_is_not_left_to_ollamas_own_fit(free_mib):
    world = World(total=12 * GIB, version="0.32.15")
    world.claim("game", WHOLE_CARD_BYTES)
    world.other = world.total - free_mib * MIB
    assert world.admit().placement.num_gpu == 0
