"""Bringing back a model that has had to leave or to make do, so that its next message finds it ready."""

from collections.abc import Iterable

from gpu_scaler.core.memory.model import DRIVER_CONTEXT_BYTES, Resident, RunnerOptions
from gpu_scaler.core.memory.series import (
    CALM_RANGE_BYTES,
    LATELY_SECONDS,
    STARTING_BYTES_PER_SECOND,
    STEADY_SECONDS,
    WAVER_BYTES,
    growth_in,
)
from gpu_scaler.core.state.holds import OF_A_PROGRAM, OF_A_REQUEST, add_hold, holds_of
from gpu_scaler.core.state.keep_alive import FOR_EVER
from gpu_scaler.core.state.ledger import Hold, HoldKind
from gpu_scaler.core.state.observation import Occupant
from gpu_scaler.core.state.view import MachineView, ModelView
from vram_estimator.units import GIB

# A model with less than this left of its stay is not worth loading again, and none is waited for longer than that.
_LEAST_STAY_SECONDS, _LONGEST_ABSENCE_SECONDS = 10, 86400
# A request that is waiting asks again within this time.
_ASKING_SECONDS = 0.7


def return_owner(server: str, model: str) -> str:
    return f"return {server} {model}"


def owe_a_return(view: MachineView, model: Occupant, row: Resident, is_away: bool) -> None:
    """Its hold has a size while it is away. `left_bytes` is what other programs left when it was loaded, or before."""
    owner, placement = return_owner(model.tenant, model.model), view.placement_of(model)
    seen_bytes = view.most_left_lately(LATELY_SECONDS) if is_away else sum(view.left_bytes())
    hold = Hold(
        kind=HoldKind.RETURN,
        since=view.now,
        until=max(row.expires_at, view.ledger.holds[owner].until if is_away and owner in view.ledger.holds else 0),
        size_bytes=model.most_bytes if is_away else 0,
        left_bytes=sum(placement.left_bytes) if placement else seen_bytes,
        place=model.tenant,
        model=model.model,
        context=0 if placement else row.context,
    )
    add_hold(view.ledger, owner, hold)


def owe_long_stays_a_return(view: MachineView, pushed_out: Iterable[Occupant]) -> None:
    """Somebody asked for these to be kept for longer than usual, as a voice assistant does. Pins come back anyway."""
    for model in pushed_out if view.valves.share_gpu else ():
        usual_seconds = view.ledger.servers[model.tenant].usual_keep_seconds if model.row else FOR_EVER
        is_kept_longer = model.row and model.row.expires_at > view.now + usual_seconds + _LEAST_STAY_SECONDS
        if model.row and is_kept_longer and usual_seconds != FOR_EVER and not model.is_pinned:
            owe_a_return(view, model, model.row, is_away=True)


def follow_returns(view: MachineView) -> None:
    """A model that is whole is owed nothing, and nor is one that somebody else has unloaded."""
    holds, listed = view.ledger.holds, set()
    for model in view.models():
        listed.add(owner := return_owner(model.tenant, model.model))
        row, hold = model.row, holds.get(owner)
        if not row or model.is_busy or row.expires_at <= view.now:
            continue
        missing_bytes, placement = row.size_bytes - row.vram_bytes, view.placement_of(model)
        # Nobody sends the filter a message for another client's model, so only the watcher can raise that.
        was_squeezed = not placement and not model.is_pinned and view.free_bytes < missing_bytes + GIB
        was_squeezed &= view.others_bytes > CALM_RANGE_BYTES
        if not missing_bytes:
            holds.pop(owner, None)
        elif hold and not hold.size_bytes and (placement.made_at <= hold.since if placement else hold.context):
            hold.until = row.expires_at
        elif hold or was_squeezed:
            owe_a_return(view, model, row, is_away=False)
    # A model is not listed while a request loads it anew.
    at_rest = view.observation.listings.keys() - {hold.place for hold in holds_of(view.ledger, *OF_A_REQUEST).values()}
    for owner, hold in holds_of(view.ledger, HoldKind.RETURN).items():
        has_gone = owner not in listed and hold.place in at_rest
        if has_gone and (not hold.size_bytes or view.now - hold.since > _LONGEST_ABSENCE_SECONDS):
            del holds[owner]


