"""Between NumPy arrays and Paddle tensors, without copies. The one module that needs Paddle to be installed."""

from __future__ import annotations

import math
import sys
from typing import Any

import ml_dtypes
import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.host.memory import Allocator, Array, at_address
from fd_loader.tensor.dtypes import DType

_NEWEST_PYTHON = (3, 13)  # that Paddle has a build for

try:
    import paddle as paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":  # it is there, and broken
        raise
    if sys.version_info[:2] > _NEWEST_PYTHON:
        _running, _newest = (f"{major}.{minor}" for major, minor in (sys.version_info[:2], _NEWEST_PYTHON))
        _cause = f"Paddle does not support Python {_running}: use Python {_newest} or earlier for Paddle tensors"
    else:
        _cause = "Paddle tensors need Paddle: install the extra `fd_loader[cpu]` or a GPU build"
    raise LoaderError(f'{_cause}, or ask for NumPy arrays (framework="numpy")') from error

Tensor = Any

_NATIVE = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
# Paddle takes these from NumPy only as the bits of another type. To it, every uint16 array is bfloat16.
_CARRIERS = {"bfloat16": "u2", "float8_e4m3fn": "u1", "float8_e5m2": "u1", "uint32": "i4", "uint64": "i8"}

_TO_PADDLE: dict[DType, tuple[DType, Any]] = {
    (dtype := np.dtype(getattr(ml_dtypes, name, name))): (np.dtype(_CARRIERS.get(name, dtype)), getattr(paddle, name))
    for name in (*_NATIVE, "complex64", "complex128", *_CARRIERS)
    if hasattr(paddle, name)
}
_TO_NUMPY: dict[Any, DType] = {theirs: ours for ours, (_, theirs) in _TO_PADDLE.items()}
_HOST, _ANY = paddle.CPUPlace(), paddle.uint8
_empty = paddle.base.core.eager.ops.empty


def _check_dynamic() -> None:
    """In static mode, making a tensor is a segmentation fault."""
    if not paddle.in_dynamic_mode():
        raise LoaderError('Paddle is in static mode; call `paddle.disable_static()`, or pass framework="numpy"')


def check_supported(name: str, dtype: DType) -> None:
    _check_dynamic()
    if dtype not in _TO_PADDLE:
        raise LoaderError(f'{name} is of type {dtype}, which Paddle does not have; pass framework="numpy"')


def numpy_dtype(tensor: Tensor) -> DType | None:
    return _TO_NUMPY.get(tensor.dtype)


def from_numpy(array: Array) -> Tensor:
    """A CPU tensor that shares the contiguous array's memory and keeps it alive."""
    _check_dynamic()
    carrier, dtype = _TO_PADDLE[array.dtype]
    tensor = _empty([0], _ANY, _HOST)  # `paddle.Tensor(array, zero_copy=True)` does the same in thrice the time
    tensor.get_tensor().set(array.view(carrier), _HOST, True)
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def host_memory(tensor: Tensor) -> Array | None:
    """The memory of a contiguous, allocated CPU tensor. It is valid while the tensor keeps its storage."""
    if tensor._is_initialized() and tensor.place.is_cpu_place() and tensor.is_contiguous():
        return at_address(tensor.data_ptr(), tuple(tensor.shape), _TO_NUMPY[tensor.dtype])
    return None


def place_of(device: Any) -> Any:
    """The place that "cpu", "gpu:1" or a Paddle place stands for."""
    try:
        return paddle.device._convert_to_place(device) if isinstance(device, str) else device
    except (ValueError, RuntimeError) as error:
        raise LoaderError(f"there is no device {device!r}: {error}") from error


def is_host(place: Any) -> bool:
    return isinstance(place, paddle.CPUPlace) or (type(place) is paddle.base.core.Place and place.is_cpu_place())


def cuda_device(tensor: Tensor) -> int | None:
    """The number of the NVIDIA GPU that a contiguous tensor is on. Paddle calls other makers' devices GPUs too."""
    if tensor.place.is_gpu_place() and tensor.is_contiguous() and not paddle.is_compiled_with_rocm():
        return int(tensor.place.gpu_device_id())
    return None


def cuda_stream(device: int) -> int:
    """The stream on which Paddle now orders its work and its reuse of memory."""
    return int(paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream)


def empty(name: str, shape: tuple[int, ...], dtype: DType, place: Any) -> Tensor:
    _check_dynamic()
    try:
        if is_host(place):  # Paddle's own memory is of small pages, which take longer to touch than to fill
            return from_numpy(Allocator(spare=0).empty(shape, dtype))
        return _empty(list(shape), _TO_PADDLE[dtype][1], place)
    except MemoryError as error:
        raise LoaderError(
            f"{place} has no memory left for {name}, {dtype}{list(shape)}; free some, quantize, or use more ranks"
        ) from error


def materialize(name: str, tensor: Tensor) -> None:
    """Give storage on the current device to a parameter that was built under `paddle.LazyGuard`."""
    if not tensor._is_initialized() and 0 not in tensor.shape:
        place = paddle.framework._current_expected_place()
        lend(empty(name, tuple(tensor.shape), _TO_NUMPY[tensor.dtype], place), tensor)


def lend(owner: Tensor, borrower: Tensor) -> None:
    """Make a tensor of the same shape and type use the owner's memory."""
    owner._share_buffer_to(borrower)


def vacate(tensor: Tensor) -> None:
    """Let go of a tensor's memory. It keeps its shape and type, as under `paddle.LazyGuard`."""
    tensor._clear_data()


def redeclare(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Give another shape to a parameter that is yet to be filled."""
    if tensor._is_initialized():
        empty(name, shape, _TO_NUMPY[tensor.dtype], tensor.place)._share_underline_tensor_to(tensor)
    else:
        tensor.get_tensor()._set_dims(list(shape))


def copy_in(tensor: Tensor, start: int, data: Array) -> None:
    """Copy contiguous host `data` into a contiguous tensor on any device, from its element `start` on."""
    copy_whole(_window(tensor, start, start + data.size), data.reshape(-1))


def _window(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Some elements of a contiguous tensor, in its own memory, whichever device is current.

    `Tensor._slice` copies to the current place, and `tensor[a:b]` copies unless FLAGS_use_stride_kernel is set.
    """
    flat = paddle.base.core.DenseTensor()
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([math.prod(tensor.shape)])
    return paddle.Tensor(flat._slice(start, stop), tensor.place)


def copy_whole(tensor: Tensor, data: Array) -> None:
    with paddle.no_grad():
        tensor.copy_(from_numpy(data), True)


def assign(tensor: Tensor, slices: tuple[slice, ...], data: Array) -> None:
    """`tensor[slices] = data`, by way of one block on the tensor's device. Paddle assigns FP8 only as bytes."""
    target, block = tensor.detach(), from_numpy(data)._copy_to(tensor.place, True)
    if data.itemsize == 1 and data.dtype.kind not in "biu":
        target, block = target.view(paddle.uint8), block.view(paddle.uint8)
    target[slices] = block


def download(tensor: Tensor) -> Array:
    """A copy of a tensor on any device. `numpy()` alone would fetch the whole allocation of which it is a slice."""
    array: Array = tensor.detach().contiguous()._copy_to(_HOST, True).numpy()
    return array.view(_TO_NUMPY[tensor.dtype])


def all_gather(value: Any) -> list[Any]:
    """Every launched process's value, by rank."""
    if not paddle.distributed.is_initialized():
        paddle.distributed.init_parallel_env()
    gathered: list[Any] = []
    paddle.distributed.all_gather_object(gathered, value)
    return gathered
