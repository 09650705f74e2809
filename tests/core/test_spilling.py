"""The planner and the watcher on a card that spills, as scenarios."""

from dataclasses import replace

import pytest

from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.steps.events import Evict, Finished, FirstToken, Timing, Watched
from gpu_scaler.core.steps.measure import measure
from gpu_scaler.core.steps.records import Action
from gpu_scaler.tenants.tenant import Holdings, card_seen
from rig.card import GIB, MIB
from rig.world import World

WHOLE, USUAL_SECONDS = 49, 0.023


def windows(shape="qwen2-14b", version="0.40.4", sighted=True, **valves):
    world = World(shape, 12 * GIB, version, **valves)
    world.spills, world.sighted, world.other = True, sighted, 300 * MIB
    return world


def reply(world, token_seconds, tokens=300, after=1):
    """The decision for a chat whose reply is written at this rate."""
    world.wait(after)
    placement = world.send(step := world.admit())
    if placement.settled_at is None:
        world.play(FirstToken(world.request(), placement, measure(world.view(), placement)))
    finished = Finished(world.request(), placement, Timing(0.1, tokens * token_seconds, tokens))
    for effect in world.play(finished).effects:
        world.unload(effect.occupant)
    world.asked_to_leave = frozenset()
    return step.decision


def leaves(world):
    world.wait(1)
    return any(isinstance(effect, Evict) for effect in world.play(Watched(world.request("watch", model=""))).effects)


@pytest.mark.parametrize("version", ["0.24.0", "0.40.4"])
@pytest.mark.parametrize("gib", [2, 4, 7.3, 9, 11, 13])
def test_a_first_load_and_a_jump_each_cost_one_load_that_fits(version, gib):
    first, jumped = windows(version=version), windows(version=version)
    jumped.chat()
    for world in (first, jumped):
        world.other = int(gib * GIB)
        world.chat(), world.chat()
        assert world.spare >= 0 or not world.layers
    assert (len(first.loads), len(jumped.loads)) == (1, 2)


def test_a_model_that_takes_far_more_than_its_estimate_ends_up_fitting():
    world = windows()
    world.excess, world.other = 0.4, 2 * GIB
    for _ in range(8):
        world.chat()
    assert world.spare >= 0 and world.chat().action is Action.KEEP


def test_slots_that_the_valves_do_not_tell_are_learned_from_the_load_that_spilled():
    world = windows("llama-8b")
    world.slots, world.other = 4, 5 * GIB
    world.chat()
    assert world.spare < 0 and world.state.calibration.parallel == 4
    world.chat(), world.chat()
    assert world.spare >= 0 and len(world.loads) == 2


def test_ollama_does_not_evict_for_a_game_that_it_cannot_see_so_the_filter_does():
    world = windows("llama-1b")
    world.other, world.neighbours = 8 * GIB, [Resident("other:latest", "", 3 * GIB, 3 * GIB)]
    world.chat()
    assert not world.neighbours and world.layers == 17 and world.spare >= 0


@pytest.mark.parametrize("spills", [True, False])
def test_one_jump_moves_an_idle_model_only_where_that_still_helps(spills):
    world = windows()
    world.spills = spills
    world.chat()
    assert not leaves(world)
    world.other = 8 * GIB
    assert leaves(world) == spills


def test_a_model_that_is_answering_leaves_afterwards_however_long_that_takes():
    world = windows()
    world.chat()
    world.keep_busy(200)
    world.other = 8 * GIB
    assert not leaves(world)
    world.wait(200)
    assert leaves(world)


def test_another_clients_model_that_overfills_the_card_by_itself_stays():
    world = windows()
    world.other = GIB
    leaves(world)
    world.neighbours = [Resident("other:latest", "", 11 * GIB, 11 * GIB)]
    assert not leaves(world) and not leaves(world)


def test_experts_stay_in_ram_beside_a_desktop_until_a_slow_reply_shows_a_game():
    world = windows("qwen3-30b-a3b")
    world.other, world.excess = 800 * MIB, 0.04
    reply(world, USUAL_SECONDS), reply(world, USUAL_SECONDS)
    assert world.loads == [None] and not leaves(world)
    world.other = 7 * GIB
    reply(world, 5 * USUAL_SECONDS)
    assert world.layers is None
    reply(world, 3 * USUAL_SECONDS)
    assert world.num_gpu and world.spare >= 0


def test_experts_that_are_slow_for_another_cause_are_loaded_again_only_once():
    world = windows("qwen3-30b-a3b")
    world.other, world.excess = 800 * MIB, 0.04
    for times in (1, 4, 4, 4, 4):
        reply(world, times * USUAL_SECONDS)
    assert world.loads == [None, None]


def test_experts_that_may_not_be_unloaded_while_idle_move_with_the_next_message():
    world = windows("qwen3-30b-a3b", unload_idle_models=False)
    world.other, world.excess = 800 * MIB, 0.04
    reply(world, USUAL_SECONDS)
    world.other = 7 * GIB
    reply(world, 8 * USUAL_SECONDS), reply(world, 3 * USUAL_SECONDS)
    assert world.num_gpu and world.spare >= 0


def test_an_overflow_that_a_game_caused_during_a_load_is_soon_forgotten():
    world = windows("llama-8b")
    placement = world.send(world.admit())
    world.other = 8 * GIB
    world.answer(placement)
    world.other, world.layers = 300 * MIB, None
    assert world.chat(after=86400).layers == 33


