"""Telling which addresses are on this machine, or on one machine."""

import ipaddress
import platform
import socket
import sys
from urllib.parse import urlsplit

from gpu_scaler.core.settings.typed_values import LOCAL, Source

# Inside a container these name the machine that it runs on, whose cards it sees if it sees any.
_OWN_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


def is_on_windows() -> bool:
    """WSL and Docker Desktop count, since their cards are still those of Windows."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def is_this_machine(server: str) -> bool:
    host = urlsplit(server).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (*_OWN_NAMES, socket.gethostname().lower())
    if address.is_loopback:
        return True
    # Only an address of this machine can be bound. No packet is sent.
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def are_on_one_machine(one: str, other: str) -> bool:
    return urlsplit(one).hostname == urlsplit(other).hostname or (is_this_machine(one) and is_this_machine(other))


def source_for(server: str, sources: dict[str, Source]) -> Source:
    """The one that the valve names, or else this machine's sensors for a server that is on it."""
    return sources.get(server) or Source(LOCAL if is_this_machine(server) else "")
