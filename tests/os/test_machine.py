import os

import pytest

from gpupool._os import machine
from gpupool._os.memory import cgroups

GB = 1 << 30
V1 = "5:cpu,cpuacct:/pod/box\n4:memory:/pod/box\n3:pids:/other\n"
V2 = "0::/pod/box\n"


def v1(folder, limit, quota):
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": 5 * GB,
        f"memory/{folder}/memory.stat": f"active_file 1\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}",
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100_000,
    }


def v2(folder, limit, quota):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": 5 * GB,
        f"{folder}/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
        f"{folder}/cpu.max": f"{quota} 100000",
    }


# Gigabytes in all, gigabytes free (the page cache counts as free), and cores.
WHOLE, LIMITED = (64, 40, 16), (8, 6, 3)
CASES = {
    "no cgroups": (None, {}, WHOLE),
    "v1 unlimited": (V1, v1("pod/box", 2**63 - 4096, -1), WHOLE),
    "v1": (V1, v1("pod/box", 8 * GB, 250_000), LIMITED),
    "v1 mounted at its own group": (V1, v1(".", 8 * GB, 250_000), LIMITED),
    "v1 another controller's group": (V1, v1("other", 8 * GB, 250_000), WHOLE),
    "v2 unlimited": (V2, v2("pod/box", "max", "max"), WHOLE),
    "v2": (V2, v2("pod/box", 8 * GB, 250_000), LIMITED),
    "v2 tighter above": (V2, v2("pod/box", 32 * GB, 800_000) | v2("pod", 8 * GB, 250_000), LIMITED),
    "v2 past the machine": (V2, v2("pod/box", 128 * GB, 3_200_000), WHOLE),
    "v2 overdrawn": (V2, v2("pod/box", GB, 10_000), (1, 0, 1)),
}


@pytest.mark.parametrize(("groups", "limits", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    files["proc/meminfo"] = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB"
    if groups:
        files["proc/self/cgroup"] = groups.strip()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert (machine.total_memory() / GB, round(machine.free_memory() / GB), machine.cores()) == expected
