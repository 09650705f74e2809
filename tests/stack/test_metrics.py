"""Metrics, from Open WebUI's own exporter to an OTLP receiver."""

import json
import subprocess

from aiohttp import web

from rig import install
from rig.card import GIB, MIB, Card
from rig.page import Page
from rig.process import wait_for
from rig.scripted import MODEL, Fault, ScriptedOllama, ThreadedServer
from rig.webui import OpenWebUI

# Run by Open WebUI's Python, which has OpenTelemetry's message types.
DECODE = """
import sys
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
print(MessageToJson(ExportMetricsServiceRequest.FromString(sys.stdin.buffer.read())))
"""


class Receiver(ThreadedServer):
    def __init__(self):
        super().__init__(web.Application())
        self.exports = []
        self.app.router.add_post("/v1/metrics", self._take)

    async def _take(self, request):
        self.exports.append(await request.read())
        return web.Response(content_type="application/x-protobuf")


def points_in(export):
    """(name, attributes, value or count) of the filter's metrics."""
    decoded = json.loads(subprocess.check_output([install.open_webui(), "-c", DECODE], input=export, env={}))
    scopes = (scope for resource in decoded["resourceMetrics"] for scope in resource["scopeMetrics"])
    for metric in (metric for scope in scopes if scope["scope"]["name"] == "gpu_scaler" for metric in scope["metrics"]):
        for point in next(metric[kind] for kind in ("sum", "gauge", "histogram") if kind in metric)["dataPoints"]:
            attributes = {each["key"]: next(iter(each["value"].values())) for each in point["attributes"]}
            yield metric["name"], attributes, int(point.get("asInt") or point.get("count") or 0)


def test_the_metrics_reach_a_receiver(webui_server, tmp_path):
    card = Card(tmp_path / "card", 4 * GIB)
    card.set(other=500 * MIB)
    with Receiver() as receiver, ScriptedOllama(card) as scripted:
        settings = {
            "ENABLE_OTEL": "true",
            "ENABLE_OTEL_METRICS": "true",
            "OTEL_METRICS_OTLP_SPAN_EXPORTER": "http",
            "OTEL_METRICS_EXPORTER_OTLP_ENDPOINT": f"{receiver.url}/v1/metrics",
            "OTEL_METRICS_EXPORT_INTERVAL_MILLIS": 500,
            "PYTHONPATH": install.telemetry_packages(),
        }
        with OpenWebUI(tmp_path, scripted.url, card, **settings) as webui:
            webui.prepare(scripted.url)
            with Page(webui) as page:
                scripted.token_seconds, scripted.faults = 0.1, [Fault(tokens=3)]
                assert page.chat(MODEL).ask("count 1000 1010").whole and page.chat(MODEL).ask("Secret words").whole
            receiver.exports.clear()
            export = wait_for(lambda: next((each for each in receiver.exports if b"gpu_scaler.memory" in each), None))
    points = list(points_in(export))

    def by(name, attribute):
        return {about[attribute]: value for metric, about, value in points if metric == f"gpu_scaler.{name}"}

    assert sum(by("loads", "cause").values()) == 2 and by("layers", "model") == {MODEL: 17}
    assert by("retries", "failure") == {"gpu_memory": 1} and by("replies_saved", "model") == {MODEL: 1}
    assert by("wait", "for_a_load") == {True: 1, False: 1}
    memory = by("memory", "holder")
    assert sum(memory.values()) == 4 * GIB and abs(memory["other"] - 500 * MIB) <= 64 * MIB and b"Secret" not in export
