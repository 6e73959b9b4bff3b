"""A folder of cache entries, shared by any number of processes."""

from __future__ import annotations

import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from fd_loader.cache.entry import MANIFEST, DamagedError, Entry, NewerFormatError
from fd_loader.cache.identity import Identity, Recorder, path_text
from fd_loader.cache.stamps import add_stamps, read_stamps
from fd_loader.cache.writing import write_entry
from fd_loader.checkpoint.reading import PathLike
from fd_loader.errors import LoaderError, WriteError
from fd_loader.io.progress import Progress, reporting
from fd_loader.io.writer import check_space, publishing
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)

_VARIABLE = "FD_LOADER_CACHE_DIR"

# entry-<key of the options>-<random>: models with equal options can share a folder, and no entry is ever overwritten.
_ENTRY = re.compile(r"entry-([0-9a-f]{20})-[0-9a-f]{8}")
_REMAINS = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]{{12}}\.partial")
_OUR_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|manifest\.json|stamps\.json(\.\w+)?")


class Store:
    NO_ENTRY = "there is no entry for this rank and these options"

    def __init__(self, model: Path, directory: PathLike | None = None) -> None:
        chosen = directory or os.environ.get(_VARIABLE)
        self.folder = Path(chosen).expanduser() if chosen else model / ".cache" / "fd_loader"
        self._private = not chosen

    def paths(self, key: str | None = None) -> list[Path]:
        """The entries, sound or not; all of them, or those for one key."""
        return [path for path in self._matching(_ENTRY, key) if os.path.lexists(path / MANIFEST)]

    def find(self, identity: Identity, accept: Callable[[Entry], bool] = lambda entry: True) -> Entry | str:
        """The entry that holds this content, or else the reason for the miss."""
        reason = self.NO_ENTRY
        candidates = []
        for path in self.paths(identity.key):
            try:
                candidates.append(Entry.open(path))
            except (DamagedError, NewerFormatError) as error:
                reason = str(error)
        # Its own entry comes last, since that one's reason is the one to report; but a trusted one comes first.
        candidates.sort(key=lambda entry: (not self._trusted(entry, identity), self.belongs(entry, identity.folder)))
        for entry in candidates:
            if not accept(entry):
                reason = f"{entry.path} was saved by a server in a form of its own"
            elif difference := self.difference(entry, identity):
                reason = difference
            else:
                return entry
        return reason

    def difference(self, entry: Entry, identity: Identity) -> str | None:
        """How the source differs from the entry's. If it does not, its files' stats are trusted from now on."""
        if self._trusted(entry, identity):
            return identity.difference(entry.source, read_stamps(entry.path))
        before = identity.settled_stamps()
        difference = identity.difference(entry.source, read_stamps(entry.path))
        if difference is None:
            steady = [before[name] for name in entry.source["files"] if identity.stamp(name) == before[name]]
            add_stamps(entry.path, steady)
        return difference

    @contextmanager
    def locked(self, key: str, *, wait: bool = True) -> Iterator[bool]:
        """The right to change a key's entries, and whether it was had. The kernel frees a dead process's lock."""
        from filelock import FileLock, Timeout

        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / f"entry-{key}.lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if wait:
                    log.info("waiting for another process, which is building this entry")
                    lock.acquire()
        try:
            if lock.is_locked:
                with self._writing():
                    for path in self._matching(_REMAINS, key) + self._matching(_ENTRY, key):
                        if _REMAINS.fullmatch(path.name) or not os.path.lexists(path / MANIFEST):
                            remove(path)
            yield lock.is_locked
        finally:
            lock.release()

    def put(
        self,
        identity: Identity,
        tensors: Mapping[str, LazyTensor],
        *,
        loaded: Recorder | None = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Entry:
        """Publish a new entry in place of this model's outdated ones. The caller holds the key's lock."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        path = self.folder / f"entry-{identity.key}-{uuid.uuid4().hex[:8]}"
        with self._writing():
            self._remove_superseded(identity)
            check_space(self.folder, size)
            with publishing(path) as stage, reporting(progress, "Building the cache", size) as advance:
                write_entry(stage, identity, tensors, advance, loaded=loaded, threads=threads)
        return Entry.open(path)

    def belongs(self, entry: Entry, model: Path) -> bool:
        """Whether the entry is this model's to replace, and not that of another which shares the folder."""
        return self._private or entry.source["path"] == path_text(model)

    def make_room(self, identity: Identity) -> None:
        """Remove what a build would replace, so that free space can be judged ahead."""
        with self.locked(identity.key, wait=False) as held, self._writing():
            if held and not isinstance(self.find(identity), Entry):
                self._remove_superseded(identity)

    def require_space(self, size: int) -> None:
        with self._writing():
            check_space(self.folder, size)

    def drop(self, path: Path) -> None:
        """Remove a damaged entry if the folder allows. Whoever is reading it meets the damage too, and recovers."""
        with suppress(OSError):
            remove(path)

    def clear_remains(self) -> None:
        """Remove what killed builds left. Running builds are left alone."""
        for key in {key_of(path) for path in self._matching(_REMAINS, None)}:
            with self.locked(key, wait=False):
                pass

    def _matching(self, pattern: re.Pattern[str], key: str | None) -> list[Path]:
        try:
            with os.scandir(self.folder) as found:
                names = [item.name for item in found if item.is_dir(follow_symlinks=False)]
        except OSError:  # there is no cache yet, or none that we may read
            return []
        return [self.folder / name for name in sorted(names) if (m := pattern.fullmatch(name)) and key in (None, m[1])]

    def _trusted(self, entry: Entry, identity: Identity) -> bool:
        stamps = set(read_stamps(entry.path))
        return all(name in identity.files and identity.stamp(name) in stamps for name in entry.source["files"])

    def _remove_superseded(self, identity: Identity) -> None:
        for path in self.paths(identity.key):
            try:
                superseded = self.belongs(Entry.open(path), identity.folder)
            except LoaderError as error:
                superseded = isinstance(error, DamagedError)
            if superseded:
                remove(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, WriteError, NotImplementedError) as error:  # the last: a file system without locks
            raise WriteError(
                f"the cache cannot be written: {error}; move it with --cache-dir or {_VARIABLE}"
            ) from error


def key_of(path: Path) -> str:
    return path.name.split("-")[1]


def remove(path: Path) -> None:
    """Delete an entry, or what is left of one, but nothing that someone else has put into its folder."""
    with suppress(FileNotFoundError):
        for name in sorted(os.listdir(path), key=lambda name: name != MANIFEST):
            if _OUR_FILES.fullmatch(name):
                (path / name).unlink(missing_ok=True)
        if not os.listdir(path):
            path.rmdir()
