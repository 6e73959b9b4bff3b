"""What an entry's manifest holds. It is checked once and fully as it is read, so that later code can trust it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from types import UnionType
from typing import Any

from fd_loader.cache.checksums import Checksums, tiles
from fd_loader.cache.identity import FORMAT_VERSION, Identity
from fd_loader.checkpoint.hashing import hash_value, our_code
from fd_loader.errors import LoaderError
from fd_loader.placement import Placement
from fd_loader.quantize.recipe import METHODS, Recipe
from fd_loader.tensor.dtypes import FLOATS, INT32
from fd_loader.tensor.lazy import LazyTensor

Manifest = Mapping[str, Any]

_FORMAT = "fd_loader cache"
_LAST_TIME = 1 << 37  # seconds; later ones soon have no date to print


def describe(
    identity: Identity, source: Mapping[str, Any], tensors: Mapping[str, LazyTensor], checksums: Checksums, live: bool
) -> Manifest:
    """A new entry's manifest. `live` tensors are a server's parameters."""
    manifest = {
        "format": _FORMAT,
        "version": FORMAT_VERSION,
        "created": int(time.time()),
        "made_by": "server" if live else "build",
        "code": our_code(),
        "engine": identity.engine if live else None,
        "options": identity.options,
        "placement": asdict(identity.share.placement),
        "source": source,
        "machete": _machete(identity.recipe, tensors, live),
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
    (version,) = _counts([manifest["version"]])
    return version


def check(manifest: Manifest, stored: Mapping[str, LazyTensor]) -> None:
    """Check every value that is used later. A malformed one may raise a built-in error, such as `TypeError`."""
    described = manifest["tensors"]
    if signature(stored) != {name: (t["dtype"], tuple(t["shape"])) for name, t in described.items()}:
        raise LoaderError("its files do not hold the tensors of its manifest")
    for name, tensor in stored.items():
        if not tiles(tensor, _counts(size for size, _ in described[name]["blocks"])):
            raise LoaderError(f"its checksums do not cover {name}")
    _require(manifest, created=int, made_by=str)
    if not 0 <= manifest["created"] < _LAST_TIME:
        raise ValueError("created is no time")

    options, text = manifest["options"], str | None
    _require(options, slots=list)
    for row in options["slots"]:
        _counts(row)
    _require(options["recipe"], dense=text, experts=text, dtype=str, machete=text, kv_cache=text, foreign=str)
    _, recipe = built_for(manifest)
    known = recipe.dtype in FLOATS and {recipe.dense, recipe.experts} <= {None, *METHODS}
    if not known or not all(isinstance(pattern, str) for pattern in recipe.skipped):
        raise ValueError("its recipe is none that we know")
    if manifest["machete"] != _machete(recipe, stored, live=manifest["made_by"] == "server"):
        raise LoaderError("its Machete marks are not those of its tensors")
    _require({"code": None, "engine": None, **manifest}, code=text, engine=text)  # release 0.1.0 wrote neither
    check_source(manifest["source"])


def check_source(source: Mapping[str, Any]) -> None:
    _require(source, path=str, config=dict, tensors=str, files=dict)
    for file in source["files"].values():
        _require(file, ranges=list, hash=str)
        if len(_counts(file["ranges"])) % 2:
            raise ValueError("a range has no length")


def built_for(manifest: Manifest) -> tuple[Placement, Recipe]:
    return Placement(**manifest["placement"]), Recipe.from_stored(manifest["options"]["recipe"])


def signature(tensors: Mapping[str, LazyTensor]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


def _machete(recipe: Recipe, tensors: Mapping[str, LazyTensor], live: bool) -> dict[str, dict[str, Any]]:
    """Only Machete's weights are int32. Their scales are `[groups, out]`, in either state."""
    return {
        name: {"state": "prepacked" if live else "plain", "groups": tensors[f"{name}_scale"].shape[0]}
        for name, tensor in tensors.items()
        if recipe.machete and tensor.dtype == INT32 and f"{name}_scale" in tensors
    }


def _require(record: Mapping[str, Any], **kinds: type | UnionType) -> None:
    for key, kind in kinds.items():
        if not isinstance(record[key], kind):
            raise TypeError(f"{key} is a {type(record[key]).__name__}")


def _counts(values: Iterable[Any]) -> list[int]:
    counts = list(values)
    if not set(map(type, counts)) <= {int} or min(counts, default=0) < 0:
        raise ValueError("a size, an offset or an index is negative or not whole")
    return counts
