"""Running a program in a Python process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = """
import numpy as np
import smm
from cases import assert_close, make_case, reference, RUNS
from smm._core.problem import make_problem

def check(triplet, runs=RUNS, **options):
    problem = make_problem(triplet)
    a, b, c, stack = make_case(problem, runs)
    expected = reference(problem, a, b, c, stack)
    assert_close(smm.multiply_stack(a, b, c, stack, **options), expected, max(runs) * triplet[2])
"""


def start(program, prelude=PRELUDE, **environment):
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    return subprocess.Popen(
        [sys.executable, "-c", prelude + textwrap.dedent(program)],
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
