"""Metrics, through the OpenTelemetry meter provider that Open WebUI sets up. With none, they cost next to nothing."""

from typing import Any

from gpu_scaler.domain.journal import Snapshot
from gpu_scaler.domain.records import AttemptFailed, Record, Replied, Settled, Waited
from gpu_scaler.domain.state import Placement
from vram_estimator.units import MIB

_WAIT_BOUNDS_SECONDS = (0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 80)


class Metrics:
    def __init__(self, meter: Any) -> None:
        self._memory = meter.create_gauge("gpu_scaler.memory", "By", "A card's memory, by who holds it")
        self._layers = meter.create_gauge("gpu_scaler.layers", "{layer}", "A model's layers on the GPU")
        self._loads = meter.create_counter("gpu_scaler.loads", "{load}", "Loads of a model")
        self._retries = meter.create_counter("gpu_scaler.retries", "{retry}", "Failed attempts that were retried")
        self._saved = meter.create_counter("gpu_scaler.replies_saved", "{reply}", "Whole replies after a failure")
        self._wait = meter.create_histogram(
            "gpu_scaler.wait",
            "s",
            "From a request to its first words",
            explicit_bucket_boundaries_advisory=_WAIT_BOUNDS_SECONDS,
        )
        # By server and model, of those that are loaded.
        self._placements: dict[str, dict[str, Placement]] = {}

    def count(self, server: str, model: str, record: Record) -> None:
        about = {"server": server, "model": model}
        match record:
            case Settled():
                self._loads.add(1, about | {"cause": record.cause})
                self._placements.setdefault(server, {})[model] = record.placement
                self._layers.set(record.placement.layers, about)
            case AttemptFailed(is_retried=True):
                self._retries.add(1, about | {"failure": record.kind})
            case Replied(was_saved=True):
                self._saved.add(1, about)
            case Waited():
                self._wait.record(record.seconds, about | {"for_a_load": record.for_a_load})

    def show(self, server: str, snapshot: Snapshot) -> None:
        """A gauge is exported only if it has been set since the last export."""
        placements = self._placements.get(server, {})
        for model, placement in list(placements.items()):
            has_left = model not in snapshot.on_gpu and snapshot.at > (placement.settled_at or 0)
            self._layers.set(0 if has_left else placement.layers, {"server": server, "model": model})
            if has_left:
                del placements[model]
        for card in snapshot.cards:
            held_mib = {"models": sum(card.models_mib.values()), "generator": card.generator_mib}
            # With no reading, a card has no index, and nothing is known of the rest of it.
            if card.index:
                other_mib = card.unnamed_mib + sum(card.programs_mib.values())
                held_mib |= {"other": other_mib, "free": card.total_mib - card.used_mib}
            for holder, mib in held_mib.items():
                self._memory.set(mib * MIB, {"server": server, "card": card.index, "holder": holder})
