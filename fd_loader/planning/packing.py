"""Storage formats as data: for each tensor of a weight, which logical side each axis follows, and at what ratio."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from fd_loader.checkpoint import kv_scales
from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError
from fd_loader.families.modules import Kind, Module, Span
from fd_loader.families.purposes import ROUTING_BIAS, holds_codes
from fd_loader.planning.axes import FREE, IN, OUT, SINGLE, Axes, Axis, fits
from fd_loader.planning.quantizers import Declared, declared
from fd_loader.planning.schemes import Scheme
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.dtypes import BYTE, FLOATS, FP8
from fd_loader.tensor.lazy import LazyTensor

MATRICES: dict[str, bool | None] = {
    "weight": None,
    "quant_weight": True,
    "qweight": True,
    "weight_packed": False,
    "blocks": False,
}
"""The parts that hold a weight's values, and whether their format puts the inputs first. None: it may or may not."""

_Parts = Mapping[str, LazyTensor]
_MX_BLOCKS = Axis("in", 32, 1, "MXFP4 block")
_MXFP4 = {"blocks": (OUT, _MX_BLOCKS, Axis(None, stored=16)), "scales": (OUT, _MX_BLOCKS)}


class ShapeError(LoaderError):
    """A tensor that fits no known form of its module."""


