"""Who holds each card, as far as the sensor, the ledger and the programs themselves tell."""

import re
from collections.abc import Mapping

from gpu_scaler.core.memory.cards import Card, spread
from gpu_scaler.core.memory.model import DRIVER_CONTEXT_BYTES
from gpu_scaler.core.state.history import CardUse, Snapshot
from gpu_scaler.core.state.holds import holds_of
from gpu_scaler.core.state.ledger import HoldKind
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import LEAST_TENANT_BYTES, MachineView
from vram_estimator.units import MIB

_MOST_NAMED, _NAME_CHARACTERS, _LEAST_NAMED_BYTES = 6, 100, 64 * MIB
_OLLAMAS_PROGRAMS = re.compile(r"ollama|llama-server", re.I)
# By card's id, what each program holds there.
Programs = Mapping[str, Mapping[str, int]]


def _as_text(name: str) -> str:
    """A program's name may hold bytes that are none."""
    return name[:_NAME_CHARACTERS].encode(errors="replace").decode()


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
        return {_as_text(name): mib for name, size in largest if (mib := self.take(size))}


def _as_the_driver_counts(
    models: Mapping[str, int], programs: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, int]]:
    """The models get what Ollama's processes hold. Far more than they explain is a router's, or a load's on its way."""
    runners = {name: size for name, size in programs.items() if _OLLAMAS_PROGRAMS.match(name)}
    # A process that has just crashed still holds memory, and no longer has a name.
    named = {name: size for name, size in programs.items() if name.strip() and size >= _LEAST_NAMED_BYTES}
    others = {name: size for name, size in named.items() if name not in runners}
    held_bytes, explained_bytes = sum(runners.values()), sum(models.values())
    if held_bytes > explained_bytes + DRIVER_CONTEXT_BYTES * len(models):
        return dict(models), others | {max(runners, key=runners.__getitem__): held_bytes - explained_bytes}
    return dict(zip(models, spread(held_bytes or explained_bytes, list(models.values())), strict=True)), others


def _card_use(
    card: Card, models: Mapping[str, int], programs: Mapping[str, int], generator_bytes: int, games: Mapping[str, int]
) -> CardUse:
    rest, (models, others) = _Unexplained(card), _as_the_driver_counts(models, programs)
    # Both generators are Python programs, and hold more than PyTorch counts.
    if generator_bytes and (python := next((name for name in others if name.lower().startswith("python")), None)):
        generator_bytes = max(generator_bytes, others.pop(python))
    others |= {name: size for name, size in games.items() if size >= _LEAST_NAMED_BYTES}
    return CardUse(
        index=card.index,
        total_mib=card.total_bytes // MIB,
        models_mib=rest.take_each(models),
        generator_mib=rest.take(generator_bytes),
        programs_mib=rest.take_each(others),
        unnamed_mib=rest.mib,
    )


def _held_by_a_generator(view: MachineView, generator: Occupant) -> int:
    """Its own count may be far too low. It has what it kept, unless the cards were emptier since, and a job's share."""
    state, cards = view.tenant_state(generator.key), view.observation.reading
    if not cards:
        return max(generator.least_bytes, state.kept_bytes)
    left_bytes, series = sum(view.left_bytes()), (view.ledger.series.get(card.id, ()) for card in cards)
    most_left_bytes = sum(max((left for at, left in each if at > state.used_at), default=0) for each in series)
    least_others_bytes = sum(card.total_bytes for card in cards) - max(left_bytes, most_left_bytes)
    kept_bytes = state.kept_bytes if state.kept_bytes <= least_others_bytes + LEAST_TENANT_BYTES else 0
    jobs = holds_of(view.ledger, HoldKind.JOB).values()
    before = (job.left_bytes for job in jobs if job.place == generator.tenant and job.since > state.used_at)
    return max(generator.least_bytes, kept_bytes + max([left_bytes, *before]) - left_bytes)


def _card_uses(view: MachineView, programs: Programs, games: Mapping[str, int]) -> list[CardUse]:
    """A sensor gives one figure for a card, so the parts are fitted into that."""
    generators = (
        (each for each in view.observation.survey.occupants if not each.model) if view.observation.survey else ()
    )
    generator_bytes = sum(_held_by_a_generator(view, each) for each in generators)
    if not (cards := view.observation.reading):
        models_mib = {row.name[:_NAME_CHARACTERS]: row.vram_bytes // MIB for row in view.residents[:_MOST_NAMED]}
        total_mib, generator_mib = view.observation.vram_bytes // MIB, generator_bytes // MIB
        return [CardUse(index="", total_mib=total_mib, models_mib=models_mib, generator_mib=generator_mib)]
    used = [card.total_bytes - card.free_bytes for card in cards]
    held = {each.model: each.held_bytes or spread(each.most_bytes, used) for each in view.models()}
    models = [{name: sizes[number] for name, sizes in held.items()} for number in range(len(cards))]
    beside_models = [used_bytes - sum(on_it.values()) for used_bytes, on_it in zip(used, models, strict=True)]
    busiest, guests = beside_models.index(max(beside_models)), (generator_bytes, games)
    return [
        _card_use(card, models[number], programs.get(card.id, {}), *(guests if number == busiest else (0, {})))
        for number, card in enumerate(cards)
    ]


def snapshot_of(view: MachineView, programs: Programs, games: Mapping[str, int]) -> Snapshot:
    """Who holds each card. `games` is what `serve` has measured each game to hold."""
    games = {name: size for name, size in games.items() if not any(name in each for each in programs.values())}
    rows = {row.name[:_NAME_CHARACTERS]: row for row in view.residents[:_MOST_NAMED]}
    latest_first = sorted(holds_of(view.ledger, HoldKind.ORDER).values(), key=lambda hold: -hold.since)
    orders = (hold.program or hold.purpose for hold in latest_first)
    return Snapshot(
        at=round(view.observation.at, 1),
        cards=_card_uses(view, programs, games),
        on_gpu={name: int(100 * view.server.share_on_the_gpu(row)) for name, row in rows.items()},
        helpers=tuple(name for name, row in rows.items() if view.server.state_of(row).is_only_a_helper),
        set_aside_for=next(orders, ""),
        is_spilling=view.observation.is_overflowing,
    )
