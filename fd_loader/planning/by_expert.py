"""A rank's tensors sorted into those that every token needs and those of each routed expert."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fd_loader.planning.experts import is_stack
from fd_loader.planning.share import Share
from fd_loader.sharding.purposes import is_activation_scale, is_routing_bias
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import LazyTensor

Key = tuple[int, int]
"""A layer, and an expert's number in the whole model."""


@dataclass
class Expert:
    prefix: str
    """What its module is called, or would be if the checkpoint did not stack it: `model.layers.3.mlp.experts.17`."""
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    """By what follows the prefix: `up_proj.weight`."""


def by_expert(share: Share, planned: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], dict[Key, Expert]]:
    """The dense tensors and the experts of `planned`, which holds the share under the checkpoint's names."""
    share.experts.check_located()
    dense = dict(planned)
    experts: dict[Key, Expert] = {}
    for weight in share.weights:
        if weight.layer is None or not (weight.expert is not None or is_stack(weight)):
            continue
        for part in weight.parts:
            name = weight.tensor_name(part)
            if is_activation_scale(name) or is_routing_bias(name):  # needed before a token reaches any expert
                continue
            for number, block, tail, tensor in _members(share, weight, name, planned[name]):
                expert = experts.setdefault((weight.layer, number), Expert(f"{block}.experts.{number}"))
                expert.tensors[tail] = tensor
                dense.pop(name, None)
    return dense, experts


def _members(share: Share, weight: Weight, name: str, tensor: LazyTensor) -> Iterator[tuple[int, str, str, LazyTensor]]:
    """For each expert in a tensor: its number, the name of its MoE block, the name within it, and its part."""
    block, _, rest = name.partition(".experts.")
    if weight.expert is not None:
        yield weight.expert, block, rest.partition(".")[2], tensor
        return
    if not rest:  # Granite and Step3 stack experts directly in the block
        block = weight.name.rpartition(".")[0]
        rest = name.removeprefix(f"{block}.")
    slots = share.experts.in_stack(weight)
    if tensor.shape[:1] == (len(slots),):  # anything else is one scale for the whole stack
        for slot, number in enumerate(slots):
            yield number, block, rest, tensor.select(0, slot)
