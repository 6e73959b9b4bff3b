"""The `checkpoint` layout: the file's own names, orientation and types, cut for the rank."""

from __future__ import annotations

from collections.abc import Sequence

from fd_loader.errors import LoaderError
from fd_loader.families.purposes import cast_all
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.lazy import LazyTensor

_INPUT_FIRST = {"paddle": True, "torch": False}


def tensors(
    share: Share,
    weights: Sequence[Weight] | None = None,
    *,
    dtype: object = None,
    orientation: str | None = None,
    unfuse: bool = False,
) -> dict[str, LazyTensor]:
    """The share's weights by name, or `weights` that were made from them."""
    if orientation is not None and orientation not in _INPUT_FIRST:
        raise LoaderError(f'orientation must be "paddle" ([in, out]) or "torch" ([out, in]), not {orientation!r}')
    wanted = None if dtype is None else float_dtype(dtype)
    weights = share.weights if weights is None else weights
    if unfuse:
        weights = [part for weight in weights for part in share.cutter.unfused(weight)]
    if orientation is not None:
        weights = [_oriented(share, weight, _INPUT_FIRST[orientation]) for weight in weights]
    planned = {weight.tensor_name(part): tensor for weight in weights for part, tensor in weight.parts.items()}
    return planned if wanted is None else cast_all(planned, wanted)


def _oriented(share: Share, weight: Weight, input_first: bool) -> Weight:
    if not weight.lacks_rule:
        return share.cutter.oriented(weight, input_first)
    if weight.has_matrix:
        raise share.index.no_rule(weight, "whether it is a linear layer's matrix", "load it without `orientation`")
    return weight
