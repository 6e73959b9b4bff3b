"""A cache entry on disk: an ordinary safetensors checkpoint, and a manifest with a checksum for every byte of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from fd_loader.cache.checksums import Cuts, in_blocks
from fd_loader.cache.identity import FORMAT_VERSION
from fd_loader.cache.manifest import Manifest, check, version_of
from fd_loader.checkpoint.hashing import hash_bytes
from fd_loader.checkpoint.reading import open_checkpoint
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_object
from fd_loader.host.memory import Array
from fd_loader.host.progress import Advance
from fd_loader.pipeline.executor import Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.storage.files import File
from fd_loader.tensor.lazy import LazyTensor, View

MANIFEST = "manifest.json"

Repair = Callable[["DamagedError"], Mapping[str, LazyTensor]]
"""Gives sound tensors to read in place of a damaged entry's. It may be called many times, from any thread."""


class EntryError(LoaderError):
    """An entry that cannot be used, whichever model asks for it."""


class DamagedError(EntryError):
    """An entry whose bytes are not those that were written."""


class NewerFormatError(EntryError):
    """An entry that a later version wrote."""


class UnreadableError(EntryError):
    """A cache or an entry that this user may not read. It may well be sound."""


@dataclass(frozen=True)
class Entry:
    path: Path
    manifest: Manifest
    stored: Mapping[str, LazyTensor]
    """As they lie in the files, unverified."""

    @classmethod
    def open(cls, path: Path) -> Entry:
        """Check all but the weights themselves."""
        try:
            manifest = read_object(path / MANIFEST)
            if (version := version_of(manifest)) > FORMAT_VERSION:
                raise NewerFormatError(f"cache entry {path} is of format {version}; upgrade fd_loader")
            stored = open_checkpoint(path).tensors
            check(manifest, stored)
        except NewerFormatError:
            raise
        except LoaderError as error:
            if isinstance(error.__cause__, PermissionError):
                raise UnreadableError(str(error)) from None
            raise DamagedError(f"cache entry {path} is damaged: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise DamagedError(f"cache entry {path} is damaged: its manifest is malformed ({error!r})") from None
        return cls(path, manifest, stored)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.stored.values())

    @property
    def source(self) -> Any:
        return self.manifest["source"]

    @property
    def saved_live(self) -> bool:
        return bool(self.manifest["made_by"] == "server")

    @property
    def engine(self) -> str | None:
        """The FastDeploy and Paddle that packed it, if it was saved live."""
        return self.manifest.get("engine")

    def tensors(self, repair: Repair | None = None) -> dict[str, LazyTensor]:
        """Tensors that are checksummed as they are read. Damage raises `DamagedError` if there is no `repair`."""
        # Every block is checked against its checksum, so these files may be replaced or pruned during a load.
        checksummed = cache(lambda file: replace(file, checksummed=True))
        tensors = {}
        for name, tensor in self.stored.items():
            assert isinstance(tensor, View) and isinstance(tensor.source, File)
            view = View(checksummed(tensor.source), tensor.offset, tensor.shape, tensor.dtype)
            blocks = self.manifest["tensors"][name]["blocks"]
            tensors[name] = in_blocks(view, blocks, partial(self._read_block, name, repair))
        return tensors

    def verify(self, advance: Advance) -> None:
        blocks = ((None, view) for tensor in self.tensors().values() for view in tensor.views())
        with Filler() as filler:
            Pipeline(blocks, filler, finish=lambda batch: advance(batch.nbytes)).run()

    def _read_block(
        self,
        name: str,
        repair: Repair | None,
        block: LazyTensor,
        checksum: str,
        cuts: Cuts,
        filler: Filler,
        out: Array,
    ) -> None:
        try:
            filler.fill(block, out)
            if hash_bytes(out) != checksum:
                raise LoaderError(f"{name} does not match its checksum")
        except LoaderError as error:
            damage = DamagedError(f"cache entry {self.path} is damaged: {error}")
            if repair is None:
                raise damage from None
            sound = repair(damage)[name]
            for cut in cuts:
                sound = sound.narrow(*cut)
            filler.fill(sound, out)
