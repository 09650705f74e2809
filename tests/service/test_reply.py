"""Splicing a reply together across attempts."""

import asyncio
import json
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.ollama.client import OllamaClient
from gpu_scaler.ollama.routes import CHAT, GENERATE, Attempt
from gpu_scaler.service.reply import Reply, encode_line
from gpu_scaler.service.retry import next_attempt, with_stalls

DONE = encode_line({"message": {"content": ""}, "done": True, "eval_count": 1})


def line(content="", **more):
    return encode_line({"message": {"role": "assistant", "content": content, **more}, "done": False})


def feed(reply, lines, part="content"):
    return "".join(json.loads(shown)["message"].get(part, "") for item in lines for shown in reply.feed(item))


def tokens(text):
    return [line(token) for token in re.findall(r"(?s) ?.{1,2}", text)]


@given(st.text("ab1 \n.字", min_size=1, max_size=60), st.lists(st.integers(0, 12), max_size=3))
def test_wherever_it_breaks_nothing_is_lost_or_repeated(text, breaks):
    reply, shown = Reply(), ""
    for after in breaks:
        shown += feed(reply, tokens(text[len(shown) :])[:after])
        assert shown == reply.content
        reply.restart(surely_continues=True)
    assert shown + feed(reply, [*tokens(text[len(shown) :]), DONE]) == text


def test_an_undisturbed_reply_passes_byte_for_byte():
    reply, lines = Reply(), [line(thinking="Hm"), *tokens("The fox ran."), DONE]
    assert [shown for item in lines for shown in reply.feed(item)] == lines


def test_half_a_word_is_held_back_but_not_lost():
    reply = Reply()
    assert feed(reply, [line("The"), line(" Fox")]) == "The"
    assert reply.remainder() == [line(" Fox")]


def test_a_model_that_says_it_all_again_is_not_heard_twice():
    reply = Reply("Once upon a time")
    reply.restart()
    assert feed(reply, [*tokens("Once upon a time there was"), DONE]) == " there was"


def test_a_thought_that_starts_again_is_repeated_only_where_it_differs():
    for again, added in ((["I ", "see", " it"], " it"), (["I ", "doubt"], "\n\nI doubt")):
        reply = Reply()
        feed(reply, [line(thinking="I "), line(thinking="see")])
        reply.restart()
        assert feed(reply, [line(thinking=piece) for piece in again], "thinking") == added


def test_a_tool_call_of_a_failed_attempt_is_never_shown():
    reply, call = Reply(), line(tool_calls=[{"function": {"name": "pay"}}])
    assert reply.feed(call) == []
    with suppress(UpstreamError):
        reply.feed(b'{"error": "CUDA error: out of memory"}')
    assert reply.remainder() == []


def test_a_tool_call_in_a_raw_continuation_is_not_shown_as_text():
    reply = Reply("Let me check.")
    reply.restart(True, unparsed_tools=True)
    with pytest.raises(UpstreamError, match="cannot continue"):
        feed(reply, [line("\n<"), line("tool_call>")])
    assert reply.remainder() == []


class Renderer(OllamaClient):
    def __init__(self, closing):
        super().__init__(None, "")
        self.closing = closing

    async def ask_for(self, shape, path, body, seconds):
        text = "" if self.closing is None else body["messages"][-1]["content"] + self.closing
        return shape(_debug_info={"rendered_template": f"<user>[img-0]Hi<bot>{text}", "image_count": 1})


FIRST = Attempt(
    CHAT,
    {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi", "images": ["old", "new"]}],
        "options": {"num_predict": 9},
    },
)


async def test_an_open_template_is_continued_and_a_closed_one_is_sent_raw():
    opened = await next_attempt(Renderer("\n"), FIRST, Reply("So far"), True)
    assert (opened.route, opened.payload["messages"][-1]["content"]) == (CHAT, "So far")
    closed = await next_attempt(Renderer("<end><bot>"), FIRST, Reply("So far"), True)
    assert (closed.route, closed.payload["prompt"]) == (GENERATE, "<user>[img-0]Hi<bot>So far")
    assert (closed.payload["images"], closed.payload["options"]) == (["new"], {"num_predict": 8})


@pytest.mark.parametrize(("closing", "more"), [(None, {}), ("", {"format": "json"})])
async def test_what_cannot_be_continued_says_so(closing, more):
    with pytest.raises(UpstreamError, match="cannot continue"):
        await next_attempt(Renderer(closing), Attempt(CHAT, FIRST.payload | more), Reply("So far"), True)


