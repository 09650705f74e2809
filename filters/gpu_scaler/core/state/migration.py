"""Bringing a server into a ledger: from its document in format 1, or from the ledger that it was in before.

Format 1 had one document for each Ollama.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from gpu_scaler.core.settings.names import LONGEST_MODEL_NAME
from gpu_scaler.core.state.keep_alive import PIN_SECONDS
from gpu_scaler.core.state.ledger import (
    Cause,
    Document,
    Hold,
    HoldKind,
    Ledger,
    ModelState,
    Note,
    Placement,
    ServerState,
    TenantState,
)

_MEASURING_SECONDS = 600
_GONE_FROM_A_MODEL = ("leases", "doublings", "fruitless_raises", "sent_away_at", "sent_away_until")
_GONE_FROM_A_PLACEMENT = (
    "prepared_by",
    "is_claimed",
    "is_makeshift",
    "has_evicted",
    "baseline",
    "usual_keep_seconds",
    "hidden_free_bytes",
)


class ServerDocument(Document):
    """A server's document in format 1, as far as it has to be understood. It also names the server's ledger."""

    ledger: str = ""
    models: dict[str, dict[str, Any]] = Field(default_factory=dict)
    claims: dict[str, dict[str, Any]] = Field(default_factory=dict)
    notes: list[Note] = Field(default_factory=list)
    unloaded_at: float = 0
    handed_over_at: float = 0
    image_bytes: int = 0
    generator_bytes: int = 0

    def orders(self) -> dict[str, Hold]:
        return {
            owner: Hold(
                kind=HoldKind.ORDER,
                since=0,
                until=claim["expires_at"],
                size_bytes=claim["size_bytes"],
                left_bytes=claim.get("room_bytes", 0),
                purpose=claim["purpose"],
            )
            for owner, claim in self.claims.items()
            if claim.get("purpose") and not owner.startswith("image ")
        }


def _without(fields: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _placement_from(old: Mapping[str, Any]) -> Placement:
    placement = Placement(**_without(old, _GONE_FROM_A_PLACEMENT))
    baseline = old.get("baseline") or {
        "room_bytes": placement.room_bytes,
        "most_model_bytes": placement.neighbour_bytes,
    }
    rooms = baseline["room_bytes"]
    placement.left_bytes = tuple(room + baseline.get("most_model_bytes", 0) // len(rooms) for room in rooms)
    placement.ceiling = placement.num_gpu if placement.cause is Cause.USER else None
    return placement


def ledger_from(document: ServerDocument, key: str) -> Ledger:
    """One that holds this server alone. Leases and the claims of loads and images end with their worker's jobs."""
    server, orders = ServerState(notes=document.notes, unloaded_at=document.unloaded_at), document.orders()
    ledger = Ledger(servers={key: server}, holds=dict(orders), handed_over_at=document.handed_over_at)
    if document.image_bytes:
        ledger.tenants[""] = TenantState(need_bytes=document.image_bytes, kept_bytes=document.generator_bytes)
    for name, old in document.models.items():
        state = server.models[name] = ModelState(**_without(old, (*_GONE_FROM_A_MODEL, "placement")))
        state.names = state.names or [name]
        state.wasted_raises = max(old.get("doublings", 0), old.get("fruitless_raises", 0))
        if not (was := old.get("placement")):
            continue
        state.placement = placement = _placement_from(was)
        if was.get("usual_keep_seconds"):
            state.is_stay_shortened, server.usual_keep_seconds = True, was["usual_keep_seconds"]
        if old.get("sent_away_at"):
            hold = Hold(
                kind=HoldKind.RETURN,
                left_bytes=sum(placement.left_bytes),
                since=old["sent_away_at"],
                until=old["sent_away_until"],
                place=key,
                model=state.names[-1],
                size_bytes=sum(placement.held_bytes),
            )
            ledger.holds[f"return {key} {hold.model}"] = hold
    return ledger


def move_in(ledger: Ledger, earlier: Ledger, key: str) -> None:
    """The server, with its holds and the orders that concerned it."""
    ledger.servers[key] = earlier.servers.get(key) or ServerState()
    concerning = {
        owner: hold for owner, hold in earlier.holds.items() if hold.place == key or hold.kind is HoldKind.ORDER
    }
    ledger.holds, ledger.tenants = concerning | ledger.holds, earlier.tenants | ledger.tenants
    ledger.handed_over_at = max(ledger.handed_over_at, earlier.handed_over_at)


def mend(ledger: Ledger) -> None:
    """Version 0.2.0 stored names of any length, and took a pin's long stay for Ollama's own keep-alive."""
    ledger.holds = {owner: hold for owner, hold in ledger.holds.items() if len(hold.model) <= LONGEST_MODEL_NAME}
    for server in ledger.servers.values():
        server.models = {name: state for name, state in server.models.items() if len(name) <= LONGEST_MODEL_NAME}
        server.notes = [note for note in server.notes if len(note.model) <= LONGEST_MODEL_NAME]
        if server.long_stays and abs(server.usual_keep_seconds - PIN_SECONDS) < _MEASURING_SECONDS:
            server.usual_keep_seconds = ServerState().usual_keep_seconds


def move_out(ledger: Ledger, key: str) -> None:
    ledger.servers.pop(key, None)
    ledger.holds = {owner: hold for owner, hold in ledger.holds.items() if ledger.servers and hold.place != key}
