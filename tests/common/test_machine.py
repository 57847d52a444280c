import os

import pytest

from hloserve.common.machine import available_memory_bytes, usable_cores

GB = 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": 4 * GB,
    "sys/fs/cgroup/pod/memory.current": 2 * GB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {GB}\ninactive_file {GB}",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n1:name=systemd:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": GB,
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
}
THROTTLED = VERSION_2 | {"sys/fs/cgroup/pod/memory.high": 3 * GB}
SIBLINGS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": n % 4 for n in range(8)}


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 8, 16 * GB),
        (VERSION_2, 3, 3 * GB),
        (VERSION_1, 3, 3 * GB),
        (THROTTLED, 3, 2 * GB),
        (SIBLINGS, 4, 16 * GB),
    ],
)
def test_limits_follow_affinity_siblings_and_containers(
    tmp_path, monkeypatch, files, cores, memory
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for name, text in (files | {"proc/meminfo": f"MemAvailable: {16 << 20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (usable_cores(tmp_path), available_memory_bytes(tmp_path)) == (cores, memory)
