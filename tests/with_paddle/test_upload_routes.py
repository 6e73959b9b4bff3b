"""Which route Paddle's tensors take to a device."""

import sys

import numpy as np
import pytest
from late_driver import LateDriver, differing, saved

import fd_loader as fd
from fd_loader.runtime import filling, paddle_side


@pytest.fixture
def as_if_on_gpu(monkeypatch):
    """Paddle's CPU tensors pass for those of GPU 3. Gives the drivers that were made."""
    drivers = []

    def make_driver(device):
        assert device == 3
        drivers.append(LateDriver())
        return drivers[-1]

    monkeypatch.delenv("FD_LOADER_UPLOAD", raising=False)
    monkeypatch.setattr(paddle_side(), "host_memory", lambda tensor: None)
    monkeypatch.setattr(paddle_side(), "is_host", lambda place: False)
    monkeypatch.setattr(paddle_side(), "cuda_device", lambda tensor: 3)
    monkeypatch.setattr(paddle_side(), "cuda_stream", lambda device: 7)
    monkeypatch.setattr(filling, "CudaDriver", make_driver)
    return drivers


@pytest.mark.parametrize(
    ("keyword", "variable", "through_ring"),
    [(None, "", False), ("ring", "", True), (None, "ring", True), ("paddle", "ring", False)],
)
def test_the_ring_is_opt_in_for_load_and_load_into(
    tmp_path, monkeypatch, as_if_on_gpu, keyword, variable, through_ring
):
    import paddle

    monkeypatch.setenv("FD_LOADER_UPLOAD", variable)
    monkeypatch.setattr(filling, "_SLAB", 1000)
    tensors, arrays = saved(tmp_path, [(50, 70), 3])
    assert not differing(fd.load(tensors, device=paddle.CPUPlace(), upload=keyword), arrays)
    target = {"t0": paddle.zeros([50, 70], "uint8"), "t1": np.zeros(3, np.uint8)}
    fd.load_into(target, tensors, upload=keyword)
    assert not differing(target, arrays)
    assert [driver.calls["copy"] for driver in as_if_on_gpu] == ([2, 1] if through_ring else [])


def test_other_accelerators_use_paddles_copy(tmp_path, monkeypatch, as_if_on_gpu):
    import paddle

    monkeypatch.setattr(paddle_side(), "cuda_device", lambda tensor: None)
    tensors, arrays = saved(tmp_path, [100])
    assert not differing(fd.load(tensors, device=paddle.CPUPlace(), upload="ring"), arrays)
    assert not as_if_on_gpu


def test_running_out_of_device_memory_names_the_tensor(as_if_on_gpu):
    import paddle

    from fd_loader.tensor.lazy import broadcast, from_array

    huge = broadcast(from_array(np.zeros((), np.uint8)), (1 << 60,))
    with pytest.raises(fd.LoaderError, match="no memory left for huge"):
        fd.load({"huge": huge}, device=paddle.CPUPlace(), upload="ring")


def test_bad_choices_and_missing_bindings_are_refused_before_any_byte_moves(tmp_path, monkeypatch):
    import paddle

    tensors, _ = saved(tmp_path, [8, 8])
    target = {"t0": np.zeros(8, np.uint8), "t1": paddle.zeros([8], "uint8")}
    monkeypatch.setenv("FD_LOADER_UPLOAD", "1")
    with pytest.raises(fd.LoaderError, match='FD_LOADER_UPLOAD must be "paddle" or "ring"'):
        fd.load_into(target, tensors)
    monkeypatch.setattr(paddle_side(), "host_memory", lambda tensor: None)
    monkeypatch.setattr(paddle_side(), "cuda_device", lambda tensor: 0)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(fd.LoaderError, match="needs `cuda-bindings`"):
        fd.load_into(target, tensors, upload="ring")
    assert not target["t0"].any()