@pytest.mark.parametrize(
    ("shown", "first", "added"),
    [
        ("Once upon", "Once upon a", " a"),
        (" Once upon\n\n", "Once upon\n\nA", "A"),
        ("Once upon\n", "Once uponA", "A"),
        ("Once upon", " a", " a"),
        ("[0, 0],\n", "[", "["),
    ],
)
def test_a_prefill_is_taken_off_the_first_text_only_if_all_of_it_is_there(shown, first, added):
    reply = Reply(shown)
    reply.restart(surely_continues=True, prefill=shown)
    assert feed(reply, [line(thinking="again"), line(first), line(shown), DONE]) == added + shown


async def test_a_beginning_that_came_back_after_continue_is_not_sent_twice():
    beginning = "Once upon a time, there was"
    pressed = Attempt(CHAT, FIRST.payload | {"messages": [{"role": "assistant", "content": beginning}]})
    for said in (" a fox", f"{beginning} a fox"):
        attempt = await next_attempt(Renderer(""), pressed, Reply(said), True)
        assert attempt.payload["messages"][-1]["content"] == f"{beginning} a fox"


@pytest.mark.parametrize(
    ("shown", "rest"),
    [
        ("[0, 0],\n", "[0, 0],\n[0, 1]"),
        ("import { useState } from 'react';\n", "import { useState } from 'preact';\n"),
        ("哈哈 哈哈" * 6, "哈哈 哈哈" * 7),
    ],
)
async def test_under_an_open_template_a_line_like_the_first_is_no_restart(shown, rest):
    reply = Reply(shown)
    reply.restart((await next_attempt(Renderer(None), FIRST, reply, False)).surely_continues)
    assert feed(reply, [*tokens(rest), DONE]) == rest


@pytest.mark.parametrize("text", ["从前有一只狐狸。", "むかしむかし", "กาลครั้งหนึ่ง", "🦊🦊🌲"])
def test_text_with_no_spaces_is_shown_token_by_token(text):
    reply = Reply()
    assert [feed(reply, [line(letter)]) for letter in text] == list(text)


def test_text_after_a_tool_call_streams_and_the_call_is_issued_once():
    reply, call = Reply(), line(tool_calls=[{"function": {"name": "pay"}}])
    shown = [piece for item in (call, line("Paying"), line(" now")) for piece in reply.feed(item)]
    assert shown == [call, line("Paying")]
    reply.restart(surely_continues=True)
    again = [piece for item in (call, line(" now"), DONE) for piece in reply.feed(item)]
    assert b"pay" not in b"".join(again) and reply.content == "Paying now"


@given(st.text("ab \n", min_size=1, max_size=40), st.lists(st.tuples(st.integers(0, 8), st.booleans()), max_size=4))
def test_stalls_and_breaks_in_any_order_lose_and_repeat_nothing(text, breaks):
    reply, shown = Reply(), ""
    for after, stalls in breaks:
        shown += feed(reply, tokens(text[len(reply.whole_words) :])[:after])
        shown += "".join(json.loads(item)["message"]["content"] for item in (reply.after_stall() if stalls else ()))
        reply.restart(surely_continues=True)
    assert shown + feed(reply, [*tokens(text[len(reply.whole_words) :]), DONE]) == text


async def test_a_stall_shows_the_last_word_and_a_retry_goes_on_from_the_one_before():
    reply, goes_on, shown = Reply(), asyncio.Event(), []

    async def stalling():
        yield line("The")
        yield line(" Fox")
        await goes_on.wait()

    async for item in with_stalls(stalling(), lambda: reply.holds_text):
        shown += reply.feed(item) if item else reply.after_stall()
        if not item:
            goes_on.set()
    assert shown == [line("The"), line(" Fox")]
    assert (await next_attempt(Renderer(""), FIRST, reply, True)).payload["messages"][-1]["content"] == "The"


def test_the_speed_after_a_retry_is_that_of_the_last_attempt():
    reply = Reply()
    feed(reply, [line("a ")] * 20)
    reply.restart(surely_continues=True)
    (last,) = reply.feed(encode_line({"message": {}, "done": True, "eval_count": 10, "eval_duration": 10**9}))
    assert (json.loads(last)["eval_count"], json.loads(last)["eval_duration"]) == (30, 3 * 10**9)
