"""Tensors that know their shape and where their bytes lie, and have read none of them.

There are two kinds: a strided `View` of some source, and a `Concat` of other tensors. Cuts, transposes and casts
push down to the views, so whatever is built from them reads only the bytes that it keeps.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array, raw
from fd_loader.storage.blob import Blob
from fd_loader.tensor.dtypes import DType

Shape = tuple[int, ...]
_T = TypeVar("_T")
_B = TypeVar("_B", bound=Blob)


@dataclass(frozen=True, eq=False)
class Computation:
    """One tile of work: `function(filler, *outputs)` fetches its inputs and fills contiguous output arrays."""

    function: Callable[..., None]
    inputs: tuple[LazyTensor, ...]
    outputs: tuple[tuple[Shape, DType], ...]
    scratch: int
    """The bytes of working memory that it needs besides its outputs."""


@dataclass(frozen=True, eq=False)
class Output:
    computation: Computation
    index: int


Source = Blob | Output | Array
"""What a view can lie in: storage, the output of a computation, or memory."""


class LazyTensor(ABC):
    """An immutable description of a tensor. Only `numpy` reads anything."""

    __slots__ = ("dtype", "shape")
    shape: Shape
    dtype: DType
    _read: ClassVar[Callable[[LazyTensor], Array]]
    """Supplied by `pipeline.eager`. The pipeline is built on this module, so it cannot be imported here."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def narrow(self, axis: int, start: int, stop: int | None = None) -> LazyTensor:
        """The elements from `start` to `stop` (exclusive) or to the end, along `axis`."""
        axis, start = self._axis(axis), operator.index(start)
        stop = self.shape[axis] if stop is None else operator.index(stop)
        if not 0 <= start <= stop <= self.shape[axis]:
            raise LoaderError(f"cannot take {start}:{stop} along axis {axis} of shape {self.shape}")
        return self if stop - start == self.shape[axis] else self._narrow(axis, start, stop)

    def select(self, axis: int, index: int) -> LazyTensor:
        """The slice at `index` along `axis`, without that axis."""
        axis = self._axis(axis)
        return self.narrow(axis, index, index + 1)._arrange([a for a in range(self.ndim) if a != axis])

    def permute(self, *axes: int) -> LazyTensor:
        order = [self._axis(axis) for axis in axes]
        if sorted(order) != list(range(self.ndim)):
            raise LoaderError(f"{axes} is not an order of the axes of shape {self.shape}")
        return self._arrange(order)

    def transpose(self) -> LazyTensor:
        """The last two axes swapped."""
        return self.permute(*range(self.ndim - 2), -1, -2)

    def unsqueeze(self, axis: int) -> LazyTensor:
        """The same elements with an axis of length one at position `axis`."""
        return self._arrange([*range(axis), None, *range(axis, self.ndim)])

    def numpy(self) -> Array:
        """Read the tensor into a new, writable array."""
        return LazyTensor._read(self)

    @abstractmethod
    def astype(self, dtype: DTypeLike) -> LazyTensor:
        """The values converted to `dtype` as they are read."""

    @abstractmethod
    def views(self) -> Iterator[View]:
        """The views that this tensor is made of."""

    @abstractmethod
    def placed(self, out: Array) -> Iterator[tuple[View, Array]]:
        """Each view, with the window of `out` that it fills."""

    @abstractmethod
    def _narrow(self, axis: int, start: int, stop: int) -> LazyTensor: ...

    @abstractmethod
    def _arrange(self, axes: Sequence[int | None]) -> LazyTensor:
        """Reorder the axes. None adds one of length one, and such an axis may be left out."""

    def _axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise LoaderError(f"shape {self.shape} has no axis {axis}")
        return axis % len(self.shape)

    def __repr__(self) -> str:
        return f"LazyTensor(shape={self.shape}, dtype={self.dtype})"


