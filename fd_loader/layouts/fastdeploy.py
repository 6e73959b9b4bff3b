"""The `fastdeploy` layout: the parameters of a loaded FastDeploy model, byte for byte.

The order of steps decides the bytes: cut for the rank, fuse, orient, quantize.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.io.memory import Array
from fd_loader.planning.kv_scales import is_scale
from fd_loader.planning.share import Share
from fd_loader.quantize.lazy import for_machete, machete_group, quantized
from fd_loader.quantize.recipe import Recipe
from fd_loader.sharding.experts import require_equal_shares
from fd_loader.sharding.modules import Kind
from fd_loader.sharding.placement import Placement
from fd_loader.sharding.purposes import ROUTING_BIAS, is_positional
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.dtypes import FLOAT32, FLOATS, DType
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor, compute, concat, stack


class _Quirks(NamedTuple):
    root: str = "model"
    router_fp32: bool = False
    routing_bias: str = "mlp.gate.e_score_correction_bias"


_ERNIE = _Quirks("ernie", router_fp32=True, routing_bias="mlp.experts.gate_correction_bias")
_QUIRKS = {
    "ernie4_5": _ERNIE,
    "ernie4_5_moe": _ERNIE,
    "qwen2": _Quirks("qwen2"),
    "deepseek_v3": _Quirks(router_fp32=True),
    **dict.fromkeys(["qwen3", "qwen3_moe", "glm4_moe", "llama", "mistral", "mixtral", "granitemoe"], _Quirks()),
}

# Each way in which checkpoints store a parameter's matrix: the modules to join, in order.
_QKV = (["q_proj", "k_proj", "v_proj"], ["qkv_proj"])
_UP_GATE = (["gate_proj", "up_proj"], ["up_gate_proj"], ["gate_up_proj"], ["w1", "w3"], ["input_linear"])
_DOWN = (["down_proj"], ["w2"], ["output_linear"])
_ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")

_Pool = dict[str, Weight]
"""Weights that no parameter has taken yet."""


def share_for(checkpoint: Checkpoint, placement: Placement, recipe: Recipe) -> Share:
    """The rank's share as FastDeploy cuts it."""
    if placement.pp_size > 1 or placement.role != "all" or (placement.ep_size > 1 and placement.moe_tp_size > 1):
        raise LoaderError("FastDeploy has no pipeline stages, no attention or FFN roles, and no cut experts under EP")
    if recipe.kv_cache:
        checkpoint = checkpoint.with_kv_cache(recipe.kv_cache)
    share = Share(checkpoint, placement, pad_vocab=True, qkv_end_to_end=True)
    require_equal_shares(placement, share.experts.counts)
    return share


def tensors(share: Share, recipe: Recipe) -> dict[str, LazyTensor]:
    family = share.survey.family or ""
    if share.survey.no_rules or family not in _QUIRKS:
        reason = share.survey.no_rules or f"it is of the {family} family"
        raise LoaderError(f"the fastdeploy layout covers {listing(_QUIRKS, 20)}, and not this model: {reason}")
    if recipe.foreign or recipe.kv_cache not in (None, "float8_e4m3fn", "block_wise_fp8"):
        raise LoaderError(f"cannot produce {recipe.foreign or f'the scales of a {recipe.kv_cache} KV cache'}")
    return _Builder(share, recipe, _QUIRKS[family]).build()


def tied_head(share: Share) -> Weight:
    """The embedding as a head. It is cut afresh, since only the embedding is always padded."""
    embedding = next((weight for weight in share.selected if weight.key == "embed_tokens"), None)
    if not embedding or not embedding.module:
        raise LoaderError(f"{share.checkpoint.folder} has no embed_tokens.weight")
    return share.cut(embedding.changed(replace(embedding.module, kind=Kind.HEAD), embedding.parts))


