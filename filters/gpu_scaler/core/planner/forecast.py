"""How long a request would take on a server: the queue, a load, reading the prompt again, and the reply itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.planner.choice import choose
from gpu_scaler.core.planner.contexts import starting_options, wanted_options
from gpu_scaler.core.planner.costs import CHAT_TOKENS, SMALL_JOB_TOKENS, USUAL_REPLY_TOKENS, speeds_of
from gpu_scaler.core.planner.situation import Situation
from gpu_scaler.core.state.holds import LOADING, OF_A_REQUEST, expire, holds_of
from gpu_scaler.core.state.ledger import HoldKind, Pace
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import MachineView, ModelView
from vram_estimator.speed import (
    CPU_READING_SPEED_UP,
    GPU_READING_SPEED_UP,
    Speeds,
    Traffic,
    traffic_of,
    usual_load_seconds,
)

# For a model that cannot be estimated, such as one on MLX.
_USUAL_MODEL_BYTES = 5e9
# An estimate of a share can be this far from what a load shows.
_SHARE_SLACK = 0.15
# With no reading, what a load got is believed for this many cool-downs, or longer if none has ever got more.
_BELIEVED_COOLDOWNS, _NEVER_BETTER_SECONDS = 8, 6 * 3600


@dataclass(frozen=True)
class LoadedCopy:
    # How much of it is on the GPU.
    share: float
    context: int
    # What it holds, if it is pinned or in use, and so has been left out of the room or of what is spare.
    pinned_bytes: int = 0
    in_use_bytes: int = 0
    # Other programs have grown so that it cannot stay as it is.
    is_squeezed: bool = False
    # What it would keep on the GPU, if it is known that the next request has to lower it.
    lowered_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class ServerSummary:
    """A server as it was last seen. One that has not been seen is taken to be idle, and to have room."""

    seen_at: float = 0
    answers: bool = True
    loaded: Mapping[str, LoadedCopy] = field(default_factory=dict)
    loading: frozenset[str] = frozenset()
    # The ids of the requests under way.
    requests: frozenset[str] = frozenset()
    # What a model could have with all but the pins gone, less claims. None with no reading.
    room_bytes: int | None = None
    # The least that this has been within the cool-down.
    lasting_room_bytes: int | None = None
    # What models hold that chats are using.
    in_use_bytes: int = 0
    # With no reading: the card's size as the admin gave it, and how much of each model earlier loads got.
    stated_bytes: int = 0
    earlier_shares: Mapping[str, float] = field(default_factory=dict)
    paces: Mapping[str, Pace] = field(default_factory=dict)
    speeds: Speeds = field(default_factory=Speeds)


@dataclass(frozen=True, kw_only=True)
class RequestNeeds:
    """What a request needs of any server."""

    # The host's name for the model.
    model: str = ""
    # False for a task that belongs to no chat, and for an embedding.
    is_chat: bool = True
    # The server that has its conversation's prompt cache, if any.
    home: str = ""
    prompt_tokens: int = 0
    # 0 for whatever is loaded.
    context: int = 0
    # What the whole model takes, and what Ollama leaves free beside it. 0 until a server has described it.
    need_bytes: int = 0
    reserve_bytes: int = 0
    # What is read for a token, which is far less for a mixture of experts.
    token_bytes: int = 0
    slots: int = 1
    # What queues have lately cost the chats with this model.
    queued_seconds: float = 0


@dataclass(slots=True)
class Candidate:
    key: str
    # The model's name there.
    model: str
    summary: ServerSummary
    # The chats that are running or waiting there.
    queue: int = 0
    # A load of the model is under way there, or a request that will cause one.
    is_on_its_way: bool = False
    is_resting: bool = False
    # Its place among the preferred servers, from 0. None if it is not one of them.
    rank: int | None = None


@dataclass(frozen=True)
class Choice:
    key: str
    reason: str
    # How much of the model is expected to be on the GPU there.
    share: float
    needs_load: bool
    queue_seconds: float


class Forecast(NamedTuple):
    candidate: Candidate
    share: float
    needs_load: bool
    # What a load takes there, whether or not one is needed.
    load_seconds: float
    queue_seconds: float
    seconds: float


def _cpu_token_seconds(needs: RequestNeeds, candidate: Candidate, share: float) -> float:
    ram_bytes = (needs.token_bytes or needs.need_bytes) * (1 - share)
    return candidate.summary.speeds.ram_seconds(Traffic(ram_bytes=ram_bytes))


def _whole_token_seconds(needs: RequestNeeds, candidate: Candidate) -> float:
    """0 if the model has not been timed there."""
    pace = candidate.summary.paces.get(candidate.model) or Pace()
    return max(pace.token_seconds - _cpu_token_seconds(needs, candidate, pace.share), pace.token_seconds / 10)


def usual_pace(needs: RequestNeeds, candidates: Sequence[Candidate]) -> Pace:
    """For servers where nothing has been measured. Taking them to be like the others gives no cause to try them."""
    paces = [pace for candidate in candidates if (pace := candidate.summary.paces.get(candidate.model))]
    size_bytes = needs.need_bytes or _USUAL_MODEL_BYTES

    def usual(measured: list[float], otherwise: float) -> float:
        return median(known) if (known := [figure for figure in measured if figure]) else otherwise

    token_seconds = Speeds().token_seconds(Traffic(gpu_bytes=needs.token_bytes or size_bytes))
    return Pace(
        load_seconds=usual([pace.load_seconds for pace in paces], usual_load_seconds(size_bytes)),
        token_seconds=usual([_whole_token_seconds(needs, candidate) for candidate in candidates], token_seconds),
        reply_tokens=usual([pace.reply_tokens for pace in paces], USUAL_REPLY_TOKENS),
    )


def share_in(needs: RequestNeeds, room_bytes: int) -> float:
    if not (needs.need_bytes and room_bytes > 0):
        return 1 if room_bytes > 0 else 0
    return min(1, max(0, room_bytes - needs.reserve_bytes) / needs.need_bytes)


def _share_of_a_load(needs: RequestNeeds, candidate: Candidate, copy: LoadedCopy | None) -> float:
    summary = candidate.summary
    if summary.room_bytes is not None:
        return share_in(needs, summary.room_bytes + (copy.pinned_bytes if copy else 0))
    stated_share = share_in(needs, summary.stated_bytes) if summary.stated_bytes else 1
    return summary.earlier_shares.get(candidate.model, stated_share)


def _placing(needs: RequestNeeds, candidate: Candidate) -> tuple[float, bool]:
    """The share that would be on the GPU, and whether that takes a load."""
    summary = candidate.summary
    copy = summary.loaded.get(candidate.model)
    fitting = _share_of_a_load(needs, candidate, copy)
    if not copy or (needs.context and copy.context not in (0, needs.context)):
        return fitting, True
    if copy.lowered_share is not None:
        return copy.lowered_share, True
    if copy.is_squeezed and fitting < 1:
        return min(fitting, copy.share), True
    if summary.lasting_room_bytes is None or copy.share == 1 or not needs.is_chat:
        return copy.share, False
    lasting = share_in(needs, summary.lasting_room_bytes + copy.pinned_bytes)
    if lasting > copy.share + _SHARE_SLACK:
        return lasting, True
    # Where the two nearly agree, the estimate is what the other servers are judged by too.
    return (fitting if abs(fitting - copy.share) <= _SHARE_SLACK else copy.share), False


def pushes_out_a_model(needs: RequestNeeds, candidate: Candidate) -> bool:
    summary = candidate.summary
    copy = summary.loaded.get(candidate.model)
    in_use_bytes = summary.in_use_bytes - (copy.in_use_bytes if copy else 0)
    spare_bytes = (summary.room_bytes or summary.stated_bytes) - in_use_bytes
    return in_use_bytes > 0 and share_in(needs, spare_bytes) < 1


def _loads(needs: RequestNeeds, candidate: Candidate) -> float:
    """A model that is pushed out has to be loaded again, and a load that is under way is half done."""
    if candidate.is_on_its_way:
        return 0.5
    return 2 if pushes_out_a_model(needs, candidate) else 1


def forecast(needs: RequestNeeds, candidate: Candidate, usual: Pace) -> Forecast:
    pace = candidate.summary.paces.get(candidate.model, usual)
    load_seconds = pace.load_seconds or usual.load_seconds
    token_seconds = _whole_token_seconds(needs, candidate) or usual.token_seconds
    share, needs_load = _placing(needs, candidate)
    slowing_seconds = _cpu_token_seconds(needs, candidate, share)
    # The reply at the head of the queue is half done.
    replies_ahead = max(0, candidate.queue - needs.slots + 0.5) / needs.slots
    queue_seconds = replies_ahead * usual.reply_tokens * (token_seconds + slowing_seconds)
    if needs.is_chat:
        is_cached = candidate.key == needs.home and not needs_load
        per_token = token_seconds / GPU_READING_SPEED_UP if share else slowing_seconds / CPU_READING_SPEED_UP
        reading_seconds = 0 if is_cached else needs.prompt_tokens * per_token
        own_seconds = reading_seconds + usual.reply_tokens * token_seconds + CHAT_TOKENS * slowing_seconds
    else:
        own_seconds = SMALL_JOB_TOKENS * (token_seconds + slowing_seconds)
    loading_seconds = _loads(needs, candidate) * load_seconds if needs_load else 0
    return Forecast(
        candidate, share, needs_load, load_seconds, queue_seconds, queue_seconds + loading_seconds + own_seconds
    )


def summary_of(view: MachineView) -> ServerSummary:
    """What one look promises the next request to the view's server. It changes the ledger, so give it a copy."""
    expire(view.ledger, view.now)
    key, states = view.request.server, view.server.models
    holds = {owner: hold for owner, hold in holds_of(view.ledger, *OF_A_REQUEST).items() if hold.place == key}
    loading = (states[hold.model] for hold in holds.values() if hold.kind in LOADING and hold.model in states)
    copies = [(model, _copy_of(view, model, model.row)) for model in view.models() if model.row]
    room_bytes = _room_for_a_model(view, sum(copy.pinned_bytes for _, copy in copies))
    lasting_free = view.free_through(view.now - view.valves.cooldown_seconds)
    passing_bytes = view.free_bytes - sum(lasting_free) if lasting_free else 0
    return ServerSummary(
        seen_at=view.observation.at,
        loaded={name: copy for model, copy in copies if model.row and model.tenant == key for name in model.row.names},
        loading=frozenset(name for state in loading for name in state.names),
        requests=frozenset(holds).union(owner for owner, server in view.observation.waiting.items() if server == key),
        room_bytes=room_bytes,
        lasting_room_bytes=room_bytes and max(0, room_bytes - passing_bytes),
        in_use_bytes=sum(
            copy.in_use_bytes for model, copy in copies if model.tenant == key or view.observation.reading
        ),
        stated_bytes=view.observation.vram_bytes,
        earlier_shares={} if view.observation.reading else dict(_earlier_shares(view)),
        paces={name: state.pace for state in states.values() if state.pace for name in state.names},
        speeds=speeds_of(view.server, view.observation.reading),
    )


