"""Writing one cache entry's files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import orjson

from fd_loader.cache.checksums import Checksums
from fd_loader.cache.entry import MANIFEST
from fd_loader.cache.identity import Identity, Recorder
from fd_loader.cache.manifest import describe
from fd_loader.cache.stamps import add_stamps
from fd_loader.checkpoint.order import in_order
from fd_loader.checkpoint.writing import write_shards
from fd_loader.host.progress import Advance
from fd_loader.pipeline.filler import Filler
from fd_loader.tensor.lazy import LazyTensor


def write_entry(
    folder: Path,
    identity: Identity,
    tensors: Mapping[str, LazyTensor],
    advance: Advance,
    *,
    loaded: Recorder | None = None,
    threads: int | None = None,
) -> None:
    """Tensors from a live model come with the `loaded` record of the reads that made them."""
    recorder, checksums = loaded or Recorder(identity), Checksums()
    with Filler(None if loaded else recorder) as filler:
        write_shards(in_order(tensors), folder, filler, advance, threads=threads, witness=checksums)
    source, stamps = recorder.finish()
    add_stamps(folder, stamps)
    manifest = describe(identity, source, tensors, checksums, live=loaded is not None)
    (folder / MANIFEST).write_bytes(orjson.dumps(manifest))
