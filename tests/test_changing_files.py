"""No byte of a file that changes under a load is handed out, and a change to its attributes alone does no harm."""

import os
import time

import numpy as np
import pytest
from checkpoints import QWEN_MOE, arrays, assert_same, loaded, model, write

import fd_loader as fd
from fd_loader.storage import changes

pytestmark = pytest.mark.usefixtures("no_leaks")

TENSORS = arrays({f"layers.{n}.w": (1 << 16,) for n in range(24)})


def rewrite(path):
    """A few values in the middle, and the times as they were."""
    before = path.stat()
    time.sleep(0.02)  # some kernels' file times move in ticks
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\1" * 64)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def chmod(path):
    path.chmod(path.stat().st_mode ^ 0o010)


def link(path):
    os.link(path, path.with_name(f".{time.time_ns()}"))


def rewrite_and_chmod(path):
    rewrite(path)
    chmod(path)


def replace(path):
    (copy := path.with_name(".copy")).write_bytes(path.read_bytes())
    os.utime(copy, ns=(0, path.stat().st_mtime_ns))
    rewrite(copy)
    copy.replace(path)


def begun(folder, shards):
    """A stream that has delivered one tensor, and its last file."""
    for number in range(shards):
        part = dict(list(TENSORS.items())[number * 24 // shards : (number + 1) * 24 // shards])
        path = (write(folder / "part", part) / "model.safetensors").rename(folder / f"{number}.safetensors")
    pairs = fd.stream(fd.open_checkpoint(folder), framework="numpy", progress=False, memory_limit=1 << 19)
    return dict([next(pairs)]), pairs, path


@pytest.mark.parametrize("change", [rewrite, rewrite_and_chmod, replace])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_stream_hands_out_no_new_byte(tmp_path, change, shards):
    taken, pairs, path = begun(tmp_path, shards)
    change(path)
    with pytest.raises(fd.LoaderError, match=f"{path.name} was changed or replaced"):
        while len(taken) < len(TENSORS):
            taken.update([next(pairs)])
    assert_same(taken, {name: TENSORS[name] for name in taken})


@pytest.mark.parametrize("change", [rewrite, rewrite_and_chmod])
def test_nor_when_the_system_has_no_watches_left(tmp_path, monkeypatch, change):
    monkeypatch.setattr(changes._libc, "inotify_init1", lambda flags: -1)
    taken, pairs, _ = begun(tmp_path / "untouched", 1)
    assert_same(taken | dict(pairs), TENSORS)
    test_a_stream_hands_out_no_new_byte(tmp_path, change, 1)


def test_a_write_through_a_mapping_that_stays_open(tmp_path):
    _, pairs, path = begun(tmp_path, 1)
    before, mapping = path.stat(), np.memmap(path, mode="r+")
    time.sleep(0.02)
    mapping[-10_000] ^= 1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(fd.LoaderError, match="changed or replaced"):
        list(pairs)
    mapping._mmap.close()


@pytest.mark.parametrize("change", [chmod, link])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_stream_outlives_new_attributes(tmp_path, change, shards):
    taken, pairs, path = begun(tmp_path, shards)
    change(path)
    taken.update(next(pairs) for _ in range(8))
    link(path)
    assert_same(taken | dict(pairs), TENSORS)


@pytest.mark.parametrize("change", [chmod, link])
def test_so_does_a_checkpoint_between_loads(tmp_path, change):
    checkpoint = fd.open_checkpoint(write(tmp_path, TENSORS))
    change(tmp_path / "model.safetensors")
    assert_same(loaded(checkpoint), TENSORS)
    assert_same({name: tensor.numpy() for name, tensor in checkpoint.items()}, TENSORS)


def test_a_mount_that_forgets_inode_numbers(tmp_path):
    checkpoint = fd.open_checkpoint(write(tmp_path, TENSORS))
    file = checkpoint["layers.0.w"].source
    times = {key: getattr(file.stat, key) for key in ("st_mtime_ns", "st_ctime_ns")}
    vars(file)["stat"] = os.stat_result((file.stat[0], file.stat[1] + 1, *file.stat[2:]), times)
    assert_same(loaded(checkpoint), TENSORS)
    vars(file)["tail"] = b"another image, with the same times"
    with pytest.raises(fd.LoaderError, match="changed or replaced"):
        loaded(checkpoint)


@pytest.mark.parametrize("change", [rewrite, rewrite_and_chmod, replace])
def test_a_load_and_a_save(tmp_path, change):
    for call in (
        lambda tensors, **options: fd.load(tensors, framework="numpy", **options),
        lambda tensors, **options: fd.save(tensors, tmp_path / "out", **options),
    ):
        checkpoint, pending = fd.open_checkpoint(write(tmp_path / "in", TENSORS)), [tmp_path / "in/model.safetensors"]
        with pytest.raises(fd.LoaderError, match="changed or replaced"):
            call(checkpoint, threads=1, progress=lambda count, pending=pending: pending and change(pending.pop()))
    assert os.listdir(tmp_path) == ["in"]


def test_an_expert_store(tmp_path):
    tensors = model(QWEN_MOE)
    with fd.ExpertStore(write(tmp_path, tensors, QWEN_MOE), 1 << 20, framework="numpy") as store:
        chmod(tmp_path / "model.safetensors")
        assert np.array_equal(store.get(0, 1)["up_proj.weight"], tensors["model.layers.0.mlp.experts.1.up_proj.weight"])
        rewrite_and_chmod(tmp_path / "model.safetensors")
        with pytest.raises(fd.LoaderError, match="changed or replaced"):
            store.get(0, 2)


def test_a_stream_with_the_default_limit_outlives_a_chmod(tmp_path):
    tensors = arrays({f"layers.{n}.w": (1 << 20,) for n in range(24)})
    taken = dict(
        [next(pairs := fd.stream(fd.open_checkpoint(write(tmp_path, tensors)), framework="numpy", progress=False))]
    )
    chmod(tmp_path / "model.safetensors")
    assert_same(taken | dict(pairs), tensors)
