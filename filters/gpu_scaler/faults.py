"""Failing open: a fault of our own costs one log line, never a reply."""

import logging
import math
import re
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx
from pydantic import ValidationError

from gpu_scaler.core.cards import SensorError
from gpu_scaler.core.errors import UpstreamError
from vram_estimator.units import InputError

ValueT = TypeVar("ValueT")
log = logging.getLogger("gpu_scaler")
_REPEAT_SECONDS = 600
_MAX_FAULTS = 64
# These come of the world outside, and their words say all. Any other error is a mistake in the code.
_FORESEEN = (OSError, httpx.HTTPError, InputError, SensorError, UpstreamError)
# The login and the query of an address.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[\w.-]+=[^\s'\"]*")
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


def described(cause: object) -> str:
    """Without the values that pydantic quotes, which may be a chat's text, and without passwords and tokens."""
    if isinstance(cause, ValidationError):
        cause = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in cause.errors()[:3])
    elif isinstance(cause, BaseException):
        cause = ": ".join(filter(None, (type(cause).__name__, str(cause))))
    return " ".join(_SECRETS.sub("", str(cause)[:4000]).split())


def report_fault(subject: str, cause: object) -> None:
    """For the status report, and for the log unless it was there a short while ago."""
    text, trace = " ".join(f"{subject}: {described(cause)}".split())[:400], ""
    if isinstance(cause, BaseException) and cause.__traceback__ and not isinstance(cause, _FORESEEN):
        # Given the error itself, Open WebUI's logger may print the values of variables too.
        frames = traceback.extract_tb(cause.__traceback__)
        ours = [frame for frame in frames if re.search("gpu_scaler|vram_estimator", frame.filename)] or frames
        text += f" (in {ours[-1].filename}, line {ours[-1].lineno})"
        trace = "\nTraceback (most recent call last):\n" + "".join(frames.format()).rstrip()
    _put_last(recent_faults, subject, (time.time(), text))
    warn_once_in_a_while(subject, text + trace)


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
