"""The one hash that identifies content, XXH3-128. It detects accidents and is no signature."""

from __future__ import annotations

import json
from pathlib import Path

import orjson
import xxhash

from fd_loader.formats.jsonfile import read_json
from fd_loader.host.memory import Array, raw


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
