"""The stacks that kernels are timed on. docs/timer.md describes them."""

import functools
from dataclasses import dataclass

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.memo import remembered
from smm._stacks.problem import Problem
from smm._stacks.runs import Indices, Runs

WORKLOADS = ("standard", "large", "shuffled", "distinct")
UNIFORM = "uniform"
"""The workload of `smm-timer once`, in which c is drawn as a and b are."""
MOST_BYTES = 4 * 10**9

_ENTRIES, _OPERAND_BLOCKS, _RESULT_BLOCKS = 16_005, 10_000, 1_000
_RUN_LENGTHS, _MEAN_RUN = np.arange(4, 28), 16
_LARGE_OPERAND_BYTES, _LARGE_SCALES = 10**9, (4, 400)


@dataclass(frozen=True, eq=False)
class Workload:
    """A stack, and the blocks of a, b and c that it draws from."""

    stack: Indices
    block_counts: tuple[int, int, int]

    @remembered
    def runs(self) -> Runs:
        return Runs(self.stack)


def workload_size(
    name: str, problem: Problem, entries: int | None
) -> tuple[int, tuple[int, int, int]]:
    """Return the number of entries and the block counts, without building anything."""
    a_bytes, b_bytes, c_bytes = (size * problem.itemsize for size in problem.block_sizes)
    if name == UNIFORM:
        entries = entries or _ENTRIES
        operands = max(1, min(entries, _OPERAND_BLOCKS, MOST_BYTES // 2 // (a_bytes + b_bytes)))
        results = max(1, min(entries // _MEAN_RUN, MOST_BYTES // 2 // c_bytes))
        return entries, (operands, operands, results)
    scale = 1.0
    if entries is not None:
        scale = entries / _ENTRIES
    elif name == "large":
        wanted = round(_LARGE_OPERAND_BYTES / (_OPERAND_BLOCKS * (a_bytes + b_bytes)))
        scale = float(np.clip(wanted, *_LARGE_SCALES))
    results = _ENTRIES if name == "distinct" else _RESULT_BLOCKS
    scale = min(scale, MOST_BYTES / (_OPERAND_BLOCKS * (a_bytes + b_bytes) + results * c_bytes))

    def scaled(count: int) -> int:
        return max(1, int(count * scale + 1e-6))

    entries = entries or scaled(_ENTRIES)
    if name == "distinct" and entries * c_bytes > MOST_BYTES:
        raise SmmValueError(
            f"{entries:,} distinct blocks of c for {problem.triplet} do not fit in 4 GB; use at "
            f"most {MOST_BYTES // c_bytes:,} entries"
        )
    results = entries if name == "distinct" else scaled(_RESULT_BLOCKS)
    return entries, (scaled(_OPERAND_BLOCKS), scaled(_OPERAND_BLOCKS), results)


def make_workload(
    name: str, problem: Problem, entries: int | None = None, seed: int = 0
) -> Workload:
    """Return a workload. Without `entries`, a stack shrinks with its blocks."""
    return _make_workload(name, *workload_size(name, problem, entries), seed)


@functools.lru_cache(maxsize=4)
def _make_workload(name: str, entries: int, counts: tuple[int, int, int], seed: int) -> Workload:
    rng = np.random.default_rng(seed)
    stack = np.empty((entries, 3), np.int32)
    for column in (0, 1):
        stack[:, column] = rng.integers(counts[column], size=entries, dtype=np.int32)
    blocks = np.arange(counts[2], dtype=np.int32)
    if name == "distinct":
        stack[:, 2] = blocks
    elif name == UNIFORM:
        stack[:, 2] = rng.choice(blocks, entries)
    else:
        stack[:, 2] = np.repeat(blocks, _run_lengths(rng, entries, counts[2]))
    return Workload(rng.permutation(stack) if name == "shuffled" else stack, counts)


def _run_lengths(rng: np.random.Generator, entries: int, runs: int) -> Indices:
    """Each length comes equally often, so that the seed does not move the long last run."""
    lengths = rng.permutation(np.resize(rng.permutation(_RUN_LENGTHS), runs - 1))
    ends = np.cumsum(lengths)
    # With fewer blocks than the entries call for, every run stretches.
    stretch = entries / max(runs * _ENTRIES / _RESULT_BLOCKS, lengths.sum() + 1)
    stretched: Indices = np.diff(
        (ends * stretch + 1e-6).astype(np.int32), prepend=0, append=entries
    )
    return stretched
