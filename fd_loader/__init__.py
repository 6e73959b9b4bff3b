"""Load exactly one rank's weights, at the speed of the hardware."""

from fd_loader.cache import cached
from fd_loader.checkpoint.dequantizing import dequantize
from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.checkpoint.writing import save
from fd_loader.errors import LoaderError
from fd_loader.launch import agree
from fd_loader.layouts import plan
from fd_loader.loading.by_name import Weights
from fd_loader.loading.delivery import load, load_into, stream
from fd_loader.offload.expert_store import ExpertStore
from fd_loader.pipeline import eager as _eager  # noqa: F401  It supplies `LazyTensor.numpy`.
from fd_loader.placement import Placement
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.lazy import LazyTensor

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "ExpertStore",
    "LazyTensor",
    "LoaderError",
    "Placement",
    "Weights",
    "agree",
    "block_type",
    "cached",
    "dequantize",
    "load",
    "load_into",
    "open_checkpoint",
    "plan",
    "save",
    "stream",
]
