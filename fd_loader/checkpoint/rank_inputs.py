"""Gathering all that one rank is planned from, so that planning itself never touches a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.kv_scales import ENDINGS, read_scales, scale_files
from fd_loader.checkpoint.quantization import modelopt_settings
from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.host.memory import Array
from fd_loader.pipeline.eager import read
from fd_loader.placement import Placement
from fd_loader.tensor.lazy import LazyTensor

DRAFT_FOLDER = "mtp"


@dataclass(frozen=True)
class RankInputs:
    checkpoint: Checkpoint
    """That of `mtp/`, if the rank is a draft that lies there."""
    placement: Placement
    tensors: Mapping[str, LazyTensor]
    """The stored tensors that the rank starts from, and `file_scales`."""
    file_scales: Mapping[str, LazyTensor]
    """The KV-cache scales of the rank folder's file, or else of the model's."""
    scale_values: Sequence[tuple[str, Array]]
    """Every copy of what may be a KV-cache scale, from the shards and from both files: a few bytes for each layer."""
    modelopt: Config
    """The settings that ModelOpt keeps in a file of its own."""
    has_draft_folder: bool


def rank_inputs(checkpoint: Checkpoint, placement: Placement) -> RankInputs:
    checkpoint = _with_draft(checkpoint) if placement.draft else checkpoint
    rank = checkpoint.rank(placement.tp_size, placement.tp_rank)
    files = list(map(read_scales, scale_files(checkpoint.config, rank.folder, checkpoint.folder)))
    scales = [(name, rank.tensors[name]) for name in rank.tensors if "experts." not in name and name.endswith(ENDINGS)]
    scales += [each for file in files for each in file.items()]
    values = read([tensor for _, tensor in scales]) if scales else []
    return RankInputs(
        checkpoint,
        placement,
        {**rank.tensors, **files[0]} if files else rank.tensors,
        files[0] if files else {},
        [(name, value) for (name, _), value in zip(scales, values, strict=True)],
        modelopt_settings(checkpoint.folder),
        (checkpoint.folder / DRAFT_FOLDER).is_dir(),
    )


def _with_draft(checkpoint: Checkpoint) -> Checkpoint:
    """A draft block lies among the main model's tensors, or in `mtp/`."""
    folder = checkpoint.folder / DRAFT_FOLDER
    if not folder.is_dir() or any("mtp_block." in name for name in checkpoint):
        return checkpoint
    nested = open_checkpoint(folder)
    return nested if nested.config.values else replace(nested, config=checkpoint.config)
