"""The pickle within PyTorch's files, which describes each tensor as a window on a storage that lies elsewhere."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from fd_loader.formats.pickles import MOST_TENSORS, Global, Machine
from fd_loader.formats.shapes import checked_shape
from fd_loader.tensor.dtypes import DType
from fd_loader.tensor.lazy import Shape

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_NEWER_TYPES = (
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_TYPES: dict[str, DType] = {name: np.dtype(name) for name in (*_STORAGES.values(), *_NEWER_TYPES)}
_ROLES = {
    **{f"torch.{name}": name for name in _TYPES},
    **{f"torch.{kind}Storage": name for kind, name in _STORAGES.items()},
    "torch.storage.UntypedStorage": "uint8",
    "collections.OrderedDict": "dict",
    "torch.Size": "same",
    "torch._utils._rebuild_tensor": "tensor",
    "torch._utils._rebuild_tensor_v2": "tensor",
    "torch._utils._rebuild_tensor_v3": "typed tensor",
    "torch._utils._rebuild_parameter": "same",
    "torch._utils._rebuild_parameter_with_state": "same",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": "same",
    "torch._tensor._rebuild_from_type_v2": "with attributes",
    "torch.Tensor": "class",
    "torch.nn.parameter.Parameter": "class",
    **dict.fromkeys(["torch.device", "builtins.set", "__builtin__.set"], "attribute"),
}


@dataclass(slots=True)
class Storage:
    key: str
    dtype: DType
    nbytes: int
    start: int = 0
    """Before torch 1.0, a storage could be a part of another."""


@dataclass(slots=True)
class Window:
    """A tensor. Its offset and strides are in bytes."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType
    negated: bool
    conjugated: bool


class TorchMachine(Machine):
    """Gives a `Window` for each tensor."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        super().__init__(stream, size)
        self.storages: dict[str, Storage] = {}
        self._pairs = 0

    def find(self, module: str, name: str) -> Global | None:
        return Global(role) if (role := _ROLES.get(f"{module}.{name}")) else None

    def persistent(self, identifier: Any) -> Storage:
        match identifier:
            case "storage", Global(kind), str(key), _, int(count), *rest if count >= 0:
                dtype = _TYPES[kind]
                whole = self.storages.setdefault(key, Storage(key, dtype, count * dtype.itemsize))
                match rest:
                    case [] | [None]:
                        return Storage(key, dtype, whole.nbytes)
                    case [(_, int(start), _)] if start >= 0:
                        return Storage(key, dtype, whole.nbytes, start * dtype.itemsize)
        raise TypeError

    def call(self, function: Any, arguments: Any) -> Any:
        if not isinstance(function, Global) or type(arguments) is not tuple or len(arguments) > 8:
            raise TypeError
        match function.role, arguments:
            case "dict", ():
                return {}
            case "tensor", (Storage() as storage, offset, shape, strides, *rest):
                return self._window(storage, offset, shape, strides, storage.dtype, *rest[2:])
            case "typed tensor", (Storage() as storage, offset, shape, strides, _, _, Global(kind), *rest):
                return self._window(storage, offset, shape, strides, _TYPES[kind], *rest)
            case "same", (value, *_):
                return value
            case "with attributes", (Global("tensor" | "typed tensor") as inner, Global("class"), given, _):
                return self.call(inner, given)
            case "attribute", _:
                return None
            case "dict", (list(pairs),) if self._pairs + len(pairs) <= 4 * MOST_TENSORS:  # as Python 2 wrote it
                self._pairs += len(pairs)
                if all(type(pair) is list and len(pair) == 2 and type(pair[0]) is str for pair in pairs):
                    return dict(pairs)
        raise TypeError

    def build(self, target: Any, state: Any) -> None:
        """A `state_dict` has the versions of its modules as an attribute."""
        if type(target) is not dict:
            raise TypeError

    def _window(
        self, storage: Storage, offset: Any, claimed: Any, strides: Any, dtype: DType, bits: Any = None
    ) -> Window:
        self.count_tensor()
        shape, width, bits = checked_shape(claimed, dtype), dtype.itemsize, bits or {}
        if len(strides) != len(shape) or not all(type(n) is int and 0 <= n < 1 << 58 for n in (offset, *strides)):
            raise TypeError
        if type(bits) is not dict or not bits.keys() <= {"neg", "conj"}:
            raise ValueError("a tensor has a flag other than the negative and conjugate bits")
        steps = tuple([stride * width for stride in strides])
        start = storage.start + offset * width
        return Window(storage, start, shape, steps, dtype, bool(bits.get("neg")), bool(bits.get("conj")))
