"""smm's refusals, in the words of a caller in C or Fortran."""

import re

from smm._bindings.declaration import Function
from smm._bindings.kinds import Matrix

_NAME = re.compile(r"(?<![\w.])([ABHS]\b|out(?=\.| has | is | \+ ))")
_SPELLINGS = {
    r"\bdtype\b": "type",
    r"\.H\b": "^H",
    r" @ ": " ",
    r"\.(row|col)_sizes\b": r"'s \1_sizes",
    r"\bsize (\d+) is": r"size \1, counted from 0, is",
    r"(?<=is )\((\S+?)(?<!e)(?:\+|(?=-))(\S+)j\)": r"(\1, \2)",
    r"(?<=is )(\S+)j\b": r"(0, \1)",
    r"(has type|is a) BlockMatrix": "has no comm",
    r"(has type|is a) DistributedMatrix": "has a comm",
    r"\bBlockMatrix\b": "matrix without comm",
    r"\bDistributedMatrix\b": "matrix with comm",
}


def reworded(function: Function, message: str) -> str:
    """Name matrices by the function's parameters. What is in quotes is the caller's, and stays."""
    matrices = [each.name for each in function.parameters if isinstance(each.kind, Matrix)]
    first, second, *_ = *matrices, "", ""
    names = {"A": first, "H": first, "B": second, "S": second or first, "out": "c"}
    parts = re.split(r"((?<!\w)'[^']*')", message)
    for i, part in list(enumerate(parts))[::2]:
        part = _NAME.sub(lambda x: names[x[0]] or x[0], part)
        for python, own in _SPELLINGS.items():
            part = re.sub(python, own, part)
        parts[i] = part
    return "".join(parts)
