"""One reply as the user sees it, across the attempts that it takes. No I/O.

A model that is asked to go on from half a word stutters, so a word is shown only once it is whole, or if
Ollama stalls. A tool call is held until text follows or the reply ends, and is never issued twice.
"""

import json
import re
from typing import Any

from gpu_scaler.answers import AnswerError, parsed
from gpu_scaler.core.errors import Symptom, UpstreamError, broken_connection, failure_from, refusal
from gpu_scaler.core.memory.model import whole_number
from gpu_scaler.ollama.wire import ReplyLine

# A long run with no space in it, such as an address, is shown after this many tokens.
_MAX_HELD_TOKENS = 6
# A retry that opens with this much of the reply's own opening has started again.
_RESTART_CHARACTERS = 24
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese, Chinese and emoji, where no space tells that a word is whole.
_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\ua4cf\uf900-\uffef\U0001f000-\U0003ffff]")
_TOOL_MARKUP = re.compile(r"<[|\uff5c]?(tool|function|python_tag)|\[TOOL_CALLS|\{\s*\"name\":")
CANNOT_CONTINUE = refusal(
    "This model cannot continue a reply that broke off. Ask again, and it will answer from the start",
    symptom=Symptom.CANNOT_CONTINUE,
)


def encode_line(data: dict[str, Any]) -> bytes:
    return json.dumps(data).encode() + b"\n"


def _parsed_line(line: bytes) -> ReplyLine:
    try:
        said = parsed(line, ReplyLine)
    except AnswerError:
        raise UpstreamError(broken_connection("A line of Ollama's reply broke off")) from None
    if said.error is not None:
        raise UpstreamError(failure_from(said.error, whole_number(said.status) or 500))
    return said


def without_prefill(first_text: str, prefill: str) -> str:
    """A template may trim the spaces at either end of the prefill. Those at its end were shown already."""
    if not first_text.lstrip().startswith(words := prefill.strip()):
        return first_text
    return first_text.lstrip().removeprefix(words).removeprefix(prefill[len(prefill.rstrip()) :])


def _ends_a_word(text: str) -> bool:
    return text[-1:].isspace() or bool(_UNSPACED.match(text[-1:]))


class _Echo:
    """Swallows what a retry says for as long as that only repeats what was shown."""

    def __init__(self, shown: str) -> None:
        self.shown, self.heard, self.open = shown, "", bool(shown)

    def filter(self, text: str, last: bool) -> tuple[str, int]:
        """What to show, and how far the repeat went if it has just turned into something else."""
        if not self.open:
            return text, 0
        self.heard += text
        if self.heard.startswith(self.shown):
            self.open = False
            return self.heard[len(self.shown) :], 0
        if self.shown.startswith(self.heard) and not last:
            return "", 0
        self.open = False
        return self.heard, next((n for n, letter in enumerate(self.heard) if letter != self.shown[n]), len(self.heard))


