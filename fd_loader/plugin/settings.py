"""What a FastDeploy config asks for. Versions differ in what they have, so everything optional is probed."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import paddle

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError, listing
from fd_loader.loading.filling import wants_ring
from fd_loader.placement import Placement
from fd_loader.quantize.recipe import IMAGE_EXPERTS, INTEGER_METHODS, Recipe
from fd_loader.storage.routes import Routes

# The first three are FastDeploy's own.
_OPTIONS = (
    "enable_multithread_load",
    "num_threads",
    "disable_mmap",
    "memory_limit",
    "io",
    "cache_dir",
    "upload",
    "route",
)
_ROUTES = ("auto", "direct", "layers")


def setting(config: Any, path: str, default: Any = None) -> Any:
    """`config.a.b`, or the default where any step is absent or None."""
    for name in path.split("."):
        config = getattr(config, name, None)
    return default if config is None else config


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Change an attribute for the length of a block, if this version of FastDeploy has it."""
    if not hasattr(owner, name):
        yield
        return
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def with_final_shapes(fd_config: Any) -> AbstractContextManager[None]:
    """Layers that are built within this declare the shapes that they have once quantized."""
    return overriding(fd_config.quant_config, "is_checkpoint_bf16", False)


def placement_of(fd_config: Any) -> Placement:
    """The rank as it starts, before any table of the expert balancer's."""
    parallel = fd_config.parallel_config
    ep_size = setting(parallel, "expert_parallel_size", 1)
    redundant = setting(fd_config, "eplb_config.redundant_experts_num") or setting(
        fd_config, "model_config.redundant_experts_num", 0
    )
    return Placement(
        tp_size=parallel.tensor_parallel_size,
        tp_rank=parallel.tensor_parallel_rank,
        ep_size=ep_size,
        ep_rank=setting(parallel, "expert_parallel_rank", 0),
        redundant_experts=redundant if ep_size > 1 else 0,
        sequence_parallel=bool(setting(parallel, "use_sequence_parallel_moe")),
        draft=setting(fd_config, "speculative_config.model_type") == "mtp",
    )


def reading_options(load_config: Any) -> dict[str, Any]:
    """`threads`, `memory_limit` and `io`. `disable_mmap` has no effect, since no file is read through a mapping."""
    extra = _extra_config(load_config)
    threads = extra.get("num_threads", _number("FD_LOADER_THREADS"))
    return {
        "threads": threads if extra.get("enable_multithread_load", True) else 1,
        "memory_limit": extra.get("memory_limit", _number("FD_LOADER_MEMORY_LIMIT")),
        "io": Routes(extra.get("io")).io,
    }


def option(fd_config: Any, key: str) -> Any:
    return _extra_config(setting(fd_config, "load_config")).get(key)


def _extra_config(load_config: Any) -> Mapping[str, Any]:
    extra = setting(load_config, "model_loader_extra_config", {})
    if not isinstance(extra, Mapping):
        raise LoaderError(f"model_loader_extra_config must be a JSON object, not {extra!r:.80}")
    if unknown := [key for key in extra if key not in _OPTIONS]:
        raise LoaderError(f"model_loader_extra_config has no option {listing(unknown)}; it takes {listing(_OPTIONS)}")
    wants_ring(extra.get("upload"))  # only a hit uses it, which would take a bad value for an entry's fault
    return extra


def route_wanted(fd_config: Any) -> str:
    route = option(fd_config, "route") or os.environ.get("FD_LOADER_ROUTE") or "auto"
    if route not in _ROUTES:
        raise LoaderError(f"route (or FD_LOADER_ROUTE) must be one of {listing(_ROUTES)}, not {route!r:.80}")
    return str(route)


def cache_wanted() -> bool:
    return os.environ.get("FD_ENABLE_MODEL_LOAD_CACHE", "0").strip().lower() not in ("", "0", "false")


def is_prequantized(fd_config: Any) -> bool:
    online = setting(fd_config, "quant_config.is_checkpoint_bf16", True)
    return not online or bool(setting(fd_config, "model_config.is_moe_quantized"))


def on_cuda() -> bool:
    platform = setting(sys.modules.get("fastdeploy.platforms"), "current_platform")
    return bool(platform.is_cuda() if platform else paddle.is_compiled_with_cuda())


def recipe_of(fd_config: Any, config: Config) -> Recipe:
    """The recipe that `fd-loader cache build` computes from the same flags. Raises for what we never fill."""
    model, quant = fd_config.model_config, fd_config.quant_config
    chosen = {} if quant is None else {"quantization": quant.name()}
    for key in ("dense_quant_type", "moe_quant_type", "kv_cache_quant_type"):
        chosen |= {key: value} if (value := setting(quant, key)) else {}
    for key in ("modules_to_not_convert", "ignore"):
        chosen |= {key: value} if (value := setting(model, "quantization_config", {}).get(key)) else {}
    gpu = paddle.device.cuda.get_device_properties() if on_cuda() else None
    arch = gpu.major * 10 + gpu.minor if gpu else 80
    weight_only = sys.modules.get("fastdeploy.model_executor.layers.quantization.weight_only")
    recipe = Recipe.of(
        config,
        chosen,
        arch,
        dtype=setting(model, "dtype"),
        machete=os.environ.get("FD_USE_MACHETE", "1") == "1" and setting(weight_only, "_ENABLE_MACHETE", True),
        lm_head_fp32=setting(model, "lm_head_fp32", False),
        moe_gate_fp32=setting(model, "moe_gate_fp32", False),
    )
    if arch >= 100 and "block_wise_fp8" in (recipe.dense, recipe.experts):
        raise LoaderError("ue8m0 scales have strides of their own, which a cache would lose")

    # Anything else that changes the parameters keeps them apart from those that a CPU builds.
    backend = os.environ.get("FD_MOE_BACKEND", "cutlass").lower()
    linear_arch = os.environ.get("FLAGS_weight_only_linear_arch", str(arch))  # noqa: SIM112
    differences = {
        "device": None if gpu else paddle.device.get_device().partition(":")[0],
        "MoE back end": backend if recipe.experts and backend != "cutlass" else None,
        "linear arch": linear_arch if recipe.dense in INTEGER_METHODS and linear_arch != str(arch) else None,
        IMAGE_EXPERTS: (images := setting(quant, "image_moe_quant_type")) != setting(quant, "moe_quant_type")
        and images,
        "channel-wise KV": setting(quant, "is_channel_wise"),
        "KV zero points": setting(quant, "has_zero_point"),
        "conversion": (kind := setting(model, "convert_type", "none")) != "none" and kind,
    }
    first = "" if recipe.unsupported.startswith(IMAGE_EXPERTS) else recipe.unsupported
    notes = [first, *(f"{what} {value}" for what, value in differences.items() if value)]
    return replace(recipe, unsupported=", ".join(filter(None, notes)))


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise LoaderError(f"{variable} must be a whole number, not {text!r}")
    return int(text) if text else None
