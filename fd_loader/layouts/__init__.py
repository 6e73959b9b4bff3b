"""What an engine calls a rank's weights, and in what form it wants them."""

from __future__ import annotations

from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.errors import LoaderError
from fd_loader.layouts import checkpoint, trtllm
from fd_loader.planning.share import Share
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.lazy import LazyTensor


def plan(
    source: PathLike | Checkpoint,
    placement: Placement = Placement(),
    *,
    layout: str = "checkpoint",
    dtype: object = None,
    orientation: str | None = None,
    unfuse: bool = False,
    pad_vocab: bool = False,
) -> dict[str, LazyTensor]:
    """This rank's tensors, worked out from headers alone.

    `dtype` casts weights but not their scales. `orientation` turns linear weights to "paddle" (`[in, out]`) or
    "torch" (`[out, in]`). `unfuse` stores q, k, v, gate and up apart, and `pad_vocab` pads as FastDeploy does.
    """
    if layout == "trtllm":
        if orientation or unfuse or pad_vocab:
            raise LoaderError("the trtllm layout takes no orientation, unfuse or pad_vocab")
        return trtllm.tensors(Share(as_checkpoint(source), placement), dtype=dtype)
    if layout != "checkpoint":
        raise LoaderError(f"there is no layout {layout!r}")
    share = Share(as_checkpoint(source), placement, pad_vocab=pad_vocab)
    return checkpoint.tensors(share, dtype=dtype, orientation=orientation, unfuse=unfuse)
