"""A weight with all its tensors, and the operations that keep them in step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fd_loader.checkpoint import kv_scales
from fd_loader.errors import LoaderError, listing
from fd_loader.families.modules import Module, Side
from fd_loader.families.purposes import is_activation_scale, is_positional
from fd_loader.host.memory import Array
from fd_loader.pipeline.filler import Filler
from fd_loader.planning.axes import Axes
from fd_loader.planning.schemes import STATED_SHAPE
from fd_loader.tensor.dtypes import DType
from fd_loader.tensor.lazy import LazyTensor, Shape, broadcast, compute, concat, from_array, stack, take

Cut = dict[str, tuple[int, list[range]]]
"""For each part that a cut touches: the stored axis, and the indices to keep."""

_Refuse = Callable[[object], LoaderError]
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("activation_scale", "act_scale", "input_scale", "in_scale")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale", "input_scale_2", "input_global_scale")
SHARED_PARTS = (*_INPUT_SCALES, *_GLOBAL_SCALES, "input_zero_point", "pre_quant_scale", "g_idx", "weight_g_idx")
"""A fused matrix has one of each for all its projections."""


class Weight(NamedTuple):
    """The tensors of one module, by part: `weight`, `bias`, `weight_scale_inv` and so on."""

    name: str
    """What its tensors' names start with."""
    key: str
    """What its family calls it: the name within the layer, with `#<group>` for an expert's number."""
    module: Module | None
    """None if no rule covers it."""
    parts: Mapping[str, LazyTensor]
    suffixes: Mapping[str, str]
    """What follows `name` for each part, where that is not a dot and the part."""
    layer: int | None = None
    expert: int | None = None

    @property
    def lacks_rule(self) -> bool:
        """Nothing is known of it, or only that it stacks experts."""
        return self.module is None or (self.module.stacked and not self.module.cut)

    @property
    def has_matrix(self) -> bool:
        return any(sum(size > 1 for size in tensor.shape) > 1 for tensor in self.parts.values())

    @property
    def suits_every_rank(self) -> bool:
        """Whether it needs no rule: it has only single values, activation scales and rotary frequencies."""
        return all(
            tensor.nbytes <= tensor.dtype.itemsize or is_activation_scale(name) or is_positional(name)
            for name, tensor in self.named().items()
        )

    @property
    def is_kv_scale(self) -> bool:
        """Whether it has nothing but the KV cache's scales and zero points."""
        return self.key.startswith(kv_scales.FASTDEPLOY_MODULES) or all(map(kv_scales.is_attention_part, self.named()))

    def named(self) -> dict[str, LazyTensor]:
        return {self.tensor_name(part): tensor for part, tensor in self.parts.items()}

    def tensor_name(self, part: str) -> str:
        return self.name + self.suffixes.get(part, f".{part}")

    def changed(self, module: Module | None, parts: Mapping[str, LazyTensor]) -> Weight:
        return Weight(self.name, self.key, module, parts, self.suffixes, self.layer, self.expert)

    def resized(self, module: Module, parts: Mapping[str, LazyTensor]) -> Weight:
        """`changed`, for a module of another size. A part that states the size states the new one."""
        if stated := parts.get(STATED_SHAPE):
            sizes = (module.size("out"), module.size("in"))
            if 0 in sizes or stated.shape[-1:] != (2,):
                raise LoaderError(f"no rule says what {self.tensor_name(STATED_SHAPE)} becomes; load it as it is")
            parts = {**parts, STATED_SHAPE: _constant(sizes, stated.shape, stated.dtype)}
        return self.changed(module, parts)

    def __str__(self) -> str:
        return self.tensor_name("weight" if "weight" in self.parts else next(iter(self.parts)))


@lru_cache(maxsize=256)
def _constant(row: tuple[int, ...], shape: Shape, dtype: DType) -> LazyTensor:
    return from_array(np.full(shape, row, dtype))


def translate(module: Module, axes: Mapping[str, Axes], side: Side, features: Sequence[range]) -> Cut:
    """Logical features as stored indices. A cut through a block or a packed word is refused."""
    total = module.size(side)
    return {
        part: (position, [axis.indices(run, total) for run in features])
        for part, form in axes.items()
        for position, axis in enumerate(form)
        if axis.side == side
    }


