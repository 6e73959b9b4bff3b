"""Quantized weights as lazy tensors: one computation for each tile of output channels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.kernels.copying import compiled
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import slab_length
from fd_loader.tensor.dtypes import FLOAT32, FP8, INT8, INT32, DType
from fd_loader.tensor.lazy import LazyTensor, Shape, compute, concat

_BLOCK = 128  # every method's rows interleave, or share a scale, within this many
_Outputs = list[tuple[Shape, DType]]


class _Method(NamedTuple):
    kernel: str
    """In `kernels`. It is named, not imported, so that planning and cache hits never load Numba."""
    outputs: Callable[[int, int, DType], _Outputs]
    """The codes and the scales of an `[n, k]` matrix."""
    scales: str = "weight_scale"
    multiples: tuple[int, int] = (1, 1)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


_METHODS = {
    "wint8": _Method("integer.wint8", lambda n, k, d: [((n, k), INT8), ((n,), d)], multiples=(8, 64)),
    "wint4": _Method("integer.wint4", lambda n, k, d: [((n // 2, k), INT8), ((n,), d)], multiples=(8, 64)),
    "wfp8afp8": _Method("fp8.per_channel", lambda n, k, d: [((n, k), FP8), ((n, 1), FLOAT32)]),
    "block_wise_fp8": _Method(
        "fp8.block_wise", lambda n, k, d: [((n, k), FP8), ((_blocks(n), _blocks(k)), FLOAT32)], "weight_scale_inv"
    ),
}


def quantized(name: str, matrix: LazyTensor, method: str) -> dict[str, LazyTensor]:
    """The codes and scales of an `[out, in]` matrix, as the parts of a weight."""
    codes, scales = _tiled(name, matrix, method, _METHODS[method])
    return {"weight": codes, _METHODS[method].scales: scales}


def is_quantized_as(parts: Mapping[str, LazyTensor], method: str | None) -> bool:
    """Whether an `[out, in]` weight has the parts that a method would give it. Integer codes hide their order."""
    if method != "block_wise_fp8" or parts.keys() != {"weight", _METHODS[method].scales}:
        return False
    codes, scales = parts["weight"], parts[_METHODS[method].scales]
    return (codes.dtype, scales.shape) == (FP8, tuple(map(_blocks, codes.shape)))


def from_blocks(codes: LazyTensor, scales: LazyTensor, dtype: DType) -> LazyTensor:
    """The values of a block-FP8 matrix."""

    def run(filler: Filler, out: Array) -> None:
        stored, factors = filler.fetch(codes), filler.fetch(scales).astype(FLOAT32)
        for top, row in zip(range(0, len(out), _BLOCK), factors, strict=True):
            out[top : top + _BLOCK] = stored[top : top + _BLOCK].astype(FLOAT32) * row.repeat(_BLOCK)[: out.shape[1]]

    return compute(run, [codes, scales], [(codes.shape, dtype)])[0]


def machete_group(matrix: LazyTensor) -> int | None:
    """The group size that Machete takes for an `[out, in]` matrix, or None if it cannot take the matrix."""
    outputs, inputs = matrix.shape
    return None if outputs % 128 or inputs % 64 else 64 if inputs % 128 else 128


def for_machete(name: str, matrix: LazyTensor, method: str, group: int) -> dict[str, LazyTensor]:
    """Plain codes, `[out, in / 8]` or `[out, in / 4]`, which only a GPU can prepack; scales `[in / group, out]`."""
    per_word = 8 if method == "wint4" else 4
    spec = _Method(
        "integer.machete", lambda n, k, d: [((n, k // per_word), INT32), ((n, k // group), d)], multiples=(128, group)
    )
    codes, scales = _tiled(name, matrix, f"Machete's {method} with groups of {group}", spec)
    return {"weight": codes, "weight_scale": scales.transpose()}


def _tiled(name: str, matrix: LazyTensor, label: str, method: _Method) -> list[LazyTensor]:
    outputs, inputs = matrix.shape
    if matrix.dtype.itemsize != 2:
        raise LoaderError(f"{name}: {label} is made from bfloat16 or float16, not {matrix.dtype}; pass one as dtype")
    if outputs % method.multiples[0] or inputs % method.multiples[1]:
        raise LoaderError(
            f"{name} has {outputs} outputs and {inputs} inputs on this rank, and {label} needs multiples of "
            f"{method.multiples[0]} and {method.multiples[1]}; use another TP size or method"
        )
    step = max(1, slab_length(matrix, 0) // _BLOCK) * _BLOCK
    tiles = []
    for start in range(0, outputs, step):
        tile = matrix.narrow(0, start, min(start + step, outputs))
        run = partial(_run, name, method.kernel, tile)
        tiles.append(compute(run, [tile], method.outputs(tile.shape[0], inputs, matrix.dtype)))
    return [concat(parts) for parts in zip(*tiles, strict=True)]


def _run(name: str, kernel: str, tile: LazyTensor, filler: Filler, codes: Array, scales: Array) -> None:
    module, function = kernel.split(".")
    if not getattr(compiled(module), function)(filler.fetch(tile), codes, scales):
        raise LoaderError(f"{name} cannot be quantized: the checkpoint has NaN or infinity in it, as {tile.dtype}")
