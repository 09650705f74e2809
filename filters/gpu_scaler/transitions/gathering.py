"""Gathers the facts that the policy decides by."""

from dataclasses import replace

from gpu_scaler.core.cards import Card, Memory
from gpu_scaler.core.model import RunnerOptions
from gpu_scaler.core.request import Role
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import WHOLE_CARD_BYTES, Claim, Lesson, Placement
from gpu_scaler.policy.facts import Facts, FailedAttempt, wait_before_raise
from gpu_scaler.transitions.claims import claims_of_others, purpose_of, unmet_bytes
from gpu_scaler.transitions.model_view import ModelView
from gpu_scaler.transitions.steadiness import was_watched_since

LESSON_SECONDS = 2 * 3600
# About what it takes to load a large model again. Embeddings that go on for longer have earned the card.
_INDEXING_SECONDS = 20


def gather_facts(
    view: ModelView,
    options: RunnerOptions,
    running: Placement | None,
    ceiling: int | None,
    failed: FailedAttempt | None = None,
) -> Facts:
    """`running` is the placement that holds memory now, whatever its options."""
    sizing, claims = view.sizing(options), [*claims_of_others(view), *_claim_of_a_growing_program(view, running)]
    memory = _memory(view, sizing, running) if sizing else None
    return Facts(
        now=view.now,
        valves=view.valves,
        state=view.state,
        sizing=sizing,
        loaded=running if running and view.reuses(running, options) else None,
        failed=failed,
        memory=memory,
        lasting_memory=_lasting_memory(view, memory, running) if memory and running else None,
        assumed_memory=_assumed_memory(view),
        neighbours=view.neighbours(),
        claimed_bytes=sum(claim.size_bytes for claim in claims),
        unmet_claim_bytes=unmet_bytes(claims, view.observation),
        claimed_for=purpose_of(claims, view.observation),
        is_small_job=_is_small_job(view),
        lessons=_lessons(view, sizing.context) if sizing else (),
        ceiling=ceiling,
        last_load=view.server.baseline,
        others_most_room_bytes=_others_most_room_bytes(view),
        is_for_a_chat=view.request.role in (Role.CHAT, Role.LEADING_TASK, Role.EMBEDDING),
        is_server_busy=view.is_shared or any(claim.model for claim in claims),
    )


def _claim_of_a_growing_program(view: ModelView, running: Placement | None) -> list[Claim]:
    """There is no telling where it will stop. A model that is running well is left to the keeper."""
    if view.server.growing_until <= view.now or (running and not running.is_makeshift):
        return []
    return [
        Claim(size_bytes=WHOLE_CARD_BYTES, expires_at=view.server.growing_until, purpose="a program that is starting")
    ]


def _is_small_job(view: ModelView) -> bool:
    role, state = view.request.role, view.state
    is_indexing = role is Role.EMBEDDING and view.now - state.in_demand_since > _INDEXING_SECONDS
    return view.valves.share_gpu and role in (Role.LONE_TASK, Role.EMBEDDING) and not is_indexing


def _others_most_room_bytes(view: ModelView) -> int:
    return max((state.most_room_bytes for state in view.server.models.values() if state is not view.state), default=0)


def _memory(view: ModelView, sizing: Sizing, running: Placement | None) -> Memory | None:
    if not (reading := view.reading):
        return None
    held = running.held_bytes if running else ()
    if running and not held and (as_loaded := view.sizing(running.options)):
        held = as_loaded.need_bytes(running.layers)
    listed_bytes = sum(row.vram_bytes for row in view.observation.residents if view.request.model not in row.names)
    return replace(Memory.of(reading, held, sizing.doubtful_bytes), listed_bytes=listed_bytes)


def _lasting_memory(view: ModelView, memory: Memory, running: Placement) -> Memory | None:
    since = max(view.now - wait_before_raise(view.valves, view.state), running.settled_at or 0)
    if not was_watched_since(view, since):
        return None
    return memory.braced_for(*view.observation.history.extremes_since(since, memory.cards))


def _assumed_memory(view: ModelView) -> Memory | None:
    if not (size_bytes := view.observation.vram_bytes):
        return None
    pinned_bytes = sum(neighbour.most_bytes for neighbour in view.neighbours() if neighbour.pinned)
    return Memory.of((Card("", "0", "", size_bytes, max(0, size_bytes - pinned_bytes)),))


def _lessons(view: ModelView, context: int) -> tuple[Lesson, ...]:
    def holds(lesson: Lesson) -> bool:
        is_about_this_load = (lesson.digest, lesson.context) == (view.state.digest, context)
        return is_about_this_load and abs(view.now - lesson.learned_at) < LESSON_SECONDS

    return tuple(demand.lesson for demand in view.state.demands.values() if demand.lesson and holds(demand.lesson))
