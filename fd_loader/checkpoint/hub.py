"""Checkpoints named by their Hugging Face id."""

from __future__ import annotations

import glob
import os
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fd_loader.checkpoint.discovery import Listing, discover, preferred, weight_files
from fd_loader.errors import LoaderError, listing
from fd_loader.formats import READERS
from fd_loader.host.forks import postponing_forks

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_OUR_FOLDERS = re.compile(r"|rank[0-9]+|mtp")  # others hold exports for other runtimes
_SHARD_NUMBER = re.compile(r"-[0-9]+-of-[0-9]+")
_LONGEST_WAIT = 2_000_000  # seconds; a longer one, as some mirrors ask for, overflows the client's call to epoll
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


def locate(source: str | os.PathLike[str], revision: str | None = None, token: str | None = None) -> Path:
    """The local file or folder that `source` names. One that exists need not hold a checkpoint."""
    path = _as_path(source)
    return path if os.path.exists(path) else find_files(source, revision, token)[0]


def find_files(
    source: str | os.PathLike[str], revision: str | None = None, token: str | None = None
) -> tuple[Path, list[Listing]]:
    """The local file or folder that `source` names, and its files. A hub id is downloaded unless it is cached."""
    path = _as_path(source)
    if os.path.exists(path):
        return path, discover(path)
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or source.endswith(tuple(READERS)):
        raise LoaderError(f"{source} does not exist")
    try:
        with postponing_forks:
            import huggingface_hub as hub
            from huggingface_hub import constants
    except ImportError:
        raise LoaderError(f"{source} is not a local path, and hub ids need the extra `fd_loader[hub]`") from None
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    with suppress(OSError, ValueError):  # not cached, or only in part
        path = Path(
            hub.snapshot_download(source, revision=revision, allow_patterns="config.json", local_files_only=True)
        )
        return path, discover(path)
    try:
        wanted = [glob.escape(name) for name in _wanted(hub.list_repo_files(source, revision=revision, token=token))]
        path = Path(hub.snapshot_download(source, revision=revision, token=token, allow_patterns=wanted))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise LoaderError(
            f"{source} is neither a local path nor complete in the hub's cache, and fetching it failed: {error}"
        ) from error
    return path, discover(path)


def _as_path(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike) or source == "":  # an unset variable must not mean this folder
        raise LoaderError(f"a checkpoint is named by a folder, a file or a hub id, not by {reprlib.repr(source)}")
    return Path(os.path.expanduser(source))


def _wanted(names: Sequence[str]) -> list[str]:
    """Of a repository's files: the config and tokenizer, and one copy of the weights, in the best format."""
    names = [name for name in names if _OUR_FOLDERS.fullmatch(os.path.dirname(name))]
    small = [name for name in names if name.endswith(_SMALL_FILES) and not name.endswith(".index.json")]
    weights = preferred([name for name in names if weight_files([os.path.basename(name)])])
    for suffix in READERS:
        if chosen := [name for name in weights if name.removesuffix(".index.json").endswith(suffix)]:
            if suffix == ".gguf" and len({_SHARD_NUMBER.sub("", name) for name in chosen}) > 1:
                raise LoaderError(f"it holds several models, {listing(chosen)}; download one and pass its path")
            return small + chosen
    raise LoaderError(f"it holds no file ending in {listing(READERS)}")
