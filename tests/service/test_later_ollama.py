"""The service against a scripted Ollama that plays 0.40. tests/stack has the same on the real one."""

import pytest

from bench.quiet import SAID
from gpu_scaler.core.errors import FailureKind, classify
from gpu_scaler.core.memory.model import Description, Model
from gpu_scaler.faults import recent_faults
from gpu_scaler.ollama.wire import description_from
from gpu_scaler.service.reply import Reply
from gpu_scaler.service.status import full_report
from rig import hollow
from rig.card import GIB, MIB
from rig.looping import TOOL
from rig.scripted import ECHOING, LATER, MODEL, OUT_OF_MEMORY, Fault, counted
from rig.scripted_loads import ANSWERS, ANSWERS_BY_VERSION, OWN_FITS, computed_load
from rig.service import DESKTOP
from rig.shapes import SHAPES

EXPERTS = ["qwen3-30b-a3b", "gpt-oss-20b"]
LOOPED = "prediction aborted, token repeat limit reached"


def test_the_scripted_ollama_plays_what_was_recorded():
    openings = {version: said["continued"]["lines"][0]["message"] for version, said in ANSWERS_BY_VERSION.items()}
    assert [openings[version]["content"] for version in (ECHOING, LATER)] == [f"{ANSWERS['prefill']} fox", " fox"]
    assert ANSWERS_BY_VERSION[ECHOING]["loop in a tool call"] == {"status": 200, "lines": []}
    assert ANSWERS["loop in a tool call"] == {"status": 500, "lines": [{"error": LOOPED}]}
    assert ANSWERS["crash in mid-reply"] == {"error": OUT_OF_MEMORY}
    assert classify(ANSWERS["failed load"]["lines"][0]["error"]) is FailureKind.GPU_MEMORY
    description = description_from(hollow.show(SHAPES["llama-1b"]) | ANSWERS["show"])
    assert description.uses_own_template and description.options == {"num_ctx": 1_024_000, "use_mmap": False}


def test_ollamas_own_fit_is_foreseen():
    misses = []
    for row in OWN_FITS:
        foreseen = computed_load(row["shape"], LATER, {"num_ctx": row["context"]}, row["free_bytes"])
        misses.append(abs(foreseen.layers - row["layers"]))
    assert len(misses) > 80 and misses.count(0) >= 0.9 * len(misses)


@pytest.mark.parametrize("row", OWN_FITS, ids=lambda row: f"{row['shape']} in {row['free_bytes'] // MIB}")
async def test_a_quiet_card_costs_one_load_and_is_reported_as_logged(start, row):
    ollama, service = await start(row["shape"], row["free_bytes"] + DESKTOP, cooldown_seconds=0)
    answers = [await service.ask(num_ctx=row["context"]) for _ in range(2)]
    assert ollama.loads == [-1] and ollama.loaded.layers >= row["layers"]
    said = SAID.findall(" ".join([*answers[0].statuses, *answers[1].statuses, await service.report()]))
    assert {(int(some or every), bool(experts)) for some, every, experts in said} == {
        (row["layers"], row["experts_in_ram"])
    }
    learned = (await service.state()).models[MODEL].calibration
    assert (learned.kv_cache_type, learned.parallel) == ("f16", 1)


@pytest.mark.parametrize("fault", [Fault(tokens=7), Fault(tokens=2), Fault("", 12)])
@pytest.mark.parametrize("version", [ECHOING, LATER])
async def test_an_opening_that_comes_back_is_not_shown_twice(start, fault, version):
    ollama, service = await start(version=version)
    ollama.use_own_template()
    ollama.faults = [fault, Fault(tokens=4)]
    assert (await service.ask("count 1000 1020")).text == counted(1000, 1020)


async def test_a_sliding_window_model_is_seen_as_it_lies(start):
    ollama, service = await start("gemma3-12b", 12 * GIB, cooldown_seconds=0)
    answers = [await service.ask(num_ctx=65536) for _ in range(2)]
    assert (ollama.loads, ollama.loaded.layers) == ([-1], 43)
    assert "running 43 of 49 layers" in answers[0].statuses[0]


