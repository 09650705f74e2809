"""Where two features meet: orders, games, other clients, pins and several servers, with the watcher running."""

import asyncio
import time

import httpx
import pytest

from gpu_scaler.core.state.ledger import HoldKind
from gpu_scaler.core.steps.commands import DONE, NOTE, REFUSED
from gpu_scaler.store import MemoryBackend
from rig.card import GIB, MIB, Card
from rig.fleet import fleet_service, paced_servers
from rig.marks import slow
from rig.programs import Game
from rig.scripted import LATER, MODEL, Exporter, Fault, ScriptedOllama, counted
from rig.service import service_for, until

both_generations = pytest.mark.parametrize("version", ["0.24.0", LATER])


async def ask_directly(ollama, **body):
    async with httpx.AsyncClient(trust_env=False) as http:
        await http.post(f"{ollama.url}/api/generate", json={"model": MODEL} | body)


@pytest.fixture
def two(tmp_path):
    with paced_servers(tmp_path, 2) as servers:
        yield servers


@pytest.mark.parametrize("has_sensors", [True, False])
async def test_an_order_concerns_the_machine_that_it_names_and_otherwise_all(two, has_sensors):
    async with fleet_service(two, has_sensors) as service:
        await service.ask()
        await service.order(f"release --on {two[0].url}/")
        assert ((await service.ask()).url, two[1].loaded.layers, two[0].runners) == (two[1].url, 17, {})
        await service.order("release")
        assert (await service.ask()).whole and not any(r.loaded.layers for each in two for r in each.runners.values())
        assert (await service.order("release --on laptop")).startswith(f"{REFUSED}no Ollama is on 'laptop'")


async def test_run_is_known_by_its_card_and_says_when_nothing_tells(two):
    uuid = "GPU-1b2c3d4e-0000-1111-2222-333344445555"
    two[1].exporter.page = "".join(f'nvidia_smi_memory_{n}_bytes{{uuid="{uuid[4:]}"}} 4e9\n' for n in ("total", "free"))
    async with fleet_service(two) as service:
        await service.ask()
        await until(lambda: two[1].exporter.scrapes > 1)
        answer = await service.order("release --owner a --from gaming-pc,1b2c3d4e-0000")
        assert two[0].runners and NOTE not in answer
        assert "no telling which machine" in await service.order("release --owner b --from laptop,192.0.2.1")
        assert not two[0].runners


class Flaky(MemoryBackend):
    out_until = 0

    async def swap(self, key, old, new):
        if time.monotonic() < self.out_until:
            raise OSError("the store is away")
        return await super().swap(key, old, new)


@pytest.mark.parametrize(("seconds", "start_of_answer"), [(2, DONE), (60, REFUSED)])
async def test_a_resume_while_the_store_is_out_is_stored_or_refused(start, monkeypatch, seconds, start_of_answer):
    monkeypatch.setattr("gpu_scaler.service.local._STORE_SECONDS", 3)
    _, service = await start(backend=(backend := Flaky()))
    await service.order("release")
    backend.out_until = time.monotonic() + seconds
    assert (await service.order("resume")).startswith(start_of_answer)
    assert any('"kind":"order"' in text for text in backend.texts.values()) == (start_of_answer == REFUSED)


async def test_a_release_while_the_store_is_out_for_a_moment_is_stored(start):
    _, service = await start(backend=(backend := Flaky()))
    backend.out_until = time.monotonic() + 1
    assert NOTE not in await service.order("release") and '"kind":"order"' in str(backend.texts)


async def test_one_ollama_under_two_names_is_not_its_own_neighbour(start):
    ollama, service = await start("llama-8b", 5 * GIB)
    twin, source = ollama.url.replace("127.0.0.1", "[::ffff:127.0.0.1]"), service.valves.gpu_sources.partition("=")[2]
    service.valves = service.valves.model_copy(update={"gpu_sources": f"{ollama.url} ={source};{twin} ={source}"})
    service.urls.append(twin)
    assert all([(await service.ask()).whole for _ in range(3)]) and ollama.loads == [-1]
    assert len(service.server.machine.last_seen.listings) == 2


