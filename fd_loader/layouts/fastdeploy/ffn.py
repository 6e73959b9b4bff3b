"""The feed-forward block: a dense MLP, or a router with its routed and shared experts."""

from __future__ import annotations

from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.layouts.fastdeploy.parameters import Parameters
from fd_loader.tensor.dtypes import FLOAT32
from fd_loader.tensor.lazy import stack

_PROJECTIONS = {"up_gate_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""FastDeploy's matrices and what each fuses. The gate comes first, whatever the name says."""


def add_ffn(out: Parameters, prefix: str, layer: int) -> None:
    if layer not in out.share.experts.layers:
        _add_mlp(out, prefix, "mlp", layer)
        return
    _add_router(out, prefix, layer)
    _add_experts(out, f"{prefix}.mlp.experts", layer)
    if out.supply.has(layer, "mlp.shared_experts.down_proj"):
        _add_mlp(out, prefix, "mlp.shared_experts", layer)


def _add_mlp(out: Parameters, prefix: str, block: str, layer: int) -> None:
    for name, fused in _PROJECTIONS.items():
        out.add_linear(f"{prefix}.{block}.{name}", layer, *(f"{block}.{each}" for each in fused))


def _add_router(out: Parameters, prefix: str, layer: int) -> None:
    dtype = FLOAT32 if out.quirks.router_fp32 or out.recipe.moe_gate_fp32 else out.dtype
    router = out.supply.take(layer, "mlp.gate", dtype=dtype)
    apart = out.supply.has(layer, "mlp.moe_statics")
    out[f"{prefix}.mlp.gate.weight"] = out.supply.plain(router, *[] if apart else [ROUTING_BIAS]).transpose()
    bias = router.parts.get(ROUTING_BIAS)
    if apart:  # ERNIE's, which its model uses only if the config says so
        statics = out.supply.only(out.supply.take(layer, "mlp.moe_statics", dtype=None), ROUTING_BIAS)
        bias = statics[ROUTING_BIAS] if out.share.config.flag("moe_use_aux_free", default=True) else None
    if bias:
        out[f"{prefix}.{out.quirks.routing_bias}"] = (bias if bias.ndim == 2 else bias.unsqueeze(0)).astype(FLOAT32)


def _add_experts(out: Parameters, prefix: str, layer: int) -> None:
    """Each expert is quantized alone, and once however many slots hold it."""
    slots = out.share.experts.slots(layer)
    for name, fused in _PROJECTIONS.items():
        experts = {}
        for expert in dict.fromkeys(slots):
            weight = out.supply.take(layer, *(f"mlp.experts.{each}" for each in fused), dtype=out.dtype, expert=expert)
            experts[expert] = out.as_held(f"{prefix}.{name}_weight, expert {expert},", weight, out.recipe.experts)
        for part in experts[slots[0]]:
            out[f"{prefix}.{name}_{part}"] = stack(experts[expert][part] for expert in slots)
