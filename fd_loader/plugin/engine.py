"""What packs a server's weights: FastDeploy's layers and Paddle's kernels. Either can change and keep the shapes."""

from __future__ import annotations

import os
import sys

import paddle

from fd_loader.checkpoint.hashing import hash_code, hash_json
from fd_loader.plugin.settings import setting


def engine_name() -> str:
    """Names this FastDeploy and Paddle. A checkout has no version, so the name includes a hash of its layers' code."""
    fastdeploy = sys.modules.get("fastdeploy")
    built = setting(fastdeploy, "get_version_info", dict)() or {}
    code = [hash_code(os.path.join(folder, "model_executor")) for folder in setting(fastdeploy, "__path__", [])]
    return (
        f"FastDeploy {setting(fastdeploy, '__version__', 'unknown')} ({hash_json([built, code])[:12]}) "
        f"on Paddle {paddle.__version__} ({paddle.version.commit[:12]})"
    )
