"""Block matrices and tensors in .npz files. Their pages in docs/ give the formats."""

import codecs
import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmError, SmmIndexError, SmmTypeError, SmmValueError
from smm._core.files import rewriting
from smm._devices.registry import chosen_device
from smm._matrix import conversions
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

Arrays = dict[str, Any]
Built = TypeVar("Built")

_ARRAYS = ("row_sizes", "col_sizes", "indptr", "indices", "data")
_DATA = "data.npy"
_BYTES_AT_ONCE, _MOST_HEADER_BYTES = 2**18, 2**14
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError),
)
"""What reading an archive raises, and what parsing an array's header does."""


class Format(NamedTuple):
    kind: str
    """The class that is saved in it."""
    name: str
    version: int


MATRIX, TENSOR = _FORMATS = (
    Format("BlockMatrix", "smm-block-matrix", 1),
    Format("BlockTensor", "smm-block-tensor", 1),
)


class Pieces(NamedTuple):
    """A flat array to write, which is never whole in memory."""

    dtype: np.dtype[Any]
    length: int
    pieces: Iterable[NDArray[Any]]


class Unread:
    """An array in an open file, to be taken a piece at a time. The last compares the checksum."""

    def __init__(self, path: Path, member: IO[bytes], nbytes: int) -> None:
        self._path, self._member = path, member
        self.shape, _, self._stored = _header(member.name, member, nbytes)
        self.dtype = self._stored.newbyteorder("=")

    def take(self, count: int) -> NDArray[Any]:
        with _reading(self._path):
            contents = self._member.read(count * self.dtype.itemsize)
            return np.frombuffer(contents, self._stored, count).astype(self.dtype, copy=False)


def save(values: Values, name: Any) -> None:
    write(name, MATRIX, dict(zip(_ARRAYS, conversions.to_blocks(values), strict=True)))


def save_in_pieces(pattern: Pattern, data: Pieces, name: Any) -> None:
    sizes = pattern.rows.host_sizes, pattern.columns.host_sizes
    arrays = *sizes, pattern.host_indptr, pattern.host_indices
    write(name, MATRIX, dict(zip(_ARRAYS, arrays, strict=False)), data)


def load(name: Any, device: str | None) -> Values:
    def build(arrays: Arrays, device: str) -> Values:
        row_sizes, col_sizes, indptr, indices, data = (arrays[key] for key in _ARRAYS)
        return conversions.from_blocks(row_sizes, col_sizes, indptr, indices, data, device)

    return read(name, MATRIX, build, device)


