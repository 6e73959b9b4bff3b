"""Machines that are short of something: descriptors, threads, memory, disk, a writable install, a patient user."""

import errno
import gc
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from checkpoints import LLAMA, QWEN_MOE, arrays, assert_same, loaded, model, read_back, run_python, write, write_file

import fd_loader as fd
from fd_loader.cli import main
from fd_loader.storage import file_reader
from fd_loader.tensor.lazy import broadcast, from_array

pytestmark = pytest.mark.usefixtures("no_leaks")

TENSORS = arrays({f"layers.{n}.w": (700, 1001) for n in range(4)})


def failure(code):
    return OSError(code, os.strerror(code))


def test_a_hundred_shards_with_forty_descriptors(tmp_path):
    tensors = arrays({f"layers.{n}.w": (200, 200) for n in range(100)})
    script = """
import resource, sys, fd_loader as fd
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
stored = fd.open_checkpoint(sys.argv[1])
assert len(dict(fd.stream(stored, framework="numpy", memory_limit=1 << 20))) == 100
fd.save(stored, sys.argv[2], shard_size=1)
"""
    run_python("-c", script, write(tmp_path / "in", tensors, shards=100), tmp_path / "out")
    assert_same(read_back(tmp_path / "out"), tensors)


def test_a_file_system_without_direct_io_or_folder_flushes(tmp_path, monkeypatch):
    real_open, real_fsync, refused = os.open, os.fsync, set()

    def buffered_only(path, flags, *arguments, **options):
        if flags & os.O_DIRECT:
            refused.add(flags & os.O_ACCMODE)
            raise failure(errno.EINVAL)
        return real_open(path, flags, *arguments, **options)

    def files_only(descriptor):
        if os.path.isdir(descriptor):
            raise failure(errno.EINVAL)
        real_fsync(descriptor)

    monkeypatch.setattr(os, "open", buffered_only)
    monkeypatch.setattr(os, "fsync", files_only)
    monkeypatch.setattr(file_reader, "reads_at_once", lambda *place: False)
    fd.save(TENSORS, tmp_path / "model")
    assert_same(loaded(fd.open_checkpoint(tmp_path / "model")), TENSORS)
    assert refused == {os.O_RDONLY, os.O_WRONLY}


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_disk_that_fills_after_the_first_shard(tmp_path, monkeypatch, call):
    real = getattr(os, call)

    def until_full(*arguments):
        if any(tmp_path.rglob("model-00002-*")):
            raise failure(errno.ENOSPC)
        return real(*arguments)

    monkeypatch.setattr(os, call, until_full)
    with pytest.raises(fd.LoaderError, match="cannot write .*model-00002.*No space left"):
        fd.save(TENSORS, tmp_path / "model", shard_size=1)
    assert os.listdir(tmp_path) == []


def test_a_disk_that_is_too_small_is_refused_at_once(tmp_path):
    with pytest.raises(fd.LoaderError, match="needs .* GB, and its disk has"):
        fd.save({"w": broadcast(from_array(np.ones(())), (1 << 56,))}, tmp_path / "model")
    assert os.listdir(tmp_path) == []


def test_more_than_memory_holds():
    with pytest.raises(MemoryError, match=f"cannot allocate {1 << 59} bytes"):
        loaded({"w": broadcast(from_array(np.ones(())), (1 << 56,))})


def test_no_more_threads(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    stored = fd.open_checkpoint(write(tmp_path, TENSORS))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(4))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_same(loaded(stored), TENSORS)


def test_an_interrupt_while_files_close_is_not_lost(tmp_path, monkeypatch):
    close = os.close

    def interrupted(descriptor):
        close(descriptor)
        monkeypatch.setattr(os, "close", close)
        raise KeyboardInterrupt

    stored = fd.open_checkpoint(write(tmp_path, TENSORS))
    monkeypatch.setattr(os, "close", interrupted)
    with pytest.raises(KeyboardInterrupt):
        loaded(stored)


@pytest.fixture
def slow_headers(monkeypatch):
    """Each header takes a while, with its file open. Gives the thread that read each."""
    readers = []

    def wait(*arguments):
        readers.append(threading.current_thread())
        time.sleep(0.02)

    monkeypatch.setattr(os, "posix_fadvise", wait)
    yield readers
    assert not any(thread.is_alive() for thread in set(readers) - {threading.current_thread()})


SHARDED = arrays({f"layers.{n}.w": (2, 3) for n in range(40)})


@pytest.mark.parametrize("suffix", [".safetensors", ".pdparams", ".bin"])
def test_slow_headers_are_read_side_by_side(tmp_path, slow_headers, suffix):
    for name, array in SHARDED.items():
        if suffix == ".bin":
            torch = pytest.importorskip("torch")
            torch.save({name: torch.tensor(array)}, tmp_path / f"{name}{suffix}")
        else:
            write_file(tmp_path / f"{name}{suffix}", {name: array})
    stored = fd.open_checkpoint(tmp_path)
    marks = 2 * (suffix == ".safetensors")  # the first and the last file are asked for a mark of a rank
    assert len(slow_headers) == len(SHARDED) + marks and len(set(slow_headers)) > 2
    assert list(stored) == list(SHARDED)
    assert_same(loaded(stored), SHARDED)


