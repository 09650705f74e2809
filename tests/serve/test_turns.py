"""The queue of `serve`, where the text has to be exact or Ollama has to misbehave."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rig.card import GIB
from rig.process import wait_for
from rig.programs import ComfyUI
from rig.scripted import MODEL, Fault, counted
from rig.serve import STEAM, Serve, playing

BACKGROUND = {"X-GPU-Scaler-Priority": "Background", "User-Agent": "batch"}


@pytest.fixture
def kind_of_serve():
    return Serve


@pytest.fixture
def pool(scripted):
    scripted.slots, scripted.token_seconds = asyncio.Semaphore(1), 0.01
    with ThreadPoolExecutor(8) as threads:
        yield threads


def ask(serve, first, last, headers=None, path="/api/chat", timeout=60, **more):
    body = {"model": MODEL, "messages": [{"role": "user", "content": f"count {first} {last}"}]} | more
    return serve.http.post(path, json=body, headers=headers, timeout=timeout)


def text_of(response):
    return "".join(json.loads(text) for text in re.findall(r'"(?:content|text)": ?("[^"]*")', response.text))


def firsts(scripted):
    return [int(chat["messages"][0]["content"].split()[1]) for chat in scripted.chats]


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"stream": False},
        {"path": "/v1/messages", "max_tokens": 5000},
        {"path": "/v1/messages", "max_tokens": 5000, "stream": True},
    ],
)
def test_a_background_reply_yields_to_people_twice_and_goes_on_with_nothing_repeated_or_lost(
    serve, scripted, pool, how
):
    batch = pool.submit(ask, serve, 1000, 1300, BACKGROUND, **how)
    for number in (1, 2, 3):
        wait_for(lambda number=number: firsts(scripted).count(1000) == number)
        assert text_of(ask(serve, number, 9, {"User-Agent": f"person {number}"})) == counted(number, 9)
    assert text_of(batch.result()) == counted(1000, 1300)
    assert firsts(scripted) == [1000, 1, 1000, 2, 1000, 3]
    assert scripted.chats[2]["messages"][-1]["content"].startswith("1000 1001")


@pytest.mark.parametrize("stream", [True, False])
def test_json_starts_again_for_a_release_only_if_its_client_has_seen_nothing(serve, scripted, pool, stream):
    asked = pool.submit(ask, serve, 1000, 1150, format="json", stream=stream)
    wait_for(lambda: scripted.loaded)
    assert serve.run("release").returncode == 0
    assert text_of(asked.result()) == counted(1000, 1150)
    assert scripted.loads == ([-1] if stream else [-1, 0])


def test_a_reply_that_made_way_for_a_release_moves_back_when_that_ends(serve, scripted, pool):
    asked = pool.submit(ask, serve, 1000, 1500, options={"num_predict": 4000})
    wait_for(lambda: scripted.loaded)
    serve.run("release")
    wait_for(lambda: scripted.loads == [-1, 0])
    serve.run("resume")
    assert text_of(asked.result()) == counted(1000, 1500)
    assert scripted.loads == [-1, 0, -1]


@pytest.mark.parametrize("headers", [BACKGROUND, {}], ids=["a batch", "a person"])
def test_a_reply_yields_to_an_image_that_cannot_wait(scripted, pool, tmp_path, headers):
    with (
        ComfyUI(scripted.card, 3 * GIB) as generator,
        Serve(tmp_path / "home", scripted.url, scripted.card, tenants=f"comfyui={generator.url}") as serve,
    ):
        generator.reading_seconds = 3
        asked = pool.submit(ask, serve, 1000, 1350, headers, options={"num_predict": 4000})
        wait_for(lambda: scripted.loaded)
        generator.order_in_its_own_page()
        wait_for(lambda: generator.drawn or generator.memory.refusals)
        assert generator.drawn and text_of(asked.result()) == counted(1000, 1350)


def test_an_image_that_is_ordered_while_the_only_model_is_loading_gets_its_memory(scripted, pool, tmp_path):
    with (
        ComfyUI(scripted.card, 3 * GIB) as generator,
        Serve(tmp_path / "home", scripted.url, scripted.card, tenants=f"comfyui={generator.url}") as serve,
    ):
        generator.reading_seconds = scripted.load_seconds = 3
        asked = pool.submit(ask, serve, 1000, 1100, BACKGROUND)
        wait_for(lambda: scripted.chats)
        generator.order_in_its_own_page()
        wait_for(lambda: generator.drawn or generator.memory.refusals)
        scripted.load_seconds = 0
        assert generator.drawn and text_of(asked.result()) == counted(1000, 1100)


def test_a_waiting_client_that_hangs_up_never_reaches_ollama(serve, scripted, pool):
    running = [pool.submit(ask, serve, 1000, 1060) for _ in range(2)]
    wait_for(lambda: scripted.open_streams == 2)
    with pytest.raises(httpx.ReadTimeout):
        ask(serve, 7, 9, timeout=0.3)
    assert [text_of(each.result()) for each in running] == [counted(1000, 1060)] * 2
    assert firsts(scripted) == [1000, 1000]


def test_a_stop_serves_those_that_wait_and_tells_those_that_wait_for_a_game(serve, scripted, pool):
    with playing(serve.folder / STEAM / "Fox Hunt/fox", scripted.card):
        wait_for(lambda: serve.promises)
        batch = pool.submit(ask, serve, 1, 9, BACKGROUND)
        people = [pool.submit(ask, serve, 1000, 1040) for _ in range(4)]
        wait_for(lambda: sum(each["requests"] for each in serve.report(0)["servers"][0]["waiting"]) == 3)
        serve.terminate()
        assert serve.process.wait(20) == 0
    assert [text_of(each.result()) for each in people] == [counted(1000, 1040)] * 4
    assert (batch.result().status_code, "is stopping" in batch.result().text) == (503, True)


def test_a_request_that_meets_ollamas_full_queue_is_held(serve, scripted):
    scripted.faults = [Fault("server busy, please try again.  maximum pending requests exceeded", status=503)] * 5
    assert text_of(ask(serve, 1, 9)) == counted(1, 9)


def test_a_slot_that_ollama_has_lost_after_a_hang_up_is_freed_by_a_load(scripted, pool, tmp_path):
    quick = "from gpu_scaler.core.queue import line; line._WEDGED_SECONDS = 1"
    with Serve(tmp_path / "home", scripted.url, scripted.card).after(quick) as serve:
        with serve.http.stream(
            "POST", "/api/chat", json={"model": MODEL, "messages": [{"role": "user", "content": "count 1 999"}]}
        ) as response:
            next(response.iter_lines())
        scripted.slots = asyncio.Semaphore(0)
        asked = pool.submit(ask, serve, 1, 9)
        wait_for(lambda: not scripted.runners)
        scripted.slots = asyncio.Semaphore(1)
        assert text_of(asked.result()) == counted(1, 9)


def test_requests_pass_if_the_queue_fails(scripted, pool, tmp_path):
    broken = "from gpu_scaler.core.queue.line import Line; Line.decide = None"
    with Serve(tmp_path / "home", scripted.url, scripted.card).after(broken) as serve:
        assert [text_of(each) for each in pool.map(lambda n: ask(serve, n, 9), range(6))] == [
            counted(n, 9) for n in range(6)
        ]
        assert "the queue has failed" in serve.log


def test_a_priority_that_is_none_is_named_and_no_key_is_kept(serve):
    refused = ask(serve, 1, 9, {"X-GPU-Scaler-Priority": "urgent"})
    assert refused.status_code == 400 and "write person or background" in refused.text
    assert ask(serve, 1, 9, {"Authorization": "Bearer secret-key"}).is_success
    serve.terminate()
    serve.process.wait(20)
    assert not any(b"secret-key" in file.read_bytes() for file in serve.folder.rglob("*") if file.is_file())


def test_a_stop_still_serves_a_request_that_waits_for_an_image(scripted, pool, tmp_path):
    with (
        ComfyUI(scripted.card, 3 * GIB) as generator,
        Serve(tmp_path / "home", scripted.url, scripted.card, tenants=f"comfyui={generator.url}") as serve,
    ):
        generator.reading_seconds, generator.job_seconds = 2, 3
        ask(serve, 1, 9)
        generator.order_in_its_own_page()
        wait_for(lambda: serve.promises)
        asked = pool.submit(ask, serve, 1, 9, BACKGROUND)
        wait_for(lambda: serve.report(0)["servers"][0]["waiting"])
        serve.terminate()
        assert text_of(asked.result()) == counted(1, 9) and generator.drawn


def test_under_a_release_a_batch_goes_on_on_the_cpu_and_still_lets_a_person_go_first(serve, scripted, pool):
    batch = [pool.submit(ask, serve, 1000, 1100, BACKGROUND) for _ in range(4)]
    wait_for(lambda: scripted.loaded)
    assert serve.run("release").returncode == 0
    assert text_of(ask(serve, 1, 9)) == counted(1, 9) and not all(each.done() for each in batch)
    assert [text_of(each.result()) for each in batch] == [counted(1000, 1100)] * 4
    assert scripted.loads == [-1, 0]


@pytest.mark.parametrize("how", [{}, {"path": "/v1/messages", "max_tokens": 5000, "stream": True}])
def test_a_batchs_reply_that_falls_silent_during_a_game_goes_on_when_that_ends(scripted, pool, tmp_path, how):
    scripted.faults = [Fault(tokens=300, silent=True)]
    with Serve(tmp_path / "home", scripted.url, scripted.card, unload_idle_models="false") as serve:
        batch = pool.submit(ask, serve, 1000, 1200, BACKGROUND, **how)
        wait_for(lambda: scripted.loaded)
        with playing(serve.folder / STEAM / "Fox Hunt/fox", scripted.card):
            wait_for(lambda: serve.report(0)["servers"][0]["waiting"])
            assert len(scripted.chats) == 1
        assert text_of(batch.result()) == counted(1000, 1200)
