"""Everything besides the checkpoint and the placement that decides a server's parameters."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from typing import Any

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.tensor.dtypes import float_dtype

log = logger(__name__)

INTEGER_METHODS = ("wint8", "wint4")
METHODS = (*INTEGER_METHODS, "block_wise_fp8", "wfp8afp8")
IMAGE_EXPERTS = "image experts"
Quantization = str | Mapping[str, Any] | None

_KEYS = (
    *("quantization", "quant_method", "dense_quant_type", "moe_quant_type", "kv_cache_quant_type"),
    *("ignore", "modules_to_not_convert", "weight_block_size"),
    # FastDeploy reads these for methods and models that we refuse.
    *("image_moe_quant_type", "is_channel_wise", "has_zero_point", "is_permuted", "hadamard_block_size"),
    *("moe_dynamic_quant", "is_quantized", "is_moe_quantized"),
)
_INTERLEAVED_ARCHS = (75, 80, 86, 89, 90)
_OTHER_WINT = f"wint weights for arch {{}} (only for {listing(_INTERLEAVED_ARCHS)})"
_MACHETE_ARCH = 90
_UE8M0_FROM = 100


@dataclass(frozen=True)
class Recipe:
    """Normalized, so that two requests that give the same bytes are equal, as SM80 and SM86 are."""

    dense: str | None = None
    experts: str | None = None
    dtype: str = "bfloat16"
    machete: str | None = None
    """How Machete's group size is chosen: one "shared" by all layers, or "per layer". None without Machete."""
    kv_cache: str | None = None
    skipped: tuple[str, ...] = ()
    """Shell patterns of the linears that stay unquantized."""
    lm_head_fp32: bool = False
    moe_gate_fp32: bool = False
    unsupported: str = ""
    """What makes it a target that we cannot produce. A server can still save its own parameters under it."""

    @classmethod
    def of(
        cls,
        config: Config,
        quantization: Quantization,
        arch: int | None = None,
        *,
        dtype: object = None,
        machete: bool = True,
        lm_head_fp32: bool = False,
        moe_gate_fp32: bool = False,
    ) -> Recipe:
        """Read `quantization` as FastDeploy reads its `--quantization`: a method, or a config as a dict or JSON."""
        settings = _settings(config, quantization)
        method = settings.text("quantization") or settings.text("quant_method")
        method = "block_wise_fp8" if method == "fp8" and settings.get("weight_block_size") else method
        mixed = method == "mix_quant" or any(map(settings.text, ("dense_quant_type", "moe_quant_type")))
        dense, experts = map(settings.text, ("dense_quant_type", "moe_quant_type")) if mixed else (method, method)
        experts = experts if config.experts else ""
        for name in {dense, experts} - {"", *METHODS}:
            raise LoaderError(f"{name!r} weights cannot be produced; the methods are {listing(METHODS)} and mix_quant")

        integer, blocks = bool({dense, experts} & {*INTEGER_METHODS}), "block_wise_fp8" in (dense, experts)
        arch = _arch(arch, dense or experts) if integer or blocks else 0
        unsupported = ""
        if integer and arch not in _INTERLEAVED_ARCHS:
            unsupported = _OTHER_WINT.format(arch)
        if blocks and arch >= _UE8M0_FROM:
            unsupported = f"the ue8m0 scales that block_wise_fp8 has on arch {arch}"
        if blocks and set(settings.sizes("weight_block_size", 128)) != {128}:
            unsupported = f"block_wise_fp8 in blocks of {settings.get('weight_block_size')} (only of 128)"
        if (images := settings.text("image_moe_quant_type")) not in ("", experts):
            unsupported = unsupported or f"{IMAGE_EXPERTS} {images}"
        uses_machete = machete and arch == _MACHETE_ARCH and dense in INTEGER_METHODS
        return cls(
            dense or None,
            experts or None,
            float_dtype(config.get("dtype", "bfloat16") if dtype is None else dtype).name,
            ("per layer" if mixed else "shared") if uses_machete else None,
            settings.text("kv_cache_quant_type") or None,
            tuple(sorted({*_patterns(settings, "modules_to_not_convert"), *_patterns(settings, "ignore")})),
            bool(lm_head_fp32),
            bool(moe_gate_fp32),
            unsupported,
        )

    @property
    def can_be_built(self) -> bool:
        """Arch 100 interleaves wint as 90 does. It keeps a key of its own, under which servers have saved entries."""
        return self.unsupported in ("", _OTHER_WINT.format(100))

    def as_stored(self) -> dict[str, Any]:
        """As cache keys hash it and manifests hold it. Format 1 spells `unsupported` as "foreign"."""
        return {"foreign" if name == "unsupported" else name: value for name, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Recipe:
        fields = {**stored, "skipped": tuple(stored["skipped"])}
        unsupported = fields.pop("foreign")
        return cls(**fields, unsupported=unsupported)

    def method(self, name: str, root: str) -> str | None:
        """How the dense linear called `name` is quantized. In a pattern, `model.` also stands for the root."""
        names = (name, name.replace(f"{root}.", "model.", 1))
        skipped = any(fnmatchcase(each, p) or fnmatchcase(each, f"{p}.*") for p in self.skipped for each in names)
        return None if skipped else self.dense

    def __str__(self) -> str:
        dense, experts = self.dense or self.dtype, self.experts or self.dense or self.dtype
        return (dense if dense == experts else f"{dense}+{experts}") + " (Machete)" * bool(self.machete)


def _settings(config: Config, quantization: Quantization) -> Config:
    if config.quantization.values:
        if quantization is not None and quantization != config.quantization.values:
            log.info("following the quantization_config of %s, which FastDeploy prefers to its flag", config.origin)
        return config.quantization
    if isinstance(quantization, str) and quantization.lstrip().startswith("{"):
        try:
            quantization = json.loads(quantization)
        except ValueError as error:
            raise LoaderError(f"the quantization config is not valid JSON: {error}") from None
    if quantization is None or (isinstance(quantization, str) and quantization.lower() == "none"):
        quantization = {}
    elif not isinstance(quantization, Mapping):
        quantization = {"quantization": quantization}
    if unknown := [key for key in quantization if key not in _KEYS]:
        raise LoaderError(f"the quantization config has no key {listing(unknown)}; it takes {listing(_KEYS, 20)}")
    ernie = (config.architecture or config.text("model_type")).lower().startswith("ernie")
    if ernie and quantization == {"quantization": "wint4"}:
        quantization = {"dense_quant_type": "wint8", "moe_quant_type": "wint4"}
    return Config(quantization, "the quantization config")


def _patterns(settings: Config, key: str) -> list[str]:
    patterns = settings.get(key, [])
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise LoaderError(f"{settings.origin}: {key} must be a list of module names")
    return list(patterns)


def _arch(given: int | None, method: str) -> int:
    if given is None:
        found = local_archs()
        if len(found) != 1:
            seen = f"GPUs of arch {listing(sorted(found))}" if found else "no GPU"
            raise LoaderError(
                f"{method} bytes depend on the GPU, and this machine has {seen}; "
                "give the server's as arch (--arch), such as 80 for A100 or 90 for H100"
            )
        return found.pop()
    if isinstance(given, bool) or not isinstance(given, int) or not 50 <= given < 1000:
        raise LoaderError(f"arch must be a compute capability without its dot, such as 80 or 90, not {given!r}")
    return given


def local_archs() -> set[int]:
    """The compute capabilities of this machine's GPUs. Asking in another process leaves CUDA unstarted in this one."""
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        output = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        return {int(line.replace(".", "")) for line in output.split()}
    except (OSError, ValueError, subprocess.SubprocessError):
        return set()
