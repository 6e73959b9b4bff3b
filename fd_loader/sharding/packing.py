"""Storage formats as data: for each tensor of a weight, which logical side each axis follows, and at what ratio."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError
from fd_loader.sharding.modules import InexactCutError, Kind, Module, Side
from fd_loader.tensor.dtypes import BYTE, FP8
from fd_loader.tensor.lazy import LazyTensor
from fd_loader.tensor.sources import Shape

MATRICES = ("weight", "quant_weight")
"""The parts that hold a weight's values and show its orientation."""

ACTIVATION_SCALES = ("activation_scale", "input_scale", "in_scale")
"""A rank quantizes tokens before sending them to other ranks' experts, so it needs these for all experts."""


class Axis(NamedTuple):
    """`logical` features of `side` take `stored` indices; the last such block may be partial.

    An axis that follows no side is never cut, and has length `stored`, or any length if that is 0.
    """

    side: Side | None
    logical: int = 1
    stored: int = 1
    block: str = "block"
    """What a cut inside the block would break."""

    def length(self, features: int) -> int:
        return -(-features // self.logical) * self.stored

    def fits(self, module: Module, length: int) -> bool:
        if not self.side:
            return self.stored in (0, length)
        return not module.size(self.side) or self.length(module.size(self.side)) == length

    def indices(self, features: range, total: int) -> range:
        if features.start % self.logical or (features.stop % self.logical and features.stop != total):
            raise InexactCutError(
                f"{len(features)} of its {total} {self.side}puts cut through a {self.block} of {self.logical}"
            )
        return range(self.length(features.start), self.length(features.stop))


OUT, IN = Axis("out"), Axis("in")
FREE, SINGLE = Axis(None, stored=0), Axis(None, stored=1)
Axes = tuple[Axis, ...]


class ShapeError(LoaderError):
    """A tensor that fits no known form of its module."""


@dataclass(frozen=True)
class Packing:
    """How one checkpoint stores its weights."""

    config: Config

    def describe(self, module: Module, parts: Mapping[str, LazyTensor], input_first: bool) -> dict[str, Axes]:
        """The axes of each part: the first of its forms that has its shape."""
        described = {}
        for part, tensor in parts.items():
            lead = (FREE,) if module.stacked and tensor.ndim else ()
            forms = [lead + form for form in self._forms(module, part, tensor, input_first)]
            if part not in MATRICES and math.prod(tensor.shape[len(lead) :]) == 1:
                forms.append((FREE,) * tensor.ndim)  # one value for the whole matrix
            if not forms:
                raise ShapeError(f"no rule says how its {part} is laid out")
            form = next((form for form in forms if _fits(form, module, tensor.shape)), None)
            if form is None:
                sizes = f"{module.size('out') or 'any'} outputs and {module.size('in') or 'any'} inputs"
                raise ShapeError(f"its {part} has shape {tensor.shape}, which does not fit the config's {sizes}")
            described[part] = form
        return described

    def _forms(self, module: Module, part: str, tensor: LazyTensor, input_first: bool) -> Iterator[Axes]:
        def matrix(out: Axis, into: Axis) -> Axes:
            return (into, out) if input_first else (out, into)

        if module.kind is Kind.PER_HEAD:
            head = Axis("out", module.outputs[0].unit, 1, "head")
            yield from [(head,), (OUT,), (head, FREE), (SINGLE,), ()]
        elif part == "weight":
            yield matrix(OUT, IN)
        elif part in ("bias", "e_score_correction_bias", "super_scales", "code_scale", "code_zp"):
            yield from [(OUT,), (FREE, OUT)]
        elif part == "quant_weight":
            yield self._ernie_codes(module, tensor)
        elif part == "weight_scale" and tensor.dtype == BYTE and input_first:  # 2-bit ERNIE: two groups to a byte
            yield Axis("in", 128, 1, "pair of scale groups"), OUT
        elif part in ("weight_scale", "weight_scale_inv"):
            rows, columns = (self.config.quantization.sizes("weight_block_size", 128) * 2)[:2]
            if part == "weight_scale_inv" or self._has_blocks(module):
                yield matrix(Axis("out", rows or 1, 1, "scale block"), Axis("in", columns or 1, 1, "scale block"))
            yield from [(OUT,), matrix(OUT, SINGLE)]

    def _has_blocks(self, module: Module) -> bool:
        declared = self.config.quantization.get("weight_block_size")
        return bool(declared) or self.config.stored_method(module.routed) == "block_wise_fp8"

    def _ernie_codes(self, module: Module, tensor: LazyTensor) -> Axes:
        if tensor.dtype == FP8:
            return IN, OUT
        if tensor.dtype == BYTE:
            return Axis("in", 64, 16, "group of 2-bit codes"), OUT
        plain = self.config.stored_method(module.routed) in ("w4a8", "w4afp8") and not self.config.flag("is_permuted")
        if plain and tensor.shape[-2:] == (module.size("in"), module.size("out")):
            return IN, OUT
        # In a kernel's own order, the whole matrix is one block.
        rows, columns = module.size("in") or 1, module.size("out") or 1
        whole = "matrix packed in kernel order, with a side"
        return Axis("in", rows, -(-rows // 2), whole), Axis("out", columns, columns, whole)


def _fits(form: Axes, module: Module, shape: Shape) -> bool:
    return len(form) == len(shape) and all(axis.fits(module, length) for axis, length in zip(form, shape, strict=True))
