"""Onto a GPU, into torch's tensors: the ring against blocking copies, other loaders, the bus and the disk.

Every run has a process of its own, so it pays for allocating, pinning and compiling as a user's start does.
"""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors import safe_open

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Contender, Result, Workspace, evict, warm
from fd_loader.host.memory import raw
from fd_loader.loading.gpu.driver import CudaDriver
from fd_loader.loading.gpu.ring import upload
from fd_loader.pipeline.executor import Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.windows import windows

DEVICE = "cuda:0"
BLOCKING, READ, BUS = "blocking copies", "our read alone", "a pinned copy alone"
_CHUNK = 256 << 20

Tensors = dict[str, torch.Tensor]
Planner = Callable[[], Mapping[str, fd.LazyTensor]]


def results(workspace: Workspace) -> Iterator[Result]:
    if not torch.cuda.is_available():
        yield Result("Host to GPU", note="not run: no CUDA device")
        return
    folder = models.qwen3_moe(workspace)
    files, whole = models.shard_files(folder), partial(fd.open_checkpoint, folder)
    found, expected = _ring(whole), _safetensors(files)
    if found.keys() != expected.keys() or any(
        not torch.equal(found[name], tensor.view(torch.uint8).flatten()) for name, tensor in expected.items()
    ):
        raise SystemExit("the uploaded tensors differ from safetensors'")
    del found, expected

    peers = {"safetensors": _safetensors, "fastsafetensors": _fastsafetensors, "InstantTensor": _instanttensor}
    rivals = {name: partial(peer, files) for name, peer in peers.items() if find_spec(name.lower())}
    targets = {name: 2.0 if name == "safetensors" else 1.0 for name in rivals}
    rivals |= {READ: partial(_read, whole), BUS: partial(_pinned_copy, models.size(folder))}
    for state, before in (("warm", warm), ("cold", evict)):
        result = _race(workspace, f"Whole model, {state}", whole, rivals, partial(before, files))
        result.targets |= {**targets, max((READ, BUS), key=result.seconds.__getitem__): 0.9}
        yield result

    rank = fd.Placement(tp_size=4)
    for job, planner in {
        "One rank of EP 8": partial(fd.plan, folder, fd.Placement(ep_size=8)),
        "One rank of TP 4": partial(fd.plan, folder, rank),
        "One rank of TP 4 as FastDeploy's parameters": partial(fd.plan, folder, rank, layout="fastdeploy"),
        "The same in wint8": partial(fd.plan, folder, rank, layout="fastdeploy", quantization="wint8", arch=90),
    }.items():
        yield _race(workspace, f"{job}, warm", planner, {}, partial(warm, files))


def _race(
    workspace: Workspace, job: str, planner: Planner, rivals: Mapping[str, Contender], before: Contender
) -> Result:
    contenders = {OURS: partial(_ring, planner), BLOCKING: partial(_blocking, planner), **rivals}
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch"])
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(workspace.repeats):
        for name, contender in contenders.items():
            before()
            with ProcessPoolExecutor(1, processes) as process:
                times[name].append(process.submit(_timed, contender).result())
    nbytes = sum(tensor.nbytes for tensor in planner().values())
    return Result(
        f"{job}, {nbytes / 1e9:.1f} GB to {torch.cuda.get_device_name(DEVICE)}",
        nbytes,
        {name: statistics.median(runs) for name, runs in times.items()},
        {BLOCKING: 1.0},
        f"our runs took {min(times[OURS]):.2f} to {max(times[OURS]):.2f} s",
    )


def _timed(work: Contender) -> float:
    torch.zeros(1, device=DEVICE).item()  # a server has its context before it loads
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize(DEVICE)
    return result if isinstance(result, float) else time.perf_counter() - began


def _destinations(tensors: Mapping[str, fd.LazyTensor]) -> Tensors:
    return {name: torch.empty(tensor.nbytes, dtype=torch.uint8, device=DEVICE) for name, tensor in tensors.items()}


def _ring(planner: Planner) -> Tensors:
    outs = _destinations(tensors := planner())
    transfers = [(name, tensor, outs[name].data_ptr()) for name, tensor in tensors.items()]
    with Filler() as filler:
        upload(transfers, CudaDriver(0), torch.cuda.current_stream(DEVICE).cuda_stream, filler)
    return outs


def _blocking(planner: Planner) -> Tensors:
    """What `upload="paddle"` does, with torch's copy for Paddle's."""
    outs = _destinations(tensors := planner())
    parts = [(each, each.tensor) for each in windows([(n, t, outs[n]) for n, t in tensors.items()], 32 << 20)]
    with Filler() as filler:
        filler.expect(tensor for _, tensor in parts)
        for batch in Pipeline(parts, filler).in_order():
            for window, array in zip(batch.keys, batch.arrays, strict=True):
                (_, whole, out), data = window.job, torch.from_numpy(raw(array))
                if window.is_contiguous:
                    out[window.offset : window.offset + array.nbytes].copy_(data)
                else:
                    pitch, width = (each.shape[-1] * array.itemsize for each in (whole, array))
                    block = data.to(DEVICE).view(-1, width)
                    out.as_strided(block.shape, (pitch, 1), window.offset).copy_(block)
    return outs


def _read(planner: Planner) -> None:
    """Into reused host memory. Other suites compare reading with the disk's own limit."""
    for _ in fd.stream(planner(), framework="numpy", progress=False):
        pass


def _pinned_copy(nbytes: int) -> float:
    """The seconds on the bus, without those spent on pinning."""
    host = torch.ones(_CHUNK, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device=DEVICE)
    began = time.perf_counter()
    for start in range(0, nbytes, _CHUNK):
        device[: nbytes - start].copy_(host[: nbytes - start], non_blocking=True)
    torch.cuda.synchronize(DEVICE)
    return time.perf_counter() - began


def _safetensors(files: Sequence[Path]) -> Tensors:
    tensors = {}
    for path in files:
        with safe_open(path, "torch") as file:
            tensors |= {name: file.get_tensor(name).to(DEVICE) for name in file.offset_keys()}
    return tensors


def _fastsafetensors(files: Sequence[Path]) -> Tensors:
    """Its tensors are views of its own buffers, so they are timed as they are, without a copy to keep them."""
    from fastsafetensors import SafeTensorsFileLoader

    with closing(SafeTensorsFileLoader(None, DEVICE)) as loader:
        loader.add_filenames({0: [str(path) for path in files]})
        with closing(loader.copy_files_to_device()) as buffers:
            return {name: buffers.get_tensor(name) for name in loader.get_keys()}


def _instanttensor(files: Sequence[Path]) -> Tensors:
    import instanttensor

    with instanttensor.safe_open([str(path) for path in files], framework="pt", device=0, copy=True) as opened:
        return dict(opened.tensors())
