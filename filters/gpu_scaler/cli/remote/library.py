"""A model in Ollama's library, which is a container registry."""

import re

from pydantic import BaseModel, Field, ValidationError

from gpu_scaler.cli.remote.web import NotThereError, Web
from gpu_scaler.domain.names import web_address
from gpu_scaler.domain.options import RunnerOptions, runner_options
from vram_estimator.profile import Profile, profile_from_header
from vram_estimator.units import InputError

_SITE = re.compile(r"^(?:https?://)?(?:(?:www\.)?ollama\.com|registry\.ollama\.ai)/", re.I)
_NAME = re.compile(r"(?:(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
_MAX_ADAPTERS = 8


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None = None


def without_the_site(text: str) -> str:
    """People paste the address of a model's page."""
    return _SITE.sub("", text).rstrip("/") if _SITE.match(text) else text


def from_library(name: str, registry: str) -> tuple[Profile, RunnerOptions]:
    """With the options that come with it."""
    if not (match := _NAME.fullmatch(name)):
        raise InputError("that is not the name of a model, like qwen3:8b")
    base = f"{web_address(registry)}/v2/{(match[1] or 'library').lower()}/{match[2].lower()}"
    web = Web(web_address(registry))
    try:
        layers = _Manifest.model_validate(web.document(f"{base}/manifests/{match[3] or 'latest'}", _MANIFEST)[0]).layers
    except NotThereError:
        raise InputError("it has no model with that name and tag") from None
    except ValidationError:
        raise InputError("its manifest cannot be read") from None

    def blobs(kind: str) -> list[str]:
        found = (layer for layer in layers or () if layer.media_type == f"application/vnd.ollama.image.{kind}")
        return [f"{base}/blobs/{layer.digest}" for layer in found]

    if not blobs("model"):
        raise InputError("it runs in Ollama's cloud or on MLX, which cannot be estimated")
    header, projector = web.header(blobs("model")[0]), next(map(web.header, blobs("projector")), None)
    adapters = [web.header(url) for url in blobs("adapter")[:_MAX_ADAPTERS]]
    parameters: object = next((web.document(url)[0] for url in blobs("params")), {})
    return profile_from_header(header, projector, adapters), runner_options(
        parameters if isinstance(parameters, dict) else {}
    )
