"""Planning a folder, and showing a preset file."""

import re
from collections.abc import Callable
from pathlib import Path

from rich.progress import track
from rich.table import Table

from gpu_scaler.cli.display import plain_console
from gpu_scaler.cli.presets.folder import model_files, model_name, pair_projectors
from gpu_scaler.cli.presets.ini import (
    check_replaceable,
    one_line,
    read_presets,
    section,
    section_name,
    skipped_line,
    write_atomically,
)
from gpu_scaler.cli.presets.planner import Budget, plan_model
from gpu_scaler.cli.sidecars import is_a_draft
from vram_estimator.files import profile_from_file
from vram_estimator.gguf_file import read_header
from vram_estimator.header import Header
from vram_estimator.profile import profile_from_header
from vram_estimator.units import InputError, format_size


def _read_headers(
    files: list[Path], skip: Callable[[Path, object], None]
) -> tuple[dict[Path, Header], dict[Path, Header]]:
    """Of the models, and of the projectors."""
    errors = plain_console(stderr=True)
    models: dict[Path, Header] = {}
    projectors: dict[Path, Header] = {}
    for path in track(files, "Reading", console=errors, transient=True, disable=not errors.is_terminal):
        try:
            header = read_header(path)
            header.count("vision.projection_dim"), header.count("embedding_length")
        except InputError as error:
            skip(path, error)
        else:
            (projectors if header.architecture == "clip" else models)[path] = header
    return models, projectors


def write_presets(folder: Path, budget: Budget, output: Path, draft_file: Path | None) -> None:
    check_replaceable(output)
    errors, files = plain_console(stderr=True), model_files(folder)
    draft = profile_from_file(draft_file) if draft_file else None
    sections: dict[str, str] = {}
    skipped: list[str] = []

    def skip(path: Path, reason: object) -> None:
        skipped.append(skipped_line(path.name, reason))
        errors.print(one_line(f"Warning: skipped {path.name}: {reason}"), soft_wrap=True)

    models, projectors = _read_headers(files, skip)
    pairs, orphans = pair_projectors(models, projectors)
    for path in orphans:
        skip(path, "no model beside this projector has its width and its name; name it mmproj-MODEL.gguf")
    for path, header in models.items():
        try:
            if is_a_draft(path.name):
                raise InputError("by its name it drafts tokens for another model, and cannot run alone")
            projector = pairs.get(path)
            profile = profile_from_header(header, projectors[projector] if projector else None)
            if profile.tower:
                raise InputError("it has Ollama's vision tower inside, which llama-server does not load")
            plan, name = plan_model(profile, budget, draft), section_name(model_name(path), sections)
            drafting = draft_file.absolute() if draft_file and plan.drafts else None
            paths = {"model": path, "mmproj": projector, "spec-draft-model": drafting}
            sections[name] = section(name, plan, paths, header.metadata, profile.embeds)
        except InputError as error:
            skip(path, error)
    if not sections:
        raise InputError(f"no model in {folder} could be planned, so {output} was left as it was")

    cards = " + ".join(map(format_size, budget.vram_bytes)) or "0 MiB"
    head = f"; Planned by gpu-scaler for {cards} of usable GPU memory and {format_size(budget.ram_bytes)} of RAM.\n"
    write_atomically(output, "\n".join([head + "".join(skipped), *sections.values()]))
    show_presets(output, with_skipped=False)


def show_presets(path: Path, with_skipped: bool = True) -> None:
    (models, skipped), console = read_presets(path), plain_console()
    table = Table("Model", "Context", "Layers", "Batch", "Cache", "GPU", "RAM", "Also", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for name, keys in models.items():
        needs = re.match(r"(.*) of GPU memory and (.*) of RAM; (\d+) layers", keys.get("needs", ""))
        gpu, ram, total = needs.groups() if needs else ("-", "-", "")
        context, layers, batch, cache = (
            keys.get(key, "-") for key in ("ctx-size", "n-gpu-layers", "ubatch-size", "cache-type-k")
        )
        extras = [f"experts of {keys['n-cpu-moe']} blocks in RAM"] if "n-cpu-moe" in keys else []
        extras += (
            ["projector"] * ("mmproj" in keys) + ["embeddings"] * ("embeddings" in keys) + [keys.get("spec-type", "")]
        )
        cells = (
            name,
            context,
            f"{layers}/{total}".rstrip("/"),
            batch,
            cache,
            gpu,
            ram,
            ", ".join(filter(None, extras)),
        )
        table.add_row(*map(one_line, cells))
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    for line in skipped if with_skipped else ():
        console.print(one_line(f"Skipped {line}"), soft_wrap=True)