async def test_a_sliding_window_teaches_no_wrong_settings(start):
    ollama, service = await start("gemma3-12b")
    await service.ask(num_ctx=16384)
    learned = (await service.state()).models[MODEL].calibration
    assert (learned.kv_cache_type, learned.overhead_bytes) == ("f16", pytest.approx(300 * MIB, abs=MIB))
    assert (await service.ask(num_ctx=65536)).whole
    assert (ollama.loads, ollama.loaded.layers) == ([-1, -1], 25)


@pytest.mark.parametrize("gib", [8, 12])
@pytest.mark.parametrize("shape", EXPERTS)
async def test_experts_in_ram_are_left_there_and_named(start, shape, gib):
    ollama, service = await start(shape, gib * GIB, cooldown_seconds=0)
    (first,), *later = [(await service.ask()).statuses for _ in range(3)]
    assert (ollama.loads, later) == ([-1], [[], []])
    assert f"running all {SHAPES[shape].blocks + 1} layers on the GPU, with experts in RAM" in first


@pytest.mark.parametrize("sensor", ["nvidia", None])
@pytest.mark.parametrize("shape", EXPERTS)
async def test_a_mixture_of_experts_gets_ollamas_own_fit_after_a_crash(start, shape, sensor):
    ollama, service = await start(shape, sensor=sensor)
    await service.ask()
    ollama.card.fill()
    assert (await service.ask()).whole
    assert ollama.loads == [-1, -1] and ollama.loaded.experts_in_ram


async def test_with_no_sensor_a_second_crash_gets_a_count_that_takes_less(start):
    ollama, service = await start("qwen3-30b-a3b", sensor=None)
    await service.ask()
    before, ollama.faults = ollama.card.held, [Fault(), Fault()]
    assert (await service.ask()).whole
    assert ollama.loads[:2] == [-1, -1] and ollama.loads[-1] > 0 and ollama.card.held < before


@pytest.mark.parametrize("sensor", ["nvidia", None])
async def test_a_users_count_binds_a_mixture_of_experts_after_a_crash_too(start, sensor):
    ollama, service = await start("qwen3-30b-a3b", sensor=sensor)
    await service.ask(num_gpu=10)
    ollama.card.fill()
    assert (await service.ask(num_gpu=10)).whole
    assert ollama.loaded.layers <= 10


@pytest.mark.parametrize(("limit", "tolerance"), [(46, 0), (44, 2)])
async def test_a_batch_that_ollama_would_pick_does_not_pass_the_limit(start, limit, tolerance):
    ollama, service = await start("qwen3-8b", 24 * GIB, scaling_start=limit, tolerance=tolerance, cooldown_seconds=0)
    for _ in range(2):
        await service.ask(num_ctx=40960)
    assert len(ollama.loads) == 1 and ollama.loaded.layers == 37 and ollama.card.used < 0.46 * 24 * GIB
    assert ollama.chats[-1]["options"]["num_batch"] == 512


async def test_a_batch_that_does_no_harm_is_left_to_ollama(start):
    ollama, service = await start("qwen3-8b", 24 * GIB)
    await service.ask(num_ctx=40960)
    assert ollama.chats[-1]["options"] == {"num_ctx": 40960}


@pytest.mark.parametrize("sensor", ["nvidia", None])
async def test_a_loop_inside_a_tool_call_is_no_crash(start, sensor):
    ollama, service = await start(sensor=sensor, version=ECHOING)
    ollama.faults = [Fault(silent=True)] * 9
    answer = await service.ask(extra={"tools": [TOOL]})
    assert (answer.text, answer.statuses, ollama.loads, len(ollama.chats)) == ("", [], [-1], 2)


async def test_a_reply_that_just_stops_goes_on_under_the_same_placement(start):
    ollama, service = await start()
    ollama.faults = [Fault(tokens=7, silent=True)]
    assert ((await service.ask("count 1000 1020")).text, ollama.loads) == (counted(1000, 1020), [-1])


async def test_with_nothing_to_rule_memory_out_a_reply_that_just_stops_is_a_crash(start):
    ollama, service = await start(sensor=None)
    ollama.faults = [Fault(silent=True)]
    assert (await service.ask()).whole and ollama.loads[-1] == 14


