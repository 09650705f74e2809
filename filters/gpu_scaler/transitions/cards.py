"""A server's state and one look at it, with no model in mind."""

from dataclasses import dataclass

from gpu_scaler.core.observation import Observation
from gpu_scaler.core.state import Claim, ServerState
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.policy.facts import Neighbour
from gpu_scaler.transitions.claims import is_loading, purpose_of, unmet_bytes
from gpu_scaler.transitions.neighbours import as_neighbour, placement_of


@dataclass(frozen=True)
class Cards:
    server: ServerState
    observation: Observation
    valves: AdminValves
    now: float

    @property
    def holders(self) -> list[Neighbour]:
        rows = (row for row in self.observation.residents if row.vram_bytes)
        return [as_neighbour(self.server, self.observation, self.valves, self.now, row) for row in rows]

    @property
    def is_loading(self) -> bool:
        return is_loading(self.server)

    def may_hold(self, name: str, card: int) -> bool:
        """Whether that model has memory on the card with this place in the reading, as far as is known."""
        row = next(row for row in self.observation.residents if row.name == name)
        placement = placement_of(self.server, row)
        held_bytes = placement.held_bytes if placement else ()
        return card >= len(held_bytes) or len(held_bytes) == 1 or held_bytes[card] > 0

    @property
    def _outside_claims(self) -> list[Claim]:
        return [claim for claim in self.server.claims.values() if claim.purpose]

    @property
    def promised_bytes(self) -> int:
        """What the claims of other programs have still to take."""
        return unmet_bytes(self._outside_claims, self.observation)

    @property
    def short_of_claims_bytes(self) -> int:
        return max(0, self.promised_bytes - sum(card.free_bytes for card in self.observation.reading or ()))

    @property
    def short_for(self) -> str:
        """What those claims are for, if too little is free."""
        return purpose_of(self._outside_claims, self.observation) if self.short_of_claims_bytes else ""
