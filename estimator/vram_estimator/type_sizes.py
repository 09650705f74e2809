"""GGUF's type tables, from the `gguf` package. The generated function carries TYPE_SIZES instead."""

import importlib.util
from importlib.machinery import PathFinder
from types import ModuleType


def _constants() -> ModuleType:
    """Importing the package imports NumPy, which takes longer than a whole estimate. This module needs none of it."""
    package = importlib.util.find_spec("gguf")
    spec = package and PathFinder.find_spec("constants", package.submodule_search_locations)
    if not spec or not spec.loader:
        raise ModuleNotFoundError("vram_estimator needs the gguf package", name="gguf")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_GGUF = _constants()
TYPE_NAMES: dict[int, str] = {kind.value: kind.name for kind in _GGUF.GGMLQuantizationType}
# name -> (elements per block, bytes per block)
TYPE_SIZES: dict[str, tuple[int, int]] = {kind.name: size for kind, size in _GGUF.GGML_QUANT_SIZES.items()}
VALUE_TYPES: dict[str, int] = {kind.name: kind.value for kind in _GGUF.GGUFValueType}
