"""What a tensor is for, in any family: whether it may be cast, and whether every rank needs it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fd_loader.tensor.dtypes import FLOAT32, FLOATS, DType
from fd_loader.tensor.lazy import LazyTensor

ROUTING_BIAS = "e_score_correction_bias"

_ACTIVATION_SCALE = re.compile(
    r"[._](?:(?:activation|act|input|in|a1|a2|a13|x)_(?:global_|quantizer\._?)?"
    r"(?:q?scales?|scale_(?:inv|ub|2)|zero_point|offset|amax)|q?scale_(?:activation|act|input))$"
)
"""A rank quantizes tokens before it sends them to other ranks' experts, so it needs all experts' scales for them."""

_QUANTIZATION = re.compile(
    r"(?:^|[._])(?:weight|output|out|global|super|code|quant|[qkv]|kv|prob)_(?:scales?|zero_point|zp|offset)"
    r"(?:_inv|_2|_ub)?$|[._](?:scales|scale_inv|q?zeros|amax|absmax|quant_map|SCB)$"
)
_CODES = ("weight", "qweight", "quant_weight", "weight_packed", "codes", "W_q")
_DELICATE = re.compile(
    r"(?:correction_bias|expert_bias|router_bias|exp_probs_b\.bias|inv_freq|rope_freqs\.weight"
    r"|A_log|dt_bias|hc[._]\w*?(?:scale|base|fn))$"
)
"""Rounding these changes which experts are chosen, far positions, a recurrence, or the mixing of residual streams."""
_ROUTERS_BIAS = (".gate.bias", ".router.bias", ".ffn_gate_inp.bias")


def is_activation_scale(name: str) -> bool:
    return not name.endswith("weight") and bool(_ACTIVATION_SCALE.search(f".{name}"))


def is_quantization_part(name: str) -> bool:
    """Whether the name alone shows a scale or a zero point."""
    return is_activation_scale(name) or bool(_QUANTIZATION.search(f".{name}"))


def needed_by_all_ranks(name: str) -> bool:
    """Activation scales and routing biases are used before a token reaches the rank that has its expert."""
    return is_activation_scale(name) or (name.endswith("bias") and bool(_DELICATE.search(name)))


def is_positional(name: str) -> bool:
    """Rotary frequencies, which hold no weights: an engine computes them from the config."""
    return name.endswith(("rotary_emb.inv_freq", "rope_freqs.weight"))


def holds_codes(name: str, tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether there is such a tensor, and it is quantized. bitsandbytes may keep a column of codes in a float type."""
    if (tensor := tensors.get(name)) is None:
        return False
    return tensor.dtype not in FLOATS.values() or (tensor.shape[1:] == (1,) and f"{name}.absmax" in tensors)


def cast(name: str, tensors: Mapping[str, LazyTensor], dtype: DType | None) -> LazyTensor:
    """One of `tensors`. Weights and biases take the type; all that belongs to a quantized matrix keeps its own."""
    tensor = tensors[name]
    if dtype is None or dtype == tensor.dtype or holds_codes(name, tensors) or _describes_codes(name, tensors):
        return tensor
    delicate = _DELICATE.search(name) or (tensor.dtype == FLOAT32 and name.endswith(_ROUTERS_BIAS))
    return tensor if delicate and dtype.itemsize <= tensor.dtype.itemsize else tensor.astype(dtype)


def cast_all(tensors: Mapping[str, LazyTensor], dtype: DType | None) -> dict[str, LazyTensor]:
    return dict(tensors) if dtype is None else {name: cast(name, tensors, dtype) for name in tensors}


def cast_parts(parts: Mapping[str, LazyTensor], dtype: DType | None) -> dict[str, LazyTensor]:
    """One module's tensors, with its plain weight and its bias in the type that an engine computes in."""
    if dtype is None:
        return dict(parts)
    plain = (part for part in ("weight", "bias") if part in parts and not holds_codes(part, parts))
    return {**parts, **{part: parts[part].astype(dtype) for part in plain}}


def _describes_codes(name: str, tensors: Mapping[str, LazyTensor]) -> bool:
    if name.endswith(("weight", "bias")):
        return False
    module, dot, _ = name.rpartition(".")
    matrices = [module, name.rpartition("_")[0], *(module + dot + codes for codes in _CODES)]
    return is_quantization_part(name) or any(holds_codes(matrix, tensors) for matrix in matrices)
