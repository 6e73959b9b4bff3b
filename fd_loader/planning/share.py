"""One rank's share of a model: which weights it holds, and which part of each. Every layout starts from this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.rank_inputs import RankInputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.families.modules import InexactCutError, Kind
from fd_loader.placement import Placement
from fd_loader.planning.completeness import Completeness
from fd_loader.planning.cutter import Cutter
from fd_loader.planning.expert_choice import ExpertChoice, is_stack
from fd_loader.planning.kv_scale_checks import check_scales
from fd_loader.planning.model_index import LayerExperts, ModelIndex, Submodel
from fd_loader.planning.packing import Packing, ShapeError
from fd_loader.planning.stages import Stage
from fd_loader.planning.unknown_models import check_unknown_model
from fd_loader.planning.weights import Weight
from fd_loader.tensor.lazy import concat, pad

VOCABULARY_STEP = 64
_MOST_TP = 128  # for suggestions only
log = logger(__name__)


@dataclass(frozen=True, eq=False)
class Share:
    """What `share_of` gives. `selected` holds the rank's weights as stored, and `weights` holds them cut."""

    inputs: RankInputs
    index: ModelIndex
    experts: ExpertChoice
    stage_layers: tuple[int, ...]
    tied: bool
    """Whether the head is the embedding."""
    selected: tuple[Weight, ...]
    cutter: Cutter
    pad_vocab: bool
    whole_experts: bool
    """Routed experts are not cut, whatever the placement says."""
    qkv_end_to_end: bool
    """A fused matrix is rearranged, if need be, to hold all of Q, then K, then V."""

    @property
    def checkpoint(self) -> Checkpoint:
        return self.inputs.checkpoint

    @property
    def config(self) -> Config:
        return self.checkpoint.config

    @property
    def placement(self) -> Placement:
        return self.inputs.placement

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        try:
            return tuple(map(self.cut, self.selected))
        except InexactCutError as error:
            ways = f"TP sizes that work: {listing(self.tp_sizes(), 16)}"
            if self.experts.counts and self.placement.ep_size == 1:
                ways += "; with expert parallelism, routed experts stay whole"
            raise InexactCutError(f"{error}. {ways}") from None

    @property
    def has_draft(self) -> bool:
        return _has_draft(self.inputs, self.index)

    def cut(self, weight: Weight, placement: Placement | None = None) -> Weight:
        placement = placement or self.placement
        module = weight.module
        routed = weight.expert is not None or bool(module and module.routed)
        size, rank = placement.expert_tp if routed else (placement.tp_size, placement.tp_rank)
        if routed and self.whole_experts:
            return weight
        if module is None and self.index.model.whole_towers and self.index.in_tower(weight):
            return weight
        if module is None or weight.lacks_rule:
            if size > 1 and len(self.checkpoint.ranks) == 1 and not weight.suits_every_rank:
                raise self.index.no_rule(weight, f"how to cut it for {size} ranks", "load it with tp_size 1")
            return weight
        if placement.sequence_parallel and module.whole_with_sequences:
            if placement.draft or (weight.layer or 0) >= self.index.model.sequence_parallel_from:
                size, rank = 1, 0
        if self.pad_vocab and module.kind in (Kind.EMBEDDING, Kind.HEAD):
            weight = self._padded(weight, size)
        weight = self.cutter.cut(weight, size, rank)
        return self.cutter.end_to_end(weight) if self.qkv_end_to_end and module.runs != 1 else weight

    def unstacked(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        """The weights, with each expert of a stack as one of its own."""
        for weight in weights:
            if is_stack(weight) and not weight.lacks_rule:
                # Settled while it is a stack, since writers may lay stacks otherwise than their other matrices.
                yield from self.experts.unstacked(self.cutter.oriented(weight, self.cutter.input_first(weight)))
            else:
                yield weight

    def tied_head(self) -> Weight:
        """The embedding as a head. It is cut afresh, since only the embedding is always padded."""
        embedding = next(weight for weight in self.selected if weight.key == "embed_tokens" and weight.module)
        assert embedding.module
        head = self.cut(embedding.changed(replace(embedding.module, kind=Kind.HEAD), embedding.parts))
        return head._replace(name="lm_head", key="lm_head")

    def tp_sizes(self) -> list[int]:
        """The tensor-parallel sizes for which every weight of this share can be cut."""
        if self.checkpoint.cut_ahead:
            return [len(self.checkpoint.ranks)]
        sizes = []
        for size in range(1, _MOST_TP + 1):
            moe = {"moe_tp_size": 1, "moe_tp_rank": 0}
            try:
                for weight in self.cutter.samples:
                    self.cut(weight, replace(self.placement, tp_size=size, tp_rank=0, **moe))  # type: ignore[arg-type]
            except LoaderError:
                continue
            sizes.append(size)
        return sizes

    def _padded(self, weight: Weight, size: int) -> Weight:
        """FastDeploy pads the embedding always, and the head only when the ranks do not divide it."""
        module = weight.module
        assert module
        (span,) = module.outputs
        rows = span.count + -span.count % VOCABULARY_STEP
        if rows == span.count or (module.kind is Kind.HEAD and span.count % size == 0):
            return weight
        whole = self.cutter.is_whole(weight)
        local = weight if whole else weight.changed(module.local(size, self.placement.tp_rank), weight.parts)
        parts = {}
        for part, form in self.cutter.axes(local).items():
            if (axis := next((at for at, each in enumerate(form) if each.side == "out"), None)) is None:
                parts[part] = weight.parts[part]  # such as a scale of the inputs
                continue
            name = weight.tensor_name(part)
            # Padding moves the boundaries between ranks, so rank folders are put together again first.
            pieces = [weight.parts[part]] if whole else [rank.tensors[name] for rank in self.checkpoint.ranks]
            parts[part] = pad(concat(pieces, axis), axis, form[axis].length(rows))
        return weight.resized(replace(module, outputs=(replace(span, count=rows, surplus="refuse"),)), parts)


def share_of(
    inputs: RankInputs,
    *,
    pad_vocab: bool = False,
    whole_experts: bool = False,
    qkv_end_to_end: bool = False,
    checked: ModelIndex | None = None,
    among_experts: Callable[[LayerExperts, list[int]], list[int]] = lambda expert_set, owned: owned,
) -> Share:
    """Check the whole model, and select one rank's weights.

    The index of another rank's share of the same tensors, `checked`, spares sorting and checking them again.
    `among_experts` can leave some of the rank's experts out.
    """
    options = (pad_vocab, whole_experts, qkv_end_to_end)
    index = checked or ModelIndex(inputs.tensors, inputs.checkpoint.config)
    try:
        return _share(inputs, index, bool(checked), among_experts, options)
    except LoaderError as error:
        if checked or not index.is_tolerant or _is_incomplete(inputs, index):
            raise
        misfit = f"it does not fit the {index.family} family: {str(error).partition('; ')[0]}"
        try:
            share = _share(inputs, ModelIndex(inputs.tensors, index.config, misfit), False, among_experts, options)
        except LoaderError:
            raise error from None
    if not inputs.placement.draft:  # few of these families have rules for a draft
        log.warning("%s loads only whole or by expert, since %s", inputs.checkpoint.folder, misfit)
    return share


def _is_incomplete(inputs: RankInputs, index: ModelIndex) -> bool:
    """What no variant of a family explains. Without rules, nothing would notice an absent rank or embedding."""
    names = (weight.name for weight in index.main.weights if weight.layer is None)
    embeds = inputs.placement.draft or any("emb" in name or "wte" in name for name in names)
    return inputs.checkpoint.cut_ahead or not embeds


def _share(
    inputs: RankInputs,
    index: ModelIndex,
    checked: bool,
    among_experts: Callable[[LayerExperts, list[int]], list[int]],
    options: tuple[bool, bool, bool],
) -> Share:
    checkpoint, placement = inputs.checkpoint, inputs.placement
    submodel = _submodel(inputs, index)
    experts, stage = ExpertChoice(index, submodel, placement), Stage(index, submodel, placement)
    if not checked:
        if not index.no_rules:
            Completeness(index, submodel, experts, checkpoint.folder).check()
        elif not placement.draft:
            check_unknown_model(index, checkpoint.folder)
        _check_head(inputs, stage)
        check_scales(inputs, index, submodel)

    def select() -> Iterator[Weight]:
        yield from map(experts.own_part, stage.weights())
        for expert_set in stage.expert_sets():
            owned = experts.owned(expert_set)
            for number in among_experts(expert_set, owned):
                yield from index.expert(expert_set, number, experts.group(number))
            yield from experts.others_scales(expert_set, owned)

    selected = tuple(select())
    stored = (placement.tp_size, placement.tp_rank) if len(checkpoint.ranks) > 1 else (1, 0)
    cutter = Cutter(Packing(checkpoint.config), selected, stored)
    try:
        cutter.check_shapes()
    except ShapeError as error:
        if checkpoint.cut_ahead and len(checkpoint.ranks) == 1:
            raise LoaderError(f"{checkpoint.folder} has only rank 0, and lacks the others: {error}") from None
        raise
    return Share(inputs, index, experts, tuple(stage.layers), stage.tied, selected, cutter, *options)


def holds_weights(submodel: Submodel) -> bool:
    """The file of KV scales may list a draft block that the checkpoint was published without."""
    return bool(submodel.expert_sets) or not all(weight.is_kv_scale for weight in submodel.weights)


def _has_draft(inputs: RankInputs, index: ModelIndex) -> bool:
    return holds_weights(index.draft) or inputs.has_draft_folder


def _submodel(inputs: RankInputs, index: ModelIndex) -> Submodel:
    folder, draft = inputs.checkpoint.folder, inputs.placement.draft
    if surplus := index.surplus_layers():
        raise LoaderError(
            f"{folder} has layer {listing(surplus)}, which is no draft (MTP) block, and its config "
            f"has num_hidden_layers {index.config.get('num_hidden_layers')}; use the config of these weights"
        )
    if holds_weights(submodel := index.draft if draft else index.main):
        return submodel
    way_out = "; load its draft block with draft=True" if _has_draft(inputs, index) and not draft else ""
    raise LoaderError(f"{folder} holds no {'draft (MTP) block' if draft else 'main model'}{way_out}")


def _check_head(inputs: RankInputs, stage: Stage) -> None:
    headless = not inputs.placement.draft and stage.embedding and not stage.head
    generates = (inputs.checkpoint.config.architecture or "CausalLM").endswith(("CausalLM", "Generation"))
    if headless and generates and not stage.tied:
        raise LoaderError(
            f"{inputs.checkpoint.folder} has no lm_head.weight, and tie_word_embeddings is not true; "
            "restore the tensor, or set the flag if the head is the embedding"
        )
