"""Sorting a checkpoint's names into weights, layers and banks of experts."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate

from fd_loader.checkpoint.config import Config, MissingKeyError
from fd_loader.errors import LoaderError
from fd_loader.families import FAMILIES, family_of
from fd_loader.families.blocks import Model, Modules
from fd_loader.sharding.modules import Kind, Module
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import LazyTensor

KV_SCALE_KEYS = ("self_attn.cachek_", "self_attn.cachev_")
"""What the names of KV-cache scales start with, within a layer."""

_LAYER = re.compile(r"((?:.*?\.)?)(layers|mtp_block)\.([0-9]{1,9})\.(.*)", re.DOTALL)
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_DRAFT_ONLY = re.compile(r"(?:^|\.)mtp(?:_emb_norm|_hidden_norm|_linear_proj)?\.")
_JOINED_PARTS = {
    "bias": "bias",
    "blocks": "blocks",
    "scales": "scales",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}
"""Stacked tensors that are bare parameters add their part with an underscore: `down_proj_bias`."""

_STACKED_BY_NAME = Module(Kind.WHOLE, role="ffn", routed=True, stacked=True)


class Members(dict[int, list[str]]):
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
        most = max(map(len, self.values()), default=0)
        self.complete = {number for number, tails in self.items() if len(tails) == most}


@dataclass
class Bank:
    """One layer's experts that have tensors of their own. Most belong to other ranks, so they stay names for now."""

    prefix: str
    """Up to and including `experts.`."""
    key: str
    layer: int | None
    members: Members


@dataclass
class Section:
    """The main model or the draft."""

    weights: list[Weight] = field(default_factory=list)
    banks: list[Bank] = field(default_factory=list)


class Survey:
    """What a set of tensors is, by the rules of its family."""

    def __init__(self, tensors: Mapping[str, LazyTensor], config: Config) -> None:
        self.tensors = tensors
        self.config = config
        self.family = family_of(config)
        self.model = Model({})
        self.no_rules = ""
        """Why the model has no rules, if it has none."""
        try:
            if self.family:
                self.model = FAMILIES[self.family](config)
            else:
                self.no_rules = f"model_type {config.text('model_type')!r} in {config.origin} is of no known family"
        except MissingKeyError as error:
            self.no_rules = str(error)
        self.main, self.draft = Section(), Section()
        self._layers = config.layers
        self._spellings: dict[tuple[str, str, int], str] = {}
        self._in_layer = cache(lambda rest: _parse(rest, self.model.layer))
        self._sort()

    def expert(self, bank: Bank, number: int, group: int) -> Iterator[Weight]:
        """The weights of one expert."""
        found: dict[str, Weight] = {}
        for tail in bank.members.get(number, ()):
            name = f"{bank.prefix}{number}.{tail}"
            self._add(found, name, self._in_layer(f"{bank.key}#{group}.{tail}"), bank.layer).expert = number
        return iter(found.values())

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Every weight of both sections by name, all experts included."""
        ends = list(accumulate(self.config.experts))
        found = [*self.main.weights, *self.draft.weights]
        for bank in (*self.main.banks, *self.draft.banks):
            for number in bank.members:
                found += self.expert(bank, number, bisect_right(ends, number))
        return {weight.name: weight for weight in found}

    def no_rule(self, weight: Weight, question: str, way_out: str) -> LoaderError:
        reason = self.no_rules or f"the {self.family} family has no such tensor"
        return LoaderError(f"{weight}: no rule says {question} ({reason}); {way_out}")

    def _sort(self) -> None:
        rests: defaultdict[str, list[str]] = defaultdict(list)
        others = []
        for name in self.tensors:  # the one loop over every rank's tensors: no regular expressions here
            head, _, rest = name.partition(".experts.")
            if rest:
                rests[head].append(rest)
            else:
                others.append(name)
        shared = cache(Members)
        banks = {f"{head}.experts.": shared(frozenset(own)) for head, own in rests.items()}
        others += [prefix + rest for prefix, members in banks.items() for rest in members.strays]

        # Vision and audio towers number their layers too. The decoder's are those beside its embedding.
        embeddings = [name for name in others if name.endswith("embed_tokens.weight") and not _LAYER.match(name)]
        self.root = embeddings[0].removesuffix("embed_tokens.weight") if embeddings else None

        for prefix, members in banks.items():
            if members:
                section, layer, key = self._place(prefix)
                section.banks.append(Bank(prefix, key, layer, members))
        found: dict[str, Weight] = {}
        for name in others:
            section, layer, rest = self._place(name)
            count = len(found)
            weight = self._add(found, name, self._outside(name) if layer is None else self._in_layer(rest), layer)
            if len(found) > count:
                section.weights.append(weight)

    def _place(self, name: str) -> tuple[Section, int | None, str]:
        """A name's section, its layer, and the rest of it."""
        section = self.draft if _DRAFT_ONLY.search(name) else self.main
        found = _LAYER.match(name)
        if not found:
            return section, None, name
        prefix, kind, number, rest = found.groups()
        if (first := self._spellings.setdefault((prefix, kind, int(number)), number)) != number:
            raise LoaderError(f"the checkpoint has both {prefix}{kind}.{first} and {prefix}{kind}.{number}; remove one")
        if kind == "mtp_block" or section is self.draft:
            return self.draft, int(number), rest
        if self.root not in (None, prefix) and not rest.startswith(KV_SCALE_KEYS):
            return self.main, None, name
        beyond = 0 < self._layers <= int(number) and (self.family or self.root is not None)
        return self.draft if beyond else self.main, int(number), rest

    def _outside(self, name: str) -> _Parsed:
        """A name outside the layers, under whatever prefix."""
        words = name.split(".")
        for first in range(len(words)):
            rest = ".".join(words[first:])
            for spelled in (rest, _NUMBER.sub("*", rest)):
                if (parsed := _parse(spelled, self.model.top))[1]:
                    return parsed
        return _parse(name, {})

    def _add(self, found: dict[str, Weight], name: str, parsed: _Parsed, layer: int | None) -> Weight:
        key, module, part, suffix = parsed
        stem = name[: len(name) - len(suffix)]
        weight = found.get(stem) or found.setdefault(stem, Weight(stem, key, module, {}, {}, layer))
        if part in weight.parts:  # `x` beside `x.weight`
            weight = found[name + "\0"] = Weight(stem, key, module, {}, {}, layer)
        weight.parts[part] = self.tensors[name]
        if suffix[1:] != part or suffix[0] != ".":
            weight.suffixes = {**weight.suffixes, part: suffix}
        return weight


_Parsed = tuple[str, Module | None, str, str]
"""The key, the module, the part, and the end of the name that spells the part."""


def _parse(name: str, modules: Modules) -> _Parsed:
    key, dot, part = name.rpartition(".")
    if name in modules:
        return name, modules[name], "weight", ""
    if key in modules:
        return key, modules[key], part, f".{part}"
    for ending, joined in _JOINED_PARTS.items():
        if (stem := name.removesuffix(f"_{ending}")) in modules:
            return stem, modules[stem], joined, f"_{ending}"
    module = _STACKED_BY_NAME if ".experts." in f".{name}" and ".experts.#" not in name else None
    return (key, module, part, f".{part}") if dot and part else (name, module, "weight", "")
