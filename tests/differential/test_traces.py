"""The filter is never worse than none, and this test can tell. `scripts/bench harm` plays 10,000 traces."""

import ast
from collections import Counter
from pathlib import Path

import pytest

from differential.changes import changed
from differential.ollama import errors_against_the_record
from differential.players import NoFilter, WithFilter
from differential.traces import nearly_full_cards, trace_for
from differential.verdict import harms, nothing_fails, totals

ONCE_HARMED = (
    1000426,
    1000572,
    2001525,
    109,
    377,
    1000030,
    1000209,
    1000397,
    1001078,
    1001393,
    1002018,
    1002545,
    1003587,
    1004281,
    1005129,
    1005717,
)
ONCE_HARMED += (1005024, 1005285, 1005552, 1006799, 1008150, 1008335, 1009454)
# By whether the cards spill: the traces, and in how many of them each harm may occur.
RATCHET = {False: (range(60), {"sudden game refused": 2}), True: (range(50), {"stays slow": 1})}
# The first seeds with a sensor in which replies spill with no filter.
ON_WINDOWS = (1, 3, 8, 9, 11, 15)
CORE, SCHEDULER = "gpu_scaler.core", "vram_estimator.scheduler:Scheduler"
HELD_BACK = "self._pricing_holds_back(layers) + self.reserve_bytes"


def harms_in(*traces):
    return {harm for trace in traces for harm in harms(trace, NoFilter(trace).play(), WithFilter(trace).play())}


@pytest.mark.parametrize("name", ["ollama", "footprint", "traces", "verdict"])
def test_the_oracle_shares_no_code_with_the_product(name):
    tree = ast.parse(Path(__file__).with_name(f"{name}.py").read_text())
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    ours = {module for module in imported if module.startswith(("gpu_scaler", "vram_estimator", "rig", "bench"))}
    assert imported and ours <= {"rig.card", "rig.shapes", "rig.tensors"}


def test_the_ollama_in_memory_loads_as_the_real_one_did():
    errors = errors_against_the_record()
    exact = [share for layers, share in errors if not layers]
    assert len(exact) >= 80 and max(map(abs, exact)) < 0.03 and all(abs(layers) <= 1 for layers, _ in errors)


def counted_harms(seeds, spills=False):
    return Counter(harm for seed in seeds for harm in harms_in(trace_for(seed, spills=spills)))


def test_traces_that_were_once_harmed_go_no_worse_than_with_no_filter():
    assert counted_harms(ONCE_HARMED).keys() <= {"sudden game refused"}


@pytest.mark.parametrize("spills", [False, True], ids=["Linux", "Windows"])
def test_no_harm_becomes_more_frequent(spills):
    """Lower a count when a change has earned it, and never raise one."""
    seeds, most = RATCHET[spills]
    assert any(nothing_fails(NoFilter(trace_for(seed, spills=spills)).play()) for seed in seeds)
    assert counted_harms(seeds, spills) <= Counter(most)


def test_on_windows_nothing_goes_on_spilling():
    traces = [trace_for(seed, spills=True) for seed in ON_WINDOWS]
    theirs, ours = ([totals(player(trace).play())["spills"] for trace in traces] for player in (NoFilter, WithFilter))
    assert all(theirs) and 10 * sum(ours) < sum(theirs) and not harms_in(*traces)


@pytest.mark.parametrize("seed", [8000125, 8000209, 8000586])
def test_on_windows_a_load_that_overfilled_the_card_is_not_made_again_and_again(seed):
    assert "does not settle" not in harms_in(trace_for(seed, spills=True))


def test_a_request_waits_for_a_reload_that_an_older_ollama_may_not_be_asked_about():
    """Placed beside the model's old self, it pushed the pin out."""
    assert not harms_in(trace_for(4000012, spills=True))


def test_no_count_hangs_ollama_on_a_nearly_full_card():
    """A count that comes within a quarter of hanging is lowered too, which costs time."""
    assert harms_in(*nearly_full_cards()) <= {"longer wait"}


@pytest.mark.parametrize(
    ("where", "old", "new", "traces", "harm"),
    [
        (f"{SCHEDULER}._held_back_bytes", HELD_BACK, f"3 * ({HELD_BACK})", [trace_for(9)], "stays slow"),
        (f"{SCHEDULER}.obeys", "_HANG_FACTOR", "1e9", nearly_full_cards(), "hang"),
        (
            f"{CORE}.planner.constraints:_is_not_under_pressure",
            "not (is_squeezed or is_filled)",
            "False",
            [trace_for(8)],
            "does not settle",
        ),
        (
            f"{CORE}.planner.constraints:_has_cooled_down",
            "    has_ended = ",
            "    return False; has_ended = ",
            [trace_for(78)],
            "stays slow",
        ),
        (
            f"{CORE}.state.view:MachineView.short_of_holds_bytes",
            "max(",
            "0 * max(",
            [trace_for(0)],
            "ordered game refused",
        ),
        (
            "gpu_scaler.service.orders:_concerned",
            "if found :=",
            "if found := [] and",
            [trace_for(110)],
            "other machine slowed",
        ),
        (
            f"{CORE}.memory.cards:Card.brim_percent",
            "if self.spills",
            "if False",
            [trace_for(21, spills=True)],
            "goes on spilling",
        ),
    ],
    ids=[
        "reserve tripled",
        "hang factor",
        "waver is pressure",
        "no raise",
        "orders free nothing",
        "orders hold for all",
        "a full reading is believed",
    ],
)
def test_a_planted_fault_is_caught(where, old, new, traces, harm):
    assert harm not in harms_in(*traces)
    with changed(where, old, new):
        assert harm in harms_in(*traces)
