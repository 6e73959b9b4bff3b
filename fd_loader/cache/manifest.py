"""What an entry's manifest holds. It is checked once and fully as it is read, so that later code can trust it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fd_loader.cache.blocks import Checksums
from fd_loader.cache.identity import FORMAT_VERSION, Identity, hash_value
from fd_loader.errors import LoaderError
from fd_loader.quantize.recipe import Recipe
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.dtypes import INT32
from fd_loader.tensor.lazy import LazyTensor

Manifest = Mapping[str, Any]

_FORMAT = "fd_loader cache"


def describe(
    identity: Identity, source: Mapping[str, Any], tensors: Mapping[str, LazyTensor], checksums: Checksums, live: bool
) -> Manifest:
    """A new entry's manifest. `live` tensors are a server's parameters."""
    manifest = {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "created": int(time.time()),
        "made_by": "server" if live else "build",
        "options": identity.options,
        "placement": asdict(identity.share.placement),
        "source": source,
        "machete": _machete(tensors, prepacked=live) if identity.recipe.machete else {},
        "tensors": {
            name: {"dtype": dtype, "shape": shape, "blocks": checksums.of(name)}
            for name, (dtype, shape) in signature(tensors).items()
        },
    }
    return {**manifest, "checksum": hash_value(manifest)}


def version_of(manifest: Manifest) -> int:
    """Checks only what every version has in common."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    if manifest.get("checksum") != hash_value(content) or manifest.get("format") != _FORMAT:
        raise LoaderError("its manifest does not match its checksum")
    version: int = manifest["version"]
    return version


def check(manifest: Manifest, stored: Mapping[str, LazyTensor]) -> None:
    """Look up all that is used later. A malformed value raises whatever using it does."""
    described, source = manifest["tensors"], manifest["source"]
    if signature(stored) != {name: (t["dtype"], tuple(t["shape"])) for name, t in described.items()}:
        raise LoaderError("its files do not hold the tensors of its manifest")
    for name, tensor in stored.items():
        if sum(size for size, _ in described[name]["blocks"]) != tensor.nbytes:
            raise LoaderError(f"its checksums do not cover {name}")
    request_of(manifest)
    _require(manifest, created=int, made_by=str, machete=dict)
    _require(manifest["options"], slots=list)
    _require(source, path=str, config=dict, tensors=str, files=dict)
    for file in source["files"].values():
        _require(file, ranges=list, hash=str)
    for mark in manifest["machete"].values():
        _require(mark, state=str, groups=int)


def request_of(manifest: Manifest) -> tuple[Recipe, Placement]:
    recipe = manifest["options"]["recipe"]
    return Recipe(**{**recipe, "skipped": tuple(recipe["skipped"])}), Placement(**manifest["placement"])


def signature(tensors: Mapping[str, LazyTensor]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


def _machete(tensors: Mapping[str, LazyTensor], prepacked: bool) -> dict[str, dict[str, Any]]:
    """Only Machete's weights are int32. Their scales are `[groups, out]`, in either state."""
    return {
        name: {"state": "prepacked" if prepacked else "plain", "groups": tensors[f"{name}_scale"].shape[0]}
        for name, tensor in tensors.items()
        if tensor.dtype == INT32 and f"{name}_scale" in tensors
    }


def _require(record: Mapping[str, Any], **kinds: type) -> None:
    for key, kind in kinds.items():
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is no {kind.__name__}")
