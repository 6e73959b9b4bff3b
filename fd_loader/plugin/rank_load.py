"""One rank's load, from opening the checkpoint to the log line."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NoReturn, TypeVar

import paddle

from fd_loader.cache.entry import DamagedError
from fd_loader.checkpoint.reading import open_checkpoint
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.host.progress import Advance, first_on_node
from fd_loader.launch import Claim, agreed, claim
from fd_loader.loading.delivery import stream
from fd_loader.loading.filling import fill
from fd_loader.pipeline.filler import Filler
from fd_loader.plugin import direct, v0
from fd_loader.plugin.audit import Audit
from fd_loader.plugin.feed import TESTED_CLASSES, Feed, feed
from fd_loader.plugin.head import with_stored_head
from fd_loader.plugin.kv_cache import declare_scales, scale_parameters
from fd_loader.plugin.latents import apply_block_scales
from fd_loader.plugin.live_experts import absent_experts, live_placement
from fd_loader.plugin.live_parameters import MisfitError, built_by, own_parameters, release, restoring
from fd_loader.plugin.mappings import Action
from fd_loader.plugin.server_cache import ServerCache
from fd_loader.plugin.settings import (
    is_prequantized,
    on_cuda,
    option,
    overriding,
    placement_of,
    reading_options,
    route_wanted,
)
from fd_loader.storage.routes import reading
from fd_loader.tensor.lazy import LazyTensor

log = logger(__name__)

_T = TypeVar("_T")


class RebuildModel(BaseException):
    """The model has the shapes for one route and now takes the other. Only this rank builds it again."""


class RankLoad:
    """Ranks synchronize after opening, after planning and after loading. If one has failed by then, all raise."""

    def __init__(self, fd_config: Any, *, builds: bool) -> None:
        """`builds` says that the model is yet to be built, so that the route is ours to choose."""
        self._began = time.perf_counter()
        self._fd_config = fd_config
        self._builds = builds
        self._planned = False
        self._feed: Feed | None = None
        self._direct: direct.Parameters | None = None
        self._why_layers = "the model was built for them"
        self.building = True
        """Whether FastDeploy is building the model, and the other ranks have yet to hear how that went."""
        self._refusal: LoaderError | None = None
        try:
            _agreed(self._open)
        except LoaderError as error:  # raised once the model is built, since a model that loads itself is unaffected
            self._refusal = error

    @property
    def is_direct(self) -> bool:
        """Whether we fill the parameters, from the cache or the layout, and FastDeploy's layers see no tensor."""
        return not self._refusal and self._direct is not None

    def load_v1(self, model: Any, final_pass: Callable[[Any, Any], None]) -> None:
        self.building = False
        if _loads_itself(model, self._fd_config):
            self._leave_to_model(model, final_pass)
            return
        if self._refusal:
            raise self._refusal
        if not self._planned:
            was_direct, self._planned = self.is_direct, True
            _agreed(lambda: self._plan_v1(model))
            if was_direct != self.is_direct:
                self._rebuild(model)
        self._finish(
            lambda: self._fill_directly(model, self._direct) if self._direct else self._fill_v1(model, final_pass)
        )

    def failed_to_build(self, error: Exception) -> None:
        """Try the other route, or tell the other ranks. Under EP they may be waiting in a constructor's collective."""

        def step() -> NoReturn:
            raise error

        if self._refusal or self._placement.ep_size > 1:
            return
        if self.is_direct:
            self._take_layers(f"the model cannot be built with its final shapes: {error!r:.200}")
            raise RebuildModel
        _agreed(step)

    def load_v0(self, model: Any, model_class: Callable[[], Any]) -> None:
        def plan() -> tuple[v0.Planned, Claim]:
            placement = live_placement(model, self._placement)
            checkpoint = with_stored_head(self._checkpoint, model, self._fd_config)
            planned = v0.planned(checkpoint, placement, model_class, self._fd_config)
            return planned, Claim({}, absent_experts(model))

        if self._refusal:
            raise self._refusal
        tensors, actions = _agreed(plan)
        self._finish(lambda: self._fill_v0(model, tensors, actions))

    def _leave_to_model(self, model: Any, final_pass: Callable[[Any, Any], None]) -> None:
        if self.is_direct:
            self._take_layers("the model loads itself")
            self._rebuild(model)
        log.info("%s loads its own weights, so the plugin and its cache stand aside", type(model).__name__)
        final_pass(model, self._fd_config)

    def _open(self) -> tuple[None, Claim]:
        self._options = reading_options(self._fd_config.load_config)
        self._placement = placement_of(self._fd_config)
        self._checkpoint = open_checkpoint(self._fd_config.model_config.model)
        self._checkpoint.rank(self._placement.tp_size, self._placement.tp_rank)
        route_wanted(self._fd_config)
        self._choose_route()
        return None, claim(self._checkpoint, [])

    def _choose_route(self) -> None:
        with reading(self._options["io"]):
            self.cache = ServerCache(self._fd_config, self._checkpoint, self._placement, self._builds)
            self._plan_direct()

    def _plan_direct(self) -> None:
        self._direct = None
        if entry := self.cache.entry:
            self._direct = direct.Parameters(built_by(entry), entry.tensors())
        elif self._builds:
            try:
                self._direct = direct.plan(self._fd_config, self._checkpoint, self._placement, self.cache.rank)
            except LoaderError as error:  # if the checkpoint is at fault, the other route says so too
                self._why_layers = _one_line(error)

    def _take_layers(self, reason: str) -> None:
        if self.cache.entry:
            self.cache.reject(reason)
        self._direct, self._why_layers = None, reason

    def _rebuild(self, model: Any) -> NoReturn:
        release(model, self._fd_config)
        self.building = True
        raise RebuildModel

    def _plan_v1(self, model: Any) -> tuple[None, Claim]:
        if (placement := live_placement(model, self._placement)) != self._placement:
            self._placement = placement
            self._choose_route()
        if not self.is_direct:
            self._feed = self._feed_for(model)
        return None, Claim({}, absent_experts(model))

    def _feed_for(self, model: Any) -> Feed:
        return feed(model, self._fd_config, with_stored_head(self._checkpoint, model, self._fd_config), self._placement)

    def _fill_v1(self, model: Any, final_pass: Callable[[Any, Any], None]) -> Mapping[str, LazyTensor]:
        tensors, pre_sharded = self._feed or self._feed_for(model)
        declare_scales(model, tensors)
        audit = Audit(model, self._fd_config)
        overwritten = type(model).__name__ in TESTED_CLASSES and on_cuda()
        with self.cache.saving(model) as recorder:
            pairs = stream(tensors, progress=_engine_progress(tensors), observer=recorder, **self._options)
            with closing(pairs), overriding(self._fd_config.load_config, "is_pre_sharded", pre_sharded):
                taken = audit.load_weights(pairs, skip_initializers=overwritten)
            audit.finish(lambda: final_pass(model, self._fd_config))
            if is_prequantized(self._fd_config):
                apply_block_scales(model, self._fd_config)
        return {name: tensors[name] for name in taken}

    def _fill_v0(
        self, model: Any, tensors: Mapping[str, LazyTensor], actions: Mapping[str, Action]
    ) -> Mapping[str, LazyTensor]:
        state = v0.LazyStateDict(tensors, actions, self._options["threads"], _engine_progress(tensors))
        declare_scales(model, tensors)
        audit = Audit(model, self._fd_config)
        with audit.watching(), state.explaining(self._checkpoint.folder):
            model.set_state_dict(state)
        if not state.was_read:
            names = listing(name for name, _ in model.named_parameters())
            raise LoaderError(
                f"{type(model).__name__} loads nothing with the v0 loader, leaving {names}; use default_v1"
            )
        audit.finish()
        return tensors

    def _fill_directly(self, model: Any, parameters: direct.Parameters) -> Mapping[str, LazyTensor]:
        entry, threads = self.cache.entry, self._options["threads"]
        recipe, tensors = parameters
        try:
            if not entry:
                direct.check_class(type(model))
            if scale_parameters(model):  # shaped after the source, so that tensors with other scales do not fit
                declare_scales(model, self._feed_for(model).tensors)
            with_stored_head(self._checkpoint, model, self._fd_config)
            with restoring(model, self._fd_config, tensors, recipe) as jobs, Filler() as filler:
                if entry or not self.cache.save_while_filling(jobs, threads, _engine_progress(tensors)):
                    fill(jobs, filler, threads, _engine_progress(tensors), option(self._fd_config, "upload"))
        except LoaderError as error:
            if not entry and not isinstance(error, MisfitError):
                raise
            if isinstance(error, DamagedError):
                self.cache.reject(_one_line(error), delete=True)
                self._plan_direct()
            else:
                self._take_layers(_one_line(error))
            log.warning("building the model again, to load it another way: %s", error)
            self._rebuild(model)
        self._fd_config.model_config.enable_cache = False  # while it is set, FastDeploy's transposes drop their values
        return tensors

    def _finish(self, load: Callable[[], Mapping[str, LazyTensor]]) -> None:
        def step() -> tuple[None, Claim]:
            with reading(self._options["io"]) as routes:
                size = sum(tensor.nbytes for tensor in load().values())
            seconds = time.perf_counter() - self._began
            speed = size / seconds / 1e9
            route = "direct" if self.is_direct else f"layers ({self._why_layers})"
            line = "loaded %d bytes in %.2f s (%.2f GB/s); route: %s; io: %s; cache: %s"
            log.info(line, size, seconds, speed, route, routes, self.cache.status)
            return None, Claim({}, {})

        _agreed(step)


class _TensorRequested(BaseException):
    """A model has asked for its first tensor. It is no `Exception`, so that the model's own handlers let it pass."""


def _loads_itself(model: Any, fd_config: Any) -> bool:
    """Whether the constructor has filled parameters, and `load_weights` does not ask for a tensor."""

    def refuse() -> None:
        raise _TensorRequested

    if not any(parameter._is_initialized() for parameter in own_parameters(model, fd_config).values()):
        return False
    try:
        model.load_weights(iter(refuse, None))
    except _TensorRequested:
        return False
    return True


def _one_line(error: LoaderError) -> str:
    return " ".join(str(error).split())[:400]


def _agreed(step: Callable[[], tuple[_T, Claim]]) -> _T:
    """A server of one rank has no process group to agree in."""
    return agreed(step) if paddle.distributed.is_initialized() else step()[0]


def _engine_progress(tensors: Mapping[str, LazyTensor]) -> Advance:
    """Prints the lines from which FastDeploy's engine, which reads each worker's output, moves its progress bar."""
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
