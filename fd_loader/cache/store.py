"""A folder of cache entries, shared by any number of processes."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fd_loader.cache.entry import MANIFEST, DamagedError, Entry, NewerFormatError, UnreadableError
from fd_loader.cache.entry_writing import write_entry
from fd_loader.cache.identity import Identity, Recorder, path_text
from fd_loader.cache.locking import Lock, locking
from fd_loader.cache.matching import difference, is_stamped
from fd_loader.cache.receipts import RECEIPT, tag_of, write_receipt
from fd_loader.checkpoint.reading import PathLike
from fd_loader.errors import LoaderError, WriteError
from fd_loader.host.progress import Progress, reporting
from fd_loader.storage.writer import check_space, publishing
from fd_loader.tensor.lazy import LazyTensor

_VARIABLE = "FD_LOADER_CACHE_DIR"

# entry-<key of the options>-<random>: models with equal options can share a folder, and no entry is ever overwritten.
_ENTRY = re.compile(r"entry-([0-9a-f]{20})-[0-9a-f]{8}")
_REMAINS = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]{{12}}\.partial")
_OUR_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|manifest\.json|(stamps|source-[0-9a-f]{16})\.json(\.\w+)?"
)
_ABANDONED = 3600  # seconds without a write, after which a build counts as dead where no lock can tell


class Store:
    NO_ENTRY = "there is no entry for this rank and these options"

    def __init__(self, model: Path, directory: PathLike | None = None) -> None:
        chosen = directory or os.environ.get(_VARIABLE)
        self.folder = Path(chosen).expanduser() if chosen else model / ".cache" / "fd_loader"
        self._private = not chosen

    def paths(self, key: str | None = None) -> list[Path]:
        """The entries, sound or not; all of them, or those for one key."""
        return [path for path in self._folders(_ENTRY, key) if not _lacks_manifest(path)]

    def receipts(self, model: Path) -> list[Path]:
        """One for each key under which an entry was published for this model, and not pruned."""
        found = filter(None, map(RECEIPT.fullmatch, self._names()))
        return [self.folder / name[0] for name in found if self._private or name[2] == tag_of(model)]

    def find(self, identity: Identity) -> Entry | str:
        """The entry that holds this content, or else the reason for the miss."""
        reason = self.NO_ENTRY
        candidates = []
        for path in self.paths(identity.key):
            try:
                candidates.append(Entry.open(path))
            except (DamagedError, NewerFormatError, UnreadableError) as error:
                reason = str(error)
        if len(candidates) > 1:
            # Its own entry comes last, since that one's reason is the one to report; but a stamped one comes first.
            candidates.sort(key=lambda entry: (not is_stamped(entry, identity), self.belongs(entry, identity.folder)))
        for entry in candidates:
            if not (found := identity.misses.get(entry.path) or difference(entry, identity)):
                return entry
            reason = identity.misses[entry.path] = found
        return reason

    @contextmanager
    def locked(self, key: str, *, wait: bool = True) -> Iterator[bool]:
        """Whether a key's entries are ours to change.

        Where the file system has no locks they always are. Two processes may then build at once, each its own copy.
        """
        with ExitStack() as resources:
            with self._writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = resources.enter_context(locking(self.folder / f"entry-{key}.lock", wait=wait))
                for path in self._folders(_REMAINS, key) + list(filter(_lacks_manifest, self._folders(_ENTRY, key))):
                    if lock is Lock.HELD or (lock is Lock.UNSUPPORTED and _is_abandoned(path)):
                        remove(path)
            yield lock is not Lock.BUSY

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
            write_receipt(self.folder, identity)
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
        for key in {key_of(path) for path in self._folders(_REMAINS, None)}:
            with self.locked(key, wait=False):
                pass

    def _names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.folder))
        except (FileNotFoundError, NotADirectoryError):  # there is no cache yet
            return []
        except OSError as error:
            raise UnreadableError(f"cannot read the cache {self.folder}: {error.strerror or error}") from error

    def _folders(self, pattern: re.Pattern[str], key: str | None) -> list[Path]:
        named = [self.folder / name for name in self._names() if (m := pattern.fullmatch(name)) and key in (None, m[1])]
        return [path for path in named if not os.path.islink(path) and not os.path.isfile(path)]

    def _remove_superseded(self, identity: Identity) -> None:
        for path in self.paths(identity.key):
            try:
                superseded = self.belongs(Entry.open(path), identity.folder) and path in identity.misses
            except LoaderError as error:
                superseded = isinstance(error, DamagedError)
            if superseded:
                remove(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, WriteError) as error:
            raise WriteError(
                f"the cache cannot be written: {error}; move it with --cache-dir or {_VARIABLE}"
            ) from error


def key_of(path: Path) -> str:
    return path.name.split("-")[1]


def _lacks_manifest(entry: Path) -> bool:
    """False where we may not look, so that such an entry is reported and not taken for remains."""
    try:
        os.lstat(entry / MANIFEST)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _is_abandoned(folder: Path) -> bool:
    with suppress(FileNotFoundError):  # it has just been published
        return all(time.time() - path.lstat().st_mtime > _ABANDONED for path in (folder, *folder.iterdir()))
    return False


def remove(path: Path) -> None:
    """Delete an entry, or what is left of one, but nothing that someone else has put into its folder."""
    with suppress(FileNotFoundError):
        for name in sorted(os.listdir(path), key=lambda name: name != MANIFEST):
            if _OUR_FILES.fullmatch(name):
                (path / name).unlink(missing_ok=True)
        if not os.listdir(path):
            path.rmdir()
