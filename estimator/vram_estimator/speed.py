"""How fast a model reads and writes. Writing a token reads each weight that is at work once, so bandwidth decides.

docs/benchmarks.md names the measurements that set the constants.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vram_estimator.cache import attended_cells
from vram_estimator.pricing import Pricing
from vram_estimator.profile import Block
from vram_estimator.towers import Tower

# The share of its rated bandwidth that is reached.
_GPU_SHARE, _RAM_SHARE = 0.9, 0.6
# A block whose experts lie in RAM hands its work to the CPU and back, and so counts as this many.
_SPLIT_BLOCK_STEPS = 3
# A prompt is read this many times faster than a reply is written.
GPU_READING_SPEED_UP, CPU_READING_SPEED_UP = 45, 5
# With any layer on the GPU, the weights in RAM are copied to it for each batch of a prompt.
_BUS_BYTES_PER_SECOND = 16e9
_LOAD_START_SECONDS, _DISK_BYTES_PER_SECOND = 2, 1.5e9
# Machines with the same ratings differ by about this factor, either way.
_SPREAD = 1.25
_SHORT_CHAT_TOKENS = 500


@dataclass(frozen=True)
class Traffic:
    """What is read for one token."""

    gpu_bytes: float = 0
    ram_bytes: float = 0
    # Blocks on the GPU, each of which takes a moment however small it is.
    gpu_steps: float = 0
    # All the weights that lie in RAM, at work or not.
    ram_weights_bytes: float = 0


@dataclass(frozen=True)
class Speeds:
    """Of a machine, with bandwidths as their makers rate them. By default: a middling card and two channels of RAM."""

    gpu_bytes_per_second: float = 400e9
    ram_bytes_per_second: float = 64e9
    step_seconds: float = 50e-6
    # How many times longer than usual reading a prompt takes.
    reading_factor: float = 1

    def with_a_slower_card(self, factor: float) -> "Speeds":
        return replace(
            self, gpu_bytes_per_second=self.gpu_bytes_per_second / factor, step_seconds=self.step_seconds * factor
        )

    def gpu_seconds(self, traffic: Traffic) -> float:
        return traffic.gpu_bytes / (_GPU_SHARE * self.gpu_bytes_per_second) + traffic.gpu_steps * self.step_seconds

    def ram_seconds(self, traffic: Traffic) -> float:
        return traffic.ram_bytes / (_RAM_SHARE * self.ram_bytes_per_second)

    def token_seconds(self, traffic: Traffic) -> float:
        return self.gpu_seconds(traffic) + self.ram_seconds(traffic)

    def reading_seconds(self, traffic: Traffic, tokens: int, batch: int) -> float:
        """`traffic` is that of a token halfway through the prompt."""
        if not traffic.gpu_bytes:
            return tokens * self.ram_seconds(traffic) / CPU_READING_SPEED_UP
        all_on_the_gpu = replace(traffic, gpu_bytes=traffic.gpu_bytes + traffic.ram_bytes)
        copying_seconds = traffic.ram_weights_bytes / _BUS_BYTES_PER_SECOND / batch
        return (
            self.reading_factor * tokens * (self.gpu_seconds(all_on_the_gpu) / GPU_READING_SPEED_UP + copying_seconds)
        )

    def picture_seconds(self, tower: Tower, is_in_ram: bool) -> float:
        """A vision tower reads a picture's patches as a model does a prompt."""
        if is_in_ram:
            return tower.patches * self.ram_seconds(Traffic(ram_bytes=tower.weights_bytes)) / CPU_READING_SPEED_UP
        return tower.patches * self.gpu_seconds(Traffic(tower.weights_bytes)) / GPU_READING_SPEED_UP


def usual_load_seconds(size_bytes: float) -> float:
    return _LOAD_START_SECONDS + size_bytes / _DISK_BYTES_PER_SECOND


def _filled_share(pricing: Pricing, block: Block, filled_tokens: int) -> float:
    """Of a block's cache. A recurrent state is read whole."""
    if not block.attention:
        return 1
    profile, slides = pricing.profile, block.attention.sliding
    read_tokens = min(filled_tokens, profile.window_tokens) if slides else filled_tokens
    return min(1, read_tokens / attended_cells(profile, pricing.run, slides)) / pricing.run.slots


def traffic_of(pricing: Pricing, layers: int, filled_tokens: int = 0, moves_experts_first: bool = False) -> Traffic:
    """With this many layers on the GPU, and this many tokens in the context.

    With `moves_experts_first`, `layers` only says how much of the card is taken, as for llama-server's own fit.
    """
    profile, total = pricing.profile, pricing.total_layers
    blocks, offloaded_blocks = profile.blocks, pricing.settings.cpu_expert_blocks
    missing_bytes = 0
    if moves_experts_first and layers:
        missing_bytes = pricing.layer_bytes(total) - pricing.layer_bytes(layers)
        dense_bytes = pricing.layer_bytes(total) - sum(block.expert_bytes for block in blocks)
        layers = min(total, total * pricing.layer_bytes(layers) // dense_bytes)
    has_output = layers >= total or (layers > 0 and pricing.run.engine.traits.output_moves_first)
    first_on_gpu = len(blocks) - (layers - has_output)
    gpu_bytes = float(profile.output_matrix_bytes if has_output else 0)
    ram_bytes, steps, ram_weights_bytes = profile.output_matrix_bytes - gpu_bytes, 0, 0
    for index, block in enumerate(blocks[: len(blocks) - profile.prediction_blocks]):
        cache_bytes = pricing.block_caches[index] * _filled_share(pricing, block, filled_tokens)
        dense_bytes, used_share = block.weights_bytes - block.expert_bytes, block.experts_used / max(1, block.experts)
        is_in_ram = index < max(first_on_gpu, offloaded_blocks)
        experts_in_ram_bytes = block.expert_bytes if is_in_ram else min(block.expert_bytes, max(0, missing_bytes))
        missing_bytes -= experts_in_ram_bytes
        ram_bytes += experts_in_ram_bytes * used_share
        gpu_bytes += (block.expert_bytes - experts_in_ram_bytes) * used_share
        ram_weights_bytes += experts_in_ram_bytes
        if index < first_on_gpu:
            ram_bytes, ram_weights_bytes = ram_bytes + dense_bytes + cache_bytes, ram_weights_bytes + dense_bytes
        else:
            gpu_bytes += dense_bytes + cache_bytes
            steps += _SPLIT_BLOCK_STEPS if experts_in_ram_bytes else 1
    return Traffic(gpu_bytes, ram_bytes, steps, ram_weights_bytes)


class Rate(NamedTuple):
    """Tokens a second."""

    in_a_short_chat: float
    # With the context full, on a machine that is slow for its ratings.
    least: float
    most: float


def rate_of(pricing: Pricing, layers: int, speeds: Speeds) -> Rate:
    short, full = (
        1 / speeds.token_seconds(traffic_of(pricing, layers, tokens))
        for tokens in (min(_SHORT_CHAT_TOKENS, pricing.run.context), pricing.run.context)
    )
    return Rate(short, full / _SPREAD, short * _SPREAD)
