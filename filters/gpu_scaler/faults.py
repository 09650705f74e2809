"""Failing open: a fault of our own costs one log line, never a reply."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("gpu_scaler")
_REPEAT_SECONDS = 600
_MAX_FAULTS = 64
# What is at fault -> (when it was last logged, what was said).
recent_faults: dict[str, tuple[float, str]] = {}


def report_fault(subject: str, cause: object) -> None:
    """Log a fault, unless the same one was logged a short while ago."""
    if isinstance(cause, BaseException):
        cause = ": ".join(filter(None, (type(cause).__name__, str(cause))))
    text, now = " ".join(f"{subject}: {cause}".split())[:400], time.time()
    if now - recent_faults.get(subject, (0.0, ""))[0] < _REPEAT_SECONDS:
        return
    recent_faults.pop(subject, None)
    recent_faults[subject] = now, text
    if len(recent_faults) > _MAX_FAULTS:
        del recent_faults[next(iter(recent_faults))]
    log.warning("GPU Scaler: %s", text)


@contextmanager
def failing_open(subject: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except unless:
        raise
    except Exception as error:
        report_fault(subject, error)
