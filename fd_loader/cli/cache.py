"""`fd-loader cache build|list|verify|prune`."""

from __future__ import annotations

import argparse
import logging
import time
from functools import partial
from pathlib import Path
from typing import Any

from fd_loader.cache import Request
from fd_loader.cache.entry import DamagedError, Entry, NewerFormatError, UnreadableError
from fd_loader.cache.identity import Identity
from fd_loader.cache.matching import difference
from fd_loader.cache.receipts import read_receipt
from fd_loader.cache.store import Store, key_of, remove
from fd_loader.checkpoint.hub import locate
from fd_loader.checkpoint.rank_inputs import DRAFT_FOLDER
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.cli.options import (
    Commands,
    add_cache_dir,
    add_command,
    add_parallelism,
    add_server,
    checkpoint_of,
    count,
    own_ranks,
    request_of,
)
from fd_loader.cli.output import number_ranges, print_json, print_table, size
from fd_loader.errors import LoaderError, os_errors
from fd_loader.host.progress import reporting
from fd_loader.layouts.fastdeploy import share_for
from fd_loader.placement import Placement
from fd_loader.planning.share import Share

log = logging.getLogger(__name__)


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
    requests = own_ranks(options, partial(_planned, options))
    distinct = {request.identity.key: request for request in requests.values()}
    found = {key: request.find() for key, request in distinct.items()}
    sizes = {key: _nbytes(distinct[key]) for key, entry in found.items() if not isinstance(entry, Entry)}
    if sizes:
        for key in sizes:
            distinct[key].store.make_room(distinct[key].identity)
        next(iter(distinct.values())).store.require_space(sum(sizes.values()))

    built = set()
    with reporting(None if sizes else False, "Building the cache", sum(sizes.values())) as advance:
        for key in sizes:
            if found[key] != Store.NO_ENTRY:
                log.info("cache miss: %s", found[key])
            found[key], fresh = distinct[key].build(threads=options.threads, progress=advance)
            built |= {key} if fresh else set()

    rows = []
    for rank, request in requests.items():
        entry = found[key := request.identity.key]
        assert isinstance(entry, Entry)
        rows.append({"rank": rank, "status": "built" if key in built else "present", **_describe(entry)})
    _report(options, rows, ["rank", "status", "size", "path"])


def show(options: argparse.Namespace) -> int:
    rows = _survey(options, read_weights=False)
    _report(options, rows, _COLUMNS)
    return int(any(row["status"] == "unreadable" for row in rows))


def verify(options: argparse.Namespace) -> int:
    rows = _survey(options, read_weights=True)
    _report(options, rows, _COLUMNS)
    statuses = {row["status"] for row in rows}
    if statuses <= _NOT_OURS:
        log.error("nothing to verify: %s holds no entry of this model that we can read", _stores(options)[0].folder)
    return int(statuses - _NOT_OURS != {"ok"})


def prune(options: argparse.Namespace) -> int:
    stores = {store.folder: store for store in _stores(options)}
    for store in stores.values():
        store.clear_remains()
    surveyed = _survey(options, read_weights=not options.all)
    unwanted = {"damaged", "stale", "missing", *["ok"] * options.all}
    for path in [Path(row["path"]) for row in surveyed if row["status"] in unwanted - {"missing"}]:
        with stores[path.parent].locked(key_of(path)), os_errors("remove", path):
            remove(path)
    kept = [row for row in surveyed if row["status"] not in unwanted]
    for store in stores.values():
        for receipt in _receipts_without_entry(store, _model_folder(options), kept):
            with os_errors("remove", receipt):
                receipt.unlink(missing_ok=True)
    _report(options, [row for row in surveyed if row["status"] in unwanted], _COLUMNS, empty="nothing to remove")
    for reason in (unreadable := [row["reason"] for row in kept if row["status"] == "unreadable"]):
        log.error("%s", reason)
    return int(bool(unreadable))