def test_an_order_is_never_spilled_into_for_the_sake_of_experts():
    world = windows("qwen3-30b-a3b")
    world.claim("game", 600 * MIB)
    world.chat()
    assert world.num_gpu and world.spare >= 600 * MIB


def slowed(times=6, **options):
    world = windows(sighted=False, **options)
    reply(world, USUAL_SECONDS)
    reply(world, times * USUAL_SECONDS)
    return world


@pytest.mark.parametrize("version", ["0.24.0", "0.40.4"])
def test_a_step_that_helps_is_kept_and_tried_again_ever_less_often(version):
    world = slowed(version=version)
    assert world.layers is None and "6 times as long" in reply(world, 0.1, after=600).reason
    assert 25 < world.layers < 40
    for wait_seconds in (240, 480):
        assert reply(world, 0.1, after=wait_seconds - 10).action is Action.KEEP
        assert reply(world, 6 * USUAL_SECONDS, after=20).reason == "Trying more layers again"
        assert world.layers is None and reply(world, 0.1).layers < 40
    reply(world, USUAL_SECONDS, after=1000)
    assert world.layers == WHOLE and world.state.slow_reply is None


def test_a_step_that_does_not_help_is_undone_and_not_tried_again():
    world = slowed(4)
    reply(world, 0.2)
    assert reply(world, 4 * USUAL_SECONDS).reason == "Fewer layers were no faster"
    for times in (4, 1, 5):
        assert reply(world, times * USUAL_SECONDS).action is Action.KEEP and world.layers == WHOLE


@pytest.mark.parametrize(("times", "tokens"), [(2, 300), (10, 4)])
def test_a_reply_that_is_a_little_slow_or_very_short_shows_nothing(times, tokens):
    world = windows(sighted=False)
    reply(world, USUAL_SECONDS)
    reply(world, times * USUAL_SECONDS, tokens)
    assert world.layers == WHOLE and world.state.slow_reply is None


def test_the_step_keeps_to_the_least_share_and_leaves_a_pin_loaded_until_then():
    world = slowed(min_gpu_percent=90, pinned_models="model")
    assert world.layers == WHOLE and reply(world, 4 * USUAL_SECONDS).layers == 45
    assert reply(world, 4 * USUAL_SECONDS).action is Action.KEEP


def test_a_model_that_has_taken_the_card_meanwhile_leaves_for_the_step():
    world = slowed()
    world.neighbours = [Resident("other:latest", "", 10 * GIB, 10 * GIB)]
    assert reply(world, 0.1).num_gpu and not world.neighbours


def test_replies_that_run_together_show_nothing():
    world = windows(sighted=False)
    reply(world, USUAL_SECONDS)
    world.keep_busy(60)
    reply(world, 4 * USUAL_SECONDS, after=5)
    assert world.state.slow_reply is None


def test_a_sensor_that_shows_room_overrules_a_slow_reply_which_teaches_no_speed():
    world = windows()
    reply(world, USUAL_SECONDS)
    learned = world.server.gpu_slowness
    reply(world, 10 * USUAL_SECONDS)
    assert world.layers == WHOLE and world.server.gpu_slowness == learned > 0


def test_an_order_goes_before_the_step_and_does_not_leave_the_model_on_the_cpu():
    world = slowed()
    world.claim("game", 8 * GIB, seconds=20)
    assert reply(world, 0.3).layers == 0
    assert 25 < reply(world, 0.1, after=30).layers < 40


@pytest.mark.parametrize(
    ("holdings", "spare_gib"),
    [
        (Holdings({"": GIB}, card_seen(12 * GIB, 11 * GIB, spills=True)), 5),
        (Holdings({"": GIB}, card_seen(12 * GIB, 11 * GIB)), 5),
        (Holdings({"": GIB}, card_seen(12 * GIB, 5 * GIB)), 5),
        (Holdings({"": GIB}, card_seen(12 * GIB, 11 * GIB), sees_other_programs=True), 11),
    ],
    ids=["on Windows", "too much is free to be true", "it shows the models", "on another card under Linux"],
)
def test_a_generators_free_memory_is_less_the_models_that_it_cannot_see(holdings, spare_gib):
    assert holdings.card_beside(6 * GIB).free_bytes == spare_gib * GIB


def test_a_card_overflows_from_a_little_short_of_full():
    card = Card("", "0", "", 12 * GIB, 200 * MIB, spills=True)
    assert card.is_overflowing and not replace(card, free_bytes=300 * MIB).is_overflowing
    assert not replace(card, free_bytes=0, spills=False).is_overflowing


@pytest.mark.parametrize("short_mib", [50, 150, 250])
def test_a_first_load_leaves_room_for_the_drivers_context(short_mib):
    world = windows()
    world.other = world.total - world.needs(WHOLE) + short_mib * MIB
    world.chat()
    assert world.spare >= 0 and len(world.loads) == 1


def test_a_title_does_not_fill_the_card_to_its_brim():
    world = windows("llama-1b")
    world.other = world.total - world.needs(17) - 400 * MIB
    world.chat(role=Role.LONE_TASK)
    assert world.loads and (world.spare >= world.total // 10 or not world.layers)
