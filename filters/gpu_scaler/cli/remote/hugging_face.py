"""A repository of GGUF files on Hugging Face."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote, unquote

from pydantic import BaseModel

from gpu_scaler.answers import Count, Several
from gpu_scaler.cli.remote.web import Web
from gpu_scaler.cli.sidecars import without_drafts
from gpu_scaler.core.settings.names import web_address
from vram_estimator.gguf_file import SPLIT_NAME
from vram_estimator.header import Header
from vram_estimator.profile import Profile, profile_from_header
from vram_estimator.units import InputError

MAX_QUANTISATIONS, _MAX_PAGES = 64, 10
_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?::(?P<tag>[\w.-]+)|/(?:blob|resolve|tree)/(?P<revision>[^/?#]+)(?:/(?P<path>[^?#]*))?)?/?(?:[?#].*)?",
    re.I,
)
_QUANTISATION = re.compile(r"(?:^|[-_./])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|MXFP4\w*))(?=$|[-./])", re.I)
# What Ollama pulls when it is given no tag.
_USUAL_TAG = "q4_k_m"


class _Entry(BaseModel):
    path: str
    size: Count = 0


@dataclass(frozen=True)
class Quantisation:
    name: str
    # The first part's, if it is split.
    path: str
    size_bytes: int


def _first_part(path: str) -> str:
    return f"{match[1]}-00001-of-{match[3]}{match[4]}" if (match := SPLIT_NAME.fullmatch(path)) else path


def _stem(path: str) -> str:
    return match[1] if (match := SPLIT_NAME.fullmatch(path)) else path[: -len(".gguf")]


def _short_name(path: str) -> str:
    found: list[str] = _QUANTISATION.findall(_stem(path))
    return found[-1] if found else _stem(path)


def _is_a_model(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return "mmproj" not in name and not re.search(r"(^|[-_.])imatrix(_\w+)?\.gguf$", name)


class Repository:
    def __init__(self, address: re.Match[str]) -> None:
        self.name, self._revision = f"hf.co/{address['repository']}", address["revision"] or "main"
        path = unquote(address["path"] or "")
        # The tag or the file that was named. Empty for the repository as a whole.
        self.wanted = address["tag"] or (path if path.lower().endswith(".gguf") else "")
        hub, token = (
            web_address(os.environ.get("HF_ENDPOINT") or "https://huggingface.co"),
            os.environ.get("HF_TOKEN", "").strip(),
        )
        if not (token.isascii() and token.isprintable()):
            raise InputError("HF_TOKEN holds characters that no token has; copy it again")
        self._web = Web(hub, {"Authorization": f"Bearer {token}"} if token else {})
        self._hub, self._id = hub, address["repository"]

    @staticmethod
    def named_by(text: str) -> "Repository | None":
        return Repository(address) if (address := _ADDRESS.fullmatch(text)) else None

    @cached_property
    def _sizes(self) -> Counter[str]:
        """Of each GGUF file, with a split one's under its first part."""
        sizes: Counter[str] = Counter()
        url = f"{self._hub}/api/models/{self._id}/tree/{self._revision}?recursive=true"
        for _ in range(_MAX_PAGES):
            entries, url = self._web.document(url, Several[_Entry])
            for entry in entries:
                if entry.path.lower().endswith(".gguf"):
                    sizes[_first_part(entry.path)] += entry.size
            if not url.startswith(f"{self._hub}/"):
                return sizes
        raise InputError(f"{self.name} has over {_MAX_PAGES} pages of files")

    @cached_property
    def quantisations(self) -> list[Quantisation]:
        """Smallest first. Files that share a quantisation go by their own names."""
        paths = sorted(without_drafts(list(filter(_is_a_model, self._sizes))), key=self._sizes.__getitem__)
        if not paths:
            raise InputError(f"{self.name} has no GGUF model. Look for a repository whose name ends in -GGUF")
        uses = Counter(map(_short_name, paths))
        names = (name if uses[name := _short_name(path)] == 1 else _stem(path) for path in paths)
        return [Quantisation(name, path, self._sizes[path]) for name, path in zip(names, paths, strict=True)]

    def find(self, wanted: str) -> Quantisation:
        word = _USUAL_TAG if wanted.lower() == "latest" else _first_part(wanted).lower()
        # Unsloth calls its own mix of a quantisation UD-Q4_K_M, and may offer no plain one.
        for meant in (word, f"ud-{word}"):
            for each in self.quantisations:
                spellings = each.name, _short_name(each.path), each.path, each.path.rpartition("/")[2]
                if meant in map(str.lower, spellings):
                    return each
        known = ", ".join(each.name for each in self.quantisations[:MAX_QUANTISATIONS])
        raise InputError(f"{self.name} has no {wanted}. It has {known}")

    def _header(self, path: str) -> Header:
        return self._web.header(f"{self._hub}/{self._id}/resolve/{self._revision}/{quote(path)}")

    @cached_property
    def projector(self) -> Header | None:
        """Ollama pulls one with the model. Of several, this is the one in 16 bits, or else the smallest."""
        paths = [path for path in self._sizes if "mmproj" in path.rpartition("/")[2].lower()]
        usual = min(paths, key=lambda path: ("f16" not in path.lower(), self._sizes[path]), default=None)
        return self._header(usual) if usual else None

    def profile(self, quantisation: Quantisation) -> Profile:
        return profile_from_header(self._header(quantisation.path), self.projector)
