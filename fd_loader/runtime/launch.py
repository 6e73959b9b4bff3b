"""Agreement among the processes of `paddle.distributed.launch`, so that one rank's refusal is every rank's."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import xxhash

from fd_loader.checkpoint.reading import Checkpoint, PathLike, as_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.planning.share import Share
from fd_loader.runtime import paddle_side
from fd_loader.sharding.placement import Placement, launched
from fd_loader.tensor.eager import read
from fd_loader.tensor.lazy import LazyTensor

_SAMPLED_TENSORS = 64
_SAMPLED_VALUES = 1024
_T = TypeVar("_T")


class Claim(NamedTuple):
    """What one process is about to load."""

    fingerprint: dict[str, str]
    absent: dict[int | str, set[int]]
    """For each of its MoE layers, the experts that it leaves to the others."""


def agree(source: PathLike | Checkpoint, placement: Placement = Placement()) -> Checkpoint:
    """Open the checkpoint on every launched process, and confirm that they all see the same one.

    Together they must also hold every expert. If any rank refuses, all raise its message. Every process must call
    this; outside the launcher it only opens and plans.
    """

    def prepare() -> tuple[Checkpoint, Claim]:
        checkpoint = as_checkpoint(source)
        share = Share(checkpoint, placement)
        _ = share.weights
        return checkpoint, claim(checkpoint, [share])

    checkpoint, claims = together(prepare)
    check_claims(claims)
    return checkpoint


def together(step: Callable[[], tuple[_T, Any]]) -> tuple[_T, list[Any]]:
    """Run a step that gives a result to keep and a report to share. Returns the result and every process's report."""
    if _alone():
        kept, report = step()
        return kept, [report]
    try:
        kept, report = step()
    except Exception as error:
        # The others are waiting in the same exchange, and would wait for ever.
        paddle_side().all_gather((str(error) if isinstance(error, LoaderError) else repr(error), None))
        raise
    outcomes = paddle_side().all_gather((None, report))
    if refusals := {rank: message for rank, (message, _) in enumerate(outcomes) if message is not None}:
        raise LoaderError(f"rank {listing(refusals)} refused: {next(iter(refusals.values()))}")
    return kept, [report for _, report in outcomes]


def claim(checkpoint: Checkpoint, shares: Iterable[Share]) -> Claim:
    absent: dict[int | str, set[int]] = {}
    for share in shares:
        if share.experts.counts and share.placement.role != "attention":
            for layer in sorted(set(share.experts.layers) & set(share.stage_layers)):
                left = absent.setdefault(layer, set(range(sum(share.experts.counts))))
                left.difference_update(share.experts.slots(layer))
    return Claim({} if _alone() else _fingerprint(checkpoint), absent)


def check_claims(claims: Sequence[Claim], *, coverage: bool = True) -> None:
    for aspect, first in claims[0].fingerprint.items():
        if others := [rank for rank, other in enumerate(claims) if other.fingerprint[aspect] != first]:
            raise LoaderError(f"rank {listing(others)} and rank 0 see different checkpoints: the {aspect} differ")
    if coverage and len(claims) > 1:
        for layer in dict.fromkeys(layer for each in claims for layer in each.absent):
            if absent := sorted(set.intersection(*(each.absent[layer] for each in claims if layer in each.absent))):
                raise LoaderError(
                    f"no rank holds expert {listing(absent)} of layer {layer}; "
                    "give all the same EP size and expert map, and each its own EP rank"
                )


def _alone() -> bool:
    return (launched() or (0, 1))[1] == 1


def _fingerprint(checkpoint: Checkpoint) -> dict[str, str]:
    """Reading everything would double the load. Samples tell one fine-tune or revision from another."""
    names = sorted(checkpoint)
    tensors = [checkpoint[name] for name in names]
    samples = read([_sample(tensor) for tensor in tensors[:: max(1, len(tensors) // _SAMPLED_TENSORS)]])
    aspects = {
        "configs": json.dumps(checkpoint.config.values, sort_keys=True, default=str).encode(),
        "names or shapes of the tensors": ascii([names, [(t.shape, t.nbytes) for t in tensors]]).encode(),
        "weights": b"".join(sample.tobytes() for sample in samples),
    }
    return {aspect: xxhash.xxh3_128_hexdigest(data) for aspect, data in aspects.items()}


def _sample(tensor: LazyTensor) -> LazyTensor:
    for axis, length in enumerate(tensor.shape):
        tensor = tensor.narrow(axis, 0, min(length, _SAMPLED_VALUES if axis == tensor.ndim - 1 else 1))
    return tensor
