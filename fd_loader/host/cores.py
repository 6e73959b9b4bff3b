"""How many cores this process may keep busy."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """Those that it may run on, or fewer if a container's CPU quota would throttle it."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


@cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The lowest quota, in cores, of our control group and those above it. A container may see only the top one."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # cgroup v2 names no controllers
                names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                for level in (Path(group), *Path(group).parents):
                    folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
                    with suppress(OSError, ValueError):  # no such file, or "max" for no limit
                        quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                        quotas.append(quota / period)
    return min(quota for quota in quotas if quota > 0)  # v1 writes -1 for no limit
