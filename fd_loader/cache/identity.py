"""What a cache entry was made from, and whether that is still so.

An entry's name holds a key of the options. Its manifest records the source: the config, where each tensor lay, and
a hash of every byte range that was read. As in git, a file is hashed again only when its stat is a new one.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import xxhash

from fd_loader.errors import LoaderError, listing, os_errors
from fd_loader.io.files import File
from fd_loader.io.memory import Array, raw
from fd_loader.planning.share import Share
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor, View, file_views
from fd_loader.tensor.pieces import slabs
from fd_loader.tensor.pipeline import Batch, Pipeline

FORMAT_VERSION = 1

Range = tuple[int, int]
"""An offset and a length."""


def hash_bytes(data: Array | bytes) -> str:
    state = xxhash.xxh3_128()
    state.update(data if isinstance(data, bytes) else raw(data).data)  # unlike the one-call form, frees the GIL
    return state.hexdigest()


def hash_value(value: object) -> str:
    return hash_bytes(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


def path_text(folder: Path) -> str:
    """A folder as a manifest spells it: resolved, and in ASCII, since a path need not be valid Unicode."""
    return _escaped(os.path.realpath(folder))


class Identity:
    """One rank's content: what is asked for, and of which source."""

    def __init__(self, share: Share, recipe: Recipe) -> None:
        self.share = share
        self.recipe = recipe
        self.folder = share.checkpoint.folder.absolute()
        placement, experts = share.placement, share.experts
        slots = [experts.slots(layer) for layer in experts.layers] if experts.counts else []
        self.options = {
            "recipe": asdict(recipe),
            "tp": [placement.tp_size, placement.tp_rank],
            # The experts themselves, not the EP rank: ranks that hold the same ones share an entry.
            "slots": slots[:1] if all(row == slots[0] for row in slots) else slots,
            "expert_tp": list(placement.expert_tp) if slots else None,
            "ep": [placement.ep_size, placement.ep_rank] if share.survey.no_rules else None,
            "sequence_parallel": placement.sequence_parallel and placement.tp_size > 1,
            "draft": placement.draft,
        }
        self.key = hash_value([FORMAT_VERSION, self.options])[:20]

    def record(self, hashes: Mapping[str, Mapping[Range, str]]) -> dict[str, Any]:
        """The source, given the hash of each range that was read from it."""
        files = {
            name: {"ranges": [n for span in sorted(ranges) for n in span], "hash": _combined(ranges)}
            for name, ranges in hashes.items()
        }
        return {"path": path_text(self.folder), "config": self._config, "tensors": self._places, "files": files}

    def difference(self, record: Mapping[str, Any], trusted: Collection[str]) -> str | None:
        """How the source differs from the recorded one, if it does. Files with a `trusted` stamp are not read."""
        config = self._config
        if keys := [key for key in {**config, **record["config"]} if config.get(key) != record["config"].get(key)]:
            return f"config.json differs in {listing(keys)}"
        if record["tensors"] != self._places or not record["files"].keys() <= self.files.keys():
            return "the names, shapes or places of the tensors differ, or the KV-cache scales do"
        for name, known in record["files"].items():
            if self.stamp(name) not in trusted:
                ranges = list(zip(known["ranges"][::2], known["ranges"][1::2], strict=True))
                if _combined(_hash_ranges(self.files[name], ranges)) != known["hash"]:
                    return f"the weights in {name} differ"
        return None

    def stamp(self, name: str) -> str:
        """What any write to a file changes, even one that restores its size and modification time."""
        now = _stat(self.files[name])
        return f"{name}:{now.st_ino}:{now.st_size}:{now.st_mtime_ns}:{now.st_ctime_ns}"

    def settled_stamps(self) -> dict[str, str]:
        """Stamps taken once any further write would change them: file times move in ticks, of up to two seconds."""
        for file in self.files.values():
            changed = _stat(file).st_ctime_ns
            tick = 0.012 if changed % 10**9 else 2.0
            time.sleep(min(tick, max(0.0, tick - (time.time_ns() - changed) / 1e9)))
        return {name: self.stamp(name) for name in self.files}

    @cached_property
    def files(self) -> dict[str, File]:
        """By path from the model's folder. A manifest's names are only ever looked up here."""
        found = {file for file, _ in file_views(self.share.checkpoint.values())}
        return {self._name(file): file for file in found}

    def _name(self, file: File) -> str:
        return _escaped(os.path.relpath(file.path, self.folder))

    @cached_property
    def _config(self) -> dict[str, str]:
        return {_escaped(key): hash_bytes(_canonical(value))[:16] for key, value in self.share.config.values.items()}

    @cached_property
    def _places(self) -> str:
        """A hash of what headers and index say of the rank's tensors. Those held in memory count by their bytes."""
        names = {file: name for name, file in self.files.items()}
        dtypes: dict[Any, str] = {}
        rows = []
        for weight in self.share.selected:
            for part, tensor in weight.parts.items():
                dtype = dtypes.get(tensor.dtype) or dtypes.setdefault(tensor.dtype, str(tensor.dtype))
                places = [(names[file], view.offset, view.strides) for file, view in file_views([tensor])]
                rows.append((weight.tensor_name(part), dtype, tensor.shape, places or hash_bytes(tensor.numpy())))
        return hash_value(sorted(rows, key=lambda row: row[0]))


class Recorder:
    """An observer of reads that hashes each while it is in the CPU's cache, so that a build reads its source once."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._stamps = identity.settled_stamps()
        self._hashes: dict[File, dict[Range, str]] = {file: {} for file in identity.files.values()}

    def __call__(self, file: File, offset: int, data: Array) -> None:
        self._hashes[file][offset, len(data)] = hash_bytes(data)

    def read(self, tensors: Iterable[LazyTensor]) -> None:
        """Record tensors that something else will load."""
        with Filler(self) as filler:
            Pipeline(((None, slab) for tensor in tensors for slab in slabs(tensor)), filler).run()

    def finish(self) -> tuple[dict[str, Any], list[str]]:
        """The source's record, and the stamps for which it holds."""
        identity = self._identity
        hashes = {name: self._hashes[file] for name, file in identity.files.items() if self._hashes[file]}
        for name in hashes:
            if identity.stamp(name) != self._stamps[name]:
                raise LoaderError(f"{identity.files[name].path} changed while it was being read; try again")
        return identity.record(hashes), [self._stamps[name] for name in hashes]


def _stat(file: File) -> os.stat_result:
    with os_errors("read", file.path):
        return file.path.stat()


def _escaped(text: str) -> str:
    return ascii(text)[1:-1]


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def _combined(ranges: Mapping[Range, str]) -> str:
    return hash_value(sorted(ranges.items()))


def _hash_ranges(file: File, ranges: Collection[Range]) -> dict[Range, str]:
    hashes: dict[Range, str] = {}

    def finish(batch: Batch[Range]) -> None:
        hashes.update(zip(batch.keys, map(hash_bytes, batch.arrays), strict=True))

    views = ((span, View(file, span[0], span[1:], BYTE)) for span in ranges if sum(span) <= file.size)
    with Filler() as filler:
        Pipeline(views, filler, finish=finish).run()
    return hashes
