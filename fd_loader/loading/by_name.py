"""Weights by name, for model code that builds itself layer by layer."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.quantization import with_quantization
from fd_loader.checkpoint.reading import Checkpoint, PathLike, open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.families.modules import InexactCutError, Kind, Module, Side, Span
from fd_loader.families.purposes import cast, cast_all
from fd_loader.loading import paddle_side
from fd_loader.placement import Placement
from fd_loader.planning.cutter import Cutter
from fd_loader.planning.model_index import ModelIndex
from fd_loader.planning.packing import MATRICES, Packing
from fd_loader.planning.schemes import STATED_SHAPE
from fd_loader.planning.weights import SHARED_PARTS, Weight, fuse
from fd_loader.tensor.dtypes import INT8, float_dtype
from fd_loader.tensor.lazy import LazyTensor, as_lazy

Parts = dict[str, LazyTensor]


class Weights:
    """One rank's view of a checkpoint, or of a mapping of arrays or Paddle tensors. All results are lazy.

    `dtype` applies to weights and biases, never to scales or packed data. `config` adds to or replaces the keys of
    `config.json`. `input_first` says whether matrices that the model's family does not know are `[in, out]`.
    """

    def __init__(
        self,
        source: PathLike | Mapping[str, Any],
        placement: Placement = Placement(),
        *,
        dtype: object = None,
        config: Mapping[str, Any] | None = None,
        input_first: bool | None = None,
    ) -> None:
        source = source if isinstance(source, Mapping) else open_checkpoint(source)
        stored = Config(origin="the config")
        if isinstance(source, Checkpoint):
            if len(source.ranks) > 1:
                raise LoaderError(f"{source.folder} is cut into ranks already; use `plan`, or the uncut checkpoint")
            stored = source.config
        self._tensors = {name: _lazy(value) for name, value in source.items()}
        self.config = with_quantization(replace(stored, values={**stored.values, **(config or {})}), self._tensors)
        self.placement = placement
        self._dtype = None if dtype is None else float_dtype(dtype)
        self._input_first = input_first
        self._index = ModelIndex(self._tensors, self.config)
        self._cutter = Cutter(Packing(self.config), self._index.main.weights)
        if self._index.is_tolerant:
            try:
                self._cutter.check_shapes()
            except LoaderError as misfit:  # a variant of the family, which its shapes must describe
                self._index = ModelIndex(self._tensors, self.config, str(misfit))
                self._cutter = Cutter(Packing(self.config), self._index.main.weights)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str) -> LazyTensor:
        """One whole tensor."""
        if name not in self._tensors:
            raise _absent("tensor", name, self._tensors)
        return cast(name, self._tensors, self._dtype)

    def shard(self, name: str, axis: int, start: int = 0, stop: int | None = None) -> LazyTensor:
        """This rank's equal share of one tensor along `axis`, or of the indices `start` to `stop` along it."""
        tensor = self.tensor(name)
        try:
            tensor = tensor.narrow(axis, start, stop)
            span = Span(tensor.shape[axis], noun=f"indices along axis {axis}")
            share = span.share(self.placement.tp_size, self.placement.tp_rank)
        except LoaderError as error:
            raise LoaderError(f"{name}: {error}") from None
        return tensor.narrow(axis, share.start, share.stop)

    def replicated(self, prefix: str, *others: str) -> Parts:
        """All tensors of a linear layer by part, whole. Several layers are fused along their outputs."""
        return self._fused([self._weight(each, None) for each in (prefix, *others)])

    def column(self, prefix: str, *others: str, sizes: Sequence[int] = ()) -> Parts:
        """This rank's outputs of a linear layer. Several layers are each cut, then fused.

        `sizes` gives the projections within a layer that is stored fused, where its family does not.
        """
        if sizes and others:
            raise LoaderError(f"sizes describes one fused layer, and {1 + len(others)} were named")
        return self._fused([self._cut(self._weight(each, "out", sizes)) for each in (prefix, *others)])

    def row(self, prefix: str) -> Parts:
        """This rank's inputs of a linear layer. A bias is whole, to be added after the ranks' results are summed."""
        return self._fused([self._cut(self._weight(prefix, "in"))])

    def _weight(self, prefix: str, side: Side | None, sizes: Sequence[int] = ()) -> Weight:
        """A layer as its family describes it, heads and all, if that cuts it on `side`; else as its shapes do."""
        weight = self._index.weights.get(prefix)
        if weight is None:
            raise _absent("layer", prefix, self._index.weights)
        matrix = next((part for part in MATRICES if part in weight.parts), None)
        if matrix is None:
            raise LoaderError(f"{prefix} is no linear layer: it has {listing(weight.parts)}; use `tensor` or `shard`")
        module = weight.module
        if module is None or weight.lacks_rule:
            out, into = map(Span, _stored_sizes(weight.parts))
            module = Module(Kind.LINEAR, (out,), into, routed=weight.expert is not None, input_first=self._input_first)
        weight = weight.changed(module, weight.parts)
        if side and module.cut == side and not sizes:
            return weight
        lengths = zip(self._cutter.axes(weight)[matrix], weight.parts[matrix].shape, strict=True)
        features = {axis.side: module.size(axis.side) or axis.features(n) for axis, n in lengths if axis.side}
        if sizes and (min(sizes) < 1 or sum(sizes) != features["out"]):
            raise LoaderError(f"{prefix} has {features['out']} outputs, which sizes {list(sizes)} do not make up")
        outputs = tuple(Span(size, noun="outputs") for size in sizes or [features["out"]])
        inputs, input_first = Span(features["in"], noun="inputs"), self._cutter.input_first(weight)
        module = replace(
            module, outputs=outputs, inputs=inputs, cut=side, input_first=input_first, bias_once=False, runs=1
        )
        return weight.changed(module, weight.parts)

    def _cut(self, weight: Weight) -> Weight:
        placement = self.placement
        routed = weight.module and weight.module.routed
        size, rank = placement.expert_tp if routed else (placement.tp_size, placement.tp_rank)
        try:
            return self._cutter.cut(weight, size, rank)
        except InexactCutError as error:
            raise InexactCutError(f"{error}; use another tensor-parallel size, or `replicated`") from None

    def _fused(self, weights: Sequence[Weight]) -> Parts:
        typed = [
            weight.changed(
                weight.module, dict(zip(weight.parts, cast_all(weight.named(), self._dtype).values(), strict=True))
            )
            for weight in weights
        ]
        parts = fuse(typed, self._cutter.axes).parts
        # What the layers must share is small, and is read now so that a difference is refused now.
        return {
            part: as_lazy(t.numpy()) if len(weights) > 1 and part in SHARED_PARTS else t for part, t in parts.items()
        }


