"""The pairs of blocks that meet in a contraction, and the blocks of the result that they make."""

import math
from typing import NamedTuple

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.integers import ranges, stable_order, starts_of
from smm._core.limits import MAX_HOST_BLOCKS
from smm._tensor.keys import Integers, keys_of, places_in, ranked, runs_of, split_like
from smm._tensor.problem import Operand, Problem
from smm._tensor.structure import Structure
from smm._tensor.subscripts import among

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
    shared = among(problem.a.letters, problem.b.letters)
    parts, counts = (problem.a.coords(shared), problem.b.coords(shared)), problem.counts(shared)
    keys = keys_of(np.concatenate(parts, axis=1), counts)
    if (span := math.prod(counts)) > _TABLE_KEYS_PER_BLOCK * len(keys):
        keys, span = ranked(keys)[0], len(keys)
    of_a, of_b = split_like(keys, parts)
    lengths = np.bincount(of_b, minlength=span)
    found = lengths[of_a]
    return Partners(stable_order(of_b), starts_of(lengths)[of_a], found, int(found.sum()))


def list_pairs(problem: Problem, partners: Partners) -> Pairs:
    check_count(partners.total)
    a, b, letters = problem.a, problem.b, problem.letters
    in_a = np.arange(len(a.structure)).repeat(partners.counts)
    in_b = partners.order[ranges(partners.firsts, partners.counts)]
    if problem.threshold > 0:
        in_a, in_b = _without_small(problem, in_a, in_b)

    coords = np.empty((len(letters), len(in_a)), np.int64)
    for row, letter in zip(coords, letters, strict=True):
        operand, blocks = (a, in_a) if letter in a.letters else (b, in_b)
        row[:] = operand.structure.coords[operand.letters.index(letter)][blocks]
    if (result := problem.pattern) is None:
        order, is_new = runs_of(keys_of(coords, problem.counts(letters)))
        result = Structure(problem.result_modes, coords.take(order[is_new], axis=1))
        in_c = is_new.cumsum() - 1
    else:
        places = places_in(result.coords, coords, result.counts)
        order = stable_order(places + 1)[np.count_nonzero(places < 0) :]
        in_c = places[order]

    in_a, in_b = in_a[order], in_b[order]
    if a.structure.has_zeros or b.structure.has_zeros:
        kept = (a.structure.volumes[in_a] > 0) & (b.structure.volumes[in_b] > 0)
        in_a, in_b, in_c = in_a[kept], in_b[kept], in_c[kept]
    return Pairs(Operand(letters, result), in_a, in_b, in_c)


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
