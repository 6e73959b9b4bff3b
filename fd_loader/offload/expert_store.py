"""Running a mixture of experts that is larger than memory."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial, update_wrapper
from typing import Any

import numpy as np

from fd_loader.checkpoint.order import Named, in_order
from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.errors import LoaderError
from fd_loader.host.forks import after_fork
from fd_loader.host.memory import Allocator, MiB
from fd_loader.layouts import checkpoint as checkpoint_layout
from fd_loader.loading import paddle_side
from fd_loader.loading.delivery import deliver, deliverable, load, place_of
from fd_loader.loading.filling import fill
from fd_loader.loading.targets import match
from fd_loader.offload.expert_cache import ExpertCache, ExpertStats, ExpertWeights
from fd_loader.pipeline.executor import THREADS, positive
from fd_loader.pipeline.filler import Filler
from fd_loader.placement import Placement
from fd_loader.planning.by_expert import Key, by_expert
from fd_loader.planning.share import share_of
from fd_loader.storage.routes import Routes

_IN_TRANSIT = 16 * MiB  # kept for reuse, besides the memory of two experts


class ExpertStore:
    """A rank's routed experts, fetched when they are used and evicted to stay within `budget` bytes.

    An expert is known by its layer and its number in the whole model. Its weights are a dict with names such as
    `up_proj.weight`, whether or not the checkpoint stacks them. The other arguments are those of `plan` and `load`.
    """

    def __init__(
        self,
        source: PathLike | Checkpoint,
        budget: int,
        placement: Placement = Placement(),
        *,
        dtype: object = None,
        orientation: str | None = None,
        framework: str = "paddle",
        device: Any = None,
        threads: int | None = None,
        io: str | None = None,
    ) -> None:
        share = share_of(rank_inputs(as_checkpoint(source), placement))
        self._dense, self._experts = by_expert(
            share, checkpoint_layout.tensors(share, dtype=dtype, orientation=orientation)
        )
        if not self._experts:
            raise LoaderError(f"{share.checkpoint.folder} has no routed experts for this rank; use `load` instead")
        self.sizes: Mapping[Key, int] = {
            key: sum(tensor.nbytes for tensor in self._experts[key].tensors.values()) for key in sorted(self._experts)
        }
        """The bytes that each `(layer, expert)` takes of the budget."""
        self.budget = positive("budget", budget, 0)
        if self.budget < (largest := max(self.sizes.values())):
            raise LoaderError(f"a budget of {budget} bytes is smaller than one expert; it must be at least {largest}")

        named = {key: deliverable(list(expert.tensors.items()), framework) for key, expert in self._experts.items()}
        self._framework = framework
        self._place = place_of(framework, device)
        self._threads = positive("threads", threads, THREADS)
        self._io = Routes(io).io
        self._fetcher = _Fetcher(
            named, self._io, largest, framework=framework, place=self._place, threads=self._threads
        )
        self._cache = ExpertCache(self.sizes, self.budget, self._fetcher)

    @cached_property
    def dense(self) -> dict[str, Any]:
        """Every tensor that is not a routed expert's. They are read on first use, and stay, outside the budget."""
        return load(self._dense, framework=self._framework, device=self._place, threads=self._threads, io=self._io)

    @property
    def stats(self) -> ExpertStats:
        """The counts so far."""
        return self._cache.stats()

    @property
    def resident(self) -> list[Key]:
        """The `(layer, expert)` pairs in memory, least recently used first."""
        return self._cache.resident()

    @contextmanager
    def use(self, layer: int, expert: int) -> Iterator[ExpertWeights]:
        """An expert's weights, which are not evicted before the block ends."""
        key = self._key(layer, expert)
        weights = self._cache.acquire(key)
        try:
            yield dict(weights)
        finally:
            self._cache.release(key)

    def get(self, layer: int, expert: int) -> ExpertWeights:
        """An expert's weights. If they are kept past its eviction they stay valid, and the budget does not see them."""
        with self.use(layer, expert) as weights:
            return weights

    def prefetch(self, layer: int, experts: Iterable[int]) -> None:
        """Fetch these in the background, in order, as room allows. Those of other ranks are passed over."""
        keys = [(layer, int(expert)) for expert in experts]
        self._cache.prefetch([key for key in keys if key in self._experts])

    def wait(self) -> None:
        """Block until prefetching has done all that the budget has room for."""
        self._cache.wait()

    def attach(self, model: Any) -> None:
        """Load a `paddle.nn.Layer` that has the checkpoint's names: dense weights now, each expert for its calls."""
        self._check_attachable(model)
        prefixed = {f"{e.prefix}.{name}": tensor for e in self._experts.values() for name, tensor in e.tensors.items()}
        jobs = match(model, in_order({**self._dense, **prefixed}))
        modules = dict(model.named_sublayers())
        if absent := [expert.prefix for expert in self._experts.values() if expert.prefix not in modules]:
            raise LoaderError(f"the model has no sublayer {absent[0]}; attach its experts with `attach_expert`")
        for key, expert in self._experts.items():
            self.attach_expert(modules[expert.prefix], *key)
        with Filler(io=self._io) as filler:
            fill([job for job in jobs if job[0] in self._dense], filler, self._threads, None)

    def attach_expert(self, module: Any, layer: int, expert: int) -> None:
        """Make a layer borrow this expert's weights for each call. Between calls its parameters have no memory."""
        self._check_attachable(module)
        jobs = match(module, list(self._experts[self._key(layer, expert)].tensors.items()))
        parameters = {name: parameter for name, _, parameter in jobs}
        module.forward = _ExpertForward(module.forward, parameters, partial(self.use, layer, expert))

    def attach_router(self, router: Any, layer: int, chosen: Callable[[Any], Any] = lambda output: output) -> Any:
        """Prefetch after each call of a router, by ascending number. `chosen` finds the numbers in its output."""

        def prefetch(module: Any, inputs: Any, output: Any) -> None:
            self.prefetch(layer, np.unique(np.asarray(chosen(output))))

        return router.register_forward_post_hook(prefetch)

    def close(self) -> None:
        """Stop prefetching, drop the experts and close the files. Tensors that were handed out stay valid."""
        self._cache.close()
        self._fetcher.filler.close()

    def __enter__(self) -> ExpertStore:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _key(self, layer: int, expert: int) -> Key:
        if (key := (operator.index(layer), operator.index(expert))) not in self._experts:
            raise LoaderError(f"this rank has no expert {expert} in layer {layer}; `sizes` lists those that it has")
        return key

    def _check_attachable(self, module: Any) -> None:
        if self._framework != "paddle" or not hasattr(module, "named_sublayers"):
            raise LoaderError('only a store with framework="paddle" can be attached, and only to a paddle.nn.Layer')


