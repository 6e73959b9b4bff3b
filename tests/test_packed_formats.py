"""Cutting a quantized weight and then dequantizing equals dequantizing and then cutting."""

import json

import numpy as np
import pytest
from packed import FORMATS, LAYER, LINEARS, LLAMA, Awq, ErnieW4a8, Gptq, check_cuts, llama_tensors, write

import fd_loader as fd


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_cut_then_dequantize(tmp_path, form, size):
    stored = llama_tensors(form)
    check_cuts(write(tmp_path, stored, **LLAMA, quantization_config=form.settings), form, stored, size)


@pytest.mark.parametrize(
    "name", ["gptq", "gptq-act-order", "awq", "compressed-int3-zeros", "modelopt-nvfp4", "quark-int4"]
)
def test_rank_folders_of_packed_weights_load_again(tmp_path, name):
    from fd_loader.cli import main

    form = FORMATS[name]
    stored = llama_tensors(form)
    source = write(tmp_path / "model", stored, **LLAMA, quantization_config=form.settings)
    assert main(["shard", str(source), str(tmp_path / "ranks"), "-tp", "4"]) == 0
    check_cuts(tmp_path / "ranks", form, stored, 4)


@pytest.mark.parametrize(
    ("form", "file", "settings"),
    [
        (Gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        (Gptq(act_order=True), "quantize_config.json", {"bits": 4, "group_size": 32}),
        (Awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_settings_from_the_quantizers_file(tmp_path, form, file, settings):
    stored = llama_tensors(form)
    (write(tmp_path, stored, **LLAMA) / file).write_text(json.dumps(settings))
    check_cuts(tmp_path, form, stored, 2)


@pytest.mark.parametrize("form", [Gptq(bits=8), Gptq(act_order=True), Gptq(group_size=-1)])
def test_settings_from_tensors(tmp_path, form):
    stored = llama_tensors(form) | {"gptq_bits": np.array([form.bits]), "gptq_groupsize": np.array(form.group_size)}
    check_cuts(write(tmp_path, stored, **LLAMA), form, stored, 2)


def test_the_config_outranks_other_settings(tmp_path):
    stored = llama_tensors(Gptq())
    write(tmp_path, stored, **LLAMA, quantization_config=Gptq().settings)
    (tmp_path / "quantize_config.json").write_text('{"bits": 8, "group_size": 128}')
    check_cuts(tmp_path, Gptq(), stored, 2)


def test_sequential_groups_are_cut_and_act_order_groups_are_not(tmp_path):
    for act_order, groups in ((False, 8), (True, 16)):
        form = Gptq(act_order=act_order)
        source = write(tmp_path / str(act_order), llama_tensors(form), **LLAMA, quantization_config=form.settings)
        assert fd.plan(source, fd.Placement(tp_size=2))[f"{LAYER}mlp.down_proj.scales"].shape == (groups, 256)


@pytest.mark.parametrize(
    ("form", "changes", "size", "message"),
    [
        (Gptq(group_size=128), {}, 8, "quantization group of 128.*TP sizes that work: 1, 2, 4"),
        (Awq(128), {}, 8, "quantization group of 128"),
        (FORMATS["ernie-2-bit"], {}, 8, "pair of scale groups"),
        (Gptq(), {"bits": None}, 2, "quantize_config.json"),
        (Gptq(), {"bits": 5}, 2, "bits must be"),
        (Gptq(), {"bits": 8}, 2, "qweight has shape"),
        (Gptq(), {"group_size": 64}, 2, "has shape"),
        (Gptq(), {"group_size": 0}, 2, "group_size must be"),
        (Gptq(), {"checkpoint_format": "marlin"}, 2, "marlin"),
        (Awq(), {"version": "gemv"}, 2, "gemv"),
    ],
)
def test_refusals(tmp_path, form, changes, size, message):
    write(tmp_path, llama_tensors(form), **LLAMA, quantization_config=form.settings | changes)
    assert len(fd.plan(tmp_path)) > len(LINEARS)
    with pytest.raises(fd.LoaderError, match=message):
        fd.plan(tmp_path, fd.Placement(tp_size=size))


def test_codes_in_kernel_order_are_neither_cut_nor_fused(tmp_path):
    stored = llama_tensors(ErnieW4a8())
    stored = {name: a[: len(a) // 2] if name.endswith("quant_weight") else a for name, a in stored.items()}
    write(tmp_path, stored, **LLAMA, quantization_config={"dense_quant_type": "w4a8", "is_permuted": True})
    with pytest.raises(fd.LoaderError, match="kernel order"):
        fd.plan(tmp_path, fd.Placement(tp_size=2))
    with pytest.raises(fd.LoaderError, match="cannot be fused.*kernel order"):
        fd.Weights(tmp_path).column(f"{LAYER}mlp.gate_proj", f"{LAYER}mlp.up_proj")
