"""What a cache entry was made from, and whether that is still so.

An entry's name holds a key of the options. Its manifest records the source: the config, where each tensor lay, and
a hash of every byte range that was read. A file is hashed again only when its state is new. The state is its stat,
as in git, and a sample of the rank's weights, since reproducible images give different models the same stats.
"""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from fd_loader.checkpoint.hashing import hash_bytes, hash_json, hash_value
from fd_loader.checkpoint.sampling import sample
from fd_loader.errors import LoaderError, listing, os_errors
from fd_loader.host.memory import Array
from fd_loader.layouts import fastdeploy
from fd_loader.pipeline.executor import Batch, Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import slabs
from fd_loader.planning.share import Share
from fd_loader.quantize.recipe import Recipe
from fd_loader.storage.files import File
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.lazy import LazyTensor, View, stored_views

FORMAT_VERSION = 1

_FIRST_FAMILIES = {
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "ernie4_5", "ernie4_5_moe", "ernie4_5_moe_vl", "ernie4_5_vl_moe"),
    *("glm4_moe", "gpt_oss", "granitemoe", "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_vl_moe", "step3_text", "step3_vl"),
}

Range = tuple[int, int]
"""An offset and a length."""


class FileState(NamedTuple):
    """What we can learn of a source file without hashing it."""

    inode: int
    """Some mounts renumber their files at any time, so a new one calls for a hash but does not show a change."""
    content: tuple[object, ...]
    """Its size, its modification and change time, and the sample of the rank's weights."""


def path_text(folder: Path) -> str:
    """A folder as a manifest spells it: resolved, and in ASCII, since a path need not be valid Unicode."""
    return _escaped(os.path.realpath(folder))


def stamps_of(source: Mapping[str, Any], states: Mapping[str, FileState]) -> dict[str, str]:
    """A stamp says that a file in this state has the hash that `source` records for it."""
    return {name: hash_json([name, *state, source["files"][name]["hash"]]) for name, state in states.items()}


