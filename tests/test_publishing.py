"""Output that is killed or fails between any two renames does not load, and the same command then succeeds."""

import errno
import fcntl
import itertools
import os
import pathlib
from functools import partial

import pytest
from checkpoints import ERNIE_MOE, assert_same, kv_scales, loaded, model, write, write_json

import fd_loader as fd
from fd_loader.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

TENSORS = model(ERNIE_MOE, "ernie")
COMMANDS = {
    "save": lambda source, out: fd.save(fd.open_checkpoint(source), out, shard_size=80_000, progress=False) or 0,
    "convert": lambda source, out: main(["convert", str(source), str(out)]),
    "shard": lambda source, out: main(["shard", str(source), str(out), "-tp", "2"]),
}


@pytest.fixture
def source(tmp_path):
    write_json(write(tmp_path / "in", TENSORS, ERNIE_MOE) / "kv_cache_scale.json", kv_scales(2))
    return tmp_path / "in"


def before_rename(number, action):
    """A stand-in for `Path.rename`."""
    count, rename = itertools.count(), pathlib.Path.rename
    return lambda path, target: action() if next(count) == number else rename(path, target)


def killed(number, work):
    """Whether a child that does the work got as far as that rename, where it ends without any cleaning up."""
    if not (child := os.fork()):
        try:
            pathlib.Path.rename = before_rename(number, lambda: os._exit(9))
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_between_any_two_renames(tmp_path, source, command):
    def run(out):
        out.mkdir(exist_ok=True)
        (out / "notes").write_text("mine")
        return COMMANDS[command](source, out)

    whole = tmp_path / "whole"
    assert run(whole) == 0
    for number in itertools.count():
        out = tmp_path / str(number)
        if not killed(number, partial(run, out)):
            break
        with pytest.raises(fd.LoaderError):
            fd.open_checkpoint(out)
        killed(2, partial(run, out))  # and the retry too, while it clears up
        assert run(out) == 0
        assert names(out) == names(whole)
        assert_same(loaded(fd.open_checkpoint(out)), loaded(fd.open_checkpoint(whole)))
    assert number >= 3


def test_a_rename_that_fails_leaves_the_folder_as_it_was(tmp_path, source, monkeypatch):
    def fail():
        raise OSError(errno.EIO, "Input/output error")

    (out := tmp_path / "out").mkdir()
    monkeypatch.setattr(pathlib.Path, "rename", before_rename(2, fail))
    assert COMMANDS["convert"](source, out) == 1
    assert names(out) == []


def test_a_retry_without_locks_spares_a_file_that_was_edited_since(tmp_path, source, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (source / "vocab.txt").write_text("theirs")
    (out := tmp_path / "out").mkdir()
    assert killed(3, lambda: COMMANDS["convert"](source, out))
    (out / "vocab.txt").write_text("mine")
    assert COMMANDS["convert"](source, out) == 0
    assert (out / "vocab.txt").read_text() == "mine"


def test_a_dead_writers_files_are_removed_and_a_live_ones_stay(tmp_path, source):
    out = tmp_path / "out"
    assert killed(0, lambda: COMMANDS["save"](source, out))
    (dead,) = tmp_path.glob(".out.*")
    seen = []

    def meanwhile(count):
        if not seen:
            seen.append(dead.exists())
            with pytest.raises(fd.LoaderError, match="cannot hold"):
                fd.save({"__metadata__": TENSORS["lm_head.weight"]}, out)

    fd.save(TENSORS, out, progress=meanwhile)
    assert (seen, sorted(os.listdir(tmp_path))) == ([False], ["in", "out"])
    assert_same(loaded(fd.open_checkpoint(out)), TENSORS)
