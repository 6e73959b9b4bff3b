"""A model is complete, or it is refused on every rank and in every layout."""

import json

import pytest
from checkpoints import ERNIE_MOE, LLAMA, QWEN_MOE, arrays, draft_shapes, model, read_back, write
from transformers_models import MODELS

import fd_loader as fd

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
