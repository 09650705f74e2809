import json
import os
from dataclasses import replace

import httpx
import pytest
from typer.testing import CliRunner

from gpu_scaler.cli.app import app
from gpu_scaler.cli.presets.ini import read_presets
from rig import companions, hollow, oracles
from rig.card import GIB, MIB, Card
from rig.marks import slow
from rig.ollama import smol_store
from rig.shapes import SHAPES, TUNED
from rig.tensors import tensors
from vram_estimator import Settings, estimate, profile_from_file
from vram_estimator.units import parse_size

SMALL = replace(SHAPES["llama-1b"], vocab=512)
PRICED = (
    "ctx-size",
    "n-gpu-layers",
    "batch-size",
    "ubatch-size",
    "cache-type-k",
    "cache-type-v",
    "flash-attn",
    "parallel",
    "n-cpu-moe",
)


def plan(folder, *flags):
    result = CliRunner().invoke(app, ["presets", str(folder), "--output", str(folder / "out.ini"), *map(str, flags)])
    assert result.exit_code == 0, result.output
    return read_presets(folder / "out.ini")[0], result.output


def flags_of(keys):
    return [word for key in ("model", "tensor-split", *PRICED) if key in keys for word in (f"--{key}", keys[key])]


def write(name, folder, shape=None):
    """Without the vocabulary, which nothing here reads."""
    shape = shape or SHAPES[name]
    return hollow.write_header(folder / f"{name}.gguf", shape.arch, hollow.metadata(shape), tensors(shape))


