"""The first promise, as scenarios: the filter is never worse than none."""

import random

import pytest

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.ledger import Cause
from gpu_scaler.core.steps.records import Action
from rig.card import GIB, MIB
from rig.world import World

both_generations = pytest.mark.parametrize("version", ["0.24.0", "0.32.15"])


@both_generations
def test_a_desktop_that_wavers_does_not_move_a_small_model_on_a_full_card(version):
    world = World("llama-1b", 24 * GIB, version)
    steady = int(0.91 * world.total) - world.needs(17)
    for moved_mib in (0, 100, 20, 250, 60):
        world.other = steady + moved_mib * MIB
        world.chat(after=60)
    assert (world.loads, world.layers) == ([None], 17)


def test_a_little_growth_beside_a_large_model_moves_nothing_but_a_strict_limit_does():
    world = World("mistral-24b", 16 * GIB, "0.32.15")
    world.other = 500 * MIB
    world.chat(options={"num_ctx": 4096})
    world.other += 100 * MIB
    assert world.chat(options={"num_ctx": 4096}).action is Action.KEEP and world.layers == 41
    world.valves.tolerance = 0
    assert world.chat(options={"num_ctx": 4096}).cause is Cause.PRESSURE


@both_generations
def test_a_program_is_pressure_only_once_a_computation_may_fail(version):
    world = World(version=version)
    world.chat()
    world.fill(leave=150 * MIB)
    assert world.chat().action is Action.KEEP
    world.fill(leave=100 * MIB)
    assert world.chat().cause is Cause.PRESSURE


def test_growth_is_still_seen_after_another_model_has_come_and_gone():
    world = World()
    world.chat()
    for neighbours in ([Resident("other:latest", "", GIB, GIB)], []):
        world.neighbours = neighbours
        assert world.chat().action is Action.KEEP
    world.fill(leave=100 * MIB)
    assert world.chat().cause is Cause.PRESSURE


@both_generations
def test_a_card_that_was_full_for_a_moment_teaches_nothing(version):
    world = World("llama-1b", 5 * GIB, version)
    world.chat()
    assert world.run(world.fail(world.admit().placement, FailureKind.GPU_MEMORY), has_failed=True) is None
    world.other += 500 * MIB
    for conversation in ("c", "another"):
        world.chat(conversation=conversation)
        assert world.layers == 17


@both_generations
def test_without_a_sensor_a_model_that_is_too_large_is_left_alone_all_day(version):
    world, rng = World("qwen3-14b", version=version), random.Random(1)
    world.sighted = False
    for _ in range(24 * 12):
        world.other = rng.randrange(300 * MIB)
        world.chat(after=300)
    assert world.loads == [None]


def test_without_a_sensor_a_model_that_has_done_better_returns():
    world = World()
    world.sighted = False
    world.chat()
    world.layers, world.other = None, 5 * GIB
    world.chat()
    world.other = 0
    assert world.chat(after=130).cause is Cause.RAISE and world.layers == 33


def test_without_a_sensor_tries_come_to_an_end():
    world = World()
    world.sighted = False
    world.chat()
    world.layers, world.other = None, 5 * GIB
    for _ in range(100):
        world.chat(after=3600)
    assert 2 + 4 <= len(world.loads) <= 2 + 12


def test_a_queue_that_never_drains_delays_a_raise_by_four_cool_downs():
    world = World()
    world.chat()
    world.fill()
    world.chat()
    world.other, minutes = 0, 0
    while world.layers < 33 and minutes < 120:
        world.keep_busy(90)
        minutes += 1
        world.chat(after=60)
    assert 10 <= minutes <= 11


def test_a_clock_that_is_set_back_delays_no_message_and_no_raise():
    world = World()
    world.chat()
    world.fill()
    world.chat()
    world.now, world.other = world.now - 3600, 0
    assert not world.admit().waits
    assert [world.chat(after=70).cause for _ in range(3)].count(Cause.RAISE) == 1


def test_a_users_count_is_tried_when_only_an_unchecked_estimate_speaks_against_it():
    world = World(version="0.32.15", driver=0)
    world.excess = -0.08
    world.other = world.total - world.needs(33) - 50 * MIB
    world.chat(ceiling=99)
    assert world.loads == [99]


def test_a_users_count_that_fits_replaces_ollamas_cautious_fit():
    world = World()
    world.chat(options={"num_ctx": 32768})
    world.chat(options={"num_ctx": 32768}, ceiling=25)
    assert world.loads == [None, 25]


def test_llama_server_is_not_started_on_a_card_with_nothing_free():
    world = World(version="0.32.15")
    world.fill()
    world.chat()
    assert world.loads == [0]
