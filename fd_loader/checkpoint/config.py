"""A model's `config.json`, checked where it is read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_object

MOST_COUNT = 1 << 16
"""The most layers or experts that a config may claim."""

_EXPERT_COUNTS = ("moe_num_experts", "num_local_experts", "num_experts", "n_routed_experts")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "num_mtp_layers")
_OUTER_KEYS = ("model_type", "tie_word_embeddings")
"""These describe the whole model, so the outer config's value wins over that of `text_config`."""
_LAYER = re.compile("[0-9]{1,9}")
_FP8_METHODS = ("fp8", "block_wise_fp8", "tensor_wise_fp8", "wfp8afp8")


class MissingKeyError(LoaderError):
    """The config lacks a size. Loads that need no sizes go ahead without it."""


@dataclass(frozen=True)
class Config:
    """The keys of `text_config` count as the model's own. A key that is null counts as absent."""

    values: Mapping[str, Any] = field(default_factory=dict)
    origin: str = "config.json"

    @classmethod
    def read(cls, path: Path) -> Config:
        own = read_object(path)
        text = cls(own, str(path)).section("text_config").values
        stated = {key: value for key, value in text.items() if value is not None}
        outer = {key: own[key] for key in _OUTER_KEYS if own.get(key) not in (None, "")}
        return cls({**own, **stated, **outer}, str(path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> Config:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, "an object")
        return Config(value, self.origin)

    def changed(self, **values: Any) -> Config:
        return replace(self, values={**self.values, **values})

    def of_layer(self, layer: int) -> Config:
        """What transformers' `per_layer_config` says of one layer, and nothing else."""
        return self._per_layer.get(layer) or Config(origin=self.origin)

    @cached_property
    def _per_layer(self) -> dict[int, Config]:
        listed = self.get("per_layer_config")
        items = listed.items() if isinstance(listed, dict) else ()
        return {int(n): Config(own, self.origin) for n, own in items if _LAYER.fullmatch(n) and isinstance(own, dict)}

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self._invalid(key, "a list of strings")
        return tuple(value)

    def text(self, key: str) -> str:
        value = self.get(key, "")
        if not isinstance(value, str):
            raise self._invalid(key, "a string")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self._invalid(key, "true or false")
        return bool(value)

    def sizes(self, key: str, default: int | None = None) -> tuple[int, ...]:
        """A whole number or a list of them, as ERNIE-VL has one for text and one for images."""
        value = self.get(key, default)
        if value is None:
            raise MissingKeyError(f"{self.origin} has no {key}")
        items = value if isinstance(value, list) else [value]
        if not items or not all(type(item) in (int, float) and 0 <= item < 1 << 40 and item % 1 == 0 for item in items):
            raise self._invalid(key, "a whole number that is not negative")
        return tuple(map(int, items))

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number; zero only where that is the default."""
        sizes = self.sizes(key, default)
        if len(sizes) > 1 or (not sizes[0] and default != 0):
            raise self._invalid(key, "one positive whole number")
        return sizes[0]

    @property
    def architecture(self) -> str:
        names = self.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def layers(self) -> int:
        """The main model's layers, or 0 if the config does not say."""
        count = self.size("num_hidden_layers", 0)
        if count > MOST_COUNT:
            raise self._invalid("num_hidden_layers", f"at most {MOST_COUNT}")
        tail = self.get("remove_tail_layer", 0)
        return max(0, count - (int(tail) if isinstance(tail, bool) else self.size("remove_tail_layer", 0)))

    @property
    def experts(self) -> tuple[int, ...]:
        """The routed experts of each group (text, then vision), or nothing. If layers differ, the most in one."""
        return (max(self.experts_by_layer.values()),) if self.experts_by_layer else self._usual_experts

    @cached_property
    def experts_by_layer(self) -> dict[int, int]:
        """Empty unless the config has a count for each layer, or another one for some."""
        key = next((key for key in _EXPERT_COUNTS if any(self.sizes(key, 0))), "")
        # ERNIE's pair is one for text and one for images, however many layers there are.
        if key and len(counts := self.sizes(key)) > (2 if key == "moe_num_experts" else 1):
            if max(counts) > MOST_COUNT:
                raise self._invalid(key, f"at most {MOST_COUNT}")
            return {layer: count for layer, count in enumerate(counts) if count}
        own = {layer: sum(each._usual_experts) for layer, each in self._per_layer.items() if each._usual_experts}
        usual = sum(self._usual_experts) if own else 0
        return dict.fromkeys(range(self.layers) if usual else (), usual) | own

    @property
    def _usual_experts(self) -> tuple[int, ...]:
        for key in _EXPERT_COUNTS:
            if counts := tuple(filter(None, self.sizes(key, 0))):
                # transformers states one count for both of ERNIE-VL's groups, and a width for each.
                if len(counts) == 1 and "_vl" in self.text("model_type"):
                    counts *= len(self.sizes("moe_intermediate_size", 0))
                if sum(counts) > MOST_COUNT:
                    raise self._invalid(key, f"at most {MOST_COUNT}")
                return counts
        return self.section("ffn_config").experts if isinstance(self.get("ffn_config"), dict) else ()

    @property
    def draft_layers(self) -> int:
        """The multi-token-prediction layers that may follow the main model's."""
        return max(self.size(key, 0) for key in _DRAFT_COUNTS)

    @property
    def describes_model(self) -> bool:
        """False for GGUF metadata without a context length, which no conversion of a whole model leaves out."""
        return "gguf" not in self.values or "max_position_embeddings" in self.values

    @property
    def kv_cache_type(self) -> str:
        return self.quantization.text("kv_cache_quant_type")

    @property
    def quantization(self) -> Config:
        return self.section("quantization_config")

    def stored_method(self, routed: bool) -> str:
        """How the routed experts, or the other linears, are quantized on disk. Empty if they are not."""
        keys = ("moe_quant_type" if routed else "dense_quant_type", "quant_method", "quantization")
        return next(filter(None, map(self.quantization.text, keys)), "")

    def stores_fp8(self, routed: bool) -> bool:
        return self.stored_method(routed) in _FP8_METHODS

    @property
    def suggests_paddle(self) -> bool:
        """FastDeploy's guess at the format. It is wrong for some models, so shapes outrank it."""
        if self.get("torch_dtype") or not self.get("dtype"):
            return False
        version = [int(part) for part in re.findall("[0-9]{1,9}", self.text("transformers_version"))[:3]]
        return version <= [4, 56, 0]

    def _invalid(self, key: str, expected: str) -> LoaderError:
        return LoaderError(f"{self.origin}: {key} must be {expected}, not {self.values.get(key)!r:.80}")
