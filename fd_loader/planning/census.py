"""How much a rank holds and reads, found without planning each of its thousands of experts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.planning.share import Share
from fd_loader.planning.survey import Bank
from fd_loader.sharding.placement import Placement
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.footprint import bytes_read


class Census(Share):
    """A share in which one expert stands for all those of its layer that are stored alike.

    Another rank's census of the same checkpoint, `before`, spares sorting its names again.
    """

    def __init__(self, checkpoint: Checkpoint, placement: Placement, before: Census | None = None) -> None:
        before = before if before and len(before.checkpoint.ranks) == 1 else None
        self._firsts: dict[str, dict[int, int]] = before._firsts if before else {}
        self._copies: dict[str, int] = {}
        super().__init__(checkpoint, placement, survey=before.survey if before else None)

    def totals(self) -> dict[str, int]:
        tensors = held = read = 0
        for weight in self.weights:
            copies, parts = self._copies.get(weight.name, 1), weight.parts.values()
            tensors += copies * len(parts)
            held += copies * sum(tensor.nbytes for tensor in parts)
            read += copies * bytes_read(parts)
        return {"tensors": tensors, "bytes": held, "bytes_read": read}

    def _own_experts(self, bank: Bank, numbers: list[int]) -> Iterator[Weight]:
        if bank.prefix not in self._firsts:
            self._firsts[bank.prefix] = self._first_alike(bank)
        for first, copies in Counter(map(self._firsts[bank.prefix].get, numbers, numbers)).items():
            for weight in super()._own_experts(bank, [first]):
                self._copies[weight.name] = copies
                yield weight

    def _first_alike(self, bank: Bank) -> dict[int, int]:
        """For each expert, the first in its group with tensors of the same names, shapes and types."""
        tensors, kinds, firsts = self.survey.tensors, dict[object, int](), {}
        for number, tails in bank.members.items():
            prefix = f"{bank.prefix}{number}."
            stored = [(tail, (tensor := tensors[prefix + tail]).shape, tensor.dtype) for tail in tails]
            firsts[number] = kinds.setdefault((self.experts.group(number), *stored), number)
        return firsts
