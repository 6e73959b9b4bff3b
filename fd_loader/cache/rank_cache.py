"""One rank's use of the cache: hit or miss, building or saving an entry, and recovering from a damaged one."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import orjson

from fd_loader.cache.checksums import Checksums
from fd_loader.cache.entry import MANIFEST, DamagedError, Entry, EntryError, UnreadableError
from fd_loader.cache.identity import Identity, SourceRecorder
from fd_loader.cache.manifest import describe, signature
from fd_loader.cache.matching import StaleError, UnconfirmedError, check_entry, confirm_by_server, is_stamped
from fd_loader.cache.stamps import add_stamps
from fd_loader.cache.store import Store, remove
from fd_loader.checkpoint.order import in_order
from fd_loader.checkpoint.reading import Checkpoint, PathLike
from fd_loader.checkpoint.writing import SlabObserver, write_shards
from fd_loader.errors import LoaderError, WriteError, logger
from fd_loader.host.forks import after_fork
from fd_loader.host.progress import Progress, reporting
from fd_loader.layouts.fastdeploy import share_for
from fd_loader.pipeline.filler import Filler
from fd_loader.placement import Placement
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.lazy import LazyTensor

log = logger(__name__)

NO_ENTRY = "there is no entry for this rank and these options"
BUILDING = "Building the cache"

Tensors = Mapping[str, LazyTensor]
Outcome = Literal["built", "present", "busy"]
"""This process wrote the entry, another one has written it, or another one is writing it."""


class RankCache:
    """One rank's entry. `cached`, the commands, the plugin and `load_weight_utils` all go through this."""

    def __init__(
        self, source: Checkpoint, rank: Placement, recipe: Recipe, cache_dir: PathLike | None, engine: str | None = None
    ) -> None:
        self.identity = Identity(share_for(source, rank, recipe), recipe, engine)
        # A draft in `mtp/` keeps its entries there, where a server that is given that folder looks for them.
        self.store = Store(self.identity.share.checkpoint.folder, cache_dir)
        self.entry: Entry | None = None
        self.hit = False
        """Whether the entry was there already, and has shown no damage so far."""
        self.miss_reason = NO_ENTRY
        self.unconfirmed: set[Path] = set()
        """Entries that were missed only because of who made them. A loaded server can show that they are right."""
        self._rejected: dict[Path, str] = {}  # with the reason, so that none is checked twice
        self._for_others: set[Path] = set()  # built entries that do not fit this server, and may fit another
        self._replacement: Tensors | None = None
        self._new_lock()
        after_fork(self, RankCache._new_lock)

    def look_up(self) -> bool:
        """Whether an entry holds this content. Sets `entry` if so, and `miss_reason` if not."""
        self.entry, self.hit, self.miss_reason = None, False, NO_ENTRY
        identity, candidates = self.identity, []
        for path in self.store.paths(identity.key):
            try:
                candidates.append(Entry.open(path))
            except EntryError as error:
                self.miss_reason = str(error)
        if len(candidates) > 1:
            # Stamped entries come first, since they need no hashing. This model's own comes last: we report its reason.
            candidates.sort(key=lambda each: each.engine != identity.engine)
            candidates.sort(key=lambda each: (not is_stamped(each, identity), self.store.owns(each, identity.folder)))
        for entry in candidates:
            try:
                if entry.path not in self._rejected:
                    check_entry(entry, identity)
                    self.entry, self.hit = entry, True
                    break
            except StaleError as error:
                self._rejected[entry.path] = str(error)
                if isinstance(error, UnconfirmedError):
                    self.unconfirmed.add(entry.path)
            self.miss_reason = self._rejected[entry.path]
        return self.hit

    def look_up_or_build(self, threads: int | None, progress: Progress) -> None:
        """A cache that cannot be read or written only causes a warning, and leaves `entry` empty."""
        try:
            if not self.look_up():
                level = logging.INFO if self.miss_reason == NO_ENTRY else logging.WARNING
                log.log(level, "cache miss: %s", self.miss_reason)
                self.write(self.identity.planned, threads=threads, progress=progress)
        except (WriteError, UnreadableError) as error:
            log.warning("%s", error)

    def write(
        self,
        tensors: Tensors,
        loaded: SourceRecorder | None = None,
        *,
        threads: int | None,
        progress: Progress,
        observer: SlabObserver | None = None,
    ) -> Outcome:
        """Publish an entry in place of this model's outdated ones.

        A server's parameters come with `loaded`, the record of the reads that made them. A server that is filled
        from this pass is its `observer`. A build waits for a process that is writing the same entry; no server does.
        """
        with self.store.locked(self.identity.key, wait=not (loaded or observer)) as held:
            if not held:
                return "busy"
            if self.look_up():
                return "present"
            size = sum(tensor.nbytes for tensor in tensors.values())
            self._remove_outdated()
            with self.store.publishing(self.identity, size) as (stage, path):
                recorder, checksums = loaded or SourceRecorder(self.identity), Checksums(observer)
                with Filler(None if loaded else recorder) as filler, reporting(progress, BUILDING, size) as advance:
                    write_shards(in_order(tensors), stage, filler, advance, threads=threads, observer=checksums)
                source, stamps = recorder.finish()
                add_stamps(stage, stamps)
                manifest = describe(self.identity, source, tensors, checksums, live=bool(loaded))
                (stage / MANIFEST).write_bytes(orjson.dumps(manifest))
            self.entry = Entry.open(path)
        return "built"

    def confirm(self, parameters: Tensors, loaded: SourceRecorder, threads: int | None) -> bool:
        """Whether an unconfirmed entry equals a loaded server's parameters. If so, it is a hit from now on."""
        return any(confirm_by_server(path, self.identity, parameters, loaded, threads) for path in self.unconfirmed)

    def make_room(self) -> None:
        """Remove what a build would replace, so that free space can be judged ahead."""
        with self.store.locked(self.identity.key, wait=False) as held:
            if held and not self.look_up():
                self._remove_outdated()

    def reject(self, reason: str, *, delete: bool) -> None:
        """Turn a hit into a miss. Other readers of a deleted entry meet its damage too, and recover by themselves."""
        if self.entry:
            self._rejected[self.entry.path] = reason
            if delete:
                with suppress(OSError):  # the folder may be read-only
                    remove(self.entry.path)
            elif not self.entry.saved_live:
                self._for_others.add(self.entry.path)
        self.entry, self.hit, self.miss_reason = None, False, reason

    def tensors(self, *, rebuild: bool, threads: int | None = None) -> Tensors:
        """The entry's tensors, or the source's if there is no entry.

        An entry that turns out to be damaged is deleted in the middle of the load, which goes on from the source or,
        with `rebuild`, from a new entry. Damage is an error only if we cannot compute what a server saved.
        """
        if not (entry := self.entry):
            return self.identity.planned

        def repair(damage: DamagedError) -> Tensors:
            with self._lock:
                if self._replacement is None:
                    log.warning("%s", damage)
                    self.reject(str(damage), delete=True)
                    if rebuild and entry.path not in self.store.paths():
                        self.look_up_or_build(threads, progress=False)
                        self.hit = False
                    planned = self._planned_like(entry, damage)
                    self._replacement = self.entry.tensors(lambda _: planned) if self.entry else planned
                return self._replacement

        return entry.tensors(repair)

    def _planned_like(self, entry: Entry, damage: DamagedError) -> Tensors:
        with suppress(LoaderError):
            if signature(self.identity.planned) == signature(entry.stored):
                return self.identity.planned
        raise damage

    def _remove_outdated(self) -> None:
        for path in self.store.paths(self.identity.key):
            try:
                outdated = self.store.owns(Entry.open(path), self.identity.folder) and path in self._rejected
            except EntryError as error:
                outdated = isinstance(error, DamagedError)
            if outdated and path not in self._for_others:
                with self.store.writing():
                    remove(path)

    def _new_lock(self) -> None:
        self._lock = threading.Lock()
