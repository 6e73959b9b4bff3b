"""What packs a server's weights: FastDeploy's layers and Paddle's kernels. Either can change and keep the shapes."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

import numpy as np
import paddle

from fd_loader.checkpoint.hashing import hash_bytes, hash_code, hash_json
from fd_loader.errors import logger
from fd_loader.host.memory import Array
from fd_loader.plugin.settings import setting
from fd_loader.quantize.recipe import Recipe

log = logger(__name__)

OUR_PACKING = {"wint8": "8b3d7a646590df6f5da0ee376afd0b71", "wint4": "569505d1dd5f6d1dea610d9c1eccd97b"}
"""A hash of the codes that our quantizers make of `probe`. Running them would cost every start an import of Numba."""


def engine_name() -> str:
    """Names this FastDeploy and Paddle. A checkout has no version, so the name includes a hash of its layers' code."""
    fastdeploy = sys.modules.get("fastdeploy")
    built = setting(fastdeploy, "get_version_info", dict)() or {}
    code = [hash_code(os.path.join(folder, "model_executor")) for folder in setting(fastdeploy, "__path__", [])]
    return (
        f"FastDeploy {setting(fastdeploy, '__version__', 'unknown')} ({hash_json([built, code])[:12]}) "
        f"on Paddle {paddle.__version__} ({paddle.version.commit[:12]})"
    )


def as_packed_here(recipe: Recipe) -> Recipe:
    """Mark the recipe unsupported if this Paddle orders its codes otherwise than we do, so no built entry matches."""
    methods = [] if recipe.unsupported else sorted(OUR_PACKING.keys() & {recipe.dense, recipe.experts})
    other = [f"{method} ({found[:12]})" for method in methods if (found := _packing(method)) != OUR_PACKING[method]]
    if not other:
        return recipe
    log.warning("this Paddle packs %s otherwise than `cache build`, whose entries are not used", " and ".join(other))
    return replace(recipe, unsupported=f"Paddle's own packing of {' and '.join(other)}")


def probe(method: str) -> Array:
    """`[in, out]`, of whole numbers that give every channel a scale of 1, so that no rounding plays a part."""
    bound = 127 if method == "wint8" else 7
    matrix = (np.arange(128 * 128) ** 2 // 131 % (2 * bound + 1) - bound).reshape(128, 128).astype(np.float16)
    matrix[0] = bound
    return matrix


def _packing(method: str) -> str:
    arch = None if paddle.is_compiled_with_cuda() else 80
    try:
        codes, _ = paddle.nn.quant.weight_quantize(paddle.to_tensor(probe(method)), f"weight_only_{method[1:]}", arch)
        return hash_bytes(codes.contiguous().numpy().tobytes())
    except Exception as error:  # Paddle's errors share no narrower class
        log.warning("cannot see how this Paddle packs %s: %s", method, error)
        return "unknown"
