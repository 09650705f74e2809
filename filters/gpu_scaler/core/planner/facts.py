"""What a placement is decided by, and the limits that every decision keeps to. Each figure is worked out once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_scaler.core.memory.cards import Card, Memory, Reading
from gpu_scaler.core.memory.model import RunnerOptions, Sizing
from gpu_scaler.core.planner.cost import Costs
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.ledger import (
    UNSIZED_LAYERS,
    WHOLE_CARD_BYTES,
    Cause,
    Hold,
    HoldKind,
    Lesson,
    Placement,
    doubled,
)
from gpu_scaler.core.state.observation import Leeway, Occupant, Role
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.preempt import next_to_leave
from gpu_scaler.core.steps.records import Action, Decision
from vram_estimator.units import GIB

LESSON_SECONDS = 2 * 3600
# About what it takes to load a large model again. Embeddings that go on for longer have earned the card.
_INDEXING_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Room:
    """What a model may have of the cards under one reading."""

    sizing: Sizing
    memory: Memory
    valves: AdminValves
    # All layers, or the user's num_gpu.
    allowed_layers: int
    lessons: tuple[Lesson, ...]
    # Ollama must be given no cause to evict another model.
    spares_others: bool
    # With experts in RAM, Ollama's own fit puts every layer on the GPU, and so passes the user's num_gpu.
    ceiling_binds_experts: bool

    def _layers_for(self, lesson: Lesson) -> int:
        spare_bytes = sum(self.memory.unclaimed_bytes) - lesson.free_bytes
        change_bytes = abs(spare_bytes - sum(self.sizing.need_bytes(lesson.layers)))
        is_as_it_was = change_bytes <= 2 * self.memory.noise_bytes
        return lesson.layers if is_as_it_was else self.sizing.most_within(spare_bytes)

    @cached_property
    def cap(self) -> int:
        """The most layers that the user's num_gpu and every lesson allow."""
        return min([self.allowed_layers, *map(self._layers_for, self.lessons)])

    @cached_property
    def own_fit(self) -> int:
        """The layers that Ollama places when it is sent no count."""
        return self.sizing.own_fit(self.memory)

    @cached_property
    def has_a_sound_own_fit(self) -> bool:
        """It does not overfill a card without Ollama's noticing."""
        return self.sizing.can_be_left_to_ollama(self.memory) or self.tolerates_own_fit

    @property
    def usual_fit(self) -> int:
        """What a load comes to if nothing else speaks against Ollama's own fit."""
        return self.own_fit if self.has_a_sound_own_fit else self.best_count

    @cached_property
    def under_limit(self) -> int:
        """The most layers that fit under the admin's memory limit."""
        return self.sizing.most_under(self.memory, self.valves.scaling_start)

    @cached_property
    def best_count(self) -> int:
        """The most layers that the filter would ask for."""
        return self.lowered_to_safe(min(self.under_limit, self.cap))

    def after_freeing(self, size_bytes: int) -> "Room":
        return replace(self, memory=self.memory.after_freeing(size_bytes))

    def lowered_to_safe(self, layers: int) -> int:
        return self.sizing.most_safe(layers, self.memory, self.spares_others)

    def is_safe(self, layers: int) -> bool:
        return self.sizing.safe(layers, self.memory, self.spares_others)

    def fits_under_limit(self, layers: int) -> bool:
        return self.sizing.fits(layers, self.memory, self.valves.scaling_start)

    @property
    def _tolerated_percent(self) -> float:
        return min(self.valves.tolerated_percent, max(self.memory.brim_percent, self.valves.scaling_start))

    def tolerates(self, layers: int) -> bool:
        """Whether they fit under the limit plus the tolerance."""
        percent = self._tolerated_percent
        return self.sizing.fits(layers, self.memory, percent, hopeful=percent >= 100)

    @property
    def tolerates_own_fit(self) -> bool:
        percent = self._tolerated_percent
        return not self.sizing.own_fit_excess_bytes(self.memory, percent, hopeful=percent >= 100)

    @cached_property
    def allows_own_fit(self) -> bool:
        return self.own_fit <= self.cap and not self.ceiling_binds_experts and self.tolerates_own_fit

    def makes_ollama_evict(self, layers: int) -> bool:
        return self.sizing.makes_ollama_evict(layers, self.memory)

    @property
    def own_fit_evicts(self) -> bool:
        """Left to itself, Ollama evicts every other model before it leaves a layer on the CPU."""
        whole = self.sizing.total_layers
        return not self.is_safe(whole) if self.spares_others else self.makes_ollama_evict(whole)


