"""Running a program in a Python process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import numpy as np
import smm
from cases import assert_close, make_case, reference, RUNS
from smm._stacks.problem import make_problem

def check(triplet, runs=RUNS, **options):
    problem = make_problem(triplet)
    a, b, c, stack = make_case(problem, runs)
    expected = reference(problem, a, b, c, stack)
    assert_close(smm.multiply_stack(a, b, c, stack, **options), expected, max(runs) * triplet[2])
"""


def start(program, prelude=PRELUDE, **environment):
    return _start([sys.executable, "-c", prelude + textwrap.dedent(program)], **environment)


def on_ranks(ranks, *arguments, status=0, **environment):
    """Return the output and the complaints of Python under mpiexec, which must not hang."""
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not mpiexec:
        pytest.skip("needs mpiexec")
    command = [mpiexec, "-n", ranks, sys.executable, *arguments]
    # There are more ranks than cores, so one that waits must not spin.
    sharing = {"SMM_NUM_THREADS": 1, "OMP_NUM_THREADS": 1, "MPIR_CVAR_ENABLE_HEAVY_YIELD": 1}
    process = _start(list(map(str, command)), **sharing, **environment)
    try:
        output, complaints = process.communicate(timeout=240)
    finally:
        process.terminate()  # mpiexec passes it on to the ranks.
    assert process.returncode == status, output + complaints
    return output, complaints


def _start(command, **environment):
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    return subprocess.Popen(
        command,
        env={**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Return the output of a process that must end with status 0 and no complaint."""
    try:
        output, complaints = process.communicate(timeout=240)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (0, "")
    return output


def run(program, prelude=PRELUDE, **environment):
    return finish(start(program, prelude, **environment))
