"""Checkpoints of unusual shapes, opened and loaded as a dict of Paddle tensors that own their memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import paddle
import safetensors.paddle

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, evict, race, warm

_CHECKPOINTS = {
    "10 MB": {f"layers.{n}.weight": (512, 256) for n in range(40)},
    "One tensor of 1 GB": {"weight": (1 << 16, 1 << 13)},
    "100,000 tensors of 512 bytes": {f"layers.{n // 100}.part.{n % 100}.weight": (16, 16) for n in range(100_000)},
}


def results(workspace: Workspace) -> Iterator[Result]:
    for number, (name, shapes) in enumerate(_CHECKPOINTS.items()):
        folder = models.write(workspace.folder / f"shape-{number}", {}, [shapes])
        files = models.shard_files(folder)
        contenders = {OURS: partial(_ours, folder), "safetensors": partial(_safetensors, files[0])}
        for state, before in (("warm", warm), ("cold", evict)):
            yield race(workspace, f"{name}, {state}", 0, contenders, {"safetensors": 1}, partial(before, files))

    pickle = workspace.folder / "shape.pdparams"
    paddle.save({f"layers.{n}.weight": paddle.ones([2048, 768], "bfloat16") for n in range(128)}, str(pickle))
    contenders = {OURS: partial(_ours, pickle), "paddle.load": partial(paddle.load, str(pickle))}
    yield race(workspace, ".pdparams of 400 MB, warm", 0, contenders, {"paddle.load": 2}, partial(warm, [pickle]))


def _ours(path: Path) -> dict[str, Any]:
    return fd.load(fd.plan(path), progress=False)


def _safetensors(path: Path) -> dict[str, Any]:
    return {name: tensor.clone() for name, tensor in safetensors.paddle.load_file(path).items()}
