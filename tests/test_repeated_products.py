"""A small product that comes again keeps its structure, within bounds, and is right."""

import weakref

import numpy as np
import pytest
from matrices import FEW, assert_equals, matrix

import smm
from smm._bench.measuring import wall_milliseconds
from smm._devices import registry
from smm._spgemm import product, recent


@pytest.fixture(autouse=True)
def _whole_products():
    """Takes the place of the one in conftest.py."""
    recent.forget_products()


@pytest.fixture
def searches(monkeypatch):
    """Gets an entry whenever a product looks for its pattern."""
    found, search = [], product.search_product
    monkeypatch.setattr(product, "search_product", lambda *x: found.append(1) or search(*x))
    return found


@pytest.mark.parametrize("sizes", [[2, 3, 2, 3], [9, 3, 9, 3]])
def test_a_repeated_product_finds_no_pattern_and_takes_new_values(backend, searches, sizes):
    (A, a), (B, b) = (matrix(backend, sizes, sizes, seed=seed) for seed in (1, 2))
    first = (A @ B).to_dense()
    for factor in 2, 3, 4:
        assert_equals(factor * A @ B, factor * a @ b, 100)
        assert_equals(B @ A, b @ a, 100)
        assert_equals(smm.matmul(A, B, op_a="T", alpha=factor), factor * a.T @ b, 100)
    assert_equals(A.astype("complex128") * 1j @ B.astype("complex128"), 1j * a @ b, 100)
    np.testing.assert_array_equal((A @ B).to_dense(), first)
    assert len(searches) == 3 * 2
    assert smm.matmul(A, B, eps=1e9).nblocks == 0
    assert smm.matmul(A, B, out=A.identity_like(), keep_pattern=True).nblocks == len(sizes)


@pytest.mark.parametrize("size", [2, 9])
@pytest.mark.parametrize("dropped", [0, 1])
def test_a_repeated_product_goes_with_either_factor(cpu, size, dropped):
    factors = [matrix(cpu, [size] * 3, [size] * 3)[0] for _ in range(2)]
    results = [weakref.ref((factors[0] @ factors[1])._values.pattern) for _ in range(2)]
    assert [each() is not None for each in results] == [False, True]
    del factors[dropped]
    assert results[1]() is None


def test_a_chain_of_repeated_products_is_not_kept_whole(cpu):
    X = first = matrix(cpu, [2, 2], [2, 2])[0].identity_like()
    results = []
    for _ in range(2 * recent.MOST_PRODUCTS):
        _, X = X @ X, X @ X
        results.append(weakref.ref(X._values.pattern))
    assert sum(each() is not None for each in results) <= recent.MOST_PRODUCTS
    assert_equals(X, first.to_dense())


@pytest.mark.parametrize("size", [1, 9])
def test_a_product_that_is_larger_than_it_seemed_is_not_kept(cpu, searches, monkeypatch, size):
    monkeypatch.setattr(recent, "MOST_SIZE", 100)
    column, rows = np.zeros((10, 10)), np.eye(10)
    column[:, 0] = rows[0] = 1
    a, b = (np.kron(each, np.ones((size, size))) for each in (column, rows))
    A, B = (smm.BlockMatrix.from_dense(each, [size] * 10, device="cpu") for each in (a, b))
    for _ in range(3):
        assert_equals(A @ B, a @ b)
    assert len(searches) == 3


def test_the_timer_takes_no_repeated_product_for_a_whole_one(cpu, searches):
    A, _ = matrix(cpu, FEW, FEW)
    wall_milliseconds(cpu, lambda: A @ A, rounds=3, in_a_row=3)
    assert len(searches) == 9


def test_a_repeated_product_waits_for_the_stream_that_wrote_its_lists(driver):
    A, a = matrix(registry.named_device("cuda"), [2, 3], [2, 3], density=1)
    for _ in range(3):
        driver.launched.clear()
        square = smm.matmul(A, A, stream=driver.new_stream())
    assert all("grouped_runs" in name for name, _ in driver.launched)
    assert_equals(square, a @ a, 100)
