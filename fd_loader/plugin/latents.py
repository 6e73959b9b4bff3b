"""MLA's two tensors in a live model, which it derives from the unquantized `kv_b_proj` and keeps as attributes."""

from __future__ import annotations

from typing import Any

import paddle

from fd_loader.errors import LoaderError
from fd_loader.loading.paddle_tensors import download, from_numpy
from fd_loader.quantize.methods import from_blocks
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.lazy import from_array

MLA_DERIVED = ("k_b_proj_weight", "v_b_proj_weight")


def mla_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_sublayers() if type(layer).__name__ == "KVBatchLinear"}


def as_the_servers_views(layer: Any, fd_config: Any) -> None:
    """Join the two into the matrix that they came from, and let the layer take them from it with its own strides."""
    keys, values = (getattr(layer, name) for name in MLA_DERIVED)
    _derive(layer, paddle.concat([keys.transpose([2, 0, 1]), values.transpose([1, 0, 2])], 2).flatten(1), fd_config)


def apply_block_scales(model: Any, fd_config: Any) -> None:
    """From a block-FP8 checkpoint FastDeploy derives them by a cast of the bare codes. Derive them from the values."""
    layers = dict(model.named_sublayers())
    for name, layer in mla_layers(model).items():
        source = layers[name.removesuffix("_bmm")]
        if (scales := getattr(source, "weight_scale_inv", None)) is None:
            continue
        if scales.dtype != paddle.float32:
            raise LoaderError(f"{name} needs the values of kv_b_proj, whose scales this GPU packs; use float weights")
        codes, dtype = from_array(download(source.weight)), float_dtype(layer.weight_dtype)
        matrix = from_blocks(codes, from_array(download(scales)), dtype).transpose().numpy()
        _derive(layer, from_numpy(matrix)._copy_to(scales.place, True), fd_config)


def _derive(layer: Any, matrix: Any, fd_config: Any) -> None:
    layer.kv_b_proj = paddle.nn.Layer()
    layer.kv_b_proj.weight = matrix.T if fd_config.model_config.model_format == "torch" else matrix
    layer.process_weights_after_loading()