class _Builder:
    def __init__(self, share: Share, recipe: Recipe, quirks: _Quirks) -> None:
        self._share, self._recipe, self._quirks = share, recipe, quirks
        self._dtype = FLOATS[recipe.dtype]
        self._made: dict[str, LazyTensor] = {}
        self._used: set[str] = set()
        self._linears: dict[str, LazyTensor] = {}
        self._pools: defaultdict[tuple[int | None, int | None], _Pool] = defaultdict(dict)
        for weight in share.weights:
            # Within an expert, or a stack of them, only the projection's own name matters.
            routed = weight.module is not None and weight.module.routed
            key = weight.key.rpartition(".")[2] if routed else weight.key
            pool = self._pools[weight.layer, weight.expert]
            if key in pool and not is_scale(weight):  # copies of a scale are known to be equal
                raise LoaderError(f"both {pool[key]} and {weight} would fill FastDeploy's {key}; remove one")
            pool[key] = weight

    def build(self) -> dict[str, LazyTensor]:
        root, top = self._quirks.root, self._pools[None, None]
        if self._share.placement.draft:
            self._draft(root, top)
        else:
            self._outside(root, top)
            for layer in self._share.stage_layers:
                self._layer(f"{root}.layers.{layer}", layer)
        self._quantize_linears()
        if left := [name for weight in self._share.weights for name in self._unused(weight)]:
            raise LoaderError(f"FastDeploy's model has no parameter for {listing(left)}")
        return self._made

    def _unused(self, weight: Weight) -> list[str]:
        """Its tensors that hold weights, and that no parameter has taken."""
        if is_scale(weight) and self._recipe.kv_cache != "float8_e4m3fn":
            return []
        names = (weight.tensor_name(part) for part in weight.parts if part not in ("k_scale", "v_scale"))
        left = [name for name in names if name not in self._used and not is_positional(name)]
        return [name for name in left if name.endswith("zero_point")] if is_scale(weight) else left

    def _use(self, weight: Weight, part: str) -> LazyTensor:
        self._used.add(weight.tensor_name(part))
        return weight.parts[part]

    def _outside(self, root: str, top: _Pool) -> None:
        self._made[f"{root}.embed_tokens.embeddings.weight"] = self._matrix(self._take(top, None, ["embed_tokens"]))
        self._vector(f"{root}.norm", top, None, "norm")
        if self._share.tied:
            top["lm_head"] = tied_head(self._share)
        dtype = FLOAT32 if self._recipe.lm_head_fp32 else self._dtype
        # A tied head is copied from the embedding parameter, and so has been rounded like it.
        head = self._matrix(self._take(top, None, ["lm_head"]), None if self._share.tied else dtype)
        self._made["lm_head.linear.weight"] = head.astype(dtype).transpose()

    def _draft(self, root: str, top: _Pool) -> None:
        """The embedding and the head are the main model's own objects, and are not the draft's to load."""
        for index, layer in enumerate(self._share.stage_layers):
            pool = self._pools[layer, None]
            if root == "ernie":
                prefix, block, source = root, f"{root}.mtp_block.{layer}", top
                keys = ("mtp_emb_norm.*", "mtp_hidden_norm.*", "mtp_linear_proj.*")
            else:
                prefix, block, source = f"{root}.layers.{index}", f"{root}.layers.{index}.mtp_block", pool
                keys = ("enorm", "hnorm", "eh_proj")
                self._vector(f"{prefix}.shared_head.norm", pool, layer, "shared_head.norm")
            for key in pool.keys() & {"embed_tokens", "shared_head.head"}:
                self._used.update(pool[key].named())
            self._vector(f"{prefix}.enorm", source, layer, keys[0])
            self._vector(f"{prefix}.hnorm", source, layer, keys[1])
            joining = self._matrix(self._take(source, layer, [keys[2]]))
            self._made[f"{prefix}.eh_proj.linear.weight"] = joining.transpose()
            self._layer(block, layer)

    def _layer(self, prefix: str, layer: int) -> None:
        pool = self._pools[layer, None]

        def linear(block: str, name: str, *spellings: Sequence[str]) -> LazyTensor:
            keys = [[f"{block}.{key}" for key in spelling] for spelling in spellings or [[name]]]
            return self._linear(f"{prefix}.{block}.{name}", self._take(pool, layer, *keys))

        for norm in ("input_layernorm", "post_attention_layernorm"):
            self._vector(f"{prefix}.{norm}", pool, layer, norm)
        if "self_attn.kv_b_proj" in self._share.survey.model.layer:
            linear("self_attn", "qkv_a_proj_with_mqa", ["q_a_proj", "kv_a_proj_with_mqa"])
            linear("self_attn", "q_b_proj")
            self._absorbed(f"{prefix}.self_attn.kv_b_proj_bmm", linear("self_attn", "kv_b_proj"))
            for norm in ("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"):
                self._vector(f"{prefix}.{norm}", pool, layer, norm)
        else:
            linear("self_attn", "qkv_proj", *_QKV)
            if "self_attn.q_norm" in pool or "self_attn.k_norm" in pool:
                for norm in ("q_norm", "k_norm"):
                    self._vector(f"{prefix}.self_attn.qk_norm.{norm}", pool, layer, f"self_attn.{norm}")
        linear("self_attn", "o_proj")
        if self._recipe.kv_cache == "float8_e4m3fn":
            for side in "kv":
                (scales,) = self._take(pool, layer, [f"self_attn.cache{side}_matmul"])
                self._kv_scales(f"{prefix}.self_attn.attn.cache_{side}", scales.parts["activation_scale"])

        blocks = ["mlp"]
        if layer in self._share.experts.layers:
            self._experts(prefix, pool, layer)
            blocks = ["mlp.shared_experts"] if "mlp.shared_experts.down_proj" in self._share.survey.model.layer else []
        for block in blocks:
            linear(block, "up_gate_proj", *_UP_GATE)
            linear(block, "down_proj")

    def _experts(self, prefix: str, pool: _Pool, layer: int) -> None:
        (router,) = self._take(pool, layer, *([key] for key in _ROUTERS))
        fp32 = self._quirks.router_fp32 or self._recipe.moe_gate_fp32
        self._made[f"{prefix}.mlp.gate.weight"] = self._matrix([router], FLOAT32 if fp32 else None).transpose()
        holder = pool.get("mlp.moe_statics") or pool.get("mlp.gate.moe_statics") or router
        if ROUTING_BIAS in holder.parts:
            bias = self._use(holder, ROUTING_BIAS)
            if holder is router or self._share.config.flag("moe_use_aux_free", default=True):
                row = bias if bias.ndim == 2 else bias.unsqueeze(0)
                self._made[f"{prefix}.{self._quirks.routing_bias}"] = row.astype(FLOAT32)

        slots = self._share.experts.slots(layer)
        for projection, spellings in (("up_gate_proj", _UP_GATE), ("down_proj", _DOWN)):
            name = f"{prefix}.mlp.experts.{projection}_weight"
            if any(spelling[0] in pool for spelling in spellings):
                stacked = self._matrix(self._take(pool, layer, *spellings))
                matrices = {expert: stacked.select(0, slot) for slot, expert in enumerate(slots)}
            else:
                matrices = {e: self._matrix(self._take(self._pools[layer, e], layer, *spellings)) for e in set(slots)}
            stored = {e: self._stored(f"{name}, expert {e},", m, self._recipe.experts) for e, m in matrices.items()}
            for suffix in stored[slots[0]]:
                self._made[name + suffix] = stack(stored[expert][suffix] for expert in slots)

    def _linear(self, name: str, weights: Sequence[Weight]) -> LazyTensor:
        if biases := [self._use(weight, "bias").astype(self._dtype) for weight in weights if "bias" in weight.parts]:
            if len(biases) != len(weights):
                raise LoaderError(f"{listing(weights)} are fused, and only some of them have a bias")
            # Where the inputs are cut, every rank adds the bias before the all-reduce sums them.
            local, whole = weights[0].module, self._share.survey.model.layer[weights[0].key]
            fraction = local.size("in") / whole.size("in") if local else 1
            self._made[f"{name}.bias"] = concat(biases) if fraction == 1 else _scaled(biases[0], fraction)
        self._linears[name] = self._matrix(weights)
        return self._linears[name]

    def _quantize_linears(self) -> None:
        """Last of all, since plain wint8 and wint4 give every Machete layer the group size of the last one built."""
        methods = {name: self._recipe.method(name, self._quirks.root) for name in self._linears}
        eligible = [name for name in self._linears if self._recipe.machete and methods[name]]
        groups = {name: group for name in eligible if (group := machete_group(self._linears[name]))}
        if groups and self._recipe.machete == "shared":
            groups = dict.fromkeys(groups, list(groups.values())[-1])
        for name, matrix in self._linears.items():
            method, weight = methods[name], f"{name}.weight"
            if method and name in groups:
                stored = for_machete(weight, matrix, method, groups[name])
            else:
                stored = self._stored(weight, matrix, method)
            self._made.update((weight + suffix, tensor) for suffix, tensor in stored.items())

    def _stored(self, name: str, matrix: LazyTensor, method: str | None) -> dict[str, LazyTensor]:
        return quantized(name, matrix, method) if method else {"": matrix.transpose()}

    def _absorbed(self, prefix: str, kv_b: LazyTensor) -> None:
        """MLA's two halves of the unquantized `[heads * (nope + v), rank]`, for each head."""
        nope, value = (self._share.config.size(key) for key in ("qk_nope_head_dim", "v_head_dim"))
        heads = [kv_b.narrow(0, start, start + nope + value) for start in range(0, kv_b.shape[0], nope + value)]
        self._made[f"{prefix}.k_b_proj_weight"] = stack(heads).narrow(1, 0, nope)
        self._made[f"{prefix}.v_b_proj_weight"] = stack(heads).narrow(1, nope, nope + value).transpose()

    def _kv_scales(self, prefix: str, magnitudes: LazyTensor) -> None:
        """The parameters have a place for every KV head, and the kernels index them by the rank's own."""
        config, dtype = self._share.config, self._dtype
        shape = (config.size("num_key_value_heads", config.size("num_attention_heads")),)
        if math.prod(magnitudes.shape) > max(1, shape[0] // self._share.placement.tp_size):
            raise LoaderError(f"{prefix}: cannot produce KV-cache scales for each channel, only for each head")

        def run(filler: Filler, scale: Array, out_scale: Array) -> None:
            scale[:] = np.float32(448) / np.resize(filler.fetch(magnitudes.astype(dtype)), shape).astype(FLOAT32)
            out_scale[:] = 1 / scale.astype(FLOAT32)

        made = compute(run, [magnitudes], [(shape, dtype)] * 2)
        self._made[f"{prefix}_scale"], self._made[f"{prefix}_out_scale"] = made

    def _vector(self, name: str, pool: _Pool, layer: int | None, key: str) -> None:
        (weight,) = self._take(pool, layer, [key])
        for part in sorted(weight.parts.keys() & {"weight", "bias"}):
            self._made[f"{name}.{part}"] = self._use(weight, part).astype(self._dtype)

    def _matrix(self, weights: Sequence[Weight], dtype: DType | None = None) -> LazyTensor:
        """The weights as one `[out, in]` matrix."""
        return concat(list(self._oriented(weights, dtype or self._dtype)), -2)

    def _oriented(self, weights: Sequence[Weight], dtype: DType) -> Iterator[LazyTensor]:
        for weight in weights:
            matrix = weight.parts.get("weight")
            if matrix is None or matrix.dtype.name not in FLOATS:
                raise LoaderError(
                    f"{weight} is quantized already; load it in the checkpoint layout, or `dequantize` a GGUF first"
                )
            self._use(weight, "weight")
            yield (matrix.transpose() if self._share.cutter.input_first(weight) else matrix).astype(dtype)

    def _take(self, pool: _Pool, layer: int | None, *spellings: Sequence[str]) -> list[Weight]:
        for keys in spellings:
            if all(key in pool for key in keys):
                return [pool.pop(key) for key in keys]
        nearest = max(spellings, key=lambda keys: sum(key in pool for key in keys))
        absent = listing(key for key in nearest if key not in pool)
        where = "" if layer is None else f" in layer {layer}"
        raise LoaderError(f"{self._share.checkpoint.folder} lacks {absent}{where}, which FastDeploy's model needs")


def _scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    def run(filler: Filler, out: Array) -> None:
        out[...] = filler.fetch(tensor).astype(FLOAT32) * np.float32(factor)

    return compute(run, [tensor], [(tensor.shape, tensor.dtype)])[0]
