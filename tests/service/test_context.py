"""The context goes before layers and grows with a chat, and nothing is cut in silence."""

import asyncio
import json
import math
import random

import pytest
from aiohttp import web

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.ollama.routes import CHAT
from gpu_scaler.service.placer import Origin
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.retry import streamed_reply, whole_reply
from rig.card import GIB, MIB, Card
from rig.scripted import LATER, MODEL, NO_RAM, Exporter, ScriptedOllama
from rig.service import replies_recorded, service_for

TOO_LONG = "the prompt is longer than the context length currently available to the model"
# A reply comes in few lines, each of which stands for this many tokens.
TOKENS_IN_A_WORD = 250


class Cutting(ScriptedOllama):
    """As Ollama does, it cuts a prompt that is too long unless it is told not to, and shifts a full context."""

    characters_per_token, counts, was_cut = 4, False, False

    def __init__(self, card):
        super().__init__(card, "llama-3b", LATER)
        self.cuts, self.reply_words = 0, 0

    async def _chat(self, request, name, body):
        self.chats.append(body)
        if not (runner := await self._runner_for(name, body)):
            return self._failed_load()
        asked, *begun = (message["content"] for message in body["messages"])
        said = len(begun[0].split()) if begun else 0
        prompt_tokens = math.ceil(len(asked) / self.characters_per_token) + said * TOKENS_IN_A_WORD
        if prompt_tokens >= runner.context and body.get("truncate") is False:
            counted = f"request ({prompt_tokens} tokens) exceeds the available context size ({runner.context} tokens)"
            return web.json_response({"error": counted if self.counts else TOO_LONG}, status=400)
        left_tokens = (self.reply_words - said) * TOKENS_IN_A_WORD
        tokens = min(left_tokens, body.get("options", {}).get("num_predict", left_tokens))
        self.cuts += prompt_tokens + tokens > runner.context
        # What an earlier attempt has streamed stays in the reply.
        was_cut_before = self.was_cut and body.get("stream") is not False
        self.was_cut = was_cut_before or (tokens > 1 and prompt_tokens + tokens > runner.context)
        words = [f" w{number}" for number in range(said, said + tokens // TOKENS_IN_A_WORD)]
        end = {"done": True, "done_reason": "length" if tokens < left_tokens else "stop", "eval_count": tokens}
        end |= {"prompt_eval_count": min(prompt_tokens, runner.context)}
        if body.get("stream") is False:
            return web.json_response(end | {"message": {"role": "assistant", "content": "".join(words)}})
        lines = [{"message": {"role": "assistant", "content": word}, "done": False} for word in words]
        lines.append(end | {"message": {"role": "assistant", "content": ""}})
        return web.Response(text="".join(json.dumps(line) + "\n" for line in lines))


async def answer(service, payload, told=None):
    """The words, and why it ended."""
    client = service.server.client

    async def warn(line):
        (told if told is not None else []).append(line)

    origin = Origin(conversation="c", leeway=CHAT.leeway, warn=warn)
    job = service.runtime.job(service.valves, service.server, payload, origin)
    try:
        assert await job.begin()
        if payload["stream"]:
            sent = streamed_reply(job, CHAT, lambda each: client.lines(each.route.path, each.payload), Reply())
            lines = [json.loads(line) async for line in sent]
        else:
            lines = [await whole_reply(job, CHAT, lambda each: client.call(each.route.path, each.payload, 10))]
    finally:
        job.end()
        await replies_recorded()
    return "".join(line["message"]["content"] for line in lines).split(), lines[-1]["done_reason"]


def chat(text, stream=True, **options):
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], "stream": stream, "options": options}


@pytest.fixture
def ollama(tmp_path):
    """The model is whole with a context of about 13,000."""
    card = Card(tmp_path, 4608 * MIB)
    card.set(runtime=300 * MIB, scratch=32 * MIB)
    with Cutting(card) as server, Exporter(card) as server.exporter:
        yield server


