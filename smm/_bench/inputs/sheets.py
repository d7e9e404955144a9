"""Split a table of triplets, saved by a spreadsheet or typed by hand, into rows of named cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from smm._bench.inputs.cells import is_number, shown
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_TRIPLETS

_TRIPLET = ("m", "n", "k")
# Tabs part columns only if they do so in the header. Elsewhere they may just align them.
_DELIMITERS = ";,|"
_MAX_LINE_LENGTH = 100_000
_MAX_TITLE_LINES = 100

# A spreadsheet's error, such as #N/A or #DIV/0!, is a bad value and must not pass for a comment.
_COMMENT = re.compile(r'#(?!(N/[A-Z]|NV|[A-Z/0]++[!?])"?([,;|\t]|$))')
# A spreadsheet saves a blank row as ,,, and may put a comment in quotes.
_BLANK_OR_COMMENT = re.compile(rf'("#[^"]*+")?([\s,;|]|"")*+$|\s*+{_COMMENT.pattern}')
_LINE_WITH_DIGITS = re.compile(r"^[^#\d\n]*+\d", re.MULTILINE)
_QUOTED = re.compile(r'"[^"]*+"?')
_TIMES = re.compile(r"(?<=[\dmnk\s])[x\N{MULTIPLICATION SIGN}](?=[\dmnk\s])", re.IGNORECASE)


class Row(NamedTuple):
    """One row of data, with a cell for each wanted column that the file has."""

    line: int
    cells: dict[str, str]
    decimal: str
    """The decimal mark that goes with the file's delimiter."""


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    """Empty where spaces part the columns."""


_NO_HEADER = _Header(0, list(_TRIPLET), "")


def line_error(path: Path, line: int, message: object) -> SmmValueError:
    """Return the error for one line of a file."""
    return SmmValueError(f"{path}, line {line}: {message}")


def read_rows(
    path: Path, text: str, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
) -> Iterator[Row]:
    """Yield the rows of the table in `text`, which has the columns m, n, k and `required`."""
    # Files that were joined end to end have byte order marks in the middle.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    required = (*_TRIPLET, *required)
    header = _find_header(path, text, required + optional)
    _check_row_count(path, text, header)
    places = _find_columns(path, header, required, optional)
    width = len(header.names)

    lines = islice(_lines(path, text), header.line, None)
    following = (line for _, line in lines)
    for number, line in lines:
        if _BLANK_OR_COMMENT.match(line):
            continue
        try:
            cells, delimiter = _split_row(line, header, following)
        except csv.Error as error:
            message = f"cannot split {shown(line.strip())} ({error}); check its quotation marks"
            raise line_error(path, number, message) from None
        if not cells or _repeats_header(cells, header):
            continue
        if len(cells) > width or (header is _NO_HEADER and len(cells) < width):
            raise line_error(path, number, _wrong_width(line, len(cells), header))
        cells += [""] * (width - len(cells))
        named = {name: cells[place] for name, place in places.items()}
        yield Row(number, named, decimal="," if delimiter == ";" else ".")


def _lines(path: Path, text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > _MAX_LINE_LENGTH:
            message = f"longer than {_MAX_LINE_LENGTH:,} characters; write one triplet a line"
            raise line_error(path, number, f"{shown(line)} is {message}")
        yield number, line


def _check_row_count(path: Path, text: str, header: _Header) -> None:
    """Refuse too many rows by counting them, which is much faster than reading them."""
    rows = _LINE_WITH_DIGITS.finditer(text.split("\n", header.line)[-1])
    if any(islice(rows, MAX_TRIPLETS, None)):
        raise SmmValueError(f"{path} has more than the limit of {MAX_TRIPLETS:,} rows; split it")


def _split_row(line: str, header: _Header, following: Iterable[str]) -> tuple[list[str], str]:
    """Return the cells of a row without its comment, and their delimiter."""
    unquoted = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), line)
    if (comment := _COMMENT.search(unquoted)) and not _is_in_cell(comment, header):
        line, unquoted = line[: comment.start()], unquoted[: comment.start()]
    # Rows that are typed by hand need not use the header's delimiter.
    marks = (mark for mark in header.delimiter + _DELIMITERS if mark in unquoted)
    delimiter = next(marks, header.delimiter if '"' in line else "")
    cells = _split(line, delimiter, following)
    while header is _NO_HEADER and cells and not cells[0]:
        del cells[0]
    return cells, delimiter


