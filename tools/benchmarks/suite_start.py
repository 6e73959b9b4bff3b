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
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, evict, warm

STOCK = "stock"


def results(workspace: Workspace) -> Iterator[Result]:
    if not find_spec("fastdeploy"):
        yield Result("A server's start", note="not run: FastDeploy is not importable")
        return
    workspace = replace(workspace, layers=min(workspace.layers, 2))  # FastDeploy's layers are slow on a CPU
    qwen, ernie = models.qwen3_moe(workspace), models.ernie_moe(workspace)
    by_expert, by_tensor = {"dp": 8, "ep": True, "rank": 3}, {"tp": 4, "rank": 1}
    for form, folder in {"Qwen3-MoE, PyTorch format": qwen, "ERNIE, Paddle format": ernie}.items():
        for layout, options in {"EP 8": by_expert, "TP 4": by_tensor}.items():
            yield from _race(workspace, f"{form}, {layout}", folder, options)
    yield from _race(workspace, "Qwen3-MoE, PyTorch format, EP 8, wint4", qwen, by_expert | {"quantization": "wint4"})
    try:  # the stock cache is sound only for Paddle's format without EP
        options = by_tensor | {"quantization": "wint8"}
        yield from _race(workspace, "ERNIE, TP 4, wint8, each from its own cache", ernie, options, cache=True)
    finally:
        shutil.rmtree(ernie / ".cache", ignore_errors=True)


def _race(
    workspace: Workspace, job: str, folder: Path, options: Mapping[str, Any], cache: bool = False
) -> Iterator[Result]:
    def start(loader: str, prepare: Callable[[list[Path]], None]) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_load_model, loader, folder, options, cache, prepare).result()

    for loader in (STOCK, OURS) if cache else ():
        start(loader, warm)  # a miss, which saves
    os.sync()
    for state, prepare in {"warm": warm, "cold": evict}.items():
        times: dict[str, list[float]] = {STOCK: [], OURS: []}
        for _ in range(workspace.repeats):
            for loader, runs in times.items():
                runs.append(start(loader, prepare))
        spread = ", ".join(f"{loader} {min(runs):.2f} to {max(runs):.2f} s" for loader, runs in times.items())
        medians = {loader: statistics.median(runs) for loader, runs in times.items()}
        yield Result(
            f"{job}, {state}", 0, medians, targets={STOCK: 10 if cache and state == "warm" else 5}, note=spread
        )


def _load_model(
    loader: str, folder: Path, options: Mapping[str, Any], cache: bool, prepare: Callable[[list[Path]], None]
) -> float:
    os.environ.update(FD_PLUGINS="fd_loader" if loader == OURS else "", FD_ENABLE_MODEL_LOAD_CACHE=str(int(cache)))
    os.dup2(2, 1)  # the loaders' logs stay out of the table
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "with_paddle"))
    import cpu_host

    cpu_host.install()
    config = cpu_host.make_config(folder, **options)
    prepare([path for path in folder.rglob("*") if path.is_file()])
    began = time.perf_counter()
    _model = cpu_host.load_model(config)
    return time.perf_counter() - began
