"""Sorting a checkpoint's names into weights, layers and experts."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate

from fd_loader.checkpoint.config import MOST_COUNT, Config, MissingKeyError
from fd_loader.checkpoint.kv_scales import FASTDEPLOY_MODULES
from fd_loader.errors import LoaderError
from fd_loader.families import FAMILIES, TOLERANT, family_of, qkv_runs, with_class_defaults
from fd_loader.families.blocks import Model, Modules
from fd_loader.families.modules import Module
from fd_loader.families.stacks import NAMED_STACK, stacks_of
from fd_loader.planning.weights import Weight
from fd_loader.tensor.lazy import LazyTensor

_BLOCKS = r"(?:(?<=^transformer\.)|(?<=^language_model\.model\.))blocks"
"""Mostly a tower's, but DBRX calls its layers so, and transformers does when it saves Kimi K2.5."""
_LAYER = re.compile(rf"((?:.*?\.)?)(layers|mtp_block|blk|{_BLOCKS})\.([0-9]{{1,9}})\.(.*)", re.DOTALL)
_EMBEDDING = re.compile(r"((?:.*\.)?)embed_tokens\.\w+", re.DOTALL)
_DRAFT_MARKS = ("eh_proj", "enorm", "hnorm")
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_DRAFT_ONLY = re.compile(r"(?:^|\.)mtp(?:_emb_norm|_hidden_norm|_linear_proj)?\.")
_JOINED_PARTS = {
    "bias": "bias",
    "blocks": "blocks",
    "scales": "scales",
    **{part: part for part in ("weight_scale", "weight_scale_inv", "weight_scale_2", "input_scale")},
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}
"""Stacked tensors that are bare parameters add their part with an underscore: `down_proj_bias`."""

_ENDS = ("embed_tokens", "norm", "lm_head")


class ExpertNames(dict[int, list[str]]):
    """For each expert, what follows its number in its tensors' names. Layers that have the same share one of these."""

    def __init__(self, rests: frozenset[str]) -> None:
        self.strays: list[str] = []
        """What follows `experts.` in the names that have no expert's number."""
        for rest in sorted(rests):
            number, _, tail = rest.partition(".")
            if not (tail and number.isdecimal() and len(number) < 10):
                self.strays.append(rest)
            elif number == str(int(number)):
                self.setdefault(int(number), []).append(tail)
            else:
                raise LoaderError(f"a tensor named *.experts.{rest} spells expert {int(number)} as {number}; rename it")
        self.last = max(self, default=0)
        self.tails = set[str]().union(*self.values())
        self.forms: defaultdict[frozenset[str], list[int]] = defaultdict(list)
        """The experts that have each set of tensors."""
        for expert in sorted(self):
            self.forms[frozenset(self[expert])].append(expert)


@dataclass
class LayerExperts:
    """One layer's experts that have tensors of their own. Most belong to other ranks, so they stay names for now."""

    prefix: str
    """All that precedes an expert's number."""
    key: str
    layer: int | None
    names: ExpertNames


@dataclass
class Submodel:
    """The main model or the draft."""

    weights: list[Weight] = field(default_factory=list)
    expert_sets: list[LayerExperts] = field(default_factory=list)


