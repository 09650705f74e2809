"""What a direct client is told beside its answer. Each header is a dictionary in the form of RFC 8941."""

from urllib.parse import quote

from gpu_scaler.core.state.ledger import Placement
from gpu_scaler.core.steps.records import Cut

PLACEMENT, CUT = "X-GPU-Scaler-Placement", "X-GPU-Scaler-Cut"
_MOST_CHARACTERS = 300


def _text(words: str) -> str:
    """A game's name may hold anything."""
    return '"' + quote(words[:_MOST_CHARACTERS], safe=" ,.:;()/'", errors="replace") + '"'


def placement_header(placement: Placement, has_loaded: bool) -> str:
    layers = placement.layers_without_experts or placement.layers
    fields = [f"layers={layers}", f"total-layers={placement.total_layers}"] if placement.is_sized else []
    fields += [f"context={placement.context}", f"loaded=?{int(has_loaded)}"]
    fields += ["experts-in-ram=?1"] if placement.layers_without_experts else []
    if (placement.is_partial or has_loaded) and (reason := placement.reason or placement.slow_because):
        fields.append(f"reason={_text(reason)}")
    return ", ".join(fields)


def cut_header(cut: Cut) -> str:
    tokens = [f"{'tokens' if cut.is_counted else 'guessed-tokens'}={cut.tokens}"] if cut.tokens else []
    return ", ".join([*tokens, f"context={cut.context}", f"remedy={_text(cut.remedy)}"])
