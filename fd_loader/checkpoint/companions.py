"""The files that go beside a checkpoint's weights when it is written anew."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from fd_loader.checkpoint.gguf import is_gguf
from fd_loader.checkpoint.gguf.metadata import MODELS
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.checkpoint.writing import copy_companions
from fd_loader.formats.jsonfile import write_json

log = logging.getLogger(__name__)


def stage_companions(checkpoint: Checkpoint, stage: Path, destination: Path) -> None:
    """A GGUF file stands alone, often among unrelated downloads, so its config comes from its own metadata."""
    config = checkpoint.config
    if not is_gguf(checkpoint.ranks[0].files):
        copy_companions(checkpoint.folder, stage, destination)
    elif config.text("model_type") in MODELS and not os.path.lexists(destination / "config.json"):
        write_json(stage / "config.json", {key: value for key, value in config.values.items() if key != "gguf"})
        log.warning("config.json has only the sizes in %s; to serve the model, use the original's", config.origin)
