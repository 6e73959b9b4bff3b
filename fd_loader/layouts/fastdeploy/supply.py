"""A rank's weights, handed out by what the family says they hold, whatever the checkpoint calls them."""

from __future__ import annotations

from collections.abc import Iterator

from fd_loader.checkpoint import kv_scale_names
from fd_loader.errors import LoaderError, listing
from fd_loader.families.purposes import cast_parts, is_positional
from fd_loader.planning.expert_choice import is_stack
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight, fuse
from fd_loader.tensor.dtypes import DType


class Supply:
    """Each weight is taken once, and all must be."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._left: dict[tuple[int | None, int | None, str], Weight] = {}
        for weight in self._one_by_one():
            # Only KV-cache scales may be there twice, and their copies are known to be equal.
            for held in (weight.module and weight.module.holds) or [weight.key if weight.is_kv_scale else str(weight)]:
                self._left[weight.layer, weight.expert, held] = weight

    def has(self, layer: int | None, held: str) -> bool:
        return (layer, None, held) in self._left

    def take(self, layer: int | None, *held: str, dtype: DType | None, expert: int | None = None) -> Weight:
        """As one weight, `[out, in]`: fused in this order, and cast unless it is quantized."""
        if absent := [each for each in held if (layer, expert, each) not in self._left]:
            where = "" if layer is None else f" in layer {layer}"
            folder = self._share.checkpoint.folder
            raise LoaderError(f"{folder} lacks {listing(absent)}{where}, which FastDeploy's model needs")
        stored = {weight.name: weight for weight in (self._left.pop((layer, expert, each)) for each in held)}
        return fuse([self.prepared(weight, dtype) for weight in stored.values()], self._share.cutter.axes)

    def prepared(self, weight: Weight, dtype: DType | None) -> Weight:
        parts = {part: tensor for part, tensor in weight.parts.items() if part not in kv_scale_names.PARTS}
        return self._share.cutter.oriented(weight.changed(weight.module, cast_parts(parts, dtype)), input_first=False)

    def check_all_taken(self, kv_scales: bool) -> None:
        """Of KV-cache scales, other spellings are left over. But a cache that uses `kv_scales` has no zero points."""
        left = [
            name
            for weight in self._left.values()
            for name in weight.named()
            if (kv_scales and name.endswith("zero_point") if weight.is_kv_scale else not is_positional(name))
        ]
        if left:
            raise no_parameter(list(dict.fromkeys(left)))

    def _one_by_one(self) -> Iterator[Weight]:
        for weight in self._share.weights:
            if is_stack(weight) and not weight.lacks_rule:
                yield from self._share.experts.unstacked(self._share.cutter.oriented(weight, input_first=False))
            else:
                yield weight


def no_parameter(names: list[str]) -> LoaderError:
    return LoaderError(f"FastDeploy's model has no parameter for {listing(names)}")
