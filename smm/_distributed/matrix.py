"""The public distributed matrix: a local matrix of the whole shape, and a partition."""

import math
import os
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from smm._core.arrays import read_only
from smm._core.checks import check_switch
from smm._core.errors import SmmTypeError
from smm._devices.registry import named_device
from smm._distributed import files, functions, placing, plans
from smm._distributed.calls import Collective, are_same_everywhere, check_same_everywhere
from smm._distributed.communicator import Communicator, communicator_of
from smm._distributed.dense import multiply_dense_on
from smm._distributed.exchange import sent, to_owners
from smm._distributed.partition import Partition, share_evenly
from smm._matrix import assembly, conversions
from smm._matrix.block_array import operation
from smm._matrix.dense import LEFT, times_dense, times_vector
from smm._matrix.matrix import BlockMatrix, hull
from smm._matrix.operators import Matrix
from smm._matrix.placement import host_array
from smm._matrix.scaling import scaled
from smm._sparse.axis import Axis, checked_sizes
from smm._sparse.values import Values


class DistributedMatrix(Collective, Matrix):
    """A `BlockMatrix` of which each rank holds some block rows, on its own device.

    Build it with `scatter`, `from_local`, `identity` or `load`. Every rank must make the same calls
    in the same order. An error on one rank is raised on all of them, and changes nothing.
    Whatever lists the stored blocks, as `data` and `blocks` do, has those of this rank.
    """

    __module__ = "smm.distributed"
    _kind, _noun = "DistributedMatrix", "matrix"
    _forms: ClassVar = {
        "matmul": functions.matmul,
        "plan_matmul": plans.plan_on_ranks,
        "add": functions.add,
        "vdot": functions.vdot,
        "allclose": functions.allclose,
    }

    def __init__(self, values: Values, ranks: Communicator, partition: Partition) -> None:
        if not isinstance(values, Values):
            raise SmmTypeError("build a DistributedMatrix with scatter, from_local or identity")
        counts, dtypes = zip(*ranks.collect((len(values.pattern), values.dtype.char)), strict=True)
        if len(set(dtypes)) > 1:
            placing.check_parts(ranks, values)
        self._values, self._partition, self._nblocks = values, partition, int(sum(counts))
        super().__init__(ranks)

    @classmethod
    def scatter(
        cls,
        matrix: BlockMatrix | None,
        comm: Any = None,
        *,
        owners: ArrayLike | None = None,
        device: str | None = None,
    ) -> Self:
        """Spread rank 0's matrix. The other ranks' is not looked at.

        Args:
            comm: An mpi4py communicator; by default `MPI.COMM_WORLD`.
            owners: Each block row's rank; the other ranks may leave it out. By default the rows are
                shared by locality and by work.
            device: By default the CPU for a matrix on the CPU, and else each rank's own GPU.
        """
        ranks = communicator_of(comm)

        def outline() -> tuple[Any, ...]:
            whole = _checked("matrix", matrix)
            given = placing.checked_owners(owners, len(whole.row_sizes), ranks.size)
            return (whole.row_sizes, whole.col_sizes, whole.dtype), whole.device, given

        with ranks.together("scatter"):
            form, origin, given = ranks.from_first(outline)
            home = placing.own_device(ranks, device, origin)
            if ranks.rank:
                values = placing.without_blocks(home, *form)
            else:
                values = _checked("matrix", matrix)._values
            given = given if owners is None else owners
            partition = placing.partition_of_parts(ranks, values.pattern, given)
            return cls(to_owners(ranks, values, partition.owners, home), ranks, partition)

    @classmethod
    def from_local(
        cls,
        part: BlockMatrix,
        comm: Any = None,
        *,
        owners: ArrayLike | None = None,
        add: bool = False,
        device: str | None = None,
    ) -> Self:
        """Join the ranks' parts, each of which has the whole matrix's sizes.

        Args:
            owners: Each block row's rank. By default they are chosen as `scatter` does, for which
                rank 0 gets the whole pattern, but no values.
            add: Add up a block that several parts have, which is otherwise an error.
        """
        ranks = communicator_of(comm)
        with ranks.together("from_local"):
            values, adds = _checked("part", part)._values, check_switch("add", add)
            home = placing.own_device(ranks, device, part.device)
            placing.check_parts(ranks, values, add=adds)
            partition = placing.partition_of_parts(ranks, values.pattern, owners)
            values = to_owners(ranks, values, partition.owners, home, adds=adds)
            return cls(values, ranks, partition)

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
            placing.check_parts(ranks, values)
            return cls(values, ranks, Partition(owners, 0))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        comm: Any = None,
        *,
        owners: ArrayLike | None = None,
        device: str | None = None,
    ) -> Self:
        """Read a file that either kind of matrix has saved. Only rank 0 opens it."""
        ranks = communicator_of(comm)
        with ranks.together("load"):
            values, partition = files.load(ranks, path, owners, placing.own_device(ranks, device))
            return cls(values, ranks, partition)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file of a `BlockMatrix`, whole or not at all. Only rank 0 opens it."""
        with self._ranks.together(f"save({self._name})"):
            files.save(self._ranks, self._values, path)

    def gather(self, *, device: str | None = None) -> BlockMatrix | None:
        """Return the whole matrix on rank 0, by default on its device; elsewhere, None."""
        with self._ranks.together(f"gather({self._name})"):
            home = None if device is None or self._ranks.rank else named_device(device)
            whole = to_owners(self._ranks, self._values, np.zeros_like(self.owners), home)
        return None if self._ranks.rank else BlockMatrix(whole)

    def to(self, device: str) -> Self:
        """Return this matrix with each rank's rows on the device that the rank names."""
        with self._ranks.together(f"to({self._name})"):
            return self._with(self.local.to(placing.own_device(self._ranks, device).name)._values)

    @property
    def local(self) -> BlockMatrix:
        """This rank's block rows, in a matrix of the whole shape whose other rows are empty."""
        return BlockMatrix(self._values)

    @property
    def owners(self) -> NDArray[np.int32]:
        """The rank that holds each block row; read-only."""
        return read_only(self._partition.owners)

    @property
    def comm(self) -> Any:
        """The communicator that it was built on."""
        return self._ranks.users_comm

    @property
    def nblocks(self) -> int:
        """The number of stored blocks on all ranks."""
        return self._nblocks

    @operation
    def with_blocks(
        self, rows: ArrayLike, cols: ArrayLike, blocks: Any, *, add: bool = False
    ) -> Self:
        """Return the matrix with some blocks replaced or added to, in any rank's rows.

        Either all ranks pass the same blocks, which count once, or no two name the same place.
        """
        ranks, adds = self._ranks, check_switch("add", add)
        changes = assembly.changes_to(self._values, rows, cols, blocks)
        if are_same_everywhere(ranks, *conversions.to_blocks(changes)[2:]) and ranks.rank:
            changes = assembly.changes_to(self._values, [], [], [])
        changes = to_owners(ranks, changes, self.owners)
        return self._with(assembly.changed(self._values, changes, adds=adds))

    @operation
    def submatrix(self, block_rows: ArrayLike | slice, block_cols: ArrayLike | slice) -> Self:
        """Return some block rows and block columns. Each row stays on its rank."""
        pattern = self._values.pattern
        rows = assembly.chosen("block_rows", block_rows, pattern.rows, "block rows")
        columns = assembly.chosen("block_cols", block_cols, pattern.columns, "block columns")
        check_same_everywhere(self._ranks, block_rows=rows, block_cols=columns)
        return self._in_rows(self.local.submatrix(rows, columns)._values, rows)

    @operation
    def reblock(self, row_sizes: ArrayLike, col_sizes: ArrayLike | None = None) -> Self:
        """Return the same elements in other blocks. A row lies where its first elements did."""
        values = self.local.reblock(row_sizes, col_sizes)._values
        placing.check_parts(self._ranks, values)
        tops, new_tops = (each.pattern.rows.host_starts for each in (self._values, values))
        rows = np.searchsorted(tops, new_tops[:-1], "right") - 1
        if not np.isin(tops, new_tops).all():  # Several ranks may have parts of a new block.
            values = to_owners(self._ranks, values, self.owners[rows], adds=True)
        return self._in_rows(values, rows)

    @operation
    def scale(self, rows: Any = None, cols: Any = None) -> Self:
        """Return diag(rows) @ A @ diag(cols). Every rank passes the whole vectors."""
        values = scaled(self._values, rows, cols)
        factors = {
            name: host_array(name, given, takes_integers=True)
            for name, given in (("rows", rows), ("cols", cols))
            if given is not None
        }
        check_same_everywhere(self._ranks, **factors)
        return self._with(values)

    @operation
    def identity_like(self) -> Self:
        """Return the identity with this matrix's block sizes and dtype, in the same place."""
        held = np.flatnonzero(self.owners == self._ranks.rank)
        return self._with(self.local._unit_rows(held)._values)

    @operation
    def block(self, i: int, j: int) -> NDArray[Any]:
        """Return a copy of the block in block row i and block column j, on every rank."""
        own, owner = self.local.block(i, j), self.owners[i]
        block: NDArray[Any] = self._ranks.collect(own if owner == self._ranks.rank else None)[owner]
        return block

    @operation
    def diagonal(self) -> NDArray[Any]:
        """Return the elements of the whole main diagonal in NumPy, on every rank."""
        return self._ranks.total(self.local.diagonal())

    @operation
    def to_dense(self) -> NDArray[Any]:
        """Return the whole matrix as a NumPy array, on every rank."""
        return self._whole().to_dense()

    @operation
    def to_scipy(self) -> Any:
        """Return the whole matrix as a BSR or CSR array, on every rank."""
        return self._whole().to_scipy()

    @operation
    def trace(self) -> Any:
        """Return the sum of the diagonal: a float, or a complex for a complex matrix."""
        return sum(self._ranks.collect(self.local.trace()))

    @operation
    def norm(self) -> float:
        """Return the Frobenius norm."""
        return _length_of(self._ranks.collect(self.local.norm()))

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
        if isinstance(other, Matrix):
            return functions.matmul(self, other)
        return times_dense(self._values, other, multiply=self._multiply_dense)

    @operation
    def __rmatmul__(self, other: Any) -> Any:
        return times_dense(self._values, other, LEFT, multiply=self._multiply_dense)

    @operation
    def matvec(self, x: Any) -> Any:
        """Return A @ x on every rank, for a dense x that is the same on each."""
        return times_vector(self._values, x, "N", multiply=self._multiply_dense)

    @operation
    def rmatvec(self, x: Any) -> Any:
        """Return A.H @ x likewise. No blocks travel."""
        return times_vector(self._values, x, "C", multiply=self._multiply_dense)

    def __repr__(self) -> str:
        count = self._ranks.size
        return self._shown(f"{count} rank{'s' * (count > 1)}, here {self.device}")

    def __reduce__(self) -> Any:
        raise SmmTypeError("a DistributedMatrix cannot be pickled; use save, gather() or local")

    def _with(self, values: Values) -> Self:
        return type(self)(values, self._ranks, self._partition)

    def _in_rows(self, values: Values, rows: NDArray[Any]) -> Self:
        """Return a matrix of other sizes, whose rows lie where some rows of this one do."""
        ranks, is_given = self._ranks, self._partition.is_given
        partition = placing.staying(ranks, values.pattern, self.owners[rows], is_given=is_given)
        return type(self)(values, ranks, partition)

    def _whole(self) -> BlockMatrix:
        size, own = self._ranks.size, len(self._values.pattern)
        blocks, counts = np.tile(np.arange(own), size), np.full(size, own)
        return BlockMatrix(sent(self._ranks, self._values, blocks, counts))

    def _multiply_dense(self, *arguments: Any) -> None:
        multiply_dense_on(self._ranks, *arguments)

    @operation
    def _transpose(self, *, conjugates: bool) -> Self:
        ranks, partition = self._ranks, self._partition
        values = self.local._transpose(conjugates=conjugates)._values
        if not values.pattern.rows.matches(values.pattern.columns):
            partition = placing.partition_of_columns(ranks, values.pattern, partition.links // 2)
        return type(self)(to_owners(ranks, values, partition.owners), ranks, partition)

    def _beside(self, other: Self) -> tuple[Self, Self]:
        """Return this matrix and another of equal row sizes, with each row in the same place."""
        partition = self._partition.or_better(other._partition)
        return self._placed(partition), other._placed(partition)

    def _placed(self, partition: Partition) -> Self:
        """Return this matrix with its rows moved."""
        if partition is self._partition:
            return self
        return type(self)(self._values_in(partition), self._ranks, partition)

    def _values_in(self, partition: Partition) -> Values:
        """Return the blocks that this rank would hold in another partition."""
        if partition.matches(self._partition):
            return self._values
        return to_owners(self._ranks, self._values, partition.owners)


def _checked(name: str, matrix: Any) -> BlockMatrix:
    if not isinstance(matrix, BlockMatrix):
        raise SmmTypeError(f"{name} has type {type(matrix).__name__}; pass a BlockMatrix")
    return matrix


def _length_of(norms: ArrayLike) -> float:
    """Return the root of the sum of squares, which may themselves overflow or vanish."""
    largest = float(np.max(norms, initial=0))
    if not 0 < largest < math.inf:
        return largest
    return largest * float(np.linalg.norm(np.divide(norms, largest)))
