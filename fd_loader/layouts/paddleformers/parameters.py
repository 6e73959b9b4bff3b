"""Turning the weights of a main model or a draft into PaddleFormers' parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate

from fd_loader.families.modules import Kind, Module
from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.layouts.paddleformers.quirks import DRAFT_NAMES, Quirks
from fd_loader.layouts.supply import Supply
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight
from fd_loader.tensor.dtypes import FLOAT32, DType
from fd_loader.tensor.lazy import LazyTensor, take

_ENDS = {"embed_tokens": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}
_FUSED_INTO = {each: name for name, projections in _FUSED.items() for each in projections}


class Parameters:
    """Weights are taken apart as their writer fused and stacked them, and put together as PaddleFormers does."""

    def __init__(self, share: Share, quirks: Quirks, dtype: DType) -> None:
        self._share, self._quirks, self._dtype = share, quirks, dtype
        self._own_files = not (share.config.text("paddleformers_version") or "0.").startswith("0.")
        stored = map(self._as_written, share.weights)
        whole = stored if quirks.stacks else share.unstacked(stored)
        self._weights = [part for weight in whole for part in share.cutter.unfused(weight)]
        self._supply = Supply(share, "PaddleFormers' model has no parameter for", self._weights)

    def named(self) -> dict[str, LazyTensor]:
        named = {}
        for name, weight in self._modules():
            assert weight.module
            bare = weight.module.stacked or weight.module.kind is Kind.PER_HEAD  # parameters, not layers
            for part, tensor in self._parts(weight).items():
                named[f"{name}_{part}".removesuffix("_weight") if bare else f"{name}.{part}"] = tensor
        self._supply.check_all_taken()
        if self._share.tied and not self._share.placement.draft:
            # Some classes ignore the config's tie, and hold a copy. As one object, the table is read once for the rest.
            named["lm_head.weight"] = named["model.embed_tokens.weight"]
        return named

    def _as_written(self, weight: Weight) -> Weight:
        """Settles what shapes cannot show in PaddleFormers' own files: they hold these weights as its model does."""
        module, matrix = weight.module, weight.parts.get("weight")
        if not (self._own_files and module and matrix):
            return weight
        never_turned = module.kind is Kind.HEAD or (module.kind is Kind.ROUTER and not self._quirks.router_input_first)
        if never_turned and len(set(matrix.shape)) == 1:
            return weight.changed(replace(module, input_first=False), weight.parts)
        return weight

    def _modules(self) -> Iterator[tuple[str, Weight]]:
        """Each of the model's modules by name, as an `[out, in]` weight."""
        for weight in self._weights:
            if not (weight.module and weight.module.holds) or weight.is_kv_scale:
                continue
            layer, expert, held = weight.layer, weight.expert, weight.module.holds[0]
            block, _, leaf = held.rpartition(".")
            if layer is None and held not in _ENDS:
                continue
            if self._quirks.fused and (fused := _FUSED_INTO.get(leaf)):
                if leaf == _FUSED[fused][0]:
                    projections = (f"{block}.{each}" for each in _FUSED[fused])
                    joined = self._supply.take(layer, *projections, dtype=self._dtype, expert=expert)
                    yield self._name(layer, expert, f"{block}.{fused}"), joined
                continue
            dtype = FLOAT32 if weight.module.kind is Kind.ROUTER and self._quirks.router_fp32 else self._dtype
            taken = self._supply.take(layer, held, dtype=dtype, expert=expert)
            if held != "mlp.moe_statics" or self._share.config.flag("moe_use_aux_free", default=True):
                yield self._name(layer, expert, held), taken

    def _name(self, layer: int | None, expert: int | None, held: str) -> str:
        if layer is None:
            return _ENDS[held]
        if held in DRAFT_NAMES:
            return f"model.{DRAFT_NAMES[held]}.{layer}"
        if expert is not None:
            held = held.replace(".experts.", f".experts.{expert}.")
        within = self._quirks.router if held == "mlp.gate" else held
        return f"model.{'mtp_block' if self._share.placement.draft else 'layers'}.{layer}.{within}"

    def _parts(self, weight: Weight) -> Mapping[str, LazyTensor]:
        module, parts = weight.module, dict(weight.parts)
        assert module
        if ROUTING_BIAS in parts:
            parts[ROUTING_BIAS] = parts[ROUTING_BIAS].astype(FLOAT32)
            if len(parts) == 1:  # ERNIE's, apart from its router, with a row for each group of experts
                return {ROUTING_BIAS: bias if (bias := parts[ROUTING_BIAS]).ndim == 2 else bias.unsqueeze(0)}
        self._supply.plain(weight, "bias", ROUTING_BIAS)
        if len(module.outputs) == 3:
            parts = {part: take(tensor, 0, _by_kv_head(module)) for part, tensor in parts.items()}
        if module.kind is Kind.LINEAR or (module.kind is Kind.ROUTER and self._quirks.router_input_first):
            parts["weight"] = parts["weight"].transpose()
        return parts


def _by_kv_head(qkv: Module) -> list[range]:
    """The rows of a matrix that holds all of Q, K and V, in this order: each KV head's queries, key and value."""
    heads = qkv.outputs[1].count
    starts = accumulate((span.size for span in qkv.outputs), initial=0)
    sides = [(start, span.size // heads) for start, span in zip(starts, qkv.outputs, strict=False)]
    return [range(start + head * size, start + (head + 1) * size) for head in range(heads) for start, size in sides]
