"""Checking our copies and our quantizers on the server's own device, before a model is filled with our bytes.

Each kind of quantized layer lends its `quant_method` to a small stand-in, which loads two test matrices as the server
would load a checkpoint. Its parameters must then be just what we make of those matrices.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from fd_loader.checkpoint.hashing import hash_bytes, hash_value
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.loading.paddle_tensors import assign, copy_in, copy_whole, download, from_numpy, materialize, numpy_dtype
from fd_loader.plugin import machete
from fd_loader.plugin.live_experts import is_moe
from fd_loader.quantize.methods import for_machete, quantized
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.dtypes import FLOATS
from fd_loader.tensor.lazy import from_array

_HIDDEN, _INNER = 256, 128
_SHAPES = {"up_gate_proj": (2 * _INNER, _HIDDEN), "down_proj": (_HIDDEN, _INNER)}

Parts = Mapping[str, Array]

KNOWN_ANSWERS: dict[tuple[str, str], str] = {
    ("wint8", "bfloat16"): "5bb852e91f60505a",
    ("wint8", "float16"): "0e6e5f66adffea46",
    ("wint4", "bfloat16"): "79cb16071713ea5e",
    ("wint4", "float16"): "b871a9f2f90a7f55",
    ("block_wise_fp8", "bfloat16"): "ac1b4c8a1239da9a",
    ("block_wise_fp8", "float16"): "dbce7068501f779d",
    ("wfp8afp8", "bfloat16"): "10339bd85bf79c5f",
    ("wfp8afp8", "float16"): "469d8b52b916c9d7",
}
"""The `digest` of `ours`. Working it out would cost a cache hit an import of Numba, which takes longer than the hit."""


def check_copies() -> None:
    """Raise unless slabs and blocks of columns reach a new parameter on the device. They rest on private calls."""
    values = probe_matrices("bfloat16")[1]
    try:
        with paddle.LazyGuard():
            parameter = paddle.nn.Layer().create_parameter(list(values.shape), dtype="bfloat16")
        materialize("a test matrix", parameter)
        copy_whole(parameter, np.zeros_like(values))
        top, middle = len(values) // 2, values.shape[1] // 2
        copy_in(parameter, values[:top].size, values[top:])
        for columns in (slice(0, middle), slice(middle, None)):
            assign(parameter, (slice(0, top), columns), values[:top, columns].copy())
        arrived = download(parameter).tobytes() == values.tobytes()
    except Exception as error:  # Paddle's errors share no narrower class
        raise LoaderError(f"this Paddle cannot fill a parameter in slabs: {error!r:.200}") from error
    if not arrived:
        raise LoaderError("a test matrix that was copied to the device in slabs did not arrive")


def check_quantizers(model: Any, recipe: Recipe) -> None:
    """Raise unless every kind of quantized layer in the model would make the same bytes as we do."""
    kinds = {
        (type(getattr(layer, "quant_method", None)), is_moe(layer), machete.group_size(layer)): layer
        for layer in model.sublayers()
        if any(numpy_dtype(each) not in FLOATS.values() for each in layer.parameters(include_sublayers=False))
    }
    for (kind, routed, group), layer in kinds.items():
        method = str(recipe.experts if routed else recipe.dense)
        try:
            with paddle.no_grad():
                theirs = (_by_experts if routed else _by_linear)(layer, recipe.dtype)
        except Exception as error:  # FastDeploy's and Paddle's errors share no narrower class
            raise LoaderError(f"{kind.__name__} failed on a test matrix: {error!r:.200}") from error
        if not group and digest(theirs) == KNOWN_ANSWERS.get((method, recipe.dtype)):
            continue
        for expected, found in zip(ours(method, recipe.dtype, group), theirs, strict=True):
            if group:
                codes = from_numpy(expected["weight"]).to(paddle.framework._current_expected_place())
                packed = download(machete.prepacked(codes, layer, recipe.dtype))
                expected = {**expected, "weight": packed.reshape(found.get("weight", packed).shape)}
            if difference := _difference(expected, found):
                raise LoaderError(f"{kind.__name__} makes {method} otherwise than we do: {difference}")


def probe_matrices(dtype: str) -> list[Array]:
    """`[out, in]`. Some rows have a scale of one and values half-way between codes; the others have awkward scales."""
    matrices = []
    for outputs, inputs in _SHAPES.values():
        row, column = np.indices((outputs, inputs))
        bound = np.where(row % 2, 7, 127)
        halves = ((row * inputs + column) ** 2 // 131 % (4 * bound + 1) - 2 * bound) / 2
        scale = np.where(row % 8 < 2, 1, (row + 3) / 7919)
        matrices.append((np.where(column, halves, bound) * scale / (1 + row // 128)).astype(FLOATS[dtype]))
    return matrices


def ours(method: str, dtype: str, group: int = 0) -> list[Parts]:
    """What we make of each test matrix. Machete's codes are plain."""
    matrices = map(from_array, probe_matrices(dtype))
    made = (for_machete("", each, method, group) if group else quantized("", each, method) for each in matrices)
    return [{part: tensor.numpy() for part, tensor in parts.items()} for parts in made]


