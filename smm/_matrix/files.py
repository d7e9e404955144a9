"""Block matrices in .npz files. docs/block-matrices.md gives the format."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from smm._core.errors import SmmError, SmmIndexError, SmmTypeError, SmmValueError
from smm._core.files import rewriting
from smm._devices.registry import chosen_device
from smm._matrix import conversions
from smm._sparse.values import Values

FORMAT, VERSION = "smm-block-matrix", 1
_ARRAYS = ("row_sizes", "col_sizes", "indptr", "indices", "data")


def save(values: Values, name: Any) -> None:
    path = _path(name)
    arrays: dict[str, Any] = dict(zip(_ARRAYS, conversions.to_blocks(values), strict=True))
    try:
        with rewriting(path) as temporary, temporary.open("wb") as file:
            np.savez(file, format=FORMAT, version=VERSION, **arrays)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise SmmError(f"cannot write {path}: {error.strerror}; choose another path") from error


def load(name: Any, device: str | None) -> Values:
    path = _path(name)
    arrays = read_arrays(path)
    if str(arrays.get("format")) != FORMAT:
        raise SmmValueError(
            f"{path} is not a saved BlockMatrix; it holds {', '.join(arrays) or 'nothing'}. Read "
            "it with numpy.load, and use from_dense or from_blocks"
        )
    version = str(arrays.get("version"))
    if not version.isdecimal() or int(version) < 1:
        raise SmmValueError(f"{path} is damaged: its version is {version[:20]}; save it again")
    if int(version) > VERSION:
        raise SmmValueError(
            f"{path} has format version {version}, but this smm reads version "
            f"{VERSION}; upgrade smm"
        )
    device = chosen_device(device).name
    try:
        row_sizes, col_sizes, indptr, indices, data = (arrays[key] for key in _ARRAYS)
        data = data.astype(data.dtype.newbyteorder("="), copy=False)
        return conversions.from_blocks(row_sizes, col_sizes, indptr, indices, data, device)
    except KeyError as error:
        raise SmmValueError(f"{path} is damaged: {error} is missing; save it again") from None
    except (SmmValueError, SmmTypeError, SmmIndexError) as error:
        raise SmmValueError(f"{path} is inconsistent: {error}") from None


def read_arrays(path: Path) -> dict[str, Any]:
    """Return all that an .npz file holds. It never unpickles."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            # NumPy may stop short of an array's end, and then its checksum is never compared.
            if damaged := zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its check")
            return {key: np.asarray(value) for key, value in archive.items()}
    except OSError as error:
        raise SmmValueError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise SmmValueError(
            f"{path} is cut short, damaged or not an .npz file of plain arrays ({error})"
        ) from None


def _path(name: Any) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise SmmTypeError(f"path has type {type(name).__name__}; pass a string or a Path")
    path = Path(name)
    if "\0" in str(path):
        raise SmmValueError(f"path is {str(path)!r}; leave out the null character")
    return path