class View(LazyTensor):
    """Elements of type `stored` in `source`, from byte `offset` on, `strides` bytes apart (None: row-major)."""

    __slots__ = ("_strides", "offset", "source", "stored")

    def __init__(
        self,
        source: Source,
        offset: int,
        shape: Shape,
        stored: DType,
        strides: Shape | None = None,
        dtype: DType | None = None,
    ) -> None:
        self.source = source
        self.offset = offset
        self.shape = shape
        self.stored = stored
        self._strides = strides
        self.dtype = stored if dtype is None else dtype

    @property
    def strides(self) -> Shape:
        return self._strides or _row_major(self.shape, self.stored.itemsize)

    @property
    def is_verbatim(self) -> bool:
        """Whether the tensor's bytes are one run of the source's."""
        if self.dtype is not self.stored:
            return False
        if self._strides is None:
            return True
        dense = _row_major(self.shape, self.stored.itemsize)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self._strides, dense, strict=True))

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def extent(self) -> int:
        """The distance from the first byte to the end of the last, gaps included."""
        if self._strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.stored.itemsize
        return sum(map(operator.mul, self.shape, self._strides)) - sum(self._strides) + self.stored.itemsize

    def over(self, data: Array, start: int = 0) -> Array:
        """The stored elements within `data`, which holds the source's bytes from `start` on."""
        return np.ndarray(self.shape, self.stored, data, self.offset - start, self._strides)

    def reinterpret(self, dtype: DType) -> View:
        """The same bits as another type of the same width."""
        return View(self.source, self.offset, self.shape, dtype, self._strides)

    def astype(self, dtype: DTypeLike) -> LazyTensor:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        if self.dtype.names:
            raise LoaderError(f"blocks of {self.dtype.names[0]} cannot be cast; use `dequantize`")
        if self.dtype is self.stored:
            return View(self.source, self.offset, self.shape, self.stored, self._strides, dtype)
        # A second cast must see what the first has rounded.
        (rounded,) = compute(lambda filler, out: filler.fill(self, out), [self], [(self.shape, self.dtype)], scratch=0)
        return rounded.astype(dtype)

    def views(self) -> Iterator[View]:
        yield self

    def placed(self, out: Array) -> Iterator[tuple[View, Array]]:
        yield self, out

    def _narrow(self, axis: int, start: int, stop: int) -> View:
        strides = self.strides
        shape = _with(self.shape, axis, stop - start)
        kept = strides if axis else self._strides
        return View(self.source, self.offset + start * strides[axis], shape, self.stored, kept, self.dtype)

    def _arrange(self, axes: Sequence[int | None]) -> View:
        old = self.strides
        shape = tuple([1 if axis is None else self.shape[axis] for axis in axes])
        # A new axis steps over the whole view, so that stacked neighbours join into one.
        strides = tuple([self.extent if axis is None else old[axis] for axis in axes])
        dense = strides == _row_major(shape, self.stored.itemsize)
        return View(self.source, self.offset, shape, self.stored, None if dense else strides, self.dtype)

    def _joined(self, other: LazyTensor, axis: int) -> View | None:
        """One view of both, if `other` continues this one along `axis`."""
        if not isinstance(other, View) or other.source is not self.source or other.stored != self.stored:
            return None
        strides = self.strides
        if other.offset != self.offset + self.shape[axis] * strides[axis] or other.strides != strides:
            return None
        shape = _with(self.shape, axis, self.shape[axis] + other.shape[axis])
        return View(self.source, self.offset, shape, self.stored, strides if axis else self._strides, self.dtype)


class Concat(LazyTensor):
    """Two or more non-empty tensors end to end along `axis`. Build it with `concat`."""

    __slots__ = ("axis", "parts")

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        self.parts = parts
        self.axis = axis
        self.shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        self.dtype = parts[0].dtype

    def astype(self, dtype: DTypeLike) -> LazyTensor:
        return self if dtype == self.dtype else Concat([part.astype(dtype) for part in self.parts], self.axis)

    def views(self) -> Iterator[View]:
        for part in self.parts:
            yield from part.views()

    def placed(self, out: Array) -> Iterator[tuple[View, Array]]:
        before = (slice(None),) * self.axis
        for part, start, stop in self._spans():
            yield from part.placed(out[(*before, slice(start, stop))])

    def _spans(self) -> Iterator[tuple[LazyTensor, int, int]]:
        stop = 0
        for part in self.parts:
            start, stop = stop, stop + part.shape[self.axis]
            yield part, start, stop

    def _narrow(self, axis: int, start: int, stop: int) -> LazyTensor:
        if axis != self.axis:
            return Concat([part._narrow(axis, start, stop) for part in self.parts], self.axis)
        if start == stop:
            return self.parts[0]._narrow(axis, 0, 0)
        overlapping = [
            part.narrow(axis, max(start, first) - first, min(stop, last) - first)
            for part, first, last in self._spans()
            if first < stop and start < last
        ]
        return Concat(overlapping, axis) if len(overlapping) > 1 else overlapping[0]

    def _arrange(self, axes: Sequence[int | None]) -> LazyTensor:
        return Concat([part._arrange(axes) for part in self.parts], axes.index(self.axis))


