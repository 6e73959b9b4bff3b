"""The `trtllm` layout: one rank of TensorRT-LLM's DeepSeek-V2 checkpoint. Every matrix is `[out, in]`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fd_loader.errors import LoaderError, listing
from fd_loader.families.modules import Span
from fd_loader.host.memory import Array
from fd_loader.kernels.copying import copy
from fd_loader.layouts.supply import Supply
from fd_loader.pipeline.filler import Filler
from fd_loader.placement import Placement
from fd_loader.planning.share import Share
from fd_loader.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, float_dtype
from fd_loader.tensor.lazy import LazyTensor, compute, concat, pad, stack

_TYPES = (BFLOAT16, FLOAT16, FLOAT32)
_Named = Iterator[tuple[str, LazyTensor]]


def placement_of(rank: int, *, tp_size: int = 1, pp_size: int = 1, ep_size: int = 1) -> Placement:
    """A global rank as TensorRT-LLM places it: EP varies fastest within a TP group, and each stage is one group."""
    if tp_size % ep_size:
        raise LoaderError(f"TensorRT-LLM shares experts within a TP group, and EP {ep_size} does not divide {tp_size}")
    pp_rank, tp_rank = divmod(rank, tp_size)
    moe_tp_rank, ep_rank = divmod(tp_rank, ep_size)
    return Placement(
        tp_size=tp_size,
        tp_rank=tp_rank,
        pp_size=pp_size,
        pp_rank=pp_rank,
        ep_size=ep_size,
        ep_rank=ep_rank,
        moe_tp_size=tp_size // ep_size,
        moe_tp_rank=moe_tp_rank,
    )


def tensors(share: Share, *, dtype: object = None, embedding_axis: int | None = None) -> dict[str, LazyTensor]:
    """The embedding is whole unless `embedding_axis` cuts it by vocabulary (0) or by width (1)."""
    _check(share)
    source = _Source(share, engine_dtype(share, dtype))
    planned = dict(_ends(source, embedding_axis))
    for index, layer in enumerate(share.stage_layers):
        planned |= {f"transformer.layers.{index}.{name}": tensor for name, tensor in _layer(source, layer)}
    source.check_all_taken()
    return planned


def engine_dtype(share: Share, dtype: object = None) -> DType:
    """The chosen type, or else the one that the checkpoint's attention is stored in."""
    if dtype is None:
        stored = (weight.parts.get("weight") for weight in share.selected if weight.key == "self_attn.kv_b_proj")
        dtype = next((tensor.dtype for tensor in stored if tensor and tensor.dtype in _TYPES), BFLOAT16)
    if (chosen := float_dtype(dtype)) not in _TYPES:
        raise LoaderError(f"TensorRT-LLM has no {chosen} weights; choose from {listing(_TYPES)}")
    return chosen


def _check(share: Share) -> None:
    placement, folder = share.placement, share.checkpoint.folder
    if share.index.family != "deepseek_v2" or share.index.no_rules:
        reason = share.index.no_rules or f"{folder} is {share.index.family}"
        raise LoaderError(f"the trtllm layout is for DeepSeek-V2 and V2-Lite, and {reason}")
    if len(share.checkpoint.ranks) > 1:
        raise LoaderError(f"{folder} is cut into ranks already; convert the checkpoint that it was cut from")
    options = ("role", "draft", "sequence_parallel", "redundant_experts", "expert_map")
    if used := [name for name in options if getattr(placement, name) != getattr(Placement(), name)]:
        raise LoaderError(f"the trtllm layout has no use for the placement's {listing(used)}; leave it unset")
    if placement.expert_tp[0] * placement.ep_size != placement.tp_size:
        raise LoaderError(
            f"TensorRT-LLM needs tp_size = moe_tp_size x ep_size, and {placement.tp_size} is not "
            f"{placement.moe_tp_size} x {placement.ep_size}"
        )
    if experts := next((n for n in map(sum, share.experts.layer_counts) if n % placement.ep_size), 0):
        raise LoaderError(f"TensorRT-LLM needs equal shares; choose an EP size that divides the {experts} experts")


class _Source(Supply):
    """Every projection and expert apart, and the vocabulary uncut: TensorRT-LLM shares that out in its own way."""

    def __init__(self, share: Share, dtype: DType) -> None:
        self.share, self.dtype = share, dtype
        weights = (
            whole if whole.layer is None else cut for whole, cut in zip(share.selected, share.weights, strict=True)
        )
        apart = (part for weight in share.unstacked(weights) for part in share.cutter.unfused(weight))
        super().__init__(share, "TensorRT-LLM's DeepSeek-V2 has no place for", apart)

    def matrix(self, layer: int | None, *held: str, expert: int | None = None) -> LazyTensor:
        return self.plain(self.take(layer, *held, dtype=self.dtype, expert=expert))


