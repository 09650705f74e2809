"""How long a request would take on a server: the queue, a load, reading the prompt again, and the reply itself."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from gpu_scaler.domain.prospect import Candidate, Errand, LoadedCopy
from gpu_scaler.domain.state import Pace

# Until something has been measured: a usual disk, card and processor, and a usual reply.
_LOAD_START_SECONDS, _DISK_BYTES_PER_SECOND = 2, 1.5e9
_GPU_BYTES_PER_SECOND, _CPU_BYTES_PER_SECOND = 300e9, 40e9
_USUAL_REPLY_TOKENS, _SMALL_JOB_TOKENS = 300, 20
# For a model that cannot be estimated, such as one on MLX.
_USUAL_MODEL_BYTES = 5e9
# A prompt is read about this many times faster than a reply is written.
_READING_SPEED_UP = 25
# A chat goes on, so layers on the CPU are priced over several replies.
_CHAT_TOKENS = 2000
# An estimate of a share can be this far from what a load shows.
_SHARE_SLACK = 0.15


class Forecast(NamedTuple):
    candidate: Candidate
    share: float
    needs_load: bool
    # What a load takes there, whether or not one is needed.
    load_seconds: float
    queue_seconds: float
    seconds: float


def _cpu_token_seconds(errand: Errand, share: float) -> float:
    return errand.need_bytes * (1 - share) / _CPU_BYTES_PER_SECOND


def _whole_token_seconds(errand: Errand, pace: Pace) -> float:
    return max(pace.token_seconds - _cpu_token_seconds(errand, pace.share), pace.token_seconds / 10)


def usual_pace(errand: Errand, candidates: Sequence[Candidate]) -> Pace:
    """For servers where nothing has been measured. Taking them to be like the others gives no cause to try them."""
    paces = [pace for candidate in candidates if (pace := candidate.prospect.paces.get(candidate.model))]
    size_bytes = errand.need_bytes or _USUAL_MODEL_BYTES

    def usual(measured: list[float], otherwise: float) -> float:
        return median(known) if (known := [figure for figure in measured if figure]) else otherwise

    return Pace(
        load_seconds=usual(
            [pace.load_seconds for pace in paces], _LOAD_START_SECONDS + size_bytes / _DISK_BYTES_PER_SECOND
        ),
        token_seconds=usual([_whole_token_seconds(errand, pace) for pace in paces], size_bytes / _GPU_BYTES_PER_SECOND),
        reply_tokens=usual([pace.reply_tokens for pace in paces], _USUAL_REPLY_TOKENS),
    )


def share_in(errand: Errand, room_bytes: int) -> float:
    if not (errand.need_bytes and room_bytes > 0):
        return 1 if room_bytes > 0 else 0
    return min(1, max(0, room_bytes - errand.reserve_bytes) / errand.need_bytes)


def _share_of_a_load(errand: Errand, candidate: Candidate, copy: LoadedCopy | None) -> float:
    prospect = candidate.prospect
    if prospect.room_bytes is not None:
        return share_in(errand, prospect.room_bytes + (copy.pinned_bytes if copy else 0))
    stated_share = share_in(errand, prospect.stated_bytes) if prospect.stated_bytes else 1
    return prospect.earlier_shares.get(candidate.model, stated_share)


def _placing(errand: Errand, candidate: Candidate) -> tuple[float, bool]:
    """The share that would be on the GPU, and whether that takes a load."""
    prospect = candidate.prospect
    copy = prospect.loaded.get(candidate.model)
    fitting = _share_of_a_load(errand, candidate, copy)
    if not copy or (errand.context and copy.context not in (0, errand.context)):
        return fitting, True
    if copy.lowered_share is not None:
        return copy.lowered_share, True
    if copy.is_squeezed and fitting < 1:
        return min(fitting, copy.share), True
    if prospect.lasting_room_bytes is None or copy.share == 1 or not errand.is_chat:
        return copy.share, False
    lasting = share_in(errand, prospect.lasting_room_bytes + copy.pinned_bytes)
    if lasting > copy.share + _SHARE_SLACK:
        return lasting, True
    # Where the two nearly agree, the estimate is what the other servers are judged by too.
    return (fitting if abs(fitting - copy.share) <= _SHARE_SLACK else copy.share), False


def pushes_out_a_model(errand: Errand, candidate: Candidate) -> bool:
    prospect = candidate.prospect
    copy = prospect.loaded.get(candidate.model)
    in_use_bytes = prospect.in_use_bytes - (copy.in_use_bytes if copy else 0)
    spare_bytes = (prospect.room_bytes or prospect.stated_bytes) - in_use_bytes
    return in_use_bytes > 0 and share_in(errand, spare_bytes) < 1


def _loads(errand: Errand, candidate: Candidate) -> float:
    """A model that is pushed out has to be loaded again, and a load that is under way is half done."""
    if candidate.is_on_its_way:
        return 0.5
    return 2 if pushes_out_a_model(errand, candidate) else 1


def forecast(errand: Errand, candidate: Candidate, usual: Pace) -> Forecast:
    pace = candidate.prospect.paces.get(candidate.model, usual)
    load_seconds = pace.load_seconds or usual.load_seconds
    token_seconds = _whole_token_seconds(errand, pace) or usual.token_seconds
    share, needs_load = _placing(errand, candidate)
    slowing_seconds = _cpu_token_seconds(errand, share)
    # The reply at the head of the queue is half done.
    replies_ahead = max(0, candidate.queue - errand.slots + 0.5) / errand.slots
    queue_seconds = replies_ahead * usual.reply_tokens * (token_seconds + slowing_seconds)
    if errand.is_chat:
        is_cached = candidate.key == errand.home and not needs_load
        reading_tokens = 0 if is_cached else errand.prompt_tokens / _READING_SPEED_UP
        own_seconds = (usual.reply_tokens + reading_tokens) * token_seconds + _CHAT_TOKENS * slowing_seconds
    else:
        own_seconds = _SMALL_JOB_TOKENS * (token_seconds + slowing_seconds)
    loading_seconds = _loads(errand, candidate) * load_seconds if needs_load else 0
    return Forecast(
        candidate, share, needs_load, load_seconds, queue_seconds, queue_seconds + loading_seconds + own_seconds
    )
