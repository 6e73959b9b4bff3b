"""How much a rank holds and reads, found without planning each of its thousands of experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fd_loader.checkpoint.rank_inputs import RankInputs
from fd_loader.pipeline.shared_reads import bytes_read
from fd_loader.placement import Placement
from fd_loader.planning.model_index import LayerExperts
from fd_loader.planning.share import Share, share_of
from fd_loader.tensor.lazy import LazyTensor


class RankSize(NamedTuple):
    share: Share
    """In it, one expert stands for all those of its layer that are stored alike."""
    tensors: int
    bytes: int
    bytes_read: int


def rank_sizes(inputs: RankInputs, placements: Sequence[Placement]) -> list[RankSize]:
    """For ranks that all start from the tensors of `inputs`, which are then sorted and checked only once."""
    firsts: dict[str, dict[int, int]] = {}
    copies: dict[tuple[int | None, int | None], int] = {}

    def stand_ins(expert_set: LayerExperts, owned: list[int]) -> list[int]:
        if expert_set.prefix not in firsts:
            firsts[expert_set.prefix] = _first_alike(expert_set, inputs.tensors)
        counts = Counter(map(firsts[expert_set.prefix].__getitem__, owned))
        chosen = {firsts[expert_set.prefix][number]: number for number in reversed(owned)}
        copies.update({(expert_set.layer, chosen[first]): count for first, count in counts.items()})
        return sorted(chosen.values())

    sizes: list[RankSize] = []
    for placement in placements:
        copies.clear()
        checked = sizes[0].share.index if sizes else None
        share = share_of(replace(inputs, placement=placement), checked=checked, among_experts=stand_ins)
        tensors = held = read = 0
        for weight in share.weights:
            count, parts = copies.get((weight.layer, weight.expert), 1), weight.parts.values()
            tensors += count * len(parts)
            held += count * sum(tensor.nbytes for tensor in parts)
            read += count * bytes_read(parts)
        sizes.append(RankSize(share, tensors, held, read))
    return sizes


def _first_alike(expert_set: LayerExperts, tensors: Mapping[str, LazyTensor]) -> dict[int, int]:
    """For each expert, the first with tensors of the same names, shapes and types."""
    kinds, firsts = dict[object, int](), {}
    for number, tails in expert_set.names.items():
        prefix = f"{expert_set.prefix}{number}."
        stored = [(tail, (tensor := tensors[prefix + tail]).shape, tensor.dtype) for tail in tails]
        firsts[number] = kinds.setdefault(tuple(stored), number)
    return firsts
