"""GGUF files, whole or split, as the Hugging Face checkpoints that llama.cpp converted them from."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.gguf.metadata import config_of
from fd_loader.checkpoint.gguf.names import restore
from fd_loader.errors import LoaderError, listing
from fd_loader.formats.gguf import SUFFIX, Header, read_header
from fd_loader.tensor.lazy import LazyTensor

_PART = re.compile(r"(.*)-[0-9]{5}-of-((?!0{5})[0-9]{5})\.gguf")


def is_gguf(files: Collection[Path]) -> bool:
    return any(path.suffix == SUFFIX for path in files)


def read_model(files: Collection[Path]) -> tuple[list[Path], Config, dict[str, LazyTensor]]:
    """All the parts of the model that `files` belong to, its config and its tensors."""
    paths, header = read_parts(files)
    config = config_of(header, str(paths[0]))
    return paths, config, restore(header.tensors, config)


def read_parts(files: Collection[Path]) -> tuple[list[Path], Header]:
    """The parts in order, and one header for all of them. Only the first holds the model's metadata."""
    paths = _siblings(next(iter(files)))
    if not set(files) <= set(paths):
        names = listing(path.name for path in files)
        raise LoaderError(f"{paths[0].parent} holds several GGUF models, in {names}; pass the file to load")
    if missing := [path.name for path in paths if not os.path.exists(path)]:
        raise LoaderError(f"{paths[0].parent} lacks {listing(missing)}; download all {len(paths)} parts of the model")

    headers = [read_header(path) for path in paths]
    whole = Header(headers[0].metadata, {})
    for number, (path, header) in enumerate(zip(paths, headers, strict=True)):
        # Merging parts leaves the keys in place, with a count of 0.
        claimed = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if claimed != (number, len(paths)):
            raise LoaderError(
                f"{path} has split.no {claimed[0]!r:.20} and split.count {claimed[1]!r:.20}, which its name does not "
                "match; keep all parts in one folder, under their names of the form <name>-00001-of-00003.gguf"
            )
        if twice := whole.tensors.keys() & header.tensors.keys():
            raise LoaderError(f"{path} repeats {listing(sorted(twice))} from an earlier part; download them again")
        whole.tensors.update(header.tensors)
    expected = whole.metadata.get("split.tensors.count", len(whole.tensors))
    if len(paths) > 1 and expected != len(whole.tensors):
        raise LoaderError(
            f"the parts of {paths[0]} hold {len(whole.tensors)} tensors, and should hold {expected!r:.20}; "
            "they are from different splits, so download them again"
        )
    return paths, whole


def _siblings(path: Path) -> list[Path]:
    if not (found := _PART.fullmatch(path.name)):
        return [path]
    stem, count = found.groups()
    return [path.with_name(f"{stem}-{number:05d}-of-{count}.gguf") for number in range(1, int(count) + 1)]
