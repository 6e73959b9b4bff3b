"""A stored head is the head. FastDeploy's tied models would overwrite it with the embedding."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fd_loader.checkpoint.reading import Checkpoint, Rank
from fd_loader.server.settings import setting

_NAME = "lm_head.weight"
_STORED = re.compile(r"(?:[a-zA-Z_]\w*\.)*lm_head\.weight")


def stored_head(names: Iterable[str]) -> str | None:
    """The main model's, under any prefix that is not a layer's."""
    return min((name for name in names if name.endswith(_NAME) and _STORED.fullmatch(name)), key=len, default=None)


def untie(model: Any) -> None:
    """The model, its head and its embedding each keep the flag, and only their loading reads it."""
    for layer in model.sublayers(include_self=True):
        if getattr(layer, "tie_word_embeddings", False):
            layer.tie_word_embeddings = False


def with_stored_head(checkpoint: Checkpoint, model: Any, fd_config: Any) -> Checkpoint:
    """Untie a model whose head is stored, and give that head the name and the orientation that its layer takes.

    Writers of tied models store it as the embedding lies, and the default loader would reshape it instead of turning.
    """
    name = stored_head(checkpoint.ranks[0].tensors)
    if name is None or setting(model, "lm_head.linear.weight") is None:
        return checkpoint
    untie(model)
    hidden = setting(fd_config, "model_config.hidden_size")
    inputs = -1 if fd_config.model_config.model_format == "torch" else 0

    def mended(rank: Rank) -> Rank:
        head = rank.tensors.get(name)
        turned = head is not None and head.ndim == 2 and head.shape[inputs] != hidden and hidden in head.shape
        if head is None or (name == _NAME and not turned):
            return rank
        others = {key: tensor for key, tensor in rank.tensors.items() if key != name}
        return replace(rank, tensors={**others, _NAME: head.transpose() if turned else head})

    return replace(checkpoint, ranks=list(map(mended, checkpoint.ranks)))
