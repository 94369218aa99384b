"""What this process may really use: cores and memory, within its affinity and cgroup."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                for folder in (Path(path), *Path(path).parents):
                    home = CGROUPS / controller / folder.relative_to("/")
                    with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                        text = " ".join((home / name).read_text() for name in names)
                        yield [int(word) for word in text.split()]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    # Rounded down: threads that wait for each other suffer most from being throttled.
    return max(1, min([cores or 1, *(quota // period for quota, period in quotas if quota > 0)]))


def usable_memory() -> int:
    """Bytes. The total rather than the free ones, so that choices made from it repeat."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for (limit,) in limits)])


def in_units(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
