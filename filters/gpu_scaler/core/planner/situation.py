"""What a plan is, and the situation that it is made for. Each figure of a situation is worked out once."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.cards import Card, Memory, is_the_ram
from gpu_scaler.core.memory.model import RunnerOptions, Sizing
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES, WAVER_BYTES
from gpu_scaler.core.planner.costs import Costs
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.ledger import UNSIZED_LAYERS, WHOLE_CARD_BYTES, Cause, Hold, HoldKind, Placement, doubled
from gpu_scaler.core.state.observation import Occupant, Role
from gpu_scaler.core.state.view import ModelView

# About what it takes to load a large model again. Embeddings that go on for longer have earned the card.
_INDEXING_SECONDS = 20
# Clients give up on a request that stays silent for much longer.
LONGEST_WAIT_SECONDS = 60
# The memory limit once RAM has run out.
_LIFTED_PERCENT = 99


class Way(Enum):
    """How a model gets its layers."""

    KEEP = auto()
    OWN_FIT = auto()
    COUNT = auto()
    # Ollama fits the model first, and the count is sent only if that came to more. This is safe with no reading.
    PROBE = auto()


class Awaited(NamedTuple):
    """Something that holds memory and will end soon."""

    # It follows "waits for".
    what: str
    # 0 if that is not known, or it is overdue.
    seconds_left: float
    # What the model can be expected to get afterwards.
    layers: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    way: Way
    options: RunnerOptions
    # None if /api/show could not be read.
    sizing: Sizing | None
    # With the leavers and the displaced gone. With no reading, it is the size that the admin gave, or None.
    memory: Memory | None
    # What is expected on the GPU. With experts in RAM, as many layers as would take that memory.
    layers: int = 0
    num_gpu: int | None = None
    awaited: Awaited | None = None
    # The filter has the leavers go first. Ollama evicts the displaced by itself.
    leavers: tuple[Occupant, ...] = ()
    displaced: tuple[Occupant, ...] = ()
    # That it comes to `layers`, and not to what is loaded now.
    chance: float = 1
    # The request goes as it came, or a retry as it went before.
    is_unchanged: bool = False

    def spilled_bytes(self, brim_percent: float | None = None) -> int:
        """What a load would put past the brim of a card that spills."""
        sizing, memory = self.sizing, self.memory
        if not (sizing and memory) or memory.fails_when_full or self.way is Way.KEEP or self.awaited:
            return 0
        return sizing.excess_bytes(self.layers, self.num_gpu, memory, brim_percent or memory.brim_percent, hopeful=True)


def scheduled_layers(first_failed: int, step: int, retry: int, max_retries: int) -> int:
    """The drop from the first failed count grows geometrically, from one step to everything: 33, 30, 23, 0."""
    if retry >= max_retries - 1 or first_failed <= step:
        return 0
    return first_failed - round(step * float((first_failed / step) ** (retry / (max_retries - 1))))


@dataclass(frozen=True)
class Setback:
    """An attempt has just failed under this placement."""

    placement: Placement
    kind: FailureKind
    # Those of this request that went before.
    retries: int
    valves: AdminValves

    @property
    def number(self) -> int:
        """From 0. Other requests may have failed under the placements before this one."""
        return max(self.retries, self.placement.strikes)

    @property
    def is_first(self) -> bool:
        """An only retry is the last one, and not the first."""
        return self.number == 0 and self.valves.max_retries > 1

    @property
    def first_failed_layers(self) -> int:
        return self.placement.first_failed_layers if self.placement.strikes else self.placement.layers

    @property
    def most_layers(self) -> int:
        if not self.placement.is_sized:
            return UNSIZED_LAYERS if self.is_first else 0
        step = self.valves.scaling_step
        scheduled = scheduled_layers(self.first_failed_layers, step, self.number, self.valves.max_retries)
        return max(0, min(scheduled, self.placement.layers - step))


class Situation:
    def __init__(
        self,
        view: ModelView,
        options: RunnerOptions,
        running: Placement | None,
        ceiling: int | None,
        setback: Setback | None = None,
        waited_seconds: float = 0,
    ) -> None:
        """`running` holds memory now, whatever its options. `ceiling` is the user's or the Modelfile's num_gpu."""
        self.view, self.now, self.valves, self.state = view, view.now, view.valves, view.state
        self.options, self.running, self.ceiling = options, running, ceiling
        self.setback, self.waited_seconds = setback, waited_seconds
        # For what it awaits, it may have waited in line too.
        self.awaited_seconds = waited_seconds + (view.request.put_off_seconds or 0)
        self.sizing = view.sizing(options)
        self.total_layers = self.sizing.total_layers if self.sizing else UNSIZED_LAYERS
        self.allowed_layers = self.total_layers if ceiling is None else min(ceiling, self.total_layers)
        self.neighbours = view.neighbours()
        self.has_a_pin_beside = any(neighbour.is_pinned for neighbour in self.neighbours)
        # The placement that is loaded, if the request's runner options would leave it so.
        self.loaded = running if running and view.reuses(running, options) else None
        # By owner, the programs that have been promised memory and have still to take it.
        self.waiting_programs = view.waiting_programs() | self._growing_programs()
        self._holds = [*view.other_loads(), *holds_of(view.ledger, *OF_A_PROGRAM).values()]
        self._holds += self._growing_programs().values()
        self.has_a_reading = bool(view.reading and self.sizing)
        self.memory = self._read_memory() if self.has_a_reading else self._stated_memory()
        # `choose` first works out the plan that changes nothing, and whether a constraint strikes that out.
        self.unchanged = Plan(way=Way.KEEP, options=options, sizing=self.sizing, memory=self.memory)
        self.must_change = False

    def _growing_programs(self) -> dict[str, Hold]:
        """Each is taken to want all that is free. A model that is loaded is left to the watcher."""
        growing = {} if self.loaded else holds_of(self.view.ledger, HoldKind.GROWTH)
        return {owner: hold.model_copy(update={"size_bytes": WHOLE_CARD_BYTES}) for owner, hold in growing.items()}

    def _read_memory(self) -> Memory:
        view, running, sizing = self.view, self.running, self.sizing
        assert view.reading and sizing
        held = running.held_bytes if running else ()
        if running and not held and (as_loaded := view.sizing(running.options)):
            held = as_loaded.need_bytes(running.layers)
        memory, last = Memory.of(view.reading, held, sizing.doubtful_bytes), view.latest_placement()
        has_an_old_figure = last and last.left_bytes and self.neighbours and sizing.engine.fits_itself
        return replace(
            memory,
            claimed_bytes=view.unmet_bytes(self._holds),
            listed_bytes=sum(row.vram_bytes for row in view.residents if row is not view.resident),
            unseen_bytes=sum(view.left_beside(memory.own_bytes)) - sum(last.left_bytes)
            if last and has_an_old_figure
            else 0,
        )

    def _stated_memory(self) -> Memory | None:
        """As if nothing but Ollama used the card."""
        if not (self.sizing and (size_bytes := self.view.observation.vram_bytes)):
            return None
        pinned_bytes = sum(neighbour.most_bytes for neighbour in self.neighbours if neighbour.is_pinned)
        return Memory.of((Card("", "0", "", size_bytes, max(0, size_bytes - pinned_bytes)),))

    # The request

    @property
    def is_background_work(self) -> bool:
        """It is a title or an embedding that goes before no chat, and not part of a long run of those."""
        role = self.view.request.role
        is_indexing = role is Role.EMBEDDING and self.now - self.state.in_demand_since > _INDEXING_SECONDS
        return role not in (Role.CHAT, Role.LEADING_TASK) and not is_indexing

    @property
    def is_small_job(self) -> bool:
        """It is background work that gives way to the models of chats."""
        return self.valves.share_gpu and self.is_background_work and self.view.request.role is not Role.TRAILING_TASK

    @cached_property
    def kept(self) -> Placement | None:
        """The loaded placement, unless the user has set a num_gpu that asks for another."""
        loaded, allowed = self.loaded, self.allowed_layers
        if not loaded or self.ceiling is None:
            return loaded
        was_raised = loaded.cause is Cause.USER and allowed > (loaded.num_gpu or 0)
        was_never_weighed = loaded.cause is Cause.OLLAMA and not loaded.reason and allowed > loaded.layers
        if was_never_weighed and self.has_a_reading and self.sizing and self.memory:
            was_raised = self.sizing.fits(allowed, self.memory, self.valves.tolerated_percent, hopeful=True)
        return None if was_raised or allowed < loaded.layers else loaded

    def is_as_asked(self, plan: Plan) -> bool:
        """Whether it loads with the user's num_gpu, or with none if there is none."""
        return plan.way in (Way.OWN_FIT, Way.COUNT) and plan.num_gpu == self.ceiling

    def is_grown(self, plan: Plan) -> bool:
        return self.view.may_grow and plan.sizing is not None and plan.sizing.context > self.view.asked_context

    def most_layers_of(self, plan: Plan) -> int:
        """With no reading, Ollama may place more than are expected."""
        if plan.way is Way.KEEP or self.has_a_reading:
            return plan.layers
        return self.total_layers if plan.num_gpu is None else min(plan.num_gpu, self.total_layers)

    def layers_on_the_gpu(self, plan: Plan) -> int:
        """At most, as Ollama counts them. With experts in RAM, its own fit puts every layer there."""
        return self.total_layers if plan.way is Way.OWN_FIT and self.offloads_experts else self.most_layers_of(plan)

    def are_too_few(self, layers: int) -> bool:
        """For the admin's least share on the GPU. A user's own low count is their choice."""
        return layers < self.allowed_layers and 100 * layers < self.valves.min_gpu_percent * self.total_layers

    def is_far_more(self, layers: int, than: int) -> bool:
        """No error of the estimate explains half of the layers, or none at all."""
        return layers - than > self.total_layers // 2 or (not than and layers > self.valves.scaling_step)

    # Other programs

    @property
    def waiting_for(self) -> str:
        """What the first of the waiting programs is, in words. Empty if there is none."""
        return next((hold.purpose for hold in self.waiting_programs.values()), "")

    @property
    def staying_models(self) -> str:
        is_answering = any(other.is_busy and not other.is_pinned for other in self.neighbours)
        return "a model that is answering" if is_answering else "pinned models"

    @cached_property
    def left_bytes(self) -> tuple[int, ...]:
        """What other programs leave of each card. Empty with no reading."""
        return self.view.left_beside(self.memory.own_bytes) if self.memory and self.has_a_reading else ()

    @property
    def others_bytes(self) -> int:
        """What other programs hold. 0 with no reading."""
        cards = zip(self.view.reading or (), self.left_bytes, strict=False)
        return sum(card.total_bytes - left for card, left in cards)

    def growth_bytes(self, since: Placement) -> int:
        """What other programs have taken unannounced: on the cards that the model is on, or on any if it is on none."""
        if not (self.memory and self.left_bytes) or len(since.left_bytes) != len(self.left_bytes):
            return 0
        own_bytes, promised_bytes = self.memory.own_bytes, sum(hold.size_bytes for hold in self._holds)
        cards = zip(since.left_bytes, self.left_bytes, own_bytes, strict=True)
        return max(then - now for then, now, own in cards if own or not any(own_bytes)) - promised_bytes

    def has_grown(self, since: Placement) -> bool:
        return self.memory is not None and self.growth_bytes(since) > self.memory.noise_bytes

    @cached_property
    def _has_been_disturbed(self) -> bool:
        """Whether the card is shared just now, the filter has lowered the model, or other programs have moved."""
        if self.waiting_programs or self.view.other_tenants() or self.view.observation.asked_to_leave:
            return True
        # Ollama would make no room here: these models are another's, or it has not noticed how full the card is.
        holders = [model for model in self.view.other_models() if model.most_bytes]
        if any(not self.unchanged.layers or model not in self.neighbours for model in holders):
            return True
        if not (self.kept and self.sizing):
            has_filled_since = self.memory is not None and self.memory.unseen_bytes < -CALM_RANGE_BYTES
            return has_filled_since or (self.may_spill(self.unchanged) and self.unchanged.spilled_bytes(100) > 0)
        given_back_bytes = sum(self.left_bytes) - sum(self.kept.left_bytes) if self.kept.left_bytes else 0
        # For a small model, less than a calm day's range can be a quarter of its layers.
        quarter_bytes = self.sizing.pricing.layer_bytes(self.total_layers) // 4
        return self.kept.is_lowered or given_back_bytes > min(CALM_RANGE_BYTES, max(WAVER_BYTES, quarter_bytes))

    @cached_property
    def is_behind_a_person(self) -> bool:
        """Whether it needs memory that another model holds for a person's reply, which will end but does not yield."""
        sizing, memory, whole = self.sizing, self.memory, self.allowed_layers
        seconds = max((each.persons_seconds for each in self.neighbours if each.is_busy and each.most_bytes), default=0)
        if not (seconds and self.has_a_reading and sizing and memory):
            return False
        # Making do costs a second load, so it cannot pay for a shorter wait.
        if seconds <= Costs(self.view, sizing).load_seconds:
            return False
        return sizing.own_fit(memory) < whole or not sizing.spares_others(whole, memory, must_be_sure=False)

    @property
    def is_quiet(self) -> bool:
        """Nothing calls for the filter, so whatever it does must be no worse than doing nothing."""
        return not (self.must_change or self.may_outdo_ollama or self._has_been_disturbed)

    @property
    def may_outdo_ollama(self) -> bool:
        """The admin has asked for that, or has pinned a model, which would otherwise cost its neighbours layers."""
        return self.valves.seek_more_layers or self.has_a_pin_beside

    @cached_property
    def awaited(self) -> Awaited | None:
        """An order has no end that is near, and a router keeps the model that it is loading."""
        view, sizing, memory, whole = self.view, self.sizing, self.memory, self.allowed_layers
        is_ordered = any(hold.kind is HoldKind.ORDER for hold in self.waiting_programs.values())
        if not (self.valves.share_gpu and sizing) or self.is_background_work or is_ordered or self.setback:
            return None
        jobs = [hold for hold in holds_of(view.ledger, HoldKind.JOB).values() if not hold.model]
        generators = (tenant for tenant in view.other_tenants() if not (tenant.model or view.is_stubborn(tenant)))
        if jobs or any(generator.is_busy for generator in generators):
            ends_at = max((hold.since + view.tenant_state(f"{hold.place} ").job_seconds for hold in jobs), default=0)
            layers = sizing.own_fit(memory.emptied()) if memory else self.state.most_layers or whole
            return Awaited("an image to be drawn", max(0, ends_at - self.now), min(whole, layers))
        if memory and (growing := self._growing_programs()):
            layers = min(sizing.own_fit(memory), sizing.most_within(sum(memory.room_bytes)))
            ends_at = max(hold.until for hold in growing.values())
            return Awaited("another program to start", ends_at - self.now, min(whole, layers))
        return None

    # The model's past

    @property
    def cooldown_seconds(self) -> float:
        return doubled(self.valves.cooldown_seconds, self.state.wasted_raises)

    def is_recent(self, placement: Placement) -> bool:
        return self.now - placement.made_at < self.cooldown_seconds

    @cached_property
    def overfilling_placement(self) -> Placement | None:
        """The last placement, if it has left a card that it overfilled, and would overfill it again."""
        last, view = self.state.placement, self.view
        if self.running or not (last and self.memory and self.has_a_reading):
            return None
        if last.asked_options != view.asked_options and not view.reuses(last, self.options):
            return None
        # A game that started during the load looks just the same, so this is soon forgotten.
        is_fresh = self.now - last.made_at < self.valves.conversation_idle_seconds
        would_do_so_again = last.has_overflowed and is_fresh and self.growth_bytes(last) > -self.memory.noise_bytes
        return last if view.was_asked_to_leave or would_do_so_again else None

    @property
    def lacks_ram(self) -> bool:
        return self.setback is not None and self.setback.kind is FailureKind.SYSTEM_MEMORY

    @property
    def stepping_down_from(self) -> Placement | None:
        """The placement that the model has to step down from."""
        if self.setback:
            return None if self.lacks_ram else self.setback.placement
        must_shrink = self.must_change and self.kept and not self.are_too_few(self.kept.layers)
        return self.kept if must_shrink else self.overfilling_placement

    # The cards

    @property
    def limit_percent(self) -> float:
        return _LIFTED_PERCENT if self.lacks_ram else self.valves.scaling_start

    @property
    def is_in_ram_anyway(self) -> bool:
        """On unified memory, fewer layers help only against a failure, since the GPU may use only part of the RAM."""
        has_failed = self.setback or any(demand.lesson for demand in self.state.demands.values())
        return is_the_ram(self.view.observation.reading) and not has_failed

    @property
    def has_several_cards(self) -> bool:
        return sum(self.state.cards_used.get(card.id, True) for card in self.view.observation.reading or ()) > 1

    @property
    def offloads_experts(self) -> bool:
        return bool(self.sizing and self.sizing.scheduler.offloads_experts)

    def may_spill(self, plan: Plan) -> bool:
        """Only Ollama's own fit moves experts first and keeps a vision tower on the card. On Windows, it overfills."""
        if not (self.sizing and self.memory) or self.memory.fails_when_full or self.valves.tolerated_percent < 100:
            return False
        needs_its_tower = self.view.request.pictures > 0 and self.sizing.pricing.tower_if_whole.weights_bytes > 0
        has_experts_in_ram = self.offloads_experts and plan.layers < self.total_layers
        return plan.num_gpu is None and (has_experts_in_ram or needs_its_tower) and not self.has_a_pin_beside
