"""Other loaders and the raw limit, each filling allocated Paddle tensors by name with its best settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import safetensors.paddle

import fd_loader as fd
from fd_loader.host.memory import Allocator
from fd_loader.loading.paddle_tensors import from_numpy, host_memory
from fd_loader.storage.files import File
from fd_loader.tensor.dtypes import BFLOAT16
from fd_loader.tensor.lazy import stored_views

Targets = Mapping[str, Any]
CORES = len(os.sched_getaffinity(0))
_PAGE, _REQUEST = 4096, 4 << 20


def allocate(tensors: Mapping[str, fd.LazyTensor]) -> dict[str, Any]:
    """Destinations whose memory has been touched, as a built model's has."""
    return {name: paddle.zeros(tensor.shape, tensor.dtype.name) for name, tensor in tensors.items()}


def mapped(
    files: Iterable[Path], wanted: Targets | None = None, tp_rank: int = 0, framework: str = "paddle"
) -> Iterator[tuple[str, Any]]:
    """safetensors' tensors, cut where a wanted one is smaller. Paddle's are untouched maps, and NumPy's are copies."""
    for path in files:
        with safetensors.safe_open(path, framework=framework, device="cpu") as opened:
            for name in opened.offset_keys():
                if wanted is None or name in wanted:
                    tensor = opened.get_tensor(name)
                    for axis, own in enumerate(wanted[name].shape if wanted else ()):
                        if own < tensor.shape[axis]:
                            tensor = tensor[(*[slice(None)] * axis, slice(tp_rank * own, (tp_rank + 1) * own))]
                    yield name, tensor


def owned(
    files: Iterable[Path], wanted: Targets | None = None, tp_rank: int = 0, framework: str = "paddle"
) -> dict[str, Any]:
    pairs = mapped(files, wanted, tp_rank, framework)
    if framework == "numpy":
        return dict(pairs)
    return {name: tensor.clone() if tensor.is_contiguous() else tensor.contiguous() for name, tensor in pairs}


def consume(pairs: Iterable[tuple[str, Any]]) -> None:
    """Copy each Paddle tensor once, since an untouched map has loaded nothing. NumPy's are loaded already."""
    for _, tensor in pairs:
        if isinstance(tensor, paddle.Tensor):
            _sink(tuple(tensor.shape), tensor.dtype).copy_(tensor, True)


_sink = cache(paddle.zeros)


def list_names(files: Iterable[Path]) -> None:
    for path in files:
        with safetensors.safe_open(path, framework="numpy") as opened:
            opened.keys()


def sequential(files: Iterable[Path], targets: Targets, tp_rank: int = 0) -> None:
    """FastDeploy's default: map each file, and touch only what the rank keeps."""
    for name, tensor in mapped(files, targets, tp_rank):
        targets[name].copy_(tensor, True)


def threaded(files: Iterable[Path], targets: Targets) -> None:
    """FastDeploy's `enable_multithread_load`."""
    with ThreadPoolExecutor(8) as pool:
        for loading in as_completed([pool.submit(safetensors.paddle.load_file, path) for path in files]):
            for name, tensor in loading.result().items():
                if name in targets:
                    targets[name].copy_(tensor, True)


def fast_safetensors(files: Sequence[Path], targets: Targets) -> None:
    from fastsafetensors import SafeTensorsFileLoader

    for path in files:  # one at a time, so that its buffer is reused
        loader = SafeTensorsFileLoader(None, "cpu", nogds=True)
        loader.set_tensor_filter(targets.__contains__)
        loader.add_filenames({0: [str(path)]})
        buffer = loader.copy_files_to_device()
        for name in loader.get_keys():
            if name in targets:
                _copy_from_torch(targets[name], buffer.get_tensor(name))
        buffer.close()
        loader.close()


def run_ai(files: Sequence[Path], targets: Targets) -> None:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(list(map(str, files)), tensor_names=list(targets), owned=False)
        for name, tensor in streamer.get_tensors():
            _copy_from_torch(targets[name], tensor)


def _copy_from_torch(target: Any, tensor: Any) -> None:
    import torch

    target.copy_(from_numpy(tensor.view(torch.int16).numpy().view(BFLOAT16)), True)


def raw_writes(path: Path, size: int) -> None:
    """The limit for a build: as many bytes written and synced, from one buffer, with four direct writes in flight."""
    descriptor, buffer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), Allocator().pages(_REQUEST)
    buffer[:] = 1
    os.posix_fallocate(descriptor, 0, size + _REQUEST)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(os.pwrite, descriptor, buffer), range(0, size, _REQUEST)))
    os.fsync(descriptor)
    os.close(descriptor)


def raw_reads(tensors: Mapping[str, fd.LazyTensor], direct: bool, fresh: bool = False) -> Callable[[], None]:
    """The limit: the same bytes as whole pages, straight into a Paddle tensor, with nothing to work out.

    Plain `preadv` on every core, or with `direct` 16 requests in flight past the page cache. With `fresh`, into
    huge pages that were never touched, as a new process has.
    """
    runs: list[list[Any]] = []
    for path, start, stop in sorted(
        (f.path, v.offset, v.offset + v.nbytes) for f, v in stored_views(tensors.values(), File)
    ):
        if runs and runs[-1][0] == path and start <= runs[-1][2]:
            runs[-1][2] = stop
        else:
            runs.append([path, start - start % _PAGE, stop])
    total = sum(stop - start + 2 * _PAGE for _, start, stop in runs)
    memory = None if fresh else paddle.zeros([total // 4], "int32")
    space = Allocator(spare=0).pages(total) if fresh else host_memory(memory).view(np.uint8)
    used, requests = -space.ctypes.data % _PAGE, []
    for path, start, stop in runs:
        for offset in range(start, stop, _REQUEST):
            size = min(_REQUEST, stop - offset + (offset - stop) % _PAGE)
            requests.append((path, offset, [space[used : used + size].data]))
            used += size

    def read(owner: Any = memory) -> None:
        descriptors = {path: os.open(path, os.O_RDONLY | os.O_DIRECT * direct) for path in {run[0] for run in runs}}
        pending = iter(requests)

        def work(_: int) -> None:
            for path, offset, buffers in pending:
                os.preadv(descriptors[path], buffers, offset)

        with ThreadPoolExecutor(threads := 16 if direct else CORES) as pool:
            list(pool.map(work, range(threads)))
        for descriptor in descriptors.values():
            os.close(descriptor)

    return read
