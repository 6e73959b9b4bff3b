"""Cutting weights for tensor parallelism, by what their shapes show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

from fd_loader.errors import LoaderError
from fd_loader.families.modules import InexactCutError, Kind, Module, UnknownOrderError
from fd_loader.planning.axes import Axes
from fd_loader.planning.packing import MATRICES, Packing, ShapeError
from fd_loader.planning.weights import Cut, Weight, apply, translate
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.lazy import LazyTensor, pad

_Signature = tuple[object, ...]


def signature(weight: Weight) -> _Signature:
    """Equal for weights that are described and cut alike, as thousands of experts are."""
    return (weight.module, *[(part, tensor.shape, tensor.dtype) for part, tensor in weight.parts.items()])


def distinct(weights: Iterable[Weight]) -> list[Weight]:
    """The first weight of each signature."""
    found: dict[_Signature, Weight] = {}
    for weight in weights:
        found.setdefault(signature(weight), weight)
    return list(found.values())


class Cutter:
    """Describes and cuts one rank's `weights`. `stored` is the TP size and rank they were cut for already."""

    def __init__(self, packing: Packing, weights: Sequence[Weight], stored: tuple[int, int] = (1, 0)) -> None:
        self._packing = packing
        self.samples = distinct(weights)
        self._stored = stored
        self._local = cache(Module.local)
        self._lying = cache(lambda module, input_first: replace(module, input_first=input_first))
        self._axes: dict[_Signature, dict[str, Axes]] = {}
        self._orientations: dict[_Signature, bool] = {}
        self._cuts: dict[tuple[_Signature, int, int], Cut] = {}

    def cut(self, weight: Weight, size: int, rank: int) -> Weight:
        module = weight.module
        if module is None or not module.cut or (size == 1 and self._stored[0] == 1):
            return weight
        key = (signature(weight), size, rank)
        if (cut := self._cuts.get(key)) is None:
            try:
                cut = self._cuts[key] = self._plan(weight, module, size, rank)
            except (InexactCutError, UnknownOrderError) as error:
                raise type(error)(f"{weight}: {error}") from None
        parts = apply(cut, weight.parts)
        if module.bias_once and rank and (bias := parts.get("bias")):
            parts["bias"] = pad(bias.narrow(0, 0, 0), 0, bias.shape[0])
        return weight.resized(self._local(module, size, rank), parts)

    def check_shapes(self) -> None:
        for weight in self.samples:
            self._check_shape(weight)
        self._check_orientations()

    def _check_shape(self, weight: Weight) -> None:
        """Refuse a shape that contradicts the config. Packed forms are many, and are looked into only to be cut."""
        module = weight.module
        if (
            module is None
            or weight.lacks_rule
            or module.kind is Kind.ROUTER
            or not module.size("out") + module.size("in")
        ):
            return
        plain = {part: tensor for part, tensor in weight.parts.items() if part in self._packing.plain_parts}
        if module.kind is Kind.WHOLE:
            for part, tensor in plain.items():
                if tensor.shape != (size := module.size("out"),):
                    name = weight.tensor_name(part)
                    raise ShapeError(f"{name} has shape {tensor.shape}, which does not fit the config's size of {size}")
        elif module.kind is Kind.PER_HEAD or self._packing.shows_shape(weight.parts):
            checked = weight if module.kind is Kind.PER_HEAD else weight.changed(module, plain)
            self.axes(
                checked
                if self.is_whole(checked)
                else checked.changed(self._local(module, *self._stored), checked.parts)
            )
        elif self._stored[0] == 1 and not self._packing.may_be_packed_bytes(module, weight.parts):
            raise ShapeError(
                f"{weight} has shape {weight.parts['weight'].shape}, which does not fit the config's sizes"
            )

    def _check_orientations(self) -> None:
        """No writer stores the matrices of one block both ways round, so one that differs has been reshaped."""
        seen: dict[tuple[object, ...], tuple[bool, Weight]] = {}
        for weight in self.samples:
            module, matrix = weight.module, weight.parts.get("weight")
            if not module or matrix is None or weight.layer is None or weight.lacks_rule or 1 in matrix.shape[-2:]:
                continue
            if module.kind in (Kind.LINEAR, Kind.ROUTER) and len(possible := self._shown(weight, module)) == 1:
                block = module if module.kind is Kind.ROUTER else weight.key.rpartition(".")[0]
                first, other = seen.setdefault((block, _group(module), matrix.dtype), (possible[0], weight))
                if first != possible[0]:
                    raise ShapeError(
                        f"{weight} has shape {matrix.shape} and {other} has {other.parts['weight'].shape}: one is "
                        "stored [in, out] and one [out, in]; restore the model's files"
                    )

    def _projections(self, weight: Weight) -> list[Cut]:
        """For each projection of a fused weight, the indices that hold it."""
        module, axes = weight.module, self.axes(weight)
        assert module
        try:
            return [translate(module, axes, "out", module.locate("out", n)) for n in range(len(module.outputs))]
        except (InexactCutError, UnknownOrderError) as error:
            raise LoaderError(f"{weight} cannot be unfused: {error}") from None

    def unfused(self, weight: Weight) -> Iterator[Weight]:
        """`qkv_proj` as `q_proj`, `k_proj` and `v_proj`; `up_gate_proj` as `gate_proj` and `up_proj`."""
        module = weight.module
        if not module or module.stacked or len(module.outputs) == 1 or not module.outputs[0].name:
            yield weight
            return
        for span, held, cut in zip(module.outputs, module.holds, self._projections(weight), strict=True):
            alone = replace(module, input_first=self.input_first(weight), runs=1, outputs=(span,), holds=(held,))
            name = f"{weight.name.rpartition('.')[0]}.{span.name}"
            yield weight._replace(name=name).resized(alone, apply(cut, weight.parts))

    def end_to_end(self, weight: Weight) -> Weight:
        """A fused weight with all of Q, then K, then V, in whatever order its writer stored them."""
        assert weight.module
        cuts = self._projections(weight)
        joined = {part: (axis, [run for cut in cuts for run in cut[part][1]]) for part, (axis, _) in cuts[0].items()}
        return weight.changed(replace(weight.module, runs=1), apply(joined, weight.parts))

    def oriented(self, weight: Weight, input_first: bool) -> Weight:
        """A weight with its matrix, and the scales that lie like it, as `[in, out]` or as `[out, in]`."""
        module, parts = weight.module, dict(weight.parts)
        if not module or module.kind not in (Kind.LINEAR, Kind.ROUTER, Kind.HEAD) or "weight" not in parts:
            return weight
        if self.input_first(weight) != input_first:
            if block := block_type(parts["weight"].dtype):
                raise LoaderError(
                    f"{weight} is packed as {block.name} and cannot be transposed; plan `dequantize(checkpoint)`"
                )
            alike = {part: tensor for part, tensor in parts.items() if "weight" in part or part == "scale"}
            if any(tensor.ndim > parts["weight"].ndim for tensor in alike.values()):
                raise LoaderError(f"{weight} has scales with more axes than itself; load it without `orientation`")
            parts |= {part: t.transpose() for part, t in alike.items() if t.ndim == 2 + module.stacked}
        return weight.changed(self._lying(module, input_first), parts)

    def input_first(self, weight: Weight) -> bool:
        """Whether the matrix is stored `[in, out]`. A square one follows the checkpoint's others."""
        key = signature(weight)
        if key not in self._orientations:
            assert weight.module
            possible = self._possible(weight, weight.module)
            if not possible:
                usual = bool(_fixed_orientation(weight, weight.module))
                self._describe(weight, self._telling(weight), usual)  # raises, with the shapes
            self._orientations[key] = possible[0] if len(possible) == 1 else self.usual_input_first(weight.module)
        return self._orientations[key]

    def usual_input_first(self, module: Module) -> bool:
        """The orientation of the checkpoint's other matrices of this sort."""
        for group in (_group(module), "plain", "fused"):
            if margin := self._votes[group, True] - self._votes[group, False]:
                return margin > 0
        return self._packing.config.suggests_paddle

    def axes(self, weight: Weight) -> dict[str, Axes]:
        if (key := signature(weight)) not in self._axes:
            self._axes[key] = self._describe(weight, weight.parts, self.input_first(weight))
        return self._axes[key]

    def is_whole(self, weight: Weight) -> bool:
        """Whether a weight from a rank's folder has the shape of the uncut one."""
        assert weight.module
        if self._stored[0] == 1:
            return True
        whole = bool(self._possible(weight, weight.module))
        if whole and self._packing.is_packed(weight.parts) and self._may_be_cut(weight, weight.module):
            raise LoaderError(
                f"{weight} is whole by one of the config's schemes and cut by another; load the uncut checkpoint"
            )
        return whole

    def _may_be_cut(self, weight: Weight, module: Module) -> bool:
        """Half a row of 8-bit codes is as long as a whole one of 4-bit codes."""
        try:
            local = self._local(module, *self._stored)
        except InexactCutError:
            return False
        return (local.outputs, local.inputs) != (module.outputs, module.inputs) and bool(self._possible(weight, local))

    def _plan(self, weight: Weight, module: Module, size: int, rank: int) -> Cut:
        assert module.cut
        if not self.is_whole(weight):
            if size == 1:
                way = "without expert parallelism" if module.routed else "without sequence parallelism"
                raise LoaderError(
                    f"{weight} was cut for tp{self._stored[0]} in its rank folder, and this rank needs it whole; "
                    f"load {way}, or shard the original checkpoint for this layout"
                )
            local = weight.changed(self._local(module, size, rank), weight.parts)
            if (size, rank) != self._stored:
                raise LoaderError(f"{weight} was cut for tp{self._stored[0]} and cannot be cut for {size} ranks")
            if "weight" in weight.parts or self._packing.is_packed(weight.parts):
                self.input_first(local)  # refuses a shape that is neither the whole nor this rank's
            return {}
        if size == 1:
            return {}
        axes = self.axes(weight)
        # A cut that any rank cannot make is refused on all of them.
        return [translate(module, axes, module.cut, module.ranges(size, each)) for each in range(size)][rank]

    def _describe(self, weight: Weight, parts: Mapping[str, LazyTensor], input_first: bool) -> dict[str, Axes]:
        assert weight.module
        try:
            return self._packing.describe(weight.module, parts, input_first)
        except ShapeError as error:
            raise ShapeError(f"{weight}: {error}") from None

    def _telling(self, weight: Weight) -> Mapping[str, LazyTensor]:
        """The parts that show a weight's sizes and orientation."""
        matrices = {part: weight.parts[part] for part in MATRICES if part in weight.parts}
        return weight.parts if self._packing.is_packed(weight.parts) else matrices or weight.parts

    def _possible(self, weight: Weight, module: Module) -> list[bool]:
        """The orientations in which the weight's matrix has the module's shape."""
        fixed = _fixed_orientation(weight, module)
        possible = []
        for input_first in (False, True) if fixed is None else (fixed,):
            try:
                self._packing.describe(module, self._telling(weight), input_first)
                possible.append(input_first)
            except ShapeError:
                continue
        return possible

    def _shown(self, weight: Weight, module: Module) -> list[bool]:
        """What a matrix shows of its neighbours' orientation. It may have been cut for its rank folder."""
        if self._packing.may_be_turned(weight.parts):
            return []
        possible = self._possible(weight, module)
        if not possible and self._stored[0] > 1:
            return self._possible(weight, self._local(module, *self._stored))
        return possible

    @cached_property
    def _votes(self) -> Counter[tuple[str, bool]]:
        votes: Counter[tuple[str, bool]] = Counter()
        for weight in self.samples:
            module = weight.module
            if module and module.kind is Kind.LINEAR and "weight" in weight.parts:
                if len(possible := self._shown(weight, module)) == 1:
                    votes[_group(module), possible[0]] += 1
        return votes


def _fixed_orientation(weight: Weight, module: Module) -> bool | None:
    """What the format, or else the family, says of every checkpoint."""
    stated = [MATRICES.get(part) for part in weight.parts]
    return next((input_first for input_first in stated if input_first is not None), module.input_first)


def _group(module: Module) -> str:
    """Writers treat these apart: some transpose every matrix but the stacked ones, or but the fused ones."""
    return "stacked" if module.stacked else "fused" if len(module.outputs) > 1 else "plain"
