"""What a continued /v1 reply is asked with. The oracle is what real Ollama hands its runner for the first request."""

from dataclasses import replace

import httpx
import pytest

from gpu_scaler.ollama.dialects.anthropic_messages import AnthropicMessages
from gpu_scaler.ollama.dialects.openai_chat import OpenAIChat, OpenAICompletions
from gpu_scaler.ollama.dialects.openai_responses import OpenAIResponses
from gpu_scaler.ollama.wire import description_from
from rig import hollow, install, oracles
from rig.shapes import SHAPES

pytestmark = pytest.mark.skipif(not install.USES_LLAMA_SERVER, reason="this needs GPU_SCALER_OLLAMA=built")
TEMPLATE = """think={{ .IsThinkSet }},{{ .Think }},{{ .ThinkLevel }} tools={{ range .Tools }}{{ . }}{{ end }}
{{ range .Messages }}{{ .Role }}: {{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- if .ToolCalls }}<call>{{ range .ToolCalls }}{{ .ID }} {{ .Function }}{{ end }}{{ end }}
answers={{ .ToolName }},{{ .ToolCallID }}
{{ end }}"""
SCHEMA = {"type": "object", "properties": {"at": {"type": "integer"}}}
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
    "max_tokens": 1,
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
    "max_tokens": 1,
    "top_k": 5,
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
    "max_output_tokens": 1,
}
DIALECTS = {
    "chat/completions": OpenAIChat,
    "completions": OpenAICompletions,
    "messages": AnthropicMessages,
    "responses": OpenAIResponses,
}


@pytest.fixture(scope="module")
def server(real_stack, tmp_path_factory):
    def write_template(path):
        path.write_text(TEMPLATE)
        return path

    with oracles.hollow_ollama(tmp_path_factory.mktemp("carrying"), LLAMA_SERVER_SLOTS_DEBUG=1) as started:
        hollow.install("m", started.models, replace(SHAPES["llama-1b"], vocab=512, blocks=1), template=write_template)
        yield started


def handed_to_the_runner(server, path, body):
    server.http.post(path, json=body | {"model": "m", "stream": False})
    (slot,) = httpx.get(f"http://127.0.0.1:{server.launches[-1]['--port']}/slots", trust_env=False).json()
    return slot["id_task"], slot["prompt"], slot["params"]


@pytest.mark.parametrize(
    ("route", "asked"),
    [
        *(
            ("chat/completions", OPENAI | more)
            for more in ({}, {"reasoning_effort": "none"}, {"reasoning_effort": "low"})
        ),
        ("chat/completions", OPENAI | {"reasoning": {"effort": "high"}, "temperature": 0.3, "presence_penalty": 1}),
        ("completions", {"prompt": "Once", "max_tokens": 1}),
        *(("messages", ANTHROPIC | {"thinking": {"type": kind}}) for kind in ("enabled", "disabled")),
        ("messages", ANTHROPIC | {"output_config": {"effort": "low"}}),
        *(
            ("responses", RESPONSES | more)
            for more in ({}, {"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "high"}})
        ),
    ],
)
def test_the_runner_gets_the_same_prompt_and_sampling(server, route, asked):
    dialect = DIALECTS[route](asked)
    if route == "responses":
        place = {"item_id": "1", "output_index": 0, "content_index": 0}
        dialect.hear({"type": "response.output_text.delta", "delta": "A"} | place)
    settings = description_from(server.http.post("/api/show", json={"model": "m"}).json()).thinking_settings
    first_task, *first = handed_to_the_runner(server, f"/v1/{route}", asked)
    second_task, *second = handed_to_the_runner(server, "/api/chat", dialect.as_chat(settings))
    assert second == first and second_task > first_task
    assert route == "completions" or ("call_7" in first[0] and "I should look." in first[0])
