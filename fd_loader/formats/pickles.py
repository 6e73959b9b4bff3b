"""Following a pickle without unpickling it.

A small machine knows the opcodes that a dict of tensors is made of. It imports nothing and calls nothing, whatever
the file names: each format says what its own few names stand for. Bytes are noted where they lie, and stepped over.
"""

from __future__ import annotations

import pickle
import pickletools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fd_loader.errors import LoaderError

# The limits keep any junk from taking seconds, or hundreds of megabytes.
MOST_TENSORS = 40_000
_MOST_TEXT = 64 << 20
_MOST_OPCODES = 50 * MOST_TENSORS
_MOST_CALLS = 7 * MOST_TENSORS
_MOST_PENDING = 1 << 13  # a pickler stacks up a thousand items at a time
_LONGEST_TEXT = 1 << 10
_STRIDE = 1 << 12  # opcodes between two looks at the limits
_TOO_MUCH = f"it holds more than the limit for a pickle, which is room for {MOST_TENSORS} tensors"
_NAMES = {opcode.code.encode("latin-1"): opcode.name for opcode in pickletools.opcodes}


@dataclass(slots=True)
class Global:
    """What a name in the pickle stands for."""

    role: str


@dataclass(slots=True)
class Run:
    """Bytes, or a text that is too long for a name, left in the file."""

    offset: int
    size: int
    is_text: bool = False


@contextmanager
def pickle_errors(path: Path, size: int) -> Iterator[None]:
    """Word what a `Machine` raises."""
    try:
        yield
    except LoaderError:
        raise
    except EOFError:
        raise LoaderError(f"{path} is truncated or damaged: it ends after {size} bytes; download it again") from None
    except ValueError as error:
        raise LoaderError(f"{path} cannot be loaded: {error}") from None
    except (LookupError, TypeError):
        raise LoaderError(f"{path} is a damaged pickle; download it again") from None


