"""gpu-scaler estimate: how fast the machine is. A flag comes first, then the server's history, then the card's name."""

from dataclasses import dataclass, replace
from functools import cache

from gpu_scaler.core.memory.cards import Reading
from gpu_scaler.core.planner.costs import rated_bytes_per_second
from vram_estimator.hardware import parse_gpu_speed, parse_ram_speed
from vram_estimator.speed import Speeds
from vram_estimator.units import InputError


@dataclass(frozen=True)
class SpeedFlags:
    gpu: str | None = None
    ram: str | None = None
    # An Open WebUI whose history is to be used.
    url: str | None = None


@cache
def _learned(url: str | None, ollama: str) -> Speeds | None:
    """By Open WebUI, or else by a `serve` on this machine."""
    from gpu_scaler.cli.learned_speeds import learned_speeds

    by_server = learned_speeds(url)
    return next(iter(by_server.values())) if len(by_server) == 1 else by_server.get(ollama)


def speeds_for(flags: SpeedFlags, cards: Reading, are_read_here: bool, ollama: str) -> tuple[Speeds, str]:
    """And a sentence that says where they are from."""
    rated = rated_bytes_per_second(cards)
    is_another_card = flags.gpu or (rated and not are_read_here)
    doubt, learned = "", None
    if not is_another_card and (flags.url or (are_read_here and ollama)):
        try:
            learned = _learned(flags.url, ollama)
        except InputError as error:
            doubt = f" The server's history was not read: {error}."
    speeds = learned or Speeds()
    if flags.ram:
        speeds = replace(speeds, ram_bytes_per_second=parse_ram_speed(flags.ram))
    if learned:
        return speeds, "Speeds are from the replies of this server."
    if stated := parse_gpu_speed(flags.gpu) if flags.gpu else rated:
        speeds = replace(speeds, gpu_bytes_per_second=stated)
    card = f"{speeds.gpu_bytes_per_second / 1e9:.0f} GB/s" + ("" if stated else " (a guess; give --gpu)")
    ram = f"{speeds.ram_bytes_per_second / 1e9:.0f} GB/s" + ("" if flags.ram else " (a guess; give --ram-speed)")
    return speeds, f"Speeds are for a card of {card} and RAM of {ram}.{doubt}"
