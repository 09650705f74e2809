"""A card, an Ollama and a clock in memory, for driving the policy and its books with no I/O."""

from dataclasses import replace
from functools import cache

from bench.accuracy import profile_of
from gpu_scaler.domain.history import History
from gpu_scaler.domain.reading import Card
from gpu_scaler.domain.state import ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.ollama.catalog import Model
from gpu_scaler.ollama.client import Description, Resident
from gpu_scaler.policy.facts import Action
from gpu_scaler.transitions import admission as books
from gpu_scaler.transitions import measured_load as settling
from gpu_scaler.transitions.calibration import calibrate, recognise
from gpu_scaler.transitions.model_view import ModelView, Observation, Request
from rig.card import GIB, MIB
from vram_estimator import Settings
from vram_estimator.listing import Clues
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

NAME, TWIN = "model:latest", "twin:latest"


@cache
def _scheduler(shape, version, context, slots):
    settings = Settings(context=context, parallel=slots, ollama_version=version, blas=False, under_ollama=True)
    return Scheduler(Pricing(profile_of(shape), settings))


class World:
    def __init__(self, shape="llama-8b", total=8 * GIB, version="0.24.0", driver=300 * MIB, **valves):
        self.model = Model("digest", version, Description(profile_of(shape), files="digest"))
        self._shape, self._version = shape, version
        self.valves, self.server = AdminValves(**valves), ServerState()
        self.total, self.driver, self.other, self.now = total, driver, 0, 1000.0
        self.sighted, self.spills, self.neighbours = True, False, []
        self.layers = self.num_gpu = None
        self.loads, self.history, self.hidden_cards = [], History(), ()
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

    def fill(self, leave=0):
        self.other += self.free - leave

    def wait(self, seconds):
        self.now += seconds
        self.history.add(self.now, (self._card(),))

    def _card(self):
        return Card("gpu", "0", "GPU", self.total, self.stale_free or self.free, self.spills)

    def _resident(self):
        sizes = self.scheduler.reported(self.layers)
        return Resident(NAME, "digest", *sizes, self.context, twins=frozenset({NAME, TWIN}))

    def view(self, request="r", conversation="c", model=NAME, **ask):
        residents = self.neighbours + ([] if self.layers is None else [self._resident()])
        reading = (self._card(), *self.hidden_cards) if self.sighted else None
        described = replace(self.model.description, options=self.modelfiles.get(model, {}))
        facts = replace(self.model, description=described)
        observation = Observation(at=self.now, model=facts, residents=residents, reading=reading, history=self.history)
        observation = observation if reading else replace(observation, vram_bytes=self.valves.typed.vram_bytes)
        observation = observation if self.listed else Observation(at=self.now, model=facts, listed=False)
        asked = Request(id=request, model=model, conversation=conversation, **{"options": {"num_ctx": 8192}} | ask)
        return ModelView(self.valves, asked, observation, self.server, self.now)

    def _evicting(self, decide):
        while (step := decide()) and step.decision.action is Action.EVICT:
            self.neighbours = [row for row in self.neighbours if row.name != step.decision.model]
        return step

    def admit(self, **ask):
        return self._evicting(lambda: books.admit(self.view(**ask)))

    def _load(self, num_gpu, context):
        if self.layers is None or num_gpu not in (None, self.num_gpu) or context != self.context:
            self.layers, self.context = None, context
            wanted = min(self.pricing.total_layers, 999 if num_gpu is None else num_gpu)
            while self.neighbours and not self.scheduler.spares_others(wanted, [self.free]):
                self.neighbours = self.neighbours[1:]
            assert num_gpu is None or self.scheduler.obeys(num_gpu, [self.free], live=False), "Ollama would hang"
            count = self.scheduler.own_fit([self.free]) if num_gpu is None else num_gpu
            self.layers, self.num_gpu = min(count, self.pricing.total_layers), num_gpu
            self.loads.append(num_gpu)

    def send(self, step, **ask):
        """Does what the step says, up to the load. Returns the placement that the request is sent under."""
        placement, fitted = step.placement, None
        if step.decision.action in (Action.REFIT, Action.PROBE):
            self.layers = None
            if step.decision.action is Action.PROBE:
                self._load(None, placement.context)
                pricing = self.view(**ask).sizing(placement.options).pricing
                fitted = recognise(pricing, self._resident(), Clues(own_fit=True)) if self.listed else None
            placement = books.prepared(self.view(**ask), placement, fitted)
        self._load(placement.num_gpu, placement.context)
        return placement

    def answer(self, placement, has_failed=False, **ask):
        """The first token and the last. Returns the lesson, if there is one."""
        if placement.settled_at is None and self.listed:
            self.now += 0.01
            view = self.view(**ask)
            taken, sizing = settling.taken_bytes(view, placement), view.sizing(placement.options)
            clues = placement.num_gpu, taken, placement.layers, placement.held_batch is not None
            learned = calibrate(sizing.pricing, self._resident(), *clues)
            settling.settle(view, placement, *learned, "")
        books.check_out(self.server, NAME, ask.get("request", "r"), self.now)
        return books.prove(self.server, NAME, placement.epoch, ask.get("conversation", "c"), has_failed, self.now)

    def give_up(self, **ask):
        books.check_out(self.server, NAME, ask.get("request", "r"), self.now)

    def run(self, step, has_failed=False, **ask):
        return self.answer(self.send(step, **ask), has_failed, **ask)

    def chat(self, after=1, **ask):
        self.wait(after)
        self.run(step := self.admit(**ask), **ask)
        return step.decision

    def fail(self, placement, kind, retry=0, **ask):
        self.layers = None
        return self._evicting(lambda: books.recover(self.view(**ask), placement.model_copy(), kind, retry))
