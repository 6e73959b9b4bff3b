"""Vision towers. Most of their layers are Paddle's own, which FastDeploy neither renames nor quantizes."""

from __future__ import annotations

from fd_loader.errors import LoaderError
from fd_loader.families.modules import Kind
from fd_loader.families.purposes import is_positional
from fd_loader.layouts.fastdeploy.parameters import Parameters
from fd_loader.planning.weights import Weight, fuse
from fd_loader.tensor.lazy import pad

_FUSED = {"up_gate_proj": ("gate_proj", "up_proj"), "qkv_proj": ("q_proj", "k_proj", "v_proj")}
_SERVERS_OWN = ("up_gate_proj", "down_proj")
"""Qwen2.5-VL's MLPs are made of the decoder's linear layers, and are quantized like them."""


def add_towers(out: Parameters) -> None:
    left = {_parameter_name(out, weight): weight for weight in out.towers}
    while left:
        block, _, leaf = next(iter(left)).rpartition(".")
        fused = next((name for name, parts in _FUSED.items() if leaf in parts), None)
        names = [f"{block}.{each}" for each in (_FUSED[fused] if fused else [leaf])]
        if absent := [name for name in names if name not in left]:
            raise LoaderError(f"{out.share.checkpoint.folder} lacks {absent[0]}, which this layout needs")
        weights = [out.supply.prepared(left.pop(name), out.dtype) for name in names]
        _add(out, f"{block}.{fused or leaf}", fuse(weights, out.share.cutter.axes))


def _parameter_name(out: Parameters, weight: Weight) -> str:
    """A tower lies at the top of FastDeploy's model, wherever the checkpoint has it."""
    words = weight.name.split(".")
    tower, *rest = words[next(at for at, word in enumerate(words) if word in out.share.index.model.towers) :]
    return ".".join(["mlp_AR" if tower == "projector" else tower, *rest])


def _add(out: Parameters, name: str, weight: Weight) -> None:
    if is_positional(str(weight)) or name == "resampler_model.out_norm":  # ERNIE's, which only training uses
        return
    if not weight.module:
        raise LoaderError(f"FastDeploy's model has no parameter for {weight}")
    if name.endswith(_SERVERS_OWN):
        out.add_weight(name, weight)
    elif "in_proj_weight" in weight.parts:
        _add_idle_attention(out, name, weight)
    else:
        matrix = out.supply.plain(weight, "bias")
        parts = {**weight.parts, "weight": matrix.transpose() if weight.module.kind is Kind.LINEAR else matrix}
        out.update(weight._replace(name=name, parts=parts).named())


def _add_idle_attention(out: Parameters, name: str, weight: Weight) -> None:
    """PaddleOCR-VL builds a pooling head that it never runs, and does not load its Q, K and V. They are zeros."""
    for part, stored in weight.parts.items():
        zeros = pad(stored.astype(out.dtype).narrow(0, 0, 0), 0, stored.shape[0] // 3)
        out.update({f"{name}.{side}_proj.{part.removeprefix('in_proj_')}": zeros for side in "qkv"})
