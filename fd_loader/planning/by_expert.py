"""A rank's tensors sorted into those that every token needs and those of each routed expert."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from fd_loader.errors import LoaderError
from fd_loader.families.purposes import needed_by_all_ranks
from fd_loader.planning.expert_choice import is_stack, shared_out
from fd_loader.planning.share import Share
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
        own = weight.parts if weight.expert is not None else shared_out(weight)
        names = {part: name for part in own if not needed_by_all_ranks(name := weight.tensor_name(part))}
        weight = weight.changed(weight.module, {part: dense.pop(name) for part, name in names.items()})
        for each in [weight] if weight.expert is not None else share.experts.unstacked(weight):
            assert each.expert is not None
            block, _, rest = each.name.partition(".experts.")
            prefix = f"{block}.experts.{rest.partition('.')[0]}"
            for name, tensor in each.named().items():
                expert = experts.setdefault((weight.layer or 0, each.expert), Expert(prefix))
                if expert.prefix != prefix:
                    raise LoaderError(
                        f"{expert.prefix} and {prefix} are both expert {each.expert} of layer {weight.layer}; "
                        "use `load` instead"
                    )
                expert.tensors[name.removeprefix(f"{prefix}.")] = tensor
    return dense, experts
