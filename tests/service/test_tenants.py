"""Programs that take turns with Ollama, as stand-ins, with the watcher running."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.steps.commands import NOTE
from gpu_scaler.openwebui import other_jobs, settings
from gpu_scaler.service.runtime import Connected
from gpu_scaler.service.turns import Turn
from gpu_scaler.tenants import comfyui, llama_cpp
from rig.card import GIB, MIB
from rig.programs import ComfyUI, Game
from rig.routers import LlamaSwap
from rig.scripted import Babbler
from rig.service import until

with_and_without_a_sensor = pytest.mark.parametrize("sensor", ["nvidia", None])


@pytest.fixture
def beside(start):
    """Starts the scripted Ollama with an 8B model on a card of 8 GiB, and a tenant of this kind."""
    with ExitStack() as stack:

        async def started(kind, size, **settings):
            ollama, service = await start("llama-8b", **settings)
            program = stack.enter_context(kind(ollama.card, size))
            client = comfyui.ComfyUI if kind is ComfyUI else llama_cpp.LlamaSwap
            service.tenants.append(client(service.runtime.http, program.url, ""))
            return ollama, service, program

        yield started


@with_and_without_a_sensor
async def test_an_idle_generator_lets_go_for_an_order_and_is_then_left_alone(beside, sensor):
    ollama, service, generator = await beside(ComfyUI, 2 * GIB, sensor=sensor)
    generator.memory.hold(2 * GIB)
    assert NOTE not in await service.order("release --owner game") and generator.memory.held == 0
    generator.memory.hold(2 * GIB)
    await service.order("release --owner game")
    assert (await service.ask()).whole and ollama.loaded.layers == 0
    await asyncio.sleep(2.5)
    assert generator.memory.held == 2 * GIB


async def test_an_order_names_a_generator_that_goes_on_working(beside, monkeypatch):
    monkeypatch.setattr("gpu_scaler.service.local.PATIENCE_SECONDS", 0.5)
    _, service, generator = await beside(ComfyUI, 2 * GIB)
    generator.memory.hold(2 * GIB)
    generator.running = 1
    assert (await service.order("release")).endswith("still held by the image generator, which is working.")


async def test_a_generator_that_let_go_long_ago_does_not_make_a_growing_program_move_the_model(beside):
    ollama, service, generator = await beside(ComfyUI, 6 * GIB, total=12 * GIB)
    generator.memory.hold(8 * GIB)
    assert (await service.ask()).whole and (ollama.loaded.layers, generator.freed) == (33, 1)
    ollama.token_seconds = 0.2
    replying = asyncio.create_task(service.ask("count 1 20"))
    await asyncio.to_thread(Game(ollama.card).grow_to, 3584 * MIB, GIB, 4)
    assert (await service.ask()).statuses == [] and (await replying).whole and ollama.loads == [-1]


@with_and_without_a_sensor
async def test_a_job_from_the_generators_own_page_gets_room_as_soon_as_it_is_queued(beside, sensor):
    ollama, service, generator = await beside(ComfyUI, 5 * GIB, sensor=sensor)
    generator.reading_seconds = 2
    assert (await service.ask()).whole
    await asyncio.to_thread(generator.order_in_its_own_page)
    await until(lambda: generator.drawn or generator.memory.refusals)
    assert (generator.drawn, ollama.runners) == (1, {})


async def test_a_job_from_its_own_page_moves_no_model_once_both_are_known_to_fit(beside):
    ollama, service, generator = await beside(ComfyUI, 5 * GIB, total=24 * GIB)
    for drawn in (1, 2):
        await service.until_held(None)
        assert (await service.ask()).whole
        generator.job_seconds = 2.5
        await asyncio.to_thread(generator.order_in_its_own_page)
        await until(lambda drawn=drawn: generator.drawn == drawn)
    assert ollama.runners and len(ollama.loads) == 2


@pytest.mark.parametrize("kind", [ComfyUI, LlamaSwap])
async def test_an_idle_tenant_leaves_for_a_game_although_ollama_has_nothing_loaded(beside, kind):
    ollama, service, program = await beside(kind, 5 * GIB)
    program.memory.hold(5 * GIB)
    await service.runtime.watcher.refresh()
    await asyncio.sleep(1)
    await asyncio.to_thread((game := Game(ollama.card)).grow_to, 3 * GIB, 512 * MIB)
    assert (game.refusals, program.memory.held) == (0, 0)


@with_and_without_a_sensor
@pytest.mark.parametrize("is_answering", [False, True])
async def test_llama_swaps_model_leaves_for_a_chat_unless_it_is_answering(beside, sensor, is_answering):
    ollama, service, swapper = await beside(LlamaSwap, 5 * GIB, sensor=sensor)
    swapper.start_model()
    swapper.is_answering = is_answering
    assert (await service.ask()).whole and (ollama.loaded.layers < 33) == (is_answering or not sensor)
    swapper.is_answering = False
    assert (await service.ask()).whole and (ollama.loaded.layers, swapper.memory.held) == (33, 0)
    ollama.crash()
    swapper.start_model()
    assert (await service.ask()).whole and ollama.loaded.layers == 33


async def test_a_chat_with_llama_swap_gets_room_first_and_a_fresh_fit_after_a_game(beside):
    ollama, service, swapper = await beside(LlamaSwap, 5 * GIB)

    async def held_in_a_chat():
        turn = Turn(service.tenants[0], service.valves, [service.server], swapper.MODEL)
        await turn.begin_chat()
        await turn.end()
        return swapper.memory.held

    (game := Game(ollama.card)).hold(4 * GIB)
    assert await held_in_a_chat() == await held_in_a_chat() < 3 * GIB
    game.hold(0)
    assert await held_in_a_chat() == 5 * GIB
    assert (await service.ask()).statuses == [] and await held_in_a_chat() == 5 * GIB


async def test_every_release_by_hand_asks_the_generator(beside):
    _, service, generator = await beside(ComfyUI, 2 * GIB)
    for _ in range(2):
        generator.memory.hold(2 * GIB)
        await service.order("release")
        assert generator.memory.held == 0


async def test_a_generator_that_does_not_let_go_is_named_and_not_waited_for_twice(beside, monkeypatch):
    monkeypatch.setattr("gpu_scaler.tenants.asking._FREEING_SECONDS", 0.3)
    _, service, generator = await beside(ComfyUI, 2 * GIB)
    generator.has_dynamic_vram, asked = False, []
    generator.memory.hold(2 * GIB)
    monkeypatch.setattr(service.tenants[0], "let_go", lambda model: asyncio.sleep(0, asked.append(model)))
    for _ in range(2):
        assert (await service.order("release")).endswith("still held by the image generator.")
    assert len(asked) == 1


async def test_with_no_sensor_a_swappers_model_stays_where_both_fit(beside):
    ollama, service, swapper = await beside(LlamaSwap, 5 * GIB, sensor=None, total=24 * GIB)
    swapper.start_model()
    assert (await service.ask()).whole and (ollama.loaded.layers, swapper.memory.held) == (33, 5 * GIB)


async def test_a_llama_server_with_one_model_takes_no_turn(start):
    ollama, service = await start()
    await service.ask()
    with Babbler('{"data": [{"id": "only", "owned_by": "llamacpp"}]}') as plain:
        tenant = llama_cpp.LlamaRouter(service.runtime.http, plain.url, "")
        await Turn(tenant, service.valves, [service.server], "only").begin_chat()
        assert ollama.runners and plain.paths == ["/models"]


@pytest.mark.parametrize("chunks_read", [0, 1])
async def test_a_chat_with_a_swapper_that_is_stopped_ends_its_turn(beside, monkeypatch, chunks_read):
    _, service, swapper = await beside(LlamaSwap, 5 * GIB)
    monkeypatch.setattr(other_jobs, "swapper_for", lambda *_: asyncio.sleep(0, (service.tenants[0], swapper.MODEL)))
    monkeypatch.setattr(settings, "connected_servers", lambda *_: asyncio.sleep(0, [Connected(service.url, {})]))

    async def chunks():
        while True:
            yield b"more"

    async def ask(form_data):
        return SimpleNamespace(body_iterator=chunks())

    response = await other_jobs.chat_elsewhere(service.runtime, service.valves, ask, {"form_data": {"model": "m"}})
    assert [await anext(response.body_iterator) for _ in range(chunks_read)] == [b"more"] * chunks_read
    assert await service.leases() == 1
    del response
    await service.until_leases(0)


@pytest.mark.parametrize(
    ("status", "has_events", "is_answering", "leaves"),
    [(429, True, True, False), (404, True, True, False), (404, True, False, True), (404, False, True, False)],
)
async def test_llama_swaps_model_leaves_only_if_it_is_seen_to_be_idle(beside, status, has_events, is_answering, leaves):
    _, service, swapper = await beside(LlamaSwap, 5 * GIB)
    swapper.start_model()
    swapper.slots_status, swapper.has_events, swapper.is_answering = status, has_events, is_answering
    assert (await service.ask()).whole and (swapper.memory.held == 0) == leaves
    assert swapper.unloads == leaves


async def chat_with(service, name):
    turn = Turn(service.tenants[0], service.valves, [service.server], name)
    await turn.begin_chat()
    await turn.end()


@pytest.mark.parametrize("name", ["nas/large", "alias", "listed-alias"])
async def test_a_peers_model_and_an_alias_of_one_that_is_loaded_leave_our_card_alone(beside, name):
    ollama, service, swapper = await beside(LlamaSwap, GIB)
    swapper.start_model()
    await service.ask()
    await chat_with(service, name)
    assert ollama.runners and swapper.memory.held == GIB


@with_and_without_a_sensor
async def test_a_chat_with_a_router_loads_nothing_into_a_release(beside, sensor):
    _, service, swapper = await beside(LlamaSwap, 5 * GIB, sensor=sensor)
    await service.order("release 90m")
    with pytest.raises(UpstreamError, match=r"set aside for an admin.* Try again in 90 min"):
        await chat_with(service, "alias")
    await chat_with(service, "nas/large")
    assert swapper.memory.held == 0
    await service.order("resume")
    await chat_with(service, "alias")
    await service.order("release --vram 2GB")
    if sensor:
        await chat_with(service, "alias")
        assert swapper.memory.held == 5 * GIB
