"""Storage that takes a millisecond over every request. Needs a C compiler, libfuse 3 and the right to mount."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import fd_loader as fd
from benchmarks import models, peers
from benchmarks.harness import OURS, Result, Workspace, evict, race, warm
from benchmarks.suite_read import one_rank

_LAPSE = 1.1  # seconds after which the kernel has forgotten what it was told about the files


def results(workspace: Workspace) -> Iterator[Result]:
    if not shutil.which("pkg-config") or subprocess.run(["pkg-config", "fuse3"]).returncode:
        yield Result("1 ms latency", note="not run: libfuse 3 is not installed")
        return
    model, many = models.qwen3_moe(replace(workspace, layers=1)), models.many_tensors(workspace)
    rank = fd.Placement(ep_size=8, ep_rank=3)
    with _mirror(workspace.folder) as far:

        def cold(folder: Path) -> None:
            """Cached on the server, as it were, and not on the client."""
            warm(models.shard_files(folder))
            evict(models.shard_files(far / folder.name))

        yield one_rank(workspace, "One rank of EP 8, 1 ms latency", far / model.name, rank, True, partial(cold, model))

        contenders = {
            OURS: partial(fd.plan, far / many.name, rank),
            "safetensors": partial(peers.list_names, models.shard_files(far / many.name)),
        }
        job = "Plan one EP rank of 163 shards, 1 ms latency"
        yield race(workspace, job, 0, contenders, {"safetensors": 1}, lambda: (cold(many), time.sleep(_LAPSE)))


@contextmanager
def _mirror(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        program, mount = Path(scratch, "far_storage"), Path(scratch, "mount")
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
        subprocess.run(["cc", "-O2", "-o", program, Path(__file__).with_name("far_storage.c"), *flags], check=True)
        mount.mkdir()
        with subprocess.Popen([program, folder, mount]) as server:
            try:
                while not mount.is_mount():
                    if server.poll() is not None:
                        raise OSError(f"could not mount a mirror of {folder}")
                    time.sleep(0.01)
                yield mount
            finally:
                server.terminate()
