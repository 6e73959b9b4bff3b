"""`fd-loader load`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from fd_loader.cache import CachedTensors
from fd_loader.cache.rank_cache import RankCache
from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.cli.options import (
    Commands,
    add_cache_dir,
    add_command,
    add_parallelism,
    add_server,
    cache_of,
    count,
    own_ranks,
)
from fd_loader.cli.output import print_json, print_rows
from fd_loader.layouts import checkpoint as layout
from fd_loader.loading.delivery import stream
from fd_loader.placement import Placement
from fd_loader.planning.share import Share, share_of
from fd_loader.storage.routes import reading
from fd_loader.tensor.lazy import LazyTensor

_COLUMNS = ("rank", "tensors", "bytes", "bytes_read", "seconds", "gb_per_s", "cache", "io")
_Plan = Mapping[str, LazyTensor] | RankCache


def register(commands: Commands) -> None:
    parser = add_command(
        commands, "load", run, "load each rank (with --quantization, from the cache) and report its speed"
    )
    add_parallelism(parser)
    add_server(parser, required=False)
    add_cache_dir(parser)
    parser.add_argument("--framework", choices=["paddle", "numpy"], help="default: paddle if it is installed")
    parser.add_argument("--threads", type=count, metavar="N")


def run(options: argparse.Namespace) -> None:
    plans = own_ranks(options, partial(_plan, options))
    framework = options.framework or ("paddle" if find_spec("paddle") else "numpy")
    reports = [{"rank": rank, **_measure(tensors, framework, options.threads)} for rank, tensors in plans.items()]
    if options.json:
        print_json({"framework": framework, "ranks": reports})
    else:
        print_rows(reports, *_COLUMNS, bytes="loaded", bytes_read="read", gb_per_s="GB/s")


def _plan(options: argparse.Namespace, checkpoint: Checkpoint, placement: Placement) -> tuple[Share, _Plan]:
    if options.quantization:
        cache = cache_of(options, checkpoint, placement)
        return cache.identity.share, cache
    share = share_of(rank_inputs(checkpoint, placement))
    return share, layout.tensors(share, dtype=options.dtype)


def _measure(plan: _Plan, framework: str, threads: int | None) -> dict[str, Any]:
    """Stream the tensors and drop them, as a server does once each is on its device."""
    tensors = CachedTensors(plan, threads) if isinstance(plan, RankCache) else plan
    with reading(None) as routes:
        pairs = stream(tensors, framework=framework, threads=threads)
    began = time.perf_counter()
    loaded = sum(1 for _ in pairs)
    seconds = time.perf_counter() - began
    held = sum(tensor.nbytes for tensor in tensors.values())
    return {
        "tensors": loaded,
        "bytes": held,
        "bytes_read": sum(routes.taken.values()),
        "io": str(routes),
        "cache": ("hit" if tensors.hit else "miss") if isinstance(tensors, CachedTensors) else "off",
        "seconds": seconds,
        "gb_per_s": held / seconds / 1e9,
    }
