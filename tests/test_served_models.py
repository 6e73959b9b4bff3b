"""The `fastdeploy` layout of FastDeploy's other classes, against what its own loader made of them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import served_models as served
from checkpoints import BF16, loaded, read_back
from recorded_runs import CASES, digests, placement

import fd_loader as fd
from fd_loader.layouts.fastdeploy.quirks import CLASSES


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}
    return lambda model: (
        folders.get(model)
        or folders.setdefault(model, served.written(tmp_path_factory.mktemp(model.__name__), *model()))
    )


def planned(folder, run, arch=80):
    rank = placement({"tp": 1, "dp": 1, "ep": False, "rank": 0, "sequence_parallel": False} | run)
    return fd.plan(folder, rank, layout="fastdeploy", quantization=run.get("quantization"), arch=arch)


@pytest.mark.parametrize(("model", "run"), served.RUNS)
def test_the_layout_is_what_fastdeploy_loaded(folder_of, model, run):
    found = served.comparable(model, digests(planned(folder_of(model), run)))
    assert served.summary(found) == json.loads(served.RECORD.read_text())[served.label(model, run)]


def test_mla_gets_the_values_of_fp8_blocks(folder_of):
    stored, name = read_back(folder := folder_of(served.deepseek_fp8)), "model.layers.1.self_attn.kv_b_proj"
    scales = np.kron(stored[f"{name}.weight_scale_inv"], np.ones((128, 128), np.float32))
    heads = (stored[f"{name}.weight"].astype(np.float32) * scales).astype(BF16).reshape(8, 192, 128)[4:]
    found = loaded(planned(folder, served.TP))
    assert np.array_equal(found[f"{name}_bmm.k_b_proj_weight"], heads[:, :128])
    assert np.array_equal(found[f"{name}_bmm.v_b_proj_weight"], heads[:, 128:].swapaxes(1, 2))


def test_arch_100_has_the_wint_codes_of_arch_80(folder_of):
    folder, run = folder_of(served.glm4_moe_lite), served.EP | served.WINT4
    assert digests(planned(folder, run, arch=100)) == digests(planned(folder, run))


@pytest.mark.parametrize("run", [served.TP, served.EP])
def test_gpt_oss_is_refused_where_fastdeploy_cannot_load_it(folder_of, run):
    with pytest.raises(fd.LoaderError, match="only on one rank"):
        planned(folder_of(served.gpt_oss), run)


def test_a_tower_with_a_tensor_that_fastdeploy_has_no_place_for_is_refused(tmp_path):
    shapes, config = served.qwen3_vl()
    folder = served.written(tmp_path, shapes | {"model.visual.extra.weight": (8, 8)}, config)
    with pytest.raises(fd.LoaderError, match="no parameter for model.visual.extra.weight"):
        planned(folder, served.WHOLE)


def test_the_manuals_table_has_every_class_and_the_tests_have_a_run_of_each():
    table = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    assert set(re.findall(r"`(\w+For\w+)`", table)) == CLASSES
    configs = [model()[1] for model in served.RUNS_BY_MODEL] + [case["config"] for case in CASES.values()]
    drafts_and_aliases = {"Ernie4_5_MTPForCausalLM", "Glm4MTPForCausalLM", "Ernie4_5ForCausalLM"}
    assert {config["architectures"][0] for config in configs} == CLASSES - drafts_and_aliases


def test_image_experts_of_another_type_are_refused(folder_of):
    mix = {"dense_quant_type": "wint8", "moe_quant_type": "wint4", "image_moe_quant_type": "wint8"}
    with pytest.raises(fd.LoaderError, match="cannot produce image experts wint8"):
        planned(folder_of(served.ernie_vl), {"quantization": mix})
