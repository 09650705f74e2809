"""Valves as people type them."""

import json

import httpx
import pytest

from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.openwebui.settings import SavedValves
from gpu_scaler.service.findings import valve_problems


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("scaling_start", 0.8, 80),
        ("scaling_start", "0,8", 80),
        ("scaling_start", "85,5", 85.5),
        ("scaling_start", " 85 % ", 85),
        ("scaling_start", 1, 1),
        ("scaling_start", "1%", 1),
        ("scaling_start", "1.0", 100),
        ("scaling_start", 1.0, 100),
        ("cooldown_seconds", "1m 30s", 90),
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
    assert (saved := valves.model_dump(exclude_unset=True), valves.mistakes) == ({name: meant}, [])
    assert getattr(AdminValves.from_saved(json.loads(json.dumps(saved))), name) == meant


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
        ("vram_size", "3MB", "3 MiB is too little for a card; write it like 8GB. It stays empty"),
        ("gpu_sources", "box = 3 mb", "3 MiB is too little for a card"),
        ("kv_cache_type", "q5", "should be 'f16', 'q8_0' or 'q4_0'"),
    ],
)
def test_the_rest_is_saved_as_typed_and_named_with_its_cause(name, typed, words):
    saved = AdminValves(**{name: typed, "scaling_step": 5}).model_dump(exclude_unset=True)
    assert saved == {name: typed, "scaling_step": 5}
    valves = AdminValves.from_saved(saved)
    assert (getattr(valves, name), valves.scaling_step) == (getattr(AdminValves(), name), 5)
    (problem,) = valves.mistakes
    assert words in problem


@pytest.mark.parametrize(
    ("valves", "words"),
    [
        ({"gpu_sources": "http://gpu-box:11434 = 8GB"}, "http://gpu-box:11434, which is not a connection"),
        ({"gpu_sources": "{url} = local"}, "no GPU can be read from here"),
        ({"image_server": "gpu-box"}, "image generator' names http://gpu-box:11434, which is not a connection"),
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
        gpu_sources="box:1 = http://me:a;b,c@box:9835; other:1 = 8GB", preferred_servers="http://me:a,b@box:1, c:2"
    )
    exporter = valves.typed.sources["http://box:1"].sensor
    assert (valves.mistakes, httpx.URL(exporter).password, len(valves.typed.sources)) == ([], "a;b,c", 2)


@pytest.mark.parametrize("separator", ",;>")
def test_a_login_swallows_no_entry_before_it(separator):
    listed = AdminValves(preferred_servers=separator.join(["a:11434", "me:p;w@b:11434", "c", "me:pw@d:1"])).typed
    assert [keys[0] for keys in listed.preferred_servers] == [
        f"http://{each}" for each in ("a:11434", "b:11434", "c:11434", "d:1")
    ]
    valves = AdminValves(gpu_sources="a:1=8GB;me:pw@b:1 = 8GB;http://c:1=me:pw@c:2")
    assert (len(valves.typed.sources), valves.mistakes) == (3, [])


@pytest.mark.parametrize(
    ("name", "good", "typo", "words"),
    [
        ("scaling_start", 80, "8o", "It stays at 80"),
        ("vram_size", "8GB", "8 gigs", "It stays at '8GB'"),
        ("gpu_sources", "box = http://me:hunter2@box:1", "box: local", "It stays as it was"),
    ],
)
def test_a_mistyped_valve_keeps_its_last_good_value_through_a_restart(name, good, typo, words, monkeypatch):
    monkeypatch.setattr(SavedValves, "_latest", {})
    SavedValves(**{name: good})
    saved = json.loads(SavedValves(**{name: typo}).model_dump_json(exclude_unset=True))
    monkeypatch.setattr(SavedValves, "_latest", {})
    valves = SavedValves.from_saved(saved)
    assert (saved[name], getattr(valves, name)) == (typo, good) and valves.mistakes[0].endswith(words)
    assert SavedValves(**saved | {name: good}).model_dump(exclude_unset=True) == {name: good}
    SavedValves()
    assert SavedValves(**{name: typo}).changed == {}


@pytest.mark.parametrize("key", ["http://box:11434", "http://box:80"])
def test_a_bare_host_name_means_the_same_in_every_valve(key):
    typed = AdminValves(gpu_sources="Box = 8GB", image_server="box/", preferred_servers="box").typed
    assert key in typed.sources and key in typed.image_server and key in typed.server_ranks


def test_the_valves_that_people_need_come_first():
    titles = [field["title"] for field in AdminValves.model_json_schema()["properties"].values()]
    assert titles[0] == "GPU sources" and [t.startswith("Advanced: ") for t in titles] == [False] * 5 + [True] * (
        len(titles) - 5
    )
