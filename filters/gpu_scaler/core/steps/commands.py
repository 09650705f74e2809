"""What an admin can send in a chat to set memory aside, or to see the status. The command sends the same words."""

import difflib
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpu_scaler.core.settings.typed_values import duration_in_words, parse_seconds
from gpu_scaler.core.state.holds import BY_HAND
from gpu_scaler.core.state.ledger import WHOLE_CARD_BYTES
from gpu_scaler.core.state.view import MachineView
from vram_estimator.units import InputError, format_size, parse_size

# In Open WebUI. A key that is limited to some endpoints needs those of the functions anyway.
ORDER_PATH = "/api/v1/functions/gpu-scaler/orders"
# An answer to an order begins with one of these.
DONE, REFUSED = "GPU Scaler: ", "GPU Scaler did nothing: "
# Within an answer, this comes before anything that did not go as asked.
NOTE = "Note: "
# Among the signs of where an order comes from: the machine that Open WebUI runs on.
HERE = "here"
USAGE = (
    "Send gpu-scaler status to see who holds the GPU and what is wrong, gpu-scaler why to see how the last models were "
    "placed, gpu-scaler release 2h to keep models off the GPU, and gpu-scaler resume to end that. A release takes "
    "--vram 8GB for a part of the memory, status takes --since 12h, and all four take --on and a machine's name."
)
_USUAL_SECONDS = 2 * 3600
_MOST_CHARACTERS = 1000
_VERBS = ("status", "why", "release", "resume", "help")
# As people copy it from the manual too, with its quotes.
_MESSAGE = re.compile(r"[\s`'\"/]*gpu([-_ ]?)scaler(?![a-z0-9])[\s:,`'\"-]*([a-z]*)(.*)", re.I | re.S)
# A name that may be ours mistyped, and the word after it.
_NEAR_MISS = re.compile(r"[\s`'\"/]*([a-z]{1,4}[-_ ]?[a-z]{4,8})[\s:,]+(?=([a-z]+))", re.I)
_CLOSING = " \t\r\n.!?`'\""
# Phones turn two hyphens into a dash.
_FLAG = re.compile(r"(?:^|\s)[-\u2013\u2014]{0,2}(for|vram|owner|on|from|running|since|json)(?=[\s=]|$)", re.I)
_SIZE = re.compile(r"[\d.,]+\s*[kmgt]i?b\b|[\d.,]+\s*g\b", re.I)
# Where the value of a flag ends.
_VALUES = {
    "vram": _SIZE,
    "for": re.compile(rf".+?\s(?={_SIZE.pattern})", re.I),
    "on": re.compile(r"\S+\s"),
    "json": re.compile(""),
}


@dataclass(frozen=True)
class Order:
    releases: bool
    owner: str = BY_HAND
    size_bytes: int = WHOLE_CARD_BYTES
    seconds: float = _USUAL_SECONDS
    # The machine that it names, or "all".
    machine: str = ""
    # For `run`: the cards, names and addresses of the machine that it comes from, and whether its program has started.
    signs: frozenset[str] = frozenset()
    is_running: bool = False
    # The command wants its result as a value.
    as_json: bool = False


@dataclass(frozen=True)
class OrderResult:
    """Its texts are sentences for people."""

    # Why nothing was done. Empty if the order was carried out.
    refusal: str = ""
    # What is free now, and who holds the rest.
    room: tuple[str, ...] = ()
    # Whatever did not go as asked.
    notes: tuple[str, ...] = ()
    # After a resume: a game or an image still has memory set aside.
    is_still_set_aside: bool = False
    is_partly_refused: bool = False

    @property
    def details(self) -> str:
        return " ".join([*self.room, *(NOTE + note for note in self.notes)])


@dataclass(frozen=True)
class WhyRequest:
    machine: str = ""


@dataclass(frozen=True)
class StatusRequest:
    # How much of the history is to be listed. None for the latest decisions alone.
    seconds: float | None = None
    as_json: bool = False
    machine: str = ""


