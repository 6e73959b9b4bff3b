"""Order, memory, progress, and how a load ends."""

import errno
import fcntl
import gc
import itertools
import os
import re
import signal
import threading
import time
import types

import numpy as np
import pytest
from checkpoints import (
    BF16,
    arrays,
    assert_same,
    loaded,
    nbytes,
    run_python,
    streamed,
    values,
    watch_reads,
    write,
    write_file,
)

import fd_loader as fd
from fd_loader.host.libc import PAGE
from fd_loader.host.memory import Allocator
from fd_loader.storage import file_reader as reader
from fd_loader.tensor.lazy import compute, concat

pytestmark = pytest.mark.usefixtures("no_leaks")

SIZE = 256 << 10
NAMES = [f"layers.{layer}.parts.{part}.w" for layer in (1, 2, 10, 11) for part in (0, 1, 2, 9, 10, 100)]
TENSORS = arrays(dict.fromkeys(NAMES, (SIZE // 4,)))


@pytest.fixture
def planned(tmp_path):
    return fd.open_checkpoint(write(tmp_path, dict(sorted(TENSORS.items())), shards=5))


def slowly(tensors, **options):
    """A stream that cannot read far ahead."""
    return fd.stream(tensors, framework="numpy", progress=False, memory_limit=4 * SIZE, **options)


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize("memory_limit", [1, 3 * SIZE, None])
def test_the_order_is_natural_and_each_byte_is_read_once(planned, threads, memory_limit):
    tensors, count = streamed(planned, threads=threads, memory_limit=memory_limit)
    assert list(tensors) == NAMES
    assert_same(tensors, TENSORS)
    assert count == nbytes(TENSORS)


def test_a_slow_consumer_holds_the_readers_back(planned):
    reads, ahead = [], []
    for taken, _ in enumerate(slowly(planned, observer=lambda _, __, data: reads.append(len(data)))):
        time.sleep(0.005)
        ahead.append(sum(reads) - taken * SIZE)
    assert SIZE < max(ahead) <= 4 * SIZE


def test_scalars_empty_tensors_and_one_above_the_limit(tmp_path):
    tensors = arrays({"scalar": (), "empty": (0, 4), "large": (3, 1 << 20), "z": (0,)})
    assert_same(streamed(fd.plan(write(tmp_path, tensors)), memory_limit=1 << 20)[0], tensors)
    assert streamed({}) == ({}, 0)


def test_tensors_are_the_callers_own(planned):
    kept = {name: array[5:] for number, (name, array) in enumerate(slowly(planned)) if number % 3 == 0}
    assert_same(kept, {name: TENSORS[name][5:] for name in NAMES[::3]})
    for array in kept.values():
        assert (array.ctypes.data - 5 * 4) % 64 == 0
        array[...] = 0
    assert_same(loaded(planned), TENSORS)


@pytest.mark.parametrize("ending", ["close", "drop", "raise", "never start"])
def test_a_consumer_that_stops_early_leaves_nothing_behind(planned, ending, no_leaks):
    pairs = slowly(planned)
    if ending != "never start":
        next(pairs)
    if ending == "close":
        pairs.close()
    elif ending == "raise":
        with pytest.raises(KeyError):
            pairs.throw(KeyError())
    else:
        del pairs
    no_leaks()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_stream_may_be_collected_on_one_of_its_own_threads(planned):
    dropped, workers = threading.Event(), []

    def collect(filler, out):
        dropped.wait(10)
        gc.collect()

    (last,) = compute(collect, [], [((SIZE,), np.dtype("u1"))])
    gc.disable()
    try:
        cycle = [slowly({"a": planned[NAMES[0]], "b": last, "c": planned[NAMES[1]]}, threads=1)]
        cycle.append(cycle)
        next(cycle[0])
        workers += [thread for thread in threading.enumerate() if thread.name == "fd_loader"]
        del cycle
        dropped.set()
        for thread in workers:
            thread.join(10)
    finally:
        gc.enable()


@pytest.mark.parametrize("consume", [loaded, streamed])
def test_ctrl_c(planned, consume):
    def interrupt(filler, out):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (trigger,) = compute(interrupt, [], [((SIZE,), np.dtype("u1"))])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            consume({**planned, "layers.10.trigger": trigger})
            time.sleep(10)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_failed_read_is_reported_once(planned, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    pairs = slowly(planned, threads=4)
    next(pairs)
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(fd.LoaderError, match=r"cannot read .*safetensors at byte \d+: Input/output error"):
        list(pairs)
    assert list(pairs) == []


def cut_short(path):
    os.truncate(path, SIZE)


def replace(path):
    write_file(path.with_name("new"), {name: array + 1 for name, array in TENSORS.items()}).replace(path)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"more")
    os.utime(path, (0, 0))  # file times are coarser than this test is quick


@pytest.mark.parametrize("change", [cut_short, replace, overwrite, os.unlink])
@pytest.mark.parametrize("taken", [0, 1], ids=["before the load", "during it"])
def test_a_file_that_changes_is_refused(tmp_path, change, taken):
    pairs = slowly(fd.open_checkpoint(write(tmp_path, TENSORS)))
    for _ in range(taken):
        next(pairs)
    change(tmp_path / "model.safetensors")
    with pytest.raises(fd.LoaderError, match="model.safetensors"):
        list(pairs)


@pytest.mark.parametrize("change", [cut_short, replace, overwrite, os.unlink])
def test_one_tensor_of_a_changed_file_is_refused(tmp_path, change):
    tensor = fd.open_checkpoint(write(tmp_path, TENSORS))[NAMES[-1]]
    assert np.array_equal(tensor.numpy(), TENSORS[NAMES[-1]])
    change(tmp_path / "model.safetensors")
    with pytest.raises(fd.LoaderError, match="model.safetensors.*(changed or replaced|No such file)"):
        tensor.numpy()


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("size", [100, 100_000, 300_000])
def test_neighbours_share_a_request(tmp_path, monkeypatch, size, cached):
    tensors = arrays(dict.fromkeys("abc", (size // 2,)), BF16)
    checkpoint, reads = fd.open_checkpoint(write(tmp_path, tensors)), watch_reads(monkeypatch)
    monkeypatch.setattr(reader._Handle, "is_cached", lambda *place: cached)
    monkeypatch.setattr(reader.FileReader, "_read_while_direct", lambda *place: 0)
    assert_same(loaded(checkpoint), tensors)
    assert [read.size for read in reads] == [3 * size]


def test_more_neighbours_than_one_request_can_scatter_to(tmp_path):
    data = values("w", 3000, 4)
    stored = fd.open_checkpoint(write(tmp_path, {"w": data}))["w"]
    backwards = concat([stored.narrow(0, row, row + 1) for row in reversed(range(len(data)))])
    assert_same(loaded({"w": backwards}), {"w": data[::-1]})


@pytest.mark.parametrize("options", [{"threads": 0}, {"memory_limit": -1}, {"threads": "2"}, {"framework": "torch"}])
def test_bad_options_are_refused_at_the_call(planned, options):
    with pytest.raises(fd.LoaderError, match=next(iter(options))):
        fd.stream(planned, **{"framework": "numpy", **options})


@pytest.mark.parametrize(("local_rank", "progress", "shown"), [("0", None, 1), ("1", None, 0), ("1", True, 1)])
def test_one_rank_of_a_node_shows_a_bar_in_bytes(planned, capsys, monkeypatch, local_rank, progress, shown):
    monkeypatch.setenv("PADDLE_LOCAL_RANK", local_rank)
    threads = threading.active_count()
    list(fd.stream(planned, framework="numpy", progress=progress))
    out, err = capsys.readouterr()
    assert bool(re.search(r"Loading: 100%.* 6.29M/6.29M .*B/s", err)) == shown
    assert (out, bool(err), threading.active_count()) == ("", shown, threads)


def test_progress_can_go_to_a_function(planned, tmp_path):
    counts = []
    fd.load(planned, framework="numpy", progress=counts.append)
    list(fd.stream(planned, framework="numpy", progress=counts.append))
    fd.save(planned, tmp_path / "saved", progress=counts.append)
    assert sum(counts) == 3 * nbytes(TENSORS)


@pytest.fixture
def direct_reads(monkeypatch, tmp_path):
    """Makes every file look cold and its disk fast. Lists, for each direct read, whether it succeeded."""
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    outcomes, read_direct = [], reader.FileReader._read_direct

    def recorded(*arguments):
        outcomes.append(read_direct(*arguments))
        return outcomes[-1]

    monkeypatch.setattr(reader, "reads_at_once", lambda *place: False)
    monkeypatch.setattr(reader.Speedometer, "_account", lambda *read: None)
    monkeypatch.setattr(reader.FileReader, "_read_direct", recorded)
    return outcomes


@pytest.mark.parametrize("pages", [Allocator().pages, lambda size: np.empty(size, np.uint8)], ids=["ours", "foreign"])
def test_direct_reads_at_any_offset_and_alignment(tmp_path, direct_reads, monkeypatch, pages):
    monkeypatch.setattr(reader, "_BOUNCE", SIZE // 2)
    data = values("bytes", 2 * SIZE + 13, dtype=np.uint8)
    stored = fd.open_checkpoint(write(tmp_path, {"w": data}))["w"]
    on_a_page = -stored.offset % PAGE
    memory = pages(3 * SIZE)
    for start in (0, on_a_page, on_a_page + 1, on_a_page + PAGE - 1):
        for stop in (start + SIZE, start + SIZE + 1, start + SIZE + PAGE - 1, len(data)):
            for shift in (0, 1, 64, PAGE - 1):
                memory[:] = 255
                out = memory[PAGE + shift :][: stop - start]
                fd.load_into({"w": out}, {"w": stored.narrow(0, start, stop)}, progress=False)
                assert np.array_equal(out, data[start:stop])
                assert np.count_nonzero(memory != 255) == len(out)
    assert len(direct_reads) >= 64 and all(direct_reads)


def test_a_read_goes_on_through_the_page_cache_once_storage_is_found_slow(tmp_path, direct_reads, monkeypatch):
    data = values("bytes", 8 * SIZE + 13, dtype=np.uint8)
    monkeypatch.setattr(reader.Speedometer, "_account", lambda self, started, size: setattr(self, "fast", not size))
    fd.load_into({"w": (out := np.empty_like(data))}, fd.plan(write(tmp_path, {"w": data})), threads=1, progress=False)
    assert np.array_equal(out, data) and direct_reads == [True]


def test_refused_direct_reads_go_through_the_page_cache(planned, direct_reads, monkeypatch):
    preadv = os.preadv

    def buffered_only(descriptor, buffers, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", buffered_only)
    assert_same(loaded(planned), TENSORS)
    assert False in direct_reads


def test_numpy_loads_in_a_bare_process(tmp_path):
    """With no Paddle, few descriptors, a fork after a load, and a stream that is open at exit."""
    script = """
import os, resource, sys
import fd_loader as fd

resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))
plan = fd.plan(sys.argv[1])
before = fd.load(plan, framework="numpy")
total = sum(array.sum() for array in before.values())
if not (child := os.fork()):
    same = all((array == before[name]).all() for name, array in fd.stream(plan, framework="numpy"))
    for array in before.values():
        array[...] = 0
    before.clear()
    os._exit(not same)
assert os.waitpid(child, 0)[1] == 0
assert total == sum(array.sum() for array in before.values())
unfinished = fd.stream(plan, framework="numpy", memory_limit=1)
next(unfinished)
print(sorted({"paddle", "numba", "torch"} & sys.modules.keys()))
"""
    assert run_python("-c", script, write(tmp_path, TENSORS, shards=24), timeout=60) == "[]\n"


@pytest.mark.parametrize("latency", [0, 0.001])
def test_where_the_kernel_cannot_say_what_is_cached_the_time_of_a_byte_does(planned, monkeypatch, latency):
    clock = itertools.count(0, latency)
    monkeypatch.setattr(reader, "reads_at_once", lambda *place: None)
    monkeypatch.setattr(reader, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    asked = []
    monkeypatch.setattr(reader.FileReader, "_read_direct", lambda *request: asked.append(request))
    assert_same(fd.load(planned, framework="numpy", progress=False), TENSORS)
    assert bool(asked) == bool(latency)
