"""A request under /v1 that is carried on /api/chat. The oracle is a second real Ollama, which gets it as it came."""

import base64
import json
import re
from dataclasses import replace

import httpx
import pytest

from rig import install, oracles
from rig.agent import SHAPE, install_agent
from rig.card import GIB
from rig.marks import slow
from rig.programs import PICTURE
from rig.serve import Serve

pytestmark = pytest.mark.skipif(not install.USES_LLAMA_SERVER, reason="this needs GPU_SCALER_OLLAMA=built")
SCHEMA = {"type": "object", "properties": {"for": {"type": "string"}, "at": {"type": "integer"}}}
LOOK = {"name": "look", "description": "Looks."}
OPENAI = {
    "tools": [{"type": "function", "function": LOOK | {"parameters": SCHEMA}}],
    "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What"}, {"type": "text", "text": "is it?"}]},
        {
            "role": "assistant",
            "content": "",
            "reasoning": "I should look.",
            "tool_calls": [
                {"id": "call_7", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
            ],
        },
        {"role": "tool", "tool_call_id": "call_7", "content": "A fox"},
    ],
    "max_tokens": 40,
    "temperature": 0,
    "seed": 3,
    "stop": "END",
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [LOOK | {"input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": "What is it?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I should look."},
                {"type": "tool_use", "id": "call_7", "name": "look", "input": {"at": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_7", "content": "A fox"}]},
    ],
    "max_tokens": 40,
    "temperature": 0,
    "stop_sequences": ["END"],
}
RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", "parameters": SCHEMA} | LOOK],
    "input": [
        {"role": "user", "content": "What is it?"},
        {"type": "reasoning", "encrypted_content": "I should look.", "summary": []},
        {"type": "function_call", "call_id": "call_7", "name": "look", "arguments": '{"at": 1}'},
        {"type": "function_call_output", "call_id": "call_7", "output": "A fox"},
    ],
    "max_output_tokens": 40,
    "temperature": 0,
}
HI = [{"role": "user", "content": "Hi"}]
BASE64 = base64.b64encode(PICTURE).decode()
ADDRESS = f"data:image/png;base64,{BASE64}"
WORDS = {"type": "string", "enum": ["Let"]}


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


CHATS = [
    {},
    {"tools": None},
    {"max_tokens": 5},
    {"max_tokens": 1},
    {"stream_options": {"include_usage": True}},
    {"logprobs": True, "top_logprobs": 1, "tools": None},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": WORDS}}, "reasoning_effort": "none"},
    {"reasoning": {"effort": "high"}, "presence_penalty": 2, "top_p": 0.5, "stop": ["-see"]},
    *({"reasoning_effort": effort} for effort in ("none", "minimal", "xhigh")),
    {"model": "mute", "reasoning_effort": "low", "tools": None},
    {"model": "mute"},
]
MESSAGES = [
    {},
    {"tools": None},
    {"max_tokens": 2},
    {"messages": [*HI, {"role": "assistant", "content": "Well"}]},
    {"messages": saying({"type": "document", "source": {}}, {"type": "text", "text": "Hi"})},
    *({"thinking": {"type": kind}} for kind in ("enabled", "disabled", "adaptive")),
    *({"output_config": {"effort": effort}} for effort in ("low", "xhigh", "none")),
    {"model": "mute", "thinking": {"type": "enabled"}, "tools": None},
    {"model": "mute"},
]
INTERRUPTED = [*RESPONSES["input"][:3], {"role": "assistant", "content": "Wait"}, RESPONSES["input"][3]]
RESPONDED = [
    {},
    {"tools": None, "input": "Hi", "instructions": None},
    {"max_output_tokens": 3, "truncation": "auto", "top_p": 0.5},
    {"input": INTERRUPTED},
    {"input": RESPONSES["input"][:2]},
    {"text": {"format": {"type": "json_schema", "name": "word", "schema": WORDS}}, "think": False},
    *({"reasoning": {"effort": effort}} for effort in ("none", "high")),
    {"model": "mute"},
]
COMPLETION = {"prompt": "Once", "max_tokens": 3, "temperature": 0, "model": "mute"}
CARRIED = [
    *(("chat/completions", OPENAI | more) for more in CHATS),
    *(("messages", ANTHROPIC | more) for more in MESSAGES),
    *(("responses", RESPONSES | more) for more in RESPONDED),
    *(("completions", COMPLETION | more) for more in ({}, {"stream_options": {"include_usage": True}})),
    ("completions", COMPLETION | {"model": "m", "suffix": "the end"}),
]
SEEN = [
    ("chat/completions", OPENAI | {"messages": saying({"type": "image_url", "image_url": {"url": ADDRESS}})}),
    ("messages", ANTHROPIC | {"messages": saying({"type": "image", "source": {"type": "base64", "data": BASE64}})}),
    ("responses", RESPONSES | {"input": saying({"type": "input_image", "image_url": ADDRESS})}),
]
REFUSED = [
    *(
        ("chat/completions", OPENAI | more)
        for more in (
            {"temperature": "hot"},
            {"reasoning_effort": "utmost"},
            {"messages": [{"role": "user"}]},
            {"messages": saying({"type": "file", "file": {}})},
            {"messages": saying({"type": "image_url", "image_url": "data:image/gif;base64,QUJD"})},
            {"messages": saying({"type": "image_url", "image_url": "data:image/png;base64,?"})},
            {"model": "missing"},
        )
    ),
    *(
        ("messages", ANTHROPIC | more)
        for more in ({"max_tokens": 0}, {"max_tokens": None}, {"messages": saying({"type": "image"})})
    ),
    ("responses", RESPONSES | {"input": [{"type": "unheard_of"}]}),
    ("responses", RESPONSES | {"input": saying({"type": "input_file"})}),
    ("completions", COMPLETION | {"prompt": ["Once"]}),
    ("completions", COMPLETION | {"suffix": "the end"}),
]
_IDS_AND_TIMES = re.compile(r"(\w*_)?id|created|\w+_at|\w+_ms|\w+_second")
CONTEXT = 8192


