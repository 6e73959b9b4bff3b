"""Which files of a folder hold its weights.

One rule serves every path, and the first match wins: `rank<N>` folders, a safetensors index, safetensors files,
then the same two for each other format.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

from fd_loader.checkpoint.order import natural_key
from fd_loader.checkpoint.rank_sets import check_set, check_together, read_mark
from fd_loader.errors import LoaderError, listing, logger, os_errors
from fd_loader.formats import READERS
from fd_loader.formats.jsonfile import read_object
from fd_loader.formats.shapes import MOST_FILES, MOST_TENSORS
from fd_loader.storage.files import for_each_file

log = logger(__name__)

INDEX = "model.safetensors.index.json"
_RANK_FOLDER = re.compile(r"rank([0-9]+)")
_RANK_FILE = re.compile(r"[._]tp([0-9]+)[._]")
_SHARD = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})\.\w+")
_DRAFT_FILE = re.compile(r"(?:.*[._-])?mtp(?:[._-].*)?\.safetensors")
_NOT_THE_MODEL = ("optimizer", "scheduler", "master_weights", "adapter_model", "training_args", "rng_state")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Listing:
    """The files of one whole model, or of one rank of a model that was cut ahead."""

    folder: Path
    files: dict[Path, list[str] | None]
    """For each file, the names that an index expects in it; None to take whatever it holds."""
    is_rank: bool = False
    drafts: tuple[Path, ...] = ()
    """Files that the index leaves out, and that are named for a draft (MTP) block."""


def discover(path: Path) -> list[Listing]:
    """One listing, or one for each tensor-parallel rank."""
    if not path.is_dir():
        return (
            _checked([_from_index(path)]) if path.name.endswith(".index.json") else [Listing(path.parent, {path: None})]
        )
    folders = rank_folders(path)
    if not folders:
        return _checked(_in_folder(path))
    if beside := weight_files(_names(path)):
        log.warning("%s: using the rank folders, not %s", path, listing(beside))
    return [replace(found, is_rank=True) for folder in folders for found in _in_folder(folder)]


def rank_folders(folder: Path) -> list[Path]:
    """`rank0`, `rank1` and so on, with no gap and of one set; or none."""
    ranks = _by_rank(folder)
    folders = _numbered(ranks, folder, "rank{}")
    check_set({number: _markable(each) for number, each in enumerate(folders)}, complete=True)
    return folders


def weight_files(names: Collection[str]) -> list[str]:
    """Those of a folder's file names that a load could take for weights or for their index."""
    return [
        name
        for name in names
        if name.removesuffix(".index.json").endswith(tuple(READERS)) and not name.startswith((".", *_NOT_THE_MODEL))
    ]


def _names(folder: Path) -> list[str]:
    with os_errors("list", folder):
        return sorted(os.listdir(folder), key=natural_key)


def _by_rank(folder: Path) -> dict[int, Path]:
    ranks: dict[int, Path] = {}
    for name in _names(folder):
        if (number := _RANK_FOLDER.fullmatch(name)) and (folder / name).is_dir():
            if (first := ranks.setdefault(int(number[1]), folder / name).name) != name:
                raise LoaderError(f"{folder} has both {first} and {name}; move one away")
    return ranks


def _markable(folder: Path) -> list[Path]:
    """Its safetensors files. If it has only weights of another format, one of those shows that it has no mark."""
    files = [folder / name for name in weight_files(_names(folder)) if not name.endswith(".index.json")]
    return [path for path in files if path.suffix == ".safetensors"] or files[:1]


def _checked(listings: list[Listing]) -> list[Listing]:
    """A rank's folder that is read on its own must still fit those beside it. A node need not have the others."""
    folder = Path(os.path.abspath(listings[0].folder))
    files = [path for path in listings[0].files if path.suffix == ".safetensors"]
    if _RANK_FOLDER.fullmatch(folder.name):
        check_set({number: _markable(each) for number, each in _by_rank(folder.parent).items()}, complete=False)
    elif len(files) > 1 and (read_mark(files[0]) or read_mark(files[-1])):  # other checkpoints pay for two reads only
        check_together(files)
    return listings


