"""What an engine calls a rank's weights, and in what form it wants them."""

from __future__ import annotations

from typing import Any

from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.layouts import checkpoint, fastdeploy, trtllm
from fd_loader.planning.share import Share
from fd_loader.quantize.recipe import Quantization, Recipe
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.lazy import LazyTensor

_OPTIONS = {
    "checkpoint": ("dtype", "orientation", "unfuse", "pad_vocab"),
    "fastdeploy": ("dtype", "quantization", "arch", "machete", "lm_head_fp32", "moe_gate_fp32"),
    "trtllm": ("dtype", "embedding_axis"),
}


def plan(
    source: PathLike | Checkpoint,
    placement: Placement = Placement(),
    *,
    layout: str = "checkpoint",
    quantization: Quantization = None,
    arch: int | None = None,
    dtype: object = None,
    **options: Any,
) -> dict[str, LazyTensor]:
    """This rank's tensors, worked out from headers alone. `dtype` casts weights, but never their scales.

    | Layout | Options |
    | --- | --- |
    | checkpoint | `orientation` ("paddle" is `[in, out]`, "torch" `[out, in]`), `unfuse`, `pad_vocab` |
    | fastdeploy | `quantization`, `arch`, `machete`, `lm_head_fp32`, `moe_gate_fp32` |
    | trtllm | `embedding_axis` |
    """
    if layout not in _OPTIONS:
        raise LoaderError(f"there is no layout {layout!r}; choose from {listing(_OPTIONS)}")
    given = {"quantization": quantization, "arch": arch, **options}
    if foreign := [name for name, value in given.items() if value is not None and name not in _OPTIONS[layout]]:
        raise LoaderError(f"the {layout} layout takes no {listing(foreign)}; it takes {listing(_OPTIONS[layout])}")
    options = {name: value for name, value in options.items() if value is not None}
    opened = as_checkpoint(source)
    if layout == "fastdeploy":
        recipe = Recipe.of(opened.config, quantization, arch, dtype=dtype, **options)
        return fastdeploy.tensors(fastdeploy.share_for(opened, placement, recipe), recipe)
    if layout == "trtllm":
        return trtllm.tensors(Share(opened, placement), dtype=dtype, **options)
    share = Share(opened, placement, pad_vocab=options.pop("pad_vocab", False))
    return checkpoint.tensors(share, dtype=dtype, **options)
