"""Block-sparse matrices whose block rows are spread over the ranks of an MPI communicator.

Importing this module does not start MPI. docs/distributed.md is its manual.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._core.errors import SmmTypeError, SmmValueError
from smm._devices.registry import named_device
from smm._distributed import placing
from smm._distributed.communicator import Communicator, communicator_of
from smm._distributed.exchange import to_owners
from smm._distributed.partition import Partition, partition_of, share_evenly
from smm._distributed.product import multiply_rows
from smm._matrix import conversions
from smm._matrix.block_array import operation
from smm._matrix.functions import allclose, vdot
from smm._matrix.matrix import BlockMatrix, hull
from smm._matrix.operators import Matrix, aligned, length_of
from smm._matrix.products import checked_update, matmul, returned
from smm._sparse.axis import Axis, checked_sizes
from smm._sparse.values import Values

__all__ = ["DistributedMatrix", "local_device"]

_signature = functools.cache(inspect.signature)


class DistributedMatrix(Matrix):
    """A `BlockMatrix` of which each rank holds some block rows, on its own device.

    Build it with `scatter`, `from_local` or `identity`. Every rank must make the same calls in
    the same order. An error on one rank is raised on all of them, and changes nothing.
    """

    _kind = "DistributedMatrix"

    def __init__(self, values: Values, ranks: Communicator, partition: Partition) -> None:
        if not isinstance(values, Values):
            raise SmmTypeError("build a DistributedMatrix with scatter, from_local or identity")
        self._values, self._ranks, self._partition = values, ranks, partition
        self._nblocks = sum(ranks.collect(len(values.pattern)))
        self._serial = next(ranks.serials)

    @classmethod
    def scatter(
        cls, matrix: BlockMatrix | None, comm: Any = None, *, device: str | None = None
    ) -> Self:
        """Spread rank 0's matrix by locality and by work. The other ranks' is not looked at.

        Args:
            comm: An mpi4py communicator; by default `MPI.COMM_WORLD`.
            device: By default the CPU for a matrix on the CPU, and else each rank's own GPU.
        """
        ranks = communicator_of(comm)

        def outline() -> tuple[Any, ...]:
            whole = _checked("matrix", matrix)
            partition = partition_of(whole._values.pattern, ranks.size)
            return whole.row_sizes, whole.col_sizes, whole.dtype, whole.device, partition

        with ranks.together("scatter"):
            row_sizes, col_sizes, dtype, origin, partition = ranks.from_first(outline)
            home = placing.own_device(ranks, device, origin)
            if ranks.rank:
                nothing = np.zeros(len(row_sizes) + 1, int), np.empty(0, int), np.empty(0, dtype)
                values = conversions.from_blocks(row_sizes, col_sizes, *nothing, home.name)
            else:
                values = _checked("matrix", matrix)._values
            return cls(to_owners(ranks, values, partition.owners, home), ranks, partition)

    @classmethod
    def from_local(
        cls,
        part: BlockMatrix,
        comm: Any = None,
        *,
        owners: ArrayLike | None = None,
        device: str | None = None,
    ) -> Self:
        """Join the ranks' parts. Each has the whole matrix's sizes, and blocks that no other has.

        Args:
            owners: Each block row's rank. By default they are chosen as `scatter` does, for which
                rank 0 gets the whole pattern, but no values.
        """
        ranks = communicator_of(comm)
        with ranks.together("from_local"):
            values = _checked("part", part)._values
            home = placing.own_device(ranks, device, part.device)
            if owners is not None:
                owners = placing.checked_owners(owners, len(part.row_sizes), ranks.size)
            placing.check_same_everywhere(ranks, values, owners)
            partition = placing.partition_of_parts(ranks, values.pattern, owners)
            return cls(to_owners(ranks, values, partition.owners, home), ranks, partition)

    @classmethod
    def identity(
        cls,
        sizes: ArrayLike,
        comm: Any = None,
        *,
        dtype: DTypeLike = "float64",
        device: str | None = None,
    ) -> Self:
        """Return the identity. In a sum or a product, its rows go where the other operand's are."""
        ranks = communicator_of(comm)
        with ranks.together("identity"):
            axis = Axis(home := placing.own_device(ranks, device), checked_sizes("sizes", sizes))
            owners = share_evenly(np.arange(len(axis)), axis.host_sizes**2, ranks.size)
            values = conversions.unit_rows(home, axis, np.flatnonzero(owners == ranks.rank), dtype)
            placing.check_same_everywhere(ranks, values)
            return cls(values, ranks, Partition(owners, 0))

    def gather(self, *, device: str | None = None) -> BlockMatrix | None:
        """Return the whole matrix on rank 0, by default on its device; elsewhere, None."""
        with self._ranks.together(f"gather({self._name()})"):
            home = None if device is None or self._ranks.rank else named_device(device)
            whole = to_owners(self._ranks, self._values, np.zeros_like(self.owners), home)
        return None if self._ranks.rank else BlockMatrix(whole)

    @property
    def local(self) -> BlockMatrix:
        """This rank's block rows, in a matrix of the whole shape whose other rows are empty."""
        return BlockMatrix(self._values)

    @property
    def owners(self) -> NDArray[np.int32]:
        """The rank that holds each block row; read-only."""
        owners = self._partition.owners.view()
        owners.flags.writeable = False
        return owners

    @property
    def comm(self) -> Any:
        """The communicator that it was built on."""
        return self._ranks.users_comm

    @property
    def nblocks(self) -> int:
        """The number of stored blocks on all ranks."""
        return self._nblocks

    @operation
    def identity_like(self) -> Self:
        """Return the identity with this matrix's block sizes and dtype, in the same place."""
        held = np.flatnonzero(self.owners == self._ranks.rank)
        return self._with(self.local._unit_rows(held)._values)

    @operation
    def trace(self) -> Any:
        """Return the sum of the diagonal: a float, or a complex for a complex matrix."""
        return sum(self._ranks.collect(self.local.trace()))

    @operation
    def norm(self) -> float:
        """Return the Frobenius norm."""
        return length_of(self._ranks.collect(self.local.norm()))

    @operation
    def max_abs(self) -> float:
        """Return the largest magnitude of an element: 0 without blocks, and NaN if there is one."""
        return float(np.max(self._ranks.collect(self.local.max_abs())))

    @operation
    def gershgorin(self) -> tuple[float, float]:
        """Return bounds (low, high) on the real parts of the eigenvalues."""
        held = np.repeat(self.owners == self._ranks.rank, self.row_sizes)
        centres, radii = self.local._discs()
        lows, highs = np.transpose(self._ranks.collect(hull(centres[held], radii[held])))
        return (float(lows.min()), float(highs.max())) if len(held) else (0.0, 0.0)

    @operation
    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, Matrix):
            raise SmmTypeError(
                f"B has type {type(other).__name__}; pass a DistributedMatrix. For this rank's "
                "rows of a product with a dense array, use A.local @ dense"
            )
        return _matmul(self, other)

    def __repr__(self) -> str:
        count = self._ranks.size
        return self._shown(f"{count} rank{'s' * (count > 1)}, here {self.device}")

    def __reduce__(self) -> Any:
        raise SmmTypeError("a DistributedMatrix cannot be pickled; use its gather() or its local")

    def _take_over(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        """Run an `operation` on all ranks together, in its distributed form if it has one."""
        name = function.__name__.strip("_")
        try:
            bound = _signature(function).bind(*arguments, **options)
            bound.apply_defaults()
            words = [*map(_described, bound.args)]
            shared = {key: value for key, value in bound.kwargs.items() if key != "callback"}
            words += [f"{key}={_described(value)}" for key, value in shared.items()]
            call, function = f"{name}({', '.join(words)})", _DISTRIBUTED.get(function, function)
        except (TypeError, OverflowError):  # The call itself says what is wrong.
            call = name
        with self._ranks.together(call):
            for each in (*arguments, *options.values()):
                if isinstance(each, DistributedMatrix) and each._ranks is not self._ranks:
                    raise SmmValueError("the matrices have different communicators; use one")
            return function(*arguments, **options)

    def _name(self) -> str:
        return f"matrix {self._serial}"

    def _with(self, values: Values) -> Self:
        return type(self)(values, self._ranks, self._partition)

    @operation
    def _transpose(self, *, conjugates: bool) -> Self:
        ranks, partition = self._ranks, self._partition
        values = self.local._transpose(conjugates=conjugates)._values
        if not values.pattern.rows.matches(values.pattern.columns):
            partition = placing.partition_of_columns(ranks, values.pattern, partition.links // 2)
        return type(self)(to_owners(ranks, values, partition.owners), ranks, partition)

    def _beside(self, other: Self) -> tuple[Self, Self]:
        """Return this matrix and another of equal row sizes, with each row in the same place."""
        if other._partition.links > self._partition.links:
            return other._with(other._values_of(self)), other
        return self, other if self._lies_like(other) else self._with(self._values_of(other))

    def _values_of(self, other: Self) -> Values:
        """Return another matrix's blocks in the rows that this rank holds of this one."""
        if self._lies_like(other):
            return other._values
        return to_owners(self._ranks, other._values, self.owners)

    def _lies_like(self, other: Self) -> bool:
        return self._partition.matches(other._partition)

    def _left_of(self, right: Any) -> Self:
        """Return this matrix with its rows where those of its product with another should lie."""
        if self._partition.links or not self._values.pattern.rows.matches(
            right._values.pattern.rows
        ):
            return self
        return self._beside(right)[0] if right._partition.links else self


def _matmul(
    A: Any, B: Any, *, alpha: Any = 1, beta: Any = 0, out: Any = None, stream: Any = None,
    **options: Any,
) -> Any:  # fmt: skip
    update = checked_update(A, B, alpha, beta, out, **options)
    # The blocks of a transpose must travel to their rows' owners.
    A, B = (
        x if op == "N" else x._transpose(conjugates=op == "C")
        for x, op in zip((A, B), update.ops, strict=True)
    )
    left = A._left_of(B)
    old = left._values_of(out) if update.keep_pattern or update.beta != 0 else None
    multiply = partial(multiply_rows, A._ranks, B.owners)
    with left._queue(stream) as queue:
        result = update.apply(queue, left._values, B._values, old, multiply)
    return returned(left._with(result), out)


def _vdot(A: Any, B: Any) -> Any:
    x, y = aligned(A, B)
    return sum(A._ranks.collect(vdot(x.local, y.local)))


def _allclose(A: Any, B: Any, **tolerances: Any) -> bool:
    x, y = aligned(A, B)
    return all(A._ranks.collect(allclose(x.local, y.local, **tolerances)))


_DISTRIBUTED: dict[object, Callable[..., Any]] = {
    inspect.unwrap(matmul): _matmul,
    inspect.unwrap(vdot): _vdot,
    inspect.unwrap(allclose): _allclose,
}


def local_device(comm: Any = None) -> str:
    """Return the device that this rank gets by default, to build its part on. All ranks call it."""
    ranks = communicator_of(comm)
    with ranks.together("local_device"):
        return placing.own_device(ranks, None).name


def _checked(name: str, matrix: Any) -> BlockMatrix:
    if not isinstance(matrix, BlockMatrix):
        raise SmmTypeError(f"{name} has type {type(matrix).__name__}; pass a BlockMatrix")
    return matrix


def _described(argument: Any) -> str:
    """Return words that are equal on two ranks if the argument is."""
    if isinstance(argument, DistributedMatrix):
        return argument._name()
    if isinstance(argument, np.ndarray | np.generic) and not argument.ndim:
        argument = argument.item()
    if isinstance(argument, numbers.Complex):
        number = complex(argument) + 0  # The sum turns -0.0 into 0.0.
        return str(number if number.imag else number.real).removesuffix(".0")
    return "None" if argument is None else type(argument).__name__
