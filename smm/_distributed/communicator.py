"""The ranks of a communicator, which succeed or fail together.

Nothing is sent before a *checkpoint*, where every rank tells the others which call it is in, and
whether it has failed. A rank that fails between two of them goes straight to the next. So all
ranks raise there, and none waits for a message that never comes.
"""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from smm._core.errors import SmmError, SmmIndexError, SmmTypeError, SmmValueError, host_memory
from smm._core.libraries import look_at
from smm._devices.device import Device
from smm._distributed import payloads
from smm._distributed.library import mpi
from smm._distributed.payloads import Message, Payload
from smm._distributed.spans import Spans

Value = TypeVar("Value")


@dataclass
class Traffic:
    """What a rank has exchanged with the others, and how long it has stood still for them."""

    sent_bytes: int = 0
    received_bytes: int = 0
    waited_seconds: float = 0.0


class Communicator:
    """It has a communicator of its own, so that its messages never meet the user's."""

    def __init__(self, comm: Any) -> None:
        self.users_comm, self._comm = comm, comm.Dup()
        self.rank: int = comm.rank
        self.size: int = comm.size
        node = self._comm.Split_type(mpi().COMM_TYPE_SHARED)
        self.node_rank: int = node.rank
        node.Free()
        self.traffic, self.serials = Traffic(), itertools.count(1)
        self._call: str | None = None
        self._all_know = False
        self._waiter = futures.ThreadPoolExecutor(1)
        """One for all transfers: UCX keeps a record of the stack of each thread that ends."""

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """Run a call that every rank must make, and describe in the same words."""
        if outer := self._call:  # As in a solver. The outermost call reports any failure.
            self._call = f"{call} within {outer}"
            try:
                yield
            finally:
                self._call = outer
            return
        _check_running()
        if not self._comm:
            raise SmmValueError("the matrix's communicator has been freed; free it last")
        self._call, self._all_know = call, False
        try:
            with host_memory():
                yield
        except Exception as error:
            if not self._all_know:
                text = str(error) if isinstance(error, SmmError) else repr(error)
                reports = self._comm.allgather((call, (_shared_kind(error), text), None))
                first = _first_failure([failure for _, failure, _ in reports])
                if first and type(first) is not type(error):
                    raise first from error
            raise
        else:
            self.collect(None)
        finally:
            self._call = None

    def collect(self, own: Value) -> list[Value]:
        """Pass a checkpoint, and return each rank's value."""
        with self._waiting():
            calls, failures, values = zip(
                *self._comm.allgather((self._call, None, own)), strict=True
            )
        self._all_know = any(failures) or len(set(calls)) > 1
        if first := _first_failure(failures):
            raise first
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise SmmValueError(
                    f"rank 0 calls {calls[0]}, but rank {rank} calls {call}; make the same calls "
                    "on every rank"
                )
        return list(values)

    def from_first(self, make: Callable[[], Value]) -> Value:
        """Return on every rank what rank 0 makes."""
        own: Any = None if self.rank else make()
        first: Value = self.collect(own)[0]
        return first

    def largest(self, own: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the largest value that any rank has in each place."""
        result = np.empty_like(own)
        self.collect(None)
        self._comm.Allreduce(own, result, mpi().MAX)
        return result

    def total(self, own: NDArray[Any]) -> NDArray[Any]:
        """Return the sum of all ranks' arrays, which MPI makes the same on each."""
        terms, step = np.ravel(own), payloads.MESSAGE_BYTES // own.itemsize
        sums = np.empty_like(terms)
        self.collect(None)
        for first in range(0, len(terms), step):
            self._comm.Allreduce(terms[first : first + step], sums[first : first + step])
        return sums.reshape(own.shape)

    def swap(
        self, items: NDArray[Any], counts: NDArray[np.int64]
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Send so many items to each rank in turn. Return those that came, and their counts."""
        coming = np.empty_like(counts)
        self.collect(None)
        self._comm.Alltoall(counts, coming)
        found = np.empty(coming.sum(), items.dtype)
        self.transfer(
            Payload(look_at(items), Spans.whole(len(items)), counts),
            Payload(look_at(found), Spans.whole(len(found)), coming),
        ).close()
        return found, coming

    def transfer(
        self, going: Payload, coming: Payload, gpu: Device | None = None, *, overlap: bool = False
    ) -> ExitStack:
        """Start to send and receive, straight from and to the spans. Closing the result waits.

        With `overlap`, the data moves meanwhile. `gpu` holds it, if one does.
        """
        MPI, current = mpi(), gpu.current if gpu else nullcontext

        def wait() -> None:
            with current():
                MPI.Request.Waitall(requests)

        def finish() -> None:
            with self._waiting():
                (started[0].result if started else wait)()
            self.traffic.sent_bytes += going.bytes_apart_from(self.rank)
            self.traffic.received_bytes += coming.bytes_apart_from(self.rank)

        with ExitStack() as pending:
            receives, sends = self._in_turn(coming, -1, pending), self._in_turn(going, 1, pending)
            with current():
                self.collect(None)
                requests = [self._comm.Irecv(*message) for message in receives]
                requests += [self._comm.Isend(*message) for message in sends]
            started: list[futures.Future[None]] = []
            pending.callback(futures.wait, started)  # Even after Ctrl-C, MPI needs its buffers.
            pending.callback(finish)
            # MPI moves data only inside its calls, so a thread waits while this one works.
            if overlap and requests and MPI.Query_thread() >= MPI.THREAD_SERIALIZED:
                started.append(self._waiter.submit(wait))
            return pending.pop_all()

    def _in_turn(
        self, payload: Payload, direction: int, cleanup: ExitStack
    ) -> list[tuple[Any, int]]:
        """Each rank sends to its successor first, so that they do not all turn to rank 0."""
        messages = sorted(
            payload.messages(), key=lambda each: direction * (each.rank - self.rank) % self.size
        )
        return [(_buffer(each, cleanup), each.rank) for each in messages]

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.traffic.waited_seconds += time.perf_counter() - start


def communicator_of(comm: Any) -> Communicator:
    """Return the ranks for a user's communicator, or for all ranks. They live as long as it."""
    _check_running()
    MPI = mpi()
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm) or not comm:
        raise SmmTypeError(f"comm is {comm!r}; pass an mpi4py intracommunicator that is not null")
    ranks: Communicator | None = comm.Get_attr(_attribute())
    if ranks is None:
        comm.Set_attr(_attribute(), ranks := Communicator(comm))
    return ranks


def _check_running() -> None:
    """Any other call of MPI would abort the job."""
    if not mpi().Is_initialized() or mpi().Is_finalized():
        raise SmmValueError("MPI is not running; use smm between MPI.Init() and MPI.Finalize()")


def _buffer(message: Message, cleanup: ExitStack) -> tuple[Any, ...]:
    MPI = mpi()
    if len(message.lengths) == 1:
        return MPI.buffer.fromaddress(*message.addresses, *message.lengths), MPI.BYTE
    layout = MPI.BYTE.Create_hindexed(message.lengths, message.addresses).Commit()
    cleanup.callback(layout.Free)
    return MPI.BOTTOM, 1, layout


def _first_failure(failures: Sequence[tuple[type[SmmError], str] | None]) -> SmmError | None:
    for rank, failure in enumerate(failures):
        if failure:
            kind, text = failure
            return kind(f"on rank {rank}: {text}")
    return None


def _shared_kind(error: Exception) -> type[SmmError]:
    """Return the class that the other ranks raise, so that one `except` serves them all."""
    if isinstance(error, SmmError):
        return type(error)
    kinds = {TypeError: SmmTypeError, ValueError: SmmValueError, IndexError: SmmIndexError}
    return next((kinds[plain] for plain in kinds if isinstance(error, plain)), SmmError)


@functools.cache
def _attribute() -> Any:
    MPI = mpi()

    def free(comm: Any, key: int, ranks: Communicator) -> None:
        ranks._waiter.shutdown(wait=False)
        if not MPI.Is_finalized():  # A library may delete attributes late in MPI_Finalize.
            ranks._comm.Free()

    return MPI.Comm.Create_keyval(delete_fn=free)
