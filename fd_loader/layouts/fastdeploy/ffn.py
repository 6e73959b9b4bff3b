"""The feed-forward block: a dense MLP, or a router with its routed and shared experts."""

from __future__ import annotations

from collections.abc import Sequence

from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.layouts.fastdeploy.parameters import Parameters
from fd_loader.tensor.dtypes import FLOAT32
from fd_loader.tensor.lazy import LazyTensor, concat, stack

_PROJECTIONS = {"up_gate_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""FastDeploy's matrices and what each fuses. The gate comes first, whatever the name says."""


def add_ffn(out: Parameters, prefix: str, layer: int) -> None:
    if layer not in out.share.experts.layers:
        _add_mlp(out, prefix, "mlp", layer)
        return
    biases: dict[str, LazyTensor] = {}  # by name, since one tensor may have a row for each group
    for group, block in enumerate(out.quirks.expert_blocks):
        held = "mlp.vision_moe" if group else "mlp"
        biases |= _add_router(out, f"{prefix}.{block}.{out.quirks.router}", layer, held)
        slots = [expert for expert in out.share.experts.slots(layer) if out.share.experts.group(expert) == group]
        _add_experts(out, f"{prefix}.{block}.experts", layer, held, slots)
    if biases:
        rows = [bias if bias.ndim == 2 else bias.unsqueeze(0) for bias in biases.values()]
        out[f"{prefix}.{out.quirks.routing_bias}"] = concat(rows).astype(FLOAT32)
    if out.supply.has(layer, "mlp.shared_experts.down_proj"):
        _add_mlp(out, prefix, "mlp.shared_experts", layer)


def _add_mlp(out: Parameters, prefix: str, block: str, layer: int) -> None:
    for name, fused in _PROJECTIONS.items():
        out.add_linear(f"{prefix}.{block}.{name}", layer, *(f"{block}.{each}" for each in fused))


def _add_router(out: Parameters, name: str, layer: int, block: str) -> dict[str, LazyTensor]:
    """Gives its routing bias, if it has one."""
    dtype = FLOAT32 if out.quirks.router_fp32 or out.recipe.moe_gate_fp32 else out.dtype
    router = out.supply.take(layer, f"{block}.gate", dtype=dtype)
    parts = dict(router.parts)
    if out.supply.has(layer, f"{block}.moe_statics"):  # ERNIE's, which its model uses only if the config says so
        owner = out.supply.take(layer, f"{block}.moe_statics", dtype=None)
        stored = out.supply.only(owner, ROUTING_BIAS)[ROUTING_BIAS]
        bias = stored if out.share.config.flag("moe_use_aux_free", default=True) else None
    else:
        owner, bias = router, parts.pop(ROUTING_BIAS, None)
    if not out.quirks.alternating_experts:  # only gpt-oss's router has a plain bias
        out.supply.only(router.changed(router.module, parts), "weight")
    out.add_unquantized(name, router.changed(router.module, parts))
    return {owner.name: bias} if bias else {}


def _add_experts(out: Parameters, prefix: str, layer: int, block: str, slots: Sequence[int]) -> None:
    """Each expert is quantized alone, and once however many slots hold it."""
    alternating = out.quirks.alternating_experts
    for name, fused in (_PROJECTIONS | {"up_gate_proj": ("gate_up_proj",)} if alternating else _PROJECTIONS).items():
        experts = {}
        for expert in dict.fromkeys(slots):
            weight = out.supply.take(
                layer, *(f"{block}.experts.{each}" for each in fused), dtype=out.dtype, expert=expert
            )
            parts = dict(weight.parts)
            bias = {"bias": parts.pop("bias")} if alternating else {}
            label = f"{prefix}.{name}_weight, expert {expert},"
            experts[expert] = {**out.as_held(label, weight.changed(weight.module, parts), out.recipe.experts), **bias}
        for part in experts[slots[0]]:
            out[f"{prefix}.{name}_{part}"] = stack(experts[expert][part] for expert in slots)
