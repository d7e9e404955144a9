"""The kinds of parameter. Each knows its form in C and in Fortran, and its value in Python."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smm._bindings import handles
from smm._bindings.ranks import communicator
from smm._core.arrays import DEFAULT_STREAM, Array, as_numpy
from smm._core.errors import SmmValueError
from smm._library.interface import TYPES

FLAGS = {
    name: 1 << bit
    for bit, name in enumerate(
        ("column_major", "one_based", "on_device", "keep_pattern", "hermitian", "conjugate")
    )
}
"""Compiled programs hold these bits, so a new one goes last."""

STRIDED, WRONG_LENGTH = 1, 2
"""The addresses that the Fortran module passes for an array that C cannot be given."""

Given = Mapping[str, Any]
"""The C arguments of a call, by name."""


class Argument(NamedTuple):
    """One argument of a C function."""

    name: str
    code: str
    """Its format for `struct`."""
    c: str
    fortran: str
    """Its type and attributes in the module's interface to C."""
    actual: str
    """What the module passes for it."""


class Parameter(NamedTuple):
    """One parameter of a function in Python and in Fortran. C may have several arguments for it."""

    name: str
    kind: "Kind"
    is_optional: bool
    default: Any


class Kind(ABC):
    @abstractmethod
    def dummy(self, element: str) -> str:
        """Return the type and attributes in Fortran, given the type of a matrix's elements."""

    @abstractmethod
    def arguments(self, own: Parameter) -> list[Argument]: ...

    @abstractmethod
    def value(self, own: Parameter, given: Given) -> Any: ...

    def refusal(self, own: Parameter) -> tuple[str, str] | None:
        """Return a condition on which Fortran cannot call C, and the message for it."""
        return None


class Matrix(Kind):
    """A handle to read. An optional one goes by address, so that a freed one is never absent."""

    def dummy(self, element: str) -> str:
        return "type(smm_matrix), intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        if own.is_optional:
            return [_reference(own, "const smm_matrix", self.dummy(""))]
        c, fortran = f"smm_matrix {own.name}", "type(smm_matrix), value"
        return [Argument(own.name, "q", c, fortran, own.name)]

    def value(self, own: Parameter, given: Given) -> Any:
        if not own.is_optional:
            return handles.matrix_of(own.name, given[own.name])
        number = _at(ctypes.c_int64, own, given)
        return None if number is None else handles.matrix_of(own.name, number.value)


class Result(Kind):
    """A handle that the call changes."""

    def dummy(self, element: str) -> str:
        return "type(smm_matrix), intent(inout)"

    def arguments(self, own: Parameter) -> list[Argument]:
        return [_reference(own, "smm_matrix", self.dummy(""))]

    def value(self, own: Parameter, given: Given) -> Any:
        return handles.Slot(own.name, ctypes.addressof(_at(ctypes.c_int64, own, given)))


class Real(Kind):
    def dummy(self, element: str) -> str:
        return "real(c_double), intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        actual = f"real_or({own.name}, {own.default})" if own.is_optional else own.name
        return [Argument(own.name, "d", f"double {own.name}", "real(c_double), value", actual)]

    def value(self, own: Parameter, given: Given) -> Any:
        return given[own.name]


class Factor(Kind):
    """A complex number, for which either language also takes a real one or an integer."""

    def dummy(self, element: str) -> str:
        return "class(*), intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        c, fortran = f"smm_matrix_factor {own.name}", "complex(c_double_complex), value"
        actual = f"factor_or({own.name}, {own.default if own.is_optional else 1})"
        return [Argument(own.name, "0d16s", c, fortran, actual)]  # Aligned as a double.

    def value(self, own: Parameter, given: Given) -> Any:
        real, imaginary = struct.unpack("dd", given[own.name])
        return complex(real, imaginary) if imaginary else real

    def refusal(self, own: Parameter) -> tuple[str, str]:
        message = (
            f"{own.name} must be an integer, or a real or complex of single or double precision"
        )
        return f".not. is_factor({own.name})", message


class Letter(Kind):
    """Of either case, as in the BLAS."""

    def dummy(self, element: str) -> str:
        return "character, intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        fortran, actual = "integer(c_signed_char), value", f'letter_or({own.name}, "{own.default}")'
        return [Argument(own.name, "c", f"char {own.name}", fortran, actual)]

    def value(self, own: Parameter, given: Given) -> Any:
        return given[own.name].upper().decode("latin-1")


class Word(Kind):
    """A short text, which is absent if it is empty."""

    def dummy(self, element: str) -> str:
        return "character(*), intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        c, fortran = f"const char *{own.name}", "character(kind=c_char), dimension(*), intent(in)"
        return [Argument(own.name, "P", c, fortran, f"c_word({own.name})")]

    def value(self, own: Parameter, given: Given) -> Any:
        return (ctypes.c_char_p(given[own.name]).value or b"").decode(errors="replace") or None


class Switch(Kind):
    """A logical in Fortran, and in C a bit of the `flags`, which all switches of a call share."""

    def dummy(self, element: str) -> str:
        return "logical, intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        default = ".true." if own.default else ".false."
        actual = f"flag({own.name}, {default}, {FLAGS[own.name]})"
        return [Argument("flags", "i", "int flags", "integer(c_int), value", actual)]

    def value(self, own: Parameter, given: Given) -> Any:
        return bool(given["flags"] & FLAGS[own.name])


