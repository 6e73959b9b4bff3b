"""What an engine calls a rank's weights, and in what form it wants them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.layouts import checkpoint, fastdeploy, paddleformers, trtllm
from fd_loader.placement import Placement
from fd_loader.planning.share import share_of
from fd_loader.quantize.recipe import Quantization, Recipe
from fd_loader.tensor.lazy import LazyTensor

_OPTIONS = {
    "checkpoint": ("dtype", "orientation", "unfuse", "pad_vocab"),
    "fastdeploy": ("dtype", "quantization", "arch", "machete", "lm_head_fp32", "moe_gate_fp32"),
    "paddleformers": ("dtype",),
    "trtllm": ("dtype", "embedding_axis"),
}
_FLAGS = ("unfuse", "pad_vocab", "machete", "lm_head_fp32", "moe_gate_fp32")


def check_options(layout: str, options: Mapping[str, object]) -> None:
    """Another layout's option may be given as None. One that no layout has is refused whatever its value."""
    for name, value in options.items():
        if name not in _OPTIONS[layout] and (value is not None or not any(name in own for own in _OPTIONS.values())):
            raise LoaderError(f"the {layout} layout takes no {name}; it takes {listing(_OPTIONS[layout])}")
        if name in _FLAGS and value not in (None, True, False):
            raise LoaderError(f"{name} must be True or False, not {value!r}")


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
    | paddleformers | none |
    | trtllm | `embedding_axis` |
    """
    if layout not in _OPTIONS:
        raise LoaderError(f"there is no layout {layout!r}; choose from {listing(_OPTIONS)}")
    check_options(layout, {"quantization": quantization, "arch": arch, **options})
    options = {name: value for name, value in options.items() if value is not None}
    opened = as_checkpoint(source)
    if layout == "fastdeploy":
        recipe = Recipe.of(opened.config, quantization, arch, dtype=dtype, **options)
        return fastdeploy.tensors(fastdeploy.share_for(opened, placement, recipe), recipe)
    if layout == "paddleformers":
        return paddleformers.tensors(opened, placement, dtype=dtype)
    if layout == "trtllm":
        return trtllm.tensors(share_of(rank_inputs(opened, placement)), dtype=dtype, **options)
    share = share_of(rank_inputs(opened, placement), pad_vocab=options.pop("pad_vocab", False))
    return checkpoint.tensors(share, dtype=dtype, **options)
