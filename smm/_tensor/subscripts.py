"""The subscripts of a contraction. A mode is a letter."""

import functools
import re
from typing import Any, NamedTuple

from smm._core.errors import SmmTypeError, SmmValueError
from smm._core.limits import MAX_MODES

_FORM = re.compile(r"([a-zA-Z]*),([a-zA-Z]*)(?:->([a-zA-Z]*))?")
_MOST_SHOWN = 60


class Subscripts(NamedTuple):
    """The modes of both operands and of the result. Each is in at least two of those."""

    a: str
    b: str
    c: str

    def __str__(self) -> str:
        return f"{self.a},{self.b}->{self.c}"


def parse_subscripts(text: Any) -> Subscripts:
    if not isinstance(text, str):
        raise SmmTypeError(
            f'subscripts has type {type(text).__name__}; pass a string such as "awc,cd->awd"'
        )
    return _parsed(text)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> Subscripts:
    found = f"subscripts is {text[:_MOST_SHOWN]!r}{'...' * (len(text) > _MOST_SHOWN)}"
    if not (match := _FORM.fullmatch("".join(text.split()))):
        raise SmmValueError(
            f"{found}; write a letter for each mode of two tensors and of the result, as in "
            '"awc,cd->awd"'
        )
    a, b, c = match.groups()
    subscripts = Subscripts(a, b, "".join(sorted(set(a) ^ set(b))) if c is None else c)
    for name, modes in zip(("A", "B", "the result"), subscripts, strict=True):
        if len(modes) > MAX_MODES:
            raise SmmValueError(
                f"{found}, so {name} has {len(modes)} modes, above the limit of {MAX_MODES}"
            )
        for mode in modes:
            if modes.count(mode) > 1:
                raise SmmValueError(
                    f"{found}, so {name} has the mode {mode} twice; give each its own letter, and "
                    "contract with an identity for a trace or a diagonal"
                )
            if sum(mode in each for each in subscripts) == 1:
                remedy = "leave it out" if name == "the result" else "keep it, or sum it with ones"
                raise SmmValueError(f"{found}, but only {name} has the mode {mode}; {remedy}")
    return subscripts


def among(modes: str, others: str) -> str:
    """Return those modes that are among some others, in their own order."""
    return "".join(mode for mode in modes if mode in others)


def besides(modes: str, others: str) -> str:
    return "".join(mode for mode in modes if mode not in others)
