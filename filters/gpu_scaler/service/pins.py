"""Keeping pinned models loaded."""

import asyncio
import time
import uuid

from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.ollama_errors import UpstreamError
from gpu_scaler.domain.sizing import Sizing
from gpu_scaler.domain.state import RunnerOptions
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.faults import failing_open, report_fault
from gpu_scaler.policy.keep_alive import needs_renewal, pin_keep_alive
from gpu_scaler.service.lease import Ticket
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from gpu_scaler.transitions.admission import announce_load
from gpu_scaler.transitions.model_view import ModelView, Observation, Request, is_same_load
from vram_estimator.units import MIB, format_size

_TRY_AGAIN_SECONDS = 600
_RETURN_SECONDS = 3
# A pin that returns into Ollama's reserve leaves this much of it for the models to compute in.
_WORKING_BYTES = 128 * MIB


class Pins:
    """Of all servers."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rests_until: dict[tuple[str, str], float] = {}
        self._warmed_at: dict[tuple[str, str], float] = {}
        # The model beside which a pin was last loaded into what was left, if any.
        self._squeezed_by: dict[tuple[str, str], str] = {}
        self._returns: set[asyncio.Task[None]] = set()

    def _may_spread_out(self, server: Server, name: str, observation: Observation, asked: str) -> bool:
        """It is partly in RAM for the sake of a model that has left since."""
        other, row = self._squeezed_by.get((server.key, name)), observation.row_of(name)
        return bool(
            other and other != asked and not observation.row_of(other) and row and row.vram_bytes < row.size_bytes
        )

    def due(self, server: Server, valves: AdminValves, observation: Observation, asked: str) -> list[str]:
        now, pins = time.time(), valves.pins
        warm = {
            name
            for row in observation.residents
            for name in row.names
            if not (
                needs_renewal(row, observation.residents, pins, now)
                or self._may_spread_out(server, name, observation, asked)
            )
        }
        return [
            name
            for name in pins
            if name != asked and name not in warm and self._rests_until.get((server.key, name), 0) <= now
        ]

    async def warm_beside(self, server: Server, valves: AdminValves, observation: Observation, model: str) -> None:
        """While `model` answers. Ollama may hold a load back until that reply has been read, so the wait is short."""

        async def warm_all(names: list[str]) -> None:
            with failing_open("cannot bring back a pinned model"):
                for name in names:
                    await self.warm(server, valves, name, observation, beside=model)

        if due := self.due(server, valves, observation, model):
            self._returns.add(task := asyncio.create_task(warm_all(due)))
            task.add_done_callback(self._returns.discard)
            await asyncio.wait([task], timeout=_RETURN_SECONDS)

    async def warm(
        self, server: Server, valves: AdminValves, name: str, observation: Observation, beside: str = ""
    ) -> str:
        """Load the model or renew its stay. Returns what stands in the way, if anything.

        `beside` a model, it evicts nothing and takes only what is left.
        """
        key, now = (server.key, name), time.time()
        self._rests_until[key] = now + _TRY_AGAIN_SECONDS
        # With no reading, room cannot be left for it, and it and the chat model would push each other out in turn.
        gone_again = now - self._warmed_at.get(key, 0) < _TRY_AGAIN_SECONDS and not observation.row_of(name)
        obstacle: str | None = (
            f"Pinned model {name} does not fit beside the other models. Unpin it, or set a GPU source"
        )
        try:
            if observation.reading or not gone_again:
                request = Request(id=uuid.uuid4().hex[:12], model=name, conversation="", options={})
                ticket = Ticket(valves, server, self._store, request)
                if not observation.row_of(name):
                    self._squeezed_by[key] = beside
                elif not beside and self._may_spread_out(server, name, observation, ""):
                    del self._squeezed_by[key]
                    await ticket.evict(name)
                obstacle = await _keep_pinned(ticket, evicts=not beside)
        except UpstreamError as error:
            obstacle = f"Pinned model {name} does not load: {error.failure.text[:200]}"
        if obstacle:
            report_fault(f"pinned model {name!r} on {server.key}", obstacle)
        elif obstacle is not None:
            del self._rests_until[key]
            self._warmed_at[key] = now
        return obstacle or ""


def _options_in_force(view: ModelView, embeds: bool) -> RunnerOptions:
    """Any others would reload the model."""
    resident, placement = view.resident, view.state.placement
    if placement and (not resident or is_same_load(placement, resident)):
        return placement.options | ({"num_batch": placement.held_batch} if resident and placement.held_batch else {})
    return {"num_ctx": resident.context} if resident and resident.context and not embeds else {}


def _clash_with_other_pins(view: ModelView, sizing: Sizing, memory: Memory) -> str:
    neighbours = view.neighbours()
    names = ", ".join(neighbour.name for neighbour in neighbours if neighbour.pinned)
    room = memory.after_freeing(sum(n.least_bytes for n in neighbours if not n.pinned)).room_bytes
    if not names or sizing.scheduler.spares_others(sizing.total_layers, room):
        return ""
    needs = format_size(sum(sizing.need_bytes(sizing.total_layers)))
    return (
        f"The pinned models do not fit together: {view.request.model} needs {needs} and a margin, "
        f"and {format_size(sum(room))} is free beside {names}. Unpin one"
    )


async def _load(ticket: Ticket, options: RunnerOptions, size_bytes: int, embeds: bool) -> None:
    """With Ollama's own keep-alive, which may be longer than a pin's."""
    ticket.enlist()
    try:
        await ticket.update(lambda view: announce_load(view, size_bytes))
        await ticket.server.client.load(ticket.request.model, options, embeds=embeds)
    finally:
        await asyncio.shield(ticket.give_back())
    await ticket.look()


async def _keep_pinned(ticket: Ticket, evicts: bool) -> str | None:
    """None if this server does not have the model, which another one may."""
    name, server = ticket.request.model, ticket.server
    await ticket.look()
    if ticket.observation.model.missing:
        report_fault(f"pinned model {name!r} on {server.key}", "there is no such model")
        return None
    view, description = ticket.view(await ticket.read()), ticket.observation.model.description
    embeds = bool(description.profile and description.profile.embeds)
    options = _options_in_force(view, embeds)
    other_pins = {neighbour.name for neighbour in view.neighbours() if neighbour.pinned}
    if not view.resident:
        sizing, reading = view.sizing(description.options | options), ticket.observation.reading
        if sizing and reading:
            memory = Memory.of(reading)
            if evicts and (clash := _clash_with_other_pins(view, sizing, memory)):
                return clash
            if not evicts:
                percent = 100 - 100 * _WORKING_BYTES / max(card.total_bytes for card in reading)
                options["num_gpu"] = Sizing(sizing.pricing).most(memory, percent, sizing.total_layers, beside_pins=True)
        elif not evicts:
            options["num_gpu"] = 0
        size_bytes = sum(sizing.need_bytes(options.get("num_gpu", -1))) if sizing else 0
        await _load(ticket, options, size_bytes, embeds)

    observation = ticket.observation
    if not (pin := observation.row_of(name)) or needs_renewal(
        pin, observation.residents, ticket.valves.pins, time.time()
    ):
        keep_alive = pin_keep_alive(pin, observation.residents, ticket.valves.pins, time.time())
        await server.client.load(name, options, keep_alive, embeds)
    if observation.listed and other_pins - {row.name for row in observation.residents}:
        names = ", ".join(sorted(other_pins))
        return f"The pinned models do not fit together: loading {name} pushed out one of {names}. Unpin one"
    return ""