def _in_folder(folder: Path) -> list[Listing]:
    candidates = weight_files(_names(folder))
    for suffix in READERS:
        indexes = preferred([name for name in candidates if name.endswith(f"{suffix}.index.json")])
        files = preferred([name for name in candidates if name.endswith(suffix)])
        if INDEX in indexes:
            indexes = [INDEX]
        if len(indexes) > 1:
            raise LoaderError(f"{folder} has several indexes, {listing(indexes)}; pass the one to load")
        if indexes:
            found = [_from_index(folder / indexes[0])]
        elif files:
            found = _from_files(folder, files)
        else:
            continue
        used = {path.name for each in found for path in each.files}
        unused = [name for name in candidates if name not in used and name not in indexes]
        if indexes and (drafts := list(filter(_DRAFT_FILE.fullmatch, unused))):
            found = [replace(found[0], drafts=tuple(folder / name for name in drafts))]
            unused = [name for name in unused if name not in drafts]
        if unused:
            log.warning("%s: using %s, not %s", folder, listing(indexes or files, 2), listing(unused))
        return found
    raise LoaderError(f"{folder} holds no weights: it has no rank0 folder and no file ending in {listing(READERS)}")


def preferred(names: list[str]) -> list[str]:
    """Mistral ships a second copy of the model, under other tensor names, as `consolidated`."""
    return [name for name in names if not name.startswith("consolidated")] or names


def _from_index(path: Path) -> Listing:
    weight_map = read_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or set(map(type, weight_map.values())) != {str}:
        raise LoaderError(f"{path} needs a weight_map from tensor names to file names")
    if len(weight_map) > MOST_TENSORS:
        raise LoaderError(f"{path} lists {len(weight_map)} tensors; the limit is {MOST_TENSORS}")
    shards: defaultdict[str, list[str]] = defaultdict(list)
    for name, shard in weight_map.items():
        shards[shard].append(name)
    if len(shards) > MOST_FILES:
        raise LoaderError(f"{path} names {len(shards)} files; the limit is {MOST_FILES}")
    files: defaultdict[Path, list[str]] = defaultdict(list)
    for shard, names in shards.items():
        # Judged by the text, not by where it leads: a hub snapshot is all links to another folder.
        if PurePosixPath(shard).is_absolute() or ".." in PurePosixPath(shard).parts or "\0" in shard:
            raise LoaderError(f"{path} places {names[0]} in {shard!r}, which is outside its folder")
        files[path.parent / shard] += names
    present = for_each_file(os.path.exists, files)
    if missing := [file.name for file, exists in zip(files, present, strict=True) if not exists]:
        if not any(present) and (others := _other_build(path)):
            # Either may be the newer, so neither is taken on a guess.
            raise LoaderError(
                f"{path} is of another build: it names {listing(missing, 2)}, and its folder has {listing(others, 2)}; "
                "remove the index if it is stale, or else download its files"
            )
        raise LoaderError(f"{path} names files that are missing: {listing(missing)}; download them again")
    return Listing(path.parent, dict(files))


def _other_build(index: Path) -> list[str]:
    """The weights beside an index, in its format."""
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    names = (name for name in weight_files(_names(index.parent)) if name.endswith(suffix))
    return [name for name in names if not (name.startswith("consolidated") or _DRAFT_FILE.fullmatch(name))]


def _from_files(folder: Path, names: list[str]) -> list[Listing]:
    series: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    ranks: defaultdict[int, list[str]] = defaultdict(list)
    for name in names:
        if shard := _SHARD.fullmatch(name):
            series[shard[1], int(shard[3])].add(int(shard[2]))
        if rank := _RANK_FILE.search(name):
            ranks[int(rank[1])].append(name)
    for (stem, count), found in series.items():
        if len(found) < count:
            missing = sorted(set(range(1, count + 1)) - found)
            raise LoaderError(f"{folder} lacks shard {listing(missing)} of the {count} named {stem}-*; download again")
    if ranks and (whole := [name for name in names if not _RANK_FILE.search(name)]):
        raise LoaderError(f"{folder} has both one file for each rank and {listing(whole)}; move one kind away")
    groups = _numbered(ranks, folder, "the tp{:02d} file") if ranks else [names]
    return [Listing(folder, {folder / name: None for name in group}, bool(ranks)) for group in groups]


def _numbered(ranks: dict[int, _T], folder: Path, pattern: str) -> list[_T]:
    for rank in range(len(ranks)):
        if rank not in ranks:
            raise LoaderError(f"{folder} has {pattern.format(max(ranks))} but lacks {pattern.format(rank)}")
    return [ranks[rank] for rank in range(len(ranks))]