class ModelIndex:
    """What a set of tensors is, by the rules of its family. Given a `misfit`, the reason why those do not apply."""

    def __init__(self, tensors: Mapping[str, LazyTensor], config: Config, misfit: str = "") -> None:
        self.tensors = tensors
        expert_sets, others = _expert_sets(tensors)
        key = next((tensors[name] for name in others if name.endswith("self_attn.k_proj.weight")), None)
        self.config = config = with_class_defaults(config, key.shape) if key and family_of(config) else config
        self.root = _root(others)
        # Some models borrow another's class, and rename all its tensors.
        borrowed = self.root is None and config.text("model_type") not in ("", *FAMILIES)
        self.family = None if borrowed else family_of(config)
        self.no_rules = misfit
        """Why the model has no rules, if it has none."""
        try:
            if not self.family:
                self.no_rules = f"model_type {config.text('model_type')!r} in {config.origin} is of no known family"
            elif not misfit:
                self.model = _with_writers_order(FAMILIES[self.family](config), config, self.root)
        except LoaderError as error:
            if not (isinstance(error, MissingKeyError) or self.is_tolerant):
                raise
            self.no_rules = str(error)
        if self.no_rules:
            self.model = Model(stacks_of(config))
        self.main, self.draft = Submodel(), Submodel()
        self._layers = config.layers
        self._spellings: dict[tuple[str, str, int], str] = {}
        self._parsed: dict[tuple[int, str], _Parsed] = {}
        self._sort(expert_sets, others)

    @property
    def is_tolerant(self) -> bool:
        """Whether it has rules that it may go without."""
        return self.family in TOLERANT and not self.no_rules

    def expert(self, expert_set: LayerExperts, number: int, group: int) -> Iterator[Weight]:
        """The weights of one expert."""
        found: dict[str, Weight] = {}
        for tail in expert_set.names.get(number, ()):
            parsed = self._in_layer(expert_set.layer, f"{expert_set.key}#{group}.{tail}")
            self._add(found, f"{expert_set.prefix}{number}.{tail}", parsed, expert_set.layer, number)
        return iter(found.values())

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Every weight of both submodels by name, all experts included."""
        ends = list(accumulate(self.config.experts))
        found = [*self.main.weights, *self.draft.weights]
        for expert_set in (*self.main.expert_sets, *self.draft.expert_sets):
            for number in expert_set.names:
                found += self.expert(expert_set, number, bisect_right(ends, number))
        return {weight.name: weight for weight in found}

    def in_tower(self, weight: Weight) -> bool:
        return not set(self.model.towers).isdisjoint(weight.name.split("."))

    def no_rule(self, weight: Weight, question: str, way_out: str) -> LoaderError:
        reason = self.no_rules or f"the {self.family} family has no such tensor"
        return LoaderError(f"{weight}: no rule says {question} ({reason}); {way_out}")

    def surplus_layers(self) -> list[int]:
        """The layers after the config's last that are no draft, nor cut off on purpose by `remove_tail_layer`."""
        stated = self.config.size("num_hidden_layers", 0)
        items = [(w.name, w.key, w.layer) for w in self.draft.weights if not w.key.startswith(FASTDEPLOY_MODULES)]
        items += [(expert_set.prefix, expert_set.key, expert_set.layer) for expert_set in self.draft.expert_sets]
        beyond = {
            n for name, _, n in items if n is not None and not _DRAFT_ONLY.search(name) and "mtp_block." not in name
        }
        drafts = {layer for _, key, layer in items if key in _DRAFT_MARKS}
        if self.no_rules or self.is_tolerant:  # its draft may be made of anything
            drafts.update(range(stated, stated + min(self.config.draft_layers, MOST_COUNT)))
        return sorted(layer for layer in beyond - drafts if layer >= stated)

    def _sort(self, expert_sets: Mapping[str, ExpertNames], others: list[str]) -> None:
        for prefix, names in expert_sets.items():
            if names:
                submodel, layer, key = self.place(prefix)
                submodel.expert_sets.append(LayerExperts(prefix, key, layer, names))
        main: dict[str, Weight] = {}
        draft: dict[str, Weight] = {}
        for name in others:
            submodel, layer, rest = self.place(name)
            parsed = self._outside(name) if layer is None else self._in_layer(layer, rest)
            if layer is None and parsed[1] and parsed[1].layers == "draft":  # ERNIE's `mtp_emb_norm.<layer>`
                layer = int(_NUMBER.findall(name)[-1])
            self._add(main if submodel is self.main else draft, name, parsed, layer)
        self.main.weights += _with_stacks_confirmed(main.values())
        self.draft.weights += _with_stacks_confirmed(draft.values())

    def place(self, name: str) -> tuple[Submodel, int | None, str]:
        """A name's submodel, its layer, and the rest of it."""
        submodel = self.draft if _DRAFT_ONLY.search(name) else self.main
        found = _LAYER.match(name)
        if not found:
            return submodel, None, name
        prefix, kind, number, rest = found.groups()
        if (first := self._spellings.setdefault((prefix, kind, int(number)), number)) != number:
            raise LoaderError(f"the checkpoint has both {prefix}{kind}.{first} and {prefix}{kind}.{number}; remove one")
        if kind == "mtp_block" or submodel is self.draft:
            return self.draft, int(number), rest
        if (
            self.root not in (None, prefix)
            and (kind, prefix) != ("blk", "")
            and not rest.startswith(FASTDEPLOY_MODULES)
        ):
            return self.main, None, name
        beyond = 0 < self._layers <= int(number) and (self.family or self.root is not None)
        return self.draft if beyond else self.main, int(number), rest

    def _in_layer(self, layer: int | None, rest: str) -> _Parsed:
        modules = self.model.of_layer(layer)
        if (parsed := self._parsed.get(key := (id(modules), rest))) is None:
            parsed = self._parsed[key] = _parse(rest, modules)
        return parsed

    def _outside(self, name: str) -> _Parsed:
        """A name outside the layers, under whatever prefix."""
        words = name.split(".")
        for first in range(len(words)):
            rest = ".".join(words[first:])
            for spelled in (rest, _NUMBER.sub("*", rest)):
                key, module, part, suffix = _parse(spelled, self.model.top)
                # A tower may have a `norm` too.
                if module and (key not in ("embed_tokens", "norm") or self.root in (None, name[: -len(rest)])):
                    return next((end for end in _ENDS if end in module.holds), key), module, part, suffix
        return _parse(name, {})

    def _add(
        self, found: dict[str, Weight], name: str, parsed: _Parsed, layer: int | None, expert: int | None = None
    ) -> None:
        key, module, part, suffix = parsed
        stem = name[: len(name) - len(suffix)]
        parts, suffixes = {part: self.tensors[name]}, {} if suffix == f".{part}" else {part: suffix}
        if (weight := found.get(stem)) and part not in weight.parts:
            found[stem] = weight._replace(parts={**weight.parts, **parts}, suffixes={**weight.suffixes, **suffixes})
        else:  # `x` beside `x.weight` is a weight of its own
            found[f"{name}\0" if weight else stem] = Weight(stem, key, module, parts, suffixes, layer, expert)