def apply(cut: Cut, parts: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {part: take(tensor, *cut[part]) if part in cut else tensor for part, tensor in parts.items()}


def fuse(weights: Sequence[Weight], describe: Callable[[Weight], Mapping[str, Axes]]) -> Weight:
    """Projections of the same input as one weight, under the first one's name, their outputs end to end."""
    first = weights[0]
    if len(weights) == 1:
        return first
    modules = [weight.module for weight in weights if weight.module]
    axes = [describe(weight) for weight in weights]
    parts = {part: weight.parts[part] for weight in weights for part in kv_scales.PARTS & weight.parts.keys()}

    def refuse(reason: object) -> LoaderError:
        return LoaderError(f"{listing(weight.name for weight in weights)} cannot be fused: {reason}; load them apart")

    try:
        if len({frozenset(weight.parts) - kv_scales.PARTS for weight in weights}) > 1:
            raise LoaderError(f"they have different tensors, {listing(sorted(weight.parts) for weight in weights)}")
        module = _fused_module(*modules)
        for part in first.parts:
            if part == STATED_SHAPE:
                parts[part] = first.parts[part]
            elif part not in kv_scales.PARTS:
                tensors = [weight.parts[part] for weight in weights]
                parts[part] = _fused(part, tensors, [each[part] for each in axes], modules, refuse)
    except LoaderError as error:
        raise refuse(error) from None
    return first.resized(module, parts)


@lru_cache(maxsize=256)  # thousands of experts have the same modules
def _fused_module(*modules: Module) -> Module:
    if any(module.runs != 1 for module in modules):
        raise LoaderError("Q, K and V are not known to lie end to end in one of them")
    if len(inputs := {module.size("in") for module in modules}) > 1:
        raise LoaderError(f"they have {listing(sorted(inputs))} inputs")
    return replace(modules[0], outputs=tuple(span for module in modules for span in module.outputs))


def _fused(
    part: str, tensors: list[LazyTensor], forms: list[Axes], modules: list[Module], refuse: _Refuse
) -> LazyTensor:
    sizes = [module.size("out") for module in modules]
    positions = [next((n for n, axis in enumerate(form) if axis.side == "out"), None) for form in forms]
    for form, at, size in zip(forms[:-1], positions, sizes, strict=False):
        if at is not None and (form[at].sealed or size % form[at].logical):
            raise LoaderError(f"{size} outputs end inside a {form[at].block} of {form[at].logical}")
    # Shapes that can be joined are not enough: scales of blocks and of groups may have as many columns.
    if len({1 if at is None else form[at].logical for form, at in zip(forms, positions, strict=True)}) > 1:
        raise LoaderError(f"their {part} are of different schemes")
    if part in _WEIGHT_SCALES and None in positions:
        # A scale for a whole matrix becomes one for each output, shaped as the others' are if they have such.
        experts = tensors[0].shape[:1] if modules[0].stacked else ()
        shaped = [(tensor.shape, at) for tensor, at in zip(tensors, positions, strict=True) if at is not None]
        shape, position = shaped[0] if shaped else ((*experts, 1), len(experts))
        tensors = [
            _spread(tensor, (*shape[:position], size, *shape[position + 1 :])) if at is None else tensor
            for tensor, at, size in zip(tensors, positions, sizes, strict=True)
        ]
    elif positions[0] is None:
        return _shared(part, tensors, refuse)
    else:
        position = positions[0]
    return concat(tensors, position)


def _spread(scale: LazyTensor, shape: Shape) -> LazyTensor:
    """One value, or one for each expert of a stack, repeated to fill `shape`."""
    if scale.nbytes == scale.dtype.itemsize:
        return broadcast(scale, shape)
    return stack(broadcast(scale.select(0, expert), shape[1:]) for expert in range(shape[0]))


def _shared(part: str, tensors: list[LazyTensor], refuse: _Refuse) -> LazyTensor:
    """A part that must be equal in all. But their input is quantized once, so its largest scale serves."""
    first = tensors[0]
    if any(tensor.shape != first.shape for tensor in tensors):
        raise LoaderError(f"their {part} differ")

    def run(filler: Filler, out: Array) -> None:
        arrays = list(map(filler.fetch, tensors))
        if part not in _INPUT_SCALES and not all(np.array_equal(arrays[0], array) for array in arrays[1:]):
            raise refuse(f"their {part} differ")
        out[...] = np.max(arrays, axis=0)

    return compute(run, tensors, [(first.shape, first.dtype)])[0]