def _nearest_verb(word: str) -> str:
    return next(iter(difflib.get_close_matches(word.lower(), _VERBS, n=1, cutoff=0.7)), "")


def _with_the_name_mended(text: str) -> str:
    """Empty unless it is an order but for a slip in the name. A model would play along with that."""
    found = _NEAR_MISS.match(text) if len(text) <= _MOST_CHARACTERS and not _MESSAGE.match(text) else None
    if found and difflib.get_close_matches(re.sub("[-_ ]", "", found[1].lower()), ["gpuscaler"], cutoff=0.8):
        verb, rest = _nearest_verb(found[2]), text[found.end(2) :].rstrip(_CLOSING)
        if verb and ("-" in found[1] or _is_a_whole_order(verb, rest)):
            return f"gpu-scaler {verb}{rest}"
    return ""


def _is_a_whole_order(verb: str, rest: str) -> bool:
    """A question about "upscaler releases in 2025" is for the model."""
    with suppress(InputError):
        order = parse_message(f"gpu-scaler {verb}{rest}")
        return " " not in order.machine if order else not rest
    return False


def is_for_the_filter(text: str) -> bool:
    """With another spelling of the name, it may be a question about the filter, unless an order's word follows."""
    if _with_the_name_mended(text):
        return True
    match = _MESSAGE.match(text[:_MOST_CHARACTERS])
    if not match or match[1] == "-":
        return bool(match)
    verb = _nearest_verb(match[2])
    # "GPU Scaler, why is my model slow?" is a question.
    return (
        _is_a_whole_order(verb, match[3].rstrip(_CLOSING))
        if verb == "why"
        else bool(verb or not (match[2] + match[3]).strip(_CLOSING))
    )


def _verb_and_rest(text: str) -> tuple[str, str]:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"that message is over {_MOST_CHARACTERS} characters long, and so is no order. {USAGE}")
    if meant := _with_the_name_mended(text):
        raise InputError(f"that is not quite its name. Did you mean {meant}?")
    match = _MESSAGE.match(text)
    word, rest = (match[2], match[3].rstrip(_CLOSING)) if match else ("", text)
    if (verb := word.lower() or ("" if rest else "status")) not in _VERBS:
        hint = f" Did you mean gpu-scaler {nearest}?" if (nearest := _nearest_verb(word)) else ""
        raise InputError(f"{(word or rest.strip())[:40]!r} is no order.{hint} {USAGE}")
    return verb, rest


def _flags_in(words: str, known: Collection[str], time_flag: str = "") -> dict[str, str]:
    """A size and a time may stand before or after the flags, without their names."""
    bare, *rest = _FLAG.split(words)
    flags = {name.lower(): value.strip().lstrip("= ") for name, value in zip(rest[::2], rest[1::2], strict=True)}
    for name, value in flags.items():
        if name in _VALUES and (own := _VALUES[name].match(value)) and value[own.end() :].strip()[:1].isdigit():
            flags[name], bare = own[0].strip(), f"{bare} {value[own.end() :]}"
    if "vram" in known and "vram" not in flags and (size := _SIZE.search(bare)):
        flags["vram"], bare = size[0], bare.replace(size[0], "", 1)
    if time_flag and time_flag not in flags and bare.strip()[:1].isdigit():
        flags[time_flag], bare = bare.strip(), ""
    if unknown := bare.strip() or flags.get("json") or next((f"--{name}" for name in flags if name not in known), ""):
        raise InputError(f"{unknown[:40]!r} is not understood. {USAGE}")
    if empty := next((name for name, value in flags.items() if not value and name != "json"), ""):
        raise InputError(f"--{empty} needs a value. {USAGE}")
    return flags


