"""`fd-loader shard`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from fd_loader.checkpoint.gguf import stage_config
from fd_loader.checkpoint.kv_scales import find_scales
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.checkpoint.writing import copy_companions, staging, write_shards
from fd_loader.cli.options import Commands, add_command, add_parallelism, checkpoint_of
from fd_loader.cli.output import print_json, print_table, size
from fd_loader.cli.signals import unwinding_on_signals
from fd_loader.errors import LoaderError
from fd_loader.layouts import checkpoint as layout
from fd_loader.planning.share import Share
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.lazy import LazyTensor
from fd_loader.tensor.order import in_order


def register(commands: Commands) -> None:
    parser = add_command(commands, "shard", run, "write a rank<N> folder for each tensor-parallel rank")
    parser.add_argument("output", type=Path, help="a new folder, or one that holds no weights")
    add_parallelism(parser, ranks=False)


@unwinding_on_signals()
def run(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    if len(checkpoint.ranks) > 1:
        raise LoaderError(f"{checkpoint.folder} is cut into {len(checkpoint.ranks)} ranks already")
    ranks = [_rank_tensors(checkpoint, options, rank) for rank in range(options.tensor_parallel_size)]
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in ranks]
    with staging(options.output, sum(sizes), "Sharding") as (stage, filler, advance):
        copy_companions(checkpoint.folder, stage, options.output)
        stage_config(checkpoint.config, stage, options.output)
        for rank, tensors in enumerate(ranks):
            (stage / f"rank{rank}").mkdir()
            write_shards(in_order(tensors), stage / f"rank{rank}", filler, advance)
    reports: list[dict[str, Any]] = [
        {"rank": rank, "path": str(options.output / f"rank{rank}"), "tensors": len(ranks[rank]), "bytes": count}
        for rank, count in enumerate(sizes)
    ]
    if options.json:
        print_json({"ranks": reports})
    else:
        rows = [(r["path"], r["tensors"], size(r["bytes"])) for r in reports]
        print_table([("folder", "tensors", "size"), *rows])


def _rank_tensors(checkpoint: Checkpoint, options: argparse.Namespace, rank: int) -> dict[str, LazyTensor]:
    """The main model and any draft block. For expert parallelism, every folder holds all experts, whole."""
    placement = Placement(
        tp_size=options.tensor_parallel_size, tp_rank=rank, sequence_parallel=options.sequence_parallel
    )
    main = Share(checkpoint, placement, whole_experts=options.enable_expert_parallel)
    tensors = layout.tensors(main)
    if main.has_draft:
        draft = Share(checkpoint, replace(placement, draft=True), whole_experts=options.enable_expert_parallel)
        tensors |= layout.tensors(draft)
    if find_scales(checkpoint.folder):  # it is copied, since FastDeploy reads the file
        for name in main.file_scales:
            tensors.pop(name, None)
    return tensors
