"""A rank's weights, handed out by what the family says they hold, whatever the checkpoint calls them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fd_loader.checkpoint import kv_scales
from fd_loader.errors import LoaderError, listing
from fd_loader.families.purposes import cast_parts, is_positional
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight, fuse
from fd_loader.tensor.dtypes import FLOATS, DType
from fd_loader.tensor.lazy import LazyTensor


class Supply:
    """Each weight is taken once, and all must be. `no_room` begins the message about one that is not."""

    def __init__(self, share: Share, no_room: str, weights: Iterable[Weight]) -> None:
        self._share, self._no_room = share, no_room
        self._left: dict[tuple[int | None, int | None, str], Weight] = {}
        for weight in weights:
            # Only KV-cache scales may be there twice, and their copies are known to be equal.
            for held in (weight.module and weight.module.holds) or [weight.key if weight.is_kv_scale else str(weight)]:
                self._left[weight.layer, weight.expert, held] = weight

    def has(self, layer: int | None, held: str) -> bool:
        return (layer, None, held) in self._left

    def take(self, layer: int | None, *held: str, dtype: DType | None, expert: int | None = None) -> Weight:
        """As one `[out, in]` weight: fused in this order unless stored fused, and cast unless quantized."""
        if absent := [each for each in held if (layer, expert, each) not in self._left]:
            where = "" if layer is None else f" in layer {layer}"
            raise LoaderError(
                f"{self._share.checkpoint.folder} lacks {listing(absent)}{where}, which this layout needs"
            )
        stored = {weight.name: weight for weight in (self._left.pop((layer, expert, each)) for each in held)}
        return fuse([self.prepared(weight, dtype) for weight in stored.values()], self._share.cutter.axes)

    def prepared(self, weight: Weight, dtype: DType | None) -> Weight:
        parts = {part: tensor for part, tensor in weight.parts.items() if part not in kv_scales.PARTS}
        return self._share.cutter.oriented(weight.changed(weight.module, cast_parts(parts, dtype)), input_first=False)

    def plain(self, weight: Weight, *others: str) -> LazyTensor:
        """The matrix of a weight that is not quantized, and has no parts but it and `others`."""
        matrix = weight.parts.get("weight")
        if matrix is None or matrix.dtype.name not in FLOATS:
            raise LoaderError(
                f"{weight} is quantized already; load it in the checkpoint layout, or `dequantize` a GGUF first"
            )
        return self.only(weight, "weight", *others)["weight"]

    def only(self, weight: Weight, *parts: str) -> Mapping[str, LazyTensor]:
        """A weight's parts, if it has none but these."""
        self._refuse([weight.tensor_name(part) for part in weight.parts if part not in parts])
        return weight.parts

    def check_all_taken(self, *, kv_scales_used: bool = False) -> None:
        """KV-cache scales may be left over. Their zero points may not, if the scales were used without them."""
        left = ((name, weight.is_kv_scale) for weight in self._left.values() for name in weight.named())
        self._refuse(
            [n for n, kv in left if (kv_scales_used and n.endswith("zero_point") if kv else not is_positional(n))]
        )

    def _refuse(self, names: list[str]) -> None:
        if names:
            raise LoaderError(f"{self._no_room} {listing(dict.fromkeys(names))}")
