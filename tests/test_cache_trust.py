"""What a hit takes on trust: stats, samples, locks and the code that made an entry."""

import errno
import fcntl
import itertools
import logging
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import (
    BF16,
    ERNIE_MOE,
    QWEN_MOE,
    arrays,
    assert_same,
    layer_shapes,
    loaded,
    model,
    run_python,
    values,
    watch_reads,
    write,
)
from test_cache import command, entries, of_source

import fd_loader as fd
from fd_loader.cache import identity, stamps
from fd_loader.cli import main

CONFIG = QWEN_MOE | {"model_type": "llama", "num_experts": 0, "num_hidden_layers": 4, "hidden_size": 512}
FROZEN = {"st_size": 1, "st_mtime_ns": 0, "st_ctime_ns": 0}
FP8 = {"quantization": "wfp8afp8"}


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "fd_loader")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return write(tmp_path / "model", model(CONFIG), CONFIG, shards=2)


@pytest.fixture
def equal_stats(monkeypatch):
    """As in a squashfs image made with SOURCE_DATE_EPOCH=0."""
    monkeypatch.setattr(identity, "_stat", lambda file: SimpleNamespace(st_ino=1, **FROZEN))


@pytest.fixture
def read_only(monkeypatch):
    """Makes writing in a folder fail, which permissions would not for root."""
    folders, write_bytes = [], Path.write_bytes

    def guarded(path, data):
        if any(path.is_relative_to(folder) for folder in folders):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", guarded)
    return folders.append


def is_hit(folder, rank=fd.Placement(), **options):
    """Whichever it is, the tensors are those of the plan."""
    tensors = fd.cached(folder, rank, progress=False, **FP8, **options)
    assert_same(loaded(tensors), loaded(fd.plan(folder, rank, layout="fastdeploy", **FP8)))
    return tensors.hit


def tuned(folder, name, change):
    tensors = model(CONFIG)
    write(folder, tensors | {name: tensors[name] + change}, shards=2)


@pytest.mark.parametrize("name", ["layers.2.self_attn.v_proj", "layers.0.mlp.up_proj", "layers.3.input_layernorm"])
def test_another_model_with_equal_stats_is_a_miss(folder, equal_stats, name):
    assert [is_hit(folder), is_hit(folder)] == [False, True]
    tuned(folder, f"model.{name}.weight", 1)
    assert [is_hit(folder), is_hit(folder)] == [False, True]


@pytest.mark.parametrize("writable", [True, False])
def test_verify_finds_what_the_sample_misses_and_the_next_load_believes_it(
    folder, equal_stats, read_only, capsys, writable
):
    is_hit(folder)
    if not writable:
        read_only(folder / ".cache")
    one_value = np.zeros((100, 512), np.float32)
    one_value[0, 200] = 50
    tuned(folder, "lm_head.weight", one_value)
    status, (row,) = command(capsys, "verify", folder)
    assert (status, row["status"]) == (1, "stale")
    assert command(capsys, "list", folder)[1][0]["status"] == "stale" and not is_hit(folder)


@pytest.mark.parametrize("home", ["writable", "read-only", "someone else's"])
def test_a_read_only_cache_hashes_a_copied_source_once_and_says_so(folder, read_only, monkeypatch, caplog, home):
    is_hit(folder)
    copy = shutil.copytree(folder, folder.with_name("copy"))
    read_only(copy)
    spare = folder.with_name("home") / f"fd_loader-{os.geteuid()}"
    spare.mkdir(parents=True)
    spare.chmod(0o777 if home == "someone else's" else 0o700)
    if home == "read-only":
        read_only(spare)
    reads = watch_reads(monkeypatch)
    for first in (True, False):
        reads.clear()
        caplog.clear()
        assert fd.cached(copy, **FP8).hit
        assert bool(of_source(reads)) == ("hashing" in caplog.text) == first
    assert any(spare.rglob("stamps.json")) == (home == "writable")


def test_a_mount_that_renumbers_its_files_hits_by_the_hash(folder, monkeypatch, caplog):
    inodes = itertools.count()
    monkeypatch.setattr(identity, "_stat", lambda file: SimpleNamespace(st_ino=next(inodes), **FROZEN))
    assert [is_hit(folder), is_hit(folder), is_hit(folder)] == [False, True, True]
    assert caplog.text.count("hashing") == 2


def test_the_log_says_when_stamps_have_nowhere_to_go(folder, read_only, caplog):
    read_only(folder.parent)
    stamps.add_stamps(folder, ["a"])
    assert "XDG_CACHE_HOME" in caplog.text


