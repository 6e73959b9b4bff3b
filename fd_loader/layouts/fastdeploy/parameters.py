"""Turning weights into named parameters, quantized where the recipe says."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fd_loader.checkpoint.kv_scales import FP8_CACHE
from fd_loader.host.memory import Array
from fd_loader.layouts.fastdeploy.quirks import Quirks
from fd_loader.layouts.supply import Supply
from fd_loader.pipeline.filler import Filler
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight
from fd_loader.quantize.methods import for_machete, is_quantized_as, machete_group, quantized
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.dtypes import FLOAT32, FLOATS
from fd_loader.tensor.lazy import LazyTensor, compute


class Parameters(dict[str, LazyTensor]):
    """Those made so far, with all that each block needs to add its own."""

    def __init__(self, share: Share, recipe: Recipe, quirks: Quirks) -> None:
        self.share, self.recipe, self.quirks = share, recipe, quirks
        self.dtype = FLOATS[recipe.dtype]
        self.supply = Supply(share, "FastDeploy's model has no parameter for", share.unstacked(share.weights))
        self._linears: dict[str, Weight] = {}

    def add_norm(self, name: str, layer: int | None, held: str) -> None:
        weight = self.supply.take(layer, held, dtype=self.dtype)
        self._add(name, self.supply.only(weight, "weight", "bias"))

    def add_linear(self, name: str, layer: int, *held: str) -> Weight:
        """A linear layer that fuses these projections. Returns its weight without the bias."""
        weight = self.supply.take(layer, *held, dtype=self.dtype)
        parts = dict(weight.parts)
        if (bias := parts.pop("bias", None)) and weight.module:
            # Where the inputs are cut, every rank adds the bias before the all-reduce sums them.
            fraction = weight.module.size("in") / self.share.index.model.layer[weight.key].size("in")
            self[f"{name}.bias"] = bias if fraction == 1 else _scaled(bias, fraction)
        self._linears[name] = weight.changed(weight.module, parts)
        return self._linears[name]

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

    def _add(self, name: str, parts: Mapping[str, LazyTensor]) -> None:
        self.update((f"{name}.{part}", tensor) for part, tensor in parts.items())


def _scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    def run(filler: Filler, out: Array) -> None:
        out[...] = filler.fetch(tensor).astype(FLOAT32) * np.float32(factor)

    return compute(run, [tensor], [(tensor.shape, tensor.dtype)])[0]
