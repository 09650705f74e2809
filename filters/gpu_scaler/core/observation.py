"""One look at a server."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpu_scaler.core.cards import Reading
from gpu_scaler.core.history import History
from gpu_scaler.core.model import Model, Resident


@dataclass(frozen=True, kw_only=True)
class Observation:
    at: float
    # The model that was asked for.
    model: Model = field(default_factory=Model)
    residents: Sequence[Resident] = ()
    # False when /api/ps did not answer, or was not asked.
    listed: bool = True
    # Models that did not leave when this request asked them to, and so are answering another client.
    stayed: frozenset[str] = frozenset()
    reading: Reading | None = None
    history: History = field(default_factory=History)
    # With no reading: the card's size as the admin gave it.
    vram_bytes: int = 0

    def row_of(self, model: str) -> Resident | None:
        return next((row for row in self.residents if model in row.names), None)