class Reply:
    def __init__(self, content: str = "", shows_a_prefill: bool = False, is_unseen: bool = False) -> None:
        """With `shows_a_prefill`, the client's own is left in where Ollama says it again. A retry's never is.

        The lines of one that `is_unseen` are gathered for a whole answer, so it can also start again.
        """
        self._shows_a_prefill, self.is_unseen = shows_a_prefill, is_unseen
        self.start_afresh(content)

    def start_afresh(self, content: str = "") -> None:
        self._content, self._thinking = [content] if content else [], list[str]()
        self._held: list[tuple[bytes, str]] = []
        # The end of the content, if it was shown for a stall and may be half a word.
        self._half_word = ""
        self._held_calls: list[str] = []
        self._issued_calls: list[str] = []
        self._earlier_calls: list[str] = []
        self._echoes: tuple[_Echo, _Echo] | None = None
        self._rethinks = self._unparsed_tools = False
        # How often the latest token has followed itself.
        self._repeated, self.repeats = "", 0
        self._prefill = ""
        self.earlier_tokens = 0
        self.last_line: ReplyLine | None = None

    @property
    def content(self) -> str:
        return "".join(self._content)

    @property
    def whole_words(self) -> str:
        """What a retry goes on from."""
        return self.content.removesuffix(self._half_word)

    @property
    def would_show_a_restart(self) -> bool:
        """Whether a space has to come next. After a line break, a line like the first may be just what should."""
        content = self.content
        return len(content) >= _RESTART_CHARACTERS and " " in content and not _ends_a_word(content)

    @property
    def calls_tools(self) -> bool:
        return bool(self._held_calls or self._issued_calls)

    @property
    def holds_text(self) -> bool:
        return bool(self._held) and not self._held_calls

    @property
    def thinking(self) -> str:
        return "".join(self._thinking)

    @property
    def begun(self) -> bool:
        return bool(self._content or self._thinking)

    @property
    def tokens(self) -> int:
        return len(self._content) + len(self._thinking)

    def is_over(self, repeat_limit: int) -> bool:
        """It had its last line, or Ollama was seen to have cause to stop it."""
        return self.last_line is not None or self.repeats >= repeat_limit

    def _count_repeats(self, token: str) -> None:
        self._repeated, self.repeats = token, self.repeats + 1 if token == self._repeated else 0

    def feed(self, line: bytes) -> list[bytes]:
        """Takes one of Ollama's lines, and gives those that may be shown now."""
        if not line.strip():
            return []
        said = _parsed_line(line)
        content, thinking = said.text, said.thought
        self._count_repeats((content or thinking).strip())
        if self._prefill and content:
            content, self._prefill = without_prefill(content, self._prefill), ""
        if self._echoes:
            content, thinking = self._without_repeats(content, thinking, bool(said.done), *self._echoes)
        if self._echoes or content != said.text:
            line = self._rewritten(line, content, thinking)
        if thinking:
            self._thinking.append(thinking)
        if said.done:
            self.last_line = said
            self._held.append((line, content))
            return self._show()
        if said.calls:
            return self._hold_call(line, content, [call.function.name for call in said.calls])
        return self._hold(line, content, is_thought=bool(thinking))

    def _hold_call(self, line: bytes, content: str, names: list[str]) -> list[bytes]:
        if self._earlier_calls[: len(names)] == names:
            del self._earlier_calls[: len(names)]
            return []
        shown = [] if self._held_calls else self._show()
        self._held.append((line, content))
        self._held_calls += names
        return shown

    def _hold(self, line: bytes, content: str, is_thought: bool) -> list[bytes]:
        """Adds a line to those held back, and gives the ones that now make whole words."""
        if self._held_calls and not content.strip():
            self._held.append((line, content))
            return []
        shown = self._show_what_ends_before(content)
        self._held.append((line, content))
        ends_a_word = _ends_a_word(content) and not content.isspace()
        has_no_text = not content and len(self._held) == 1
        return shown + self._show() if is_thought or ends_a_word or has_no_text else shown

    def _show_what_ends_before(self, content: str) -> list[bytes]:
        follows_a_space = bool(self._held) and self._held[-1][1][-1:].isspace()
        begins_a_word = content[:1].isspace() and not follows_a_space
        if begins_a_word:
            self._half_word = ""
        return self._show() if begins_a_word or self._held_calls or len(self._held) >= _MAX_HELD_TOKENS else []

    def _show(self) -> list[bytes]:
        held, self._held = self._held, []
        if texts := [content for _, content in held if content]:
            self._content += texts
            self._half_word = ""
        self._issued_calls, self._held_calls = self._issued_calls + self._held_calls, []
        return [line for line, _ in held]

    def after_stall(self) -> list[bytes]:
        """The text that is held back, which the user should not have to wait for any longer."""
        half_word = self._half_word + "".join(content for _, content in self._held)
        shown = self._show()
        self._half_word = half_word if len(half_word) < _RESTART_CHARACTERS else ""
        return shown

    def _without_repeats(self, content: str, thinking: str, done: bool, said: _Echo, thought: _Echo) -> tuple[str, str]:
        if not self._rethinks:
            thinking = ""
        elif thought.open:
            thinking, _ = thought.filter(thinking, done or bool(content))
            # A thought cannot be continued, so one that goes another way starts on a paragraph of its own.
            if thinking and not thought.heard.startswith(thought.shown):
                thinking = "" if thought.shown.startswith(thinking) else f"\n\n{thinking}"
        content, repeated = said.filter(content, done)
        if self._unparsed_tools and _TOOL_MARKUP.search("".join(text for _, text in self._held) + content):
            self._held = []
            raise UpstreamError(CANNOT_CONTINUE)
        if repeated >= _RESTART_CHARACTERS:
            raise UpstreamError(CANNOT_CONTINUE)
        return content, thinking

    def _rewritten(self, line: bytes, content: str, thinking: str) -> bytes:
        """As a line of /api/chat, even if /api/generate wrote it. The fields that the filter does not know stay."""
        data = json.loads(line)
        message = data.get("message") or {}
        for key in ("response", "thinking", "context"):
            data.pop(key, None)
        data["message"] = {key: value for key, value in message.items() if key != "thinking"}
        data["message"] |= {"role": "assistant", "content": content} | ({"thinking": thinking} if thinking else {})
        if "eval_count" in data:
            # The earlier attempts' time is not known, so the speed of the last stands for all.
            if data["eval_count"] and "eval_duration" in data:
                data["eval_duration"] += data["eval_duration"] * self.earlier_tokens // data["eval_count"]
            data["eval_count"] += self.earlier_tokens
            data["prompt_eval_count"] = max(
                0, data.get("prompt_eval_count", 0) - len(self._content[: self.earlier_tokens])
            )
        return encode_line(data)

    def restart(self, surely_continues: bool = False, unparsed_tools: bool = False, prefill: str = "") -> None:
        """An attempt begins. What was held back is said again by it.

        Ollama does not parse a raw reply, so with `unparsed_tools` a tool call would arrive as text.
        The attempt's first text may be the whole `prefill` again, joined to the next token.
        """
        self._unparsed_tools = unparsed_tools
        self._prefill = prefill if self.begun or not self._shows_a_prefill else ""
        self._held, self._held_calls, self._earlier_calls, self.repeats = [], [], list(self._issued_calls), 0
        if self.begun:
            self.earlier_tokens, self._rethinks = self.tokens, not self._content
            may_be_said_again = self._half_word or ("" if surely_continues else self.content)
            self._echoes = _Echo(may_be_said_again), _Echo(self.thinking)

    def remainder(self) -> list[bytes]:
        """The words held back, when there will be no other attempt."""
        if self._held_calls:
            self._held, self._held_calls = [], []
        return self._show()
