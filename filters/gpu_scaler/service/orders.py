"""Carrying out an admin's order to set memory aside, or to give it back."""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from gpu_scaler.addresses import are_on_one_machine, is_this_machine
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.names import keys_meant_by, quoted, web_address
from gpu_scaler.core.settings.typed_values import LOCAL, duration_in_words
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.holds import BY_HAND, OF_A_PROGRAM, holds_of
from gpu_scaler.core.state.ledger import HoldKind
from gpu_scaler.core.steps.commands import DONE, HERE, NOTE, REFUSED, Order, card_sign, room_in_words
from gpu_scaler.core.steps.events import Claimed, Event, Released, RoomWanted
from gpu_scaler.core.steps.preempt import promise_in_words
from gpu_scaler.service.deferring import ROOM_SECONDS, ask_serve, share_settings
from gpu_scaler.service.executor import Executor
from gpu_scaler.service.machine import Server
from gpu_scaler.service.protocol import ORDERS, OrderAnswer
from gpu_scaler.service.turns import PATIENCE_SECONDS
from gpu_scaler.store import Store
from vram_estimator.units import InputError

_RESOLVING_SECONDS, _STORE_SECONDS = 1, 6
_FREE, _NOT_FREE = "Models may use the GPU again.", "No release is in force now."
_UNTIL_RESUMED = "or until you send gpu-scaler resume."


def servers_named(servers: Sequence[Server], name: str) -> list[Server]:
    if name.lower() in ("", "all"):
        return list(servers)
    keys, address = keys_meant_by(name), urlsplit(web_address(name))
    named = [server for server in servers if server.key in keys]
    if not (named := named if address.port else [each for each in servers if are_on_one_machine(each.key, keys[0])]):
        raise InputError(f"no Ollama is on {quoted(name)}. Those connected are: {', '.join(s.key for s in servers)}")
    return named


async def _names_of(server: Server) -> set[str]:
    host = urlsplit(server.key).hostname or ""
    names = {host, host.removesuffix(".local").removesuffix(".lan")}
    with suppress(OSError, UnicodeError):
        async with asyncio.timeout(_RESOLVING_SECONDS):
            names |= {str(found[4][0]) for found in await asyncio.get_running_loop().getaddrinfo(host, None)}
    return names


async def _where_it_came_from(servers: Sequence[Server], signs: Collection[str]) -> list[Server]:
    """By the surest sign that singles out any: a card, being beside Open WebUI, or a name or address."""
    cards = [map(card_sign, (await each.machine.ledger(each)).series) for each in servers]
    beside_open_webui = [server for server in servers if HERE in signs and is_this_machine(server.key)]
    found = [server for server, ids in zip(servers, cards, strict=True) if any(card in signs for card in ids)]
    if (
        found := found
        or [each for each in beside_open_webui if each.machine.source.sensor == LOCAL]
        or beside_open_webui
    ):
        return found
    names = await asyncio.gather(*map(_names_of, servers))
    return [server for server, known in zip(servers, names, strict=True) if not known.isdisjoint(signs)]


async def _concerned(order: Order, servers: Sequence[Server]) -> tuple[Sequence[Server], list[str]]:
    """The servers, and what has to be said of that choice."""
    if order.machine:
        return servers_named(servers, order.machine), []
    if not (order.releases and order.signs) or len({server.machine.key for server in servers}) < 2:
        return servers, []
    if found := await _where_it_came_from(servers, order.signs):
        return found, []
    return servers, [f"{NOTE}there is no telling which machine this is, so it holds for all. Name one with --on."]


async def _is_stored(executor: Executor, event: Event, seconds: float) -> bool:
    """What reaches only this worker's copy is undone when the store is back, so it tries for a while."""
    store, deadline = executor.machine.store, time.monotonic() + seconds
    while True:
        store.try_again()
        await executor.play(event)
        if not store.is_out or time.monotonic() >= deadline:
            return not store.is_out
        await asyncio.sleep(0.5)


