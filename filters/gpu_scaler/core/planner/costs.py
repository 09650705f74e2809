"""How long a load, a prompt, a picture and a token take on a server. steps/learn.py corrects that by its replies."""

from functools import lru_cache

from gpu_scaler.core.memory.cards import Reading
from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.state.ledger import Pace, ServerState
from gpu_scaler.core.state.view import ModelView
from vram_estimator.hardware import rated_card
from vram_estimator.speed import Speeds, Traffic, traffic_of, usual_load_seconds

USUAL_REPLY_TOKENS, SMALL_JOB_TOKENS = 300, 20
# A few short replies say little of the next.
_LEAST_REPLY_TOKENS = 100
# A chat goes on, so a placement is priced over several replies.
CHAT_TOKENS = 2000
# No card is so slow that RAM comes nearer to it than this, whatever a disturbed reply has shown.
_LEAST_GPU_LEAD = 3
# What has spilled is read over the bus, which is 14 to 40 times slower than a card's own memory.
_SPILL_SLOWDOWN = 24
USUAL_SPEEDS = Speeds()
_rated_card = lru_cache(maxsize=16)(rated_card)


def rated_bytes_per_second(cards: Reading) -> float | None:
    """Of the largest card, if its name is known."""
    largest = max(cards, key=lambda card: card.total_bytes, default=None)
    rated = _rated_card(largest.name, largest.total_bytes) if largest else None
    return rated.bytes_per_second if rated else None


def speeds_of(server: ServerState, reading: Reading | None) -> Speeds:
    if server.gpu_slowness:
        known = USUAL_SPEEDS.with_a_slower_card(server.gpu_slowness)
    else:
        known = Speeds(rated_bytes_per_second(reading or ()) or USUAL_SPEEDS.gpu_bytes_per_second)
    ram_bytes_per_second = USUAL_SPEEDS.ram_bytes_per_second / (server.ram_slowness or 1)
    ram_bytes_per_second = min(ram_bytes_per_second, known.gpu_bytes_per_second / _LEAST_GPU_LEAD)
    return Speeds(known.gpu_bytes_per_second, ram_bytes_per_second, known.step_seconds, server.reading_slowness or 1)


class Costs:
    """For one request's model under one set of options. A `num_gpu` of None is Ollama's own fit."""

    def __init__(self, view: ModelView, sizing: Sizing) -> None:
        self._sizing, self._speeds = sizing, speeds_of(view.server, view.observation.reading)
        self._prompt_tokens = min(view.request.prompt_tokens, sizing.context)
        pace, self._pictures = view.state.pace or Pace(), view.request.pictures
        self.load_seconds = pace.load_seconds or usual_load_seconds(sizing.pricing.profile.file_bytes)
        self.usual_tokens = max(SMALL_JOB_TOKENS, pace.reply_tokens or USUAL_REPLY_TOKENS)
        self.reply_tokens = max(_LEAST_REPLY_TOKENS, self.usual_tokens)

    def token_seconds(self, layers: int, num_gpu: int | None) -> float:
        return self._speeds.token_seconds(traffic_under(self._sizing, layers, num_gpu, self._prompt_tokens))

    def spill_seconds(self, layers: int, num_gpu: int | None) -> float:
        """What a token would take longer if all that is on the cards had spilled."""
        gpu_bytes = traffic_under(self._sizing, layers, num_gpu, self._prompt_tokens).gpu_bytes
        return _SPILL_SLOWDOWN * self._speeds.gpu_seconds(Traffic(gpu_bytes))

    def reading_seconds(self, layers: int, num_gpu: int | None) -> float:
        traffic = traffic_under(self._sizing, layers, num_gpu, self._prompt_tokens // 2)
        return self._speeds.reading_seconds(traffic, self._prompt_tokens, self._sizing.pricing.run.batch)

    def move_seconds(self, layers: int, num_gpu: int | None) -> float:
        """A load loses the prompt cache."""
        return self.load_seconds + self.reading_seconds(layers, num_gpu)

    def reply_seconds(self, layers: int, num_gpu: int | None) -> float:
        """With the request's pictures. Under a partial count, Ollama from 0.30 on encodes those on the CPU."""
        pricing = self._sizing.pricing
        tower = pricing.profile.projector or pricing.profile.tower
        is_in_ram = not layers or (
            num_gpu is not None and layers < pricing.total_layers and self._sizing.engine.fits_itself
        )
        picture_seconds = self._speeds.picture_seconds(tower, is_in_ram) if tower and self._pictures else 0
        return self.reply_tokens * self.token_seconds(layers, num_gpu) + self._pictures * picture_seconds


@lru_cache(maxsize=64)
def traffic_under(sizing: Sizing, layers: int, num_gpu: int | None, filled_tokens: int) -> Traffic:
    moves_experts_first = num_gpu is None and sizing.scheduler.offloads_experts
    return traffic_of(sizing.pricing, min(layers, sizing.total_layers), filled_tokens, moves_experts_first)
