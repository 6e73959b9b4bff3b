"""Whether an entry holds what is asked for. The cheapest check that can decide is the one that is run.

| Evidence | Cost | When |
| --- | --- | --- |
| The config, the headers, and a stamp for each source file | Milliseconds | Always |
| The hash of the bytes that the rank read | Reading them | A stamp is new |
| The entry's bytes against those that we would make | A build, without the writing | Other code made the entry |
| The entry's bytes against a server's | One start as on a miss | The engine is new, or we cannot make such bytes |
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fd_loader.cache import stamps
from fd_loader.cache.entry import Entry
from fd_loader.cache.identity import Identity, SourceRecorder, stamps_of
from fd_loader.cache.manifest import signature
from fd_loader.checkpoint.hashing import our_code
from fd_loader.checkpoint.order import in_order
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.host.memory import raw
from fd_loader.pipeline.executor import Batch, Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import located_slabs
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.lazy import LazyTensor, View

log = logger(__name__)


class StaleError(LoaderError):
    """An entry that does not hold the content that is asked for."""


class UnconfirmedError(StaleError):
    """An entry that may hold it, but only a server that has loaded the checkpoint can tell."""


def check_entry(entry: Entry, identity: Identity, *, rehash: bool = False) -> None:
    """Raise `StaleError` unless the entry holds this content. With `rehash`, stamped files are hashed too."""
    engines = stamps.read_engines(entry) if identity.engine else set()
    if engines and identity.engine not in engines:
        raise UnconfirmedError(
            f"it is known to suit {min(engines)}, and this is {identity.engine}, which may pack weights differently"
        )
    if (source := _known_source(entry, identity)) is None:
        _confirm_by_building(entry, identity)
    elif difference := identity.header_difference(source):
        raise StaleError(difference)
    elif names := list(source["files"]) if rehash else _unstamped(entry, identity, source):
        _hash_again(entry, identity, source, names)
    if identity.engine and not engines:
        stamps.add_engine(entry, identity.engine)


def confirm_by_server(
    path: Path, identity: Identity, parameters: Mapping[str, LazyTensor], loaded: SourceRecorder, threads: int | None
) -> bool:
    """Whether a server that loaded the checkpoint holds just what the entry does. If so, it is a hit from now on."""
    assert identity.engine
    try:
        _compare_signatures(entry := Entry.open(path), parameters)
        with Filler() as filler:
            _compare(entry, parameters, filler, threads)
    except LoaderError:
        return False
    stamps.add_confirmed_source(entry, identity.engine, *loaded.finish())
    stamps.add_engine(entry, identity.engine)
    return True


def is_stamped(entry: Entry, identity: Identity) -> bool:
    """Whether the entry can be judged without hashing the source."""
    source = _known_source(entry, identity)
    return source is not None and not identity.header_difference(source) and not _unstamped(entry, identity, source)


def _known_source(entry: Entry, identity: Identity) -> Any:
    """The record of a source that is known to give the entry's bytes with this code and engine, or None."""
    if identity.engine and (confirmed := stamps.read_confirmed_source(entry, identity.engine)):
        return confirmed
    same_maker = entry.manifest.get("code") == our_code() and (not entry.saved_live or entry.engine == identity.engine)
    return entry.source if same_maker else stamps.read_confirmed_source(entry, None)


def _unstamped(entry: Entry, identity: Identity, source: Mapping[str, Any]) -> list[str]:
    known, current = stamps.read_stamps(entry.path), stamps_of(source, identity.file_states(source["files"]))
    return [name for name, stamp in current.items() if stamp not in known]


def _hash_again(entry: Entry, identity: Identity, source: Mapping[str, Any], names: Collection[str]) -> None:
    size = sum(sum(source["files"][name]["ranges"][1::2]) for name in names)
    log.info("hashing %d bytes of the source, in %s, to check %s", size, listing(names, 3), entry.path)
    before = identity.settled_states(names)
    current, known = stamps_of(source, before), stamps.read_stamps(entry.path)
    for name in names:
        if not identity.holds(name, source["files"][name]):
            if current[name] in known:  # the change escaped both the stat and the sample
                stamps.revoke_stamps(entry.path, [current[name]])
            raise StaleError(f"the weights in {name} differ")
    after = identity.file_states(names, anew=True)
    if changed := [name for name in names if before[name].content != after[name].content]:
        raise StaleError(f"{listing(changed)} changed while it was being hashed")
    if not known.issuperset(current.values()):
        stamps.add_stamps(entry.path, current.values())


def _confirm_by_building(entry: Entry, identity: Identity) -> None:
    """Compare the entry with what this code makes. Other code may have read or converted the source otherwise."""
    maker, fault = ("a server", UnconfirmedError) if entry.saved_live else ("another release of fd_loader", StaleError)
    try:
        _compare_signatures(entry, identity.planned)
        log.info("hashing the source and comparing all of %s with it, once, since %s wrote it", entry.path, maker)
        with Filler(recorder := SourceRecorder(identity)) as filler:
            filler.expect(identity.planned.values())
            _compare(entry, identity.planned, filler)
        stamps.add_confirmed_source(entry, None, *recorder.finish())
    except LoaderError as error:
        raise fault(f"{maker} wrote it, and it is not what this release makes of the checkpoint: {error}") from None


def _compare_signatures(entry: Entry, tensors: Mapping[str, LazyTensor]) -> None:
    if signature(entry.stored) != signature(tensors):
        raise LoaderError("the names, shapes or types differ")


def _compare(entry: Entry, tensors: Mapping[str, LazyTensor], filler: Filler, threads: int | None = None) -> None:
    """Raise at the first byte that differs. The entry's checksums are of no use: its blocks need not be our slabs."""

    located = (((name, start), slab) for name, tensor in in_order(tensors) for start, slab in located_slabs(tensor))

    def compare(batch: Batch[tuple[str, int]]) -> None:
        for (name, start), array in zip(batch.keys, batch.arrays, strict=True):
            (stored,) = entry.stored[name].views()
            held = from_entry.fetch(View(stored.source, stored.offset + start, (array.nbytes,), BYTE))
            if not np.array_equal(held, raw(array)):
                raise LoaderError(f"the weights in {name} differ")

    with Filler() as from_entry:
        Pipeline(located, filler, finish=compare, threads=threads).run()
