"""Which parts of a checkpoint make up a rank's state dict."""

from __future__ import annotations

from typing import Any

from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.families import family_of
from fd_loader.layouts import checkpoint as layout
from fd_loader.planning.share import share_of
from fd_loader.plugin import v0
from fd_loader.plugin.settings import placement_of, setting


def planned(checkpoint: Checkpoint, model_class: Any, fd_config: Any) -> v0.Planned:
    """Cut by the class's mappings, as the caller expects. Where those cannot do it, use the family's rules.

    Mappings cannot choose among stacked experts, or check rank folders against EP. And from Python 3.11 on,
    FastDeploy's own match no layer's weights.
    """
    parallel, in_folders = fd_config.parallel_config, len(checkpoint.ranks) > 1
    stored = checkpoint.rank(parallel.tensor_parallel_size, parallel.tensor_parallel_rank).tensors
    tensors, actions = v0.by_mappings(stored, model_class, fd_config, cut=not in_folders)

    by_expert = setting(parallel, "expert_parallel_size", 1) > 1 and hasattr(parallel, "expert_parallel_rank")
    cannot_choose = by_expert and (in_folders or any(tensor.ndim == 3 for tensor in stored.values()))
    cut = any(name in actions or tensors[name] is not stored[name] for name in tensors if ".self_attn." in name)
    failed_to_cut = not cut and parallel.tensor_parallel_size > len(checkpoint.ranks)
    if not family_of(checkpoint.config) or not (cannot_choose or failed_to_cut):
        return tensors, actions
    share = share_of(rank_inputs(checkpoint, placement_of(fd_config)))
    added_later = share.inputs.file_scales  # by `load_kv_cache_scale`
    return {name: tensor for name, tensor in layout.tensors(share).items() if name not in added_later}, {}
