"""The three engines that Ollama has run models on, and one table of how they differ."""

from dataclasses import dataclass
from enum import StrEnum

from vram_estimator.profile import Profile

LLAMA_SERVER_SINCE = (0, 30)


class Engine(StrEnum):
    LLAMA_RUNNER = "llama.cpp runner"
    OLLAMA = "Ollama's own engine"
    LLAMA_SERVER = "llama-server"

    @property
    def traits(self) -> "EngineTraits":
        return ENGINES[self]


@dataclass(frozen=True, kw_only=True)
class EngineTraits:
    # How a model lies in memory

    # Its graph is Ollama's own and not llama.cpp's. That has one cache for all slots, and logits for one token of each.
    has_own_graph: bool = False
    # The output layer is the first to move to the GPU instead of the last, and a vision tower does not move with it.
    output_moves_first: bool = False
    # A sliding window's cache is only as long as the window, and latent attention caches no values.
    trims_caches: bool = False
    # Earlier copies of a recurrent state that it keeps, to go back in a conversation.
    state_checkpoints: int = 0
    # Copies of its projections that a delta-net block has alive at once. Fewer where there is a fused operation.
    recurrent_copies: float = 4.75
    # It can draft tokens with a model's own prediction blocks.
    drafts: bool = False
    # Where OLLAMA_FLASH_ATTENTION is not set, it uses flash attention for any model that can have it.
    flash_when_unset: bool = False
    # It quantises the cache only when flash attention was asked for by name.
    quantises_only_if_asked: bool = False

    # How a load is placed

    # The engine fits a model by itself, leaving LLAMA_ARG_FIT_TARGET free. It computes as it loads, splits over cards
    # by shares, and takes any count. Otherwise Ollama deals out the layers, leaving OLLAMA_GPU_OVERHEAD free.
    fits_itself: bool = False
    # Ollama guesses the compute buffer, usually far too high, instead of measuring it.
    buffer_is_guessed: bool = False
    # With no num_gpu, it leaves layers in RAM that a count can put on the GPU.
    own_fit_is_cautious: bool = True
    # With no num_gpu, it moves experts to RAM before layers.
    offloads_experts: bool = False
    # With no num_batch, Ollama picks one by the free memory.
    picks_batch: bool = False
    # It takes the free memory from CUDA or ROCm, and not from the driver's own monitor.
    asks_the_runtime: bool = False

    # What it answers

    # The sizes in /api/ps are the allocations that were logged.
    lists_exact_sizes: bool = False
    # Under the template in a GGUF file, a reply that goes on from an assistant message begins with that message.
    repeats_prefill: bool = False


ENGINES = {
    Engine.LLAMA_RUNNER: EngineTraits(flash_when_unset=True, quantises_only_if_asked=True, buffer_is_guessed=True),
    Engine.OLLAMA: EngineTraits(has_own_graph=True, state_checkpoints=24),
    Engine.LLAMA_SERVER: EngineTraits(
        output_moves_first=True,
        trims_caches=True,
        recurrent_copies=2.5,
        drafts=True,
        flash_when_unset=True,
        fits_itself=True,
        own_fit_is_cautious=False,
        offloads_experts=True,
        picks_batch=True,
        asks_the_runtime=True,
        lists_exact_sizes=True,
        repeats_prefill=True,
    ),
}


def engine_for(profile: Profile, version: tuple[int, ...]) -> Engine:
    if version >= LLAMA_SERVER_SINCE:
        return Engine.LLAMA_SERVER
    since = profile.traits.own_engine_since
    return Engine.OLLAMA if since and version >= since and not profile.projector else Engine.LLAMA_RUNNER
