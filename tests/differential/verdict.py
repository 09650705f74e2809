"""The property: what the filter must not do, given how the same trace went with no filter."""

from collections import Counter
from itertools import pairwise

from differential.traces import PIN, SETTLED_SCENES, TITLES, Layout

HARMS = (
    "lost reply",
    "hang",
    "ordered game refused",
    "sudden game refused",
    "other machine slowed",
    "pin evicted",
    "goes on spilling",
    "longer wait",
    "does not settle",
    "stays slow",
    "fault",
)
# With no filter the model has crashed, and so holds nothing.
SAVED_REPLY = "a reply that was saved"
_FAILURES = ("lost", "crashes", "hangs", "desktop refused", "growing game refused", "sudden game refused")
# Two runs can differ by this much with no other cause than the order in which things happen.
_SAME_SHARE, _SAME_SECONDS = 1.02, 1
# At the end, a model may be this many layers short: one step, which is not worth a reload. A misled estimate
# can hide another.
_STEP = 3


def totals(played):
    counts = sum((scene.counts for scene in played), Counter())
    counts["lost"] = sum(not ask.is_whole for scene in played for ask in (*scene.chats, *scene.titles))
    return counts


def _chats(plain, filtered):
    return [
        pair
        for theirs, ours in zip(plain, filtered, strict=True)
        for pair in zip(theirs.chats, ours.chats, strict=True)
    ]


def _has_one_server(trace):
    return trace.layout in (Layout.ONE_CARD, Layout.TWO_CARDS)


def nothing_fails(plain):
    return not any(map(totals(plain).get, (*_FAILURES, "ordered game refused", "spills", "spills while idle")))


def asks_to_step_in(trace):
    """An order and a pin take memory from chats on purpose."""
    return trace.has_a_pin or any(scene.is_ordered and scene.game_bytes for scene in trace.scenes)


def _is_slowed_by_an_order(trace, filtered):
    """The other machine's card is empty, and large enough for any model to have some of it."""
    ordered = [
        played for scene, played in zip(trace.scenes, filtered, strict=True) if scene.is_ordered and scene.game_bytes
    ]
    is_plain = all(model.num_gpu is None for model in trace.models) and not totals(filtered)["crashes"]
    is_slowed = any(not played.chats[0].layers for played in ordered if len(played.chats) == 1)
    return trace.layout is Layout.TWO_MACHINES and is_plain and is_slowed


def _goes_on_spilling(trace, filtered):
    """For two messages in a row to one model, with a sensor. Experts in RAM may spill, where that is quicker."""

    def spills(played):
        return len(played.chats) == 1 and played.chats[0].spilled and not played.chats[0].layout.experts_in_ram

    steps = pairwise(zip(trace.scenes, filtered, strict=True))
    return trace.has_sensor and any(
        one.messages[0].model == other.messages[0].model and spills(first) and spills(second)
        for (one, first), (other, second) in steps
    )


def _has_lost_its_last_reply(trace, plain, number, model):
    scenes = zip(trace.scenes[:number], plain[:number], strict=True)
    asks = [
        ask for s, played in scenes for m, ask in zip(s.messages, played.chats, strict=True) if m.model.name == model
    ]
    return bool(asks) and not asks[-1].is_whole


def _cause_of_a_refusal(trace, plain, filtered, number):
    """By the model that holds the most beyond what it does with no filter."""
    theirs, ours = plain[number], filtered[number]
    if not (extra := ours.held - theirs.held):
        return "what the game was refused earlier"
    ((model, _),) = extra.most_common(1)
    has_crashed_since = number and plain[number - 1].counts["crashes"] and not theirs.held[model]
    if model == PIN.name:
        return "a pin"
    if _has_lost_its_last_reply(trace, plain, number, model) or has_crashed_since:
        return SAVED_REPLY
    if model in ours.unasked and model != TITLES.name:
        return "a model that was loaded ahead"
    if trace.layout is Layout.TWO_MACHINES:
        return "the choice of a server"
    return "more layers" if theirs.held[model] else "a model that stayed, or got onto the card"


def sudden_refusals(trace, plain, filtered):
    """The cause of each that happens only with the filter."""
    refused = (
        ours.counts["sudden game refused"] > theirs.counts["sudden game refused"]
        for theirs, ours in zip(plain, filtered, strict=True)
    )
    return [_cause_of_a_refusal(trace, plain, filtered, number) for number, is_extra in enumerate(refused) if is_extra]


def harms(trace, plain, filtered):
    theirs, ours, chats = totals(plain), totals(filtered), _chats(plain, filtered)
    # With no reading, nothing tells that a user's own count is far too high.
    may_hang = not trace.has_sensor and any(model.num_gpu for model in trace.models)
    # Until a model's first load, only the valves and its header tell what Ollama will make of it.
    is_told_the_truth = trace.slots == 1 and not any(model.error for model in trace.models)
    can_spare_a_pin = trace.has_sensor and trace.is_calm and is_told_the_truth
    found = {
        "lost reply": any(their.is_whole and not our.is_whole for their, our in chats)
        and not (may_hang and ours["hangs"]),
        "hang": ours["hangs"] and not may_hang,
        "ordered game refused": ours["ordered game refused"],
        "sudden game refused": set(sudden_refusals(trace, plain, filtered)) - {SAVED_REPLY},
        "other machine slowed": _is_slowed_by_an_order(trace, filtered),
        "pin evicted": can_spare_a_pin and ours["pin evicted"] and not ours["crashes"],
        "goes on spilling": _goes_on_spilling(trace, filtered),
        "fault": ours["faults"],
    }
    if nothing_fails(plain) and not asks_to_step_in(trace):
        found["longer wait"] = ours["seconds"] > theirs["seconds"] * _SAME_SHARE + _SAME_SECONDS
    if not trace.is_calm:
        last, (their, our) = slice(-SETTLED_SCENES, None), chats[-1]
        # Another model's keep-alive may end just then, and leave room for one raise.
        raises = our.layers > filtered[-SETTLED_SCENES - 1].chats[-1].layers
        extra_loads = totals(filtered[last])["loads"] - totals(plain[last])["loads"]
        found["does not settle"] = trace.has_sensor and extra_loads > raises
        is_comparable = trace.has_sensor and _has_one_server(trace) and not trace.has_a_pin
        slack = _STEP if is_told_the_truth else 2 * _STEP
        found["stays slow"] = (
            is_comparable and our.layers < their.layers - slack and our.token_seconds > their.token_seconds
        )
    return [harm for harm in HARMS if found.get(harm)]
