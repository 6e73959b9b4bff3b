"""Machete's layers in a live model. Only their GPU can put plain codes into the order that its kernel reads."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from fd_loader.errors import LoaderError, listing
from fd_loader.tensor.dtypes import INT32
from fd_loader.tensor.lazy import LazyTensor


def group_size(layer: Any) -> int:
    """0 for a layer that Machete does not run."""
    method: Any = getattr(layer, "quant_method", None)
    return method.quant_config.group_size if type(method).__name__ == "MacheteWeightOnlyLinearMethod" else 0


def layers(model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The layers that Machete runs, by their weights' names. Raises unless `tensors` has the same ones and groups."""
    found = {f"{name}.weight": layer for name, layer in model.named_sublayers() if group_size(layer)}
    given = {name for name, tensor in tensors.items() if tensor.dtype == INT32 and f"{name}_scale" in tensors}
    if odd := found.keys() ^ given:
        raise LoaderError(f"the model and the tensors differ in whether Machete runs {listing(sorted(odd), 3)}")
    for name, layer in found.items():
        groups, size = tensors[f"{name}_scale"].shape[0], group_size(layer)
        inputs = layer.weight.shape[0] * (8 if _is_wint4(layer) else 4)
        if groups * size != inputs:
            raise LoaderError(f"{name} uses Machete groups of {size}, and is given groups of {inputs // groups}")
        if (scale := layer.weight_scale).shape[0] != groups:  # declared before a later layer changed the shared size
            layer.weight_scale = layer.create_parameter(shape=[groups, scale.shape[1]], dtype=scale.dtype)
    return found


def prepacked(codes: Any, layer: Any, dtype: str) -> Any:
    """Plain codes on the layer's device, in the kernel's order. `dtype` is that of the activations."""
    prepack = import_module("fastdeploy.model_executor.ops.gpu").machete_prepack_B
    return prepack(codes, dtype, "uint4b8" if _is_wint4(layer) else "uint8b128", "")


def _is_wint4(layer: Any) -> bool:
    return bool(layer.quant_method.quant_config.name() == "wint4")
