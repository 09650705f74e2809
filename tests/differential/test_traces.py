"""The filter is never worse than none, and this test can tell. `scripts/bench harm` plays 10,000 traces."""

import ast
from pathlib import Path

import pytest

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
