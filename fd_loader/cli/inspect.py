"""`fd-loader inspect`."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from operator import attrgetter
from typing import Any

from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.cli.options import Commands, add_command, add_parallelism, checkpoint_of, placements_of
from fd_loader.cli.output import print_json, print_rows, print_table, size
from fd_loader.errors import listing
from fd_loader.planning.share import Share
from fd_loader.planning.sizes import RankSize, rank_sizes


def register(commands: Commands) -> None:
    add_parallelism(add_command(commands, "inspect", run, "describe a checkpoint and what each rank would read"))


def run(options: argparse.Namespace) -> None:
    checkpoint = checkpoint_of(options)
    if len(checkpoint.ranks) > 1 and options.tensor_parallel_size == 1:
        options.tensor_parallel_size = len(checkpoint.ranks)
    placements = placements_of(options)
    sizes: dict[int, RankSize] = {}
    for stored in range(len(checkpoint.ranks)):  # each rank folder serves the ranks of one TP rank
        served = {rank: each for rank, each in placements.items() if each.tp_rank % len(checkpoint.ranks) == stored}
        if served:
            inputs = rank_inputs(checkpoint, next(iter(served.values())))
            sizes |= zip(served, rank_sizes(inputs, list(served.values())), strict=True)
    report = _describe(checkpoint, next(iter(sizes.values())).share)
    report["ranks"] = [_describe_rank(rank, sizes[rank]) for rank in placements]
    if options.json:
        print_json(report)
    else:
        _print(report)


def _describe(checkpoint: Checkpoint, share: Share) -> dict[str, Any]:
    by_dtype: Counter[Any] = Counter()
    for (dtype, shape), count in Counter(map(attrgetter("dtype", "shape"), checkpoint.tensors.values())).items():
        by_dtype[dtype] += count * math.prod(shape) * dtype.itemsize
    counts, redundant = share.experts.counts, share.placement.redundant_experts
    slots = [count + redundant for own in share.experts.layer_counts for count in own]
    return {
        "path": str(checkpoint.folder),
        "model_type": checkpoint.config.text("model_type") or None,
        "family": None if share.index.no_rules else share.index.family,
        "no_rules": share.index.no_rules or None,
        "files": sum(len(rank.files) for rank in checkpoint.ranks),
        "tensors": len(checkpoint),
        "bytes": by_dtype.total(),
        "dtypes": {(dtype.names or [dtype.name])[0]: count for dtype, count in by_dtype.most_common()},
        "quantization": checkpoint.config.stored_method(routed=True) or None,
        "layers": len(share.stage_layers),
        "experts": list(counts or share.experts.unlocated),
        "draft": share.has_draft,
        "tp_sizes": share.tp_sizes(),
        "ep_sizes": [n for n in range(1, min(slots, default=1) + 1) if not any(count % n for count in slots)],
        "most_ep_size": min(slots, default=1),
    }


def _describe_rank(rank: int, held: RankSize) -> dict[str, Any]:
    share, placement = held.share, held.share.placement
    return {
        "rank": rank,
        "tp_rank": placement.tp_rank,
        "ep_rank": placement.ep_rank,
        "experts": share.experts.slots(share.experts.layers[0]) if share.experts.counts else [],
        "tensors": held.tensors,
        "bytes": held.bytes,
        "bytes_read": held.bytes_read,
    }


def _print(report: dict[str, Any]) -> None:
    ep_sizes = f"{listing(report['ep_sizes'], 20)} (unequal shares: up to {report['most_ep_size']})"
    facts = {
        "path": report["path"],
        "model": report["model_type"] or "unknown",
        "loads uncut": report["no_rules"],
        "size": f"{size(report['bytes'])} in {report['tensors']} tensors and {report['files']} file(s)",
        "types": ", ".join(f"{name} {size(count)}" for name, count in report["dtypes"].items()),
        "quantized": report["quantization"],
        "layers": f"{report['layers']}{' and a draft block' if report['draft'] else ''}",
        "experts": " + ".join(map(str, report["experts"])),
        "TP sizes": listing(report["tp_sizes"], 20),
        "EP sizes": ep_sizes if report["experts"] else None,
    }
    print_table((label, fact) for label, fact in facts.items() if fact)
    print()
    columns = ("rank", "tp_rank", "experts", "tensors", "bytes", "bytes_read")
    print_rows(report["ranks"], *columns, tp_rank="TP rank", bytes="holds", bytes_read="reads")
