"""Opening a checkpoint: every header read and checked, and no weight."""

from __future__ import annotations

import os
import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.discovery import Listing
from fd_loader.checkpoint.gguf import is_gguf, read_model
from fd_loader.checkpoint.hub import find_files
from fd_loader.checkpoint.quantization import restore_fp8, with_quantization
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.formats import READERS
from fd_loader.storage.files import for_each_file
from fd_loader.tensor.lazy import LazyTensor

log = logger(__name__)

PathLike = str | os.PathLike[str]
_DRAFT_NAME = re.compile(r"(?:^|\.)mtp(?:_block|_emb_norm|_hidden_norm|_linear_proj)?\.")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.([0-9]{1,9})\.")


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, LazyTensor]):
    """Tensors by name, with the model's config. If it was cut ahead for several ranks, names start `rank<N>/`."""

    folder: Path
    config: Config
    ranks: Sequence[Rank]
    """The whole model as one item, or one item for each tensor-parallel rank."""
    cut_ahead: bool = False
    """Whether it is stored by rank, even if only for one."""

    @cached_property
    def tensors(self) -> Mapping[str, LazyTensor]:
        if len(self.ranks) == 1:
            return self.ranks[0].tensors
        return {f"rank{n}/{name}": tensor for n, rank in enumerate(self.ranks) for name, tensor in rank.tensors.items()}

    def rank(self, tp_size: int, tp_rank: int) -> Rank:
        """The stored tensors that this rank starts from."""
        count = len(self.ranks)
        if count == 1 and not self.cut_ahead:
            return self.ranks[0]
        if count != tp_size:
            raise LoaderError(
                f"{self.folder} was cut for tp{count} and cannot be loaded with tensor-parallel size {tp_size}; "
                f"use size {count}, or the checkpoint that it was cut from"
            )
        return self.ranks[tp_rank]

    def with_kv_cache(self, kind: str) -> Checkpoint:
        """The same tensors, as if `config.json` asked for a KV cache of this type."""
        settings = {**self.config.quantization.values, "kv_cache_quant_type": kind}
        return replace(
            self, config=replace(self.config, values={**self.config.values, "quantization_config": settings})
        )

    def __getitem__(self, name: str) -> LazyTensor:
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def items(self) -> ItemsView[str, LazyTensor]:
        return self.tensors.items()

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.folder)!r}, {len(self)} tensors)"


@dataclass(frozen=True)
class Rank:
    folder: Path
    files: Sequence[Path]
    tensors: Mapping[str, LazyTensor]


def open_checkpoint(
    path: PathLike,
    *,
    overrides: Sequence[PathLike] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    revision: str | None = None,
    token: str | None = None,
) -> Checkpoint:
    """Every tensor of a folder, a file or a hub id, lazily. The files are checked; the model is left to `plan`.

    Tensors in the `overrides` files replace or join the checkpoint's. `aliases` maps a wanted name to stored names,
    of which the first that exists stands in for it when it is absent. `revision` and `token` are for the hub.
    """
    location, listings = find_files(path, revision, token)
    folder = location if location.is_dir() else location.parent
    config = _config(folder, listings[0].folder)
    if overrides and len(listings) > 1:
        raise LoaderError(f"{folder} was cut into ranks, so overrides, which are whole, cannot be laid over it")
    overrides = [overrides] if isinstance(overrides, str | os.PathLike) else overrides
    winners = read_files(overrides)
    ranks = []
    for found in listings:
        if is_gguf(found.files):
            files, config, tensors = read_model(found.files)
        else:
            files, tensors = list(found.files), _read(found)
            if found.drafts and (draft := _unlisted_draft(found, tensors, config)):
                files, tensors = [*files, *found.drafts], tensors | draft
        tensors.update(winners)
        _add_aliases(tensors, aliases or {})
        restore_fp8(tensors, config)
        ranks.append(Rank(found.folder, files, tensors))
    config = with_quantization(config, ranks[0].tensors, folder)
    return Checkpoint(folder, config, ranks, cut_ahead=listings[0].is_rank)


def as_checkpoint(source: PathLike | Checkpoint) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else open_checkpoint(source)


def read_files(paths: Iterable[PathLike]) -> dict[str, LazyTensor]:
    """The tensors of some files, none of which may repeat another's name."""
    return _read(Listing(Path(), {Path(path): None for path in paths}))


def _config(*folders: Path) -> Config:
    paths = [folder / "config.json" for folder in folders]
    return next((Config.read(path) for path in paths if os.path.lexists(path)), Config(origin=str(paths[0])))


def _read_file(path: Path) -> Mapping[str, LazyTensor]:
    return READERS.get(path.suffix, READERS[".safetensors"])(path)  # a hub's blob has no suffix


def _read(found: Listing) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    contents: dict[Path, Mapping[str, LazyTensor]] = {}
    for (path, expected), held in zip(found.files.items(), for_each_file(_read_file, found.files), strict=True):
        if expected is None:
            if twice := [name for name in held if name in tensors]:
                other = next(file for file, names in contents.items() if twice[0] in names)
                raise LoaderError(f"{twice[0]} is in both {other} and {path}; remove the stale file")
            contents[path] = held
        elif len(held) != len(expected) or not all(map(held.__contains__, expected)):
            if absent := [name for name in expected if name not in held]:
                raise LoaderError(f"the index places tensors in {path} that it lacks: {listing(absent)}")
            held = {name: held[name] for name in expected}
        tensors.update(held)
    return tensors


def _unlisted_draft(found: Listing, listed: Mapping[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
    """Tools that rewrite an index often forget the draft's file. Nothing in it may change or stop the main model."""

    def is_draft(name: str) -> bool:
        layer = _LAYER_NUMBER.search(name)
        return bool(_DRAFT_NAME.search(name) or (layer and config.draft_layers and 0 < config.layers <= int(layer[1])))

    try:
        draft = {name: tensor for name, tensor in read_files(found.drafts).items() if is_draft(name)}
        if not any(".eh_proj." in name for name in draft):  # a plain further layer would contradict the config
            draft = {name: tensor for name, tensor in draft.items() if _DRAFT_NAME.search(name)}
        if draft and listed.keys().isdisjoint(draft):
            return draft
        reason = "the index lists the draft elsewhere" if draft else "no tensor is named as a draft's"
    except LoaderError as error:
        reason = str(error)
    log.warning("%s: not using %s: %s", found.folder, listing(path.name for path in found.drafts), reason)
    return {}


def _add_aliases(tensors: dict[str, LazyTensor], aliases: Mapping[str, Sequence[str]]) -> None:
    for wanted, stored in aliases.items():
        for name in [stored] if isinstance(stored, str) else stored:
            if name in tensors:
                tensors.setdefault(wanted, tensors[name])
