"""The ledger and one look at the machine, read together: for the whole machine, and for one request's model."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property

from gpu_scaler.core.memory.cards import Reading, spread
from gpu_scaler.core.memory.model import DRIVER_CONTEXT_BYTES, Resident, RunnerOptions, Sizing
from gpu_scaler.core.memory.series import extended, left_since
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import (
    LEASE_SECONDS,
    LOADING,
    OF_A_PROGRAM,
    OF_A_REQUEST,
    add_hold,
    holds_of,
    unmet_bytes,
)
from gpu_scaler.core.state.ledger import (
    Demand,
    Hold,
    HoldKind,
    Ledger,
    Lesson,
    ModelState,
    Placement,
    ServerState,
    TenantState,
)
from gpu_scaler.core.state.observation import Leeway, Observation, Occupant, Request
from vram_estimator.settings import Settings
from vram_estimator.units import GIB, MIB

_OVERSTAY_SECONDS = 5
# (least VRAM, Ollama's default context)
_DEFAULT_CONTEXTS = ((47 * GIB, 262144), (23 * GIB, 32768), (0, 4096))
# A tenant that holds less has nothing loaded.
LEAST_TENANT_BYTES = 256 * MIB
LESSON_SECONDS = 2 * 3600


def next_to_leave(occupants: Sequence[Occupant], short_bytes: int, valves: AdminValves) -> Occupant | None:
    """Of those that are idle: the least recently used that would make the room alone, or else the largest.

    With another model loaded, Ollama 0.30 and later unload nothing else for 5 s, so the first choice has to count.
    """
    holding = (each for each in occupants if each.most_bytes or not each.row)
    idle = [each for each in holding if not each.is_busy and (valves.unload_idle_models or not each.model)]
    movable = [each for each in idle if not each.is_pinned] or idle
    if enough := [each for each in movable if each.least_bytes >= short_bytes]:
        return min(enough, key=lambda each: each.used_at)
    return max(movable, key=lambda each: each.least_bytes, default=None)


class MachineView:
    def __init__(self, ledger: Ledger, observation: Observation, request: Request, now: float) -> None:
        self.ledger, self.observation, self.request, self.now = ledger, observation, request, now
        for key in {request.server, *observation.listings} - ledger.servers.keys():
            ledger.servers[key] = ServerState()
        self.valves, self.server = request.valves, ledger.servers[request.server]

    @property
    def is_listed(self) -> bool:
        """Whether /api/ps of the request's own server answered."""
        return self.request.server in self.observation.listings

    @property
    def residents(self) -> Sequence[Resident]:
        return self.observation.listings.get(self.request.server, ())

    @property
    def free_bytes(self) -> int:
        return sum(card.free_bytes for card in self.observation.reading or ())

    def models(self) -> list[Occupant]:
        """Those of every Ollama here."""
        return [self._model(server, row) for server, rows in self.observation.listings.items() for row in rows]

    def _model(self, server_key: str, row: Resident) -> Occupant:
        server = self.ledger.servers[server_key]
        state, known = server.state_of(row), server.placement_of(row)
        held_bytes = known.held_bytes if known else ()
        least_bytes = sum(held_bytes) or row.vram_bytes * 2 // 3
        is_exact = known is not None and known.room_measured
        # Other clients use models too, and the keep-alive dates their last request.
        used_by_others_at = row.expires_at - server.usual_keep_seconds
        # Only a request that is still running keeps a model past its time.
        overstays = 0 < row.expires_at < self.now - _OVERSTAY_SECONDS
        keys = [key for key, other in server.models.items() if other is state]
        return Occupant(
            tenant=server_key,
            model=row.name,
            label=row.name,
            least_bytes=least_bytes,
            most_bytes=max(least_bytes, 0 if is_exact or not row.vram_bytes else row.vram_bytes + DRIVER_CONTEXT_BYTES),
            held_bytes=held_bytes if len(held_bytes) == len(self.observation.reading or ()) else (),
            is_busy=overstays or self._is_busy(server_key, row.name, *keys),
            persons_seconds=max(self.observation.persons_seconds.get((server_key, name), 0) for name in row.names),
            is_pinned=not row.names.isdisjoint(self.valves.pins),
            used_at=max(state.used_at, used_by_others_at if used_by_others_at <= self.now else 0),
            row=row,
        )

    def placement_of(self, model: Occupant) -> Placement | None:
        return self.ledger.servers[model.tenant].placement_of(model.row) if model.row else None

    def _is_busy(self, tenant: str, *names: str) -> bool:
        holds = holds_of(self.ledger, HoldKind.JOB, *OF_A_REQUEST).values()
        has_stayed = f"{tenant} {names[0]}" in self.observation.asked_to_leave
        return has_stayed or any(hold.place == tenant and hold.model in names for hold in holds)

    def is_stubborn(self, occupant: Occupant) -> bool:
        """It was asked to let go, and has not. Only Ollama does that later by itself."""
        return not occupant.row and occupant.key in self.observation.asked_to_leave

    def is_in_use(self, model: Occupant) -> bool:
        """Whether a conversation that is still active may want it."""
        return model.is_busy or model.used_at > self.now - self.valves.conversation_idle_seconds

    def tenant_state(self, key: str) -> TenantState:
        """Format 1 knew of one image generator, and not its address."""
        known = self.ledger.tenants
        return known.get(key) or (known.get("") if key.endswith(" ") else None) or TenantState()

    def other_tenants(self) -> list[Occupant]:
        """Those of the survey that may hold memory, with what the ledger knows of them."""
        surveyed = self.observation.survey.occupants if self.observation.survey else ()
        return [self._completed(occupant) for occupant in surveyed if self._may_hold_memory(occupant)]

    def _completed(self, occupant: Occupant) -> Occupant:
        state = self.tenant_state(occupant.key)
        size_bytes = max(occupant.least_bytes, state.kept_bytes)
        is_busy = occupant.is_busy or self._is_busy(occupant.tenant, occupant.model)
        return replace(occupant, least_bytes=size_bytes, is_busy=is_busy, used_at=state.used_at)

    def _may_hold_memory(self, occupant: Occupant) -> bool:
        """One that has let go is empty until it runs a job. A job may leave no mark, so the cards count too."""
        state = self.tenant_state(occupant.key)
        if occupant.model or not state.emptied_at or occupant.mark != state.emptied_mark:
            return True
        return self.left_as_far_as_seen() <= state.emptied_left_bytes - LEAST_TENANT_BYTES

    def shares_bytes(self, models: Sequence[Occupant]) -> tuple[int, ...]:
        """What these hold of each card, at most."""
        used = [card.total_bytes - card.free_bytes for card in self.observation.reading or ()]
        shares = [spread(model.most_bytes, model.held_bytes if any(model.held_bytes) else used) for model in models]
        return tuple(sum(share[card] for share in shares) for card in range(len(used)))

    def left_bytes(self) -> tuple[int, ...]:
        """What other programs leave of each card: what is free, or held by Ollama's models."""
        cards = zip(self.observation.reading or (), self.shares_bytes(self.models()), strict=True)
        return tuple(min(card.total_bytes, card.free_bytes + share) for card, share in cards)

    @property
    def others_bytes(self) -> int:
        """What other programs hold of all cards."""
        return sum(card.total_bytes for card in self.observation.reading or ()) - sum(self.left_bytes())

    def left_as_far_as_seen(self) -> int:
        """On all cards. With no sensor it goes by a tenant's view of its card, and is 0 if there is none."""
        survey = self.observation.survey
        if self.observation.reading or not (survey and survey.card):
            return sum(self.left_bytes())
        return survey.card.free_bytes + sum(model.most_bytes for model in self.models())

    def most_left_lately(self, seconds: float) -> int:
        known = (self.ledger.series.get(card.id) for card in self.observation.reading or ())
        return sum(max(left_since(series, self.now - seconds)) for series in known if series)

    def free_through(self, start: float) -> tuple[int, ...] | None:
        """What would be free on each card with other programs at their peak since then. None if that was not seen."""
        reading, free_bytes = self.observation.reading or (), []
        for card, left in zip(reading, self.left_bytes(), strict=True):
            if not (series := self.ledger.series.get(card.id)) or series[0][0] > start:
                return None
            free_bytes.append(max(0, card.free_bytes - max(0, left - min(left_since(series, start)))))
        return tuple(free_bytes) or None

    def unmet_bytes(self, holds: Collection[Hold]) -> int:
        return unmet_bytes(holds, sum(self.left_bytes()) if holds and self.observation.reading else None)

    def sharing_programs(self) -> dict[str, Hold]:
        """The holds of the orders and jobs that have memory set aside."""
        return {owner: hold for owner, hold in holds_of(self.ledger, *OF_A_PROGRAM).items() if hold.size_bytes}

    def waiting_programs(self) -> dict[str, Hold]:
        """Those of `sharing_programs`, unless they have been taken up."""
        holds = self.sharing_programs()
        return holds if self.unmet_bytes(holds.values()) else {}

    def has_been_vacated_since(self, placement: Placement) -> bool:
        """Whether a program that held memory is known to have ended since this was decided."""
        return placement.made_at <= self.ledger.vacated_at

    @property
    def short_of_holds_bytes(self) -> int:
        return max(0, self.unmet_bytes(self.waiting_programs().values()) - self.free_bytes)

    @property
    def is_loading(self) -> bool:
        return any(hold.size_bytes for hold in holds_of(self.ledger, *LOADING).values())

    @property
    def has_caught_a_load(self) -> bool:
        """Ollama lists a model only once it has loaded, and until then its memory would pass for another program's."""
        at, states = self.observation.at, (s for server in self.ledger.servers.values() for s in server.models.values())
        has_ended_since = any(s.placement.made_at <= at < (s.placement.settled_at or 0) for s in states if s.placement)
        is_under_way = any(hold.size_bytes and hold.since <= at for hold in holds_of(self.ledger, *LOADING).values())
        return has_ended_since or is_under_way

    def note_reading(self) -> None:
        if (reading := self.observation.reading) and not self.has_caught_a_load:
            cards, at, known = zip(reading, self.left_bytes(), strict=True), self.observation.at, self.ledger.series
            self.ledger.series = {card.id: extended(known.get(card.id, ()), at, left) for card, left in cards}


