"""Refusing a model of a known family that lacks something, or has it twice. Every rank checks the whole model."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fd_loader.errors import LoaderError, listing
from fd_loader.families.blocks import TOGETHER, Modules
from fd_loader.families.modules import Module
from fd_loader.families.purposes import ROUTING_BIAS, is_activation_scale, is_positional, is_quantization_part
from fd_loader.planning.expert_choice import ExpertChoice
from fd_loader.planning.model_index import ModelIndex, Submodel
from fd_loader.planning.packing import MATRICES
from fd_loader.planning.weights import Weight
from fd_loader.tensor.block_types import block_type
from fd_loader.tensor.dtypes import FLOATS

_TOWER_BLOCK = re.compile(r"(.*\.(?:blocks|layers)\.)([0-9]{1,9})\.(.*)", re.DOTALL)
_NO_SCALES = re.compile(r"bias|[kv]_scale|weight_(?:shape|zero_point|g_idx|scale_2|global_scale)")
"""Parts that do not say what a code is worth, or only together with its block's scale."""

_Need = tuple[str, str]
"""What a module holds, and a part of it: `weight` for its values in any form, or a bias."""


@dataclass
class _Layer:
    weights: list[Weight] = field(default_factory=list)
    experts: list[tuple[str, int, list[Weight]]] = field(default_factory=list)
    """Of the experts that have tensors of their own, one of each form: its prefix, its group, its weights."""

    def __iter__(self) -> Iterator[Weight]:
        yield from self.weights
        for _, _, weights in self.experts:
            yield from weights


