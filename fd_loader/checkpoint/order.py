"""The order in which tensors are delivered and stored."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from fd_loader.checkpoint.kv_scales import FASTDEPLOY_SCALES
from fd_loader.errors import LoaderError
from fd_loader.tensor.lazy import LazyTensor, as_lazy

Named = Sequence[tuple[str, LazyTensor]]

_NUMBER = re.compile(r"([0-9]+)")


def natural_key(text: str) -> str:
    """A key that puts 2 before 10: each number follows a mark of its length. Strings compare quicker than lists."""
    parts = _NUMBER.split(text)
    parts[1::2] = [f"\0{chr(len(digits))}{digits}" for digits in parts[1::2]]
    return "".join(parts)


def in_order(tensors: Mapping[str, Any]) -> list[tuple[str, LazyTensor]]:
    """Natural order, which keeps each layer's tensors together; KV-cache scales follow all the weights."""
    if not isinstance(tensors, Mapping):
        raise LoaderError(f"expected tensors by name, such as `plan` gives, not a {type(tensors).__name__}")
    word = cache(natural_key)  # names are made of few distinct words

    def key(name: str) -> str:
        return ("1" if name.endswith(FASTDEPLOY_SCALES) else "0") + ".".join(map(word, name.split(".")))

    return [(name, as_lazy(tensors[name])) for name in sorted(tensors, key=key)]
