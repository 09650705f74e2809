"""A failure: where it came from, and what it means. Its text is read here, once, and from then on is only shown.

Ollama joins all the errors that a runner has logged since its load into one message, so a text can hold several clues.
The first rule that matches wins, and the rules go from the most telling clue to the least.
"""

import re
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

_MAX_ERROR_CHARACTERS = 20_000

BAD_GATEWAY = 502
_KILLED = r"signal: killed|exit status 137\b"


class FailureKind(StrEnum):
    GPU_MEMORY = "gpu_memory"
    SYSTEM_MEMORY = "system_memory"
    RUNNER_CRASH = "runner_crash"
    UNRELATED = "unrelated"


class Speaker(Enum):
    """Where a failure came from."""

    OLLAMA = auto()
    # Ollama quotes the model's output or its name, and those may say anything.
    MODEL = auto()
    # Our own connection failed.
    CONNECTION = auto()
    # `serve`, or another proxy, reports that its connection to Ollama did.
    SERVE = auto()
    # The filter itself refuses or stops the request.
    FILTER = auto()


class Symptom(Enum):
    """What is acted on besides a failure's kind."""

    NONE = auto()
    # No connection could be made, or nothing answers on it.
    UNREACHABLE = auto()
    BAD_CERTIFICATE = auto()
    # The reply just stopped, with no error.
    SILENCE = auto()
    PROMPT_TOO_LONG = auto()
    LOOP = auto()
    # That is usually the kernel, short of RAM, but may be a person.
    KILLED = auto()
    UNSUITABLE_DRIVER = auto()
    CANNOT_CONTINUE = auto()
    # Ollama's own queue is full.
    BUSY = auto()
    # The request is to wait in line again: for somebody who goes first, or until a game has ended.
    RECALLED = auto()
    DEFERRED = auto()


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    text: str
    status: int = 500
    speaker: Speaker = Speaker.OLLAMA
    symptom: Symptom = Symptom.NONE
    # Of a prompt that is too long, where they were counted.
    tokens: int = 0

    @property
    def in_transit(self) -> bool:
        """A connection failed, which says nothing about the runner. Ollama reports a runner's death itself."""
        return self.speaker in (Speaker.CONNECTION, Speaker.SERVE)

    @property
    def unreachable(self) -> bool:
        return self.symptom in (Symptom.UNREACHABLE, Symptom.BAD_CERTIFICATE)

    @property
    def may_be_gpu_memory(self) -> bool:
        return self.kind in (FailureKind.GPU_MEMORY, FailureKind.RUNNER_CRASH) and not self.in_transit

    @property
    def prompt_too_long(self) -> bool:
        return self.symptom is Symptom.PROMPT_TOO_LONG

    @property
    def model_looped(self) -> bool:
        return self.symptom is Symptom.LOOP


# kind -> (what it means, what to do)
EXPLANATIONS = {
    FailureKind.GPU_MEMORY: (
        "The GPU ran out of memory.",
        "Put fewer layers on the GPU (num_gpu), shorten the context (num_ctx), or close other programs that use it.",
    ),
    FailureKind.SYSTEM_MEMORY: (
        "The machine ran out of system memory (RAM). Fewer GPU layers would make that worse.",
        "Free some RAM or GPU memory, shorten the context (num_ctx), or use a smaller quantisation.",
    ),
    FailureKind.RUNNER_CRASH: (
        "Ollama's model runner stopped. A full GPU can cause that, and so can a driver or the model itself.",
        "Try again, then with fewer GPU layers (num_gpu). If it also fails with none, read Ollama's log.",
    ),
    FailureKind.UNRELATED: (
        "This is not a memory problem.",
        "Fewer GPU layers will not help. Act on the message itself, or read Ollama's log.",
    ),
}