class Machine(ABC):
    """Reads pickles from a stream of `size` bytes. The limits are for all of them together."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._size = size
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._opcodes = self._calls = self._tensors = self._text_bytes = 0

    @abstractmethod
    def find(self, module: str, name: str) -> Global | None:
        """None for a name that the format does not admit."""

    @abstractmethod
    def call(self, function: Any, arguments: Any) -> Any: ...

    @abstractmethod
    def build(self, target: Any, state: Any) -> None: ...

    def persistent(self, identifier: Any) -> Any:
        raise ValueError("it refers to data outside the pickle")

    def text(self, text: str, offset: int) -> str:
        """Called with each short text and its place."""
        return text

    def count_tensor(self) -> None:
        self._tensors += 1
        if self._tensors > MOST_TENSORS:
            raise ValueError(_TOO_MUCH)

    def run(self) -> Any:
        """The value of the pickle at the stream's position, which is left just after it."""
        steps, read = self._steps(), self._stream.read
        self._memo.clear()
        while True:
            for _ in range(_STRIDE):
                if step := steps.get(code := read(1)):
                    step()
                elif code == pickle.STOP:
                    return self._stack.pop()
                elif code:
                    raise ValueError(f"it holds something other than tensors (pickle opcode {_NAMES[code]})")
                else:
                    raise EOFError
            self._opcodes += _STRIDE
            if len(self._stack) + len(self._marks) > _MOST_PENDING:
                raise ValueError("it is no dict of tensors: it piles up values and puts them nowhere")
            if self._opcodes > _MOST_OPCODES or self._calls > _MOST_CALLS or self._text_bytes > _MOST_TEXT:
                raise ValueError(_TOO_MUCH)

    def _steps(self) -> dict[bytes, Callable[[], object]]:
        """An operand that the file's end cuts short needs no check of its own, since no opcode follows it."""
        stack, memo, marks = self._stack, self._memo, self._marks
        push, pop, read, number = stack.append, stack.pop, self._stream.read, int.from_bytes
        return {
            pickle.PROTO: partial(read, 1),
            pickle.FRAME: partial(read, 8),
            pickle.READONLY_BUFFER: lambda: stack[-1],
            pickle.MEMOIZE: lambda: memo.__setitem__(len(memo), stack[-1]),
            pickle.BINPUT: lambda: memo.__setitem__(number(read(1), "little"), stack[-1]),
            pickle.LONG_BINPUT: lambda: memo.__setitem__(number(read(4), "little"), stack[-1]),
            pickle.BINGET: lambda: push(memo[number(read(1), "little")]),
            pickle.LONG_BINGET: lambda: push(memo[number(read(4), "little")]),
            pickle.NONE: partial(push, None),
            pickle.NEWTRUE: partial(push, True),
            pickle.NEWFALSE: partial(push, False),
            pickle.BININT1: lambda: push(number(read(1), "little")),
            pickle.BININT2: lambda: push(number(read(2), "little")),
            pickle.BININT: lambda: push(number(read(4), "little", signed=True)),
            pickle.LONG1: lambda: push(number(read(number(read(1), "little")), "little", signed=True)),
            pickle.BINFLOAT: partial(self._skip, 8),  # no tensor is described by one
            pickle.SHORT_BINUNICODE: partial(self._text, 1),
            pickle.BINUNICODE: partial(self._text, 4),
            pickle.SHORT_BINSTRING: partial(self._text, 1),  # Python 2's names
            pickle.BINSTRING: partial(self._text, 4),
            pickle.SHORT_BINBYTES: partial(self._bytes, 1),
            pickle.BINBYTES: partial(self._bytes, 4),
            pickle.BINBYTES8: partial(self._bytes, 8),
            pickle.BYTEARRAY8: partial(self._bytes, 8),
            pickle.MARK: lambda: marks.append(len(stack)),
            pickle.EMPTY_TUPLE: partial(push, ()),
            pickle.TUPLE: lambda: push(tuple(self._since(marks.pop()))),
            pickle.TUPLE1: lambda: push((pop(),)),
            pickle.TUPLE2: lambda: push((pop(-2), pop())),
            pickle.TUPLE3: lambda: push((pop(-3), pop(-2), pop())),
            pickle.EMPTY_LIST: lambda: push([]),
            pickle.APPEND: lambda: list.append(stack[-2], pop()),
            pickle.APPENDS: lambda: list.extend(stack[marks[-1] - 1], self._since(marks.pop())),
            pickle.EMPTY_DICT: lambda: push({}),
            pickle.SETITEM: lambda: self._set_items(self._since(-2)),
            pickle.SETITEMS: lambda: self._set_items(self._since(marks.pop())),
            pickle.GLOBAL: lambda: push(self._global(self._line(), self._line())),
            pickle.STACK_GLOBAL: lambda: push(self._global(pop(-2), pop())),
            pickle.REDUCE: lambda: push(self._counted(self.call, pop(-2), pop())),
            pickle.BUILD: lambda: self._counted(self.build, stack[-2], pop()),
            pickle.BINPERSID: lambda: push(self._counted(self.persistent, pop())),
        }

    def _counted(self, action: Callable[..., Any], *arguments: Any) -> Any:
        self._calls += 1
        return action(*arguments)

    def _since(self, start: int) -> list[Any]:
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _set_items(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is not dict:
            raise TypeError
        for index in range(0, len(items), 2):
            if type(items[index]) is not str:
                raise ValueError("it holds something other than tensors by name")
            target[items[index]] = items[index + 1]

    def _line(self) -> str:
        return self._stream.readline(256).decode().rstrip("\n")

    def _global(self, module: Any, name: Any) -> Any:
        if type(module) is not str or type(name) is not str:
            raise TypeError
        if found := self._counted(self.find, module, name):
            return found
        raise ValueError(
            f"it refers to {module:.200}.{name:.200}, and only tensors are admitted; nothing in it was run. "
            "Save the model's state_dict alone"
        )

    def _text(self, width: int) -> None:
        length = int.from_bytes(self._stream.read(width), "little")
        if length > _LONGEST_TEXT:
            return self._skip(length, is_text=True)
        offset = self._stream.tell()
        if len(data := self._stream.read(length)) < length:
            raise EOFError
        self._text_bytes += length + 128  # about what a string and its place take besides the characters
        self._stack.append(self.text(data.decode(), offset))

    def _bytes(self, width: int) -> None:
        self._skip(int.from_bytes(self._stream.read(width), "little"))

    def _skip(self, length: int, is_text: bool = False) -> None:
        if length > self._size:
            raise EOFError
        self._calls += 1
        self._stack.append(Run(self._stream.seek(length, 1) - length, length, is_text))
