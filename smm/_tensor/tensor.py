"""The public block-sparse tensor."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from smm._core.arrays import Array, read_only
from smm._core.checks import check_eps, check_switch
from smm._core.errors import SmmTypeError, SmmValueError, host_memory
from smm._devices.device import Device
from smm._devices.registry import named_device
from smm._matrix.block_array import BlockArray, check_same
from smm._matrix.matrix import BlockMatrix
from smm._sparse import flat
from smm._tensor import conversions, operations
from smm._tensor.structure import Blocks, Structure


class BlockTensor(BlockArray):
    """A sparse tensor of dense blocks, each of whose modes is cut into sizes of its own.

    It lives on one device. Build it with `from_blocks`, `from_dense` or `load`. Operations return
    new tensors; only the `out` of `einsum` changes.
    """

    __module__ = "smm"  # Pickles hold this name.
    _kind = "BlockTensor"

    def __init__(self, blocks: Blocks) -> None:
        if not isinstance(blocks, Blocks):
            raise SmmTypeError("build a BlockTensor with from_blocks or from_dense")
        self._blocks = blocks

    @classmethod
    @host_memory()
    def from_blocks(
        cls, sizes: Sequence[ArrayLike], coords: ArrayLike, data: Any, *, device: str | None = None
    ) -> Self:
        """Copy blocks that come in any order. The tensor has them sorted by their coordinates.

        Args:
            sizes: For each mode, the sizes of the blocks along it.
            coords: A row for each block, with its number along each mode.
            data: Flat, on either side: the blocks one after another, each in C order.
            device: Without it, data on a GPU stays there, and host data goes to `$SMM_DEVICE`,
                else the GPU, else the CPU.
        """
        return cls(conversions.from_blocks(sizes, coords, data, device))

    @classmethod
    @host_memory()
    def from_dense(
        cls, dense: Any, sizes: Sequence[ArrayLike], *, eps: float = 0, device: str | None = None
    ) -> Self:
        """Split a dense array into blocks, without those that are zero or below eps in norm."""
        return cls(conversions.from_dense(dense, sizes, eps, device))

    @classmethod
    @host_memory()
    def load(cls, path: str | os.PathLike[str], *, device: str | None = None) -> Self:
        """Read a file that `save` wrote."""
        return cls(conversions.load(path, device))

    @host_memory()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file under exactly this name, whole or not at all."""
        conversions.save(self._blocks, path)

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements."""
        return self._blocks.structure.shape

    @property
    def sizes(self) -> tuple[NDArray[np.int64], ...]:
        """For each mode, the sizes of the blocks along it; read-only."""
        return tuple(mode.sizes.view() for mode in self._blocks.structure.modes)

    @property
    def nblocks(self) -> int:
        """The number of stored blocks."""
        return len(self._blocks.structure)

    @property
    def coords(self) -> NDArray[np.int64]:
        """A row for each stored block, in ascending order; read-only."""
        return read_only(self._blocks.structure.coords.T)

    @property
    def data(self) -> Any:
        """The blocks in the order of `coords`: flat, on the device, and not a copy."""
        return self._device.share(self._data)

    @host_memory()
    def with_data(self, data: Any, *, copy: bool = True) -> Self:
        """Return a tensor with these blocks and other flat data, from either side, of any dtype.

        With `copy=False` it may use the array itself, which must then never be written again.
        """
        copy = check_switch("copy", copy)
        return type(self)(conversions.with_data(self._blocks, data, copy=copy))

    @host_memory()
    def to_blocks(self) -> conversions.HostBlocks:
        """Return the three arguments of `from_blocks` in NumPy."""
        return conversions.to_blocks(self._blocks)

    def to_dense(self) -> NDArray[Any]:
        """Return the whole tensor as a NumPy array."""
        return conversions.to_dense(self._blocks)

    @host_memory()
    def to_matrix(self, row_modes: Sequence[int]) -> BlockMatrix:
        """Return the matrix whose rows fuse some modes, and whose columns fuse the others.

        It has a block row for each choice of blocks along those modes that has elements.
        """
        rows = conversions.checked_axes("row_modes", row_modes, len(self._blocks.structure.modes))
        return BlockMatrix(conversions.to_matrix(self._unchanged()._blocks, rows))

    def to(self, device: str) -> Self:
        """Return this tensor on a device."""
        if named_device(device) is self._device:
            return self.copy()
        return self.from_blocks(*self.to_blocks(), device=device)

    @host_memory()
    def transpose(self, axes: Sequence[int]) -> Self:
        """Return the tensor whose mode i is mode `axes[i]` of this one."""
        count = len(self._blocks.structure.modes)
        if len(order := conversions.checked_axes("axes", axes, count)) < count:
            raise SmmValueError(f"axes is {order}, but the tensor has {count} modes; name them all")
        with self._queue() as queue:
            return self._result(operations.in_order(queue, self._blocks, order))

    @host_memory()
    def filter(self, eps: float) -> Self:
        """Return the tensor without the blocks whose Frobenius norm is below eps."""
        with self._queue() as queue:
            return self._result(operations.filtered(queue, self._blocks, check_eps(eps)))

    @host_memory()
    def norm(self) -> float:
        """Return the Frobenius norm."""
        with self._queue() as queue:
            return flat.norm(queue, self._data)

    def __repr__(self) -> str:
        counts = " x ".join(map(str, self._blocks.structure.counts)) or 1
        blocks = f"{self.nblocks} of {counts} blocks"
        return f"<BlockTensor {self.shape}, {blocks}, {self.dtype} on {self.device}>"

    def __reduce__(self) -> Any:
        """A pickle holds host data, and opens on the device that it came from."""
        return partial(type(self).from_blocks, device=self.device), self.to_blocks()

    @property
    def _data(self) -> Array:
        return self._blocks.data

    @property
    def _device(self) -> Device:
        return self._blocks.device

    def _with_data(self, data: Array, structure: Structure | None = None) -> Self:
        own = self._blocks
        return type(self)(
            Blocks(own.device, own.structure if structure is None else structure, data)
        )

    def _result(self, blocks: Blocks) -> Self:
        """Return blocks that may share this tensor's data."""
        result = type(self)(blocks)
        return result._unchanged() if blocks.data is self._data else result

    def _emptied(self, dtype: np.dtype[Any]) -> Self:
        with self._queue() as queue:
            nothing = Structure.empty(self._blocks.structure.modes)
            return self._with_data(queue.empty(0, dtype), nothing)

    def _check_alike(self, other: Any) -> None:
        if not isinstance(other, BlockTensor):
            raise SmmTypeError(f"B has type {type(other).__name__}; pass a BlockTensor")
        x, y = self._blocks, other._blocks
        check_same("device", "A", x.device.name, "B", y.device.name)
        check_same("dtype", "A", x.data.dtype, "B", y.data.dtype)
        if x.structure is y.structure:
            return
        own, others = x.structure.modes, y.structure.modes
        if len(own) != len(others):
            raise SmmValueError(
                f"A has {len(own)} modes, but B has {len(others)}; pass equal sizes"
            )
        for axis, (one, another) in enumerate(zip(own, others, strict=True)):
            one.check_matches(another, f"A.sizes[{axis}]", f"B.sizes[{axis}]")

    def _add(self, other: Self, alpha: complex, beta: complex, **options: Any) -> Self:
        if not isinstance(other, BlockTensor):
            raise self._no_term(other)
        self._check_alike(other)
        with self._queue() as queue:
            structure, x, y = operations.side_by_side(queue, self._blocks, other._blocks)
            return self._with_data(flat.combine(queue, x, alpha, y, beta, **options), structure)

    def _vdot(self, other: Self) -> complex:
        with self._queue() as queue:
            _, x, y = operations.side_by_side(queue, self._blocks, other._blocks, needs_both=True)
            return complex(*flat.reduce(queue, "vdot", x, y))

    def _is_close(self, other: Self, rtol: float, atol: float, *, equal_nan: bool) -> bool:
        with self._queue() as queue:
            _, x, y = operations.side_by_side(queue, self._blocks, other._blocks)
            besides_nans, in_all = flat.reduce(queue, "distant", x, y, rtol, atol)
        return not (besides_nans if equal_nan else in_all)
