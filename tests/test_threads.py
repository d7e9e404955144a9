"""How many threads work on the CPU, and how they stop."""

import os
from functools import partial

import pytest
from programs import run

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


INTERRUPTED = """
import os, signal, threading, time
import numpy as np
import smm
signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupted(call, has_begun):
    def press():
        while not has_begun():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()
    try:
        call()
    except KeyboardInterrupt:
        return True
"""


@pytest.mark.parametrize("count", [1, 3])
def test_an_interrupt_stops_a_stack_even_inside_a_long_segment(count):
    """The run for the second block would take minutes, and each of its segments seconds."""
    program = """
        a, c = np.ones((1, 256, 256)), np.ones((2, 256, 256))
        stack = np.zeros((400_000, 3), int)
        stack[1:, 2] = 1
        assert interrupted(lambda: smm.multiply_stack(a, a, c, stack), lambda: c[0].min() > 1)
        assert (c[0] == 257).all() and (c[1] == 1).all()
        c[:] = a[:] = 0
        time.sleep(0.2)
        assert not c.any()
        assert (smm.multiply_stack(a + 1, a + 1, c, stack[:201])[1] == 200 * 256).all()
    """
    run(program, INTERRUPTED, SMM_NUM_THREADS=count)


def test_an_interrupt_stops_a_product_of_block_matrices_even_inside_a_block():
    program = """
        from smm._sparse.values import Values
        A = smm.BlockMatrix.from_dense(np.ones((3000, 3000)), [3000], device="cpu")
        results, out = [], A.copy()
        def watched(*arguments):
            results.append(Values.zeros(*arguments))
            return results[-1]
        Values.empty = watched
        def has_begun():
            return results and results[-1].data.owner.flat[0]
        assert interrupted(lambda: smm.matmul(A, A, out=out), has_begun)
        assert not results[-1].data.owner.all() and (out.to_dense() == 1).all()
    """
    run(program, INTERRUPTED)
