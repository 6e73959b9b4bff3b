"""Undoing llama.cpp's conversion: Hugging Face's names, and under them Hugging Face's values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from fd_loader.checkpoint.config import MOST_COUNT, Config
from fd_loader.checkpoint.gguf.metadata import MODELS
from fd_loader.errors import LoaderError
from fd_loader.formats.gguf_values import dequantized
from fd_loader.formats.shapes import MOST_TENSORS
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.dtypes import FLOAT32
from fd_loader.tensor.lazy import Concat, LazyTensor, View

_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.((?:nextn\.)?\w+)\.(weight|bias)")
_TOP = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_PROJECTIONS = ("gate", "up", "down")
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps": f"mlp.experts.#.{name}_proj" for name in (*_PROJECTIONS, "gate_up")},
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{name}": f"shared_head.{name}" for name in ("head", "norm")},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _PROJECTIONS},
}
_EXCEPTIONS = {
    "qwen2_moe": {f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    "mixtral": {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.#.w1",
        "ffn_gate_up_exps": "block_sparse_moe.experts.#.gate_up_proj",
        "ffn_down_exps": "block_sparse_moe.experts.#.w2",
        "ffn_up_exps": "block_sparse_moe.experts.#.w3",
    },
}
_INTERLEAVED = ("llama", "mixtral")

_Named = Iterable[tuple[str, LazyTensor]]


def restore(stored: Mapping[str, View], config: Config) -> dict[str, LazyTensor]:
    """A tensor that Hugging Face does not have, or of a model that is not in `MODELS`, keeps its GGUF name."""
    model_type = config.text("model_type")
    if model_type not in MODELS:
        return dict(stored)
    modules = _LAYER | _EXCEPTIONS.get(model_type, {})
    tensors: dict[str, LazyTensor] = {}
    for name, tensor in stored.items():
        try:
            tensors.update(_restored(name, stored, modules, config))
        except LoaderError as error:
            raise LoaderError(f"{config.origin}: {name} of shape {tensor.shape}: {error}") from None
        if len(tensors) > MOST_TENSORS:
            raise LoaderError(f"{config.origin} has more than the limit of {MOST_TENSORS} tensors")
    return tensors


def _restored(name: str, stored: Mapping[str, View], modules: Mapping[str, str], config: Config) -> _Named:
    tensor = stored[name]
    if not (found := _IN_LAYER.fullmatch(name)):
        return [(_TOP.get(name, name), tensor)]
    number, kind, part = found.groups()
    layer = f"model.layers.{number}"
    if kind == "exp_probs_b":
        return [(f"{layer}.mlp.gate.e_score_correction_bias", tensor)]
    if kind in ("attn_k_b", "attn_v_b"):
        keys, values, whole = (stored.get(f"blk.{number}.attn_{half}_b.{part}") for half in ("k", "v", "kv"))
        if whole:  # files that serve old and new versions of llama.cpp have both forms
            return []
        if not (keys and values):
            raise LoaderError("kv_b_proj needs both attn_k_b and attn_v_b; convert the model again")
        return [(f"{layer}.self_attn.kv_b_proj.{part}", _joined_heads(keys, values))] if tensor is keys else []
    if kind not in modules:
        return [(name, tensor)]

    name = f"{layer}.{modules[kind]}.{part}"
    if "#" in name:
        before, after = name.split("#")
        return [(f"{before}{index}{after}", expert) for index, expert in enumerate(_unstacked(tensor))]
    if kind == "ffn_gate_inp_shexp" and tensor.ndim == 1:  # the converter drops axes of length one
        return [(name, tensor.unsqueeze(0))]
    if kind in ("attn_q", "attn_k") and config.text("model_type") in _INTERLEAVED:
        heads = config.size("num_attention_heads")
        return [
            (name, _deinterleaved(tensor, heads if kind == "attn_q" else config.size("num_key_value_heads", heads)))
        ]
    return [(name, tensor)]


def _unstacked(stack: View) -> list[View]:
    """`select(0, n)` for every n, built directly because a large model has tens of thousands."""
    if stack.ndim < 2 or not stack.nbytes or stack.shape[0] > MOST_COUNT:
        raise LoaderError(f"it should stack 1 to {MOST_COUNT} experts or heads")
    source, shape, dtype = stack.source, stack.shape[1:], stack.dtype
    starts = range(stack.offset, stack.offset + stack.nbytes, stack.strides[0])
    return [View(source, start, shape, dtype) for start in starts]


def _deinterleaved(tensor: View, heads: int) -> LazyTensor:
    """In each head, GGUF puts the two rows of a rotary pair side by side. Hugging Face puts them half a head apart."""
    has_rows = tensor.ndim > bool(block_type(tensor.dtype)) and tensor.nbytes
    if not has_rows or heads > MOST_COUNT or tensor.shape[0] % (2 * heads):
        raise LoaderError(f"its rows do not make {heads} heads of rotary pairs; convert the model again")
    pairs, (row, *inner) = tensor.shape[0] // heads // 2, tensor.strides
    shape, strides = (pairs, *tensor.shape[1:]), (2 * row, *inner)
    firsts = [head * 2 * pairs + parity for head in range(heads) for parity in (0, 1)]
    return Concat([View(tensor.source, tensor.offset + n * row, shape, tensor.dtype, strides) for n in firsts], 0)


def _joined_heads(keys: View, values: View) -> LazyTensor:
    """`[heads, rank, nope]` and `[heads, v, rank]` as `[heads * (nope + v), rank]`.

    The keys were quantized after their transpose, so packed halves can only be joined as values.
    """
    if not keys.ndim == values.ndim == 3 or keys.shape[0] != values.shape[0]:
        raise LoaderError(f"its heads do not match those of attn_v_b, {values.shape}; convert the model again")
    dtype = keys.dtype if keys.dtype == values.dtype and not block_type(keys.dtype) else FLOAT32
    rows: list[LazyTensor] = []
    for key, value in zip(_unstacked(keys), _unstacked(values), strict=True):
        rows += [dequantized(key).astype(dtype).transpose(), dequantized(value).astype(dtype)]
    if rows[0].shape[1] != rows[1].shape[1]:
        raise LoaderError(f"its rank does not match that of attn_v_b, {values.shape}; convert the model again")
    return Concat(rows, 0)
