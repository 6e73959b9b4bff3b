"""Each Python function, with Paddle and with NumPy, against the same job in safetensors. Opening is timed too."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Contender, Result, Workspace, race, warm
from fd_loader.storage.writer import sync

_RANK = fd.Placement(tp_size=4, tp_rank=1)


def results(workspace: Workspace) -> Iterator[Result]:
    output = workspace.folder / "output"
    for label, folder in models.small_and_large(workspace).items():
        files = models.shard_files(folder)

        def reset(files: list[Path] = files) -> None:
            shutil.rmtree(output, ignore_errors=True)
            warm(files)

        for job, (ours, theirs) in _jobs(folder, files, output).items():
            contenders = {OURS: ours, "safetensors": theirs}
            yield race(workspace, f"{job}, {label}, warm", 0, contenders, {"safetensors": 1}, reset)
    shutil.rmtree(output, ignore_errors=True)


def _jobs(folder: Path, files: list[Path], output: Path) -> dict[str, tuple[Contender, Contender]]:
    jobs: dict[str, tuple[Contender, Contender]] = {}
    for label, framework in (("Paddle", "paddle"), ("NumPy", "numpy")):
        options: dict[str, Any] = {"framework": framework, "progress": False}
        jobs[f"`load`, {label}"] = (
            lambda options=options: fd.load(fd.plan(folder), **options),
            partial(peers.owned, files, framework=framework),
        )
        jobs[f"`stream`, {label}"] = (
            lambda options=options: peers.consume(fd.stream(fd.plan(folder), **options)),
            lambda framework=framework: peers.consume(peers.mapped(files, framework=framework)),
        )
    arrays = fd.load(fd.plan(folder), framework="numpy", progress=False)
    cut = fd.plan(folder, _RANK)
    return jobs | {
        "`load_into`, NumPy": (
            lambda: fd.load_into(arrays, fd.plan(folder), progress=False),
            lambda: [np.copyto(arrays[name], array) for name, array in peers.mapped(files, framework="numpy")],
        ),
        "`numpy()` of each tensor": (
            lambda: peers.consume((name, tensor.numpy()) for name, tensor in fd.open_checkpoint(folder).items()),
            lambda: peers.consume(peers.mapped(files, framework="numpy")),
        ),
        "`Weights`, one rank of TP 4, Paddle": (
            partial(_pull, folder),
            partial(peers.owned, files, cut, _RANK.tp_rank),
        ),
        "`save`, synced": (
            lambda: fd.save(fd.plan(folder), output, progress=False),
            partial(_save, files, output),
        ),
    }


def _pull(folder: Path) -> dict[str, Any]:
    """Layer by layer, as model code would ask."""
    checkpoint = fd.open_checkpoint(folder)
    weights, tensors = fd.Weights(checkpoint, _RANK), {}
    for name in checkpoint:
        prefix = name.removesuffix(".weight")
        if prefix.endswith("_proj"):
            cut = weights.row if prefix.endswith(("o_proj", "down_proj")) else weights.column
            tensors[name] = cut(prefix)["weight"]
        else:
            tensors[name] = weights.shard(name, 0) if prefix.endswith(("_tokens", "_head")) else weights.tensor(name)
    return fd.load(tensors, progress=False)


def _save(files: list[Path], output: Path) -> None:
    output.mkdir()
    for path in files:
        safetensors.numpy.save_file(safetensors.numpy.load_file(path), output / path.name)
        sync(output / path.name)
