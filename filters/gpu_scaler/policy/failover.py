"""Whether another server might do better after a failure."""

from gpu_scaler.core.errors import Failure, FailureKind, blames_the_driver

# A wrong key, a model that was deleted, a full queue, and a proxy with nothing behind it.
_SERVERS_OWN_STATUSES = (401, 403, 404, 429, 502, 503, 504)


def is_the_servers_fault(failure: Failure, is_loaded: bool, is_last_resort: bool) -> bool:
    """A connection that broke while the server still answers says nothing against it, until it keeps breaking."""
    if failure.status in _SERVERS_OWN_STATUSES:
        return True
    if failure.prompt_too_long or failure.model_looped:
        return False
    if failure.in_transit:
        return is_last_resort
    could_not_load = not is_loaded and failure.status >= 500
    return failure.kind is not FailureKind.UNRELATED or could_not_load or blames_the_driver(failure.text)


def can_be_cured_in_place(failure: Failure) -> bool:
    return failure.may_be_gpu_memory and failure.status not in _SERVERS_OWN_STATUSES


def is_better_elsewhere(share_here: float | None, crashed_share: float, share_there: float) -> bool:
    """After a crash. With no reading, staying means a step down from the share that crashed."""
    return share_there >= crashed_share if share_here is None else share_there > share_here
