"""Sending blocks to other ranks. Every operation that moves data does so along a `Route`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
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
from smm._sparse.gathering import gathered
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values

LABEL = np.dtype([("row", np.int32), ("column", np.int32)])
"""What goes ahead of each block."""
_LABEL_WITH_NORM = np.dtype([*LABEL.descr, ("norm", np.float64)])


def by_rank(ranks: NDArray[Any], size: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the order that sorts items by the rank they go to, and how many each rank gets."""
    return np.argsort(ranks, kind="stable"), np.bincount(ranks, minlength=size)


def all_to_first(ranks: Communicator, count: int) -> NDArray[np.int64]:
    """Return how many items each rank gets, if rank 0 gets all."""
    return np.pad(np.array([count], np.int64), (0, ranks.size - 1))


def labels_of(pattern: Pattern, blocks: Any, dtype: np.dtype[Any] = LABEL) -> NDArray[Any]:
    rows = pattern.host_block_rows[blocks]
    labels = np.empty(len(rows), dtype)
    labels["row"], labels["column"] = rows, pattern.host_indices[blocks]
    return labels


def pattern_of(
    labels: NDArray[Any], counts: NDArray[Any], like: Pattern, device: Device, repeats: bool
) -> tuple[Pattern, NDArray[Any]]:
    """Return the pattern of the blocks that the ranks have named, and the order that sorts them.

    With `repeats`, it has a block once for each rank that names it.
    """
    keys = labels["row"].astype(np.int64) * len(like.columns) + labels["column"]
    order = np.argsort(keys, kind="stable")
    if not repeats and len(repeated := np.flatnonzero(np.diff(keys[order]) == 0)):
        twice = order[repeated[0] :][:2]
        first, second = np.searchsorted(np.cumsum(counts), twice, "right")
        raise SmmValueError(
            f"ranks {first} and {second} both have the block {labels[twice[0]].item()[:2]}; "
            "pass each block on one rank only, or add them up by from_local(part, add=True)"
        )
    rows, columns = (
        axis if device is like.device else Axis(device, axis.host_sizes)
        for axis in (like.rows, like.columns)
    )
    blocks = labels["row"][order], labels["column"][order]
    return Pattern.from_host(device, rows, columns, *blocks), order


def pattern_on(ranks: Communicator, part: Pattern, owners: NDArray[Any], device: Device) -> Pattern:
    """Return the blocks that any rank has in this rank's rows. No values travel."""
    blocks, counts = by_rank(owners[part.host_block_rows], ranks.size)
    labels, counts = ranks.swap(labels_of(part, blocks), counts)
    both = pattern_of(labels, counts, part, device, repeats=True)[0]
    rows, columns = both.host_block_rows, both.host_indices
    is_new = (np.diff(rows, prepend=-1) | np.diff(columns, prepend=-1)) != 0
    if is_new.all():
        return both
    return Pattern.from_host(device, both.rows, both.columns, rows[is_new], columns[is_new])


def to_owners(
    ranks: Communicator, values: Values, owners: NDArray[Any], device: Device | None = None, *,
    adds: bool = False,
) -> Values:  # fmt: skip
    """Send each block to the owner of its row, and return this rank's rows.

    With `adds`, a block that several ranks have is summed in their order.
    """
    if ranks.size == 1 and device in (None, values.pattern.device):
        return values
    blocks, counts = by_rank(owners[values.pattern.host_block_rows], ranks.size)
    came = sent(ranks, values, blocks, counts, device, repeats=adds)
    if not adds:
        return came
    own = came.pattern
    terms = own.host_block_rows, own.host_indices, came.data, own.offsets
    with own.device.matrix_queue() as queue:
        return gathered(queue, own.rows, own.columns, *terms)


def sent(
    ranks: Communicator, values: Values, blocks: NDArray[Any], counts: NDArray[np.int64],
    device: Device | None = None, *, repeats: bool = False,
) -> Values:  # fmt: skip
    """Send blocks along a `Route` that serves once, and return those that came."""
    route = Route(ranks, values.pattern, blocks, counts, device, repeats=repeats)
    with values.pattern.device.matrix_queue() as queue:
        return route.start(queue, values).wait()


