"""What the queues of one GPU share: the order of block matrices' work, and what launches need."""

import ctypes
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Any

from cuda.bindings import driver as cu

from smm._devices.cuda.context import Context
from smm._devices.cuda.driver import call, failure, has_happened, new_event, new_stream

_RELEASE_SECONDS = 0.001  # Asking the driver at each of many quick calls would slow them.
_PER_THREAD_STREAM = 2
# A graph's destructor runs on a thread of the driver, where Python could deadlock. This function
# of the C library writes a number that is not zero to the address that it is given.
_SET_FLAG = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p).value

_Batch = tuple[Any, list[object]]
"""An event, and what must live until it has happened."""


class Chain:
    """Puts all work on block matrices into one order, whichever streams it is on.

    So no matrix needs an event, and dropped memory can serve the next call at once.
    Its methods need the lock of `Streams`.
    """

    def __init__(self) -> None:
        self._event = new_event()
        self._open: int | None = None
        """The stream that has the latest work, unless the event has been recorded after that."""

    def extend(self, stream: int) -> None:
        """Call this before adding work to a stream, and `added` after."""
        if stream != self._open:
            call(cu.cuStreamWaitEvent, stream, self.end(), 0)
            self._open = stream

    def added(self, stream: int) -> None:
        if stream == _PER_THREAD_STREAM:  # In any other thread, this handle is another stream.
            self.leave(stream)

    def leave(self, stream: int) -> None:
        """Forget a stream, which its user may then destroy."""
        if stream == self._open:
            self._open = None
            call(cu.cuEventRecord, self._event, stream)

    def end(self) -> Any:
        """Return an event that follows all work so far."""
        if self._open is not None:
            self.leave(self._open)
        return self._event


class Streams:
    """Its methods need the lock, but for `release_finished`."""

    def __init__(self, context: Context) -> None:
        self.context, self.lock = context, threading.Lock()
        self.uploads, self.chain = new_stream(), Chain()
        self.next_release = math.inf
        self._open: dict[Hashable, _Batch] = {}
        """For each stream, the calls since the last release."""
        self._closed: defaultdict[Hashable, deque[_Batch]] = defaultdict(deque)
        self._in_graphs: list[tuple[ctypes.c_long, object]] = []
        self._spare_events: list[Any] = []
        self._link = new_event()

    def order_after(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for what the stream `earlier` holds now."""
        # A wait takes the event as it is at that moment, so one event serves every link.
        link = self._link
        if status := cu.cuEventRecord(link, earlier)[0] or cu.cuStreamWaitEvent(later, link, 0)[0]:
            raise failure(cu.cuStreamWaitEvent, status)

    def hold(self, stream: int, identity: Hashable, owners: object) -> Any:
        """Keep objects alive until a stream has done what it has now; return the event for that."""
        if not (batch := self._open.get(identity)):
            event = self._spare_events.pop() if self._spare_events else new_event()
            batch = self._open[identity] = event, []
            self.next_release = min(self.next_release, time.monotonic() + _RELEASE_SECONDS)
        event, held = batch
        held.append(owners)
        if status := cu.cuEventRecord(event, stream)[0]:
            raise failure(cu.cuEventRecord, status)
        return event

    def hold_in_graph(self, stream: int, owners: object) -> None:
        """Keep objects alive as long as the graph that a stream is captured into, or its copies."""
        self._in_graphs.append((is_gone := ctypes.c_long(), owners))
        try:
            status, _, _, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
        except RuntimeError:  # cuda-bindings 13 on a driver before 12.3. They are held for good.
            return
        if status or not int(graph):
            self._in_graphs.pop()  # The capture has failed, so it gives no graph.
            return
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        held = call(cu.cuUserObjectCreate, ctypes.addressof(is_gone), _SET_FLAG, 1, flags)
        moved = cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        call(cu.cuGraphRetainUserObject, graph, held, 1, moved)
        self.next_release = 0

    def release_finished(self) -> None:
        """Let go of what finished launches and destroyed graphs needed."""
        with self.context.current(), self.lock:
            released: list[object] = [self._in_graphs]  # Their destructors need the lock.
            self._in_graphs = [each for each in self._in_graphs if not each[0].value]
            for identity, batch in self._open.items():
                self._closed[identity].append(batch)
            self._open.clear()
            for identity, batches in list(self._closed.items()):
                while batches and has_happened(batches[0][0]):
                    event, owners = batches.popleft()
                    self._spare_events.append(event)
                    released.append(owners)
                if not batches:
                    del self._closed[identity]
            is_holding = self._closed or self._in_graphs
            self.next_release = time.monotonic() + _RELEASE_SECONDS if is_holding else math.inf
