"""Taking turns through `serve`, on real Ollama and the paced card. Turns and loads are counted, and seconds are not."""

import asyncio
import re
from contextlib import ExitStack

import pytest

from rig import hollow
from rig.card import GIB
from rig.crowd import Crowd, paced_ollama
from rig.marks import slow
from rig.programs import ComfyUI
from rig.serve import STEAM, Serve, playing

pytestmark = pytest.mark.usefixtures("later_ollama")
LARGE, MEDIUM, SMALL, PACE = "qwen3-14b", "qwen3-8b", "llama-1b", 5


@pytest.fixture
def start(tmp_path, hollow_models):
    with ExitStack() as stack:

        def started(*models, pace=PACE, sensor=True, **settings):
            ollama = stack.enter_context(paced_ollama(tmp_path, models, pace, hollow_models, **settings))
            serve = stack.enter_context(Serve(tmp_path / "home", ollama.url, ollama.card if sensor else None))
            stack.callback(
                lambda: pytest.fail(serve.log) if re.search("Traceback|: cannot|has failed", serve.log) else None
            )
            return ollama, serve

        yield started


def all_whole(answers):
    return [each.error for each in answers if not each.is_whole] == []


@pytest.mark.parametrize(
    ("model", "count", "tokens", "asked_of_the_person"),
    [(MEDIUM, 20, 60, MEDIUM), (SMALL, 200, 20, SMALL), slow(SMALL, 200, 20, MEDIUM)],
)
async def test_a_person_gets_the_next_turn_while_a_tagger_has_many_requests_out(
    start, model, count, tokens, asked_of_the_person
):
    _, serve = start(SMALL, MEDIUM)
    async with Crowd(serve.url) as crowd:
        await crowd.ask("voice", asked_of_the_person, 1)
        tags = [crowd.start("tagger", model, tokens, f"Tag {number}", stream=False) for number in range(count)]
        await crowd.until(lambda: crowd.ended("tagger") >= 3)
        person = await crowd.ask("voice", asked_of_the_person, 5)
        assert all_whole([person, *await asyncio.gather(*tags)])
    # The one that is running, and one that ends just as the person's request is on its way.
    assert crowd.ended("tagger", person.sent_at, person.first_at) <= (2 if model == asked_of_the_person else 10)
    assert crowd.ended("tagger", person.ended_at) > count / 2


async def loop(crowd, client, model, tokens, is_over):
    while not is_over():
        await crowd.ask(client, model, tokens)


@pytest.mark.parametrize("sensor", [True, slow(False)])
async def test_two_agents_in_a_loop_keep_a_person_from_another_model_only_for_the_running_turn(start, sensor):
    ollama, serve = start(LARGE, MEDIUM, sensor=sensor)
    async with Crowd(serve.url) as crowd:
        # A model's first plan takes as long as several turns on this fast card.
        await crowd.ask("somebody", LARGE, 1)
        agents = [loop(crowd, name, MEDIUM, 200, lambda: crowd.ended("person")) for name in ("one", "two")]
        agents = asyncio.gather(*agents)
        await crowd.until(lambda: crowd.ended("one") and crowd.ended("two"))
        person = await crowd.ask("person", LARGE, 5)
        assert ollama.loads[:3] == [-1] * 3 and person.is_whole
        await agents
    assert sum(crowd.ended(name, person.sent_at, person.first_at) for name in ("one", "two")) <= 1
    assert all_whole(crowd.asked) and len(ollama.loads) <= 4


async def test_a_short_answer_makes_do_beside_another_persons_long_reply(start):
    ollama, serve = start(LARGE, "llama-3b")
    async with Crowd(serve.url) as crowd:
        await crowd.ask("voice", "llama-3b", 20)
        long = crowd.start("ann", LARGE, 1500)
        await crowd.until(lambda: len(crowd.asked[-1].text) > 500)
        assert (await crowd.ask("voice", "llama-3b", 20)).is_whole and not long.done()
        ollama.card.set(pace=0)
        assert (await long).tokens == 1500
    assert len(ollama.loads) == 3 and ollama.is_whole(LARGE)


