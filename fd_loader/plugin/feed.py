"""The tensors that FastDeploy's v1 layers are given when there is no cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.families.modules import InexactCutError
from fd_loader.layouts import checkpoint as layout
from fd_loader.placement import Placement
from fd_loader.planning.expert_choice import is_stack, with_experts
from fd_loader.planning.kv_scale_checks import check_scales
from fd_loader.planning.model_index import ModelIndex
from fd_loader.planning.share import Share, share_of
from fd_loader.planning.weights import Weight, apply, translate
from fd_loader.plugin.kv_cache import as_parameters, own_heads_first, with_live_kv_cache
from fd_loader.plugin.live_experts import by_slot, is_rearranged, live_range, moe_layers
from fd_loader.plugin.settings import is_prequantized, on_cuda
from fd_loader.tensor.lazy import LazyTensor

TESTED_CLASSES = {
    *("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM", "Ernie4_5_MoeForCausalLM", "Ernie4_5_MTPForCausalLM"),
    *("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
    *("DeepseekV3ForCausalLM", "Glm4MoeForCausalLM", "Glm4MTPForCausalLM"),
}
"""Model classes whose parameters are the same from pieces cut ahead (`is_pre_sharded`) as from whole tensors."""


class Feed(NamedTuple):
    tensors: Mapping[str, LazyTensor]
    pre_sharded: bool = False


def feed(model: Any, fd_config: Any, checkpoint: Checkpoint, placement: Placement) -> Feed:
    checkpoint = with_live_kv_cache(checkpoint, fd_config)
    chosen = _planned(model, fd_config, checkpoint, placement) or _whole(model, checkpoint, placement)
    tensors = {**chosen.tensors, **own_heads_first(chosen.tensors, fd_config, placement)}
    return Feed(as_parameters(tensors, model), chosen.pre_sharded)


def _planned(model: Any, fd_config: Any, checkpoint: Checkpoint, placement: Placement) -> Feed | None:
    """Plan by the family's rules. An untested class gets None, unless rank folders or moved experts need the rules."""
    tested, in_folders = type(model).__name__ in TESTED_CLASSES, len(checkpoint.ranks) > 1
    if not (tested or in_folders or is_rearranged(placement)):
        return None
    share = share_of(rank_inputs(checkpoint, placement), pad_vocab=True, qkv_end_to_end=True)
    known = tested and not any(weight.lacks_rule and weight.has_matrix for weight in share.selected)
    # FastDeploy guesses the orientation from the config. Where the shapes show otherwise, they are turned to suit it.
    orientation = fd_config.model_config.model_format if known and not is_prequantized(fd_config) else None
    pre_sharded = (
        known
        and placement.tp_size > 1
        and hasattr(fd_config.load_config, "is_pre_sharded")
        and on_cuda()
        and not (placement.draft and placement.sequence_parallel)
        and (not is_prequantized(fd_config) or checkpoint.config.stores_fp8(routed=False))
        and can_cut(share)
    )
    if not pre_sharded and not in_folders:
        share = share_of(rank_inputs(checkpoint, replace(placement, tp_size=1, tp_rank=0)), qkv_end_to_end=True)
    weights = list(share.weights)
    if tested and share.tied and not placement.draft and not getattr(model, "tie_word_embeddings", False):
        weights.append(share.tied_head())
    if not pre_sharded and in_folders:
        weights = [_repeated(weight, share) for weight in weights]
    if stacked := known and any(map(is_stack, weights)):
        # FastDeploy's models take experts only one by one, and by names that end in their part.
        weights = list(share.unstacked(w._replace(suffixes={}) if is_stack(w) else w for w in weights))
    tensors = layout.tensors(
        share, list(by_slot(weights, share)), orientation=orientation, unfuse=pre_sharded or stacked
    )
    return Feed(tensors, pre_sharded)


def can_cut(share: Share) -> bool:
    """Whether every tensor has a rule. If not, the model, which may never use that tensor, must do the cutting."""
    try:
        return bool(share.weights)
    except LoaderError as error:
        if len(share.checkpoint.ranks) > 1 or isinstance(error, InexactCutError):
            raise
        return False


def _repeated(local: Weight, share: Share) -> Weight:
    """A rank folder's piece, repeated up to the whole shape, for a layer that insists on cutting it itself."""
    rules = share.index.model.top if local.layer is None else share.index.model.layer
    whole, module = rules.get(local.key), local.module
    if not whole or not module or not whole.cut or module is whole:
        return local
    runs, start = [], 0
    for full, own in zip(whole.spans(whole.cut), module.spans(whole.cut), strict=True):
        runs += [range(start, start + min(own.size, full.size - done)) for done in range(0, full.size, own.size)]
        start += own.size
    return local.changed(whole, apply(translate(module, share.cutter.axes(local), whole.cut, runs), local.parts))


def _whole(model: Any, checkpoint: Checkpoint, placement: Placement) -> Feed:
    inputs = rank_inputs(checkpoint, placement)
    index = ModelIndex(tensors := inputs.tensors, checkpoint.config)
    check_scales(inputs, index, index.draft if placement.draft else index.main)
    if placement.ep_size > 1 and (layers := moe_layers(model).values()):
        return Feed(with_experts(tensors, {number for layer in layers for number in live_range(layer)}))
    return Feed(tensors)
