"""CPU quotas, read from files that are laid out as the kernel's."""

import pytest

from abreast.comm.cores import cpu_quota

V2 = "30 20 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 20 0:27 {root} {folder}/set rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {root} {folder} rw - cgroup cgroup rw,cpu,cpuacct"
)


def v1(quota, folder="."):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("mounts", "root", "cgroup", "files", "cores"),
    [
        (V2, "/", "0::/", {"cpu.max": "250000 100000"}, 2),
        (V2, "/", "0::/", {"cpu.max": "5000 100000"}, 1),
        (V2, "/", "0::/", {"cpu.max": "max 100000"}, None),
        (V2, "/", "0::/pod/c", {"pod/cpu.max": "150000 50000", "pod/c/cpu.max": "800000 100000"}, 3),
        (V2, "/", "0::/pod/c", {"other/cpu.max": "100000 100000", "pod/c/cpu.max": ""}, None),
        (V1, "/docker/c", "3:cpuset:/a\n2:cpu,cpuacct:/docker/c\n0::/", v1(400000), 4),
        (V1, "/", "2:cpu,cpuacct:/docker/c", v1(-1) | v1(600000, "docker/c") | v1(100000, "set"), 6),
        (V1, "/", "2:cpu,cpuacct:/", v1(-1), None),
        ("", "/", "nonsense", {}, None),
    ],
)
def test_the_tightest_quota_counts(mounts, root, cgroup, files, cores, tmp_path):
    for name, text in {**files, "cgroup": cgroup, "mountinfo": mounts.format(root=root, folder=tmp_path)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_quota(str(tmp_path)) == cores
    assert cpu_quota(str(tmp_path / "no such system")) is None
