"""One cache entry: an ordinary safetensors checkpoint, and a manifest that vouches for every byte of it."""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import orjson

from fd_loader.cache.identity import FORMAT_VERSION, Identity, Recorder, hash_bytes, hash_value
from fd_loader.checkpoint.reading import open_checkpoint
from fd_loader.checkpoint.writing import write_shards
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_json, read_object
from fd_loader.io.files import File
from fd_loader.io.memory import Array, raw
from fd_loader.io.progress import Advance
from fd_loader.quantize.recipe import Recipe
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.dtypes import INT32
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor, View, compute, concat, from_array
from fd_loader.tensor.order import in_order
from fd_loader.tensor.pieces import slabs
from fd_loader.tensor.pipeline import Pipeline

MANIFEST = "manifest.json"
_FORMAT = "fd_loader cache"
_STAMPS = "stamps.json"
_MOST_STAMPS = 20_000
_OUR_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|manifest\.json|stamps\.json(\.\w+)?")

Repair = Callable[["DamagedError"], Mapping[str, LazyTensor]]
"""Gives sound tensors to read in place of a damaged entry's. It may be called many times, from any thread."""

_Cuts = tuple[tuple[int, int, int], ...]


class DamagedError(LoaderError):
    """An entry whose bytes are not those that were written."""


class NewerFormatError(LoaderError):
    """An entry that a later version wrote."""


@dataclass(frozen=True)
class Entry:
    path: Path
    manifest: Mapping[str, Any]
    stored: Mapping[str, LazyTensor]
    """As they lie in the files, unverified."""

    @classmethod
    def open(cls, path: Path) -> Entry:
        """Check all but the weights themselves."""
        try:
            manifest = read_object(path / MANIFEST)
            if manifest.pop("checksum", None) != hash_value(manifest) or manifest.get("format") != _FORMAT:
                raise LoaderError("its manifest does not match its checksum")
            if manifest["version"] > FORMAT_VERSION:
                raise NewerFormatError(f"cache entry {path} is of format {manifest['version']}; upgrade fd_loader")
            entry = cls(path, manifest, open_checkpoint(path).tensors)
            entry._check()
        except NewerFormatError:
            raise
        except LoaderError as error:
            raise DamagedError(f"cache entry {path} is damaged: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DamagedError(f"cache entry {path} is damaged: its manifest is malformed ({error!r})") from None
        return entry

    def _check(self) -> None:
        """Look up all that is used later, so that later code can trust the manifest."""
        manifest, described = self.manifest, self.manifest["tensors"]
        if signature(self.stored) != {name: (t["dtype"], tuple(t["shape"])) for name, t in described.items()}:
            raise LoaderError("its files do not hold the tensors of its manifest")
        for name, tensor in self.stored.items():
            if sum(size for size, _ in described[name]["blocks"]) != tensor.nbytes:
                raise LoaderError(f"its checksums do not cover {name}")
        self.request()
        _require(manifest, created=int, made_by=str, machete=dict)
        _require(manifest["options"], slots=list)
        _require(self.source, path=str, config=dict, tensors=str, files=dict)
        for file in self.source["files"].values():
            _require(file, ranges=list, hash=str)
        for mark in manifest["machete"].values():
            _require(mark, state=str, groups=int)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored.values())

    @property
    def source(self) -> Any:
        return self.manifest["source"]

    @property
    def saved_live(self) -> bool:
        return bool(self.manifest["made_by"] == "server")

    def request(self) -> tuple[Recipe, Placement]:
        """What it was built for."""
        recipe = self.manifest["options"]["recipe"]
        return Recipe(**{**recipe, "skipped": tuple(recipe["skipped"])}), Placement(**self.manifest["placement"])

    def tensors(self, repair: Repair | None = None) -> dict[str, LazyTensor]:
        """Tensors that are checksummed as they are read. Damage raises `DamagedError` unless `repair` makes it good."""
        # The checksums vouch for these files, so it is no fault if they are replaced or pruned during a load.
        vouched = cache(lambda file: replace(file, checksummed=True))
        tensors = {}
        for name, tensor in self.stored.items():
            assert isinstance(tensor, View) and isinstance(tensor.source, File)
            view = View(vouched(tensor.source), tensor.offset, tensor.shape, tensor.dtype)
            blocks = deque(self.manifest["tensors"][name]["blocks"])
            tensors[name] = _in_blocks(view, blocks, partial(self._read_block, name, repair)) if view.nbytes else view
        return tensors

    def verify(self, advance: Advance) -> None:
        blocks = ((None, view) for tensor in self.tensors().values() for view in tensor.views())
        with Filler() as filler:
            Pipeline(blocks, filler, finish=lambda batch: advance(batch.nbytes)).run()

    def stamps(self) -> list[str]:
        """The source files' stats that are known to mean the recorded content. Losing them only costs a hash."""
        with contextlib.suppress(LoaderError):
            if isinstance(stamps := read_json(self.path / _STAMPS), list):
                return [stamp for stamp in stamps if isinstance(stamp, str)]
        return []

    def add_stamps(self, stamps: Collection[str]) -> None:
        draft = self.path / f"{_STAMPS}.{uuid.uuid4().hex}"
        with contextlib.suppress(OSError):  # a read-only cache still serves
            draft.write_bytes(orjson.dumps(list(dict.fromkeys([*stamps, *self.stamps()]))[:_MOST_STAMPS]))
            draft.replace(self.path / _STAMPS)

    def _read_block(
        self,
        name: str,
        repair: Repair | None,
        block: LazyTensor,
        checksum: str,
        cuts: _Cuts,
        filler: Filler,
        out: Array,
    ) -> None:
        try:
            filler.fill(block, out)
            if hash_bytes(out) != checksum:
                raise LoaderError(f"{name} does not match its checksum")
        except LoaderError as error:
            damage = DamagedError(f"cache entry {self.path} is damaged: {error}")
            if repair is None:
                raise damage from None
            sound = repair(damage)[name]
            for cut in cuts:
                sound = sound.narrow(*cut)
            filler.fill(sound, out)