def expert_number(name: str) -> int | None:
    """Of a tensor named `….experts.<n>.…`, in any family or none."""
    number, _, tail = name.partition(".experts.")[2].partition(".")
    return int(number) if tail and number.isdecimal() and len(number) < 10 else None


def _expert_sets(names: Iterable[str]) -> tuple[dict[str, ExpertNames], list[str]]:
    """The numbered experts under each prefix, and all other names."""
    rests: defaultdict[str, list[str]] = defaultdict(list)
    others = []
    for name in names:  # the one loop over every rank's tensors: no regular expressions here
        head, _, rest = name.partition(".experts.")
        if rest:
            rests[head].append(rest)
        else:
            others.append(name)
    shared = cache(ExpertNames)
    expert_sets = {}
    for head, own in rests.items():
        word = "expert_" if own[0].startswith("expert_") and all(rest.startswith("expert_") for rest in own) else ""
        own = [rest.removeprefix(word) for rest in own] if word else own  # Switch and NLLB say `experts.expert_3`
        expert_sets[f"{head}.experts.{word}"] = shared(frozenset(own))
    return expert_sets, others + [prefix + rest for prefix, names in expert_sets.items() for rest in names.strays]


def _with_writers_order(model: Model, config: Config, root: str | None) -> Model:
    fused = model.layer.get(name := "self_attn.qkv_proj")
    if not fused or not fused.cut:
        return model
    return replace(
        model, layer=model.layer | {name: replace(fused, runs=qkv_runs(config, root, fused.outputs[1].count))}
    )


def _root(names: list[str]) -> str | None:
    """The decoder's prefix. Vision and audio towers number their layers too, but the decoder's lie by its embedding."""
    embeddings = [name for name in names if "embed_tokens." in name and not _LAYER.match(name)]
    roots = [found[1] for found in map(_EMBEDDING.fullmatch, embeddings) if found]
    with_layers = (root for root in roots if any(name.startswith(f"{root}layers.") for name in names))
    return next(with_layers, roots[0]) if roots else None


def _with_stacks_confirmed(weights: Collection[Weight]) -> list[Weight]:
    """A name is not enough: a layer stacks experts only if it has a stack of matrices."""
    stacked = [weight for weight in weights if weight.module and weight.module.stacked]
    layers = {weight.layer for weight in stacked if any(tensor.ndim > 2 for tensor in weight.parts.values())}
    return [w._replace(module=None) if w.module is NAMED_STACK and w.layer not in layers else w for w in weights]


_Parsed = tuple[str, Module | None, str, str]
"""The key, the module, the part, and the end of the name that spells the part."""


def _parse(name: str, modules: Modules) -> _Parsed:
    key, dot, part = name.rpartition(".")
    if name in modules:
        return name, modules[name], "weight", ""
    if key in modules:
        return key, modules[key], part, f".{part}"
    if (stem := name.partition(".weight.")[0]) in modules:  # bitsandbytes and quanto keep parts below `weight`
        return stem, modules[stem], name[len(stem) + 1 :], name[len(stem) :]
    for ending, joined in _JOINED_PARTS.items():
        if (stem := name.removesuffix(f"_{ending}")) in modules:
            return stem, modules[stem], joined, f"_{ending}"
    by_name = (".experts." in f".{name}" and "#" not in name) or key.endswith("_exps")  # the last is GGUF's
    module = NAMED_STACK if by_name else None
    return (key, module, part, f".{part}") if dot and part else (name, module, "weight", "")
