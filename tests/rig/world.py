"""A card, an Ollama and a clock in memory, for driving the policy and its books with no I/O."""

from dataclasses import replace

from bench.accuracy import profile_of
from gpu_scaler import books, settling
from gpu_scaler.calibration import calibrate
from gpu_scaler.catalog import Model
from gpu_scaler.ollama import Description, Resident
from gpu_scaler.scene import Action
from gpu_scaler.sensors.history import History
from gpu_scaler.sensors.reading import Card
from gpu_scaler.situation import Ask, Sight, Situation
from gpu_scaler.state import ServerState
from gpu_scaler.valves import AdminValves
from rig.card import GIB, MIB
from vram_estimator import Settings
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler

NAME, TWIN = "model:latest", "twin:latest"


class World:
    def __init__(self, shape="llama-8b", total=8 * GIB, version="0.24.0", driver=300 * MIB, **valves):
        self.model = Model("digest", version, Description(profile_of(shape), files="digest"))
        self.pricing = Pricing(
            profile_of(shape), Settings(context=8192, ollama_version=version, blas=False, under_ollama=True)
        )
        self.scheduler = Scheduler(self.pricing)
        self.valves, self.server = AdminValves(**valves), ServerState()
        self.total, self.driver, self.other, self.now = total, driver, 0, 1000.0
        self.sighted, self.spills, self.neighbours = True, False, []
        self.layers = self.num_gpu = None
        self.loads, self.history, self.hidden_cards = [], History(), ()
        self.stale_free, self.listed, self.modelfiles = None, True, {}

    @property
    def state(self):
        return self.server.models[NAME]

    def needs(self, layers):
        return self.pricing.estimate(layers).gpu_bytes + self.driver if layers else 0

    @property
    def free(self):
        return max(0, self.total - self.other - self.needs(self.layers) - sum(n.vram_bytes for n in self.neighbours))

    def fill(self, leave=0):
        self.other += self.free - leave

    def wait(self, seconds):
        self.now += seconds
        self.history.add(self.now, (self._card(),))

    def _card(self):
        return Card("gpu", "0", "GPU", self.total, self.stale_free or self.free, self.spills)

    def _resident(self):
        return Resident(NAME, "digest", *self.scheduler.reported(self.layers), 8192, twins=frozenset({NAME, TWIN}))

    def situation(self, request="r", conversation="c", model=NAME, **ask):
        residents = self.neighbours + ([] if self.layers is None else [self._resident()])
        reading = (self._card(), *self.hidden_cards) if self.sighted else None
        described = replace(self.model.description, options=self.modelfiles.get(model, {}))
        facts = replace(self.model, description=described)
        sight = Sight(at=self.now, model=facts, residents=residents, reading=reading, history=self.history)
        sight = sight if self.listed else Sight(at=self.now, model=facts, listed=False)
        asked = Ask(id=request, model=model, conversation=conversation, **{"options": {"num_ctx": 8192}} | ask)
        return Situation(self.valves, asked, sight, self.server, self.now)

    def admit(self, **ask):
        while (step := books.admit(self.situation(**ask))).decision.action is Action.EVICT:
            self.neighbours = [row for row in self.neighbours if row.name != step.decision.model]
        return step

    def _load(self, num_gpu):
        if self.layers is None or num_gpu not in (None, self.num_gpu):
            self.layers = None
            assert num_gpu is None or self.scheduler.obeys(num_gpu, [self.free], live=False), "Ollama would hang"
            count = self.scheduler.own_fit([self.free]) if num_gpu is None else num_gpu
            self.layers, self.num_gpu = min(count, self.pricing.total_layers), num_gpu
            self.loads.append(num_gpu)

    def run(self, step, **ask):
        placement = step.placement
        if step.decision.action in (Action.REFIT, Action.PROBE):
            self.layers, placement.prepared_by = None, ""
        if step.decision.action is Action.PROBE:
            self._load(None)
            placement.num_gpu = placement.layers if self.layers > placement.layers else None
        self._load(placement.num_gpu)
        if placement.settled_at is None and self.listed:
            self.now += 0.01
            situation = self.situation(**ask)
            taken = settling.taken_bytes(situation, placement)
            settling.settle(
                situation, placement, *calibrate(self.pricing, self._resident(), placement.num_gpu, taken), ""
            )
        books.check_out(self.server, NAME, ask.get("request", "r"), self.now)

    def chat(self, after=1, **ask):
        self.wait(after)
        self.run(step := self.admit(**ask), **ask)
        return step.decision

    def fail(self, placement, kind, retry=0, **ask):
        self.layers = None
        return books.recover(self.situation(**ask), placement.model_copy(), kind, retry)
