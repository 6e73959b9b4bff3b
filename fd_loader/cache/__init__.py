"""The weight cache: a server's parameters, built ahead and never stale."""

from __future__ import annotations

from typing import Any

from fd_loader.cache.entry import Entry
from fd_loader.cache.rank_cache import RankCache
from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.host.progress import Progress
from fd_loader.layouts import check_options
from fd_loader.placement import Placement
from fd_loader.quantize.recipe import Quantization, Recipe
from fd_loader.storage.routes import reading
from fd_loader.tensor.lazy import LazyTensor


class CachedTensors(dict[str, LazyTensor]):
    """What `cached` returns. If the entry turns out to be damaged, it is rebuilt in the middle of the load."""

    def __init__(self, cache: RankCache, threads: int | None = None, progress: Progress = None) -> None:
        cache.look_up_or_build(threads, progress)
        super().__init__(cache.tensors(rebuild=True, threads=threads))
        self._cache = cache

    @property
    def hit(self) -> bool:
        """Whether the tensors come from an entry that was there already, and that has shown no damage so far."""
        return self._cache.hit

    @property
    def entry(self) -> Entry | None:
        """None if the cache could not be used, and the tensors come from the source."""
        return self._cache.entry


def cached(
    source: PathLike | Checkpoint,
    placement: Placement = Placement(),
    *,
    quantization: Quantization,
    arch: int | None = None,
    cache_dir: PathLike | None = None,
    threads: int | None = None,
    io: str | None = None,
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
    with reading(io):
        return CachedTensors(RankCache(checkpoint, placement, recipe, cache_dir), threads, progress)
