"""Block-sparse matrices whose block rows are spread over the ranks of an MPI communicator.

Importing this module does not start MPI. docs/distributed.md is its manual.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._core.errors import SmmTypeError, SmmValueError
from smm._devices.registry import named_backend
from smm._distributed import placing
from smm._distributed.communicator import Peers, peers_of
from smm._distributed.exchange import to_owners
from smm._distributed.partition import Partition, cut_evenly, partition_of
from smm._distributed.product import multiply
from smm._matrix import conversions
from smm._matrix.matrix import BlockMatrix
from smm._matrix.operators import Matrix, Result
from smm._sparse.axis import Axis, checked_sizes
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

__all__ = ["DistributedMatrix", "local_device"]

_signature = functools.cache(inspect.signature)


class DistributedMatrix(Matrix):
    """A `BlockMatrix` of which each rank holds some block rows, on its own device.

    Build it with `scatter`, `from_local` or `identity`. Every rank must make the same calls in
    the same order. An error on one rank is raised on all of them, and changes nothing.
    """

    _kind = "DistributedMatrix"

    def __init__(self, values: Values, peers: Peers, partition: Partition) -> None:
        if not isinstance(values, Values):
            raise SmmTypeError("build a DistributedMatrix with scatter, from_local or identity")
        self._values, self._peers, self._partition = values, peers, partition
        self._nblocks = sum(peers.collect(len(values.pattern)))
        self._serial = next(peers.serials)

    @classmethod
    def scatter(
        cls, matrix: BlockMatrix | None, comm: Any = None, *, device: str | None = None
    ) -> Self:
        """Spread rank 0's matrix by locality and by work. The other ranks' is not looked at.

        Args:
            comm: An mpi4py communicator; by default `MPI.COMM_WORLD`.
            device: By default the CPU for a matrix on the CPU, and else each rank's own GPU.
        """
        peers = peers_of(comm)

        def outline() -> tuple[Any, ...]:
            whole = _checked("matrix", matrix)
            partition = partition_of(whole._values.pattern, peers.size)
            return whole.row_sizes, whole.col_sizes, whole.dtype, whole.device, partition

        with peers.together("scatter"):
            row_sizes, col_sizes, dtype, origin, partition = peers.from_first(outline)
            backend = placing.own_backend(peers, device, origin)
            if peers.rank:
                nothing = np.zeros(len(row_sizes) + 1, int), np.empty(0, int), np.empty(0, dtype)
                values = conversions.from_blocks(row_sizes, col_sizes, *nothing, backend.name)
            else:
                values = _checked("matrix", matrix)._values
            return cls(to_owners(peers, values, partition.owners, backend), peers, partition)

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
        peers = peers_of(comm)
        with peers.together("from_local"):
            values = _checked("part", part)._values
            backend = placing.own_backend(peers, device, part.device)
            if owners is not None:
                owners = placing.checked_owners(owners, len(part.row_sizes), peers.size)
            placing.check_same_everywhere(peers, values, owners)
            partition = placing.partition_of_parts(peers, values.pattern, owners)
            return cls(to_owners(peers, values, partition.owners, backend), peers, partition)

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
        peers = peers_of(comm)
        with peers.together("identity"):
            axis = Axis(
                backend := placing.own_backend(peers, device), checked_sizes("sizes", sizes)
            )
            owners = cut_evenly(np.arange(len(axis)), axis.sizes**2, peers.size)
            values = conversions.unit_rows(
                backend, axis, np.flatnonzero(owners == peers.rank), dtype
            )
            placing.check_same_everywhere(peers, values)
            return cls(values, peers, Partition(owners, 0))

    def gather(self, *, device: str | None = None) -> BlockMatrix | None:
        """Return the whole matrix on rank 0, by default on its device; elsewhere, None."""
        with self._peers.together(f"gather({self._name()})"):
            backend = None if device is None or self._peers.rank else named_backend(device)
            whole = to_owners(self._peers, self._values, np.zeros_like(self.owners), backend)
        return None if self._peers.rank else BlockMatrix(whole)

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
        return self._peers.users_comm

    @property
    def nblocks(self) -> int:
        """The number of stored blocks on all ranks."""
        return self._nblocks

    def __reduce__(self) -> Any:
        raise SmmTypeError("a DistributedMatrix cannot be pickled; use its gather() or its local")

    def _times_dense(self, dense: Any) -> Any:
        raise SmmTypeError(
            f"B has type {type(dense).__name__}; pass a DistributedMatrix. For this rank's rows of "
            "a product with a dense array, use A.local @ dense"
        )

    @contextmanager
    def _scope(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Iterator[None]:
        name = function.__name__.strip("_")
        try:
            bound = _signature(function).bind(*arguments, **options)
            bound.apply_defaults()
            words = [*map(_described, bound.args)]
            words += [f"{key}={_described(value)}" for key, value in bound.kwargs.items()]
            call = f"{name}({', '.join(words)})"
        except (TypeError, OverflowError):  # The call itself says what is wrong.
            call = name
        with self._peers.together(call):
            for each in (*arguments, *options.values()):
                if isinstance(each, DistributedMatrix) and each._peers is not self._peers:
                    raise SmmValueError("the matrices have different communicators; use one")
            yield

    def _name(self) -> str:
        return f"matrix {self._serial}"

    def _with(self, values: Values) -> Self:
        return type(self)(values, self._peers, self._partition)

    def _with_transposed(self, values: Values) -> Self:
        peers, partition = self._peers, self._partition
        if not values.pattern.rows.matches(values.pattern.columns):
            partition = placing.partition_of_columns(peers, values.pattern, partition.links // 2)
        return type(self)(to_owners(peers, values, partition.owners), peers, partition)

    def _collected(self, own: Result) -> list[Result]:
        return self._peers.collect(own)

    def _held_rows(self) -> NDArray[np.bool_]:
        return np.equal(self.owners, self._peers.rank)

    def _place(self) -> str:
        return f"{self._peers.size} rank{'s' * (self._peers.size > 1)}, here {self.device}"

    def _beside(self, other: Self) -> tuple[Self, Self]:
        if other._partition.links > self._partition.links:
            return other._with(other._values_of(self)), other
        return self, other if self._lies_like(other) else self._with(self._values_of(other))

    def _values_of(self, other: Self) -> Values:
        if self._lies_like(other):
            return other._values
        return to_owners(self._peers, other._values, self.owners)

    def _lies_like(self, other: Self) -> bool:
        return self._partition.matches(other._partition)

    def _left_of(self, right: Any) -> Self:
        if self._partition.links or not self._values.pattern.rows.matches(
            right._values.pattern.rows
        ):
            return self
        return self._beside(right)[0] if right._partition.links else self

    def _product(
        self, right: Any, alpha: complex, cut: float = 0.0, pattern: Pattern | None = None
    ) -> Values:
        return multiply(self._peers, self._values, right._values, right.owners, alpha, cut, pattern)


def local_device(comm: Any = None) -> str:
    """Return the device that this rank gets by default, to build its part on. All ranks call it."""
    peers = peers_of(comm)
    with peers.together("local_device"):
        return placing.own_backend(peers, None).name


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
