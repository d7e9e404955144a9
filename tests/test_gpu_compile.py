"""The vendors' compilers accept the GPU kernels, primitives included. No GPU is needed."""

import dataclasses
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cases import compiler_or_skip, first_guess

import smm
from smm._batches.kernel import batch_kernel
from smm._bench.inputs.files import read_triplets
from smm._codegen.compilers import Nvcc, compile_file
from smm._codegen.engines import usable_engines
from smm._codegen.rendering import render
from smm._codegen.rtc import Nvrtc
from smm._codegen.targets import gpu_target
from smm._core.checks import DTYPES
from smm._core.libraries import look_at
from smm._devices.parallel import team_kernel
from smm._grouped.atomic import atomic_kernels
from smm._grouped.kernels import CLASSES, segment_kernel
from smm._grouped.listing import listing_sources
from smm._grouped.problem import TaskProblem
from smm._grouped.runs import gpu_block_kernel
from smm._grouped.sizes import Sizes
from smm._sparse.symbolic import marking_kernel
from smm._sparse.triangle import Triangle
from smm._spgemm.factors import Factors
from smm._spgemm.foresight import product_sources
from smm._spgemm.tiled.kernel import tile_config, tile_kernel
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import Kernel, render_kernel
from smm._stacks.kernels.naive import Naive
from smm._stacks.kernels.staged import Staged
from smm._stacks.problem import Triplet, dbcsr_problem, make_problem
from smm._stacks.scaling import scaling_kernel
from smm._stacks.sorting import sorting_sources
from smm._stacks.sources import choose_offline

pytestmark = pytest.mark.slow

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
        engine = usable_engines(problem.numpy_dtype, target)[
            0 if problem.deterministic else -1
        ].name
        for kernel in (
            first_guess(Direct, problem, target, engine=engine, batch=2),
            first_guess(Staged, problem, target, engine=engine, rows=32, columns=16),
        ):
            yield kernel
            if target.fitted.most_hinted_entries and problem.deterministic:
                yield dataclasses.replace(kernel, hinted=True)
        if not problem.deterministic:
            yield Kernel(problem, target, *Naive.guesses(problem, target))


def helper_sources(target):
    yield render("common/gate", "smm_gate", target)
    for dtype in DTYPES:
        yield scaling_kernel(target, np.dtype(dtype))


def test_every_kind_of_kernel_compiles(compiler, target):
    sources = [*map(render_kernel, sample_kernels(target)), *helper_sources(target)]
    binary = compiler.compile("\n".join(source.text for source in sources))
    assert not [source.name for source in sources if source.name.encode() not in binary]


def task_sources(target, dtype, ops, index):
    problem = TaskProblem(np.dtype(dtype), *ops, is_weighted="T" in ops)
    yield from (segment_kernel(target, problem, kind) for kind in CLASSES)
    if target.fitted.tall_shape and dtype == "float64":
        yield segment_kernel(target, problem._replace(is_tall=True), "large")
    yield from atomic_kernels(target, problem, np.dtype(index), is_narrow=index == "int32")
    yield from listing_sources(target, problem, np.dtype(index), 2**20)


# The architectures share out the dtypes between them.
@pytest.mark.parametrize(
    ("platform", "arch", "dtype", "ops", "index"),
    [
        ("cuda", "sm_75", "float32", "TN", "int64"),
        ("cuda", "sm_80", "complex64", "NC", "uint16"),
        ("cuda", "sm_90", "float64", "NN", "int32"),
        ("cuda", "sm_90", "float32", "TT", "int64"),
        ("cuda", "sm_90", "complex128", "CT", "int64"),
        ("hip", "gfx90a", "float32", "NT", "int32"),
        ("hip", "gfx942", "complex128", "CT", "int64"),
    ],
)
def test_the_kernels_for_tasks_compile(platform, arch, dtype, ops, index):
    target = gpu_target(platform, arch)
    sources = list(task_sources(target, dtype, ops, index))
    binary = compiler_or_skip(target).compile("\n".join(source.text for source in sources))
    assert not [source.name for source in sources if source.name.encode() not in binary]
    assert max(source.shared_bytes for source in sources) <= target.shared_bytes


