"""Agreement among the processes of `paddle.distributed.launch`, so that one rank's refusal is every rank's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from fd_loader.checkpoint.hashing import hash_bytes, hash_json, hash_json_file, hash_value
from fd_loader.checkpoint.kv_scales import FILE_NAME, find_scales
from fd_loader.checkpoint.rank_inputs import DRAFT_FOLDER, rank_inputs
from fd_loader.checkpoint.rank_sets import read_mark
from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint, open_checkpoint
from fd_loader.checkpoint.sampling import sample
from fd_loader.errors import LoaderError, listing
from fd_loader.loading import paddle_side
from fd_loader.placement import Placement, launched
from fd_loader.planning.share import Share, share_of

_T = TypeVar("_T")


class Claim(NamedTuple):
    """What one process is about to load."""

    fingerprint: dict[str, object]
    """Hashes, by what a message calls them. Each is compared among the processes that have it."""
    absent: dict[int | str, set[int]]
    """For each of its MoE layers, the experts that it leaves to the others."""


def agree(source: PathLike | Checkpoint, placement: Placement = Placement()) -> Checkpoint:
    """Open the checkpoint on every launched process, and confirm that they all see the same one.

    Together they must also hold every expert. If any rank refuses, all raise its message. Every process must call
    this; outside the launcher it only opens and plans.
    """

    def prepare() -> tuple[Checkpoint, Claim]:
        checkpoint = as_checkpoint(source)
        share = share_of(rank_inputs(checkpoint, placement))
        _ = share.weights
        return checkpoint, claim(checkpoint, [share])

    return agreed(prepare)


def agreed(step: Callable[[], tuple[_T, Claim]], *, coverage: bool = True) -> _T:
    """A step's result, once it has succeeded on every process and they all see the same checkpoint.

    With `coverage`, they must also hold every expert among them.
    """
    if _alone():
        return step()[0]
    try:
        result, own = step()
    except Exception as error:
        # The others are waiting in the same exchange, and would wait for ever.
        paddle_side().all_gather((str(error) if isinstance(error, LoaderError) else repr(error), None))
        raise
    messages, claims = zip(*paddle_side().all_gather((None, own)), strict=True)
    if refusals := {rank: message for rank, message in enumerate(messages) if message is not None}:
        raise LoaderError(f"rank {listing(refusals)} refused: {next(iter(refusals.values()))}")
    check_claims(claims, coverage=coverage)
    return result


def claim(checkpoint: Checkpoint, shares: Iterable[Share]) -> Claim:
    absent: dict[int | str, set[int]] = {}
    for share in shares:
        if share.experts.counts and share.placement.role != "attention":
            for layer in sorted(set(share.experts.layers) & set(share.stage_layers)):
                left = absent.setdefault(layer, set(range(sum(share.experts.counts_in(layer)))))
                left.difference_update(share.experts.slots(layer))
    return Claim({} if _alone() else fingerprint(checkpoint), absent)


def check_claims(claims: Sequence[Claim], *, coverage: bool = True) -> None:
    _check_same([each.fingerprint for each in claims])
    if coverage and len(claims) > 1:
        for layer in dict.fromkeys(layer for each in claims for layer in each.absent):
            if absent := sorted(set.intersection(*(each.absent[layer] for each in claims if layer in each.absent))):
                raise LoaderError(
                    f"no rank holds expert {listing(absent)} of layer {layer}; "
                    "give all the same EP size and expert map, and each its own EP rank"
                )


def _alone() -> bool:
    return (launched() or (0, 1))[1] == 1


def _check_same(fingerprints: Sequence[dict[str, object]]) -> None:
    if all(each == fingerprints[0] for each in fingerprints):
        return
    for aspect in dict.fromkeys(aspect for each in fingerprints for aspect in each):
        seen = {rank: each[aspect] for rank, each in enumerate(fingerprints) if aspect in each}
        first = min(seen)
        if others := [rank for rank, value in seen.items() if value != seen[first]]:
            raise LoaderError(f"rank {listing(others)} and rank {first} see different checkpoints: the {aspect} differ")


def fingerprint(checkpoint: Checkpoint) -> dict[str, object]:
    aspects = _aspects(checkpoint)
    if (folder := checkpoint.folder / DRAFT_FOLDER).is_dir():
        with suppress(LoaderError):  # a load that needs the draft refuses it by itself
            aspects |= {f"{name} in {DRAFT_FOLDER}/": each for name, each in _aspects(open_checkpoint(folder)).items()}
    return aspects


def _aspects(checkpoint: Checkpoint) -> dict[str, object]:
    """Reading every value would double the load, and a sample is enough to tell one fine-tune from another."""
    tensors = checkpoint.tensors
    names = sorted(tensors)
    ordered = list(map(tensors.__getitem__, names))
    scales = dict.fromkeys(find_scales(rank.folder, checkpoint.folder) for rank in checkpoint.ranks)
    aspects: dict[str, object] = {
        "configs": hash_json(checkpoint.config.values),
        "names of the tensors": hash_bytes("\0".join(names).encode(errors="backslashreplace")),
        "shapes or types of the tensors": hash_value([[t.shape for t in ordered], [t.dtype.itemsize for t in ordered]]),
        f"scales of {FILE_NAME}": list(map(hash_json_file, scales)),
    }
    if checkpoint.cut_ahead and (mark := read_mark(checkpoint.ranks[0].files[0])):
        aspects["sets of rank folders"] = mark.set
    return aspects | {f"values of {name}": value for name, value in sample(tensors).items()}