def parse_order(text: str) -> Order:
    verb, rest = _verb_and_rest(text)
    flags = _flags_in(
        rest, ("for", "vram", "owner", "on", "from", "running", "json"), "for" if verb == "release" else ""
    )
    return Order(
        releases=verb == "release",
        owner=f"run {flags['owner'][:32]}" if "owner" in flags else BY_HAND,
        size_bytes=parse_size(flags["vram"]) if "vram" in flags else WHOLE_CARD_BYTES,
        seconds=parse_seconds(flags["for"]) if "for" in flags else _USUAL_SECONDS,
        machine=flags.get("on", ""),
        signs=frozenset(filter(None, flags.get("from", "").lower().split(","))),
        is_running="running" in flags,
        as_json="json" in flags,
    )


def parse_message(text: str) -> Order | StatusRequest | WhyRequest | None:
    """For one that is for the filter. None if it asks for help."""
    verb, rest = _verb_and_rest(text)
    if verb == "help" or rest.strip(" -\u2013\u2014").lower() == "help":
        return None
    if verb == "why":
        return WhyRequest(_flags_in(rest, ("on",)).get("on", ""))
    if verb != "status":
        return parse_order(text)
    flags = _flags_in(rest, ("since", "json", "on"), "since")
    seconds = parse_seconds(flags["since"]) if "since" in flags else None
    return StatusRequest(seconds, "json" in flags, flags.get("on", ""))


def card_sign(card_id: str) -> str:
    """Exporters spell a UUID in several ways. A name such as card0 tells no machine from another."""
    return card_id.lower().removeprefix("gpu-")[:13] if len(card_id) > 30 else ""


def room_after(view: MachineView, servers: Sequence[str], order: Order) -> OrderResult:
    """After room has been made: what is free now, and who holds the rest."""
    notes: list[str] = []
    sentences, staying = [], [*(model for model in view.models() if model.most_bytes), *view.other_tenants()]
    for key in dict.fromkeys(servers):
        names = ", ".join(model.label for model in staying if model.tenant == key)
        held = f"still has {names}" if names else "has no model"
        sentences.append(f"{key} {held} on the GPU." if key in view.observation.listings else f"{key} does not answer.")
    reading, short_bytes = view.observation.reading, view.short_of_holds_bytes
    if reading:
        sentences.append(
            f"{format_size(view.free_bytes)} is free, and other programs hold {format_size(view.others_bytes)}."
        )
    if short_bytes and staying:
        holders = (
            f"{each.label}{', which is working' if each.is_busy and not view.is_stubborn(each) else ''}"
            for each in staying
        )
        notes.append(f"memory is still held by {'; '.join(holders)}.")
    elif short_bytes and reading and order.size_bytes < WHOLE_CARD_BYTES:
        notes.append(f"that is {format_size(short_bytes)} less than was asked for.")
    return OrderResult(room=tuple(sentences), notes=tuple(notes))


def joined(results: Sequence[OrderResult]) -> OrderResult:
    """Those of several machines, where a refusal becomes a note unless all have refused."""
    if all(result.refusal for result in results):
        return results[0]
    notes = [note for result in results for note in result.notes] + [each.refusal for each in results if each.refusal]
    return OrderResult(
        room=tuple(sentence for result in results for sentence in result.room),
        notes=tuple(dict.fromkeys(notes)),
        is_still_set_aside=any(result.is_still_set_aside for result in results),
        is_partly_refused=any(result.refusal or result.is_partly_refused for result in results),
    )


def result_in_words(order: Order, result: OrderResult) -> str:
    """For one that is not refused."""
    if order.releases:
        lead = f"GPU memory is set aside for {duration_in_words(order.seconds)}, or until you send gpu-scaler resume."
    elif result.is_partly_refused:
        lead = "The release has ended on some machines only."
    else:
        lead = "No release is in force now." if result.is_still_set_aside else "Models may use the GPU again."
    return f"{lead} {result.details}".strip()


def answer_in_words(order: Order, result: OrderResult) -> str:
    return REFUSED + result.refusal if result.refusal else DONE + result_in_words(order, result)
