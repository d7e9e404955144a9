"""Sending blocks to other ranks. Every operation that moves data does so through `exchange`."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import starts_of
from smm._core.libraries import look_at
from smm._devices.device import Device, Queue
from smm._distributed.communicator import Communicator
from smm._distributed.library import reaches
from smm._distributed.payloads import Payload
from smm._distributed.spans import Spans, copy_spans
from smm._sparse.axis import Axis
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

LABEL = np.dtype([("row", np.int32), ("column", np.int32)])
"""What goes ahead of each block."""
_LABEL_WITH_NORM = np.dtype([*LABEL.descr, ("norm", np.float64)])


def by_rank(ranks: NDArray[Any], size: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the order that sorts items by the rank they go to, and how many each rank gets."""
    return np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=size)


def labels_of(pattern: Pattern, blocks: Any, dtype: np.dtype[Any] = LABEL) -> NDArray[Any]:
    rows = pattern.host_block_rows[blocks]
    labels = np.empty(len(rows), dtype)
    labels["row"], labels["column"] = rows, pattern.host_indices[blocks]
    return labels


def pattern_of(
    labels: NDArray[Any], counts: NDArray[Any], like: Pattern, device: Device
) -> tuple[Pattern, NDArray[Any]]:
    """Return the pattern of the blocks that the ranks have named, and the order that sorts them."""
    keys = labels["row"].astype(np.int64) * len(like.columns) + labels["column"]
    order = np.argsort(keys, kind="stable")
    if len(repeated := np.flatnonzero(np.diff(keys[order]) == 0)):
        twice = order[repeated[0] :][:2]
        first, second = np.searchsorted(np.cumsum(counts), twice, "right")
        raise SmmValueError(
            f"ranks {first} and {second} both have the block {labels[twice[0]].item()[:2]}; "
            "pass each block on one rank only"
        )
    rows, columns = (
        axis if device is like.device else Axis(device, axis.host_sizes)
        for axis in (like.rows, like.columns)
    )
    blocks = labels["row"][order], labels["column"][order]
    return Pattern.from_host(device, rows, columns, *blocks), order


def to_owners(
    ranks: Communicator, values: Values, owners: NDArray[Any], device: Device | None = None
) -> Values:
    """Send each block to the owner of its row, and return this rank's rows."""
    if ranks.size == 1 and device in (None, values.pattern.device):
        return values
    blocks, counts = by_rank(owners[values.pattern.host_block_rows], ranks.size)
    with values.pattern.device.matrix_queue() as queue:
        return exchange(ranks, queue, values, blocks, counts, target=device).wait()


class PendingTransfer(NamedTuple):
    """Blocks on their way. Every rank must `wait`, even if it fails meanwhile."""

    values: Values
    """Their pattern and norms are ready, but not their data."""
    messages: ExitStack

    def wait(self) -> Values:
        self.messages.close()
        return self.values


def exchange(
    ranks: Communicator,
    queue: Queue,
    values: Values,
    blocks: NDArray[Any],
    counts: NDArray[np.int64],
    *,
    target: Device | None = None,
    with_norms: bool = False,
) -> PendingTransfer:
    """Start to send so many of these blocks to each rank in turn, and to receive this rank's.

    They land on `target`, by default the queue's device.
    """
    source, target = queue.device, target or queue.device
    labels = labels_of(values.pattern, blocks, _LABEL_WITH_NORM if with_norms else LABEL)
    if with_norms:
        labels["norm"] = queue.download(values.norms(queue))[blocks]
    labels, arriving = ranks.swap(labels, counts)
    pattern, order = pattern_of(labels, arriving, values.pattern, target)
    norms = target.upload(labels["norm"][order]) if with_norms else None
    with target.matrix_queue() as landing:
        result = Values(pattern, landing.empty(pattern.elements, values.dtype), norms)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))

    keeper = ranks.rank if target is source else None
    going, kept = _payload(values, blocks, counts, keeper)
    coming, kept_places = _payload(result, places, arriving, keeper)
    with ExitStack() as pending:
        pending.push(_send(ranks, queue, going, target, coming))
        copy_spans(queue, result.data, kept_places, values.data, kept)
        return PendingTransfer(result, pending.pop_all())


def _payload(
    values: Values, blocks: NDArray[Any], counts: NDArray[Any], keeper: int | None
) -> tuple[Payload, Spans]:
    """Return the elements of the blocks that travel, and of those that stay on their device."""
    pattern, counts, own = values.pattern, counts.copy(), slice(0)
    if keeper is not None:
        own, counts[keeper] = slice(*starts_of(counts)[keeper : keeper + 2]), 0
    offsets, others = pattern.host_offsets, np.delete(blocks, own)
    places = starts_of(np.diff(offsets)[others])
    # Consecutive rows are adjacent at both ends, unless some of their blocks stay behind.
    breaks = places[1:-1][np.diff(pattern.host_block_rows[others]) > 1]
    elements = np.diff(places[starts_of(counts)])
    payload = Payload(values.data, Spans.of_blocks(offsets, others), elements, breaks)
    return payload, Spans.of_blocks(offsets, blocks[own])


def _send(
    ranks: Communicator, queue: Queue, going: Payload, target: Device, coming: Payload
) -> ExitStack:
    """The host's blocks travel from and to their places. A GPU packs its own first."""
    source, sent, received, dtype = queue.device, going, coming, going.array.dtype
    if not source.is_host:
        whole = Spans.whole(going.spans.length)
        packed = (source.empty_for_mpi if reaches(source) else queue.empty)(whole.length, dtype)
        copy_spans(queue, packed, whole, *going[:2])
        packed = packed if reaches(source) else look_at(queue.download(packed))
        sent = going._replace(array=packed, spans=whole)
    if not target.is_host:
        whole = Spans.whole(coming.spans.length)
        allocate = target.empty_for_mpi if reaches(target) else _host_empty
        received = coming._replace(array=allocate(whole.length, dtype), spans=whole)
    direct = [each for each in (source, target) if not each.is_host and reaches(each)]
    for device in direct:
        device.synchronize()  # MPI knows nothing of streams.

    def unpack() -> None:
        landed = received.array if reaches(target) else target.upload(received.array.owner)
        with target.matrix_queue() as landing:
            copy_spans(landing, *coming[:2], landed, received.spans)

    pending = ExitStack()
    if not target.is_host:
        pending.callback(unpack)
    pending.push(ranks.transfer(sent, received, *direct[-1:], overlap=True))
    return pending


def _host_empty(length: int, dtype: DTypeLike) -> Array:
    return look_at(np.empty(length, dtype))
