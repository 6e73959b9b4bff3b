"""The `checkpoint` layout: the file's own names, orientation and types, cut for the rank."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fd_loader.errors import LoaderError
from fd_loader.planning.share import Share
from fd_loader.sharding.modules import Kind
from fd_loader.sharding.purposes import cast_all
from fd_loader.sharding.weights import Weight, apply
from fd_loader.tensor.blocks import block_type
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.lazy import LazyTensor

_INPUT_FIRST = {"paddle": True, "torch": False}


def tensors(
    share: Share, *, dtype: object = None, orientation: str | None = None, unfuse: bool = False
) -> dict[str, LazyTensor]:
    if orientation is not None and orientation not in _INPUT_FIRST:
        raise LoaderError(f'orientation must be "paddle" ([in, out]) or "torch" ([out, in]), not {orientation!r}')
    wanted = None if dtype is None else float_dtype(dtype)
    weights = share.weights
    if unfuse:
        weights = [part for weight in weights for part in _unfused(share, weight)]
    planned = {}
    for weight in weights:
        parts = weight.parts if orientation is None else _oriented(share, weight, _INPUT_FIRST[orientation])
        for part, tensor in parts.items():
            planned[weight.tensor_name(part)] = tensor
    return planned if wanted is None else cast_all(planned, wanted)


def _unfused(share: Share, weight: Weight) -> Iterator[Weight]:
    """`qkv_proj` as `q_proj`, `k_proj` and `v_proj`; `up_gate_proj` as `gate_proj` and `up_proj`."""
    module = weight.module
    if not module or module.stacked or len(module.outputs) == 1 or not module.outputs[0].name:
        yield weight
        return
    oriented = replace(module, input_first=share.cutter.input_first(weight), runs=1)
    for span, cut in zip(module.outputs, share.cutter.projections(weight), strict=True):
        part = weight.changed(replace(oriented, outputs=(span,)), apply(cut, weight.parts))
        part.name = f"{weight.name.rpartition('.')[0]}.{span.name}"
        yield part


def _oriented(share: Share, weight: Weight, input_first: bool) -> dict[str, LazyTensor]:
    module = weight.module
    if module is None or weight.lacks_rule:
        if weight.has_matrix:
            question = "whether it is a linear layer's matrix"
            raise share.survey.no_rule(weight, question, "load it without `orientation`")
        return weight.parts
    matrix = module.kind in (Kind.LINEAR, Kind.ROUTER, Kind.HEAD) and "weight" in weight.parts
    if not matrix or share.cutter.input_first(weight) == input_first:
        return weight.parts
    if block := block_type(weight.parts["weight"].dtype):
        raise LoaderError(f"{weight} is packed as {block.name} and cannot be transposed; plan `dequantize(checkpoint)`")
    turned = {part for part, tensor in weight.parts.items() if tensor.ndim == 2 + module.stacked and "weight" in part}
    return {part: tensor.transpose() if part in turned else tensor for part, tensor in weight.parts.items()}
