"""Which route Paddle's tensors take to a device."""

import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import watch_reads
from late_driver import LateDriver, differing, saved

import fd_loader as fd
from fd_loader.loading import filling, paddle_side
from fd_loader.pipeline import pieces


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


@pytest.mark.parametrize("views", [True, False], ids=["slices are views", "slices are copies"])
def test_slabs_reach_a_tensor_that_is_not_on_the_current_device(tmp_path, monkeypatch, request, as_if_on_gpu, views):
    import paddle

    def on_another_device(value, place=None):
        """As Paddle's constructor does, unless it is told the place that the memory is at."""
        tensor = construct(value, paddle.CPUPlace())
        return tensor if place is not None else tensor.clone()

    tensors, arrays = saved(tmp_path, [(50, 70)])
    target, construct = {"t0": paddle.zeros([50, 70], "uint8")}, paddle.Tensor
    monkeypatch.setattr(filling, "_SLAB", 1000)
    monkeypatch.setattr(paddle.base.core.eager, "Tensor", on_another_device)
    request.addfinalizer(lambda: paddle.set_flags({"FLAGS_use_stride_kernel": True}))
    paddle.set_flags({"FLAGS_use_stride_kernel": views})
    fd.load_into(target, tensors)
    assert target["t0"].shape == [50, 70] and not differing(target, arrays)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("turned", [False, True])
def test_saving_from_a_device_downloads_each_byte_once(monkeypatch, as_if_on_gpu, dtype, turned):
    import paddle

    from fd_loader.plugin import live_parameters

    def numpy(tensor):
        fetched.append(tensor._holder_size())  # all that a GPU's `numpy()` copies
        return plain(tensor)

    fetched, plain = [], paddle.Tensor.numpy
    array = np.random.default_rng(0).integers(-8, 8, (256, 256)).astype(dtype)
    weight = paddle_side().from_numpy(array)
    model = SimpleNamespace(named_parameters=lambda: [("w", weight.T if turned else weight)], named_sublayers=list)
    monkeypatch.setattr(live_parameters, "_DOWNLOAD", array.nbytes // 8)
    monkeypatch.setattr(paddle.Tensor, "numpy", numpy)
    assert live_parameters.snapshot(model, None)["w"].numpy().tobytes() == (array.T if turned else array).tobytes()
    assert len(fetched) == 8 and sum(fetched) < 1.5 * array.nbytes


@pytest.mark.parametrize(
    ("dtype", "views"), [*product(["bfloat16", "float16", "float32", "int8"], [True, False]), ("float8_e4m3fn", True)]
)
def test_a_large_transposed_matrix_reaches_a_device_by_columns(
    tmp_path, monkeypatch, request, as_if_on_gpu, dtype, views
):
    import paddle

    array = np.random.default_rng(0).integers(-8, 8, (2, 301, 70)).astype(dtype)
    fd.save({"w": array}, tmp_path, progress=False)
    monkeypatch.setattr(filling, "_SLAB", 1000)
    monkeypatch.setattr(pieces, "PANEL", 8000)
    target, reads = paddle_side().from_numpy(found := np.zeros((2, 70, 301), dtype)), watch_reads(monkeypatch)
    target.stop_gradient = False
    request.addfinalizer(lambda: paddle.set_flags({"FLAGS_use_stride_kernel": True}))
    paddle.set_flags({"FLAGS_use_stride_kernel": views})
    fd.load_into({"w": target}, {"w": fd.open_checkpoint(tmp_path)["w"].transpose()}, upload="paddle")
    assert found.tobytes() == array.swapaxes(1, 2).tobytes()
    assert sum(read.size for read in reads) == array.nbytes
