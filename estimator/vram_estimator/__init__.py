"""How much GPU memory Ollama and llama.cpp allocate for a model, from its header alone.

The names below are the library's public surface. See docs/library.md.
"""

from vram_estimator.answers import estimate, fit
from vram_estimator.files import profile_from_file
from vram_estimator.pricing import CardShare, Estimate
from vram_estimator.profile import Profile, profile_from_show
from vram_estimator.settings import Settings
from vram_estimator.units import InputError, parse_size, parse_tokens

__all__ = [
    "CardShare",
    "Estimate",
    "InputError",
    "Profile",
    "Settings",
    "estimate",
    "fit",
    "parse_size",
    "parse_tokens",
    "profile_from_file",
    "profile_from_show",
]
