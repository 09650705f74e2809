"""The generated file, and the valves that it shows."""

import ast
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import bundle
from gpu_scaler.core.settings.valves import AdminValves, PersonalValves

ROOT = Path(__file__).parents[2]


def built_from(**sources):
    joined = bundle.Bundle()
    for name, source in sources.items():
        joined.add(f"gpu_scaler.{name}", source)
    return joined.text()


def version_of(text):
    return re.search(r"^version: (.*)", text, re.M)[1]


def test_it_is_up_to_date():
    assert {
        path: path.read_text(encoding="utf-8") for path in (bundle.TARGET, bundle.IMPORT_FILE)
    } == bundle.built_files()


def test_it_needs_only_what_open_webui_ships_and_so_never_pip():
    tree = ast.parse(bundle.build())
    carried = [node.value.value for node in tree.body if isinstance(getattr(node, "value", None), ast.Constant)][1:]
    nodes = [node for module in (tree, *map(ast.parse, carried)) for node in ast.walk(module)]
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    roots = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in imports}
    optional = {"pyamdgpuinfo", "opentelemetry", *bundle.PACKAGES}
    assert roots - sys.stdlib_module_names - optional == {
        "aiohttp",
        "httpx",
        "psutil",
        "pydantic",
        "pydantic_core",
        "open_webui",
        "fastapi",
        "starlette",
        "sqlalchemy",
    }
    assert "requirements" not in ast.get_docstring(tree)


def test_nearly_all_of_it_is_text_that_a_formatter_passes_over():
    assert len(list(ast.walk(ast.parse(bundle.build())))) < 3000


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('note = "read from config"\n', "rewrite"),
        ("note = '''a'''\n", "would end the string"),
        ("import gpu_scaler.faults\n", "from module import name"),
        ('bar = "\u2588"\n', "as an escape"),
    ],
)
def test_the_build_refuses_what_would_break_in_open_webui(source, cause):
    with pytest.raises(bundle.BuildError, match=cause):
        built_from(extra=source)


def test_it_runs_as_open_webui_runs_it_with_none_of_its_modules_in_the_process():
    load = (
        "import sys; names = {}; exec(sys.stdin.read(), names); assert 'gpu_scaler' not in sys.modules; names['Filter']"
    )
    subprocess.run([sys.executable, "-I", "-c", load], input=bundle.build(), text=True, timeout=60, check=True)


def test_modules_have_names_of_their_own_and_stay_out_of_the_process():
    second = "from gpu_scaler.first import name_there\nNAME = 'second'\nFilter = name_there(), NAME\n"
    exec(built_from(first="NAME = 'first'\ndef name_there():\n    return NAME\n", second=second), names := {})
    assert names["Filter"] == ("first", "second") and "gpu_scaler.first" not in sys.modules


def test_any_change_gives_another_version():
    versions = [version_of(built_from(only=f"Filter = {number}\n")) for number in (1, 1, 2)]
    assert versions[0] == versions[1] != versions[2] and versions[0].startswith(f"{version('gpu-scaler')}+")


def test_a_fault_in_the_field_names_its_file_and_line_but_no_value(caplog):
    source = """from gpu_scaler.faults import failing_open, recent_faults
def Filter(chat):
    with failing_open("cannot place a request"):
        return {}["x"]
    return recent_faults
"""
    exec(text := built_from(broken=source), names := {})
    ((_, reported, _),) = names["Filter"]("secret words").values()
    file = f"gpu-scaler-{version_of(text)}/gpu_scaler/broken.py"
    assert reported == f"cannot place a request: KeyError: 'x' (in {file}, line 4)"
    assert f'File "{file}", line 4, in Filter\n    return {{}}["x"]' in caplog.text and "secret" not in caplog.text


def test_the_manual_lists_every_valve_with_its_title_and_default():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*?) \|", (ROOT / "docs/valves.md").read_text("utf-8"), re.M)
    shown = {True: "on", False: "off", "": "empty"}
    fields = AdminValves.model_fields | PersonalValves.model_fields
    defaults = {
        n: shown[f.default] if isinstance(f.default, bool) or f.default == "" else f.default for n, f in fields.items()
    }
    assert sorted(rows) == sorted(
        (name, field.title.removeprefix("Advanced: "), str(defaults[name])) for name, field in fields.items()
    )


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
