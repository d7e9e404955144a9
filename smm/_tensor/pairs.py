"""The pairs of blocks that meet in a contraction, and the blocks of the result that they make."""

import math
from typing import NamedTuple

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.integers import ranges, stable_order, starts_of
from smm._core.limits import MAX_HOST_BLOCKS
from smm._tensor.keys import Integers, joint_keys, keys_of, places_in, ranked, runs_of, split_like
from smm._tensor.problem import Operand, Problem
from smm._tensor.structure import Structure
from smm._tensor.subscripts import among, besides

_TABLE_KEYS_PER_BLOCK = 4
"""Up to so many, keys index a table as they are."""


class Partners(NamedTuple):
    """For each block of A, the blocks of B that it meets."""

    order: Integers
    """B's blocks, of which those of one block of A are a stretch."""
    firsts: Integers
    counts: Integers
    total: int


class Pairs(NamedTuple):
    """Those that have elements, by their blocks of the result and then of A."""

    c: Operand
    in_a: Integers
    in_b: Integers
    in_c: Integers


def find_partners(problem: Problem) -> Partners:
    a, b = problem.a, problem.b
    counts = problem.counts(shared := among(a.letters, b.letters))
    span, weights = math.prod(counts), problem.weights(shared)
    blocks = len(a.structure) + len(b.structure)
    if weights is not None and span <= _TABLE_KEYS_PER_BLOCK * blocks:
        of_a, of_b = a.keys(weights), b.keys(weights)
    else:
        parts = a.coords(shared), b.coords(shared)
        ranks, firsts = ranked(keys_of(np.concatenate(parts, axis=1), counts))
        (of_a, of_b), span = split_like(ranks, parts), len(firsts)
    lengths = np.bincount(of_b, minlength=span)
    found = lengths[of_a]
    return Partners(stable_order(of_b), starts_of(lengths)[of_a], found, int(found.sum()))


def list_pairs(problem: Problem, partners: Partners) -> Pairs:
    check_count(partners.total)
    a, b, letters = problem.a, problem.b, problem.letters
    in_a = np.arange(len(a.structure)).repeat(partners.counts)
    in_b = partners.order.take(ranges(partners.firsts, partners.counts))
    if problem.threshold > 0:
        in_a, in_b = _without_small(problem, in_a, in_b)

    keys, *wanted = _result_keys(problem, in_a, in_b)
    if (result := problem.pattern) is None:
        order, is_new = runs_of(keys)
        firsts, in_c = order.compress(is_new), is_new.cumsum() - 1
        coords = _result_coords(problem, in_a.take(firsts), in_b.take(firsts))
        result = Structure(problem.result_modes, coords)
    else:
        places = places_in(wanted[0], keys)
        order = stable_order(places + 1)[np.count_nonzero(places < 0) :]
        in_c = places[order]

    in_a, in_b = in_a.take(order), in_b.take(order)
    if a.structure.has_zeros or b.structure.has_zeros:
        kept = (a.structure.volumes[in_a] > 0) & (b.structure.volumes[in_b] > 0)
        in_a, in_b, in_c = in_a[kept], in_b[kept], in_c[kept]
    return Pairs(Operand(letters, result), in_a, in_b, in_c)


def _result_keys(problem: Problem, in_a: Integers, in_b: Integers) -> list[Integers]:
    """Return a key for each pair's block of the result, and for each block of any pattern."""
    a, b, letters = problem.a, problem.b, problem.letters
    wanted = [] if problem.pattern is None else [Operand(letters, problem.pattern)]
    if (weights := problem.weights(letters)) is None:
        parts = _result_coords(problem, in_a, in_b), *(each.structure.coords for each in wanted)
        return joint_keys(parts, problem.counts(letters))
    only_b = {letter: weights[letter] for letter in besides(letters, a.letters)}
    keys = a.keys(weights).take(in_a) + b.keys(only_b).take(in_b)
    return [keys, *(each.keys(weights) for each in wanted)]


def _result_coords(problem: Problem, in_a: Integers, in_b: Integers) -> Integers:
    coords = np.empty((len(problem.letters), len(in_a)), np.int64)
    for row, letter in zip(coords, problem.letters, strict=True):
        operand, blocks = (problem.a, in_a) if letter in problem.a.letters else (problem.b, in_b)
        own = operand.structure.coords[operand.letters.index(letter)]
        own.take(blocks, out=row, mode="clip")  # "raise" would take a copy.
    return coords


def row_lengths(problem: Problem, operand: Operand) -> Integers:
    """Return for each block how many differ from it only in summed modes, itself included."""
    kept = among(operand.letters, problem.letters)
    rows, _ = ranked(keys_of(operand.coords(kept), problem.counts(kept)))
    return np.bincount(rows)[rows]


def check_count(products: float) -> None:
    if products > MAX_HOST_BLOCKS:
        raise SmmValueError(
            f"the contraction has {products:,.0f} products of blocks, above the limit of "
            f"{MAX_HOST_BLOCKS:,}; use larger blocks, or split it"
        )


def _without_small(problem: Problem, in_a: Integers, in_b: Integers) -> tuple[Integers, Integers]:
    """Skip as a matrix product does: a block of the result sums at most one row of A."""
    a, b = problem.a, problem.b
    assert a.norms is not None and b.norms is not None
    least = problem.threshold / row_lengths(problem, a)
    with np.errstate(all="ignore"):
        kept = ~(a.norms[in_a] * b.norms[in_b] < least[in_a])
    return in_a[kept], in_b[kept]
