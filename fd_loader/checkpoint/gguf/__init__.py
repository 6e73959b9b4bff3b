"""GGUF files as the Hugging Face checkpoints that llama.cpp converted them from."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection
from pathlib import Path

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.gguf.metadata import MODELS, config_of
from fd_loader.checkpoint.gguf.names import restore
from fd_loader.checkpoint.gguf.parts import read_parts
from fd_loader.formats.gguf import SUFFIX
from fd_loader.formats.jsonfile import write_json
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)


def is_gguf(files: Collection[Path]) -> bool:
    return any(path.suffix == SUFFIX for path in files)


def read_model(files: Collection[Path]) -> tuple[list[Path], Config, dict[str, LazyTensor]]:
    """All the parts of the model that `files` belong to, its config and its tensors."""
    paths, header = read_parts(files)
    config = config_of(header, str(paths[0]))
    return paths, config, restore(header.tensors, config)


def stage_config(config: Config, stage: Path, destination: Path) -> None:
    """Give tensors that came from a GGUF file the `config.json` that cutting them needs, unless they have one."""
    present = any(os.path.lexists(folder / "config.json") for folder in (stage, destination))
    if config.origin.endswith(SUFFIX) and config.text("model_type") in MODELS and not present:
        write_json(stage / "config.json", {key: value for key, value in config.values.items() if key != "gguf"})
        log.warning("config.json has only the sizes in %s; to serve the model, use the original's", config.origin)
