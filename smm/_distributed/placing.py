"""A new distributed matrix's place: each rank's device, and each row's rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import check_range
from smm._core.errors import SmmValueError
from smm._devices.device import Device
from smm._devices.registry import device_in_turn, device_setting, named_device
from smm._distributed.calls import check_same_everywhere
from smm._distributed.communicator import Communicator, communicator_of
from smm._distributed.exchange import pattern_on
from smm._distributed.partition import Partition, count_links, partition_of, share_evenly
from smm._matrix import conversions
from smm._sparse.axis import flat_integers
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values


def local_device(comm: Any = None) -> str:
    """Return the device that this rank gets by default, to build its part on. All ranks call it."""
    ranks = communicator_of(comm)
    with ranks.together("local_device"):
        return own_device(ranks, None).name


def own_device(ranks: Communicator, device: Any, origin: str | None = None) -> Device:
    """Return a rank's device. A GPU without a number goes by the rank within the node.

    `origin` is the device that the data comes from, whose kind is kept if `device` is None.
    """
    if device is None and origin:
        kind, setting = origin.partition(":")[0], device_setting()
        device = setting if setting.startswith(f"{kind}:") else kind
    return device_in_turn(device, ranks.node_rank)


def check_parts(ranks: Communicator, part: Values, **options: Any) -> None:
    """Refuse parts that do not belong to one matrix, or that come with different options."""
    rows, columns = part.pattern.rows.host_sizes, part.pattern.columns.host_sizes
    check_same_everywhere(ranks, dtype=part.dtype, row_sizes=rows, col_sizes=columns, **options)


def without_blocks(device: Device, row_sizes: Any, col_sizes: Any, dtype: np.dtype[Any]) -> Values:
    """Return the part of a rank that brings nothing."""
    pattern = Pattern.empty(device, *conversions.make_axes(device, row_sizes, col_sizes))
    return Values(pattern, device.empty(0, dtype))


def checked_owners(owners: Any, rows: int, ranks: int) -> NDArray[np.int32] | None:
    if owners is None:
        return None
    found = flat_integers("owners", owners)
    if len(found) != rows:
        raise SmmValueError(f"owners has {len(found)} values; pass a rank for each of {rows} rows")
    check_range("owners[{}]", found, 0, ranks - 1, f"there are {ranks} ranks")
    return found.astype(np.int32)


def partition_of_parts(ranks: Communicator, part: Pattern, owners: Any) -> Partition:
    """Return the user's partition, or else the one that rank 0 finds from all the patterns."""
    owners = checked_owners(owners, len(part.rows), ranks.size)
    check_same_everywhere(ranks, owners=owners)
    if owners is not None:
        return staying(ranks, part, owners, is_given=True)
    if any(ranks.collect(len(part))[1:]):
        part = pattern_on(ranks, part, np.zeros(len(part.rows), np.int32), named_device("cpu"))
    return ranks.from_first(lambda: partition_of(part, ranks.size))


def staying(
    ranks: Communicator, part: Pattern, owners: NDArray[np.int32], *, is_given: bool
) -> Partition:
    """Return a partition with these owners, as if they were chosen for the ranks' parts."""
    return Partition(owners, sum(ranks.collect(count_links(part))), is_given)


def partition_of_columns(ranks: Communicator, transposed: Pattern, links: int) -> Partition:
    """Give every rank as many columns of a matrix, where it can those that it has most of."""
    claims = np.diff(transposed.host_indptr) * ranks.size + ranks.rank
    order = np.argsort(ranks.largest(claims) % ranks.size, kind="stable")
    return Partition(share_evenly(order, transposed.rows.host_sizes, ranks.size), links)
