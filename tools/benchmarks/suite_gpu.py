"""A whole model onto a GPU, into torch's tensors: the ring against the bus, the disk, and other loaders."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Contender, Result, Workspace, evict, race, warm
from fd_loader.runtime.cuda import CudaDriver
from fd_loader.runtime.upload import upload
from fd_loader.tensor.filler import Filler

DEVICE = "cuda:0"
READ, BUS = "our read alone", "a pinned copy alone"
_CHUNK = 256 << 20

Tensors = dict[str, torch.Tensor]


def results(workspace: Workspace) -> Iterator[Result]:
    if not torch.cuda.is_available():
        yield Result("Host to GPU", note="not run: no CUDA device")
        return
    folder = models.qwen3_moe(workspace)
    files, nbytes = models.shard_files(folder), sum(tensor.nbytes for tensor in fd.open_checkpoint(folder).values())
    loaders = {OURS: partial(_ours, folder), "safetensors": partial(_safetensors, files)}
    notes, expected = [], _safetensors(files)
    for name, peer in {"fastsafetensors": _fastsafetensors, "InstantTensor": _instanttensor}.items():
        try:
            peer(files)
            loaders[name] = partial(peer, files)
        except Exception as error:  # not installed, or it needs something that this machine lacks
            notes.append(f"{name} did not run ({type(error).__name__})")
    found = _ours(folder)
    if found.keys() != expected.keys() or not all(torch.equal(found[name], expected[name]) for name in expected):
        raise SystemExit("the uploaded tensors differ from safetensors'")
    del found, expected

    everything = {**loaders, READ: partial(_read, folder), BUS: _pinned_copy(nbytes)}
    contenders = {name: partial(_synchronized, work) for name, work in everything.items()}
    targets = {name: 2.0 if name == "safetensors" else 1.0 for name in loaders if name != OURS}
    for state, before in (("warm", partial(warm, files)), ("cold", partial(evict, files))):
        result = race(
            workspace, f"Host to {torch.cuda.get_device_name(DEVICE)}, {state}", nbytes, contenders, targets, before
        )
        result.targets[max((READ, BUS), key=result.seconds.__getitem__)] = 0.9
        result.note = "; ".join(notes)
        yield result


def _synchronized(work: Contender) -> object:
    result = work()
    torch.cuda.synchronize(DEVICE)
    return result


def _ours(folder: Path) -> Tensors:
    tensors = fd.open_checkpoint(folder)
    outs = {name: torch.empty(tensor.shape, dtype=torch.bfloat16, device=DEVICE) for name, tensor in tensors.items()}
    transfers = [(name, tensor, outs[name].data_ptr()) for name, tensor in tensors.items()]
    with Filler() as filler:
        upload(transfers, CudaDriver(0), torch.cuda.current_stream(DEVICE).cuda_stream, filler)
    return outs


def _read(folder: Path) -> None:
    """Into reused host memory. Other suites compare reading with the disk's own limit."""
    for _ in fd.stream(fd.open_checkpoint(folder), framework="numpy", memory_limit=64 << 20, progress=False):
        pass


def _pinned_copy(nbytes: int) -> Contender:
    host = torch.zeros(_CHUNK, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device=DEVICE)

    def copy() -> None:
        for start in range(0, nbytes, _CHUNK):
            device[: nbytes - start].copy_(host[: nbytes - start], non_blocking=True)

    return copy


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
