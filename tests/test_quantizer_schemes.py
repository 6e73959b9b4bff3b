"""Schemes that differ by layer, in fused and stacked weights, and those that have no rule."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from packed import (
    FORMATS,
    LAYER,
    LLAMA,
    Floats,
    Gptq,
    PackedIntegers,
    ScaledFp8,
    arrays,
    auto_round,
    check_cuts,
    compressed,
    llama_tensors,
    modelopt,
    parts_of,
    quark,
    write,
)

import fd_loader as fd
from fd_loader.cli import main

SECOND = fd.Placement(tp_size=2, tp_rank=1)
NVFP4, INT4 = FORMATS["modelopt-nvfp4"], PackedIntegers(symmetric=False)
GATE, UP, DOWN = (f"{LAYER}mlp.{name}_proj" for name in ("gate", "up", "down"))
QUARK_MXFP4 = FORMATS["quark-mxfp4"].settings["global_quant_config"]
MIXED = {
    "compressed-tensors": (compressed(INT4.group, PackedIntegers(8, 64).group), INT4, PackedIntegers(8, 64)),
    "modelopt": (
        modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8"}}),
        NVFP4,
        ScaledFp8(()),
    ),
    "quark": (
        FORMATS["quark-int4"].settings | {"layer_quant_config": {"*": QUARK_MXFP4}},
        FORMATS["quark-int4"],
        FORMATS["quark-mxfp4"],
    ),
    "auto-round": (
        auto_round("auto_gptq", extra_config={"a": {"bits": 8, "group_size": 64}, "b": {"bits": 16}}),
        Gptq(indexed=False),
        Gptq(8, 64, indexed=False),
    ),
    "gptq": (Gptq().settings | {"dynamic": {"+:a": {"bits": 8}, "-:b": {}}}, Gptq(), Gptq(8)),
}


def named(prefix, parts):
    return {f"{prefix}.{part}": array for part, array in parts.items()}


def without(tensors, *prefixes):
    return {name: array for name, array in tensors.items() if not name.startswith(prefixes)}


@pytest.mark.parametrize(("settings", "usual", "other"), MIXED.values(), ids=MIXED)
def test_settings_that_differ_by_layer(tmp_path, settings, usual, other):
    others = {"up_proj": other, "down_proj": other}
    stored = llama_tensors(usual, **others)
    source = write(tmp_path / "model", stored, **LLAMA, quantization_config=settings)
    assert main(["shard", str(source), str(tmp_path / "ranks"), "-tp", "2"]) == 0
    for each in (source, tmp_path / "ranks"):
        check_cuts(each, usual, stored, 2, **others)
    with pytest.raises(fd.LoaderError, match="cannot be fused"):
        fd.Weights(source).column(GATE, UP)


def test_modelopts_own_file(tmp_path):
    stored = llama_tensors(NVFP4)
    settings = json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    (write(tmp_path, stored, **LLAMA) / "hf_quant_config.json").write_text(settings)
    check_cuts(tmp_path, NVFP4, stored, 2)
    write(tmp_path, {"fc.weight": np.ones((2, 2))})
    assert not fd.open_checkpoint(tmp_path).config.quantization.values


@pytest.mark.parametrize("name", ["compressed-act-order", "compressed-nvfp4", "modelopt-int4", "quark-int4"])
def test_a_weight_stored_fused_is_cut_and_unfused(tmp_path, name):
    form = FORMATS[name]
    fused = form.make(np.random.default_rng(0), 1024, 256)
    stored = without(llama_tensors(form), GATE, UP) | named(f"{LAYER}mlp.gate_up_proj", fused)
    write(tmp_path, stored, **LLAMA, quantization_config=form.settings)
    _, gate, _, up = np.split(form.dequantize(fused), 4)
    together, apart = (arrays(fd.plan(tmp_path, SECOND, unfuse=unfuse)) for unfuse in (False, True))
    assert_array_equal(form.dequantize(parts_of(together, f"{LAYER}mlp.gate_up_proj")), np.vstack([gate, up]))
    assert_array_equal(form.dequantize(parts_of(apart, GATE)), gate)
    assert_array_equal(form.dequantize(parts_of(apart, UP)), up)


@pytest.mark.parametrize(("form", "turned"), [(INT4, False), (NVFP4, False), (NVFP4, True)])
def test_stacked_experts(tmp_path, form, turned):
    """ModelOpt turns the stacks of some models to `[in, out]` after it has packed them."""

    def turn(array):
        return np.ascontiguousarray(array.swapaxes(1, 2)) if turned and array.ndim == 3 else array

    rng, stored, wholes = np.random.default_rng(0), without(llama_tensors(form), f"{LAYER}mlp"), {}
    for name, shape in {"gate_up_proj": (256, 256), "down_proj": (256, 128)}.items():
        experts = [form.make(rng, *shape) for _ in range(4)]
        wholes[name] = form.dequantize(experts[3])
        stacks = {part: turn(np.stack([expert[part] for expert in experts])) for part in experts[0]}
        stored |= named(f"{LAYER}mlp.experts.{name}", stacks)
    stored[f"{LAYER}mlp.gate.weight"] = np.ones((4, 256), np.float32)
    config = LLAMA | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 128}
    write(tmp_path, stored, **config, quantization_config=form.settings)
    placement = fd.Placement(tp_size=2, tp_rank=1, ep_size=2, ep_rank=1, moe_tp_size=2, moe_tp_rank=1)
    loaded = arrays(fd.plan(tmp_path, placement))
    shares = {
        "gate_up_proj": np.vstack(np.split(wholes["gate_up_proj"], 4)[1::2]),
        "down_proj": wholes["down_proj"][:, 64:],
    }
    for name, expected in shares.items():
        parts = parts_of(loaded, f"{LAYER}mlp.experts.{name}")
        assert_array_equal(form.dequantize({part: turn(array)[1] for part, array in parts.items()}), expected)


def test_a_stack_with_a_scale_for_each_expert_is_shared_out(tmp_path):
    rng, stack = np.random.default_rng(0), f"{LAYER}moe.up_proj"
    experts = [ScaledFp8(()).make(rng, 8, 16) for _ in range(4)]
    stored = named(stack, {part: np.stack([expert[part] for expert in experts]) for part in experts[0]})
    write(tmp_path, stored, model_type="step3p5", moe_num_experts=4)
    loaded = arrays(fd.plan(tmp_path, fd.Placement(ep_size=2, ep_rank=1)))
    assert_array_equal(loaded[f"{stack}.weight_scale"], stored[f"{stack}.weight_scale"][2:])
    assert_array_equal(loaded[f"{stack}.input_scale"], stored[f"{stack}.input_scale"])


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("modelopt-nvfp4", "weight_scale_2"),
        ("compressed-nvfp4", "weight_global_scale"),
        ("compressed-act-order", "weight_g_idx"),
        ("modelopt-int4", "pre_quant_scale"),
    ],
)
def test_what_fused_layers_share_must_be_equal(name, part):
    stored = llama_tensors(FORMATS[name])
    stored[f"{UP}.{part}"] = np.asarray(stored[f"{UP}.{part}"] // 2)
    with pytest.raises(fd.LoaderError, match=f"cannot be fused: their {part} differ"):
        fd.Weights(stored, config={"quantization_config": FORMATS[name].settings}).column(GATE, UP)


def test_scales_of_blocks_are_not_fused_with_those_of_groups():
    blocks = {"strategy": "block", "block_structure": [32, 16]}
    settings = compressed(("float-quantized", blocks), ("float-quantized", {"group_size": 16}))
    stored = llama_tensors(Floats(settings, 8, (32, 16)), up_proj=Floats(settings, 8, (1, 16)))
    with pytest.raises(fd.LoaderError, match="different schemes"):
        fd.Weights(stored, config=LLAMA | {"quantization_config": settings}).column(GATE, UP)


def test_a_plain_square_matrix_does_not_follow_quarks_turned_integers(tmp_path):
    form, square = FORMATS["quark-int4"], np.random.default_rng(0).random((256, 256), np.float32)
    stored, rng = llama_tensors(form), np.random.default_rng(0)
    stored = without(stored, f"{LAYER}self_attn.q_proj") | {f"{LAYER}self_attn.q_proj.weight": square}
    stored |= named(f"{LAYER}self_attn.o_proj", form.make(rng, 256, 256))
    write(tmp_path, stored, **LLAMA | {"num_attention_heads": 4}, quantization_config=form.settings)
    assert_array_equal(fd.plan(tmp_path, SECOND)[f"{LAYER}self_attn.q_proj.weight"].numpy(), square[128:])


def test_scales_are_transposed_with_their_codes_or_not_at_all(tmp_path):
    form = FORMATS["deepseek-v4-fp8"]
    write(tmp_path, stored := llama_tensors(form), **LLAMA, quantization_config=form.settings)
    assert_array_equal(fd.plan(tmp_path, orientation="paddle")[f"{UP}.scale"].numpy(), stored[f"{UP}.scale"].T)
    form = FORMATS["modelopt-fp8-block"]
    write(tmp_path, llama_tensors(form), **LLAMA, quantization_config=form.settings)
    with pytest.raises(fd.LoaderError, match="more axes"):
        fd.plan(tmp_path, orientation="paddle")


def test_a_rank_folder_whose_shapes_may_be_whole_or_cut_is_refused(tmp_path):
    narrow, wide = PackedIntegers(4, 64), PackedIntegers(8, 32)
    settings = compressed(narrow.group, wide.group)
    source = write(tmp_path / "model", llama_tensors(narrow, down_proj=wide), **LLAMA, quantization_config=settings)
    assert main(["shard", str(source), str(tmp_path / "ranks"), "-tp", "2"]) == 0
    with pytest.raises(fd.LoaderError, match="down_proj.* is whole by one of the config's schemes and cut by another"):
        fd.plan(tmp_path / "ranks", SECOND)


ROTATION = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("form", "settings", "reason"),
    [
        (INT4, compressed(("marlin-24", INT4.group[1])), "weight_packed has shape"),
        (INT4, compressed(PackedIntegers(8).group), "weight_packed has shape"),
        (INT4, compressed(("pack-quantized", {"num_bits": "4"})), "num_bits must be"),
        (INT4, INT4.settings | {"transform_config": ROTATION}, "rotate"),
        (INT4, compressed(PackedIntegers(4, 32).group, PackedIntegers(4, 33).group), "several"),
        (NVFP4, modelopt("NVFP4", group_size=32), "weight_scale has shape"),
        (NVFP4, {"quant_method": "another"}, "weight has shape"),
        (Floats({}, 3), modelopt("PRQ3"), "weight has shape"),
        (Floats({}, 8), {"quant_method": "another"}, "weight_scale has shape"),
        (ScaledFp8((-1,)), quark("fp8_e4m3", "per_channel", ch_axis=1), "along axis 1"),
        (Gptq(), auto_round("marlin"), "qweight has shape"),
        (Gptq(), auto_round("auto_gptq", rotation_config={"block_size": 32}), "rotate"),
    ],
)
def test_a_form_without_a_rule_loads_whole_and_is_not_cut(tmp_path, form, settings, reason):
    write(tmp_path, stored := llama_tensors(form), **LLAMA, quantization_config=settings)
    assert fd.plan(tmp_path).keys() == stored.keys()
    with pytest.raises(fd.LoaderError, match=f"no rule cuts this form of {settings['quant_method']} .*{reason}"):
        fd.plan(tmp_path, SECOND)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (PackedIntegers(group_size=128), "quantization group of 128"),
        (Floats(modelopt("FP8_PB_WO"), 8, (128, 128)), "scale block of 128"),
    ],
)
def test_a_cut_through_a_group_or_a_block_is_refused(tmp_path, form, message):
    write(tmp_path, llama_tensors(form), **LLAMA, quantization_config=form.settings)
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(tmp_path, fd.Placement(tp_size=8))
