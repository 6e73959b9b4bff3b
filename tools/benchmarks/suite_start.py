"""What a server's start gains: FastDeploy's `load_model` on a CPU, each time in a new process.

Needs FastDeploy's source on PYTHONPATH.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, warm

STOCK = "stock"


def results(workspace: Workspace) -> Iterator[Result]:
    if not find_spec("fastdeploy"):
        yield Result("A server's start", note="not run: FastDeploy is not importable")
        return
    workspace = replace(workspace, layers=min(workspace.layers, 2))  # FastDeploy's layers are slow on a CPU
    qwen, ernie = models.qwen3_moe(workspace), models.ernie_moe(workspace)
    yield _race(workspace, "No cache, EP 8, PyTorch format", qwen, {"dp": 8, "ep": True, "rank": 3})
    yield _race(workspace, "No cache, TP 4, Paddle format", ernie, {"tp": 4, "rank": 1})
    # The stock cache is sound only for Paddle's format without EP.
    options = {"tp": 2, "quantization": "wint8"}
    try:
        yield _race(workspace, "Each from its own cache, wint8, TP 2, Paddle format", ernie, options, cache=True)
    finally:
        shutil.rmtree(ernie / ".cache", ignore_errors=True)


def _race(workspace: Workspace, job: str, folder: Path, options: Mapping[str, Any], cache: bool = False) -> Result:
    def start(loader: str) -> float:
        warm(path for path in folder.rglob("*") if path.is_file())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_load_model, loader, folder, options, cache).result()

    times: dict[str, list[float]] = {STOCK: [], OURS: []}
    for loader in times if cache else ():
        start(loader)  # a miss, which saves
    for _ in range(workspace.repeats):
        for loader, runs in times.items():
            runs.append(start(loader))
    spread = ", ".join(f"{loader} {min(runs):.2f} to {max(runs):.2f} s" for loader, runs in times.items())
    return Result(job, 0, {loader: statistics.median(runs) for loader, runs in times.items()}, note=f"runs: {spread}")


def _load_model(loader: str, folder: Path, options: Mapping[str, Any], cache: bool) -> float:
    os.environ.update(FD_PLUGINS="fd_loader" if loader == OURS else "", FD_ENABLE_MODEL_LOAD_CACHE=str(int(cache)))
    os.dup2(2, 1)  # the loaders' logs stay out of the table
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "with_paddle"))
    import cpu_host

    cpu_host.install()
    config = cpu_host.make_config(folder, **options)
    began = time.perf_counter()
    _model = cpu_host.load_model(config)
    return time.perf_counter() - began
