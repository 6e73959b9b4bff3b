"""The hidden folders in which output is prepared: moving one's entries into place, and clearing up after a kill.

Several renames are not one step. So a journal is written before the first, and whoever finds it unfinished takes the
moved entries back.
"""

from __future__ import annotations

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fd_loader.errors import LoaderError
from fd_loader.storage.locking import Lock, locking

_JOURNAL = ".moves"
_SUFFIX = r"[0-9a-f]{12}\.partial"


@contextmanager
def new_stage(folder: Path, inside: bool) -> Iterator[Path]:
    """A hidden folder in `folder` or beside it. It is locked while it is in use, and removed after."""
    stage = folder / f".{_new_suffix()}" if inside else folder.with_name(f".{folder.name}.{_new_suffix()}")
    stage.mkdir(parents=True)
    try:
        with locking(stage, folder=True):
            yield stage
    finally:
        _discard(stage)


def move_into(stage: Path, folder: Path, is_weights: Callable[[str], bool]) -> None:
    """Weights move last and in reverse order of name, so readers refuse the folder until the very last rename."""
    names = sorted(sorted(os.listdir(stage), reverse=True), key=is_weights)
    for name in names:
        if os.path.lexists(folder / name):
            raise LoaderError(f"{folder / name} exists already and is not overwritten; choose another folder")
    (stage / _JOURNAL).write_text(json.dumps({name: _signature(stage / name) for name in names}))
    sync(stage / _JOURNAL)
    sync(stage)
    for name in names:
        if name == names[-1]:
            sync(folder)  # or a power cut could keep this rename and lose an earlier one
        (stage / name).rename(folder / name)


def clear_abandoned(folder: Path) -> None:
    """Undo and remove what killed processes left on their way to `folder`."""
    folder = folder.absolute()
    for parent, prefix in ((folder, "."), (folder.parent, f".{folder.name}.")):
        with suppress(OSError):  # it does not exist yet, or the leftovers are another user's
            for name in os.listdir(parent):
                if re.fullmatch(re.escape(prefix) + _SUFFIX, name) and not (stage := parent / name).is_symlink():
                    with locking(stage, folder=True) as lock:
                        if lock is Lock.HELD or (lock is Lock.UNSUPPORTED and (stage / _JOURNAL).exists()):
                            # A writer on another machine may not show in the lock. The rename makes it fail cleanly.
                            _discard(stage.rename(parent / f"{prefix}{_new_suffix()}"))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # network and FUSE file systems may have no way to flush a folder
            raise
    finally:
        os.close(descriptor)


def _new_suffix() -> str:
    return f"{uuid.uuid4().hex[:12]}.partial"


def _discard(stage: Path) -> None:
    """If entries cannot be taken back, the stage stays with its journal for the next attempt."""
    with suppress(OSError):
        _take_back(stage)
        shutil.rmtree(stage, ignore_errors=True)


def _take_back(stage: Path) -> None:
    try:
        moves = json.loads((stage / _JOURNAL).read_bytes())
    except (FileNotFoundError, ValueError):  # no entry has moved yet
        return
    names = [name for name in moves if name == os.path.basename(name) and name.strip(".")]
    if any(os.path.lexists(stage / name) for name in names):  # otherwise the move was completed
        for name in reversed(names):
            moved = stage.parent / name
            if not os.path.lexists(stage / name) and moved.exists() and _signature(moved) == moves[name]:
                moved.rename(stage / name)


def _signature(entry: Path) -> list[list[int]]:
    """Sizes and times that tell an entry we moved from one that someone has since put under the same name."""
    statuses = [path.stat() for path in (entry, *sorted(entry.rglob("*"))) if path.is_file()]
    return [[status.st_size, status.st_mtime_ns] for status in statuses]
