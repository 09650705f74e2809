"""A model in Ollama's library, which is a container registry."""

import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field

from gpu_scaler.answers import Several
from gpu_scaler.cli.remote.web import NotThereError, Web
from gpu_scaler.core.memory.model import RunnerOptions, runner_options
from gpu_scaler.core.settings.names import web_address
from vram_estimator.profile import Profile, profile_from_header
from vram_estimator.units import InputError

_SITE = re.compile(r"^(?:https?://)?(?:(?:www\.)?ollama\.com|registry\.ollama\.ai)/", re.I)
_NAME = re.compile(r"(?:(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_MANIFEST_LIST = "application/vnd.ollama.manifest.list.v2+json"
# Of a list's manifests, Ollama pulls the first that there is for one of these.
_RUNNERS = ("llamacpp", "ggml")
_DIGEST = r"^sha256:[0-9a-f]{64}$"
_MAX_ADAPTERS = 8


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=_DIGEST)


class _Variant(BaseModel):
    """It has its layers, or else is a blob."""

    runner: str = ""
    digest: str | None = Field(default=None, pattern=_DIGEST)
    layers: Several[_Layer] | None = None


class _Manifest(BaseModel):
    layers: Several[_Layer] | None = None
    manifests: Several[_Variant] | None = None


def _layers_of(web: Web, base: str, tag: str) -> list[_Layer]:
    try:
        manifest, _ = web.document(f"{base}/manifests/{tag}", _Manifest, f"{_MANIFEST_LIST}, {_MANIFEST}")
    except NotThereError:
        raise InputError("it has no model with that name and tag") from None
    variants = (each for runner in _RUNNERS for each in manifest.manifests or () if each.runner.lower() == runner)
    if not (variant := next(variants, None)):
        return manifest.layers or []
    if variant.digest and not variant.layers:
        return web.document(f"{base}/blobs/{variant.digest}", _Manifest)[0].layers or []
    return variant.layers or []


def without_the_site(text: str) -> str:
    """People paste the address of a model's page."""
    return _SITE.sub("", text).rstrip("/") if _SITE.match(text) else text


def from_library(name: str, registry: str) -> tuple[Profile, RunnerOptions]:
    """With the options that come with it."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError("that is not the name of a model, like qwen3:8b")
    base = f"{web_address(registry)}/v2/{(match[1] or 'library').lower()}/{match[2].lower()}"
    web = Web(web_address(registry))
    layers = _layers_of(web, base, match[3] or "latest")

    def blobs(kind: str) -> list[str]:
        found = (layer for layer in layers if layer.media_type == f"application/vnd.ollama.image.{kind}")
        return [f"{base}/blobs/{layer.digest}" for layer in found]

    if not blobs("model"):
        raise InputError("it runs in Ollama's cloud or on MLX, which cannot be estimated")
    header, projector = web.header(blobs("model")[0]), next(map(web.header, blobs("projector")), None)
    adapters = [web.header(url) for url in blobs("adapter")[:_MAX_ADAPTERS]]
    parameters = next((web.document(url, dict[str, Any])[0] for url in blobs("params")), {})
    profile = profile_from_header(header, projector, adapters)
    drafts = bool(blobs("draft")) and runner_options(parameters).get("draft_num_predict") != 0
    return replace(profile, has_unseen_files=drafts, has_unseen_draft=drafts), runner_options(parameters)
