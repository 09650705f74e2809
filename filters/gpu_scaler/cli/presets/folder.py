"""Which models a folder holds, and which projector belongs to which."""

import re
from pathlib import Path

from vram_estimator.gguf_file import SPLIT_NAME, parts_of
from vram_estimator.header import Header
from vram_estimator.units import InputError

MAX_FILES = 10_000
_QUANTISATION = re.compile(r"mmproj|model|gguf|ud|(?:[it]?q|b?f|fp|mxfp)\d+|[kms]|x?[xsl]+|nl|[01]")


def model_files(folder: Path) -> list[Path]:
    """One path per model, the first part of a split one, from the folder and those below it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found: set[Path] = set()
    for path in folder.absolute().rglob("*.[gG][gG][uU][fF]"):
        # macOS leaves a "._" file beside every file that it copies to a foreign disk.
        if not path.is_dir() and not path.name.startswith("._"):
            found.add(parts_of(path)[0])
        if len(found) > MAX_FILES:
            raise InputError(f"{folder} holds over {MAX_FILES} GGUF files")
    return sorted(found)


def model_name(path: Path) -> str:
    return match[1] if (match := SPLIT_NAME.fullmatch(path.name)) else path.stem


def _words(path: Path) -> set[str]:
    """Of the name, less what tells only the quantisation."""
    return {word for word in re.findall(r"[a-z0-9]+", model_name(path).lower()) if not _QUANTISATION.fullmatch(word)}


def _output_width(projector: Header) -> set[int]:
    """LLaVA's and MiniCPM's projectors state their own tower's width instead, so their matrices must tell."""
    stated = projector.count("vision.projection_dim")
    if stated and str(projector.value("projector_type") or "mlp") not in (
        "mlp",
        "mlp_norm",
        "ldp",
        "ldpv2",
        "resampler",
    ):
        return {stated}
    matrices = (tensor for name, tensor in projector.tensors.items() if name.startswith(("mm.", "resampler.")))
    return {stated, *(size for tensor in matrices for size in tensor.shape)}


def _owners(projector: Path, header: Header, models: dict[Path, Header]) -> list[Path]:
    """The models beside it and of its width whose names are nearest to its own. With no name, all if they are alike."""
    widths, words = _output_width(header), _words(projector)
    beside = [m for m in models if m.parent == projector.parent and models[m].count("embedding_length") in widths]
    if nearest := _nearest_names(words, beside):
        return nearest
    are_alike = len({(models[m].architecture, str(models[m].value("block_count"))) for m in beside}) == 1
    folder_has_one_model = len({frozenset(_words(m)) for m in models if m.parent == projector.parent}) == 1
    return beside if (are_alike and not words) or folder_has_one_model else []


def _nearest_names(words: set[str], models: list[Path]) -> list[Path]:
    distances = {m: len(words ^ _words(m)) for m in models if words and (words <= _words(m) or _words(m) <= words)}
    return [model for model, distance in distances.items() if distance == min(distances.values())]


def pair_projectors(models: dict[Path, Header], projectors: dict[Path, Header]) -> tuple[dict[Path, Path], list[Path]]:
    """Model -> projector, and the projectors that belong to no model. Of several, the smallest named one wins."""
    pairs: dict[Path, Path] = {}
    orphans = []
    for projector in sorted(projectors, key=lambda path: (not _words(path), path.stat().st_size)):
        owners = _owners(projector, projectors[projector], models)
        pairs = dict.fromkeys(owners, projector) | pairs
        if not owners:
            orphans.append(projector)
    return pairs, orphans
