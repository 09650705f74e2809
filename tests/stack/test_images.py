"""Chats and images take turns on one card. The generators are the stand-ins in tests/rig/programs.py."""

import base64
from contextlib import ExitStack

import pytest

from rig.card import GIB, MIB
from rig.hollow import say
from rig.marks import slow
from rig.process import wait_for
from rig.programs import PICTURE, Automatic1111, ComfyUI, Game
from rig.scripted import MODEL, counted

LOGINS = {ComfyUI: ("key", "Bearer key"), Automatic1111: ("me:secret", "Basic bWU6c2VjcmV0")}
both_generators = pytest.mark.parametrize("kind", [ComfyUI, Automatic1111])


@pytest.fixture
def start_generator(webui, ollama):
    with ExitStack() as stack:

        def start(kind, size=7 * GIB):
            generator = stack.enter_context(kind(ollama.card, size, LOGINS[kind][1]))
            webui.use_generator(generator, LOGINS[kind][0])
            return generator

        yield start
    webui.use_generator(None)


@pytest.fixture
def tight(scripted):
    """A card with room for the scripted model or for a generator of 2 GiB, but not for both."""
    scripted.card.set(total=3 * GIB)
    return scripted


@pytest.mark.parametrize("kind", [ComfyUI, slow(Automatic1111)])
def test_chat_and_image_in_turn(household, start_generator, webui, page, kind):
    server, generator = household("qwen3-14b"), start_generator(kind)
    for _ in range(3):
        assert say(page, "qwen3-14b").statuses == [] and server.is_whole("qwen3-14b")
        assert webui.draws()
    assert (generator.jobs, generator.memory.refusals, server.crashes, len(server.loads)) == (3, 0, 0, 3)


@pytest.mark.slow
def test_with_no_filter_an_image_after_a_chat_fails(household, start_generator, webui, page):
    household("qwen3-14b"), start_generator(ComfyUI)
    webui.toggle()
    say(page, "qwen3-14b")
    assert not webui.draws()


@pytest.mark.parametrize("kind", [slow(ComfyUI), Automatic1111])
def test_where_both_fit_nothing_is_unloaded_once_an_image_has_been_seen(household, start_generator, webui, page, kind):
    server, generator = household("llama-1b"), start_generator(kind)
    for _ in range(3):
        assert webui.draws()
        say(page, "llama-1b")
    assert (len(server.loads), generator.freed) == (1, 0) and server.is_whole("llama-1b")


@both_generators
def test_with_no_sensor_they_take_turns_too(tight, start_generator, webui, page, kind):
    generator = start_generator(kind, 2 * GIB)
    webui.set_valves(gpu_sources=f"{tight.url} = none")
    for _ in range(2):
        assert page.chat(MODEL).ask().whole and tight.loaded.layers == 17
        assert webui.draws()
    assert generator.memory.refusals == 0


def test_an_image_from_the_chat_and_an_edit(tight, start_generator, webui, page):
    generator = start_generator(ComfyUI, 2 * GIB)
    chat = page.chat(MODEL)
    assert chat.ask().whole and chat.ask(features={"image_generation": True}).whole
    picture = f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"
    assert tight.runners and webui.call("/api/v1/images/edit", {"image": picture, "prompt": "Redder"})
    assert (generator.drawn, generator.memory.refusals) == (2, 0)


def test_an_image_from_the_chats_tool(tight, start_generator, page):
    generator = start_generator(ComfyUI, 2 * GIB)
    tight.tool_call = {"name": "generate_image", "arguments": {"prompt": "A fox"}}
    assert page.chat(MODEL, function_calling="native").ask(features={"image_generation": True}).whole
    assert (generator.drawn, generator.memory.refusals, tight.loaded.layers) == (1, 0, 17)


def test_an_image_waits_for_a_running_reply(tight, start_generator, webui, page):
    start_generator(ComfyUI, 2 * GIB)
    tight.token_seconds = 0.05
    reply = page.chat(MODEL).send("count 1000 1020").wait_for_words()
    assert webui.draws()
    assert (reply.wait().text, len(tight.chats)) == (counted(1000, 1020), 1)


