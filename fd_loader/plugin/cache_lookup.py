"""One rank's dealings with the cache during one start."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle

from fd_loader.cache.entry import Entry
from fd_loader.cache.identity import Identity, Recorder
from fd_loader.cache.matching import confirm
from fd_loader.cache.store import Store
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.layouts.fastdeploy import share_for
from fd_loader.placement import Placement
from fd_loader.plugin import live_parameters as live
from fd_loader.plugin.engine import as_packed_here, engine_name
from fd_loader.plugin.settings import cache_wanted, option, recipe_of

log = logging.getLogger(__name__)

_UNQUANTIZED = ", not saved (the weights are not quantized)"


class CacheLookup:
    """Hit or miss, decided once. Nothing that goes wrong with the cache stops a start."""

    def __init__(
        self,
        fd_config: Any,
        checkpoint: Checkpoint,
        placement: Placement,
        wanted: bool = True,
        directory: Path | None = None,
    ) -> None:
        self._fd_config = fd_config
        self._quantizes = fd_config.quant_config is not None
        """Otherwise nothing is saved, as with the stock loader: an entry would only be a second copy of the model."""
        directory = directory or option(fd_config, "cache_dir")
        self.store = Store(checkpoint.folder, directory)
        self.identity: Identity | None = None
        """None if this load is not cached at all."""
        self.entry: Entry | None = None
        self.text = "off"
        if not (wanted and cache_wanted()):
            return
        try:
            recipe = as_packed_here(recipe_of(fd_config, checkpoint.config))
            self.identity = Identity(share_for(checkpoint, placement, recipe), recipe, engine_name())
            self.store = Store(self.identity.share.checkpoint.folder, directory)  # a draft may have its own folder
            found = self.store.find(self.identity)
        except LoaderError as error:
            self.identity, self.text = None, f"not used ({error})"
            return
        if isinstance(found, Entry):
            self.entry, self.text = found, "hit"
        else:
            self.miss(found)

    def miss(self, reason: str) -> None:
        if self.identity and self.entry:
            self.identity.misses[self.entry.path] = reason
        self.entry, self.text = None, f"miss ({reason})"

    @contextmanager
    def building(self) -> Iterator[None]:
        """While a model is built for a hit, its layers declare their quantized shapes."""
        quant = self._fd_config.quant_config if self.entry else None
        if quant is not None:
            quant.is_checkpoint_bf16 = False
        try:
            yield
        finally:
            if quant is not None:
                quant.is_checkpoint_bf16 = True

    @contextmanager
    def saving(self, model: Any) -> Iterator[Recorder | None]:
        """Around a miss: records what is read, and afterwards saves what the model has become."""
        if self.identity is None:
            yield None
            return
        if not (self._quantizes or self.identity.doubted):
            self.text += _UNQUANTIZED
            yield None
            return
        recorder, buffers = Recorder(self.identity), dict(model.named_buffers())
        yield recorder
        try:
            derived = [name for name, tensor in model.named_buffers() if buffers.get(name) is not tensor]
            if derived := [name for name in derived if not name.endswith(live.ABSORBED)]:
                raise LoaderError(f"loading derives {derived[0]}, which a hit would not restore")
            self._save(model, self.identity, recorder)
        except LoaderError as error:
            self.text += f", not saved ({error})"
            log.warning("the weights are loaded, but not cached: %s", error)

    def _save(self, model: Any, identity: Identity, recorder: Recorder) -> None:
        # Paddle's current device belongs to the thread, so only this one may copy from a GPU.
        threads = None if paddle.device.get_device() == "cpu" else 1
        tensors = live.snapshot(model, self._fd_config)
        if any(confirm(path, identity, tensors, recorder, threads) for path in identity.doubted):
            self.text += ", kept (the entry holds the same bytes)"
            return
        if not self._quantizes:
            self.text += _UNQUANTIZED
            return
        # Ranks that hold the same content need one entry, and none should wait for it.
        with self.store.locked(identity.key, wait=False) as held:
            if not held:
                self.text += ", not saved (another process is writing an entry with these options)"
                return
            if isinstance(self.store.find(identity), Entry):
                self.text += ", saved by another rank"
                return
            self.store.put(identity, tensors, loaded=recorder, threads=threads, progress=False)
            self.text += ", saved"
