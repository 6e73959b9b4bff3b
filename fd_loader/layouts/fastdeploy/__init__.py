"""The `fastdeploy` layout: the parameters of a loaded FastDeploy model, byte for byte.

The order of steps decides the bytes: cut for the rank, orient, fuse, quantize.
"""

from __future__ import annotations

from fd_loader.checkpoint.kv_scales import FP8_CACHE
from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.layouts.fastdeploy.decoder import add_draft, add_main_model
from fd_loader.layouts.fastdeploy.parameters import Parameters
from fd_loader.layouts.fastdeploy.quirks import QUIRKS, REWARD_QUIRKS
from fd_loader.placement import Placement
from fd_loader.planning.expert_slots import require_equal_shares
from fd_loader.planning.share import Share, share_of
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.lazy import LazyTensor


def share_for(checkpoint: Checkpoint, placement: Placement, recipe: Recipe) -> Share:
    """The rank's share as FastDeploy cuts it."""
    if placement.pp_size > 1 or placement.role != "all" or (placement.ep_size > 1 and placement.moe_tp_size > 1):
        raise LoaderError("FastDeploy has no pipeline stages, no attention or FFN roles, and no cut experts under EP")
    if recipe.kv_cache:
        checkpoint = checkpoint.with_kv_cache(recipe.kv_cache)
    share = share_of(rank_inputs(checkpoint, placement), pad_vocab=True, qkv_end_to_end=True)
    for counts in share.experts.layer_counts:
        require_equal_shares(placement, counts)
    return share


def tensors(share: Share, recipe: Recipe) -> dict[str, LazyTensor]:
    family = share.index.family or ""
    if share.index.no_rules or family not in QUIRKS:
        reason = share.index.no_rules or f"it is of the {family} family"
        raise LoaderError(f"the fastdeploy layout covers {listing(sorted(QUIRKS), 30)}, and not this model: {reason}")
    if not recipe.can_be_built or recipe.kv_cache not in (None, FP8_CACHE, "block_wise_fp8"):
        raise LoaderError(f"cannot produce {recipe.unsupported or f'the scales of a {recipe.kv_cache} KV cache'}")
    quirks, placement = REWARD_QUIRKS.get(share.config.architecture, QUIRKS[family]), share.placement
    if quirks.alternating_experts and placement.tp_size * placement.ep_size > 1:
        raise LoaderError(f"FastDeploy loads the float experts of {family} only on one rank, with no TP or EP")
    parameters = Parameters(share, recipe, quirks)
    (add_draft if share.placement.draft else add_main_model)(parameters)
    return parameters.finish()
