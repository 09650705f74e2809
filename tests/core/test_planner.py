"""What the planner makes of loads, pressure, raises and retries, as scenarios."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.memory.model import Model, Resident
from gpu_scaler.core.planner.situation import scheduled_layers
from gpu_scaler.core.state.calibration import calibrate
from gpu_scaler.core.state.holds import MOST_HOLDS_OF_A_KIND, holds_of
from gpu_scaler.core.state.ledger import Cause, HoldKind
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.state.view import LESSON_SECONDS
from gpu_scaler.core.steps.admit import MAX_DEMANDS
from gpu_scaler.core.steps.events import PinDue, Prepared, Requested
from gpu_scaler.core.steps.records import Action
from rig.card import GIB, MIB
from rig.world import NAME, TWIN, World
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler


def squeezed(**valves):
    world = World(**valves)
    world.chat()
    world.fill()
    world.chat()
    return world


def test_a_full_but_quiet_card_is_tolerated_until_another_program_grows():
    world = World("qwen3-8b", total=6300 * MIB)
    for _ in range(3):
        world.chat(after=600)
    assert world.loads == [None] and world.free < 0.1 * world.total
    world.fill(leave=10 * MIB)
    assert world.chat().cause is Cause.PRESSURE
    assert world.layers <= 34 and world.free >= 0.1 * world.total


def test_no_tolerance_makes_the_limit_strict_from_the_first_load():
    world = World(scaling_start=50, tolerance=0)
    world.chat()
    assert len(world.loads) == 1 and world.free >= 4 * GIB


def test_a_full_card_does_not_ratchet_down():
    world = squeezed()
    for _ in range(10):
        world.chat(after=600)
    assert len(world.loads) == 2 and world.needs(world.layers + 2) + world.other > 0.9 * world.total


def test_a_raise_waits_for_the_cool_down_for_an_idle_model_and_for_a_chat():
    world = squeezed()
    world.wait(600)
    world.other = 0
    assert world.chat(after=100).action is Action.KEEP
    world.wait(30)
    assert world.chat(role=Role.TRAILING_TASK).action is Action.KEEP
    world.keep_busy(10)
    assert world.chat().action is Action.KEEP
    assert world.chat(after=10).cause is Cause.RAISE
    assert (world.layers, world.num_gpu) == (33, None)


@given(st.sampled_from([8, 24, 48]), st.lists(st.floats(0.88, 0.92), min_size=50, max_size=50))
def test_any_wavering_around_the_limit_costs_at_most_two_reloads(gib, shares):
    world = World("llama-1b", gib * GIB)
    world.chat()
    for share in shares:
        world.other = int(share * world.total) - world.needs(17)
        world.chat(after=2)
    assert len(world.loads) <= 3


@pytest.mark.parametrize("seed", range(8))
def test_wavering_is_ridden_out_under_a_short_cool_down_too(seed):
    world, rng = World("llama-1b", cooldown_seconds=10), random.Random(seed)
    world.chat()
    for turn in range(50):
        world.other = int(world.total * (0.9 + (-1) ** turn * rng.uniform(0, 0.05))) - world.needs(17)
        world.chat(after=0.7)
    assert len(world.loads) <= 3


def test_a_small_gain_is_not_worth_a_reload():
    world = squeezed()
    world.other -= 200 * MIB
    assert world.chat(after=600).action is Action.KEEP


def test_a_raise_that_does_not_last_doubles_the_wait():
    world = squeezed()
    world.other = 0
    assert world.chat(after=130).cause is Cause.RAISE
    world.fill()
    world.chat()
    world.other = 0
    assert world.chat(after=130).action is Action.KEEP
    assert world.chat(after=130).cause is Cause.RAISE


def test_a_model_that_was_unloaded_is_placed_afresh_at_once():
    world = squeezed()
    world.other, world.layers = 0, None
    world.chat()
    assert world.loads[-1] is None and world.layers == 33


def test_another_model_arriving_is_not_another_program_growing():
    world = World()
    world.chat()
    world.neighbours = [Resident("embedder:latest", "", *[world.free - 200 * MIB] * 2)]
    assert world.chat().action is Action.KEEP and world.neighbours


@pytest.mark.parametrize(("spare_mib", "is_lowered"), [(150, False), (-500, True)])
def test_on_windows_a_count_is_lowered_if_it_would_overfill_the_card(spare_mib, is_lowered):
    world = World()
    world.spills = True
    world.other = world.total - world.needs(33) - spare_mib * MIB
    world.chat(ceiling=33)
    assert (world.layers < 33) == is_lowered and world.spare > 0


def test_the_newest_engine_fits_a_mixture_of_experts_itself():
    world = squeezed(shape="qwen3-30b-a3b", total=24 * GIB, version="0.30.0")
    assert world.loads == [None, None] and world.layers < 49
    world.valves.scaling_start, world.valves.tolerance = 50, 0
    world.chat()
    assert world.num_gpu is not None and world.free >= 12 * GIB


@pytest.mark.parametrize(("gib", "count"), [(20, 40), (24, None)])
def test_the_newest_ollama_is_given_no_cause_to_evict_a_pin(gib, count):
    """The model takes 15 GiB, and Ollama evicts for anything over 80% of what is free, unless the count is partial."""
    world = World("mistral-24b", gib * GIB, "0.32.0", pinned_models="pin", scaling_start=100)
    world.neighbours = [Resident("pin:latest", "", 2 * GIB, 2 * GIB)]
    for _ in range(3):
        world.chat(after=600)
    assert world.loads == [count]


def test_the_newest_ollama_keeps_a_tower_in_ram_under_a_partial_count():
    world = World("gemma3-4b-vision", version="0.32.0")
    whole, partial = world.pricing.estimate(35), world.pricing.estimate(34)
    tower = world.pricing.profile.tower.weights_bytes
    assert whole.weights_bytes - partial.weights_bytes > tower < partial.ram_bytes - whole.ram_bytes


@pytest.mark.parametrize("shape", ["llama-8b", "gemma3-12b", "gpt-oss-20b", "qwen3-14b"])
@pytest.mark.parametrize("batch", [1024, 2048])
def test_a_batch_that_ollama_picked_is_not_mistaken_for_other_server_settings(shape, batch):
    world = World(shape, 48 * GIB, "0.32.0")
    assumed, real = world.pricing, Pricing(world.pricing.profile, replace(world.pricing.settings, batch=batch))
    resident = Resident(NAME, "", *Scheduler(real).reported(real.total_layers))
    learned, _ = calibrate(assumed, resident, None, (real.estimate(-1).gpu_bytes + 300 * MIB,))
    assert (learned.flash_attention, learned.kv_cache_type, learned.parallel) == (None, "f16", 1)
    assert learned.overhead_bytes == 300 * MIB


@pytest.mark.parametrize("mib", [4096, 4608])
def test_a_vision_model_is_not_raised_at_the_cost_of_its_tower(mib):
    world = World("gemma3-4b-vision", mib * MIB, "0.32.0")
    for _ in range(3):
        world.chat(after=600)
    assert world.loads == [None]


def test_a_model_squeezed_under_one_name_returns_under_another_once_it_is_idle():
    world = squeezed()
    world.other = 0
    world.keep_busy(700)
    assert world.chat(after=300, model=TWIN).action is Action.KEEP
    assert world.chat(after=600, model=TWIN).cause is Cause.RAISE
    assert (world.layers, list(world.server.models)) == (33, [NAME])


def test_a_lesson_holds_for_every_name_of_the_model():
    world = taught()
    for name in (TWIN, TWIN, TWIN, NAME) * 10:
        world.chat(after=60, model=name, conversation="c" if name == NAME else "another")
    assert world.loads == [30]


def test_each_name_has_its_own_modelfile():
    world = World()
    world.modelfiles = {NAME: {"num_ctx": 8192}, TWIN: {"num_ctx": 65536}}
    world.chat(options={})
    assert world.admit(options={"num_ctx": 8192}, model=TWIN).decision.action is Action.KEEP
    step = world.admit(options={}, model=TWIN)
    assert (step.decision.action, step.placement.context) == (Action.LOAD, 65536)


@given(st.integers(1, 200), st.integers(1, 10), st.integers(1, 10))
def test_steps_start_small_grow_and_end_on_the_cpu(layers, step, retries):
    counts = [scheduled_layers(layers, step, retry, retries) for retry in range(retries)]
    assert counts == sorted(counts, reverse=True) and counts[-1] == 0
    assert retries == 1 or counts[0] == max(0, layers - step)


def counts_after(world, *kinds):
    placement, counts = world.admit().placement, []
    for retry, kind in enumerate(kinds):
        step = world.fail(placement, kind, retry)
        placement = step and step.placement
        counts.append(placement and (placement.num_gpu, placement.layers))
    return counts


def without_much_to_spare(**valves):
    """The model fits under the limit, and a long prompt could need the rest."""
    world = World(**valves)
    world.other = 900 * MIB
    return world


def test_a_crash_is_first_retried_unchanged_if_the_card_is_under_the_limit():
    crashes, lacks = [FailureKind.RUNNER_CRASH] * 4, [FailureKind.GPU_MEMORY] * 4
    assert counts_after(without_much_to_spare(), *crashes) == [(None, 33), (23, 23), (0, 0), None]
    assert counts_after(without_much_to_spare(), *lacks) == [(30, 30), (23, 23), (0, 0), None]


def test_on_a_roomy_card_only_a_stated_lack_of_memory_moves_layers_and_only_the_second_time():
    assert counts_after(World(), *[FailureKind.RUNNER_CRASH] * 2) == [(None, 33), None]
    assert counts_after(World(), *[FailureKind.GPU_MEMORY] * 4) == [(None, 33), (23, 23), (0, 0), None]


@pytest.mark.parametrize("version", ["0.24.0", "0.32.15"])
def test_an_own_fit_that_fails_with_no_layer_on_a_full_card_is_not_repeated(version):
    world = World(version=version)
    world.other = world.free
    assert counts_after(world, FailureKind.GPU_MEMORY) == [(0, 0)]


def test_a_lack_of_ram_only_ever_lifts_the_filters_own_limit():
    assert counts_after(World(), FailureKind.SYSTEM_MEMORY) == [None]
    world = World(scaling_start=40, tolerance=0)
    assert counts_after(world, FailureKind.SYSTEM_MEMORY, FailureKind.SYSTEM_MEMORY) == [(None, 33), None]


def test_failures_under_one_placement_are_one_step():
    world = without_much_to_spare()
    placements = [world.admit(request=str(n)).placement.model_copy() for n in range(10)]
    steps = [world.fail(placement, FailureKind.GPU_MEMORY, request=str(n)) for n, placement in enumerate(placements)]
    assert [step.follows_another for step in steps] == [False] + [True] * 9
    assert world.admit(request="9").placement.num_gpu == 30


def taught():
    world = without_much_to_spare()
    step = world.fail(world.admit().placement, FailureKind.GPU_MEMORY)
    assert world.run(step, has_failed=True).layers == 30
    return world


@pytest.mark.parametrize("change", ["nothing", "time", "digest", "more memory"])
def test_a_lesson_holds_until_it_expires_or_its_grounds_change(change):
    world = taught()
    world.layers = None
    world.valves.conversation_idle_seconds = 86400
    world.model.digest += "new" * (change == "digest")
    world.total += GIB * (change == "more memory")
    world.chat(after=LESSON_SECONDS if change == "time" else 600, conversation="another")
    assert world.layers == (30 if change == "nothing" else 33)


def test_a_failure_that_another_program_explains_teaches_nothing():
    world = World()
    world.chat()
    placement = world.admit().placement
    world.fill()
    step = world.fail(placement, FailureKind.GPU_MEMORY)
    assert world.run(step, has_failed=True) is None


def test_without_a_sensor_fruitless_probes_become_rare():
    world = World(total=4 * GIB)
    world.sighted = False
    for _ in range(24 * 60):
        world.chat(after=60)
    assert set(world.loads) == {None} and len(world.loads) <= 11


events = st.lists(
    st.tuples(st.integers(0, 7600), st.sampled_from([1, 60, 600]), st.sampled_from([None, 0, 10, 99])), max_size=12
)


@given(st.sampled_from(["llama-8b", "qwen3-8b", "gemma3-12b", "llama-1b"]), st.sampled_from([0, 400 * MIB]), events)
def test_whatever_other_programs_do_no_count_hangs_ollama_or_passes_a_ceiling(shape, driver, happenings):
    world = World(shape, driver=driver)
    for other_mib, seconds, ceiling in happenings:
        world.other = min(other_mib * MIB, world.total - world.needs(world.layers))
        world.chat(after=seconds, ceiling=ceiling)
        assert ceiling is None or world.layers <= ceiling


def test_a_reply_that_just_stops_does_not_make_a_live_model_somebody_elses_memory():
    world = World()
    world.chat()
    step = world.fail(world.admit().placement, FailureKind.RUNNER_CRASH, was_silent=True)
    assert (step.placement.num_gpu, step.placement.layers) == (None, 33)


@pytest.mark.parametrize("missing", ["/api/ps", "/api/show", "reading"])
def test_one_missed_answer_does_not_undo_a_placement(missing):
    world = World(scaling_start=50)
    world.chat(ceiling=99)
    known, before = world.model, list(world.loads)
    world.listed, world.sighted = missing != "/api/ps", missing != "reading"
    world.model = Model("digest") if missing == "/api/show" else known
    world.chat(after=600, ceiling=99)
    world.listed, world.sighted, world.model = True, True, known
    world.chat(ceiling=99)
    assert world.loads == before != [99]


def test_a_reading_from_before_the_load_does_not_shrink_the_models_own_share():
    world = World()
    world.stale_free = world.total
    world.chat()
    world.stale_free = None
    world.fill(leave=600 * MIB)
    world.chat()
    assert world.layers >= 25


@pytest.mark.parametrize("other", [0, 6900 * MIB])
def test_no_count_relies_on_a_card_that_ollama_does_not_use(other):
    world = World()
    world.other, world.hidden_cards = other, (Card("hidden", "1", "GPU", 24 * GIB, 24 * GIB),)
    world.chat()
    world.fill()
    for _ in range(4):
        world.chat(after=600)
    assert world.state.cards_used["hidden"] is False
    assert world.needs(world.layers) + world.other <= world.total


def test_a_users_count_that_ollama_turned_into_0_is_raised_without_a_sensor_too():
    world = World()
    world.sighted = False
    world.chat(ceiling=99)
    world.layers, world.state.placement.layers, world.state.placement.reported_vram_bytes = 0, 0, 0
    world.chat(after=600, ceiling=99)
    assert world.layers == 33


def test_the_state_is_bounded():
    world = World()
    for number in range(600):
        world.admit(request=f"r{number}", conversation=f"c{number}", rung=4096)
    assert (len(holds_of(world.ledger, HoldKind.LOAD)), len(world.state.demands)) == (MOST_HOLDS_OF_A_KIND, MAX_DEMANDS)


@pytest.mark.parametrize(("pin_mib", "own_fit"), [(300, True), (2000, False)])
def test_a_mixture_of_experts_is_left_to_ollama_if_the_pins_fit_in_afterwards(pin_mib, own_fit):
    world = World("qwen3-30b-a3b", 12 * GIB, "0.32.15", pinned_models="pin")
    world.neighbours = [Resident("pin:latest", "", pin_mib * MIB, pin_mib * MIB)]
    assert (world.admit().placement.num_gpu is None) == own_fit


def test_a_model_that_outstays_its_keep_alive_is_busy_and_not_evicted():
    world = World()
    world.neighbours = [Resident("busy:latest", "", 4 * GIB, 4 * GIB, expires_at=world.now - 60)]
    world.admit()
    assert world.neighbours


@pytest.mark.parametrize(("other_mib", "evicted"), [(1500, False), (2000, True)])
def test_the_newest_ollamas_reserve_costs_no_layers_beside_an_idle_model(other_mib, evicted):
    world = World("llama-1b", 3700 * MIB, "0.32.15", seek_more_layers=True)
    world.neighbours = [Resident("idle:latest", "", *[other_mib * MIB + 200 * MIB] * 2)]
    world.chat()
    assert (world.layers, not world.neighbours) == (17, evicted)


@pytest.mark.parametrize(("ceiling", "valves"), [(30, {}), (None, {"scaling_start": 60, "tolerance": 0})])
def test_a_partial_count_on_the_newest_ollama_fits_beside_a_model_that_stays(ceiling, valves):
    world = World(version="0.32.15", **valves)
    world.neighbours = [Resident("busy:latest", "", 6 * GIB, 6 * GIB, expires_at=world.now - 60)]
    placement = world.admit(ceiling=ceiling).placement
    assert placement.num_gpu is not None and world.needs(placement.num_gpu) <= world.free


def test_a_count_above_the_models_layers_is_passed_on_beside_a_model_that_ollama_may_evict():
    world = World(unload_idle_models=False)
    world.neighbours = [Resident("idle:latest", "", 3 * GIB, 3 * GIB)]
    world.total += 700 * MIB
    assert world.admit(ceiling=99).placement.num_gpu == 99


def test_a_probe_whose_result_is_not_listed_sends_no_count():
    world = World(version="0.32.15")
    placement = world.admit().placement
    assert world.play(Prepared(world.request(), placement)).placement.num_gpu is None


@pytest.mark.parametrize("sighted", [True, False])
@pytest.mark.parametrize("kind", [FailureKind.GPU_MEMORY, FailureKind.RUNNER_CRASH])
@pytest.mark.parametrize("version", ["0.30.0", "0.32.15"])
def test_a_users_count_binds_a_mixture_of_experts_on_every_retry(version, kind, sighted):
    world = World("qwen3-30b-a3b", 24 * GIB, version)
    world.sighted = sighted
    world.chat(ceiling=10)
    placement = world.admit(ceiling=10).placement
    world.fill(leave=GIB)
    for retry in range(3):
        placement = world.send(world.fail(placement, kind, retry, ceiling=10), ceiling=10)
        assert placement.num_gpu == world.layers <= 10


@pytest.mark.parametrize("retries", [1, 2, 3])
@pytest.mark.parametrize("leave", [None, 0], ids=["unexplained", "a full card"])
@pytest.mark.parametrize(("shape", "version"), [("llama-8b", "0.24.0"), ("gpt-oss-20b", "0.32.15")])
def test_the_last_retry_is_on_the_cpu(shape, version, leave, retries):
    world = World(shape, version=version, max_retries=retries)
    world.chat()
    placement = world.admit().placement
    if leave is not None:
        world.fill(leave)
    for retry in range(retries):
        placement = world.send(world.fail(placement, FailureKind.GPU_MEMORY, retry))
    assert placement.num_gpu == 0


def test_a_lull_is_not_taken_for_the_end():
    world = squeezed()
    world.wait(600)
    world.other = 0
    assert world.chat(after=1).action is Action.KEEP
    assert world.chat(after=100).action is Action.KEEP
    assert world.chat(after=30).cause is Cause.RAISE


def test_a_time_in_which_nobody_read_the_card_does_not_count_as_free():
    world = squeezed()
    world.wait(1)
    world.now, world.other = world.now + 7200, 0
    assert world.chat().action is Action.KEEP


def test_what_stands_against_a_raise_is_kept_for_the_why_command():
    world = squeezed()
    world.other = 0
    world.chat()
    whole, *_ = plans = world.server.weighings[NAME].plans
    assert (whole.what, whole.objection) == (
        "Let Ollama fit 33 of 33 layers with a context of 8192",
        "The cool-down before a raise is not over",
    )
    assert [plan.what for plan in plans if plan.is_taken] == [
        f"Keep {world.layers} of 33 layers with a context of 8192"
    ]


def test_a_card_that_was_hidden_is_counted_again_once_ollama_uses_it():
    world, second = World(), Card("second", "1", "GPU", 24 * GIB, 24 * GIB)
    world.other, world.hidden_cards = 4 * GIB, (second,)
    world.chat()
    assert world.state.cards_used == {"gpu": True, "second": False}

    # Ollama is restarted with both cards, and puts the whole model on the second.
    world.layers, world.stale_free = None, 4 * GIB
    placement = world.admit().placement
    world.layers, world.hidden_cards = 33, (replace(second, free_bytes=24 * GIB - world.needs(33)),)
    world.answer(placement)
    assert world.state.cards_used["second"] is True
    assert world.state.placement.held_bytes == (0, world.needs(33))
    assert world.chat(after=600).action is Action.KEEP


def test_a_program_that_starts_on_a_hidden_card_during_a_load_does_not_unhide_it():
    world, second = World("qwen3-8b"), Card("second", "1", "GPU", 24 * GIB, 24 * GIB)
    world.other, world.hidden_cards = 4 * GIB, (second,)
    world.chat()
    world.layers = None
    placement = world.send(world.admit())
    world.hidden_cards = (replace(second, free_bytes=23 * GIB),)
    world.answer(placement)
    assert world.state.cards_used["second"] is False


def test_a_retry_that_was_never_measured_teaches_nothing():
    world = without_much_to_spare()
    placement = world.send(world.fail(world.admit().placement, FailureKind.GPU_MEMORY))
    world.listed = False
    assert world.answer(placement, has_failed=True) is None


@pytest.mark.parametrize("sighted", [True, False])
def test_a_users_low_count_is_kept_by_their_title_and_refuses_nobody(sighted):
    world = World(min_gpu_percent=50)
    world.sighted = sighted
    world.chat(ceiling=5)
    assert world.chat(role=Role.TRAILING_TASK).action is Action.KEEP
    world.chat(conversation="another")
    assert world.loads == [5, None]


def test_a_claim_does_not_move_a_model_that_has_a_lesson():
    world = taught()
    world.claim("an image", GIB)
    assert world.chat().action is Action.KEEP


def test_a_ceiling_holds_through_a_missed_answer():
    world = World()
    world.other = 4 * GIB
    world.chat(ceiling=25)
    world.fill()
    world.chat(ceiling=25)
    world.layers, world.other, world.listed = None, 0, False
    world.chat(ceiling=25)
    assert 0 < world.layers <= 25


def test_renewing_a_pin_does_not_bring_back_its_modelfiles_count():
    world = World(pinned_models=NAME)
    world.chat()
    (renewal,) = world.play(PinDue(world.request(), may_evict=True)).effects
    assert renewal.options["num_gpu"] == -1


@pytest.mark.parametrize("version", ["0.24.0", "0.32.15"])
def test_the_least_share_refuses_no_model_that_fits_once_another_clients_has_left(version):
    world = World(version=version, min_gpu_percent=100)
    world.neighbours = [Resident("idle:latest", "", 7000 * MIB, 7000 * MIB)]
    assert world.chat().action is Action.LOAD and world.layers == 33


@pytest.mark.parametrize(("waited", "most_seconds"), [(0, 60), (50, 10), (60, 0)])
def test_the_waits_for_models_that_are_answering_add_up_to_a_minute_at_most(waited, most_seconds):
    world = World(pinned_models="pin")
    busy = Resident("busy:latest", "", 6 * GIB, 6 * GIB, expires_at=world.now - 60)
    world.neighbours = [Resident("pin:latest", "", 300 * MIB, 300 * MIB), busy]
    effects = world.play(Requested(world.request(), world.now - waited)).effects
    assert sum(effect.unload_seconds for effect in effects) == pytest.approx(most_seconds)


def test_a_title_keeps_to_its_chats_count_after_a_raise():
    world = World(min_gpu_percent=70)
    world.chat(ceiling=25)
    world.fill()
    world.chat(ceiling=25)
    world.other = 0
    world.chat(after=600, ceiling=25)
    world.chat(role=Role.TRAILING_TASK)
    assert world.layers == 25


def test_a_users_count_that_has_crashed_is_not_tried_again_on_hope():
    world = World(version="0.32.15")
    world.other = world.total - world.needs(33) + 100 * MIB
    world.fail(world.admit(ceiling=99).placement, FailureKind.GPU_MEMORY, retry=3, ceiling=99)
    assert world.admit(ceiling=99).placement.num_gpu != 99


@pytest.mark.parametrize(("grown_mib", "loads"), [(0, 3), (300, 2)])
def test_with_no_sensor_a_retry_keeps_an_own_fit_that_has_already_given_up_layers(grown_mib, loads):
    world = World(total=6 * GIB, version="0.32.15")
    world.sighted = False
    world.chat()
    placement, world.other = world.admit().placement, grown_mib * MIB
    failed_layers = world.layers
    world.send(world.fail(placement, FailureKind.GPU_MEMORY))
    assert world.layers < failed_layers and len(world.loads) == loads
