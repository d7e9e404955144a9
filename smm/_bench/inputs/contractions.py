"""The block structure of a contraction of two tensors, and its .npz file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.inputs.cells import shown
from smm._core.checks import check_range
from smm._core.errors import SmmError, SmmValueError
from smm._core.limits import MAX_INDEX
from smm._matrix.files import read_arrays

_SUBSCRIPTS = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]*)")
_CONTENTS = "subscripts, coords_a, coords_b, and sizes_x for each mode x"


@dataclass(frozen=True, eq=False)
class Contraction:
    """Which blocks two tensors have, without their elements. A mode is a letter."""

    modes_a: str
    modes_b: str
    modes_c: str
    sizes: Mapping[str, NDArray[np.int64]]
    """For each mode, the sizes of the blocks along it."""
    coords_a: NDArray[np.int64]
    """A row for each stored block, and a column for each mode."""
    coords_b: NDArray[np.int64]

    @property
    def subscripts(self) -> str:
        return f"{self.modes_a},{self.modes_b}->{self.modes_c}"


def read_contraction(path: Path) -> Contraction:
    arrays = read_arrays(path)
    try:
        modes_a, modes_b, modes_c = _modes(arrays["subscripts"])
        sizes = {mode: _sizes(f"sizes_{mode}", arrays) for mode in modes_a + modes_b}
        coords_a = _coords("coords_a", arrays, modes_a, sizes)
        coords_b = _coords("coords_b", arrays, modes_b, sizes)
    except KeyError as error:
        raise SmmValueError(f"{path} has no {error}; a contraction needs {_CONTENTS}") from None
    except SmmError as error:
        raise SmmValueError(f"{path}: {error}") from None
    return Contraction(modes_a, modes_b, modes_c, sizes, coords_a, coords_b)


def _modes(subscripts: NDArray[Any]) -> tuple[str, ...]:
    remedy = (
        'write one string that names the modes of both tensors and the result, as "awc,cd->awd"'
    )
    if subscripts.size != 1 or subscripts.dtype.kind not in "SU":
        raise SmmValueError(f"subscripts is not a string; {remedy}")
    text = subscripts.item()
    text = text.decode("latin-1") if isinstance(text, bytes) else text
    if not (match := _SUBSCRIPTS.fullmatch("".join(text.split()))):
        raise SmmValueError(f"subscripts is {shown(text)}; {remedy}")
    if any(len(set(modes)) < len(modes) for modes in match.groups()):
        raise SmmValueError(f"subscripts is {shown(text)}; name a mode only once in each tensor")
    if strays := set(match[3]) - set(match[1] + match[2]):
        raise SmmValueError(f"subscripts is {shown(text)}, but neither tensor has {min(strays)}")
    return match.groups()


def _integers(key: str, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    if arrays[key].dtype.kind not in "iu" and arrays[key].size:
        raise SmmValueError(f"{key} has dtype {arrays[key].dtype}; save it as integers")
    return arrays[key]


def _sizes(key: str, arrays: Mapping[str, NDArray[Any]]) -> NDArray[np.int64]:
    sizes = _integers(key, arrays)
    if sizes.ndim != 1:
        raise SmmValueError(f"{key} has shape {sizes.shape}; it must be a flat list of sizes")
    check_range(f"{key}[{{}}]", sizes, 0, MAX_INDEX, "it is the size of a block")
    return sizes.astype(np.int64)


def _coords(
    key: str, arrays: Mapping[str, NDArray[Any]], modes: str, sizes: Mapping[str, NDArray[Any]]
) -> NDArray[np.int64]:
    coords = _integers(key, arrays)
    if coords.shape[1:] != (len(modes),):
        raise SmmValueError(
            f"{key} has shape {coords.shape}; it must be (blocks, {len(modes)}), with a column "
            f"for each of the modes {modes}"
        )
    for column, mode in enumerate(modes):
        count = len(sizes[mode])
        meaning = f"sizes_{mode} has {count} sizes"
        check_range(f"{key}[{{}}, {column}]", coords[:, column], 0, count - 1, meaning)
    blocks, repeats = np.unique(coords, axis=0, return_counts=True)
    if len(blocks) < len(coords):
        twice = blocks[repeats.argmax()].tolist()
        raise SmmValueError(f"{key} has the block {twice} more than once; list each block once")
    return coords.astype(np.int64)
