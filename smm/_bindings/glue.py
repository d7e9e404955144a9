"""The one entry through which the generated library calls Python. No error gets past it."""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from smm._bindings.declaration import Function
from smm._bindings.interface import FUNCTIONS, STATUSES, VERSION
from smm._bindings.wording import reworded
from smm._core.errors import SmmError, SmmTypeError, SmmValueError
from smm._core.version import __version__
from smm._distributed.communicator import communicator_of

_Fail = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_char_p)
_REMEDY = f"generate the bindings again with this smm, which is {__version__}"


def connect(version: int) -> int | None:
    """Return the entry's address, to a library with that version of the interface."""
    if version != VERSION:
        raise SmmError(f"the library's interface has version {version}; {_REMEDY}")
    return ctypes.cast(_entry, ctypes.c_void_p).value


def _enter(name: bytes, arguments: int, fail: Callable[[int, bytes], int]) -> int:
    """Run a function on a struct of its arguments, and return its status."""
    try:
        if not (function := FUNCTIONS.get(name.decode())):
            raise SmmError(f"there is no such function; {_REMEDY}")
        _run(function, function.unpack(ctypes.string_at(arguments, function.layout.size)))
    except BaseException as error:
        text = str(error) if isinstance(error, SmmError) else f"{type(error).__name__}: {error}"
        if isinstance(error, SmmValueError | SmmTypeError):
            text = reworded(FUNCTIONS[name.decode()], text)
        status = next(each for each, kinds in STATUSES.items() if isinstance(error, kinds))
        return fail(status.code, b"smm_matrix_%s: %s" % (name, text.encode(errors="replace")))
    return 0


def _run(function: Function, given: dict[str, Any]) -> None:
    """With a communicator, an argument that one rank refuses fails the call on all."""
    comm = next((x.kind.value(x, given) for x in function.parameters if x.name == "comm"), None)
    with nullcontext() if comm is None else communicator_of(comm).together(function.name):
        if given.get("flags", 0) & ~function.flags:
            names = " | ".join(f"SMM_MATRIX_{name.upper()}" for name in function.switches)
            raise SmmValueError(f"flags is {given['flags']}; pass 0, or any of {names}")
        function.run(*(each.kind.value(each, given) for each in function.parameters))


_entry = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, _Fail)(_enter)
