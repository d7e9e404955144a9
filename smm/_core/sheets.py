"""Text tables, as spreadsheets save them and people type them.

`read_rows` turns text into numbered rows of named cells; the `parse_` functions read one cell.
"""

import csv
import io
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_TRIPLETS

_TRIPLET = ("m", "n", "k")
_MAX_LINE_LENGTH = 100_000
_MAX_TITLE_LINES = 100

_SEP_LINE = re.compile(r'"?sep=(.)', re.IGNORECASE)
_NOT_DATA = re.compile(r'[\s,;"]*+$|\s*+"?#')
_DATA_LINE = re.compile(r"^[^#\d\n]*+\d", re.MULTILINE)
# A cell that starts with # and has no space after it is a value, such as a spreadsheet's #N/A.
_COMMENT = re.compile(r"(?<=[\s\d])#|^#(?!\S)")
_TIMES = re.compile(r"(?<=[\dmnk\s])[x\N{MULTIPLICATION SIGN}](?=[\dmnk\s])", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d++([.,]\d*+)?|[.,]\d++)([eE][+-]?\d++)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*+((?!\1)[.,]\d++)?")
_TWO_READINGS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_DECIMAL_MARK = re.compile(r'[;\t"] *+\d++([.,])(?:\d\d?|\d{4,}+) *+(?=[;\t"]|$)', re.MULTILINE)
_SWITCHES = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "1,0", ".true."), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "0,0", ".false.", ""), False),
}


class Row(NamedTuple):
    """One row of data, with a cell for each wanted column that the file has."""

    line: int
    cells: dict[str, str]
    decimal: str
    """The decimal mark of the file, which settles numbers such as 1,234."""


@dataclass(frozen=True)
class _Header:
    """Where the columns are. A file that does not name them has m, n and k, and line 0."""

    line: int
    names: list[str]
    delimiter: str | None


def shown(text: str) -> str:
    """Quote a user's text for a message, cut short if it is long."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def line_error(path: Path, line: int, message: object) -> SmmValueError:
    """Return the error for one line of a file."""
    return SmmValueError(f"{path}, line {line}: {message}")


def parse_number(name: str, text: str, decimal: str = ".") -> float | None:
    """Return the number in a cell, or None if it holds something else."""
    if unclear := _TWO_READINGS.fullmatch(text):
        if unclear[1] != decimal:
            raise _ambiguous(name, text)
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def parse_count(name: str, text: str, limit: int, decimal: str = ".") -> int:
    """Return the whole number in a cell, which a spreadsheet may have saved as 23.0 or 1E+06."""
    if text.isdecimal():
        number: float | None = float(text)
    elif unclear := _TWO_READINGS.fullmatch(text):
        if "," not in text or unclear[1] == decimal:
            raise _ambiguous(name, text)
        number = float(text.replace(",", ""))
    else:
        number = parse_number(name, text, decimal)
    if number is None or not (1 <= number <= limit and number.is_integer()):
        found = shown(text) if text else "empty"
        raise SmmValueError(f"{name} is {found}; use a whole number from 1 to {limit}")
    return int(number)


def parse_switch(name: str, text: str) -> bool:
    """Return the boolean in a cell. An empty cell is off."""
    if text.lower() not in _SWITCHES:
        raise SmmValueError(f"{name} is {shown(text)}; use True or False, yes or no, 1 or 0")
    return _SWITCHES[text.lower()]


def _ambiguous(name: str, text: str) -> SmmValueError:
    return SmmValueError(
        f"{name} is {shown(text)}, whose mark may be a decimal mark or a thousands separator; "
        "write it with no thousands separator, and with more or fewer than three decimals"
    )


def read_rows(
    path: Path, text: str, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
) -> Iterator[Row]:
    """Yield the rows of the table in `text`, which has the columns m, n, k and `required`."""
    # Files that were joined end to end have byte order marks in the middle.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    header, start = _find_header(path, text, (*_TRIPLET, *required, *optional))
    places = _find_columns(path, header, (*_TRIPLET, *required), optional)
    _check_length(path, text, start)
    decimal = _decimal_mark(text, header.delimiter)
    # A further column may hold any text, unless it is last and so can be followed by a comment.
    free_text = set(range(max(places.values()))) - set(places.values())
    width = len(header.names)

    lines = islice(_lines(path, text), start, None)
    for number, line in lines:
        if _NOT_DATA.match(line):
            continue
        try:
            more = (following for _, following in lines)
            cells = _split(line, header.delimiter, more, free_text)
        except csv.Error as error:
            message = f"cannot split {shown(line.strip())} ({error}); check its quotation marks"
            raise line_error(path, number, message) from None
        if not header.line:
            cells = _trimmed(cells)
        elif cells and not cells[-1][-1:].isdigit() and _names(cells) == header.names:
            continue
        if not cells:
            continue
        if len(cells) > width or len(cells) < len(_TRIPLET):
            raise line_error(path, number, _wrong_width(line, len(cells), header))
        cells += [""] * (width - len(cells))
        yield Row(number, {name: cells[place] for name, place in places.items()}, decimal)


def _lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > _MAX_LINE_LENGTH:
            message = f"longer than {_MAX_LINE_LENGTH:,} characters; write one triplet a line"
            raise line_error(path, number, f"{shown(line)} is {message}")
        yield number, line


def _check_length(path: Path, text: str, start: int) -> None:
    """Refuse too many rows by counting them, which is much faster than reading them."""
    if text.count("\n") >= MAX_TRIPLETS:
        rows = _DATA_LINE.finditer(text.split("\n", start)[-1])
        if any(islice(rows, MAX_TRIPLETS, None)):
            raise SmmValueError(
                f"{path} has more than the limit of {MAX_TRIPLETS:,} rows; split it"
            )


def _decimal_mark(text: str, delimiter: str | None) -> str:
    """Return the mark that the clear numbers agree on, else the one that suits the delimiter."""
    marks = {match[1] for match in _DECIMAL_MARK.finditer(text)}
    if len(marks) == 1:
        return marks.pop()
    return "," if delimiter == ";" else "."


def _delimiter(line: str) -> str | None:
    """Return the delimiter outside the quotes and comment of a line; None stands for spaces."""
    bare = _COMMENT.split(re.sub(r'"[^"]*"', "", line), maxsplit=1)[0]
    if "\t" in bare.strip() and not re.search(r";|,\s", bare):
        return "\t"
    return next((mark for mark in ";,\t" if mark in bare), None)


def _split(
    line: str, delimiter: str | None, more: Iterable[str] = (), free_text: Container[int] = ()
) -> list[str]:
    """Return the cells of a row, up to its last value. A quoted cell may go on into `more`."""
    if delimiter is None or delimiter not in line:
        delimiter = _delimiter(line) or " "
    if delimiter == " ":
        line = _TIMES.sub(" ", " ".join(line.split()))
    reader = csv.reader(
        chain([line], more), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    cells = next(reader)
    for place, cell in enumerate(cells):
        if "#" in cell and place not in free_text and (comment := _COMMENT.search(cell)):
            cells[place:] = [cell[: comment.start()]]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    if cells and not any(cells[:-1]):
        # A spreadsheet puts the whole line in one cell if it does not know the delimiter.
        return re.split(r"\s*[,;]\s*|\s+", _TIMES.sub(" ", cells[-1]))
    return cells


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells on the left of a table that does not start in the first column."""
    return cells[next((place for place, cell in enumerate(cells) if cell), 0) :]


