"""Public calls that all ranks make together, and the checks that they make the same."""

import functools
import inspect
import numbers
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from smm._core.errors import SmmValueError
from smm._distributed.communicator import Communicator

_OWN_ARGUMENTS = "stream", "callback"
"""Each rank may pass another."""
_signature = functools.cache(inspect.signature)


class Collective:
    """An object that all ranks have a part of. It takes over each `operation` that gets it."""

    _noun: ClassVar[str]
    _forms: ClassVar[dict[str, Callable[..., Any]]] = {}
    """What runs in the place of some public functions, by their names."""

    def __init__(self, ranks: Communicator) -> None:
        self._ranks, self._name = ranks, f"{self._noun} {next(ranks.serials)}"

    def _take_over(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        """Run a function on all ranks together, in its distributed form if it has one."""
        call = function.__name__.strip("_")
        try:
            bound = _signature(function).bind(*arguments, **options)
            call += f"({_listed(bound)})"
            function = self._forms.get(function.__qualname__, function)
        except (TypeError, OverflowError):  # The call itself says what is wrong.
            pass
        with self._ranks.together(call):
            for each in (*arguments, *options.values()):
                if isinstance(each, Collective) and each._ranks is not self._ranks:
                    raise SmmValueError("the matrices have different communicators; use one")
            return function(*arguments, **options)


def check_same_everywhere(ranks: Communicator, **values: Any) -> None:
    """Refuse NumPy arrays, or plain values, that differ between the ranks in any bit."""
    everyone = ranks.collect({name: _fingerprint(value) for name, value in values.items()})
    for rank, theirs in enumerate(everyone):
        for name in (name for name in values if theirs[name] != everyone[0][name]):
            shown = ranks.collect(_shown(values[name]))
            raise SmmValueError(
                f"rank 0 has {name} {shown[0]}, but rank {rank} has {shown[rank]}; pass the same "
                f"{name} on every rank"
            )


def are_same_everywhere(ranks: Communicator, *values: Any) -> bool:
    return len(set(ranks.collect(tuple(map(_fingerprint, values))))) == 1


def _fingerprint(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return value.shape, value.dtype.char, zlib.crc32(np.ascontiguousarray(value).data)


def _shown(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    elements = np.array2string(value.ravel(), threshold=8, separator=", ")
    return f"{elements} (shape {value.shape}, {value.dtype}, checksum {_fingerprint(value)[-1]:x})"


def _listed(bound: inspect.BoundArguments) -> str:
    bound.apply_defaults()
    shared = {key: value for key, value in bound.kwargs.items() if key not in _OWN_ARGUMENTS}
    named = (f"{key}={_described(value)}" for key, value in shared.items())
    return ", ".join((*map(_described, bound.args), *named))


def _described(argument: Any) -> str:
    """Return words that are equal on two ranks if the argument is. Arrays are not compared."""
    if isinstance(argument, Collective):
        return argument._name
    if isinstance(argument, np.ndarray | np.generic) and not argument.ndim:
        argument = argument.item()
    if isinstance(argument, numbers.Complex):
        number = complex(argument) + 0  # The sum turns -0.0 into 0.0.
        return str(number if number.imag else number.real).removesuffix(".0")
    return repr(argument) if argument is None or isinstance(argument, str) else "..."
