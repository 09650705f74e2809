"""Setting memory aside for something other than a model, and giving it back."""

import asyncio
import time
from collections.abc import Sequence

from gpu_scaler.core.events import Claimed, Released, RoomWanted
from gpu_scaler.core.orders import BY_HAND, DONE, REFUSED, Order
from gpu_scaler.core.valves import AdminValves
from gpu_scaler.service.executor import Executor, for_the_cards
from gpu_scaler.service.server import Server
from gpu_scaler.store import Store
from vram_estimator.units import format_size

# How long a claim waits for replies that are running.
PATIENCE_SECONDS = 30


async def make_room(executor: Executor, claim: Claimed, moves_pins: bool = False) -> None:
    """Claims the memory, and unloads idle models until it is free."""
    await executor.look()
    await executor.play(claim)
    await executor.play(RoomWanted(executor.request, time.time() + PATIENCE_SECONDS, moves_pins))
    if not executor.acts:
        await executor.play(Released(claim.owner))


def _what_is_left(executor: Executor) -> str:
    observation = executor.observation
    if not observation.listed:
        return f"{executor.server.key} does not answer."
    staying = ", ".join(row.name for row in observation.residents if row.vram_bytes)
    held = f"still has {staying}" if staying else "has no model"
    free = (
        f" {format_size(sum(card.free_bytes for card in observation.reading))} is free." if observation.reading else ""
    )
    return f"{executor.server.key} {held} on the GPU.{free}"


async def obey(order: Order, valves: AdminValves, servers: Sequence[Server], store: Store) -> str:
    """Returns the answer to show."""
    executors = [for_the_cards(order.owner, valves, server, store) for server in servers]
    if not order.releases:
        await asyncio.gather(*(executor.play(Released(order.owner)) for executor in executors))
        return f"{DONE}Models may use the GPU again."
    if not valves.share_gpu or valves.observe_only:
        return f"{REFUSED}the valve {'Observe only is on' if valves.observe_only else 'Share the GPU is off'}."
    purpose = "an admin" if order.owner == BY_HAND else "a game or another program"
    claim = Claimed(order.owner, order.size_bytes, purpose, order.seconds)
    await asyncio.gather(*(make_room(executor, claim, moves_pins=True) for executor in executors))
    lasts = f"GPU memory is set aside for {order.seconds / 60:.0f} min, or until you send gpu-scaler resume."
    return " ".join([DONE + lasts, *map(_what_is_left, executors)])
