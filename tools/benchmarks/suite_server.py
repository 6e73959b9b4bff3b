"""FastDeploy's own `load_model` on a CPU, with the plugin and without. Needs FastDeploy's source on PYTHONPATH."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, evict, race, warm

STOCK = "stock"


def results(workspace: Workspace) -> Iterator[Result]:
    if not find_spec("fastdeploy"):
        yield Result("FastDeploy's load_model", note="not run: FastDeploy is not importable")
        return
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "with_paddle"))
    import cpu_host

    os.environ["FD_PLUGINS"] = ""
    cpu_host.install()
    logging.disable(logging.WARNING)
    loaders = _loaders(cpu_host)

    layouts = {"EP 8": {"dp": 8, "ep": True, "rank": 3}, "TP 4": {"tp": 4, "rank": 1}}
    workspace = replace(workspace, layers=min(workspace.layers, 2))  # FastDeploy's layers are slow on a CPU
    for form, folder in (("PyTorch", models.qwen3_moe(workspace)), ("Paddle", models.ernie_moe(workspace))):
        files = models.shard_files(folder)
        for layout, options in layouts.items():
            config = cpu_host.make_config(folder, **options)
            contenders = {name: partial(load, config) for name, load in loaders.items()}
            job = f"load_model, {layout}, {form} format"
            if form == "Paddle":
                yield race(workspace, f"{job}, warm", 0, contenders, {STOCK: 1}, partial(warm, files))
            contenders["FastDeploy's layers alone"] = partial(_from_memory, contenders[OURS], [])
            yield race(workspace, f"{job}, cold", 0, contenders, {STOCK: 2}, partial(evict, files))
    yield from _hits(workspace, folder, cpu_host, loaders)
    yield from _module(workspace, folder, cpu_host)


def _loaders(cpu_host: Any) -> dict[str, Callable[[Any], object]]:
    import fastdeploy.config  # noqa: F401  (the loaders cannot be the first to import it)
    from fastdeploy.model_executor.model_loader import default_loader_v1 as module

    from fd_loader.plugin import register
    from fd_loader.plugin.live_parameters import release

    loader = module.DefaultModelLoaderV1
    methods, verdict = (
        {"load_model": loader.load_model, "load_weights": loader.load_weights},
        module.is_weight_cache_enabled,
    )
    register()

    def load(config: Any) -> object:
        """The previous model is freed first: its memory would otherwise stay, with either loader."""
        while loaded:
            release(loaded.pop(), config)
        loaded.append(cpu_host.load_model(config))
        return loaded[0]

    loaded: list[object] = []

    def ours(config: Any) -> object:
        with contextlib.redirect_stdout(io.StringIO()):
            return load(config)

    def stock(config: Any) -> object:
        with mock.patch.multiple(loader, **methods), mock.patch.object(module, "is_weight_cache_enabled", verdict):
            return load(config)

    return {OURS: ours, STOCK: stock}


def _from_memory(load: Callable[[], object], kept: list[Any]) -> object:
    """The limit for any reader: after the first run, the layers are handed tensors that are in memory already."""
    import fd_loader as fd

    def stream(tensors: Any, **options: Any) -> Iterator[Any]:
        kept[:] = kept or fd.load(tensors, progress=False).items()
        yield from kept

    with mock.patch("fd_loader.plugin.rank_load.stream", stream):
        return load()


def _hits(workspace: Workspace, folder: Path, cpu_host: Any, loaders: dict[str, Any]) -> Iterator[Result]:
    """The stock cache is sound only for Paddle's format without EP. Its file is saved from our hit, to spare a miss."""
    import paddle
    from fastdeploy.model_executor.load_weight_utils import is_weight_cache_enabled

    import fd_loader as fd

    with mock.patch.dict(os.environ, FD_ENABLE_MODEL_LOAD_CACHE="1"):
        config = cpu_host.make_config(folder, quantization="wint8", tp=2)
        fd.cached(folder, fd.Placement(tp_size=2), quantization="wint8", arch=80, progress=False)
        paddle.save(
            dict(loaders[OURS](config).state_dict()), f"{is_weight_cache_enabled(config)[1]}/rank0/cache.pdparams"
        )
        files = [path for path in (folder / ".cache").rglob("*") if path.is_file()]
        contenders = {name: partial(load, config) for name, load in loaders.items()}
        for state, before in (("cold", evict), ("warm", warm)):
            job = f"load_model, cache hit, {state}"
            yield race(workspace, job, 0, contenders, {STOCK: 5}, partial(before, files))
    shutil.rmtree(folder / ".cache")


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
