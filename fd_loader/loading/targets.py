"""Pairing planned tensors with the tensors that they will fill."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fd_loader.errors import LoaderError, listing
from fd_loader.loading import paddle_side
from fd_loader.pipeline.eager import same_bytes
from fd_loader.pipeline.windows import Job
from fd_loader.tensor.block_types import as_bytes, travels_as_bytes
from fd_loader.tensor.lazy import LazyTensor


def match(target: Any, named: Sequence[tuple[str, LazyTensor]]) -> list[Job]:
    """One job for each destination, or one error that lists everything that does not agree."""
    destinations = target.state_dict() if hasattr(target, "state_dict") else target
    if not isinstance(destinations, Mapping):
        raise LoaderError(f"the target must be a paddle.nn.Layer or a mapping of tensors, not {type(target).__name__}")
    destinations = dict(destinations)  # identities last only while their objects do
    # A tied parameter is filled once, under the target's first name for it.
    given = dict(named)
    owners: dict[int, str] = {}
    for name, out in destinations.items():
        if name in given:
            owners.setdefault(id(out), name)
    jobs: list[Job] = []
    unexpected, mismatched = [], []
    for name, tensor in named:
        out = destinations.get(name)
        if out is None:
            unexpected.append(name)
            continue
        if not (isinstance(out, np.ndarray) and travels_as_bytes(out.dtype)):
            tensor = as_bytes(tensor)
        if owners[id(out)] == name:
            jobs.append((name, tensor, out))
        if problem := _disagreement(tensor, out):
            mismatched.append(f"{name} ({problem})")
    missing = [name for name, out in destinations.items() if id(out) not in owners]
    kinds = {"missing from the checkpoint": missing, "unexpected": unexpected, "mismatched": mismatched}
    if problems := [f"{len(names)} {kind}: {listing(names, 20)}" for kind, names in kinds.items() if names]:
        raise LoaderError("the tensors do not fit the target, and nothing was loaded:\n  " + "\n  ".join(problems))
    for name, tensor in named:
        if (owner := owners[id(destinations[name])]) != name and not same_bytes(tensor, given[owner]):
            raise LoaderError(
                f"{owner} and {name} differ, but are one tied parameter in the target, and nothing was loaded; "
                "build the model untied, or leave one of them out"
            )
    return jobs


def _disagreement(tensor: LazyTensor, out: Any) -> str | None:
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            return "the target is read-only"
        dtype = out.dtype
    elif "paddle" in sys.modules and isinstance(out, sys.modules["paddle"].Tensor):
        dtype = paddle_side().numpy_dtype(out)
    else:
        return f"the target is a {type(out).__name__}, not a Paddle tensor or a NumPy array"
    if dtype is None or dtype != tensor.dtype or tuple(out.shape) != tensor.shape:
        return f"{tensor.dtype}{list(tensor.shape)} into {out.dtype if dtype is None else dtype}{list(out.shape)}"
    return None
