"""Printing reports. Names come from checkpoints, so nothing reaches the terminal unescaped."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fd_loader.errors import listing, printable
from fd_loader.planning.expert_slots import runs


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.2f} {unit}"
    return f"{count:.0f} B"


def number_ranges(numbers: Iterable[int]) -> str:
    return listing(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs(numbers)) or "-"


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_rows(rows: Iterable[Mapping[str, Any]], *keys: str, **headings: str) -> None:
    """Some keys of the rows that `--json` prints. A key is its own heading, unless it is given another."""
    formats: dict[str, Callable[[Any], str]] = {"bytes": size, "bytes_read": size, "experts": number_ranges}
    formats |= {"seconds": "{:.3f}".format, "gb_per_s": "{:.2f}".format}
    cells = (["" if row.get(key) is None else formats.get(key, str)(row[key]) for key in keys] for row in rows)
    print_table([[headings.get(key, key) for key in keys], *cells])