async def test_with_no_tools_a_reply_that_stops_twice_is_a_crash(start):
    ollama, service = await start()
    ollama.faults = [Fault(tokens=3, silent=True)] * 2
    assert (await service.ask("count 1000 1020")).text == counted(1000, 1020)


@pytest.mark.parametrize("shape", ["llama-8b", "qwen3-30b-a3b"])
async def test_under_rocm_the_reading_overrules_a_fit_that_does_not_see_a_game(start, shape):
    ollama, service = await start(shape, sensor="amd", cooldown_seconds=0)
    ollama.sees_others = False
    ollama.card.set(other=4 * GIB)
    for _ in range(2):
        assert (await service.ask()).whole
    assert len(ollama.loads) == 1 and ollama.loads[0] > 0 and ollama.card.used <= 0.9 * 8 * GIB
    ollama.card.set(other=DESKTOP)
    await service.ask()
    assert ollama.loads[1:] == [-1]


@pytest.mark.parametrize("valves", [{}, {"gpu_overhead": "3221225472", "fit_target": "3072"}], ids=["learned", "told"])
@pytest.mark.parametrize("version", ["0.24.0", LATER])
async def test_what_ollama_is_told_to_leave_free_stays_free(start, version, valves):
    ollama, service = await start("qwen3-14b", version=version, cooldown_seconds=0, **valves)
    ollama.reserve_bytes = 3 * GIB
    for context in (4096, 4096, 8192, 8192):
        await service.ask(num_ctx=context)
        assert ollama.card.used <= 5 * GIB + 300 * MIB
    assert ollama.loads == [-1, -1]


async def test_with_no_sensor_an_own_fit_that_cannot_even_load_is_followed_by_a_count(start):
    ollama, service = await start("llama-8b", sensor=None)
    ollama.card.set(scratch=2750 * MIB)
    assert (await service.ask()).whole
    assert ollama.loads == [-1, -1, 30]


@pytest.mark.parametrize("sensor", ["nvidia", None])
async def test_the_repeat_limit_is_explained_and_not_retried(start, sensor):
    ollama, service = await start(sensor=sensor)
    ollama.faults = [Fault(LOOPED, tokens=5)]
    answer = await service.ask("count 1000 1020")
    assert answer.error.startswith(LOOPED) and "kept repeating itself" in answer.error
    assert (await service.ask()).statuses == [] and (ollama.loads, len(ollama.chats)) == ([-1], 2)


@pytest.mark.parametrize(("version", "is_over"), [("0.32.15", True), ("0.40.4", False)])
def test_forty_equal_tokens_end_a_reply_only_before_0_40(version, is_over):
    reply = Reply()
    for _ in range(40):
        reply.feed(b'{"message": {"content": "0"}}')
    assert reply.is_over(Model("", version, Description()).repeat_limit) == is_over


@pytest.mark.parametrize("version", [ECHOING, LATER])
async def test_a_users_continue_is_not_said_twice(start, version):
    ollama, service = await start(version=version)
    ollama.use_own_template()
    ollama.faults = [Fault(tokens=5)]
    messages = [{"role": "user", "content": "count 1000 1020"}, {"role": "assistant", "content": counted(1000, 1003)}]
    assert (await service.ask(extra={"messages": messages})).text == f" {counted(1004, 1020)}"


async def test_a_size_that_had_to_be_guessed_is_a_fault_in_the_report(start):
    ollama, service = await start("qwen3-30b-a3b", 24 * GIB)
    ollama.show = {"model_info": ollama.show["model_info"] | {"general.parameter_count": 30_500_000_000}}
    assert (await service.ask()).whole
    assert any(f"{MODEL!r} on {service.server.key} is a guess" in text for _, text, _ in recent_faults.values())


@pytest.mark.parametrize(("version", "is_named"), [(LATER, False), ("0.99.0", True)])
async def test_the_report_names_a_server_that_is_newer_than_what_was_measured(start, version, is_named):
    _, service = await start(version=version)
    report = await full_report([service.server], service.valves, service.runtime.store, 60)
    assert any(f"Ollama {version} at" in problem.text for problem in report.weaknesses) == is_named
