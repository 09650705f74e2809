"""Valves that are well spelt, but name something that is not there."""

import asyncio
from collections.abc import Sequence

from gpu_scaler.domain.ollama_errors import UpstreamError
from gpu_scaler.domain.report import Problem
from gpu_scaler.domain.sources import LOCAL
from gpu_scaler.domain.valves import AdminValves
from gpu_scaler.service.server import Server


async def _models_on(server: Server) -> set[str] | None:
    try:
        return set(await server.client.digests())
    except UpstreamError:
        return None


async def _missing_pins(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    listings = await asyncio.gather(*map(_models_on, servers)) if valves.pins else []
    # A server that does not answer may have any model.
    missing = [name for name in valves.pins if all(names is not None and name not in names for names in listings)]
    return [f"The valve 'Pinned models' names {name}, which no Ollama has. Correct it, or pull it" for name in missing]


async def _source_problems(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    by_key, problems = {server.key: server for server in servers}, []
    for key, source in valves.typed.sources.items():
        if not (server := by_key.get(key)):
            known = ", ".join(by_key) or "none"
            problems.append(f"The valve 'GPU sources' names {key}, which is not a connection. Those are: {known}")
        elif source.sensor == LOCAL and server.sampler and not await server.sampler.read():
            problems.append(
                f"The valve 'GPU sources' says local for {key}, but Open WebUI can read no GPU. "
                "Give it access to the GPU, or name an exporter"
            )
    return problems


def _unknown_preferences(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    known = [server.key for server in servers]
    return [
        f"The valve 'Preferred servers' names {key}, which is not a connection. Those are: {', '.join(known) or 'none'}"
        for key in valves.typed.unknown_preferences(known)
    ]


async def valve_problems(valves: AdminValves, servers: Sequence[Server]) -> list[str]:
    """All that is wrong with the valves, given the servers that Open WebUI is connected to."""
    unknown_servers = [*await _source_problems(valves, servers), *_unknown_preferences(valves, servers)]
    return [*valves.typed.problems, *unknown_servers, *await _missing_pins(valves, servers)]


def what_is_switched_off(valves: AdminValves) -> list[Problem]:
    switches = (
        (valves.observe_only, "The filter only observes", "Turn off Observe only"),
        (
            not valves.intercept_requests,
            "Titles, API clients, documents and images are not covered",
            "Turn on Intercept requests",
        ),
        (not valves.share_gpu, "Models do not make way for games and images", "Turn on Share the GPU"),
        (not valves.max_retries, "Failed replies are not retried", "Raise Retries"),
    )
    return [Problem(text, f"{remedy} in the function's valves.") for is_off, text, remedy in switches if is_off]