class _ExpertForward:
    """A layer's `forward`, with an expert's weights lent to its parameters for each call.

    Paddle's own post-hooks are skipped when `forward` raises, which would leave the expert in use for ever.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        parameters: Mapping[str, Any],
        use: Callable[[], AbstractContextManager[ExpertWeights]],
    ) -> None:
        if isinstance(forward, _ExpertForward):  # another store's
            forward = forward._forward
        update_wrapper(self, forward, updated=())
        self._forward: Callable[..., Any] = forward
        self._parameters = parameters
        self._use = use
        self._new_lock()
        after_fork(self, _ExpertForward._new_lock)
        self._vacate()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock, self._use() as weights:
            try:
                for name, parameter in self._parameters.items():
                    paddle_side().lend(weights[name], parameter)
                return self._forward(*args, **kwargs)
            finally:
                self._vacate()

    def _new_lock(self) -> None:
        self._lock = threading.RLock()  # one call's end must not take the weights from under another thread's

    def _vacate(self) -> None:
        for parameter in self._parameters.values():
            paddle_side().vacate(parameter)


class _Fetcher:
    """Reads one expert at a call. Its files stay open, and an evicted expert's memory goes to the next one."""

    def __init__(self, named: Mapping[Key, Named], io: str, largest: int, **options: Any) -> None:
        self._named, self._io, self._largest, self._options = named, io, largest, options
        self._open()
        after_fork(self, _Fetcher._open)

    def __call__(self, key: Key) -> ExpertWeights:
        try:
            return deliver(self._named[key], self.filler, progress=False, **self._options)
        except LoaderError as error:  # a tensor's name does not say whose it is
            raise LoaderError(f"expert {key[1]} of layer {key[0]}: {error}") from error

    def _open(self) -> None:
        self.filler = Filler(io=self._io, allocator=Allocator(2 * self._largest + _IN_TRANSIT))
        self.filler.expect(tensor for named in self._named.values() for _, tensor in named)
