"""A quantization scheme as a few numbers, and the axes that follow from them."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from fd_loader.families.modules import Module, Side
from fd_loader.planning.axes import FREE, IN, OUT, SINGLE, Axes, Axis

STATED_SHAPE = "weight_shape"
"""The part in which compressed-tensors keeps the outputs and inputs of a packed matrix."""

_ZERO_POINTS = ("qzeros", "weight_zero_point")
_GROUP_INDEXES = ("g_idx", "weight_g_idx")


class Scheme(NamedTuple):
    """Codes of `bits` lie end to end along one side, in elements of `word` bits. The default is FP8 or int8."""

    bits: int = 8
    word: int = 8
    packs: Side = "in"
    group: int = 0
    """The inputs that share a scale, or 0 for all."""
    rows: int = 1
    """The outputs that share it."""
    codes: str = "weight"
    scale: str = "weight_scale"
    sequential: bool = False
    """Whether an index of groups is known to put input i in group i // `group`. With act-order it does not."""
    turned: bool = False
    """Its writer stores it `[in, out]`, under the same name as the plain matrices that it stores `[out, in]`."""

    @property
    def matrix(self) -> Axes:
        """The codes' axes, as `[out, in]`."""
        return (OUT, self._packed("in")) if self.packs == "in" else (self._packed("out"), IN)

    def forms(self, module: Module, parts: Container[str], input_first: bool) -> dict[str, list[Axes]]:
        """The axes that each of the scheme's parts may have."""
        groups, index = self._groups(module, any(part in parts for part in _GROUP_INDEXES))

        def per_group(out: Axis) -> list[Axes]:
            if self.rows > 1:
                return [(out, groups), (out, SINGLE, groups, SINGLE)]  # the second is ModelOpt's
            return [(out, groups)] if self.group else [(out, groups), (out,), ()]

        scales = per_group(Axis("out", self.rows, 1, "scale block") if self.rows > 1 else OUT)
        forms: dict[str, list[Axes]] = {
            self.codes: [self.matrix],
            self.scale: scales,
            **dict.fromkeys(_ZERO_POINTS, per_group(self._packed("out")) + scales),
            **{part: [(index,)] for part in _GROUP_INDEXES},
            "pre_quant_scale": [(IN,)],
            STATED_SHAPE: [(Axis(None, stored=2),)],
        }
        return {part: [_turned(form) for form in each] for part, each in forms.items()} if input_first else forms

    def _packed(self, side: Side) -> Axis:
        common = math.gcd(self.word, self.bits)  # 3-bit codes straddle words of 32, and meet a boundary after 32 codes
        packed = Axis(side, self.word // common, self.bits // common, "packed word")
        return packed if self.bits != self.word else Axis(side)

    def _groups(self, module: Module, indexed: bool) -> tuple[Axis, Axis]:
        """The axis of groups in the scales, and that of the index which gives each input's group."""
        if indexed and not self.sequential:
            return FREE, IN  # any input may belong to any group, so each rank needs them all
        if self.rows == 1 and not 0 < self.group < module.size("in"):
            return SINGLE, IN
        block = "scale block" if self.rows > 1 else "quantization group"
        return Axis("in", self.group, 1, block), Axis("in", restarts=True)


def _turned(form: Axes) -> Axes:
    half = len(form) // 2
    return form[half:] + form[:half]
