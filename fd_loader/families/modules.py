"""The words in which a family says what each part of a model is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import chain
from operator import attrgetter
from typing import Literal

from fd_loader.errors import LoaderError
from fd_loader.placement import Role, divide

Side = Literal["out", "in"]


class InexactCutError(LoaderError):
    """A cut that another tensor-parallel size might make."""


class UnknownOrderError(LoaderError):
    """A fused matrix in which the projections cannot be told apart."""


class Kind(Enum):
    LINEAR = auto()
    ROUTER = auto()
    EMBEDDING = auto()
    HEAD = auto()
    PER_HEAD = auto()  # values that follow the attention heads: KV-cache scales, sinks
    CHANNELS = auto()  # values for each of the outputs, along their first axis: a norm of all heads, a convolution
    WHOLE = auto()  # norms and the like: never cut, never transposed


@dataclass(frozen=True)
class Span:
    """A run of features that is shared out on its own: one projection of a fused matrix, or a whole side."""

    count: int
    """How many indivisible units there are; 0 if any number will do, in a module that is never cut."""
    unit: int = 1
    noun: str = "features"
    name: str = ""
    """What the projection is called when it is stored alone."""
    surplus: Literal["refuse", "repeat", "spread"] = "refuse"
    """When the ranks do not divide the units: KV heads repeat on several ranks, a vocabulary's rest is spread."""

    @property
    def size(self) -> int:
        return self.count * self.unit

    def share(self, size: int, rank: int) -> range:
        if self.count % size == 0 or (self.surplus == "spread" and self.count > size):
            units = divide(self.count, size, rank)
        elif self.surplus == "repeat" and size % self.count == 0:
            units = range(rank * self.count // size, rank * self.count // size + 1)
        else:
            raise InexactCutError(f"{self.count} {self.noun} do not divide among {size} ranks")
        return range(units.start * self.unit, units.stop * self.unit)


ANY = Span(0)


@dataclass(frozen=True, eq=False)
class Module:
    """A weight's logical `(out, in)` shape and purpose, whatever tensors it is stored as."""

    kind: Kind
    outputs: tuple[Span, ...] = (ANY,)
    inputs: Span = ANY
    cut: Side | None = None
    role: Role = "all"
    routed: bool = False
    """It belongs to a routed expert."""
    stacked: bool = False
    """Its tensors have a leading axis of experts."""
    rows: int = 1
    """How many indices of that axis each expert takes."""
    input_first: bool | None = None
    """Set where the orientation is the same in every checkpoint."""
    whole_with_sequences: bool = False
    """Sequence-parallel MoE cuts the tokens instead of this module."""
    bias_once: bool = False
    """Every rank adds the bias before their results are summed, so all but the first hold zeros."""
    group: int = 0
    """Of a router or an expert: 0 for text, 1 for images."""
    runs: int | None = 1
    """How often the fused projections take turns along the outputs. None if their order is not known."""
    holds: tuple[str, ...] = ()
    """Which of the model's weights it is, under their usual names: several if it is fused."""
    needs: tuple[str, ...] = ()
    """The parts that the config calls for. `weight` stands for its values in any form."""
    layers: Literal["all", "dense", "sparse", "draft"] = "all"
    """The kind of layer that has it."""

    def spans(self, side: Side) -> tuple[Span, ...]:
        return self.outputs if side == "out" else (self.inputs,)

    def size(self, side: Side) -> int:
        return sum(span.size for span in self.spans(side))

    def ranges(self, size: int, rank: int) -> list[range]:
        """The rank's features on the side that is cut, in the order stored. Each fused projection is cut alone."""
        assert self.cut
        spans = self.spans(self.cut)
        shares = (self.locate(self.cut, index, span.share(size, rank)) for index, span in enumerate(spans))
        return sorted(chain.from_iterable(shares), key=attrgetter("start"))

    def locate(self, side: Side, index: int, features: range | None = None) -> list[range]:
        """Where some features of one projection, or all of them, lie along a side."""
        spans, runs = self.spans(side), self.runs if side == "out" else 1
        if runs is None:
            raise UnknownOrderError(
                "the config was written by PaddleFormers or PaddleNLP, which order Q, K and V in more than one way; "
                "save the model with its projections apart (`save_to_hf=True`)"
            )
        features = range(spans[index].size) if features is None else features
        length, before = spans[index].size // runs, sum(span.size for span in spans[:index]) // runs
        located = []
        for run in range(runs):
            shift = run * (self.size(side) // runs - length) + before
            start, stop = max(features.start, run * length), min(features.stop, (run + 1) * length)
            located += [range(shift + start, shift + stop)] if start < stop else []
        return located

    def local(self, size: int, rank: int) -> Module:
        """The module that one rank holds."""
        if not self.cut or size == 1:
            return self
        spans = tuple(replace(span, count=len(span.share(size, rank)) // span.unit) for span in self.spans(self.cut))
        if self.cut == "in":
            return replace(self, inputs=spans[0])
        return replace(self, outputs=spans, runs=self.runs and max(1, self.runs // size))
