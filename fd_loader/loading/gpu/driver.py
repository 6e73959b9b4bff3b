"""The little of CUDA that an upload needs, over NVIDIA's `cuda-bindings`. Addresses and streams are plain numbers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fd_loader.errors import LoaderError
from fd_loader.host.forks import postponing_forks

Event = Any


class CudaError(LoaderError):
    """A driver call that failed. For asynchronous work, that may be a later call than the one at fault."""


class CudaDriver:
    """One device, used from one thread, in its primary context, which Paddle, torch and CuPy share."""

    def __init__(self, device: int) -> None:
        try:
            with postponing_forks:
                from cuda.bindings import driver
        except ImportError:
            raise LoaderError(
                'upload="ring" needs `cuda-bindings`, which the extra `fd_loader[gpu]` has; or pass upload="paddle"'
            ) from None
        self._api = driver
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", device)

    @contextmanager
    def current(self) -> Iterator[None]:
        context = self._call("cuDevicePrimaryCtxRetain", self._device)
        with self._finally("cuDevicePrimaryCtxRelease", self._device):
            self._call("cuCtxPushCurrent", context)
            with self._finally("cuCtxPopCurrent"):
                yield

    @contextmanager
    def pinned(self, address: int, size: int) -> Iterator[None]:
        self._call("cuMemHostRegister", address, size, 0)
        with self._finally("cuMemHostUnregister", address):
            yield

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Queue a copy to the device. It may read `source` at any time until it is waited for."""
        self._call("cuMemcpyHtoDAsync", destination, source, size, stream)

    def copy_rows(self, destination: int, pitch: int, source: int, width: int, rows: int, stream: int) -> None:
        """As `copy`, for rows of `width` bytes that are to lie `pitch` bytes apart."""
        copy, kinds = self._api.CUDA_MEMCPY2D(), self._api.CUmemorytype
        copy.srcMemoryType, copy.srcHost, copy.srcPitch = kinds.CU_MEMORYTYPE_HOST, source, width
        copy.dstMemoryType, copy.dstDevice, copy.dstPitch = kinds.CU_MEMORYTYPE_DEVICE, destination, pitch
        copy.WidthInBytes, copy.Height = width, rows
        self._call("cuMemcpy2DAsync", copy, stream)

    @contextmanager
    def event(self) -> Iterator[Event]:
        flags = self._api.CUevent_flags  # waiting sleeps instead of spinning on a core that a reader could use
        event = self._call("cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC.value | flags.CU_EVENT_DISABLE_TIMING.value)
        with self._finally("cuEventDestroy", event):
            yield event

    def record(self, event: Event, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def wait(self, event: Event) -> None:
        self._call("cuEventSynchronize", event)

    def drain(self, stream: int) -> None:
        self._call("cuStreamSynchronize", stream)

    def _call(self, function: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._api, function)(*arguments)
        except RuntimeError as error:  # the driver's library is missing, or too old to have the function
            raise CudaError(f"{function} failed: {error}") from error
        if status != self._api.CUresult.CUDA_SUCCESS:
            raise CudaError(f"{function} failed with {status.name}")
        return results[0] if results else None

    @contextmanager
    def _finally(self, function: str, *arguments: Any) -> Iterator[None]:
        """After some errors every call fails, and a failure to clean up must not hide the first."""
        try:
            yield
        finally:
            with suppress(CudaError):
                self._call(function, *arguments)
