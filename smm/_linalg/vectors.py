"""Random vectors on the host, which tell much of a matrix for far less than a product."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._matrix.operators import M

Vectors = NDArray[Any]

_PROBES = 4


def random_vectors(A: M, *count: int) -> Vectors:
    """Return normal numbers of variance 1. They are the same in every call, and on every rank."""
    rng, shape = np.random.default_rng(A.shape[0]), (A.shape[0], *count)
    numbers = rng.standard_normal(shape)
    if A.dtype.kind == "c":
        return np.asarray((numbers + 1j * rng.standard_normal(shape)) / np.sqrt(2), A.dtype)
    return numbers.astype(A.dtype, copy=False)


def probes(A: M) -> Vectors:
    return random_vectors(A, _PROBES)


def largest_row(images: Vectors) -> float:
    """Estimate the norm of a matrix's largest row, given its product with the probes.

    Unlike the Frobenius norm, this does not hide one wrong eigenvalue in the noise of many rows.
    """
    return float(np.sqrt(np.square(np.abs(images), dtype=float).sum(axis=1).max() / _PROBES))


def distance_from_identity(*factors: M) -> float:
    """Return `largest_row` of a product minus the identity."""
    images = start = probes(factors[0])
    for factor in reversed(factors):
        images = factor @ images
    return largest_row(images - start)
