"""Why a plan was taken, and what else was weighed. The reason is the constraint that struck out changing nothing."""

from gpu_scaler.core.errors import FailureKind
from gpu_scaler.core.memory.series import CALM_RANGE_BYTES
from gpu_scaler.core.planner.choice import Choice
from gpu_scaler.core.planner.constraints import HANG, LEAST_SHARE, MEMORY_LIMIT
from gpu_scaler.core.planner.situation import Plan, Setback, Situation, Way
from gpu_scaler.core.state.holds import why_and_until_when
from gpu_scaler.core.state.ledger import UNSIZED_LAYERS, Cause, Placement, WeighedPlan, Weighing
from vram_estimator.units import format_size

FREE_AGAIN, NO_FASTER = "GPU memory is free again", "Fewer layers were no faster"
_WHAT_HAPPENED = {
    FailureKind.GPU_MEMORY: "The GPU ran out of memory",
    FailureKind.RUNNER_CRASH: "The model crashed",
    FailureKind.SYSTEM_MEMORY: "There is too little system memory to keep to the GPU limit",
}
_MOST_SHOWN = 6


def layers_in_words(layers: int, total_layers: int, layers_without_experts: int = 0) -> str:
    if layers_without_experts:
        return f"{layers_in_words(layers_without_experts, total_layers)}, with experts in RAM"
    if not layers:
        return "running on the CPU"
    if total_layers == UNSIZED_LAYERS:
        return "letting Ollama fit the model again"
    return f"running {'all' if layers >= total_layers else f'{layers} of'} {total_layers} layers on the GPU"


def held_by_others(situation: Situation) -> str:
    """Empty if they hold no more than a desktop does."""
    size_bytes = situation.others_bytes
    return f"Other programs hold {format_size(size_bytes)} of the GPU" if size_bytes > CALM_RANGE_BYTES else ""


def cause_and_reason(choice: Choice, plan: Plan) -> tuple[Cause, str]:
    """The reason is empty for a load that is not worth a word."""
    situation, objection = choice.situation, choice.unchanged.objection
    kept, is_as_asked = (
        situation.kept,
        situation.is_as_asked(plan) or plan.num_gpu == situation.total_layers == plan.layers,
    )
    plain = Cause.USER if plan.num_gpu == situation.ceiling is not None else Cause.OLLAMA
    if situation.setback:
        return _after_a_failure(situation, situation.setback, plan)
    if kept and plan.layers > kept.layers and plan.options == situation.options and not situation.stepping_down_from:
        return Cause.RAISE, _for_a_raise(situation, kept)
    is_forced = objection is not None and bool(situation.stepping_down_from or situation.waiting_for)
    if plan.sizing and plan.sizing.context < situation.view.asked_context and plan.options != situation.options:
        hindrance = objection.in_words(situation) if objection and is_forced else held_by_others(situation)
        lead = f"{hindrance}, so the" if hindrance else "The"
        cause = objection.cause if objection and (situation.stepping_down_from or not is_as_asked) else plain
        return cause, f"{lead} context is {plan.sizing.context} until a chat needs more"
    if plan.sizing and situation.is_grown(plan) and plan.options != situation.options and is_as_asked and not is_forced:
        return plain, f"The context is now {plan.sizing.context}, to hold a long prompt"
    if objection and situation.stepping_down_from:
        return objection.cause, objection.in_words(situation)
    if objection in (MEMORY_LIMIT, HANG) and situation.ceiling is not None and plan.layers < situation.allowed_layers:
        overruled = f"The GPU has no room for num_gpu {situation.ceiling}"
        return (Cause.PRESSURE, overruled) if plan.way is Way.COUNT else (Cause.OLLAMA, overruled)
    if is_as_asked:
        return plain, ""
    if objection:
        return objection.cause, objection.in_words(situation)
    if plan.layers > choice.unchanged.plan.layers:
        return Cause.RAISE, f"More layers fit than the {choice.unchanged.plan.layers} that Ollama would place"
    return Cause.PRESSURE, "Leaving the GPU to a model that is in use" if situation.neighbours else "GPU memory is full"


