import json
from pathlib import Path

import pytest

from gpu_scaler.core.errors import FailureKind, Speaker, Symptom, classify, failure_from

REPORTED = json.loads((Path(__file__).parents[1] / "data/errors.json").read_text())
DIED = "llama runner process has terminated: "
# Written after the messages in Ollama's and ggml's source. The kinds are model-labelled.
OTHERS = {
    FailureKind.GPU_MEMORY: [
        DIED + "error loading model: unable to allocate ROCm0 buffer",
        DIED + "error loading model: unable to allocate Vulkan1 buffer",
        DIED + "error loading model: vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
        DIED + "CUDA error: the resource allocation failed",
        "llama-server reported out-of-memory during startup: ggml_vulkan: Device memory allocation of size 9 failed",
        "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
        '{"error":"CUDA ERROR: OUT OF MEMORY"}',
    ],
    FailureKind.SYSTEM_MEMORY: [
        "model requires more system memory (5.5 GiB) than is available (2.1 GiB)",
        "model request too large for system",
        DIED + "error loading model: unable to allocate CPU_REPACK buffer",
        DIED + "error loading model: unable to allocate ROCm_Host buffer",
        DIED + "error loading model: std::bad_alloc",
        DIED + "fatal error: runtime: out of memory",
    ],
    FailureKind.RUNNER_CRASH: [
        "model runner has unexpectedly stopped, this may be due to resource limitations or an internal error",
        "an error was encountered while running the model: unexpected EOF",
        "llama runner process no longer running: -1",
        'do load request: Post "http://127.0.0.1:40000/load": EOF',
        "failed to commit memory for model",
        'llama-server apply-template error: Post "http://127.0.0.1:40000/apply-template": EOF',
        "ggml_cuda_host_malloc: failed to allocate 90.00 MiB of pinned memory: out of memory\n"
        + DIED
        + "exit status 2",
        "connection refused",
    ],
    FailureKind.UNRELATED: [
        "",
        "registry.ollama.ai/library/gemma:2b does not support tools",
        "error parsing tool call: raw='CUDA error: out of memory', err=invalid character",
        DIED + "CUDA error: no kernel image is available for execution on the device",
        DIED + "CUDA error: the provided PTX was compiled with an unsupported toolchain.\ncudaMalloc failed",
        DIED + "exit status 2: CUDA error: system has unsupported display driver / cuda driver combination",
        DIED + "exit status 1: llama_init_from_model: V cache quantization requires flash_attn",
        DIED + "libcublas.so.13: cannot open shared object file",
        DIED + "error loading model: missing tensor 'blk.0.attn_q.weight'",
        "model 'out-of-memory:latest' not found",
        "dial tcp 127.0.0.1:11434: connect: connection refused",
        "the input length exceeds the context length",
        "timed out waiting for llama runner to start: context canceled",
    ],
}


@pytest.mark.parametrize("row", REPORTED, ids=lambda row: row["error"][-40:])
def test_reported_errors(row):
    assert classify(row["error"]) == row["kind"]


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in OTHERS.items() for text in texts])
def test_other_errors(kind, text):
    assert classify(text) is kind


def test_a_refused_request_is_never_a_memory_problem():
    assert failure_from("invalid option: cudaMalloc failed", 400).kind is FailureKind.UNRELATED


REFUSED = "error: task id = 0, error: request (13099 tokens) exceeds the available context size (2048 tokens)"


@pytest.mark.parametrize(
    "opening",
    [
        "an error was encountered while running the model: ",
        "model runner has unexpectedly stopped, this may be due to resource limitations or an internal error: ",
        "llama-server process no longer running: 134 ",
        "llama-server process has terminated: exit status 2: ",
    ],
)
@pytest.mark.parametrize(
    ("last_words", "kind"),
    [("", FailureKind.RUNNER_CRASH), ("\nCUDA error: out of memory", FailureKind.GPU_MEMORY)],
)
@pytest.mark.parametrize(
    "earlier", [REFUSED, "error: task id = 7, error: Failed to parse input at pos 3: out of memory"]
)
def test_what_a_runner_refused_earlier_says_nothing_of_its_crash(opening, earlier, last_words, kind):
    failure = failure_from(opening + earlier + last_words)
    assert (failure.kind, failure.symptom) == (kind, Symptom.NONE)


@pytest.mark.parametrize(
    "said",
    [
        "Cannot connect to host",
        "exceeds the context",
        "token repeat limit reached",
        "signal: killed",
        "no kernel image",
        "an error was encountered while running the model: CUDA error: out of memory",
    ],
)
@pytest.mark.parametrize(
    "quoting",
    ["error parsing tool call: raw='{}', err=invalid character", 'failed to parse function call "{}": invalid format'],
)
def test_a_models_own_words_are_no_clue(quoting, said):
    failure = failure_from(quoting.format(said))
    assert (failure.kind, failure.speaker, failure.symptom) == (FailureKind.UNRELATED, Speaker.MODEL, Symptom.NONE)
