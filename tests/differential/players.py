"""Plays a trace to the Ollama in memory, with no filter and with the filter's core."""

from dataclasses import dataclass
from functools import cache
from unittest.mock import patch

from bench.accuracy import profile_of
from differential.ollama import HangError, OllamaInMemory
from differential.traces import Accident
from gpu_scaler.domain.effects import Evict, Prepare, Wait
from gpu_scaler.domain.events import Failed, Finished, FirstToken, Prepared, Released, Requested, Watched
from gpu_scaler.domain.history import History
from gpu_scaler.domain.model import Description, Model
from gpu_scaler.domain.observation import Observation
from gpu_scaler.domain.ollama_errors import UpstreamError, failure_from
from gpu_scaler.domain.reading import Card
from gpu_scaler.domain.records import GaveUp, Taught
from gpu_scaler.domain.request import Request
from gpu_scaler.domain.state import ServerState
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.transitions import calibration
from gpu_scaler.transitions.measurement import measure, probed_load
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.step import step
from vram_estimator import listing
from vram_estimator.listing import Load
from vram_estimator.pricing import Pricing


@dataclass(frozen=True)
class Turn:
    """How one message went."""

    is_whole: bool
    layers: int
    # What the card holds of the model, which tells more than the layers where experts are in RAM.
    gpu_bytes: int
    loads: int
    evictions: int
    failures: int
    # The filter reloaded a model that was running, or unloaded one for a request that would have worked as it came.
    was_moved: bool


class NoFilter:
    def __init__(self, trace):
        self.trace, self.ollama = trace, OllamaInMemory(trace)
        self._unloaded_a_model = False

    def _generate(self, model, accident):
        self.ollama.compute(model, is_card_full=accident is Accident.BURST)
        if accident is Accident.DROPPED_CONNECTION:
            self.ollama.failures += 1
            raise UpstreamError(failure_from("Ollama: connection reset"))

    def _answer(self, message):
        self.ollama.load(message.model, message.model.num_gpu)
        self._generate(message.model, message.accident)

    def _pass_time(self, message):
        self.ollama.wait(message.after_seconds)
        self.ollama.other_bytes = message.other_bytes

    def _turn(self, message):
        ollama, name = self.ollama, message.model.name
        ollama.loads = ollama.evictions = ollama.failures = 0
        self._unloaded_a_model = False
        self._pass_time(message)
        was_running = name in ollama.runners
        try:
            self._answer(message)
            loaded = ollama.runners[name].loaded
        except (UpstreamError, HangError):
            return Turn(False, 0, 0, ollama.loads, ollama.evictions, max(1, ollama.failures), False)
        was_moved = self._unloaded_a_model or (was_running and ollama.loads > 0)
        return Turn(True, loaded.layers, loaded.gpu_bytes, ollama.loads, ollama.evictions, ollama.failures, was_moved)

    def play(self):
        return [self._turn(message) for message in self.trace.messages]


@cache
def _model(name, shape, version):
    return Model(name, version, Description(profile_of(shape), files=name))


_pricings = {}


def _shared_pricing(profile, settings):
    if (key := (id(profile), settings)) not in _pricings:
        _pricings[key] = Pricing(profile, settings)
    return _pricings[key]


class WithFilter(NoFilter):
    """It does what the service does, on the trace's clock."""

    def play(self):
        # Most of the time would go into pricing the same few models again and again.
        with patch.object(calibration, "Pricing", _shared_pricing), patch.object(listing, "Pricing", _shared_pricing):
            return super().play()

    def __init__(self, trace, **valves):
        super().__init__(trace)
        self._valves, self._server, self._history = AdminValves(**valves), ServerState(), History()
        self._lessons = {}

    def _observation(self):
        trace, ollama, reading = self.trace, self.ollama, None
        if trace.has_sensor:
            reading = (Card("gpu", "0", "GPU", trace.total_bytes, ollama.free_bytes),)
            self._history.add(ollama.now, reading)
        model = _model(self._model.name, self._model.shape, trace.version)
        return Observation(
            at=ollama.now, model=model, residents=ollama.residents(), reading=reading, history=self._history
        )

    def _pass_time(self, message):
        """Other programs move in steady steps just before the message, which is what the keeper looks out for."""
        ollama, self._model, steps = self.ollama, message.model, 4
        before = ollama.other_bytes if self._server.models else message.other_bytes
        ollama.wait(message.after_seconds - 2)
        self._request, self._placement, free_lately = Request(id="keeper", model="", valves=self._valves), None, []
        for number in range(steps + 1):
            ollama.wait(0.5 if number else 0)
            ollama.other_bytes = before + (message.other_bytes - before) * number // steps
            if self.trace.has_sensor:
                free_lately.append((ollama.now, ollama.free_bytes))
                self._play(Watched(self._request, (tuple(free_lately),)))

    def _view(self):
        return ModelView(self._server.model_copy(deep=True), self._observation(), self._request, self.ollama.now)

    def _probe(self, effect):
        try:
            self.ollama.load(self._model, None, effect.placement.held_batch)
        except UpstreamError:
            if not effect.probe_may_fail:
                raise
            return Load(effect.placement.total_layers, 0)
        return probed_load(self._view(), effect.placement)

    def _perform(self, effect):
        match effect:
            case Wait():
                self.ollama.wait(0.1)
                return effect.then
            case Evict():
                self._unloaded_a_model |= not self.ollama.would_fail(self._model)
                self.ollama.evict(effect.model)
                return effect.then
            case Prepare():
                self.ollama.unload(self._model.name)
                return Prepared(self._request, effect.placement, self._probe(effect) if effect.probes else None)
        return None

    def _play(self, event):
        records = []
        while event:
            outcome = step(self._server, self._observation(), event, self.ollama.now)
            self._placement, event = outcome.placement or self._placement, None
            records += outcome.records
            for effect in outcome.effects:
                event = self._perform(effect) or event
        return records

    def _attempt(self, accident):
        self.ollama.load(self._model, self._placement.num_gpu, self._placement.held_batch)
        self.ollama.compute(self._model)
        if self._placement.settled_at is None:
            self._play(FirstToken(self._request, self._placement, measure(self._view(), self._placement)))
        self._generate(self._model, accident)

    def _request_for(self, message, has_failed):
        return Request(
            id="r",
            model=message.model.name,
            valves=self._valves,
            conversation=message.conversation,
            options={"num_ctx": message.model.context},
            ceiling=message.model.num_gpu,
            lesson=self._lessons.get((message.conversation, message.model)),
            has_failed=has_failed,
        )

    def _attempts(self, message):
        event, retry = Requested(self._request, self.ollama.now), 0
        while True:
            try:
                if any(isinstance(record, GaveUp) for record in self._play(event)):
                    return False
                self._attempt(Accident.NONE if retry else message.accident)
                return True
            except UpstreamError as error:
                self._request, failure = self._request_for(message, has_failed=True), error.failure
                event, retry = (
                    Failed(self._request, self._placement, failure.kind, retry, failure.in_transit),
                    retry + 1,
                )

    def _answer(self, message):
        self._model, self._request, self._placement = message.model, self._request_for(message, False), None
        try:
            if not self._attempts(message):
                raise UpstreamError(failure_from("given up"))
            for record in self._play(Finished(self._request, self._placement)):
                if isinstance(record, Taught):
                    self._lessons[message.conversation, message.model] = record.lesson
        finally:
            self._play(Released("r"))