def _after_a_failure(situation: Situation, setback: Setback, plan: Plan) -> tuple[Cause, str]:
    if plan.is_unchanged and not plan.leavers:
        return setback.placement.cause, ""
    return Cause.LIFTED if situation.lacks_ram else Cause.FAILURE, _WHAT_HAPPENED[setback.kind]


def _for_a_raise(situation: Situation, kept: Placement) -> str:
    if not (situation.has_a_reading and situation.memory):
        slow = situation.state.slow_reply
        # Where a spill was the cause, Ollama takes all that it is offered, whether or not it is free.
        return FREE_AGAIN if not slow else NO_FASTER if slow.has_helped is False else "Trying more layers again"
    # A card that has turned out to be hidden from Ollama has no room now, and had none then.
    rooms = [(then, now) for then, now in zip(kept.room_bytes, situation.memory.room_bytes, strict=False) if now]
    was_freed = sum(now - then for then, now in rooms) > situation.memory.noise_bytes
    has_ended = situation.view.has_been_vacated_since(kept)
    is_free = (was_freed or has_ended or not rooms) and not situation.view.sharing_programs()
    return FREE_AGAIN if is_free else "More of this model fits on the GPU"


def refusal(choice: Choice) -> str:
    """For when every plan is struck out. Empty unless the admin's least share is what stands in the way."""
    layers = [each.plan.layers for each in choice.weighed if each.objection is LEAST_SHARE]
    return too_few_in_words(choice.situation, max(layers)) if layers else ""


def too_few_in_words(situation: Situation, layers: int) -> str:
    advice = "Try again later, or choose a smaller model."
    if situation.waiting_programs:
        why, when = why_and_until_when(situation.waiting_programs, situation.now)
        advice = f"{why}. Try again {when}."
    fitting = f"only {layers} of this model's {situation.total_layers} layers fit"
    fitting = fitting if situation.sizing else "this model does not fit"
    share = f"{situation.valves.min_gpu_percent:g}%"
    return f"The GPU is busy: {fitting} on it, and the admin asks for at least {share}. {advice}"


def _plan_in_words(situation: Situation, plan: Plan) -> str:
    steps = [f"wait for {plan.awaited.what}"] if plan.awaited else []
    steps += [f"unload {leaver.label}" if leaver.model else f"have {leaver.label} let go" for leaver in plan.leavers]
    steps += [f"let Ollama evict {other.label}" for other in plan.displaced]
    layers = f"{plan.layers} of {situation.total_layers} layers" if plan.sizing else "the model"
    how = {Way.KEEP: "keep", Way.OWN_FIT: "let Ollama fit", Way.COUNT: "load", Way.PROBE: "try"}[plan.way]
    placing = f"{how} {layers}" if plan.layers else f"{'keep' if plan.way is Way.KEEP else 'load'} it on the CPU"
    text = ", ".join([*steps, placing]) + (f" with a context of {plan.sizing.context}" if plan.sizing else "")
    return text[0].upper() + text[1:]


def weighing_of(choice: Choice) -> Weighing:
    """The plan that was taken and the one that changes nothing are always among its few."""
    situation, best, shown = choice.situation, choice.best, dict[str, WeighedPlan]()
    for each in (*filter(None, [best]), choice.unchanged, *choice.ranking):
        if len(shown) < _MOST_SHOWN and (what := _plan_in_words(situation, each.plan)) not in shown:
            objection = each.objection.in_words(situation) if each.objection else ""
            shown[what] = WeighedPlan(
                what=what, seconds=round(each.seconds, 1), objection=objection, is_taken=each is best
            )
    return Weighing(at=situation.now, plans=sorted(shown.values(), key=lambda plan: plan.seconds))