@pytest.mark.parametrize("seed", range(4))
async def test_nothing_is_cut_that_no_filter_keeps(ollama, seed):
    rng, shortened = random.Random(seed), 0
    async with service_for(ollama.url, ollama.exporter if seed % 4 else None, cooldown_seconds=0) as service:
        for _ in range(12):
            context, limit = rng.choice([8192, 20_000, 32_768]), rng.choice([None, None, 1000, 9000])
            prompt_tokens, ollama.reply_words = (
                int(context * rng.random() ** 3 / unit) + 1 for unit in (1, TOKENS_IN_A_WORD)
            )
            # The filter can only guess how text is counted.
            ollama.characters_per_token = rng.choice([0.5, 1, 4, 8])
            text = ("word " * 8 * context)[: int(prompt_tokens * ollama.characters_per_token)]
            payload = chat(text, rng.random() < 0.7, num_ctx=context, **({"num_predict": limit} if limit else {}))
            words = min(ollama.reply_words, (limit or context) // TOKENS_IN_A_WORD)
            ollama.cuts, ollama.chats = 0, []
            said, reason = await answer(service, payload)
            # Towards a limit, the filter takes each line for one token. So here a reply can pass it.
            assert len(said) >= words and said == [f"w{n}" for n in range(len(said))]
            assert (reason == "stop") == (len(said) == ollama.reply_words)
            assert not ollama.cuts or prompt_tokens + 1 + len(said) * TOKENS_IN_A_WORD > context
            shortened += ollama.chats[0]["options"]["num_ctx"] < context
    assert shortened


async def test_the_valve_keeps_the_context_that_was_asked_for(ollama):
    ollama.reply_words = 1
    for is_on, context, is_whole in ((False, 32_768, False), (True, 12_288, True)):
        ollama.crash()
        async with service_for(ollama.url, ollama.exporter, flexible_context=is_on) as service:
            await answer(service, chat("Hi", num_ctx=32_768))
        assert (ollama.runners[MODEL].context, ollama.loaded.layers == 29) == (context, is_whole)


async def test_a_reply_that_cannot_be_continued_keeps_its_context(ollama):
    ollama.reply_words = 1
    async with service_for(ollama.url, ollama.exporter) as service:
        await answer(service, chat("Hi", num_ctx=32_768) | {"format": "json"})
    assert ollama.runners[MODEL].context == 32_768


async def test_a_client_that_forbids_cutting_gets_its_error_only_at_its_own_context(ollama):
    ollama.card.set(total=4 * GIB)
    async with service_for(ollama.url, ollama.exporter) as service:
        with pytest.raises(UpstreamError, match="longer than the context"):
            await answer(service, chat(" " * 200_000, num_ctx=32_768) | {"truncate": False})
    assert ollama.runners[MODEL].context == 32_768


@pytest.mark.parametrize("seed", range(8))
async def test_each_prompt_is_read_whole_or_reported_as_cut(ollama, seed):
    rng, outcomes = random.Random(seed), set()
    valves = rng.choice([{}, {}, {"grow_context": True}, {"flexible_context": False}]) | {"cooldown_seconds": 0}
    ollama.counts = seed % 2 == 0
    async with service_for(ollama.url, ollama.exporter if seed % 4 else None, **valves) as service:
        for _ in range(16):
            ollama.card.set(other=rng.choice([0, 0, 0, 700 * MIB]))
            ollama.characters_per_token, ollama.reply_words = rng.choice([1, 2, 4, 8]), rng.choice([1, 1, 4, 20])
            tokens = int(rng.choice([4096, 4096, 16_384, 150_000]) * rng.uniform(0.3, 1.3))
            options = rng.choice([{}, {}, {}, {"num_ctx": 8192}]) | rng.choice([{}, {"num_predict": 6000}])
            text, told = ("word " * 2 * tokens)[: tokens * ollama.characters_per_token], []
            ollama.was_cut = False
            said, _ = await answer(service, chat(text, rng.random() < 0.6, **options), told)
            assert said == [f"w{n}" for n in range(ollama.reply_words)]
            assert len(told) == ollama.was_cut, (tokens, options, told)
            outcomes.add(ollama.was_cut)
    assert outcomes == {True, False}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_chat_that_fits_gets_no_further_load_however_long_it_looks(ollama, stream):
    ollama.characters_per_token, ollama.reply_words = 4, 1
    async with service_for(ollama.url, ollama.exporter) as service:
        for tokens in (10, 2000, 3800):
            await answer(service, chat("1" * 4 * tokens, stream))
    assert (len(ollama.loads), ollama.cuts) == (1, 0)


async def test_a_short_prompt_passes_as_it_came(ollama):
    ollama.reply_words = 1
    async with service_for(ollama.url, ollama.exporter) as service:
        for _ in range(2):
            await answer(service, chat("Hi"))
    assert ollama.chats[-1] == chat("Hi")


async def test_a_game_takes_a_grown_context_back_and_its_end_returns_it(ollama):
    ollama.reply_words, ollama.counts, told = 1, True, []
    async with service_for(ollama.url, ollama.exporter, cooldown_seconds=0) as service:
        contexts = []
        for game_bytes in (0, 1536 * MIB, 0):
            ollama.card.set(other=min(game_bytes, ollama.card.get("total") - ollama.card.used))
            await answer(service, chat("word " * 8000), told)
            contexts.append((ollama.runners[MODEL].context > 10_000, ollama.loaded.layers))
    assert contexts[0] == contexts[2] == (True, 29) and not contexts[1][0]
    assert len(told) == 1


async def test_a_grown_context_that_ram_cannot_hold_is_given_up_once(ollama):
    ollama.reply_words, ollama.counts, told, runner_for = 1, True, [], ollama._runner_for
    ollama._failed_load = lambda: web.json_response({"error": NO_RAM}, status=500)
    ollama._runner_for = lambda name, body: asyncio.sleep(0) if "num_ctx" in body["options"] else runner_for(name, body)
    async with service_for(ollama.url, ollama.exporter) as service:
        for _ in range(2):
            assert await answer(service, chat("word " * 8000), told) == (["w0"], "stop")
    assert len(told) == 2 and sum("num_ctx" in each["options"] for each in ollama.chats) == 1
