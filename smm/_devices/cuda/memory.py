"""Device memory from the driver's stream-ordered pools, never freed under a running kernel.

Stacks on a user's stream keep their buffers alive through `Streams.hold`. The default stream and
block matrices skip that, to keep launches cheap; instead, a dropped buffer is freed behind both.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

import numpy as np
from cuda.bindings import driver as cu

from smm._core.arrays import DEFAULT_STREAM, Array
from smm._core.errors import SmmError, SmmMemoryError
from smm._core.integers import round_up
from smm._devices.cuda.driver import call, failure, may_use_default_stream, new_stream
from smm._devices.cuda.pool import Pool
from smm._devices.cuda.streams import Streams
from smm._devices.device import MAILBOX_WORDS
from smm._devices.gpu import IDLE_SHARE, Buffer

SLAB_BYTES = 16 * 2**20
"""Scratch memory that a stream keeps from one call to the next."""

_MOST_SLABS = 4
_MOST_ROUNDED, _MOST_SPARE = 16 * 2**20, 128 * 2**20
_MOST_IDLE_UPLOADS = 128 * 2**20
_DROPPED_BETWEEN_CHECKS = 64 * 2**20
_MOST_ABANDONED, _MOST_ABANDONED_BYTES = 64, 256 * 2**20


class Memory:
    """One GPU's allocator."""

    def __init__(self, streams: Streams) -> None:
        self._streams, context = streams, streams.context
        self._total = int(call(cu.cuDeviceTotalMem, context.device))
        has_pools = bool(context.attribute("MEMORY_POOLS_SUPPORTED"))
        self._uploads, self._chained = (Pool(context, is_pooled=has_pools) for _ in range(2))
        self._plain = Pool(context, is_pooled=False)
        self._frees = new_stream()
        self._unchecked = 0
        """The bytes dropped since a drop last compared the idle memory with its limit."""
        self._unsettled = 0
        """The bytes of uploads dropped since `settle` last gave any back."""
        self._abandoned: deque[Buffer] = deque()
        """Users have dropped these, but may still be working on them on any stream."""
        self._slabs: dict[Hashable, Buffer] = {}
        """For each order of queues, the one that no open queue has."""
        self._mailboxes: deque[Array] = deque()

    def allocate(self, nbytes: int, *, is_plain: bool = False) -> Buffer:
        """Return memory that any stream may use at once."""
        pool, stream = self._plain if is_plain else self._uploads, self._streams.uploads

        def attempt(size: int) -> int:
            self._free_behind_all(pool)
            pointer = pool.allocate(size, stream)
            call(cu.cuStreamSynchronize, stream)
            return pointer

        return self._insist(pool, attempt, nbytes)

    def allocate_for_export(self, nbytes: int) -> Buffer:
        """Return memory for another library. Its reuse waits for the whole GPU, now and then."""
        abandoned = list(self._abandoned)
        nbytes_abandoned = sum(self._uploads.live[each.pointer] for each in abandoned)
        if nbytes_abandoned > _MOST_ABANDONED_BYTES or len(abandoned) >= _MOST_ABANDONED:
            del abandoned
            self.wait_for_all()
        buffer = self.allocate(nbytes)
        return Buffer(buffer.pointer, lambda: self._abandoned.append(buffer))

    def wait_for_all(self) -> None:
        with self._streams.context.current():
            finished = list(self._abandoned)
            call(cu.cuCtxSynchronize)
        for buffer in finished:
            with suppress(ValueError):  # Another thread was quicker.
                self._abandoned.remove(buffer)

    def allocate_in_chain(self, nbytes: int, stream: int) -> Buffer:
        """Return memory for block matrices, whose one order makes reuse safe at once.

        A loop's results repeat their sizes, and then ask nothing of the driver's pool. For that,
        small ones are rounded up, by less than a quarter. The stream's queue must be open.
        """
        if nbytes < _MOST_ROUNDED:
            nbytes = round_up(nbytes or 1, 1 << max(nbytes.bit_length() - 3, 8))
        pool, lock, chain = self._chained, self._streams.lock, self._streams.chain
        with lock:
            if pointer := pool.reuse(nbytes):
                chain.extend(stream)
                chain.added(stream)
                return Buffer(pointer, partial(self._drop, pool, pointer))

        def attempt(size: int) -> int:
            with lock:
                chain.extend(stream)
                try:
                    pool.free_spare(stream, _MOST_SPARE)
                    return pool.allocate(size, stream)
                finally:
                    chain.added(stream)

        return self._insist(pool, attempt, nbytes)

    def take_slab(self, order: Hashable) -> Buffer | None:
        """Return memory for one queue alone, which work earlier in its order may still be using.

        A full GPU has none, though it may have room for what the queue needs.
        """
        try:
            return self._slabs.pop(order, None) or self.allocate(SLAB_BYTES)
        except SmmMemoryError:
            return None

    def return_slab(self, order: Hashable, slab: Buffer) -> None:
        if len(self._slabs) >= _MOST_SLABS:
            self._slabs.clear()  # Their streams may be gone. The queues hold those still in use.
        self._slabs[order] = slab

    def take_mailbox(self) -> Array:
        """Return zeros in page-locked memory, which a kernel writes with no copy to follow."""
        try:
            mailbox = self._mailboxes.pop()
        except IndexError:
            kind = ctypes.c_uint32 * MAILBOX_WORDS
            with self._streams.context.current():
                pointer = int(call(cu.cuMemHostAlloc, nbytes := ctypes.sizeof(kind), 0))
            words = np.ctypeslib.as_array(kind.from_address(pointer))
            mailbox = Array(words, pointer, words.shape, words.dtype, nbytes)
        mailbox.owner.fill(0)
        return mailbox

    def return_mailbox(self, mailbox: Array) -> list[int]:
        """Return its words. One that was not waited for is never reused: a kernel may yet write."""
        words: list[int] = mailbox.owner.tolist()
        self._mailboxes.append(mailbox)
        return words

    def borrow(self, nbytes: int, stream: int) -> int | None:
        """Return memory that the caller frees on the same stream, if it is little and at hand."""
        if self._chained.handle is None or nbytes > _DROPPED_BETWEEN_CHECKS:
            return None
        with self._streams.context.current():
            status, found = cu.cuMemAllocFromPoolAsync(max(nbytes, 1), self._chained.handle, stream)
        return None if status else int(found)

    def settle(self) -> None:
        """Do as `give_back` if much has been dropped since, or any memory that is not pooled."""
        if self._unsettled >= _DROPPED_BETWEEN_CHECKS or self._plain.dropped:
            self._unsettled = 0
            with self._streams.context.current():
                self.give_back()

    def give_back(self, *, everything: bool = False) -> None:
        """Bring idle memory down to its limits, which may take a wait. It needs the context."""
        idle = 0 if everything else self._total // IDLE_SHARE
        most_uploads = min(_MOST_IDLE_UPLOADS, idle)
        limits = (
            (self._uploads, most_uploads),
            (self._chained, idle - most_uploads),
            (self._plain, 0),
        )
        for pool, most in limits:
            if pool.idle_bytes() > most and may_use_default_stream():
                self._free_behind_all(pool)
                call(cu.cuStreamSynchronize, self._frees)
                # The driver rounds what it keeps up to its own chunks.
                pool.trim(max(most - _DROPPED_BETWEEN_CHECKS, 0))

    def _insist(self, pool: Pool, attempt: Callable[[int], int], nbytes: int) -> Buffer:
        """If the device is full, free all that can be freed, and try again."""
        if nbytes > self._total:
            raise failure(cu.cuMemAlloc, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        with self._streams.context.current():
            for is_last in (False, True):
                try:
                    pointer = attempt(max(nbytes, 1))
                    break
                except SmmMemoryError:
                    self._slabs.clear()
                    if may_use_default_stream():
                        self.wait_for_all()
                    self._streams.release_finished()
                    self.give_back(everything=True)
                    if is_last:
                        raise
        return Buffer(pointer, partial(self._drop, pool, pointer))

    def _free_behind_all(self, pool: Pool) -> None:
        streams = self._streams
        if pool.has_unfreed and may_use_default_stream():
            with streams.lock:
                pool.collect()  # One that is dropped later may have a launch after these waits.
                streams.order_after(DEFAULT_STREAM, self._frees)
                call(cu.cuStreamWaitEvent, self._frees, streams.chain.end(), 0)
                pool.free_spare(self._frees)

    def _drop(self, pool: Pool, pointer: int) -> None:
        """Any thread may get here, with no context current, and from inside any call."""
        self._unchecked += (nbytes := pool.live.pop(pointer))
        self._unsettled += nbytes * (pool is self._uploads)
        pool.dropped.append((pointer, nbytes))
        context, lock = self._streams.context, self._streams.lock
        if self._unchecked < _DROPPED_BETWEEN_CHECKS:
            return
        # The lock may be this thread's own, as when it collects garbage. Then a later drop checks.
        if not context.is_forked and lock.acquire(blocking=False):
            lock.release()
            self._unchecked = 0
            with suppress(SmmError), context.current():
                idle = self._uploads.idle_bytes() + self._chained.idle_bytes()
                if idle > self._total // IDLE_SHARE:
                    self.give_back()
