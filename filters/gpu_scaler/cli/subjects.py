"""gpu-scaler estimate: the models that it is asked about."""

from dataclasses import dataclass, field
from typing import Any

from vram_estimator import Profile, Settings


@dataclass(frozen=True)
class Subject:
    name: str
    profile: Profile
    # What an Ollama server adds: its version, the Modelfile's options, and what its models hold now.
    ollama_version: str = ""
    options: dict[str, int] = field(default_factory=dict)
    held_bytes: int = 0
    on_this_machine: bool = True
    # That Ollama's address.
    server: str = ""
    # The context that it is loaded with. 0 if it is not loaded.
    loaded_context: int = 0
    # What there is to download, for one of a repository's quantisations.
    download_bytes: int = 0
    # Where it was found, if that is worth saying.
    origin: str = ""

    def settings(self, **given: Any) -> Settings:
        """What is not given, or is None, comes from the Modelfile and the server."""
        options, stated = self.options, {name: value for name, value in given.items() if value is not None}
        own: dict[str, Any] = {
            "context": self.loaded_context or options.get("num_ctx", 4096),
            "batch": options.get("num_batch") or None,
            "predicted_tokens": options.get("draft_num_predict", 0),
            "main_gpu": options["main_gpu"] if options.get("main_gpu", -1) >= 0 else None,
            "ollama_version": self.ollama_version or Settings.ollama_version,
            "under_ollama": bool(self.ollama_version or "ollama_version" in stated),
        }
        return Settings(**own | stated)


@dataclass(frozen=True)
class Shelf:
    """Several models, to be compared in a table."""

    title: str
    subjects: list[Subject]
    # Name -> why it cannot be estimated.
    skipped: dict[str, str]
    # They are quantisations of one model, of which one is to be picked.
    are_alternatives: bool = False
