"""A model of A @ A on many ranks: smm's partition of rows, beside Cannon's algorithm.

Nothing is timed and MPI is not used. The bytes and the work are counted on a generated pattern.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from smm._bench.patterns import GENERATED, BlockPattern, generate_pattern
from smm._devices.registry import named_device
from smm._distributed.exchange import LABEL
from smm._distributed.partition import partition_of
from smm._distributed.product import REQUEST
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern

ITEMSIZE = 8


class Load(NamedTuple):
    """For each rank, in one product."""

    received_bytes: NDArray[Any]
    flops: NDArray[Any]


class Model:
    def __init__(self, pattern: BlockPattern) -> None:
        cpu = named_device("cpu")
        axis, self._rows, self._columns = (
            Axis(cpu, pattern.sizes),
            pattern.block_rows,
            pattern.indices,
        )
        self._pattern = Pattern.from_host(cpu, axis, axis, self._rows, self._columns)
        self._sizes, self._row_flops = pattern.sizes.astype(np.int64), pattern.row_flops("float64")
        elements = self._sizes[self._rows] * self._sizes[self._columns]
        self._block_bytes = ITEMSIZE * elements + LABEL.itemsize

    def by_rows(self, ranks: int) -> Load:
        """A rank gets the rows of others that it touches, and a request for each that they need."""
        owners = partition_of(self._pattern, ranks).owners
        takers, rows = self._summed(owners[self._rows], self._columns, 1).nonzero()
        takers, rows = (each[takers != owners[rows]] for each in (takers, rows))
        row_bytes = np.bincount(self._rows, self._block_bytes, len(owners))
        requests = np.bincount(owners[rows], minlength=ranks)
        received = np.bincount(takers, row_bytes[rows], ranks) + REQUEST.itemsize * requests
        return Load(received, np.bincount(owners, self._row_flops, ranks))

    def by_cannon(self, ranks: int) -> Load:
        """Rows and columns are dealt at random to a grid of ranks, as nearly square as can be.

        A rank gets the rest of its grid row of A and of its grid column of B. The first alignment
        is left out, in Cannon's favour.
        """
        height = max(each for each in range(1, math.isqrt(ranks) + 1) if ranks % each == 0)
        rng, count, width = np.random.default_rng(0), len(self._sizes), ranks // height
        grid_rows = (rng.permutation(count) % height)[self._rows]
        grid_columns = (rng.permutation(count) % width)[self._columns]
        held = np.bincount(grid_rows * width + grid_columns, self._block_bytes, ranks)
        held = held.reshape(height, width)
        received = held.sum(axis=1, keepdims=True) + held.sum(axis=0) - 2 * held
        tall = self._summed(grid_rows, self._columns, self._sizes[self._rows])
        wide = self._summed(grid_columns, self._rows, self._sizes[self._columns])
        flops = (2 * tall.multiply(self._sizes) @ wide.T).toarray()
        return Load(received.ravel(), np.pad(flops.ravel(), (0, ranks - flops.size)))

    def _summed(self, ranks: NDArray[Any], lines: NDArray[Any], weights: Any) -> Any:
        """Return the sums of the blocks' weights, for each rank and row or column."""
        shape = int(ranks.max()) + 1, len(self._sizes)
        return sparse.csr_array((np.broadcast_to(weights, len(ranks)), (ranks, lines)), shape)


def table(model: Model, rows: int, counts: list[int]) -> Iterator[str]:
    yield (
        "| ranks | rows each | GFLOP each | balance | MB, mean | MB, most "
        "| Cannon: balance | MB, mean | MB, most |"
    )
    yield "|--:" * 9 + "|"
    for ranks in counts:
        loads = model.by_rows(ranks), model.by_cannon(ranks)
        cells = [f"{ranks:,}", f"{rows / ranks:,.0f}", f"{loads[0].flops.mean() / 1e9:,.1f}"]
        for received, flops in loads:
            cells.append(f"{flops.max() / flops.mean():.2f}")
            cells += [f"{each / 1e6:,.0f}" for each in (received.mean(), received.max())]
        yield f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("kind", default="solid", type=click.Choice(list(GENERATED)))
@click.option("--rows", default=64_000, show_default=True, type=click.IntRange(1, 1_000_000))
@click.option(
    "--ranks",
    multiple=True,
    default=[2**power for power in range(3, 11)],
    type=click.IntRange(1, 2**16),
    help="May be repeated.  [default: 8, 16, ... 1024]",
)
def main(kind: str, rows: int, ranks: list[int]) -> None:
    pattern = generate_pattern(kind, rows, GENERATED[kind], seed=0)
    click.echo(f"A model of {kind}: {rows:,} rows, {len(pattern.indices):,} blocks, float64\n")
    for line in table(Model(pattern), rows, ranks):
        click.echo(line)


if __name__ == "__main__":
    main()
