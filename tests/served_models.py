"""Small models of FastDeploy's other classes, as shapes and a config, and what its own loader makes of them.

`served.json` holds a hash of all the parameters of each run. They come from lizhenyun01/FastDeploy at 0b30335d9, run
on a CPU by `with_paddle/fastdeploy_classes.py`, which writes them anew if RECORD_SERVED is set.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import reference_quantizers as reference
from checkpoints import write
from make_checkpoint import make_tensor
from recorded_runs import CASES

RECORD = Path(__file__).with_name("served.json")
WIDTH = 64
TOWER = {
    "depth": 1,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_heads": 4,
    "hidden_act": "silu",
    "in_chans": 3,
    "in_channels": 3,
    "patch_size": 4,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "window_size": 16,
    "fullatt_block_indexes": [0],
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
TOKENS = {"image_token_id": 1000, "video_token_id": 1001}


def decoder(name, architecture=None, **config):
    """The shapes and the config of a recorded model."""
    config = CASES[name]["config"] | config | ({"architectures": [architecture]} if architecture else {})
    return {key: shape for key, (_, shape) in CASES[name]["tensors"].items()}, config


def with_biases(layers):
    return {f"{k}.weight": s for k, s in layers.items()} | {f"{k}.bias": s[:1] for k, s in layers.items()}


def without(shapes, *words):
    return {key: shape for key, shape in shapes.items() if not any(word in key for word in words)}


def qwen2_5_vl():
    shapes, config = decoder("qwen2", "Qwen2_5_VLForConditionalGeneration", model_type="qwen2_5_vl")
    hidden, block, merged = config["hidden_size"], "visual.blocks.0", 4 * WIDTH
    layers = {f"{block}.attn.qkv": (3 * WIDTH, WIDTH), f"{block}.attn.proj": (WIDTH, WIDTH)}
    layers |= {f"{block}.mlp.{name}_proj": (128, WIDTH) for name in ("gate", "up")}
    layers |= {f"{block}.mlp.down_proj": (WIDTH, 128)}
    layers |= {"visual.merger.mlp.0": (merged, merged), "visual.merger.mlp.2": (hidden, merged)}
    shapes |= {f"{norm}.weight": (WIDTH,) for norm in (f"{block}.norm1", f"{block}.norm2", "visual.merger.ln_q")}
    shapes |= with_biases(layers) | {"visual.patch_embed.proj.weight": (WIDTH, 3, 2, 4, 4)}
    return shapes, config | TOKENS | {"vision_config": TOWER | {"out_hidden_size": hidden}}


def qwen3_vl(name="qwen3", architecture="Qwen3VLForConditionalGeneration", model_type="qwen3_vl"):
    shapes, text = decoder(name)
    hidden, block, merged = text["hidden_size"], "blocks.0", 4 * WIDTH
    layers = {f"{block}.attn.qkv": (3 * WIDTH, WIDTH), f"{block}.attn.proj": (WIDTH, WIDTH)}
    layers |= {f"{block}.mlp.linear_fc1": (128, WIDTH), f"{block}.mlp.linear_fc2": (WIDTH, 128)}
    layers |= {f"{block}.norm1": (WIDTH,), f"{block}.norm2": (WIDTH,), "patch_embed.proj": (WIDTH, 3, 2, 4, 4)}
    for merger, normed in (("merger", WIDTH), ("deepstack_merger_list.0", merged)):
        layers |= {f"{merger}.linear_fc1": (merged, merged), f"{merger}.linear_fc2": (hidden, merged)}
        layers[f"{merger}.norm"] = (normed,)
    tower = with_biases(layers) | {"pos_embed.weight": (16, WIDTH)}
    shapes = {key.replace("model.", "model.language_model."): shape for key, shape in shapes.items()}
    config = {"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": False}
    config["text_config"] = without(text, "architectures", "tie_word") | {"model_type": f"{model_type}_text"}
    config |= TOKENS | {"vision_config": TOWER | {"out_hidden_size": hidden, "hidden_act": "gelu_pytorch_tanh"}}
    return shapes | {f"model.visual.{key}": shape for key, shape in tower.items()}, config


def qwen3_vl_moe():
    shapes, config = qwen3_vl("qwen3_moe", "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe")
    experts = "model.language_model.layers.1.mlp.experts"
    stacks = {f"{experts}.gate_up_proj": (8, 384, 1024), f"{experts}.down_proj": (8, 512, 384)}
    return without(shapes, ".experts.") | stacks, config


def gpt_oss():
    shapes, config = decoder("qwen3", "GptOssForCausalLM", model_type="gpt_oss", intermediate_size=256)
    shapes = without(shapes, ".mlp.", "q_norm", "k_norm")
    shapes |= with_biases({key.removesuffix(".weight"): shape for key, shape in shapes.items() if "_proj" in key})
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= with_biases({f"{layer}.mlp.router": (8, 384)}) | {f"{layer}.self_attn.sinks": (8,)}
        for name, shape in (("gate_up_proj", (8, 384, 512)), ("down_proj", (8, 256, 384))):
            shapes |= {f"{layer}.mlp.experts.{name}": shape, f"{layer}.mlp.experts.{name}_bias": shape[::2]}
    windows = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
    return shapes, config | windows | {"num_local_experts": 8, "num_experts_per_tok": 2, "attention_bias": True}


def deepseek_v32(architecture="DeepseekV32ForCausalLM", model_type="deepseek_v32"):
    shapes, config = decoder("deepseek_v3", architecture, model_type=model_type)
    for indexer in (f"model.layers.{layer}.self_attn.indexer" for layer in range(2)):
        matrices = {"wq_b": (8 * 128, 256), "wk": (128, 640), "weights_proj": (8, 640)}
        shapes |= {f"{indexer}.{name}.weight": shape for name, shape in matrices.items()}
        shapes |= with_biases({f"{indexer}.k_norm": (128,)})
    return shapes, config | {"index_head_dim": 128, "index_n_heads": 8, "index_topk": 16}


def glm_moe_dsa():
    shapes, config = deepseek_v32("GlmMoeDsaForCausalLM", "glm_moe_dsa")
    return shapes, config | {"rope_parameters": {"rope_theta": 10000, "rope_type": "default"}}


def glm4_moe_lite():
    return decoder("deepseek_v3", "Glm4MoeLiteForCausalLM", model_type="glm4_moe_lite")


def qwen2_reward():
    shapes, config = decoder("qwen2", "Qwen2ForProcessRewardModel")
    return shapes | with_biases({"score.0": (1024, 1024), "score.2": (2, 1024)}), config


def paddleformers_llama():
    shapes, config = decoder("qwen2", "LlamaForCausalLM", model_type="llama")
    return without(shapes, ".bias"), config


def ernie_vl():
    """The recorded ERNIE with eight image experts, a second router, and a vision tower of one block."""
    name, mlp, width = "ernie4_5_moe_paddle", "ernie.layers.1.mlp", 64
    shapes = {f"{mlp}.gate.weight_1": (384, 8), f"{mlp}.moe_statics.e_score_correction_bias": (2, 8)}
    for expert in range(8, 16):
        shapes[f"{mlp}.experts.{expert}.up_gate_proj.weight"] = (384, 256)
        shapes[f"{mlp}.experts.{expert}.down_proj.weight"] = (128, 384)
    block, resampler, merged = "vision_model.blocks.0", "ernie.resampler_model", 4 * width
    layers = {f"{block}.{norm}": (width,) for norm in ("norm1", "norm2")} | {"vision_model.ln": (width,)}
    layers |= {f"{block}.attn.qkv": (width, 3 * width), f"{block}.attn.proj": (width, width)}
    layers |= {f"{block}.mlp.fc1": (width, merged), f"{block}.mlp.fc2": (merged, width)}
    for stage, inputs in (("spatial", merged), ("temporal", 2 * merged)):
        parts = {0: (inputs, merged), 2: (merged, merged), 3: (merged,)}
        layers |= {f"{resampler}.{stage}_linear.{index}": shape for index, shape in parts.items()}
    for key, shape in (layers | {f"{resampler}.mlp": (merged, 384)}).items():
        shapes |= {f"{key}.weight": shape, f"{key}.bias": shape[-1:]}
    shapes |= {"vision_model.patch_embed.proj.weight": (3 * 14 * 14, width), f"{resampler}.after_norm.weight": (384,)}
    vision = {"depth": 1, "embed_dim": width, "hidden_size": width, "hidden_act": "quick_gelu", "mlp_ratio": 4}
    text, config = decoder(
        name,
        "Ernie4_5_VLMoeForConditionalGeneration",
        model_type="ernie4_5_moe_vl",
        moe_num_experts=[8, 8],
        moe_intermediate_size=[512, 128],
        spatial_conv_size=2,
        temporal_conv_size=2,
        im_patch_id=1000,
        vision_config=vision | {"num_heads": 4, "in_channels": 3, "patch_size": 14, "spatial_merge_size": 2},
    )
    return text | shapes, config


def ernie_vl_reward():
    shapes, config = ernie_vl()
    head = {"rm_head.up_gate_proj.weight": (384, 768), "rm_head.down_proj.weight": (384, 1)}
    return shapes | head, config | {"architectures": ["Ernie4_5_VLMoeForProcessRewardModel"]}


def paddleocr_vl():
    """A recorded decoder behind a vision tower of one block, whose head has torch's fused attention."""
    name, tower, width = "qwen3", "visual.vision_model", 64
    hidden, block = CASES[name]["config"]["hidden_size"], f"{tower}.encoder.layers.0"
    norms = [f"{block}.layer_norm1", f"{block}.layer_norm2", f"{tower}.post_layernorm", f"{tower}.head.layernorm"]
    layers = dict.fromkeys([*norms, "mlp_AR.pre_norm"], (width,))
    layers |= {f"{block}.self_attn.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
    for mlp in (f"{block}.mlp", f"{tower}.head.mlp"):
        layers |= {f"{mlp}.fc1": (96, width), f"{mlp}.fc2": (width, 96)}
    layers |= {"mlp_AR.linear_1": (4 * width, 4 * width), "mlp_AR.linear_2": (hidden, 4 * width)}
    layers |= {
        f"{tower}.embeddings.patch_embedding": (width, 3, 14, 14),
        f"{tower}.head.attention.out_proj": (width,) * 2,
    }
    shapes = {f"{key}.weight": shape for key, shape in layers.items()} | {f"{k}.bias": s[:1] for k, s in layers.items()}
    shapes |= {
        f"{tower}.embeddings.position_embedding.weight": (4, width),
        f"{tower}.embeddings.packing_position_embedding.weight": (32768, width),
        f"{tower}.head.probe": (1, 1, width),
        f"{tower}.head.attention.in_proj_weight": (3 * width, width),
        f"{tower}.head.attention.in_proj_bias": (3 * width,),
    }
    shapes |= {key: shape for key, (_, shape) in CASES[name]["tensors"].items() if "_norm" not in key}
    vision = {"hidden_size": width, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = CASES[name]["config"] | {
        "architectures": ["PaddleOCRVLForConditionalGeneration"],
        "model_type": "paddleocr_vl",
        "use_bias": False,
        "vision_config": vision | {"image_size": 28, "patch_size": 14, "num_channels": 3, "layer_norm_eps": 1e-6},
    }
    return shapes, config


def block_fp8(name, *plain):
    """A recorded model, quantized as its maker would publish it, but for some fused matrices."""
    shapes, config = decoder(name)
    mix = {"quantization": "mix_quant", "dense_quant_type": "block_wise_fp8", "moe_quant_type": "block_wise_fp8"}
    settings = mix if name.endswith("paddle") else {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return shapes, config | {"quantization_config": settings | {"modules_to_not_convert": list(plain)}}


def qwen3_moe_fp8():
    return block_fp8("qwen3_moe")


def ernie_fp8():
    return block_fp8("ernie4_5_moe_paddle")


def deepseek_fp8():
    return block_fp8("deepseek_v3", "*.qkv_a_proj_with_mqa")  # whose scales FastDeploy itself cannot place


def written(folder, shapes, config):
    tensors = {k: make_tensor(k, "float32" if "e_score" in k else "bfloat16", s) for k, s in shapes.items()}
    settings = config.get("quantization_config")
    for key in [key for key in tensors if settings and "_proj" in key]:
        if "moe_quant_type" in settings:
            codes, scales = reference.block_wise(np.ascontiguousarray(tensors.pop(key).T))
            stem = key.removesuffix("weight")
            tensors |= {f"{stem}quant_weight": codes.T.copy().view(np.int8), f"{stem}weight_scale": scales.T.copy()}
        elif not ("_a_proj" in key and settings["modules_to_not_convert"]):
            tensors[key], tensors[f"{key}_scale_inv"] = reference.block_wise(tensors[key])
    return write(folder, tensors, config)


POOLING = ["--runner=pooling"]
WHOLE, TP, EP = {}, {"tp": 2, "rank": 1}, {"dp": 2, "ep": True, "rank": 1}
WINT8, WINT4, FP8 = ({"quantization": method} for method in ("wint8", "wint4", "block_wise_fp8"))
_DENSE, _SPARSE = (
    [WHOLE, TP | WINT8, TP | FP8],
    [WHOLE, TP | WINT8, EP | WINT4, {"tp": 2, "dp": 2, "ep": True, "rank": 3} | FP8],
)
RUNS_BY_MODEL = {
    **dict.fromkeys([qwen2_5_vl, qwen3_vl, paddleocr_vl, qwen2_reward], _DENSE),
    **dict.fromkeys([qwen3_vl_moe, ernie_vl, deepseek_v32], _SPARSE),
    **dict.fromkeys([glm_moe_dsa, glm4_moe_lite, ernie_vl_reward], (TP | WINT8, EP)),
    **dict.fromkeys([qwen3_moe_fp8, ernie_fp8, deepseek_fp8], (TP, EP)),
    gpt_oss: [WHOLE, WINT8],  # FastDeploy cannot cut its float experts
}


def label(model, run):
    return f"{model.__name__}-{'ep' if 'ep' in run else 'tp' if 'tp' in run else 'whole'}-{run.get('quantization')}"


RUNS = [pytest.param(model, run, id=label(model, run)) for model, runs in RUNS_BY_MODEL.items() for run in runs]


def comparable(model, digests):
    """Without what the stock loader gets wrong: it derives MLA's tensors from FP8 codes and forgets their scales."""
    return without(digests, "kv_b_proj_bmm") if model is deepseek_fp8 else digests


def summary(digests):
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]