@dataclass(frozen=True)
class Output(Kind):
    """A number that the call gives. Python sets its `value`, even where the caller wants none."""

    c: str
    fortran: str
    form: Any

    def dummy(self, element: str) -> str:
        return f"{self.fortran}, intent(inout)"

    def arguments(self, own: Parameter) -> list[Argument]:
        return [_reference(own, self.c, self.dummy(""))]

    def value(self, own: Parameter, given: Given) -> Any:
        found = _at(self.form, own, given)
        return self.form() if found is None else found


class ImaginaryPart(Output):
    """Python gets None where the caller wants none, since that suits only a real matrix."""

    def value(self, own: Parameter, given: Given) -> Any:
        return _at(self.form, own, given)


class Comm(Kind):
    """A communicator as Fortran has it, which is an integer in every MPI."""

    def dummy(self, element: str) -> str:
        return "integer(c_int), intent(in)"

    def arguments(self, own: Parameter) -> list[Argument]:
        return [_reference(own, "const int", self.dummy(""))]

    def value(self, own: Parameter, given: Given) -> Any:
        number = _at(ctypes.c_int, own, given)
        return None if number is None else communicator(number.value)


@dataclass(frozen=True)
class Integers(Kind):
    """An array of `count` + `more` integers on the host. Several may share a count."""

    count: str
    more: int = 0
    intent: str = "in"

    def dummy(self, element: str) -> str:
        return f"integer(c_int), dimension(:), target, intent({self.intent})"

    def arguments(self, own: Parameter) -> list[Argument]:
        more = f", {self.more}" if self.more else ""
        actual = f"integers_at({own.name}, {self.count}{more})"
        return [_count(self.count, own, self.more), _address(own, "int", self.intent, actual)]

    def value(self, own: Parameter, given: Given) -> Any:
        if own.is_optional and not given[own.name]:
            return None
        return as_numpy(_array(own, given, self.count, self.more, "int32", self.intent))


@dataclass(frozen=True)
class Elements(Kind):
    """A flat array of any of the four types, on the host or on a GPU."""

    intent: str = "in"

    def dummy(self, element: str) -> str:
        return f"{element}, dimension(:), target, intent({self.intent})"

    def arguments(self, own: Parameter) -> list[Argument]:
        return [
            Argument("type", "i", "int type", "integer(c_int), value", "element_type"),
            _count("elements", own, 0),
            _address(own, "void", self.intent, f"elements_at({own.name})"),
        ]

    def value(self, own: Parameter, given: Given) -> Any:
        if not 0 <= given["type"] < len(TYPES):
            raise SmmValueError(f"type is {given['type']}; pass SMM_MATRIX_FLOAT64 or its like")
        found = _array(own, given, "elements", 0, TYPES[given["type"]].dtype, self.intent)
        return found if given["flags"] & FLAGS["on_device"] else as_numpy(found)


class RealFunction(Kind):
    """The caller's function of one number. Python gets one of arrays."""

    _FORM = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_void_p)

    def dummy(self, element: str) -> str:
        return "procedure(real_function)"

    def arguments(self, own: Parameter) -> list[Argument]:
        c = f"double (*{own.name})(double x, void *context)"
        return [
            Argument(own.name, "P", c, "type(c_funptr), value", "c_funloc(call_closure)"),
            Argument("context", "P", "void *context", "type(*)", f"closure_of({own.name})"),
        ]

    def value(self, own: Parameter, given: Given) -> Callable[[Any], Any]:
        if not given[own.name]:
            raise SmmValueError(f"{own.name} is null")
        function = self._FORM(given[own.name])
        return np.vectorize(lambda x: function(x, given["context"]), otypes=[float])


def _reference(own: Parameter, c: str, fortran: str) -> Argument:
    optional = ", optional" if own.is_optional else ""
    return Argument(own.name, "P", f"{c} *{own.name}", fortran + optional, own.name)


def _address(own: Parameter, c: str, intent: str, actual: str) -> Argument:
    const = "const " if intent == "in" else ""
    return Argument(own.name, "P", f"{const}{c} *{own.name}", "type(c_ptr), value", actual)


def _count(name: str, array: Parameter, more: int) -> Argument:
    actual = f"size({array.name}, 1, c_int64_t)" + (f" - {more}" if more else "")
    return Argument(name, "q", f"int64_t {name}", "integer(c_int64_t), value", actual)


def _at(form: Any, own: Parameter, given: Given) -> Any:
    """Return the number that an argument points to, or None for an absent one."""
    if given[own.name]:
        return form.from_address(given[own.name])
    if not own.is_optional:
        raise SmmValueError(f"{own.name} is null; pass the address of a variable")
    return None


def _array(own: Parameter, given: Given, count: str, more: int, dtype: str, intent: str) -> Array:
    name, address, length, form = own.name, given[own.name], given[count] + more, np.dtype(dtype)
    if given[count] < 0:
        raise SmmValueError(f"{name} has {length} values; it needs at least {more}")
    if address == STRIDED:
        raise SmmValueError(f"{name} is not contiguous; pass a copy, and not a strided section")
    if address == WRONG_LENGTH:
        raise SmmValueError(f"{name} must have {length} values, since {count} is {given[count]}")
    if length and (not address or address % form.alignment):
        raise SmmValueError(f"{name} is null or misaligned; pass an array of {length} values")
    return Array(
        None, address, (length,), form, length * form.itemsize,
        stream=DEFAULT_STREAM, name=name, writable=intent != "in",
    )  # fmt: skip
