"""Stacks to test a kernel on, and NumPy's answers to them, for any back end."""

import ctypes
import dataclasses
import mmap

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from smm._codegen.compilers import compiler_for
from smm._codegen.source import Declarations, Source
from smm._core.errors import CompileError
from smm._core.integers import round_up
from smm._core.libraries import look_at, operand
from smm._stacks.kernels.family import Kernel, render_kernel
from smm._stacks.launch import AtomicLaunch, bind
from smm._stacks.runs import Runs

RUNS = (1, 2, 3, 17)
OPERAND_BLOCKS = 5

AWKWARD_TRIPLETS = [
    (1, 1, 1),
    (1, 1, 500),
    (81, 9, 9),
    (9, 81, 9),
    (9, 9, 81),
    (47, 37, 21),
    (96, 96, 96),
    (256, 16, 16),
]
"""Ragged shapes, and those just beyond the limits that kernels tend to have."""


def put(backend, array):
    """Return a host array as a user holds it on a back end."""
    return backend.upload(array).exported()


def get(backend, array, stream=None):
    return backend.download(look_at(array), stream)


def view(array, start, shape):
    return look_at(array).view(start, *shape).exported()


def raw_source(name, arguments, text, threads=1):
    """Return a kernel that no template renders. In its text, ARGUMENTS stands for those."""
    declare = Declarations(element=np.complex128, value=np.complex64)
    return Source(
        name, text.replace("ARGUMENTS", declare.arguments(arguments)), declare.declared, threads
    )


def compiler_or_skip(target):
    try:
        return compiler_for(target)
    except CompileError as error:
        pytest.skip(str(error))


def first_guess(family, problem, target, **changes):
    parameters = dataclasses.replace(family.guesses(problem, target)[0], **changes)
    return Kernel(problem, target, parameters)


