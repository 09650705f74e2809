"""Failing open: a fault of our own costs one log line, never a reply."""

import logging
import math
import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import httpx
from pydantic import ValidationError

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.memory.cards import SensorError
from vram_estimator.units import InputError

ValueT = TypeVar("ValueT")
log = logging.getLogger("gpu_scaler")
_REPEAT_SECONDS = 600
_MAX_FAULTS = 64
# These come of the world outside, and their words say all. Any other error is a mistake in the code.
_FORESEEN = (OSError, httpx.HTTPError, InputError, SensorError, UpstreamError)
# The login and the query of an address.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[\w.-]+=[^\s'\"]*")
# A fault that has not come again for this long is taken to be over.
_LISTED_SECONDS = 3600
# In place of a remedy, for what the status checks by itself each time, and has a finding of its own for.
CHECKED_BY_THE_STATUS = ""
_FOR_THE_FORESEEN = "Replies go on without that. Check that what it names is running, and may be reached or written to."
_FOR_A_MISTAKE = "Replies go on without that. Update GPU Scaler, or report this with the traceback from the log."


class Fault(NamedTuple):
    # When it was last seen.
    at: float
    text: str
    remedy: str


# By subject.
recent_faults: dict[str, Fault] = {}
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


def described(cause: object) -> str:
    """Without the values that pydantic quotes, which may be a chat's text, and without passwords and tokens."""
    if isinstance(cause, ValidationError):
        cause = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in cause.errors()[:3])
    elif isinstance(cause, BaseException):
        cause = ": ".join(filter(None, (type(cause).__name__, str(cause))))
    return " ".join(_SECRETS.sub("", str(cause)[:4000]).split())


def report_fault(subject: str, cause: object, remedy: str | None = None) -> None:
    """For the status report, and for the log unless it was there a short while ago."""
    text, trace = " ".join(f"{subject}: {described(cause)}".split())[:400], ""
    if isinstance(cause, BaseException) and cause.__traceback__ and not isinstance(cause, _FORESEEN):
        # Given the error itself, Open WebUI's logger may print the values of variables too.
        frames = traceback.extract_tb(cause.__traceback__)
        ours = [frame for frame in frames if re.search("gpu_scaler|vram_estimator", frame.filename)] or frames
        text += f" (in {ours[-1].filename}, line {ours[-1].lineno})"
        trace = "\nTraceback (most recent call last):\n" + "".join(frames.format()).rstrip()
    if remedy is None:
        remedy = _FOR_A_MISTAKE if trace else _FOR_THE_FORESEEN
    _put_last(recent_faults, subject, Fault(time.time(), text, remedy))
    warn_once_in_a_while(subject, text + trace)


def note_mended(subject: str) -> None:
    recent_faults.pop(subject, None)


def forget_faults() -> None:
    """Once the settings have changed, what failed under the old ones may never be tried again."""
    recent_faults.clear()


def present_faults(checked_since: float) -> list[Fault]:
    """For a status that began its own checks at that time."""
    return [
        fault
        for fault in recent_faults.values()
        if fault.at >= (checked_since - _LISTED_SECONDS if fault.remedy else checked_since)
    ]


@contextmanager
def failing_open(subject: str, unless: type[Exception] | tuple[()] = (), remedy: str | None = None) -> Iterator[None]:
    try:
        yield
    except unless:
        raise
    except Exception as error:
        report_fault(subject, error, remedy)
    else:
        note_mended(subject)
