"""The limits on a placement, and the one place where a proposal becomes a decision."""

from dataclasses import replace
from functools import cached_property

from gpu_scaler.core.cards import Memory
from gpu_scaler.core.decision import Action, Decision
from gpu_scaler.core.sizing import Sizing
from gpu_scaler.core.state import Cause
from gpu_scaler.policy.facts import Facts
from gpu_scaler.policy.proposal import Method, Proposal
from gpu_scaler.policy.room import Room

# A retry goes by its own failure, and not by the lessons of earlier ones.
_RETRY_CAUSES = (Cause.FAILURE, Cause.LIFTED)


class Limits:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        sizing, total_layers = facts.sizing, facts.total_layers
        self.allowed_layers = total_layers if facts.ceiling is None else min(facts.ceiling, total_layers)
        self._offloads_experts = bool(sizing and sizing.scheduler.offloads_experts)
        self.ceiling_binds_experts = self._offloads_experts and self.allowed_layers < total_layers
        self.beside_pins = any(neighbour.pinned for neighbour in facts.neighbours)
        # What Ollama may free by itself for a load. It would evict a pin too, so beside one it is given no cause.
        self.evictable_bytes = 0 if self.beside_pins else sum(other.least_bytes for other in facts.neighbours)

    def _room_in(self, sizing: Sizing, memory: Memory) -> Room:
        facts = self._facts
        return Room(
            sizing=sizing,
            memory=replace(memory, claimed_bytes=facts.unmet_claim_bytes),
            valves=facts.valves,
            allowed_layers=self.allowed_layers,
            lessons=facts.lessons,
            spares_others=self.beside_pins,
            ceiling_binds_experts=self.ceiling_binds_experts,
        )

    @cached_property
    def room(self) -> Room | None:
        """By the sensor's reading."""
        sizing, memory = self._facts.sizing, self._facts.memory
        return self._room_in(sizing, memory) if sizing and memory else None

    @cached_property
    def lasting_room(self) -> Room | None:
        """The least that there was during the wait before a raise."""
        sizing, memory = self._facts.sizing, self._facts.lasting_memory
        return self._room_in(sizing, memory) if sizing and memory else None

    @cached_property
    def assumed_room(self) -> Room | None:
        """By the size that the admin gave. A lesson is about free memory, which that does not tell."""
        sizing, memory = self._facts.sizing, self._facts.assumed_memory
        return replace(self._room_in(sizing, memory), lessons=(), spares_others=False) if sizing and memory else None

    @cached_property
    def pins_can_return(self) -> bool:
        """Ollama offloads experts only after evicting every other model. Small pins fit into its reserve afterwards."""
        sizing = self._facts.sizing
        if not (sizing and self._offloads_experts and self.beside_pins):
            return False
        pinned_bytes = sum(other.most_bytes for other in self._facts.neighbours if other.pinned)
        return pinned_bytes <= sizing.scheduler.reserve_bytes

    @cached_property
    def prefers_own_fit(self) -> bool:
        """Whether Ollama's own fit beats any count, and no pin or ceiling rules it out."""
        sizing = self._facts.sizing
        is_better = bool(sizing and sizing.scheduler.fits_itself_better) or self._facts.has_untried_card
        spares_pins = not self.beside_pins or self.pins_can_return
        return is_better and spares_pins and not self.ceiling_binds_experts

    def are_too_few(self, layers: int) -> bool:
        """For the admin's least share on the GPU. A user's own low count is their choice."""
        facts = self._facts
        return layers < self.allowed_layers and 100 * layers < facts.valves.min_gpu_percent * facts.total_layers

    def apply(self, proposal: Proposal) -> Decision:
        """Every decision is made here, for first attempts and retries alike."""
        action, layers, num_gpu = self._how(proposal)
        reason = proposal.reason
        if self._is_held_to_least_share(proposal) and self.are_too_few(layers):
            action, num_gpu = Action.REFUSE, None
            reason = (
                f"The GPU is busy: only {layers} of this model's {self._facts.total_layers} layers fit on it, and the "
                f"admin asks for at least {self._facts.valves.min_gpu_percent:g}%. "
                "Try again later, or choose a smaller model."
            )
        return Decision(
            action,
            layers,
            num_gpu,
            proposal.cause,
            reason,
            proposal.model,
            proposal.teaches,
            proposal.defers_raise,
            proposal.is_makeshift,
        )

    def _is_held_to_least_share(self, proposal: Proposal) -> bool:
        if self._facts.failed:
            return proposal.cause is Cause.FAILURE and proposal.method in (Method.COUNT, Method.PROBE)
        takes_the_small_way = proposal.is_makeshift and self._facts.is_small_job
        return proposal.method is not Method.EVICT and not takes_the_small_way

    def _how(self, proposal: Proposal) -> tuple[Action, int, int | None]:
        """The action, the layers that will be on the GPU, and the num_gpu to send."""
        loaded, failed = self._facts.loaded, self._facts.failed
        match proposal.method:
            case Method.KEEP if loaded:
                return Action.KEEP, loaded.layers, loaded.num_gpu
            case Method.REPEAT if failed:
                return Action.LOAD, failed.placement.layers, failed.placement.num_gpu
            case Method.AS_ASKED:
                return Action.LOAD, self.allowed_layers, self._facts.ceiling
            case Method.OWN_FIT:
                return self._own_fit(proposal)
            case Method.COUNT:
                return self._count(proposal)
            case Method.PROBE:
                return self._probe(proposal)
            case Method.EVICT:
                return Action.EVICT, 0, None
        return Action.GIVE_UP, 0, None

    def _own_fit(self, proposal: Proposal) -> tuple[Action, int, int | None]:
        if self.ceiling_binds_experts or proposal.layers > self.allowed_layers:
            return self._count(proposal)
        # After a crash, Ollama still counts the dead model as loaded.
        is_listed = self._facts.loaded or self._facts.failed
        return Action.REFIT if is_listed else Action.LOAD, proposal.layers, None

    def _count(self, proposal: Proposal) -> tuple[Action, int, int | None]:
        if not (room := proposal.room):
            # With no reading, only what Ollama has just placed by itself is known to be safe.
            return self._probe(proposal)
        cap = self.allowed_layers if proposal.cause in _RETRY_CAUSES else room.cap
        layers = room.lowered_to_safe(min(proposal.layers, cap))
        # A program that has filled the card may be waiting to take what the model lets go of.
        could_hang = layers > 0 and self._facts.loaded and room.memory.is_full and not room.sizing.engine.fits_itself
        return Action.REFIT if could_hang else Action.LOAD, layers, layers

    def _probe(self, proposal: Proposal) -> tuple[Action, int, int | None]:
        layers = min(proposal.layers, self.allowed_layers)
        if layers <= 0:
            return Action.LOAD, 0, 0
        # With no header, there is no telling how many layers Ollama placed.
        return Action.PROBE if self._facts.sizing else Action.REFIT, layers, None