def _has_just_been_vacated(view: MachineView) -> bool:
    """What took the memory is known to have ended, and nothing has been tried since."""
    ledger, since = view.ledger, view.now - view.valves.cooldown_seconds
    is_in_a_session = any(tenant.has_its_own_users and tenant.used_at > since for tenant in ledger.tenants.values())
    return ledger.handed_over_at <= ledger.vacated_at > since and not is_in_a_session


def due_back(view: MachineView) -> Hold | None:
    """Of the models whose memory is free for good, the largest. The last used may only write titles."""
    ledger, is_vacated = view.ledger, _has_just_been_vacated(view)
    owed = [hold for hold in holds_of(ledger, HoldKind.RETURN).values() if hold.until > view.now + _LEAST_STAY_SECONDS]
    if not owed or holds_of(ledger, HoldKind.GROWTH, *OF_A_PROGRAM, *OF_A_REQUEST):
        return None
    since = view.now if is_vacated else view.now - view.valves.cooldown_seconds
    paces = (growth_in(series, view.now).bytes_per_second for series in ledger.series.values())
    if any(pace > STARTING_BYTES_PER_SECOND for pace in paces) or not (free_bytes := view.free_through(since)):
        return None
    # A load hides any growth, so the next one waits until that could be seen again. A waiting request has no hold.
    asked_at = [state.used_at for server in ledger.servers.values() for state in server.models.values()]
    busy_at = max([0, *asked_at, *(model.used_at for model in view.models())])
    has_cooled_down = is_vacated or ledger.handed_over_at <= min(since, view.now - STEADY_SECONDS)
    if not has_cooled_down or busy_at > view.now - (_ASKING_SECONDS if is_vacated else STEADY_SECONDS):
        return None
    # A generator that has drawn for a chat lets go when it is asked to.
    idle = (
        each
        for key, each in ledger.tenants.items()
        if is_vacated and key.endswith(" ") and each.used_at > ledger.sent_away_at
    )
    spare_bytes = sum(free_bytes) + min(view.others_bytes, sum(generator.kept_bytes for generator in idle))
    if not (due := [hold for hold in owed if _is_due(view, hold, spare_bytes)]):
        return None
    # If it fails to come back, the next try is a cool-down later.
    ledger.handed_over_at = view.now
    sizes = {(model.tenant, model.model): model.row.size_bytes for model in view.models() if model.row}
    return max(due, key=lambda hold: hold.size_bytes or sizes.get((hold.place, hold.model), 0))


def _is_due(view: MachineView, hold: Hold, free_bytes: int) -> bool:
    given_back_bytes = sum(view.left_bytes()) - (view.free_bytes - free_bytes) - hold.left_bytes
    itself = next((each for each in view.models() if (each.tenant, each.model) == (hold.place, hold.model)), None)
    others = [model for model in view.models() if model.most_bytes and model != itself]
    if hold.place not in view.observation.listings:
        return False
    if itself:
        placement = view.placement_of(itself)
        has_made_do = placement is not None and placement.is_lowered and view.has_been_vacated_since(placement)
        return not (others or hold.size_bytes) and (has_made_do or given_back_bytes > CALM_RANGE_BYTES)
    # It must take nothing from a model that somebody has turned to since.
    if any(model.used_at > hold.since and not model.is_pinned for model in view.models()):
        return False
    has_its_room = given_back_bytes >= -WAVER_BYTES and free_bytes >= hold.size_bytes - DRIVER_CONTEXT_BYTES
    return has_its_room or (not others and free_bytes >= hold.size_bytes + GIB)


def options_to_return_with(view: ModelView, hold: Hold) -> RunnerOptions:
    placement = view.state.placement
    if hold.context or not placement:
        return {"num_ctx": hold.context} if hold.context and not view.observation.model.embeds else {}
    return placement.options | ({} if placement.ceiling is None else {"num_gpu": placement.ceiling})
