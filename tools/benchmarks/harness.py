"""Timing contenders against each other: in one process, interleaved, by the median."""

from __future__ import annotations

import gc
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.free_memory import appetite, ready_memory

OURS = "fd_loader"
Contender = Callable[[], object]


@dataclass(frozen=True)
class Workspace:
    folder: Path
    layers: int
    """The size of the generated models: each layer is 1.25 GB."""
    repeats: int
    throttle: Path | None = None
    """The `cgroup.procs` of a control group whose reads are limited."""


@dataclass
class Result:
    job: str
    nbytes: int = 0
    """What one run delivers, or 0 to report seconds instead of GB/s."""
    seconds: dict[str, float] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    """For each rival, how many times its speed we mean to reach."""
    note: str = ""


def race(
    workspace: Workspace,
    job: str,
    nbytes: int,
    contenders: Mapping[str, Contender],
    targets: Mapping[str, float] | None = None,
    before: Callable[[], object] = lambda: None,
) -> Result:
    """`before` runs untimed ahead of every run.

    A first round is not timed. It pays for imports and compilation, and shows how much new memory each takes.
    """
    takes = {}
    for name, contender in contenders.items():
        gc.collect()
        before()
        takes[name] = appetite(contender)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    shuffling = random.Random(0)  # so that none always inherits the same rival's aftermath
    for _ in range(workspace.repeats):
        for name in shuffling.sample(list(contenders), len(contenders)):
            gc.collect()
            before()
            with ready_memory(takes[name], max(takes.values())):
                began = time.perf_counter()
                result = contenders[name]()
                times[name].append(time.perf_counter() - began)
            del result
    return Result(job, nbytes, {name: statistics.median(runs) for name, runs in times.items()}, dict(targets or {}))


def evict(files: Iterable[Path]) -> None:
    """Drop files from the page cache."""
    for path in files:
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(files: Iterable[Path]) -> None:
    """Bring files into the page cache."""
    buffer = bytearray(16 << 20)
    for path in files:
        with path.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def disk_bytes(work: Contender) -> int:
    """The bytes that the kernel fetched from storage for this process during `work`."""

    def counter() -> int:
        return int(re.findall(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])

    before = counter()
    work()
    return counter() - before


_MEMORY_PROBE = """
import re
def _status(key): return int(re.findall(key + r":\\s+(\\d+)", open("/proc/self/status").read())[0]) * 1024
{setup}
open("/proc/self/clear_refs", "w").write("5")
_before = _status("VmRSS")
{work}
print(_status("VmHWM") - _before)
"""


def memory(job: str, setup: str, work: str, destination: int = 0) -> Result:
    """How far the statements `work` raise the peak memory of a new process, beyond the destination's bytes."""
    script = _MEMORY_PROBE.format(setup=setup, work=work)
    output = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE, text=True).stdout
    extra = (int(output.split()[-1]) - destination) / 2**20
    return Result(f"Memory: {job}", note=f"destination + {extra:.0f} MiB (target 512{', MISSED' * (extra > 512)})")
