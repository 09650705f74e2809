"""Valves as people type them."""

import httpx
import pytest

from gpu_scaler.core.valves import AdminValves
from gpu_scaler.service.status import valve_problems


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("scaling_start", 0.8, 80),
        ("scaling_start", "0,8", 80),
        ("scaling_start", "85,5", 85.5),
        ("scaling_start", " 85 % ", 85),
        ("scaling_start", 1, 1),
        ("tolerance", 0.5, 0.5),
        ("min_gpu_percent", "50%", 50),
        ("cooldown_seconds", "2m", 120),
        ("cooldown_seconds", "1,5 Min", 90),
        ("cooldown_seconds", "45s", 45),
        ("conversation_idle_seconds", "1 hour", 3600),
    ],
)
def test_what_is_clear_is_taken(name, typed, meant):
    valves = AdminValves(**{name: typed})
    assert (valves.model_dump(exclude_unset=True), valves.typed.problems) == ({name: meant}, [])


@pytest.mark.parametrize(
    ("name", "typed", "words"),
    [
        (
            "scaling_start",
            150,
            "'Memory limit (%)' is ignored: '150' should be less than or equal to 100. It stays at 90",
        ),
        ("scaling_start", "nan", "'Memory limit (%)' is ignored: 'nan'"),
        ("cooldown_seconds", "1,200", "'Cool-down (seconds)' is ignored: '1,200' should be a valid number."),
        ("max_retries", "many", "'Retries' is ignored: 'many' should be a valid integer."),
        ("kv_cache_type", "q5", "should be 'f16', 'q8_0' or 'q4_0'"),
    ],
)
def test_the_rest_is_saved_as_typed_and_named_with_its_cause(name, typed, words):
    saved = AdminValves(**{name: typed, "scaling_step": 5}).model_dump(exclude_unset=True)
    assert saved == {name: typed, "scaling_step": 5}
    valves = AdminValves.from_saved(saved)
    assert (getattr(valves, name), valves.scaling_step) == (getattr(AdminValves(), name), 5)
    (problem,) = valves.typed.problems
    assert words in problem


@pytest.mark.parametrize(
    ("valves", "words"),
    [
        ({"gpu_sources": "http://gpu-box:11434 = 8GB"}, "http://gpu-box:11434, which is not a connection"),
        ({"gpu_sources": "{url} = local"}, "Open WebUI can read no GPU"),
        ({"pinned_models": "countre"}, "countre:latest, which no Ollama has"),
        ({"pinned_models": "Counter", "gpu_sources": "{url}/ = none"}, None),
    ],
)
async def test_what_names_something_that_is_not_there(start, valves, words, monkeypatch):
    monkeypatch.setattr("gpu_scaler.sensors.local.LocalSensor.read", lambda _: [])
    ollama, service = await start()
    service.valves = AdminValves(**{name: text.format(url=ollama.url) for name, text in valves.items()})
    problems = await valve_problems(service.valves, [service.server])
    assert [words in problem for problem in problems] == ([True] if words else [])


@pytest.mark.parametrize(
    "password", ["pass;hunter2", "hunter2;pass", "hunter2,pass", "a=b;hunter2", "hunter2 #1", "a/hunter2", "12/hunter2"]
)
@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("gpu_sources", "http://me:{}@box:11434 = 8 gigs"),
        ("gpu_sources", "http://box:11434 = http://me:{}@box:port"),
        ("gpu_sources", "me:{}@box:11434"),
        ("preferred_servers", "http://me:{}@box:11434, http://other:port"),
        ("preferred_servers", "http://me:{}@box:11434"),
        ("vram_size", "http://me:{}@box"),
        ("default_context", "http://me:{}@box"),
        ("gpu_sources", "box:1 = http://box:2/metrics?token=a;b={}"),
        ("image_server", "http://me:{}@box:port"),
        ("max_retries", "http://me:{}@box"),
    ],
)
async def test_no_password_is_quoted_back(start, name, typed, password):
    _, service = await start()
    problems = await valve_problems(AdminValves(**{name: typed.format(password)}), [service.server])
    assert problems and "hunter2" not in str(problems)


def test_a_password_with_a_separator_works():
    valves = AdminValves(
        gpu_sources="box = http://me:a;b,c@box:9835; other = 8GB", preferred_servers="http://me:a,b@box:1, c:2"
    )
    exporter = next(iter(valves.typed.sources.values())).sensor
    assert (valves.typed.problems, httpx.URL(exporter).password, len(valves.typed.sources)) == ([], "a;b,c", 2)


@pytest.mark.parametrize("separator", ",;>")
def test_a_login_swallows_no_entry_before_it(separator):
    listed = AdminValves(preferred_servers=separator.join(["a:11434", "me:p;w@b:11434", "c", "me:pw@d:1"])).typed
    assert [keys[0] for keys in listed.preferred_servers] == [
        f"http://{each}" for each in ("a:11434", "b:11434", "c:11434", "d:1")
    ]
    sources = AdminValves(gpu_sources="a:1=8GB;me:pw@b:1 = 8GB;http://c:1=me:pw@c:2").typed
    assert (len(sources.sources), sources.problems) == (3, [])
