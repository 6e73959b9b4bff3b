"""A second kind of storage, held in memory, serves whole loads. It also shows that no byte is requested twice."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pytest
from checkpoints import (
    BF16,
    ERNIE_MOE,
    assert_same,
    loaded,
    model,
    paddle_form,
    read_back,
    streamed,
    tp_share,
    values,
    watch_reads,
    write,
)
from late_driver import LateDriver
from recorded_runs import RUNS, placement

import fd_loader as fd
from fd_loader.loading.gpu.ring import upload
from fd_loader.pipeline import executor, pieces, shared_reads
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.shared_reads import bytes_read
from fd_loader.storage.blob import Blob, Reader
from fd_loader.storage.file_reader import FileReader
from fd_loader.tensor.lazy import View, concat, pad


class MemoryReader(Reader):
    def read_into(self, blob, offset, out):
        blob.requests.append((offset, offset + len(out)))
        out[:] = blob.data[offset : offset + len(out)]

    def confirm(self, blob):
        if blob.writes != blob.version:
            raise fd.LoaderError("the object was replaced")


@dataclass(eq=False)
class MemoryBlob(Blob):
    data: np.ndarray
    requests: list = field(default_factory=list)
    writes: int = 0

    request_size, gap_size, version = 64 << 10, 8 << 10, 0
    size = property(lambda self: len(self.data))
    new_reader = staticmethod(lambda allocator, routes: MemoryReader())


def in_memory(folder):
    """A checkpoint whose files have moved into memory, and those blobs."""
    checkpoint = fd.open_checkpoint(folder)
    blobs = {file: MemoryBlob(np.fromfile(file.path, np.uint8)) for file in {t.source for t in checkpoint.values()}}
    tensors = {name: View(blobs[t.source], t.offset, t.shape, t.dtype) for name, t in checkpoint.items()}
    return replace(checkpoint, ranks=[replace(checkpoint.ranks[0], tensors=tensors)]), list(blobs.values())


def requested_once(blobs):
    """The bytes that were requested since the last call."""
    total = 0
    for blob in blobs:
        ranges = sorted(blob.requests)
        assert [(a, b) for a, b in pairwise(ranges) if a[1] > b[0]] == []
        total += sum(stop - start for start, stop in ranges)
        blob.requests.clear()
    return total


def filled(tensors, folder):
    target = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    fd.load_into(target, tensors, progress=False)
    return target


def saved(tensors, folder):
    fd.save(tensors, folder, progress=False)
    return read_back(folder)


MOVES = {
    "stream": lambda t, _: dict(fd.stream(t, framework="numpy", progress=False)),
    "load": lambda t, _: loaded(t),
    "load_into": filled,
    "save": saved,
}
CONFIG = ERNIE_MOE | {
    "hidden_size": 256,
    "head_dim": 64,
    "intermediate_size": 1024,
    "moe_intermediate_size": 512,
    "dtype": "bfloat16",
}
WEIGHTS = {name: array.astype(BF16) for name, array in model(CONFIG).items()}
PADDLE_WEIGHTS = paddle_form({name: array.astype(BF16) for name, array in model(CONFIG, "ernie").items()})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch_config = CONFIG | {"torch_dtype": "bfloat16"}
    return {
        "torch": write(tmp_path_factory.mktemp("torch"), WEIGHTS, torch_config, shards=2),
        "paddle": write(tmp_path_factory.mktemp("paddle"), PADDLE_WEIGHTS, CONFIG, shards=2),
    }


@pytest.mark.parametrize("move", MOVES)
def test_a_rank_comes_from_memory_in_requests_of_its_kinds_size(folders, tmp_path, move):
    checkpoint, blobs = in_memory(folders["torch"])
    rank = MOVES[move](fd.plan(checkpoint, fd.Placement(tp_size=2, tp_rank=1)), tmp_path)
    assert_same(rank, tp_share(WEIGHTS, 2, 1))
    assert max(stop - start for blob in blobs for start, stop in blob.requests) == MemoryBlob.request_size


@pytest.mark.parametrize(("row", "requests"), [(4 << 10, 1), (16 << 10, 4)])
def test_the_kind_says_which_gaps_are_read_through(row, requests):
    data = values("w", 4, row, dtype=np.uint8)
    cut = View(blob := MemoryBlob(data.reshape(-1)), 0, data.shape, data.dtype).narrow(1, 8, 24)
    assert np.array_equal(cut.numpy(), data[:, 8:24]) and len(blob.requests) == requests


def test_a_new_version_ends_a_stream(folders):
    checkpoint, blobs = in_memory(folders["torch"])
    next(pairs := fd.stream(checkpoint, framework="numpy", progress=False, memory_limit=1 << 16))
    blobs[0].writes += 1
    with pytest.raises(fd.LoaderError, match="replaced"):
        list(pairs)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("form", ["torch", "paddle"])
@pytest.mark.parametrize("tp_size", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"unfuse": True},
        {"unfuse": True, "orientation": "torch", "dtype": "float32"},
        {"layout": "fastdeploy"},
        {"layout": "fastdeploy", "quantization": "wint4", "arch": 80},
    ],
    ids=str,
)
def test_no_byte_is_requested_twice(folders, tmp_path, move, form, tp_size, options):
    rank = fd.Placement(tp_size=tp_size, tp_rank=tp_size // 2)
    checkpoint, blobs = in_memory(folders[form])
    tensors = fd.plan(checkpoint, rank, **options)
    requested_once(blobs)
    actual = MOVES[move](tensors, tmp_path)
    assert 0.95 <= requested_once(blobs) / bytes_read(tensors.values()) <= 1
    assert_same(actual, {name: tensor.numpy() for name, tensor in fd.plan(folders[form], rank, **options).items()})


@pytest.mark.parametrize(("name", "run"), RUNS[::9])
def test_nor_in_any_family_that_fastdeploy_loads(recorded, name, run):
    checkpoint, blobs = in_memory(recorded(name))
    tensors = fd.plan(checkpoint, placement(run), layout="fastdeploy", quantization=run["quantization"], arch=80)
    requested_once(blobs)
    loaded(tensors)
    assert requested_once(blobs)


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("options", [{}, {"unfuse": True}, {"layout": "fastdeploy"}], ids=str)
def test_nor_from_a_file_whose_matrices_take_many_requests(tmp_path, monkeypatch, move, options):
    config = CONFIG | {"num_hidden_layers": 1, "moe_layer_start_index": 1, "intermediate_size": 20 << 10}
    stored = paddle_form({name: array.astype(BF16) for name, array in model(config, "ernie").items()})
    tensors = fd.plan(write(tmp_path / "in", stored, config), fd.Placement(tp_size=2, tp_rank=1), **options)
    log, read_into = MemoryBlob(None), FileReader.read_into

    def logged(self, file, offset, out):
        log.requests.append((offset, offset + len(out)))
        read_into(self, file, offset, out)

    monkeypatch.setattr(FileReader, "read_into", logged)
    monkeypatch.setattr(FileReader, "scatter", lambda *request: False)
    MOVES[move](tensors, tmp_path / "out")
    assert 0.95 <= requested_once([log]) / bytes_read(tensors.values()) <= 1


def test_a_stream_asks_this_kind_again_for_what_is_too_large_to_hold(monkeypatch):
    data = values("w", 64, 4096, dtype=np.uint8)
    stored = View(blob := MemoryBlob(data.reshape(-1)), 0, data.shape, data.dtype)
    for room, times in ((data.nbytes, 1), (data.nbytes - 1, 2)):
        monkeypatch.setattr(shared_reads, "_MOST_HELD", room)
        blob.requests.clear()
        assert_same(streamed({"a": stored, "b": stored.transpose()}, memory_limit=1)[0], {"a": data, "b": data.T})
        assert sum(stop - start for start, stop in blob.requests) == times * data.nbytes


def test_cuts_that_are_saved_to_different_shards_share_their_reads(tmp_path, monkeypatch):
    matrix = np.arange(1 << 18, dtype=np.float32).reshape(512, 512)
    stored = fd.open_checkpoint(write(tmp_path / "source", {"w": matrix}))["w"]
    reads = watch_reads(monkeypatch)
    fd.save({"a": stored.narrow(1, 0, 256), "b": stored.narrow(1, 256)}, tmp_path / "cut", shard_size=1, progress=False)
    assert sum(read.size for read in reads) == matrix.nbytes


@pytest.fixture
def little_room(monkeypatch):
    """Limits that are as far below these tests' matrices as the real ones are below a large model's."""
    monkeypatch.setattr(pieces, "PANEL", 2 << 20)
    monkeypatch.setattr(shared_reads, "_MOST_HELD", 4 << 20)


def uploaded(tensors, folder):
    device, driver = {name: np.zeros(t.shape, t.dtype) for name, t in tensors.items()}, LateDriver()
    with Filler() as filler:
        upload([(name, t, device[name].ctypes.data) for name, t in tensors.items()], driver, 7, filler, threads=1)
    return device


@pytest.mark.parametrize("move", [filled, uploaded])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_a_large_embedding_and_its_tied_head_are_read_once(tmp_path, monkeypatch, little_room, move, dtype):
    table = values("table", 9001, 640, dtype=BF16)
    stored = fd.open_checkpoint(write(tmp_path, {"table": table}))["table"]
    embedding, padded = pad(stored, 0, 9024), np.pad(table, [(0, 23), (0, 0)])
    reads = watch_reads(monkeypatch)
    monkeypatch.setattr(executor, "usable_cores", lambda: 1)
    actual = move({"embedding": embedding, "head": embedding.astype(dtype).transpose()}, tmp_path)
    assert_same(actual, {"embedding": padded, "head": padded.astype(dtype).T})
    assert sum(read.size for read in reads) == table.nbytes


def test_a_device_gets_large_transposed_matrices_from_one_reading(tmp_path, monkeypatch, little_room):
    arrays = {name: values(name, 2, 3001, 700, dtype=BF16) for name in ("gate", "up")}
    stored = fd.open_checkpoint(write(tmp_path, arrays))
    reads = watch_reads(monkeypatch)
    actual = uploaded({"fused": concat([stored["gate"], stored["up"]], 1).transpose()}, tmp_path)
    assert_same(actual, {"fused": np.concatenate([arrays["gate"], arrays["up"]], 1).swapaxes(1, 2)})
    assert sum(read.size for read in reads) == 2 * arrays["up"].nbytes


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("options", [{"unfuse": True}, {"layout": "fastdeploy", "quantization": "wint8", "arch": 80}])
def test_a_fused_matrix_that_is_too_large_to_hold_is_read_once(tmp_path, monkeypatch, request, move, options):
    config = CONFIG | {"num_hidden_layers": 1, "moe_layer_start_index": 1, "intermediate_size": 6 << 10}
    folder = write(tmp_path / "in", paddle_form({n: a.astype(BF16) for n, a in model(config, "ernie").items()}), config)
    expected = loaded(fd.plan(folder, **options))
    request.getfixturevalue("little_room")
    tensors = {
        name: tensor for name, tensor in fd.plan(folder, **options).items() if "gate_proj" in name or "up_" in name
    }
    reads = watch_reads(monkeypatch)
    assert_same(MOVES[move](tensors, tmp_path / "out"), {name: expected[name] for name in tensors})
    assert sum(read.size for read in reads if read.path.parent == folder) == 256 * (12 << 10) * 2


def test_zeros_from_a_failed_download_show_in_rows_that_are_read_alone(tmp_path, little_room):
    folder = write(tmp_path, {"fused": values("fused", 2000, 2000, dtype=BF16)})
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(1 << 20))
    stored = fd.open_checkpoint(folder)["fused"]
    with pytest.raises(fd.LoaderError, match="unfinished download"):
        loaded({"gate": stored.narrow(1, 0, 1000), "up": stored.narrow(1, 1000)})
