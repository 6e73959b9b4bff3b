"""The cache as a FastDeploy server uses it: asked for by the server's config, and saved from its live model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle

from fd_loader.cache.entry import Entry, UnreadableError
from fd_loader.cache.identity import SourceRecorder
from fd_loader.cache.rank_cache import Outcome, RankCache
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.checkpoint.writing import SlabObserver
from fd_loader.errors import LoaderError, WriteError, logger
from fd_loader.host.progress import Advance
from fd_loader.loading.filling import fill_from_writer
from fd_loader.pipeline.windows import Job
from fd_loader.placement import Placement
from fd_loader.plugin.engine import engine_name
from fd_loader.plugin.latents import MLA_DERIVED
from fd_loader.plugin.live_parameters import snapshot
from fd_loader.plugin.settings import cache_wanted, is_prequantized, option, recipe_of

log = logger(__name__)

_UNQUANTIZED = "not saved (the weights are not quantized)"
_OUTCOMES = {
    "built": "saved",
    "present": "saved by another rank",
    "busy": "not saved (another process is writing an entry with these options)",
}


class ServerCache:
    """Hit or miss is decided once, before the model is built. Nothing that goes wrong with the cache stops a start."""

    def __init__(
        self,
        fd_config: Any,
        checkpoint: Checkpoint,
        placement: Placement,
        wanted: bool = True,
        directory: Path | None = None,
    ) -> None:
        self._fd_config = fd_config
        self.directory = directory or option(fd_config, "cache_dir")
        self.rank: RankCache | None = None
        """None if this load is not cached at all."""
        self.status = "off"
        """What the log line says of the cache."""
        if not (wanted and cache_wanted()):
            return
        try:
            if is_prequantized(fd_config):
                raise LoaderError("the checkpoint is quantized already")
            recipe = recipe_of(fd_config, checkpoint.config)
            rank = RankCache(checkpoint, placement, recipe, self.directory, engine_name())
            self.rank, self.status = rank, "hit" if rank.look_up() else f"miss ({rank.miss_reason})"
        except LoaderError as error:
            self.status = f"not used ({error})"

    @property
    def entry(self) -> Entry | None:
        """The entry, on a hit."""
        return self.rank.entry if self.rank and self.rank.hit else None

    def reject(self, reason: str, *, delete: bool = False) -> None:
        assert self.rank
        self.rank.reject(reason, delete=delete)
        self.status = f"miss ({reason})"

    def save_while_filling(self, jobs: Sequence[Job], threads: int | None, advance: Advance) -> bool:
        """After a miss, write the planned entry, and fill the parameters from the same slabs. False if they are not."""
        rank, filled = self.rank, False
        if not rank:
            return False
        if self._fd_config.quant_config is None:
            self.status += f", {_UNQUANTIZED}"
            return False

        def write(observer: SlabObserver) -> Outcome:
            return rank.write(rank.identity.planned, threads=threads, progress=False, observer=observer)

        try:
            outcome = fill_from_writer(jobs, write, advance)
            filled, self.status = outcome == "built", f"{self.status}, {_OUTCOMES[outcome]}"
        except (WriteError, UnreadableError) as error:
            log.warning("the weights are not cached: %s", error)
            self.status += f", not saved ({error})"
        return filled

    @contextmanager
    def saving(self, model: Any) -> Iterator[SourceRecorder | None]:
        """Wraps the load after a miss. It records what is read, and afterwards saves the model's parameters.

        As with the stock loader, a server that quantizes nothing saves nothing: the entry would only copy the model.
        """
        rank, quantizes = self.rank, self._fd_config.quant_config is not None
        if not rank or not (quantizes or rank.unconfirmed):
            self.status += f", {_UNQUANTIZED}" if rank else ""
            yield None
            return
        recorder, buffers = SourceRecorder(rank.identity), dict(model.named_buffers())
        yield recorder
        # Paddle's current device belongs to the thread, so only this one may copy from a GPU.
        threads = None if paddle.device.get_device() == "cpu" else 1
        try:
            for name, tensor in model.named_buffers():
                if buffers.get(name) is not tensor and not name.endswith(MLA_DERIVED):
                    raise LoaderError(f"loading derives {name}, which a hit would not restore")
            tensors = snapshot(model, self._fd_config)
            if rank.confirm(tensors, recorder, threads):
                outcome = "kept (the entry holds the same bytes)"
            elif quantizes:
                outcome = _OUTCOMES[rank.write(tensors, recorder, threads=threads, progress=False)]
            else:
                outcome = _UNQUANTIZED
        except LoaderError as error:
            outcome = f"not saved ({error})"
            log.warning("the weights are loaded, but not cached: %s", error)
        self.status += f", {outcome}"
