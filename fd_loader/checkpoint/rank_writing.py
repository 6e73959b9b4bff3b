"""Writing rank folders as one marked set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import orjson

from fd_loader.checkpoint.hashing import hash_bytes, hash_json_file, hash_value
from fd_loader.checkpoint.kv_scales import find_scales
from fd_loader.checkpoint.order import in_order
from fd_loader.checkpoint.rank_sets import RankMark
from fd_loader.checkpoint.writing import write_shards
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.host.progress import Advance
from fd_loader.pipeline.filler import Filler
from fd_loader.tensor.lazy import LazyTensor

Place = tuple[Path, int]
"""The folder of the main model or of the draft, within the output, and a rank."""

_BLANK = "?" * 320  # keeps room in each header for the mark, which is known only once every byte has been written


def rank_folder(place: Place) -> Path:
    return place[0] / f"rank{place[1]}"


def write_rank_set(
    ranks: Mapping[Place, Mapping[str, LazyTensor]],
    stage: Path,
    destination: Path,
    filler: Filler,
    advance: Advance,
    stamp: str | None = "np",
) -> None:
    """Any file of KV scales must be staged already, or lie in the destination.

    All bytes pass through here anyway, so the set is a hash of them all rather than a sample: revisions that differ
    in one value get different sets, and a second run on the same source gets the same.
    """
    contents, scales = [], {}
    for place, tensors in ranks.items():
        folder = rank_folder(place)
        homes = [root / each for each in (folder, folder.parent) for root in (stage, destination)]
        scales[place] = hash_json_file(find_scales(*homes))
        contents.append((str(folder), scales[place], _write(tensors, stage / folder, filler, advance)))
    identity, sizes = hash_value(sorted(contents)), Counter(part for part, _ in ranks)
    draft = next((part.name for part in sizes if part.name), "")
    for place in ranks:
        part, rank = place
        mark = RankMark(sizes[part], rank, identity, str(part), draft, scales[place])
        for path in (stage / rank_folder(place)).glob("*.safetensors"):
            _fill_blank(path, ({"format": stamp} if stamp else {}) | mark.as_metadata())


def _write(tensors: Mapping[str, LazyTensor], folder: Path, filler: Filler, advance: Advance) -> str:
    """Gives a hash of what was written."""
    slabs: list[tuple[str, int, str]] = []

    def hash_slab(name: str, offset: int, slab: Array) -> None:
        slabs.append((name, offset, hash_bytes(slab)))

    folder.mkdir(parents=True, exist_ok=True)
    write_shards(named := in_order(tensors), folder, filler, advance, observer=hash_slab, stamp=_BLANK)
    return hash_value([[(name, tensor.dtype.type.__name__, tensor.shape) for name, tensor in named], sorted(slabs)])


def _fill_blank(path: Path, metadata: Mapping[str, str]) -> None:
    blank, text = orjson.dumps({"format": _BLANK}), orjson.dumps(metadata)
    if len(text) > len(blank):
        raise LoaderError(f"the files' format, {metadata['format']!r:.80}, is too long a name to be written again")
    with path.open("r+b") as stream:
        stream.seek(stream.read(2 * len(blank)).index(blank))
        stream.write(text.ljust(len(blank)))
