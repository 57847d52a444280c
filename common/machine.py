"""What this process may use of the machine. All that is particular to Linux is here."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores within the affinity mask and the container's quota.

    A core's second thread adds no bandwidth or arithmetic, and spinning there slows the first.
    """
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    quotas = [math.inf]
    for group in _control_groups(root, "cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        match (_read(group / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) // int(period))
    return max(1, int(min(len(cores), *quotas)))


def available_memory_bytes(root: Path = ROOT) -> int:
    """What can be had without swapping, within the container's limit."""
    limits = [_table(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for group in _control_groups(root, "memory"):
        # Past memory.high a process is not killed, but it is slowed almost to a halt.
        texts = (_read(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        if caps := [int(text) for text in texts if text.isdigit()]:
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            statistics = _table(group / "memory.stat")
            reclaimable = statistics.get("active_file", 0) + statistics.get("inactive_file", 0)
            limits.append(min(caps) - int(used) + reclaimable)
    return min(limits)


def processor() -> str:
    """Changes whenever code compiled for this processor might not run."""
    lines = _read(ROOT / "proc/cpuinfo").splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def peak_memory_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, since a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            base = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (base / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}
