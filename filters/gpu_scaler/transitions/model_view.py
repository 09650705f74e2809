"""Puts one request, one look at the server and the stored state together into a facts. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from gpu_scaler.domain.history import History
from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.reading import Card, Reading
from gpu_scaler.domain.sizing import DRIVER_CONTEXT_BYTES, Sizing
from gpu_scaler.domain.state import Cause, Lesson, ModelState, Note, Placement, RunnerOptions, ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.ollama.catalog import Model
from gpu_scaler.ollama.client import Resident
from gpu_scaler.policy.context_size import choose_context, ladder
from gpu_scaler.policy.facts import Facts, Neighbour, wait_seconds
from gpu_scaler.policy.with_sensor import under_pressure
from gpu_scaler.transitions.calibration import recognise
from vram_estimator.listing import Load
from vram_estimator.settings import Settings
from vram_estimator.units import GIB

LESSON_SECONDS = 2 * 3600
MAX_NOTES = 20
_CLOCK_SLACK_SECONDS = 5
# (least VRAM, Ollama's default context)
_DEFAULT_CONTEXTS = ((47 * GIB, 262144), (23 * GIB, 32768), (0, 4096))


class Role(Enum):
    CHAT = auto()
    # A background task that goes before its chat, and has been given the chat's options.
    LEADING_TASK = auto()
    # One that follows its chat on the same model.
    TRAILING_TASK = auto()
    # One that belongs to no chat on this model.
    LONE_TASK = auto()


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str
    model: str
    conversation: str
    options: RunnerOptions
    ceiling: int | None = None
    role: Role = Role.CHAT
    lesson: Lesson | None = None
    # The rung that the conversation needs; 0 when the filter does not choose its context.
    rung: int = 0


@dataclass(frozen=True, kw_only=True)
class Observation:
    at: float
    model: Model
    residents: Sequence[Resident] = ()
    # False when /api/ps did not answer.
    listed: bool = True
    # Models that did not leave when this request asked them to, and so are answering another client.
    stayed: frozenset[str] = frozenset()
    reading: Reading | None = None
    history: History = field(default_factory=History)
    # The card's size as the admin gave it.
    vram_bytes: int = 0

    def row_of(self, model: str) -> Resident | None:
        return next((row for row in self.residents if model in row.names), None)


def hidden_settings(valves: AdminValves) -> str:
    return f"{valves.flash_attention} {valves.kv_cache_type} {valves.parallel_slots}"


def unsized_load(resident: Resident) -> Load:
    """A model whose header cannot be read counts as one layer."""
    return Load(int(resident.vram_bytes > 0), resident.vram_bytes)


def is_same_load(placement: Placement | None, resident: Resident | None) -> bool:
    if not placement or not resident or placement.settled_at is None or placement.broken:
        return False
    same_size = abs(resident.vram_bytes - placement.reported_vram_bytes) <= resident.vram_bytes // 200
    return same_size and resident.context in (0, placement.context)


def _has_lease(state: ModelState, now: float) -> bool:
    return any(until > now for until in state.leases.values())


def _key_of(server: ServerState, name: str, files: str) -> str:
    known = (key for key, state in server.models.items() if (state.digest == files if files else name in state.names))
    return next(known, name)


class ModelView:
    def __init__(
        self, valves: AdminValves, request: Request, observation: Observation, server: ServerState, now: float
    ) -> None:
        self.valves, self.request, self.observation, self.server, self.now = valves, request, observation, server, now
        self.key = _key_of(server, request.model, observation.model.description.files)
        self.state = server.models.setdefault(self.key, ModelState())
        # A placement's options include the Modelfile's, which differ between the names that share it.
        self._modelfile = observation.model.description.options
        if observation.reading and not all(self.state.cards_used.values()):
            used = self.state.cards_used
            cards = (
                card if used.get(card.id, True) else replace(card, total_bytes=1, free_bytes=0)
                for card in observation.reading
            )
            self.observation = replace(observation, reading=tuple(cards))
        self.resident = observation.row_of(request.model)

    def note(self, text: str) -> str:
        """Adds to the recent decisions, and returns the text unless it only repeats an observation."""
        notes, model = self.server.notes, self.request.model
        if notes and (notes[-1].model, notes[-1].text) == (model, text) and self.valves.observe_only:
            return ""
        notes[:] = [*notes[1 - MAX_NOTES :], Note(at=self.now, model=model, text=text)]
        return text

    def context_of(self, options: RunnerOptions) -> int:
        given = options.get("num_ctx")
        if given and given > 0:
            return min(given, 1 << 24)
        if self.state.default_context:
            return self.state.default_context
        if stated := self.valves.typed.default_context:
            return stated
        vram = sum(card.total_bytes for card in self.observation.reading or ()) or self.observation.vram_bytes
        return next(context for least, context in _DEFAULT_CONTEXTS if vram >= least)

    def sizing(self, options: RunnerOptions) -> Sizing | None:
        model, valves, learned = self.observation.model, self.valves, self.state.calibration
        if not model.description.profile:
            return None
        settings = Settings(
            context=self.context_of(options),
            batch=min(1 << 20, max(0, options.get("num_batch", 0))) or None,
            parallel=learned.parallel if learned else valves.parallel_slots,
            flash_attention=learned.flash_attention
            if learned
            else {"on": True, "off": False}.get(valves.flash_attention),
            kv_cache_type=learned.kv_cache_type if learned else valves.kv_cache_type,
            ollama_version=model.ollama_version,
            predicted_tokens=options.get("draft_num_predict", 0),
            under_ollama=True,
            main_gpu=options["main_gpu"] if options.get("main_gpu", -1) >= 0 else None,
        )
        return model.sizing(settings, learned.overhead_bytes if learned else None, self._reserve_bytes())

    def _reserve_bytes(self) -> int | None:
        typed = self.valves.typed
        stated = typed.fit_target_bytes if self.observation.model.runs_llama_server else typed.gpu_overhead_bytes
        return self.state.reserve_bytes if stated is None else stated

    def arriving_bytes(self) -> int:
        """Of the other models that are loading. /api/ps lists a model only once it has loaded."""
        listed = {name for row in self.observation.residents for name in row.names}
        return sum(
            state.arriving_bytes
            for key, state in self.server.models.items()
            if key != self.key and listed.isdisjoint([key, *state.names]) and _has_lease(state, self.now)
        )

    def neighbours(self) -> tuple[Neighbour, ...]:
        found, pins = [], self.valves.pins
        for row in self.observation.residents:
            if self.request.model not in row.names:
                state = next((s for s in self.server.models.values() if row.names & set(s.names)), ModelState())
                known = state.placement if is_same_load(state.placement, row) else None
                least = sum(known.held_bytes) if known and known.held_bytes else row.vram_bytes * 2 // 3
                most = row.vram_bytes and max(least, row.vram_bytes + DRIVER_CONTEXT_BYTES)
                # Other clients use models too. Ollama's usual five minutes of keep-alive date their last request.
                by_others = row.expires_at - 300 if row.expires_at - 300 <= self.now else 0
                # Only a request that is still running keeps a model past its time.
                overstays = row.name in self.observation.stayed or 0 < row.expires_at < self.now - _CLOCK_SLACK_SECONDS
                busy, pinned = overstays or _has_lease(state, self.now), not row.names.isdisjoint(pins)
                found.append(Neighbour(row.name, least, most, pinned, busy, max(state.used_at, by_others)))
        return tuple(found)

    def adopted(self, resident: Resident) -> Placement:
        """A load that somebody else caused. If it has this request's context, its options are taken to be the same."""
        options = self._modelfile | self.request.options
        asked = self.sizing(options)
        if resident.context and resident.context != (
            asked.context if asked else options.get("num_ctx", resident.context)
        ):
            options = self._modelfile | {"num_ctx": resident.context}
        sizing = self.sizing(options)
        load = unsized_load(resident)
        held: tuple[int, ...] = ()
        if sizing:
            load = recognise(sizing.pricing, resident)
            held = sizing.held_bytes(load)
        memory = Memory.of(self.observation.reading, held) if self.observation.reading else None
        return Placement(
            epoch=(self.state.placement.epoch if self.state.placement else 0) + 1,
            options=options,
            num_gpu=None,
            layers=load.layers,
            layers_without_experts=load.layers_without_experts,
            total_layers=sizing.total_layers if sizing else 1,
            context=resident.context or self.context_of(options),
            cause=Cause.OLLAMA,
            made_at=self.now,
            settled_at=self.observation.at,
            reported_vram_bytes=resident.vram_bytes,
            held_bytes=memory.own_bytes if memory else (),
            room_bytes=memory.room_bytes if memory else (),
            neighbour_bytes=sum(neighbour.most_bytes for neighbour in self.neighbours()),
        )

    def facts(self, options: RunnerOptions, running: Placement | None, ceiling: int | None) -> Facts:
        """`running` is the placement that holds memory now, whatever its options."""
        sizing, reading, state = self.sizing(options), self.observation.reading, self.state
        neighbours, arriving_bytes = self.neighbours(), self.arriving_bytes()
        memory = expected = assumed = None
        if reading and sizing:
            held = running.held_bytes if running else ()
            if running and not held:
                earlier = self.sizing(running.options)
                held = earlier.need_bytes(running.layers) if earlier else ()
            listed_bytes = sum(
                row.vram_bytes for row in self.observation.residents if self.request.model not in row.names
            )
            memory = replace(Memory.of(reading, held, sizing.doubtful_bytes), listed_bytes=listed_bytes)
            since = max(self.now - wait_seconds(self.valves, state), (running.settled_at or 0) if running else 0)
            expected = memory.braced_for(*self.observation.history.extremes_since(since, reading))
        elif vram := self.observation.vram_bytes:
            taken = sum(neighbour.most_bytes for neighbour in neighbours if neighbour.pinned)
            assumed = Memory.of((Card("", "0", "", vram, max(0, vram - taken)),))
        is_alone = state.leases.keys() <= {self.request.id}
        lessons = (demand.lesson for demand in state.demands.values() if demand.lesson)
        return Facts(
            now=self.now,
            valves=self.valves,
            state=state,
            sizing=sizing,
            loaded=running if running and self.reuses(running, options) else None,
            memory=memory,
            expected=expected,
            assumed=assumed,
            neighbours=neighbours,
            arriving_bytes=arriving_bytes,
            lessons=tuple(lesson for lesson in lessons if sizing and self._holds(lesson, sizing.context)),
            ceiling=ceiling,
            may_raise=self.request.role in (Role.CHAT, Role.LEADING_TASK) and is_alone and not arriving_bytes,
        )

    def reuses(self, placement: Placement, options: RunnerOptions) -> bool:
        """Naming the default context is the same as naming none."""

        def spelled_out(given: RunnerOptions) -> RunnerOptions:
            return given | {"num_ctx": self.context_of(given)}

        return spelled_out(placement.options) == spelled_out(options)

    def _holds(self, lesson: Lesson, context: int) -> bool:
        same = (lesson.digest, lesson.context) == (self.state.digest, context)
        return same and self.now - lesson.learned_at < LESSON_SECONDS

    def wishes(self, current: Placement | None) -> tuple[RunnerOptions, int | None]:
        """The runner options and the ceiling. A background task borrows those in force."""
        request, ceiling = self.request, self.request.ceiling
        if current and request.role is Role.TRAILING_TASK:
            return self._modelfile | current.options, None
        if current and request.role is Role.LONE_TASK and request.options.get("num_ctx", 0) <= current.context:
            return self._modelfile | current.options, ceiling
        return (
            self._modelfile | request.options,
            self.observation.model.description.ceiling if ceiling is None else ceiling,
        )

    def with_context(self, options: RunnerOptions, current: Placement | None, ceiling: int | None) -> RunnerOptions:
        profile = self.observation.model.description.profile
        if not self.request.rung or "num_ctx" in options or not profile:
            return options
        required = max([self.request.rung, *(demand.context for demand in self.state.demands.values())])
        running = current if current and current.settled_at is not None else None
        largest = 0
        if current and current.context >= required and "num_ctx" in current.options:
            kept = options | {"num_ctx": current.options["num_ctx"]}
            facts = self.facts(kept, running, ceiling)
            squeezed = running and facts.memory and under_pressure(facts, running, facts.memory)
            if not running or (running.layers >= facts.allowed_layers and not squeezed):
                return kept
            largest = current.context

        def fits_wholly(context: int) -> bool:
            facts = self.facts(options | {"num_ctx": context}, running, ceiling)
            sizing, memory = facts.sizing, facts.memory or facts.assumed
            if not sizing or not memory:
                return False
            whole = facts.allowed_layers
            placed = sizing.scheduler.accepts(whole, memory.sure_room_bytes) and sizing.safe(
                whole, memory, facts.beside_pins
            )
            return sizing.fits(whole, memory, self.valves.scaling_start) and (placed or not whole)

        return options | {"num_ctx": choose_context(ladder(profile.trained_context), required, largest, fits_wholly)}