def _names(cells: Iterable[str]) -> list[str]:
    """Return column names without letter case, punctuation, or a unit in brackets."""
    return [re.sub(r"[(\[][^(\[]*[)\]]$|[\W_]", "", cell.casefold()) for cell in cells]


def _find_header(path: Path, text: str, columns: tuple[str, ...]) -> tuple[_Header, int]:
    """Return the header, and the number of lines that come before the data.

    The header is the last line above the first numbers that names m, n and k. Failing that, it is
    a comment of nothing but column names, as numpy.savetxt writes.
    """
    header, declared, start = _Header(0, list(_TRIPLET), None), None, 0
    named = False
    above: list[tuple[int, list[str]]] = []
    for number, line in _lines(path, text):
        if number == 1 and (sep := _SEP_LINE.match(line)):
            declared, start = sep[1], number
            continue
        is_comment = bool(_NOT_DATA.match(line))
        if is_comment and (named or "k" not in line.lower()):
            continue
        line = line.removeprefix("#")
        delimiter = declared or _delimiter(line)
        try:
            cells = _split(line, delimiter)
        except csv.Error:
            cells = line.split()
        names = _names(cells)
        if set(_TRIPLET) <= set(names) and (not is_comment or {*names} <= {"", *_names(columns)}):
            header, named = _Header(number, names, delimiter), not is_comment
        if not is_comment:
            if _count_numbers(cells) >= len(_TRIPLET) or len(above) == _MAX_TITLE_LINES:
                break
            above.append((number, cells))

    for number, cells in above:
        if named and number == header.line:
            return header, number
        if not _is_title(cells, named):
            if not named and _count_numbers(cells) == 0 and set(_TRIPLET) & set(_names(cells)):
                return _Header(number, _names(cells), None), number
            break
        start = number
    return header, start


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _is_title(cells: list[str], above_header: bool) -> bool:
    """Tell a title from a mistyped row or header. With no header below, only prose is a title."""
    numbers = _count_numbers(cells)
    if above_header:
        return numbers < 2 or 2 * numbers <= len(cells)
    is_prose = re.match(r"\W*[^\W\d]{3}", "".join(cells)) is not None
    return is_prose and numbers < 2 and not set(_TRIPLET) & set(_names(cells))


def _find_columns(
    path: Path, header: _Header, required: tuple[str, ...], optional: tuple[str, ...]
) -> dict[str, int]:
    """Return the place in a row of each wanted column that the header has."""
    wanted = dict(zip(_names(required + optional), required + optional, strict=True))
    places = {}
    for name, column in wanted.items():
        if header.names.count(name) > 1:
            raise line_error(path, header.line, f"two columns are named {column}; rename one")
        if name in header.names:
            places[column] = header.names.index(name)
        elif column in required:
            remedy = f"start with a header that names {', '.join(required)}"
            if not header.line:
                raise SmmValueError(f"{path} has no header; {remedy}")
            found = shown(", ".join(header.names))
            raise line_error(path, header.line, f"no column {column} among {found}; {remedy}")
        elif near := [n for n in header.names if n not in wanted and _resembles(n, name)]:
            raise line_error(
                path,
                header.line,
                f"the column {shown(near[0])} looks like {column}; "
                f"name it {column}, or something quite different to have it ignored",
            )
    return places


def _resembles(found: str, name: str) -> bool:
    return (
        found.startswith(name[:3])
        or name in found
        or (SequenceMatcher(None, found, name).ratio() >= 0.75)
    )


def _wrong_width(line: str, count: int, header: _Header) -> str:
    found = f"{shown(line.strip())} has {count} value{'s' * (count != 1)}"
    if not header.line:
        return f"{found}; write m n k, name the columns in a header, or put # before a remark"
    return (
        f"{found}, but the header in line {header.line} has {len(header.names)}; "
        "write one for each column, in quotes if it holds the delimiter"
    )
