"""What a server's start gains: FastDeploy's `load_model` on a CPU, each time in a new process.

Needs FastDeploy's source on PYTHONPATH.
"""

from __future__ import annotations

import compileall
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, evict, race, warm

STOCK, LIMIT = "stock", "raw reads"
_LAYOUTS = {"EP 8": {"dp": 8, "ep": True, "rank": 3}, "TP 4": {"tp": 4, "rank": 1}, "TP 1": {}}
_PLACEMENTS = {"EP 8": fd.Placement(ep_size=8, ep_rank=3), "TP 4": fd.Placement(tp_size=4, tp_rank=1)}

Prepare = Callable[[list[Path]], None]


def results(workspace: Workspace) -> Iterator[Result]:
    if not find_spec("fastdeploy"):
        yield Result("A server's start", note="not run: FastDeploy is not importable")
        return
    compileall.compile_dir(Path(fd.__file__).parent, quiet=1)  # as installing it does
    workspace = replace(workspace, layers=min(workspace.layers, 2))  # FastDeploy's layers are slow on a CPU
    yield from fill_alone(workspace)
    with _Host(STOCK) as stock, _Host(OURS) as ours:
        hosts = {STOCK: stock, OURS: ours}
        for family, form in product(models.SERVED, ("PyTorch", "Paddle")):
            folder = models.served(workspace, family, form)
            for layout in _PLACEMENTS if models.has_experts(family) else ["TP 4"]:
                yield from _race(workspace, hosts, f"{family}, {form} format, {layout}", folder, layout)
            shutil.rmtree(folder)  # together they would take 35 GB
        qwen, ernie = models.served(workspace, "Qwen3-MoE", "PyTorch"), models.ernie_moe(workspace)
        yield from _race(workspace, hosts, "Qwen3-MoE, PyTorch format, EP 8, wint4", qwen, "EP 8", "wint4")
        for layout in ("TP 4", "TP 1"):  # the stock cache is sound only for Paddle's format without EP
            try:
                job = f"ERNIE-4.5-MoE, {layout}, wint8, each from its own cache"
                yield from _race(workspace, hosts, job, ernie, layout, "wint8", cache=True)
            finally:
                shutil.rmtree(ernie / ".cache", ignore_errors=True)


def fill_alone(workspace: Workspace) -> Iterator[Result]:
    """A start without its fixed costs: the planned parameters into allocated tensors, in a warmed process."""
    for form, (layout, placement) in product(("PyTorch", "Paddle"), _PLACEMENTS.items()):
        folder = models.served(workspace, "Qwen3-MoE", form)
        tensors, files = fd.plan(folder, placement, layout="fastdeploy"), models.shard_files(folder)
        ours = partial(fd.load_into, peers.allocate(tensors), tensors, progress=False)
        size = sum(tensor.nbytes for tensor in tensors.values())
        for state, prepare in {"warm": warm, "cold": evict}.items():
            contenders = {OURS: ours, LIMIT: peers.raw_reads(fd.plan(folder, placement), prepare is evict)}
            job = f"The fill alone, {form} format, {layout}, {state}"
            yield race(workspace, job, size, contenders, {LIMIT: 0.7}, partial(prepare, files))


class _Host(ProcessPoolExecutor):
    """A process that has imported FastDeploy, as a worker has by then, and that forks for each load."""

    def __init__(self, loader: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _import_fastdeploy, (loader,))

    def start(self, *arguments: Any) -> tuple[float, int]:
        return self.submit(_in_a_fork, *arguments).result()


def _race(
    workspace: Workspace,
    hosts: Mapping[str, _Host],
    job: str,
    folder: Path,
    layout: str,
    quantization: str | None = None,
    cache: bool = False,
) -> Iterator[Result]:
    arguments = folder, _LAYOUTS[layout] | {"quantization": quantization}, cache
    for host in hosts.values() if cache else [hosts[OURS]]:
        host.start(*arguments, warm)  # saves the entry, and compiles the kernels
    os.sync()
    if cache:
        (entry,) = folder.glob(".cache/**/manifest.json")
    stored = fd.open_checkpoint(entry.parent) if cache else fd.plan(folder, _PLACEMENTS[layout])
    for state, prepare in {"warm": warm, "cold": evict}.items():
        times: dict[str, list[float]] = {STOCK: [], OURS: [], LIMIT: []}
        excess = 0
        for _ in range(workspace.repeats):
            for loader, host in hosts.items():
                seconds, beyond_model = host.start(*arguments, prepare)
                times[loader].append(seconds)
            excess = max(excess, beyond_model)
            read = peers.raw_reads(stored, prepare is evict, fresh=True)
            prepare(list(folder.rglob("*.safetensors")))
            began = time.perf_counter()
            read()
            times[LIMIT].append(time.perf_counter() - began)
            del read
        spread = ", ".join(f"{loader} {min(times[loader]):.2f} to {max(times[loader]):.2f} s" for loader in hosts)
        medians = {loader: statistics.median(runs) for loader, runs in times.items()}
        targets = {STOCK: 10.0 if cache and state == "warm" else 5.0}
        yield Result(f"{job}, {state}", 0, medians, targets, f"{spread}; the model + {excess >> 20} MiB")


def _import_fastdeploy(loader: str) -> None:
    os.environ["FD_PLUGINS"] = "fd_loader" if loader == OURS else ""
    os.dup2(2, 1)  # the loaders' logs stay out of the table
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "with_paddle"))
    import cpu_host

    cpu_host.install()
    from fastdeploy.worker import worker_process  # noqa: F401


def _in_a_fork(*arguments: Any) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_load_model, *arguments).result()


def _load_model(folder: Path, options: Mapping[str, Any], cache: bool, prepare: Prepare) -> tuple[float, int]:
    """The seconds, and how far the peak of memory rose beyond the model's own bytes."""
    import cpu_host

    def status(key: str) -> int:
        return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    os.environ["FD_ENABLE_MODEL_LOAD_CACHE"] = str(int(cache))
    config = cpu_host.make_config(folder, **options)
    prepare([path for path in folder.rglob("*") if path.is_file()])
    Path("/proc/self/clear_refs").write_text("5")
    resident, began = status("VmRSS"), time.perf_counter()
    model = cpu_host.load_model(config)
    seconds, peak = time.perf_counter() - began, status("VmHWM")
    return seconds, peak - resident - sum(each.size * each.element_size() for each in model.parameters())
