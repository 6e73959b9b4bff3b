"""From a folder to a PaddleFormers model that is ready to run, against its own `from_pretrained`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fd_loader as fd
from benchmarks import models
from benchmarks.harness import OURS, Result, Workspace, race, warm

_RIVAL = "`from_pretrained`"
_CLASSES = {"ERNIE-4.5": "Ernie4_5ForCausalLM", "ERNIE-4.5-MoE": "Ernie4_5_MoeForCausalLM"}


def results(workspace: Workspace) -> Iterator[Result]:
    from paddleformers import transformers

    logging.disable(logging.WARNING)  # PaddleFormers and Paddle report each step
    for family, name in _CLASSES.items():
        folder, cls = models.served(workspace, family, "PyTorch"), getattr(transformers, name)
        yield race(
            workspace,
            f"Building and loading PaddleFormers' {family}, PyTorch format, warm",
            models.size(folder),
            {OURS: partial(_load, cls, folder), _RIVAL: partial(_from_pretrained, cls, folder)},
            {_RIVAL: 2},
            partial(warm, models.shard_files(folder)),
        )
        for left in folder.glob("*.metadata"):  # `from_pretrained` writes it, and other suites share the folder
            left.unlink()


def _config(cls: Any, folder: Path) -> Any:
    config = cls.config_class.from_pretrained(str(folder))
    config.update({"moe_group": "dummy", "num_nextn_predict_layers": 0})  # one process, and no draft block
    return config


def _from_pretrained(cls: Any, folder: Path) -> Any:
    """It draws random values first, and cannot skip that: with `low_cpu_mem_usage`, its default route fails."""
    return cls.from_pretrained(str(folder), config=_config(cls, folder))


def _load(cls: Any, folder: Path) -> Any:
    import paddle

    with paddle.LazyGuard():
        model = cls.from_config(_config(cls, folder))
    fd.load_into(model, fd.plan(folder, layout="paddleformers"), progress=False)
    return model