_GPU = r"(?:cuda|rocm|hip|vulkan|metal|mtl|sycl|musa|cann|opencl)"
_NO_MEMORY = r"(?:out[ _-]of[ _-]memory|(?:not enough|insufficient) (?:\w+ )?memory|(?:failed|unable) to allocate)"
_UNSUITABLE_DRIVER = "a driver or a build that does not suit the card"
_CLUES: dict[str, tuple[FailureKind, *tuple[str, ...]]] = {
    # These stop every load, and the allocations that fail after them are no cause.
    _UNSUITABLE_DRIVER: (
        FailureKind.UNRELATED,
        r"no kernel image|kernel image is invalid|invalid device function|unsupported toolchain|ptx jit compil",
        r"driver version is insufficient|driver/library version mismatch|unsupported display driver",
        r"forward compatibility was attempted|no (?:cuda|rocm)-capable device|nobinaryforgpu|incompatibledriver",
        r"cublas_status_arch_mismatch|no device code compatible|named symbol not found",
    ),
    # The kernel's and the driver's words, which may follow a GPU allocation that they made fail.
    "the machine's memory": (FailureKind.SYSTEM_MEMORY, r"out of memory: killed process|resident system memory limit"),
    "a GPU allocation": (
        FailureKind.GPU_MEMORY,
        r"(?:cuda|hip|musa)malloc(?:managed|async)? failed",
        rf"to allocate {_GPU}\d*(?:_split|_private|_mapped)? buffer",
        r"out_?of_?device_?memory|out of device memory|device memory allocation of size",
        r"(?:cu|hip|roc)(?:blas|dnn)_status_(?:alloc_failed|memory_error)",
        r"cannot be allocated with num_gpu|the resource allocation failed",
        r"kiogpucommandbuffercallbackerroroutofmemory",
    ),
    "a host allocation": (
        FailureKind.SYSTEM_MEMORY,
        r"(?:more|insufficient|not enough|out of) (?:system|host) memory|too large for system",
        r"to allocate (?:\w+_host|cpu\w*|amx) buffer|cpu_buffer_type_alloc_buffer|ggml_aligned_malloc",
        r"(?:cuda|hip)(?:mallochost|hostmalloc|hostalloc)|out_?of_?host_?memory",
        r"bad[_ ]alloc|cannot allocate memory|paging file is too small|runtime: out of memory",
        rf"{_KILLED}|oom[- ]?kill|0xc0000017|0xc000012d|mem_buffer != null",
    ),
    "a GPU backend short of memory": (
        FailureKind.GPU_MEMORY,
        rf"\b(?:ggml_)?(?:{_GPU}|mlx|gpu|vram|radv|amdgpu)\w*[^\n]{{0,120}}(?:{_NO_MEMORY}|outofmemory|memoryallocation)",
        r"(?:cuda|hip)error_?(?:outofmemory|memoryallocation)|out[ _]of[ _]memory",
        r"(?:more|not enough|insufficient|available) (?:gpu memory|vram)|unable to load full model on gpu",
        r"metal::malloc|model requires \S+ \S+ but only",
    ),
    "a model or a machine that cannot work": (
        FailureKind.UNRELATED,
        r"unknown (?:model architecture|pre-tokenizer|architecture)|not supported by your version|incompatible with",
        r"error loading model (?:vocabulary|architecture|hyperparameters)|unable to load model:",
        r"llama_model_loader: failed to load model from",
        r"wrong (?:number of tensors|shape)|missing tensor|tensor \S+ not found|key not found|invalid (?:file )?magic",
        r"not within the file bounds|invalid ggml type|unsupported (?:model|architecture|tensor)|apply lora",
        r"0xc000001d|0xc0000135|0xc0000139|illegal instruction|sigill|exit status 12[67]\b|permission denied",
        r"shared (?:object file|librar)|no such file|tensilelibrary|no space left|exceeds the (?:available )?context",
        r"does not support|context canceled|request canceled|requires flash.att",
        r"cache type \S+ with block size|cannot get current path",
    ),
    "a busy server": (FailureKind.UNRELATED, r"no slots? available|llm busy|server busy"),
    "a dead runner": (
        FailureKind.RUNNER_CRASH,
        r"(?:runner|llama-server)(?: process)? (?:has )?(?:terminated|exited|no longer|unexpectedly|crashed|failed)",
        r"error was encountered while running the model|resource limitations|error reading llm response",
        r"memory layout cannot be allocated|failed to commit memory|failed to create (?:\w+ )?context",
        r"timed out waiting for (?:the )?(?:llama|runner)|post predict|health resp|do (?:load|embedding) request",
        r"/(?:completion|health|load|tokenize|detokenize|apply-template|embedding)s?\"",
        r"unexpected server status|server not responding",
        rf"{_GPU} error|ggml_assert|devicelost|sigsegv|sigabrt|segmentation fault|exit status|compute error",
        r"context is lost|memory access fault|failed to reserve graph",
        r"^connection refused$|read health re|health unmarshal|error reading llama-server|after projector cpu",
        r"unexpected eof|^(?:ollama: )?eof$|forcibly closed|connection reset|server disconnected|broken pipe",
        r"payload is not completed|transferencodingerror|incomplete chunked|internal server error",
        _NO_MEMORY,
        r"allocation failed|failed to decode batch",
    ),
}
_RULES = [(clue[0], re.compile("|".join(clue[1:]))) for clue in _CLUES.values()]
# A warning that real loads survive, and that Ollama may still copy into a later error.
_HARMLESS = re.compile(r"failed to allocate [^\n]{0,40}pinned memory[^\n]*")
# /api/embed gives status 400 to every error that is not the runner's own answer.
_LOST_EMBEDDING = re.compile(
    r"do embedding request|error reading embed response|health resp|unexpected server status"
    r"|Post \\?\"http://127\.0\.0\.1:\d+/(?:de)?tokenize"
)


