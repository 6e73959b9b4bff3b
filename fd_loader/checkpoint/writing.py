"""Writing tensors as ordinary sharded safetensors, and the config and tokenizer that go beside them."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fd_loader.checkpoint.discovery import INDEX, weight_files
from fd_loader.checkpoint.gguf import is_gguf
from fd_loader.checkpoint.gguf.metadata import MODELS
from fd_loader.checkpoint.order import Named, in_order
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError, listing, logger, os_errors
from fd_loader.formats import safetensors
from fd_loader.formats.jsonfile import write_json
from fd_loader.host.cores import usable_cores
from fd_loader.host.memory import Array, MiB
from fd_loader.host.progress import Advance, Progress, reporting
from fd_loader.pipeline.executor import THREADS, Batch, Pipeline, positive
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.overflow import naming_overflows
from fd_loader.pipeline.pieces import located_slabs, slabs
from fd_loader.storage.routes import reading
from fd_loader.storage.staging import clear_abandoned
from fd_loader.storage.writer import check_space, creating, publishing
from fd_loader.tensor.lazy import LazyTensor

SHARD_SIZE = 5 * 10**9
_MOST_IN_SHARD = 100_000  # tensors; well within what a header may hold
_IN_FLIGHT = 128 * MiB
_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")

SlabObserver = Callable[[str, int, Array], None]
"""Called on a writing thread with a tensor's name, a byte offset within it, and the slab that starts there."""
log = logger(__name__)


def save(
    tensors: Mapping[str, Any],
    directory: str | os.PathLike[str],
    *,
    shard_size: int | None = None,
    threads: int | None = None,
    io: str | None = None,
    progress: Progress = None,
) -> None:
    """Stream tensors into `directory` as safetensors with an index. They appear complete and synced, or not at all.

    The directory may exist and hold other files, but no weights.
    """
    named = in_order(tensors)
    total = sum(tensor.nbytes for _, tensor in named)
    with reading(io), staging(Path(directory), total, "Saving", progress) as (stage, filler, advance):
        write_shards(named, stage, filler, advance, shard_size=shard_size, threads=threads)


@contextmanager
def staging(folder: Path, size: int, label: str, progress: Progress = None) -> Iterator[tuple[Path, Filler, Advance]]:
    """Where, and with what, to write `size` bytes of weights that appear in `folder` once the block succeeds.

    A destination that holds weights already, or has no room, is refused before any work.
    """
    with os_errors("write", folder):
        clear_abandoned(folder)
        names = os.listdir(folder) if folder.exists() else []
        if taken := [name for name in names if _is_weights(name) or weight_files([name])]:
            raise LoaderError(f"{folder} holds weights already ({listing(taken, 3)}); choose another folder")
        check_space(folder, size)
    with publishing(folder, _is_weights) as stage, reporting(progress, label, size) as advance, Filler() as filler:
        yield stage, filler, advance


def _is_weights(name: str) -> bool:
    """An index is not: it has to be in place before the files, to show which of them are missing."""
    return (name[:4] == "rank" and name[4:].isdecimal()) or (
        name.endswith(".safetensors") and bool(weight_files([name]))
    )


def copy_companions(source: Path, stage: Path, destination: Path) -> None:
    """Stage the config, tokenizer and code that a server needs beside the weights, unless they are there already."""
    for path in source.iterdir():
        if path.suffix in _COMPANIONS and path.is_file() and not path.name.endswith(".index.json"):
            existing = destination / path.name
            if not existing.exists():
                shutil.copyfile(path, stage / path.name)
            elif path.suffix == ".json" and not filecmp.cmp(path, existing, shallow=False):
                raise LoaderError(f"{existing} differs from the model's and is not overwritten; choose another folder")


def write_shards(
    named: Named,
    folder: Path,
    filler: Filler,
    advance: Advance,
    *,
    shard_size: int | None = None,
    threads: int | None = None,
    observer: SlabObserver | None = None,
    stamp: str | None = "np",
) -> None:
    shards = _shards(named, positive("shard_size", shard_size, SHARD_SIZE))
    filler.expect(slab for _, tensor in named for slab in slabs(tensor))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_file(shard, folder / name, filler, advance, threads=threads, observer=observer, stamp=stamp)
        weight_map.update((tensor, name) for tensor, _ in shard)
    if weight_map:
        total = sum(tensor.nbytes for _, tensor in named)
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def write_file(
    named: Named,
    path: Path,
    filler: Filler,
    advance: Advance,
    *,
    threads: int | None = None,
    observer: SlabObserver | None = None,
    stamp: str | None = "np",
) -> None:
    """One safetensors file, of tensors that the filler expects. Each thread fills a run of it and writes that."""
    # The format allows no padding. Tensors of odd sizes go last, widest type first, so that all stay aligned.
    named = sorted(named, key=lambda item: -item[1].dtype.itemsize if item[1].nbytes % 8 else -16)
    header = safetensors.header(named, {"format": stamp} if stamp else {})
    *starts, size = accumulate((tensor.nbytes for _, tensor in named), initial=len(header))
    buffers: dict[int, Array] = {}
    # A few writes in flight fill a disk. Further threads would only wait, each on a buffer of its own.
    threads = min(THREADS, usable_cores() + 2) if threads is None else threads

    def allocate(batch: Batch[tuple[str, int, int]]) -> list[Array]:
        first = batch.keys[0][2]
        buffer = buffers[id(batch)] = writer.buffer(first, batch.nbytes)
        places = zip(batch.keys, batch.tensors, strict=True)
        return [np.ndarray(slab.shape, slab.dtype, buffer, position - first) for (_, _, position), slab in places]

    def finish(batch: Batch[tuple[str, int, int]]) -> None:
        if observer:
            for (name, offset, _), array in zip(batch.keys, batch.arrays, strict=True):
                observer(name, offset, array)
        writer.write(batch.keys[0][2], buffers.pop(id(batch)))
        advance(batch.nbytes)

    placed = zip(named, starts, strict=True)
    parts = [((name, at, start + at), slab) for (name, tensor), start in placed for at, slab in located_slabs(tensor)]
    with naming_overflows(named), creating(path, header, size, filler.allocator) as writer:
        Pipeline(parts, filler, allocate=allocate, finish=finish, threads=threads, memory_limit=_IN_FLIGHT).run()


def _shards(named: Named, limit: int) -> list[list[tuple[str, LazyTensor]]]:
    shards: list[list[tuple[str, LazyTensor]]] = [[]]
    size = 0
    for name, tensor in named:
        if shards[-1] and (size + tensor.nbytes > limit or len(shards[-1]) == _MOST_IN_SHARD):
            shards.append([])
            size = 0
        shards[-1].append((name, tensor))
        size += tensor.nbytes
    return shards


def stage_companions(checkpoint: Checkpoint, stage: Path, destination: Path) -> None:
    """A GGUF file stands alone, often among unrelated downloads, so its config comes from its own metadata."""
    config = checkpoint.config
    if not is_gguf(checkpoint.ranks[0].files):
        copy_companions(checkpoint.folder, stage, destination)
    elif config.text("model_type") in MODELS and not os.path.lexists(destination / "config.json"):
        write_json(stage / "config.json", {key: value for key, value in config.values.items() if key != "gguf"})
        log.warning("config.json has only the sizes in %s; to serve the model, use the original's", config.origin)
