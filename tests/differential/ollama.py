"""An Ollama in memory. Its rules are those of `server/sched.go` and `llm/server.go`, and it imports nothing of ours."""

import asyncio
import hashlib
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import accumulate

from differential.footprint import Footprint, recorded_loads, runs_llama_server
from rig.card import GIB, MIB

OUT_OF_MEMORY = "an error was encountered while running the model: CUDA error: out of memory"
FOR_EVER_SECONDS = (1 << 63) // 10**9
LOAD_SECONDS, TOKEN_SECONDS, WORDS = 1.5, 0.2, ("One", " two", " three")
_MODELS_PER_CARD = 3
# The clock of a trace runs by those. The seconds that people wait are counted beside it, by the paced card's figures.
_GPU_BYTES_PER_SECOND, _RAM_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 369e9, 24.7e9, 1.5e9
_GPU_READING_SPEED_UP, _CPU_READING_SPEED_UP, _BUS_BYTES_PER_SECOND, _BATCH = 38, 3.4, 13e9, 512


class OllamaError(Exception):
    pass


@dataclass
class Card:
    total: int
    # As on Windows: nothing fails, and llama-server sees only its own memory.
    spills: bool = False
    # By holder: a program's name, or a runner.
    held: Counter = field(default_factory=Counter)

    @property
    def free(self):
        return max(0, self.total - sum(self.held.values()))

    @property
    def spilled(self):
        return max(0, sum(self.held.values()) - self.total)

    def refuses(self, size):
        return size > self.free and not self.spills


@dataclass(frozen=True)
class Layout:
    layers: int
    # Per card, without the driver's context.
    held: tuple[int, ...]
    size: int
    size_vram: int
    # What lies in RAM of the experts of layers that are on a card.
    experts_in_ram: int = 0


def _poured(sizes, rooms):
    """How many of these layers each card takes, in turn."""
    counts, rest = [], list(sizes)
    for room in rooms:
        counts.append(taken := sum(total <= room for total in accumulate(rest)))
        rest = rest[taken:]
    return counts


def _shared_out(count, shares):
    bounds = [round(count * bound / sum(shares)) for bound in accumulate(shares)]
    return [bound - earlier for earlier, bound in zip([0, *bounds], bounds, strict=False)]


def disk_seconds(footprint):
    return footprint.file_bytes / _DISK_BYTES_PER_SECOND


def _layout(footprint, counts):
    layers, held, start = sum(counts), [], 0
    for count in counts:
        held.append(count and sum(footprint.layers[start : start + count]) + footprint.buffer_bytes(layers))
        start += count
    cards_used = sum(map(bool, counts))
    listed = sum(footprint.layers[:layers]) + cards_used * footprint.listed_buffer_bytes(layers)
    size = listed if layers == footprint.whole else max(listed + 1, footprint.listed_size_bytes(layers))
    return Layout(layers, tuple(held), size, listed)


class EarlierRules:
    """Before 0.30."""

    def __init__(self, footprint_for, free):
        self.batch, self.footprint = 512, footprint_for(512)
        self._free = free

    def _spare(self, count):
        """The llama.cpp runner guesses its buffer for any count, and keeps a block spare. Its own engine measures."""
        footprint, held_back = self.footprint, self.footprint.buffer_bytes(count)
        if footprint.shape.arch == "llama":
            buffers = map(footprint.listed_buffer_bytes, (footprint.whole - 1, footprint.whole))
            held_back = max(buffers) + footprint.first_block_bytes
        return [max(0, free - 457 * MIB - held_back) for free in self._free]

    def _fitting(self, count):
        spare, sizes = self._spare(count), self.footprint.layers[:count]
        alone = [each * (number == spare.index(max(spare))) for number, each in enumerate(spare)]
        return _poured(sizes, alone if sum(sizes) <= max(spare) else spare)

    def needs_an_eviction(self, count):
        count = self.footprint.whole if count is None else count
        return sum(self._fitting(count)) < count

    def layout(self, count, _):
        """None if its search for a factor never ends, since floats from 16 up lie too far apart."""
        footprint = self.footprint
        if count is None:
            count = next(n for n in range(footprint.whole, -1, -1) if sum(self._fitting(n)) == n)
        if sum(self._fitting(count)) == count or not any(spare := self._spare(count)):
            return _layout(footprint, self._fitting(count))
        with_output = footprint.output_bytes + sum(footprint.layers[: count - 1])
        if max(with_output, sum(footprint.layers[:count])) > 16 * sum(spare):
            return None
        return _layout(footprint, _shared_out(count, spare))


