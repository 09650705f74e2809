"""Vision and audio towers, inside a model's file or in a projector beside it."""

from dataclasses import dataclass

from vram_estimator.header import Header

# A tower with no fixed image size is given the largest picture that the engines reserve for.
_FREE_SIZE_PATCHES = 5184
# Qwen's towers state a size, but take pictures of any. This is what llama-server reserves for.
_QWEN_PATCHES = 8464


@dataclass(frozen=True)
class Tower:
    weights_bytes: int
    patches: int
    width: int
    hidden_width: int
    heads: int
    gated: bool

    def compute_bytes(self, flash: bool, in_ram: bool = False) -> int:
        """The buffer for encoding one picture."""
        feed_forward = (3 if self.gated else 1) * self.hidden_width + 4 * self.width
        attention = 6 * self.width + (0 if flash else self.heads * self.patches)
        return 4 * self.patches * max(feed_forward, attention) + in_ram * self.width * self.hidden_width


def _tower(header: Header, weights_bytes: int) -> Tower:
    side = header.count("vision.image_size") // max(1, header.count("vision.patch_size", 14))
    width = header.count("vision.embedding_length", 1152)
    hidden_width = header.count("vision.feed_forward_length") or 4 * width
    heads = header.count("vision.attention.head_count", 16)
    gated = "v.blk.0.ffn_gate.weight" in header.tensors
    is_qwen = str(header.metadata.get("clip.projector_type", header.architecture)).startswith("qwen")
    patches = _QWEN_PATCHES if is_qwen else side * side or _FREE_SIZE_PATCHES
    return Tower(weights_bytes, patches, width, hidden_width, heads, gated)


def tower_inside(header: Header) -> Tower | None:
    size = sum(t.size_bytes for name, t in header.tensors.items() if name.startswith(("v.", "mm.", "a.", "s.")))
    return _tower(header, size) if size else None


def tower_of_projector(header: Header) -> Tower:
    """/api/show lists no tensors for a projector, only its parameter count. Projectors are stored as F16."""
    parameters = header.metadata.get("general.parameter_count")
    listed = sum(tensor.size_bytes for tensor in header.tensors.values())
    return _tower(header, listed or (2 * parameters if isinstance(parameters, int) else 0))