async def test_a_release_that_the_store_has_missed_says_so(start):
    _, service = await start(backend=(backend := Flaky()))
    backend.out_until = time.monotonic() + 60
    assert f"{NOTE}the state in memory cannot be written" in await service.order("release")


@pytest.mark.parametrize("was_ever_heard", [True, False], ids=["it lapsed", "it never came through"])
async def test_a_game_that_claims_again_does_not_count_twice(start, was_ever_heard):
    ollama, service = await start("llama-8b", 12 * GIB)
    await service.ask()
    if was_ever_heard:
        await service.order("release --owner game --vram 4GB --for 0.2s")
    assert Game(ollama.card).hold(4 * GIB)
    await asyncio.sleep(0.3)
    await service.ask()
    await service.order("release --owner game --vram 4GB" + ("" if was_ever_heard else " --running yes"))
    assert (await service.ask()).statuses == [] and ollama.loads == [-1]


async def test_an_order_that_cannot_be_met_says_by_how_much(start):
    ollama, service = await start()
    Game(ollama.card).hold(5 * GIB)
    answer = await service.order("release --vram 4GB")
    assert answer.endswith(
        f"2.7 GiB is free, and other programs hold 5.3 GiB. {NOTE}that is 1.3 GiB less than was asked for."
    )


@pytest.mark.parametrize("is_busy", [False, True])
async def test_of_two_ollamas_on_a_card_the_idle_model_makes_way(start, is_busy):
    first, service = await start("llama-8b")
    with ScriptedOllama(first.card, "llama-8b", LATER) as second:
        source = service.valves.gpu_sources.partition("=")[2]
        service.valves = service.valves.model_copy(
            update={"gpu_sources": f"{first.url} ={source};{second.url} ={source}"}
        )
        service.urls.append(second.url)
        first.token_seconds = 0.1 * is_busy
        asking = asyncio.create_task(service.ask("count 1 9"))
        await (until(lambda: first.runners) if is_busy else asking)
        assert (await service.ask(url=second.url)).whole and (second.loaded.layers < 33) == is_busy
        assert (await asking).text == counted(1, 9) and len(first.chats) == 1
        for server, other in ((second, first), (first, second)):
            assert (await service.ask(url=server.url)).whole and (server.loaded.layers, other.runners) == (33, {})


@pytest.mark.parametrize("keep_alive", ["5m", slow(-1)])
async def test_another_clients_model_leaves_for_a_game_and_comes_back_whole(start, keep_alive):
    ollama, service = await start("llama-8b", cooldown_seconds=1)
    await service.runtime.watcher.refresh()
    await ask_directly(ollama, keep_alive=keep_alive, options={"num_ctx": 8192})
    await asyncio.sleep(3)
    game = Game(ollama.card)
    await asyncio.to_thread(game.grow_to, 4 * GIB, 512 * MIB)
    assert not game.refusals
    game.hold(0)
    await until(lambda: ollama.runners and (ollama.runners[MODEL].kept_seconds > 300) == (keep_alive == -1))
    assert (ollama.loaded.layers, ollama.runners[MODEL].context) == (33, 8192)


async def test_another_clients_model_that_was_loaded_beside_a_game_is_raised_after_it(start):
    ollama, service = await start("llama-8b", cooldown_seconds=1)
    await service.runtime.watcher.refresh()
    (game := Game(ollama.card)).hold(4 * GIB)
    await ask_directly(ollama)
    await service.until_held(HoldKind.RETURN)
    assert ollama.loaded.layers < 33
    game.hold(0)
    await until(lambda: ollama.loaded.layers == 33)


async def test_a_model_that_a_chat_has_raised_part_of_the_way_still_comes_back_whole(start):
    ollama, service = await start("llama-8b", cooldown_seconds=1)
    await service.ask()
    await service.order("release")
    (game := Game(ollama.card)).hold(4 * GIB)
    await service.ask()
    await asyncio.sleep(2.5)
    await service.order("resume")
    ollama.load_seconds = 3
    assert (await service.ask()).whole and 0 < ollama.loaded.layers < 33
    ollama.load_seconds = 0
    game.hold(0)
    await until(lambda: ollama.runners and ollama.loaded.layers == 33)