def signature(tensors: Mapping[str, LazyTensor]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


def _require(record: Mapping[str, Any], **kinds: type) -> None:
    for key, kind in kinds.items():
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is no {kind.__name__}")


def _in_blocks(view: LazyTensor, blocks: deque[Any], read: Callable[..., None], cuts: _Cuts = ()) -> LazyTensor:
    """Cut a tensor again into the row-major slabs that it was hashed in, from their sizes."""
    if blocks[0][0] == view.nbytes:
        run = partial(read, view, blocks.popleft()[1], cuts)
        return compute(run, [view], [(view.shape, view.dtype)], scratch=0)[0]
    axis = next(axis for axis, length in enumerate(view.shape) if length > 1)
    row, parts, start = view.nbytes // view.shape[axis], [], 0
    while start < view.shape[axis]:
        cut = (axis, start, start := start + max(1, blocks[0][0] // row))
        parts.append(_in_blocks(view.narrow(*cut), blocks, read, (*cuts, cut)))
    return concat(parts, axis)


def write(
    folder: Path,
    identity: Identity,
    tensors: Mapping[str, LazyTensor],
    advance: Advance,
    *,
    loaded: Recorder | None = None,
    threads: int | None = None,
) -> None:
    """Write an entry's files. Tensors from a live model come with the `loaded` record of the reads that made them."""
    recorder = loaded or Recorder(identity)
    blocks: dict[str, list[tuple[int, int, str]]] = {name: [] for name in tensors}

    def witness(name: str, offset: int, slab: Array) -> None:
        data = raw(slab)
        start = 0
        for block in slabs(from_array(slab)):
            blocks[name].append((offset + start, block.nbytes, hash_bytes(data[start : start + block.nbytes])))
            start += block.nbytes

    with Filler(None if loaded else recorder) as filler:
        write_shards(in_order(tensors), folder, filler, advance, threads=threads, witness=witness)
    source, stamps = recorder.finish()
    described = {
        name: {"dtype": dtype, "shape": shape, "blocks": [block[1:] for block in sorted(blocks[name])]}
        for name, (dtype, shape) in signature(tensors).items()
    }
    manifest = {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "created": int(time.time()),
        "made_by": "server" if loaded else "build",
        "options": identity.options,
        "placement": asdict(identity.share.placement),
        "source": source,
        "machete": _machete(tensors, prepacked=loaded is not None) if identity.recipe.machete else {},
        "tensors": described,
    }
    (folder / _STAMPS).write_bytes(orjson.dumps(stamps))
    (folder / MANIFEST).write_bytes(orjson.dumps({**manifest, "checksum": hash_value(manifest)}))


def _machete(tensors: Mapping[str, LazyTensor], prepacked: bool) -> dict[str, dict[str, Any]]:
    """Only Machete's weights are int32. Their scales are `[groups, out]`, in either state."""
    return {
        name: {"state": "prepacked" if prepacked else "plain", "groups": tensors[f"{name}_scale"].shape[0]}
        for name, tensor in tensors.items()
        if tensor.dtype == INT32 and f"{name}_scale" in tensors
    }


def remove(path: Path) -> None:
    """Delete an entry, or what is left of one, but nothing that someone else has put into its folder."""
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(path), key=lambda name: name != MANIFEST):
            if _OUR_FILES.fullmatch(name):
                (path / name).unlink(missing_ok=True)
        if not os.listdir(path):
            path.rmdir()
