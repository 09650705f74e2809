"""What things cost in seconds: a load, reading a prompt again, and tokens. Placing, raising, waiting, routing and
status lines all go by this. It starts from the card's name and usual figures, and learns each server's from replies.
"""

from functools import lru_cache

from gpu_scaler.core.memory.cards import Reading
from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.state.ledger import Pace, Placement, ServerState
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Timing
from vram_estimator.hardware import rated_card
from vram_estimator.speed import Speeds, Traffic, traffic_of, usual_load_seconds

USUAL_REPLY_TOKENS, SMALL_JOB_TOKENS = 300, 20
# A few short replies say little of the next.
_LEAST_REPLY_TOKENS = 100
# A chat goes on, so a placement is priced over several replies.
CHAT_TOKENS = 2000
# No card is so slow that RAM comes nearer to it than this, whatever a disturbed reply has shown.
_LEAST_GPU_LEAD = 3
# The first token comes with the prompt, so a very short reply says little of the rate. So does a short prompt.
_LEAST_TIMED_TOKENS, _LEAST_TIMED_PROMPT_TOKENS = 4, 512
# What has spilled is read over the bus, which is 14 to 40 times slower than a card's own memory.
_SPILL_SLOWDOWN = 24
# A record wears off, since a machine can change.
_RECORD_WEAR, _MOST_RECORDS = 1.02, 8
_USUAL = Speeds()
_rated_card = lru_cache(maxsize=16)(rated_card)


def rated_bytes_per_second(cards: Reading) -> float | None:
    """Of the largest card, if its name is known."""
    largest = max(cards, key=lambda card: card.total_bytes, default=None)
    rated = _rated_card(largest.name, largest.total_bytes) if largest else None
    return rated.bytes_per_second if rated else None


def speeds_of(server: ServerState, reading: Reading | None) -> Speeds:
    if server.gpu_slowness:
        known = _USUAL.with_a_slower_card(server.gpu_slowness)
    else:
        known = Speeds(rated_bytes_per_second(reading or ()) or _USUAL.gpu_bytes_per_second)
    ram_bytes_per_second = _USUAL.ram_bytes_per_second / (server.ram_slowness or 1)
    ram_bytes_per_second = min(ram_bytes_per_second, known.gpu_bytes_per_second / _LEAST_GPU_LEAD)
    return Speeds(known.gpu_bytes_per_second, ram_bytes_per_second, known.step_seconds, server.reading_slowness or 1)


