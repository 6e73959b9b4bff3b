"""The weight cache: a server's parameters, built ahead and never stale."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from fd_loader.cache.entry import DamagedError, Entry, UnreadableError
from fd_loader.cache.identity import Identity
from fd_loader.cache.store import Store
from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.errors import WriteError
from fd_loader.host.forks import after_fork
from fd_loader.host.progress import Progress
from fd_loader.layouts import check_options, fastdeploy
from fd_loader.placement import Placement
from fd_loader.quantize.recipe import Quantization, Recipe
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)


class Request:
    """One rank's parameters, and the store that should hold them."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, recipe: Recipe, cache_dir: PathLike | None
    ) -> None:
        self.identity = Identity(fastdeploy.share_for(checkpoint, placement, recipe), recipe)
        # A draft in `mtp/` keeps its entries there, where a server that is given that folder looks for them.
        self.store = Store(self.identity.share.checkpoint.folder, cache_dir)

    def find(self) -> Entry | str:
        """An entry that holds what is planned, or the reason why there is none."""
        return self.store.find(self.identity)

    def build(self, *, threads: int | None = None, progress: Progress = None) -> tuple[Entry, bool]:
        """The entry, and whether it was built here rather than by another process meanwhile."""
        tensors = self.identity.planned
        with self.store.locked(self.identity.key):
            if isinstance(found := self.find(), Entry):
                return found, False
            return self.store.put(self.identity, tensors, threads=threads, progress=progress), True


class CachedTensors(Mapping[str, LazyTensor]):
    """What `cached` returns. If the entry turns out to be damaged, it is rebuilt in the middle of the load."""

    def __init__(self, request: Request, threads: int | None = None, progress: Progress = None) -> None:
        self._request, self._threads = request, threads
        self._new_lock()
        after_fork(self, CachedTensors._new_lock)
        self._repaired: Mapping[str, LazyTensor] | None = None
        self.hit = False
        """Whether the tensors come from an entry that was there already, and that has proved sound so far."""
        self.entry = self._obtain(progress)
        """None if the cache could not be used, and the tensors come from the source."""
        self._tensors = self.entry.tensors(self._repair) if self.entry else request.identity.planned

    def _obtain(self, progress: Progress) -> Entry | None:
        request = self._request
        try:
            if isinstance(found := request.find(), Entry):
                self.hit = True
                return found
            log.log(logging.INFO if found == Store.NO_ENTRY else logging.WARNING, "cache miss: %s", found)
            entry, built = request.build(threads=self._threads, progress=progress)
        except (WriteError, UnreadableError) as error:
            log.warning("%s", error)
            return None
        self.hit = not built
        return entry

    def _repair(self, damage: DamagedError) -> Mapping[str, LazyTensor]:
        with self._lock:
            if self._repaired is None:
                assert self.entry
                log.warning("%s", damage)
                self._request.store.drop(self.entry.path)
                stuck = self.entry.path in self._request.store.paths()
                self.entry = None if stuck else self._obtain(progress=False)
                self.hit = False
                planned = self._request.identity.planned
                self._repaired = self.entry.tensors(lambda _: planned) if self.entry else planned
            return self._repaired

    def _new_lock(self) -> None:
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def cached(
    source: PathLike | Checkpoint,
    placement: Placement = Placement(),
    *,
    quantization: Quantization,
    arch: int | None = None,
    cache_dir: PathLike | None = None,
    threads: int | None = None,
    progress: Progress = None,
    **options: Any,
) -> CachedTensors:
    """What `plan(..., layout="fastdeploy")` gives, served from the cache, which is built on a miss.

    `.hit` says which happened. `options` are that layout's: `dtype`, `machete`, `lm_head_fp32`, `moe_gate_fp32`.
    """
    check_options("fastdeploy", options)
    options = {name: value for name, value in options.items() if value is not None}
    checkpoint = as_checkpoint(source)
    recipe = Recipe.of(checkpoint.config, quantization, arch, **options)
    return CachedTensors(Request(checkpoint, placement, recipe, cache_dir), threads, progress)
