"""A folder of cache entries, shared by any number of processes."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fd_loader.cache.entry import MANIFEST, Entry, UnreadableError
from fd_loader.cache.identity import Identity, path_text
from fd_loader.checkpoint.hashing import hash_value
from fd_loader.checkpoint.reading import PathLike
from fd_loader.errors import WriteError
from fd_loader.storage.files import opened
from fd_loader.storage.locking import Lock, locking
from fd_loader.storage.writer import check_space, publishing

_VARIABLE = "FD_LOADER_CACHE_DIR"

# entry-<key of the options>-<random>: models with equal options can share a folder, and no entry is ever overwritten.
_ENTRY = re.compile(r"entry-([0-9a-f]{20})-[0-9a-f]{8}")
_REMAINS = re.compile(rf"\.{_ENTRY.pattern}\.[0-9a-f]{{12}}\.partial")
# A receipt outlives its entry, and so shows that one was deleted. The entries that are left cannot show that, since a
# node's cache may rightly hold only its own ranks. Its name has the key and a hash of the model's path.
_RECEIPT = re.compile(r"entry-([0-9a-f]{20})-([0-9a-f]{8})\.txt")
_OUR_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|manifest\.json|(stamps|source-[0-9a-f]{16})\.json(\.\w+)?"
)
_ABANDONED = 3600  # seconds without a write, after which a build counts as dead where no lock can tell


class Store:
    def __init__(self, model: Path, directory: PathLike | None = None) -> None:
        chosen = directory or os.environ.get(_VARIABLE)
        self.folder = Path(chosen).expanduser() if chosen else model / ".cache" / "fd_loader"
        self._private = not chosen

    def paths(self, key: str | None = None) -> list[Path]:
        """The entries, sound or not; all of them, or those for one key."""
        return [path for path in self._folders(_ENTRY, key) if not _lacks_manifest(path)]

    def receipts(self, model: Path) -> list[Path]:
        """One for each key under which an entry was published for this model, and not pruned."""
        found = filter(None, map(_RECEIPT.fullmatch, self._names()))
        return [self.folder / name[0] for name in found if self._private or name[2] == _model_tag(model)]

    @contextmanager
    def locked(self, key: str, *, wait: bool = True) -> Iterator[bool]:
        """Whether a key's entries are ours to change.

        Where the file system has no locks they always are. Two processes may then build at once, each its own copy.
        """
        with ExitStack() as resources:
            with self.writing():
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = resources.enter_context(locking(self.folder / f"entry-{key}.lock", wait=wait))
                for path in self._folders(_REMAINS, key) + list(filter(_lacks_manifest, self._folders(_ENTRY, key))):
                    if lock is Lock.HELD or (lock is Lock.UNSUPPORTED and _is_abandoned(path)):
                        remove(path)
            yield lock is not Lock.BUSY

    @contextmanager
    def publishing(self, identity: Identity, size: int) -> Iterator[tuple[Path, Path]]:
        """A hidden folder to write an entry in, and the path that it gets when complete. The caller holds the lock."""
        path, rank = self.folder / f"entry-{identity.key}-{uuid.uuid4().hex[:8]}", identity.share.placement
        experts = f", EP rank {rank.ep_rank} of {rank.ep_size}" * (rank.ep_size > 1)
        text = f"TP rank {rank.tp_rank} of {rank.tp_size}{experts}, {identity.recipe}{', draft' * rank.draft}\n"
        receipt = self.folder / f"entry-{identity.key}-{_model_tag(identity.folder)}.txt"
        with self.writing():
            check_space(self.folder, size)
            with publishing(path) as stage:
                yield stage, path
            if not receipt.exists():  # it may be another user's
                receipt.write_text(text)

    def owns(self, entry: Entry, model: Path) -> bool:
        """Whether the entry is this model's to replace, and not that of another which shares the folder."""
        return self._private or entry.source["path"] == path_text(model)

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

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, WriteError) as error:
            raise WriteError(
                f"the cache cannot be written: {error}; move it with --cache-dir or {_VARIABLE}"
            ) from error


def key_of(path: Path) -> str:
    return path.name.split("-")[1]


def read_receipt(path: Path) -> str:
    with opened(path) as (_, stream):
        return stream.read(200).decode(errors="replace").strip()


def _model_tag(model: Path) -> str:
    return hash_value(path_text(model))[:8]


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
