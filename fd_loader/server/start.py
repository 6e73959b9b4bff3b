"""One rank's load, from opening the checkpoint to the log line."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import paddle

from fd_loader.cache.entry import DamagedError, Entry
from fd_loader.checkpoint.reading import open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.io.progress import Advance, first_on_node
from fd_loader.runtime.launch import Claim, check_claims, claim, together
from fd_loader.runtime.loading import stream
from fd_loader.server import live, v0
from fd_loader.server.audit import auditing
from fd_loader.server.caching import Verdict
from fd_loader.server.experts import absent_experts, live_placement
from fd_loader.server.feed import PROVEN, Feed, feed
from fd_loader.server.mappings import Action
from fd_loader.server.settings import on_cuda, option, placement_of, reading_options
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Rebuild(BaseException):
    """The model was built for a verdict that no longer holds, and must be built again. Other ranks need not know."""


class Start:
    """Ranks meet three times: once opened, once planned, once loaded. If one has refused by then, all raise."""

    def __init__(self, fd_config: Any, *, cacheable: bool) -> None:
        self._began = time.perf_counter()
        self._fd_config = fd_config
        self._cacheable = cacheable
        self._planned = False
        self._feed: Feed | None = None
        _agreed(self._open)

    def load_v1(self, model: Any, final_pass: Callable[[Any, Any], None]) -> None:
        if not self._planned:
            built_for_hit, self._planned = self.verdict.entry is not None, True
            _agreed(lambda: self._plan_v1(model))
            if built_for_hit != (self.verdict.entry is not None):
                raise Rebuild
        entry = self.verdict.entry
        self._finish(lambda: self._restore(model, entry) if entry else self._fill_v1(model, final_pass))

    def load_v0(self, model: Any, model_class: Callable[[], Any]) -> None:
        def plan() -> tuple[v0.Planned, Claim]:
            placement = live_placement(model, self._placement)
            planned = v0.planned(self._checkpoint, placement, model_class, self._fd_config)
            return planned, Claim({}, absent_experts(model))

        tensors, actions = _agreed(plan)
        self._finish(lambda: self._fill_v0(model, tensors, actions))

    def _open(self) -> tuple[None, Claim]:
        self._options = reading_options(self._fd_config.load_config)
        self._placement = placement_of(self._fd_config)
        self._checkpoint = open_checkpoint(self._fd_config.model_config.model)
        self._checkpoint.rank(self._placement.tp_size, self._placement.tp_rank)
        self.verdict = Verdict(self._fd_config, self._checkpoint, self._placement, self._cacheable)
        return None, claim(self._checkpoint, [])

    def _plan_v1(self, model: Any) -> tuple[None, Claim]:
        if (placement := live_placement(model, self._placement)) != self._placement:
            self._placement = placement
            self.verdict = Verdict(self._fd_config, self._checkpoint, placement, self._cacheable)
        if not self.verdict.entry:
            self._feed = feed(model, self._fd_config, self._checkpoint, placement)
        return None, Claim({}, absent_experts(model))

    def _fill_v1(self, model: Any, final_pass: Callable[[Any, Any], None]) -> Mapping[str, LazyTensor]:
        tensors, pre_sharded = self._feed or feed(model, self._fd_config, self._checkpoint, self._placement)
        overwritten = type(model).__name__ in PROVEN and on_cuda()
        with self.verdict.saving(model) as recorder, auditing(model, skip_initializers=overwritten):
            pairs = stream(tensors, progress=_engine_bar(tensors), observer=recorder, **self._options)
            with closing(pairs), _pre_sharded(self._fd_config.load_config, pre_sharded):
                model.load_weights(pairs)
            final_pass(model, self._fd_config)
        return tensors

    def _fill_v0(
        self, model: Any, tensors: Mapping[str, LazyTensor], actions: Mapping[str, Action]
    ) -> Mapping[str, LazyTensor]:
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
        return tensors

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
            live.release(model, self._fd_config)
            raise Rebuild from None
        return tensors

    def _finish(self, fill: Callable[[], Mapping[str, LazyTensor]]) -> None:
        def step() -> tuple[None, Claim]:
            size = sum(tensor.nbytes for tensor in fill().values())
            seconds = time.perf_counter() - self._began
            speed = size / seconds / 1e9
            log.info("loaded %d bytes in %.2f s (%.2f GB/s); cache: %s", size, seconds, speed, self.verdict.text)
            return None, Claim({}, {})

        _agreed(step)


def _agreed(step: Callable[[], tuple[_T, Claim]]) -> _T:
    """The step's result, once it has succeeded on every rank and their claims fit together."""
    if not paddle.distributed.is_initialized():
        return step()[0]
    result, claims = together(step)
    check_claims(claims)
    return result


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
