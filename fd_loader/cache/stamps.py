"""The source files' stats that are known to mean an entry's recorded content. Losing them only costs a hash."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import orjson

from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_json

_FILE = "stamps.json"
_MOST = 20_000


def read_stamps(entry: Path) -> list[str]:
    """The newest first. Ours are in ASCII, and other text might not survive being written back."""
    with suppress(LoaderError):
        if isinstance(stamps := read_json(entry / _FILE), list):
            return [stamp for stamp in stamps if isinstance(stamp, str) and stamp.isascii()]
    return []


def add_stamps(entry: Path, stamps: Iterable[str]) -> None:
    draft = entry / f"{_FILE}.{uuid.uuid4().hex}"
    with suppress(OSError):  # a read-only cache still serves
        draft.write_bytes(orjson.dumps(list(dict.fromkeys([*stamps, *read_stamps(entry)]))[:_MOST]))
        draft.replace(entry / _FILE)
