"""What differs by architecture and is not in the model's header."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Architecture:
    # The first Ollama version that runs it on Ollama's own engine; None for the llama.cpp runner.
    own_engine_since: tuple[int, ...] | None = None
    # That engine takes it only with this value for this key.
    own_tokenizer: tuple[str, str] | None = None
    # Whether Ollama's own engine turns flash attention on when the server does not say.
    flash_by_default: bool = False
    # Before 0.30, OLLAMA_FLASH_ATTENTION=1 turns it off for this one.
    flash_refused: bool = False
    # Every nth block sees the whole context and the others a window; 0 if there is no window.
    window_period: int = 0
    # A window that the header does not state.
    window_tokens: int = 0
    # What Ollama's own engine keeps of a window, where that is more than the window.
    kept_window_tokens: int = 0
    # Each half of a block ends with a norm.
    norms_after: bool = False
    # And neither begins with one.
    norms_only_after: bool = False
    # The feed-forward result is added into the stream, rather than the stream into it.
    sums_into_stream: bool = False
    # And so is the result of attention or the recurrence.
    mixes_into_stream: bool = False
    norms_values: bool = False
    uses_rope: bool = True
    # From Ollama 0.40 on, the blocks that have no cache of their own run only for the tokens that get logits.
    prunes_borrowers: bool = False
    # Copies of the residual stream that run side by side.
    streams: int = 1
    # Ollama gives it one slot, whatever OLLAMA_NUM_PARALLEL says.
    single_slot: bool = False
    # Which of its formulas Ollama guesses the llama.cpp runner's buffer by; "" for a share of the cache.
    guess_family: str = ""
    # Whether loads of it were compared with the estimate: on every engine, or else from Ollama 0.30.1 on.
    measured: bool = True
    measured_on_newest: bool = False


_OTHER_GUESS = Architecture(guess_family="other")
_OWN = Architecture(own_engine_since=(0,))
_OWN_FLASH = replace(_OWN, flash_by_default=True)
_QWEN3 = replace(_OWN_FLASH, own_engine_since=(0, 12, 2))
_HYBRID = replace(_OWN_FLASH, single_slot=True)
_GPT_OSS = replace(_OWN_FLASH, window_period=2, kept_window_tokens=4096)
_OLMO = Architecture(norms_after=True, norms_only_after=True, window_period=4)
_WHOLE_CONTEXT = 1 << 32
UNKNOWN_ARCHITECTURE = Architecture(measured=False)

ARCHITECTURES = {
    **{name: Architecture(guess_family=name) for name in ("llama", "qwen2", "gemma")},
    "phi3": Architecture(sums_into_stream=True),
    "stablelm": _OTHER_GUESS,
    "llama4": replace(_OWN, window_period=4, window_tokens=8192, kept_window_tokens=_WHOLE_CONTEXT),
    "mistral3": _OWN_FLASH,
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "gemma2": Architecture(
        flash_refused=True, norms_after=True, window_period=2, window_tokens=4096, guess_family="gemma"
    ),
    "gemma3": replace(_OWN_FLASH, norms_after=True, window_period=6),
    "gemma3n": replace(_OWN, norms_after=True, norms_values=True, streams=4, window_period=5),
    "gemma4": replace(
        _OWN_FLASH, norms_after=True, norms_values=True, window_period=6, kept_window_tokens=4096, prunes_borrowers=True
    ),
    "gpt-oss": _GPT_OSS,
    "deepseek2": replace(_OWN, own_tokenizer=("tokenizer.ggml.pre", "deepseek-v3"), guess_family="deepseek2"),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _HYBRID),
    "bert": replace(_OWN, uses_rope=False, own_tokenizer=("tokenizer.ggml.model", "bert")),
    "nomic-bert": _OWN,
    **{
        name: replace(traits, measured=False)
        for names, traits in (
            (("command-r", "phi2", "chatglm"), _OTHER_GUESS),
            (("cohere2",), Architecture(window_period=4)),
            (("deepseekocr",), _OWN),
            (("mllama",), replace(_OWN, single_slot=True)),
            (("glmocr",), _OWN_FLASH),
            (("nemotron_h_omni",), _HYBRID),
        )
        for name in names
    },
    **{
        name: replace(traits, measured=False, measured_on_newest=True)
        for names, traits in (
            (("granite", "qwen2vl"), Architecture()),
            (("olmo2",), _OLMO),
            (("qwen3vl", "qwen3vlmoe", "nemotron_h", "nemotron_h_moe"), _HYBRID),
            (("lfm2", "lfm2moe"), replace(_HYBRID, sums_into_stream=True, mixes_into_stream=True)),
            (("gptoss",), _GPT_OSS),
            (("qwen25vl",), _OWN),
            (("glm4moelite",), _OWN_FLASH),
            (("olmo3",), replace(_OLMO, own_engine_since=(0,), flash_by_default=True)),
        )
        for name in names
    },
}
# Ollama's own names for architectures, which from 0.30 on it loads as these of llama.cpp.
LOADED_AS = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl", "glm4moelite": "deepseek2", "olmo3": "olmo2"}
