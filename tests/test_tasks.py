"""Tasks of mixed shapes, through `multiply_tasks` and `plan_tasks`, on every back end."""

import numpy as np
import pytest
from cases import apply_op, assert_close, get, put, random_array

import smm
from smm._devices import registry

MIXED = [(3, 2, [4, 1]), (20, 17, [5, 0, 9]), (40, 35, [7]), (0, 4, [2]), (2, 2, [0])]
"""Runs as (m, n, each task's k), with every class of blocks."""


@pytest.fixture(params=["emulated", "driver", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue(request.param)
    return registry.named_device("cuda")


def make_case(runs, dtype="float64", gap=1):
    """Return a, b, c and shuffled tasks. Some blocks of a and b start or end with their buffers."""
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, *(m * n + gap for m, n, _ in runs)])
    rows = [(m, n, k, 0, 0, c) for (m, n, ks), c in zip(runs, starts, strict=False) for k in ks]
    tasks = np.array(rows, np.int64).reshape(-1, 6)
    sizes = tasks[:, [0, 2]] * tasks[:, [2, 1]]
    lengths = sizes.max(axis=0, initial=0) + 9
    tasks[:, 3:5] = rng.integers(lengths - sizes, endpoint=True)
    tasks[::3, 3:5], tasks[1::3, 3:5] = (lengths - sizes)[::3], 0
    a, b, c = (random_array(rng, each, dtype) for each in (*lengths, max(starts[-1] - gap, 0)))
    return a, b, c, rng.permutation(tasks)


def block(buffer, offset, rows, columns, op="N"):
    shape = (rows, columns) if op == "N" else (columns, rows)
    return apply_op(buffer[offset:][: rows * columns].reshape(shape), op)


def assert_right(found, a, b, c, tasks, alpha=1, beta=1, op_a="N", op_b="N", coefficients=None):
    a, b, c = (each.astype(np.promote_types(each.dtype, float)) for each in (a, b, c))
    c = beta * c if beta else np.zeros_like(c)
    factors = alpha * (np.ones(len(tasks)) if coefficients is None else coefficients)
    for (m, n, k, i, j, place), factor in zip(tasks.tolist(), factors, strict=True):
        block(c, place, m, n)[...] += factor * block(a, i, m, k, op_a) @ block(b, j, k, n, op_b)
    assert_close(found, c, np.bincount(tasks[:, 5], tasks[:, 2]).max(initial=0))


def copies(backend, arrays):
    return [put(backend, each.copy()) for each in arrays]


@pytest.mark.parametrize("side", ["host", "device"])
@pytest.mark.parametrize("way", ["checked", "unchecked", "atomic", "planned"])
def test_each_way_to_a_product(gpu, way, side):
    *host, tasks = make_case(MIXED)
    weights = np.linspace(-1, 1, len(tasks))
    a, b, c = copies(gpu, host)
    table, factors = (tasks, weights) if side == "host" else copies(gpu, (tasks, weights))
    if way == "planned":
        smm.plan_tasks(a, b, c, table, coefficients=factors)(a, b, c, alpha=2, beta=0.5)
    else:
        options = {"check": way == "checked", "deterministic": way != "atomic"}
        smm.multiply_tasks(a, b, c, table, coefficients=factors, alpha=2, beta=0.5, **options)
    assert_right(get(gpu, c), *host, tasks, 2, 0.5, coefficients=weights)