@pytest.fixture(scope="module")
def servers(real_stack, tmp_path_factory):
    with (
        oracles.hollow_ollama(tmp_path_factory.mktemp("direct"), total=12 * GIB, LLAMA_SERVER_SLOTS_DEBUG=1) as direct,
        oracles.hollow_ollama(tmp_path_factory.mktemp("carried"), total=12 * GIB, LLAMA_SERVER_SLOTS_DEBUG=1) as behind,
        Serve(tmp_path_factory.mktemp("serve"), behind.url, behind.card) as serve,
    ):
        for server in (direct, behind):
            install_agent("m", server.models)
            install_agent("seeing", server.models, replace(SHAPE, blocks=3), sees=True)
            install_agent(
                "mute", server.models, replace(SHAPE, blocks=1), template="{{ range .Messages }}{{ .Content }}{{ end }}"
            )
        yield direct, behind, serve
        assert not re.search("Traceback|cannot", serve.log)


def without_ids_and_times(value):
    if isinstance(value, dict):
        return {
            name: bool(each) if _IDS_AND_TIMES.fullmatch(name) else without_ids_and_times(each)
            for name, each in value.items()
            if not name.endswith(("_ms", "_second"))
        }
    return list(map(without_ids_and_times, value)) if isinstance(value, list) else value


def answer_of(server, route, asked):
    # Ollama's first guess at the tokens goes by the bytes of a tool's schema.
    response = server.http.post(f"/v1/{route}", content=json.dumps(asked, separators=(",", ":")))
    lines = (line.removeprefix("data: ") for line in response.text.splitlines())
    events = [without_ids_and_times(json.loads(line)) if line.startswith("{") else line for line in lines]
    return response, (response.status_code, response.headers["Content-Type"].partition(";")[0], events)


def handed_to_the_runner(server, model):
    weights = re.search(r"^FROM (.*)", server.http.post("/api/show", json={"model": model}).json()["modelfile"], re.M)[
        1
    ]
    port = re.findall(rf'starting llama-server" cmd=".*{weights}.* --port (\d+)', server.log)[-1]
    (slot,) = httpx.get(f"http://127.0.0.1:{port}/slots", trust_env=False).json()
    return slot["n_ctx"], slot["prompt"], slot["params"]


def both_answers(servers, route, asked):
    """The model is loaded with a longer context for `serve`, which a request under /v1 would take away again."""
    direct, _, serve = servers
    for server, context in ((direct, {}), (serve, {"num_ctx": CONTEXT})):
        loading = {"model": asked["model"], "messages": HI, "options": context | {"num_predict": 1}}
        server.http.post("/api/chat", json=loading)
    return answer_of(direct, route, asked), answer_of(serve, route, asked)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("route", "asked"), [*CARRIED, *(slow(route, each | {"model": "seeing"}) for route, each in SEEN)]
)
def test_a_carried_request_is_answered_as_ollama_answers_it(servers, route, asked, stream):
    asked = {"model": "m", "stream": stream} | asked
    (_, expected), (response, carried) = both_answers(servers, route, asked)
    assert carried == expected
    if response.is_success:
        theirs, ours = (handed_to_the_runner(server, asked["model"]) for server in servers[:2])
        assert (theirs[0], ours[0]) == (4096, CONTEXT)
        assert ours[1:] == theirs[1:]


@pytest.mark.parametrize(
    ("route", "asked"), [("chat/completions", OPENAI), ("messages", ANTHROPIC), ("responses", RESPONSES)]
)
def test_the_oracle_thinks_and_calls_a_tool(servers, route, asked):
    text = servers[0].http.post(f"/v1/{route}", json=asked | {"model": "m"}).text
    assert '"Hmmm"' in text and "fox" in text and "<call>" not in text


@pytest.mark.parametrize(("route", "asked"), REFUSED)
def test_what_ollama_refuses_is_refused_in_its_words(servers, route, asked):
    (_, expected), (response, passed) = both_answers(servers, route, {"model": "m"} | asked)
    assert response.is_client_error and passed == expected


def test_tokens_are_counted_as_a_reply_counts_them(servers):
    _, behind, serve = servers
    short, long = (
        {"model": "m", "tools": ANTHROPIC["tools"], "messages": saying({"type": "text", "text": "a fox " * n})}
        for n in (10, 10_010)
    )
    usage = serve.http.post("/v1/messages", json=short | {"max_tokens": 1}).json()["usage"]
    behind.mark()
    counts = [serve.http.post("/v1/messages/count_tokens?beta=true", json=each).json() for each in (short, long)]
    tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert counts == [{"input_tokens": tokens}, {"input_tokens": tokens + 60_000}]
    assert not behind.loads
