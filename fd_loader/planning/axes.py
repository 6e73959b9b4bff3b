"""How one stored axis follows a side of its weight."""

from __future__ import annotations

from typing import NamedTuple

from fd_loader.families.modules import InexactCutError, Module, Side
from fd_loader.tensor.lazy import Shape


class Axis(NamedTuple):
    """`logical` features of `side` take `stored` indices; the last such block may be partial.

    An axis that follows no side is never cut, and has length `stored`, or any length if that is 0.
    """

    side: Side | None
    logical: int = 1
    stored: int = 1
    block: str = "block"
    """What a cut inside the block would break."""
    restarts: bool = False
    """Its values count up from the first feature, so every share's are a prefix of the whole's."""
    sealed: bool = False
    """The block is the whole side, and two of them end to end are not a larger one."""

    def length(self, features: int) -> int:
        return -(-features // self.logical) * self.stored

    def features(self, length: int) -> int:
        return length // self.stored * self.logical

    def fits(self, module: Module, length: int) -> bool:
        if not self.side:
            return self.stored in (0, length)
        return not module.size(self.side) or self.length(module.size(self.side)) == length

    def indices(self, features: range, total: int) -> range:
        if features.start % self.logical or (features.stop % self.logical and features.stop != total):
            raise InexactCutError(
                f"{len(features)} of its {total} {self.side}puts cut through a {self.block} of {self.logical}"
            )
        indices = range(self.length(features.start), self.length(features.stop))
        return range(len(indices)) if self.restarts else indices


OUT, IN = Axis("out"), Axis("in")
FREE, SINGLE = Axis(None, stored=0), Axis(None, stored=1)
Axes = tuple[Axis, ...]


def fits(form: Axes, module: Module, shape: Shape) -> bool:
    return len(form) == len(shape) and all(axis.fits(module, length) for axis, length in zip(form, shape, strict=True))
