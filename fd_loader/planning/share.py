"""One rank's share of a model: which weights it holds, and which part of each. Every layout starts from this."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.planning.completeness import Completeness
from fd_loader.planning.cutter import Cutter
from fd_loader.planning.experts import Experts
from fd_loader.planning.kv_scales import check_scales, is_scale, scales_from_file
from fd_loader.planning.selection import Selection
from fd_loader.planning.survey import Bank, Section, Survey
from fd_loader.sharding.modules import InexactCutError, Kind
from fd_loader.sharding.packing import Packing, ShapeError
from fd_loader.sharding.placement import Placement
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import concat, pad

VOCABULARY_STEP = 64
DRAFT_FOLDER = "mtp"
_MOST_TP = 128  # for suggestions only


class Share:
    """`selected` holds the rank's weights as stored, and `weights` holds them cut."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        *,
        pad_vocab: bool = False,
        whole_experts: bool = False,
        qkv_end_to_end: bool = False,
        survey: Survey | None = None,
    ) -> None:
        self.checkpoint = checkpoint = _draft_folder(checkpoint) if placement.draft else checkpoint
        self._whole_experts = whole_experts
        self.config = checkpoint.config
        self.placement = placement
        self._pad_vocab = pad_vocab
        self._qkv_end_to_end = qkv_end_to_end
        rank = checkpoint.rank(placement.tp_size, placement.tp_rank)
        self.file_scales = scales_from_file(self.config, rank.folder, checkpoint.folder)
        tensors = {**rank.tensors, **self.file_scales} if self.file_scales else rank.tensors
        self.survey = survey or Survey(tensors, self.config)
        section = self._section()
        self.experts = Experts(self.survey, section, placement)
        self._selection = Selection(self.survey, section, placement)
        self.stage_layers = self._selection.stage_layers
        if survey is None:  # or an earlier share has made these checks, which are the same for every rank
            Completeness(self.survey, section, self.experts, checkpoint.folder).check()
            self._check_head()
            check_scales(self.survey, section, checkpoint, placement)
        self.selected = list(self._select())
        stored = (placement.tp_size, placement.tp_rank) if len(checkpoint.ranks) > 1 else (1, 0)
        self.cutter = Cutter(Packing(self.config), self.selected, stored)
        self._check_shapes()

    @cached_property
    def weights(self) -> list[Weight]:
        try:
            return [self.cut(weight) for weight in self.selected]
        except InexactCutError as error:
            ways = f"TP sizes that work: {listing(self.tp_sizes(), 16)}"
            if self.experts.counts and self.placement.ep_size == 1:
                ways += "; with expert parallelism, routed experts stay whole"
            raise InexactCutError(f"{error}. {ways}") from None

    @property
    def tied(self) -> bool:
        return self._selection.tied

    @property
    def has_draft(self) -> bool:
        return _holds_weights(self.survey.draft) or (self.checkpoint.folder / DRAFT_FOLDER).is_dir()

    def cut(self, weight: Weight, placement: Placement | None = None) -> Weight:
        placement = placement or self.placement
        module = weight.module
        routed = weight.expert is not None or bool(module and module.routed)
        size, rank = placement.expert_tp if routed else (placement.tp_size, placement.tp_rank)
        if routed and self._whole_experts:
            return weight
        if module is None or weight.lacks_rule:
            if size > 1 and len(self.checkpoint.ranks) == 1 and not weight.suits_every_rank:
                raise self.survey.no_rule(weight, f"how to cut it for {size} ranks", "load it with tp_size 1")
            return weight
        if placement.sequence_parallel and module.whole_with_sequences:
            if placement.draft or (weight.layer or 0) >= self.survey.model.sequence_parallel_from:
                size, rank = 1, 0
        if self._pad_vocab and module.kind in (Kind.EMBEDDING, Kind.HEAD):
            weight = self._padded(weight, size)
        weight = self.cutter.cut(weight, size, rank)
        return self.cutter.end_to_end(weight) if self._qkv_end_to_end and module.runs != 1 else weight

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

    def _section(self) -> Section:
        draft = self.placement.draft
        section = self.survey.draft if draft else self.survey.main
        if surplus := self.survey.surplus_layers():
            raise LoaderError(
                f"{self.checkpoint.folder} has layer {listing(surplus)}, which is no draft (MTP) block, and its config "
                f"has num_hidden_layers {self.config.get('num_hidden_layers')}; use the config of these weights"
            )
        if _holds_weights(section):
            return section
        way_out = "; load its draft block with draft=True" if self.has_draft and not draft else ""
        raise LoaderError(
            f"{self.checkpoint.folder} holds no {'draft (MTP) block' if draft else 'main model'}{way_out}"
        )

    def _check_head(self) -> None:
        headless = not self.placement.draft and self._selection.embedding and not self._selection.head
        generates = (self.config.architecture or "CausalLM").endswith(("CausalLM", "Generation"))
        if headless and generates and not self.tied:
            raise LoaderError(
                f"{self.checkpoint.folder} has no lm_head.weight, and its config has tie_word_embeddings false; "
                "restore the tensor, or set the flag if the head is the embedding"
            )

    def _check_shapes(self) -> None:
        try:
            for weight in self.cutter.samples:
                self.cutter.check(weight)
            self.cutter.check_orientations()
        except ShapeError as error:
            if self.checkpoint.cut_ahead and len(self.checkpoint.ranks) == 1:
                raise LoaderError(f"{self.checkpoint.folder} has only rank 0, and lacks the others: {error}") from None
            raise

    def _select(self) -> Iterator[Weight]:
        yield from map(self.experts.own_part, self._selection.weights())
        for bank in self._selection.banks():
            owned = self.experts.owned(bank)
            yield from self._own_experts(bank, owned)
            yield from self.experts.others_scales(bank, owned)

    def _own_experts(self, bank: Bank, numbers: list[int]) -> Iterator[Weight]:
        for number in numbers:
            yield from self.survey.expert(bank, number, self.experts.group(number))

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
            axis = [axis.side for axis in form].index("out")
            name = weight.tensor_name(part)
            # Padding moves the boundaries between ranks, so rank folders are put together again first.
            pieces = [weight.parts[part]] if whole else [rank.tensors[name] for rank in self.checkpoint.ranks]
            parts[part] = pad(concat(pieces, axis), axis, form[axis].length(rows))
        return weight.changed(replace(module, outputs=(replace(span, count=rows, surplus="refuse"),)), parts)


def _holds_weights(section: Section) -> bool:
    """The file of KV scales may list a draft block that the checkpoint was published without."""
    return bool(section.banks) or not all(map(is_scale, section.weights))


def _draft_folder(checkpoint: Checkpoint) -> Checkpoint:
    """A draft block lies among the main model's tensors, or in `mtp/`."""
    folder = checkpoint.folder / DRAFT_FOLDER
    if not folder.is_dir() or any("mtp_block." in name for name in checkpoint):
        return checkpoint
    nested = open_checkpoint(folder)
    return nested if nested.config.values else replace(nested, config=checkpoint.config)
