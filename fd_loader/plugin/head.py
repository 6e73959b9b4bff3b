"""Keeping a checkpoint's own `lm_head.weight`, which FastDeploy's tied models would overwrite with the embedding."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from fd_loader.checkpoint.reading import Checkpoint, Rank, open_checkpoint
from fd_loader.errors import LoaderError
from fd_loader.loading.delivery import load_into
from fd_loader.loading.paddle_tensors import numpy_dtype
from fd_loader.plugin.settings import placement_of, setting
from fd_loader.tensor.lazy import pad

_NAME = "lm_head.weight"
_STORED = re.compile(r"(?:[a-zA-Z_]\w*\.)*lm_head\.weight")


def with_stored_head(checkpoint: Checkpoint, model: Any, fd_config: Any) -> Checkpoint:
    """Untie a model whose head is stored, and give that head the name and the orientation that its layer takes.

    Tied models store it in the embedding's orientation, and the default loader would reshape it, not transpose it.
    """
    name = min(filter(_is_head, checkpoint.ranks[0].tensors), key=len, default=None)
    if name is None or _parameter(model) is None:
        return checkpoint
    for layer in model.sublayers(include_self=True):  # only their loading reads the flag
        if getattr(layer, "tie_word_embeddings", False):
            layer.tie_word_embeddings = False
    hidden, inputs = fd_config.model_config.hidden_size, -1 if _is_torch(fd_config) else 0

    def with_head(rank: Rank) -> Rank:
        head = rank.tensors.get(name)
        transposed = head is not None and head.ndim == 2 and head.shape[inputs] != hidden and hidden in head.shape
        if head is None or (name == _NAME and not transposed):
            return rank
        others = {key: tensor for key, tensor in rank.tensors.items() if key != name}
        return replace(rank, tensors={**others, _NAME: head.transpose() if transposed else head})

    return replace(checkpoint, ranks=list(map(with_head, checkpoint.ranks)))


def restore_stored_head(model: Any, fd_config: Any) -> None:
    """For a tied model that something else has loaded: put the stored head back over the copy of the embedding."""
    if not getattr(model, "tie_word_embeddings", False) or (parameter := _parameter(model)) is None:
        return
    try:
        checkpoint = open_checkpoint(Path(fd_config.model_config.model).absolute())
    except (AttributeError, LoaderError):  # the caller's weights came from somewhere else
        return
    placement, checkpoint = placement_of(fd_config), with_stored_head(checkpoint, model, fd_config)
    if (head := checkpoint.rank(placement.tp_size, placement.tp_rank).tensors.get(_NAME)) is None:
        return
    head, width = head.transpose() if _is_torch(fd_config) else head, parameter.shape[1]
    if len(checkpoint.ranks) == 1:
        head = pad(head, 1, width * placement.tp_size)
        head = head.narrow(1, width * placement.tp_rank, width * (placement.tp_rank + 1))
    dtype = numpy_dtype(parameter)
    load_into({_NAME: parameter}, {_NAME: head.astype(head.dtype if dtype is None else dtype)}, progress=False)


def _is_head(name: str) -> bool:
    """Whether this is the main model's head: any prefix will do, except one with a layer number."""
    return name.endswith(_NAME) and bool(_STORED.fullmatch(name))


def _parameter(model: Any) -> Any:
    return setting(model, "lm_head.linear.weight")


def _is_torch(fd_config: Any) -> bool:
    return bool(setting(fd_config, "model_config.model_format") == "torch")
