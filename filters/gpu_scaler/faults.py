"""Failing open: a fault of our own costs one log line, never a reply."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

ValueT = TypeVar("ValueT")
log = logging.getLogger("gpu_scaler")
_REPEAT_SECONDS = 600
_MAX_FAULTS = 64
# What is at fault now -> (when that was last seen, what was said).
recent_faults: dict[str, tuple[float, str]] = {}
# It outlasts a fault's end, so that one that comes and goes does not fill the log.
_logged_at: dict[str, float] = {}


def _put_last(bounded: dict[str, ValueT], subject: str, value: ValueT) -> None:
    bounded.pop(subject, None)
    bounded[subject] = value
    if len(bounded) > _MAX_FAULTS:
        del bounded[next(iter(bounded))]


def warn_once_in_a_while(subject: str, text: str) -> None:
    if time.monotonic() - _logged_at.get(subject, -math.inf) >= _REPEAT_SECONDS:
        _put_last(_logged_at, subject, time.monotonic())
        log.warning("GPU Scaler: %s", text)


def report_fault(subject: str, cause: object) -> None:
    """For the status report, and for the log unless it was there a short while ago."""
    if isinstance(cause, BaseException):
        cause = ": ".join(filter(None, (type(cause).__name__, str(cause))))
    text = " ".join(f"{subject}: {cause}".split())[:400]
    _put_last(recent_faults, subject, (time.time(), text))
    warn_once_in_a_while(subject, text)


def note_mended(subject: str) -> None:
    recent_faults.pop(subject, None)


@contextmanager
def failing_open(subject: str, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except unless:
        raise
    except Exception as error:
        report_fault(subject, error)
    else:
        note_mended(subject)
