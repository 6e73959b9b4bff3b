"""FastDeploy's `load_weight_utils` on a CPU, beside ours. Needs FastDeploy's source on PYTHONPATH."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, evict, race, warm

STOCK = "stock"


def results(workspace: Workspace) -> Iterator[Result]:
    if not find_spec("fastdeploy"):
        yield Result("FastDeploy's load_weight_utils", note="not run: FastDeploy is not importable")
        return
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "with_paddle"))
    import cpu_host

    os.environ["FD_PLUGINS"] = ""
    cpu_host.install()
    logging.disable(logging.WARNING)
    import fastdeploy.config  # noqa: F401  (its other modules cannot be the first to import it)

    workspace = replace(workspace, layers=min(workspace.layers, 2))
    yield from _module(workspace, models.ernie_moe(workspace), cpu_host)


def _module(workspace: Workspace, folder: Path, cpu_host: Any) -> Iterator[Result]:
    """`load_weight_utils`. The stock `load_reordered_experts` and `fast_weights_iterator` are given float16."""
    import paddle
    from fastdeploy.model_executor import load_weight_utils as theirs
    from fastdeploy.model_executor.models.ernie4_5_moe import Ernie4_5_MoePretrainedModel as Pretrained

    from fd_loader import load_weight_utils as ours

    ep = cpu_host.make_config(folder, dp=8, ep=True, rank=3)
    names, homes = list(map(str, models.shard_files(folder))), ours.get_all_weights_file(str(folder))[1]
    shapes = {f"layers.0.experts.{n}.weight": (2048, 768) for n in range(128)}
    half = models.write(workspace.folder / "half-experts" / "rank0", {}, [shapes], "float16")
    halves, pickle = list(map(str, models.shard_files(half))), half.parent / "model.pdparams"
    paddle.save({name: paddle.ones(shape, "bfloat16") for name, shape in shapes.items()}, str(pickle))
    files, consume = [*map(Path, names + halves), pickle], peers.consume

    calls = {
        "get_weight_iterator": lambda m: consume(m.get_weight_iterator(str(folder))),
        "safetensors_weights_iterator": lambda m: consume(m.safetensors_weights_iterator(names)),
        "safetensors_weights_iterator_ordered": lambda m: consume(m.safetensors_weights_iterator_ordered(homes)),
        "multi_thread_safetensors_weights_iterator": lambda m: consume(
            m.multi_thread_safetensors_weights_iterator(names, 8)
        ),
        "pdparams_weight_iterator": lambda m: consume(m.pdparams_weight_iterator([str(pickle)])),
        "fast_weights_iterator": lambda m: [piece[:, :192] for _, piece in m.fast_weights_iterator(halves)],
        "load_reordered_experts": lambda m: [m.load_reordered_experts(str(half), name) for name in shapes],
        "load_pre_sharded_checkpoint": lambda m: m.load_pre_sharded_checkpoint(str(half.parent), 0),
        "load_ep_checkpoint": lambda m: m.load_ep_checkpoint(Pretrained, str(folder), ep, return_numpy=True),
        "load_composite_checkpoint": lambda m: m.load_composite_checkpoint(str(folder), Pretrained, ep),
        "get_all_weights_file": lambda m: m.get_all_weights_file(str(folder)),
    }
    for name, call in calls.items():
        contenders = {OURS: partial(call, ours), STOCK: partial(call, theirs)}
        for state, before in (("cold", evict), ("warm", warm)):
            yield race(workspace, f"`{name}`, {state}", 0, contenders, {STOCK: 1}, partial(before, files))
