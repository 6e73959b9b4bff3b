"""The JSON files of a checkpoint."""

from __future__ import annotations

import codecs
import json
from pathlib import Path
from typing import Any

import orjson

from fd_loader.errors import LoaderError
from fd_loader.formats.unfinished import impostor
from fd_loader.storage.files import opened

# Parsing takes memory for each value, and up to four bytes for each character. These keep it under half a gigabyte.
MOST_BYTES = 80_000_000
MOST_WIDE_BYTES = 32_000_000
MOST_MARKS = 2_200_000
_MOST_LENIENT_BYTES = 8_000_000
MOST_DEPTH = 64
_NO_MARKS = bytes(byte for byte in range(256) if byte not in b",:[{")
_CHUNK = 1 << 20


def read_json(path: Path) -> Any:
    with opened(path) as (file, stream):
        if file.size > MOST_BYTES:
            raise LoaderError(f"{path} has {file.size} bytes; the limit for a JSON file is {MOST_BYTES}")
        data = stream.read(file.size).removeprefix(codecs.BOM_UTF8)
    if excess := too_much(data):
        raise LoaderError(f"{path} {impostor(data[:256]) or f'has {excess}'}")
    try:
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:
            if len(data) > _MOST_LENIENT_BYTES:
                raise
            value = json.loads(data)  # slower, but takes UTF-16, and the NaN and Infinity that Python writes
        _check_depth(value)
    except RecursionError:
        raise LoaderError(f"{path} is nested deeper than the limit of {MOST_DEPTH} levels") from None
    except ValueError as error:
        raise LoaderError(f"{path} {impostor(data[:256]) or f'is not valid JSON: {error}'}") from None
    return value


def too_much(text: bytes) -> str | None:
    """The limit that some JSON exceeds, judged without parsing it."""
    if len(text) <= MOST_MARKS:
        return None
    if len(text) > MOST_BYTES:
        return f"{len(text)} bytes, and the limit for JSON is {MOST_BYTES}"
    if len(text) > MOST_WIDE_BYTES and (not text.isascii() or b"\\u" in text):
        return f"{len(text)} bytes, and the limit for JSON with characters beyond ASCII is {MOST_WIDE_BYTES}"
    marks = sum(len(text[at : at + _CHUNK].translate(None, _NO_MARKS)) for at in range(0, len(text), _CHUNK))
    if marks > MOST_MARKS:
        return f"{marks} commas, colons and opening brackets, and the limit for JSON is {MOST_MARKS}"
    return None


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
