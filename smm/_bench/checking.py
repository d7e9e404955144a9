"""NumPy's answer for a stack, and how far from it a kernel may be."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._stacks.problem import Problem
from smm._stacks.runs import Indices, Runs

_GATHERED_BYTES = 8 * 2**20
_COMPARED_BYTES = 2**18


class Verdict(NamedTuple):
    ok: bool
    max_error: float
    """NaN if the result holds one."""


class Reference:
    """Every element of c + sum(a b), from numpy.einsum in double precision."""

    def __init__(
        self, problem: Problem, arrays: list[NDArray[Any]], runs: Runs, largest: float
    ) -> None:
        a, b, c = arrays
        wide = np.promote_types(c.dtype, np.float64)
        left = "remk" if problem.op_a == "N" else "rekm"
        right = "rekn" if problem.op_b == "N" else "renk"

        def gather(blocks: NDArray[Any], indices: Indices, op: str) -> NDArray[Any]:
            gathered = blocks.take(indices, axis=0).astype(wide, copy=False)
            return gathered.conj() if op == "C" else gathered

        self._expected = c.astype(wide)
        for entries in _equal_runs(runs, sum(problem.block_sizes) * wide.itemsize):
            operands = (
                gather(a, entries[..., 0], problem.op_a),
                gather(b, entries[..., 1], problem.op_b),
            )
            sums = np.einsum(f"{left},{right}->rmn", *operands, optimize=True)
            add_blocks(self._expected, entries[:, 0, 2], sums)

        terms = np.bincount(runs.entries[:, 2], minlength=len(c)) * problem.triplet.k
        self._tolerances = tolerances(c.dtype, terms, largest)

    def judge(self, found: NDArray[Any]) -> Verdict:
        """Compare every element, to the tolerance of its own block."""
        errors, step = np.empty(len(found)), max(1, _COMPARED_BYTES // found[0].nbytes)
        with np.errstate(all="ignore"):
            for start in range(0, len(found), step):
                part = slice(start, start + step)
                errors[part] = np.abs(found[part] - self._expected[part]).max(axis=(1, 2))
        return Verdict(bool(np.all(errors <= self._tolerances)), float(errors.max()))


def tolerances(dtype: np.dtype[Any], terms: NDArray[Any], largest: float) -> NDArray[Any]:
    """Return how far off sums of so many products may be, given the bound on their factors."""
    # Signed terms make both a sum and its rounding error grow like a random walk, so the
    # error is near eps * terms. One lost term is far above that.
    reals = 2 if dtype.kind == "c" else 1
    bounds: NDArray[Any] = 4 * np.finfo(dtype).eps * largest**2 * reals * (terms + 4)
    return bounds


def add_blocks(c: NDArray[Any], indices: Indices, blocks: NDArray[Any]) -> None:
    """Add blocks to those of c that ascending indices name, which may repeat."""
    named, starts = np.unique(indices, return_index=True)
    c[named] += blocks if len(named) == len(blocks) else np.add.reduceat(blocks, starts)


def _equal_runs(runs: Runs, entry_bytes: int) -> Iterator[Indices]:
    """Yield all entries as arrays (runs, length, 3), so that one einsum serves many runs."""
    most = max(1, _GATHERED_BYTES // entry_bytes)
    table = runs.segments(most).table
    lengths = table[:, 1] - table[:, 0]
    for length in np.unique(lengths):
        firsts, at_once = table[lengths == length, 0], most // length
        for start in range(0, len(firsts), at_once):
            yield runs.entries[firsts[start : start + at_once, None] + np.arange(length)]