@dataclass(frozen=True)
class Packing:
    """How one checkpoint stores its weights."""

    config: Config

    def describe(self, module: Module, parts: _Parts, input_first: bool) -> dict[str, Axes]:
        """The axes of each part, by the scheme that its shapes show, or else by its name."""
        if module.kind is Kind.CHANNELS:
            return {part: _channels(module, part, tensor) for part, tensor in parts.items()}
        if self._needs_scheme(parts):
            found = self._by_schemes(module, parts, input_first)
            if len(found) > 1:
                raise self._unknown(module, parts, "several of the config's schemes have these shapes")
            if found:
                return found[0]
            if self._declared.obstacle or "weight" not in parts:
                raise self._unknown(module, parts, self._declared.obstacle)
        return self._described(module, parts, input_first, {})

    def is_packed(self, parts: _Parts) -> bool:
        """Whether it takes all the parts, and not the matrix alone, to tell its sizes and orientation."""
        return self._needs_scheme(parts) and not self.shows_shape(parts)

    @property
    def plain_parts(self) -> tuple[str, ...]:
        """The parts whose shapes are known without a scheme."""
        blocks = self.config.quantization.get("weight_block_size") and not self._declared.rotates
        return ("weight", "bias", "weight_scale_inv") if blocks else ("weight", "bias")

    def may_be_turned(self, parts: _Parts) -> bool:
        """Whether its scheme may lay it the other way round than the checkpoint's plain matrices."""
        return self.is_packed(parts) and any(scheme.turned for scheme in self._declared.schemes)

    def shows_shape(self, parts: _Parts) -> bool:
        """Whether the matrix has one element, or one share of a GGUF block, for each value."""
        if "weight" not in parts or self.config.stored_method(routed=False) == "bitsandbytes":
            return False
        dtype = parts["weight"].dtype
        return dtype in FLOATS.values() or dtype == FP8 or bool(block_type(dtype))

    def may_be_packed_bytes(self, module: Module, parts: _Parts) -> bool:
        """False for a matrix of bytes that would not fill its module at 8, 4 or 2 bits a value, or as declared."""
        matrix, size = parts.get("weight"), module.size("out") * module.size("in")
        if matrix is None or matrix.dtype.itemsize > 1 or matrix.ndim < 2 or 1 in matrix.shape or not size:
            return True
        widths = {8, 4, 2, *(scheme.bits for scheme in self._declared.schemes)}
        return self._declared.has_others or 8 * math.prod(matrix.shape[module.stacked :]) / size in widths

    @cached_property
    def _declared(self) -> Declared:
        return declared(self.config)

    def _needs_scheme(self, parts: _Parts) -> bool:
        if not holds_codes("weight", parts):
            return "qweight" in parts or "weight_packed" in parts
        if self._declared.obstacle and self._declared.method:
            return "weight_scale" in parts or ("weight_scale_inv" in parts and self._declared.rotates)
        return any(scheme.codes == "weight" and scheme.scale in parts for scheme in self._declared.schemes)

    def _by_schemes(self, module: Module, parts: _Parts, input_first: bool) -> list[dict[str, Axes]]:
        """Each different reading. Shapes decide, since every writer names the layers of a scheme in its own way."""
        found: list[dict[str, Axes]] = []
        for scheme in self._declared.schemes:
            if sized := _sized(module, scheme, parts, input_first):
                with suppress(ShapeError):
                    forms = scheme.forms(sized, parts, input_first)
                    if (reading := self._described(sized, parts, input_first, forms)) not in found:
                        found.append(reading)
        return found

    def _described(
        self, module: Module, parts: _Parts, input_first: bool, given: Mapping[str, list[Axes]]
    ) -> dict[str, Axes]:
        """For each part, the first of its forms that has its shape."""
        described = {}
        for part, tensor in parts.items():
            lead = (FREE,) if module.stacked and tensor.ndim else ()
            own = given[part] if part in given else list(self._forms(module, part, parts, input_first))
            forms = [lead + form for form in own]
            may_be_single = () in own if part in given else part not in (*MATRICES, "bias")
            if may_be_single and math.prod(tensor.shape[len(lead) :]) == 1:
                forms.append((FREE,) * tensor.ndim)  # one value for the whole matrix
            form = next((form for form in forms if fits(form, module, tensor.shape)), None)
            if form is not None:
                described[part] = form
            elif part in ("weight", "weight_scale") and self._may_be_unknown(part, parts):
                raise self._unknown(module, parts)
            elif forms:
                shape = tensor.shape
                raise ShapeError(f"its {part} has shape {shape}, which does not fit the config's {_sizes(module)}")
            else:
                raise ShapeError(f"no rule says how its {part} is laid out")
        return described

    def _may_be_unknown(self, part: str, parts: _Parts) -> bool:
        """Whether a shape that no rule expects may be right all the same."""
        return "weight" in parts and (part != "weight" or not self.shows_shape(parts))

    def _unknown(self, module: Module, parts: _Parts, reason: str = "") -> ShapeError:
        shapes = ", ".join(f"{part} has shape {tensor.shape} in {tensor.dtype}" for part, tensor in parts.items())
        return ShapeError(
            f"no rule cuts this form of {self._declared.method or 'quantized'} weights "
            f"({reason or f'for {_sizes(module)}, its {shapes}'}); it loads whole, and by expert"
        )

    def _forms(self, module: Module, part: str, parts: _Parts, input_first: bool) -> Iterator[Axes]:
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
        elif "blocks" in parts and part in _MXFP4:
            yield _MXFP4[part]
        elif part == "quant_weight":
            yield self._ernie_codes(module, tensor)
        elif part == "weight_scale" and tensor.dtype == BYTE and "quant_weight" in parts:  # ERNIE's 2-bit form
            yield Axis("in", 128, 1, "pair of scale groups"), OUT
        elif part in ("weight_scale", "weight_scale_inv"):
            rows, columns = (self.config.quantization.sizes("weight_block_size", 128) * 2)[:2]
            if part == "weight_scale_inv" or self._has_blocks(module):
                yield matrix(Axis("out", rows or 1, 1, "scale block"), Axis("in", columns or 1, 1, "scale block"))
            yield from [(OUT,), (OUT, SINGLE), (SINGLE, OUT)]

    def _has_blocks(self, module: Module) -> bool:
        stated = self.config.quantization.get("weight_block_size")
        return bool(stated) or self.config.stored_method(module.routed) == "block_wise_fp8"

    def _ernie_codes(self, module: Module, tensor: LazyTensor) -> Axes:
        if tensor.dtype == FP8:
            return IN, OUT
        if tensor.dtype == BYTE:
            return Axis("in", 64, 16, "group of 2-bit codes"), OUT
        if self.config.stored_method(module.routed) in ("w4a8", "w4afp8"):
            if module.size("in") and fits((IN, OUT), module, tensor.shape[-2:]):  # one code to a byte
                return IN, OUT
            if not self.config.quantization.flag("is_permuted", default=True):
                return Axis("in", 2, 1, "pair of 4-bit codes"), OUT
        # In a kernel's own order, the whole matrix is one block.
        halves, width = (1, 1, *tensor.shape)[-2:]
        rows, columns = module.size("in") or 2 * halves or 1, module.size("out") or width or 1
        whole = "matrix packed in kernel order, with a side"
        return Axis("in", rows, -(-rows // 2), whole), Axis("out", columns, columns, whole, sealed=True)


def _sized(module: Module, scheme: Scheme, parts: _Parts, input_first: bool) -> Module | None:
    """The module with the sizes that it leaves open as the codes give them, if those can be the scheme's."""
    codes = parts.get(scheme.codes)
    if codes is None or codes.ndim != 2 + module.stacked or 8 * codes.dtype.itemsize != scheme.word:
        return None
    if scheme.codes == "weight_packed" and module.input_first:  # its writer may have packed either side
        return None
    lengths = codes.shape[-2:][:: -1 if input_first else 1]
    outputs, inputs = (Span(axis.features(n)) for axis, n in zip(scheme.matrix, lengths, strict=True))
    return replace(
        module,
        outputs=module.outputs if module.size("out") else (outputs,),
        inputs=module.inputs if module.size("in") else inputs,
    )


def _sizes(module: Module) -> str:
    return f"{module.size('out') or 'any'} outputs and {module.size('in') or 'any'} inputs"


def _channels(module: Module, part: str, tensor: LazyTensor) -> Axes:
    """Values that are no matrix follow the outputs along their first axis, whatever their others are."""
    if tensor.shape[:1] != (size := module.size("out"),):
        raise ShapeError(f"its {part} has shape {tensor.shape}, which does not fit the config's {size} channels")
    return OUT, *[FREE] * (tensor.ndim - 1)