async def _set_aside(executor: Executor, order: Order) -> tuple[bool, str]:
    """Whether that has been stored, and then what is free and who holds the rest."""
    is_run = order.owner != BY_HAND
    purpose = "a game or another program" if is_run else "an admin"
    claim = Claimed(executor.request, HoldKind.ORDER, order.size_bytes, purpose, order.seconds)
    await executor.look()
    is_news = not (is_run and order.owner in (await executor.view()).ledger.holds)
    claim = replace(claim, is_one_program=is_run, is_running=order.is_running)
    is_stored = await _is_stored(executor, claim, _STORE_SECONDS / 2)
    await executor.play(RoomWanted(executor.request, time.time() + (PATIENCE_SECONDS if is_news else 0), True, is_news))
    return is_stored, room_in_words(await executor.view(), [executor.server.key, *executor.machine.servers], order)


async def _end(executors: Sequence[Executor], unusable: str) -> str:
    if not all(await asyncio.gather(*(_is_stored(each, Released(each.request), _STORE_SECONDS) for each in executors))):
        return f"{REFUSED}{unusable}. Send it again."
    others = [hold for each in executors for hold in holds_of((await each.view()).ledger, *OF_A_PROGRAM).values()]
    promises = dict.fromkeys(promise_in_words(hold) for hold in others if hold.size_bytes)
    notes = (f"{NOTE}{promise}, until that ends." for promise in promises)
    return DONE + " ".join([_NOT_FREE if promises else _FREE, *notes])


async def _carry_out(order: Order, valves: AdminValves, servers: Sequence[Server], store: Store) -> str:
    by_machine = {server.machine.key: server for server in servers}
    executors = [Executor.for_the_cards(order.owner, valves, server) for server in by_machine.values()]
    unusable = f"the state in {store.backend.name} cannot be written just now"
    if not order.releases:
        return await _end(executors, unusable)
    if not valves.share_gpu or valves.observe_only:
        return f"{REFUSED}the valve {'Observe only is on' if valves.observe_only else 'Share the GPU is off'}."
    results = await asyncio.gather(*(_set_aside(executor, order) for executor in executors))
    sentences = [DONE + _lasting(order), *(room for _, room in results)]
    if not all(is_stored for is_stored, _ in results):
        sentences.append(f"{NOTE}{unusable}, so this ends as soon as it can be. Send it again then.")
    return " ".join(sentences)


def _lasting(order: Order) -> str:
    return f"GPU memory is set aside for {duration_in_words(order.seconds)}, {_UNTIL_RESUMED}"


async def _passed_on(order: Order, valves: AdminValves, server: Server) -> str:
    await share_settings(server, valves)
    try:
        its_own = replace(order, machine="", signs=frozenset())
        return (await ask_serve(server, ORDERS, its_own, OrderAnswer, ROOM_SECONDS)).answer
    except UpstreamError as error:
        return f"{REFUSED}gpu-scaler serve at {server.key} did not take the order: {error.failure.text[:300]}."


def joined(order: Order, answers: Sequence[str]) -> str:
    """Those of several machines, where a refusal becomes a note."""
    done = [answer.removeprefix(DONE) for answer in answers if answer.startswith(DONE)]
    refusals = [NOTE + answer.removeprefix(REFUSED) for answer in answers if not answer.startswith(DONE)]
    if not done:
        return answers[0]
    rests = [
        answer.rpartition(_UNTIL_RESUMED)[2].removeprefix(_FREE).removeprefix(_NOT_FREE).strip() for answer in done
    ]
    if order.releases:
        lead = _lasting(order)
    elif refusals:
        lead = "The release has ended on some machines only."
    else:
        lead = _NOT_FREE if any(rests) else _FREE
    return DONE + " ".join(filter(None, [lead, *rests, *refusals]))


async def obey(order: Order, valves: AdminValves, servers: Sequence[Server], store: Store) -> str:
    """Returns the answer to show."""
    concerned, notes = await _concerned(order, servers)
    await asyncio.gather(*(server.client.is_serve(is_needed=True) for server in concerned))
    ours = [server for server in concerned if not server.client.identity.is_serve]
    work = [_passed_on(order, valves, server) for server in concerned if server.client.identity.is_serve]
    answers = await asyncio.gather(*([_carry_out(order, valves, ours, store)] if ours or not work else []), *work)
    return " ".join([joined(order, answers), *notes])
