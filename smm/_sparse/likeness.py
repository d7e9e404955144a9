"""Whether two patterns are equal. Those that were found to be are remembered as twins."""

import itertools
from weakref import WeakKeyDictionary

from smm._core.integers import ceil_div
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse.pattern import Pattern

_PIECE = 256

_families: WeakKeyDictionary[Pattern, int] = WeakKeyDictionary()
"""Twins have one number. Where two families meet, the older one's stays."""
_numbers = itertools.count()


def are_equal(queue: Queue, a: Pattern, b: Pattern) -> bool:
    """Compare two patterns with equal axes. That waits only if their counts leave it open."""
    if a is b or _families.get(a, -1) == _families.get(b, -2):
        return True
    if a.elements != b.elements or (blocks := len(a)) != len(b):
        return False
    if blocks:
        mailbox = queue.mailbox()
        parallel_for(
            queue, team_kernel("sparse/compare"), ceil_div(blocks, _PIECE), blocks,
            a=a, b=b, blocks=blocks, piece=_PIECE, mailbox=mailbox,
        )  # fmt: skip
        if queue.collect(mailbox)[0]:
            return False
    new = next(_numbers)
    _families[a] = _families[b] = min(_families.get(a, new), _families.get(b, new))
    return True