class PendingTransfer(NamedTuple):
    """Blocks on their way. Every rank must `wait`, even if it fails meanwhile."""

    values: Values
    """Their pattern and norms are ready, but not their data."""
    messages: ExitStack

    def wait(self) -> Values:
        self.messages.close()
        return self.values


class Route:
    """The way of some blocks, so many to each rank in turn, and of those that come to this rank.

    They land on `target`, by default the pattern's device. Their `norms` may go ahead of them.
    """

    def __init__(
        self, ranks: Communicator, pattern: Pattern, blocks: NDArray[Any],
        counts: NDArray[np.int64], target: Device | None = None, *,
        norms: NDArray[np.float64] | None = None, repeats: bool = False,
    ) -> None:  # fmt: skip
        target = target or pattern.device
        labels = labels_of(pattern, blocks, LABEL if norms is None else _LABEL_WITH_NORM)
        if norms is not None:
            labels["norm"] = norms[blocks]
        labels, arriving = ranks.swap(labels, counts)
        self.pattern, order = pattern_of(labels, arriving, pattern, target, repeats)
        """Of the blocks that come."""
        self._norms = None if norms is None else target.upload(labels["norm"][order])
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        self._ranks, keeper = ranks, ranks.rank if target is pattern.device else None
        self._going, self._kept = _divided(pattern, blocks, counts, keeper)
        self._coming, self._kept_places = _divided(self.pattern, places, arriving, keeper)

    def start(self, queue: Queue, values: Values) -> PendingTransfer:
        """Start to send the blocks of any values with the pattern, and to receive."""
        target = self.pattern.device
        with target.matrix_queue() as landing:
            data = landing.empty(self.pattern.elements, values.dtype)
        going, coming = self._going(values.data), self._coming(data)
        with ExitStack() as pending:
            pending.push(_send(self._ranks, queue, going, target, coming))
            copy_spans(queue, data, self._kept_places, values.data, self._kept)
            return PendingTransfer(Values(self.pattern, data, self._norms), pending.pop_all())


def _divided(
    pattern: Pattern, blocks: NDArray[Any], counts: NDArray[Any], keeper: int | None
) -> tuple[Callable[[Array], Payload], Spans]:
    """Return the elements of the blocks that travel, and of those that stay on their device."""
    counts, own = counts.copy(), slice(0)
    if keeper is not None:
        own, counts[keeper] = slice(*starts_of(counts)[keeper : keeper + 2]), 0
    offsets, others = pattern.host_offsets, np.delete(blocks, own)
    places = starts_of(np.diff(offsets)[others])
    # Consecutive rows are adjacent at both ends, unless some of their blocks stay behind.
    breaks = places[1:-1][np.diff(pattern.host_block_rows[others]) > 1]
    spans, elements = Spans.of_blocks(offsets, others), np.diff(places[starts_of(counts)])
    payload = partial(Payload, spans=spans, counts=elements, breaks=breaks)
    return payload, Spans.of_blocks(offsets, blocks[own])


def _send(
    ranks: Communicator, queue: Queue, going: Payload, target: Device, coming: Payload
) -> ExitStack:
    """The host's blocks travel from and to their places. A GPU packs its own first."""
    source, leaving, received, dtype = queue.device, going, coming, going.array.dtype
    if not source.is_host:
        whole = Spans.whole(going.spans.length)
        packed = (source.empty_for_mpi if reaches(source) else queue.empty)(whole.length, dtype)
        copy_spans(queue, packed, whole, *going[:2])
        packed = packed if reaches(source) else look_at(queue.download(packed))
        leaving = going._replace(array=packed, spans=whole)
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
    pending.push(ranks.transfer(leaving, received, *direct[-1:], overlap=True))
    return pending


def _host_empty(length: int, dtype: DTypeLike) -> Array:
    return look_at(np.empty(length, dtype))
