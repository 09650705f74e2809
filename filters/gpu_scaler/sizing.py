"""The estimator as the policy uses it: with the driver's context added, and Ollama's limits obeyed."""

from collections.abc import Sequence

from gpu_scaler.memory import Memory
from vram_estimator.pricing import Pricing
from vram_estimator.scheduler import Scheduler
from vram_estimator.units import MIB

# Until a load has been measured. CUDA's context takes 300 to 450 MiB.
DRIVER_CONTEXT_BYTES = 400 * MIB


class Sizing:
    def __init__(self, pricing: Pricing, overhead_bytes: int | None = None) -> None:
        self.pricing, self.scheduler = pricing, Scheduler(pricing)
        self.measured = overhead_bytes is not None
        self.overhead_bytes = DRIVER_CONTEXT_BYTES if overhead_bytes is None else overhead_bytes
        self.total_layers, self.context = pricing.total_layers, pricing.run.context

    @property
    def doubtful_bytes(self) -> int:
        """A measurement beyond any driver's context may have caught another program growing."""
        return max(0, self.overhead_bytes - self.measured * 450 * MIB)

    def need_bytes(self, layers: int, room_bytes: Sequence[int] = ()) -> tuple[int, ...]:
        shares = self.pricing.estimate(layers, room_bytes).cards
        return tuple(max(0, share.gpu_bytes + self.overhead_bytes) if share.gpu_bytes else 0 for share in shares)

    def fits(self, layers: int, memory: Memory, percent: float, hopeful: bool = False) -> bool:
        """`hopeful` gives the benefit of the doubt about an overhead that was never measured."""
        slack = self.overhead_bytes if hopeful and not self.measured else 0
        needs = self.need_bytes(layers, memory.room_bytes)
        return all(need - slack <= budget for need, budget in zip(needs, memory.budget_bytes(percent), strict=True))

    def safe(self, layers: int, memory: Memory, beside_pins: bool = False) -> bool:
        """Whether asking for this count neither hangs Ollama nor makes it evict a pinned model."""
        room = memory.sure_room_bytes
        return not layers or (self.scheduler.spares_others if beside_pins else self.scheduler.obeys)(layers, room)

    def most(self, memory: Memory, percent: float, cap: int, beside_pins: bool = False) -> int:
        budgets = [max(0, budget - self.overhead_bytes) for budget in memory.budget_bytes(percent)]
        layers = max(0, min(cap, self.pricing.fit(budgets, memory.room_bytes, steady=False).layers))
        return next(n for n in range(layers, -1, -1) if self.safe(n, memory, beside_pins))

    def most_within(self, size_bytes: int) -> int:
        return self.pricing.fit([max(0, size_bytes - self.overhead_bytes)], steady=False).layers
