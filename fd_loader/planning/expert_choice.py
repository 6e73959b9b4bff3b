"""Choosing a rank's experts among a submodel's tensors."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate

from fd_loader.checkpoint.config import MOST_COUNT
from fd_loader.errors import LoaderError, listing
from fd_loader.families.modules import Kind, Module
from fd_loader.families.purposes import is_activation_scale, needed_by_all_ranks
from fd_loader.placement import Placement
from fd_loader.planning.expert_slots import layer_map, local_experts, runs
from fd_loader.planning.model_index import LayerExperts, ModelIndex, Submodel, expert_number
from fd_loader.planning.weights import Weight
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.dtypes import FLOATS
from fd_loader.tensor.lazy import LazyTensor, take

_ROUTES = re.compile(r"expert|moe|router|gate_inp|\.gate$")
_ROUTER = re.compile(r"\.(?:gate|router|ffn_gate_inp|gate_weight)\b")
_ALL_EXPERTS = "load it with ep_size 1, and no expert map or redundant experts"


class ExpertChoice:
    """The routed experts of the main model or the draft, and this rank's slots in each layer."""

    def __init__(self, index: ModelIndex, submodel: Submodel, placement: Placement) -> None:
        self._index = index
        self._placement = placement
        self._chooses = placement.ep_size > 1 or placement.redundant_experts > 0 or placement.expert_map is not None
        stacks = [weight for weight in submodel.weights if is_stack(weight)]
        routers = [weight for weight in submodel.weights if weight.module and weight.module.kind is Kind.ROUTER]
        self.layers = sorted(
            {expert_set.layer or 0 for expert_set in submodel.expert_sets} | {weight.layer or 0 for weight in stacks}
        )
        # A draft block has its own number of experts, which no config states.
        stated = () if placement.draft else index.config.experts
        self.counts = (stated or _count(submodel.expert_sets, stacks, routers)) if self.layers else ()
        """The experts of each group. If layers differ, the most that one has."""
        self._ends = list(accumulate(self.counts))
        self._own_counts: dict[int | str, int] = {}
        self._own_counts.update(index.config.experts_by_layer.items() if stated else ())
        self._find_own_counts(submodel, stacks)
        self._slots = cache(lambda counts, row: local_experts(placement, counts, row))
        hidden = index.no_rules and not self.layers and any(_ROUTES.search(w.name) for w in submodel.weights)
        self.unlocated = stated if hidden else ()
        """The experts that the config states, if no rule finds them. A dense model may state some and route nothing."""
        for expert_set in submodel.expert_sets:
            self._check_set(expert_set)
        for weight in stacks:
            if self._chooses or not weight.lacks_rule:
                self._check_stack(weight)
        for router in routers:
            self._check_router(router)
        if self._chooses:
            for weight in submodel.weights:
                if not is_stack(weight) and self._may_hold_experts(weight):
                    raise index.no_rule(weight, "whether it stacks the experts", _ALL_EXPERTS)
            self.check_located()

    def counts_in(self, layer: int | None, name: str = "") -> tuple[int, ...]:
        """The experts of each group in one layer. Outside the layers, a tensor's `name` says which block is meant."""
        count = self._own_counts.get(_block(name) if layer is None else layer)
        return (count,) if count else self.counts

    @property
    def layer_counts(self) -> list[tuple[int, ...]]:
        """Each `counts_in` that some layer has."""
        return sorted({self.counts_in(layer) for layer in self.layers})

    def slots(self, layer: int | None, name: str = "") -> list[int]:
        """The expert in each of this rank's slots."""
        row = layer_map(self._placement, layer or 0, self.layers, self._index.config.layers)
        return self._slots(self.counts_in(layer, name), row)

    def in_stack(self, weight: Weight) -> list[int]:
        """The experts that this rank keeps of a stacked weight, slot by slot."""
        numbers = self._stacked_numbers(weight)
        return [number for number in self.slots(weight.layer, weight.name) if number in numbers]

    def group(self, number: int) -> int:
        """Text and vision experts are numbered in one sequence, and are groups of their own."""
        return bisect_right(self._ends, number, hi=len(self._ends) - 1)

    def owned(self, expert_set: LayerExperts) -> list[int]:
        """The rank's experts, each once."""
        return sorted(set(self.slots(expert_set.layer, expert_set.prefix)))

    def samples(self, expert_set: LayerExperts) -> list[int]:
        """In each group, one expert for each set of tensors that its experts have."""
        samples = []
        for numbers in expert_set.names.forms.values():
            firsts = {bisect_left(numbers, start) for start in (0, *self._ends[:-1])}
            samples += [numbers[index] for index in sorted(firsts) if index < len(numbers)]
        return samples

    def others_scales(self, expert_set: LayerExperts, owned: Collection[int]) -> Iterator[Weight]:
        """Every rank needs all experts' activation scales."""
        if any(map(is_activation_scale, expert_set.names.tails)):
            for number in expert_set.names.keys() - owned:
                for weight in self._index.expert(expert_set, number, self.group(number)):
                    parts = [part for part in weight.parts if is_activation_scale(weight.tensor_name(part))]
                    if parts:
                        yield weight.changed(None, {part: weight.parts[part] for part in parts})

    def own_part(self, weight: Weight) -> Weight:
        """The rank's slots of a stacked weight, in order. Any other weight is whole."""
        if not (self._chooses and is_stack(weight)):
            return weight
        assert weight.module
        first, rows = self._stacked_numbers(weight).start, weight.module.rows
        slots = runs(number - first for number in self.in_stack(weight))
        kept = [range(run.start * rows, run.stop * rows) for run in slots]
        chosen = {part: take(weight.parts[part], 0, kept) for part in shared_out(weight)}
        return weight.changed(weight.module, {**weight.parts, **chosen})

    def unstacked(self, stack: Weight) -> Iterator[Weight]:
        """Each expert in the rank's part of a stack, once, named as if it had tensors of its own."""
        assert stack.module
        block, found, rest = f"{stack.name}.".partition(".experts.")
        if not found:  # Granite, Step3 and GGUF stack experts directly in the block
            block, _, rest = stack.name.rpartition(".")
        if not self._chooses:  # else it was checked before the rank's part was taken
            self._check_stack(stack)
        module, slots = _of_one_expert(stack.module), self.in_stack(stack)
        for expert, slot in {expert: slot for slot, expert in enumerate(slots)}.items():
            parts = {part: _in_slot(tensor, slot, len(slots), module.rows) for part, tensor in stack.parts.items()}
            name = f"{block}.experts.{expert}.{rest}".removesuffix(".")
            yield stack._replace(name=name, module=module, parts=parts, expert=expert)

    def check_located(self) -> None:
        if self.unlocated:
            raise LoaderError(
                f"no rule says which tensors hold the {sum(self.unlocated)} experts of the config "
                f"({self._index.no_rules}); {_ALL_EXPERTS}"
            )

    def _may_hold_experts(self, weight: Weight) -> bool:
        if weight.module and not weight.module.routed:
            return False
        if ".experts." in f"{weight.name}.":
            return bool(shared_out(weight))
        if weight.module or (weight.layer is None and self._index.root is not None):
            return False
        counts = set(self.counts or self._index.config.experts)
        shapes = [[size for size in tensor.shape if size > 1] for tensor in weight.parts.values()]
        return any(len(shape) > 2 and not counts.isdisjoint(shape) for shape in shapes)

    def _stacked_numbers(self, weight: Weight) -> range:
        """A family's stack holds one group."""
        counts = self.counts_in(weight.layer, weight.name)
        if weight.lacks_rule or not weight.module or weight.module.group >= len(counts):
            return range(sum(counts))
        return range(first := sum(counts[: weight.module.group]), first + counts[weight.module.group])

    def _find_own_counts(self, submodel: Submodel, stacks: Sequence[Weight]) -> None:
        """Without rules, a block has the experts that it stores if its router is for just those.

        A layer may have fewer than the config states, as after pruning. The config says nothing of a tower's blocks.
        """
        if not self._index.no_rules or len(self.counts) != 1:
            return
        stored = {(each.layer, _block(each.prefix)): each.names.last + 1 for each in submodel.expert_sets}
        for weight in stacks:
            stored |= {(weight.layer, _block(weight.name)): t.shape[0] for t in weight.parts.values() if t.ndim > 2}
        for (layer, block), count in stored.items():
            if count < self.counts_in(layer)[0] or (layer is None and self.counts[0] < count <= MOST_COUNT):
                beside = (w.named() for w in submodel.weights if f"{w.name}.".startswith(block) and not w.module)
                fitting = (name for each in beside for name, t in each.items() if t.ndim == 2 and count in t.shape)
                # A whole load takes any matrix for the router, since it is right whatever the count.
                if any(not self._chooses or _ROUTER.search(name, len(block) - 1) for name in fitting):
                    self._own_counts[block if layer is None else layer] = count

    def _check_stack(self, weight: Weight) -> None:
        assert weight.module
        count = len(self._stacked_numbers(weight))
        for part in shared_out(weight):
            if (shape := weight.parts[part].shape)[0] != count * weight.module.rows:
                raise LoaderError(f"{weight.tensor_name(part)} has shape {shape}, and should stack {count} experts")

    def _check_set(self, expert_set: LayerExperts) -> None:
        """No expert is absent, or has only some of the tensors of another in its group."""
        names, count = expert_set.names, sum(self.counts_in(expert_set.layer, expert_set.prefix))
        if names.last >= count:
            raise LoaderError(f"{expert_set.prefix}{names.last} is beyond the {count} experts of the config")
        absent = [] if len(names) == count else [next(n for n in range(count) if n not in names)]
        samples = self.samples(expert_set)
        for number in absent + samples:
            tails = set(names.get(number, ()))
            peers = [set(names[other]) for other in samples if self.group(other) == self.group(number)]
            if fuller := next((each for each in peers if tails < each), None if tails else {"*"}):
                lacking = listing(f"{expert_set.prefix}{number}.{tail}" for tail in sorted(fuller - tails))
                raise LoaderError(f"the checkpoint lacks {lacking}; restore the model's files")

    def _check_router(self, router: Weight) -> None:
        assert router.module
        if router.layer not in self.layers:
            raise LoaderError(f"layer {router.layer} has a router, {router}, and none of its experts")
        counts = self.counts_in(router.layer)
        count, width = counts[min(router.module.group, len(counts) - 1)], router.module.size("in")
        for part, tensor in router.parts.items():
            if part == "weight":
                packing = block.values if (block := block_type(tensor.dtype)) else 1
                quantized = not block and tensor.dtype not in FLOATS.values()
                fits = (
                    count in tensor.shape if quantized else tensor.shape in {(count, width // packing), (width, count)}
                )
            else:
                rows = len(router.module.holds)
                fits = not part.endswith("bias") or tensor.shape in {(rows, count), (rows * count,)}
            if not fits:
                raise LoaderError(
                    f"{router.tensor_name(part)} has shape {tensor.shape}, which does not fit {count} experts"
                    + (f" and the config's hidden size of {width}" if part == "weight" else "")
                )


def with_experts(tensors: Mapping[str, LazyTensor], owned: Container[int]) -> dict[str, LazyTensor]:
    """Leave out the other experts' tensors, going by names alone. Their activation scales stay."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if (number := expert_number(name)) is None or number in owned or is_activation_scale(name)
    }


def _block(name: str) -> str:
    """What the names of some experts and their router begin with."""
    block, found, _ = f"{name}.".partition(".experts.")
    return f"{block if found else name.rpartition('.')[0]}."


def _in_slot(tensor: LazyTensor, slot: int, slots: int, rows: int) -> LazyTensor:
    """One expert's part of a stacked tensor, or all of one that the experts share."""
    if tensor.shape[:1] != (slots * rows,):
        return tensor
    return tensor.select(0, slot) if rows == 1 else tensor.narrow(0, slot * rows, (slot + 1) * rows)


@lru_cache(maxsize=64)  # the cutter remembers its work by module, so equal ones must be the same one
def _of_one_expert(module: Module) -> Module:
    return replace(module, stacked=False)


def is_stack(weight: Weight) -> bool:
    """Whether it stacks experts. A scale that they share is named like such a weight, and is none."""
    return bool(weight.module and weight.module.stacked) and any(tensor.ndim > 1 for tensor in weight.parts.values())


def shared_out(weight: Weight) -> list[str]:
    """The parts of a stacked weight that ranks share out. All ranks need the others whole."""
    parts = (part for part, tensor in weight.parts.items() if tensor.shape not in ((), (1,)))
    return [part for part in parts if not needed_by_all_ranks(weight.tensor_name(part))]


def _count(expert_sets: Sequence[LayerExperts], stacks: Sequence[Weight], routers: Sequence[Weight]) -> tuple[int]:
    """The number of experts as the tensors show it. A router also counts those whose tensors are missing."""
    counts = [expert_set.names.last + 1 for expert_set in expert_sets]
    counts += [tensor.shape[0] for weight in stacks for tensor in weight.parts.values() if tensor.ndim > 1]
    for router in routers:
        if router.module and "weight" in router.parts and (width := router.module.size("in")):
            counts.append(router.parts["weight"].nbytes // router.parts["weight"].dtype.itemsize // width)
    if (count := max(counts)) > MOST_COUNT or not count:
        raise LoaderError(f"the checkpoint's tensors show {count} experts; a layer may have 1 to {MOST_COUNT}")
    return (count,)
