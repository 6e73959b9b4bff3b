"""Turning weights into named parameters, quantized where the recipe says."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fd_loader.checkpoint.kv_scales import FP8_CACHE
from fd_loader.families.modules import Module
from fd_loader.host.memory import Array
from fd_loader.layouts.fastdeploy.quirks import Quirks
from fd_loader.layouts.supply import Supply
from fd_loader.pipeline.filler import Filler
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight
from fd_loader.quantize.methods import for_machete, is_quantized_as, machete_group, quantized
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.dtypes import FLOAT32, FLOATS, FP8
from fd_loader.tensor.lazy import LazyTensor, compute

_FP8_PARTS = {"quant_weight": "weight", "weight_scale": "weight_scale_inv"}


class Parameters(dict[str, LazyTensor]):
    """Those made so far, with all that each block needs to add its own."""

    def __init__(self, share: Share, recipe: Recipe, quirks: Quirks) -> None:
        self.share, self.recipe, self.quirks = share, recipe, quirks
        self.dtype = FLOATS[recipe.dtype]
        weights = [_as_block_fp8(weight) for weight in share.unstacked(share.weights)]
        self.towers = [weight for weight in weights if self._in_tower(weight)]
        others = (weight for weight in weights if not self._in_tower(weight))
        self.supply = Supply(share, "FastDeploy's model has no parameter for", others)
        self._linears: dict[str, Weight] = {}

    def add_norm(self, name: str, layer: int | None, held: str, fp32: bool = False) -> None:
        weight = self.supply.take(layer, held, dtype=FLOAT32 if fp32 else self.dtype)
        self._add(name, self.supply.only(weight, "weight", "bias"))

    def add_linear(self, name: str, layer: int | None, *held: str) -> Weight:
        """A linear layer that fuses these projections. Returns its weight without the bias."""
        return self.add_weight(name, self.supply.take(layer, *held, dtype=self.dtype))

    def add_weight(self, name: str, weight: Weight) -> Weight:
        self._linears[name] = self.add_bias(name, weight)
        return self._linears[name]

    def add_unquantized(self, name: str, weight: Weight) -> None:
        self[f"{name}.weight"] = self.supply.plain(self.add_bias(name, weight)).transpose()

    def add_bias(self, name: str, weight: Weight) -> Weight:
        """A linear layer's bias, if it has one. Returns the rest of the weight."""
        parts, model = dict(weight.parts), self.share.index.model
        if (bias := parts.pop("bias", None)) and weight.module:
            # Where the inputs are cut, every rank adds the bias before the all-reduce sums them.
            fraction = weight.module.size("in") / (model.top if weight.layer is None else model.layer)[weight.key].size(
                "in"
            )
            self[f"{name}.bias"] = bias if fraction == 1 else _scaled(bias, fraction)
        return weight.changed(weight.module, parts)

    def as_held(self, name: str, weight: Weight, method: str | None) -> Mapping[str, LazyTensor]:
        """The parts in which a server holds an `[out, in]` weight. One that is quantized so already stays as it is."""
        if is_quantized_as(weight.parts, method):
            return {part: t if part == "weight" else t.astype(FLOAT32) for part, t in weight.parts.items()}
        matrix = self.supply.plain(weight)
        return quantized(name, matrix, method) if method else {"weight": matrix.transpose()}

    def finish(self) -> dict[str, LazyTensor]:
        """Linears come last, since plain wint8 and wint4 give every Machete layer the last one's group size."""
        methods = {name: self.recipe.method(name, self.quirks.root) for name in self._linears}
        eligible = {
            name: self.supply.plain(w) for name, w in self._linears.items() if self.recipe.machete and methods[name]
        }
        groups = {name: group for name, matrix in eligible.items() if (group := machete_group(matrix))}
        if groups and self.recipe.machete == "shared":
            groups = dict.fromkeys(groups, list(groups.values())[-1])
        for name, weight in self._linears.items():
            if (method := methods[name]) and name in groups:
                self._add(name, for_machete(f"{name}.weight", eligible[name], method, groups[name]))
            else:
                self._add(name, self.as_held(f"{name}.weight", weight, method))
        self.supply.check_all_taken(kv_scales_used=self.recipe.kv_cache == FP8_CACHE)
        return dict(self)

    def _in_tower(self, weight: Weight) -> bool:
        return weight.layer is None and self.share.index.in_tower(weight)

    def _add(self, name: str, parts: Mapping[str, LazyTensor]) -> None:
        self.update((f"{name}.{part}", tensor) for part, tensor in parts.items())


def _as_block_fp8(weight: Weight) -> Weight:
    """Block FP8 in Paddle's spelling, under PyTorch's names for its parts."""
    codes, scales = weight.parts.get("quant_weight"), weight.parts.get("weight_scale")
    if not (weight.module and codes and scales and codes.dtype == FP8 and scales.ndim == 2):
        return weight
    parts = {_FP8_PARTS.get(part, part): tensor for part, tensor in weight.parts.items()}
    return weight.changed(_with_inputs_first(weight.module), parts)


@lru_cache(maxsize=64)  # the cutter remembers its work by module, so equal ones must be the same one
def _with_inputs_first(module: Module) -> Module:
    return replace(module, input_first=True)


def _scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    def run(filler: Filler, out: Array) -> None:
        out[...] = filler.fetch(tensor).astype(FLOAT32) * np.float32(factor)

    return compute(run, [tensor], [(tensor.shape, tensor.dtype)])[0]
