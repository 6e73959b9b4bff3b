"""FastDeploy's other model classes get the same parameters from the plugin as from the stock loader."""

# ruff: noqa: F401, F811  (fixtures are imported by name)
import json

import pytest
from checkpoints import read_back, write, write_json
from fastdeploy_scenarios import by_stock, cache_status, ernie_vl, loaded, recent, rope_scaling, vision_towers
from make_checkpoint import make_tensor
from recorded_runs import CASES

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


POOLING = ["--runner=pooling"]
WHOLE, TP, EP = {}, {"tp": 2, "rank": 1, "quantization": "wint8"}, {"dp": 2, "ep": True, "rank": 1}


def cases(model, runs, flags=(), marks=()):
    for run in runs:
        name = f"{model.__name__}-{'ep' if 'ep' in run else 'tp' if run else 'whole'}"
        yield pytest.param(model, run | {"worker_args": flags}, id=name, marks=marks)


def written(folder, shapes, config):
    tensors = {k: make_tensor(k, "float32" if "e_score" in k else "bfloat16", s) for k, s in shapes.items()}
    return write(folder, tensors, config)


@pytest.mark.parametrize(
    ("model", "run"),
    [
        *cases(qwen2_5_vl, [WHOLE, TP]),
        *cases(qwen3_vl, [WHOLE, TP]),
        *cases(qwen3_vl_moe, [WHOLE, TP, EP]),
        *cases(gpt_oss, [WHOLE]),  # FastDeploy cannot cut its float experts
        *cases(qwen2_reward, [WHOLE, TP], POOLING),
        *cases(deepseek_v32, [WHOLE, TP, EP], marks=recent),
        *cases(glm_moe_dsa, [TP], marks=recent),
        *cases(glm4_moe_lite, [TP, EP], marks=recent),
        *cases(paddleformers_llama, [WHOLE, TP], ["--model-impl=paddleformers"], marks=recent),
    ],
)
def test_the_parameters_are_the_stock_loaders(tmp_path, monkeypatch, cache_status, vision_towers, model, run):
    folder = written(tmp_path, *model())
    right = by_stock(folder, **run)
    assert loaded(folder, **run) == right
    if "quantization" in run:
        monkeypatch.setenv("FD_ENABLE_MODEL_LOAD_CACHE", "1")
        assert loaded(folder, **run) == right and cache_status().endswith("saved")
        assert loaded(folder, **run) == right and cache_status() == "hit"


@pytest.mark.parametrize("run", [WHOLE, TP], ids=["whole", "tp"])
@pytest.mark.parametrize("writer", ["transformers", "sentence-transformers"])
def test_an_embedding_model_needs_no_head(tmp_path, writer, run):
    shapes, config = decoder("qwen3")
    shapes, run = without(shapes, "lm_head"), run | {"worker_args": [*POOLING, "--convert=embed"]}
    if writer == "sentence-transformers":
        shapes = {key.removeprefix("model."): shape for key, shape in shapes.items()}
        (tmp_path / "1_Pooling").mkdir()
        write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode_lasttoken": True})
        write_json(tmp_path / "modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
        run.pop("quantization", None)  # FastDeploy does not find its layers under these names, to quantize them
    folder = written(tmp_path, shapes, config)
    assert loaded(folder, **run) == by_stock(folder, **run)


@recent
@pytest.mark.parametrize("run", [WHOLE, {"tp": 2, "rank": 1}], ids=["whole", "tp"])
def test_ernie_vl_as_a_reward_model(recorded, tmp_path, vision_towers, run):
    folder, run = ernie_vl(recorded, tmp_path / "vl"), run | {"worker_args": POOLING}
    head = {"rm_head.up_gate_proj.weight": (384, 768), "rm_head.down_proj.weight": (384, 1)}
    tensors = read_back(folder) | {key: make_tensor(key, "bfloat16", shape) for key, shape in head.items()}
    config = json.loads((folder / "config.json").read_text())
    folder = write(tmp_path / "m", tensors, config | {"architectures": ["Ernie4_5_VLMoeForProcessRewardModel"]})
    assert loaded(folder, **run) == by_stock(folder, **run)


@pytest.mark.parametrize(
    ("model", "flags"),
    [(qwen2_5_vl, []), (qwen3_vl, []), pytest.param(paddleformers_llama, ["--model-impl=paddleformers"], marks=recent)],
)
def test_a_tied_model_takes_its_stored_head_and_else_the_embedding(tmp_path, vision_towers, model, flags):
    (shapes, config), run = model(), {"tp": 2, "rank": 1, "worker_args": flags}
    untied = by_stock(written(tmp_path / "untied", shapes, config), **run)
    config |= {"tie_word_embeddings": True}
    assert loaded(written(tmp_path / "stored", shapes, config), **run) == untied
    folder = written(tmp_path / "absent", without(shapes, "lm_head"), config)
    assert loaded(folder, **run) == by_stock(folder, **run) != untied