@pytest.mark.slow
def test_a_chat_during_a_long_image_keeps_out_of_its_memory_and_is_told_why(tight, start_generator, webui, page, pool):
    generator, chat = start_generator(ComfyUI, 2 * GIB), page.chat(MODEL)
    generator.job_seconds = 14
    drawing = pool.submit(webui.draws)
    wait_for(lambda: generator.running)
    waits, makes_do = chat.ask().statuses
    assert waits.startswith("The reply waits for an image to be drawn")
    assert makes_do.startswith(
        "Slower while the GPU is reserved. GPU memory is set aside for an image: running on the CPU"
    )
    assert drawing.result() and generator.freed == 0
    assert chat.ask().whole and (tight.loaded.layers, generator.freed) == (17, 1)


@both_generators
def test_a_generator_that_works_for_somebody_else_keeps_its_memory(tight, start_generator, page, kind):
    generator = start_generator(kind, 2 * GIB)
    generator.memory.hold(2 * GIB)
    generator.running = 1
    assert page.chat(MODEL).ask().whole and generator.freed == 0


@both_generators
def test_only_running_out_of_memory_is_retried(tight, start_generator, webui, page, kind):
    generator = start_generator(kind, 600 * MIB)
    assert webui.draws() and page.chat(MODEL).ask().whole and tight.runners
    generator.size = 2 * GIB
    assert webui.draws() and (generator.jobs, generator.memory.refusals) == (3, 1)
    generator.is_broken = True
    assert not webui.draws() and generator.jobs == 4


def test_a_library_that_cannot_allocate_is_retried(tight, start_generator, webui, page):
    generator = start_generator(ComfyUI, 600 * MIB)
    generator.out_of_memory = (
        "RuntimeError",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    )
    assert webui.draws() and page.chat(MODEL).ask().whole
    generator.size = 2 * GIB
    assert webui.draws() and (generator.jobs, generator.memory.refusals) == (3, 1)


def test_a_refused_workflow_is_not_retried_whatever_came_before(tight, start_generator, webui, page):
    generator = start_generator(ComfyUI, 600 * MIB)
    assert webui.draws()
    generator.size = 4 * GIB
    assert not webui.draws() and page.chat(MODEL).ask().whole
    generator.refuses_workflows, generator.jobs = True, 0
    assert not webui.draws() and (generator.jobs, list(tight.runners)) == (1, [MODEL])


@pytest.mark.parametrize("sensor", [True, False])
@pytest.mark.parametrize("has_dynamic_vram", [True, slow(False)])
def test_weights_loaded_from_comfyuis_own_page_are_asked_for(
    tight, start_generator, webui, page, sensor, has_dynamic_vram
):
    generator = start_generator(ComfyUI, 2 * GIB)
    generator.has_dynamic_vram = has_dynamic_vram
    generator.memory.hold(2 * GIB)
    webui.set_valves(gpu_sources="" if sensor else f"{tight.url} = none")
    assert page.chat(MODEL).ask().statuses == [] and (tight.loaded.layers, generator.freed) == (17, 1)


def test_weights_of_a_job_that_left_no_trace_in_the_history_are_asked_for(tight, start_generator, page):
    generator = start_generator(ComfyUI, 2 * GIB)
    for times in (1, 2):
        tight.crash()
        generator.memory.hold(2 * GIB)
        assert page.chat(MODEL).ask().whole and (tight.loaded.layers, generator.freed) == (17, times)


def test_beside_a_game_a_generator_that_holds_nothing_is_asked_once(tight, start_generator, page):
    generator = start_generator(ComfyUI, 2 * GIB)
    Game(tight.card).hold(2 * GIB)
    assert all(page.chat(MODEL).ask().whole for _ in range(3))
    assert (generator.freed, len(tight.loads)) == (1, 1)


@pytest.mark.parametrize(
    "valves", [{"share_gpu": False}, {"observe_only": True}, {"unload_idle_models": False}, {"image_server": "None"}]
)
def test_it_can_be_switched_off(tight, start_generator, webui, page, valves):
    start_generator(ComfyUI, 2 * GIB)
    webui.set_valves(**valves)
    assert page.chat(MODEL).ask().whole
    assert not webui.draws() and tight.runners


def test_no_model_leaves_for_a_generator_that_is_on_the_cpu_or_not_running(tight, start_generator, webui, page):
    start_generator(ComfyUI, 0).device = "cpu"
    assert page.chat(MODEL).ask().whole and webui.draws() and tight.runners
    with ComfyUI(tight.card) as stopped:
        webui.use_generator(stopped)
    assert not webui.draws() and tight.runners