def _ends(source: _Source, embedding_axis: int | None) -> _Named:
    placement = source.share.placement
    tables = {name: source.matrix(None, name) for name in ("embed_tokens", "lm_head") if source.has(None, name)}

    def table(whole: LazyTensor, axis: int | None) -> LazyTensor:
        if axis is None:
            return whole
        padded = pad(whole, 0, whole.shape[0] + -whole.shape[0] % placement.tp_size) if axis == 0 else whole
        share = Span(padded.shape[axis], noun="embedding columns").share(placement.tp_size, placement.tp_rank)
        return padded.narrow(axis, share.start, share.stop)

    if embedding_axis not in (None, 0, 1):
        raise LoaderError(f"embedding_axis must be 0, 1 or None, not {embedding_axis!r}")
    if placement.pp_rank == placement.pp_size - 1 and not (source.share.tied or "lm_head" in tables):
        raise LoaderError(f"{source.share.checkpoint.folder} lacks the model's head")
    if placement.pp_rank == 0:
        yield "transformer.vocab_embedding.weight", table(tables["embed_tokens"], embedding_axis)
    if placement.pp_rank == placement.pp_size - 1:
        yield "transformer.ln_f.weight", source.matrix(None, "norm")
        yield "lm_head.weight", table(tables.get("lm_head") or tables["embed_tokens"], 0)


def _layer(source: _Source, layer: int) -> _Named:
    yield "input_layernorm.weight", source.matrix(layer, "input_layernorm")
    yield "post_layernorm.weight", source.matrix(layer, "post_attention_layernorm")
    yield from _attention(source, layer)
    if layer in source.share.experts.layers:
        yield from _moe(source, layer)
    else:
        for name, held in {"fc": "gate_proj", "gate": "up_proj", "proj": "down_proj"}.items():
            yield f"mlp.{name}.weight", source.matrix(layer, f"mlp.{held}")


def _attention(source: _Source, layer: int) -> _Named:
    def take(name: str) -> LazyTensor:
        return source.matrix(layer, f"self_attn.{name}")

    config = source.share.config
    if config.size("q_lora_rank", 0):
        down, q = concat([take("q_a_proj"), take("kv_a_proj_with_mqa")]), take("q_b_proj")
        yield "attention.q_a_layernorm.weight", take("q_a_layernorm")
    else:
        down, q = take("kv_a_proj_with_mqa"), take("q_proj")
    plain, rotary, value = (config.size(key) for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    q_plain, q_rotary = _by_head(q, plain, rotary)
    keys, values = _by_head(take("kv_b_proj"), plain, value)
    heads = [concat([_absorbed(k, a), b]) for k, a, b in zip(keys, q_plain, q_rotary, strict=True)]
    yield "attention.fused_a.weight", down
    yield "attention.kv_a_layernorm.weight", take("kv_a_layernorm")
    yield "attention.q_b_proj", q
    yield "attention.kv_b_proj", concat(keys + values)
    yield "attention.fused_q_proj", concat(heads)
    yield "attention.dense.weight", take("o_proj")


def _by_head(matrix: LazyTensor, first: int, second: int) -> tuple[list[LazyTensor], list[LazyTensor]]:
    """Each head's first rows, and each head's other rows."""
    tops = range(0, matrix.shape[0], first + second)
    return (
        [matrix.narrow(0, top, top + first) for top in tops],
        [matrix.narrow(0, top + first, top + first + second) for top in tops],
    )


def _absorbed(key: LazyTensor, query: LazyTensor) -> LazyTensor:
    """`key.T @ query` for one head, summed in float32: a query that meets the KV latent without expanding it."""
    shape = (key.shape[1], query.shape[1])

    def multiply(filler: Filler, out: Array) -> None:
        def widened(tensor: LazyTensor) -> Array:
            wide = filler.allocator.empty(tensor.shape, FLOAT32)
            copy(filler.fetch(tensor), wide)
            return wide

        copy(np.matmul(widened(key).T, widened(query), out=filler.allocator.empty(shape, FLOAT32)), out)

    scratch = 3 * (key.nbytes + query.nbytes) + shape[0] * shape[1] * FLOAT32.itemsize
    return compute(multiply, [key, query], [(shape, query.dtype)], scratch)[0]


def _moe(source: _Source, layer: int) -> _Named:
    yield "mlp.router.weight", source.plain(source.take(layer, "mlp.gate", dtype=FLOAT32))
    for name, fused in {"fc": ("up_proj", "gate_proj"), "proj": ("down_proj",)}.items():
        routed, shared = ([f"mlp.{block}.{each}" for each in fused] for block in ("experts", "shared_experts"))
        yield (
            f"mlp.{name}.weight",
            stack(source.matrix(layer, *routed, expert=n) for n in source.share.experts.slots(layer)),
        )
        if source.has(layer, shared[0]):
            yield f"mlp.shared_expert.{name}.weight", source.matrix(layer, *shared)
