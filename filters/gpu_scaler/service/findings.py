"""What is wrong or could be better, each with its remedy. The page, the text and `doctor` all print these."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import httpx

from gpu_scaler.addresses import are_on_one_machine
from gpu_scaler.core.errors import UpstreamError
from gpu_scaler.core.settings.typed_values import LOCAL
from gpu_scaler.core.settings.valves import AdminValves
from gpu_scaler.core.state.history import HOUR_SECONDS
from gpu_scaler.core.state.ledger import Ledger, ServerState
from gpu_scaler.core.steps.tell import MOST_CUTS
from gpu_scaler.faults import described
from gpu_scaler.page.report import Problem, ServerReport
from gpu_scaler.service.machine import Server
from gpu_scaler.tenants.tenant import ImageGenerator, Tenant
from vram_estimator.settings import NEWEST_OLLAMA, parse_version
from vram_estimator.units import InputError, format_size

# Fewer than this in an hour may be one person trying out a setting.
_LEAST_RELOADS = 3
_IMAGE_VALVE, _SOURCES_VALVE = AdminValves.in_words("image_server"), AdminValves.in_words("gpu_sources")


async def _models_on(server: Server) -> set[str] | None:
    try:
        return set(await server.client.digests())
    except UpstreamError:
        return None


def missing_pin(name: str) -> str:
    return f"The valve 'Pinned models' names {name}, which no Ollama has (ollama pull {name} gets it)"


async def _missing_pins(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    listings = await asyncio.gather(*map(_models_on, servers)) if valves.pins else []
    # A server that does not answer may have any model.
    missing = [name for name in valves.pins if all(names is not None and name not in names for names in listings)]
    return list(map(missing_pin, missing))


async def _lacks_a_local_sensor(server: Server, valves: AdminValves) -> bool:
    sampler, is_named = server.machine.sampler, server.key in valves.typed.sources
    return bool(is_named and server.machine.source.sensor == LOCAL and sampler and not await sampler.read())


async def valve_problems(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    """All that is wrong with the valves, given the servers that the host is connected to."""
    known = [server.key for server in servers]
    unknown = [
        f"The valve '{valves.title_of(valve)}' names {keys[0]}, which is not a connection. "
        f"Those are: {', '.join(known) or 'none'}"
        for valve, keys in valves.typed.named_servers
        if set(keys).isdisjoint(known)
    ]
    blind = [
        f"The valve 'GPU sources' says local for {server.key}, but no GPU can be read from here"
        for server in servers
        if await _lacks_a_local_sensor(server, valves)
    ]
    return [*valves.mistakes, *unknown, *blind, *await _missing_pins(valves, servers)]


def what_is_switched_off(valves: AdminValves) -> list[Problem]:
    switches = (
        (valves.observe_only, "The filter only observes", "Turn off", "observe_only"),
        (
            not valves.intercept_requests,
            "Titles, API clients, documents and images are not covered",
            "Turn on",
            "intercept_requests",
        ),
        (not valves.share_gpu, "Models do not make way for games and images", "Turn on", "share_gpu"),
        (not valves.max_retries, "Failed replies are not retried", "Raise", "max_retries"),
    )
    return [Problem(text, f"{verb} {valves.in_words(name)}.") for is_off, text, verb, name in switches if is_off]


def _leads_past(direct: ServerReport, serve: ServerReport) -> bool:
    """What `serve` calls localhost has the name of its machine here."""
    behind = urlsplit(serve.behind)
    machine = serve.url if behind.hostname == "localhost" else serve.behind
    return urlsplit(direct.url).port == behind.port and are_on_one_machine(direct.url, machine)


def way_past_serve(direct: ServerReport, reports: Sequence[ServerReport]) -> list[Problem]:
    return [
        Problem(
            f"One Ollama is connected both at {direct.url} and through gpu-scaler serve at {serve.url}, so some "
            "chats go past serve",
            f"Remove the direct connection, {direct.url}, under Admin Settings > Connections.",
            True,
        )
        for serve in reports
        if serve.behind and not direct.behind and _leads_past(direct, serve)
    ]


def several_copies(function_ids: Sequence[str]) -> list[Problem]:
    text = (
        f"Several copies of the function are switched on, and stop each other's work: {', '.join(sorted(function_ids))}"
    )
    return [Problem(text, "Delete all but one under Admin Panel > Functions.", True)] if len(function_ids) > 1 else []


def _about_the_reading(report: ServerReport, sensor_error: str, is_serve: bool) -> Problem:
    text = f"Games get no help on {report.url}, since there is no GPU reading"
    if sensor_error:
        return Problem(f"{text}: {sensor_error}", f"Check the driver or the exporter, and {_SOURCES_VALVE}.", True)
    if is_serve:
        return Problem(
            f"gpu-scaler serve can read no GPU for {report.url}, so a game gets all of it",
            "Run it beside the card, with the driver installed.",
        )
    return Problem(
        text,
        "Failed replies are still retried. Run gpu-scaler serve --at-login beside the GPU and connect to its port, "
        f"11435, or name an exporter in {_SOURCES_VALVE}.",
    )


def _reloads_for_options(report: ServerReport, state: ServerState, now: float) -> Iterator[Problem]:
    recent = [note for note in state.option_changes if note.at > now - HOUR_SECONDS]
    for model, count in Counter(note.model for note in recent).items():
        names = sorted({name for note in recent if note.model == model for name in note.text.split(", ")})
        if count >= _LEAST_RELOADS:
            yield Problem(
                f"{model} on {report.url} was reloaded {count} times in the last hour, because clients differ in "
                f"{' and '.join(names)}",
                "Set that once on the model, and take it out of chats, user settings and clients.",
            )


def _cuts(report: ServerReport, state: ServerState, now: float) -> Iterator[Problem]:
    recent = [note for note in state.cuts if note.at > now - 24 * HOUR_SECONDS]
    for model, count in Counter(note.model for note in recent).items():
        requests = "a request" if count == 1 else f"{'at least ' if len(recent) == MOST_CUTS else ''}{count} requests"
        latest = next(note.text for note in reversed(recent) if note.model == model)
        yield Problem(
            f"{model} on {report.url} did not read all of {requests} in the last day", f"The latest: {latest}."
        )


def about_a_server(
    report: ServerReport, server: Server, ledger: Ledger, now: float, is_serve: bool
) -> Iterator[Problem]:
    """`is_serve` if that is what this runs in."""
    state = ledger.servers[server.key]
    if report.error:
        where = "give gpu-scaler serve its address" if is_serve else "correct its address under Connections"
        ollama = "The Ollama behind" if report.url != server.key else "Ollama at"
        yield Problem(f"{ollama} {report.url} does not answer", f"Start it, or {where}.", True)
    if not server.machine.trusts_its_sensor:
        yield Problem(
            f"The GPU reading for {report.url} is set aside for now, since {ledger.sensor.words}",
            "Failed replies are still retried. Check that it is of the card that Ollama uses. If it is, please send us "
            "the report of gpu-scaler doctor --load.",
            True,
        )
    elif not report.cards:
        yield _about_the_reading(report, server.machine.sampler.error if server.machine.sampler else "", is_serve)
    with suppress(InputError):
        if parse_version(report.version) > parse_version(NEWEST_OLLAMA):
            yield Problem(
                f"Ollama {report.version} at {report.url} is newer than {NEWEST_OLLAMA}, the last that was measured, "
                "so estimates may be off",
                "Replies are still retried. Update GPU Scaler if there is a later version.",
            )
    yield from _reloads_for_options(report, state, now)
    yield from _cuts(report, state, now)


def stays_slow(model: str, url: str) -> Problem:
    return Problem(
        f"{model} on {url} is partly on the CPU, and there is no telling whether more of it would fit",
        f"Put the card's size into {AdminValves.in_words('vram_size')} (vram_size), so that it moves back "
        f"by itself, or run: ollama stop {model}",
    )


async def about_a_tenant(tenant: Tenant, reports: Sequence[ServerReport]) -> list[Problem]:
    name = f"{tenant.label[0].upper()}{tenant.label[1:]} at {tenant.key}"
    beside = [report for report in reports if tenant.is_beside(report.url)]
    if not beside:
        is_unsaid = isinstance(tenant, ImageGenerator) and not tenant.beside
        remedy = (
            f"If it shares a card with one, put that Ollama's address into {_IMAGE_VALVE}. If not, write none there."
        )
        return (
            [Problem(f"{name} gets no room, since its address is on no Ollama's machine", remedy)] if is_unsaid else []
        )
    try:
        card = (await tenant.holdings()).card
    except (OSError, httpx.HTTPError) as error:
        cause = "" if isinstance(error, httpx.ConnectError) else f" ({described(error)[:200]})"
        return [Problem(f"{name} does not answer{cause}", "Start it, or correct its address and its key.")]
    sizes = [each.total_bytes for report in beside for each in report.cards]
    if card and sizes and not any(abs(size - card.total_bytes) < size // 10 for size in sizes):
        text = f"{name} has a card of {format_size(card.total_bytes)}, which is none of those of {beside[0].url}"
        return [Problem(text, f"Put the Ollama that shares its card into {_IMAGE_VALVE}, or write none there.")]
    return []
