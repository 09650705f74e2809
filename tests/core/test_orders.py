"""What an admin types, and what the answers say."""

import pytest

from gpu_scaler.core.steps.commands import Order, StatusRequest, is_for_the_filter, parse_message
from rig.card import GIB
from vram_estimator.units import InputError


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("gpu-scaler release", Order(True, seconds=7200)),
        (" /GPU Scaler Release \u2014for 1,5 h --vram=8 GB ", Order(True, "release", 8 * GIB, 5400)),
        ("gpu-scaler release 2h", Order(True, seconds=7200)),
        ("`gpu-scaler release 1h30m`", Order(True, seconds=5400)),
        ("gpu-scaler release 1h30 8GB.", Order(True, "release", 8 * GIB, 5400)),
        ("gpu-scaler: release for 1 hour and 5 minutes", Order(True, seconds=3900)),
        ("gpu-scaler release --for 3600", Order(True, seconds=3600)),
        ("gpu-scaler release --vram 1GB 10m", Order(True, "release", GIB, 600)),
        ("gpu-scaler release --vram 1 GiB 1h 30m --on desktop", Order(True, "release", GIB, 5400, "desktop")),
        ("gpu-scaler release --for 1h 30m 1GB", Order(True, "release", GIB, 5400)),
        ("gpu-scaler release --on desktop 10m", Order(True, seconds=600, machine="desktop")),
        ("gpu-scaler status --json 1d", StatusRequest(86400, True)),
        ("gpu-scaler resume!", Order(False)),
        ("gpu-scaler", StatusRequest()),
        ("gpu-scaler status.", StatusRequest()),
        ("GPU Scaler status \u2014since 12 H", StatusRequest(12 * 3600)),
        ("gpu-scaler status --json --since=7d ", StatusRequest(7 * 86400, True)),
        ("gpu-scaler status 1d --on desktop", StatusRequest(86400, machine="desktop")),
        ("gpu-scaler help", None),
        ("gpu-scaler --help", None),
        ("gpu-scaler release --help", None),
    ],
)
def test_messages_as_people_type_them(text, meant):
    assert is_for_the_filter(text) and parse_message(text) == meant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu-scaler relase", "Did you mean gpu-scaler release?"),
        ("GPU scaler stauts", "Did you mean gpu-scaler status?"),
        ("gpu-scalar release 2h", "Did you mean gpu-scaler release 2h?"),
        ("GPU scale resume.", "Did you mean gpu-scaler resume?"),
        ("gup-scaler stauts", "Did you mean gpu-scaler status?"),
        ("gpu-scaler is slow, why?", "'is' is no order"),
        ("gpu-scaler status is what I typed", "'is what I typed' is not understood"),
        ("gpu-scaler release the hounds", "'the hounds' is not understood"),
        ("gpu-scaler release --for ever", "'ever' is not a time"),
        ("gpu-scaler release --for 200h", "'200h' is not a time"),
        ("gpu-scaler release 1 30", "'1 30' is not a time"),
        ("gpu-scaler release --for 2", "needs a unit, such as 2h or 2m"),
        ("gpu-scaler release --for", "--for needs a value"),
        ("gpu-scaler release --vram 8", "needs a unit"),
        ("gpu-scaler resume 2h", "'2h' is not understood"),
        pytest.param("gpu-scaler release" + " " * 10**6 + "x", "over 1000 characters", id="long"),
    ],
)
def test_any_other_that_begins_with_the_name_is_refused_with_its_cause(text, cause):
    assert is_for_the_filter(text)
    with pytest.raises(InputError) as refusal:
        parse_message(text)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "What is gpu-scaler?",
        "GPU scaler designs, compared",
        "gpu-scalers are rare",
        "GPU scaling status",
        "Our latest release is out",
        "",
    ],
)
def test_a_question_about_the_filter_goes_to_the_model(text):
    assert not is_for_the_filter(text)


@pytest.mark.parametrize(("time", "words"), [("2s", "2 s"), ("90m", "90 min"), ("1d", "24 h"), ("3h5m", "3 h 5 min")])
async def test_the_answer_gives_the_time_that_is_kept(start, time, words):
    _, service = await start()
    assert f"set aside for {words}, or until" in await service.order(f"release {time}")


async def test_resume_frees_nothing_that_a_program_still_holds(start):
    _, service = await start()
    await service.order("release --owner game --vram 2GB")
    await service.order("release")
    answer = await service.order("resume")
    assert "may use the GPU" not in answer and "set aside for a game or another program (2.0 GiB)" in answer
    assert "may use the GPU again" in await service.order("resume --owner game")


@pytest.mark.parametrize(
    "text",
    [
        "Upscaler help: which is best for anime?",
        "upscaler releases in 2025?",
        "GPU scalar states in CUDA",
        "CPU scaler status on linux, how do I read it",
    ],
)
def test_a_question_that_begins_much_like_an_order_is_for_the_model(text):
    assert not is_for_the_filter(text)
