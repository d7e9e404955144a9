"""The turns in which a blockwise product takes its rows: by class of size, and then by locality."""

from collections import deque
from weakref import WeakKeyDictionary

import numpy as np

from smm._devices.device import Device
from smm._sparse.axis import Axis
from smm._sparse.ordering import Order

_KEPT_TURNS = 4

_latest: WeakKeyDictionary[Axis, deque["Turns"]] = WeakKeyDictionary()


class Turns:
    """The CPU has one kernel for all classes, and so does not keep them apart."""

    def __init__(self, device: Device, axis: Axis, locality: Order | None) -> None:
        self.locality, self.classes = locality, axis.classes
        self.tallest = [max(x for x in axis.distinct if x <= each.most) for each in self.classes]
        order, edges = locality, np.array([0, len(axis)])
        if len(self.classes) > 1 and not device.is_host:
            order = np.arange(len(axis), dtype=np.int32) if order is None else order
            kinds = np.searchsorted(self.tallest, axis.host_sizes[order]).astype(np.uint8)
            order = order[np.argsort(kinds, kind="stable")]
            edges = np.append(0, np.bincount(kinds).cumsum())
        self.order = None if order is None else device.upload(order)
        """The row of each turn, unless that has the same number."""
        self.edges = device.upload(edges.astype(np.int32))
        """The first turn of each class, and the end of the last."""


def turns_of(device: Device, axis: Axis, locality: Order | None) -> Turns:
    for turns in list(_latest.get(axis, ())):
        if turns.locality is locality:
            return turns
    turns = Turns(device, axis, locality)
    _latest.setdefault(axis, deque(maxlen=_KEPT_TURNS)).append(turns)
    return turns
