"""The options of a request that decide how a model is loaded."""

import re
from collections.abc import Mapping
from typing import Any

RunnerOptions = dict[str, int | bool]
# A change to any of these reloads the model, as does one to num_gpu.
RUNNER_OPTIONS = ("num_ctx", "num_batch", "main_gpu", "use_mmap", "num_thread", "draft_num_predict")
# /api/show prints a Modelfile's large numbers like 1.024e+06.
_NUMBER = r"\s*-?\d{1,9}(\.\d{0,20})?([eE]\+?\d{1,2})?\s*"


def whole_number(value: object) -> int | None:
    if isinstance(value, int | float | str) and re.fullmatch(_NUMBER, str(value)):
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < 1e9 else None
    return None


def _option_value(value: object) -> int | bool | None:
    return {"true": True, "false": False}.get(str(value).strip().lower(), whole_number(value))


def runner_options(options: Mapping[str, Any]) -> RunnerOptions:
    typed = {name: _option_value(options.get(name)) for name in RUNNER_OPTIONS}
    return {name: value for name, value in typed.items() if value is not None}


def layer_ceiling(options: Mapping[str, Any]) -> int | None:
    count = whole_number(options.get("num_gpu"))
    return count if count is not None and count >= 0 else None


def reloading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The runner options and num_gpu, as they were given."""
    return {name: options[name] for name in (*RUNNER_OPTIONS, "num_gpu") if options.get(name) is not None}
