import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.hardware import cpu
from stoker.units import GIB


def host(allowed="0-15", extra=None):
    """Eight cores of two threads each."""
    cpu = "sys/devices/system/cpu"
    files = {f"{cpu}/cpu{n}/topology/thread_siblings": f"{n // 2}\n" for n in range(16)}
    files[f"{cpu}/online"] = "0-15\n"
    files["proc/self/status"] = f"Name:\tx\nCpus_allowed_list:\t{allowed}\n"
    return (files | (extra or {})).get


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (host(), (8, 8)),
        (host("0-5"), (3, 8)),
        (host("0-255"), (8, 8)),
        (host(extra={"sys/devices/cpu_atom/cpus": "12-15\n"}), (6, 6)),
        (host("10-15", {"sys/devices/cpu_atom/cpus": "12-15\n"}), (1, 8)),
        (host("12-15", {"sys/devices/cpu_atom/cpus": "12-15\n"}), (2, 8)),
        (host(extra={"sys/fs/cgroup/cpu.max": "250000 100000\n"}), (3, 8)),
        (host(extra={"sys/fs/cgroup/cpu.max": "max 100000\n"}), (8, 8)),
        (
            host(
                extra={
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
                }
            ),
            (1, 8),
        ),
        (
            host(
                extra={
                    "proc/self/cgroup": "0::/system.slice/stoker.service\n",
                    "sys/fs/cgroup/system.slice/cpu.max": "200000 100000\n",
                    "sys/fs/cgroup/system.slice/stoker.service/cpu.max": "400000 100000\n",
                }
            ),
            (2, 8),
        ),
    ],
)
def test_cores(read, expected):
    assert cpu.cores(read) == cpu.Cores(*expected)


@pytest.mark.parametrize(
    "read",
    [{}.get, host("x"), host(extra={"sys/devices/system/cpu/cpu3/topology/thread_siblings": None})],
)
def test_an_unreadable_topology(read):
    assert cpu.cores(read) is None


@given(st.sets(st.integers(0, 4096)))
def test_cpu_lists(cpus):
    assert cpu.parse_cpu_list(",".join(f" {n}-{n},{n}" for n in cpus)) == sorted(cpus)


@pytest.mark.parametrize("text", ["3-1", "a-b", "0-70000", "1-", "-1"])
def test_bad_cpu_lists(text):
    with pytest.raises(ValueError):
        cpu.parse_cpu_list(text)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": 8 * GIB, "memory.current": 3 * GIB}, (8, 5)),
        (
            {
                "memory.max": 8 * GIB,
                "memory.current": 7 * GIB,
                "memory.stat": f"inactive_file {GIB}",
            },
            (8, 2),
        ),
        ({"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB}, (4, 3)),
        ({"memory.max": "max", "memory/memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
)
def test_container_memory(files, expected):
    memory = cpu.container_memory({f"sys/fs/cgroup/{k}": f"{v}\n" for k, v in files.items()}.get)
    assert (memory and (memory.limit / GIB, memory.available / GIB)) == expected
