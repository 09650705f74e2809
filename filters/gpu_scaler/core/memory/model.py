"""A model as Ollama describes and lists it, and the estimator for it under the options that decide how it loads."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from gpu_scaler.core.memory.cards import Memory
from vram_estimator.engines import Engine, EngineTraits, engine_for
from vram_estimator.launch import picked_batch
from vram_estimator.listing import Load
from vram_estimator.pricing import Pricing
from vram_estimator.profile import Profile
from vram_estimator.scheduler import Scheduler
from vram_estimator.settings import Settings, parse_version
from vram_estimator.units import MIB

# Until a load has been measured. CUDA's context takes 300 to 450 MiB.
DRIVER_CONTEXT_BYTES = 400 * MIB
_LARGEST_DRIVER_CONTEXT_BYTES = 450 * MIB
USUAL_LIMIT_PERCENT = 90
# What is free may change by this much before Ollama looks.
_DRIFT_BYTES = 24 * MIB
RunnerOptions = dict[str, int | bool]
# A change to any of these reloads the model, as does one to num_gpu.
RUNNER_OPTIONS = ("num_ctx", "num_batch", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")
# /api/show prints a Modelfile's large numbers like 1.024e+06.
_NUMBER = r"\s*-?\d{1,9}(\.\d{0,20})?([eE]\+?\d{1,2})?\s*"
_MAX_SIZINGS = 32
# From this version on, a request can ask for an error in place of a prompt that is cut.
_TRUNCATE_SINCE = (0, 13)
# (first version, how often a token may follow itself before Ollama stops the reply)
_REPEAT_LIMITS = (((0, 40), 100), ((0,), 30))


class Sizing:
    """The estimator as the planner uses it: with the driver's context added, and Ollama's limits obeyed."""

    def __init__(self, pricing: Pricing, overhead_bytes: int | None = None, reserve_bytes: int | None = None) -> None:
        """`reserve_bytes` is what Ollama was told to leave free on each card, if anything. A count leaves it too."""
        self.pricing, self.scheduler = pricing, Scheduler(pricing, reserve_bytes)
        self._reserve_bytes, self.engine = reserve_bytes, pricing.run.engine.traits
        self.measured = overhead_bytes is not None
        self.overhead_bytes = DRIVER_CONTEXT_BYTES if overhead_bytes is None else overhead_bytes
        self.total_layers, self.context = pricing.total_layers, pricing.run.context

    def under(self, settings: Settings) -> "Sizing":
        """What was learned from a load is void once the cache's type changes."""
        is_learned = self.measured and settings.kv_cache_type == self.pricing.settings.kv_cache_type
        overhead_bytes = self.overhead_bytes if is_learned else max(self.overhead_bytes, DRIVER_CONTEXT_BYTES)
        return Sizing(Pricing(self.pricing.profile, settings), overhead_bytes, self._reserve_bytes)

    @property
    def doubtful_bytes(self) -> int:
        """A measurement beyond any driver's context may have caught another program growing."""
        return max(0, self.overhead_bytes - (_LARGEST_DRIVER_CONTEXT_BYTES if self.measured else 0))

    def need_bytes(self, layers: int, memory: Memory | None = None) -> tuple[int, ...]:
        """Of each card, among which Ollama splits a model by the room that it sees."""
        shares = self.pricing.estimate(layers, self.room_that_ollama_sees(memory) if memory else ()).cards
        return tuple(max(0, share.gpu_bytes + self.overhead_bytes) if share.gpu_bytes else 0 for share in shares)

    def held_bytes(self, load: Load) -> tuple[int, ...]:
        """What a load holds of the cards together, where no reading tells."""
        return (load.gpu_bytes + self.overhead_bytes if load.gpu_bytes else 0,)

    def excess_bytes(
        self, layers: int, num_gpu: int | None, memory: Memory, percent: float, hopeful: bool = False
    ) -> int:
        """By how much a load would fill the cards past `percent`. `hopeful` leaves out an overhead never measured."""
        needs: Sequence[int] = self.need_bytes(layers, memory)
        if num_gpu is None and self.scheduler.offloads_experts and 0 < layers < self.total_layers:
            # Experts then fill all that the reserve leaves.
            kept_back_bytes = self.scheduler.reserve_bytes - self.overhead_bytes
            needs = [seen - kept_back_bytes for seen in self.room_that_ollama_sees(memory)]
        slack = self.overhead_bytes if hopeful and not self.measured else 0
        return sum(
            max(0, need - slack - budget) for need, budget in zip(needs, memory.budget_bytes(percent), strict=True)
        )

    def fits(self, layers: int, memory: Memory, percent: float, hopeful: bool = False) -> bool:
        return not self.excess_bytes(layers, layers, memory, percent, hopeful)

    def spares_others(self, layers: int, memory: Memory, must_be_sure: bool = False) -> bool:
        """Whether Ollama loads this count without evicting another model."""
        if not must_be_sure:
            reckoned = memory.as_ollama_reckons(memory.room_bytes, self.engine.asks_the_runtime)
            return self.scheduler.spares_others(layers, reckoned)
        memory = replace(memory, unseen_bytes=max(0, memory.unseen_bytes))
        doubt_bytes = 0 if self.engine.fits_itself else self._doubt_bytes(layers, len(memory.cards))
        reckoned = memory.as_ollama_reckons(memory.sure_room_bytes, self.engine.asks_the_runtime)
        return self.scheduler.spares_others(layers, [max(0, free - doubt_bytes) for free in reckoned])

    def _doubt_bytes(self, layers: int, cards: int) -> int:
        """Before 0.30, Ollama evicts if one byte is missing by its own count, and an estimate can be 2% below that."""
        size_bytes = self.pricing.layer_bytes(layers)
        error_bytes = (size_bytes + self.pricing.held_back_bytes(layers)) // 50
        # One layer more is the margin, and another since none is split between two cards.
        return _DRIFT_BYTES + error_bytes + min(2, cards) * size_bytes // layers

    def most_under(self, memory: Memory, percent: float) -> int:
        """The most layers that keep every card under `percent`, and leave Ollama's reserve free."""
        budgets = [
            max(0, min(budget, room - (self._reserve_bytes or 0)) - self.overhead_bytes)
            for budget, room in zip(memory.budget_bytes(percent), memory.unclaimed_bytes, strict=True)
        ]
        return self.pricing.fit(budgets, self.room_that_ollama_sees(memory), steady=False).layers

    def most_safe(self, layers: int, memory: Memory, beside_pins: bool = False) -> int:
        """This count, or the next lower one that neither hangs Ollama nor makes it evict a pinned model."""

        def is_safe(count: int) -> bool:
            spares_pins = not (count and beside_pins) or self.spares_others(count, memory, must_be_sure=True)
            return spares_pins and self.scheduler.obeys(count, memory.sure_room_bytes)

        # A count that costs flash attention takes far more than the one above it.
        return next(n for n in range(max(0, layers), -1, -1) if not self.pricing.loses_flash(n) and is_safe(n))

    def most_within(self, size_bytes: int) -> int:
        return self.pricing.fit([max(0, size_bytes - self.overhead_bytes)], steady=False).layers

    def room_that_ollama_sees(self, memory: Memory) -> tuple[int, ...]:
        return memory.as_the_runtime_tells(memory.room_bytes) if self.engine.asks_the_runtime else memory.room_bytes

    def can_be_left_to_ollama(self, memory: Memory) -> bool:
        """Whether Ollama sees all that is on the cards, and a mistake of its own would end in a retry."""
        return memory.fails_when_full and self.room_that_ollama_sees(memory) == memory.room_bytes

    def own_fit(self, memory: Memory) -> int:
        """The layers that Ollama places when it is sent no count."""
        return self.scheduler.own_fit(self.room_that_ollama_sees(memory))

    def layers_kept(self, room_bytes: Sequence[int]) -> int:
        """Of its own fit, as Ollama counts them: a layer is on the GPU even if its experts are not."""
        return (self._without_experts if self.scheduler.offloads_experts else self).scheduler.own_fit(room_bytes)

    @cached_property
    def _without_experts(self) -> "Sizing":
        return self.under(replace(self.pricing.settings, cpu_expert_blocks=len(self.pricing.profile.blocks)))

    def held_batch(self, layers: int, memory: Memory | None = None, percent: float = 100) -> int | None:
        """Counts are priced at the usual batch, but from 0.30 on Ollama picks a larger one where it sees room.

        This is the batch to send against that, if any is needed. With `memory`, Ollama may have its way as long as
        these layers still fit under `percent`.
        """
        profile, settings, run = self.pricing.profile, self.pricing.settings, self.pricing.run
        if settings.batch or profile.embeds or not layers or not self.engine.picks_batch:
            return None
        picked = picked_batch(profile, run, self.room_that_ollama_sees(memory) if memory else ())
        if picked <= run.batch:
            return None
        if not memory:
            return run.batch
        larger = Sizing(Pricing(profile, replace(settings, batch=picked)), self.overhead_bytes, self._reserve_bytes)
        harmless = larger.fits(layers, memory, percent) and larger.own_fit(memory) >= self.own_fit(memory)
        return None if harmless else run.batch


