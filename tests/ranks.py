"""Distributed matrices with their dense twins, for the tests that every rank runs at once.

`$ON_RANKS_DEVICE` is cpu, emulated or cuda. All ranks draw the same dense matrices.
"""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from cases import assert_close
from emulator import EmulatedDevice
from matrices import FEW, blocky
from mpi4py import MPI

from smm import BlockMatrix
from smm._devices import registry
from smm.distributed import DistributedMatrix

COMM = MPI.COMM_WORLD
RANK, LAST = COMM.rank, COMM.size - 1
KIND = os.environ["ON_RANKS_DEVICE"]
DEVICE = "cpu" if KIND == "cpu" else "cuda"
RAGGED = FEW * 3
several = pytest.mark.skipif(COMM.size == 1, reason="needs several ranks")

if KIND == "emulated":
    registry._opened["cuda:0"] = EmulatedDevice()
    registry._cuda = lambda: SimpleNamespace(ordinal_of=lambda operand: 0, device_count=lambda: 1)
    registry._has_amd_driver = lambda: False


def whole(dense, rows, columns=None, device="cpu"):
    return BlockMatrix.from_dense(dense, rows, columns, device=device)


def spread(dense, rows, columns=None, comm=COMM):
    matrix = None if comm.rank else whole(dense, rows, columns)
    return DistributedMatrix.scatter(matrix, comm, device=DEVICE)


def placed(dense, sizes, owners):
    """Return a square matrix of which each rank brings and keeps its own rows."""
    part = whole(np.where(np.repeat(owners == RANK, sizes)[:, None], dense, 0), sizes)
    return DistributedMatrix.from_local(part, COMM, owners=owners, device=DEVICE)


def banded(sizes, reach, **options):
    rows = np.repeat(np.arange(len(sizes)), sizes)
    return blocky(sizes, sizes, density=1, **options) * (abs(rows[:, None] - rows) <= reach)


def in_order(count):
    return np.arange(count) * COMM.size // count


def dense_of(matrix):
    gathered = matrix.gather(device="cpu")
    assert (gathered is None) == (matrix.comm.rank > 0)
    assert gathered is None or gathered.nblocks == matrix.nblocks
    return matrix.comm.bcast(gathered and gathered.to_dense())


def assert_equals(matrix, expected, terms=1):
    assert_close(dense_of(matrix), expected, terms)
    assert (matrix.owners[np.diff(matrix.local.to_blocks()[2]) > 0] == matrix.comm.rank).all()


def last(bad, good):
    """Return the bad value on the last rank alone."""
    return bad if RANK == LAST else good