@both_generations
async def test_a_small_program_that_quits_gives_a_small_model_its_layers_back(start, version):
    ollama, service = await start(
        "qwen3-1.7b", 3100 * MIB if version == LATER else 2350 * MIB, version=version, cooldown_seconds=0
    )
    (program := Game(ollama.card)).hold(750 * MIB)
    assert "Speed returns by itself" in (await service.ask()).statuses[0] and ollama.loaded.layers < 20
    program.hold(0)
    assert (await service.ask()).whole and ollama.loaded.layers == 29


@both_generations
async def test_an_ollama_that_has_lost_the_gpu_is_named_and_tried_again(start, version):
    ollama, service = await start("llama-8b", version=version, cooldown_seconds=0.5)
    ollama.has_lost_the_gpu = True
    (line,) = (await service.ask()).statuses
    assert line == "Restart Ollama. Ollama is not using the card: running on the CPU, about 8 times slower"
    for loads in (1, 2):
        assert (await service.ask()).statuses == [] and len(ollama.loads) == loads
        await asyncio.sleep(0.6)
    ollama.has_lost_the_gpu = False
    await asyncio.sleep(0.6)
    assert "all 33 layers" in (await service.ask()).statuses[0]


@both_generations
async def test_with_no_sensor_a_least_share_refuses_only_while_the_game_lasts(start, version):
    ollama, service = await start("llama-8b", version=version, sensor=None, min_gpu_percent=80)
    (game := Game(ollama.card)).hold(5 * GIB)
    await service.ask()
    for _ in range(2):
        assert (await service.ask()).error.startswith("The GPU is busy")
    game.hold(0)
    assert (await service.ask()).whole and ollama.loaded.layers == 33


async def test_a_server_that_has_only_just_come_back_takes_over_a_reply(two, monkeypatch):
    monkeypatch.setattr("gpu_scaler.service.watcher._ROUND_SECONDS", 600)
    async with fleet_service(two, preferred_servers=two[0].url) as service:
        await service.ask()
        service.runtime.watcher.summaries.note_silence(service.key_of(two[1]), time.time())
        two[0].faults = [Fault("no kernel image is available", tokens=6)]
        answer = await service.ask("count 1000 1010")
        assert (answer.text, answer.url) == (counted(1000, 1010), two[1].url)


@pytest.mark.parametrize("sensor", ["nvidia", None])
@pytest.mark.parametrize("how", ["cleared", "deleted"])
async def test_a_former_pin_gets_ollamas_usual_keep_alive(start, sensor, how):
    ollama, service = await start(sensor=sensor, pinned_models="pin")
    ollama.add("pin", "bert-large")
    ollama.keep_alive = "10m"
    await service.ask()
    assert ollama.runners["pin:latest"].kept_seconds == 86400
    service.valves, service.is_on = service.valves.model_copy(update={"pinned_models": ""}), how == "cleared"
    await until(lambda: ollama.runners["pin:latest"].kept_seconds == pytest.approx(600, abs=2))
    assert len(ollama.loads) == 2


async def test_a_missing_pin_is_loaded_with_the_first_chat_after_it_is_pulled(start):
    ollama, service = await start(pinned_models="pin")
    await service.ask()
    ollama.add("pin", "bert-large")
    await service.ask()
    assert "pin:latest" in ollama.runners


async def test_an_exporter_is_read_slowly_while_the_card_is_still_and_not_at_all_once_nothing_is_loaded(tmp_path):
    card = Card(tmp_path, 8 * GIB)
    with ScriptedOllama(card, version=LATER) as ollama, Exporter(card) as exporter:
        async with service_for(ollama.url, exporter, cooldown_seconds=0) as service:

            async def scrapes_a_second_over(seconds):
                before, started = exporter.scrapes, time.monotonic()
                await asyncio.sleep(seconds)
                return (exporter.scrapes - before) / (time.monotonic() - started)

            await service.ask(extra={"keep_alive": -1})
            await service.order("release"), await service.order("resume")
            await until(lambda: ollama.runners)
            await asyncio.sleep(5)
            assert 0 < await scrapes_a_second_over(3) < 1.5
            ollama.crash()
            await asyncio.sleep(4.5)
            assert await scrapes_a_second_over(3) == 0