class Identity:
    """One rank's content: what is asked for, and of which source. A server names the `engine` that packs it."""

    def __init__(self, share: Share, recipe: Recipe, engine: str | None = None) -> None:
        self.share = share
        self.recipe = recipe
        self.engine = engine
        self._sample: str | None = None
        self.folder = share.checkpoint.folder.absolute()
        placement, experts = share.placement, share.experts
        slots = [experts.slots(layer) for layer in experts.layers] if experts.counts else []
        self.options = {
            "recipe": recipe.as_stored(),
            "tp": [placement.tp_size, placement.tp_rank],
            # The experts themselves, not the EP rank: ranks that hold the same ones share an entry.
            "slots": slots[:1] if all(row == slots[0] for row in slots) else slots,
            "expert_tp": list(placement.expert_tp) if slots else None,
            "ep": [placement.ep_size, placement.ep_rank] if _is_keyed_by_rank(share) else None,
            "sequence_parallel": placement.sequence_parallel and placement.tp_size > 1,
            "draft": placement.draft,
        }
        self.key = hash_value([FORMAT_VERSION, self.options])[:20]

    @cached_property
    def planned(self) -> dict[str, LazyTensor]:
        """The parameters as computed from the source, with no cache."""
        return fastdeploy.tensors(self.share, self.recipe)

    def record(self, hashes: Mapping[str, Mapping[Range, str]]) -> dict[str, Any]:
        """The manifest's `source`, given the hash of each range that was read."""
        files = {
            name: {"ranges": [n for span in sorted(ranges) for n in span], "hash": _combined(ranges)}
            for name, ranges in hashes.items()
        }
        return {"path": path_text(self.folder), "config": self._config, "tensors": self._places, "files": files}

    def header_difference(self, record: Mapping[str, Any]) -> str | None:
        """How the source differs from the recorded one, as far as shows without reading weights."""
        config = self._config
        if keys := [key for key in {**config, **record["config"]} if config.get(key) != record["config"].get(key)]:
            return f"config.json differs in {listing(keys)}"
        if record["tensors"] != self._places or not record["files"].keys() <= self.files.keys():
            return "the names, shapes or places of the tensors differ, or the KV-cache scales do"
        return None

    def holds(self, name: str, known: Mapping[str, Any]) -> bool:
        """Whether a file's recorded ranges still have their hash."""
        file, hashes = self.files[name], dict[Range, str]()
        ranges = zip(known["ranges"][::2], known["ranges"][1::2], strict=True)
        views = ((span, View(file, span[0], span[1:], BYTE)) for span in ranges if sum(span) <= file.size)

        def finish(batch: Batch[Range]) -> None:
            hashes.update(zip(batch.keys, map(hash_bytes, batch.arrays), strict=True))

        with Filler() as filler:
            Pipeline(views, filler, finish=finish).run()
        return bool(_combined(hashes) == known["hash"])

    def file_states(self, names: Iterable[str], *, anew: bool = False) -> dict[str, FileState]:
        """The sample is taken once, unless it is asked for `anew`."""
        if anew or self._sample is None:
            self._sample = hash_json([path_text(self.folder), sample(self._inputs)])
        stats = {name: _stat(self.files[name]) for name in names}
        return {
            name: FileState(stat.st_ino, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, self._sample))
            for name, stat in stats.items()
        }

    def settled_states(self, names: Collection[str]) -> dict[str, FileState]:
        """File times move in ticks of up to two seconds. This waits out the tick, so that any later write shows."""
        for name in names:
            changed = _stat(self.files[name]).st_ctime_ns
            tick = 0.012 if changed % 10**9 else 2.0
            time.sleep(min(tick, max(0.0, tick - (time.time_ns() - changed) / 1e9)))
        return self.file_states(names, anew=True)

    @cached_property
    def files(self) -> dict[str, File]:
        """By path from the model's folder. A manifest's names are only ever looked up here."""
        found = {file for file, _ in stored_views(self.share.checkpoint.values(), File)}
        return {_escaped(os.path.relpath(file.path, self.folder)): file for file in found}

    @cached_property
    def _inputs(self) -> dict[str, LazyTensor]:
        """The rank's tensors as stored. A padded vocabulary is put together from the other rank folders too."""
        selected, ranks = self.share.selected, self.share.checkpoint.ranks
        inputs = {weight.tensor_name(part): tensor for weight in selected for part, tensor in weight.parts.items()}
        if len(ranks) > 1:
            outer = [weight.tensor_name(part) for weight in selected if weight.layer is None for part in weight.parts]
            for number, rank in enumerate(ranks):
                inputs |= {f"rank{number}/{name}": rank.tensors[name] for name in outer if name in rank.tensors}
        return inputs

    @cached_property
    def _config(self) -> dict[str, str]:
        return {_escaped(key): hash_json(value)[:16] for key, value in self.share.config.values.items()}

    @cached_property
    def _places(self) -> str:
        """A hash of what headers and index say of the rank's tensors. Those held in memory count by their bytes."""
        names = {file: name for name, file in self.files.items()}
        dtypes: dict[Any, str] = {}
        rows = []
        for weight in self.share.selected:
            for part, tensor in weight.parts.items():
                dtype = dtypes.get(tensor.dtype) or dtypes.setdefault(tensor.dtype, str(tensor.dtype))
                places = [(names[file], view.offset, view.strides) for file, view in stored_views([tensor], File)]
                rows.append((weight.tensor_name(part), dtype, tensor.shape, places or hash_bytes(tensor.numpy())))
        return hash_value(sorted(rows, key=lambda row: row[0]))


class SourceRecorder:
    """Hashes each read of the source while it is in the CPU's cache, so that a build reads its source only once."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._states = identity.settled_states(identity.files)
        # By path, since whoever loads may have opened the files again.
        self._hashes: dict[Path, dict[Range, str]] = {file.path: {} for file in identity.files.values()}

    def __call__(self, file: File, offset: int, data: Array) -> None:
        self._hashes[file.path][offset, len(data)] = hash_bytes(data)

    def read(self, tensors: Iterable[LazyTensor]) -> None:
        """Record tensors that something else will load."""
        with Filler(self) as filler:
            Pipeline(((None, slab) for tensor in tensors for slab in slabs(tensor)), filler).run()

    def finish(self) -> tuple[dict[str, Any], list[str]]:
        """The source's record, and the stamps for which it holds."""
        identity = self._identity
        hashes = {name: self._hashes[file.path] for name, file in identity.files.items() if self._hashes[file.path]}
        states = identity.file_states(hashes, anew=True)
        if any(state.content != self._states[name].content for name, state in states.items()):
            raise LoaderError(f"the checkpoint in {identity.folder} changed while it was being read; try again")
        source = identity.record(hashes)
        return source, list(stamps_of(source, states).values())


def _is_keyed_by_rank(share: Share) -> bool:
    """Format 1 began with rules for these families. Any other keeps its key, so that its stored entries are found."""
    return bool(share.index.no_rules) or share.index.family not in _FIRST_FAMILIES


def _stat(file: File) -> os.stat_result:
    with os_errors("read", file.path):
        return file.path.stat()


def _escaped(text: str) -> str:
    return ascii(text)[1:-1]


def _combined(ranges: Mapping[Range, str]) -> str:
    return hash_value(sorted(ranges.items()))
