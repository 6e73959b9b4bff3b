"""Noticing what FastDeploy's loaders pass over in silence: parameters left empty, half filled or unquantized."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fd_loader.errors import LoaderError, listing
from fd_loader.host.memory import raw
from fd_loader.loading.paddle_tensors import download, materialize
from fd_loader.plugin.live_experts import is_moe, live_range
from fd_loader.plugin.live_parameters import own_parameters

LAYER_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)
"""What FastDeploy's layers and Paddle raise for a tensor that is empty or does not fit."""

_FUSED = ({"q", "k", "v"}, {"gate", "up"}, {"q_a", "kv_a"})
_WRITERS = ("copy_", "set_value")

_UNUSED = {"PaddleOCRVLForConditionalGeneration": "visual.vision_model.head."}
"""By model class: a block that is built and never run, and that the published checkpoint does not fill."""


@dataclass
class _Writes:
    """What one parameter was given."""

    layer: Any
    parameter: weakref.ref[Any]
    """Weak, since a parameter that its layer replaces must give up its memory at once."""
    loader: Callable[..., Any] | None
    prefilled: bool
    """Whether the constructor gave it storage. If so, having storage is no sign that it was loaded."""
    written: bool = False
    pieces: defaultdict[int | None, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    """For each expert, or None: the shard ids that its loader saw."""


class Audit:
    """One model's parameters, from just after it is built."""

    def __init__(self, model: Any, fd_config: Any) -> None:
        self._model, self._fd_config = model, fd_config
        self._unused = tuple(_UNUSED[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in _UNUSED)
        layers = dict(model.named_sublayers(include_self=True))
        self._records = {
            name: _Writes(
                layers[name.rpartition(".")[0]],
                weakref.ref(parameter),
                getattr(parameter, "weight_loader", None),
                parameter._is_initialized(),
            )
            for name, parameter in self._needed().items()
        }

    def load_weights(self, pairs: Iterable[tuple[str, Any]], *, skip_initializers: bool) -> list[str]:
        """Run the v1 model's `load_weights`, and return the names that it took.

        Loaders initialize a parameter before they fill it, the embedding with random numbers. For a model that is known
        to overwrite all of it, `skip_initializers` gives it bare memory instead.
        """
        taken: list[str] = []
        current = None

        def tracked() -> Iterator[tuple[str, Any]]:
            nonlocal current
            for name, tensor in pairs:
                taken.append(name)
                current = f"{name} of shape {list(tensor.shape)}"
                yield name, tensor
                current = None

        try:
            with self.watching(skip_initializers):
                self._model.load_weights(tracked())
        except LAYER_ERRORS as error:
            if current:
                raise LoaderError(f"{type(self._model).__name__} cannot take {current}: {error}") from error
            if not isinstance(error, LoaderError):  # such as a head that is tied to an empty embedding
                self._check(final=False)
            raise
        self._check(final=False)  # the final pass would fail on a missing piece, or hide it
        return taken

    def finish(self, final_pass: Callable[[], object] = lambda: None) -> None:
        """Run what derives the remaining parameters, and raise unless all are then complete."""
        try:
            final_pass()
        except LAYER_ERRORS:
            self._check(final=True)
            raise
        self._check(final=True)
        for name, parameter in self._model.named_parameters():
            if name.startswith(self._unused) and not parameter._is_initialized():  # so that it can be saved and moved
                materialize(name, parameter)
                parameter.detach().zero_()

    @contextmanager
    def watching(self, skip_initializers: bool = False) -> Iterator[None]:
        """Record what each parameter is given during the block, through its loader or directly."""
        for name, record in self._records.items():
            _watch(name, record, skip_initializers)
        try:
            yield
        finally:
            for record in self._records.values():
                _unwatch(record)

    def _needed(self) -> dict[str, Any]:
        parameters = own_parameters(self._model, self._fd_config)
        return {name: p for name, p in parameters.items() if not name.startswith(self._unused) and 0 not in p.shape}

    def _check(self, *, final: bool) -> None:
        """Before the final pass, an empty parameter without a loader may still be one that it derives."""
        problems = {name: gap for name, record in self._records.items() if (gap := _missing_piece(record))}
        loaded_peers = {_without_layer(name) for name, record in self._records.items() if record.written}
        for name, parameter in self._needed().items():
            record = self._records.get(name)
            if not parameter._is_initialized():
                if final or hasattr(parameter, "weight_loader"):
                    problems.setdefault(name, "never loaded")
            elif record and record.parameter() is parameter and record.prefilled and not record.written:
                # Constructors also make constants, which hold a value and which no other layer loads.
                if final and (_without_layer(name) in loaded_peers or not raw(download(parameter)).any()):
                    problems.setdefault(name, "never loaded")
            elif final and getattr(parameter, "tensor_track", None) is not None:  # quantizing would have replaced it
                problems.setdefault(name, "not quantized")
        if problems:
            named = listing((f"{name} ({problem})" for name, problem in problems.items()), 12)
            raise LoaderError(f"the checkpoint leaves {len(problems)} parameter(s) incomplete: {named}")


def _watch(name: str, record: _Writes, bare: bool) -> None:
    def write(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        record.written = True
        return method(record.parameter(), *args, **kwargs)

    watched: Any = record.parameter()
    for writer in _WRITERS:
        setattr(watched, writer, functools.partial(write, getattr(type(watched), writer)))
    if (loader := record.loader) is None:
        return

    @functools.wraps(loader)  # model classes read its signature
    def load(parameter: Any, tensor: Any, *rest: Any, **named: Any) -> Any:
        ids = [*rest, *named.values()]
        expert = next((value for value in ids if isinstance(value, int)), None)
        record.pieces[expert].add(next((value for value in ids if isinstance(value, str)), None))
        record.written = True
        if bare:
            materialize(name, parameter)
        return loader(parameter, tensor, *rest, **named)

    watched.weight_loader = load


def _unwatch(record: _Writes) -> None:
    if (parameter := record.parameter()) is None:
        return
    for writer in _WRITERS:
        delattr(parameter, writer)
    if record.loader:
        parameter.weight_loader = record.loader


def _missing_piece(record: _Writes) -> str | None:
    # Only a layer with a loader of its own takes pieces. ERNIE-VL passes a shard id for its routers too.
    if not inspect.ismethod(record.loader):
        return None
    pieces = record.pieces
    by_expert = is_moe(record.layer) and pieces and None not in pieces
    for expert in live_range(record.layer) if by_expert else pieces:
        given = pieces.get(expert)
        if not given:
            return f"lacks expert {expert}"
        for group in _FUSED:
            if None not in given and given < group:
                return f"lacks {listing(sorted(group - given))}{'' if expert is None else f' of expert {expert}'}"
    return None


def _without_layer(name: str) -> str:
    """What a parameter's name has in common with its peers' in other layers."""
    return re.sub(r"\.[0-9]+\.", ".", name)
