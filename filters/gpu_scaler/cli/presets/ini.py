"""The file that `llama-server --models-preset` reads.

Its parser has no quoting: `;` and `#` start a comment anywhere in a value, and `]` ends a section's name.
"""

import configparser
import math
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gpu_scaler.cli.presets.planner import Plan
from vram_estimator.units import MIB, InputError, format_size

MAX_INI_BYTES = 8 << 20
_SAMPLING = {
    "temp": "temp",
    "top_k": "top-k",
    "top_p": "top-p",
    "min_p": "min-p",
    "xtc_probability": "xtc-probability",
    "xtc_threshold": "xtc-threshold",
    "penalty_last_n": "repeat-last-n",
    "penalty_repeat": "repeat-penalty",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat-ent",
    "mirostat_eta": "mirostat-lr",
}
# A preset file has one of these, and another program's INI file none.
_PRESET_KEYS = {"model", "m", "hf", "hf-repo", "ctx-size", "c", "n-gpu-layers", "ngl"}
_NEEDS = "; needs "
_SKIPPED = "; skipped "


def one_line(text: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def section_name(name: str, taken: Collection[str]) -> str:
    base = re.sub(r"[:*]", "-", one_line(name).replace("[", "(").replace("]", ")")).strip() or "model"
    names = (base if number == 1 else f"{base}-{number}" for number in range(1, len(taken) + 3))
    return next(name for name in names if name not in taken and name.lower() != "default")


def _path_value(path: Path) -> str:
    if re.search("[;#]", str(path)) or not str(path).isprintable():
        raise InputError("llama-server cannot read a path with ';', '#' or a control character in it; rename it")
    return str(path)


def _sampling_keys(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {}
    for stored, flag in _SAMPLING.items():
        value = metadata.get(f"general.sampling.{stored}")
        if isinstance(value, int | float) and math.isfinite(value):
            keys[flag] = f"{value:.6g}"
    return keys


def section(name: str, plan: Plan, files: Mapping[str, Path | None], metadata: Mapping[str, Any], embeds: bool) -> str:
    settings, found = plan.settings, plan.estimate
    keys: dict[str, object] = {key: _path_value(path) for key, path in files.items() if path}
    keys |= {
        "ctx-size": settings.context,
        "n-gpu-layers": found.layers,
        "batch-size": max(2048, settings.batch or 0),
        "ubatch-size": settings.batch,
        "cache-type-k": settings.kv_cache_type,
        "cache-type-v": settings.kv_cache_type,
        "flash-attn": "on",
        # Left alone, llama-server would choose its own slots and fit the model again.
        "parallel": 1,
        "fit": "off",
        "cache-ram": plan.prompt_cache_bytes // MIB,
    }
    optional: list[tuple[object, dict[str, object]]] = [
        (settings.cpu_expert_blocks, {"n-cpu-moe": settings.cpu_expert_blocks}),
        (len(found.cards) > 1 and found.layers, {"tensor-split": ",".join(str(card.layers) for card in found.cards)}),
        (not found.layers, {"op-offload": "false"}),
        (not found.layers and files.get("mmproj"), {"mmproj-offload": "false"}),
        (embeds, {"embeddings": "true"}),
        (settings.predicted_tokens, {"spec-type": "draft-mtp", "spec-draft-n-max": settings.predicted_tokens}),
        (plan.drafts, {"spec-type": "draft-simple", "spec-draft-ngl": "all"}),
        (plan.drafts, dict.fromkeys(("spec-draft-type-k", "spec-draft-type-v"), settings.kv_cache_type)),
    ]
    keys |= {key: value for wanted, more in optional if wanted for key, value in more.items()}
    keys |= _sampling_keys(metadata)
    needs = f"{_NEEDS}{format_size(found.gpu_bytes)} of GPU memory and {format_size(found.ram_bytes)} of RAM"
    return "\n".join(
        [f"[{name}]", f"{needs}; {found.total_layers} layers", *(f"{k} = {v}" for k, v in keys.items()), ""]
    )


def skipped_line(name: str, reason: object) -> str:
    return one_line(f"{_SKIPPED}{name}: {reason}") + "\n"


def write_atomically(path: Path, text: str) -> None:
    try:
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".presets-") as folder:
            draft = Path(folder) / path.name
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_presets(path: Path) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Each model's keys, with the comment on its needs under "needs"; and the models that were skipped."""
    parser = configparser.ConfigParser(
        interpolation=None, default_section="*", strict=False, inline_comment_prefixes="#"
    )
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot read {path}: it is not a regular file")
        if path.stat().st_size > MAX_INI_BYTES:
            raise InputError(f"{path} is over {MAX_INI_BYTES >> 20} MiB, which no preset file is")
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
        keyed = (line.replace(_NEEDS, "needs = ", 1) if line.startswith(_NEEDS) else line for line in lines)
        # llama-server allows keys before the first section.
        parser.read_string("\n".join(["[*]", *keyed]), path.name)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (configparser.Error, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a preset file in UTF-8: {str(error)[:200]}") from None
    skipped = [line.removeprefix(_SKIPPED) for line in lines if line.startswith(_SKIPPED)]
    return {name: dict(parser[name]) for name in parser.sections()}, skipped


def check_replaceable(path: Path) -> None:
    """Raises unless there is nothing there to lose but presets."""
    if not path.exists():
        return
    try:
        models, _ = read_presets(path)
        holds_presets = any(_PRESET_KEYS & keys.keys() for keys in models.values()) or not path.read_bytes().strip()
    except InputError:
        holds_presets = False
    if not holds_presets:
        raise InputError(f"{path} exists and is not a preset file, so it was left as it was; name another --output")
