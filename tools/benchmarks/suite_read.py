"""Reading into allocated Paddle tensors: the whole model, one expert-parallel rank, a restart, eight ranks at once."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, disk_bytes, evict, memory, race, warm

LIMIT = "raw reads"
_PEERS = {
    "safetensors": peers.sequential,
    "safetensors threaded": peers.threaded,
    "fastsafetensors": peers.fast_safetensors,
    "Run:ai": peers.run_ai,
}


def results(workspace: Workspace) -> Iterator[Result]:
    folder = models.qwen3_moe(workspace)
    files = models.shard_files(folder)
    yield from _together(workspace, folder, files, None)
    if workspace.throttle:
        yield from _together(workspace, folder, files, workspace.throttle)
    for job, placement in (("Whole model", fd.Placement()), ("One rank of EP 8", fd.Placement(ep_size=8, ep_rank=3))):
        yield from _one_rank(workspace, job, folder, files, placement)
    setup = f"import paddle, fd_loader as fd; tensors = fd.plan({str(folder)!r})"
    evict(files)
    yield memory("stream, to a consumer that keeps nothing", setup, "for _ in fd.stream(tensors, progress=False): pass")
    yield memory("load", setup, "fd.load(tensors, progress=False)", sum(path.stat().st_size for path in files))


def _ours(folder: Path, placement: fd.Placement, targets: peers.Targets) -> None:
    fd.load_into(targets, fd.plan(folder, placement), progress=False)


def _one_rank(
    workspace: Workspace, job: str, folder: Path, files: Sequence[Path], placement: fd.Placement
) -> Iterator[Result]:
    tensors = fd.plan(folder, placement)
    size, targets = sum(tensor.nbytes for tensor in tensors.values()), peers.allocate(tensors)
    space = paddle.zeros([size // 4 + (8 << 20)], "int32")
    ours = {
        OURS: partial(fd.load_into, targets, tensors, progress=False),
        "fd_loader with opening and planning": partial(_ours, folder, placement, targets),
    }
    rivals = {name: partial(peer, files, targets) for name, peer in _PEERS.items()}
    for state, before in (("warm", partial(warm, files)), ("cold", partial(evict, files))):
        contenders = {**ours, LIMIT: peers.raw_reads(tensors, state == "cold", space), **rivals}
        result = race(workspace, f"{job}, {state}", size, contenders, {LIMIT: 0.9, **dict.fromkeys(rivals, 1)}, before)
        if state == "cold":
            before()
            result.note = f"reads {disk_bytes(partial(_ours, folder, placement, targets)) / size:.3f}x its bytes"
        yield result


def _rank(folder: Path, files: Sequence[Path], rank: int, pipe: Any) -> None:
    placement = fd.Placement(ep_size=8, ep_rank=rank)
    targets = peers.allocate(fd.plan(folder, placement))
    pipe.send(None)
    while loader := pipe.recv():
        pipe.send(_ours(folder, placement, targets) if loader == OURS else peers.sequential(files, targets))


def _together(workspace: Workspace, folder: Path, files: Sequence[Path], throttle: Path | None) -> Iterator[Result]:
    """Direct reads leave nothing in the page cache, which other ranks and a second start would have found there."""
    context, pipes = multiprocessing.get_context("fork"), []
    for rank in range(8):
        ours, theirs = context.Pipe()
        (process := context.Process(target=_rank, args=(folder, files, rank, theirs))).start()
        ours.recv()
        if throttle:
            throttle.write_text(str(process.pid))
        pipes.append(ours)

    def run(loader: str, ranks: int, times: int) -> None:
        for _ in range(times):
            for pipe in pipes[:ranks]:
                pipe.send(loader)
            for pipe in pipes[:ranks]:
                pipe.recv()

    try:
        for job, ranks, times in (("One rank of EP 8, cold and then again", 1, 2), ("Eight ranks at once, cold", 8, 1)):
            contenders = {loader: partial(run, loader, ranks, times) for loader in (OURS, "safetensors")}
            yield race(
                workspace,
                job + ", slow storage" * bool(throttle),
                0,
                contenders,
                {"safetensors": 1},
                partial(evict, files),
            )
    finally:
        for pipe in pipes:
            pipe.send(None)
