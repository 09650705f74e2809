"""Carrying a request under /v1 over to /api/chat, and tool calls back. tests/stack compares with real Ollama."""

import json

import pytest

from gpu_scaler.ollama.dialects.anthropic_messages import AnthropicMessages
from gpu_scaler.ollama.dialects.dialect import UntranslatableError
from gpu_scaler.ollama.dialects.openai_chat import OpenAIChat, OpenAICompletions
from gpu_scaler.ollama.wire import ReplyLine

CALL = {"id": "1", "function": {"name": "look", "arguments": {"at": 1}}}
NATIVE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is this?", "images": ["QUJD"]},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "A fox", "tool_call_id": "1"},
]


def data_in(events):
    return [json.loads(text) for event in events if (text := event.partition(b"data: ")[2]).startswith(b"{")]


def test_an_openai_chat():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, picture]},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": '{"at": 1}'}}],
        },
        {"role": "tool", "content": "A fox", "tool_call_id": "1"},
    ]
    dialect = OpenAIChat({"messages": messages, "max_tokens": 9, "stop": "END"})
    options = {"temperature": 1, "top_p": 1, "num_predict": 9, "stop": ["END"]}
    system, asked, called, result = NATIVE
    parts = [{"role": "user", "content": asked["content"]}, asked | {"content": ""}]
    assert dialect.as_chat() == {
        "messages": [system, *parts, called, result | {"tool_name": "look"}],
        "options": options,
    }
    dialect.hear({"id": "chat-1", "choices": [{"delta": {"content": "A"}}]})
    call, end = data_in([*dialect.call("look", {"at": 2}), *dialect.finish(ReplyLine(done_reason="stop"))])
    assert call["choices"][0]["delta"]["tool_calls"][0]["function"] == {"name": "look", "arguments": '{"at": 2}'}
    assert (end["id"], end["choices"][0]["finish_reason"]) == ("chat-1", "tool_calls")


def test_an_anthropic_message():
    picture = {"type": "image", "source": {"type": "base64", "data": "QUJD"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, picture]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {"at": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "A fox"}]},
    ]
    dialect = AnthropicMessages(
        {"system": [{"type": "text", "text": "Be brief."}], "messages": messages, "max_tokens": 9}
    )
    assert dialect.as_chat() == {"messages": NATIVE, "options": {"num_predict": 9}}
    dialect.hear({"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}})
    events = data_in([*dialect.say("Hm"), *dialect.call("look", {}), *dialect.finish(ReplyLine())])
    steps = [(event["type"].rpartition("_")[2], event.get("index")) for event in events]
    blocks = [(what, index) for index in (1, 2) for what in ("start", "delta", "stop")]
    assert steps == [("stop", 0), *blocks, ("delta", None), ("stop", None)]
    assert events[-2]["delta"] == {"stop_reason": "tool_use"}


def test_sound_is_carried_over_as_ollama_takes_it():
    sound = {"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}}
    (message,) = OpenAIChat({"messages": [{"role": "user", "content": [sound]}]}).as_chat()["messages"]
    assert message == {"role": "user", "content": "", "images": ["QUJD"]}


@pytest.mark.parametrize(
    ("effort", "settings", "think"),
    [("none", (), False), ("high", (), "high"), ("high", (False, True), True), ("max", ("low", "max"), "max")],
)
def test_an_effort_is_carried_over_in_the_models_own_terms(effort, settings, think):
    assert OpenAIChat({"messages": [], "reasoning_effort": effort}).as_chat(settings)["think"] == think


@pytest.mark.parametrize(
    "dialect",
    [
        OpenAIChat({"messages": [], "response_format": {"type": "json_object"}}),
        OpenAIChat({"messages": [], "logprobs": True}),
        OpenAIChat({"messages": [], "reasoning_effort": "minimal"}),
        OpenAIChat({"messages": [{"role": "user", "content": [{"type": "file", "file": {}}]}]}),
        OpenAICompletions({"suffix": "}"}),
        AnthropicMessages({"messages": [], "tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ],
)
def test_what_cannot_be_carried_over_whole_is_not_continued(dialect):
    with pytest.raises(UntranslatableError):
        dialect.as_chat()
