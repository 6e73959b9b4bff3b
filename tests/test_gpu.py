"""The upload on a real GPU, with torch's tensors as destinations. `make gpu` runs these."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import fd_loader as fd
from fd_loader.loading.gpu.driver import CudaDriver
from fd_loader.loading.gpu.ring import READ_AHEAD, upload
from fd_loader.pipeline.filler import Filler

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture
def stored(tmp_path):
    """Several times the ring, in tensors of very different sizes, two of them transposed."""
    rng = np.random.default_rng(0)
    shapes = [(1,), (3, 5), *[(n, 1000) for n in range(1, 400, 7)], (20_000, 4099), (4000, 3001), (9001, 4099)]
    arrays = {f"t{n}": rng.integers(1, 1 << 31, shape, np.int32) for n, shape in enumerate(shapes)}
    save_file(arrays, tmp_path / "model.safetensors")
    tensors, turned = dict(fd.open_checkpoint(tmp_path)), list(arrays)[-2:]
    return tensors | {n: tensors[n].transpose() for n in turned}, arrays | {n: arrays[n].T for n in turned}


def destinations(tensors, device):
    return {name: torch.empty(tensor.shape, dtype=torch.int32, device=device) for name, tensor in tensors.items()}


def send(tensors, outs, stream, **options):
    transfers = [(name, tensor, outs[name].data_ptr()) for name, tensor in tensors.items()]
    with Filler() as filler:
        upload(transfers, CudaDriver(stream.device.index), stream.cuda_stream, filler, **options)


def assert_arrived(outs, arrays):
    assert [name for name, array in arrays.items() if not np.array_equal(outs[name].cpu().numpy(), array)] == []


@pytest.mark.parametrize("read_ahead", [1 << 20, READ_AHEAD])
@pytest.mark.parametrize("cold", [False, True])
def test_bytes_arrive_on_the_last_device_without_making_it_current(stored, tmp_path, read_ahead, cold):
    tensors, arrays = stored
    device, current = torch.cuda.device_count() - 1, torch.cuda.current_device()
    outs = destinations(tensors, device)
    if cold:
        with (tmp_path / "model.safetensors").open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    send(tensors, outs, torch.cuda.current_stream(device), read_ahead=read_ahead)
    assert torch.cuda.current_device() == current
    assert_arrived(outs, arrays)


def test_copies_wait_for_earlier_work_on_their_stream(stored):
    """The delay also leaves the readers time to overwrite a buffer, if they ever could."""
    tensors, arrays = stored
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        outs = destinations(tensors, "cuda")
        torch.cuda._sleep(2_000_000_000)
        for out in outs.values():
            out.zero_()
    send(tensors, outs, stream)
    assert stream.query()
    assert_arrived(outs, arrays)


def test_a_failed_read_leaves_the_device_idle_and_usable(stored, tmp_path):
    tensors, _ = stored
    outs, stream = destinations(tensors, "cuda"), torch.cuda.current_stream()
    path = tmp_path / "model.safetensors"
    with pytest.raises(fd.LoaderError, match=r"cannot upload t\d+"):
        send(tensors, outs, stream, advance=lambda count: os.truncate(path, 1 << 20))
    assert stream.query()
    assert torch.ones(4, device="cuda").sum().item() == 4


@pytest.mark.parametrize("how", ["ring", "paddle"])
def test_paddle_tensors(stored, how):
    paddle = pytest.importorskip("paddle")
    if not paddle.is_compiled_with_cuda():
        pytest.skip("this Paddle was built without CUDA")
    tensors, arrays = stored
    outs = fd.load(tensors, device="gpu:0", upload=how)
    assert all(out.place.is_gpu_place() for out in outs.values())
    assert_arrived(outs, arrays)
    for out in outs.values():
        out.zero_()
    fd.load_into(outs, tensors, upload=how)
    assert_arrived(outs, arrays)
