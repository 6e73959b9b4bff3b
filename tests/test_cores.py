"""Thread counts follow a container's CPU quota."""

import math
import os
import threading

import numpy as np
import pytest
from checkpoints import loaded

from fd_loader.host import cores
from fd_loader.tensor.lazy import compute


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/app", {"pod/cpu.max": "100000 50000\n", "pod/app/cpu.max": "800000 100000\n"}, 2),
        ("4:cpu,cpuacct:/docker/hidden\n3:cpuset:/\n0::/", v1("cpu,cpuacct", 400000), 4),
        ("1:cpu:/job", v1("cpu", -1) | v1("cpu/job", 50000), 0.5),
        ("1:cpu:/", v1("cpu", -1), math.inf),
        (None, {}, math.inf),
    ],
)
def test_quotas(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == expected


def test_a_load_on_a_large_machine_keeps_to_its_quota(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(128))
    monkeypatch.setattr(cores, "cpu_quota", lambda: 2.5)
    threads, meeting = set(), threading.Barrier(3, timeout=10)

    def work(filler, out):
        threads.add(threading.current_thread())
        meeting.wait()

    loaded({f"w{n}": compute(work, [], [((4 << 20,), np.dtype("u1"))])[0] for n in range(12)})
    assert len(threads) == 3
