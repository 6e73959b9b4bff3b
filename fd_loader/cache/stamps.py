"""What has been learnt about an entry since it was written. Losing it only costs learning it again.

It is kept in the entry's folder or, if that cannot be written, in a folder of the user's own.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from fd_loader.cache.entry import Entry
from fd_loader.cache.manifest import check_source
from fd_loader.checkpoint.hashing import hash_value, our_code
from fd_loader.errors import LoaderError, logger
from fd_loader.formats.jsonfile import read_json

log = logger(__name__)

_STAMPS = "stamps.json"
_REVOKED = "not "
_ENGINE = "engine "
_MOST_STAMPS = 20_000


def read_stamps(entry: Path) -> set[str]:
    stamps = set(_listed(entry))
    return {stamp for stamp in stamps if _REVOKED + stamp not in stamps}


def add_stamps(entry: Path, stamps: Collection[str]) -> None:
    _replace(entry, [_REVOKED + stamp for stamp in stamps], stamps)


def revoke_stamps(entry: Path, stamps: Collection[str]) -> None:
    """Each gets a second stamp that cancels it, since the first may lie in a cache that is read-only."""
    _replace(entry, stamps, [_REVOKED + stamp for stamp in stamps])


def read_engines(entry: Entry) -> set[str]:
    """The engines that saved the entry or have been served from it."""
    noted = {stamp.removeprefix(_ENGINE) for stamp in read_stamps(entry.path) if stamp.startswith(_ENGINE)}
    return noted | ({entry.engine} if entry.engine else set())


def add_engine(entry: Entry, engine: str) -> None:
    add_stamps(entry.path, [_ENGINE + engine])


def read_confirmed_source(entry: Entry, engine: str | None) -> Any:
    """The source from which our code has been seen to make the entry's bytes, alone or with an engine; or None."""
    for note in _read(entry.path, f"source-{_maker_hash(engine)}.json"):
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            if note["checksum"] == _checksum(entry, engine, note["source"]):
                check_source(note["source"])
                return note["source"]
    return None


def add_confirmed_source(entry: Entry, engine: str | None, source: Mapping[str, Any], stamps: Collection[str]) -> None:
    note = {"source": source, "checksum": _checksum(entry, engine, source)}
    _write(entry.path, f"source-{_maker_hash(engine)}.json", note)
    add_stamps(entry.path, stamps)


def _maker_hash(engine: str | None) -> str:
    return hash_value([our_code(), engine])[:16]


def _checksum(entry: Entry, engine: str | None, source: Mapping[str, Any]) -> str:
    return hash_value([entry.manifest["checksum"], _maker_hash(engine), source])


def _replace(entry: Path, old: Collection[str], new: Collection[str]) -> None:
    """The newest come first, and the oldest are dropped."""
    unwanted = set(old)
    stamps = [stamp for stamp in dict.fromkeys([*new, *_listed(entry)]) if stamp not in unwanted]
    _write(entry, _STAMPS, stamps[:_MOST_STAMPS])


def _listed(entry: Path) -> list[str]:
    """Our stamps are in ASCII. Other text is left out, since it might not survive being written back."""
    lists = [found for found in _read(entry, _STAMPS) if isinstance(found, list)]
    return [text for found in lists for text in found if isinstance(text, str) and text.isascii()]


def _read(entry: Path, name: str) -> Iterator[Any]:
    for folder in (entry, *(fallback / entry.name for fallback in _fallback_folders() if _is_private(fallback))):
        with suppress(LoaderError):
            yield read_json(folder / name)


def _write(entry: Path, name: str, value: object) -> None:
    data = orjson.dumps(value)
    with suppress(OSError):
        return _publish(entry / name, data)
    for fallback in _fallback_folders():
        with suppress(OSError):
            fallback.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(fallback):
                (fallback / entry.name).mkdir(exist_ok=True)
                return _publish(fallback / entry.name / name, data)
    log.warning("the check of %s will be repeated at every start; set XDG_CACHE_HOME to a writable folder", entry)


def _publish(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _fallback_folders() -> list[Path]:
    """The temporary folder is one of them, since a container's user often has no home."""
    homes = [os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), os.environ.get("TMPDIR") or "/tmp"]
    return [Path(home, f"fd_loader-{os.geteuid()}") for home in homes if os.path.isabs(home)]


def _is_private(folder: Path) -> bool:
    """A stamp that another user left could make us serve a stale entry."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022
