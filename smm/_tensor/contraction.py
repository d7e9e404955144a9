"""The one way to a contraction. It chooses the method."""

import math

from smm._core.errors import SmmValueError
from smm._core.log import logger
from smm._devices.device import Queue
from smm._tensor.by_elements import by_elements
from smm._tensor.by_matrices import by_matrices, fits_matrices
from smm._tensor.by_tasks import by_tasks
from smm._tensor.keys import Integers
from smm._tensor.layouts import CPU_PRICES, GPU_PRICES, Prices, cheapest, layouts_of
from smm._tensor.pairs import Pairs, Partners, find_partners, list_pairs, row_lengths
from smm._tensor.problem import Method, Operand, Problem
from smm._tensor.subscripts import Subscripts, among

_MATRIX_PAIRS = 50_000
"""Listing so many pairs takes the host longer than it takes to set two matrices up."""
_PAIRS_PER_BLOCK, _MOST_LISTED_PAIRS = 4, 10_000_000
_LEAST_BATCH, _SAMPLE = 4, 512


def plan_contraction(queue: Queue, problem: Problem, *, keep: bool) -> Method:
    """With `keep` the method serves any queue, many times. Else it lives while this one is open."""
    if queue.is_capturing:
        raise SmmValueError(
            "a contraction must wait for its lists, which the capture of a CUDA graph forbids; "
            "make a plan beforehand"
        )
    partners = find_partners(problem)
    if _matrices_pay(problem, partners) and fits_matrices(problem):
        method = by_matrices(queue, problem, keep=keep)
    else:
        method = _from_pairs(queue, problem, list_pairs(problem, partners), keep)
    logger.debug(
        "contraction by %s on %s: %d pairs give %d blocks", method.name, queue.device.name,
        partners.total, len(method.result),
    )  # fmt: skip
    return method


def _from_pairs(queue: Queue, problem: Problem, pairs: Pairs, keep: bool) -> Method:
    a, b, count = problem.a, problem.b, len(pairs.in_a)
    modes = Subscripts(*map(problem.long, (a.letters, b.letters, problem.letters)))
    means = _mean_extents(a, pairs.in_a) | _mean_extents(b, pairs.in_b)
    prices = CPU_PRICES if queue.device.is_host else GPU_PRICES
    if _elements_pay(modes, means, prices):
        return by_elements(queue, problem, pairs)
    elements = [each.structure.elements for each in (a, b, pairs.c)]
    layouts = layouts_of(modes, a.conjugates, b.conjugates)
    layout = cheapest(layouts, means, count, elements, prices)
    return by_tasks(queue, problem, pairs, layout, keep=keep)


def _mean_extents(operand: Operand, blocks: Integers) -> dict[str, float]:
    """Return the mean extent of some blocks along each mode, from a sample."""
    sample = blocks[:: len(blocks) // _SAMPLE | 1]
    means = operand.structure.extents.take(sample, axis=1).sum(axis=1) / max(len(sample), 1)
    return dict(zip(operand.letters, means.tolist(), strict=True))


def _matrices_pay(problem: Problem, partners: Partners) -> bool:
    """Matrices spare the host the pairs, but not the blocks, so many pairs must share each."""
    a, b = problem.a, problem.b
    if partners.total <= _MATRIX_PAIRS + _PAIRS_PER_BLOCK * (len(a.structure) + len(b.structure)):
        return False
    most_sharing = min(row_lengths(problem, each).mean() for each in (a, b))
    return most_sharing >= _PAIRS_PER_BLOCK or partners.total > _MOST_LISTED_PAIRS


def _elements_pay(modes: Subscripts, means: dict[str, float], prices: Prices) -> bool:
    """Tell whether a batch is long, and a task would cost more than its multiply-adds."""
    batch = math.prod(means[letter] for letter in among(among(modes.a, modes.b), modes.c))
    return batch >= _LEAST_BATCH and math.prod(means.values()) <= batch * prices.task
