"""The estimate against measured loads, and what must hold for any model."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import real_gpus
from bench.accuracy import LATER_RECORD, RECORD, engine_of, errors_by, pricing_for, profile_of, recorded_loads, summary
from rig import hollow
from rig.card import GIB, MIB
from rig.shapes import SHAPES, Shape
from vram_estimator import InputError, Settings, estimate, fit, profile_from_show
from vram_estimator.architectures import ARCHITECTURES, LOADED_AS
from vram_estimator.listing import Clues
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

OLD, NEW, NEWEST = "0.24.0", "0.30.0", "0.40.4"
profiles = st.sampled_from(list(SHAPES)).map(profile_of)
contexts = st.integers(256, 65536)
sizes = st.integers(0, 24 * 1024).map(lambda n: n * MIB)
settings = st.builds(
    Settings,
    context=contexts,
    batch=st.sampled_from([256, 512, 1024]),
    parallel=st.integers(1, 3),
    flash_attention=st.sampled_from([None, True, False]),
    kv_cache_type=st.sampled_from(["f16", "q8_0", "q4_0"]),
    ollama_version=st.sampled_from([OLD, NEW, "0.32.15", NEWEST]),
)


def test_the_recorded_loads_meet_the_target_on_every_engine():
    engines = errors_by(recorded_loads(), engine_of)
    assert len(engines) == 5
    for errors in engines.values():
        median, p95, lowest = summary(errors)
        assert median <= 0.5 and p95 <= 3 and lowest >= -2


def test_only_architectures_with_recorded_loads_count_as_measured():
    measured = {name for name, traits in ARCHITECTURES.items() if traits.measured}
    assert measured == {SHAPES[load["shape"]].arch for load in recorded_loads([RECORD])}
    later = {LOADED_AS.get(name, name) for name, traits in ARCHITECTURES.items() if traits.measured_on_newest}
    assert measured | later == {SHAPES[load["shape"]].arch for load in recorded_loads([LATER_RECORD])}


def test_what_api_ps_lists_is_foreseen_and_read_back():
    errors, unlisted = [], []
    for load in recorded_loads([LATER_RECORD]):
        scheduler = Scheduler(pricing_for(load))
        errors.append(100 * (scheduler.reported(load["layers"])[1] / load["size_vram"] - 1))
        behind = scheduler.load_behind(load["size"], load["size_vram"], Clues(count=load["layers"]))
        unlisted.append(100 * (behind.gpu_bytes / load["gpu_bytes"] - 1))
    assert summary(errors)[1] <= 1 and summary(unlisted)[1] <= 0.1


@pytest.mark.parametrize("log", real_gpus.LOGS, ids=lambda log: f"{log['shape']} {log['settings']['context']}")
def test_no_log_of_a_real_gpu_is_underestimated_without_warning(log):
    logged_mib, error_mib, cautious = real_gpus.compare(log)
    assert (cautious or error_mib >= -min(50, 0.02 * logged_mib)) and error_mib <= 0.06 * logged_mib


def test_each_version_is_priced_for_its_own_llama_cpp():
    def compute_mib(version, **more):
        asked = Settings(context=32768, ollama_version=version, under_ollama=True, **more)
        return estimate(profile_of("llama-8b"), asked, -1).compute_bytes // MIB

    assert (compute_mib("0.30.0"), compute_mib("0.30.1")) == (258, 140)
    assert compute_mib("0.30.3", **Q8) < 150 < compute_mib("0.30.4", **Q8)
    assert (
        estimate(profile_of("llama-8b"), Settings(context=32768), -1).compute_bytes // MIB == 148 == compute_mib(NEWEST)
    )


@pytest.mark.parametrize(
    ("context", "gib", "flash", "batch"),
    [(4096, 24, None, 512), (8192, 24, None, 1024), (65536, 24, None, 2048), (65536, 20, None, 1024),
     (65536, 16, None, 512), (8192, 8, False, 256), (8192, 24, False, 512)],
)  # fmt: skip
def test_the_batch_that_ollama_picks(context, gib, flash, batch):
    asked = Settings(context=context, batch=None, flash_attention=flash)
    picked, given = (estimate(profile_of("llama-8b"), s, -1, [gib * GIB]) for s in (asked, replace(asked, batch=batch)))
    assert picked == given != estimate(profile_of("llama-8b"), replace(asked, batch=2 * batch), -1)


def test_ollama_uses_one_card_if_told_to_or_if_the_model_seems_to_fit_there():
    def split(cards_gib, **more):
        found = fit(profile_of("llama-8b"), Settings(under_ollama=True, **more), [gib * GIB for gib in cards_gib])
        return [card.layers for card in found.cards]

    assert split([8, 12]) == [0, 33]
    assert split([4, 4]) == [17, 16]
    assert split([8, 3], main_gpu=1) == [0, fit(profile_of("llama-8b"), Settings(), [3 * GIB]).layers]
    with pytest.raises(InputError, match="numbered 0 to 1"):
        split([8, 3], main_gpu=2)


LLAMA, QWEN = SHAPES["llama-8b"], SHAPES["qwen2-7b"]
QWQ = Shape("qwen2", 64, 5120, 27648, 40, 8, 128, 152064, 40960)
PYTHIA = Shape("gptneox", 32, 2560, 10240, 32, 32, 80, 50304, 2048)
GPT_OSS = replace(SHAPES["gpt-oss-20b"], blocks=36, experts=128)
Q8 = {"flash_attention": True, "kv_cache_type": "q8_0"}


@pytest.mark.parametrize(
    ("shape", "version", "context", "slots", "options", "layers", "mib"),
    [
        (LLAMA, OLD, 2048, 4, {}, 33, 1024),
        (LLAMA, OLD, 8192, 1, {}, 33, 1024),
        (QWEN, OLD, 2048, 4, {}, 29, 448),
        (QWQ, OLD, 8192, 1, Q8, 29, 493),
        (SHAPES["gemma2-2b"], OLD, 8192, 2, {"batch": 256}, 27, 1664),
        (replace(QWEN, arch="qwen2vl"), NEW, 16384, 4, Q8, 21, 1360),
        (GPT_OSS, OLD, 4096, 1, {}, 37, 288),
        (GPT_OSS, OLD, 8192, 1, Q8 | {"kv_cache_type": "f16"}, 37, 450),
        (PYTHIA, NEW, 2048, 1, {}, 33, 640),
        (SHAPES["qwen3.5-9b"], NEW, 16384, 2, Q8, 33, 544 + 100.5),
        (SHAPES["qwen3.5-9b"], NEW, 131072, 2, Q8, 33, 4352 + 100.5),
    ],
)
def test_the_cache_is_what_real_gpus_logged(shape, version, context, slots, options, layers, mib):
    asked = Settings(**{"flash_attention": False} | options, context=context, parallel=slots, ollama_version=version)
    assert estimate(profile_from_show(hollow.show(shape)), asked, layers).kv_bytes == mib * MIB


@given(profiles, settings, sizes, sizes)
def test_more_memory_never_gives_fewer_layers(profile, asked, size, more):
    assert fit(profile, asked, [size]).layers <= fit(profile, asked, [size + more]).layers


@given(profiles, settings, sizes, contexts)
def test_more_context_never_gives_more_layers(profile, asked, size, more):
    longer = replace(asked, context=asked.context + more)
    assert fit(profile, longer, [size]).layers <= fit(profile, asked, [size]).layers


@given(profiles, settings, st.lists(sizes, max_size=4))
def test_a_fit_keeps_every_card_within_its_budget(profile, asked, cards):
    found = fit(profile, asked, cards)
    assert all(card.gpu_bytes <= size for card, size in zip(found.cards, cards or [0], strict=True))
    assert sum(card.layers for card in found.cards) == found.layers
    assert found == estimate(profile, asked, found.layers, cards)


def test_the_output_layer_goes_last_before_0_30_and_first_from_then_on():
    profile = profile_of("llama-8b")
    old, new = (estimate(profile, Settings(ollama_version=version), 1) for version in (OLD, NEW))
    assert (old.weights_bytes // MIB, old.kv_bytes // MIB) == (132, 16)
    assert (new.weights_bytes // MIB, new.kv_bytes) == (410, 0)


def test_an_unknown_architecture_is_priced_above_its_known_twin():
    unknown = profile_from_show(hollow.show(replace(LLAMA, arch="novel")))
    assert not unknown.traits.measured
    assert estimate(unknown, Settings(), 20).gpu_bytes > estimate(profile_of("llama-8b"), Settings(), 20).gpu_bytes


def test_a_bert_with_another_tokenizer_runs_on_the_llama_cpp_runner():
    reply = hollow.show(SHAPES["bert-large"])
    reply["model_info"]["tokenizer.ggml.model"] = "t5"
    assert Pricing(profile_from_show(reply), Settings(ollama_version=OLD)).run.engine == "llama.cpp runner"


def test_a_count_that_would_hang_ollama_is_not_offered():
    asked = Settings(context=8192, ollama_version=OLD)
    pricing = Pricing(profile_of("llama-8b"), asked)
    assert pricing.fit([1300 * MIB]).layers == 3
    assert fit(profile_of("llama-8b"), asked, [1300 * MIB]).layers == 0
    assert not Scheduler(pricing).obeys(33, [1500 * MIB])
    assert Scheduler(pricing).obeys(33, [2 * GIB])
