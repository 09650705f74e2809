"""A card, an Ollama and a clock in memory. It plays events through `step`, and does what the effects say."""

from dataclasses import dataclass, replace
from functools import cache

from bench.accuracy import profile_of
from gpu_scaler.core.errors import Failure, Symptom
from gpu_scaler.core.memory.cards import Card
from gpu_scaler.core.memory.model import Description, Model, Resident
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.ledger import Hold, HoldKind, Ledger, Placement, ServerState
from gpu_scaler.core.state.observation import Observation, Request, Survey
from gpu_scaler.core.state.view import MachineView, ModelView
from gpu_scaler.core.steps.events import (
    Claimed,
    Evict,
    Failed,
    Finished,
    FirstToken,
    Prepare,
    Prepared,
    Released,
    Requested,
    Wait,
)
from gpu_scaler.core.steps.measure import measure, probed_load
from gpu_scaler.core.steps.records import Action, Decided, Decision, Followed, Taught
from gpu_scaler.core.steps.step import step
from rig.card import GIB, MIB
from vram_estimator import Settings
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

NAME, TWIN, SERVER = "model:latest", "twin:latest", "http://ollama:11434"


@dataclass(frozen=True)
class Step:
    """An outcome, as tests look at it."""

    # A request that joins another's load is not decided on, and keeps that placement.
    decision: Decision | None
    placement: Placement | None
    preparation: Prepare | None
    waits: bool
    follows_another: bool


def _first(kind, values):
    return next((value for value in values if isinstance(value, kind)), None)


@cache
def _scheduler(shape, version, context, slots):
    settings = Settings(context=context, parallel=slots, ollama_version=version, blas=False, under_ollama=True)
    return Scheduler(Pricing(profile_of(shape), settings))


