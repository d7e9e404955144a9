"""How many threads work on the CPU, and how they stop."""

import os
from functools import partial

import pytest

from smm._core import threads

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        ("1:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
        (None, {}, 64),
    ],
)
def test_a_cpu_quota_bounds_threads_and_compilers(tmp_path, monkeypatch, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "_quotas", partial(threads._quotas, tmp_path))
    for setting, expected in ("", (cores, cores)), ("1", (1, 1)), ("100", (100, cores)):
        monkeypatch.setenv("SMM_NUM_THREADS", setting)
        assert (threads.thread_count(), threads.worker_count()) == expected
