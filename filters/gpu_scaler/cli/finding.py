"""gpu-scaler estimate: finding the models that are meant. A file needs no HTTP client, so that is imported late."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_scaler.cli.subjects import Shelf, Subject
from vram_estimator import InputError, profile_from_file
from vram_estimator.files import show_reply_in
from vram_estimator.profile import profile_from_header

if TYPE_CHECKING:
    from gpu_scaler.cli.installed import Installed
    from gpu_scaler.cli.remote.hugging_face import Quantisation, Repository


def _saved_options(path: Path) -> dict[str, int]:
    """A saved reply of /api/show has the Modelfile's options."""
    if not isinstance(reply := show_reply_in(path), dict):
        return {}
    from gpu_scaler.core.memory.model import runner_options
    from gpu_scaler.ollama.wire import ShowReply

    return runner_options(ShowReply(parameters=str(reply.get("parameters", ""))).modelfile_parameters)


def _from_repository(repository: "Repository", ollama: "Installed") -> Subject | Shelf:
    from gpu_scaler.cli.remote.hugging_face import MAX_QUANTISATIONS

    def subject(quantisation: "Quantisation") -> Subject:
        found = ollama.once_pulled(f"{repository.name}:{quantisation.name}", repository.profile(quantisation))
        origin = "Only its header was read from Hugging Face" + (
            ", and its projector's." if repository.projector else "."
        )
        return replace(found, download_bytes=quantisation.size_bytes, origin=origin)

    if repository.wanted:
        return subject(repository.find(repository.wanted))
    if len(every := repository.quantisations) > MAX_QUANTISATIONS:
        raise InputError(f"{repository.name} has {len(every)} models, past the limit of {MAX_QUANTISATIONS}; name one")
    return shelf_of(repository.name, {each.name: partial(subject, each) for each in every}, are_alternatives=True)


def shelf_of(title: str, finders: Mapping[str, Callable[[], Subject]], are_alternatives: bool = False) -> Shelf:
    shelf = Shelf(title, [], {}, are_alternatives)
    for name, find in finders.items():
        try:
            shelf.subjects.append(replace(find(), name=name))
        except InputError as error:
            shelf.skipped[name] = str(error)
    if not shelf.subjects:
        raise InputError(f"{title}: {next(iter(shelf.skipped.values()), 'there is no model')}")
    return shelf


def _by_name(name: str, address: str, registry: str) -> Subject | Shelf:
    """What is installed comes first."""
    from gpu_scaler.cli.installed import Installed, NotInstalledError
    from gpu_scaler.cli.remote.hugging_face import Repository
    from gpu_scaler.cli.remote.library import from_library, without_the_site
    from gpu_scaler.cli.remote.web import Web, public_name

    ollama, repository, name = Installed(address), Repository.named_by(name), without_the_site(name)
    if not name:
        return shelf_of(f"Installed on {ollama.key}", {each: partial(ollama.subject, each) for each in ollama.names()})
    if "://" in name and not repository:
        return Subject(public_name(name).rpartition("/")[2], profile_from_header(Web(name).header(name)))
    try:
        return ollama.subject(name)
    except NotInstalledError as error:
        why_not = str(error)
    if repository:
        return _from_repository(repository, ollama)
    try:
        profile, options = from_library(name, registry)
    except InputError as error:
        raise InputError(f"{name!r} is not a file, and {why_not}. Nor can Ollama's library: {error}") from None
    origin = "It was not found installed, so its header was read from Ollama's library."
    return replace(ollama.once_pulled(name, profile), options=options, origin=origin)


def find_subject(
    model: str, ollama: str | None, registry: str, projector: Path | None, adapters: list[Path]
) -> Subject | Shelf:
    name = model.strip()
    path = Path(os.path.expanduser(model if os.path.exists(model) else name))  # noqa: PTH110, PTH111
    is_on_the_web = "://" in name or name.lower().startswith(("hf.co/", "huggingface.co/"))
    looks_like_file = path.suffix.lower() in (".gguf", ".json") or name.startswith(("/", ".", "~"))
    if (looks_like_file and not is_on_the_web) or os.path.isfile(path):  # noqa: PTH113
        profile = profile_from_file(path, projector=projector, adapters=adapters, partial=True)
        return Subject(path.name, profile, options=_saved_options(path))
    if projector or adapters:
        raise InputError("--projector and --adapter go with a file, not with an Ollama model's name")
    from gpu_scaler.ollama.address import ollama_address

    return _by_name(name, ollama_address(ollama), registry)
