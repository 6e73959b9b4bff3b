"""Models that depart from their family: what still loads, and what is refused."""

import ml_dtypes
import numpy as np
import pytest
from checkpoints import LLAMA, QWEN_MOE, arrays, layer_shapes, model, tp_share, write, write_file, write_json

import fd_loader as fd

MELLUM = QWEN_MOE | {"model_type": "mellum"}
QK_NORMS = arrays({f"model.layers.{layer}.self_attn.{side}_norm.weight": (16,) for layer in (0, 1) for side in "qk"})


def test_absent_rank_folders_are_no_variant(tmp_path):
    write(tmp_path / "rank0", tp_share(model(MELLUM) | QK_NORMS, 2, 0))
    write_json(tmp_path / "config.json", MELLUM)
    with pytest.raises(fd.LoaderError, match="has only rank 0"):
        fd.plan(tmp_path)


def test_an_absent_embedding_is_no_variant(tmp_path):
    tensors = model(MELLUM) | QK_NORMS
    del tensors["model.embed_tokens.weight"]
    with pytest.raises(fd.LoaderError, match="lacks embed_tokens"):
        fd.plan(write(tmp_path, tensors, MELLUM))


def test_a_short_stack_is_not_taken_apart(tmp_path):
    tensors = {name: value for name, value in (model(MELLUM) | QK_NORMS).items() if ".experts." not in name}
    for layer in (0, 1):
        stem = f"model.layers.{layer}.mlp.experts"
        tensors |= arrays({f"{stem}.gate_up_proj": (4, 48, 40), f"{stem}.down_proj": (4, 40, 24)})
    with pytest.raises(fd.LoaderError, match="should stack 8 experts"):
        fd.ExpertStore(write(tmp_path, tensors, MELLUM), 1 << 20, framework="numpy")


def test_an_encoders_experts_are_not_mixed_with_a_decoders(tmp_path):
    shapes = {"model.shared.weight": (10, 8)}
    for block in ("model.encoder.layers.0.ffn", "model.decoder.layers.0.ffn"):
        shapes |= {f"{block}.experts.expert_{expert}.fc1.weight": (6, 8) for expert in range(4)}
        shapes[f"{block}.router.classifier.weight"] = (4, 8)
    folder = write(tmp_path, arrays(shapes), {"model_type": "nllb-moe", "num_experts": 4})
    with pytest.raises(fd.LoaderError, match="are both expert 0 of layer 0"):
        fd.ExpertStore(folder, 1 << 20, framework="numpy")


def test_a_variant_is_cut_by_name_as_its_shapes_say(tmp_path):
    config = QWEN_MOE | {"model_type": "minicpm5_moe"}
    tensors, name = model(config), "model.layers.0.self_attn.q_proj"
    weights = fd.Weights(write(tmp_path, tensors, config), fd.Placement(tp_size=2, tp_rank=1))
    assert np.array_equal(weights.column(name)["weight"].numpy(), tensors[f"{name}.weight"][32:])


def test_each_layers_experts_must_divide_among_the_ranks(tmp_path):
    absent = ("model.layers.1.mlp.experts.6", "model.layers.1.mlp.experts.7")
    tensors = {name: value for name, value in (model(QWEN_MOE) | QK_NORMS).items() if not name.startswith(absent)}
    tensors["model.layers.1.mlp.gate.weight"] = tensors["model.layers.1.mlp.gate.weight"][:6]
    folder = write(tmp_path, tensors, QWEN_MOE | {"num_experts": [8, 6], "architectures": ["Qwen3MoeForCausalLM"]})
    with pytest.raises(fd.LoaderError, match=r"6 \+ 0 redundant experts do not divide among 4"):
        fd.plan(folder, fd.Placement(ep_size=4, ep_rank=0), layout="fastdeploy")


def test_an_unlisted_layer_that_is_no_draft_does_not_stop_the_model(tmp_path):
    config = LLAMA | {"num_nextn_predict_layers": 1}
    folder = write(tmp_path, tensors := model(config), config, shards=2)
    write_file(folder / "mtp.safetensors", arrays(layer_shapes(config, "model.layers.2")))
    assert fd.plan(folder).keys() == tensors.keys()


def test_block_fp8_that_rotates_is_not_cut(tmp_path):
    tensors = model(LLAMA)
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = np.ones([size // 8 for size in tensors[name].shape], np.float32)
    settings = {"quant_method": "auto-round", "bits": 8, "data_type": "fp", "group_size": [8, 8]}
    settings |= {"weight_block_size": [8, 8], "rotation_config": {"block_size": 8}}
    folder = write(tmp_path, tensors, LLAMA | {"quantization_config": settings})
    assert fd.plan(folder).keys() == tensors.keys()
    with pytest.raises(fd.LoaderError, match="rotate"):
        fd.plan(folder, fd.Placement(tp_size=2, tp_rank=0))