class World:
    def __init__(self, shape="llama-8b", total=8 * GIB, version="0.24.0", driver=300 * MIB, **valves):
        self.model = Model("digest", version, Description(profile_of(shape), files="digest"))
        self._shape, self._version = shape, version
        self.valves, self.ledger = AdminValves(**valves), Ledger(servers={SERVER: ServerState()})
        self.total, self.driver, self.other, self.now = total, driver, 0, 1000.0
        self.sighted, self.spills, self.neighbours = True, False, []
        self.is_the_ram, self.lag_seconds = False, 0
        self.layers = self.num_gpu = None
        self.expires_at = 0
        self.loads, self.hidden_cards, self.survey, self.asked_to_leave = [], (), Survey(), frozenset()
        self.stale_free, self.listed, self.modelfiles = None, True, {}
        # Two ways for the estimate to be off: slots that the valves do not tell, and what a load really takes over it.
        self.context, self.slots, self.excess = 8192, 1, 0.0

    @property
    def scheduler(self):
        return _scheduler(self._shape, self._version, self.context, self.slots)

    @property
    def pricing(self):
        return self.scheduler.pricing

    @property
    def server(self):
        return self.ledger.servers[SERVER]

    def keep_busy(self, seconds):
        """Another request is using the model."""
        use = Hold(kind=HoldKind.USE, since=self.now, until=self.now + seconds, place=SERVER, model=NAME)
        self.ledger.holds["busy"] = use

    def claim(self, owner, size_bytes, **details):
        self.play(Claimed(self.request(owner, model=""), HoldKind.ORDER, size_bytes, owner, **details))

    @property
    def state(self):
        return self.server.models[NAME]

    def needs(self, layers):
        return int(self.pricing.estimate(layers).gpu_bytes * (1 + self.excess)) + self.driver if layers else 0

    @property
    def spare(self):
        """Below 0 when a load does not fit."""
        return self.total - self.other - self.needs(self.layers) - sum(n.vram_bytes for n in self.neighbours)

    @property
    def free(self):
        return max(0, self.spare)

    @property
    def _free_as_seen(self):
        """On Windows, Ollama from 0.30 on knows only of its own models."""
        is_blind = self.spills and self.model.engine.fits_itself
        return self.total - sum(row.vram_bytes for row in self.neighbours) if is_blind else self.free

    def fill(self, leave=0):
        self.other += self.free - leave

    def wait(self, seconds):
        """The watcher has seen the card as it is from the start."""
        MachineView(self.ledger, self.observation(), self.request(), self.now).note_reading()
        self.now += seconds

    def _card(self):
        free = self.stale_free or self.free
        return Card("gpu", "0", "GPU", self.total, free, self.spills, self.spills, self.is_the_ram)

    def _resident(self):
        sizes = self.scheduler.reported(self.layers)
        return Resident(NAME, "digest", *sizes, self.context, self.expires_at, twins=frozenset({NAME, TWIN}))

    def observation(self, model=NAME):
        described = self.model
        if options := self.modelfiles.get(model):
            described = replace(self.model, description=replace(self.model.description, options=options))
        seen = Observation(at=self.now, model=described, survey=self.survey, lag_seconds=self.lag_seconds)
        if not self.listed:
            return seen
        rows = self.neighbours + ([] if self.layers is None else [self._resident()])
        seen = replace(seen, listings={SERVER: rows}, asked_to_leave=self.asked_to_leave)
        if not self.sighted:
            return replace(seen, vram_bytes=self.valves.typed.vram_bytes)
        return replace(seen, reading=(self._card(), *self.hidden_cards))

    def request(self, request="r", conversation="c", model=NAME, **ask):
        ask = {"options": {"num_ctx": 8192}} | ask
        return Request(id=request, server=SERVER, model=model, valves=self.valves, conversation=conversation, **ask)

    def view(self, **ask):
        request = self.request(**ask)
        return ModelView(self.ledger.model_copy(deep=True), self.observation(request.model), request, self.now)

    def play(self, event):
        return step(self.ledger, self.observation(event.request.model), event, self.now)

    def unload(self, occupant):
        self.neighbours = [row for row in self.neighbours if row.name != occupant.model]
        self.layers = None if occupant.model == NAME else self.layers
        self.asked_to_leave |= {occupant.key}

    def _decide(self, event):
        while evict := _first(Evict, (outcome := self.play(event)).effects):
            self.unload(evict.occupant)
        self.asked_to_leave = frozenset()
        decided, placement = _first(Decided, outcome.records), outcome.placement
        kept = Decision(Action.KEEP, placement.layers, placement.num_gpu) if placement else None
        waits, follows = bool(_first(Wait, outcome.effects)), bool(_first(Followed, outcome.records))
        return Step(decided.decision if decided else kept, placement, _first(Prepare, outcome.effects), waits, follows)

    def admit(self, waited=0, **ask):
        return self._decide(Requested(self.request(**ask), self.now - waited))

    def _load(self, num_gpu, context):
        if self.layers is None or num_gpu not in (None, self.num_gpu) or context != self.context:
            self.layers, self.context = None, context
            wanted = min(self.pricing.total_layers, 999 if num_gpu is None else num_gpu)
            while self.neighbours and not self.scheduler.spares_others(wanted, [self._free_as_seen]):
                self.neighbours = self.neighbours[1:]
            assert num_gpu is None or self.scheduler.obeys(num_gpu, [self.free], live=False), "Ollama would hang"
            count = self.scheduler.own_fit([self._free_as_seen]) if num_gpu is None else num_gpu
            self.layers, self.num_gpu = min(count, self.pricing.total_layers), num_gpu
            self.loads.append(num_gpu)

    def send(self, step, **ask):
        """Does what the step says, up to the load. Returns the placement that the request is sent under, if it is."""
        placement, fitted = step.placement, None
        if not placement:
            return None
        if step.preparation:
            self.layers = None
            if step.preparation.probes:
                self._load(None, placement.context)
                fitted = probed_load(self.view(**ask), placement)
            if not (placement := self.play(Prepared(self.request(**ask), placement, fitted)).placement):
                return None
        self._load(placement.num_gpu, placement.context)
        return placement

    def answer(self, placement, **ask):
        """The first token and the last. Returns the lesson, if there is one."""
        if placement.settled_at is None and self.listed:
            self.now += 0.01
            self.play(FirstToken(self.request(**ask), placement, measure(self.view(**ask), placement)))
        taught = _first(Taught, self.play(Finished(self.request(**ask), placement)).records)
        return taught and taught.lesson

    def give_up(self, request="r", **_):
        self.play(Released(self.request(request, model="")))

    def run(self, step, **ask):
        placement = self.send(step, **ask)
        return self.answer(placement, **ask) if placement else self.give_up(**ask)

    def chat(self, after=1, **ask):
        self.wait(after)
        self.run(step := self.admit(**ask), **ask)
        return step.decision

    def fail(self, placement, kind, retry=0, was_silent=False, **ask):
        """None if the filter gives up."""
        self.layers = self.layers if was_silent else None
        step = self._decide(
            Failed(
                self.request(**ask),
                placement,
                Failure(kind, "", symptom=Symptom.SILENCE if was_silent else Symptom.NONE),
                retry,
            )
        )
        return step if step.decision or step.waits else None
