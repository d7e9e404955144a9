"""A rendered kernel, and the one declaration of its arguments.

A template declares them in C, by name and type, through `Declarations`. That text becomes the
kernel's prototype. It also becomes a `Record`, which checks a launch's values and packs them.
"""

import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from smm._core.arrays import Array
from smm._core.integers import round_up
from smm._core.memo import remembered

_C_NUMBERS = {
    "int": "i",
    "int32_t": "i",
    "unsigned": "I",
    "unsigned short": "H",
    "long long": "q",
    "int64_t": "q",
    "float": "f",
    "double": "d",
}
_DECLARATION = re.compile(r"([\w ]+?) *(\*?) *\b(\w+)(\[2\])?")
_IGNORED = re.compile(r"/\*.*?\*/|//[^\n]*|\b(const|volatile|struct|__restrict__)\b", re.DOTALL)

Write = Callable[[bytearray, int, Any], None]
Writer = tuple[str, int, Write]
"""A field's name and offset, and what checks and packs its value."""


class Number:
    """Any Python number that fits. An integer type refuses a float, and a real one a complex."""

    def __init__(self, dtype: DTypeLike, *, aligned_as_part: bool = False) -> None:
        self.dtype = np.dtype(dtype)
        self.size = self.dtype.itemsize
        self.alignment = self.dtype.alignment if aligned_as_part else self.size
        if self.dtype.kind == "c":
            pack = struct.Struct(2 * self.dtype.char.lower()).pack_into
            self.write: Write = lambda packed, offset, x: pack(packed, offset, x.real, x.imag)
        else:
            self.write = struct.Struct(self.dtype.char).pack_into


class Pointer:
    """An `Array`, or None. Its dtype must fit, if the pointer is to a number."""

    size = alignment = 8
    _pack = struct.Struct("P").pack_into

    def __init__(self, dtype: np.dtype[Any] | None) -> None:
        self.dtype = dtype

    def write(self, packed: bytearray, offset: int, value: Array | None) -> None:
        if value is not None:
            if self.dtype is not None and value.dtype != self.dtype:
                raise TypeError(f"the array has dtype {value.dtype}, not {self.dtype}")
            self._pack(packed, offset, value.pointer)


class Record:
    """A struct, or all of a kernel's arguments. An object supplies a struct's fields by name."""

    def __init__(self, types: Mapping[str, "Type"]) -> None:
        self.fields: dict[str, tuple[int, Type]] = {}
        """Each one's offset and type."""
        self.size, self.alignment = 0, 1
        for name, kind in types.items():
            offset = round_up(self.size, kind.alignment)
            self.fields[name] = offset, kind
            self.size, self.alignment = offset + kind.size, max(self.alignment, kind.alignment)
        self.writers: list[Writer] = [(x, at, kind.write) for x, (at, kind) in self.fields.items()]
        self._form = str([(name, offset) for name, offset, _ in self.writers])

    @remembered
    def pack(self) -> Callable[[Mapping[str, Any]], bytearray]:
        """Packs all fields, given by name. It refuses what `writers` do, but names no field."""
        return _packer(self)

    def write(self, packed: bytearray, offset: int, value: object) -> None:
        """None leaves zeros. An object that never changes may keep its bytes in `packings`."""
        if value is None:
            return
        packings = getattr(value, "packings", None)
        if packings and (known := packings.get(self._form)):
            packed[offset : offset + len(known)] = known
            return
        for name, start, write in self.writers:
            write(packed, offset + start, getattr(value, name))
        if packings is not None:
            packings[self._form] = packed[offset : offset + self.size]


Type = Number | Pointer | Record


def _packer(record: Record) -> Callable[[Mapping[str, Any]], bytearray]:
    """One call packs all real numbers and pointers. It leaves gaps for the others' writers."""
    names: list[str] = []
    layout, pointers, others = "", [], []
    for name, (offset, kind) in record.fields.items():
        if isinstance(kind, Pointer):
            pointers.append((len(names), kind.dtype))
            code = "P"
        elif isinstance(kind, Number) and kind.dtype.kind != "c":
            code = kind.dtype.char
        else:
            others.append((name, offset, kind.write))
            continue
        names.append(name)
        layout += f"{offset - struct.calcsize(layout)}x{code}"
    pack_all = struct.Struct(f"{layout}{record.size - struct.calcsize(layout)}x").pack
    take = itemgetter(*names) if len(names) > 1 else lambda given: [given[x] for x in names]

    def pack(given: Mapping[str, Any]) -> bytearray:
        values = [*take(given)]
        for place, dtype in pointers:
            if (array := values[place]) is None:
                values[place] = 0
            elif dtype is None or array.dtype is dtype or array.dtype == dtype:
                values[place] = array.pointer
            else:
                raise TypeError
        packed = bytearray(pack_all(*values))
        for name, offset, write in others:
            write(packed, offset, given[name])
        return packed

    return pack


class Declarations:
    """What a template calls `declare`. `numbers` are the dtypes of its own C types."""

    def __init__(self, *, on_host: bool = False, **numbers: DTypeLike) -> None:
        # C aligns a complex number as one of its parts, and a GPU as a whole.
        self._types: dict[str, Type] = {
            name: Number(dtype, aligned_as_part=on_host)
            for name, dtype in (_C_NUMBERS | numbers).items()
        }
        self.declared = Record({})

    def arguments(self, text: str) -> str:
        """Return a GPU kernel's parameters, given with commas between them."""
        self.declared = self._parse(text)
        return text.strip("\n")

    def struct(self, name: str, caller: Callable[[], str]) -> str:
        """Return a struct, given its fields. `Job` holds the arguments of a CPU kernel."""
        self._types[name] = record = self._parse(text := caller())
        record.size = round_up(record.size, record.alignment)
        if name == "Job":
            self.declared = record
        return f"typedef struct {name} {{\n{text}}} {name};\n"

    def _parse(self, text: str) -> Record:
        types: dict[str, Type] = {}
        for each in filter(None, map(str.strip, re.split("[,;]", _IGNORED.sub("", text)))):
            if not (match := _DECLARATION.fullmatch(each)):
                raise TypeError(f"cannot read the argument {each!r}; give one type and one name")
            kind, is_pointer, name, is_pair = match.groups()
            if is_pointer:
                types[name] = Pointer(getattr(self._types.get(kind), "dtype", None))
            elif is_pair:  # `double x[2]` takes a complex number.
                types[name] = Number(complex, aligned_as_part=True)
            elif kind in self._types:
                types[name] = self._types[kind]
            else:
                raise TypeError(f"{name} has type {kind}; use one of {', '.join(self._types)}")
        return Record(types)


@dataclass(frozen=True)
class Source:
    """A self-contained source file with one kernel, and what a launch of it needs."""

    name: str
    text: str = field(repr=False)
    arguments: Record = field(compare=False, repr=False)
    threads: int = 1
    """In a thread block."""
    shared_bytes: int = 0
    """For each thread block. On the CPU, each thread gets a workspace of this size."""
