"""What `estimate` says of a load as Ollama makes it, and of its speed."""

import json
from statistics import median

import pytest
from typer.testing import CliRunner

from bench.quiet import RECORD
from bench.real_speeds import MEASURED, predicted
from gpu_scaler.cli.app import app
from rig import hollow
from rig.card import GIB
from rig.shapes import SHAPES
from rig.world import World
from vram_estimator.hardware import parse_gpu_speed, parse_ram_speed, rated_card


@pytest.fixture
def estimate(tmp_path):
    def run(shape, *flags, as_json=True):
        (path := tmp_path / "show.json").write_text(json.dumps(hollow.show(SHAPES[shape])))
        words = ["estimate", path, "--ollama-version", "0.40.4", *flags, *["--json"] * as_json]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        return json.loads(result.output) if as_json else result.output

    return run


def test_a_mixture_of_experts_keeps_its_layers_and_is_not_said_to_fit(estimate):
    for shape, layers in (("qwen3-30b-a3b", 49), ("gpt-oss-20b", 25)):
        found = estimate(shape, "--card", "12GB", "--ctx", "32k")
        assert found["layers"] == layers and found["expert_blocks_in_ram"] and found["gpu_bytes"] <= 11 * GIB
    assert "49 of 49 layers on the GPU, with the experts of" in estimate(
        "qwen3-30b-a3b", "--vram", "8GB", as_json=False
    )


def test_it_places_as_real_ollama_did(estimate):
    differences = []
    for load in map(json.loads, RECORD.read_text().splitlines()):
        found = estimate(load["shape"], "--card", f"{load['free_bytes']}B", "--ctx", load["context"])
        differences.append(found["layers"] - load["layers"])
        assert bool(found["expert_blocks_in_ram"]) == load["experts_in_ram"], load
    assert differences.count(0) >= 0.97 * len(differences)


@pytest.mark.parametrize(("shape", "gib"), [("llama-8b", 6), ("qwen3-14b", 10), ("qwen3-14b", 11), ("gemma3-12b", 8)])
def test_the_command_and_the_filter_agree(estimate, shape, gib):
    decision = World(shape, gib * GIB, "0.40.4").chat()
    assert estimate(shape, "--card", f"{gib}GB", "--ctx", "8k")["layers"] == decision.layers


def test_speed_follows_the_card_the_ram_and_the_context(estimate):
    def rate(*flags):
        return estimate("qwen2-14b", *flags)["tokens_per_second"]

    whole = rate("--card", "RTX 5060 Ti")
    assert whole["least"] < 43.18 < whole["most"] and whole == rate("--card", "16GB", "--gpu", "448 GB/s")
    assert rate("--card", "4090")["in_a_short_chat"] > 1.8 * whole["in_a_short_chat"]
    assert rate("--card", "RTX 5060 Ti", "--ctx", "16k")["least"] < 0.85 * whole["least"]
    slow, quick = (rate("--card", "RTX 4060", "--ram-speed", ram)["most"] for ram in ("DDR4-2400", "ddr5 6000"))
    assert 1.5 * slow < quick < whole["most"] / 1.5
    assert estimate("nomic-embed", "--card", "8GB")["tokens_per_second"] is None


def test_a_guessed_speed_is_called_one(estimate):
    assert estimate("llama-8b", "--card", "8GB")["speeds"].count("a guess") == 2
    assert "guess" not in estimate("llama-8b", "--card", "3060", "--ram-speed", "50GB/s")["speeds"]
    assert "give its bandwidth" in estimate("llama-8b", "--card", "8GB", "--gpu", "Voodoo 2", as_json=False)


@pytest.mark.parametrize(
    ("name", "gib", "gb_per_second"),
    [
        ("rtx3060ti", 8, 448),
        ("RTX 3060 8 GB", 8, 240),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 16, 672),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", 8, 256),
        (" radeon rx 7900 XTX ", 24, 960),
        ("NVIDIA H100 PCIe", 80, 2000),
        ("NVIDIA GeForce RTX 2080 Super with Max-Q Design", 8, 352),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 96, 1792),
        ("AMD Radeon RX 6800M", 12, 384),
        ("AMD Radeon RX 7600S", 8, 256),
        ("Intel(R) Arc(TM) A750 Graphics", 8, 512),
    ],
)
def test_cards_are_known_as_people_and_drivers_name_them(name, gib, gb_per_second):
    assert rated_card(name) == (gib * GIB, gb_per_second * 1e9)


def test_a_card_that_is_not_listed_is_not_taken_for_its_namesake():
    assert rated_card("RTX A5000 Laptop GPU") is None
    assert (parse_gpu_speed("1 TB/s"), parse_ram_speed("DDR4-3200 x4")) == (1e12, 102.4e9)


def test_published_speeds_are_predicted():
    assert median(abs(predicted(row)[0] / row["tokens_per_second"] - 1) for row in MEASURED) < 0.2
