"""A model is complete, or it is refused on every rank and in every layout."""

import json
import re

import numpy as np
import pytest
from checkpoints import ERNIE_MOE, FP8, LLAMA, QWEN_MOE, arrays, draft_shapes, model, read_back, write
from transformers_models import MODELS

import fd_loader as fd
from fd_loader.cli import main

RANKS = [fd.Placement(), fd.Placement(ep_size=2, pp_size=2), fd.Placement(tp_size=2, tp_rank=1, role="attention")]


def without(tensors, *words):
    return {name: array for name, array in tensors.items() if not any(word in name for word in words)}


def assert_refused(folder, message):
    for rank in RANKS:
        with pytest.raises(fd.LoaderError, match=message):
            fd.plan(folder, rank)
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(folder, layout="fastdeploy")


@pytest.mark.parametrize("family", MODELS)
def test_every_kind_of_tensor_that_transformers_saves_is_needed(families, tmp_path, family):
    """Each kind goes from all layers at once, so that only the family can know of it."""
    tensors, config = read_back(families / family), json.loads((families / family / "config.json").read_text())
    for kind in {name.split(".", 3)[3] if ".layers." in name else name for name in tensors}:
        kept = {name: array for name, array in tensors.items() if not f".{name}".endswith(f".{kind}")}
        with pytest.raises(fd.LoaderError, match="lacks|has no lm_head|none of its experts"):
            fd.plan(write(tmp_path, kept, config), fd.Placement(ep_size=1 + ("moe" in family)))


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("layers.0.", "lacks layer 0 of 2"),
        ("layers.1.", "lacks layer 1 of 2"),
        ("1.mlp.experts.", "layer 1 has a router.* none of its experts"),
        ("1.mlp.", "lacks mlp.gate.* in layer 1"),
        ("1.mlp.experts.7.", r"lacks model.layers.1.mlp.experts.7\."),
        ("1.mlp.experts.7.up_proj", "lacks model.layers.1.mlp.experts.7.up_proj.weight"),
        ("1.self_attn.o_proj", "lacks self_attn.o_proj in layer 1"),
        ("model.norm", "lacks model.norm.weight"),
    ],
)
def test_what_is_absent_is_named_even_by_ranks_that_would_not_hold_it(tmp_path, absent, message):
    part = without(model(QWEN_MOE), absent)
    assert_refused(write(tmp_path, part, QWEN_MOE), message)
    assert fd.open_checkpoint(tmp_path).keys() == part.keys()


@pytest.mark.parametrize(
    "extras",
    [
        {"self_attn.q_norm.weight": (16,), "self_attn.k_norm.weight": (16,)},
        {"self_attn.o_proj.bias": (40,)},
        {"self_attn.sinks": (4,)},
    ],
)
def test_what_one_layer_has_its_peers_need(tmp_path, extras):
    tensors = model(LLAMA) | arrays({f"model.layers.0.{name}": shape for name, shape in extras.items()})
    assert_refused(write(tmp_path, tensors, LLAMA), "lacks self_attn.* in layer 1")


def test_a_quantized_matrix_needs_the_scales_that_its_peers_have(tmp_path):
    tensors = model(LLAMA) | arrays({"model.layers.0.mlp.up_proj.weight_scale": (1,)})
    assert_refused(write(tmp_path, tensors, LLAMA), "lacks model.layers.1.mlp.up_proj.weight_scale")


@pytest.mark.parametrize(
    ("name", "shape"),
    [("gate.weight", (3, 40)), ("gate.weight", (4, 39)), ("moe_statics.e_score_correction_bias", (1, 5))],
)
def test_a_router_must_fit_its_experts(tmp_path, name, shape):
    tensors = model(ERNIE_MOE) | arrays({f"model.layers.1.mlp.{name}": shape})
    assert_refused(write(tmp_path, tensors, ERNIE_MOE), f"{name} has shape .* does not fit 4 experts")


