"""Families of which some models end in a head that scores tokens. They share their `model_type` with the others."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families import models
from fd_loader.families.blocks import Model, Modules, column, gated, hidden, row, under
from fd_loader.families.modules import ANY


def qwen2(config: Config) -> Model:
    width = hidden(config)
    return _with_head(models.qwen2(config), config, under("score", {"0": column(width, width), "2": row(width, ANY)}))


def ernie_vl(config: Config) -> Model:
    head = gated(config, hidden(config).size) | {"down_proj": row(hidden(config), ANY)}
    return _with_head(models.ernie_vl(config), config, under("rm_head", head))


def _with_head(model: Model, config: Config, head: Modules) -> Model:
    return replace(model, top=model.top | head) if config.architecture.endswith("ProcessRewardModel") else model
