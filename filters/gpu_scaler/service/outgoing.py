"""What a placement changes in a request's payload."""

import time
from collections.abc import Mapping
from typing import Any

from gpu_scaler.core.context import next_rung
from gpu_scaler.core.ledger import Placement
from gpu_scaler.core.model import Description, layer_ceiling, runner_options
from gpu_scaler.core.observation import Observation, Request, Role
from gpu_scaler.core.stays import keep_alive_to_send
from gpu_scaler.ollama.wire import RequestBody


def _placed_options(given: Mapping[str, Any], placement: Placement, description: Description) -> dict[str, Any]:
    options, modelfile, own = dict(given), description.options, runner_options(given)
    if modelfile | own != placement.options:
        options = {name: value for name, value in given.items() if name not in own}
        options |= {name: value for name, value in placement.options.items() if modelfile.get(name) != value}
    if placement.held_batch:
        options["num_batch"] = placement.held_batch
    if placement.num_gpu is not None:
        options["num_gpu"] = placement.num_gpu
    elif description.ceiling is not None:
        # Only -1 overrules the Modelfile's count.
        options["num_gpu"] = -1
    elif layer_ceiling(given) is not None:
        del options["num_gpu"]
    return options


def rung_above(request: Request, placement: Placement, description: Description) -> int:
    """The context that the filter would grow to. 0 if it does not choose the context, or that is at its longest."""
    profile = description.profile
    return next_rung(placement.context, profile.trained_context) if request.rung and profile else 0


def placed_payload(
    payload: Mapping[str, Any],
    request: Request,
    placement: Placement,
    observation: Observation,
    usual_keep_alive: int | None,
) -> Mapping[str, Any]:
    """It is the same object if the placement changes nothing."""
    body, description = RequestBody.model_validate(payload), observation.model.description
    changes: dict[str, Any] = {}
    given = body.options or {}
    if (options := _placed_options(given, placement, description)) != given:
        changes["options"] = options
    asked = usual_keep_alive if body.keep_alive is None else body.keep_alive
    residents = observation.listings.get(request.server, ())
    keep_alive = keep_alive_to_send(asked, request.model, residents, request.valves.pins, time.time())
    if keep_alive != body.keep_alive:
        changes["keep_alive"] = keep_alive
    if request.role is Role.CHAT and "truncate" not in payload and rung_above(request, placement, description):
        # The guess at the prompt's length can be low. Ollama then says so instead of cutting the prompt.
        changes["truncate"] = False
    return {**payload, **changes} if changes else payload