def write(name: Any, form: Format, arrays: Arrays, data: Pieces | None = None) -> None:
    path = checked_path(name)
    try:
        with rewriting(path) as temporary, temporary.open("w+b") as file:
            np.savez(file, format=form.name, version=form.version, **arrays)
            if data:
                _append(file, data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise SmmError(f"cannot write {path}: {error.strerror}; choose another path") from error


def _append(file: IO[bytes], data: Pieces) -> None:
    header = {"descr": data.dtype.str, "fortran_order": False, "shape": (data.length,)}
    with (
        zipfile.ZipFile(file, "a") as archive,
        archive.open(_DATA, "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for piece in data.pieces:
            member.write(piece.view(np.uint8).data)


def read(
    name: Any, form: Format, build: Callable[[Arrays, str], Built], device: str | None,
    stays_open: ExitStack | None = None,
) -> Built:  # fmt: skip
    """Return what `build` makes of a file's arrays on a device. Its errors then name the file.

    With `stays_open`, the data is `Unread` until that closes.
    """
    path = checked_path(name)
    try:
        arrays = read_arrays(path, stays_open)
    except SmmValueError:
        _check_no_other_format(path)
        raise
    _check_format(path, form, arrays)
    device = chosen_device(device).name
    try:
        if not (data := arrays["data"]).dtype.isnative:
            arrays["data"] = data.astype(data.dtype.newbyteorder("="))
        return build(arrays, device)
    except KeyError as error:
        raise SmmValueError(f"{path} is damaged: {error} is missing; save it again") from None
    except (SmmValueError, SmmTypeError, SmmIndexError) as error:
        raise SmmValueError(f"{path} is inconsistent: {error}") from None


def _check_format(path: Path, form: Format, arrays: Arrays) -> None:
    found = next((each for each in _FORMATS if each.name == str(arrays.get("format"))), None)
    if found is None and {"format", "shape", "data"} <= arrays.keys():
        raise _other_format(path, "a SciPy matrix", "from_scipy", "scipy.sparse.load_npz")
    if found is None:
        raise SmmValueError(
            f"{path} is not a saved {form.kind}; it holds {', '.join(arrays) or 'nothing'}. Read "
            "it with numpy.load, and use from_dense or from_blocks"
        )
    if found is not form:
        raise SmmValueError(f"{path} is a saved {found.kind}; use {found.kind}.load")
    version = str(arrays.get("version"))
    if not version.isdecimal() or int(version) < 1:
        raise SmmValueError(f"{path} is damaged: its version is {version[:20]}; save it again")
    if int(version) > form.version:
        raise SmmValueError(
            f"{path} has format version {version}, but this smm reads version "
            f"{form.version}; upgrade smm"
        )


def read_arrays(path: Path, stays_open: ExitStack | None = None) -> Arrays:
    """Return all arrays of an .npz file. It never unpickles."""
    arrays: Arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if stays_open and name == _DATA:
                member = stays_open.enter_context(archive.open(name))
                arrays["data"] = Unread(path, member, archive.getinfo(name).file_size)
            elif (contents := _contents(archive, name)).startswith(np.lib.format.MAGIC_PREFIX):
                arrays[name.removesuffix(".npy")] = _array(name, contents)
    return arrays


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SmmValueError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise SmmValueError(
            f"{path} is cut short, damaged or not an .npz file of plain arrays ({error})"
        ) from None


def _contents(archive: zipfile.ZipFile, name: str) -> bytearray:
    """Read to the end, where the checksum is compared, and believe no size that the file states."""
    contents = bytearray()
    with archive.open(name) as member:
        while more := member.read(_BYTES_AT_ONCE):
            contents += more
    return contents


def _array(name: str, contents: bytearray) -> NDArray[Any]:
    """Return the array in the bytes of an .npy file, without a copy."""
    start = io.BytesIO(contents[:_MOST_HEADER_BYTES])
    shape, is_fortran, dtype = _header(name, start, len(contents))
    return np.ndarray(shape, dtype, contents, start.tell(), order="F" if is_fortran else "C")


def _header(name: str, file: IO[bytes], nbytes: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read the shape, the order and the dtype of an .npy file of so many bytes."""
    is_short = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_short else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(f"{name} holds Python objects")
    if math.prod(shape) * dtype.itemsize != (nbytes := nbytes - file.tell()):
        raise ValueError(f"{name} declares the shape {shape} of {dtype}, but has {nbytes} bytes")
    return shape, is_fortran, dtype


def _check_no_other_format(path: Path) -> None:
    """Name the reader of a file that starts as another kind of matrix does."""
    start = b""
    with suppress(OSError):
        if path.is_file():  # A pipe would wait for another writer.
            with path.open("rb") as file:
                start = file.read(_MOST_HEADER_BYTES)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        raise _other_format(path, "one array of NumPy", "from_dense", "numpy.load")
    words = start.removeprefix(codecs.BOM_UTF8).lower().split()[:3]
    is_packed = bool(start) and path.name.lower().endswith((".mtx.gz", ".mtx.bz2"))
    if is_packed or words[:1] == [b"%%matrixmarket"]:
        builder = "from_dense" if b"array" in words else "from_scipy"
        raise _other_format(path, "a Matrix Market file", builder, "scipy.io.mmread")


def _other_format(path: Path, kind: str, builder: str, reader: str) -> SmmValueError:
    return SmmValueError(f"{path} is {kind}; use BlockMatrix.{builder}({reader}(path), row_sizes)")


def checked_path(name: Any) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise SmmTypeError(f"path has type {type(name).__name__}; pass a string or a Path")
    path = Path(name)
    if "\0" in str(path):
        raise SmmValueError(f"path is {str(path)!r}; leave out the null character")
    return path
