"""The filter is never worse than none, and this test can tell. `scripts/bench harm` plays 10,000 traces."""

import ast
from pathlib import Path

import pytest

from differential.changes import changed
from differential.ollama import errors_against_the_record
from differential.players import NoFilter, WithFilter
from differential.traces import trace_for
from differential.verdict import harms, stayed_calm


def harms_in(seed, **valves):
    trace = trace_for(seed)
    return harms(trace, NoFilter(trace).play(), WithFilter(trace, **valves).play())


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


def test_seeded_traces_go_no_worse_than_with_no_filter():
    assert any(stayed_calm(trace, NoFilter(trace).play()) for trace in map(trace_for, range(10)))
    assert {seed: found for seed in range(10) if (found := harms_in(seed))} == {}


# name -> (a function, a piece of its text, what that reads instead, a trace that shows it, and the harm)
PLANTED = {
    "the reserve is tripled": (
        "vram_estimator.scheduler:Scheduler._held_back_bytes",
        "return self.pricing.held_back_bytes(layers) + self.reserve_bytes",
        "return 3 * (self.pricing.held_back_bytes(layers) + self.reserve_bytes)",
    ),
    "the hang factor is absurd": ("vram_estimator.scheduler:Scheduler.obeys", "(_HANG_FACTOR - ", "(1e9 - "),
    "waver counts as pressure": (
        "gpu_scaler.core.moves:is_under_pressure",
        "return as_much_again",
        "return True or as_much_again",
    ),
    "no model is raised": ("gpu_scaler.core.moves:_for_a_raise", ">= facts.allowed_layers", ">= 0"),
    "an order frees nothing": ("gpu_scaler.core.share:short_of_holds_bytes", "max(0,", "min(0,"),
    "an order holds for all machines": (
        "gpu_scaler.service.orders:_concerned",
        "if order.machine:",
        "if order := Order(True, machine='all'):",
    ),
}
