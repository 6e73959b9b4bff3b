import errno
import json
import os

import numpy as np
import pytest
from checkpoints import DTYPES, INDEX, arrays, assert_same, loaded, nbytes, read_back, values, write

import fd_loader as fd
from fd_loader.tensor.lazy import compute

pytestmark = pytest.mark.usefixtures("no_leaks")

TENSORS = arrays({"scalar": (), "empty": (0, 3), "名字": (5,), "layers.2.w": (1500, 1001), "layers.10.w": (33, 1001)})
TENSORS |= {name: values(name, 3, 5, dtype=name) for name in DTYPES.values()}


@pytest.mark.parametrize("shard_size", [None, 100, 1 << 20])
def test_safetensors_reads_what_is_saved(tmp_path, shard_size):
    folder = tmp_path / "new" / "model"
    fd.save(TENSORS, folder, shard_size=shard_size)
    assert_same(read_back(folder), TENSORS)
    assert_same(loaded(fd.open_checkpoint(folder)), TENSORS)
    index = json.loads((folder / INDEX).read_text("utf-8"))
    assert index["metadata"]["total_size"] == nbytes(TENSORS)
    assert {INDEX, *index["weight_map"].values()} == set(os.listdir(folder))
    assert os.listdir(folder.parent) == ["model"]


def test_a_transposed_file_is_saved_in_slabs(tmp_path):
    stored = fd.open_checkpoint(write(tmp_path / "source", TENSORS))
    fd.save({"w": stored["layers.2.w"].transpose()}, tmp_path / "saved")
    assert_same(read_back(tmp_path / "saved"), {"w": TENSORS["layers.2.w"].T})


@pytest.mark.parametrize("exists", [False, True])
def test_nothing_shows_until_all_is_written(tmp_path, exists):
    folder, seen = tmp_path / "model", []
    if exists:
        folder.mkdir()

    def fail(filler, out):
        seen.extend(folder.glob("[!.]*"))
        raise KeyboardInterrupt

    (last,) = compute(fail, [], [((4,), np.dtype("f4"))])
    with pytest.raises(KeyboardInterrupt):
        fd.save(TENSORS | {"zzz": last}, folder, shard_size=1 << 20)
    assert (seen, list(tmp_path.rglob("*"))) == ([], [folder] * exists)


def test_a_full_disk(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(fd.LoaderError, match="cannot write .*No space left"):
        fd.save(TENSORS, tmp_path / "model")
    assert os.listdir(tmp_path) == []


def test_an_existing_folder_keeps_its_files_and_its_weights(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    fd.save(TENSORS, tmp_path)
    with pytest.raises(fd.LoaderError, match="holds weights already"):
        fd.save(arrays({"other": (2,)}), tmp_path)
    with pytest.raises(fd.LoaderError, match="notes.txt: Not a directory"):
        fd.save(TENSORS, tmp_path / "notes.txt")
    assert_same(read_back(tmp_path), TENSORS)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "tensors",
    [{"__metadata__": np.ones(1)}, {"w": np.ones(1, "c16")}, {"w": np.ones(1, ">f4")}, {"\ud800": np.ones(1)}],
)
def test_what_safetensors_cannot_hold_is_refused(tmp_path, tensors):
    with pytest.raises(fd.LoaderError, match="safetensors cannot hold"):
        fd.save(tensors, tmp_path / "model")
    assert os.listdir(tmp_path) == []
