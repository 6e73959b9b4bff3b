"""Rank folders that were written together load together, and with no others."""

import json
import shutil

import pytest
import safetensors
from checkpoints import (
    ERNIE_MOE,
    arrays,
    assert_same,
    kv_scales,
    layer_shapes,
    loaded,
    model,
    read_back,
    tp_share,
    write,
    write_file,
    write_json,
)

import fd_loader as fd
from fd_loader.checkpoint import writing
from fd_loader.checkpoint.discovery import discover, rank_folders
from fd_loader.cli import main

TENSORS = model(ERNIE_MOE, "ernie")
SCALES = "kv_cache_scale.json"


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Writes rank folders of several files each. Revisions differ in one value, which rank 0 holds."""
    monkeypatch.setattr(writing, "SHARD_SIZE", 40_000)

    def run(name, revision=0, tp=2, scale=0.5, draft=False):
        head = TENSORS["lm_head.weight"].copy()
        head[20, 20] += revision
        source = write(tmp_path / f"source of {name}", TENSORS | {"lm_head.weight": head}, ERNIE_MOE)
        write_json(source / SCALES, kv_scales(2, scale))
        if draft:
            shapes = layer_shapes(ERNIE_MOE, "ernie.mtp_block.0")
            shapes |= {f"ernie.mtp_{side}_norm.0.weight": (40,) for side in ("emb", "hidden")}
            write(source / "mtp", arrays(shapes | {"ernie.mtp_linear_proj.0.weight": (40, 80)}), ERNIE_MOE)
        assert main(["shard", str(source), str(tmp_path / name), "-tp", str(tp)]) == 0
        return tmp_path / name

    return run


def marks(root):
    files = sorted(root.rglob("*.safetensors"))
    return [(file.parent.name, safetensors.safe_open(file, "np").metadata()) for file in files]


def replace(source, destination):
    shutil.rmtree(destination)
    shutil.copytree(source, destination)


def unmark(folder):
    """As release 0.1.0 wrote it."""
    tensors = read_back(folder)
    shutil.rmtree(folder)
    write(folder, tensors, shards=2)


def assert_refused(root, message, alone=True):
    for read in (fd.open_checkpoint, discover, rank_folders):
        with pytest.raises(fd.LoaderError, match=message):
            read(root)
    for path in ["rank0", "rank1", "rank1/model.safetensors.index.json"] * alone:
        with pytest.raises(fd.LoaderError, match=message):
            fd.open_checkpoint(root / path)


def test_every_file_records_its_place_and_two_runs_give_one_set(shard):
    first, second = shard("first"), shard("second")
    found = marks(first)
    assert len(found) > 2 and found == marks(second)
    for folder, metadata in found:
        assert (metadata["format"], metadata["fd_loader.tp_size"]) == ("np", "2")
        assert f"rank{metadata['fd_loader.tp_rank']}" == folder
    replace(second / "rank1", first / "rank1")
    assert_same(read_back(first / "rank1"), expected := tp_share(TENSORS, 2, 1))
    assert_same(loaded(fd.open_checkpoint(first).rank(2, 1).tensors), expected)


def test_swapped_folders(shard):
    root = shard("cut")
    for old, new in (("rank0", "spare"), ("rank1", "rank0"), ("spare", "rank1")):
        (root / old).rename(root / new)
    assert_refused(root, "rank0 holds rank 1 of 2")


def test_one_folder_twice(shard):
    replace((root := shard("cut")) / "rank0", root / "rank1")
    assert_refused(root, "rank1 holds rank 0 of 2")


@pytest.mark.parametrize("other", [{"revision": 1}, {"tp": 4}, {"scale": 0.25}])
def test_a_folder_of_another_run(shard, other):
    replace(shard("other", **other) / "rank1", (root := shard("cut")) / "rank1")
    assert_refused(root, "not written for one place in one set")


@pytest.mark.parametrize("origin", ["other/rank1", "cut/rank0"])
def test_a_file_of_another_run_or_rank(shard, tmp_path, origin):
    root, _ = shard("cut"), shard("other", revision=1)
    shutil.copy(max((tmp_path / origin).glob("*.safetensors")), root / "rank1")
    assert_refused(root, "not written for one place in one set")
    with pytest.raises(fd.LoaderError, match="not written for one place in one set"):
        fd.open_checkpoint((root / "rank1").rename(tmp_path / "mounted"))


def test_folders_without_marks_load_unless_they_are_mixed_with_others(shard):
    unmark((root := shard("cut")) / "rank1")
    assert_refused(root, "rank1/model-00001-of-00002.safetensors has no mark")
    unmark(root / "rank0")
    assert_same(loaded(fd.open_checkpoint(root).rank(2, 1).tensors), tp_share(TENSORS, 2, 1))


def test_a_folder_in_another_format_is_not_of_the_set(shard):
    shutil.rmtree((root := shard("cut")) / "rank1")
    write_file(root / "rank1" / "model_state.pdparams", tp_share(TENSORS, 2, 1))
    with pytest.raises(fd.LoaderError, match="model_state.pdparams has no mark"):
        fd.open_checkpoint(root)


def test_a_set_that_lacks_its_last_folders(shard):
    root = shard("cut", tp=4)
    for count in (3, 2, 1):
        shutil.rmtree(root / f"rank{count}")
        assert_refused(root, f"cut for tp4 and has {count} rank folders", alone=False)


def test_a_node_may_hold_only_its_own_folder(shard):
    shutil.rmtree((root := shard("cut")) / "rank0")
    assert_same(loaded(fd.open_checkpoint(root / "rank1")), tp_share(TENSORS, 2, 1))


def test_a_damaged_file_is_called_that(shard):
    min(((root := shard("cut")) / "rank1").glob("*.safetensors")).write_bytes(b"")
    assert_refused(root, "empty")


def test_a_malformed_mark(shard):
    file = min(((root := shard("cut")) / "rank1").glob("*.safetensors"))
    file.write_bytes(file.read_bytes().replace(b'tp_rank":"1"', b'tp_rank":"x"'))
    assert_refused(root, "mark of a rank is malformed")


@pytest.mark.parametrize("folder", [".", "rank1"])
def test_kv_scales_of_another_run(shard, folder):
    shutil.copy(shard("other", scale=0.25) / SCALES, (root := shard("cut")) / folder)
    assert_refused(root, "holds other scales")


def test_kv_scales_may_be_saved_again_but_not_lost(shard):
    file = (root := shard("cut", scale=1.0)) / SCALES
    file.write_text("\ufeff" + json.dumps(dict(reversed(kv_scales(2, 1).items())), indent=1), newline="\r\n")
    fd.open_checkpoint(root)
    file.unlink()
    assert_refused(root, f"{SCALES}, which is missing")


@pytest.mark.parametrize("taken", ["mtp", "mtp/rank1", "rank1", "no marks"])
def test_a_draft_is_part_of_the_set(shard, taken):
    root, draft = shard("cut", draft=True), fd.Placement(tp_size=2, tp_rank=1, draft=True)
    assert fd.plan(root, draft)
    if taken == "rank1":
        replace(root / "rank1", root / "mtp" / "rank1")
    elif taken == "no marks":
        for folder in (root / "mtp").glob("rank*"):
            unmark(folder)
    else:
        replace(shard("other", revision=1, draft=True) / taken, root / taken)
    with pytest.raises(fd.LoaderError, match="not written for one place in one set"):
        fd.plan(root, draft)


def test_convert_makes_a_set_of_its_own(shard, tmp_path):
    root, half = shard("cut", draft=True), tmp_path / "half"
    assert main(["convert", str(root), str(half), "--dtype", "float16"]) == 0
    expected = {name: array.astype("float16") for name, array in tp_share(TENSORS, 2, 1).items()}
    assert_same(loaded(fd.open_checkpoint(half).rank(2, 1).tensors), expected)
    assert len(fd.open_checkpoint(half / "mtp").ranks) == 2
    replace(root / "rank1", half / "rank1")
    assert_refused(half, "not written for one place in one set")


def test_convert_marks_the_folders_of_other_writers(tmp_path):
    for rank in range(2):
        write_file(tmp_path / "paddle" / f"rank{rank}" / "model_state.pdparams", tp_share(TENSORS, 2, rank))
        write_json(tmp_path / "paddle" / f"rank{rank}" / SCALES, kv_scales(2, [rank + 1]))
    root = tmp_path / "cut"
    assert main(["convert", str(tmp_path / "paddle"), str(root)]) == 0
    fd.open_checkpoint(root)
    shutil.copy(root / "rank0" / SCALES, root / "rank1")
    assert_refused(root, "holds other scales")
