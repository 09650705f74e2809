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
    """Older projectors state the width of their own tower instead, so the matrices count too."""
    matrices = (tensor for name, tensor in projector.tensors.items() if name.startswith(("mm.", "resampler.")))
    return {projector.count("vision.projection_dim"), *(size for tensor in matrices for size in tensor.shape)}


def projector_for(model: Path, models: dict[Path, Header], projectors: dict[Path, Header]) -> Path | None:
    """One beside the model and of its width: with the model's name, or with none and no other model to belong to."""

    def suits(projector: Path, candidate: Path) -> bool:
        width = models[candidate].count("embedding_length")
        return projector.parent == candidate.parent and width in _output_width(projectors[projector])

    fitting = []
    for projector in (path for path in projectors if suits(path, model)):
        words, rivals = _words(projector), [other for other in models if suits(projector, other)]
        named = [other for other in rivals if words and (words <= _words(other) or _words(other) <= words)]
        if model in named or (not named and all(_words(other) == _words(model) for other in rivals)):
            fitting.append(projector)
    return min(fitting, key=lambda path: (-len(_words(path) & _words(model)), path.stat().st_size), default=None)
