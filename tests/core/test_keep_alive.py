"""Ollama evicts the shortest keep-alive first, so a pin's must be the longest."""

import pytest

from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.keep_alive import FOR_EVER, NEARLY_FOR_EVER, corrected_keep_alive, keep_alive_to_send

HOUR, EVER = 3600, (1 << 63) // 10**9
PINS = ["pin"]


def loaded(**seconds_left):
    return [Resident(name, "", 1, 1, expires_at=seconds) for name, seconds in seconds_left.items()]


@pytest.mark.parametrize(
    ("residents", "expected"),
    [
        (loaded(pin=300, chat=300), "24h"),
        (loaded(pin=20 * HOUR, chat=300), None),
        (loaded(pin=20 * HOUR, chat=48 * HOUR), "72h"),
        (loaded(pin=20 * HOUR, chat=EVER), FOR_EVER),
        (loaded(pin=EVER, chat=EVER), None),
    ],
)
def test_a_pin_outlasts_every_other_model(residents, expected):
    assert corrected_keep_alive("pin", residents, PINS, 0) == expected


def test_a_pins_stay_is_never_cut_short():
    assert keep_alive_to_send("5m", "pin", loaded(pin=EVER), PINS, 0) == FOR_EVER
    assert keep_alive_to_send("5m", "pin", [], PINS, 0) == "24h"
    assert keep_alive_to_send(None, "pin", [], PINS, 0) is None


def test_only_a_for_ever_that_would_tie_with_a_pin_is_changed():
    assert corrected_keep_alive("chat", loaded(chat=EVER), PINS, 0) == NEARLY_FOR_EVER
    assert corrected_keep_alive("chat", loaded(chat=300), PINS, 0) is None
    assert [keep_alive_to_send(asked, "chat", [], PINS, 0) for asked in (-1, "5m", None)] == [
        NEARLY_FOR_EVER,
        "5m",
        None,
    ]
    assert keep_alive_to_send(-1, "chat", [], [], 0) == -1
