"""The speeds that a running filter has learned. This takes an HTTP client, so `estimate` imports it late."""

from pydantic import BaseModel

from gpu_scaler.cli.login import admin_login
from gpu_scaler.cli.making_room import Orders
from gpu_scaler.cli.serving import LocalServe
from vram_estimator.speed import Speeds


class _TimedServer(BaseModel):
    url: str
    speeds: Speeds | None = None


class _TimedServers(BaseModel):
    servers: list[_TimedServer]


def learned_speeds(url: str | None) -> dict[str, Speeds | None]:
    """By Ollama's address. From Open WebUI, or else from a `serve` on this machine, if one is running."""
    if not url:
        serve = LocalServe.find()
        return {server.url: server.speeds for server in serve.report(0).servers} if serve else {}
    report = Orders(url, admin_login()).status(_TimedServers)
    return {server.url: server.speeds for server in report.servers}
