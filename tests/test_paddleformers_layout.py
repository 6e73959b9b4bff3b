"""What the `paddleformers` layout refuses, and the forms of file that PaddleFormers itself cannot be asked about."""

import json

import numpy as np
import pytest
from checkpoints import BF16, FP8, LLAMA, QWEN_MOE, arrays, assert_same, loaded, model, paddle_form, write
from saved_by_transformers import FOLDER

import fd_loader as fd


def planned(source, *placement, **options):
    return fd.plan(source, *placement, layout="paddleformers", **options)


def stored(family):
    return loaded(fd.open_checkpoint(FOLDER / family)), json.loads((FOLDER / family / "config.json").read_text())


def test_ernies_paddle_release_gives_what_its_pytorch_release_does(tmp_path):
    """Its `qkv_proj` has the name and the shape of PaddleFormers', and holds all of Q, then K, then V."""
    tensors, config = stored("ernie4_5")
    release = {name.replace("model.", "ernie."): array for name, array in paddle_form(tensors).items()}
    assert_same(loaded(planned(write(tmp_path, release, config))), loaded(planned(FOLDER / "ernie4_5")))


def test_stacked_experts_give_what_separate_ones_do(tmp_path):
    tensors, config = stored("qwen3_moe")
    block = "model.layers.0.mlp.experts"
    for name, parts in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
        experts = [np.vstack([tensors.pop(f"{block}.{n}.{part}_proj.weight") for part in parts]) for n in range(4)]
        tensors[f"{block}.{name}_proj"] = np.stack(experts)
    assert_same(loaded(planned(write(tmp_path, tensors, config))), loaded(planned(FOLDER / "qwen3_moe")))


def test_ernie_has_no_routing_bias_if_its_config_says_so(tmp_path):
    tensors, config = stored("ernie4_5_moe")
    without = planned(write(tmp_path, tensors, config | {"moe_use_aux_free": False}))
    left_out = planned(FOLDER / "ernie4_5_moe").keys() - without.keys()
    assert left_out == {"model.layers.1.mlp.moe_statics.e_score_correction_bias"}


@pytest.mark.parametrize(("stated", "expected"), [("bfloat16", BF16), (None, np.float32)])
def test_the_type_is_the_configs_or_float32(tmp_path, stated, expected):
    tensors = {name: array.astype(np.float16) for name, array in model(LLAMA).items()}
    write(tmp_path, tensors, LLAMA | {"torch_dtype": stated})
    assert {tensor.dtype for tensor in planned(tmp_path).values()} == {np.dtype(expected)}


@pytest.mark.parametrize("options", [{"tp_size": 2}, {"ep_size": 2}, {"pp_size": 2}, {"role": "ffn"}, {"draft": True}])
def test_a_part_of_a_model_is_refused(options):
    with pytest.raises(fd.LoaderError, match=f"whole models; leave {next(iter(options))} out"):
        planned(FOLDER / "qwen3_moe", fd.Placement(**options))


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (LLAMA | {"model_type": "mistral"}, {}, "it is of the mistral family"),
        (LLAMA | {"model_type": "unheard_of"}, {}, "no known family"),
        (QWEN_MOE | {"fd_fallback": True}, {}, "fd_fallback"),
        (LLAMA, arrays({"model.layers.0.stranger.weight": (40,)}), "no parameter for model.layers.0.stranger.weight"),
        (LLAMA, arrays({UP: (48, 40)}, FP8), "up_proj.weight is quantized already"),
    ],
)
def test_what_paddleformers_has_no_place_for_is_refused(tmp_path, config, changes, message):
    write(tmp_path, model(config) | changes, config)
    with pytest.raises(fd.LoaderError, match=message):
        planned(tmp_path)


def test_a_fused_matrix_in_an_unknown_order_is_refused(tmp_path):
    tensors, config = stored("qwen3_moe")
    block = "model.layers.0.self_attn"
    tensors[f"{block}.qkv_proj.weight"] = np.vstack([tensors.pop(f"{block}.{side}_proj.weight") for side in "qkv"])
    with pytest.raises(fd.LoaderError, match="more than one way"):
        planned(write(tmp_path, tensors, config | {"paddleformers_version": "0.4.1"}))
