"""A sensor also sees cards that are hidden from Ollama. Which those are is learned from loads, and can change."""

from gpu_scaler.core.cards import Memory, noise_bytes
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import ModelState, Placement
from gpu_scaler.transitions.model_view import ModelView


def free_on_hidden_cards(view: ModelView) -> dict[str, int]:
    used = view.state.cards_used
    return {card.id: card.free_bytes for card in view.observation.reading or () if not used.get(card.id, True)}


def reopen_hidden_cards(view: ModelView, placement: Placement) -> None:
    """Forgets the verdict on a card that filled up during the load while the others took too little for the model."""
    reading, resident, rooms = view.observation.reading or (), view.resident, list(placement.room_bytes)
    if not (placement.hidden_free_bytes and resident and len(reading) == len(rooms)):
        return
    taken_bytes = sum(max(0, room - card.free_bytes) for room, card in zip(rooms, reading, strict=True))
    for index, card in enumerate(reading):
        free_before = placement.hidden_free_bytes.get(card.id, 0)
        if free_before - card.free_bytes > noise_bytes(reading) and taken_bytes < resident.vram_bytes:
            view.state.cards_used.pop(card.id, None)
            rooms[index] = free_before
    placement.room_bytes = tuple(rooms)


def note_cards_used(state: ModelState, placement: Placement, sizing: Sizing, memory: Memory) -> None:
    """Ollama would rather use any card than the CPU, so one that it leaves empty beside layers in RAM is hidden."""
    fitted_partly = placement.num_gpu is None and placement.is_partial and len(memory.cards) > 1
    for card, held, room in zip(memory.cards, memory.own_bytes, memory.room_bytes, strict=True):
        if held > memory.noise_bytes:
            state.cards_used[card.id] = True
        elif fitted_partly and sizing.scheduler.own_fit([room]) > 1:
            state.cards_used[card.id] = False
