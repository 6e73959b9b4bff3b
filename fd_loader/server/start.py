"""One rank's load, from opening the checkpoint to the log line."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import paddle

from fd_loader.cache.entry import DamagedError, Entry
from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.io.progress import Advance, first_on_node
from fd_loader.runtime.launch import check_claims, claim, together
from fd_loader.runtime.loading import stream
from fd_loader.server import live, v0
from fd_loader.server.audit import auditing
from fd_loader.server.caching import Verdict
from fd_loader.server.experts import live_placement
from fd_loader.server.feed import PROVEN, feed
from fd_loader.server.settings import on_cuda, option, placement_of, reading_options
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)


class Rebuild(Exception):
    """The model was built for a verdict that no longer holds, and must be built again."""


class Start:
    def __init__(self, fd_config: Any, *, cacheable: bool) -> None:
        self._began = time.perf_counter()
        self._fd_config = fd_config
        self._cacheable = cacheable
        self._options = reading_options(fd_config.load_config)
        self._placement = placement_of(fd_config)
        self._checkpoint = self._open()
        self.verdict = Verdict(fd_config, self._checkpoint, self._placement, cacheable)

    def load_v1(self, model: Any, final_pass: Callable[[Any, Any], None]) -> None:
        placement = live_placement(model, self._placement)
        if placement != self._placement:
            was_hit, self._placement = self.verdict.entry is not None, placement
            self.verdict = Verdict(self._fd_config, self._checkpoint, placement, self._cacheable)
            if was_hit != (self.verdict.entry is not None):
                raise Rebuild
        if self.verdict.entry:
            self._report(self._restore(model, self.verdict.entry))
            return
        tensors, pre_sharded = feed(model, self._fd_config, self._checkpoint, placement)
        overwritten = type(model).__name__ in PROVEN and on_cuda()
        with self.verdict.saving(model) as recorder, auditing(model, skip_initializers=overwritten):
            pairs = stream(tensors, progress=_engine_bar(tensors), observer=recorder, **self._options)
            with closing(pairs), _pre_sharded(self._fd_config.load_config, pre_sharded):
                model.load_weights(pairs)
            final_pass(model, self._fd_config)
        self._report(tensors)

    def load_v0(self, model: Any, model_class: Callable[[], Any]) -> None:
        placement = live_placement(model, self._placement)
        tensors, actions = v0.planned(self._checkpoint, placement, model_class, self._fd_config)
        state = v0.OnDemand(tensors, actions, self._options["threads"], _engine_bar(tensors))
        try:
            model.set_state_dict(state)
        except KeyError as error:
            raise LoaderError(f"{self._checkpoint.folder} lacks {error.args[0]}, which the model needs") from error
        if not state.was_read:
            names = listing(name for name, _ in model.named_parameters())
            raise LoaderError(
                f"{type(model).__name__} loads nothing with the v0 loader, leaving {names}; use default_v1"
            )
        self._report(tensors)

    def _open(self) -> Checkpoint:
        def step() -> tuple[Checkpoint, Any]:
            checkpoint = open_checkpoint(self._fd_config.model_config.model)
            checkpoint.rank(self._placement.tp_size, self._placement.tp_rank)
            return checkpoint, claim(checkpoint, []) if shared else None

        shared = paddle.distributed.is_initialized()
        if not shared:
            return step()[0]
        checkpoint, claims = together(step)
        check_claims(claims)
        return checkpoint

    def _restore(self, model: Any, entry: Entry) -> Mapping[str, LazyTensor]:
        tensors = entry.tensors()
        options = {"threads": self._options["threads"], "upload": option(self._fd_config, "upload")}
        try:
            live.restore(model, self._fd_config, entry, tensors, progress=_engine_bar(tensors), **options)
        except LoaderError as error:
            log.warning("loading from the checkpoint instead of the cache: %s", error)
            if isinstance(error, DamagedError):
                self.verdict.store.drop(entry.path)
            self.verdict.miss(" ".join(str(error).split())[:400])
            raise Rebuild from None
        return tensors

    def _report(self, tensors: Mapping[str, LazyTensor]) -> None:
        size, seconds = sum(tensor.nbytes for tensor in tensors.values()), time.perf_counter() - self._began
        log.info(
            "loaded %d bytes in %.2f s (%.2f GB/s); cache: %s", size, seconds, size / seconds / 1e9, self.verdict.text
        )


@contextmanager
def _pre_sharded(load_config: Any, value: bool) -> Iterator[None]:
    if not hasattr(load_config, "is_pre_sharded"):
        yield
        return
    before, load_config.is_pre_sharded = load_config.is_pre_sharded, value
    try:
        yield
    finally:
        load_config.is_pre_sharded = before


def _engine_bar(tensors: Mapping[str, LazyTensor]) -> Advance:
    """The engine moves its own bar on finding these words in a worker's output, which it reads by lines."""
    total, done, shown = sum(tensor.nbytes for tensor in tensors.values()), 0, -1
    speaks, lock = first_on_node(), threading.Lock()

    def advance(count: int) -> None:
        nonlocal done, shown
        with lock:
            done += count
            percent = min(100, 100 * done // max(total, 1)) // 5 * 5
            if speaks and percent > shown:
                shown = percent
                print(f"Loading safetensors checkpoint shards: {percent}%", flush=True)

    return advance
