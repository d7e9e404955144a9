"""Plans as tensors, for PyTorch's operators, which take no other objects.

A compiled graph gets such a tensor as an input, and saves it for its backward pass. So one graph
serves many plans, and a plan works for as long as a graph needs it, even if its user drops it.
"""

import itertools
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmValueError

Plan = TypeVar("Plan")


@dataclass(eq=False)
class Handle:
    shape: tuple[int, ...]
    """Of the plan's result."""
    number: NDArray[np.int64]
    """One element. Its `Referent` lives as long as this memory."""
    tensor: Any = None
    """The same memory, once `smm.torch` is imported. The compiler cannot make it on first use."""


@dataclass
class Referent:
    plan: Any
    """A twin of the user's plan, without the handle, which would else keep itself alive."""
    handle: weakref.ref[Handle]
    form: Any = None
    """What `_gradients` has made of it."""


_referents: dict[int, Referent] = {}
_numbers = itertools.count(int.from_bytes(os.urandom(7)))
"""A number from another process, as in a saved graph, must name nothing here."""
_as_tensor: Callable[[NDArray[np.int64]], Any] | None = None


def with_handle(plan: Plan, shape: tuple[int, ...]) -> Plan:
    """Give a finished plan its `_handle`, and return it."""
    number, twin = next(_numbers), object.__new__(type(plan))
    vars(twin).update(vars(plan))
    vars(plan)["_handle"] = handle = Handle(shape, np.array([number], np.int64))
    _referents[number] = Referent(twin, weakref.ref(handle))
    weakref.finalize(handle.number, _referents.pop, number).atexit = False
    if _as_tensor:
        handle.tensor = _as_tensor(handle.number)
    return plan


def give_tensors(as_tensor: Callable[[NDArray[np.int64]], Any]) -> None:
    """Give each handle its tensor, now and from now on."""
    global _as_tensor
    _as_tensor = as_tensor
    for each in _referents.copy().values():
        if handle := each.handle():
            handle.tensor = as_tensor(handle.number)


def referent(number: int) -> Referent:
    if not (found := _referents.get(number)):
        raise SmmValueError("this graph's plan is gone; keep the plan for as long as the graph")
    return found