def test_reads_of_a_draft_that_was_opened_again_are_recorded(tmp_path):
    """The server plans a draft in `mtp/` once for the cache and once for its layers."""
    shapes = layer_shapes(ERNIE_MOE, "ernie.mtp_block.0") | {"ernie.mtp_linear_proj.0.weight": (40, 80)}
    shapes |= {f"ernie.mtp_{side}_norm.0.weight": (40,) for side in ("emb", "hidden")}
    write(write(tmp_path, model(ERNIE_MOE, "ernie"), ERNIE_MOE) / "mtp", arrays(shapes), ERNIE_MOE)
    draft = fd.Placement(draft=True)
    recorder = identity.SourceRecorder(fd.cached(tmp_path, draft, progress=False, **FP8)._cache.identity)
    recorder.read(fd.plan(tmp_path, draft).values())
    assert list(recorder.finish()[0]["files"]) == ["model.safetensors"]


LOAD = """
import sys
sys.path.insert(0, sys.argv[1])
import fd_loader as fd
tensors = fd.cached(sys.argv[2], quantization=None, progress=False)
print(tensors.hit, "numba" in sys.modules, tensors["model.norm.weight"].numpy().astype("float32").sum())
"""


def test_other_code_keeps_an_entry_only_if_it_would_make_the_same_bytes(folder, tmp_path):
    package = shutil.copytree(Path(fd.__file__).parent, tmp_path / "next" / "fd_loader")
    norm = values("model.norm.weight", 512).astype(BF16).astype(np.float32)

    def start(addition=""):
        with (package / "layouts" / "fastdeploy" / "__init__.py").open("a") as source:
            source.write(addition)
        hit, numba, total = run_python("-c", LOAD, package.parent, folder).split()
        return hit == "True", numba == "True", np.float32(total)

    fd.cached(folder, quantization=None, progress=False)
    assert start() == (True, False, norm.sum())
    assert start("# The same bytes.\n")[::2] == (True, norm.sum())
    assert start() == (True, False, norm.sum())
    changed = """
def tensors(share, recipe, before=tensors):
    from fd_loader.layouts.fastdeploy.parameters import _scaled
    return (made := before(share, recipe)) | {"model.norm.weight": _scaled(made["model.norm.weight"], 0.5)}
"""
    assert start(changed)[::2] == (False, norm.sum() / 2)


def test_an_unknown_keyword_is_refused(folder):
    with pytest.raises(fd.LoaderError, match="takes no lm_head_f32; .*lm_head_fp32"):
        fd.cached(folder, lm_head_f32=True, **FP8)


def test_a_deleted_entry_is_named_until_it_is_built_or_pruned(folder, capsys):
    build = ["build", folder, "--quantization", "wfp8afp8", "-tp", 2]
    for cure in (build, ["prune", folder]):
        shutil.rmtree(command(capsys, *build)[1][1]["path"])
        status, rows = command(capsys, "verify", folder)
        assert (status, [row["status"] for row in rows]) == (1, ["ok", "missing"])
        assert "TP rank 1 of 2, wfp8afp8" in rows[1]["reason"]
        assert command(capsys, *cure)[0] == command(capsys, "verify", folder)[0] == 0


def test_nothing_to_verify_is_a_failure(folder, tmp_path, capsys):
    shared = tmp_path / "shared"
    other = shutil.copytree(folder, tmp_path / "other")
    tuned(other, "lm_head.weight", 1)
    is_hit(other, cache_dir=shared)
    for cache in (tmp_path / "typo", shared):
        assert main(["cache", "verify", str(folder), "--cache-dir", str(cache)]) == 1
        assert f"nothing to verify: {cache}" in capsys.readouterr().err


@pytest.mark.parametrize("closed", ["the cache", "an entry"])
def test_a_cache_that_may_not_be_read_is_named_and_left_alone(folder, monkeypatch, capsys, caplog, closed):
    is_hit(folder)
    (entry,) = entries(folder)
    forbidden = entry.parent if closed == "the cache" else entry

    def guarded(call):
        def check(path, *arguments, **options):
            inside = not isinstance(path, int) and Path(path).is_relative_to(forbidden)
            if inside and (Path(path) != forbidden or call.__name__ == "listdir"):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            return call(path, *arguments, **options)

        return check

    with monkeypatch.context() as patch:
        for name in ("listdir", "stat", "lstat", "open"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        for action in ("list", "verify", "prune"):
            assert main(["cache", action, str(folder)]) == 1
            assert "Permission denied" in "".join(capsys.readouterr())
        assert not is_hit(folder) and "Permission denied" in caplog.text
    assert command(capsys, "verify", folder)[0] == 0 and entry.exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_build_goes_ahead_and_clears_only_old_remains(folder, monkeypatch, code):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    is_hit(folder)
    (entry,) = entries(folder)
    dead, running = (shutil.copytree(entry, entry.with_name(f".{entry.name}.{n * 12}.partial")) for n in "ab")
    for path in (dead, *dead.iterdir()):
        os.utime(path, (0, 0))
    shutil.rmtree(entry)
    assert [is_hit(folder), is_hit(folder)] == [False, True]
    assert running.exists() and not dead.exists()
