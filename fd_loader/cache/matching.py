"""Whether an entry holds what is asked for, by the cheapest evidence that settles it.

| Evidence | Cost | When |
| --- | --- | --- |
| The config, the headers, and a stamp for each source file | Milliseconds | Always |
| The hash of the bytes that the rank read | Reading them | A stamp is new |
| The entry's bytes against those that we would make | A build, without the writing | Other code made the entry |
| The entry's bytes against a server's | One start as on a miss | The engine is new, or we cannot make such bytes |
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fd_loader.cache.code_hash import our_code
from fd_loader.cache.entry import Entry
from fd_loader.cache.identity import Identity, Recorder, stamps_of
from fd_loader.cache.manifest import signature
from fd_loader.cache.stamps import (
    add_engine,
    add_stamps,
    add_vouched,
    read_engines,
    read_stamps,
    read_vouched,
    revoke_stamps,
)
from fd_loader.checkpoint.order import in_order
from fd_loader.errors import LoaderError, listing
from fd_loader.host.memory import raw
from fd_loader.pipeline.executor import Batch, Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import slabs
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.lazy import LazyTensor, View

log = logging.getLogger(__name__)


def difference(entry: Entry, identity: Identity, *, rehash: bool = False) -> str | None:
    """Why the entry is not this content, or None if it is. With `rehash`, no stamp is taken on trust."""
    engines = read_engines(entry) if identity.engine else set()
    if engines and identity.engine not in engines:
        identity.doubted.add(entry.path)
        return f"it is known to suit {min(engines)}, and this is {identity.engine}, which may pack weights differently"
    if (source := _known_source(entry, identity)) is None:
        found = _vouch(entry, identity)
    elif not (found := identity.header_difference(source)):
        doubtful = list(source["files"]) if rehash else _unstamped(entry, identity, source)
        found = _hash_again(entry, identity, source, doubtful) if doubtful else None
    if identity.engine and not engines and not found:
        add_engine(entry, identity.engine)
    return found


def confirm(
    path: Path, identity: Identity, parameters: Mapping[str, LazyTensor], loaded: Recorder, threads: int | None
) -> bool:
    """Whether a server that loaded the checkpoint holds just what the entry does. If so, it is a hit from now on."""
    assert identity.engine
    try:
        _compare_signatures(entry := Entry.open(path), parameters)
        with Filler() as filler:
            _compare(entry, parameters, filler, threads)
    except LoaderError:
        return False
    source, stamps = loaded.finish()
    add_vouched(entry, identity.engine, source)
    add_stamps(entry.path, stamps)
    add_engine(entry, identity.engine)
    return True


def is_stamped(entry: Entry, identity: Identity) -> bool:
    """Whether the entry can be judged without hashing the source."""
    source = _known_source(entry, identity)
    return source is not None and not identity.header_difference(source) and not _unstamped(entry, identity, source)


def _known_source(entry: Entry, identity: Identity) -> Any:
    """The record of a source that is known to give the entry's bytes here, or None."""
    if identity.engine and (confirmed := read_vouched(entry, identity.engine)):
        return confirmed
    alike = entry.code == our_code() and (not entry.saved_live or entry.engine == identity.engine)
    return entry.source if alike else read_vouched(entry, None)


def _unstamped(entry: Entry, identity: Identity, source: Mapping[str, Any]) -> list[str]:
    known = read_stamps(entry.path)
    return [name for name, stamp in stamps_of(source, identity.looks(source["files"])).items() if stamp not in known]


def _hash_again(entry: Entry, identity: Identity, source: Mapping[str, Any], names: Collection[str]) -> str | None:
    size = sum(sum(source["files"][name]["ranges"][1::2]) for name in names)
    log.info("hashing %d bytes of the source, in %s, to check %s", size, listing(names, 3), entry.path)
    before = identity.settled_looks(names)
    stamps, known = stamps_of(source, before), read_stamps(entry.path)
    for name in names:
        if not identity.holds(name, source["files"][name]):
            if stamps[name] in known:  # the change escaped both the stat and the sample
                revoke_stamps(entry.path, [stamps[name]])
            return f"the weights in {name} differ"
    after = identity.looks(names, anew=True)
    if unsteady := [name for name in names if before[name].state != after[name].state]:
        return f"{listing(unsteady)} changed while it was being hashed"
    if not known.issuperset(stamps.values()):
        add_stamps(entry.path, stamps.values())
    return None


def _vouch(entry: Entry, identity: Identity) -> str | None:
    """Other code may have read other parts of the source, or made other bytes of them, so its record proves nothing."""
    maker = "a server" if entry.saved_live else "another release of fd_loader"
    try:
        _compare_signatures(entry, identity.planned)
        log.info("hashing the source and comparing all of %s with it, once, since %s wrote it", entry.path, maker)
        with Filler(recorder := Recorder(identity)) as filler:
            filler.expect(identity.planned.values())
            _compare(entry, identity.planned, filler)
        source, stamps = recorder.finish()
    except LoaderError as error:
        if entry.saved_live:
            identity.doubted.add(entry.path)
        return f"{maker} wrote it, and it is not what this release makes of the checkpoint: {error}"
    add_vouched(entry, None, source)
    add_stamps(entry.path, stamps)
    return None


def _compare_signatures(entry: Entry, tensors: Mapping[str, LazyTensor]) -> None:
    if signature(entry.stored) != signature(tensors):
        raise LoaderError("the names, shapes or types differ")


def _compare(entry: Entry, tensors: Mapping[str, LazyTensor], filler: Filler, threads: int | None = None) -> None:
    """By bytes, since the entry's checksums are of blocks that need not be our slabs. Stops at the first difference."""

    def located() -> Iterator[tuple[tuple[str, int], LazyTensor]]:
        for name, tensor in in_order(tensors):
            start = 0
            for slab in slabs(tensor):
                yield (name, start), slab
                start += slab.nbytes

    def compare(batch: Batch[tuple[str, int]]) -> None:
        for (name, start), array in zip(batch.keys, batch.arrays, strict=True):
            (stored,) = entry.stored[name].views()
            held = from_entry.fetch(View(stored.source, stored.offset + start, (array.nbytes,), BYTE))
            if not np.array_equal(held, raw(array)):
                raise LoaderError(f"the weights in {name} differ")

    with Filler() as from_entry:
        Pipeline(located(), filler, finish=compare, threads=threads).run()