def whole_number(value: object) -> int | None:
    if isinstance(value, int | float | str) and re.fullmatch(_NUMBER, str(value)):
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < 1e9 else None
    return None


def _option_value(value: object) -> int | bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower(), whole_number(value))


def runner_options(options: Mapping[str, Any]) -> RunnerOptions:
    typed = {name: _option_value(options[name]) for name in RUNNER_OPTIONS if name in options}
    return {name: value for name, value in typed.items() if value is not None}


def layer_ceiling(options: Mapping[str, Any]) -> int | None:
    count = whole_number(options.get("num_gpu"))
    return count if count is not None and count >= 0 else None


def reloading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The runner options and num_gpu, as they were given."""
    return {name: options[name] for name in (*RUNNER_OPTIONS, "num_gpu") if options.get(name) is not None}


@dataclass(frozen=True)
class Resident:
    """A line of /api/ps."""

    name: str
    digest: str
    size_bytes: int
    vram_bytes: int
    # 0 where Ollama is too old to say.
    context: int = 0
    expires_at: float = 0.0
    # Ollama runs one copy of a model's files, whatever names they have, and lists it under the name that loaded it.
    twins: frozenset[str] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        return self.twins | {self.name}


@dataclass(frozen=True)
class Description:
    """What /api/show says."""

    profile: Profile | None = None
    # The Modelfile's own runner options, and its num_gpu.
    options: RunnerOptions = field(default_factory=dict)
    ceiling: int | None = None
    # Its num_predict.
    reply_limit: int | None = None
    # It runs in Ollama's cloud or on MLX, where num_gpu means nothing.
    foreign: bool = False
    # Its template may close a trailing assistant message, so that the model starts a new answer.
    may_close_turn: bool = True
    # From 0.30 on, llama-server may apply the template in the GGUF file, and then says a trailing message again.
    uses_own_template: bool = False
    # The values that it names for `think`: a switch, efforts, or both.
    thinking_settings: tuple[bool | str, ...] = ()
    can_think: bool = False
    # One of Ollama's renderers reads an effort by the model's own names.
    names_its_efforts: bool = False
    # Of the system prompt and the messages that its Modelfile puts before a chat.
    preamble_bytes: int = 0
    # Stands for the files that are loaded: weights, projectors, adapters and draft. Empty if they are not named.
    files: str = ""


@dataclass
class Model:
    # Changes when the model does. Empty if that is not known.
    digest: str = ""
    ollama_version: str = ""
    description: Description = field(default_factory=Description)
    missing: bool = False

    @property
    def engine(self) -> EngineTraits:
        profile = self.description.profile
        return (engine_for(profile, parse_version(self.ollama_version)) if profile else Engine.LLAMA_RUNNER).traits

    @property
    def repeat_limit(self) -> int:
        version = parse_version(self.ollama_version) if self.ollama_version else (0,)
        return next(limit for since, limit in _REPEAT_LIMITS if version >= since)

    @property
    def can_refuse_to_cut(self) -> bool:
        return bool(self.ollama_version) and parse_version(self.ollama_version) >= _TRUNCATE_SINCE

    @property
    def applies_own_template(self) -> bool:
        return self.engine.repeats_prefill and self.description.uses_own_template

    @property
    def goes_on_raw(self) -> bool:
        """Under some templates a reply goes on as raw text, in which Ollama finds no tool call."""
        return self.description.may_close_turn and not self.applies_own_template

    @property
    def embeds(self) -> bool:
        return bool(self.description.profile and self.description.profile.embeds)

    @cached_property
    def sizing(self) -> Callable[[Settings, int | None, int | None], Sizing | None]:
        """By the settings, the overhead and the reserve. Each is kept, since it remembers what it has worked out."""
        profile = self.description.profile

        @lru_cache(maxsize=_MAX_SIZINGS)
        def sizing(settings: Settings, overhead_bytes: int | None, reserve_bytes: int | None) -> Sizing | None:
            return Sizing(Pricing(profile, settings), overhead_bytes, reserve_bytes) if profile else None

        return sizing
