"""Counting each load once, whoever caused it, and the reloads that clients cause by asking for other options."""

from collections.abc import Iterable

from gpu_scaler.core.state.holds import LOADING, holds_of
from gpu_scaler.core.state.ledger import Note, Placement, ServerState, is_the_load
from gpu_scaler.core.state.view import MachineView, ModelView
from gpu_scaler.core.steps.records import SeenLoaded

_MOST_OPTION_CHANGES = 20


def _note_option_change(server: ServerState, model: str, names: Iterable[str], now: float) -> None:
    if text := ", ".join(sorted(names)):
        server.option_changes = [
            *server.option_changes[1 - _MOST_OPTION_CHANGES :],
            Note(at=now, model=model, text=text),
        ]


def note_reload(view: ModelView, running: Placement) -> None:
    """A context that the filter has chosen by itself is no client's doing."""
    earlier, asked = running.options if running.asked_options is None else running.asked_options, view.asked_options
    differing = (name for name in earlier | asked if earlier.get(name) != asked.get(name))
    _note_option_change(view.server, view.request.model, differing, view.now)


def note_own_load(view: ModelView) -> None:
    """The history has that one from its first token."""
    if (row := view.resident) and view.server.listed is not None:
        view.server.listed[row.name], view.server.listed_at = (row.vram_bytes, row.context), view.now


def other_loads(view: MachineView) -> list[SeenLoaded]:
    """Those that /api/ps shows for the first time. What is there at the very first look was loaded earlier."""
    loading_on, found = {hold.place for hold in holds_of(view.ledger, *LOADING).values()}, []
    for key, rows in view.observation.listings.items():
        server = view.ledger.servers[key]
        if key in loading_on or key in view.observation.doubles or view.observation.at < server.listed_at:
            continue
        known = server.listed or {}
        new = [row for row in rows if not (row.name in known and is_the_load(row, *known[row.name]))]
        for row in new if server.listed is not None else ():
            found.append(SeenLoaded(key, row.name))
            if row.name in known and known[row.name][1] != row.context:
                _note_option_change(server, row.name, ["num_ctx"], view.now)
        if new or len(rows) != len(known) or server.listed is None:
            server.listed = {row.name: (row.vram_bytes, row.context) for row in rows}
            server.listed_at = view.observation.at
    return found
