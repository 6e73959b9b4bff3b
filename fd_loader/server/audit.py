"""Noticing what FastDeploy's loaders pass over in silence: parameters left empty, half filled or unquantized."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fd_loader.errors import LoaderError, listing
from fd_loader.runtime.paddle_tensors import materialize
from fd_loader.server.experts import is_moe, live_range

_FUSED = ({"q", "k", "v"}, {"gate", "up"}, {"q_a", "kv_a"})
_Pieces = defaultdict[int | None, set[str | None]]
"""For each expert, or None: the shard ids that a parameter was given."""


@contextmanager
def auditing(model: Any, *, skip_initializers: bool) -> Iterator[None]:
    """Watch each parameter's `weight_loader` during the block, and raise at its end unless all are complete.

    Loaders initialize a parameter before they fill it, the embedding with random numbers. For a model that is known
    to overwrite all of it, `skip_initializers` gives it bare memory instead.
    """
    watched = []
    for prefix, layer in model.named_sublayers():
        for name, parameter in layer.named_parameters(prefix, include_sublayers=False):
            if loader := getattr(parameter, "weight_loader", None):
                pieces: _Pieces = defaultdict(set)
                parameter.weight_loader = _watching(name, loader, pieces, skip_initializers)
                watched.append((name, layer, parameter, loader, pieces))
    try:
        yield
    finally:
        for _, _, parameter, loader, _ in watched:
            parameter.weight_loader = loader
    # Only a layer with a loader of its own takes pieces. ERNIE-VL passes a shard id for its routers too.
    fusing = [(name, layer, pieces) for name, layer, _, loader, pieces in watched if inspect.ismethod(loader)]
    problems = {name: gap for name, layer, pieces in fusing if (gap := _gap(layer, pieces))}
    for name, parameter in model.named_parameters():
        if not parameter._is_initialized() and 0 not in parameter.shape:
            problems.setdefault(name, "never loaded")
        elif getattr(parameter, "tensor_track", None) is not None:  # quantizing replaces a parameter that has one
            problems.setdefault(name, "not quantized")
    if problems:
        named = listing((f"{name} ({problem})" for name, problem in problems.items()), 12)
        raise LoaderError(f"the checkpoint leaves {len(problems)} parameter(s) incomplete: {named}")


def _watching(name: str, loader: Callable[..., Any], pieces: _Pieces, bare: bool) -> Callable[..., Any]:
    @functools.wraps(loader)  # model classes read its signature
    def watching(parameter: Any, tensor: Any, *rest: Any, **named: Any) -> Any:
        ids = [*rest, *named.values()]
        expert = next((value for value in ids if isinstance(value, int)), None)
        pieces[expert].add(next((value for value in ids if isinstance(value, str)), None))
        if bare:
            materialize(name, parameter)
        return loader(parameter, tensor, *rest, **named)

    return watching


def _gap(layer: Any, pieces: _Pieces) -> str | None:
    by_expert = is_moe(layer) and pieces and None not in pieces
    for expert in live_range(layer) if by_expert else list(pieces):
        given = pieces[expert]
        if not given:
            return f"lacks expert {expert}"
        for group in _FUSED:
            if None not in given and given < group:
                return f"lacks {listing(sorted(group - given))}{'' if expert is None else f' of expert {expert}'}"
    return None
