"""Keeping pinned models loaded."""

import time

from gpu_scaler.failures import UpstreamError
from gpu_scaler.faults import report_fault
from gpu_scaler.memory import Memory
from gpu_scaler.server import Server
from gpu_scaler.situation import Ask, Sight, Situation, is_same_load
from gpu_scaler.state import ServerState
from gpu_scaler.valves import AdminValves
from vram_estimator.units import format_size

# Not for ever, so that a model leaves by itself once it is unpinned or the filter is removed.
PIN_KEEP_ALIVE = "24h"
_RENEW_SECONDS = 12 * 3600
_TRY_AGAIN_SECONDS = 600


class Pins:
    """Of all servers."""

    def __init__(self) -> None:
        self._rests_until: dict[tuple[str, str], float] = {}
        self._warmed_at: dict[tuple[str, str], float] = {}

    def due(self, server: Server, valves: AdminValves, sight: Sight, asked: str) -> list[str]:
        now = time.time()
        warm = {name for row in sight.residents if row.expires_at - now > _RENEW_SECONDS for name in row.names}
        return [
            name
            for name in valves.pins
            if name != asked and name not in warm and self._rests_until.get((server.key, name), 0) <= now
        ]

    async def warm(self, server: Server, valves: AdminValves, state: ServerState, name: str, sight: Sight) -> str:
        """Load the model or renew its stay. Returns what stands in the way, if anything."""
        key, now = (server.key, name), time.time()
        self._rests_until[key] = now + _TRY_AGAIN_SECONDS
        # With no reading, room cannot be left for it, and it and the chat model would push each other out in turn.
        gone_again = now - self._warmed_at.get(key, 0) < _TRY_AGAIN_SECONDS and not sight.row_of(name)
        obstacle: str | None = (
            f"Pinned model {name} does not fit beside the other models. Unpin it, or set a GPU source"
        )
        try:
            if sight.reading or not gone_again:
                obstacle = await _load_pinned(server, valves, state, name)
        except UpstreamError as error:
            obstacle = f"Pinned model {name} does not load: {error.failure.text[:200]}"
        if obstacle:
            report_fault(f"pinned model {name!r} on {server.key}", obstacle)
        elif obstacle is not None:
            del self._rests_until[key]
            self._warmed_at[key] = now
        return obstacle or ""


async def _load_pinned(server: Server, valves: AdminValves, state: ServerState, name: str) -> str | None:
    """None if this server does not have the model, which another one may."""
    sight = await server.look(name)
    if sight.model.missing:
        report_fault(f"pinned model {name!r} on {server.key}", "there is no such model")
        return None
    situation = Situation(valves, Ask(id="", model=name, conversation="", options={}), sight, state, time.time())
    profile, resident, placement = sight.model.description.profile, situation.resident, situation.state.placement
    embeds = bool(profile and profile.embeds)
    options: dict[str, int] = {}
    if placement and (not resident or is_same_load(placement, resident)):
        options = dict(placement.options)
    elif resident and resident.context and not embeds:
        options = {"num_ctx": resident.context}

    others = [neighbour for neighbour in situation.neighbours() if neighbour.pinned]
    names = ", ".join(neighbour.name for neighbour in others)
    if (
        not resident
        and others
        and sight.reading
        and (sizing := situation.sizing(sight.model.description.options | options))
    ):
        unpinned = sum(neighbour.least_bytes for neighbour in situation.neighbours() if not neighbour.pinned)
        room = Memory.of(sight.reading).after_freeing(unpinned).room_bytes
        if not sizing.scheduler.spares_others(sizing.total_layers, room):
            needs = format_size(sum(sizing.need_bytes(sizing.total_layers)))
            return (
                f"The pinned models do not fit together: {name} needs {needs} and a margin, "
                f"and {format_size(sum(room))} is free beside {names}. Unpin one"
            )
    await server.client.load(name, options, PIN_KEEP_ALIVE, embeds)
    if {neighbour.name for neighbour in others} - {row.name for row in await server.client.residents()}:
        return f"The pinned models do not fit together: loading {name} pushed out one of {names}. Unpin one"
    return ""
