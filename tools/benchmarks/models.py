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
    hidden, inner, *_ = _widths(config)
    layer = {f"self_attn.{name}": shape for name, shape in _attention(config, fused=False).items()}
    layer["mlp.gate"] = (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        layer |= {f"mlp.experts.{expert}.{part}": shape for part, shape in shapes.items()}
    tensors = _decoder("model", config, layer, head=(config["vocab_size"], hidden))
    return write(workspace.folder / f"{name}-{config['num_hidden_layers']}", config, _split(tensors, shards, config))


def ernie_moe(workspace: Workspace) -> Path:
    """The same sizes in Paddle's format: `[in, out]`, with q, k, v and gate, up fused."""
    return served(workspace, "ERNIE-4.5-MoE", "Paddle")


_DENSE = {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}  # Qwen3-8B
_ROUTED = {
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "topk_method": "noaux_tc",
}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_ERNIE = {"moe_num_experts": 128, "moe_k": 8, "moe_num_shared_experts": 0, "moe_layer_start_index": 0}
_QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "decoder_sparse_step": 1, "mlp_only_layers": []}
SERVED: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Qwen3-MoE": ("qwen3_moe", "Qwen3MoeForCausalLM", _QWEN | {"norm_topk_prob": True}),
    "ERNIE-4.5-MoE": ("ernie4_5_moe", "Ernie4_5_MoeForCausalLM", _ERNIE | {"moe_use_aux_free": False}),
    "GLM-4.5": ("glm4_moe", "Glm4MoeForCausalLM", _ROUTED | {"attention_bias": False, "use_qk_norm": True}),
    "DeepSeek-V3": ("deepseek_v3", "DeepseekV3ForCausalLM", _ROUTED | _LATENT | {"num_key_value_heads": 32}),
    "ERNIE-4.5": ("ernie4_5", "Ernie4_5_ForCausalLM", _DENSE),
    "Qwen2": ("qwen2", "Qwen2ForCausalLM", _DENSE),
    "Qwen3": ("qwen3", "Qwen3ForCausalLM", _DENSE | {"attention_bias": False}),
}
"""The families that FastDeploy serves by the direct route: a model type, a class, and a config's other keys."""


def has_experts(family: str) -> bool:
    return not _DENSE.items() <= SERVED[family][2].items()


def served(workspace: Workspace, family: str, form: str) -> Path:
    """In "PyTorch"'s or "Paddle"'s format. A dense model has three layers for each of a MoE's, and as many bytes."""
    kind, architecture, keys = SERVED[family]
    layers, paddle = workspace.layers * (1 if has_experts(family) else 3), form == "Paddle"
    config = {**_SIZES, **keys, "model_type": kind, "architectures": [architecture], "num_hidden_layers": layers}
    config["dtype" if paddle else "torch_dtype"] = "bfloat16"
    fused = paddle and kind.startswith("ernie")
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]

    def mlp(prefix: str, width: int) -> Shapes:
        ups = {"up_gate_proj": 2 * width} if fused else {"gate_proj": width, "up_proj": width}
        return {f"{prefix}.{name}": (size, hidden) for name, size in ups.items()} | {
            f"{prefix}.down_proj": (hidden, width)
        }

    layer = {f"self_attn.{name}": shape for name, shape in _attention(config, fused).items()}
    if has_experts(family):
        layer |= {"mlp.gate": (128, hidden)} | (mlp("mlp.shared_experts", inner) if "n_group" in config else {})
        for expert in range(128):
            layer |= mlp(f"mlp.experts.{expert}", inner)
    else:
        layer |= mlp("mlp", config["intermediate_size"])
    order = -1 if paddle else 1
    root = "ernie" if fused else "qwen2" if paddle and kind == "qwen2" else "model"
    layer = {name: shape[::order] for name, shape in layer.items()}
    tensors = _decoder(root, config, layer, head=(config["vocab_size"], hidden)[::order])
    for name, shape in list(tensors.items()):
        if kind == "qwen2" and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensors[name.replace("weight", "bias")] = shape[::order][:1]
        elif "n_group" in config and name.endswith("gate.weight"):
            tensors[name.replace("weight", "e_score_correction_bias")] = (128,)
    return write(
        workspace.folder / f"{kind}-{form.lower()}-{layers}", config, _split(tensors, workspace.layers, config)
    )


def _attention(config: Mapping[str, Any], fused: bool) -> Shapes:
    hidden, _, q, kv = _widths(config)
    if config["model_type"] == "deepseek_v3":
        down = {"q_a_proj": (1536, hidden), "kv_a_proj_with_mqa": (512 + 64, hidden)}
        up = {"q_b_proj": (32 * (128 + 64), 1536), "kv_b_proj": (32 * (128 + 128), 512)}
        return down | up | {"q_a_layernorm": (1536,), "kv_a_layernorm": (512,), "o_proj": (hidden, q)}
    sizes = {"qkv_proj": q + 2 * kv} if fused else {"q_proj": q, "k_proj": kv, "v_proj": kv}
    norms = ("q_norm", "k_norm") if config["model_type"].startswith(("qwen3", "glm")) else ()
    matrices = {name: (size, hidden) for name, size in sizes.items()} | {"o_proj": (hidden, q)}
    return matrices | dict.fromkeys(norms, (config["head_dim"],))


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
