"""gpu-scaler estimate: finding the model, and the answer as JSON."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vram_estimator import Estimate, InputError, Profile, Settings, profile_from_file, profile_from_show
from vram_estimator.files import show_reply_in
from vram_estimator.settings import resolve


@dataclass(frozen=True)
class Subject:
    name: str
    profile: Profile
    # What an Ollama server adds: its version, the Modelfile's options, and what the model holds now.
    ollama_version: str = ""
    options: dict[str, int] = field(default_factory=dict)
    held_bytes: int = 0
    on_this_machine: bool = True

    @property
    def main_gpu(self) -> int | None:
        return self.options["main_gpu"] if self.options.get("main_gpu", -1) >= 0 else None


def ollama_address(given: str | None) -> str:
    """Like Ollama's own client, an address with no scheme and no port means port 11434."""
    from gpu_scaler.domain.names import web_address

    text = (given or os.environ.get("OLLAMA_HOST") or "localhost").strip().rstrip("/")
    text = (
        f"localhost{text}" if text.startswith(":") else text.replace("0.0.0.0", "localhost", text.startswith("0.0.0.0"))
    )
    return web_address(text if ":" in text.rpartition("]")[2] else f"{text}:11434")


def _from_ollama(name: str, address: str) -> Subject:
    import asyncio

    from gpu_scaler.domain.names import model_key, server_key
    from gpu_scaler.domain.ollama_errors import UpstreamError
    from gpu_scaler.domain.sources import is_this_machine
    from gpu_scaler.ollama.client import OllamaClient, description_from
    from gpu_scaler.transport import async_client

    async def ask() -> Subject:
        async with async_client() as http:
            client = OllamaClient(http, address)
            version, reply, residents = await client.version(), await client.show(name), await client.residents()
        if (description := description_from(reply)).foreign:
            raise InputError(f"{name} runs in Ollama's cloud or on MLX, which cannot be estimated")
        held = sum(row.vram_bytes for row in residents if row.name == model_key(name))
        here = is_this_machine(server_key(address))
        return Subject(name, profile_from_show(reply), version, description.options, held, here)

    try:
        return asyncio.run(ask())
    except (UpstreamError, KeyError) as error:
        raise InputError(
            f"{name!r} is not a file, and Ollama at {server_key(address)} cannot describe it: {error}"
        ) from None


def _saved_options(path: Path) -> dict[str, int]:
    """A saved reply of /api/show has the Modelfile's options."""
    if not isinstance(reply := show_reply_in(path), dict):
        return {}
    from gpu_scaler.ollama.client import modelfile_parameters, runner_options

    return runner_options(modelfile_parameters(reply))


def find_subject(model: str, ollama: str | None, projector: Path | None, adapters: list[Path]) -> Subject:
    name = model.strip()
    path = Path(os.path.expanduser(model if os.path.exists(model) else name))  # noqa: PTH110, PTH111
    looks_like_file = path.suffix.lower() in (".gguf", ".json") or name.startswith(("/", ".", "~"))
    if looks_like_file or os.path.isfile(path):  # noqa: PTH113
        profile = profile_from_file(path, projector=projector, adapters=adapters)
        return Subject(path.name, profile, options=_saved_options(path))
    if projector or adapters:
        raise InputError("--projector and --adapter go with a file, not with an Ollama model's name")
    return _from_ollama(name, ollama_address(ollama))


def _doubts(profile: Profile, settings: Settings) -> list[str]:
    doubts = []
    if not resolve(profile, settings).measured:
        doubts.append(
            f"The architecture {profile.architecture!r} was never measured like this, so this is a cautious estimate."
        )
    if not profile.exact_sizes:
        doubts.append("The header does not give every tensor's type, so the weights are a cautious guess.")
    if profile.has_unseen_files:
        doubts.append("It loads an adapter or a draft model that /api/show does not describe, and that is not counted.")
    elif settings.predicted_tokens > 0 and not profile.prediction_blocks:
        doubts.append("It drafts tokens, but the header has no prediction blocks, so drafting is not counted.")
    return doubts


def caveats(profile: Profile, settings: Settings) -> list[str]:
    run, notes = resolve(profile, settings), _doubts(profile, settings)
    if run.drafted_tokens:
        notes.append(f"This includes drafting {run.drafted_tokens} tokens ahead, as draft_num_predict asks.")
    if run.context < settings.context:
        notes.append(f"Ollama cuts the context to the {run.context} tokens that the model was trained for.")
    if run.kv_cache_type != settings.kv_cache_type:
        notes.append(f"The {settings.kv_cache_type} cache needs flash attention to be on, so f16 is used.")
    return notes


def as_json(subject: Subject, settings: Settings, found: Estimate, notes: list[str]) -> dict[str, Any]:
    run = resolve(subject.profile, settings)
    return asdict(found) | {
        "gpu_bytes": found.gpu_bytes,
        "cards": [asdict(card) | {"gpu_bytes": card.gpu_bytes} for card in found.cards],
        "tensor_split": [card.layers for card in found.cards],
        "architecture": subject.profile.architecture,
        "cautious": bool(_doubts(subject.profile, settings)),
        "engine": run.engine.name.lower(),
        "context": run.context,
        "batch": run.batch,
        "notes": notes,
    }
