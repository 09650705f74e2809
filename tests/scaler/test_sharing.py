"""The keeper's rules, claims for other programs, and small jobs, in memory."""

from dataclasses import replace

import pytest

from gpu_scaler.core.decision import Action
from gpu_scaler.core.effects import Evict
from gpu_scaler.core.errors import FailureKind, failure_from
from gpu_scaler.core.events import Claimed, Released, Watched
from gpu_scaler.core.model import Resident
from gpu_scaler.core.orders import Order, is_an_order, parse_order
from gpu_scaler.core.records import Leads
from gpu_scaler.core.request import Request, Role
from gpu_scaler.core.state import WHOLE_CARD_BYTES, Lesson
from gpu_scaler.policy.growth import is_filling_up
from gpu_scaler.transitions.sharing import LEAD_SECONDS
from gpu_scaler.transitions.shortage import is_short_of_memory
from gpu_scaler.transitions.step import step
from rig.card import GIB, MIB
from rig.world import NAME, World
from vram_estimator import InputError

both_generations = pytest.mark.parametrize("version", ["0.24.0", "0.32.15"])


def falling(*free_mib, seconds=0.5):
    return [(index * seconds, free * MIB) for index, free in enumerate(free_mib)]


@pytest.mark.parametrize(
    ("free_lately", "is_a_sign"),
    [
        (falling(1900, 1772, 1644, 1516, 1388, 1260, 1132, 1004), True),
        (falling(1800, 1544, 1288, 1032, 776, seconds=1), True),
        (falling(700, 572, 444, 316, 188), True),
        (falling(*range(1300, 400, -10)), True),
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
    assert is_filling_up(free_lately) == is_a_sign


def watch(world, worker="one", free_lately=()):
    observation = world.observation()
    kept = [replace(row, expires_at=1300) for row in observation.residents]
    event = Watched(Request(id=worker, model="", valves=world.valves), (tuple(free_lately),))
    outcome = step(world.server, replace(observation, residents=kept), event, world.now)
    if any(isinstance(effect, Evict) for effect in outcome.effects):
        world.layers = None
    return next((record for record in outcome.records if isinstance(record, Leads)), None)


def start_a_game(world):
    free_lately = []
    while world.layers and world.free > 128 * MIB:
        world.other += 128 * MIB
        world.wait(0.5)
        free_lately.append((world.now, world.free))
        watch(world, free_lately=free_lately)


def test_one_worker_leads_and_another_takes_over_when_it_dies():
    world = World()
    assert watch(world, "one") and not watch(world, "two")
    world.wait(LEAD_SECONDS - 1)
    assert watch(world, "one") and not watch(world, "two")
    world.wait(LEAD_SECONDS + 1)
    assert watch(world, "two") and not watch(world, "one")


@pytest.mark.parametrize("games_card", [0, 1])
def test_with_two_cards_a_model_leaves_only_for_a_game_on_its_own(games_card):
    world = World()
    world.chat()
    world.state.placement.held_bytes = (5 * GIB, 0)
    game = tuple((world.now + 1 + at, free) for at, free in falling(1900, 1644, 1388, 1132, 876))
    quiet = tuple((at, 11 * GIB) for at, _ in game)
    event = Watched(Request(id="one", model="", valves=world.valves), (quiet, game) if games_card else (game, quiet))
    effects = step(world.server, world.observation(), event, world.now + 3).effects
    assert (len(effects), world.server.growing_until > 0) == ((0, False) if games_card else (1, True))


def beside_an_older_model(size):
    """The world, and the event for a game that wants 4 GiB free."""
    world = World(total=24 * GIB)
    world.chat()
    world.neighbours = [Resident("older:latest", "", size, size, expires_at=world.now + 100)]
    world.fill(leave=876 * MIB)
    game = tuple((world.now + 1 + at, free) for at, free in falling(1900, 1644, 1388, 1132, 876))
    return world, Watched(Request(id="one", model="", valves=world.valves), (game,))


@pytest.mark.parametrize("is_claimed", [False, True], ids=["growing", "claimed"])
@pytest.mark.parametrize(("older_gib", "leaves"), [(1, NAME), (6, "older:latest"), (9, "older:latest")])
def test_the_first_to_leave_is_the_oldest_that_makes_the_room_alone(older_gib, leaves, is_claimed):
    world, event = beside_an_older_model(older_gib * GIB)
    if is_claimed:
        world.play(Claimed("a game", 4 * GIB, purpose="a game"))
        event = replace(event, free_lately=())
    (first,) = step(world.server, world.observation(), event, world.now + 3).effects
    assert first.model == leaves


def test_a_second_model_leaves_at_once_if_the_first_made_too_little_room():
    world, event = beside_an_older_model(GIB)
    (first,) = step(world.server, world.observation(), event, world.now + 3).effects
    world.layers = None
    world.fill(leave=2 * GIB)
    (second,) = step(world.server, world.observation(), first.then, world.now + 4).effects
    assert (first.model, second.model) == (NAME, "older:latest")


def a_cool_down_after_a_game():
    world = World(total=24 * GIB)
    world.other = 16 * GIB
    world.chat()
    start_a_game(world)
    world.other = 0
    world.wait(1), world.wait(130)
    return world


def test_no_model_comes_back_while_a_program_has_begun_to_grow():
    world = a_cool_down_after_a_game()
    assert watch(world, free_lately=falling(20000, 19900, 19800, 19700)).due_back == ""
    assert watch(world).due_back == NAME


def test_no_model_comes_back_just_after_a_load_which_hides_any_growth():
    world = a_cool_down_after_a_game()
    other = world.state.model_copy(deep=True, update={"names": ["other:latest"], "sent_away_at": 0})
    other.placement.settled_at, world.server.models["other:latest"] = world.now, other
    assert watch(world).due_back == ""
    world.wait(5)
    assert watch(world).due_back == NAME


def test_requests_that_wait_for_a_load_leave_a_game_its_claim():
    world = World()
    for number in range(300):
        world.admit(request=str(number))
    world.play(Claimed("a game", GIB))
    assert "a game" in world.server.claims


def test_a_model_that_is_answering_is_not_sent_away():
    world = World()
    world.chat()
    world.admit()
    start_a_game(world)
    assert world.layers == 33


@pytest.mark.parametrize(("game_seconds", "is_due"), [(10, True), (200, False)])
def test_a_model_is_due_back_after_the_cool_down_if_ollama_would_still_keep_it(game_seconds, is_due):
    world = World()
    world.chat()
    start_a_game(world)
    assert world.layers is None
    world.other = 6 * GIB
    world.wait(game_seconds)
    world.other = 0
    world.wait(110)
    assert watch(world).due_back == ""
    world.wait(15)
    assert watch(world).due_back == (NAME if is_due else "")
    assert watch(world).due_back == ""


@both_generations
@pytest.mark.parametrize("sighted", [True, False])
def test_a_chat_keeps_out_of_a_claim_and_returns_with_no_wait(version, sighted):
    world = World(version=version)
    world.sighted = sighted
    world.chat()
    world.play(Claimed("a game", 5 * GIB))
    assert "set aside" in world.chat().reason and world.free >= 5 * GIB and bool(world.layers) == sighted
    assert world.chat().action is Action.KEEP
    world.play(Released("a game"))
    world.chat()
    assert world.layers == 33


@pytest.mark.parametrize(("needs_free_gib", "is_short"), [(1, False), (4, True)])
def test_a_lesson_that_would_cost_layers_is_cause_to_ask_a_generator_for_its_memory(needs_free_gib, is_short):
    world = World()
    world.chat()
    lesson = Lesson(layers=20, free_bytes=needs_free_gib * GIB, context=8192, digest="digest", learned_at=world.now)
    assert is_short_of_memory(world.view(lesson=lesson)) == is_short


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
    for _ in range(30):
        world.chat(after=pause_seconds, role=Role.EMBEDDING)
    assert (world.layers == 29, len(world.loads)) == (earns_it, 1 + earns_it)


@pytest.mark.parametrize(
    ("text", "order"),
    [
        ("gpu-scaler release", Order(True, "release", WHOLE_CARD_BYTES, 7200)),
        (" /GPU Scaler Release \u2014for 1,5 h --vram=8 GB ", Order(True, "release", 8 * GIB, 5400)),
        ("gpu-scaler resume", Order(False)),
    ],
)
def test_orders_as_people_type_them(text, order):
    assert is_an_order(text) and parse_order(text) == order


@pytest.mark.parametrize("words", ["the hounds", "--for ever", "--for 200h", "--vram 8"])
def test_an_order_that_is_not_understood_names_the_cause(words):
    with pytest.raises(InputError, match=words.split()[-1]):
        parse_order(f"gpu-scaler release {words}")
