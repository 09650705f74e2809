"""gpu-scaler estimate: finding the model, and the answer."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from vram_estimator import Estimate, InputError, Profile, Settings, estimate, fit, profile_from_file, profile_from_show
from vram_estimator.answers import as_launched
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

    def settings(self, **given: Any) -> Settings:
        """What is not given, or is None, comes from the Modelfile and the server."""
        options, stated = self.options, {name: value for name, value in given.items() if value is not None}
        own: dict[str, Any] = {
            "context": options.get("num_ctx", 4096),
            "batch": options.get("num_batch") or None,
            "predicted_tokens": options.get("draft_num_predict", 0),
            "main_gpu": options["main_gpu"] if options.get("main_gpu", -1) >= 0 else None,
            "ollama_version": self.ollama_version or Settings.ollama_version,
            "under_ollama": bool(self.ollama_version or "ollama_version" in stated),
        }
        return Settings(**own | stated)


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

    from pydantic import ValidationError

    from gpu_scaler.domain.names import model_key, server_key
    from gpu_scaler.domain.ollama_errors import UpstreamError
    from gpu_scaler.ollama.client import OllamaClient
    from gpu_scaler.ollama.wire import description_from
    from gpu_scaler.sensors.choice import is_this_machine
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
    except (UpstreamError, ValidationError) as error:
        raise InputError(
            f"{name!r} is not a file, and Ollama at {server_key(address)} cannot describe it: {error}"
        ) from None


def _saved_options(path: Path) -> dict[str, int]:
    """A saved reply of /api/show has the Modelfile's options."""
    if not isinstance(reply := show_reply_in(path), dict):
        return {}
    from gpu_scaler.domain.options import runner_options
    from gpu_scaler.ollama.wire import ShowReply

    return runner_options(ShowReply(parameters=str(reply.get("parameters", ""))).modelfile_parameters)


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


@dataclass(frozen=True)
class Question:
    subject: Subject
    settings: Settings
    vram_bytes: tuple[int, ...]
    # The count to price. None asks for the most that fit.
    layers: int | None
    draft: Profile | None
    # Where `vram_bytes` came from, if the user did not give it.
    room_note: str = ""

    def with_room_here(self) -> "Question":
        from gpu_scaler.cli.machine import room_here

        if not self.subject.on_this_machine:
            raise InputError("that Ollama is on another machine, whose GPU cannot be read from here; give --vram")
        room = room_here(self.subject.held_bytes)
        return replace(self, vram_bytes=room.vram_bytes, room_note=room.note)

    def estimate_at(self, context: int) -> Estimate:
        profile, settings = self.subject.profile, replace(self.settings, context=context)
        if self.layers is None:
            return fit(profile, settings, self.vram_bytes, draft=self.draft)
        return estimate(profile, settings, self.layers, self.vram_bytes, draft=self.draft)


@dataclass(frozen=True)
class Answer:
    estimate: Estimate
    notes: list[str]


def answer_to(question: Question) -> Answer:
    cards, context = question.vram_bytes, question.settings.context
    found, notes = question.estimate_at(context), caveats(question.subject.profile, question.settings)
    if question.room_note:
        notes.append(question.room_note)
    if question.layers is not None:
        if any(card.gpu_bytes > size for card, size in zip(found.cards, cards, strict=False)):
            notes.append("That many layers do not fit.")
    elif len(cards) > 1 and question.settings.main_gpu is None:
        alone = replace(question, vram_bytes=(max(cards),)).estimate_at(context)
        if alone.layers > found.layers:
            notes.append(f"The engine's split overfills a small card. The largest alone holds {alone.layers} layers.")
    return Answer(found, notes)


def as_json(question: Question, answer: Answer) -> dict[str, Any]:
    subject, found = question.subject, answer.estimate
    settings = as_launched(subject.profile, question.settings, question.vram_bytes)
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
        "notes": answer.notes,
    }
