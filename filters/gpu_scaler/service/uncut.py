"""Nothing is cut in silence: a request that outgrows its context gets a longer one, or else somebody is told.

Told not to truncate, Ollama refuses a prompt that is too long, at no cost. A reply that reaches the end of the context
would silently lose its beginning, and switching that off reloads the model. So where a longer context is to be had, the
reply is stopped just before, and goes on under that. Only Ollama can count a prompt, which it does for one token. The
reply then finds the prompt cached.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_scaler.core.errors import Failure, FailureKind, Speaker, Symptom, UpstreamError, refusal
from gpu_scaler.core.memory.context import REPLY_TOKENS, PromptSize, ladder, next_rung, rung_for, size_of
from gpu_scaler.core.memory.model import Model, whole_number
from gpu_scaler.core.planner.candidates import could_grow
from gpu_scaler.core.planner.contexts import is_shortened
from gpu_scaler.core.planner.costs import USUAL_REPLY_TOKENS
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.state.keep_alive import is_no_stay
from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.state.observation import Leeway, Request, Role
from gpu_scaler.core.steps.events import Overgrown, Truncated
from gpu_scaler.core.steps.records import Cut
from gpu_scaler.ollama.routes import CHAT, Attempt
from gpu_scaler.ollama.wire import ReplyLine
from gpu_scaler.service.executor import Executor, Tell
from gpu_scaler.service.outgoing import Conversation

# Drafted tokens take places in the context too.
_SPARE_TOKENS = 32
# A model that is to leave after each request stays this long between the count and the reply.
_BETWEEN_SECONDS = 10
_QUICKLY_SIZED_TOKENS = 4000
# A reply with no limit is guarded unless it has this much room. One that takes more is only reported.
_LONG_REPLY_TOKENS, _LONG_THOUGHT_TOKENS = 2 * REPLY_TOKENS, 8 * REPLY_TOKENS
# What a server's default may be, until a load has shown it.
_SHORTEST_DEFAULT_CONTEXT = 2048
_MOST_BYTES_IN_A_TOKEN = 8

Count = Callable[[Attempt], Awaitable[ReplyLine]]


def outgrown(tokens: int) -> UpstreamError:
    """The reply has reached the cap, and this many tokens are in the context."""
    failure = refusal("The reply exceeds the context", 400, Symptom.PROMPT_TOO_LONG)
    return UpstreamError(replace(failure, tokens=tokens))


def check_end(attempt: Attempt, line: ReplyLine) -> None:
    if attempt.is_capped and line.done_reason == "length":
        raise outgrown((line.prompt_eval_count or 0) + (line.eval_count or 0))


def _with_limit(payload: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    return {**payload, "truncate": False, "options": {**(payload.get("options") or {}), "num_predict": tokens}}


class Planning(NamedTuple):
    """What a guard asks of its placer."""

    place_again: Callable[[], Awaitable[None]]
    # The model has been loaded, though it has written nothing yet.
    note_load: Callable[[], Awaitable[None]]
    warn: Tell


class ContextGuard:
    """For one request on one server."""

    def __init__(self, executor: Executor, conversation: Conversation, planning: Planning) -> None:
        self._executor, self._conversation, self._planning = executor, conversation, planning
        self.size = PromptSize()
        # It is told of only once Ollama has begun to answer, since that may refuse the prompt instead of cutting it.
        self._truncated: Truncated | None = None
        self.cut: Cut | None = None
        # Of the reply so far, which is part of the next attempt's prompt.
        self.said_tokens = 0
        # Where the prompt was read ahead of the reply: how long that took.
        self.reading_seconds = 0.0
        self._client_forbids_cutting = self._is_guess_spent = self._was_capped = False
        self._may_cap, self.reply_limit = True, 0

    @property
    def _request(self) -> Request:
        return self._executor.request

    @property
    def _model(self) -> Model:
        return self._executor.observation.model

    @property
    def _placement(self) -> Placement:
        assert self._executor.placement
        return self._executor.placement

    @property
    def likely_reply_tokens(self) -> int:
        """The reply's limit, unless that is a mere safeguard. Otherwise 0."""
        return self.reply_limit if self.reply_limit < 4 * REPLY_TOKENS else 0

    def _limit_in(self, payload: Mapping[str, Any]) -> int:
        """0 if the reply may have any length."""
        own_limit = whole_number((payload.get("options") or {}).get("num_predict"))
        return max(0, (self._model.description.reply_limit or 0) if own_limit is None else own_limit)

    async def size_up(self, payload: Mapping[str, Any], takes_a_context: bool) -> None:
        """Gives the request a closer guess at its prompt than its length in bytes is, and its rung if it has one."""
        request, description, conversation = self._request, self._model.description, self._conversation
        is_quick = request.prompt_tokens < _QUICKLY_SIZED_TOKENS
        self.size = size_of(payload) if is_quick else await asyncio.to_thread(size_of, payload)
        self._client_forbids_cutting, self.reply_limit = payload.get("truncate") is False, self._limit_in(payload)
        is_left_open = "num_ctx" not in request.options_under(description)
        tokens, rung = int(self.size.guessed_tokens * (conversation.token_ratio if is_left_open else 1)), 0
        if request.valves.grow_context and takes_a_context and is_left_open and description.profile:
            rungs = ladder(description.profile.trained_context)
            rung = max(
                rung_for(tokens if request.role is Role.CHAT else 0, self.reply_limit, rungs), conversation.context
            )
        self._executor.request = replace(request, prompt_tokens=tokens, rung=rung)

    @property
    def _sure_room_tokens(self) -> int:
        """What the context has left at the very least. It is negative if the prompt may not fit."""
        taken_tokens = self.size.most_tokens + self._model.description.preamble_bytes + self.said_tokens
        return self._placement.context - taken_tokens

    @property
    def _may_not_fit(self) -> bool:
        placement = self._placement
        is_sure = placement.settled_at is not None or "num_ctx" in placement.options
        return self._sure_room_tokens < (0 if is_sure else max(0, placement.context - _SHORTEST_DEFAULT_CONTEXT))

    def forbidding_cuts(self, payload: Mapping[str, Any]) -> Mapping[str, Any]:
        """It is the same object if the prompt surely fits, or has to be cut."""
        may_be_cut = self._may_not_fit or (self._request.rung > 0 and self._request.role is Role.CHAT)
        is_open = not self._truncated and self._model.can_refuse_to_cut and payload.get("truncate") is not False
        return {**payload, "truncate": False} if may_be_cut and is_open else payload

    async def _is_shortened(self) -> bool:
        """Whether its context may be shorter than the one asked for."""
        asked = self._request.options_under(self._model.description).get("num_ctx")
        is_another = self._request.leeway is Leeway.ANY and self._placement.options.get("num_ctx") != asked
        return is_another and is_shortened(await self._executor.view(), self._placement)

    async def guards_the_reply(self) -> bool:
        """Whether the reply may reach the end of the context, and would then get a longer one."""
        if await self._is_shortened():
            return True
        request, placement, description = self._request, self._placement, self._model.description
        longest = self.reply_limit or (_LONG_THOUGHT_TOKENS if description.can_think else _LONG_REPLY_TOKENS)
        is_open = (
            self._may_cap
            and not self._truncated
            and request.leeway is not Leeway.NONE
            and self._model.can_refuse_to_cut
        )
        if not is_open or longest <= self._sure_room_tokens or "num_ctx" in request.options_under(description):
            return False
        if request.rung:
            return bool(self._rung_above(placement.context))
        view = await self._executor.view()
        return could_grow(Situation(view, placement.options, placement if placement.settled_at else None, view.ceiling))

    def _rung_above(self, context: int) -> int:
        profile = self._model.description.profile
        return next_rung(context, profile.trained_context) if profile else 0

    async def _for_counting(self, payload: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """The request for one token, and then the request itself."""
        asked = payload.get("keep_alive")
        leaves = (
            (await self._executor.view()).server.keeps_no_model(time.time()) if asked is None else is_no_stay(asked)
        )
        if not leaves:
            return _with_limit(payload, 1), payload
        return _with_limit(payload, 1) | {"keep_alive": _BETWEEN_SECONDS}, {**payload, "keep_alive": 0}

    async def limited(self, attempt: Attempt, count: Count, can_go_on: bool) -> Attempt:
        """Raises UpstreamError as the attempt itself would, and if the prompt leaves too little room."""
        payload, limit, self._was_capped = attempt.payload, self._limit_in(attempt.payload), False
        if not await self.guards_the_reply():
            return attempt
        if limit == 1:
            return replace(attempt, payload={**payload, "truncate": False})
        # A reply that cannot be stopped on the way gets its room beforehand.
        least_tokens = 1 if can_go_on else limit if 0 < limit < 4 * REPLY_TOKENS else USUAL_REPLY_TOKENS
        tokens = self._request.prompt_tokens * 9 // 8 + self.said_tokens
        is_guess_trusted = self._conversation.is_counted or self._sure_room_tokens >= REPLY_TOKENS
        is_tight = not is_guess_trusted or self._placement.context - tokens < max(
            least_tokens, min(limit or REPLY_TOKENS, REPLY_TOKENS)
        )
        if is_counted := is_tight or self._is_guess_spent or await self._is_shortened():
            counting, payload = await self._for_counting(payload)
            counted = await count(replace(attempt, payload=counting))
            tokens = counted.prompt_eval_count or self._placement.context
            self.reading_seconds = (counted.prompt_eval_duration or 0) / 1e9
            if "num_ctx" not in self._placement.options:
                await self._planning.note_load()
        room_tokens = self._placement.context - tokens - _SPARE_TOKENS
        if 0 < limit <= room_tokens + _SPARE_TOKENS and is_counted:
            return replace(attempt, payload={**payload, "truncate": False})
        if is_counted and room_tokens < least_tokens:
            raise outgrown(tokens + least_tokens)
        if not can_go_on or 0 < limit <= room_tokens:
            return replace(attempt, payload={**payload, "truncate": False})
        self._was_capped = True
        return replace(attempt, payload=_with_limit(payload, room_tokens), is_capped=True)

    async def mends(self, failure: Failure) -> bool | None:
        """Whether the request is to be sent again. None for a failure that has nothing to do with the context."""
        failed = self._placement
        if failure.kind is FailureKind.SYSTEM_MEMORY and failed.is_grown and self._request.leeway is not Leeway.NONE:
            await self._executor.play(Overgrown(self._request))
            await self._planning.place_again()
            return self._placement.context < failed.context
        # A tool call that the cap breaks off can make Ollama's parser fail.
        has_broken_a_call = self._was_capped and self._request.has_tools and failure.kind is FailureKind.UNRELATED
        if failure.in_transit or not (failure.prompt_too_long or has_broken_a_call):
            return None
        if "num_ctx" not in failed.options:
            await self._planning.note_load()
        is_the_prompt = failure.prompt_too_long and failure.speaker is not Speaker.FILTER
        context, was_shortened, self._is_guess_spent = self._placement.context, await self._is_shortened(), True
        if not is_the_prompt and 0 < failure.tokens < context - 2 * _SPARE_TOKENS:
            return True
        if await self._has_grown_past(context, failure.tokens, was_shortened):
            # A model that never ends would otherwise climb to its trained length, and write ten times as much there.
            self._may_cap = is_the_prompt or was_shortened or self.reply_limit > 0
            return True
        if not is_the_prompt:
            self._may_cap = False
            return True
        if self._client_forbids_cutting or self._truncated or not self._may_not_fit:
            return False
        self._note_a_cut(failure.tokens or self._request.prompt_tokens, is_counted=failure.tokens > 0)
        return True

    async def _has_grown_past(self, context: int, counted_tokens: int, was_shortened: bool) -> bool:
        """A task that needs the context which it asked for stops borrowing its chat's."""
        request, view = self._request, await self._executor.view()
        least_tokens = context * 5 // 4 if was_shortened else context + 1
        tokens = max(least_tokens, counted_tokens or request.prompt_tokens)
        changed = replace(request, prompt_tokens=tokens, needed_context=max(context, counted_tokens) + 1)
        if was_shortened:
            role = Role.CHAT if request.role is Role.CHAT else Role.LEADING_TASK
            changed = replace(changed, role=role, leeway=Leeway.ANY if tokens < view.asked_context else Leeway.LONGER)
        elif request.rung and view.description.profile:
            rungs = ladder(view.description.profile.trained_context)
            changed = replace(changed, rung=max(self._rung_above(context), rung_for(tokens, self.reply_limit, rungs)))
        elif not view.may_grow:
            return False
        self._executor.request = changed
        await self._planning.place_again()
        return was_shortened or self._placement.context > context

    def _note_a_cut(self, tokens: int, is_counted: bool, by_the_reply: bool = False) -> None:
        self._truncated = Truncated(self._request, self._placement.context, tokens, is_counted, by_the_reply)

    async def tell_of_a_cut(self) -> None:
        if self._truncated and not self.cut:
            self.cut = next(record for record in await self._executor.play(self._truncated) if isinstance(record, Cut))
            await self._planning.warn(str(self.cut))

    async def note_length(self, prompt_tokens: int | None, reply_tokens: int | None) -> None:
        """Of an attempt that has ended well. Before 0.13, Ollama cannot refuse a prompt, so that is guessed at."""
        context, guessed_tokens = self._placement.context, self._request.prompt_tokens
        if self._truncated or not self._placement.settled_at:
            return
        if not self._model.can_refuse_to_cut and guessed_tokens > max(context, 2 * (prompt_tokens or 0)):
            self._note_a_cut(guessed_tokens, is_counted=False)
        elif (tokens := (prompt_tokens or guessed_tokens) + (reply_tokens or 0)) > context and reply_tokens:
            self._note_a_cut(tokens, is_counted=bool(prompt_tokens), by_the_reply=True)
        await self.tell_of_a_cut()

    async def check_the_likeness(self, payload: Mapping[str, Any]) -> None:
        """For a request that passes as it came, whose texts `payload` has as one message. Raises if it forbids cutting.

        Ollama counts a prompt that it refuses without reading it. So it gets enough copies of the text to refuse them.
        """
        if not self._may_not_fit:
            return
        tokens, client, (message,) = self._request.prompt_tokens, self._executor.server.client, payload["messages"]
        if self._model.engine.fits_itself and message["content"]:
            copies = 1 + _MOST_BYTES_IN_A_TOKEN * self._placement.context // max(self.size.most_tokens, 1)
            asked = {**payload, "messages": [message | {"content": message["content"] * copies}], "stream": False}
            try:
                counting, _ = await self._for_counting(asked)
                answer = await client.ask_for(ReplyLine, CHAT.path, counting, client.load_seconds)
                tokens = (answer.prompt_eval_count or 0) // copies
            except UpstreamError as error:
                tokens = error.failure.tokens // copies or tokens
            await self._planning.note_load()
        if tokens > (context := self._placement.context):
            if self._client_forbids_cutting:
                text = f"The request has about {tokens} tokens, and exceeds the context of {context}"
                raise UpstreamError(refusal(text, 400, Symptom.PROMPT_TOO_LONG))
            self._note_a_cut(tokens, is_counted=False)
