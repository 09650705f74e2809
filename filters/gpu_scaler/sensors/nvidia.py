"""NVIDIA cards, through NVML."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PureWindowsPath

from gpu_scaler.addresses import is_on_windows
from gpu_scaler.core.memory.cards import Card, SensorError
from gpu_scaler.sensors.nvml import Nvml, NvmlCode, NvmlError, NvmlHandle
from gpu_scaler.sensors.ram import ram_as_a_card
from gpu_scaler.sensors.sensor import Names, Sensor

# The one driver model on Windows under which a card manages its own memory, as it does on Linux.
_TCC = 1


class NvidiaSensor(Sensor):
    def __init__(self, binding: type[Nvml] = Nvml) -> None:
        self._binding = binding
        self._nvml: Nvml | None = None

    def read(self) -> list[Card]:
        """No cards where there is no driver, which is usual in a container."""
        nvml = self._nvml = self._nvml or _started_nvml(self._binding)
        if not nvml:
            return []
        try:
            if count := nvml.device_count():
                return [card for index in range(count) for card in self._cards_at(nvml, index)]
            cause = "it lists no card"
        except NvmlError as error:
            cause = str(error)
        # A container can lose its cards after hours. Only a new start finds them again.
        self._nvml = None
        nvml.shut_down_fully()
        raise SensorError(f"NVML lost the GPU: {cause}")

    def programs(self, names: Names) -> dict[str, Counter[str]]:
        """An old driver lacks these calls. In a container it gives the host's processes, so it has to name them too."""
        found: dict[str, Counter[str]] = {}
        if not (nvml := self._nvml):
            return found
        with suppress(NvmlError, AttributeError):
            for index in range(nvml.device_count()):
                device = nvml.device(index)
                found[nvml.uuid(device)] = _programs_on(nvml, device, names)
        return found

    def close(self) -> None:
        nvml, self._nvml = self._nvml, None
        if nvml:
            nvml.shut_down()

    def _cards_at(self, nvml: Nvml, index: int) -> Iterator[Card]:
        """The card, or else the MIG instances that it is split into."""
        try:
            device = nvml.device(index)
            if (instances := nvml.mig_instances(device)) is None:
                yield from self._card(nvml, device, str(index))
            for number, instance in (instances or {}).items():
                yield from self._card(nvml, instance, f"{index}:{number}")
        except NvmlError as error:
            # A container may be kept from some cards.
            if error.code not in (NvmlCode.NOT_SUPPORTED, NvmlCode.NO_PERMISSION):
                raise

    def _card(self, nvml: Nvml, device: NvmlHandle, index: str) -> Iterator[Card]:
        try:
            total, free = nvml.total_and_free_bytes(device)
        except NvmlError as error:
            if error.code != NvmlCode.NOT_SUPPORTED:
                raise
            # Unified memory, as on a GB10, has no figure of its own.
            yield ram_as_a_card(nvml.uuid(device), index, nvml.name(device))
            return
        if total:
            spills = _spills(nvml, device)
            yield Card(nvml.uuid(device), index, nvml.name(device), total, free, spills, hides_other_programs=spills)


def _spills(nvml: Nvml, device: NvmlHandle) -> bool:
    try:
        return nvml.driver_model(device) != _TCC
    except (NvmlError, AttributeError):
        return is_on_windows()


def _programs_on(nvml: Nvml, device: NvmlHandle, names: Names) -> Counter[str]:
    held: Counter[str] = Counter()
    for pid, size_bytes in nvml.processes(device).items():
        with suppress(NvmlError):
            # Some programs put their arguments into their name, and those may hold anything.
            held[names.get(pid) or PureWindowsPath(nvml.process_path(pid).partition(" -")[0]).name] += size_bytes
    return held


def _started_nvml(binding: type[Nvml]) -> Nvml | None:
    try:
        nvml = binding()
        nvml.start()
    except OSError:
        return None
    except NvmlError as error:
        if error.code == NvmlCode.DRIVER_NOT_LOADED:
            return None
        raise SensorError(f"NVML does not start: {error}") from error
    return nvml
