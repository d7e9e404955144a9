"""The three products of every kind of plan, against NumPy. They need no PyTorch."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from cases import assert_close, get, put
from plans import (
    KINDS,
    OVERLAPPING,
    arrays,
    expected_products,
    of_dense,
    of_matrices,
    of_stack,
    of_tasks,
    of_tensors,
)

import smm
from smm._core.libraries import operand
from smm._devices import registry
from smm._gradients import overlaps
from smm._gradients.catalogue import form_for
from smm._gradients.forms import OTHERS, A
from smm._stacks import hints

REAL, COMPLEX = "float64", "complex128"


def check(backend, case):
    (c,) = arrays(case.b.dtype, case.reference(case.a, case.b).shape)
    form = form_for(case.plan._handle.number.item())
    given = [operand("x", put(backend, each)) for each in (case.a, case.b, c)]
    assert case.plan._handle.shape == c.shape
    for side, expected in enumerate(expected_products(case, c)):
        out = put(backend, np.full_like(expected, np.nan, order="C"))
        form(side, *(given[each] for each in OTHERS[side]), operand("out", out))
        assert_close(get(backend, out), expected, 50, f"side {side}")


def test_a_stack(backend):
    check(backend, of_stack(backend, REAL))


def test_a_stack_with_ops(cpu):
    check(cpu, of_stack(cpu, COMPLEX, "C", "T"))


def test_an_atomic_stack_with_cache_hints(emulated, monkeypatch):
    monkeypatch.setattr(hints, "may_pay", lambda *arguments: True)
    case = of_stack(emulated, REAL, deterministic=False)
    assert (get(emulated, case.plan._launch.entries) < 0).any()
    check(emulated, case)


def test_tasks_with_coefficients_and_blocks_that_overlap(backend, monkeypatch):
    monkeypatch.setattr(overlaps, "PIECE", 5)
    check(backend, of_tasks(backend, COMPLEX, "N", "C", OVERLAPPING, weighted=True))


def test_tasks_whose_blocks_are_apart(cpu):
    check(cpu, of_tasks(cpu, COMPLEX, "N", "C"))


def test_a_sparse_product_within_a_pattern(cpu):
    check(cpu, of_matrices(cpu, COMPLEX, "T", "N", patterned=True))


@pytest.mark.parametrize(("op_a", "op_b"), list(itertools.product("NTC", repeat=2)))
def test_a_dense_operand(cpu, op_a, op_b):
    check(cpu, of_dense(cpu, COMPLEX, op_a, op_b))


@pytest.mark.parametrize("ops", ["NN", "TC"])
def test_a_real_matrix_and_a_complex_vector(cpu, ops):
    check(cpu, of_dense(cpu, COMPLEX, *ops, vectors=(), is_real=True))


@pytest.mark.parametrize("conjugates", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("subscripts", ["iaj,kja->kia", "ij,ji->"])
def test_a_contraction(cpu, subscripts, conjugates):
    check(cpu, of_tensors(cpu, COMPLEX, subscripts, *conjugates))


def test_plans_without_work(cpu):
    check(cpu, of_stack(cpu, REAL, entries=0))
    check(cpu, of_tasks(cpu, REAL, tasks=[(2, 3, 0, 0, 0, 0)]))
    check(cpu, of_matrices(cpu, REAL, density=0, patterned=True))
    check(cpu, of_dense(cpu, REAL, density=0))
    check(cpu, of_dense(cpu, REAL, op_b="T", vectors=(0,)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_replays_an_adjoint_of_a_dropped_plan(driver, kind):
    gpu, stream = registry.named_device("cuda"), driver.new_stream()
    case = KINDS[kind](gpu, REAL)
    (c,) = arrays(REAL, case.plan._handle.shape)
    expected, form = expected_products(case, c)[A], form_for(case.plan._handle.number.item())
    *operands, out = (replace(gpu.upload(x), stream=stream) for x in (case.b, c, case.a))

    def captured(form):
        driver.begin_capture(stream)
        try:
            form(A, *operands, out)
        finally:
            graph = driver.end_capture(stream)
        return graph

    with pytest.raises(ValueError, match="run one beforehand"):
        captured(form)
    form(A, *operands, out)
    assert_close(gpu.download(out), expected, 50)
    graph = captured(form)
    del case, form
    with gpu.queue(stream) as queue:
        queue.clear(out)
    smm.synchronize()
    graph.replay(driver.stream(stream))
    assert_close(gpu.download(out), expected, 50)
    graph.destroy()
