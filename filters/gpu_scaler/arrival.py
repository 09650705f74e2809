"""When a new placement's first words arrive: measuring the load, and telling one user about it."""

import asyncio

from gpu_scaler.advice import context_advice
from gpu_scaler.books import in_force
from gpu_scaler.calibration import calibrate
from gpu_scaler.memory import Memory
from gpu_scaler.settling import settle, status_line, taken_bytes
from gpu_scaler.situation import Situation, unsized_load
from gpu_scaler.state import Placement, ServerState
from gpu_scaler.ticket import Ticket


async def measure_load(ticket: Ticket, placement: Placement) -> Placement:
    """Returns the placement as it is stored afterwards. Another request may have measured it first."""
    await ticket.look()
    before = ticket.situation(await ticket.read())
    stored, reading = in_force(before.server, ticket.key, placement.epoch), ticket.sight.reading
    if not stored or stored.settled_at is not None or not (resident := before.resident):
        return stored or placement
    learned, load, advice = None, unsized_load(resident), ""
    if sizing := before.sizing(stored.options | ({"num_ctx": resident.context} if resident.context else {})):
        taken = taken_bytes(before, stored)
        batch_was_set = "num_batch" in stored.options or stored.held_batch is not None
        learned, load = await asyncio.to_thread(
            calibrate, sizing.pricing, resident, stored.num_gpu, taken, stored.layers, batch_was_set
        )
        if load.layers < sizing.total_layers and reading and ticket.ask.ceiling is None:
            advice = await asyncio.to_thread(context_advice, sizing, Memory.of(reading), ticket.valves.scaling_start)

    def record(situation: Situation) -> tuple[Placement, str]:
        current = in_force(situation.server, ticket.key, placement.epoch)
        note = settle(situation, current, learned, load, advice) if current and not current.settled_at else ""
        return current or placement, note

    settled, note = await ticket.update(record)
    ticket.log(note)
    return settled


async def claim_status_line(ticket: Ticket, epoch: int) -> str:
    """Empty for all but the first request that asks."""

    def claim(server: ServerState) -> str:
        placement = in_force(server, ticket.key, epoch)
        if not placement or placement.announced:
            return ""
        placement.announced = True
        return status_line(placement)

    return await ticket.edit(claim)
