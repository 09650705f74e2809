"""Estimates: the bytes that a number of layers takes, and the most layers that fit."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate

from vram_estimator.cache import block_cache_bytes, draft_run, rotation_sizes
from vram_estimator.compute import ComputeBuffer
from vram_estimator.guess import guessed_buffers
from vram_estimator.launch import only_card
from vram_estimator.profile import Profile, Recurrence
from vram_estimator.server_compute import ServerComputeBuffer
from vram_estimator.settings import Settings, resolve
from vram_estimator.split import Split, split_by_share, split_by_size
from vram_estimator.units import InputError

# An architecture that was never measured may have working tensors that the estimate knows nothing of.
_CAUTION = 1.5
# What Ollama before 0.30 leaves unused on every card when it fits a model.
_OLLAMA_RESERVE_BYTES = 457 << 20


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
        self._engine = run.engine.traits
        self._cpu_expert_blocks = settings.cpu_expert_blocks if self._engine.offloads_experts else 0
        self._buffer_kind = ServerComputeBuffer if run.few_logits else ComputeBuffer
        self._compute = self._buffer_kind(profile, run, self._cpu_expert_blocks)
        self._compute_without_flash = self._buffer_kind(profile, replace(run, flash=False), self._cpu_expert_blocks)
        self._drafting = self._buffer_kind(profile, draft_run(run))
        flash_is_automatic = self._engine.fits_itself and run.flash and settings.flash_attention is None
        self._convolutions_cost_flash = flash_is_automatic and run.few_logits
        has_sinks = any(kind.sinks for kind in profile.attention_kinds)
        self._sinks_cost_flash = flash_is_automatic and has_sinks and not run.few_logits
        self._beside, self.tower_if_whole = self._companions(draft)
        self._caution = 1 if run.measured else _CAUTION
        self._unseen_hole_bytes = self._allowance_for_holes()
        self._ram_bytes = self._always_in_ram_bytes()
        self.block_caches = block_cache_bytes(profile, run)
        # Running totals, from the output layer back to the first block.
        self._weights = list(accumulate([self._output_bytes(), *reversed(self._block_weights())], initial=0))
        self._caches = list(accumulate([0, *reversed(self.block_caches)], initial=0))
        self._rotations = list(accumulate([0, *reversed(self._block_rotations())], initial=0))
        self.guess = guessed_buffers(profile, run, self._caches[-1]) if self._engine.buffer_is_guessed else None

    def _block_weights(self) -> list[int]:
        profile = self.profile
        weights = [block.weights_bytes for block in profile.blocks]
        for index, block in enumerate(profile.blocks[: self._cpu_expert_blocks]):
            weights[index] -= block.expert_bytes
        if not self.run.loads_prediction_blocks:
            weights[len(weights) - profile.prediction_blocks :] = [0] * profile.prediction_blocks
        if self._engine.output_moves_first:
            weights[0] += profile.per_layer_matrix_bytes
        return weights

    def _block_rotations(self) -> list[int]:
        profile = self.profile
        if not self.run.mixes_inputs:
            return [0] * len(profile.blocks)
        attentions = (block.attention for block in profile.blocks[: len(profile.blocks) - profile.prediction_blocks])
        sizes = [sum(rotation_sizes(profile, self.run, each)) if each and each.owns_cache else 0 for each in attentions]
        return sizes + [0] * profile.prediction_blocks

    def rotation_bytes(self, layers: int) -> int:
        """They count as compute, and have a buffer of their own."""
        return self._rotations[layers]

    def _output_bytes(self) -> int:
        """The output layer, and what moves with it."""
        profile, size_bytes = self.profile, self.profile.output_rest_bytes
        if self._engine.has_own_graph or not profile.encoder:
            size_bytes += profile.output_matrix_bytes
        if not self._engine.output_moves_first:
            size_bytes += profile.per_layer_table_bytes + profile.per_layer_matrix_bytes
            size_bytes += profile.tower.weights_bytes if profile.tower else 0
        return size_bytes

    def _always_in_ram_bytes(self) -> int:
        profile = self.profile
        expert_bytes = sum(block.expert_bytes for block in profile.blocks[: self._cpu_expert_blocks])
        table_bytes = profile.per_layer_table_bytes if self._engine.output_moves_first else 0
        return profile.embedding_bytes + expert_bytes + table_bytes

    def _companions(self, draft: Profile | None) -> tuple[CardShare, CardShare]:
        """A projector and a draft model go to the first card in use: what is always there, and only with all layers."""
        profile, stands_apart = self.profile, self._engine.output_moves_first
        tower = profile.projector or (profile.tower if stands_apart else None)
        always = CardShare(0, tower.weights_bytes, 0, tower.compute_bytes(self.run.flash)) if tower else CardShare()
        if_whole = CardShare()
        if stands_apart and self.settings.under_ollama:
            always, if_whole = if_whole, always
        if draft:
            settings = replace(self.settings, context=self.run.context, cpu_expert_blocks=0)
            small = Pricing(replace(draft, trained_context=0), settings).estimate(draft.total_layers)
            always = _sum([always, replace(small, layers=0)])
        elif self.settings.draft_bytes:
            # As with a buffer, the engine's own fit leaves room for it.
            always = _sum([always, CardShare(compute_bytes=self.settings.draft_bytes)])
        return always, if_whole

    def _allowance_for_holes(self) -> int:
        """Where blocks are recurrent or have an embedding each, a small tensor that the graph leaves out can split a
        hole. Room for one more copy of the stream allows for that."""
        profile, run = self.profile, self.run
        is_irregular = profile.per_layer_width > 0 or any(block.recurrence for block in profile.blocks)
        return 4 * run.batch * profile.width * profile.traits.streams if run.few_logits and is_irregular else 0

    def without_allowances(self) -> "Pricing":
        """The likeliest figures instead of safe ones, for recognising a load."""
        likeliest = copy(self)
        likeliest._caution, likeliest._unseen_hole_bytes = 1, 0
        return likeliest

    def _skipped(self, layers: int) -> int:
        """1 if the output layer stays in RAM. Before 0.30 it is the last to move, and from then on the first."""
        return int(not self._engine.output_moves_first and layers < self.total_layers)

    def layer_bytes(self, layers: int) -> int:
        """Weights and cache of this many layers."""
        start = self._skipped(layers)
        return self._weights[start + layers] - self._weights[start] + self._caches[start + layers]

    def drafting_bytes(self, layers: int) -> int:
        """The compute buffer of multi-token prediction, whose block is the first to move after the output layer."""
        return self._drafting.drafting_bytes(in_ram=layers <= 1)

    def loses_flash(self, layers: int) -> bool:
        """Whether llama-server's automatic flash attention turns itself off under this count.

        A convolution on the card draws the attention of a dense block before it off the CPU, which fails that check.
        """
        blocks, first_held = self.profile.blocks, self.total_layers - layers
        if not (self._convolutions_cost_flash and 0 < first_held < len(blocks)):
            return False
        before, held = blocks[first_held - 1], blocks[first_held]
        return held.recurrence is Recurrence.CONVOLUTION and before.attention is not None and not before.experts_used

    def _compute_under(self, layers: int) -> ComputeBuffer | ServerComputeBuffer:
        # The automatic flash attention of older llama-servers turns itself off when attention sinks are left in RAM.
        has_sinks_in_ram = self._sinks_cost_flash and layers < self.total_layers
        return self._compute_without_flash if has_sinks_in_ram or self.loses_flash(layers) else self._compute

    def _share(self, start: int, count: int, layers: int, main: bool, steady: bool = False) -> CardShare:
        """A card that holds `count` layers, from the `start`th last backwards."""
        if not count and not main:
            return CardShare()
        end = start + count
        held = range(self.total_layers - end, self.total_layers - max(start, 1))
        has_output = start == 0 and count > 0
        compute = self._buffer_bytes(held, layers, main, has_output, steady)
        is_pipelined = count < layers == self.total_layers and not self.settings.cpu_expert_blocks
        if is_pipelined:
            compute += self._compute.pipeline_bytes(held)
        if start == 0 and self.run.drafted_tokens:
            last_block = range(self.total_layers - 2, self.total_layers - 1)
            compute += self.drafting_bytes(layers) + (self._drafting.pipeline_bytes(last_block) if is_pipelined else 0)
        weights, cache = self._weights[end] - self._weights[start], self._caches[end] - self._caches[start]
        rotations = self._rotations[end] - self._rotations[start]
        share = CardShare(count, weights, cache, int(compute * self._caution) + rotations)
        tower = self.tower_if_whole if layers == self.total_layers else CardShare()
        return _sum([share, self._beside, tower]) if main else share

    def _buffer_bytes(self, held: range, layers: int, main: bool, has_output: bool, steady: bool) -> int:
        skipped = self._skipped(layers)
        # The main card also does the work of every block that is left in RAM.
        buffer = self._compute_under(layers).on_card(
            held=held,
            in_ram=self.total_layers - skipped - layers if main else 0,
            output_here=has_output,
            output_in_ram=bool(skipped) and main,
        )
        if layers == self.total_layers:
            return buffer.size_bytes
        size_bytes = buffer.size_bytes + self._unseen_hole_bytes
        if not steady:
            return size_bytes
        # Holes in the buffer come and go as the context grows. Allowing half a block for them in any case
        # keeps a longer context from fitting more layers than a shorter one.
        block_bytes = (self._weights[-1] - self._weights[1] + self._caches[-1]) // len(self.profile.blocks)
        return max(size_bytes, buffer.live_bytes + block_bytes // 2 + 2 * self._unseen_hole_bytes)

    def held_back_bytes(self, layers: int) -> int:
        """What the engine takes off each card's free memory, besides a set reserve, before it deals out layers."""
        if self.guess:
            first_block = self._weights[-1] - self._weights[-2] + self._caches[-1] - self._caches[-2]
            return _OLLAMA_RESERVE_BYTES + max(self.guess) + first_block
        compute = self._share(self._skipped(layers), layers, layers, True).compute_bytes
        if not self._engine.fits_itself:
            return _OLLAMA_RESERVE_BYTES + compute
        # Its own fit keeps a tower on the card at any count. Ollama makes room for that, and llama-server does again.
        tower = self.tower_if_whole
        return compute + 2 * tower.weights_bytes + (tower.compute_bytes if layers < self.total_layers else 0)

    def _split(self, layers: int, free_bytes: Sequence[int]) -> Split:
        if len(free_bytes) < 2:
            return [(0, layers)]
        if self._engine.fits_itself:
            card = only_card(self.profile, self.run, free_bytes)
            return split_by_share(layers, free_bytes) if card is None else [(card, layers)]
        start = self._skipped(layers)
        running = [weights + cache for weights, cache in zip(self._weights, self._caches, strict=True)][start:]
        return split_by_size(running, layers, free_bytes, self.held_back_bytes(layers))

    def _cards(self, layers: int, free_bytes: Sequence[int], steady: bool = False) -> list[CardShare]:
        cards = [CardShare()] * max(1, len(free_bytes))
        if layers:
            split, start = self._split(layers, free_bytes), self._skipped(layers)
            first_in_use = next(card for card, count in split[::-1] if count)
            main = split[-1][0] if self._engine.fits_itself else first_in_use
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
        if self.profile.tied and not self._engine.has_own_graph and (not layers or self._skipped(layers)):
            ram -= 0 if self.profile.encoder else self.profile.output_matrix_bytes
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