SM_90 = gpu_target("cuda", "sm_90")


def nvrtc_of(major):
    """Return the NVRTC of a wheel. Those of two major releases can be installed side by side."""
    folders = pytest.importorskip("nvidia").__path__
    for folder in folders:
        for path in Path(folder).glob(f"*/lib/libnvrtc.so.{major}"):
            return Nvrtc("sm_90", path)
    pytest.skip(f"needs the wheel of NVRTC {major}")


@pytest.mark.parametrize("which", [12, 13, "nvcc"])
def test_each_of_nvidias_compilers_takes_stacks_and_products(which):
    if which == "nvcc" and not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    compiler = Nvcc("sm_90") if which == "nvcc" else nvrtc_of(which)
    assert which in ("nvcc", compiler.release[0])
    A = smm.BlockMatrix.identity([5, 13], device="cpu")._values
    options = {"is_filtered": True, "finds_pattern": True}
    sources = [*map(render_kernel, sample_kernels(SM_90))][::4]
    sources += [*helper_sources(SM_90), team_kernel("sparse/order_rows", words=8)(SM_90)]
    sources.append(marking_kernel("sparse/mark_chosen")(SM_90))
    for template in "find_terms", "submatrix":
        sources.append(team_kernel(f"sparse/{template}", A.dtype)(SM_90))
    sources += sorting_sources(SM_90, look_at(np.zeros((1, 3), np.int64)), cuts=True)
    sources += (batch_kernel(SM_90, A.dtype, x, "Nt", 2)[1] for x in (TRIPLET, Triplet(40, 40, 9)))
    for method in ("blockwise", "sorted", tile_config(SM_90, A.dtype, A.pattern.columns)):
        for triangle in (None, Triangle()):
            mirrors = bool(triangle) and not isinstance(method, str)
            factors = Factors(A.pattern, A.pattern, triangle=triangle, may_mirror=mirrors)
            sources += product_sources(SM_90, A.dtype, factors, method, **options)
    binary = compiler.compile("\n".join(source.text for source in dict.fromkeys(sources)))
    assert not [source.name for source in sources if source.name.encode() not in binary]


def compile_without_spills(sources):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    flags = "-cubin -arch=sm_90 --jump-table-density=0 -Xptxas "
    flags += "--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"
    text = "\n".join(source.text for source in sources)
    return compile_file(["nvcc", *flags.split()], text, "kernel.cu", "")


@pytest.mark.parametrize("deterministic", [True, False], ids=["deterministic", "atomic"])
def test_the_headline_kernels_spill_nothing_on_an_h100(deterministic):
    triplets = read_triplets(Path(__file__).parents[1] / "tools" / "headline.txt")
    problems = (make_problem(triplet, deterministic=deterministic) for triplet in triplets)
    kernels = (choose_offline(problem, SM_90).kernel for problem in problems)
    assert compile_without_spills(map(render_kernel, kernels))


def test_nor_do_the_kernels_of_real_block_matrices():
    dtype, sizes = np.dtype("float64"), (Sizes(5, 5), Sizes(13, 13), Sizes(23, 23))
    inner = (SimpleNamespace(mean_size=each, distinct=[each]) for each in (4, 6, 20, 23))
    configs = [tile_config(SM_90, dtype, each) for each in inner]
    tiled = [tile_kernel(each, mirrors=x) for each in configs for x in (False, True)]
    blockwise = [gpu_block_kernel(SM_90, dtype, rows, sizes, Sizes(5, 23))[1] for rows in sizes]
    assert compile_without_spills(tiled + blockwise)


def test_a_spill_would_be_noticed():
    source = render_kernel(first_guess(Direct, make_problem((32, 32, 32)), SM_90))
    starved = source.text.replace("bounds__(THREADS)", "bounds__(1024)")
    with pytest.raises(smm.CompileError, match="spill"):
        compile_without_spills([dataclasses.replace(source, text=starved)])
