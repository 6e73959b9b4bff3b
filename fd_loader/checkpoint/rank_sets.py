"""The mark by which rank folders that were written together know each other.

Every file carries it in its safetensors metadata. It thus follows a file that is copied on its own, and other
readers pass over it.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fd_loader.checkpoint.hashing import hash_json_file
from fd_loader.checkpoint.kv_scales import FILE_NAME, find_scales
from fd_loader.errors import LoaderError
from fd_loader.formats import safetensors
from fd_loader.storage.files import for_each_file, opened

_PREFIX = "fd_loader."
_METADATA = re.compile(rb'\{\s*"__metadata__"\s*:\s*(\{[^{}]*\})')
_WAY_OUT = "restore the folders of one `fd-loader shard`, or run it again"


class RankMark(NamedTuple):
    tp_size: int
    tp_rank: int
    set: str
    """A hash of all the tensors and KV scales of all the folders."""
    part: str
    """The folder that holds the rank folders, within the output: "." or the draft's."""
    draft: str
    """The draft's folder, if the set has one."""
    kv_scales: str
    """A hash of the file of scales that served this rank. Empty if there was none."""

    def as_metadata(self) -> dict[str, str]:
        return {_PREFIX + key: str(value) for key, value in self._asdict().items()}


def read_mark(path: Path) -> RankMark | None:
    """None for a file that has none. The metadata opens the header, so the rest of that is not parsed."""
    with opened(path) as (_, stream):
        found = _METADATA.match(stream.read(4096), 8)
    if not found or f'"{_PREFIX}set"'.encode() not in found[1]:
        return None
    try:
        metadata = json.loads(found[1])
        size, rank, *texts = (metadata[_PREFIX + key] for key in RankMark._fields)
        return RankMark(int(size), int(rank), *map(str, texts))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise LoaderError(f"{path} has a damaged header: its mark of a rank is malformed; {_WAY_OUT}") from None


def check_together(files: Sequence[Path]) -> RankMark | None:
    """The mark of files that should be one rank's."""
    marks = dict(zip(files, for_each_file(read_mark, files), strict=True))
    for path, mark in marks.items():
        if mark != marks[files[0]]:
            raise _mixed({each: marks[each] for each in (files[0], path)})
    return marks[files[0]] if files else None


def check_set(ranks: Mapping[int, Sequence[Path]], *, complete: bool) -> None:
    """Refuse rank folders, given by their numbers and files, unless they have no marks or the right ones."""
    marks = {number: (files[0], check_together(files)) for number, files in ranks.items() if files}
    first, leader = next(iter(marks.values()), (Path(), None))
    for number, (path, mark) in marks.items():
        if (mark and (mark.set, mark.part)) != (leader and (leader.set, leader.part)):
            raise _mixed({first: leader, path: mark})
        if mark and mark.tp_rank != number:
            raise LoaderError(
                f"{path.parent} holds rank {mark.tp_rank} of {mark.tp_size}; rename it to rank{mark.tp_rank}"
            )
    if leader:
        root = first.parent.parent
        if complete and len(ranks) != leader.tp_size:
            raise LoaderError(f"{root} was cut for tp{leader.tp_size} and has {len(ranks)} rank folders; {_WAY_OUT}")
        _check_scales({path.parent: mark.kv_scales for path, mark in marks.values() if mark}, root)
    if marks:
        _check_draft(first, leader)


def _check_scales(recorded: Mapping[Path, str], root: Path) -> None:
    """Scales may be added to folders that had none, as to any checkpoint."""
    hashes: dict[Path, str] = {}
    for folder, expected in recorded.items():
        if not expected:
            continue
        if not (path := find_scales(folder, root)):
            raise LoaderError(f"{folder} was written with a {FILE_NAME}, which is missing; {_WAY_OUT}")
        if (hashes.get(path) or hashes.setdefault(path, hash_json_file(path))) != expected:
            raise LoaderError(f"{path} holds other scales than {folder} was written with; {_WAY_OUT}")


def _check_draft(path: Path, mark: RankMark | None) -> None:
    """A draft and a main model that were written together must not meet another run's."""
    own = Path(os.path.abspath(path)).parent
    for other in sorted((own.parent.parent / own.name).glob("model*.safetensors"))[:1]:
        main = read_mark(other)
        if own.parent.name in (mark and mark.draft, main and main.draft) and (mark and mark.set) != (main and main.set):
            raise _mixed({other: main, path: mark})


def _mixed(marks: Mapping[Path, RankMark | None]) -> LoaderError:
    told = []
    for path, mark in marks.items():
        if mark is None:
            if path.suffix == ".safetensors":
                safetensors.read(path)  # a damaged file has lost its mark too, and that is then the cause to name
            told.append(f"{path} has no mark of a rank")
        else:
            part = "" if mark.part == "." else f" in {mark.part}/"
            told.append(f"{path} is of rank {mark.tp_rank} of {mark.tp_size}{part} of set {mark.set[:12]}")
    return LoaderError(f"these files were not written for one place in one set: {', but '.join(told)}; {_WAY_OUT}")
