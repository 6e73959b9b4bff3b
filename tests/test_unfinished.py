"""A download that stopped in a preallocated file is refused, and zeros that are meant still load."""

import os
import re

import gguf_models
import numpy as np
import pytest
from checkpoints import LLAMA, assert_same, loaded, model, write, write_file

import fd_loader as fd

PAGE = 4096
CONFIG = LLAMA | {"hidden_size": 256, "intermediate_size": 192}
TENSORS = model(CONFIG)
UP, DOWN = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "down"))


def saved(folder, form, tensors):
    path = folder / f"model.{form}"
    if form == "ours":
        fd.save(tensors, folder, progress=False)
        return folder / "model.safetensors"
    if form == "gguf":
        gguf_models.write(path, "other", {name: (array, None) for name, array in tensors.items()})
    elif form == "bin":
        import torch

        state = {name: torch.tensor(array) for name, array in tensors.items()}
        torch.save(state, path, _use_new_zipfile_serialization=False)
    else:
        write_file(path, tensors)
    return path


def download(path, preallocation, missing):
    """Fetch the file anew, except for some bytes."""
    data = path.read_bytes()
    path.unlink()
    with path.open("wb") as file:
        if preallocation == "holes":
            file.truncate(len(data))
        elif preallocation == "reserved":
            os.posix_fallocate(file.fileno(), 0, len(data))
        else:
            file.write(bytes(len(data)))
        for start, stop in ((0, missing.start), (missing.stop, len(data))):
            file.seek(start)
            file.write(data[start:stop])


def make_sparse(path):
    """As `cp --sparse=always` does."""
    data = path.read_bytes()
    with path.open("wb") as file:
        file.truncate(len(data))
        for start in range(0, len(data), PAGE):
            if any(page := data[start : start + PAGE]):
                file.seek(start)
                file.write(page)


@pytest.mark.parametrize("preallocation", ["holes", "reserved", "zeros"])
@pytest.mark.parametrize("form", ["safetensors", "ours", "gguf", "pdparams", "bin"])
def test_wherever_it_stopped(tmp_path, form, preallocation):
    path = saved(tmp_path, form, TENSORS)
    size = path.stat().st_size
    for stop in (size * 9 // 10 + 1, size * 3 // 4 // PAGE * PAGE, size // 2, size // 10):
        download(path, preallocation, range(stop, size))
        with pytest.raises(fd.LoaderError, match=f"{path.name}.*download it again"):
            fd.open_checkpoint(path)


@pytest.mark.parametrize("form", ["safetensors", "gguf", "pdparams", "bin"])
def test_a_chunk_that_never_came(tmp_path, form):
    path = saved(tmp_path, form, {"w": np.tile(TENSORS[UP], (4, 1))})
    download(path, "holes", range(16 * PAGE, 32 * PAGE))
    with pytest.raises(fd.LoaderError, match="unfinished download: its bytes 6553. to 13107. are zeros, from w on"):
        fd.open_checkpoint(path)


@pytest.mark.parametrize("preallocation", ["reserved", "zeros"])
@pytest.mark.parametrize("read", [loaded, lambda tensors: [tensor.numpy() for tensor in tensors.values()]])
def test_a_gap_that_is_no_hole_is_refused_when_it_is_read(tmp_path, preallocation, read):
    """Once they are cached, as after `sha256sum`, reserved blocks no longer count as a hole."""
    path = saved(tmp_path, "safetensors", TENSORS)
    download(path, preallocation, range(64 * PAGE, 128 * PAGE))
    path.read_bytes()
    with pytest.raises(fd.LoaderError, match="unfinished download"):
        read(fd.open_checkpoint(path))


@pytest.mark.parametrize("preallocation", ["holes", "zeros"])
@pytest.mark.parametrize("held", ["layers.1.", "lm_head"])
def test_a_shard_of_which_only_the_header_came(tmp_path, preallocation, held):
    path = saved(tmp_path, "safetensors", {name: array for name, array in TENSORS.items() if held in name})
    download(path, preallocation, range(8 + int.from_bytes(path.read_bytes()[:8], "little"), path.stat().st_size))
    with pytest.raises(fd.LoaderError, match="unfinished download"):
        loaded(fd.open_checkpoint(path))


def test_a_stop_between_two_tensors(tmp_path):
    path = saved(tmp_path, "safetensors", TENSORS)
    download(path, "holes", range(fd.open_checkpoint(path)[UP].offset, path.stat().st_size))
    with pytest.raises(fd.LoaderError, match=f"unfinished download.*from {UP} on"):
        fd.open_checkpoint(path)


def test_a_header_alone_is_planned_and_not_read(tmp_path):
    path = write(tmp_path, TENSORS, CONFIG) / "model.safetensors"
    download(path, "holes", range(8 + int.from_bytes(path.read_bytes()[:8], "little"), path.stat().st_size))
    planned = fd.plan(tmp_path)
    for read in (lambda: loaded(planned), planned[UP].numpy):
        with pytest.raises(fd.LoaderError, match="unfinished download"):
            read()


def zeroed(array, *windows):
    array = array.copy()
    for window in windows:
        array[window] = 0
    return array


MEANT = {
    "a whole matrix": TENSORS | {UP: 0 * TENSORS[UP]},
    "a pruned MLP": {name: 0 * array if ".1.mlp." in name else array for name, array in TENSORS.items()},
    "norms centred on zero": {name: 0 * array if "norm" in name else array for name, array in TENSORS.items()},
    "a new block": {
        name: 0 * array if re.search("1.input_layernorm|1.mlp.down", name) else array
        for name, array in sorted(TENSORS.items())
    },
    "a bias before indices": {"a.bias": np.zeros(1 << 15, np.int32), "a.g_idx": np.arange(4096, dtype=np.int32) // 128},
    "the last tensors": {"a": TENSORS[UP], "b.weight": 0 * TENSORS[UP], "c.weight": 0 * TENSORS[UP]},
    "padded rows": {"w": zeroed(TENSORS[UP], np.s_[50:])},
    "padded rows and columns": {"w": zeroed(TENSORS[UP], np.s_[50:], np.s_[:, 200:])},
    "rows in the middle": {"w": zeroed(TENSORS[UP], np.s_[3:150])},
    "a padded vector": {"w": zeroed(TENSORS[UP].ravel(), np.s_[1001:])},
    "few values": {"w": zeroed(TENSORS[UP], np.s_[:90], np.s_[91:], np.s_[:, :7], np.s_[:, 8:])},
    "nothing else": {"w": 0 * TENSORS[UP]},
}


@pytest.mark.parametrize("form", ["safetensors", "ours", "gguf", "pdparams"])
@pytest.mark.parametrize("case", MEANT)
def test_zeros_that_are_meant(tmp_path, form, case):
    path = saved(tmp_path, form, MEANT[case])
    assert_same(loaded(fd.open_checkpoint(path)), MEANT[case])
    make_sparse(path)
    assert_same(loaded(fd.open_checkpoint(path)), MEANT[case])
