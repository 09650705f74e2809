"""Once a model has loaded: finding out how it lies, in a thread, and telling one user about it."""

import asyncio

from gpu_scaler.domain.memory import Memory
from gpu_scaler.domain.ollama_errors import FailureKind, UpstreamError
from gpu_scaler.domain.state import Cause, Placement, ServerState
from gpu_scaler.policy.advice import context_advice
from gpu_scaler.service.lease import Ticket
from gpu_scaler.transitions.admission import in_force
from gpu_scaler.transitions.calibration import calibrate, recognise
from gpu_scaler.transitions.measured_load import settle, status_line, taken_bytes
from gpu_scaler.transitions.model_view import ModelView, is_same_load, unsized_load
from vram_estimator.listing import Clues, Load


async def study_foreign_load(ticket: Ticket) -> None:
    """Adopting a partial load that somebody else caused takes up to 0.1 s, but only the first time."""
    resident = ticket.observation.row_of(ticket.request.model)
    if resident and 0 < resident.vram_bytes < resident.size_bytes:
        view = ticket.view(await ticket.read())
        if not is_same_load(view.state.placement, resident):
            await asyncio.to_thread(view.adopted, resident)


async def probe_load(ticket: Ticket, placement: Placement) -> Load | None:
    """Has Ollama fit the model by itself. None if the result cannot be seen."""
    held = {"num_batch": placement.held_batch} if placement.held_batch else {}
    try:
        await ticket.server.client.load(ticket.request.model, placement.options | held | {"num_gpu": -1})
    except UpstreamError as error:
        # llama-server computes as it loads, so its own fit can fail where the count would not. Nor can one hang it.
        count_may_help = (
            error.failure.kind in (FailureKind.GPU_MEMORY, FailureKind.RUNNER_CRASH) and not error.failure.in_transit
        )
        if not (ticket.observation.model.runs_llama_server and count_may_help and placement.cause is Cause.FAILURE):
            raise
        # It tried more than fits, for which all layers stand.
        return Load(placement.total_layers, 0)
    await ticket.look()
    view = ticket.view(await ticket.read())
    if not (view.resident and (sizing := view.sizing(placement.options))):
        return None
    return await asyncio.to_thread(recognise, sizing.pricing, view.resident, Clues(own_fit=True))


async def measure_load(ticket: Ticket, placement: Placement) -> Placement:
    """Returns the placement as it is stored afterwards. Another request may have measured it first."""
    await ticket.look()
    before = ticket.view(await ticket.read())
    stored, reading = in_force(before.server, ticket.key, placement.epoch), ticket.observation.reading
    if not stored or stored.settled_at is not None or not (resident := before.resident):
        return stored or placement
    learned, load, advice = None, unsized_load(resident), ""
    if sizing := before.sizing(stored.options | ({"num_ctx": resident.context} if resident.context else {})):
        taken = taken_bytes(before, stored)
        batch_was_set = "num_batch" in stored.options or stored.held_batch is not None
        learned, load = await asyncio.to_thread(
            calibrate, sizing.pricing, resident, stored.num_gpu, taken, stored.layers, batch_was_set
        )
        if load.layers < sizing.total_layers and reading and ticket.request.ceiling is None:
            advice = await asyncio.to_thread(context_advice, sizing, Memory.of(reading), ticket.valves.scaling_start)

    def record(view: ModelView) -> tuple[Placement, str]:
        current = in_force(view.server, ticket.key, placement.epoch)
        note = settle(view, current, learned, load, advice) if current and not current.settled_at else ""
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