@pytest.mark.parametrize("model_type", ["llama", "novel"])
def test_layers_beyond_the_configs_must_be_a_draft(tmp_path, model_type):
    config = LLAMA | {"model_type": model_type}
    write(tmp_path, model(LLAMA | {"num_hidden_layers": 3}), config)
    assert_refused(tmp_path, "has layer 2, which is no draft")
    write(tmp_path, model(LLAMA) | arrays(draft_shapes(LLAMA, "model.layers.2")), config)
    assert fd.plan(tmp_path).keys() == model(LLAMA).keys()


@pytest.mark.parametrize("absent", ["enorm", "eh_proj", "self_attn.v_proj"])
def test_a_draft_is_complete_too(tmp_path, absent):
    write(tmp_path, model(LLAMA) | without(arrays(draft_shapes(LLAMA, "model.layers.2")), absent), LLAMA)
    with pytest.raises(fd.LoaderError, match=f"lacks {absent} in layer 2"):
        fd.plan(tmp_path, fd.Placement(draft=True))


@pytest.mark.parametrize(
    ("absent", "message"), [("layers.1.", "layer 1 of 2"), ("1.mlp.experts.", "the experts of layer 1")]
)
def test_a_model_of_no_known_family_needs_its_layers_and_experts(tmp_path, absent, message):
    with pytest.raises(fd.LoaderError, match=f"lacks {message}"):
        fd.plan(write(tmp_path, without(model(QWEN_MOE), absent), QWEN_MOE | {"model_type": "novel"}))


def test_one_matrix_the_other_way_round_is_refused(tmp_path):
    tensors, name = model(LLAMA), "model.layers.1.self_attn.k_proj.weight"
    with pytest.raises(fd.LoaderError, match=rf"{name} has .*one is stored \[in, out\]"):
        fd.plan(write(tmp_path, tensors | {name: tensors[name].reshape(40, 32)}, LLAMA))


def unknown(folder, tensors, **changes):
    return fd.plan(
        write(folder, tensors, QWEN_MOE | {"model_type": "novel", "architectures": ["NovelForCausalLM"]} | changes)
    )


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        (r"1\.mlp\.experts\.7\.", r"model.layers.1.mlp.experts.7\."),
        (r"\.experts\.", "the experts of layer 0"),
        (r"1\.mlp\.experts.*down_proj", "model.layers.1.mlp.experts.#.down_proj"),
        (r"1\.self_attn\.o_proj", "model.layers.1.self_attn.o_proj"),
        ("lm_head", "its head or its embedding"),
    ],
)
def test_a_model_of_no_known_family_is_held_to_its_config_and_its_other_layers(tmp_path, absent, message):
    with pytest.raises(fd.LoaderError, match=f"lacks {message}"):
        unknown(tmp_path, {name: array for name, array in model(QWEN_MOE).items() if not re.search(absent, name)})


@pytest.mark.parametrize("layers", ["transformer.h.", "gpt_neox.layers.", "blk."])
def test_its_layers_are_counted_under_any_name(tmp_path, layers):
    tensors = {
        name.replace("model.layers.", layers).replace("embed_tokens", "wte"): a for name, a in model(QWEN_MOE).items()
    }
    assert unknown(tmp_path, tensors).keys() == tensors.keys()
    for count, message in ((3, "lacks layer 2 of 3"), (1, "has 2 layers, and its config 1")):
        with pytest.raises(fd.LoaderError, match=message):
            unknown(tmp_path, tensors, num_hidden_layers=count)


def test_its_layers_may_differ_by_design(tmp_path):
    """One has been pruned to six experts, and takes its keys and values from the layer before."""
    tensors = without(model(QWEN_MOE), "1.mlp.experts.6", "1.mlp.experts.7", "1.self_attn.k_proj", "1.self_attn.v_proj")
    tensors |= arrays({"model.layers.1.mlp.gate.weight": (6, 40)})
    assert unknown(tmp_path, tensors).keys() == tensors.keys()


def quantized(parts):
    """The dense model, with each matrix of its layers stored as `parts` of these shapes and types."""
    tensors = without(model(LLAMA), "_proj")
    for name, array in model(LLAMA).items():
        for part, (shape, dtype) in parts(*array.shape).items() if "_proj" in name else ():
            tensors[name.replace("weight", part)] = np.ones(shape, dtype)
    return tensors


