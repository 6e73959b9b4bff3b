"""The experts of a live model: which it has room for, and under which numbers it takes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fd_loader.errors import LoaderError
from fd_loader.placement import Placement
from fd_loader.planning.expert_slots import experts_in, require_equal_shares
from fd_loader.planning.share import Share
from fd_loader.planning.weights import Weight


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
    usual = tuple(experts_in(range(len(tables[0])), [count]))
    return replace(
        placement, redundant_experts=len(usual) - count, expert_map=None if set(tables) == {usual} else tables
    )


def absent_experts(model: Any) -> dict[int | str, set[int]]:
    """For each MoE layer, the experts for which this rank has no slot."""
    absent: dict[int | str, set[int]] = {}
    for name, layer in moe_layers(model).items():
        held = experts_in(live_range(layer), [layer.num_experts], _table(layer))
        absent[name] = set(_table(layer) or range(layer.num_experts)).difference(held)
    return absent


def _table(layer: Any) -> tuple[int, ...]:
    """The expert in each slot of all ranks, if a balancer decides that."""
    manager = getattr(layer, "redundant_table_manger", None)
    if manager is None:
        return ()
    return tuple(manager.get_ep_rank_to_expert_id_list_by_layer(layer.layer_idx)[0].tolist())


def is_rearranged(placement: Placement) -> bool:
    return bool(placement.redundant_experts) or placement.expert_map is not None


def by_slot(weights: Iterable[Weight], share: Share) -> Iterator[Weight]:
    """Number each expert by its slots. The v1 loader knows no table, and puts expert j into slot j."""
    for weight in weights:
        if weight.expert is None or weight.layer is None or not is_rearranged(share.placement):
            yield weight
            continue
        slots = share.experts.slots(weight.layer)
        for slot, held in enumerate(slots, share.placement.ep_rank * len(slots)):
            if held == weight.expert:
                yield weight._replace(name=weight.name.replace(f".experts.{held}", f".experts.{slot}", 1))
