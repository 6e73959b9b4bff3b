"""The one hash that identifies content, XXH3-128. It detects accidents and is no signature."""

from __future__ import annotations

import json
import os
from functools import cache
from pathlib import Path

import orjson
import xxhash

from fd_loader.errors import os_errors
from fd_loader.formats.jsonfile import read_json
from fd_loader.host.memory import Array, raw
from fd_loader.storage.files import for_each_file


def hash_bytes(data: Array | bytes) -> str:
    state = xxhash.xxh3_128()
    state.update(data if isinstance(data, bytes) else raw(data).data)  # unlike the one-call form, frees the GIL
    return state.hexdigest()


def hash_value(value: object) -> str:
    """Of plain data that we made ourselves."""
    return hash_bytes(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


def hash_json(value: object) -> str:
    """Of what a user's JSON file held, which may be a NaN, a huge number or broken Unicode."""
    return hash_bytes(json.dumps(value, sort_keys=True, default=str).encode())


def hash_json_file(path: Path | None) -> str:
    """Empty for no file. Saving it again changes nothing, even with a tool that writes 1.0 as 1."""
    return hash_json(json.loads(json.dumps(read_json(path)), parse_int=float)) if path else ""


def our_code() -> str:
    """Source files are hashed, since a version number can be left unchanged."""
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