def test_a_folder_of_all_sorts(tmp_path):
    table = list(tensors(SMALL))
    hollow.write_header(
        tmp_path / "split-00001-of-00002.gguf", "llama", hollow.metadata(SMALL) | {"split.count": 2}, table[:9]
    )
    hollow.write_header(tmp_path / "split-00002-of-00002.gguf", "llama", {"split.count": 2}, table[9:])
    hollow.write_gguf(SMALL, tmp_path / "warm.GGUF", {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    gemma = replace(SHAPES["gemma3-4b-vision"], keys={})
    write("gemma-3-4b-Q4_K_M", tmp_path, gemma)
    write("other-4b", tmp_path, gemma)
    companions.write_projector(gemma, tmp_path / "mmproj-gemma-3-4b-f16.gguf")
    for name in ("qwen3-30b-a3b", "gemma4-31b", "nomic-embed"):
        write(name, tmp_path)
    write("a#b", tmp_path, SMALL)
    (tmp_path / "broken.gguf").write_text("<html>")

    models, said = plan(tmp_path, "--vram", "6GB", "--ram", "16 gb")
    write("huge", tmp_path, replace(SHAPES["llama-8b"], blocks=400))
    assert plan(tmp_path, "--vram", "6GB", "--ram", "16 gb")[0] == models
    assert set(models) == {
        "split",
        "warm",
        "gemma-3-4b-Q4_K_M",
        "other-4b",
        "qwen3-30b-a3b",
        "gemma4-31b",
        "nomic-embed",
    }
    assert models["split"]["model"].endswith("00001-of-00002.gguf")
    assert (models["warm"]["temp"], models["warm"]["top-k"]) == ("0.6", "20")
    assert "mmproj" in models["gemma-3-4b-Q4_K_M"] and "mmproj" not in models["other-4b"]
    assert models["qwen3-30b-a3b"]["n-gpu-layers"] == "49" and 0 < int(models["qwen3-30b-a3b"]["n-cpu-moe"]) < 48
    assert 0 < int(models["gemma4-31b"]["n-gpu-layers"]) < 61
    assert models["nomic-embed"]["embeddings"] == "true"
    assert "broken.gguf" in said and "not a GGUF file" in said and "rename it" in said
    shown = CliRunner().invoke(app, ["presets", "--show", str(tmp_path / "out.ini")]).output
    assert "49/49" in shown and "Skipped huge.gguf: it needs 51.2 GiB" in shown


def test_speculation_is_set_only_where_it_costs_no_context(tmp_path):
    draft = write("draft", tmp_path / "drafts", replace(SHAPES["llama-1b"], blocks=4))
    for name in ("llama-8b", "qwen3.5-4b-mtp", "qwen2-7b"):
        write(name, tmp_path / "models")
    roomy, _ = plan(tmp_path / "models", "--vram", "40GB", "--draft", draft)
    assert [keys.get("spec-type") for keys in roomy.values()] == ["draft-simple", None, "draft-mtp"]
    tight, _ = plan(tmp_path / "models", "--vram", "6GB", "--draft", draft)
    assert "spec-type" not in tight["llama-8b"]
    assert tight["llama-8b"] == plan(tmp_path / "models", "--vram", "6GB")[0]["llama-8b"]


def test_a_projector_goes_to_the_nearest_name_and_a_stray_one_is_reported(tmp_path):
    for name in ("Qwen3-8B-Q4_K_M", "Qwen3-VL-8B-Q4_K_M", "Qwen3-VL-8B-Q8_0"):
        write(name, tmp_path, SMALL)
    for name in ("mmproj-Qwen3-VL-8B-F16", "mmproj-llava"):
        companions.write_projector(SMALL, tmp_path / f"{name}.gguf")
    models, said = plan(tmp_path, "--vram", "8GB")
    assert ["mmproj" in keys for keys in models.values()] == [False, True, True]
    assert "skipped mmproj-llava.gguf" in said


def test_a_second_card_is_filled_and_never_makes_a_plan_worse(real_stack, hollow_models, tmp_path):
    for name in ("gemma3-12b", "qwen3-30b-a3b"):
        (tmp_path / f"{name}.gguf").symlink_to(hollow.install(name, hollow_models))
    one, _ = plan(tmp_path, "--vram", "9GB", "--ram", "64GB")
    for second in (1, 8):
        two, _ = plan(tmp_path, "--vram", "9GB", "--vram", f"{second}GB", "--ram", "64GB")
        assert int(two["gemma3-12b"]["ctx-size"]) >= int(one["gemma3-12b"]["ctx-size"])
    experts = two["qwen3-30b-a3b"]
    assert int(experts["n-cpu-moe"]) < int(one["qwen3-30b-a3b"]["n-cpu-moe"]) - 15
    card, _ = Card(tmp_path / "cards", 9 * GIB), Card(tmp_path / "cards", 8 * GIB, 1)
    for built in oracles.BUILDS.values():
        measured = oracles.llama_server_load(card, *flags_of(experts), built=built)
        assert all(size - 1.5 < sum(parts) / GIB <= size - 0.3 for size, parts in zip((9, 8), measured, strict=True))


def test_a_run_that_plans_nothing_leaves_the_old_file(tmp_path):
    (tmp_path / "out.ini").write_text("[old]")
    assert (
        CliRunner()
        .invoke(app, ["presets", str(tmp_path), "--vram", "8GB", "--output", str(tmp_path / "out.ini")])
        .exit_code
        == 1
    )
    assert (tmp_path / "out.ini").read_text() == "[old]"


@pytest.mark.parametrize("gib", [4, slow(12)])
def test_llama_cpp_confirms_that_every_preset_fits(real_stack, hollow_models, tmp_path, gib):
    # llama.cpp refuses a file with a vision tower inside, and itself aborts on many partial loads of gemma4-e4b.
    names = [name for name in TUNED if name not in ("gemma3-4b-vision", "gemma4-e4b")]
    for name in names:
        (tmp_path / f"{name}.gguf").symlink_to(hollow.install(name, hollow_models))
    models, _ = plan(tmp_path, "--vram", f"{gib}GB", "--ram", "64GB")
    assert set(models) == set(names)
    card = Card(tmp_path / "card", gib * GIB)
    for name, keys in models.items():
        for version, built in oracles.BUILDS.items():
            (parts,) = oracles.llama_server_load(card, *flags_of(keys), built=built)
            assert sum(parts) <= gib * GIB - (300 << 20), (name, version)


def test_llama_server_answers_from_a_preset_with_an_awkward_name(real_stack, tmp_path):
    weights = max((smol_store() / "blobs").iterdir(), key=lambda path: path.stat().st_size)
    (tmp_path / "my [best] 100% model.gguf").symlink_to(weights)
    hollow.write_gguf(
        replace(SHAPES["qwen3.5-4b-mtp"], vocab=512), tmp_path / "predicts.gguf", {"general.sampling.top_p": 0.9}
    )
    models, _ = plan(tmp_path, "--vram", "24GB")
    with oracles.LlamaServer(
        tmp_path / "server", "--models-preset", tmp_path / "out.ini", "-t", 1, hollow=False
    ) as server:
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
            assert set(models) <= {model["id"] for model in http.get("/models").json()["data"]}
            asked = {
                "model": "my (best) 100% model",
                "prompt": "The capital of France is",
                "max_tokens": 4,
                "temperature": 0,
            }
            reply = http.post("/v1/completions", json=asked).json()
        assert "Paris" in reply["choices"][0]["text"], json.dumps(reply)
        assert server.card.held


@pytest.mark.parametrize("content", [None, b"notes\n", b"[server]\nport = 80\n"], ids=["a model", "text", "other INI"])
def test_only_a_preset_file_is_replaced(tmp_path, content):
    write("llama-1b", tmp_path, SMALL)
    output = tmp_path / ("other" if content else "llama-1b.gguf")
    output.write_bytes(before := content or output.read_bytes())
    result = CliRunner().invoke(app, ["presets", str(tmp_path), "--output", str(output), "--vram", "8GB"])
    assert (result.exit_code, output.read_bytes()) == (1, before) and "is not a preset file" in result.output
    assert plan(tmp_path, "--vram", "1GB")[0] != plan(tmp_path, "--vram", "8GB")[0]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has none")
def test_a_fifo_is_skipped(tmp_path):
    write("llama-1b", tmp_path, SMALL)
    os.mkfifo(tmp_path / "pipe.gguf")
    models, output = plan(tmp_path, "--vram", "8GB")
    assert list(models) == ["llama-1b"] and "not a regular file" in output


def test_a_context_and_a_reserve_for_the_desktop(tmp_path):
    write("llama-8b", tmp_path)
    write("nomic-embed", tmp_path)
    flags = ("--card", "8GB", "--ram", "32GB", "--ctx", "32k")
    roomy, beside_a_desktop = (plan(tmp_path, *flags, *more)[0] for more in ((), ("--reserve", "2 GB")))
    assert roomy["llama-8b"]["ctx-size"] == beside_a_desktop["llama-8b"]["ctx-size"] == "32768"
    assert int(beside_a_desktop["llama-8b"]["n-gpu-layers"]) < int(roomy["llama-8b"]["n-gpu-layers"])
    assert int(roomy["nomic-embed"]["ctx-size"]) == SHAPES["nomic-embed"].context


@pytest.mark.parametrize(("ram", "most_mib"), [("64GB", 8192), ("18GB", 7000)])
def test_the_prompt_cache_gets_only_the_ram_that_is_left(tmp_path, ram, most_mib):
    write("qwen3-30b-a3b", tmp_path)
    write("mtp-qwen3-30b-a3b", tmp_path, SMALL)
    presets, said = plan(tmp_path, "--vram", "8GB", "--ram", ram)
    (keys,) = presets.values()
    settings = Settings(context=int(keys["ctx-size"]), cpu_expert_blocks=int(keys["n-cpu-moe"]))
    in_ram = estimate(profile_from_file(tmp_path / "qwen3-30b-a3b.gguf"), settings, -1).ram_bytes
    cache_mib = int(keys["cache-ram"])
    assert most_mib // 4 < cache_mib <= most_mib and in_ram + cache_mib * MIB <= parse_size(ram)
    assert "drafts tokens for another model" in said