def _stored_sizes(parts: Mapping[str, LazyTensor]) -> list[int]:
    """A layer's outputs and inputs where it takes values to tell them, and otherwise 0."""
    if (stated := parts.get(STATED_SHAPE)) and stated.shape == (2,):
        return [max(0, int(size)) for size in stated.numpy()]
    return [0, _unpacked_inputs(parts["quant_weight"]) if "quant_weight" in parts else 0]


def _unpacked_inputs(codes: LazyTensor) -> int:
    """The rows of a W4A8 matrix with one code to a byte, and otherwise 0. Only its values tell one from two."""
    if codes.dtype != INT8 or codes.ndim != 2 or not codes.nbytes:
        return 0
    row = codes.select(0, 0).numpy()
    return codes.shape[0] if row.any() and row.min() >= -8 and row.max() < 8 else 0


def _lazy(value: Any) -> LazyTensor:
    if "paddle" in sys.modules and isinstance(value, sys.modules["paddle"].Tensor):
        value = value.numpy().view(paddle_side().numpy_dtype(value))
    return as_lazy(value)


def _absent(noun: str, name: str, names: Mapping[str, object]) -> LoaderError:
    similar = difflib.get_close_matches(name, [each for each in names if each[-4:] == name[-4:]] or names, n=1)
    return LoaderError(f"the checkpoint has no {noun} {name}" + (f"; the closest is {similar[0]}" if similar else ""))
