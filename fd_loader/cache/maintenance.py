"""The state of all entries of a model and its draft, and removing those that are of no use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fd_loader.cache.entry import DamagedError, Entry, EntryError, NewerFormatError, UnreadableError
from fd_loader.cache.identity import Identity
from fd_loader.cache.manifest import built_for
from fd_loader.cache.matching import check_entry
from fd_loader.cache.store import Store, key_of, read_receipt, remove
from fd_loader.checkpoint.rank_inputs import DRAFT_FOLDER
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError, os_errors
from fd_loader.host.progress import reporting
from fd_loader.layouts.fastdeploy import share_for

_STATUSES = {DamagedError: "damaged", NewerFormatError: "newer", UnreadableError: "unreadable"}


class Finding(NamedTuple):
    path: Path
    """Of the entry or, if that is missing, of its receipt."""
    status: str
    reason: str | None = None
    entry: Entry | None = None


class ModelCache:
    def __init__(self, checkpoint: Checkpoint, cache_dir: Path | None) -> None:
        self._checkpoint = checkpoint
        self._models = checkpoint.folder, checkpoint.folder / DRAFT_FOLDER
        self.stores = {store.folder: store for store in (Store(model, cache_dir) for model in self._models)}
        """The model's, and its draft's if that is another."""

    def examine(self, *, read_weights: bool) -> Iterator[Finding]:
        for store in self.stores.values():
            yield from (found := [self._examine(store, path, read_weights) for path in store.paths()])
            for receipt in {key_of(path): path for path in self._receipts_without_entry(store, found)}.values():
                yield Finding(receipt, "missing", f"the entry for {read_receipt(receipt)} was built, and is gone")

    def prune(self, *, everything: bool) -> tuple[list[Finding], list[Finding]]:
        """What was removed, and what was kept. `everything` includes the model's sound entries."""
        for store in self.stores.values():
            store.clear_remains()
        found = list(self.examine(read_weights=not everything))
        unwanted = {"damaged", "stale", "missing", *["ok"] * everything}
        removed, kept = [f for f in found if f.status in unwanted], [f for f in found if f.status not in unwanted]
        for path in (finding.path for finding in removed if finding.status != "missing"):
            with self.stores[path.parent].locked(key_of(path)), os_errors("remove", path):
                remove(path)
        for store in self.stores.values():
            for receipt in self._receipts_without_entry(store, kept):
                with os_errors("remove", receipt):
                    receipt.unlink(missing_ok=True)
        return removed, kept

    def _receipts_without_entry(self, store: Store, found: Sequence[Finding]) -> list[Path]:
        keys = {key_of(f.path) for f in found if f.status != "other model" and f.path.parent == store.folder}
        return sorted({path for model in self._models for path in store.receipts(model) if key_of(path) not in keys})

    def _examine(self, store: Store, path: Path, read_weights: bool) -> Finding:
        entry = None
        try:
            placement, recipe = built_for((entry := Entry.open(path)).manifest)
            try:
                # Only a server can tell whether its engine is the one that saved an entry.
                identity = Identity(share_for(self._checkpoint, placement, recipe), recipe, entry.engine)
                check_entry(entry, identity, rehash=read_weights)
            except LoaderError as error:  # in a shared folder, the entry may still be good for another model
                own = any(store.owns(entry, model) for model in self._models)
                return Finding(path, "stale", str(error), entry) if own else Finding(path, "other model", None, entry)
            if read_weights:
                with reporting(None, "Verifying", entry.nbytes) as advance:
                    entry.verify(advance)
        except EntryError as error:
            return Finding(path, _STATUSES[type(error)], str(error), entry)
        return Finding(path, "ok", None, entry)
