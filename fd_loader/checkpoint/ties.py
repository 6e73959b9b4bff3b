"""Finding tied weights, which a pickle holds under each of their names and safetensors under one."""

from __future__ import annotations

from collections.abc import Mapping

from fd_loader.pipeline.eager import same_bytes
from fd_loader.tensor.lazy import LazyTensor, View

_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def tied_duplicates(tensors: Mapping[str, LazyTensor], tied: bool) -> dict[str, str]:
    """Each name that can be dropped, with the name under which its values stay."""
    heads = [name for name in tensors if name.endswith(_HEAD)]
    # A loader ties the head again only if the config lets it, and then from the embedding: that name must survive.
    droppable = heads if tied else []
    owners: dict[object, str] = {}
    duplicates = {}
    for name in [name for name in tensors if name not in heads] + droppable:
        view = tensors[name]
        if isinstance(view, View) and view.nbytes:
            place = (id(view.source), view.offset, view.shape, view.strides, view.dtype)
            if (owner := owners.setdefault(place, name)) != name:
                duplicates[name] = owner
    # In two shards, or saved by Paddle, the head is a copy.
    if embedding := next((name for name in tensors if name.endswith(_EMBEDDING) and name not in duplicates), None):
        for name in droppable:
            if name not in duplicates and _same_table(tensors[embedding], tensors[name]):
                duplicates[name] = embedding
    return duplicates


def _same_table(embedding: LazyTensor, head: LazyTensor) -> bool:
    turned = head.shape != embedding.shape
    return head.ndim == 2 and bool(head.nbytes) and same_bytes(embedding, head.transpose() if turned else head)
