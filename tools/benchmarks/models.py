"""Generated checkpoints with the shapes of real models. Each is written once and kept in the workspace."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Workspace

Shapes = dict[str, tuple[int, ...]]

_SIZES = {  # Qwen3-30B-A3B, but for a smaller vocabulary, which keeps its share of a few layers realistic
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 16384,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
}


@cache
def _noise(dtype: Any) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(1 << 24, np.float32) * 0.02).astype(dtype)


def write(folder: Path, config: Mapping[str, Any], shards: Iterable[Shapes], dtype: Any = ml_dtypes.bfloat16) -> Path:
    """Gaussian tensors, written by the safetensors package."""
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    shards, rng, weight_map = list(shards), np.random.default_rng(1), {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        arrays = {}
        for name, shape in shapes.items():
            noise, count = _noise(dtype)[rng.integers(1 << 20) :], math.prod(shape)
            arrays[name] = (noise[:count] if count <= len(noise) else np.resize(noise, count)).reshape(shape)
        save_file(arrays, folder / file)
        weight_map |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def shard_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in shard_files(folder))


def small_and_large(workspace: Workspace) -> dict[str, Path]:
    """Two models by their sizes, neither with the shapes of the other suites'."""
    small = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 16, "vocab_size": 1024, "num_experts": 16}
    large = {"hidden_size": 3072, "moe_intermediate_size": 1280, "num_experts": 40}
    folders = [
        qwen3_moe(workspace, "small", num_hidden_layers=2, **small),
        qwen3_moe(workspace, "wide", num_hidden_layers=2, **large),
    ]
    return {f"{size(folder) / 1e6:,.0f} MB": folder for folder in folders}


def many_tensors(workspace: Workspace) -> Path:
    """As many tensors and shards as DeepSeek-V3 has, and almost no bytes."""
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "head_dim": 2, "vocab_size": 64}
    return qwen3_moe(workspace, "many-tensors", 163, num_hidden_layers=58, num_experts=509, **sizes)


def qwen3_moe(workspace: Workspace, name: str = "qwen3-moe", shards: int | None = None, **changes: int) -> Path:
    """A PyTorch-format MoE: `[out, in]`, every projection apart."""
    config = {
        **_SIZES,
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "torch_dtype": "bfloat16",
        "num_hidden_layers": workspace.layers,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "attention_bias": False,
        **changes,
    }
    hidden, inner, q, kv = _widths(config)
    layer = {
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "self_attn.q_norm": (config["head_dim"],),
        "self_attn.k_norm": (config["head_dim"],),
        "mlp.gate": (config["num_experts"], hidden),
    }
    for expert in range(config["num_experts"]):
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        layer |= {f"mlp.experts.{expert}.{part}": shape for part, shape in shapes.items()}
    tensors = _decoder("model", config, layer, head=(config["vocab_size"], hidden))
    return write(workspace.folder / f"{name}-{config['num_hidden_layers']}", config, _split(tensors, shards, config))


def ernie_moe(workspace: Workspace) -> Path:
    """The same sizes in Paddle's format: `[in, out]`, with q, k, v and gate, up fused."""
    config = {
        **_SIZES,
        "model_type": "ernie4_5_moe",
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": workspace.layers,
        "moe_num_experts": 128,
        "moe_k": 8,
        "moe_num_shared_experts": 0,
        "moe_layer_start_index": 0,
        "moe_use_aux_free": False,
    }
    hidden, inner, q, kv = _widths(config)
    layer = {"self_attn.qkv_proj": (hidden, q + 2 * kv), "self_attn.o_proj": (q, hidden), "mlp.gate": (hidden, 128)}
    for expert in range(128):
        layer[f"mlp.experts.{expert}.up_gate_proj"] = (hidden, 2 * inner)
        layer[f"mlp.experts.{expert}.down_proj"] = (inner, hidden)
    tensors = _decoder("ernie", config, layer, head=(hidden, config["vocab_size"]))
    return write(workspace.folder / f"ernie-moe-{workspace.layers}", config, _split(tensors, None, config))


def _widths(config: Mapping[str, Any]) -> tuple[int, int, int, int]:
    heads = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
    return config["hidden_size"], config["moe_intermediate_size"], *heads


def _decoder(root: str, config: Mapping[str, Any], layer: Shapes, head: tuple[int, int]) -> Shapes:
    hidden = config["hidden_size"]
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), **layer}
    tensors = {f"{root}.embed_tokens.weight": (config["vocab_size"], hidden)}
    for number in range(config["num_hidden_layers"]):
        tensors |= {f"{root}.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    return tensors | {f"{root}.norm.weight": (hidden,), "lm_head.weight": head}


def _split(tensors: Shapes, shards: int | None, config: Mapping[str, Any]) -> list[Shapes]:
    items, count = list(tensors.items()), shards or config["num_hidden_layers"]
    return [dict(items[n * len(items) // count : (n + 1) * len(items) // count]) for n in range(count)]