def concat(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    """Join tensors along an axis. Views that are neighbours in their source become one."""
    first = parts[0]
    axis = first._axis(axis)
    kept: list[LazyTensor] = []
    for part in parts:
        if (
            part.dtype != first.dtype
            or part.ndim != first.ndim
            or _with(part.shape, axis, 0) != _with(first.shape, axis, 0)
        ):
            raise LoaderError(f"cannot join {first} and {part} along axis {axis}")
        if not part.shape[axis]:
            continue
        if kept and isinstance(kept[-1], View) and (joined := kept[-1]._joined(part, axis)):
            kept[-1] = joined
        else:
            kept.append(part)
    return Concat(kept, axis) if len(kept) > 1 else kept[0] if kept else first


def stack(parts: Iterable[LazyTensor]) -> LazyTensor:
    return concat([part.unsqueeze(0) for part in parts])


def take(tensor: LazyTensor, axis: int, ranges: Iterable[range]) -> LazyTensor:
    """The given runs of indices along an axis, one after another."""
    runs = [tensor.narrow(axis, run.start, run.stop) for run in ranges]
    return runs[0] if len(runs) == 1 else concat(runs, axis)


def pad(tensor: LazyTensor, axis: int, size: int) -> LazyTensor:
    """The tensor followed by zeros, up to `size` along `axis`."""
    axis = tensor._axis(axis)
    if size < tensor.shape[axis]:
        raise LoaderError(f"cannot pad axis {axis} of shape {tensor.shape} to {size}")
    shape = _with(tensor.shape, axis, size - tensor.shape[axis])
    return concat([tensor, broadcast(from_array(np.zeros((), tensor.dtype)), shape)], axis)


def broadcast(single: LazyTensor, shape: Shape) -> LazyTensor:
    """A tensor of one element, repeated to fill `shape`."""
    (view,) = single.views()
    return View(view.source, view.offset, shape, view.stored, (0,) * len(shape), view.dtype)


def from_array(array: Array) -> LazyTensor:
    """A tensor over an array's memory. One that is not contiguous is copied first."""
    if array.dtype.hasobject:
        raise LoaderError("an array of Python objects is not a tensor")
    return View(raw(np.ascontiguousarray(array)), 0, array.shape, array.dtype)


def as_lazy(value: Any) -> LazyTensor:
    if isinstance(value, LazyTensor):
        return value
    if isinstance(value, np.ndarray):
        return from_array(value)
    raise LoaderError(f"expected a LazyTensor or a NumPy array, not {type(value).__name__}")


def compute(
    function: Callable[..., None],
    inputs: Sequence[LazyTensor],
    outputs: Sequence[tuple[Shape, DType]],
    scratch: int | None = None,
) -> list[LazyTensor]:
    """The outputs of one `Computation`. Large work is cut into tiles first, whose outputs are concatenated."""
    scratch = sum(tensor.nbytes for tensor in inputs) if scratch is None else scratch
    computation = Computation(function, tuple(inputs), tuple(outputs), scratch)
    return [View(Output(computation, index), 0, shape, dtype) for index, (shape, dtype) in enumerate(outputs)]


def with_inputs(tensors: Iterable[LazyTensor]) -> Iterator[list[View]]:
    """The views of each of these tensors, and of each input of the computations that filling them runs."""
    seen: set[Computation] = set()
    pending = list(tensors)
    while pending:
        yield (views := list(pending.pop().views()))
        for view in views:
            if isinstance(view.source, Output) and view.source.computation not in seen:
                seen.add(view.source.computation)
                pending += view.source.computation.inputs


def stored_views(tensors: Iterable[LazyTensor], kind: type[_B]) -> Iterator[tuple[_B, View]]:
    """Every view into this kind of storage that filling these tensors reads."""
    return ((view.source, view) for views in with_inputs(tensors) for view in views if isinstance(view.source, kind))


def _with(items: tuple[_T, ...], index: int, item: _T) -> tuple[_T, ...]:
    return (*items[:index], item, *items[index + 1 :])


@lru_cache(maxsize=1024)  # a model has few shapes
def _row_major(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))
