"""Checks of the arguments that many public functions share."""

import math
import numbers
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmIndexError, SmmTypeError, SmmValueError
from smm._core.limits import MAX_DIMENSION, MAX_ENTRIES

DTYPES = ("float64", "float32", "complex128", "complex64")
DTYPE_NAMES = {np.dtype(name): name for name in DTYPES}  # NumPy takes microseconds to give one.
BLAS_LETTERS = dict(zip(DTYPES, "dszc", strict=True))
SMALLEST_SINGLE = float(np.finfo(np.float32).tiny)
_LARGEST_SINGLE = float(np.finfo(np.float32).max)


def check_dimension(name: str, value: Any) -> int:
    """Return one dimension of a block as an int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SmmTypeError(f"{name} is {value!r}; pass an integer")
    size = operator.index(value)
    if not 1 <= size <= MAX_DIMENSION:
        raise SmmValueError(f"{name} is {size}; block dimensions go from 1 to {MAX_DIMENSION}")
    return size


def check_dtype(name: str, dtype: Any, allowed: tuple[str, ...] = DTYPES) -> str:
    """Return the name of a supported dtype in native byte order."""
    if isinstance(dtype, np.dtype) and (known := DTYPE_NAMES.get(dtype, "")) in allowed:
        return known
    remedy = f"use one of {', '.join(allowed)}"
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError):
        raise SmmTypeError(f"{name} is {dtype!r}; {remedy}") from None
    if not found.isnative:
        raise SmmTypeError(
            f"{name} is {found.str}, byte-swapped; convert with astype({found.name!r})"
        )
    if found.name not in allowed:
        raise SmmTypeError(f"{name} is {found.name}; {remedy}")
    return str(found.name)


def check_switch(name: str, value: Any) -> bool:
    """Return a real boolean: text such as "False" must never count as true."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise SmmTypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def check_scalar(name: str, value: Any, is_complex: bool) -> complex:
    """Return a user's scalar as a Python number, which is real unless the blocks are complex."""
    if type(value) is float or (type(value) is int and -1 <= value <= 1):
        return value  # The usual ones, by the shortest way.
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Complex):
        raise SmmTypeError(f"{name} has type {type(value).__name__}; pass a number on the host")
    try:
        number = complex(value)
    except OverflowError:
        raise SmmValueError(f"{name} is too large for a float; pass a smaller number") from None
    if number.imag and not is_complex:
        raise SmmTypeError(f"{name} is {value}, but the blocks are real; pass complex blocks")
    return number if is_complex else number.real


def check_factor(name: str, value: Any, dtype: np.dtype[Any]) -> complex:
    """Return a number to scale blocks by. One that only their dtype makes infinite is refused."""
    if type(value) is int and 0 <= value <= 1:
        return value  # The defaults, by the shortest way.
    number = check_scalar(name, value, dtype.kind == "c")
    if dtype.char in "fF" and (
        _LARGEST_SINGLE < abs(number.real) < math.inf
        or _LARGEST_SINGLE < abs(number.imag) < math.inf
    ):
        raise SmmValueError(
            f"{name} is {value}, beyond the range of {dtype}; scale in steps, or use double "
            "precision"
        )
    return number


def check_scale(name: str, value: Any, dtype: np.dtype[Any]) -> complex:
    """Do the same for a product's factor, which must keep its digits in the dtype too."""
    number = check_factor(name, value, dtype)
    if dtype.char in "fF" and 0 < abs(number) < SMALLEST_SINGLE:
        raise SmmValueError(
            f"{name} is {value}, below the range of {dtype}; scale in steps, or use double "
            "precision"
        )
    return number


def check_eps(eps: Any) -> float:
    number = float(check_scalar("eps", eps, is_complex=False).real)
    if not 0 <= number < math.inf:
        raise SmmValueError(f"eps is {eps}; pass 0 or a finite positive number")
    return number


def check_stack_form(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], *, flat: bool = False
) -> None:
    """Check what can be known of a stack, or of a flat list of offsets, without reading it."""
    if not shape or shape[1:] != (() if flat else (3,)):
        form = "a flat list of integers" if flat else "(entries, 3): a, b and c"
        raise SmmValueError(f"{name} has shape {shape}; it must be {form}")
    if shape[0] > MAX_ENTRIES:
        raise SmmValueError(
            f"{name} has {shape[0]:,} entries, above the limit of {MAX_ENTRIES:,}; split it"
        )
    if dtype.kind not in "iu" and shape[0]:
        raise SmmTypeError(f"{name} has dtype {dtype}; it must hold integers of up to 64 bits")


def as_integers(name: str, values: Any, empty: tuple[int, ...]) -> NDArray[Any]:
    """Return host data as an array; an empty list takes the shape `empty`."""
    if type(values) is not np.ndarray and np.ma.is_masked(values):
        raise SmmValueError(f"{name} has masked values; remove or fill them")
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise SmmValueError(f"{name} is not a regular array of integers: {error}") from error
    return np.empty(empty, np.int32) if array.shape == (0,) else array


def check_range(name: str, values: NDArray[Any], low: int, high: int, meaning: str) -> None:
    """Raise an IndexError for the first value outside low..high. `name` has a {} for its place."""
    if len(values) and (int(values.min()) < low or int(values.max()) > high):
        place = int(np.argmax((values < low) | (values > high)))
        valid = f"use {low} to {high}" if low <= high else "nothing in it can be named"
        raise SmmIndexError(f"{name.format(place)} is {values[place]}, but {meaning}; {valid}")
