"""Values that an object computes once."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class remembered(Generic[Value]):
    """`functools.cached_property` without Python 3.11's lock, which all objects share.

    A wait for a GPU under that lock would stall other threads, and freeze a forked child.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        value: Value = vars(owner).setdefault(self._compute.__name__, self._compute(owner))
        return value