class Completeness:
    """The checks of one submodel, the main model or the draft."""

    def __init__(self, index: ModelIndex, submodel: Submodel, experts: ExpertChoice, folder: Path) -> None:
        self._index, self._folder = index, folder
        self._is_draft = submodel is index.draft
        self._with_experts = set(experts.layers)
        self._outside: list[Weight] = []
        self._layers: defaultdict[int, _Layer] = defaultdict(_Layer)
        for weight in submodel.weights:
            if not weight.is_kv_scale:
                (self._outside if weight.layer is None else self._layers[weight.layer].weights).append(weight)
        for expert_set in submodel.expert_sets:
            for number in experts.samples(expert_set) if expert_set.layer is not None else ():
                weights = list(index.expert(expert_set, number, group := experts.group(number)))
                self._layers[expert_set.layer or 0].experts.append((f"{expert_set.prefix}{number}.", group, weights))

    def check(self) -> None:
        if not self._is_draft:
            count = self._index.config.layers or max(self._layers, default=0) + 1
            if (absent := next((n for n in range(count) if n not in self._layers), None)) is not None:
                raise lacks(self._folder, f"layer {absent} of {count}")
            self._check_ends()
            self._check_towers()
        peers: defaultdict[int, dict[int, _Layer]] = defaultdict(dict)
        for number, layer in sorted(self._layers.items()):
            peers[id(self._index.model.of_layer(number))][number] = layer
        for layers in peers.values():
            self._check_needs(layers, self._index.model.of_layer(min(layers)))
            self._check_quantization(layers)
            self._check_unlisted(layers)

    def _check_ends(self) -> None:
        held = _held(weight for weight in self._outside if weight.key in ("embed_tokens", "norm", "lm_head"))
        stored = {weight.key for weight in self._outside if weight.parts.keys() != {"bias"}}  # a tied head may have one
        for name in ["embed_tokens", "norm", *stored & {"lm_head"}]:
            if (name, "weight") not in held:
                raise lacks(self._folder, f"{'' if name == 'lm_head' else self._index.root or ''}{name}.weight")

    def _check_towers(self) -> None:
        """The blocks of a vision tower are all alike."""
        towers: defaultdict[str, defaultdict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        for weight in self._outside:
            if self._index.in_tower(weight) and (found := _TOWER_BLOCK.fullmatch(weight.name)):
                towers[found[1]][int(found[2])].update(f"{found[3]}.{part}" for part in _parts(weight))
        vision = self._index.config.section("vision_config")
        for part in self._index.model.tower_parts if vision.values else ():
            if not any(part in f"{weight.name}." for weight in self._outside):
                raise lacks(self._folder, f"{part}* of its vision tower")
        depth = vision.size("depth", 0) or vision.size("num_hidden_layers", 0)
        for prefix, blocks in towers.items():
            expected = set[str]().union(*blocks.values())
            for number in range(max(depth, max(blocks) + 1)):
                if absent := sorted(expected - blocks[number]):
                    raise lacks(self._folder, listing(f"{prefix}{number}.{rest}" for rest in absent))

    def _check_needs(self, layers: Mapping[int, _Layer], listed: Modules) -> None:
        """A layer needs what the family asks of its kind, and whatever else of that kind its peers have."""
        modules = listed.values() if self._index.config.describes_model else ()
        needs = {(held, part): module for module in modules for held in module.holds for part in module.needs}
        for layer in layers.values():
            needs |= {need: weight.module for weight in layer if weight.module for need in _held([weight])}
        for companions in TOGETHER:
            if found := companions & needs.keys():
                needs |= dict.fromkeys(sorted(companions), needs[min(found)])
        for number, layer in layers.items():
            kinds, held = self._kinds(number, layer), _held(layer.weights)
            wanted = {need: module for need, module in needs.items() if module.layers in kinds}
            for prefix, group, weights in layer.experts:
                own = _held(weights, beside=held)
                if absent := [n for n, m in wanted.items() if m.routed and m.group == group and n not in own]:
                    raise lacks(
                        self._folder, listing(prefix + _spelled(need).removeprefix(_block(need)) for need in absent)
                    )
            apart = {group for _, group, _ in layer.experts}
            if absent := [n for n, m in wanted.items() if n not in held and not (m.routed and m.group in apart)]:
                raise lacks(self._folder, f"{listing(map(_spelled, absent))} in layer {number}")

    def _kinds(self, number: int, layer: _Layer) -> set[str]:
        kinds: set[str] = {weight.module.layers for weight in layer if weight.module and weight.module.holds}
        if not self._is_draft and number in self._index.model.sparse_layers:
            kinds.add("sparse")
        if "sparse" not in kinds:
            kinds.add("dense")
        return kinds | {"all", "draft"} if self._is_draft else kinds | {"all"}

    def _check_quantization(self, layers: Mapping[int, _Layer]) -> None:
        """Layers may be quantized in different ways, but matrices that are stored alike need the same scales."""
        forms: defaultdict[object, list[Weight]] = defaultdict(list)
        for weight in (weight for layer in layers.values() for weight in layer if weight.module):
            if part := _values(weight):
                forms[weight.key, part, weight.parts[part].dtype, weight.parts[part].shape].append(weight)
        for weights in forms.values():
            expected = set[str]().union(*(weight.parts for weight in weights))
            expected |= self._scales_of_form(weights[0], expected)
            for weight in weights:
                if absent := sorted(expected - weight.parts.keys()):
                    raise lacks(self._folder, listing(map(weight.tensor_name, absent)))

    def _scales_of_form(self, weight: Weight, stored: set[str]) -> set[str]:
        """What codes mean nothing without, in case no layer has it. Writers have many names for a scale."""
        part, settings = _values(weight) or "", self._index.config.quantization
        dtype, method = weight.parts[part].dtype, settings.text("quant_method")
        if part == "qweight" and method in ("gptq", "awq"):
            zeros = settings.flag("zero_point", default=True) and "scaled_zeros" not in stored
            return {"scales", *["qzeros"] * zeros, *["g_idx"] * settings.flag("desc_act")}
        if not settings.values or dtype in FLOATS.values() or block_type(dtype):
            return set()
        if any(not (is_activation_scale(other) or _NO_SCALES.fullmatch(other)) for other in stored - {part}):
            return set()
        blocked = part == "weight" and settings.get("weight_block_size")
        return {"scales" if part == "blocks" else "weight_scale_inv" if blocked else "weight_scale"}

    def _check_unlisted(self, layers: Mapping[int, _Layer]) -> None:
        """The family cannot say which layers need a tensor that it does not know. If most have it, all need it."""
        names = {number: set(_unlisted(layer.weights)) for number, layer in layers.items()}
        for sparse in (False, True):
            peers = sorted(number for number in names if (number in self._with_experts) == sparse)
            for name, count in Counter(name for number in peers for name in names[number]).items():
                if len(peers) / 2 < count < len(peers):
                    raise lacks(self._folder, f"{name} in layer {listing(n for n in peers if name not in names[n])}")


def lacks(folder: Path, what: str) -> LoaderError:
    return LoaderError(
        f"{folder} lacks {what}; restore the model's files and config, or read a part with `open_checkpoint`"
    )


def _values(weight: Weight) -> str | None:
    """The part that holds the matrix or vector itself. Packed formats have many names for it."""
    packed = (
        part
        for part, tensor in weight.parts.items()
        if tensor.ndim > 1 and tensor.dtype not in FLOATS.values() and not is_quantization_part(part)
    )
    return next((part for part in MATRICES if part in weight.parts), None) or next(packed, None)


def _parts(weight: Weight) -> Sequence[str]:
    return ["weight"] * bool(_values(weight)) + [part for part in ("bias", ROUTING_BIAS) if part in weight.parts]


def _held(weights: Iterable[Weight], beside: Mapping[_Need, Weight] = {}) -> dict[_Need, Weight]:
    held: dict[_Need, Weight] = {}
    for weight in weights:
        for need in ((each, part) for each in (weight.module or Module).holds for part in _parts(weight)):
            if other := held.get(need) or beside.get(need):
                raise LoaderError(f"both {other} and {weight} hold the model's {_spelled(need)}; remove one")
            held[need] = weight
    return held


def _unlisted(weights: Iterable[Weight]) -> Iterator[str]:
    for weight in weights:
        for name in (f"{weight.key}.{part}" for part in weight.parts if not weight.module):
            if not (is_positional(name) or is_quantization_part(name) or ".weight." in name):
                yield name


def _spelled(need: _Need) -> str:
    return ".".join(need).removesuffix(".weight")


def _block(need: _Need) -> str:
    return need[0].rpartition(".")[0] + "."
