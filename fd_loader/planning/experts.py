"""Choosing a rank's experts among a section's tensors."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate

from fd_loader.checkpoint.config import MOST_COUNT
from fd_loader.errors import LoaderError, listing
from fd_loader.planning.survey import Bank, Section, Survey
from fd_loader.sharding.experts import layer_map, local_experts, runs
from fd_loader.sharding.modules import Kind
from fd_loader.sharding.packing import ACTIVATION_SCALES
from fd_loader.sharding.placement import Placement
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import take

_SHARED_ENDINGS = tuple(f".{part}" for part in ACTIVATION_SCALES)


class Experts:
    """The routed experts of the main model or the draft, and this rank's slots in each layer."""

    def __init__(self, survey: Survey, section: Section, placement: Placement) -> None:
        self._survey = survey
        self._placement = placement
        self._chooses = placement.ep_size > 1 or placement.redundant_experts > 0 or placement.expert_map is not None
        stacks = [weight for weight in section.weights if is_stack(weight)]
        routers = [weight for weight in section.weights if weight.module and weight.module.kind is Kind.ROUTER]
        self.layers = sorted({bank.layer or 0 for bank in section.banks} | {weight.layer or 0 for weight in stacks})
        # A draft block has its own number of experts, which no config states.
        stated = () if placement.draft else survey.config.experts
        self.counts = (stated or _count(section.banks, stacks, routers)) if self.layers else ()
        self._ends = list(accumulate(self.counts))
        self._slots = cache(lambda row: local_experts(placement, self.counts, row))
        for router in routers:
            if router.layer not in self.layers and "weight" in router.parts and self._chooses:
                raise LoaderError(f"layer {router.layer} has a router, {router}, and none of its experts")

    def slots(self, layer: int | None) -> list[int]:
        """The expert in each of this rank's slots."""
        return self._slots(layer_map(self._placement, layer or 0, self.layers, self._survey.config.layers))

    def group(self, number: int) -> int:
        """Text and vision experts are numbered in one sequence, and are groups of their own."""
        return bisect_right(self._ends, number)

    def owned(self, bank: Bank) -> list[int]:
        """The rank's experts, each once, when none is found to lack a tensor."""
        if (last := bank.members.last) >= self._ends[-1]:
            raise LoaderError(f"{bank.prefix}{last} is beyond the {self._ends[-1]} experts of the config")
        owned = sorted(set(self.slots(bank.layer)))
        if short := [number for number in owned if number not in bank.members.complete]:
            self._check_complete(bank, short)
        return owned

    def others_scales(self, bank: Bank, owned: Collection[int]) -> Iterator[Weight]:
        """Every rank needs all experts' activation scales."""
        if any(f".{tail}".endswith(_SHARED_ENDINGS) for tail in bank.members.tails):
            for number in bank.members.keys() - owned:
                for weight in self._survey.expert(bank, number, self.group(number)):
                    if scales := {part: weight.parts[part] for part in ACTIVATION_SCALES if part in weight.parts}:
                        yield weight.changed(None, scales)

    def _check_complete(self, bank: Bank, numbers: Sequence[int]) -> None:
        fullest = [_fullest(bank, range(end - count, end)) for count, end in zip(self.counts, self._ends, strict=True)]
        for number in numbers:
            tails, expected = set(bank.members.get(number, ())), fullest[self.group(number)]
            if tails < expected or (not tails and self._chooses):
                absent = [f"{bank.prefix}{number}.{tail}" for tail in sorted(expected - tails)]
                raise LoaderError(
                    f"this rank holds expert {number}, and the checkpoint lacks {listing(absent) or 'it'}"
                )

    def from_stack(self, weight: Weight) -> Weight:
        """The rank's slots of a stacked weight, in order."""
        if not self._chooses:
            return weight
        kept = runs(self.slots(weight.layer))
        parts = dict(weight.parts)
        for part, tensor in parts.items():
            if part.endswith(ACTIVATION_SCALES) or (tensor.shape in ((), (1,))):
                continue
            if tensor.shape[0] != self._ends[-1]:
                raise LoaderError(
                    f"{weight.tensor_name(part)} has shape {tensor.shape}, and should stack {self._ends[-1]} experts"
                )
            parts[part] = take(tensor, 0, kept)
        return weight.changed(weight.module, parts)


def is_stack(weight: Weight) -> bool:
    """Whether it stacks all experts. A scale that they share is named like such a weight, and is none."""
    return bool(weight.module and weight.module.stacked) and any(tensor.ndim > 1 for tensor in weight.parts.values())


def _fullest(bank: Bank, numbers: range) -> set[str]:
    """The tensors of the expert that has the most, which show what its peers should have."""
    tails = max([bank.members.get(number, []) for number in numbers], key=len)
    return set(tails)


def _count(banks: Sequence[Bank], stacks: Sequence[Weight], routers: Sequence[Weight]) -> tuple[int]:
    """The number of experts as the tensors show it. A router also counts those whose tensors are missing."""
    counts = [bank.members.last + 1 for bank in banks]
    counts += [tensor.shape[0] for weight in stacks for tensor in weight.parts.values() if tensor.ndim > 1]
    for router in routers:
        if router.module and "weight" in router.parts and (width := router.module.size("in")):
            counts.append(router.parts["weight"].nbytes // router.parts["weight"].dtype.itemsize // width)
    if (count := max(counts)) > MOST_COUNT or not count:
        raise LoaderError(f"the checkpoint's tensors show {count} experts; a layer may have 1 to {MOST_COUNT}")
    return (count,)
