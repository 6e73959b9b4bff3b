"""Planning from headers, and cutting for tensor parallelism."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, race, warm


def results(workspace: Workspace) -> Iterator[Result]:
    many = models.many_tensors(workspace)
    rank = fd.Placement(ep_size=8, ep_rank=3)
    contenders = {OURS: partial(fd.plan, many, rank), "orjson alone": partial(_parse, many)}
    yield race(workspace, "Plan one EP rank of 89,000 tensors in 163 shards", 0, contenders, {"orjson alone": 1 / 3})

    rank = fd.Placement(tp_size=4, tp_rank=1)
    for form, folder in (("Paddle", models.ernie_moe(workspace)), ("PyTorch", models.qwen3_moe(workspace))):
        contenders = {
            OURS: partial(_load, folder, rank),
            "PaddleFormers": _paddleformers(folder, rank, form == "Paddle"),
        }
        ours, theirs = (contender() for contender in contenders.values())
        assert {name: t.shape for name, t in ours.items()} == {name: t.shape for name, t in theirs.items()}
        del ours, theirs
        size = sum(tensor.nbytes for tensor in fd.plan(folder, rank).values())
        yield race(
            workspace,
            f"One rank of TP 4 as a dict, {form} format, warm",
            size,
            contenders,
            {"PaddleFormers": 3},
            partial(warm, models.shard_files(folder)),
        )


def _parse(folder: Path) -> None:
    orjson.loads((folder / "model.safetensors.index.json").read_bytes())
    for path in models.shard_files(folder):
        with path.open("rb") as stream:
            orjson.loads(stream.read(int.from_bytes(stream.read(8), "little")))


def _load(folder: Path, rank: fd.Placement) -> dict[str, Any]:
    return fd.load(fd.plan(folder, rank), framework="numpy", progress=False)


def _paddleformers(folder: Path, rank: fd.Placement, input_first: bool) -> Any:
    """`load_tp_checkpoint` as FastDeploy calls it, with the actions worked out ahead."""
    from paddleformers.transformers import PretrainedConfig, PretrainedModel
    from paddleformers.transformers.conversion_utils import split_or_merge_func
    from paddleformers.transformers.model_utils import load_tp_checkpoint
    from paddleformers.utils.log import logger

    logger.logger.setLevel(logging.ERROR)
    split = split_or_merge_func(True, rank.tp_size, rank.tp_rank, 32)
    actions = {}
    for name in fd.open_checkpoint(folder):
        module = name.split(".")[-2]
        if module == "embed_tokens":
            actions[name] = partial(split, is_column=False)
        elif module.endswith("_proj") or module == "lm_head":
            by_output = module not in ("o_proj", "down_proj")
            actions[name] = partial(split, is_column=by_output == input_first, is_naive_2fuse=module == "up_gate_proj")

    class Model(PretrainedModel):
        @classmethod
        def get_tensor_parallel_convert_actions(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return actions

    config = PretrainedConfig(tensor_model_parallel_size=rank.tp_size, tensor_parallel_rank=rank.tp_rank)
    return partial(load_tp_checkpoint, str(folder), Model, config, return_numpy=True, convert_from_hf=False)