# Ollama's own words come first, so the first of these tells what the rest of the text is.
_OPENING = re.compile(
    r"(?P<quotes>(?:error parsing|invalid) tool call|failed to parse (?:json|xml|tool|input|function|value|laguna)"
    r"|xml syntax error|invalid (?:argument format|object entry)|glimmer (?:call|function|recipient)|atem parameter"
    r"|(?:model|tool) \S+ (?:not found|is not declared))"
    r"|(?P<crash>error was encountered while running the model|runner has unexpectedly stopped"
    r"|process (?:no longer running|has terminated))"
)
# llama-server logs this for each request that it refuses, and lives on.
_EARLIER_REFUSAL = re.compile(r"task id = \d+, error:[^\n]*")
_COUNTED = re.compile(r"\((\d{1,9}) tokens\) exceeds the available context")
_SYMPTOMS = {
    Symptom.LOOP: re.compile("token repeat limit reached"),
    Symptom.PROMPT_TOO_LONG: re.compile("exceeds the (available )?context|longer than the context"),
    Symptom.UNSUITABLE_DRIVER: re.compile("|".join(_CLUES[_UNSUITABLE_DRIVER][1:])),
    Symptom.BUSY: re.compile("maximum pending requests exceeded"),
    Symptom.KILLED: re.compile(_KILLED),
}


def failure_from(error: object, status: int = 500) -> Failure:
    """For an error that Ollama has sent, or a proxy before it."""
    text = str(error)
    clues = _HARMLESS.sub("", text[:_MAX_ERROR_CHARACTERS].strip().lower())
    opening = found.lastgroup if (found := _OPENING.search(clues)) else None
    if opening == "quotes":
        return Failure(FailureKind.UNRELATED, text, status, Speaker.MODEL)
    if status == BAD_GATEWAY:
        return Failure(FailureKind.RUNNER_CRASH, text, status, Speaker.SERVE)
    if opening == "crash":
        clues = _EARLIER_REFUSAL.sub("", clues)
    # A status below 500 blames the request, whatever its text says, but for a runner that died on an embedding.
    blames_the_server = status >= 500 or _LOST_EMBEDDING.search(text)
    kinds = (kind for kind, pattern in _RULES if blames_the_server and pattern.search(clues))
    symptoms = (symptom for symptom, pattern in _SYMPTOMS.items() if pattern.search(clues))
    tokens = int(counted[1]) if (counted := _COUNTED.search(clues)) else 0
    return Failure(
        next(kinds, FailureKind.UNRELATED), text, status, Speaker.OLLAMA, next(symptoms, Symptom.NONE), tokens
    )


def classify(text: str) -> FailureKind:
    return failure_from(text).kind


def broken_connection(cause: str, status: int = 500) -> Failure:
    """It was made, so Ollama may have crashed, and the request is worth sending again."""
    return Failure(FailureKind.RUNNER_CRASH, cause, status, Speaker.CONNECTION)


def no_connection(cause: str) -> Failure:
    """`cause` is in the HTTP client's words."""
    symptom = Symptom.BAD_CERTIFICATE if "certificate" in cause.lower() else Symptom.UNREACHABLE
    return Failure(FailureKind.UNRELATED, cause, speaker=Speaker.CONNECTION, symptom=symptom)


def timed_out(cause: str) -> Failure:
    """Asking again would only take as long again."""
    return Failure(FailureKind.UNRELATED, cause, speaker=Speaker.CONNECTION)


def refusal(reason: str, status: int = 500, symptom: Symptom = Symptom.NONE) -> Failure:
    return Failure(FailureKind.UNRELATED, reason, status, Speaker.FILTER, symptom)


class UpstreamError(Exception):
    """A request to Ollama failed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure
