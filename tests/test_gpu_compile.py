"""The vendors' compilers accept the GPU kernels, primitives included. No GPU is needed."""

import dataclasses
import itertools

import pytest
from cases import compiler_or_skip, first_guess

from smm._codegen.engines import usable_engines
from smm._codegen.rendering import number_settings, render, render_kernel
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import Kernel
from smm._stacks.kernels.naive import Naive
from smm._stacks.kernels.staged import Staged
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem

TARGETS = [
    *(gpu_target("cuda", arch) for arch in ("sm_75", "sm_80", "sm_90")),
    *(gpu_target("hip", arch) for arch in ("gfx90a", "gfx942")),
]
# Three fragments of rows take both mma instructions. Lines of odd and even length take every copy.
TRIPLET = Triplet(20, 6, 7)


@pytest.fixture(params=TARGETS, ids=lambda target: target.arch)
def target(request):
    return request.param


@pytest.fixture
def compiler(target):
    return compiler_or_skip(target)


def sample_kernels(target):
    """Yield each family in each dtype under each schedule, and in DBCSR's layout."""
    problems = [
        make_problem(TRIPLET, dtype, *("NN" if deterministic else "CT"), deterministic)
        for dtype, deterministic in itertools.product(DTYPES, (True, False))
    ]
    for problem in [*problems, dbcsr_problem(TRIPLET, "float64")]:
        # The schedules share out the engines between them.
        engine = usable_engines(problem, target)[0 if problem.deterministic else -1].name
        for kernel in (
            first_guess(Direct, problem, target, engine=engine, batch=2),
            first_guess(Staged, problem, target, engine=engine, rows=32, columns=16),
        ):
            yield kernel
            if target.gains_from_hints and problem.deterministic:
                yield dataclasses.replace(kernel, hinted=True)
        if not problem.deterministic:
            yield Kernel(problem, target, *Naive.guesses(problem, target))


def helper_sources(target):
    yield render("gate", "smm_gate", target)
    for dtype in DTYPES:
        yield render("scale", f"smm_scale_{dtype}", target, **number_settings(dtype))


def test_every_kind_of_kernel_compiles(compiler, target):
    sources = [*map(render_kernel, sample_kernels(target)), *helper_sources(target)]
    binary = compiler.compile("\n".join(source.text for source in sources))
    assert not [source.name for source in sources if source.name.encode() not in binary]
