"""Numbers and switches in the cells of a table, as spreadsheets save them and people type them."""

import math
import re

from smm._core.errors import SmmValueError

_NUMBER = re.compile(r"[+-]?(\d++([.,]\d*+)?|[.,]\d++)([eE][+-]?\d++)?")
# 1,234,567 or 1.234,5 or 1 234: the first group is the thousands separator.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*+((?!\1)[.,]\d++)?")
# 1,234 or 1.234: a thousand and more, or little more than one.
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SWITCHES = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "1,0", ".true."), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "0,0", ".false.", ""), False),
}


def shown(text: str) -> str:
    """Quote a user's text for a message, cut short if it is long."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def is_number(text: str) -> bool:
    """Tell whether a cell holds a plain number."""
    return _NUMBER.fullmatch(text) is not None


def parse_count(name: str, text: str, limit: int, decimal: str = ".") -> int:
    """Return the whole number in a cell, which a spreadsheet may have saved as 23.0 or 1E+06."""
    if _TWO_READINGS.fullmatch(text) and ("." in text or decimal == ","):
        raise _ambiguous(name, text, "write only the digits of a whole number")
    number = _to_float(text)
    if not (1 <= number <= limit and number.is_integer()):
        found = shown(text) if text else "empty"
        raise SmmValueError(f"{name} is {found}; use a whole number from 1 to {limit}")
    return int(number)


def parse_positive(name: str, text: str, decimal: str = ".") -> float:
    """Return the number above 0 in a cell. `decimal` is the mark that settles 1.234 or 1,234."""
    if _TWO_READINGS.fullmatch(text):
        if decimal not in text:
            raise _ambiguous(name, text, "drop the separator, or add a 0 to the decimals")
        return float(text.replace(",", "."))
    number = _to_float(text)
    if not 0 < number < math.inf:
        raise SmmValueError(f"{name} is {shown(text)}; use a number above 0, or leave it empty")
    return number


def parse_switch(name: str, text: str) -> bool:
    """Return the boolean in a cell. An empty cell is off."""
    if text.lower() not in _SWITCHES:
        raise SmmValueError(f"{name} is {shown(text)}; use True or False, yes or no, 1 or 0")
    return _SWITCHES[text.lower()]


def _to_float(text: str) -> float:
    """Return the number in a cell, or NaN, which is in no range, if it holds something else."""
    if text.isdecimal():
        return float(text)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if is_number(text) else math.nan


def _ambiguous(name: str, text: str, remedy: str) -> SmmValueError:
    return SmmValueError(
        f"{name} is {shown(text)}, whose mark may be a decimal mark or a thousands separator; "
        f"{remedy}"
    )
