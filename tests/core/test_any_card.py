"""Unified memory, and sensors that are wrong, as scenarios."""

import pytest

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.steps.events import Evict, RoomWanted, Watched
from rig.card import GIB
from rig.world import World


@pytest.fixture(params=["0.24.0", "0.40.4"])
def version(request):
    return request.param


def unified(version):
    world = World(total=16 * GIB, version=version)
    world.is_the_ram, world.other = True, 3 * GIB
    return world


def test_on_unified_memory_no_layer_moves_for_pressure_or_a_game(version):
    world = unified(version)
    world.chat()
    world.fill()
    world.chat()
    world.claim("a game", 12 * GIB)
    world.chat()
    assert world.loads == [None]


def test_on_unified_memory_an_idle_model_leaves_for_a_game_and_a_reply_goes_on(version):
    world = unified(version)
    world.chat()
    world.claim("a game", 12 * GIB)
    wanted = RoomWanted(world.request("a game", model=""), 0)
    assert [type(effect) for effect in world.play(wanted).effects] == [Evict]
    world.keep_busy(10)
    assert world.play(wanted).effects == ()
    world.layers = None
    world.chat(after=20)
    assert world.loads == [None, None]


def test_on_unified_memory_another_model_leaves_before_the_ram_is_overfilled(version):
    world = unified(version)
    world.neighbours = [Resident("other:latest", "d", 9 * GIB, 9 * GIB)]
    world.chat()
    assert (world.neighbours, world.loads, world.layers) == ([], [None], 33)


def test_on_unified_memory_a_failure_still_gets_fewer_layers(version):
    world = unified(version)
    placement = world.send(world.admit())
    for retry in range(2):
        placement = world.send(world.fail(placement, FailureKind.GPU_MEMORY, retry))
    assert placement.layers < 33


def load(world):
    world.layers = None
    world.chat(after=300)


def is_set_aside(world):
    return world.ledger.sensor.set_aside.holds_back(world.now)


@pytest.mark.parametrize("excess", [-0.2, 0, 0.3])
def test_a_true_sensor_is_kept_however_the_estimate_errs(version, excess):
    world = World(total=24 * GIB, version=version)
    world.excess = excess
    for _ in range(5):
        load(world)
    assert (is_set_aside(world), world.ledger.sensor.disagreements) == (False, 0)


def test_a_sensor_that_shows_an_empty_card_under_a_model_is_set_aside_at_once_and_tried_again_later(version):
    world = World(total=24 * GIB, version=version)
    world.stale_free = 23 * GIB
    load(world)
    assert is_set_aside(world)
    world.stale_free, world.now = None, world.now + 3600
    load(world)
    assert (is_set_aside(world), world.ledger.sensor.disagreements) == (False, 0)


@pytest.mark.parametrize("fault", [{"stale_free": 12 * GIB}, {"excess": 1.5}], ids=["stuck", "counts twice"])
def test_a_sensor_whose_change_is_far_off_is_set_aside_after_three_loads(version, fault):
    world = World(total=24 * GIB, version=version)
    vars(world).update(fault)
    assert [(load(world), is_set_aside(world))[1] for _ in range(3)] == [False, False, True]


def test_games_that_come_during_some_loads_cost_no_trust(version):
    world = World(total=24 * GIB, version=version)
    for has_a_game in (True, True, False, True, True):
        world.layers, world.other = None, 0
        world.wait(300)
        placement = world.send(world.admit())
        world.other = 8 * GIB if has_a_game else 0
        world.answer(placement)
    assert not is_set_aside(world)


@pytest.mark.parametrize("catches_up", [True, False])
def test_an_exporter_has_its_time_to_show_a_load(version, catches_up):
    world = World(total=24 * GIB, version=version)
    world.stale_free, world.lag_seconds = 24 * GIB, 35
    load(world)
    assert not is_set_aside(world)
    world.stale_free, world.now = None if catches_up else world.stale_free, world.now + 36
    world.play(Watched(world.request("watch", model="")))
    assert is_set_aside(world) != catches_up
