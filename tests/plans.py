"""Small plans of every kind, each with what NumPy makes of the same operands."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cases import apply_op, put, random_array
from matrices import matrix
from tensors import tensor

import smm

TASKS = [
    (2, 3, 4, 0, 0, 0),
    (2, 3, 1, 9, 12, 0),
    (0, 3, 4, 1, 1, 1),
    (2, 3, 0, 3, 3, 0),
    (2, 1, 4, 0, 16, 7),
]
OVERLAPPING = [*TASKS, (4, 2, 2, 0, 1, 10), (1, 1, 11, 0, 3, 18), (2, 3, 4, 1, 0, 0)]


class Case(NamedTuple):
    plan: Any
    a: np.ndarray
    b: np.ndarray
    reference: Callable[[np.ndarray, np.ndarray], np.ndarray]


def stored(shape, op):
    return shape if op == "N" else shape[::-1]


def with_op(array, op):
    return array if op == "N" else array.T.conj() if op == "C" else array.T


def arrays(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [random_array(rng, shape, dtype) for shape in shapes]


def of_stack(backend, dtype, op_a="N", op_b="N", entries=12, **options):
    """The last block of each array is never named."""
    a, b, c = arrays(dtype, (4, *stored((2, 4), op_a)), (5, *stored((4, 3), op_b)), (3, 2, 3))
    stack = np.random.default_rng(0).integers((3, 4, 2), size=(entries, 3))

    def reference(a, b):
        products = apply_op(a, op_a)[stack[:, 0]] @ apply_op(b, op_b)[stack[:, 1]]
        np.add.at(result := np.zeros_like(c), stack[:, 2], products)
        return result

    placed = (put(backend, each) for each in (a, b, c))
    return Case(smm.plan_stack(*placed, stack, op_a=op_a, op_b=op_b, **options), a, b, reference)


def of_tasks(backend, dtype, op_a="N", op_b="N", tasks=TASKS, weighted=False):
    a, b, c, factors = arrays(dtype, (3, 4), 21, (4, 5), len(tasks))

    def block(array, start, shape, op):
        return with_op(array.ravel()[start:][: np.prod(shape)].reshape(stored(shape, op)), op)

    def reference(a, b):
        result = np.zeros_like(c)
        for (m, n, k, in_a, in_b, in_c), factor in zip(tasks, factors, strict=True):
            product = block(a, in_a, (m, k), op_a) @ block(b, in_b, (k, n), op_b)
            block(result, in_c, (m, n), "N")[...] += factor * product if weighted else product
        return result

    placed, coefficients = (put(backend, x) for x in (a, b, c)), factors if weighted else None
    plan = smm.plan_tasks(*placed, tasks, op_a=op_a, op_b=op_b, coefficients=coefficients)
    return Case(plan, a, b, reference)


def flat_data(blocky):
    return blocky.to_blocks()[-1]


def places_of(blocky):
    """Return where each element of a matrix's or a tensor's dense twin is in its data, or -1."""
    numbers = np.arange(1.0, len(flat_data(blocky)) + 1)
    return blocky.to("cpu").with_data(numbers).to_dense().astype(int) - 1


def of_blocks(plan, A, B, multiply):
    """Only B and the result may be dense."""
    is_dense = isinstance(B, np.ndarray)
    in_a, in_b, in_c = places_of(A), *([None] * 2 if is_dense else map(places_of, (B, plan(A, B))))

    def reference(a, b):
        dense = multiply(np.pad(a, (0, 1))[in_a], b if is_dense else np.pad(b, (0, 1))[in_b])
        return dense if is_dense else dense[in_c >= 0][np.argsort(in_c[in_c >= 0])]

    return Case(plan, flat_data(A), B if is_dense else flat_data(B), reference)


def of_matrices(backend, dtype, op_a="N", op_b="N", density=0.6, patterned=False):
    rows, inner, columns = [2, 1, 2], [1, 3, 3, 1], [2, 2]
    A, _ = matrix(backend, *stored((rows, inner), op_a), dtype, density)
    B, _ = matrix(backend, *stored((inner, columns), op_b), dtype, 0.6, seed=1)
    pattern = matrix(backend, rows, columns, seed=2)[0] if patterned else None
    plan = smm.plan_matmul(A, B, op_a=op_a, op_b=op_b, pattern=pattern)
    return of_blocks(plan, A, B, lambda a, b: with_op(a, op_a) @ with_op(b, op_b))


def of_dense(backend, dtype, op_a="N", op_b="N", vectors=(3,), density=0.6, is_real=False):
    """With `is_real` the matrix is real, whatever the dense array is."""
    own = np.finfo(dtype).dtype if is_real else dtype
    A, _ = matrix(backend, *stored(([2, 1, 2], [1, 3, 3, 1]), op_a), own, density)
    (x,) = arrays(dtype, stored((8, *vectors), op_b))
    plan = smm.plan_matmul(A, x, op_a=op_a, op_b=op_b)
    return of_blocks(plan, A, x, lambda a, b: with_op(a, op_a) @ with_op(b, op_b))


def of_tensors(backend, dtype, subscripts="iaj,kja->kia", conj_a=False, conj_b=False):
    sizes = {"a": [1, 2], "i": [2, 0, 1], "j": [3, 1], "k": [2, 2]}
    A, B = (
        tensor(backend, [sizes[mode] for mode in modes], dtype, 0.7, seed)[0]
        for seed, modes in enumerate(subscripts.partition("-")[0].split(","))
    )

    def multiply(a, b):
        return np.asarray(
            np.einsum(subscripts, a.conj() if conj_a else a, b.conj() if conj_b else b)
        )

    return of_blocks(
        smm.plan_einsum(subscripts, A, B, conj_a=conj_a, conj_b=conj_b), A, B, multiply
    )


KINDS = {
    "stack": of_stack,
    "tasks": partial(of_tasks, op_b="C", tasks=OVERLAPPING, weighted=True),
    "sparse": partial(of_matrices, op_a="T"),
    "dense": partial(of_dense, op_b="T"),
    "einsum": partial(of_tensors, conj_a=True),
}


def gradient(function, x, cotangent):
    """Return that of Re <cotangent, function(x)>, for a function that is linear over the reals."""
    found = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
            (step := np.zeros_like(x))[index] = unit
            found[index] += unit * np.vdot(cotangent, function(step)).real
    return found


def expected_products(case, c):
    """Return the gradients by a and b, given that by the result; and the result."""
    _, a, b, reference = case
    by_a = gradient(lambda x: reference(x, b), a, c)
    return by_a, gradient(lambda x: reference(a, x), b, c), reference(a, b)
