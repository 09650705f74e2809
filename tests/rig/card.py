"""The simulated card's ledger: one file per figure, each a byte count that the plugin reads afresh.

total    the card's size; without it NVML reports the card lost
other    what other programs hold
runtime  the driver's context, charged to a process on its first allocation
scratch  what must be free during computation; with less, the runner aborts
pace     for hollow models from Ollama 0.30 on: how many times faster than life they work, or 0 for at once
windows  1 for a card as Windows runs it: nothing fails, what is over the brim slows the paced card, llama-server sees
         only its own memory, and NVML stops at full and gives no process's share
pid<N>   written by the plugin: what process N holds

Four more are for the sensors alone: `instances` splits the card into that many for MIG, `refusal` is an error code of
NVML's and `denial` one of Windows' counters, and `game` is the id of a process that is listed as holding `other`.
"""

import threading
import time
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30


class Card:
    def __init__(self, folder, total=2 * GIB, index=0):
        self.folder, self.prefix = folder, f"gpu{index}."
        folder.mkdir(parents=True, exist_ok=True)
        self.reset(total)

    def reset(self, total=2 * GIB):
        self.set(total=total, other=0, runtime=0, scratch=0, game=0, pace=0, windows=0)
        # In a long run, a dead holder's number is given to another process.
        for file in self.folder.glob(self.prefix + "pid*"):
            if not Path("/proc", file.suffix.removeprefix(".pid")).exists():
                file.unlink(missing_ok=True)

    def set(self, **figures):
        for name, size in figures.items():
            draft = self.folder / f"draft-{threading.get_ident()}"
            draft.write_text(str(int(size)))
            draft.replace(self.folder / (self.prefix + name))

    def get(self, name):
        return int((self.folder / (self.prefix + name)).read_text())

    def holders(self):
        pids = [int(file.suffix.removeprefix(".pid")) for file in self.folder.glob(self.prefix + "pid*")]
        return {pid: size for pid in pids if Path(f"/proc/{pid}").exists() and (size := self.get(f"pid{pid}"))}

    @property
    def held(self):
        return sum(self.holders().values())

    @property
    def used(self):
        return min(self.get("total"), self.get("other") + self.held)

    @property
    def spilled(self):
        return max(0, self.get("other") + self.held - self.get("total"))

    def fill(self, leave=0):
        """Have another program take all but `leave` bytes of what is free."""
        self.set(other=self.get("total") - self.held - leave)


class SpillMeter:
    """While it is entered, it records how much is over the brim, and for how long."""

    def __init__(self, card):
        self.card, self.seconds, self.most_bytes = card, 0, 0
        self._has_ended, self._thread = threading.Event(), threading.Thread(target=self._record)

    def _record(self):
        at = time.monotonic()
        while not self._has_ended.wait(0.05):
            earlier, at, spilled = at, time.monotonic(), self.card.spilled
            self.seconds += at - earlier if spilled else 0
            self.most_bytes = max(self.most_bytes, spilled)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._has_ended.set()
        self._thread.join()