FORMS = {
    "W8A8": (
        {"quant_method": "compressed-tensors"},
        "weight_scale",
        lambda n, k: {"weight": ((n, k), "i1"), "weight_scale": ((n, 1), "f4")},
    ),
    "NVFP4": (
        {"quant_method": "modelopt"},
        "weight_scale",
        lambda n, k: {"weight": ((n, k // 2), "u1"), "weight_scale": ((n, k // 8), FP8), "weight_scale_2": ((), "f4")},
    ),
    "FP8": (
        {"quant_method": "fp8"},
        "qscale_weight",
        lambda n, k: {"weight": ((n, k), FP8), "qscale_weight": ((), "f4"), "qscale_act": ((), "f4")},
    ),
    "quanto": (
        {"quant_method": "quanto"},
        "weight._scale",
        lambda n, k: {"weight._data": ((n, k), "i1"), "weight._scale": ((n, 1), "f4")},
    ),
    "act-order": (
        {"quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": True},
        "g_idx",
        lambda n, k: {
            "qweight": ((k // 8, n), "i4"),
            "qzeros": ((1, n // 8), "i4"),
            "scales": ((1, n), "f2"),
            "g_idx": ((k,), "i4"),
        },
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_codes_need_what_explains_them_under_any_name(tmp_path, form):
    settings, needed, parts = FORMS[form]
    config, tensors = LLAMA | {"quantization_config": settings}, quantized(parts)
    assert fd.plan(write(tmp_path, tensors, config)).keys() == tensors.keys()
    with pytest.raises(fd.LoaderError, match="lacks model.layers.0"):
        fd.plan(write(tmp_path, {name: array for name, array in tensors.items() if not name.endswith(needed)}, config))


def test_bytes_must_fill_the_configs_matrix(tmp_path):
    settings, _, parts = FORMS["W8A8"]
    with pytest.raises(fd.LoaderError, match="does not fit the config"):
        fd.plan(write(tmp_path, quantized(parts), LLAMA | {"quantization_config": settings, "intermediate_size": 56}))


def test_a_config_that_names_its_class_has_that_classs_defaults(tmp_path):
    config = LLAMA | {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
    }
    tensors = model(config | {"num_attention_heads": 16})
    short = {
        key: value for key, value in config.items() if key not in ("num_key_value_heads", "tie_word_embeddings")
    } | {"num_attention_heads": 16}
    assert fd.plan(write(tmp_path, tensors, short)).keys() == tensors.keys()
    with pytest.raises(fd.LoaderError, match="has no lm_head.weight"):
        fd.plan(write(tmp_path, without(tensors, "lm_head"), short))


def test_a_tied_head_may_have_a_bias_of_its_own(tmp_path):
    config = LLAMA | {"tie_word_embeddings": True}
    tensors = model(config) | arrays({"lm_head.bias": (100,)})
    last = fd.plan(write(tmp_path, tensors, config), fd.Placement(pp_size=2, pp_rank=1))
    assert {"lm_head.bias", "model.embed_tokens.weight"} <= last.keys()


def test_a_config_with_a_vision_tower_needs_one(tmp_path):
    config = {"model_type": "qwen3_vl_moe", "text_config": QWEN_MOE, "vision_config": {"depth": 1}}
    with pytest.raises(fd.LoaderError, match="lacks visual.patch_embed"):
        fd.plan(write(tmp_path, model(QWEN_MOE), config))


@pytest.mark.parametrize(
    "command",
    [
        ["inspect"],
        ["load"],
        ["shard", "out", "-tp", "2"],
        ["convert", "out"],
        ["cache", "build", "--quantization", "none"],
    ],
    ids=str,
)
def test_every_command_refuses(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(write(tmp_path, without(model(LLAMA), "1.mlp.up_proj"), LLAMA))
    verbs = 1 + (command[0] == "cache")
    assert main([*command[:verbs], str(tmp_path), *command[verbs:]]) == 1
    assert "lacks mlp.up_proj in layer 1" in capsys.readouterr().err and not (tmp_path / "out").exists()
