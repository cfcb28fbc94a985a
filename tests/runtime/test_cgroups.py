"""The memory and cores that cgroups leave, and the size of the KV cache that follows from them."""

import functools

import pytest

from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.utils import host

MIB, GIB = 2**20, 2**30
V1_UNLIMITED = 9223372036854771712


def version_2(path, limit, used, cached=0, shared=0):
    return {
        f"{path}/memory.max": limit,
        f"{path}/memory.current": used,
        f"{path}/memory.stat": f"anon {used - cached - shared}\nfile {cached + shared}\n"
        f"shmem {shared}\nactive_file {cached // 4}\ninactive_file {cached - cached // 4}",
    }


def version_1(path, limit, used, cached=0):
    return {
        f"memory/{path}/memory.limit_in_bytes": limit,
        f"memory/{path}/memory.usage_in_bytes": used,
        f"memory/{path}/memory.stat": f"inactive_file 0\ntotal_inactive_file {cached}",
    }


def written(folder, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder, folder / "membership"


CASES = {
    "nearly full": ("0::/", version_2(".", GIB, 1000 * MIB), 24),
    "of cached files": ("0::/", version_2(".", GIB, 1000 * MIB, cached=100 * MIB), 124),
    "of shared memory": ("0::/", version_2(".", GIB, 1000 * MIB, shared=100 * MIB), 24),
    "over its limit": ("0::/", version_2(".", GIB, GIB + MIB), 0),
    "throttled sooner": ("0::/", version_2(".", GIB, 90 * MIB) | {"memory.high": 100 * MIB}, 10),
    "a service": ("0::/a.slice/b", version_2("a.slice/b", 64 * MIB, 4 * MIB), 60),
    "a full parent": (
        "0::/pod/container",
        version_2("pod/container", GIB, MIB) | version_2("pod", GIB, 1010 * MIB),
        14,
    ),
    "v1": ("4:memory:/", version_1(".", GIB, 1000 * MIB, cached=8 * MIB), 32),
    "v1 mounted as the root": ("4:memory:/docker/id\n0::/", version_1(".", GIB, 1000 * MIB), 24),
    "v1 nested": (
        "4:memory:/job/step\n1:cpu,cpuacct:/",
        version_1("job/step", V1_UNLIMITED, MIB) | version_1("job", GIB, 1000 * MIB),
        24,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_memory_that_is_left(case, tmp_path):
    membership, files, left = CASES[case]
    assert host.available_memory(*written(tmp_path, membership, files)) == left * MIB


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}),
        ("1:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 35, "cpu/a/cpu.cfs_period_us": 10}),
    ],
)
def test_a_nested_quota_limits_the_threads(membership, files, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    assert host.usable_threads(*written(tmp_path, membership, files)) == 3


def leave(monkeypatch, folder, free):
    cgroup = written(folder, "0::/", version_2(".", GIB, GIB - free))
    monkeypatch.setattr(host, "available_memory", functools.partial(host.available_memory, *cgroup))


def test_the_pool_fits_beside_the_weights_in_a_nearly_full_cgroup(
    windowed_engine, tmp_path, monkeypatch
):
    folder = EngineFolder(windowed_engine)
    leave(monkeypatch, tmp_path, folder.step_bytes() + 2**18)
    with Engine(windowed_engine) as engine:
        assert 2**16 <= engine.stats().total_pages * KvGeometry(folder.spec).page_bytes < 2**18
        assert engine.generate([5] * 100, SamplingParams(max_tokens=2))[0].token_ids


def test_a_full_cgroup_is_named(windowed_engine, tmp_path, monkeypatch):
    leave(monkeypatch, tmp_path, EngineFolder(windowed_engine).step_bytes() + 100)
    with pytest.warns(match="so the KV cache holds only 16 tokens"):
        Engine(windowed_engine).close()
