"""A contraction as a product of two block matrices, whose pairs the device finds itself.

The modes fuse into rows, inner blocks and columns, of which only those with blocks get a number.
Batch modes belong to all three, which makes the matrices block diagonal.
"""

import math
from typing import NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import stable_order
from smm._core.limits import MAX_DIMENSION, MAX_FACTOR_ELEMENTS
from smm._devices.device import Device, Queue
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._spgemm.product import Product
from smm._tensor.keys import Integers, keys_of, ranked, split_like
from smm._tensor.permutation import Step
from smm._tensor.problem import Method, Operand, Problem
from smm._tensor.structure import Structure
from smm._tensor.subscripts import among


class _Fused(NamedTuple):
    """One axis of the matrices."""

    axis: Axis
    lines: Operand
    """The coordinates of each block row, or block column."""
    numbers: list[Integers]
    """For each of some tensors, the line of each block."""


def fits_matrices(problem: Problem) -> bool:
    a, b = problem.a, problem.b
    groups = _groups(problem)
    return (
        not problem.long(among(groups[0], groups[2]))
        and not (a.structure.has_zeros or b.structure.has_zeros)
        and max(a.structure.elements, b.structure.elements) <= MAX_FACTOR_ELEMENTS
        and all(math.prod(problem.modes[x].largest for x in xs) <= MAX_DIMENSION for xs in groups)
    )


def by_matrices(queue: Queue, problem: Problem, *, keep: bool) -> Method:
    """Put that operand on the left whose modes come first in the result."""
    free = (x for x in problem.letters if (x in problem.a.letters) != (x in problem.b.letters))
    if next(free, "") in problem.a.letters:
        return _in_order(queue, problem, keep)
    method = _in_order(queue, problem._replace(a=problem.b, b=problem.a), keep)
    return method._replace(
        arrange_a=method.arrange_b,
        arrange_b=method.arrange_a,
        multiply=lambda queue, a, b, alpha: method.multiply(queue, b, a, alpha),
    )


def _groups(problem: Problem) -> tuple[str, str, str]:
    a, b, c = problem.a.letters, problem.b.letters, problem.letters
    return among(c, a), among(a, b), among(c, b)


def _in_order(queue: Queue, problem: Problem, keep: bool) -> Method:
    a, b, device = problem.a, problem.b, queue.device
    given = [] if problem.pattern is None else [Operand(problem.letters, problem.pattern)]
    tensors = [a, *given], [a, b], [b, *given]
    rows, inner, columns = (
        _fused(device, problem, *each) for each in zip(_groups(problem), tensors, strict=True)
    )
    nothing = queue.empty(0, problem.dtype)

    def factor(operand: Operand, down: _Fused, across: _Fused, x: int) -> tuple[Values, Step]:
        pattern, order = _pattern(device, down, across, down.numbers[x], across.numbers[0])
        norms = None if operand.norms is None else device.upload(operand.norms[order])
        offsets = np.empty_like(order)
        offsets[order] = pattern.host_offsets[:-1]
        modes = problem.long(down.lines.letters + across.lines.letters)
        return Values(pattern, nothing, norms), problem.arranging(device, operand, modes, offsets)

    (x, arrange_a), (y, arrange_b) = factor(a, rows, inner, 0), factor(b, inner, columns, 1)
    wanted = None
    if given:
        wanted, _ = _pattern(device, rows, columns, rows.numbers[1], columns.numbers[1])
    product = Product(queue, x, y, problem.threshold, wanted, keep=keep)

    def multiply(queue: Queue, a: Array, b: Array, alpha: complex) -> Array:
        return product(queue, Values(x.pattern, a), Values(y.pattern, b), alpha).data

    found = product.method.result
    result, order = _result(problem, found, rows.lines, columns.lines)
    modes = problem.long(rows.lines.letters + columns.lines.letters)
    arrange_c = problem.arranging(
        device, Operand(problem.letters, result), modes, found.host_offsets[order], is_result=True
    )
    return Method("matrices", result, arrange_a, arrange_b, multiply, arrange_c)


def _fused(device: Device, problem: Problem, letters: str, tensors: list[Operand]) -> _Fused:
    parts = [each.coords(letters) for each in tensors]
    coords = np.concatenate(parts, axis=1)
    numbers, firsts = ranked(keys_of(coords, problem.counts(letters)))
    lines = Structure(tuple(problem.modes[x] for x in letters), coords.take(firsts, axis=1))
    return _Fused(Axis(device, lines.volumes), Operand(letters, lines), split_like(numbers, parts))


def _pattern(
    device: Device, down: _Fused, across: _Fused, rows: Integers, columns: Integers
) -> tuple[Pattern, Integers]:
    """Return the pattern of some blocks, and which of those stands at each of its places."""
    order = stable_order(rows * len(across.axis) + columns)
    return Pattern.from_host(device, down.axis, across.axis, rows[order], columns[order]), order


def _result(
    problem: Problem, found: Pattern, rows: Operand, columns: Operand
) -> tuple[Structure, Integers]:
    """Return the structure of a product, and the place of each of its blocks in the pattern."""
    coords = np.empty((len(problem.letters), len(found)), np.int64)
    for lines, numbers in (rows, found.host_block_rows), (columns, found.host_indices):
        axes = [problem.letters.index(letter) for letter in lines.letters]
        coords[axes] = lines.structure.coords.take(numbers, axis=1)
    order = stable_order(keys_of(coords, problem.counts(problem.letters)))
    if problem.pattern is not None:
        return problem.pattern, order
    return Structure(problem.result_modes, coords.take(order, axis=1)), order
