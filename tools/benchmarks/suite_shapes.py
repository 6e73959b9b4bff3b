"""Checkpoints of unusual shapes, opened and loaded as a dict of Paddle tensors that own their memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Contender, Result, Workspace, evict, race, warm

_LAYERS = {f"layers.{n // 30}.part.{n % 30}.weight": (1408, 1280) for n in range(300)}
_CHECKPOINTS = {
    "10 MB in 40 tensors": [{f"layers.{n}.weight": (512, 256) for n in range(40)}],
    "One tensor of 1 GB": [{"weight": (1 << 16, 1 << 13)}],
    "100,000 tensors of 512 bytes": [{f"layers.{n // 100}.part.{n % 100}.weight": (16, 16) for n in range(100_000)}],
    "1 GB in 10,000 tensors": [{f"layers.{n // 100}.part.{n % 100}.weight": (192, 256) for n in range(10_000)}],
    "1 GB, each layer scattered over 30 shards": [dict(list(_LAYERS.items())[n::30]) for n in range(30)],
}


def results(workspace: Workspace) -> Iterator[Result]:
    for number, (name, shards) in enumerate(_CHECKPOINTS.items()):
        folder = models.write(workspace.folder / f"shape-{number}", {}, shards)
        yield from _warm_and_cold(workspace, name, folder, partial(_ours, folder), peers.owned)

    half = models.write(workspace.folder / "float16", {}, [_LAYERS], np.float16)
    yield from _warm_and_cold(workspace, "1 GB of float16 as bfloat16", half, partial(_ours, half, "bfloat16"), _cast)

    pickle = workspace.folder / "shape.pdparams"
    paddle.save({f"layers.{n}.weight": paddle.ones([2048, 768], "bfloat16") for n in range(128)}, str(pickle))
    contenders = {OURS: partial(_ours, pickle), "paddle.load": partial(paddle.load, str(pickle))}
    for state, before in (("warm", warm), ("cold", evict)):
        job = f".pdparams of 400 MB, {state}"
        yield race(workspace, job, 0, contenders, {"paddle.load": 1}, partial(before, [pickle]))


def _warm_and_cold(workspace: Workspace, job: str, folder: Path, ours: Contender, theirs: Any) -> Iterator[Result]:
    files = models.shard_files(folder)
    contenders = {OURS: ours, "safetensors": partial(theirs, files)}
    for state, before in (("warm", warm), ("cold", evict)):
        yield race(workspace, f"{job}, {state}", 0, contenders, {"safetensors": 1}, partial(before, files))


def _ours(path: Path, dtype: str | None = None) -> dict[str, Any]:
    return fd.load(fd.plan(path, dtype=dtype), progress=False)


def _cast(files: list[Path]) -> dict[str, Any]:
    return {name: tensor.cast("bfloat16") for name, tensor in peers.mapped(files)}
