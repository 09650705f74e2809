"""Remote cards, from the Prometheus exporters that people already run."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import httpx

from gpu_scaler.answers import AnswerError, read_body
from gpu_scaler.core.memory.cards import Card, SensorError, looks_integrated, without_carve_outs
from vram_estimator.units import MIB

MAX_PAGE_BYTES = 4 * MIB
_MAX_SERIES = 2000
# metric -> (figure, bytes per unit)
_METRICS = {
    "DCGM_FI_DEV_FB_FREE": ("free", MIB),
    "DCGM_FI_DEV_FB_USED": ("used", MIB),
    "DCGM_FI_DEV_FB_RESERVED": ("reserved", MIB),
    "nvidia_smi_memory_total_bytes": ("total", 1),
    "nvidia_smi_memory_used_bytes": ("used", 1),
    "nvidia_smi_memory_free_bytes": ("free", 1),
    "nvidia_smi_index": ("index", 1),
    "nvidia_smi_gpu_info": ("info", 1),
    "nvidia_smi_mig_mode_current": ("mig_mode", 1),
    "gpu_memory_total_MiB": ("total", MIB),
    "gpu_memory_used_MiB": ("used", MIB),
    "gpu_memory_free_MiB": ("free", MIB),
    "node_drm_card_info": ("info", 1),
    "node_drm_memory_gtt_size_bytes": ("gtt", 1),
    "node_drm_memory_vram_size_bytes": ("total", 1),
    "node_drm_memory_vram_used_bytes": ("used", 1),
}
# A line of Prometheus' text format. Open WebUI does not ship its client library, which could read one.
_LABEL = re.compile(r'\s*(\w++)\s*=\s*"((?:[^"\\]|\\.)*+)"\s*,?')
_SAMPLE = re.compile(
    rf"(?P<name>\w++)\s*+(?:\{{(?P<labels>(?:{_LABEL.pattern})*+)\s*\}})?\s*+(?P<value>\S++)(?:\s+\d+)?\s*"
)


class _Sample(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


async def fetch_page(http: httpx.AsyncClient, url: str) -> str:
    try:
        async with http.stream("GET", url) as response:
            if not response.is_success:
                raise SensorError(f"the exporter answered with status {response.status_code}")
            page = await read_body(response, MAX_PAGE_BYTES)
    except AnswerError as error:
        raise SensorError(f"the exporter's page {error}") from None
    except httpx.HTTPError as error:
        raise SensorError(f"the exporter cannot be reached ({type(error).__name__})") from error
    return page.decode(errors="replace")


def _sample_on(line: str) -> _Sample:
    if not (match := _SAMPLE.fullmatch(line)):
        raise ValueError("not a sample")
    labels = {name: re.sub(r"\\(.)", r"\1", text) for name, text in _LABEL.findall(match["labels"] or "")}
    return _Sample(match["name"], labels, float(match["value"]))


def _samples_on(page: str) -> list[_Sample]:
    # node_exporter's page has thousands of other lines.
    lines = [line for line in page.splitlines() if line.startswith(tuple(_METRICS))]
    if len(lines) > _MAX_SERIES:
        raise SensorError(f"the exporter's page has over {_MAX_SERIES} GPU series")
    try:
        samples = [_sample_on(line) for line in lines]
    except ValueError as error:
        raise SensorError("the exporter's page is malformed: it is not in Prometheus' text format") from error
    return [sample for sample in samples if sample.name in _METRICS]


def _card_of(sample: _Sample) -> str:
    card = next((sample.labels[name] for name in ("UUID", "uuid", "card", "gpu") if name in sample.labels), "0")
    return f"{card}/{instance}" if (instance := sample.labels.get("GPU_I_ID")) else card


def cards_on_page(page: str) -> list[Card]:
    figures: dict[str, dict[str, int]] = defaultdict(dict)
    labels: dict[str, dict[str, str]] = defaultdict(dict)
    for sample in _samples_on(page):
        if not (math.isfinite(sample.value) and 0 <= sample.value < 1 << 50):
            raise SensorError(f"the exporter's page is malformed: {sample.name} is {sample.value}")
        (figure, unit), card = _METRICS[sample.name], _card_of(sample)
        # Under Kubernetes, a shared card has a series for each pod, none larger than the card's own.
        figures[card][figure] = max(figures[card].get(figure, 0), int(sample.value * unit))
        labels[card] |= sample.labels

    if not any(map(_has_memory, figures.values())):
        raise SensorError(
            "the exporter's page has no GPU memory metrics of dcgm-exporter, nvidia_gpu_exporter, nvitop-exporter "
            "or node_exporter (which needs --collector.drm)"
        )
    cards = [found for name in figures if (found := _exported_card(name, figures[name], labels[name]))]
    split = {card.index.partition(":")[0] for card in cards if card.is_mig_instance}
    cards = [card for card in cards if card.index not in split]
    if any("card" in each for each in labels.values()):
        cards = without_carve_outs(cards)
    if not cards:
        raise SensorError("the exporter shows only integrated GPUs, or the sum of a card's MIG instances")
    return cards


def _has_memory(figures: dict[str, int]) -> bool:
    return len(figures.keys() & {"total", "used", "free"}) >= 2


def _index_of(name: str, figures: dict[str, int], labels: dict[str, str]) -> str:
    index = labels.get("gpu") or labels.get("index") or str(figures.get("index", name.removeprefix("card")))
    return f"{index}:{instance}" if (instance := labels.get("GPU_I_ID")) else index


def _exported_card(name: str, figures: dict[str, int], labels: dict[str, str]) -> Card | None:
    if not _has_memory(figures) or figures.get("mig_mode"):
        return None
    total = figures.get("total") or sum(figures.get(figure, 0) for figure in ("used", "free", "reserved"))
    # Only node_exporter has this label, and it reads only AMD's driver.
    is_amds = "card" in labels
    if not total or (is_amds and looks_integrated(total, figures.get("gtt", 0), labels.get("memory_vendor", ""))):
        return None
    free = figures["free"] if "free" in figures else total - figures["used"]
    model = labels.get("modelName") or labels.get("name") or labels.get("devicename") or "GPU"
    spills = labels.get("driver_model_current") == "WDDM"
    index, free = _index_of(name, figures, labels), min(total, max(0, free))
    return Card(name, index, model[:60], total, free, spills, hides_other_programs=spills or is_amds)
