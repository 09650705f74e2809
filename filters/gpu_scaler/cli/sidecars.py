"""Files that draft tokens for a model, and are published beside it. They are known by llama.cpp's names for them."""

from collections.abc import Collection

_MARKS = ("mtp-", "eagle3-", "dflash-", "dspark-")


def is_a_draft(file_name: str) -> bool:
    return file_name.lower().startswith(_MARKS)


def without_drafts(paths: Collection[str]) -> list[str]:
    """A mark later in a name counts only beside files that have none, since whole models are named for MTP too."""
    names = {path: name for path in paths if not is_a_draft(name := path.rpartition("/")[2])}
    return [path for path, name in names.items() if not any(mark in name for mark in _MARKS)] or list(names)
