"""One rank's share of a model: which weights it holds, and which part of each. Every layout starts from this."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from fd_loader.checkpoint.kv_scales import FILE_NAME, SCALE_NAME, find_scales, read_scales
from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.planning.cutter import Cutter, distinct
from fd_loader.planning.experts import Experts, is_stack
from fd_loader.planning.survey import Bank, Survey
from fd_loader.sharding.modules import InexactCutError, Kind
from fd_loader.sharding.packing import Packing
from fd_loader.sharding.placement import Placement, divide
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import LazyTensor, concat, pad

log = logging.getLogger(__name__)

VOCABULARY_STEP = 64
_MOST_TP = 128  # for suggestions only


class Share:
    """`selected` holds the rank's weights as stored, and `weights` holds them cut."""

    def __init__(
        self, checkpoint: Checkpoint, placement: Placement, *, pad_vocab: bool = False, whole_experts: bool = False
    ) -> None:
        self.checkpoint = checkpoint = _draft_folder(checkpoint) if placement.draft else checkpoint
        self._whole_experts = whole_experts
        self.config = checkpoint.config
        self.placement = placement
        self._pad_vocab = pad_vocab
        self.survey = Survey(self._stored_tensors(), self.config)
        self._section = self.survey.draft if placement.draft else self.survey.main
        if not self._section.weights and not self._section.banks:
            raise LoaderError(
                f"{checkpoint.folder} holds no {'draft (MTP) block' if placement.draft else 'main model'}"
                + (
                    "; load its draft block with draft=True"
                    if self.survey.draft.weights and not placement.draft
                    else ""
                )
            )
        self.experts = Experts(self.survey, self._section, placement)
        self._check_kv_scales()
        self.selected = list(self._select())
        stored = (placement.tp_size, placement.tp_rank) if len(checkpoint.ranks) > 1 else (1, 0)
        self.cutter = Cutter(Packing(self.config), self.selected, stored)

    @cached_property
    def weights(self) -> list[Weight]:
        try:
            return [self.cut(weight) for weight in self.selected]
        except InexactCutError as error:
            ways = f"TP sizes that work: {listing(self.tp_sizes(), 16)}"
            if self.experts.counts and self.placement.ep_size == 1:
                ways += "; with expert parallelism, routed experts stay whole"
            raise InexactCutError(f"{error}. {ways}") from None

    @cached_property
    def tied(self) -> bool:
        """Whether the head is the embedding. The config decides; if it is silent, a stored head does."""
        return self.config.flag("tie_word_embeddings", default=self._outer(Kind.HEAD) is None)

    def cut(self, weight: Weight, placement: Placement | None = None) -> Weight:
        placement = placement or self.placement
        module = weight.module
        routed = weight.expert is not None or bool(module and module.routed)
        size, rank = placement.expert_tp if routed else (placement.tp_size, placement.tp_rank)
        if routed and self._whole_experts:
            return weight
        if module is None or weight.lacks_rule:
            if size > 1 and len(self.checkpoint.ranks) == 1 and weight.has_matrix:
                raise self.no_rule(weight, f"how to cut it for {size} ranks", "load it with tp_size 1")
            return weight
        if placement.sequence_parallel and module.whole_with_sequences:
            if placement.draft or (weight.layer or 0) >= self.survey.model.sequence_parallel_from:
                size, rank = 1, 0
        if self._pad_vocab and module.kind in (Kind.EMBEDDING, Kind.HEAD):
            weight = self._padded(weight, size)
        return self.cutter.cut(weight, size, rank)

    def tp_sizes(self) -> list[int]:
        """The tensor-parallel sizes for which every weight of this share can be cut."""
        if len(self.checkpoint.ranks) > 1 or self.checkpoint.in_rank_folders:
            return [len(self.checkpoint.ranks)]
        samples = distinct(self.selected)
        sizes = []
        for size in range(1, _MOST_TP + 1):
            moe = {"moe_tp_size": 1, "moe_tp_rank": 0}
            try:
                for weight in samples:
                    self.cut(weight, replace(self.placement, tp_size=size, tp_rank=0, **moe))  # type: ignore[arg-type]
            except LoaderError:
                continue
            sizes.append(size)
        return sizes

    def _stored_tensors(self) -> dict[str, LazyTensor]:
        rank = self.checkpoint.rank(self.placement.tp_size, self.placement.tp_rank)
        path = find_scales(rank.folder, self.checkpoint.folder)
        cache_type = self.config.quantization.text("kv_cache_quant_type")
        if path and cache_type not in ("", "float8_e4m3fn"):
            log.warning("%s is for an FP8 KV cache, and is not used for one of type %s", path, cache_type)
            path = None
        self._scale_file = read_scales(path) if path else {}
        return {**rank.tensors, **self._scale_file}

    def _check_kv_scales(self) -> None:
        """Once any layer has scales from the file, or the cache is FP8, every layer needs one for K and one for V."""
        names = {
            name: (weight.layer, found[1])
            for weight in self._section.weights
            if weight.key.startswith("self_attn.cache")
            for name in map(weight.tensor_name, weight.parts)
            if (found := SCALE_NAME.fullmatch(name))
        }
        fp8 = self.config.quantization.text("kv_cache_quant_type") == "float8_e4m3fn"
        if not fp8 and names.keys().isdisjoint(self._scale_file):
            return
        present = set(names.values())
        for layer in self._layer_numbers:
            for side in "kv":
                if (layer, side) not in present:
                    raise LoaderError(
                        f"the FP8 KV cache has no {side.upper()} scale for layer {layer}: neither {FILE_NAME} nor the "
                        f"shards in {self.checkpoint.folder} hold its cache{side}_matmul.activation_scale"
                    )

    @cached_property
    def _layer_numbers(self) -> list[int]:
        items: list[Weight | Bank] = [*self._section.weights, *self._section.banks]
        found = {item.layer for item in items if item.layer is not None}
        return sorted(found) if self.placement.draft else list(range(self.config.layers or max(found, default=-1) + 1))

    @cached_property
    def stage_layers(self) -> list[int]:
        """The layers of this pipeline stage."""
        layers, stages = self._layer_numbers, self.placement.pp_size
        if stages > max(1, len(layers)):
            raise LoaderError(f"{len(layers)} layers cannot be shared among {stages} pipeline stages")
        return [layers[index] for index in divide(len(layers), stages, self.placement.pp_rank)]

    def _select(self) -> Iterator[Weight]:
        stage = set(self.stage_layers)
        for weight in self._section.weights:
            on_stage = self._on_stage(weight) if weight.layer is None else weight.layer in stage
            if on_stage and self._has_role(weight):
                yield self._resolved(weight)
        if self.placement.role != "attention":
            for bank in self._section.banks:
                if bank.layer in stage or bank.layer is None:
                    yield from self.experts.from_bank(bank)
        headless = not self.placement.draft and self._outer(Kind.EMBEDDING) and not self._outer(Kind.HEAD)
        generates = (self.config.architecture or "CausalLM").endswith(("CausalLM", "Generation"))
        if headless and generates and not self.tied:
            raise LoaderError(
                f"{self.checkpoint.folder} has no lm_head.weight, and its config has tie_word_embeddings false; "
                "restore the tensor, or set the flag if the head is the embedding"
            )

    def _resolved(self, weight: Weight) -> Weight:
        if is_stack(weight):
            return self.experts.from_stack(weight)
        if weight.module is None and self.placement.ep_size > 1 and weight.layer is not None:
            if any(tensor.ndim == 3 and tensor.shape[:1] == self.config.experts for tensor in weight.parts.values()):
                raise self.no_rule(weight, "whether it stacks the experts", "load it with ep_size 1")
        if weight is self._outer(Kind.HEAD) and self.tied and (embedding := self._outer(Kind.EMBEDDING)):
            table, stored = embedding.parts.get("weight"), weight.parts.get("weight")
            if table and stored and table.ndim == 2 and table.dtype == stored.dtype:
                for form in (table, table.transpose()):
                    if form.shape == stored.shape:
                        return weight.changed(weight.module, {**weight.parts, "weight": form})
        return weight

    def _outer(self, kind: Kind) -> Weight | None:
        return self._outer_weights.get(kind)

    @cached_property
    def _outer_weights(self) -> dict[Kind, Weight]:
        return {
            weight.module.kind: weight for weight in self._section.weights if weight.module and weight.layer is None
        }

    def _on_stage(self, weight: Weight) -> bool:
        """Whether something outside the layers belongs here: inputs to the first stage, outputs to the last."""
        first, last = self.placement.pp_rank == 0, self.placement.pp_rank == self.placement.pp_size - 1
        if first and last:
            return True
        if self.survey.no_rules:
            raise self.no_rule(weight, "which stage it belongs to", "load it with pp_size 1")
        if weight.key == "embed_tokens":
            return first or (last and self.tied)
        return last if weight.name in (f"{self.survey.root}norm", f"{self.survey.root}lm_head", "lm_head") else first

    def _has_role(self, weight: Weight) -> bool:
        role = self.placement.role
        if role == "all" or weight.layer is None:
            return True
        if weight.module:
            return weight.module.role in ("all", role)
        # What the family does not list belongs to the block that it lies in.
        block = weight.key.partition(".")[0]
        for key, module in self.survey.model.layer.items():
            if key.partition(".")[0] == block:
                return module.role in ("all", role)
        raise self.no_rule(weight, "which role it belongs to", 'load it with role "all"')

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

    def no_rule(self, weight: Weight, question: str, way_out: str) -> LoaderError:
        reason = self.survey.no_rules or f"the {self.survey.family} family has no such tensor"
        return LoaderError(f"{weight}: no rule says {question} ({reason}); {way_out}")


def _draft_folder(checkpoint: Checkpoint) -> Checkpoint:
    """A draft block lies among the main model's tensors, or in `mtp/`."""
    folder = checkpoint.folder / "mtp"
    if not folder.is_dir() or any("mtp_block." in name for name in checkpoint):
        return checkpoint
    nested = open_checkpoint(folder)
    return nested if nested.config.values else replace(nested, config=checkpoint.config)
