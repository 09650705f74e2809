"""Who is told what. The log hears of a placement once, and each conversation once that it slows or stops slowing."""

import re
from dataclasses import replace

from gpu_scaler.core.errors import EXPLANATIONS, Failure, FailureKind, Symptom
from gpu_scaler.core.memory.cards import Memory
from gpu_scaler.core.memory.context import ladder, rung_for
from gpu_scaler.core.memory.model import Sizing
from gpu_scaler.core.planner.advice import slowness_of, smaller_settings, state_in_words
from gpu_scaler.core.state.ledger import Cause, Note, Placement
from gpu_scaler.core.state.observation import Role
from gpu_scaler.core.state.view import ModelView
from gpu_scaler.core.steps.events import Explained, Outcome, Truncated
from gpu_scaler.core.steps.records import Audience, Cut, Noted
from vram_estimator.units import format_size, parse_size

MOST_CUTS = 20


def _is_owed_to_the_log(placement: Placement, slowness: str) -> bool:
    """A count went into the history when it was decided."""
    return placement.num_gpu is None and not placement.is_logged and (bool(slowness) or not placement.announced)


def _is_owed_to_the_user(placement: Placement, slowness: str, told: str | None) -> bool:
    """That a model has its layers back is no news to a chat that was never slow."""
    is_news = not placement.announced and (bool(slowness) or placement.cause is not Cause.RAISE)
    return told is not None and (told != slowness or is_news)


def needs_explaining(placement: Placement, ceiling: int | None, told: str | None) -> bool:
    slowness = slowness_of(placement, ceiling)
    is_owed = _is_owed_to_the_log(placement, slowness) or _is_owed_to_the_user(placement, slowness, told)
    return is_owed and placement.settled_at is not None


def on_explained(view: ModelView, event: Explained) -> Outcome:
    if not (placement := view.in_force(event.placement)):
        return Outcome()
    explanation, records = event.explanation, []
    line = ". ".join(filter(None, (explanation.remedy, state_in_words(placement, explanation), explanation.details)))
    if _is_owed_to_the_log(placement, event.explanation.slowness):
        placement.is_logged, placement.slow_because = True, explanation.reason
        records.append(Noted(line))
    if _is_owed_to_the_user(placement, event.explanation.slowness, event.told):
        placement.announced = True
        records.append(Noted(line, Audience.USER))
    return Outcome(records=tuple(records), placement=placement)


def _remedy_for_a_cut(view: ModelView, event: Truncated, tokens: int) -> str:
    trained = view.description.profile.trained_context if view.description.profile else 0
    if trained and max(tokens, event.context + 1) > trained:
        return f"Start a new chat or send less, since this model was trained for {trained:,}"
    context = rung_for(max(tokens, event.context), None, ladder(trained))
    if "num_ctx" in view.request.options:
        return f"Raise the context (num_ctx) to {context}"
    remedy = f"Set the context (num_ctx) to {context} in the chat's settings or the model's Modelfile"
    would_have_grown = view.may_grow and view.request.role is Role.CHAT and not event.by_the_reply
    return f"{remedy}, which will be slower" if would_have_grown else remedy


def on_truncated(view: ModelView, event: Truncated) -> Outcome:
    tokens = event.tokens if event.tokens > event.context else 0
    cut = Cut(event.context, tokens, event.is_counted, event.by_the_reply, _remedy_for_a_cut(view, event, tokens))
    view.server.cuts = [*view.server.cuts[1 - MOST_CUTS :], Note(at=view.now, model=view.request.model, text=str(cut))]
    return Outcome(records=(cut,))


def connection_in_words(failure: Failure, is_to_serve: bool, was_made: bool) -> Failure:
    """In place of the HTTP client's words, which are a dump of its exception."""
    peer = "gpu-scaler serve" if is_to_serve else "Ollama"
    if failure.symptom is Symptom.BAD_CERTIFICATE:
        text = f"{peer} does not answer, since its certificate is not accepted. An admin has to mend that."
    elif failure.unreachable and not was_made:
        text = f"{peer} does not answer. Check that it is running at the connection's address, then ask again."
    else:
        text = f"The connection to {peer} was lost. Check that {peer} is running, then continue the reply or ask again."
    return replace(failure, text=text)


def explained(failure: Failure, sizing: Sizing | None, memory: Memory | None) -> Failure:
    """Ollama's own words, and after them what to do about a loop or a lack of system memory."""
    if failure.model_looped:
        advice = "The model kept repeating itself. Regenerate the reply, or raise its temperature or repeat penalty."
        return replace(failure, text=f"{failure.text}. {advice}")
    if failure.kind is not FailureKind.SYSTEM_MEMORY:
        return failure
    advice = EXPLANATIONS[failure.kind][1]
    if sizing:
        whole = sizing.pricing.estimate(-1)
        needs = (
            f"This model needs {format_size(whole.weights_bytes + whole.ram_bytes)} for its weights and "
            f"{format_size(whole.kv_bytes)} for a {sizing.context}-token context"
        )
        if stated := re.search(r"available \(([\d.]+ [KMGT]iB)\)", failure.text):
            available = parse_size(stated[1]) + (sum(memory.room_bytes) if memory else 0)
            context, cache = smaller_settings(sizing, lambda other: other.pricing.estimate(0).ram_bytes <= available)
            remedies = [f"a context (num_ctx) of {context}"] if context else []
            remedies += [f"the {cache} KV cache"] if cache else []
            needs += f", and {format_size(available)} of {'GPU memory and RAM' if memory else 'RAM'} is free"
            advice = f"Free some memory, or use {' or '.join(remedies) or 'a smaller quantisation'}."
        advice = f"{needs}. {advice}"
    return replace(failure, text=f"{failure.text.rstrip('.')}. {advice}")