def _copy_of(view: MachineView, model: Occupant, row: Resident) -> LoadedCopy:
    return LoadedCopy(
        share=view.ledger.servers[model.tenant].share_on_the_gpu(row),
        context=row.context,
        pinned_bytes=model.most_bytes if model.is_pinned else 0,
        in_use_bytes=model.most_bytes if view.is_in_use(model) and not model.is_pinned else 0,
        is_squeezed=bool(row.vram_bytes and view.short_of_holds_bytes),
    )


def _room_for_a_model(view: MachineView, pinned_bytes: int) -> int | None:
    promised_bytes = view.unmet_bytes(view.waiting_programs().values())
    if not view.observation.reading:
        return 0 if promised_bytes else None
    if holds_of(view.ledger, HoldKind.GROWTH):
        return 0
    # A model that is loading is not listed yet, and must not be taken for another program.
    left_bytes = max([sum(view.left_bytes()), *(hold.left_bytes for hold in holds_of(view.ledger, *LOADING).values())])
    return max(0, left_bytes - pinned_bytes - promised_bytes)


def _earlier_shares(view: MachineView) -> Iterator[tuple[str, float]]:
    for state in view.server.models.values():
        if (placement := state.placement) and placement.settled_at:
            has_done_better = state.most_layers > placement.layers
            seconds = _BELIEVED_COOLDOWNS * view.valves.cooldown_seconds if has_done_better else _NEVER_BETTER_SECONDS
            if view.now - state.used_at < seconds:
                yield from ((name, placement.share) for name in state.names)


