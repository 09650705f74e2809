"""Estimates: the bytes that a number of layers takes, and the most layers that fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from vram_estimator.cache import cache_bytes
from vram_estimator.compute import ComputeBuffer
from vram_estimator.guess import guessed_buffers
from vram_estimator.profile import Profile
from vram_estimator.settings import Engine, Settings, resolve
from vram_estimator.split import Split, split_by_share, split_by_size
from vram_estimator.units import InputError

# An architecture that was never measured may have working tensors that the estimate knows nothing of.
_CAUTION = 1.5
# What Ollama before 0.30, and llama-server, leave unused on every card when they fit a model.
_OLLAMA_RESERVE_BYTES = 457 << 20
_FIT_MARGIN_BYTES = 1 << 30


@dataclass(frozen=True)
class CardShare:
    layers: int = 0
    weights_bytes: int = 0
    kv_bytes: int = 0
    compute_bytes: int = 0

    @property
    def gpu_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes


@dataclass(frozen=True)
class Estimate(CardShare):
    """Totals over `cards`. They leave out the driver's own context."""

    total_layers: int = 0
    ram_bytes: int = 0
    cards: tuple[CardShare, ...] = ()


class Pricing:
    """One model under one set of settings. Layers are held in the order in which they move to the GPU."""

    def __init__(self, profile: Profile, settings: Settings, draft: Profile | None = None) -> None:
        self.profile, self.settings = profile, settings
        self.run = run = resolve(profile, settings)
        self.total_layers = profile.total_layers
        newest = run.engine is Engine.LLAMA_SERVER
        cpu_expert_blocks = settings.cpu_expert_blocks if newest else 0
        self._compute = self._partial_compute = ComputeBuffer(profile, run, cpu_expert_blocks)
        # llama.cpp's automatic flash attention turns itself off when attention sinks are left in RAM.
        if newest and settings.flash_attention is None and any(kind.sinks for kind in profile.attention_kinds):
            self._partial_compute = ComputeBuffer(profile, replace(run, flash=False), cpu_expert_blocks)

        weights = [b.weights_bytes - b.expert_bytes * (i < cpu_expert_blocks) for i, b in enumerate(profile.blocks)]
        by_outline = {first: cache_bytes(profile, run, profile.blocks[first]) for first in set(profile.outlines)}
        caches = [by_outline[first] for first in profile.outlines]
        predicts = newest and profile.prediction_blocks > 0 and settings.predicted_tokens > 0
        if predicts:
            # A recurrent state is kept for each drafted token, to go back to if the token is rejected.
            states = (4 * block.state_size * run.slots * settings.predicted_tokens for block in profile.blocks)
            caches = [cache + state for cache, state in zip(caches, states, strict=True)]
        elif profile.prediction_blocks:
            caches[-profile.prediction_blocks :] = [0] * profile.prediction_blocks
        output = profile.output_rest_bytes
        if run.engine is Engine.OLLAMA or not profile.encoder:
            output += profile.output_matrix_bytes
        self._ram_bytes = profile.embedding_bytes + sum(b.expert_bytes for b in profile.blocks[:cpu_expert_blocks])
        if newest:
            self._ram_bytes += profile.per_layer_table_bytes
            weights[0] += profile.per_layer_matrix_bytes
        else:
            output += profile.per_layer_table_bytes + profile.per_layer_matrix_bytes
        # A projector goes to the first card in use, with a compute buffer of its own. So does a draft model.
        tower = profile.projector or (profile.tower if newest else None)
        self._beside = CardShare(0, tower.weights_bytes, 0, tower.compute_bytes(run.flash)) if tower else CardShare()
        self.tower_if_whole = CardShare()
        if newest and settings.under_ollama:
            self._beside, self.tower_if_whole = CardShare(), self._beside
        if profile.tower and not newest:
            output += profile.tower.weights_bytes
        if predicts:
            second_buffer = self._compute.on_card(range(len(profile.blocks)), 0, True, False).size_bytes
            self._beside = _sum([self._beside, CardShare(compute_bytes=second_buffer)])
        if draft:
            small = Pricing(
                replace(draft, trained_context=0), replace(settings, context=run.context, cpu_expert_blocks=0)
            ).estimate(draft.total_layers)
            self._beside = _sum([self._beside, replace(small, layers=0)])
        # Running totals, from the output layer back to the first block.
        self._weights = list(accumulate([output, *reversed(weights)], initial=0))
        self._caches = list(accumulate([0, *reversed(caches)], initial=0))
        self.guess = guessed_buffers(profile, run, self._caches[-1]) if run.engine is Engine.LLAMA_RUNNER else None

    def _skipped(self, layers: int) -> int:
        """1 if the output layer stays in RAM. Before 0.30 it is the last to move, and from then on the first."""
        return int(self.run.engine is not Engine.LLAMA_SERVER and layers < self.total_layers)

    def layer_bytes(self, layers: int) -> int:
        """Weights and cache of this many layers."""
        start = self._skipped(layers)
        return self._weights[start + layers] - self._weights[start] + self._caches[start + layers]

    def _share(self, start: int, count: int, layers: int, main: bool, steady: bool = False) -> CardShare:
        """A card that holds `count` layers, from the `start`th last backwards."""
        if not count and not main:
            return CardShare()
        blocks, end = len(self.profile.blocks), start + count
        skipped = self._skipped(layers)
        partial = layers < self.total_layers
        # The main card also does the work of every block that is left in RAM.
        buffer = (self._partial_compute if partial else self._compute).on_card(
            held=range(blocks + 1 - end, blocks + 1 - max(start, 1)),
            in_ram=(blocks + 1 - skipped - layers) * main,
            output_here=start == 0 and count > 0,
            output_in_ram=bool(skipped) and main,
        )
        compute = buffer.size_bytes
        if steady and partial:
            # Holes in the buffer come and go as the context grows. Allowing half a block for them in any case
            # keeps a longer context from fitting more layers than a shorter one.
            block_bytes = (self._weights[-1] - self._weights[1] + self._caches[-1]) // blocks
            compute = max(compute, buffer.live_bytes + block_bytes // 2)
        if not self.profile.traits.measured:
            compute = int(compute * _CAUTION)
        weights, cache = self._weights[end] - self._weights[start], self._caches[end] - self._caches[start]
        share = CardShare(count, weights, cache, compute)
        return _sum([share, self._beside] + [self.tower_if_whole] * (not partial)) if main else share

    def held_back_bytes(self, layers: int) -> int:
        """What the engine takes off each card's free memory before it deals out layers."""
        if self.guess:
            first_block = self._weights[-1] - self._weights[-2] + self._caches[-1] - self._caches[-2]
            return _OLLAMA_RESERVE_BYTES + max(self.guess) + first_block
        margin = _FIT_MARGIN_BYTES if self.run.engine is Engine.LLAMA_SERVER else _OLLAMA_RESERVE_BYTES
        # Under its own fit, Ollama keeps a tower on the card at any count.
        margin += self.tower_if_whole.weights_bytes
        return margin + self._share(self._skipped(layers), layers, layers, True).compute_bytes

    def _split(self, layers: int, free_bytes: Sequence[int]) -> Split:
        if len(free_bytes) < 2:
            return [(0, layers)]
        if self.run.engine is Engine.LLAMA_SERVER:
            return split_by_share(layers, free_bytes)
        start = self._skipped(layers)
        running = [weights + cache for weights, cache in zip(self._weights, self._caches, strict=True)][start:]
        return split_by_size(running, layers, free_bytes, self.held_back_bytes(layers))

    def _cards(self, layers: int, free_bytes: Sequence[int], steady: bool = False) -> list[CardShare]:
        cards = [CardShare()] * max(1, len(free_bytes))
        if layers:
            split, start = self._split(layers, free_bytes), self._skipped(layers)
            main = 0 if self.run.engine is Engine.LLAMA_SERVER else next(card for card, count in split[::-1] if count)
            for card, count in split:
                cards[card] = self._share(start, count, layers, card == main, steady)
                start += count
        return cards

    def estimate(self, layers: int, free_bytes: Sequence[int] = ()) -> Estimate:
        """What `num_gpu=layers` takes. With several cards, the engine splits by what is free on each."""
        layers = self.total_layers if layers < 0 else min(layers, self.total_layers)
        cards = self._cards(layers, free_bytes)
        total = _sum(cards)
        ram = self._ram_bytes + self._weights[-1] + self._caches[-1] - self.layer_bytes(layers)
        if self.profile.tied and self.run.engine is not Engine.OLLAMA and (not layers or self._skipped(layers)):
            ram -= self.profile.output_matrix_bytes * (not self.profile.encoder)
        if not layers:
            ram += self._share(0, self.total_layers, self.total_layers, True).compute_bytes
            ram += self._beside.weights_bytes + self._beside.kv_bytes
        if layers < self.total_layers:
            ram += self.tower_if_whole.weights_bytes
        return Estimate(
            layers, total.weights_bytes, total.kv_bytes, total.compute_bytes, self.total_layers, ram, tuple(cards)
        )

    def packed(self, layers: int, budget_bytes: Sequence[int]) -> Estimate:
        """llama-server only: under a --tensor-split of our own, which fills the cards from the last one."""
        counts, start = [0] * len(budget_bytes), 0
        for card in range(len(budget_bytes) - 1, 0, -1):
            fitting = (n for n in range(layers - start, 0, -1) if self._holds(start, n, layers, budget_bytes[card]))
            counts[card] = next(fitting, 0)
            start += counts[card]
        return self.estimate(layers, [layers - start, *counts[1:]])

    def _holds(self, start: int, count: int, layers: int, size_bytes: int) -> bool:
        weights = self._weights[start + count] - self._weights[start]
        return weights <= size_bytes and self._share(start, count, layers, False).gpu_bytes <= size_bytes

    def fit(self, budget_bytes: Sequence[int], free_bytes: Sequence[int] = (), steady: bool = True) -> Estimate:
        """The most layers that keep every card within its budget. No cards means the CPU.

        A `steady` answer may be one layer short, so as never to rise with the context.
        """
        if any(budget < 0 for budget in budget_bytes):
            raise InputError("a card's budget cannot be negative")
        room = sum(budget_bytes) - self._beside.gpu_bytes
        floors = self._compute.floor_bytes(False), self._compute.floor_bytes(True)
        for layers in range(self.total_layers, 0, -1):
            if self.layer_bytes(layers) + floors[self._skipped(layers)] <= room and budget_bytes:
                cards = self._cards(layers, free_bytes or budget_bytes, steady)
                if all(card.gpu_bytes <= budget for card, budget in zip(cards, budget_bytes, strict=True)):
                    return self.estimate(layers, free_bytes or budget_bytes)
        return self.estimate(0, budget_bytes)


def _sum(shares: Sequence[CardShare]) -> CardShare:
    layers = weights = cache = compute = 0
    for share in shares:
        layers += share.layers
        weights += share.weights_bytes
        cache += share.kv_bytes
        compute += share.compute_bytes
    return CardShare(layers, weights, cache, compute)
