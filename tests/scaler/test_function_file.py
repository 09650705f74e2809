"""The generated file, and the valves that it shows."""

import ast
import re
import sys
from pathlib import Path

import pytest

import bundle
from gpu_scaler.domain.valves import AdminValves, PersonalValves

ROOT = Path(__file__).parents[2]


def test_it_is_up_to_date():
    assert bundle.TARGET.read_text(encoding="utf-8") == bundle.build()


def test_it_needs_only_what_open_webui_ships_and_so_never_pip():
    tree = ast.parse(bundle.build())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    roots = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    optional = {"pyamdgpuinfo", "opentelemetry"}
    assert roots - sys.stdlib_module_names - optional == {"httpx", "pydantic", "open_webui", "fastapi", "starlette"}
    assert "requirements" not in ast.get_docstring(tree)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('"""."""\nnote = "read from config"\n', "rewrite"),
        ('"""."""\ndef log(): ...\n', "defined by both"),
        ('bar = "\u2588"\n', "as an escape"),
    ],
)
def test_the_build_refuses_what_would_break_in_open_webui(source, cause):
    joined = bundle.Bundle()
    joined.add("gpu_scaler.faults", (ROOT / "filters/gpu_scaler/faults.py").read_text())
    with pytest.raises(bundle.BuildError, match=cause):
        joined.add("gpu_scaler.extra", source)
        joined.text()


def test_a_module_with_no_docstring_keeps_its_first_statement():
    joined = bundle.Bundle()
    joined.add("gpu_scaler.plain", "FIRST = 1\nSECOND = FIRST + 1\n")
    exec(joined.text(), names := {})
    assert names["SECOND"] == 2


def test_the_manual_lists_every_valve_with_its_title_and_default():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*?) \|", (ROOT / "docs/valves.md").read_text("utf-8"), re.M)
    shown = {True: "on", False: "off", "": "empty"}
    fields = AdminValves.model_fields | PersonalValves.model_fields
    defaults = {
        n: shown[f.default] if isinstance(f.default, bool) or f.default == "" else f.default for n, f in fields.items()
    }
    assert sorted(rows) == sorted((name, field.title, str(defaults[name])) for name, field in fields.items())


def test_valves_as_people_type_them():
    valves = AdminValves(
        scaling_start="85 %",
        kv_cache_type=" Q8_0",
        flash_attention="1",
        default_context=8192,
        pinned_models="A, hf.co/b/c:Q4;",
    )
    assert (valves.scaling_start, valves.kv_cache_type, valves.flash_attention) == (85, "q8_0", "on")
    assert (valves.default_context, valves.pins) == ("8192", ["a:latest", "hf.co/b/c:q4"])
