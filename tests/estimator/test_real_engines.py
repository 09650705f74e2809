"""What the recorded loads do not cover, measured afresh on the simulated card."""

from dataclasses import replace

import pytest

from rig import companions, hollow, install, oracles
from rig.card import GIB, MIB, Card
from rig.shapes import SHAPES
from vram_estimator import Settings, estimate, profile_from_file, profile_from_show
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

SMALL = replace(SHAPES["llama-1b"], vocab=32000, blocks=12)
GEMMA = replace(SHAPES["gemma3-4b-vision"], vocab=32000, blocks=6, keys={})
pytestmark = pytest.mark.usefixtures("real_stack")


def close(estimated, measured):
    return -0.02 <= estimated / measured - 1 <= 0.03


@pytest.mark.parametrize("version", oracles.BUILDS)
@pytest.mark.parametrize("companion", ["adapter", "projector", "draft", "prediction"])
def test_what_goes_with_a_model_on_llama_server(companion, version, tmp_path):
    shape = {"projector": GEMMA, "prediction": replace(SHAPES["qwen3.5-4b-mtp"], vocab=32000, blocks=9)}.get(
        companion, SMALL
    )
    model, other = hollow.write_gguf(shape, tmp_path / "model.gguf"), tmp_path / "other.gguf"
    files, asked, draft = {}, Settings(context=8192, ollama_version=version), None
    if companion == "adapter":
        files, flags = {"adapters": [companions.write_adapter(shape, other)]}, ["--lora", other]
    elif companion == "projector":
        files, flags = {"projector": companions.write_projector(shape, other)}, ["--mmproj", other]
    elif companion == "draft":
        draft = profile_from_file(hollow.write_gguf(replace(shape, blocks=2), other))
        flags = ["-md", other, "-ngld", 99, "--spec-type", "draft-simple"]
    else:
        asked, flags = replace(asked, predicted_tokens=3), ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3]
    flags += ["-m", model, "-c", 8192, "-np", 1, "-ngl", 99, "-fit", "off"]
    with oracles.LlamaServer(tmp_path, *flags, built=oracles.BUILDS[version]) as server:
        assert close(estimate(profile_from_file(model, **files), asked, 99, draft=draft).gpu_bytes, server.card.held)


@pytest.mark.parametrize("version", oracles.BUILDS)
@pytest.mark.parametrize("layers", [20, 33])
def test_the_split_over_unequal_cards_on_llama_server(layers, version, tmp_path):
    sizes = [6 * GIB, 3 * GIB, 4 * GIB]
    card, *_ = (Card(tmp_path / "cards", size, index) for index, size in enumerate(sizes))
    model = hollow.write_gguf(replace(SHAPES["llama-8b"], vocab=32000), tmp_path / "model.gguf")
    # The simulated card cannot pipeline. This flag turns that off on any card, and does nothing else to a dense model.
    flags = "-m", model, "-c", 8192, "-ngl", layers, "-fa", "on", "--n-cpu-moe", 1
    measured = oracles.llama_server_load(card, *flags, built=oracles.BUILDS[version])
    settings = Settings(context=8192, ollama_version=version, cpu_expert_blocks=1)
    found = estimate(profile_from_file(model), settings, layers, sizes)
    for share, parts in zip(found.cards, measured, strict=True):
        assert [share.weights_bytes // MIB, share.kv_bytes // MIB] == [part // MIB for part in parts[:2]]
        assert close(share.gpu_bytes, sum(parts))


@pytest.mark.parametrize("shape", [SMALL, replace(SMALL, arch="qwen3")], ids=["llama.cpp runner", "own engine"])
def test_the_split_and_the_schedulers_beliefs_on_ollama(shape, tmp_path):
    hollow.install("model", tmp_path / "models", shape)
    server = oracles.hollow_ollama(tmp_path, version=install.PACKAGED_OLLAMA)
    cards = [server.card, Card(server.card.folder, index=1)]
    with server:
        reply = server.http.post("/api/show", json={"model": "model"}).json()
        pricing = Pricing(profile_from_show(reply), Settings(context=8192, ollama_version=server.version))
        sizes = [1280 * MIB, 1400 * MIB] if shape is SMALL else [830 * MIB, 950 * MIB]
        for layers in (12, 13):
            for card, size in zip(cards, sizes, strict=True):
                card.set(total=size)
            held = oracles.ollama_load(server, "model", {"num_ctx": 8192, "num_gpu": layers}, cards)
            shares = pricing.estimate(layers, sizes).cards
            assert all(held) and all(
                abs(s.gpu_bytes - h) < pricing.layer_bytes(1) for s, h in zip(shares, held, strict=True)
            )

        cards[1].set(other=sizes[1])
        server.http.post("/api/generate", json={"model": "model", "options": {"num_ctx": 8192}})
        scheduler, row = Scheduler(pricing), server.resident()["model:latest"]
        assert 0 < server.layers < 12
        assert (
            scheduler.own_fit([sizes[0], 0])
            == scheduler.load_behind(row["size"], row["size_vram"]).layers
            == server.layers
        )
        size, vram = scheduler.reported(server.layers)
        assert size - vram == pytest.approx(row["size"] - row["size_vram"], rel=0.1)


@pytest.mark.skipif(not install.USES_LLAMA_SERVER, reason="this needs GPU_SCALER_OLLAMA=built")
@pytest.mark.parametrize(
    ("name", "batch"), [("qwen3.5-35b-a3b", 512), ("qwen3.5-35b-a3b", 2048), ("gemma4-26b-a4b", 1024)]
)
def test_with_experts_in_ram_a_later_blocks_mask_arrives_above_them(name, batch, tmp_path):
    model = hollow.write_gguf(SHAPES[name], tmp_path / "model.gguf")
    flags = "-m", model, "-c", 32768, "-np", 1, "-ngl", 99, "-b", batch, "-ub", batch, "-fit", "off", "--n-cpu-moe", 28
    found = estimate(profile_from_file(model), Settings(context=32768, batch=batch, cpu_expert_blocks=28), 99)
    with oracles.LlamaServer(tmp_path, *flags, "--no-warmup", built=True) as server:
        assert found.gpu_bytes == pytest.approx(server.card.held, abs=32 * MIB)


@pytest.mark.skipif(not install.USES_LLAMA_SERVER, reason="this needs GPU_SCALER_OLLAMA=built")
def test_a_real_log_of_llama_fit_params_has_logits_that_llama_server_does_not_reserve(tmp_path):
    """On an RTX 3060, that program logged a compute buffer of 1992 MiB for these flags."""
    model, context = hollow.write_gguf(SHAPES["qwen3.5-35b-a3b"], tmp_path / "model.gguf"), 248832
    flags = "-m", model, "-c", context, "-np", 1, "-b", 2048, "-ub", 2048, "-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on"
    flags += "-ngl", 99, "--n-cpu-moe", 35
    ((_, _, foretold),) = oracles.llama_server_load(Card(tmp_path / "alone", 64 * GIB), *flags, built=True)
    assert foretold == pytest.approx(1992 * MIB, rel=0.01) and foretold > 4 * 2048 * 248320
    settings = Settings(context=context, batch=2048, kv_cache_type="q8_0", flash_attention=True, cpu_expert_blocks=35)
    with oracles.LlamaServer(tmp_path, *flags, "-fit", "off", "--no-warmup", built=True) as server:
        assert estimate(profile_from_file(model), settings, 99).gpu_bytes == pytest.approx(server.card.held, rel=0.005)