def digest(results: list[Parts]) -> str:
    described = [{part: (a.dtype.name, a.shape, hash_bytes(a)) for part, a in parts.items()} for parts in results]
    return hash_value(described)[:16]


class _StandIn(paddle.nn.Layer):  # type: ignore[misc]
    """A live layer with other sizes and no parameters, whose `quant_method` quantizes as it loads."""

    def __init__(self, live: Any, dtype: str, **sizes: Any) -> None:
        super().__init__()
        self.__dict__.update({name: value for name, value in vars(live).items() if name not in vars(self)})
        self.__dict__.update(sizes, weight_dtype=dtype, _dtype=dtype, with_bias=False)
        self.quant_method = method = copy.copy(live.quant_method)
        method.quant_config = copy.copy(method.quant_config)
        method.quant_config.is_checkpoint_bf16 = True
        method.create_weights(self, model_format="paddle", output_dim=True)

    def take(self, name: str, matrix: Array) -> None:
        """Load and quantize one parameter, which Paddle's format holds as `[in, out]`."""
        materialize(name, parameter := getattr(self, name))
        copy_whole(parameter, np.ascontiguousarray(matrix.T).reshape(parameter.shape))
        parameter.tensor_track = SimpleNamespace(is_fully_copied=lambda: True)
        self.quant_method.process_weights_after_loading(self)


def _by_linear(live: Any, dtype: str) -> list[Parts]:
    results: list[Parts] = []
    for matrix in probe_matrices(dtype):
        layer = _StandIn(live, dtype, weight_shape=list(matrix.shape[::-1]))
        layer.take("weight", matrix)
        results.append({name: download(parameter) for name, parameter in layer.named_parameters()})
    return results


def _by_experts(live: Any, dtype: str) -> list[Parts]:
    layer = _StandIn(live, dtype, num_experts=1, num_local_experts=1, hidden_size=_HIDDEN, moe_intermediate_size=_INNER)
    for name, matrix in zip(_SHAPES, probe_matrices(dtype), strict=True):
        layer.take(f"{name}_weight", matrix)
    made = {name: download(parameter)[0] for name, parameter in layer.named_parameters()}
    return [{n.removeprefix(f"{name}_"): array for n, array in made.items() if n.startswith(name)} for name in _SHAPES]


def _difference(expected: Parts, found: Parts) -> str | None:
    if expected.keys() != found.keys():
        return f"it gives {sorted(found)}, not {sorted(expected)}"
    for part, array in expected.items():
        if (other := found[part]).shape != array.shape or other.dtype != array.dtype:
            return f"its {part} is {other.dtype}{list(other.shape)}, not {array.dtype}{list(array.shape)}"
        if count := np.count_nonzero(np.frombuffer(array.tobytes(), "u1") != np.frombuffer(other.tobytes(), "u1")):
            return f"{count} of the {array.nbytes} bytes of a test matrix's {part} differ"
    return None
