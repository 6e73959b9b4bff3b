"""A line of text for each entry that was published. It outlives the entry, and so shows that one was deleted.

The entries that are left cannot show that: a node's cache may rightly hold only its own ranks.
"""

from __future__ import annotations

import re
from pathlib import Path

from fd_loader.cache.identity import Identity, path_text
from fd_loader.checkpoint.hashing import hash_value
from fd_loader.storage.files import opened

RECEIPT = re.compile(r"entry-([0-9a-f]{20})-([0-9a-f]{8})\.txt")
"""The key, and the model's tag."""


def tag_of(model: Path) -> str:
    return hash_value(path_text(model))[:8]


def write_receipt(cache: Path, identity: Identity) -> None:
    rank = identity.share.placement
    experts = f", EP rank {rank.ep_rank} of {rank.ep_size}" * (rank.ep_size > 1)
    text = f"TP rank {rank.tp_rank} of {rank.tp_size}{experts}, {identity.recipe}{', draft' * rank.draft}\n"
    if not (path := cache / f"entry-{identity.key}-{tag_of(identity.folder)}.txt").exists():  # it may be another user's
        path.write_text(text)


def read_receipt(path: Path) -> str:
    with opened(path) as (_, stream):
        return stream.read(200).decode(errors="replace").strip()