def _is_in_cell(comment: re.Match[str], header: _Header) -> bool:
    """Tell whether a # is text, as in "run #3": the row needs the cells after it to be full."""
    line, mark = comment.string, header.delimiter
    needed = len(header.names) - 1
    return bool(mark) and line.count(mark, 0, comment.start()) < needed <= line.count(mark)


def _split(line: str, delimiter: str, following: Iterable[str] = ()) -> list[str]:
    """Return the cells of a line, up to its last value. A quoted cell may go on in `following`."""
    if not delimiter:
        line, delimiter = " ".join(_TIMES.sub(" ", line).split()), " "
    lines = chain([line], following)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells = [cell.strip() for cell in next(reader)]
    while cells and not cells[-1]:
        cells.pop()
    if len(cells) == 1:
        # A spreadsheet puts the whole line in one cell if it does not know the delimiter.
        return re.split(r"\s*[,;]\s*|\s+", _TIMES.sub(" ", cells[0]))
    return cells


def _find_header(path: Path, text: str, columns: tuple[str, ...]) -> _Header:
    """Return the last line above the data that names m, n and k. Those before it are titles.

    Failing that, a comment of nothing but column names serves, as numpy.savetxt writes it.
    """
    header, commented = None, _NO_HEADER
    titles: list[tuple[int, str]] = []
    for number, line in _lines(path, text):
        if _BLANK_OR_COMMENT.match(line):
            found = _as_header(number, line.lstrip("# "))
            if found and set(found.names) <= {"", *_names(columns)}:
                commented = found
        elif _looks_like_data(line) or len(titles) > _MAX_TITLE_LINES:
            break
        elif found := _as_header(number, line):
            header = found
        else:
            titles.append((number, line))
    if header:
        return header
    if titles and not any(map(str.isdigit, titles[-1][1])):
        number, line = titles[-1]
        message = "is neither a triplet nor a header that names m, n and k; put # before a remark"
        raise line_error(path, number, f"{shown(line.strip())} {message}")
    return commented


def _looks_like_data(line: str) -> bool:
    words = re.findall(r'[^\s,;|"]+', _TIMES.sub(" ", line.partition(" #")[0]))
    numbers = sum(map(is_number, words))
    return numbers >= len(_TRIPLET) or 2 * numbers > len(words)


def _as_header(number: int, line: str) -> _Header | None:
    """Return the header in a line, if some delimiter makes it name m, n and k."""
    if not all(name in line.lower() for name in _TRIPLET):
        return None
    line = line.partition(" # ")[0]
    for delimiter in (mark for mark in (*_DELIMITERS, "\t", "") if mark in line):
        try:
            names = _names(_split(line, delimiter))
        except csv.Error:
            continue
        if set(_TRIPLET) <= set(names):
            return _Header(number, names, delimiter)
    return None


def _repeats_header(cells: list[str], header: _Header) -> bool:
    return not any(map(str.isdigit, cells)) and _names(cells) == header.names


def _names(cells: Iterable[str]) -> list[str]:
    """Return column names without letter case, punctuation, or a unit as in "gflops (GF/s)"."""
    return [re.sub(r"[(\[][^(\[]{2,}[)\]]$|[\W_]", "", cell.casefold()) for cell in cells]


def _find_columns(
    path: Path, header: _Header, required: tuple[str, ...], optional: tuple[str, ...]
) -> dict[str, int]:
    """Return the place in a row of each wanted column that the header has."""
    wanted = dict(zip(_names(required + optional), required + optional, strict=True))
    others = [name for name in header.names if name not in wanted]
    places = {}
    for name, column in wanted.items():
        if header.names.count(name) > 1:
            raise line_error(path, header.line, f"two columns are named {column}; rename one")
        if name in header.names:
            places[column] = header.names.index(name)
        elif column in required:
            remedy = f"start with a header that names {', '.join(required)}"
            if header is _NO_HEADER:
                raise SmmValueError(f"{path} has no header; {remedy}")
            found = shown(", ".join(header.names))
            raise line_error(path, header.line, f"no column {column} among {found}; {remedy}")
        elif misspelt := get_close_matches(name, others, cutoff=0.65):
            raise line_error(
                path,
                header.line,
                f"the column {shown(misspelt[0])} looks like {column}; "
                f"name it {column}, or something quite different to have it ignored",
            )
    return places


def _wrong_width(line: str, count: int, header: _Header) -> str:
    found = f"{shown(line.strip())} has {count} value{'s' * (count != 1)}"
    if header is _NO_HEADER:
        return f"{found}; write m n k, name the columns in a header, or put # before a remark"
    return (
        f"{found}, but the header in line {header.line} has {len(header.names)}; "
        "write one for each column, in quotes if it holds the delimiter"
    )