class LaterRules:
    """From 0.30 on."""

    def __init__(self, footprint_for, free, cache_tokens, batch):
        plain = footprint_for(512)
        shape = plain.shape
        guess = plain.file_bytes + 4 * shape.blocks * shape.kv_heads * (shape.width // shape.heads) * cache_tokens
        roomiest = free.index(max(free))
        self._cards = [number == roomiest or guess > 0.8 * free[roomiest] for number in range(len(free))]
        usable = sum(each for each, is_used in zip(free, self._cards, strict=True) if is_used)
        has_room = guess <= 0.75 * usable and guess + 768 * MIB <= 0.8 * usable
        self.batch = batch or (1024 if cache_tokens > 4096 and has_room and not plain.embeds else 512)
        self.footprint = footprint_for(self.batch)
        self._is_crowded = guess + 768 * MIB * (self.batch > 512) > 0.8 * usable

    def needs_an_eviction(self, count):
        return self._is_crowded and count in (None, self.footprint.whole)

    def layout(self, count, free):
        footprint, free = self.footprint, [each * is_used for each, is_used in zip(free, self._cards, strict=True)]
        shares = [each or is_used for each, is_used in zip(free, self._cards, strict=True)]
        by_shares = _layout(footprint, _shared_out(footprint.whole if count is None else count, shares))
        # Its own fit changes nothing if the usual split leaves enough on every card.
        if count is not None or all(
            held <= each - GIB for held, each in zip(by_shares.held, free, strict=True) if held
        ):
            return by_shares

        def fitted(most):
            rooms = [each - GIB - footprint.buffer_bytes(most) for each in free]
            return _layout(footprint, _poured(footprint.layers[:most], rooms))

        if (whole := fitted(footprint.whole)).layers == footprint.whole:
            return whole
        rooms = tuple(max(0, each - GIB) for each in free)
        without_experts = sum(footprint.layers) - footprint.expert_bytes + footprint.buffer_bytes(footprint.whole)
        if footprint.expert_bytes and sum(rooms) >= without_experts:
            # It fills the room with experts, a third of a block's at a time.
            piece = footprint.expert_bytes // (3 * footprint.shape.blocks)
            held = tuple(room - min(room, (sum(rooms) - without_experts) % piece) for room in rooms)
            in_ram = max(0, without_experts + footprint.expert_bytes - sum(held))
            return Layout(footprint.whole, held, sum(held) + footprint.output_bytes, sum(held), in_ram)
        return fitted(footprint.whole - 1)


@dataclass(eq=False)
class Runner:
    layout: Layout
    # (num_ctx, num_batch, num_gpu), as they were asked for.
    asked: tuple
    batch: int
    keep_seconds: float
    footprint: Footprint
    # The conversation whose prompt it has read.
    cached: str = ""
    users: int = 0
    expiry: asyncio.TimerHandle | None = None
    expires_at: float = 0
    slot: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def _share_in_ram(self):
        footprint, layout = self.footprint, self.layout
        dense_share = 1 - sum(footprint.layers[: layout.layers]) / sum(footprint.layers)
        return dense_share + layout.experts_in_ram * footprint.used_share / footprint.active_bytes

    @property
    def token_seconds(self):
        share = self._share_in_ram
        return self.footprint.active_bytes * (share / _RAM_BYTES_PER_SECOND + (1 - share) / _GPU_BYTES_PER_SECOND)

    def token_seconds_on(self, cards):
        """What has spilled is read over the bus."""
        spilled = sum(min(card.spilled, card.held[self]) for card in cards)
        share = spilled / max(1, sum(card.held[self] for card in cards))
        over_the_bus = self.footprint.active_bytes * (1 - self._share_in_ram) * share
        return self.token_seconds + over_the_bus * (1 / _BUS_BYTES_PER_SECOND - 1 / _GPU_BYTES_PER_SECOND)

    def reading_seconds(self, tokens):
        if not self.layout.layers:
            return tokens * self.token_seconds / _CPU_READING_SPEED_UP
        copied = self.layout.experts_in_ram + sum(self.footprint.layers[self.layout.layers :])
        computing = self.footprint.active_bytes / _GPU_BYTES_PER_SECOND / _GPU_READING_SPEED_UP
        return tokens * (computing + copied / _BUS_BYTES_PER_SECOND / _BATCH)

    def serves(self, context, batch, count):
        same_batch = batch == self.asked[1] or (batch or 512) == self.batch
        return context == self.asked[0] and same_batch and count in (None, self.asked[2])


def _seconds(keep_alive):
    text = str(keep_alive)
    seconds = float(text.rstrip("smh")) * {"m": 60, "h": 3600}.get(text[-1], 1)
    return FOR_EVER_SECONDS if seconds < 0 else seconds


class Ollama:
    def __init__(self, trace, cards, models):
        self._trace, self.cards, self.models = trace, cards, {model.name: model for model in models}
        self._is_later, self._one_load_at_a_time = runs_llama_server(trace.version), asyncio.Lock()
        self.runners, self.requests = {}, 0
        # Loads, crashes and hangs, and by name how often a model that was staying has been put out.
        self.counts, self.evicted = Counter(), Counter()
        self._others_at_last_load = [0] * len(cards)
        # Is told how many seconds longer a load would have taken in life.
        self.on_load = lambda _: None

    def _row(self, name):
        return {"name": name, "model": name, "digest": hashlib.sha256(name.encode()).hexdigest()}

    def tags(self):
        return {"models": list(map(self._row, self.models))}

    def ps(self):
        def listed(runner):
            expires_at = datetime.fromtimestamp(runner.expires_at or time.time() + runner.keep_seconds, UTC)
            sizes = {"size": runner.layout.size, "size_vram": runner.layout.size_vram}
            return sizes | {"context_length": runner.asked[0], "expires_at": expires_at.isoformat()}

        return {"models": [self._row(name) | listed(runner) for name, runner in self.runners.items()]}

    def _drop(self, runner):
        self.runners = {name: other for name, other in self.runners.items() if other is not runner}
        for card in self.cards:
            card.held.pop(runner, None)

    def unload(self, name):
        """At once, or when its last request has ended."""
        if runner := self.runners.get(name):
            runner.keep_seconds, runner.expires_at = 0, time.time()
            if not runner.users:
                self._drop(runner)

    async def _unload_and_wait(self, name):
        runner = self.runners[name]
        while self.runners.get(name) is runner:
            self.unload(name)
            await asyncio.sleep(0.1 * runner.users)

    def _free_as_seen(self):
        return [card.total if card.spills and self._is_later else card.free for card in self.cards]

    def _rules(self, model, context, batch):
        trace, listed = self._trace, sum(runner.layout.size_vram for runner in self.runners.values())
        held = [sum(card.held[runner] for runner in self.runners.values()) for card in self.cards]
        free = self._free_as_seen()
        if self._is_later and self.runners and not trace.spills:
            free = [c.total - o - h for c, o, h in zip(self.cards, self._others_at_last_load, held, strict=True)]
        shares = [listed * each // max(1, sum(held)) for each in held]
        free = [max(0, min(each, c.total - share)) for c, each, share in zip(self.cards, free, shares, strict=True)]

        def footprint_for(picked):
            recorded_batch = picked if context > 4096 else 512
            hidden = (trace.slots, trace.cache_type, model.error)
            return Footprint(trace.version, model.shape, context, recorded_batch, *hidden)

        if self._is_later:
            return LaterRules(footprint_for, free, context * trace.slots, batch)
        return EarlierRules(footprint_for, free)

    async def _load(self, model, context, batch, asked_count):
        if model.name in self.runners:
            await self._unload_and_wait(model.name)
        while True:
            rules = self._rules(model, context, batch)
            count = asked_count and min(asked_count, rules.footprint.whole)
            is_crowded = len(self.runners) >= _MODELS_PER_CARD * len(self.cards)
            if not (self.runners and (is_crowded or (count != 0 and rules.needs_an_eviction(count)))):
                break
            name = min(self.runners, key=lambda n: (self.runners[n].users > 0, self.runners[n].keep_seconds, n))
            self.evicted[name] += 1
            await self._unload_and_wait(name)
        self.counts["loads"] += 1
        ours = [sum(card.held[runner] for runner in self.runners.values()) for card in self.cards]
        self._others_at_last_load = [c.total - c.free - held for c, held in zip(self.cards, ours, strict=True)]
        if not (layout := rules.layout(count, self._free_as_seen())):
            self.counts["hangs"] += 1
            raise OllamaError("it never answers")
        runner = Runner(
            layout, (context, batch, asked_count), rules.batch, _seconds(self._trace.keep_alive), rules.footprint
        )
        needs = [held and held + self._trace.driver_bytes for held in layout.held]
        if any(card.refuses(need) for card, need in zip(self.cards, needs, strict=True)):
            raise self._crash(runner)
        for card, need in zip(self.cards, needs, strict=True):
            card.held[runner] = need
        await asyncio.sleep(LOAD_SECONDS)
        self.on_load(disk_seconds(rules.footprint))
        self.runners[model.name] = runner

    def _crash(self, runner):
        self.counts["crashes"] += 1
        for each in (runner, *self.runners.values()) if self._is_later else (runner,):
            self._drop(each)
        return OllamaError(OUT_OF_MEMORY)

    @asynccontextmanager
    async def _runner_for(self, body):
        model, options = self.models[body["model"]], body.get("options") or {}
        count = options.get("num_gpu", -1)
        asked = options.get("num_ctx", model.default_context), options.get("num_batch"), None if count < 0 else count

        def is_served():
            return model.name in self.runners and self.runners[model.name].serves(*asked)

        self.requests += 1
        try:
            if not is_served():
                async with self._one_load_at_a_time:
                    if not is_served():
                        await self._load(model, *asked)
            runner = self.runners[model.name]
            if runner.expiry:
                runner.expiry.cancel()
            if body.get("keep_alive") is not None:
                runner.keep_seconds = _seconds(body["keep_alive"])
            runner.users += 1
            try:
                yield runner
            finally:
                runner.users, runner.expires_at = runner.users - 1, time.time() + runner.keep_seconds
                if not runner.users:
                    runner.expiry = asyncio.get_running_loop().call_later(runner.keep_seconds, self._drop, runner)
        finally:
            self.requests -= 1

    async def load(self, body):
        async with self._runner_for(body):
            pass

    async def chat(self, body, ask):
        """The words after those that were said already. `ask` is the trace's, and its accident happens once."""
        said = body["messages"][-1]["content"] if body["messages"][-1]["role"] == "assistant" else ""
        async with self._runner_for(body) as runner, runner.slot:
            ask.layout = runner.layout
            if ask.conversation not in ("", runner.cached):
                ask.seconds += runner.reading_seconds(ask.prompt_tokens)
                runner.cached = ask.conversation
            ask.token_seconds = runner.token_seconds_on(self.cards)
            ask.spilled = sum(card.spilled for card in self.cards if card.held[runner])
            if (body.get("options") or {}).get("num_predict") == 1:
                return
            for number in range(len(said.split()), len(WORDS)):
                await asyncio.sleep(TOKEN_SECONDS)
                ask.seconds += ask.tokens / len(WORDS) * ask.token_seconds - TOKEN_SECONDS
                if runner not in self.runners.values():
                    raise OllamaError(OUT_OF_MEMORY)
                accident = ask.take_accident() if number == 2 else ""
                if accident == "dropped":
                    raise ConnectionError
                failing = (card for card in self.cards if card.held[runner] and not card.spills)
                least_free = min((card.free for card in failing), default=None)
                working_bytes = self._trace.scratch_bytes + ask.extra_bytes
                if least_free is not None and (least_free < working_bytes or accident == "burst"):
                    raise self._crash(runner)
                yield WORDS[number]


def errors_against_the_record():
    """For each real load that its sizes were not read off: the error in layers, and as a share of the bytes."""

    def error(load):
        version, options, free = load["version"], load["options"], load["free_bytes"]

        def footprint_for(batch):
            return Footprint(version, load["shape"], options["num_ctx"], batch)

        is_later = runs_llama_server(version)
        rules = (
            LaterRules(footprint_for, free, options["num_ctx"], None) if is_later else EarlierRules(footprint_for, free)
        )
        layout = rules.layout(options.get("num_gpu"), free)
        return layout.layers - load["layers"], (sum(layout.held) - sum(load["held"])) / max(1, sum(load["held"]))

    return [error(load) for load in recorded_loads() if load["use"] == "check"]
