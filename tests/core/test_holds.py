"""Memory that is promised, the phases of a load, and the requests that wait for one."""

import pytest

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.holds import LEASE_SECONDS, LOADING, holds_of
from gpu_scaler.core.state.ledger import Hold, HoldKind, ModelState
from gpu_scaler.core.state.view import Phase
from gpu_scaler.core.steps.events import Renewed
from gpu_scaler.core.steps.records import Action
from rig.card import GIB, MIB
from rig.world import SERVER, World

OTHER = "other:latest"
both_generations = pytest.mark.parametrize("version", ["0.24.0", "0.32.15"])


def begin_other_load(world, size_bytes):
    world.server.models[OTHER] = ModelState(names=[OTHER])
    world.ledger.holds["other"] = Hold(
        kind=HoldKind.LOAD,
        since=world.now,
        until=world.now + LEASE_SECONDS,
        size_bytes=size_bytes,
        left_bytes=world.total - world.other,
        place=SERVER,
        model=OTHER,
    )


def test_the_phases_of_a_model():
    world, phases = World(max_retries=1), []

    def note_phase():
        phases.append(world.view(request="onlooker").phase)

    note_phase()
    world.sighted = False
    step = world.admit()
    note_phase()
    world.run(step)
    note_phase()
    world.valves.max_retries = 3
    retry = world.fail(world.admit().placement, FailureKind.GPU_MEMORY)
    note_phase()
    world.fail(world.send(retry), FailureKind.GPU_MEMORY, retry=3)
    note_phase()
    assert phases == [Phase.ABSENT, Phase.LOADING, Phase.SERVING, Phase.PREPARING, Phase.BROKEN]


def test_a_load_holds_a_hold_until_it_is_measured():
    world = World()
    step = world.admit()
    assert world.ledger.holds["r"].size_bytes == pytest.approx(world.needs(33), abs=150 * MIB)
    world.run(step)
    assert not world.ledger.holds


def test_a_model_that_another_request_is_loading_is_not_another_program():
    def decision_with(claimed):
        world = World(version="0.32.15", total=12 * GIB)
        world.chat()
        size = world.free - 100 * MIB
        if claimed:
            begin_other_load(world, size)
        world.other += size
        return world.chat().action

    assert (decision_with(True), decision_with(False)) == (Action.KEEP, Action.LOAD)


@both_generations
def test_a_load_waits_for_one_that_is_under_way_instead_of_being_refused(version):
    world = World(version=version, min_gpu_percent=50)
    begin_other_load(world, 6 * GIB)
    world.other = 6 * GIB
    assert world.admit().waits
    world.other, world.neighbours = 0, [Resident(OTHER, "", 6 * GIB, 6 * GIB)]
    assert world.admit().decision.action is Action.LOAD


def test_a_load_that_waits_is_not_waited_for():
    world = World()
    world.admit()
    begin_other_load(world, 6 * GIB)
    assert world.admit().waits and list(holds_of(world.ledger, *LOADING)) == ["other"]


@both_generations
@pytest.mark.parametrize("taken_already", [0, 0.5, 1])
def test_a_load_that_has_waited_long_enough_is_not_promised_the_same_memory(version, taken_already):
    world = World(total=16 * GIB, version=version, scaling_start=50, tolerance=0)
    begin_other_load(world, 4 * GIB)
    world.other = int(taken_already * 4 * GIB)
    layers = world.admit(waited=121).placement.num_gpu
    assert world.needs(layers) <= 4 * GIB < world.needs(layers + 2)


def test_two_waiting_requests_go_on_once_the_loading_one_is_stopped():
    world, longer = World(), {"options": {"num_ctx": 16384}}
    world.admit(request="loading")
    assert world.admit(request="first", **longer).waits and world.admit(request="second", **longer).waits
    world.give_up("loading")
    first, second = (world.admit(request=name, **longer) for name in ("first", "second"))
    assert first.decision.action is Action.LOAD and second.placement.epoch == first.placement.epoch


def test_a_load_goes_on_for_a_request_that_joined_it():
    world = World()
    epochs = [world.admit(request=name).placement.epoch for name in ("first", "second")]
    world.give_up("first")
    assert [*epochs, world.admit(request="third").placement.epoch] == [1, 1, 1]


@both_generations
def test_a_load_keeps_out_of_claimed_memory_until_it_is_released(version):
    world = World(version=version, cooldown_seconds=0)
    world.claim("image", 4 * GIB)
    world.chat()
    world.chat()
    assert len(world.loads) == 1 and 4 * GIB <= world.free < 5.2 * GIB
    world.give_up("image")
    world.chat()
    assert world.layers == 33


def test_a_hold_lasts_only_while_its_owner_renews_it():
    world = World()
    for owner in ("alive", "dead"):
        world.claim(owner, GIB)
    for _ in range(3):
        world.wait(LEASE_SECONDS / 2)
        world.play(Renewed(world.request("alive")))
    assert list(world.ledger.holds) == ["alive"]


def release_after(clocks):
    """When a release of two hours ends by the first clock, if a request comes on each of these in turn."""
    world, began = World(), World().now
    world.ledger.holds["release"] = Hold(kind=HoldKind.ORDER, since=began, until=began + 7200)
    for number, lag_seconds in enumerate(clocks):
        world.now = began + number - lag_seconds
        world.admit()
    return world.ledger.holds["release"].until - began


@pytest.mark.parametrize("lag_seconds", [5, 30, 300])
def test_workers_whose_clocks_differ_do_not_wear_a_release_down(lag_seconds):
    assert release_after([0, lag_seconds] * 300) >= 7200 - lag_seconds - 2


def test_a_release_follows_a_clock_that_is_set_back():
    assert release_after([0] * 10 + [3600] * 10) == pytest.approx(3600, abs=5)


@pytest.mark.parametrize("second_is_measured", [True, False])
@pytest.mark.parametrize("growing", [("first", "second"), ("second", "first")], ids=" then ".join)
def test_what_two_programs_have_taken_is_counted_once(second_is_measured, growing):
    world, sizes, taken = World(), {"first": 2 * GIB, "second": GIB}, {"first": 0, "second": 0}

    def unmet_after_claiming():
        for owner, size_bytes in sizes.items():
            is_measured = owner == "first" or second_is_measured
            world.claim(owner, size_bytes + 100 * MIB, taken_bytes=taken[owner] if is_measured else None)
        return world.view().unmet_bytes(world.ledger.holds.values())

    assert unmet_after_claiming() == 3 * GIB + 200 * MIB
    for owner in growing:
        world.other += sizes[owner]
        taken[owner] = sizes[owner]
        assert unmet_after_claiming() == 3 * GIB + 200 * MIB - sum(taken.values())


@pytest.mark.parametrize("is_wanted_by_another", [False, True])
def test_only_a_load_that_nobody_is_waiting_to_evict_shows_a_keep_alive_of_0(is_wanted_by_another):
    world = World()
    placement = world.send(world.admit())
    if is_wanted_by_another:
        begin_other_load(world, GIB)
    world.expires_at = world.now
    world.answer(placement)
    assert world.server.keeps_no_model(world.now) != is_wanted_by_another
    assert not world.server.keeps_no_model(world.now + 3600)