class Costs:
    """For one request's model under one set of options. A `num_gpu` of None is Ollama's own fit."""

    def __init__(self, view: ModelView, sizing: Sizing) -> None:
        self._sizing, self._speeds = sizing, speeds_of(view.server, view.observation.reading)
        self._prompt_tokens = min(view.request.prompt_tokens, sizing.context)
        pace, is_a_chat = view.state.pace or Pace(), view.request.role in (Role.CHAT, Role.LEADING_TASK)
        self.load_seconds = pace.load_seconds or usual_load_seconds(sizing.pricing.profile.file_bytes)
        self.reply_tokens = max(_LEAST_REPLY_TOKENS, pace.reply_tokens or USUAL_REPLY_TOKENS)
        self.tokens_ahead = max(CHAT_TOKENS, self.reply_tokens) if is_a_chat else SMALL_JOB_TOKENS

    def token_seconds(self, layers: int, num_gpu: int | None) -> float:
        return self._speeds.token_seconds(_traffic(self._sizing, layers, num_gpu, self._prompt_tokens))

    def spill_seconds(self, layers: int, num_gpu: int | None) -> float:
        """What a token would take longer if all that is on the cards had spilled."""
        gpu_bytes = _traffic(self._sizing, layers, num_gpu, self._prompt_tokens).gpu_bytes
        return _SPILL_SLOWDOWN * self._speeds.gpu_seconds(Traffic(gpu_bytes))

    def reading_seconds(self, layers: int, num_gpu: int | None) -> float:
        traffic = _traffic(self._sizing, layers, num_gpu, self._prompt_tokens // 2)
        return self._speeds.reading_seconds(traffic, self._prompt_tokens, self._sizing.pricing.run.batch)

    def move_seconds(self, layers: int, num_gpu: int | None) -> float:
        """A load loses the prompt cache."""
        return self.load_seconds + self.reading_seconds(layers, num_gpu)

    def reply_seconds(self, layers: int, num_gpu: int | None) -> float:
        return self.reply_tokens * self.token_seconds(layers, num_gpu)

    def answer_seconds(self, layers: int, num_gpu: int | None) -> float:
        return self.reading_seconds(layers, num_gpu) + self.chat_seconds(layers, num_gpu)

    def chat_seconds(self, layers: int, num_gpu: int | None, written_tokens: int = 0) -> float:
        """For the tokens to come. A placement that has written many will write as many again."""
        return max(self.tokens_ahead, written_tokens) * self.token_seconds(layers, num_gpu)


def _traffic(sizing: Sizing, layers: int, num_gpu: int | None, filled_tokens: int) -> Traffic:
    moves_experts_first = num_gpu is None and sizing.scheduler.offloads_experts
    return traffic_of(sizing.pricing, min(layers, sizing.total_layers), filled_tokens, moves_experts_first)


def averaged(earlier: float, latest: float) -> float:
    return round(earlier * 0.7 + latest * 0.3 if earlier else latest, 6)


def _traffic_of_a_reply(sizing: Sizing, placement: Placement, timing: Timing) -> Traffic:
    return _traffic(sizing, placement.layers, placement.num_gpu, timing.prompt_tokens + timing.tokens // 2)


def slowdown_of(pace: Pace, sizing: Sizing, placement: Placement, timing: Timing) -> float | None:
    """How many times longer its tokens took than the record for these layers, which this updates. None if untimed."""
    if timing.tokens < _LEAST_TIMED_TOKENS or not timing.writing_seconds or placement.settled_at is None:
        return None
    slowness = timing.token_seconds / _USUAL.token_seconds(_traffic_of_a_reply(sizing, placement, timing))
    record = pace.records.pop(key := str(placement.layers), slowness)
    pace.records = dict(list(pace.records.items())[1 - _MOST_RECORDS :]) | {key: min(slowness, record * _RECORD_WEAR)}
    return slowness / record


def learn_from_a_reply(view: ModelView, pace: Pace, placement: Placement, timing: Timing) -> None:
    server = view.server
    placement.written_tokens += timing.tokens
    began_at = view.now - timing.writing_seconds - timing.prompt_seconds
    waited_for_the_load = placement.made_at < began_at <= (placement.settled_at or 0)
    if waited_for_the_load:
        pace.load_seconds = averaged(pace.load_seconds, began_at - placement.made_at)
    if view.request.role is Role.CHAT:
        pace.reply_tokens = averaged(pace.reply_tokens, timing.tokens)
    if timing.tokens < _LEAST_TIMED_TOKENS:
        return
    comparable_seconds = pace.token_seconds if pace.share == placement.share else 0
    pace.token_seconds = averaged(comparable_seconds, timing.token_seconds)
    pace.share = placement.share
    # Replies that run together slow each other, and a load that was never seen may have lain otherwise.
    if not (sizing := view.sizing(placement.options)) or view.fellow_holds() or placement.settled_at is None:
        return
    _learn_a_rate(view, _traffic_of_a_reply(sizing, placement, timing), timing.token_seconds)
    if waited_for_the_load and placement.layers and timing.prompt_tokens >= _LEAST_TIMED_PROMPT_TOKENS:
        speeds = speeds_of(server, view.observation.reading)
        traffic = _traffic(sizing, placement.layers, placement.num_gpu, timing.prompt_tokens // 2)
        expected_seconds = speeds.reading_seconds(traffic, timing.prompt_tokens, sizing.pricing.run.batch)
        slowness = speeds.reading_factor * timing.prompt_seconds / expected_seconds
        server.reading_slowness = averaged(server.reading_slowness, slowness)


def _learn_a_rate(view: ModelView, traffic: Traffic, token_seconds: float) -> None:
    """A model that is partly in RAM spends most of its time there, so it teaches the speed of that."""
    server = view.server
    if not traffic.ram_bytes:
        server.gpu_slowness = averaged(server.gpu_slowness, token_seconds / _USUAL.gpu_seconds(traffic))
        return
    speeds = speeds_of(server, view.observation.reading)
    if speeds.ram_seconds(traffic) > speeds.gpu_seconds(traffic) / 2:
        ram_seconds = max(token_seconds / 3, token_seconds - speeds.gpu_seconds(traffic))
        server.ram_slowness = averaged(server.ram_slowness, ram_seconds / _USUAL.ram_seconds(traffic))
