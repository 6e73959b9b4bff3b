"""Which weights belong to a rank's pipeline stage and to its role."""

from __future__ import annotations

from functools import cached_property

from fd_loader.errors import LoaderError
from fd_loader.families import ties_by_default
from fd_loader.families.modules import Kind
from fd_loader.placement import Placement, divide
from fd_loader.planning.model_index import LayerExperts, ModelIndex, Submodel
from fd_loader.planning.weights import Weight


class Stage:
    """One stage's and role's part of the main model or the draft, before experts are chosen and anything is cut."""

    def __init__(self, index: ModelIndex, submodel: Submodel, placement: Placement) -> None:
        self._index = index
        self._submodel = submodel
        self._placement = placement
        outer = {weight.module.kind: weight for weight in submodel.weights if weight.module and weight.layer is None}
        self.embedding, head = outer.get(Kind.EMBEDDING), outer.get(Kind.HEAD)
        self.head = head if head and head.parts.keys() != {"bias"} else None  # a tied one may have its own bias

        items: list[Weight | LayerExperts] = [*submodel.weights, *submodel.expert_sets]
        found = sorted({item.layer for item in items if item.layer is not None})
        every = found if placement.draft or not index.config.layers else range(index.config.layers)
        if placement.pp_size > max(1, len(every)):
            raise LoaderError(f"{len(every)} layers cannot be shared among {placement.pp_size} pipeline stages")
        self.layers = [every[n] for n in divide(len(every), placement.pp_size, placement.pp_rank)]
        self._elsewhere = set(every).difference(self.layers)

    @cached_property
    def tied(self) -> bool:
        """Whether the head is the embedding. A stored head is the head, whatever the config says."""
        return self.head is None and self._index.config.flag("tie_word_embeddings", ties_by_default(self._index.config))

    def weights(self) -> list[Weight]:
        return [weight for weight in self._submodel.weights if self._on_stage(weight) and self._has_role(weight)]

    def expert_sets(self) -> list[LayerExperts]:
        if self._placement.role == "attention":
            return []
        return [expert_set for expert_set in self._submodel.expert_sets if expert_set.layer not in self._elsewhere]

    def _on_stage(self, weight: Weight) -> bool:
        """Of what lies outside the layers, inputs go to the first stage and outputs to the last."""
        if weight.layer is not None:
            return weight.layer not in self._elsewhere
        first, last = self._placement.pp_rank == 0, self._placement.pp_rank == self._placement.pp_size - 1
        if first and last:
            return True
        if weight.key == "embed_tokens" and weight.module:
            return first or (last and self.tied)
        if weight.module and (weight.key in ("norm", "lm_head") or weight.key.startswith(self._index.model.tail)):
            return last
        if self._index.in_tower(weight):
            return first
        if weight.suits_every_rank and not self._index.no_rules:
            return True
        raise self._index.no_rule(weight, "which stage it belongs to", "load it with pp_size 1")

    def _has_role(self, weight: Weight) -> bool:
        role = self._placement.role
        if role == "all" or weight.layer is None:
            return True
        if weight.module:
            return weight.module.role in ("all", role)
        # What the family does not list belongs to the block that it lies in.
        block = weight.key.partition(".")[0]
        for key, module in self._index.model.of_layer(weight.layer).items():
            if key.partition(".")[0] == block and not self._index.no_rules:
                return module.role in ("all", role)
        raise self._index.no_rule(weight, "which role it belongs to", 'load it with role "all"')