def random_array(rng, shape, dtype):
    values = rng.uniform(-1, 1, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.uniform(-1, 1, shape)
    return values.astype(dtype)


def make_case(problem, runs):
    """Return a, b, c and a shuffled stack that names the first and the last block of each.

    Block 1 of c is never named.
    """
    rng = np.random.default_rng(0)
    counts = OPERAND_BLOCKS, OPERAND_BLOCKS, len(runs) + 1
    a, b, c = (
        random_array(rng, (count, *shape), problem.dtype)
        for count, shape in zip(counts, problem.block_shapes, strict=True)
    )
    stack = rng.integers(OPERAND_BLOCKS, size=(sum(runs), 3), dtype=np.int32)
    stack[:, 2] = np.repeat(np.delete(np.arange(len(c)), 1), runs)
    stack[0, :2], stack[-1, :2] = (0, OPERAND_BLOCKS - 1), (OPERAND_BLOCKS - 1, 0)
    return a, b, c, rng.permutation(stack)


def make_dbcsr_case(triplet, dtype, runs=RUNS):
    """Return DBCSR's flat a, b and c, a stack of odd and even offsets, and the updated c.

    The stack reaches the first and the last element of each buffer.
    """
    m, n, k = triplet
    rng, room = np.random.default_rng(0), 50
    c_offsets = 1 + np.arange(len(runs)) * (m * n | 1)
    sizes = m * k + room, n * k + room, c_offsets[-1] - 1 + m * n
    a, b, c = (random_array(rng, size, dtype) for size in sizes)
    stack = rng.integers(1, room + 2, (sum(runs), 3), dtype=np.int32)
    stack[:, 2] = np.repeat(c_offsets, runs)
    stack[0, :2], stack[-1, :2] = (1, room + 1), (room + 1, 1)

    def block(buffer, offset, rows, columns):
        return buffer[offset - 1 :][: rows * columns].reshape(columns, rows).T

    wide_a, wide_b, expected = (x.astype(np.promote_types(dtype, np.float64)) for x in (a, b, c))
    for ia, ib, ic in stack:
        block(expected, ic, m, n)[...] += block(wide_a, ia, m, k) @ block(wide_b, ib, n, k).T
    return a, b, c, rng.permutation(stack), expected


def apply_op(blocks, op):
    return {"N": blocks, "T": blocks.mT, "C": blocks.conj().mT}[op]


def reference(problem, a, b, c, stack, alpha=1, beta=1, *, named_only=True):
    """Compute in double precision. A kernel applies beta only to the blocks that are named."""
    wide = np.promote_types(problem.dtype, np.float64)
    a, b = apply_op(a.astype(wide), problem.op_a), apply_op(b.astype(wide), problem.op_b)
    result, scaled = c.astype(wide), np.unique(stack[:, 2]) if named_only else slice(None)
    result[scaled] = beta * result[scaled] if beta else 0
    for ia, ib, ic in stack:
        result[ic] += alpha * a[ia] @ b[ib]
    return result


def call(backend, launch, a, b, c, alpha=1, beta=1):
    """Run a launch on arrays that are on the back end's device, and return c on the host."""
    left, right, out = operand("a", a), operand("b", b), operand("c", c, output=True)
    if not isinstance(launch, AtomicLaunch):
        # As if the stack named every block, so that the kernel itself applies beta.
        out.shape = launch._runs, *out.shape[1:]
    with backend.queue(None, left, right, out) as queue:
        launch(queue, left, right, out, alpha, beta)
    return get(backend, c)


def multiply(backend, kernel, a, b, c, stack, alpha=1, beta=1, place=None):
    """Return a kernel's c for host arrays, which `place` copies to memory of its choice."""
    place = place or (lambda array: put(backend, array.copy()))
    entries = Runs(stack).entries
    product = bind(backend, kernel, Runs(place(entries) if backend.is_host else entries))
    return call(backend, product, place(a), place(b), place(c), alpha, beta)


def assert_close(found, expected, terms, note=""):
    """Allow for rounding in a sum of so many terms, but not for the loss of one of them."""
    eps = float(np.finfo(found.dtype).eps)
    # A long run repeats a few products, so its sum grows, and each rounding with it.
    relative, absolute = eps * terms**0.5, 8 * eps * (terms + 4)
    np.testing.assert_allclose(found, expected, rtol=relative, atol=absolute, err_msg=note)


def check(backend, kernel, runs=RUNS, alpha=1, beta=1, place=None):
    """Compare a kernel with NumPy in every element. With beta 0, c starts as NaN."""
    problem = kernel.problem
    a, b, c, stack = make_case(problem, runs)
    if beta == 0:
        c.fill(np.nan)
    named_only = backend.is_host or problem.deterministic
    expected = reference(problem, a, b, c, stack, alpha, beta, named_only=named_only)
    found = multiply(backend, kernel, a, b, c, stack, alpha, beta, place)
    assert_close(found, expected, max(runs) * problem.triplet.k, repr(kernel.parameters))


def check_dbcsr(backend, kernel, runs=RUNS, place=None):
    """Compare a kernel for DBCSR's layout with NumPy. Its problem has a and b swapped."""
    n, m, k = kernel.problem.triplet
    a, b, c, stack, expected = make_dbcsr_case((m, n, k), kernel.problem.dtype, runs)
    found = multiply(backend, kernel, b, a, c, stack, place=place)
    assert_close(found, expected, max(runs) * k, repr(kernel.parameters))


def between_guard_pages(array, at_end):
    """Copy an array to one end of a mapping whose neighbouring pages fault on any access."""
    page, size = mmap.PAGESIZE, round_up(array.nbytes, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (memory, memory[-page:]):
        address = ctypes.c_void_p(guard.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def one_element_in(backend):
    """Return a `place` that gives views which start one element into their buffers."""

    def place(array):
        buffer = put(backend, np.concatenate([array.ravel()[:1], array.ravel()]))
        return view(buffer, 1, array.shape)

    return place


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[
            HealthCheck.function_scoped_fixture,
            HealthCheck.differing_executors,
        ],
    )


def check_all(backend, kernels, **options):
    backend.compiler.build_ahead([render_kernel(kernel).text for kernel in kernels])
    for kernel in kernels:
        check(backend, kernel, **options)


class OnlyDlpack:
    """Another library's array, as far as DLPack before version 1 shows it."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, *, stream=None):
        return self._array.__dlpack__(stream=stream)
