"""What ranks compare before they load."""

import shutil

import pytest
from checkpoints import LLAMA, QWEN_MOE, kv_scales, model, write, write_json
from test_sampling import LARGE

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.launch import Claim, check_claims, claim


@pytest.fixture
def compare(monkeypatch):
    """Checks the claims of processes that each see one of the folders."""

    def check(*folders):
        with monkeypatch.context() as patch:
            patch.setenv("PADDLE_TRAINER_ID", "0")
            patch.setenv("PADDLE_TRAINERS_NUM", str(len(folders)))
            check_claims([claim(fd.open_checkpoint(folder), []) for folder in folders])

    return check


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large"), model(LARGE), LARGE, shards=193)


def zero(folder, chosen):
    for name, tensor in fd.open_checkpoint(folder).items():
        if chosen(name, tensor.source.path.name):
            with tensor.source.path.open("r+b") as stream:
                stream.seek(tensor.offset)
                stream.write(bytes(tensor.nbytes))
    return folder


def test_ranks_must_cover_every_expert():
    with pytest.raises(fd.LoaderError, match="no rank holds expert 2, 3 of layer 5"):
        check_claims([Claim({}, {5: {2, 3}}), Claim({}, {5: {0, 2, 3}}), Claim({}, {})])


CHANGES = {
    "one projection of one layer": lambda name, file: name == "model.layers.31.self_attn.v_proj.weight",
    "one norm": lambda name, file: name == "model.layers.7.input_layernorm.weight",
    "one projection of one layer's experts": lambda name, file: "layers.20.mlp.experts." in name and "up_" in name,
    "one shard": lambda name, file: file.startswith("model-00101"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_ranks_that_differ_in_a_small_part_of_a_large_model(large, tmp_path, compare, change):
    other = zero(shutil.copytree(large, tmp_path / "other"), CHANGES[change])
    with pytest.raises(fd.LoaderError, match="rank 1 and rank 0 see different checkpoints: the values of model.layers"):
        compare(large, other)


def test_the_same_model_in_other_files_agrees(large, tmp_path, compare):
    compare(large, write(tmp_path, model(LARGE), LARGE, shards=2))


@pytest.mark.parametrize("scales", [kv_scales(2, 100), kv_scales(1, 1) | kv_scales(2, [1, 2]), None])
def test_kv_scales_count_by_their_values(tmp_path, compare, scales):
    first, second = (write(tmp_path / name, model(LLAMA), LLAMA) for name in "ab")
    write_json(first / "kv_cache_scale.json", kv_scales(2, 1.0))
    file = write_json(second / "kv_cache_scale.json", dict(reversed(kv_scales(2, 1).items())))
    compare(first, second)
    write_json(file, scales) if scales else file.unlink()
    with pytest.raises(fd.LoaderError, match="kv_cache_scale.json differ"):
        compare(first, second)


def test_a_draft_in_its_own_folder_counts(tmp_path, compare):
    for name in "ab":
        write(write(tmp_path / name, model(LLAMA), LLAMA) / "mtp", model(LLAMA))
    compare(tmp_path / "a", tmp_path / "b")
    zero(tmp_path / "b" / "mtp", lambda name, file: "o_proj" in name)
    with pytest.raises(fd.LoaderError, match="o_proj.weight in mtp/ differ"):
        compare(tmp_path / "a", tmp_path / "b")


def test_rank_folders_agree_by_their_set_and_their_content(tmp_path, compare):
    tensors = model(QWEN_MOE)
    for name, change in (("a", 0), ("b", 0), ("c", 1)):
        tensors["lm_head.weight"][3, 3] += change
        assert main(["shard", str(write(tmp_path / "whole", tensors, QWEN_MOE)), str(tmp_path / name), "-tp", "2"]) == 0
    compare(tmp_path / "a", tmp_path / "b")
    with pytest.raises(fd.LoaderError, match="sets of rank folders differ"):
        compare(tmp_path / "a", tmp_path / "c")
    zero(tmp_path / "b", lambda name, file: name.startswith("rank1/"))
    with pytest.raises(fd.LoaderError, match="values of rank1/"):
        compare(tmp_path / "a", tmp_path / "b")
