"""The experts of a live model: which it has room for, and under which numbers it takes them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fd_loader.errors import LoaderError
from fd_loader.planning.experts import is_stack
from fd_loader.planning.share import Share
from fd_loader.sharding.experts import require_equal_shares
from fd_loader.sharding.placement import Placement
from fd_loader.sharding.purposes import is_activation_scale
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import LazyTensor

_EXPERT = re.compile(r"(.*\.experts\.)([0-9]+)(\..*)", re.DOTALL)
_LAYER = re.compile(r"(?:layers|mtp_block)\.([0-9]+)\.")


def is_moe(layer: Any) -> bool:
    return hasattr(layer, "expert_id_offset") and hasattr(layer, "num_local_experts")


def moe_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_sublayers() if is_moe(layer)}


def live_range(layer: Any) -> range:
    """The expert numbers that a layer's own loader accepts."""
    return range(layer.expert_id_offset, layer.expert_id_offset + layer.num_local_experts)


def live_placement(model: Any, placement: Placement) -> Placement:
    """The placement with the balancer's table, which exists only once the model is built."""
    layers = moe_layers(model)
    if not layers:
        return placement
    tables = []
    for name, layer in layers.items():
        if not placement.redundant_experts:
            require_equal_shares(placement, [layer.num_experts])
        if table := _table(layer):
            tables.append(table)
        slots = len(table) or layer.num_experts + placement.redundant_experts
        if layer.num_local_experts * placement.ep_size != slots:
            raise LoaderError(
                f"{name} has {layer.num_local_experts} expert slots, and {slots} (with {placement.redundant_experts} "
                f"redundant) over {placement.ep_size} ranks need {slots / placement.ep_size:g}; this FastDeploy makes "
                "no room for redundant experts, so start it without them"
            )
    if not tables:
        return placement
    count = len(set(tables[0]))
    usual = tuple(slot % count for slot in range(len(tables[0])))
    return replace(
        placement, redundant_experts=len(usual) - count, expert_map=None if set(tables) == {usual} else tables
    )


def absent_experts(model: Any) -> dict[int | str, set[int]]:
    """For each MoE layer, the experts for which this rank has no slot."""
    absent: dict[int | str, set[int]] = {}
    for name, layer in moe_layers(model).items():
        experts = _table(layer) or range(layer.num_experts)
        absent[name] = set(experts) - {experts[slot % len(experts)] for slot in live_range(layer)}
    return absent


def _table(layer: Any) -> tuple[int, ...]:
    """The expert in each slot of all ranks, if a balancer decides that."""
    manager = getattr(layer, "redundant_table_manger", None)
    if manager is None:
        return ()
    return tuple(manager.get_ep_rank_to_expert_id_list_by_layer(layer.layer_idx)[0].tolist())


def unstacked(weight: Weight, share: Share) -> Iterator[Weight]:
    """A stack's experts under names of their own, which is the only way that FastDeploy's models take them."""
    if not weight.module or not is_stack(weight):
        yield weight
        return
    block, _, projection = weight.name.rpartition(".")
    module, slots = replace(weight.module, stacked=False), share.experts.slots(weight.layer)
    for slot, expert in enumerate(slots):
        parts = {part: t.select(0, slot) if t.shape[:1] == (len(slots),) else t for part, t in weight.parts.items()}
        yield Weight(f"{block}.{expert}.{projection}", weight.key, module, parts, {}, weight.layer, expert)


def keep_experts(tensors: Mapping[str, LazyTensor], owned: Collection[int]) -> dict[str, LazyTensor]:
    """Leave out the other experts' tensors, going by names alone. Their activation scales stay."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (found := _EXPERT.fullmatch(name)) or int(found[2]) in owned or is_activation_scale(name)
    }


def is_rearranged(placement: Placement) -> bool:
    return bool(placement.redundant_experts) or placement.expert_map is not None


def by_slot(tensors: Mapping[str, LazyTensor], share: Share) -> dict[str, LazyTensor]:
    """Number each expert by its slots. The v1 loader knows no table, and puts expert j into slot j."""
    placement = share.placement
    if not is_rearranged(placement):
        return dict(tensors)
    renamed = {}
    for name, tensor in tensors.items():
        expert, layer = _EXPERT.fullmatch(name), _LAYER.search(name)
        if not expert or not layer:
            renamed[name] = tensor
            continue
        slots = share.experts.slots(int(layer[1]))
        for slot, held in enumerate(slots, placement.ep_rank * len(slots)):
            if held == int(expert[2]):
                renamed[f"{expert[1]}{slot}{expert[3]}"] = tensor
    return renamed
