"""What the page's buttons do. Their commands send the same presses."""

import asyncio
from dataclasses import dataclass, replace
from typing import Literal

from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.names import LONGEST_MODEL_NAME, model_key
from gpu_scaler.core.settings.priorities import Priority, parse_priority
from gpu_scaler.core.steps.commands import parse_order, result_in_words
from gpu_scaler.core.steps.events import IDLE_UNLOAD_SECONDS
from gpu_scaler.faults import failing_open
from gpu_scaler.serve.station import THE_FUNCTION, Choices, Station
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.protocol import OWN_PATH
from vram_estimator.units import InputError

PRESS_PATH = f"{OWN_PATH}/v1/press"
AUTOMATIC = "auto"
_MOST_CHOICES = 100
# A pin that takes longer to load is answered for while it does.
_LOAD_SECONDS = 2
_NOT_WRITTEN = " The state cannot be written, so a restart of serve would undo this."
Action = Literal["release", "resume", "unload", "pin", "unpin", "not-a-game", "a-game", "priority"]


@dataclass(frozen=True)
class Press:
    action: Action
    # A model, a game or a client. For a release, its time.
    subject: str = ""
    priority: str = ""


@dataclass(frozen=True)
class Pressed:
    answer: str


async def press(station: Station, pressed: Press) -> str:
    """What has come of it. Raises InputError if nothing was done."""
    action, subject = pressed.action, pressed.subject.strip()
    if len(subject) > LONGEST_MODEL_NAME or not (subject or action in ("release", "resume")):
        raise InputError(f"{action} needs a name of 1 to {LONGEST_MODEL_NAME} characters")
    try:
        match action:
            case "release" | "resume":
                return await _order(station, f"gpu-scaler {action} {subject}")
            case "unload":
                return await _unload(station, model_key(subject))
            case "pin":
                return await _pin(station, model_key(subject))
            case "unpin":
                return await _unpin(station, model_key(subject))
            case "not-a-game" | "a-game":
                return await _judge_game(station, subject, action == "a-game")
            case "priority":
                return await _rank(station, subject.lower(), pressed.priority)
    except UpstreamError as error:
        raise InputError(f"Ollama does not answer: {error.failure.text[:200]}") from None


async def _choose(station: Station, field: str, value: tuple[str, ...] | dict[str, Priority]) -> str:
    """Returns what has to be added to the answer."""
    if len(value) > _MOST_CHOICES:
        raise InputError(f"there can be up to {_MOST_CHOICES} such choices. Take one back first")

    def change(choices: Choices) -> None:
        setattr(choices, field, value)

    return "" if await station.choose(change) else _NOT_WRITTEN


async def _order(station: Station, words: str) -> str:
    result = await station.obey(order := parse_order(words))
    if result.refusal:
        raise InputError(result.refusal)
    return result_in_words(order, result)


async def _unload(station: Station, model: str) -> str:
    server = station.server()
    rows = await server.machine.residents(server, is_awaited=True)
    if not (row := next((row for row in rows if model in row.names), None)):
        return f"{model} is not loaded."
    if not row.names.isdisjoint(station.valves.pins):
        raise InputError(f"{model} is pinned, and would be loaded again. Unpin it first")
    has_left = await server.client.unload(row.name, IDLE_UNLOAD_SECONDS)
    return f"{model} was unloaded." if has_left else f"{model} is still answering, and leaves when it has no request."


async def _pin(station: Station, model: str) -> str:
    if model not in await station.server().client.digests():
        raise InputError(f"Ollama has no model {model}. Get it with: ollama pull {model}")
    note = await _choose(station, "pins", tuple(dict.fromkeys([*station.choices.pins, model])))
    executor, obstacles = Executor.for_the_cards("", station.valves, station.server()), []

    async def tell(obstacle: str) -> None:
        obstacles.append(f" {obstacle.rstrip('.')}.")

    async def load() -> None:
        with failing_open("cannot load a pinned model"):
            await executor.look()
            await station.runtime.pins.load_due(executor.request, executor.server, executor.observation, tell)

    has_ended, _ = await asyncio.wait([executor.machine.keep(load())], timeout=_LOAD_SECONDS)
    await executor.look(reads=False)
    if has_ended and not (obstacles or executor.observation.row_of(executor.server.key, model)):
        note += " It is loaded with the next request, once the GPU is free."
    return f"{model} is pinned.{''.join(obstacles)}{note}"


async def _unpin(station: Station, model: str) -> str:
    note = await _choose(station, "pins", tuple(name for name in station.choices.pins if name != model))
    if model in station.valves.pins:
        raise InputError(f"{model} is pinned by {station.valves.in_words('pinned_models')}. Take it out there")
    return f"{model} is not pinned.{note}"


async def _judge_game(station: Station, name: str, is_a_game: bool) -> str:
    others = tuple(each for each in station.choices.not_games if each.lower() != name.lower())
    if is_a_game:
        if not station.choices.is_no_game(name):
            raise InputError(f"{name} was not marked as no game. To add a game, list it under games in serve.toml")
        return f"{name} is taken for a game again.{await _choose(station, 'not_games', others)}"
    running = {each.lower(): each for each in station.running_games}
    if not (name.lower() in running or station.choices.is_no_game(name)):
        raise InputError(f"{name} is none of the games that are running: {', '.join(running.values()) or 'none is'}")
    name = running.get(name.lower(), name)
    return f"No room is made for {name} from now on.{await _choose(station, 'not_games', (*others, name))}"


async def _rank(station: Station, label: str, word: str) -> str:
    if label == THE_FUNCTION.lower():
        raise InputError("the function tells Open WebUI's users apart. Name one in its valve Priorities")
    others = {name: each for name, each in station.choices.priorities.items() if name != label}
    if word.strip().lower() == AUTOMATIC:
        return f"{label} has no priority of its own now.{await _choose(station, 'priorities', others)}"
    priority, queue = parse_priority(word), station.server().machine.queue
    note = await _choose(station, "priorities", others | {label: priority})
    for turn in queue.places:
        if turn.caller.label == label:
            turn.caller = replace(turn.caller, is_stated=False).stated(priority)
    queue.decide_soon()
    if label not in station.clients:
        note += f" No such client has asked lately. Those that have: {', '.join(station.clients) or 'none'}."
    return f"{label} counts as {'a person' if priority is Priority.PERSON else 'background work'}.{note}"