async def test_after_an_image_a_person_goes_before_a_batch_that_has_waited_longer(start):
    ollama, _ = start(LARGE, SMALL)
    with (
        ComfyUI(ollama.card) as generator,
        Serve(ollama.folder / "home", ollama.url, ollama.card, tenants=f"comfyui={generator.url}") as serve,
    ):
        generator.reading_seconds, generator.job_seconds = 2, 6
        async with Crowd(serve.url) as crowd:
            tags = [crowd.start("tagger", SMALL, 100, stream=False) for _ in range(40)]
            await crowd.until(lambda: crowd.ended("tagger"))
            await asyncio.to_thread(generator.order_in_its_own_page)
            await crowd.until(lambda: ollama.card.held < GIB // 2)
            ollama.mark()
            person = await crowd.ask("person", LARGE, 5)
            assert all_whole([person, *await asyncio.gather(*tags)])
    assert generator.drawn and 0 not in ollama.loads
    assert not crowd.ended("tagger", person.sent_at, person.first_at)


@pytest.mark.parametrize("at_once", [True, False])
async def test_two_batches_whose_models_do_not_fit_together_swap_seldom(start, at_once):
    ollama, serve = start(LARGE, MEDIUM)

    async def batch(client, model):
        jobs = (crowd.ask(client, model, 20, stream=False) for _ in range(24))
        return await asyncio.gather(*jobs) if at_once else [await job for job in jobs]

    async with Crowd(serve.url) as crowd:
        await asyncio.gather(batch("one", LARGE), batch("two", MEDIUM))
    assert all_whole(crowd.asked) and len(ollama.loads) <= (2 if at_once else 8)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_game_gets_its_memory_in_mid_reply_and_the_reply_is_whole(start, stream):
    ollama, serve = start(MEDIUM, pace=10)
    async with Crowd(serve.url) as crowd:
        await crowd.ask("person", MEDIUM, 1)
        reply = crowd.start("person", MEDIUM, 1500, stream=stream)
        await asyncio.sleep(0.7)
        with playing(serve.folder / STEAM / "Fox Hunt/fox", ollama.card) as game:
            await crowd.until(lambda: ollama.card.held < GIB)
            assert game.hold(10 * GIB) and not reply.done()
            ollama.card.set(pace=0)
            assert 1495 <= (await reply).tokens <= 1505
    assert (ollama.loads, ollama.crashes) == ([-1, 0], 0)
    assert 'gpu_scaler_yields_total{model="qwen3-8b:latest"' in serve.http.get("/metrics").text


async def test_a_batch_gives_a_game_its_memory_and_waits_for_its_end_while_a_person_is_answered(start):
    ollama, serve = start(MEDIUM, SMALL)
    async with Crowd(serve.url) as crowd:
        tags = [crowd.start("tagger", MEDIUM, 100, f"Tag {number}", stream=False) for number in range(20)]
        await crowd.until(lambda: crowd.ended("tagger") >= 2)
        with playing(serve.folder / STEAM / "Fox Hunt/fox", ollama.card) as game:
            await crowd.until(lambda: ollama.card.held < GIB)
            assert game.hold(10 * GIB) and (done := crowd.ended("tagger")) < 10
            assert (await crowd.ask("person", SMALL, 2)).is_whole
            await asyncio.sleep(2)
            assert crowd.ended("tagger") == done and f"{MEDIUM}:latest" not in ollama.resident()
            assert f"requests wait for {MEDIUM}" in (await asyncio.to_thread(serve.run, "status")).stdout
        assert all_whole(await asyncio.gather(*tags))
    assert ollama.is_whole(MEDIUM) and not ollama.crashes
    assert "slow for waiting in line" in serve.run("status").stdout


@pytest.mark.slow
@pytest.mark.parametrize("game_gib", [4, 10])
async def test_during_a_game_a_short_answer_does_not_wait_while_a_large_model_reads_on_the_cpu(start, game_gib):
    """Beside 10 GiB, Ollama's own fit seems to place no layer. Left to it, it would swap the models and place some."""
    ollama, serve = start(LARGE, "llama-3b")
    async with Crowd(serve.url) as crowd:
        assert all_whole([await crowd.ask("voice", "llama-3b", 5), await crowd.ask("ann", LARGE, 1)])
        with playing(serve.folder / STEAM / "Fox Hunt/fox", ollama.card) as game:
            await crowd.until(lambda: ollama.card.held < GIB)
            assert game.hold(game_gib * GIB)
            chat = crowd.start("ann", LARGE, 1, hollow.text_of(3000))
            await crowd.until(lambda: len(ollama.loads) == 3)
            assert (await crowd.ask("voice", "llama-3b", 5)).is_whole and not chat.done()
            assert len(ollama.loads) == 4 and not ollama.card.held
            ollama.card.set(pace=0)
            assert (await chat).is_whole


@pytest.mark.slow
async def test_under_run_a_game_starts_only_once_several_models_have_left_one_after_another(start):
    ollama, serve = start(MEDIUM, SMALL, "llama-3b")
    async with Crowd(serve.url) as crowd:
        assert all_whole([await crowd.ask("person", model, 1) for model in (SMALL, "llama-3b", MEDIUM)])
    runners = ollama.card.holders()
    assert len(runners) == 3
    are_gone = " && ".join(f"test ! -e /proc/{pid}" for pid in runners)
    assert serve.run("run", "--", "sh", "-c", are_gone).returncode == 0


async def test_a_load_goes_on_for_a_client_that_gives_up_sooner_and_asks_again(start):
    ollama, serve = start(LARGE, pace=1)
    async with Crowd(serve.url) as crowd:
        for tries in range(1, 30):  # noqa: B007
            done, waiting = await asyncio.wait([crowd.start("impatient", LARGE, 2)], timeout=1.5)
            if done:
                break
            waiting.pop().cancel()
    assert done.pop().result().is_whole and tries > 1 and len(ollama.loads) == 1


async def test_600_requests_at_once_are_held_where_ollamas_own_queue_would_refuse_them(start):
    ollama, serve = start(SMALL, pace=0, OLLAMA_MAX_QUEUE=1)
    async with Crowd(ollama.url) as crowd:
        assert not all_whole(await asyncio.gather(*(crowd.ask("tagger", SMALL, 1) for _ in range(60))))
    ollama.unload()
    ollama.mark()
    async with Crowd(serve.url) as crowd:
        assert all_whole(await asyncio.gather(*(crowd.ask(f"tagger {n % 3}", SMALL, 1) for n in range(600))))
    assert len(ollama.loads) == 1


@pytest.mark.parametrize("stream", [True, False])
async def test_all_of_ollamas_slots_stay_in_use(start, stream):
    ollama, serve = start(SMALL, OLLAMA_NUM_PARALLEL=4)
    async with Crowd(serve.url) as crowd:
        assert all_whole(await asyncio.gather(*(crowd.ask("tagger", SMALL, 200, stream=stream) for _ in range(16))))
    running, most = 0, 0
    for event in re.findall(r"processing task|stop processing", ollama.log):
        running += 1 if event == "processing task" else -1
        most = max(most, running)
    assert most == 4
