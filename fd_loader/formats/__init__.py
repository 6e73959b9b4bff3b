"""File formats. Each maps the names in one file to lazy tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from fd_loader.formats import gguf, pdparams, pytorch, safetensors
from fd_loader.tensor.lazy import LazyTensor

READERS: dict[str, Callable[[Path], Mapping[str, LazyTensor]]] = {
    ".safetensors": safetensors.read,
    ".pdparams": pdparams.read,
    ".bin": pytorch.read,
    ".gguf": gguf.read,
}
"""By file suffix, in order of preference."""
