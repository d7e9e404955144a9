"""Whether two patterns are equal. Those that were found to be are remembered as twins."""

import itertools
from weakref import WeakKeyDictionary

import numpy as np

from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.pattern import Pattern

_PIECE = 256

_families: WeakKeyDictionary[Pattern, int] = WeakKeyDictionary()
"""Twins have one number. Where two families meet, the older one's stays."""
_numbers = itertools.count()


def are_equal(queue: Queue | None, a: Pattern, b: Pattern) -> bool:
    """Compare sizes and blocks. That waits only if what the host knows leaves it open.

    Without a queue no kernel runs: the host fetches the copies that it lacks.
    """
    if a is b or _families.get(a, -1) == _families.get(b, -2):
        return True
    if a.elements != b.elements or len(a) != len(b):
        return False
    if not (a.rows.matches(b.rows) and a.columns.matches(b.columns)):
        return False
    if a and _blocks_differ(queue, a, b):
        return False
    new = next(_numbers)
    _families[a] = _families[b] = min(_families.get(a, new), _families.get(b, new))
    return True


def _blocks_differ(queue: Queue | None, a: Pattern, b: Pattern) -> bool:
    if queue is None or (a.has_host_copy and b.has_host_copy):
        return not (
            np.array_equal(a.host_indptr, b.host_indptr)
            and np.array_equal(a.host_indices, b.host_indices)
        )
    mailbox, blocks = queue.mailbox(), len(a)
    parallel_for(
        queue, team_kernel("sparse/compare"), ceil_div(blocks, _PIECE), blocks,
        a=a, b=b, blocks=blocks, piece=_PIECE, mailbox=mailbox,
    )  # fmt: skip
    return bool(queue.collect(mailbox)[0])
