"""The size of each tensor type. The generated function carries the table instead of importing `gguf`."""

from gguf.constants import GGML_QUANT_SIZES

# name -> (elements per block, bytes per block)
TYPE_SIZES: dict[str, tuple[int, int]] = {kind.name: size for kind, size in GGML_QUANT_SIZES.items()}
