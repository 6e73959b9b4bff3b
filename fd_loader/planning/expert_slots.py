"""Which experts a rank holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

from fd_loader.errors import LoaderError, listing
from fd_loader.placement import Placement, divide


def local_experts(placement: Placement, counts: Sequence[int], slot_map: Sequence[int] | None) -> list[int]:
    """The expert in each of the rank's slots. Each group is shared out alone, and numbered after the last."""
    held: list[int] = []
    for group, count in enumerate(counts):
        if slot_map is not None:
            _check_map(count, placement.redundant_experts, slot_map)
        if (slots := count + placement.redundant_experts) < placement.ep_size:
            raise LoaderError(
                f"{slots} expert slots cannot be shared among {placement.ep_size} ranks; "
                f"use an EP size of at most {slots}, or {placement.ep_size - count} redundant experts"
            )
        held += experts_in(divide(slots, placement.ep_size, placement.ep_rank), counts[: group + 1], slot_map)
    return held


def experts_in(slots: Iterable[int], counts: Sequence[int], slot_map: Sequence[int] | None = None) -> list[int]:
    """The experts that some slots of the last of these groups hold. Without a map, slots go round its experts."""
    table, first = slot_map or range(counts[-1]), sum(counts[:-1])
    return [first + table[slot % len(table)] for slot in slots]


def layer_map(placement: Placement, layer: int, moe_layers: Sequence[int], layers: int) -> Sequence[int] | None:
    """A layer's row of the expert map, which has one for every layer, for every MoE layer, or one for all."""
    table = placement.expert_map
    if table is None or isinstance(table[0], int):
        return cast("Sequence[int] | None", table)
    rows = cast("Sequence[Sequence[int]]", table)
    if len(rows) == len(moe_layers):
        return rows[moe_layers.index(layer)]
    if len(rows) >= layers and layer < len(rows):
        return rows[layer]
    raise LoaderError(
        f"expert_map has {len(rows)} rows; it needs one for each of the {layers} layers "
        f"or for each of the {len(moe_layers)} that have experts"
    )


def require_equal_shares(placement: Placement, counts: Sequence[int]) -> None:
    """For engines that give every rank the same number of slots."""
    for count in counts:
        if short := -(count + placement.redundant_experts) % placement.ep_size:
            raise LoaderError(
                f"FastDeploy needs equal shares, and {count} + {placement.redundant_experts} redundant experts do not "
                f"divide among {placement.ep_size} ranks; use {placement.redundant_experts + short} redundant experts"
            )


def runs(indices: Iterable[int]) -> list[range]:
    """Consecutive indices merged: 6, 7, 0 gives 6:8 and 0:1."""
    merged: list[range] = []
    for index in indices:
        if merged and merged[-1].stop == index:
            merged[-1] = range(merged[-1].start, index + 1)
        else:
            merged.append(range(index, index + 1))
    return merged


def _check_map(count: int, redundant: int, slot_map: Sequence[int]) -> None:
    if unknown := sorted(set(slot_map).difference(range(count))):
        raise LoaderError(f"expert_map names expert {listing(unknown)}, and the model has experts 0 to {count - 1}")
    if absent := sorted(set(range(count)).difference(slot_map)):
        raise LoaderError(f"expert_map leaves out expert {listing(absent)}; each of the {count} needs a slot")
    if len(slot_map) != count + redundant:
        raise LoaderError(
            f"expert_map has {len(slot_map)} slots, not {count} + {redundant} redundant; "
            f"set redundant_experts to {len(slot_map) - count}"
        )
