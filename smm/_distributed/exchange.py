"""Sending blocks to other ranks. Every operation that moves data does so through `exchange`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmValueError
from smm._core.integers import starts_of
from smm._devices.device import Backend
from smm._distributed.communicator import Peers
from smm._distributed.library import reaches
from smm._distributed.payloads import Parcels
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
    labels: NDArray[Any], counts: NDArray[Any], like: Pattern, backend: Backend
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
        axis if backend is like.backend else Axis(backend, axis.sizes)
        for axis in (like.rows, like.columns)
    )
    blocks = labels["row"][order], labels["column"][order]
    return Pattern.from_host(backend, rows, columns, *blocks), order


def to_owners(
    peers: Peers, values: Values, owners: NDArray[Any], backend: Backend | None = None
) -> Values:
    """Send each block to the owner of its row, and return this rank's rows."""
    if peers.size == 1 and backend in (None, values.pattern.backend):
        return values
    blocks, counts = by_rank(owners[values.pattern.host_block_rows], peers.size)
    return exchange(peers, values, blocks, counts, backend=backend)


def exchange(
    peers: Peers,
    values: Values,
    blocks: NDArray[Any],
    counts: NDArray[np.int64],
    *,
    backend: Backend | None = None,
    with_norms: bool = False,
    meanwhile: Callable[[Values], object] | None = None,
) -> Values:
    """Send so many of these blocks to each rank in turn, and return all that come to this one.

    `meanwhile` runs while the data travels. It gets the result, whose pattern and norms are ready.
    """
    source = values.pattern.backend
    backend = backend or source
    labels = labels_of(values.pattern, blocks, _LABEL_WITH_NORM if with_norms else LABEL)
    if with_norms:
        labels["norm"] = source.download(values.norms)[blocks]
    labels, arriving = peers.swap(labels, counts)
    pattern, order = pattern_of(labels, arriving, values.pattern, backend)
    norms = backend.upload(labels["norm"][order]) if with_norms else None
    result = Values(pattern, backend.ordered((pattern.elements,), values.dtype), norms)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))

    keeper = peers.rank if backend is source else None
    going, kept = _parcels(values, blocks, counts, keeper)
    coming, kept_places = _parcels(result, places, arriving, keeper)

    def work() -> None:
        copy_spans(backend, result.data, kept_places, values.data, kept)
        if meanwhile:
            meanwhile(result)

    _transfer(peers, source, going, backend, coming, work)
    return result


def _parcels(
    values: Values, blocks: NDArray[Any], counts: NDArray[Any], keeper: int | None
) -> tuple[Parcels, Spans]:
    """Return the elements of the blocks that travel, and of those that stay on their device."""
    pattern, counts, own = values.pattern, counts.copy(), slice(0)
    if keeper is not None:
        own, counts[keeper] = slice(*starts_of(counts)[keeper : keeper + 2]), 0
    offsets, others = pattern.host_offsets, np.delete(blocks, own)
    places = starts_of(np.diff(offsets)[others])
    # Consecutive rows are adjacent at both ends, unless some of their blocks stay behind.
    breaks = places[1:-1][np.diff(pattern.host_block_rows[others]) > 1]
    elements = np.diff(places[starts_of(counts)])
    parcels = Parcels(values.data, Spans.of_blocks(offsets, others), elements, breaks)
    return parcels, Spans.of_blocks(offsets, blocks[own])


def _transfer(
    peers: Peers,
    source: Backend,
    going: Parcels,
    target: Backend,
    coming: Parcels,
    meanwhile: Callable[[], object],
) -> None:
    """The host's blocks travel from and to their places. A GPU packs its own first."""
    sent, received, dtype = going, coming, going.array.dtype
    if not source.is_host:
        whole = Spans.whole(going.spans.length)
        packed = source.ordered((whole.length,), dtype)
        copy_spans(source, packed, whole, going.array, going.spans)
        packed = packed if reaches(source) else source.download(packed)
        sent = going._replace(array=packed, spans=whole)
    if not target.is_host:
        whole = Spans.whole(coming.spans.length)
        allocate: Any = target.ordered if reaches(target) else np.empty
        received = coming._replace(array=allocate((whole.length,), dtype), spans=whole)
    direct = [each for each in (source, target) if not each.is_host and reaches(each)]
    for device in direct:
        device.synchronize()  # MPI knows nothing of streams.
    peers.transfer(sent, received, meanwhile, *direct[-1:])
    if not target.is_host:
        landed = received.array if reaches(target) else target.upload(received.array)
        copy_spans(target, coming.array, coming.spans, landed, received.spans)
