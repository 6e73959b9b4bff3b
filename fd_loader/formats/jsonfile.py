"""The JSON files of a checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import orjson

from fd_loader.errors import LoaderError
from fd_loader.formats.impostors import impostor
from fd_loader.io.files import opened

MOST_BYTES = 256 << 20
MOST_DEPTH = 64


def read_json(path: Path) -> Any:
    with opened(path) as (file, stream):
        if file.size > MOST_BYTES:
            raise LoaderError(f"{path} has {file.size} bytes; the limit for a JSON file is {MOST_BYTES}")
        data = stream.read()
    try:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            value = json.loads(data)  # slower, but takes byte-order marks and the NaN and Infinity that Python writes
        _check_depth(value)
    except RecursionError:
        raise LoaderError(f"{path} is nested deeper than the limit of {MOST_DEPTH} levels") from None
    except ValueError as error:
        raise LoaderError(f"{path} {impostor(data[:256]) or f'is not valid JSON: {error}'}") from None
    return value


def read_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise LoaderError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        groups = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not groups:
            return
        level = [item for group in groups if not {dict, list}.isdisjoint(map(type, group)) for item in group]
    raise RecursionError