def test_slow_headers_report_the_first_damaged_file(tmp_path, slow_headers):
    for shard in sorted(write(tmp_path, SHARDED, shards=40).glob("*.safetensors"))[9:]:
        shard.write_bytes(b"")
    with pytest.raises(fd.LoaderError, match="model-00010-of"):
        fd.open_checkpoint(tmp_path)


def test_slow_headers_with_few_descriptors(tmp_path, slow_headers):
    write(tmp_path, SHARDED, shards=40)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 8, limits[1]))
    try:
        assert list(fd.open_checkpoint(tmp_path)) == list(SHARDED)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("allowed", [0, 2])
def test_slow_headers_with_few_threads(tmp_path, monkeypatch, slow_headers, allowed):
    start, most = threading.Thread.start, threading.active_count() + allowed

    def rationed(thread):
        if threading.active_count() >= most:
            raise RuntimeError("can't start new thread")
        start(thread)

    write(tmp_path, SHARDED, shards=40)
    monkeypatch.setattr(threading.Thread, "start", rationed)
    assert_same(loaded(fd.open_checkpoint(tmp_path)), SHARDED)


CAST = """
import errno, os, tempfile, numpy as np, fd_loader as fd
def refuse(*arguments, **options):
    raise OSError(errno.EROFS, "cannot write")
{hardship}
matrix = np.resize(np.arange(1 << 16, dtype="f4") / 64, (4096, 2304))
assert np.array_equal(fd.Weights(dict(w=matrix), dtype="float16").tensor("w").numpy(), matrix.astype("f2"))
"""


@pytest.mark.parametrize("hardship", ["tempfile.TemporaryFile = refuse", "os.replace = refuse"], ids=["locked", "full"])
def test_kernels_run_where_they_cannot_be_kept(tmp_path, monkeypatch, hardship):
    """Permissions do not bind root, so the calls fail instead: Numba's probe of each place, or its last step."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    run_python("-c", CAST.format(hardship=hardship))
    assert not any(tmp_path.rglob("*.nbi"))


def test_damaged_kernels_are_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    run_python("-c", CAST.format(hardship=""))
    (index,) = tmp_path.rglob("*.nbi")
    whole = index.stat().st_size
    index.write_bytes(b"")
    run_python("-c", CAST.format(hardship=""))
    assert index.stat().st_size == whole


def test_two_hundred_loads_leak_nothing(tmp_path):
    write(tmp_path, model(QWEN_MOE | {"num_hidden_layers": 1, "vocab_size": 30000}), shards=3)

    def in_use(loads):
        for number in range(loads):
            tensors = fd.plan(tmp_path, fd.Placement(ep_size=2, ep_rank=number % 2))
            loaded(tensors)
            next(fd.stream(tensors, framework="numpy", progress=False))
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return np.array([len(os.listdir("/proc/self/fd")), threading.active_count(), len(gc.get_objects()), resident])

    before = in_use(10)
    descriptors, threads, objects, resident = in_use(200) - before
    assert descriptors <= 0 and threads <= 0 and objects < 200 and resident < 32 << 20


@pytest.mark.parametrize(
    ("command", "status"),
    [("inspect {0}", 0), ("inspect {0} -tp 2", 1), ("shard {0} {0}/out", 0), ("convert {0} {0}/out", 0)],
)
def test_control_characters_never_reach_the_terminal(tmp_path, capsys, command, status):
    name = "a\x1b[2J\r\x07\x9b\u202e"
    folder = write(tmp_path / name, model(LLAMA) | arrays({name: (2, 2)}), LLAMA, shards=2)
    write_file(folder / f"{name}.pdparams", {})
    assert main([word.format(folder) for word in command.split()]) == status
    out, err = capsys.readouterr()
    messages = [line for line in err.split("\n") if line.startswith("fd-loader")]
    assert messages and all(line.isprintable() for line in [*out.split("\n"), *messages])


def test_a_locale_without_the_paths_letters(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"\u6a21" in run_python("-m", "fd_loader", "inspect", write(tmp_path / "模型", model(LLAMA), LLAMA))


@pytest.mark.parametrize("source", ["~no-such-user/model", "", None, {}])
def test_what_names_no_checkpoint(source):
    with pytest.raises(fd.LoaderError, match="does not exist|is named by a folder"):
        fd.plan(source)


@pytest.mark.parametrize(("command", "number"), [("convert", signal.SIGTERM), ("shard", signal.SIGHUP)])
def test_a_command_that_is_killed_leaves_nothing_behind(tmp_path, command, number):
    script = f"""
import os, signal, sys
from fd_loader.cli import main
signal.signal({number:d}, signal.SIG_DFL)
os.fsync = lambda descriptor: signal.raise_signal({number:d})
main(sys.argv[1:])
"""
    source = write(tmp_path / "in", model(LLAMA), LLAMA)
    result = subprocess.run([sys.executable, "-c", script, command, source, tmp_path / "out"], timeout=60)
    assert (result.returncode, os.listdir(tmp_path)) == (128 + number, ["in"])
