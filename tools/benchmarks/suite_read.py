"""Reading into allocated Paddle tensors: the whole model, one expert-parallel rank, a restart, eight ranks at once."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Contender, Result, Workspace, disk_bytes, evict, memory, race, warm

LIMIT = "raw reads"
_NOBODY = 65534
_PEERS = {
    "safetensors": peers.sequential,
    "safetensors threaded": peers.threaded,
    "fastsafetensors": peers.fast_safetensors,
    "Run:ai": peers.run_ai,
}


def results(workspace: Workspace) -> Iterator[Result]:
    folder = models.qwen3_moe(workspace)
    files = models.shard_files(folder)
    for throttle in dict.fromkeys([None, workspace.throttle]):
        yield from _together(workspace, folder, throttle)
    for job, placement in (("Whole model", fd.Placement()), ("One rank of EP 8", fd.Placement(ep_size=8, ep_rank=3))):
        yield one_rank(workspace, f"{job}, warm", folder, placement, False, partial(warm, files))
        result = one_rank(workspace, f"{job}, cold", folder, placement, True, partial(evict, files))
        evict(files)
        read = disk_bytes(partial(fd.load, fd.plan(folder, placement), progress=False))
        yield replace(result, note=f"reads {read / result.nbytes:.3f}x its bytes")
    yield from _not_the_owner(workspace, folder)
    setup = f"import paddle, fd_loader as fd; tensors = fd.plan({str(folder)!r})"
    evict(files)
    yield memory("stream, to a consumer that keeps nothing", setup, "for _ in fd.stream(tensors, progress=False): pass")
    yield memory("load", setup, "fd.load(tensors, progress=False)", models.size(folder))


def _ours(folder: Path, placement: fd.Placement, targets: peers.Targets) -> None:
    fd.load_into(targets, fd.plan(folder, placement), progress=False)


def one_rank(
    workspace: Workspace, job: str, folder: Path, placement: fd.Placement, cold: bool, before: Contender
) -> Result:
    """The peers open their files within the time. The limit does not, so its rival is a plan that was made ahead."""
    tensors, files = fd.plan(folder, placement), models.shard_files(folder)
    size, targets = sum(tensor.nbytes for tensor in tensors.values()), peers.allocate(tensors)
    rivals = {name: partial(peer, files, targets) for name, peer in _PEERS.items()}
    contenders = {
        OURS: partial(fd.load_into, targets, tensors, progress=False),
        "fd_loader with opening and planning": partial(_ours, folder, placement, targets),
        LIMIT: peers.raw_reads(tensors, cold),
        **rivals,
    }
    return race(workspace, job, size, contenders, {LIMIT: 0.9, **dict.fromkeys(rivals, 1)}, before)


def _not_the_owner(workspace: Workspace, folder: Path) -> Iterator[Result]:
    """The kernel tells only a file's owner which of its pages are cached, and servers seldom own their models."""
    job, files = "Whole model, as a user who does not own it", models.shard_files(folder)
    if os.geteuid():
        yield Result(job, note="not run: only root can change its user")
        return
    for path in files:
        path.chmod(0o644)
    owner = partial(_ours, folder, fd.Placement(), peers.allocate(fd.plan(folder)))
    owner()  # imports all that it needs, from places that the other user may be unable to read

    def other() -> None:
        os.seteuid(_NOBODY)
        try:
            owner()
        finally:
            os.seteuid(0)

    for state, before in (("warm", warm), ("cold", evict)):
        contenders = {OURS: other, "the owner": owner}
        yield race(
            workspace, f"{job}, {state}", models.size(folder), contenders, {"the owner": 0.9}, partial(before, files)
        )


def _rank(folder: Path, placement: fd.Placement, pipe: Any) -> None:
    files, targets = models.shard_files(folder), peers.allocate(fd.plan(folder, placement))
    loaders = {
        OURS: partial(_ours, folder, placement, targets),
        "safetensors": partial(peers.sequential, files, targets, placement.tp_rank),
    }
    pipe.send(None)
    while loader := pipe.recv():
        pipe.send(loaders[loader]())


@contextmanager
def _ranks(folder: Path, placements: Sequence[fd.Placement], throttle: Path | None) -> Iterator[list[Any]]:
    """A pipe to each of some processes, which load when they are sent a loader's name."""
    context, pipes = multiprocessing.get_context("fork"), []
    try:
        for placement in placements:
            ours, theirs = context.Pipe()
            (process := context.Process(target=_rank, args=(folder, placement, theirs))).start()
            ours.recv()
            if throttle:
                throttle.write_text(str(process.pid))
            pipes.append(ours)
        yield pipes
    finally:
        for pipe in pipes:
            pipe.send(None)


def _start(pipes: Sequence[Any], loader: str, times: int) -> None:
    for _ in range(times):
        for pipe in pipes:
            pipe.send(loader)
        for pipe in pipes:
            pipe.recv()


def _together(workspace: Workspace, folder: Path, throttle: Path | None) -> Iterator[Result]:
    """Direct reads leave nothing in the page cache, which other ranks and a second start would have found there."""
    by_expert = [fd.Placement(ep_size=8, ep_rank=rank) for rank in range(8)]
    by_tensor = [fd.Placement(tp_size=4, tp_rank=rank % 4) for rank in range(8)]
    for job, placements, times in (
        ("One rank of EP 8, cold and then again", by_expert[:1], 2),
        ("Eight ranks of EP 8 at once, cold", by_expert, 1),
        ("Eight ranks of TP 4 at once, cold", by_tensor, 1),
    ):
        with _ranks(folder, placements, throttle) as pipes:
            contenders = {loader: partial(_start, pipes, loader, times) for loader in (OURS, "safetensors")}
            before = partial(evict, models.shard_files(folder))
            job += ", slow storage" * bool(throttle)
            yield race(workspace, job, 0, contenders, {"safetensors": 1}, before)
