"""The simulated card's ledger: one file per figure, each a byte count that the plugin reads afresh.

total    the card's size; without it NVML reports the card lost
other    what other programs hold
runtime  the driver's context, charged to a process on its first allocation
scratch  what must be free during computation; with less, the runner aborts
pace     for hollow models from Ollama 0.30 on: how many times faster than life they work, or 0 for at once
pid<N>   written by the plugin: what process N holds

Three more are for NVML alone: `instances` splits the card into that many for MIG, `refusal` is an error code, and
`game` is the id of a process that is listed as holding `other`.
"""

import threading
from pathlib import Path

MIB = 1 << 20
GIB = 1 << 30


class Card:
    def __init__(self, folder, total=2 * GIB, index=0):
        self.folder, self.prefix = folder, f"gpu{index}."
        folder.mkdir(parents=True, exist_ok=True)
        self.reset(total)

    def reset(self, total=2 * GIB):
        self.set(total=total, other=0, runtime=0, scratch=0, game=0, pace=0)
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

    def fill(self, leave=0):
        """Have another program take all but `leave` bytes of what is free."""
        self.set(other=self.get("total") - self.held - leave)
