"""Checkpoints named by their Hugging Face id."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fd_loader.checkpoint.discovery import weight_files
from fd_loader.errors import LoaderError
from fd_loader.formats import READERS

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(source: str | os.PathLike[str], revision: str | None = None, token: str | None = None) -> Path:
    """The local file or folder that `source` names, downloaded if it is a hub id."""
    path = Path(source).expanduser()
    if os.path.exists(path):
        return path
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or source.endswith(tuple(READERS)):
        raise LoaderError(f"{source} does not exist")
    try:
        import huggingface_hub as hub
    except ImportError:
        raise LoaderError(f"{source} is not a local path, and hub ids need the extra `fd_loader[hub]`") from None
    try:
        # The small files come first, since an index among them tells which of the large ones are the model.
        folder = Path(hub.snapshot_download(source, revision=revision, token=token, allow_patterns="*.json"))
        for suffix in READERS:
            others = ["original/*", "onnx/*", "metal/*", "optimizer*"]
            others += ["consolidated*"] if (folder / "config.json").exists() else []
            hub.snapshot_download(
                source, revision=folder.name, token=token, allow_patterns=f"*{suffix}", ignore_patterns=others
            )
            if weight_files([file.name for file in folder.rglob(f"*{suffix}")]):
                break
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise LoaderError(f"{source} is not a local path, and fetching it from the hub failed: {error}") from error
    return folder
