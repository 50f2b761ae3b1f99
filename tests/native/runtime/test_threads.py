import os
import re

import pytest

from tests.support.commands import find_tool, output_of

CPUS = sorted(os.sched_getaffinity(0))
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
V1, V2 = "sys/fs/cgroup/cpu", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, len(CPUS)),
        ({SIBLINGS.format(cpu): f"{cpu},{cpu + 512}" for cpu in CPUS}, len(CPUS)),
        ({SIBLINGS.format(cpu): f"{CPUS[0]}-{CPUS[-1]}" for cpu in CPUS}, 1),
        ({"proc/self/cgroup": "0::/", f"{V2}/cpu.max": "max 100000"}, len(CPUS)),
        ({"proc/self/cgroup": "0::/", f"{V2}/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", f"{V2}/cpu.max": "150000 100000"}, min(2, len(CPUS))),
        ({"proc/self/cgroup": "0::/a/b", f"{V2}/a/b/cpu.max": "max 1000", f"{V2}/a/cpu.max": "1000 1000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", f"{V2}/c/cpu.max": "1000 1000"}, len(CPUS)),
        (
            {
                "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/f00",
                f"{V1}/cpu.cfs_quota_us": "100",
                f"{V1}/cpu.cfs_period_us": "100",
            },
            1,
        ),
        (
            {"proc/self/cgroup": "2:cpu:/\nodd", f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100"},
            len(CPUS),
        ),
    ],
)
def test_the_default_follows_physical_cores_and_cgroup_quotas(build, tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert int(output_of(build / "lib/count-cores", tmp_path)) == expected


@pytest.mark.parametrize("program", ["lib/check-steps", "tests/check-api"])
def test_no_threads_race(builds, vision_model, program):
    """ThreadSanitizer fails the program at its end. It cannot start under some kernels' address randomization."""
    files = [vision_model("qwen2-vl").text, vision_model("qwen2-vl").mmproj] if program == "tests/check-api" else []
    command = [find_tool("setarch"), "--addr-no-randomize", builds.folder("thread-sanitized") / program, *files]
    assert re.search(r" 0 failed|^ok$", output_of(*command, env={"GGSMITH_VARIANT": ""}))
