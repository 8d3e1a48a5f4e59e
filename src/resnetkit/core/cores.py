"""How many of the machine's cores this process should use."""

import math
import os
from pathlib import Path, PurePosixPath

CGROUP_LIST = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def local_processes() -> int:
    """Return how many processes torchrun started on this machine, or 1 without it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def available_cores() -> int:
    """Return the number of logical cores that this process may run on, and has the quota for."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    limits = [cores or 1]
    for folder in _cgroup_folders():
        quota = _quota(folder)
        if quota:
            limits.append(quota)
    return min(limits)


def cores_per_process() -> int:
    """Return this process's equal part of the available cores."""
    return max(1, available_cores() // local_processes())


def _cgroup_folders() -> list[Path]:
    """Return the folders of this process's CPU cgroup and of those above it, which limit it too.

    Some may not exist, since a container can have its own cgroup mounted as the root.
    """
    try:
        lines = os.fsdecode(CGROUP_LIST.read_bytes()).splitlines()
    except OSError:  # only Linux has cgroups
        return []
    folders = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one hierarchy for all controllers
            mount = CGROUP_ROOT
        elif "cpu" in controllers.split(","):
            mount = CGROUP_ROOT / "cpu"
        else:
            continue
        cgroup = PurePosixPath(path.lstrip("/"))
        folders += [mount / name for name in (cgroup, *cgroup.parents)]
    return folders


def _quota(folder: Path) -> int | None:
    """Return a cgroup's limit in cores, rounded up, or None. `docker run --cpus` sets one."""
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:
            quota = (folder / "cpu.cfs_quota_us").read_text().strip()
            period = (folder / "cpu.cfs_period_us").read_text()
    except OSError:
        return None
    if not quota.isdecimal():  # "max" in version 2, and -1 in version 1
        return None
    return math.ceil(int(quota) / int(period))
