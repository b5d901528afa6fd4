"""How many cores this process may keep busy."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of each control group above this process, and whether it is of cgroup v1."""
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _GROUPS / controller if controllers else _GROUPS
            for level in (Path(group), *Path(group).parents):
                yield mount / str(level).lstrip("/"), bool(controllers)


def _quotas() -> Iterator[float]:
    """The CPU quota, in cores, of each control group above this process."""
    for folder, is_v1 in control_groups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        # A level may be hidden from a container, or have "max" or -1 for no quota.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield quota / period


@functools.cache
def within_quota(count: int) -> int:
    """`count`, or a container's CPU quota, which more threads would spend on waiting."""
    with contextlib.suppress(OSError):
        return min([count, *map(math.ceil, _quotas())])
    return count


def _siblings(cpu: int) -> str:
    """The hardware threads that share its core."""
    try:
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


@functools.cache
def _physical_cores(cpus: frozenset[int]) -> int:
    return len(set(map(_siblings, cpus)))


def usable_cores() -> int:
    """Physical ones: two threads on a core would share its vector units and its cache."""
    return within_quota(_physical_cores(frozenset(os.sched_getaffinity(0))))


def default_threads() -> int:
    """The first number of `OMP_NUM_THREADS`, which may list one for each level, or the cores."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return within_quota(int(given)) if given.isdecimal() and int(given) else usable_cores()
