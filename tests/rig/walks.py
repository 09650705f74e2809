"""Seeded walks through a World, written down as one line for each message."""

import random
from pathlib import Path

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.model import Resident
from gpu_scaler.core.state.observation import Role
from rig.card import GIB, MIB
from rig.world import World

RECORD = Path(__file__).parents[1] / "data/decisions.txt"
RECORDED_WALKS = 120
_MESSAGES = 14
_VERSIONS = ("0.24.0", "0.32.15")
_CARDS_GIB = {
    "llama-1b": (2, 4),
    "llama-8b": (6, 8, 12),
    "qwen3-14b": (8, 12),
    "gemma3-12b": (8, 12),
    "gemma3-4b-vision": (4, 8),
    "gpt-oss-20b": (8, 16),
    "qwen3-30b-a3b": (12, 24),
}
_VALVES = (
    {"tolerance": 0},
    {"scaling_start": 60},
    {"max_retries": 1},
    {"max_retries": 2},
    {"min_gpu_percent": 40},
    {"unload_idle_models": False},
    {"pinned_models": "pin"},
    {"pinned_models": "pin"},
    {"cooldown_seconds": 10},
    {"scaling_step": 1},
)
_KINDS = (
    FailureKind.GPU_MEMORY,
    FailureKind.GPU_MEMORY,
    FailureKind.RUNNER_CRASH,
    FailureKind.RUNNER_CRASH,
    FailureKind.SYSTEM_MEMORY,
)


class Walk:
    def __init__(self, seed):
        self._rng = rng = random.Random(f"walk {seed}")
        shape, version = rng.choice(list(_CARDS_GIB)), _VERSIONS[seed % 2]
        gib = rng.choice(_CARDS_GIB[shape])
        valves = {name: value for valve in rng.sample(_VALVES, rng.randint(0, 2)) for name, value in valve.items()}
        self._has_sensor = rng.random() < 0.7
        valves |= {"vram_size": f"{gib}GB"} if not self._has_sensor and rng.random() < 0.4 else {}
        self.world = world = World(shape, gib * GIB, version, **valves)
        world.excess, world.slots = rng.choice([(0, 1), (0, 1), (0.06, 1), (-0.05, 1), (0, 2)])
        world.spills = rng.random() < 0.1
        self._ceilings = rng.choice([[None], [None], [None, None, 10, 99, 0], [10], [99]])
        self._grows_context = rng.random() < 0.15
        self._lessons = {}
        sensor = "a sensor" if self._has_sensor else "no sensor"
        truth = f"{world.excess:+.0%}, {world.slots} slots"
        self.lines = [f"walk {seed}: {shape} on {gib} GiB, {version}, {sensor}, {truth}, {valves}"]

    def _change_the_card(self):
        world, rng = self.world, self._rng
        happening, share, size = rng.random(), rng.random(), rng.choice([300, 700, 2000]) * MIB
        if happening < 0.15:
            world.fill(leave=int(share * min(world.free, 300 * MIB)))
        elif happening < 0.3:
            world.other += int(share * world.free)
        elif happening < 0.55:
            world.other = 0
        elif happening < 0.62:
            world.layers = None
        elif happening < 0.75 and size < world.free:
            name = ("idle:latest", "pin:latest")[share < 0.5]
            if all(row.name != name for row in world.neighbours):
                world.neighbours = [*world.neighbours, Resident(name, "", size, size)]
        world.sighted, world.listed = rng.random() > 0.04 and self._has_sensor, rng.random() > 0.03
        world.wait(rng.choice([1, 30, 130, 600]))

    def _next_request(self):
        rng, conversation = self._rng, self._rng.choice("ab")
        ask = {"conversation": conversation, "lesson": self._lessons.get(conversation)}
        ask |= {"ceiling": rng.choice(self._ceilings), "role": rng.choice([Role.CHAT] * 9 + list(Role))}
        if self._grows_context:
            return ask | {"options": {}, "rung": rng.choice([4096, 4096, 8192, 16384])}
        return ask | {"options": {"num_ctx": rng.choice([8192] * 15 + [16384])}}

    def _message(self):
        """What was decided for each attempt."""
        world, rng, ask = self.world, self._rng, self._next_request()
        faults = [rng.choice(_KINDS) for _ in range(rng.choice([0] * 12 + [1, 1, 2, 4]))]
        step, retry = world.admit(**ask), 0
        while step and step.placement:
            yield _describe(step.decision)
            if not (placement := world.send(step, **ask)):
                break
            if world.layers and world.spare < 0:
                faults.insert(0, FailureKind.GPU_MEMORY)
            if not faults:
                lesson = world.answer(placement, has_failed=retry > 0, **ask)
                self._lessons[ask["conversation"]] = lesson or ask["lesson"]
                yield f"= {world.layers}" + (" and a lesson" if lesson else "")
                return
            yield f"! {faults[0]}"
            if rng.random() < 0.3 and faults[0] is not FailureKind.SYSTEM_MEMORY:
                # Another program is the cause.
                world.fill()
            step, retry = world.fail(placement, faults.pop(0), retry, **ask), retry + 1
        yield "refused" if step else "given up"
        world.give_up(**ask)

    def run(self):
        for _ in range(_MESSAGES):
            self._change_the_card()
            before, words = {row.name for row in self.world.neighbours}, []
            try:
                words.extend(self._message())
            except AssertionError as error:
                # Without a sensor, a user's own count can do that.
                words.append(str(error).splitlines()[0])
                self.world.give_up()
            gone = sorted(before - {row.name for row in self.world.neighbours})
            self.lines.append("  " + "; ".join([*words, *(f"{name} left" for name in gone)]))
        return self.lines


def _describe(decision):
    if decision.action.name == "KEEP":
        return "keep"
    count = "" if decision.num_gpu is None else f" as {decision.num_gpu}"
    reason = f" ({decision.reason})" if decision.reason else ""
    return f"{decision.action.name.lower()} {decision.layers}{count} for {decision.cause}{reason}"


def recorded_walks():
    return [walk.splitlines() for walk in RECORD.read_text().split("\n\n")]


if __name__ == "__main__":
    RECORD.write_text("\n\n".join("\n".join(Walk(seed).run()) for seed in range(RECORDED_WALKS)) + "\n")
