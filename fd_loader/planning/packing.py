"""Storage formats as data: for each tensor of a weight, which logical side each axis follows, and at what ratio."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fd_loader.checkpoint import kv_scales
from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.quantization import group_settings
from fd_loader.errors import LoaderError
from fd_loader.families.modules import InexactCutError, Kind, Module, Side
from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.dtypes import BYTE, FLOATS, FP8
from fd_loader.tensor.lazy import LazyTensor, Shape

MATRICES: dict[str, bool | None] = {"weight": None, "quant_weight": True, "qweight": True, "blocks": False}
"""The parts that hold a weight's values, and whether their format puts the inputs first. None: it may or may not."""

_WORD = 32  # bits


class Axis(NamedTuple):
    """`logical` features of `side` take `stored` indices; the last such block may be partial.

    An axis that follows no side is never cut, and has length `stored`, or any length if that is 0.
    """

    side: Side | None
    logical: int = 1
    stored: int = 1
    block: str = "block"
    """What a cut inside the block would break."""
    restarts: bool = False
    """Its values count up from the first feature, so every share's are a prefix of the whole's."""
    sealed: bool = False
    """The block is the whole side, and two of them end to end are not a larger one."""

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
        indices = range(self.length(features.start), self.length(features.stop))
        return range(len(indices)) if self.restarts else indices


OUT, IN = Axis("out"), Axis("in")
FREE, SINGLE = Axis(None, stored=0), Axis(None, stored=1)
Axes = tuple[Axis, ...]

_MX_BLOCKS = Axis("in", 32, 1, "MXFP4 block")
_MXFP4 = {"blocks": (OUT, _MX_BLOCKS, Axis(None, stored=16)), "scales": (OUT, _MX_BLOCKS)}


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
            forms = [lead + form for form in self._forms(module, part, parts, input_first)]
            if part not in (*MATRICES, "bias") and math.prod(tensor.shape[len(lead) :]) == 1:
                forms.append((FREE,) * tensor.ndim)  # one value for the whole matrix
            if not forms:
                raise ShapeError(f"no rule says how its {part} is laid out")
            form = next((form for form in forms if _fits(form, module, tensor.shape)), None)
            if form is None:
                sizes = f"{module.size('out') or 'any'} outputs and {module.size('in') or 'any'} inputs"
                raise ShapeError(f"its {part} has shape {tensor.shape}, which does not fit the config's {sizes}")
            described[part] = form
        return described

    def shows_shape(self, parts: Mapping[str, LazyTensor]) -> bool:
        """Whether the matrix has one element, or one share of a GGUF block, for each value."""
        if "weight" not in parts or self.config.stored_method(routed=False) == "bitsandbytes":
            return False
        dtype = parts["weight"].dtype
        return dtype in FLOATS.values() or dtype == FP8 or bool(block_type(dtype))

    def may_be_packed_bytes(self, module: Module, parts: Mapping[str, LazyTensor]) -> bool:
        """False for a matrix of bytes that would not fill its module at 8, 4 or 2 bits a value."""
        matrix, size = parts.get("weight"), module.size("out") * module.size("in")
        if matrix is None or matrix.dtype.itemsize > 1 or matrix.ndim < 2 or 1 in matrix.shape or not size:
            return True
        return size / math.prod(matrix.shape[module.stacked :]) in (1, 2, 4)

    def _forms(self, module: Module, part: str, parts: Mapping[str, LazyTensor], input_first: bool) -> Iterator[Axes]:
        def matrix(out: Axis, into: Axis) -> Axes:
            return (into, out) if input_first else (out, into)

        tensor = parts[part]
        if module.kind is Kind.PER_HEAD or (part in kv_scales.PARTS and len(module.outputs) == 1):
            head = Axis("out", module.outputs[0].unit, 1, "head")
            yield from [(head,), (OUT,), (head, FREE), (head, SINGLE, SINGLE), (SINGLE,), ()]
        elif block := block_type(tensor.dtype):
            yield from [] if input_first else [(OUT, Axis("in", block.values, 1, f"{block.name} block"))]
        elif part == "weight":
            yield matrix(OUT, IN)
        elif part == "bias":
            yield (OUT,)
        elif part in (ROUTING_BIAS, "super_scales", "code_scale", "code_zp"):
            yield from [(OUT,), (FREE, OUT)]
        elif "qweight" in parts and part in (grouped := self._grouped(module, "g_idx" in parts)):
            yield grouped[part]
        elif "blocks" in parts and part in _MXFP4:
            yield _MXFP4[part]
        elif part == "quant_weight":
            yield self._ernie_codes(module, tensor)
        elif part == "weight_scale" and tensor.dtype == BYTE and input_first:  # 2-bit ERNIE: two groups to a byte
            yield Axis("in", 128, 1, "pair of scale groups"), OUT
        elif part in ("weight_scale", "weight_scale_inv"):
            rows, columns = (self.config.quantization.sizes("weight_block_size", 128) * 2)[:2]
            if part == "weight_scale_inv" or self._has_blocks(module):
                yield matrix(Axis("out", rows or 1, 1, "scale block"), Axis("in", columns or 1, 1, "scale block"))
            yield from [(OUT,), (OUT, SINGLE), (SINGLE, OUT)]

    def _grouped(self, module: Module, indexed: bool) -> dict[str, Axes]:
        """GPTQ and AWQ: codes packed into 32-bit words, with a scale and a zero point for each group of inputs."""
        settings = group_settings(self.config)
        common = math.gcd(_WORD, settings.bits)  # 3-bit codes straddle words, and meet a boundary after 32
        packed_in = Axis("in", _WORD // common, settings.bits // common, "packed word")
        packed_out = packed_in._replace(side="out")
        if indexed and not settings.sequential:
            groups, index = FREE, IN  # any input may belong to any group, so each rank needs them all
        elif settings.group_size == -1 or 0 < module.size("in") <= settings.group_size:
            groups, index = SINGLE, IN
        else:
            groups, index = Axis("in", settings.group_size, 1, "quantization group"), Axis("in", restarts=True)
        return {
            "qweight": (IN, packed_out) if settings.method == "awq" else (packed_in, OUT),
            "qzeros": (groups, packed_out),
            "scales": (groups, OUT),
            "g_idx": (index,),
        }

    def _has_blocks(self, module: Module) -> bool:
        declared = self.config.quantization.get("weight_block_size")
        return bool(declared) or self.config.stored_method(module.routed) == "block_wise_fp8"

    def _ernie_codes(self, module: Module, tensor: LazyTensor) -> Axes:
        if tensor.dtype == FP8:
            return IN, OUT
        if tensor.dtype == BYTE:
            return Axis("in", 64, 16, "group of 2-bit codes"), OUT
        if self.config.stored_method(module.routed) in ("w4a8", "w4afp8"):
            if module.size("in") and _fits((IN, OUT), module, tensor.shape[-2:]):  # one code to a byte
                return IN, OUT
            if not self.config.quantization.flag("is_permuted", default=True):
                return Axis("in", 2, 1, "pair of 4-bit codes"), OUT
        # In a kernel's own order, the whole matrix is one block.
        halves, width = (1, 1, *tensor.shape)[-2:]
        rows, columns = module.size("in") or 2 * halves or 1, module.size("out") or width or 1
        whole = "matrix packed in kernel order, with a side"
        return Axis("in", rows, -(-rows // 2), whole), Axis("out", columns, columns, whole, sealed=True)


def _fits(form: Axes, module: Module, shape: Shape) -> bool:
    return len(form) == len(shape) and all(axis.fits(module, length) for axis, length in zip(form, shape, strict=True))
