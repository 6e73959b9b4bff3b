"""A weight with all its tensors, and the operations that keep them in step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fd_loader.sharding.modules import Module, Side
from fd_loader.sharding.packing import Axes
from fd_loader.tensor.lazy import LazyTensor, take

Cut = dict[str, tuple[int, list[range]]]
"""For each part that a cut touches: the stored axis, and the indices to keep."""


@dataclass(slots=True)
class Weight:
    """The tensors of one module, by part: `weight`, `bias`, `weight_scale_inv` and so on."""

    name: str
    """What its tensors' names start with."""
    key: str
    """What its family calls it: the name within the layer, with `#<group>` for an expert's number."""
    module: Module | None
    """None if no rule covers it."""
    parts: dict[str, LazyTensor]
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

    def tensor_name(self, part: str) -> str:
        return self.name + self.suffixes.get(part, f".{part}")

    def changed(self, module: Module | None, parts: dict[str, LazyTensor]) -> Weight:
        return Weight(self.name, self.key, module, parts, self.suffixes, self.layer, self.expert)

    def __str__(self) -> str:
        return self.tensor_name("weight" if "weight" in self.parts else next(iter(self.parts)))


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
