"""The metrics of service/journal.py, for Prometheus. This stands in for what they use of OpenTelemetry's meter."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

# As OpenTelemetry's own exporter names them.
_SUFFIXES = {"By": "_bytes", "s": "_seconds"}


class _Instrument:
    def __init__(self, make: Callable[..., Any]) -> None:
        """Prometheus wants the names of the labels beforehand, and they are known only from the first use."""
        self._make, self._metric = make, None
        # Its own look-up is slow enough to show in a short request.
        self._known: dict[tuple[object, ...], Any] = {}

    def _series(self, labels: Mapping[str, object]) -> Any:
        if (key := tuple(labels.values())) not in self._known:
            self._metric = self._metric or self._make(labelnames=list(labels))
            texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in labels.items()}
            self._known[key] = self._metric.labels(**texts)
        return self._known[key]

    def set(self, value: float, labels: Mapping[str, object]) -> None:
        self._series(labels).set(value)

    def add(self, value: float, labels: Mapping[str, object]) -> None:
        self._series(labels).inc(value)

    def record(self, value: float, labels: Mapping[str, object]) -> None:
        self._series(labels).observe(value)


class PrometheusMeter:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        Gauge("gpu_scaler_up", "1 while gpu-scaler serve runs", registry=self._registry).set(1)

    def _instrument(self, kind: Callable[..., Any], name: str, unit: str, description: str) -> _Instrument:
        full_name = name.replace(".", "_") + _SUFFIXES.get(unit, "")
        return _Instrument(partial(kind, full_name, description, registry=self._registry))

    def create_gauge(self, *about: str) -> _Instrument:
        return self._instrument(Gauge, *about)

    def create_counter(self, *about: str) -> _Instrument:
        return self._instrument(Counter, *about)

    def create_histogram(self, *about: str, explicit_bucket_boundaries_advisory: Sequence[float]) -> _Instrument:
        return self._instrument(partial(Histogram, buckets=explicit_bucket_boundaries_advisory), *about)

    def page(self) -> bytes:
        return generate_latest(self._registry)
