"""`fd-loader load`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from fd_loader.cli.options import Commands, add_command, add_parallelism, checkpoint_of, count, placements_of
from fd_loader.cli.output import print_json, print_table, size
from fd_loader.layouts import plan
from fd_loader.runtime.loading import stream
from fd_loader.tensor.lazy import LazyTensor


def register(commands: Commands) -> None:
    parser = add_command(commands, "load", run, "load each rank in turn, and report its bytes and speed")
    add_parallelism(parser)
    parser.add_argument("--framework", choices=["paddle", "numpy"], help="default: paddle if it is installed")
    parser.add_argument("--threads", type=count, metavar="N")


def run(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    plans = {rank: plan(checkpoint, placement) for rank, placement in placements_of(options).items()}
    framework = options.framework or ("paddle" if find_spec("paddle") else "numpy")
    reports = [{"rank": rank, **_measure(tensors, framework, options.threads)} for rank, tensors in plans.items()]
    if options.json:
        print_json({"framework": framework, "ranks": reports})
        return
    rows = [
        (
            r["rank"],
            r["tensors"],
            size(r["bytes"]),
            size(r["bytes_read"]),
            f"{r['seconds']:.3f}",
            f"{r['gb_per_s']:.2f}",
        )
        for r in reports
    ]
    print_table([("rank", "tensors", "loaded", "read", "seconds", "GB/s"), *rows])


def _measure(tensors: Mapping[str, LazyTensor], framework: str, threads: int | None) -> dict[str, Any]:
    """Stream the tensors and drop them, as a server does once each is on its device."""
    requests: list[int] = []
    pairs = stream(
        tensors, framework=framework, threads=threads, observer=lambda _, __, data: requests.append(len(data))
    )
    began = time.perf_counter()
    loaded = sum(1 for _ in pairs)
    seconds = time.perf_counter() - began
    held = sum(tensor.nbytes for tensor in tensors.values())
    return {
        "tensors": loaded,
        "bytes": held,
        "bytes_read": sum(requests),
        "seconds": seconds,
        "gb_per_s": held / seconds / 1e9,
    }