class Phase(Enum):
    """Where a model stands. This is not stored: it follows from the placement, the holds and /api/ps."""

    ABSENT = auto()
    # Another request is unloading the model or probing for its new placement.
    PREPARING = auto()
    # Another request has been sent under a new placement, and has not had its first token.
    LOADING = auto()
    SERVING = auto()
    # Every retry failed. The next request starts afresh.
    BROKEN = auto()


def _key_of(server: ServerState, name: str, files: str) -> str:
    known = (key for key, state in server.models.items() if (state.digest == files if files else name in state.names))
    return next(known, name)


class ModelView(MachineView):
    def __init__(self, ledger: Ledger, observation: Observation, request: Request, now: float) -> None:
        super().__init__(ledger, observation, request, now)
        self.description = observation.model.description
        self.key = _key_of(self.server, request.model, self.description.files)
        self.state = self.server.models.get(self.key) or self.server.models.setdefault(self.key, ModelState())
        self.resident = observation.row_of(request.server, request.model)

    def fellow_holds(self) -> list[Hold]:
        """Those of the other requests for this model."""
        holds = holds_of(self.ledger, *OF_A_REQUEST)
        others = (hold for owner, hold in holds.items() if owner != self.request.id)
        return [hold for hold in others if (hold.place, hold.model) == (self.request.server, self.key)]

    def learn_from(self, placement: Placement) -> Lesson | None:
        """For a placement that has worked after a failure."""
        if not (placement.teaches and placement.room_bytes and placement.held_bytes):
            return None
        return self.note_lesson(placement, sum(placement.room_bytes) - sum(placement.held_bytes))

    def note_lesson(self, placement: Placement, free_bytes: int) -> Lesson:
        lesson = Lesson(
            layers=placement.layers,
            free_bytes=free_bytes,
            context=placement.context,
            digest=self.state.digest,
            learned_at=self.now,
        )
        self.state.demands.setdefault(self.request.conversation, Demand(seen_at=self.now)).lesson = lesson
        return lesson

    def hold(self, kind: HoldKind, size_bytes: int = 0, left_bytes: int = 0) -> None:
        add_hold(
            self.ledger,
            self.request.id,
            Hold(
                kind=kind,
                since=self.now,
                until=self.now + LEASE_SECONDS,
                place=self.request.server,
                model=self.key,
                size_bytes=size_bytes,
                left_bytes=left_bytes,
            ),
        )

    def other_loads(self) -> list[Hold]:
        """One hold for each other model that is loading and not listed yet. Another server's needs a reading."""

        def is_under_way(hold: Hold) -> bool:
            state = self.ledger.servers.get(hold.place, ServerState()).models.get(hold.model) or ModelState()
            has_arrived = any(self.observation.row_of(hold.place, name) for name in (hold.model, *state.names))
            is_in_sight = hold.place == self.request.server or self.observation.reading is not None
            return bool(hold.size_bytes) and is_in_sight and not has_arrived and state is not self.state

        return list(
            {(h.place, h.model): h for h in holds_of(self.ledger, *LOADING).values() if is_under_way(h)}.values()
        )

    @property
    def phase(self) -> Phase:
        """As this request finds it, which has nothing to wait for in what it is doing itself."""
        placement, kinds = self.state.placement, {hold.kind for hold in self.fellow_holds()}
        if placement and HoldKind.PREPARE in kinds:
            return Phase.PREPARING
        if placement and placement.broken:
            # After a crash, /api/ps still lists the dead model.
            was_loaded_since = self.resident and self.resident.vram_bytes != placement.reported_vram_bytes
            return Phase.SERVING if was_loaded_since else Phase.BROKEN
        if placement and placement.settled_at is None and HoldKind.LOAD in kinds:
            return Phase.LOADING
        return Phase.SERVING if self.resident else Phase.ABSENT

    @property
    def running(self) -> Placement | None:
        """The stored placement, if that is what Ollama lists."""
        placement = self.state.placement
        return placement if placement and placement.is_listed_as(self.resident) else None

    @property
    def asked_options(self) -> RunnerOptions:
        return self.request.options_under(self.description)

    @property
    def asked_context(self) -> int:
        profile, context = self.description.profile, self.context_of(self.asked_options)
        return min(context, profile.trained_context or context) if profile else context

    @property
    def is_asked_context_known(self) -> bool:
        """Ollama's default is only a guess until a load has shown it."""
        return "num_ctx" in self.asked_options or bool(self.state.default_context or self.valves.typed.default_context)

    @property
    def may_grow(self) -> bool:
        """Whether the context follows the prompt, for as long as that costs no layer."""
        request, model = self.request, self.observation.model
        is_left_open = "num_ctx" not in self.asked_options and request.leeway is not Leeway.NONE and not request.rung
        return is_left_open and self.description.profile is not None and not model.embeds

    @property
    def has_a_costly_context(self) -> bool:
        return abs(self.now - self.state.costly_at) < LESSON_SECONDS and self.state.costly_context > 0

    def has_cost_layers(self, context: int) -> bool:
        """Whether one as long did so lately, against the estimate."""
        return self.has_a_costly_context and context >= self.state.costly_context

    @property
    def ceiling(self) -> int | None:
        return self.request.ceiling_under(self.description)

    @property
    def itself(self) -> Occupant | None:
        return self._model(self.request.server, self.resident) if self.resident else None

    @property
    def was_asked_to_leave(self) -> bool:
        """By this very request."""
        names = {*self.state.names, *(self.resident.names if self.resident else ())}
        return any(f"{self.request.server} {name}" in self.observation.asked_to_leave for name in names)

    def other_models(self) -> list[Occupant]:
        """Those of another Ollama are known to share the cards only if there is a reading."""
        is_read, own = self.observation.reading is not None, self.request.server
        listings = ((server, rows) for server, rows in self.observation.listings.items() if is_read or server == own)
        return [self._model(server, row) for server, rows in listings for row in rows if row is not self.resident]

    def neighbours(self) -> list[Occupant]:
        """The other models of its own Ollama, which that can evict by itself."""
        return [model for model in self.other_models() if model.tenant == self.request.server]

    @property
    def neighbour_bytes(self) -> int:
        return sum(model.most_bytes for model in self.other_models())

    @property
    def most_room_of_others(self) -> int:
        """The most free memory that the loads of the server's other models show Ollama to have found."""
        others = (state for state in self.server.models.values() if state is not self.state)
        return max((state.most_room_bytes for state in others), default=0)

    def latest_placement(self) -> Placement | None:
        """Of the last load on this server that is known here."""
        placements = (state.placement for state in self.server.models.values() if state.placement)
        return max(placements, key=lambda each: each.settled_at or 0, default=None)

    def left_beside(self, own_bytes: Sequence[int]) -> tuple[int, ...]:
        """What other programs leave of each card, if this model holds that much."""
        cards = zip(self.observation.reading or (), own_bytes, self.shares_bytes(self.other_models()), strict=True)
        return tuple(min(card.total_bytes, card.free_bytes + own + share) for card, own, share in cards)

    @property
    def reading(self) -> Reading | None:
        """A card that Ollama was seen to pass over counts as having no room."""
        reading, used = self.observation.reading, self.state.cards_used
        if not reading or all(used.values()):
            return reading
        return tuple(
            card if used.get(card.id, True) else replace(card, total_bytes=1, free_bytes=0) for card in reading
        )

    def in_force(self, placement: Placement) -> Placement | None:
        """The stored copy of a placement, unless another has replaced it."""
        stored = self.state.placement
        return stored if stored and stored.epoch == placement.epoch else None

    def context_of(self, options: RunnerOptions) -> int:
        given = options.get("num_ctx")
        if given and given > 0:
            return min(given, 1 << 24)
        return self.state.default_context or self._likely_default_context

    @cached_property
    def _likely_default_context(self) -> int:
        if stated := self.valves.typed.default_context:
            return stated
        vram = sum(card.total_bytes for card in self.reading or ()) or self.observation.vram_bytes
        usual = next(context for least, context in _DEFAULT_CONTEXTS if vram >= least)
        # The default is the server's, but a model may have been given less, for lack of training or of memory.
        return max([usual, *self._default_contexts_of_others()])

    def _default_contexts_of_others(self) -> Iterator[int]:
        yield from (state.default_context for state in self.server.models.values())
        # A model is listed before its first token has been seen.
        for row in self.residents:
            placement = self.server.state_of(row).placement
            if placement and placement.settled_at is None and "num_ctx" not in placement.options:
                yield row.context

    def reuses(self, placement: Placement, options: RunnerOptions) -> bool:
        """Whether a request with these options needs no reload. Naming the default context is like naming none."""

        def spelled_out(given: RunnerOptions) -> RunnerOptions:
            return given | {"num_ctx": self.context_of(given)}

        return spelled_out(placement.options) == spelled_out(options)

    def sizing(self, options: RunnerOptions) -> Sizing | None:
        """None if the model's header cannot be read. What was learned from loads overrules the valves."""
        model, valves, learned = self.observation.model, self.valves, self.state.calibration
        if not self.description.profile:
            return None
        stated_flash = {"on": True, "off": False}.get(valves.flash_attention)
        settings = Settings(
            context=self.context_of(options),
            batch=min(1 << 20, max(0, options.get("num_batch", 0))) or None,
            parallel=learned.parallel if learned else valves.parallel_slots,
            flash_attention=learned.flash_attention if learned else stated_flash,
            kv_cache_type=learned.kv_cache_type if learned else valves.kv_cache_type,
            cpu_expert_blocks=learned.cpu_expert_blocks if learned else 0,
            ollama_version=model.ollama_version,
            predicted_tokens=options.get("draft_num_predict", 0),
            under_ollama=True,
            main_gpu=options["main_gpu"] if options.get("main_gpu", -1) >= 0 else None,
            draft_bytes=self.draft_bytes(options),
        )
        return model.sizing(settings, learned.overhead_bytes if learned else None, self._reserve_bytes())

    def draft_bytes(self, options: RunnerOptions) -> int:
        """Of a draft model in a file of its own. /api/ps lists that in place of the model, and nothing else tells."""
        profile = self.description.profile
        if not (profile and profile.has_unseen_draft) or options.get("draft_num_predict") == 0:
            return 0
        last = self.state.placement
        is_loaded_without_it = last is not None and last.options.get("draft_num_predict") == 0
        listed_bytes = self.resident.vram_bytes if self.resident and not is_loaded_without_it else 0
        return listed_bytes or self.state.draft_bytes

    def _reserve_bytes(self) -> int | None:
        typed = self.valves.typed
        stated = typed.fit_target_bytes if self.observation.model.engine.fits_itself else typed.gpu_overhead_bytes
        return self.state.reserve_bytes if stated is None else stated
