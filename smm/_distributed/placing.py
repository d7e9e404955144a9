"""A new distributed matrix's place: each rank's device, and each row's rank."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.checks import check_range
from smm._core.errors import SmmValueError
from smm._devices.device import Device
from smm._devices.registry import device_in_turn, device_setting, named_device
from smm._distributed.communicator import Communicator
from smm._distributed.exchange import labels_of, pattern_of
from smm._distributed.partition import Partition, count_links, partition_of, share_evenly
from smm._sparse.axis import flat_integers
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values


def own_device(ranks: Communicator, device: Any, origin: str | None = None) -> Device:
    """Return a rank's device. A GPU without a number goes by the rank within the node.

    `origin` is the device that the data comes from, whose kind is kept if `device` is None.
    """
    if device is None and origin:
        kind, setting = origin.partition(":")[0], device_setting()
        device = setting if setting.startswith(f"{kind}:") else kind
    return device_in_turn(device, ranks.node_rank)


def check_same_everywhere(
    ranks: Communicator, values: Values, owners: NDArray[Any] | None = None
) -> None:
    """Refuse parts that do not belong to one matrix."""
    own = {
        "dtype": values.dtype.name,
        "row_sizes": _digest(values.pattern.rows.host_sizes),
        "col_sizes": _digest(values.pattern.columns.host_sizes),
        "owners": None if owners is None else _digest(owners),
    }
    everyone = ranks.collect(own)
    for rank, theirs in enumerate(everyone):
        for name, first in everyone[0].items():
            if theirs[name] != first:
                raise SmmValueError(
                    f"rank 0 has {name} {first}, but rank {rank} has {theirs[name]}; pass the "
                    f"same {name} on every rank"
                )


def checked_owners(owners: Any, rows: int, ranks: int) -> NDArray[np.int32]:
    found = flat_integers("owners", owners)
    if len(found) != rows:
        raise SmmValueError(f"owners has {len(found)} values; pass a rank for each of {rows} rows")
    check_range("owners[{}]", found, 0, ranks - 1, f"there are {ranks} ranks")
    return found.astype(np.int32)


def partition_of_parts(
    ranks: Communicator, part: Pattern, owners: NDArray[np.int32] | None
) -> Partition:
    """Return the user's partition, or else the one that rank 0 finds from all the patterns."""
    if owners is not None:
        return Partition(owners, sum(ranks.collect(count_links(part))))
    counts = np.zeros(ranks.size, np.int64)
    counts[0] = len(part)
    labels = ranks.swap(labels_of(part, slice(None)), counts)
    return ranks.from_first(
        lambda: partition_of(pattern_of(*labels, part, named_device("cpu"))[0], ranks.size)
    )


def partition_of_columns(ranks: Communicator, transposed: Pattern, links: int) -> Partition:
    """Give every rank as many columns of a matrix, where it can those that it has most of."""
    claims = np.diff(transposed.host_indptr) * ranks.size + ranks.rank
    order = np.argsort(ranks.largest(claims) % ranks.size, kind="stable")
    return Partition(share_evenly(order, transposed.rows.host_sizes, ranks.size), links)


def _digest(array: NDArray[Any]) -> str:
    shown = np.array2string(array, threshold=8, separator=", ")
    return f"{shown} (checksum {hashlib.sha256(array.tobytes()).hexdigest()[:16]})"