_COLUMNS = ["status", "quantization", "TP rank", "experts", "size", "created", "path", "reason"]
_FAULTS = {DamagedError: "damaged", NewerFormatError: "newer", UnreadableError: "unreadable"}
_NOT_OURS = {"other model", "newer"}


def _planned(options: argparse.Namespace, checkpoint: Checkpoint, placement: Placement) -> tuple[Share, Request]:
    request = request_of(options, checkpoint, placement)
    _ = request.identity.planned  # every rank is refused before any is built
    return request.identity.share, request


def _nbytes(request: Request) -> int:
    return sum(tensor.nbytes for tensor in request.identity.planned.values())


def _model_folder(options: argparse.Namespace) -> Path:
    location = locate(options.model, options.revision)
    return location if location.is_dir() else location.parent


def _stores(options: argparse.Namespace) -> list[Store]:
    """The model's, and its draft's if that is another."""
    folder = _model_folder(options)
    main, draft = (Store(each, options.cache_dir) for each in (folder, folder / DRAFT_FOLDER))
    return [main] if draft.folder == main.folder else [main, draft]


def _survey(options: argparse.Namespace, read_weights: bool) -> list[dict[str, Any]]:
    checkpoint, rows = checkpoint_of(options), []
    for store in _stores(options):
        rows += (own := [_examine(store, path, checkpoint, read_weights) for path in store.paths()])
        for receipt in {key_of(path): path for path in _receipts_without_entry(store, checkpoint.folder, own)}.values():
            reason = f"the entry for {read_receipt(receipt)} was built, and is gone"
            rows.append({"path": str(receipt), "status": "missing", "reason": reason})
    return rows


def _receipts_without_entry(store: Store, model: Path, rows: list[dict[str, Any]]) -> list[Path]:
    """The receipts of the model and its draft for which the rows have no entry."""
    entries = [Path(row["path"]) for row in rows if row["status"] != "other model"]
    keys = {key_of(path) for path in entries if path.parent == store.folder}
    receipts = {*store.receipts(model), *store.receipts(model / DRAFT_FOLDER)}
    return sorted(path for path in receipts if key_of(path) not in keys)


def _examine(store: Store, path: Path, checkpoint: Checkpoint, read_weights: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"path": str(path)}
    try:
        entry = Entry.open(path)
        row |= _describe(entry)
        row["status"], row["reason"] = _standing(store, entry, checkpoint, read_weights)
        if read_weights and row["status"] == "ok":
            with reporting(None, "Verifying", entry.nbytes) as advance:
                entry.verify(advance)
    except (DamagedError, NewerFormatError, UnreadableError) as error:
        row |= {"status": _FAULTS[type(error)], "reason": str(error)}
    return row


def _standing(store: Store, entry: Entry, checkpoint: Checkpoint, rehash: bool) -> tuple[str, str | None]:
    """Whether the entry is good for this model. In a shared folder, one that is not may be good for another."""
    try:
        recipe, placement = entry.request()
        # Only a server can tell whether its engine is the one that saved an entry.
        identity = Identity(share_for(checkpoint, placement, recipe), recipe, entry.engine)
        reason = difference(entry, identity, rehash=rehash)
    except LoaderError as error:
        reason = str(error)
    if reason is None:
        return "ok", None
    own = any(store.belongs(entry, folder) for folder in (checkpoint.folder, checkpoint.folder / DRAFT_FOLDER))
    return ("stale", reason) if own else ("other model", None)


def _describe(entry: Entry) -> dict[str, Any]:
    recipe, placement = entry.request()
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
        print_table([columns, *([_cell(row, column) for column in columns] for row in rows)])


def _cell(row: dict[str, Any], column: str) -> object:
    if "bytes" in row:
        shown = {
            "size": size(row["bytes"]),
            "TP rank": f"{row['tp_rank']} of {row['tp_size']}",
            "experts": number_ranges(row["experts"]),
        }
        row = row | shown
    return "" if row.get(column) is None else row[column]
