"""What this machine has room for, when a command is not told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from gpu_scaler.core.memory.cards import Card, Reading, SensorError, chosen_cards, is_the_ram
from gpu_scaler.core.memory.model import DRIVER_CONTEXT_BYTES
from gpu_scaler.core.settings.typed_values import parse_card_size
from gpu_scaler.sensors.local import LocalSensor
from vram_estimator.hardware import rated_card
from vram_estimator.units import InputError


@dataclass(frozen=True)
class Room:
    # One figure per card, less the driver's context. Empty for the CPU alone.
    vram_bytes: tuple[int, ...]
    note: str
    unified: bool = False
    # Empty unless the room is that of cards, into which Ollama fits a model by itself.
    cards: Reading = ()
    is_read_here: bool = False


def ram_bytes() -> int:
    return psutil.virtual_memory().total


def _room_on(cards: Sequence[Card], note: str) -> Room:
    return Room(tuple(max(0, card.free_bytes - DRIVER_CONTEXT_BYTES) for card in cards), note, cards=tuple(cards))


def _size_of(card: str) -> int:
    try:
        return parse_card_size(card)
    except InputError as error:
        if rated := rated_card(card):
            return rated.size_bytes
        raise InputError(f"{error}. Nor is it the name of a card that is known here") from None


def room_on_cards(sizes_or_names: Sequence[str]) -> Room:
    cards = [Card("", "", text, size := _size_of(text), size) for text in sizes_or_names]
    return _room_on(cards, "--card is the card's size: 400 MiB of it is left for the driver, and none for a desktop.")


def room_as_given(sizes: Sequence[int]) -> Room:
    return Room(tuple(sizes), "--vram is the room for the model alone. If that was the card's size, give it as --card.")


def room_here(held_bytes: int = 0) -> Room:
    """`held_bytes` is what Ollama's models hold, which it would unload to make room."""
    try:
        cards = chosen_cards(LocalSensor().read())
    except SensorError as error:
        raise InputError(f"{error}; give --card") from None
    if is_the_ram(tuple(cards)):
        note = "Unified memory: fitted to two thirds of the RAM. Moving layers to the CPU frees nothing here."
        return Room((cards[0].total_bytes * 2 // 3,), note, unified=True)
    if cards:
        used = sum(card.total_bytes - card.free_bytes for card in cards)
        share = min(1.0, held_bytes / used) if used else 0
        emptied = [
            replace(card, free_bytes=card.free_bytes + int(share * (card.total_bytes - card.free_bytes)))
            for card in cards
        ]
        note = "Fitted to the memory that is free now, less 400 MiB per card for the driver."
        return replace(_room_on(emptied, note), is_read_here=True)
    return Room((), "No GPU was found here, so this is for the CPU alone. Give --card to size a card.")
