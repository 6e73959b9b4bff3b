"""Which code made an entry's bytes. Source files are hashed, since a version number can be left unchanged."""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path

from fd_loader.checkpoint.hashing import hash_bytes, hash_value
from fd_loader.errors import os_errors
from fd_loader.storage.files import for_each_file


def our_code() -> str:
    return hash_code(str(Path(__file__).parents[1]))


@cache
def hash_code(package: str) -> str:
    """A hash of the Python files in a folder and below it, wherever that is installed."""
    paths = []
    for folder, below, names in os.walk(package):
        below[:] = sorted(set(below) - {"__pycache__"})
        paths += [Path(folder, name) for name in sorted(names) if name.endswith((".py", ".pyc")) and name[0] != "."]
    with os_errors("read", package):
        return hash_value(for_each_file(lambda path: hash_bytes(path.read_bytes()), paths))[:16]
