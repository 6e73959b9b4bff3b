"""`fd-loader cache build|list|verify|prune`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from fd_loader.cache.entry import Entry
from fd_loader.cache.maintenance import Finding, ModelCache
from fd_loader.cache.manifest import built_for
from fd_loader.cache.rank_cache import BUILDING, NO_ENTRY, RankCache
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.cli.options import (
    Commands,
    add_cache_dir,
    add_command,
    add_parallelism,
    add_server,
    cache_of,
    checkpoint_of,
    count,
    own_ranks,
)
from fd_loader.cli.output import print_json, print_rows
from fd_loader.errors import logger
from fd_loader.host.progress import reporting
from fd_loader.placement import Placement
from fd_loader.planning.share import Share
from fd_loader.storage.writer import check_space

log = logger(__name__)

_COLUMNS = ["status", "quantization", "TP rank", "experts", "bytes", "created", "path", "reason"]


def register(commands: Commands) -> None:
    summary = "build and look after the quantized weight cache"
    actions = commands.add_parser("cache", help=summary, description=summary).add_subparsers(required=True)
    parsers = [
        builder := add_command(actions, "build", build, "build each rank's entry, with no GPU"),
        add_command(actions, "list", show, "list a model's entries"),
        add_command(actions, "verify", verify, "check every byte of each entry and of its source"),
        pruner := add_command(actions, "prune", prune, "remove stale and damaged entries, and what killed builds left"),
    ]
    for parser in parsers:
        add_cache_dir(parser)
    pruner.add_argument("--all", action="store_true", help="remove the model's sound entries too")
    add_parallelism(builder)
    builder.add_argument("--threads", type=count, metavar="N")
    add_server(builder, required=True)


def build(options: argparse.Namespace) -> None:
    ranks = own_ranks(options, partial(_planned, options))
    caches = {cache.identity.key: cache for cache in ranks.values()}  # ranks with the same content share an entry
    missed = [cache for cache in caches.values() if not cache.look_up()]
    total = sum(tensor.nbytes for cache in missed for tensor in cache.identity.planned.values())
    for cache in missed:
        cache.make_room()
    if missed:
        with missed[0].store.writing():
            check_space(missed[0].store.folder, total)
    with reporting(None if missed else False, BUILDING, total) as advance:
        for cache in missed:
            if cache.miss_reason != NO_ENTRY:
                log.info("cache miss: %s", cache.miss_reason)
            cache.write(cache.identity.planned, threads=options.threads, progress=advance)
    shared = {rank: caches[cache.identity.key] for rank, cache in ranks.items()}
    rows = [{"rank": r, "status": "present" if c.hit else "built", **_describe(c.entry)} for r, c in shared.items()]
    _report(options, rows, ["rank", "status", "bytes", "path"])


def show(options: argparse.Namespace) -> int:
    found = list(ModelCache(checkpoint_of(options), options.cache_dir).examine(read_weights=False))
    _report(options, _rows(found), _COLUMNS)
    return int(any(finding.status == "unreadable" for finding in found))


def verify(options: argparse.Namespace) -> int:
    cache = ModelCache(checkpoint_of(options), options.cache_dir)
    _report(options, _rows(found := list(cache.examine(read_weights=True))), _COLUMNS)
    if not (statuses := {finding.status for finding in found} - {"other model", "newer"}):
        log.error("nothing to verify: %s holds no entry of this model that we can read", next(iter(cache.stores)))
    return int(statuses != {"ok"})


def prune(options: argparse.Namespace) -> int:
    removed, kept = ModelCache(checkpoint_of(options), options.cache_dir).prune(everything=options.all)
    _report(options, _rows(removed), _COLUMNS, empty="nothing to remove")
    for reason in (unreadable := [finding.reason for finding in kept if finding.status == "unreadable"]):
        log.error("%s", reason)
    return int(bool(unreadable))


def _planned(options: argparse.Namespace, checkpoint: Checkpoint, placement: Placement) -> tuple[Share, RankCache]:
    cache = cache_of(options, checkpoint, placement)
    _ = cache.identity.planned  # so that a rank which cannot be planned is refused before any is built
    return cache.identity.share, cache


def _rows(found: Iterable[Finding]) -> list[dict[str, Any]]:
    return [{"path": str(f.path), **_describe(f.entry), "status": f.status, "reason": f.reason} for f in found]


def _describe(entry: Entry | None) -> dict[str, Any]:
    if entry is None:
        return {}
    placement, recipe = built_for(entry.manifest)
    slots = entry.manifest["options"]["slots"]
    return {
        "path": str(entry.path),
        "quantization": f"{recipe}{', draft' * placement.draft}",
        "tp_size": placement.tp_size,
        "tp_rank": placement.tp_rank,
        "experts": slots[0] if slots else [],
        "bytes": entry.nbytes,
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.manifest["created"])),
        "made_by": entry.manifest["made_by"],
    }


def _report(
    options: argparse.Namespace, rows: list[dict[str, Any]], columns: list[str], empty: str = "no entries"
) -> None:
    if options.json:
        print_json({"entries": rows})
    elif not rows:
        print(empty)
    else:
        ranked = (row | {"TP rank": "{tp_rank} of {tp_size}".format(**row)} if "bytes" in row else row for row in rows)
        print_rows(ranked, *columns, bytes="size")
