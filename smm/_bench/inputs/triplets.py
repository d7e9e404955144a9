"""Triplets as people type them: one at a time, or in DBCSR's groups."""

import re
from itertools import product

from smm._bench.inputs.cells import parse_count, shown
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_DIMENSION, MAX_TRIPLETS
from smm._stacks.problem import Triplet

_SEPARATOR = re.compile(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*|\s+")


def parse_triplet(text: str, largest: int = MAX_DIMENSION) -> Triplet:
    """Return the triplet in "23x23x23", "23,23,23" or "23 23 23"."""
    sizes = _SEPARATOR.split(text.strip(), maxsplit=3)
    if len(sizes) != 3:
        raise SmmValueError(f"{shown(text)} is not a triplet; write m, n and k as in 23x23x23")
    try:
        return triplet_from_cells(dict(zip("mnk", sizes, strict=True)), largest=largest)
    except SmmValueError as error:
        raise SmmValueError(f"in the triplet {shown(text)}, {error}") from None


def triplet_from_cells(
    cells: dict[str, str], decimal: str = ".", largest: int = MAX_DIMENSION
) -> Triplet:
    """Return the triplet whose sizes are written under the keys m, n and k."""
    return Triplet(*[parse_count(name, cells[name], largest, decimal) for name in "mnk"])


def parse_groups(text: str) -> list[Triplet]:
    """Return every combination within each group of "23, 5 13", once, in the order first seen."""
    groups = dict.fromkeys(_parse_group(group) for group in text.split(","))
    count = sum(len(group) ** 3 for group in groups)
    if count == 0:
        raise SmmValueError(f'{shown(text)} has no sizes; write groups as in "23, 5 13"')
    if count > MAX_TRIPLETS:
        raise SmmValueError(
            f"the sizes {shown(text)} make {count:,} combinations, more than the limit of "
            f"{MAX_TRIPLETS:,}; use smaller groups, with commas between them"
        )
    combinations = (sizes for group in groups for sizes in product(group, repeat=3))
    return list(dict.fromkeys(map(Triplet._make, combinations)))


def _parse_group(group: str) -> tuple[int, ...]:
    sizes = (parse_count("a size", word, MAX_DIMENSION) for word in group.split())
    try:
        return tuple(dict.fromkeys(sizes))
    except SmmValueError as error:
        raise SmmValueError(f'{error}, in groups such as "23, 5 13"') from None
