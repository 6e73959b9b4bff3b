"""GGUF files as the Hugging Face checkpoints that llama.cpp converted them from."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.gguf.metadata import config_of
from fd_loader.checkpoint.gguf.names import restore
from fd_loader.checkpoint.gguf.parts import read_parts
from fd_loader.formats.gguf import SUFFIX
from fd_loader.tensor.lazy import LazyTensor


def is_gguf(files: Collection[Path]) -> bool:
    return any(path.suffix == SUFFIX for path in files)


def read_model(files: Collection[Path]) -> tuple[list[Path], Config, dict[str, LazyTensor]]:
    """All the parts of the model that `files` belong to, its config and its tensors."""
    paths, header = read_parts(files)
    config = config_of(header, str(paths[0]))
    return paths, config, restore(header.tensors, config)
