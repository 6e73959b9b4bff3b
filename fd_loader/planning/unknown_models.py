"""Refusing an incomplete model of no known family, by its config's counts and by comparing its layers."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from fd_loader.errors import LoaderError, listing
from fd_loader.families.purposes import is_positional, is_quantization_part
from fd_loader.planning.completeness import lacks
from fd_loader.planning.model_index import ModelIndex
from fd_loader.tensor.lazy import LazyTensor

_IN_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|blocks?|blk|h)\.)([0-9]{1,9})\.(.*\..*)", re.DOTALL)
_ROUTER = re.compile(r"(?:^|\.)(?:gate|router|ffn_gate_inp)\.")
_ROUTED = re.compile(r"(?<!shared_)experts|_exps")
_ESSENTIAL = re.compile(
    r"(?:^|\.)(?:(?:q|o|qkv|out|gate|up|gate_up|up_gate|down)_proj|w[123]|fc[12]|dense(?:_4?h_to_4?h)?|query_key_value"
    r"|attn_(?:q|qkv|output)|ffn_(?:gate|up|down)(?:_exps)?|input_layernorm|post_attention_layernorm)$"
)
"""Modules that no layer goes without, if it is like one that has them in all else."""
_BORROWED = re.compile(r"(?:^|\.)(?:[kv]_(?:proj|norm)|attn_[kv]\w*|indexer)\b")
"""Modules that some architectures compute in one layer for several."""
_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

_Layer = dict[str, LazyTensor]
"""By the names within it. One expert, numbered `#`, stands for all."""


def check_unknown_model(index: ModelIndex, folder: Path) -> None:
    """Tensors without a config that names a `model_type` make no claim to be a whole model."""
    if not index.config.text("model_type"):
        return
    stacks: defaultdict[str, defaultdict[int, _Layer]] = defaultdict(lambda: defaultdict(dict))
    outside = []
    for name, tensor in _tensors(index).items():
        if found := _IN_LAYER.fullmatch(name):
            stacks[found[1]][int(found[2])][found[3]] = tensor
        else:
            outside.append(tensor)
    for prefix, layers in stacks.items():
        is_decoder = prefix == f"{index.root}layers." if index.root is not None else len(stacks) == 1
        if is_decoder or all(any(_ESSENTIAL.search(_module(name)) for name in layer) for layer in layers.values()):
            _check_count(index, folder, layers, is_decoder)  # other sequences have gaps where a step has no weights
        _check_peers(folder, prefix, layers)
        if is_decoder:
            _check_routers(index, folder, layers)
    _check_head(index, folder, outside)


def _tensors(index: ModelIndex) -> dict[str, LazyTensor]:
    tensors = {name: t for weight in index.main.weights if not weight.is_kv_scale for name, t in weight.named().items()}
    for experts in index.main.expert_sets:
        for number in (numbers[0] for numbers in experts.names.forms.values()):
            tensors |= {
                f"{experts.prefix}#.{t}": index.tensors[f"{experts.prefix}{number}.{t}"] for t in experts.names[number]
            }
    return tensors


def _check_count(index: ModelIndex, folder: Path, layers: Mapping[int, _Layer], is_decoder: bool) -> None:
    """Of several counts the least holds: LongCat and Dory count a layer's halves in `num_hidden_layers`."""
    config = index.config
    counts = [config.layers if key == _COUNTS[0] else config.get(key) for key in _COUNTS]
    counts += [config.layers // 2] * (config.text("model_type") == "dory")
    stated = min((count for count in counts if type(count) is int and count > 0), default=0) if is_decoder else 0
    count = max(stated, max(layers) + 1)
    if (absent := next((n for n in range(count) if n not in layers), None)) is not None and (is_decoder or absent):
        raise lacks(folder, f"layer {absent} of {count}")
    if config.layers and is_decoder and count > max(config.size("num_hidden_layers"), stated) + config.draft_layers:
        raise LoaderError(
            f"{folder} has {count} layers, and its config {config.layers}; use the config of these weights"
        )


def _check_peers(folder: Path, prefix: str, layers: Mapping[int, _Layer]) -> None:
    """Layers may differ, as dense and sparse ones do. A layer is suspect if it is another with parts left out."""
    forms = {number: frozenset(filter(None, map(_module, layer))) for number, layer in sorted(layers.items())}
    counts = Counter(forms.values())
    for number, form in forms.items():
        blocks = {"", *(module.rpartition(".")[0] for module in form)}
        for fuller in (other for other in counts if form < other):
            lone = number > 0 and counts[form] == 1 and counts[fuller] > 1
            absent = [
                module
                for module in sorted(fuller - form)
                if (_ESSENTIAL.search(module) and module.rpartition(".")[0] in blocks)
                or (lone and not _BORROWED.search(module))
            ]
            if absent:
                raise lacks(folder, listing(f"{prefix}{number}.{module}" for module in absent))


def _module(name: str) -> str:
    """A tensor's module, so that layers are alike however each is quantized. A bias counts as one of its own."""
    if is_positional(name) or is_quantization_part(name) or ".weight." in name:
        return ""
    return re.sub(r"\.(?:q?weight|quant_weight|weight_\w+|g_idx|scale)$", "", name)


def _check_routers(index: ModelIndex, folder: Path, layers: Mapping[int, _Layer]) -> None:
    for number, layer in sorted(layers.items()):
        routes = any(
            _ROUTER.search(name) and t.ndim == 2 and sum(index.config.experts) in t.shape for name, t in layer.items()
        )
        if routes and not any(
            _ROUTED.search(name) or sum(size > 1 for size in t.shape) > 2 for name, t in layer.items()
        ):
            raise lacks(folder, f"the experts of layer {number}")


def _check_head(index: ModelIndex, folder: Path, outside: list[LazyTensor]) -> None:
    """An untied model has two tables with the length of its vocabulary, whatever they are called."""
    config = index.config
    tables = [tensor for tensor in outside if tensor.ndim == 2 and config.get("vocab_size") in tensor.shape]
    untied = config.get("tie_word_embeddings") is False and config.architecture.endswith("CausalLM")
    if untied and len(tables) == 1 and not any("head" in weight.name for weight in index.main.weights):
        raise lacks(folder, "its head or its embedding, which tie_word_embeddings says are not one")