class Facts:
    def __init__(
        self,
        view: ModelView,
        options: RunnerOptions,
        running: Placement | None,
        ceiling: int | None,
        retries: bool = False,
    ) -> None:
        """`running` holds memory now, whatever its options. `ceiling` is the user's or the Modelfile's num_gpu."""
        self.view, self.now, self.valves, self.state = view, view.now, view.valves, view.state
        self.options, self.running, self.ceiling, self.is_a_retry = options, running, ceiling, retries
        # None when /api/show could not be read.
        self.sizing = view.sizing(options)
        self.total_layers = self.sizing.total_layers if self.sizing else UNSIZED_LAYERS
        self.allowed_layers = self.total_layers if ceiling is None else min(ceiling, self.total_layers)
        # The placement that is loaded, if the request's runner options would leave it so.
        self.loaded = running if running and view.reuses(running, options) else None
        self.neighbours = view.neighbours()
        self.beside_pins = any(neighbour.is_pinned for neighbour in self.neighbours)
        # None without a sensor.
        self.memory = self._memory_in(view.reading)
        # By owner, the programs that have been promised memory and have still to take it.
        self.waiting_programs = view.waiting_programs() | self._growing_programs()
        self._holds = [*view.other_loads(), *holds_of(view.ledger, *OF_A_PROGRAM).values()]
        self._holds += self._growing_programs().values()
        self.unmet_hold_bytes = view.unmet_bytes(self._holds)

    def _growing_programs(self) -> dict[str, Hold]:
        """Each is taken to want all that is free. A model that is loaded is left to the watcher."""
        growing = {} if self.loaded else holds_of(self.view.ledger, HoldKind.GROWTH)
        return {owner: hold.model_copy(update={"size_bytes": WHOLE_CARD_BYTES}) for owner, hold in growing.items()}

    def _memory_in(self, reading: Reading | None) -> Memory | None:
        view, running = self.view, self.running
        if not (reading and self.sizing):
            return None
        held = running.held_bytes if running else ()
        if running and not held and (as_loaded := view.sizing(running.options)):
            held = as_loaded.need_bytes(running.layers)
        listed_bytes = sum(row.vram_bytes for row in view.residents if row is not view.resident)
        memory = replace(Memory.of(reading, held, self.sizing.doubtful_bytes), listed_bytes=listed_bytes)
        if not (self.beside_pins and self.sizing.engine.fits_itself and (last := view.latest_placement())):
            return memory
        given_back_bytes = sum(view.left_beside(memory.own_bytes)) - sum(last.left_bytes) if last.left_bytes else 0
        return replace(memory, unseen_bytes=max(0, given_back_bytes))

    def _room_in(self, memory: Memory | None) -> Room | None:
        if not (self.sizing and memory):
            return None
        return Room(
            sizing=self.sizing,
            memory=replace(memory, claimed_bytes=self.unmet_hold_bytes),
            valves=self.valves,
            allowed_layers=self.allowed_layers,
            lessons=self.lessons,
            spares_others=self.beside_pins,
            ceiling_binds_experts=self.ceiling_binds_experts,
        )

    @cached_property
    def costs(self) -> Costs:
        """Only for a model that can be sized."""
        assert self.sizing
        return Costs(self.view, self.sizing)

    @cached_property
    def room(self) -> Room | None:
        """By the sensor's reading."""
        return self._room_in(self.memory)

    @cached_property
    def lasting_room(self) -> Room | None:
        """The least that there was during the wait before a raise. None if the cards were not seen for all of it."""
        if not (self.memory and self.running):
            return None
        if not (free_bytes := self.view.free_through(max(self.now - self.wait_seconds, self.running.settled_at or 0))):
            return None
        cards = zip(self.memory.cards, free_bytes, strict=True)
        fullest = tuple(replace(card, free_bytes=min(card.free_bytes, free)) for card, free in cards)
        return self._room_in(replace(self.memory, cards=fullest))

    @cached_property
    def assumed_room(self) -> Room | None:
        """By the size that the admin gave, as if nothing but Ollama used the card. That tells nothing of a lesson."""
        if not (size_bytes := self.view.observation.vram_bytes):
            return None
        pinned_bytes = sum(neighbour.most_bytes for neighbour in self.neighbours if neighbour.is_pinned)
        room = self._room_in(Memory.of((Card("", "0", "", size_bytes, max(0, size_bytes - pinned_bytes)),)))
        return room and replace(room, lessons=(), spares_others=False)

    @cached_property
    def surveyed_room(self) -> Room | None:
        """By the sensor, or else by the card as a tenant sees it."""
        survey = self.view.observation.survey
        return self.room or self._room_in(self._memory_in((survey.card,) if survey and survey.card else None))

    @cached_property
    def lessons(self) -> tuple[Lesson, ...]:
        """Those of all active conversations. Where the filter changes the context, they hold for any."""
        context, is_flexible = self.sizing.context if self.sizing else 0, self.view.request.leeway is Leeway.ANY
        known = (demand.lesson for demand in self.state.demands.values() if demand.lesson)
        fresh = (lesson for lesson in known if abs(self.now - lesson.learned_at) < LESSON_SECONDS)
        own = (lesson for lesson in fresh if lesson.digest == self.state.digest)
        return tuple(lesson for lesson in own if is_flexible or lesson.context == context)

    @property
    def waiting_for(self) -> str:
        """What the first of the waiting programs is, in words. Empty if there is none."""
        return next((hold.purpose for hold in self.waiting_programs.values()), "")

    @property
    def wait_seconds(self) -> float:
        """Before a raise."""
        return doubled(self.valves.cooldown_seconds, self.state.wasted_raises)

    def is_recent(self, placement: Placement) -> bool:
        return self.now - placement.made_at < self.wait_seconds

    @property
    def is_for_a_chat(self) -> bool:
        """The request is not a background task that follows its chat, or that has none."""
        return self.view.request.role in (Role.CHAT, Role.LEADING_TASK, Role.EMBEDDING)

    @property
    def is_small_job(self) -> bool:
        """It is a title or an embedding, and not part of a long run of those."""
        role = self.view.request.role
        is_indexing = role is Role.EMBEDDING and self.now - self.state.in_demand_since > _INDEXING_SECONDS
        return self.valves.share_gpu and role in (Role.LONE_TASK, Role.EMBEDDING) and not is_indexing

    @property
    def neighbour_bytes(self) -> int:
        return sum(neighbour.most_bytes for neighbour in self.neighbours)

    @property
    def least_neighbour_bytes(self) -> int:
        return sum(neighbour.least_bytes for neighbour in self.neighbours)

    @property
    def evictable_bytes(self) -> int:
        """What Ollama may free by itself for a load. It would evict a pin too, so beside one it is given no cause."""
        return 0 if self.beside_pins else self.least_neighbour_bytes

    @cached_property
    def left_bytes(self) -> tuple[int, ...]:
        """What other programs leave of each card. Empty without a sensor."""
        return self.view.left_beside(self.memory.own_bytes) if self.memory else ()

    def growth_bytes(self, since: Placement) -> int:
        """What other programs have taken unannounced: on the cards that the model is on, or on any if it is on none."""
        if not self.memory or len(since.left_bytes) != len(self.left_bytes):
            return 0
        own_bytes, promised_bytes = self.memory.own_bytes, sum(hold.size_bytes for hold in self._holds)
        cards = zip(since.left_bytes, self.left_bytes, own_bytes, strict=True)
        return max(then - now for then, now, own in cards if own or not any(own_bytes)) - promised_bytes

    def has_grown(self, since: Placement) -> bool:
        return self.memory is not None and self.growth_bytes(since) > self.memory.noise_bytes

    @cached_property
    def overfilled(self) -> Placement | None:
        """The last placement, if it has left a card that it overfilled, and would overfill it again."""
        last, view = self.state.placement, self.view
        if self.running or not (last and self.memory and view.reuses(last, self.options)):
            return None
        # A game that started during the load looks just the same, so this is soon forgotten.
        is_fresh = self.now - last.made_at < self.valves.conversation_idle_seconds
        would_do_so_again = last.has_overflowed and is_fresh and self.growth_bytes(last) > -self.memory.noise_bytes
        return last if view.was_asked_to_leave or would_do_so_again else None

    @property
    def has_untried_card(self) -> bool:
        """Ollama may not see it, and a count that relied on it could then hang."""
        cards = self.memory.cards if self.memory else ()
        return len(cards) > 1 and any(card.id not in self.state.cards_used and card.free_bytes > GIB for card in cards)

    @property
    def has_several_cards(self) -> bool:
        return sum(self.state.cards_used.get(card.id, True) for card in self.view.observation.reading or ()) > 1

    @property
    def _offloads_experts(self) -> bool:
        return bool(self.sizing and self.sizing.scheduler.offloads_experts)

    @property
    def ceiling_binds_experts(self) -> bool:
        return self._offloads_experts and self.allowed_layers < self.total_layers

    @property
    def pins_can_return(self) -> bool:
        """Ollama offloads experts only after evicting every other model. Small pins fit into its reserve afterwards."""
        if not (self.sizing and self._offloads_experts and self.beside_pins):
            return False
        pinned_bytes = sum(other.most_bytes for other in self.neighbours if other.is_pinned)
        return pinned_bytes <= self.sizing.scheduler.reserve_bytes

    @cached_property
    def prefers_own_fit(self) -> bool:
        """Whether Ollama's own fit beats any count, and no pin or ceiling rules it out.

        llama-server fills each card as far as it goes, but deals a count out in shares, so the fullest card limits it.
        On small cards the GiB that it leaves free on each can cost more than that.
        """
        sizing, room = self.sizing, self.room
        is_split = sizing is not None and sizing.engine.fits_itself and self.has_several_cards
        fills_each_card = is_split and room is not None and room.own_fit >= room.best_count
        is_better = bool(sizing and sizing.scheduler.fits_itself_better) or self.has_untried_card or fills_each_card
        return is_better and (not self.beside_pins or self.pins_can_return) and not self.ceiling_binds_experts

    def are_too_few(self, layers: int) -> bool:
        """For the admin's least share on the GPU. A user's own low count is their choice."""
        return layers < self.allowed_layers and 100 * layers < self.valves.min_gpu_percent * self.total_layers

    def gains_a_step(self, layers: int, target: int) -> bool:
        return target - layers >= self.valves.scaling_step or layers < target == self.allowed_layers

    def is_worthwhile(self, layers: int, target: int, is_a_guess: bool = False) -> bool:
        """Whether going from `layers` to `target` gains a step or completes the model, and repays any reload.

        A guess is taken to fail as often as it succeeds, so the gain also pays for a reload that changes nothing.
        """
        if not self.gains_a_step(layers, target):
            return False
        if not (self.sizing and (loaded := self.loaded)) or self.are_too_few(layers):
            return True
        costs, written = self.costs, loaded.written_tokens
        saved_seconds = costs.chat_seconds(layers, loaded.num_gpu, written) - costs.chat_seconds(target, None, written)
        wasted_seconds = costs.move_seconds(layers, loaded.num_gpu) if is_a_guess else 0
        return saved_seconds > costs.move_seconds(target, None) + wasted_seconds

    # A rule makes its decision through one of these, which apply the ceilings and send no count that is unsafe.

    def keep(self, reason: str = "") -> Decision:
        loaded = self.loaded
        return Decision(Action.KEEP, loaded.layers if loaded else 0, loaded.num_gpu if loaded else None, reason=reason)

    def as_asked(self) -> Decision:
        """Pass on the user's num_gpu, or none if there is none."""
        cause = Cause.OLLAMA if self.ceiling is None else Cause.USER
        return Decision(Action.LOAD, self.allowed_layers, self.ceiling, cause)

    def count(self, room: Room, layers: int, cause: Cause, reason: str) -> Decision:
        # A retry goes by its own failure, and not by the lessons of earlier ones.
        layers = room.lowered_to_safe(min(layers, self.allowed_layers if self.is_a_retry else room.cap))
        # A program that has filled the card may be waiting to take what the model lets go of.
        could_hang = layers > 0 and self.loaded and room.memory.is_full and not room.sizing.engine.fits_itself
        return Decision(Action.REFIT if could_hang else Action.LOAD, layers, layers, cause, reason)

    def own_fit(self, room: Room, cause: Cause, reason: str = "") -> Decision:
        if self.ceiling_binds_experts or room.own_fit > self.allowed_layers:
            return self.count(room, room.own_fit, cause, reason)
        # After a crash, Ollama still counts the dead model as loaded.
        return Decision(
            Action.REFIT if self.loaded or self.is_a_retry else Action.LOAD, room.own_fit, None, cause, reason
        )

    def probe(self, layers: int, cause: Cause = Cause.OLLAMA, reason: str = "") -> Decision:
        """With no reading, only what Ollama has just placed by itself is known to be safe."""
        if (layers := min(layers, self.allowed_layers)) <= 0:
            return Decision(Action.LOAD, 0, 0, cause, reason)
        # With no header, there is no telling how many layers Ollama placed.
        return Decision(Action.PROBE if self.sizing else Action.REFIT, layers, None, cause, reason)

    def eviction(self, occupants: Sequence[Occupant], reason: str) -> Decision | None:
        """None if none of these may leave."""
        room = self.surveyed_room
        need_bytes = sum(room.sizing.need_bytes(self.allowed_layers)) if room else 0
        short_bytes = need_bytes - sum(room.memory.budget_bytes(self.valves.scaling_start)) if room else 0
        occupant = next_to_leave([each for each in occupants if not each.is_pinned], short_bytes, self.valves)
        return Decision(Action.EVICT, reason=reason, occupant=occupant) if occupant else None
