"""The ring of pinned memory, against a driver that delays every copy for as long as it may."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from late_driver import LateDriver, differing, saved
from safetensors.numpy import save_file

import fd_loader as fd
from fd_loader.loading.gpu.driver import CudaError
from fd_loader.loading.gpu.ring import upload
from fd_loader.pipeline.filler import Filler

READ_AHEAD = 64 << 10


def uploaded(tensors, driver, observer=None, **options):
    device = {name: np.zeros(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    transfers = [(name, tensor, device[name].ctypes.data) for name, tensor in tensors.items()]
    threads = threading.active_count()
    try:
        with Filler(observer) as filler:
            upload(transfers, driver, driver.stream, filler, **{"read_ahead": READ_AHEAD, **options})
    finally:
        assert driver.is_clean
        assert threading.active_count() <= threads
    return device


@pytest.mark.parametrize("seed", range(12))
def test_every_byte_arrives_through_a_ring_that_wraps_many_times(tmp_path, seed):
    rng = np.random.default_rng(seed)
    sizes = [int(2 ** rng.uniform(0, rng.choice([7, 14, 18]))) for _ in range(400)]
    tensors, arrays = saved(tmp_path, [*sizes, 0, ()], seed)
    driver, counted = LateDriver(), []
    assert not differing(uploaded(tensors, driver, threads=[1, 2, 8][seed % 3], advance=counted.append), arrays)
    assert sum(counted) == sum(sizes) + 1 > 5 * len(driver.ring)
    assert len(driver.ring) < 3 * READ_AHEAD


def test_the_stand_in_shows_a_buffer_that_is_reused_too_early(tmp_path):
    class Hasty(LateDriver):
        def wait(self, event):
            pass

    tensors, arrays = saved(tmp_path, [1 << 20])
    assert differing(uploaded(tensors, Hasty()), arrays)


def test_cut_cast_and_transposed_tensors_larger_than_the_read_ahead(tmp_path):
    matrix = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    save_file({"m": matrix}, tmp_path / "model.safetensors")
    lazy = fd.open_checkpoint(tmp_path)["m"]
    tensors, expected = {}, {}
    for n in range(0, 200, 25):
        tensors |= {f"turned{n}": lazy.narrow(0, n, 300).transpose(), f"cast{n}": lazy.astype(np.dtype("f2"))}
        expected |= {f"turned{n}": matrix[n:].T, f"cast{n}": matrix.astype("f2")}
        tensors[f"cut{n}"], expected[f"cut{n}"] = lazy.narrow(1, n, 333), matrix[:, n:333]
    assert not differing(uploaded(tensors, LateDriver()), expected)


def test_reads_land_in_pinned_memory_while_copies_are_pending(tmp_path):
    tensors, _ = saved(tmp_path, [4 << 20])
    driver, reads = LateDriver(), []

    def observer(file, offset, data):
        reads.append((data.ctypes.data in driver.ring, len(driver.queue)))

    uploaded(tensors, driver, observer, read_ahead=512 << 10)
    assert all(pinned for pinned, _ in reads) and any(pending for _, pending in reads)


def test_small_tensors_share_a_buffer_and_an_event(tmp_path):
    tensors, _ = saved(tmp_path, [64] * 100)
    uploaded(tensors, driver := LateDriver())
    assert (driver.calls["record"], len(driver.ring)) == (1, 6400)


@pytest.mark.parametrize(
    ("call", "number", "complaint"),
    [
        ("current", 1, "t0: broken"),
        ("pinned", 1, 't0: pinning .* bytes: broken; .*upload="paddle"'),
        ("event", 2, "t1: broken"),
        ("copy", 6, "t5: broken"),
        ("record", 6, "t5: broken"),
        ("wait", 6, "t5: broken"),
        ("wait", 20, "t19: broken"),
    ],
)
def test_a_cuda_error_names_its_tensor_and_leaves_nothing_behind(tmp_path, call, number, complaint):
    tensors, _ = saved(tmp_path, [READ_AHEAD // 4] * 20)
    driver = LateDriver(faults={(call, number): CudaError("broken"), ("drain", 1): CudaError("still broken")})
    with pytest.raises(fd.LoaderError, match=f"^cannot upload {complaint}"):
        uploaded(tensors, driver)


@pytest.mark.parametrize("size", [100, READ_AHEAD // 4])
def test_a_failed_read_names_its_tensor(tmp_path, monkeypatch, size):
    tensors, _ = saved(tmp_path, [size] * 40)
    preadv = os.preadv

    def bad_sector(descriptor, buffers, offset):
        if offset <= tensors["t25"].offset + 50 < offset + sum(buffer.nbytes for buffer in buffers):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", bad_sector)
    with pytest.raises(fd.LoaderError, match="^cannot upload t25: .*Input/output error"):
        uploaded(tensors, LateDriver())


@pytest.mark.parametrize("during", ["copy", "wait", "read"])
def test_an_interrupt_drains_the_copies_and_stays_an_interrupt(tmp_path, during):
    tensors, _ = saved(tmp_path, [1 << 20])

    def observer(file, offset, data):
        if during == "read" and offset == tensors["t0"].offset + 4 * READ_AHEAD:
            threading.Event().wait(0.2)  # until the caller waits for this read
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Event().wait(0.2)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="uploading t0"):
            uploaded(tensors, LateDriver(faults={(during, 9): KeyboardInterrupt()}), observer)
    finally:
        signal.signal(signal.SIGINT, previous)


THROUGH_BINDINGS = """
import ctypes, sys, numpy as np, pytest
from fd_loader import LoaderError, open_checkpoint, save
from fd_loader.pipeline import pieces
from fd_loader.loading.gpu.driver import CudaDriver
from fd_loader.loading.gpu.ring import upload
from fd_loader.pipeline.filler import Filler
from fd_loader.tensor.lazy import from_array

pieces.PANEL = 1 << 18
source, device = np.arange(100_000).reshape(500, 200), np.zeros((200, 500), int)
plain = np.zeros_like(source)
save({"t": source}, sys.argv[1], progress=False)
stored = open_checkpoint(sys.argv[1])["t"]
def send(stream):
    jobs = [("w", from_array(source), plain.ctypes.data), ("t", stored.transpose(), device.ctypes.data)]
    upload(jobs, CudaDriver(0), stream, Filler(), read_ahead=1 << 16)

send(0x7F00_0000_0010)
assert (plain == source).all() and (device == source.T).all()
with pytest.raises(LoaderError, match="w: cuMemcpyHtoDAsync failed with CUDA_ERROR_INVALID_HANDLE"):
    send(0)
with pytest.raises(LoaderError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
    CudaDriver(1)
assert ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "held").value == 0
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler to build the stand-in for libcuda")
def test_the_real_bindings_accept_every_call(tmp_path):
    source = Path(__file__).with_name("libcuda_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    search = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    subprocess.run(
        [sys.executable, "-c", THROUGH_BINDINGS, tmp_path / "saved"],
        env={**os.environ, "LD_LIBRARY_PATH": search},
        check=True,
    )
