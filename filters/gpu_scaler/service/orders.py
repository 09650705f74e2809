"""Carrying out an admin's order to set memory aside, or to give it back."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from gpu_scaler.addresses import are_on_one_machine, is_this_machine
from gpu_scaler.core.settings.names import keys_meant_by, quoted, web_address
from gpu_scaler.core.settings.typed_values import LOCAL
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.steps.commands import HERE, Order, OrderResult, card_sign, joined
from gpu_scaler.service.controller import controller_of
from gpu_scaler.service.machine import Server
from vram_estimator.units import InputError

_RESOLVING_SECONDS = 1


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
    return servers, ["there is no telling which machine this is, so it holds for all. Name one with --on."]


async def obey(order: Order, valves: AdminValves, servers: Sequence[Server]) -> OrderResult:
    try:
        concerned, notes = await _concerned(order, servers)
    except InputError as error:
        return OrderResult(refusal=str(error))
    controllers = await asyncio.gather(*(controller_of(server, valves, is_needed=True) for server in concerned))
    if not (by_ledger := {controller.ledger_name: controller for controller in controllers}):
        return OrderResult(refusal="no Ollama is connected.")
    results = await asyncio.gather(*(controller.obey(order) for controller in by_ledger.values()))
    return result if (result := joined(results)).refusal else replace(result, notes=(*result.notes, *notes))
