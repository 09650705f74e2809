"""Who holds the memory of each card. A sensor gives one figure for a card, so the parts are fitted into that."""

import re
from collections.abc import Mapping

from gpu_scaler.core.cards import Card
from gpu_scaler.core.journal import CardUse, Snapshot
from gpu_scaler.core.model import Resident
from gpu_scaler.core.observation import Observation
from gpu_scaler.core.state import ModelState, Placement, ServerState
from gpu_scaler.transitions.neighbours import placement_of
from vram_estimator.units import MIB

_MOST_NAMED, _NAME_CHARACTERS, _LEAST_NAMED_BYTES = 6, 100, 64 * MIB
_OLLAMAS_PROGRAMS = re.compile(r"ollama|llama-server", re.I)
# By card's id, what each program holds there.
Programs = Mapping[str, Mapping[str, int]]


def _sized_placement(server: ServerState, row: Resident) -> Placement | None:
    placement = placement_of(server, row)
    return placement if placement and placement.is_sized else None


def _held_per_card(server: ServerState, row: Resident, cards: tuple[Card, ...]) -> list[int]:
    placement = _sized_placement(server, row)
    if placement and len(placement.held_bytes) == len(cards):
        return list(placement.held_bytes)
    used = [card.total_bytes - card.free_bytes for card in cards]
    return [row.vram_bytes * each // max(1, sum(used)) for each in used]


class _Unexplained:
    """What is in use on a card and has no holder yet."""

    def __init__(self, card: Card) -> None:
        self.mib = (card.total_bytes - card.free_bytes) // MIB

    def take(self, size_bytes: int) -> int:
        taken_mib = min(self.mib, size_bytes // MIB)
        self.mib -= taken_mib
        return taken_mib

    def take_each(self, sizes: Mapping[str, int]) -> dict[str, int]:
        largest = sorted(sizes.items(), key=lambda item: -item[1])[:_MOST_NAMED]
        return {name[:_NAME_CHARACTERS]: mib for name, size in largest if (mib := self.take(size))}


def _card_use(card: Card, models: Mapping[str, int], generator_bytes: int, programs: Mapping[str, int]) -> CardUse:
    rest = _Unexplained(card)
    others = {
        name: size
        for name, size in programs.items()
        if size >= _LEAST_NAMED_BYTES and not _OLLAMAS_PROGRAMS.match(name)
    }
    # Both generators are Python programs, and hold more than PyTorch counts.
    if generator_bytes and (python := next((name for name in others if name.lower().startswith("python")), None)):
        generator_bytes = max(generator_bytes, others.pop(python))
    return CardUse(
        index=card.index,
        total_mib=card.total_bytes // MIB,
        models_mib=rest.take_each(models),
        generator_mib=rest.take(generator_bytes),
        programs_mib=rest.take_each(others),
        unnamed_mib=rest.mib,
    )


def _percent_on_gpu(server: ServerState, row: Resident) -> int:
    placement = _sized_placement(server, row)
    return int(100 * (placement.share if placement else min(1, row.vram_bytes / max(1, row.size_bytes))))


def snapshot_of(server: ServerState, observation: Observation, generator_bytes: int, programs: Programs) -> Snapshot:
    """`generator_bytes` is the generator's own count, which is 0 if it is not running and may be far too low."""
    generator_bytes = max(generator_bytes, server.generator_bytes) if generator_bytes else 0
    rows = observation.residents
    on_gpu = {row.name[:_NAME_CHARACTERS]: _percent_on_gpu(server, row) for row in rows[:_MOST_NAMED]}
    if not (cards := observation.reading):
        models_mib = {row.name[:_NAME_CHARACTERS]: row.vram_bytes // MIB for row in rows[:_MOST_NAMED]}
        use = CardUse(
            index="",
            total_mib=observation.vram_bytes // MIB,
            models_mib=models_mib,
            generator_mib=generator_bytes // MIB,
        )
        return Snapshot(at=round(observation.at, 1), cards=[use], on_gpu=on_gpu)
    held = {row.name: _held_per_card(server, row, cards) for row in rows}
    models = [{name: sizes[number] for name, sizes in held.items()} for number in range(len(cards))]
    beside_models = [
        card.total_bytes - card.free_bytes - sum(on_it.values()) for card, on_it in zip(cards, models, strict=True)
    ]
    generators_card = beside_models.index(max(beside_models))
    uses = [
        _card_use(card, models[number], generator_bytes if number == generators_card else 0, programs.get(card.id, {}))
        for number, card in enumerate(cards)
    ]
    return Snapshot(at=round(observation.at, 1), cards=uses, on_gpu=on_gpu)


def has_caught_a_load(server: ServerState, observation: Observation) -> bool:
    """Ollama lists a model only once it is loaded. Until then, its memory would pass for another program's."""
    listed = {name for row in observation.residents for name in row.names}
    return any(
        _was_loading(state, observation.at) for state in server.models.values() if listed.isdisjoint(state.names)
    )


def _was_loading(state: ModelState, at: float) -> bool:
    placement = state.placement
    if not placement or placement.made_at > at:
        return False
    return bool(state.leases) if placement.settled_at is None else at < placement.settled_at