def for_this_request(
    view: ModelView, summary: ServerSummary, needs: RequestNeeds
) -> tuple[ServerSummary, RequestNeeds]:
    """Adds what only a look on behalf of the request shows: what the model takes, and whether it can stay as it is."""
    running = view.running
    options, ceiling = wanted_options(view, running)
    options = starting_options(view, options, running, ceiling)
    situation = Situation(view, options, running, ceiling)
    if sizing := situation.sizing:
        layers = sizing.total_layers if ceiling is None else min(ceiling, sizing.total_layers)
        needs = replace(
            needs,
            need_bytes=sizing.pricing.estimate(layers).gpu_bytes,
            reserve_bytes=sizing.scheduler.reserve_bytes,
            token_bytes=int(traffic_of(sizing.pricing, sizing.total_layers, needs.prompt_tokens).gpu_bytes),
            context=sizing.context if "num_ctx" in options else 0,
        )
    if running and situation.has_a_reading and (choice := choose(situation)).situation.stepping_down_from:
        plan = choice.best.plan if choice.best else None
        is_lowered = plan is not None and not plan.leavers and plan.layers < running.layers
        lowered_share = plan.layers / running.total_layers if plan and is_lowered else None
        squeezed = replace(summary.loaded[view.request.model], is_squeezed=True, lowered_share=lowered_share)
        summary = replace(summary, loaded={**summary.loaded, view.request.model: squeezed})
    return summary, needs
