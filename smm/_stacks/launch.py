"""A stack kernel, bound to its stack: how that is split into tasks, on each kind of device."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from smm._core.arrays import Array
from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div
from smm._core.threads import thread_count
from smm._devices.cpu import LongLaunch, claiming
from smm._devices.device import Device, Launch, Queue
from smm._devices.exclusive import PerQueue
from smm._stacks import hints
from smm._stacks.kernels.cpu import CpuConfig
from smm._stacks.kernels.family import Kernel, Parameters, render_kernel
from smm._stacks.kernels.gpu import GpuConfig, GpuParameters, WarpTileConfig
from smm._stacks.runs import FewRuns, Indices, Runs, longest_first
from smm._stacks.scaling import scale
from smm._stacks.sorting import Cut, SortTotals, room_to_cut

# On the CPU, work counts floating-point operations, and a fixed share for each entry.
_ENTRY_OVERHEAD = 256
_WORK_PER_WAKING = 3_000_000
_WORK_PER_SEGMENT = 1_000_000
_LONG_WORK_PER_THREAD = 1_000_000_000
_MOST_PARTS = 256
_LEAST_SEGMENT = 32


class StackLaunch(ABC):
    """A loaded kernel and a stack that is not empty. Any thread may call it, on any queue."""

    entries: Array
    """Of a plan's stack, in the kernel's order and with any hints."""

    @abstractmethod
    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        """Start to scale all of c by beta, and to add the products. An error leaves c as it is."""


def variant_for(device: Device, kernel: Kernel, runs: Runs, *, once: bool = False) -> Kernel:
    """Adjust a kernel to a stack that is not empty, and runs many times or only `once`."""
    kernel = for_runs(kernel, len(runs.entries) / len(runs))
    is_hinted = not once and hints.may_pay(kernel, runs, device.cache_bytes)
    return replace(kernel, hinted=True) if is_hinted else kernel


def for_runs(kernel: Kernel, mean_length: float, *, padded: bool = False) -> Kernel:
    """Return the kernel for runs of a mean length. Equal kernels are mostly the same object."""
    parameters = kernel.parameters.for_runs(mean_length)
    is_same = parameters is kernel.parameters and not padded
    return kernel if is_same else _variant(kernel, parameters, padded)


@functools.lru_cache(maxsize=4096)
def _variant(kernel: Kernel, parameters: Parameters, padded: bool) -> Kernel:
    fitting = Kernel.if_fit(kernel.problem, kernel.target, parameters) or kernel
    return replace(fitting, padded=padded)


def bind(device: Device, kernel: Kernel, runs: Runs) -> StackLaunch:
    """Compile and load a kernel, and prepare a stack for it."""
    if device.is_host:
        return CpuLaunch(device, kernel, runs)
    if kernel.problem.deterministic:
        return DeterministicLaunch(device, kernel, len(runs.entries)).cut(runs)
    return AtomicLaunch(device, kernel, runs.entries)


def bind_in_place(device: Device, kernel: Kernel, entries: Array) -> StackLaunch:
    """Do the same for an atomic kernel, and int32 entries in any order on the device."""
    if device.is_host:
        return CpuLaunch(device, kernel, Runs(entries.owner))
    return AtomicLaunch(device, kernel, entries)


def _fused_beta(queue: Queue, c: Array, beta: complex, runs: int | None) -> complex:
    """Return the beta for a kernel that scales the block of each run. That may not be all of c."""
    if beta != 1 and runs != c.shape[0]:
        scale(queue, c, beta)
        return 1
    return beta


class CpuLaunch(StackLaunch):
    """Threads claim tasks, each one cache tile of one segment, from a shared counter.

    The segments depend on the stack alone, so the bits do not depend on the number of threads.
    """

    def __init__(self, device: Device, kernel: Kernel, runs: Runs | FewRuns) -> None:
        config, problem, count = kernel.config, kernel.problem, runs.entries.shape[0]
        assert isinstance(config, CpuConfig)
        work, tiles = problem.flops + _ENTRY_OVERHEAD, config.cache_tiles
        self._program, self._work = device.load(kernel.source), work * count
        if isinstance(runs, FewRuns):
            self.entries, self._segments = runs
            self._runs, self._slots = runs.segments.shape[0], 0
        else:
            parts = ceil_div(_MOST_PARTS, tiles)
            length = max(_LEAST_SEGMENT, _WORK_PER_SEGMENT // work, ceil_div(count, parts))
            segments = runs.segments(length)
            self.entries, self._segments = map(device.upload, (runs.entries, segments.table))
            self._runs, self._slots = len(runs), segments.slots * tiles
            self._slot_bytes = config.partial_bytes
        self._tasks = self._segments.shape[0] * tiles
        # Threads wake one after another, so the time is least at a square root.
        self._threads = min(self._tasks, math.isqrt(self._work // _WORK_PER_WAKING) or 1)
        # Element offsets may name blocks of c that overlap, which threads would race on.
        if problem.dbcsr:
            assert isinstance(runs, Runs)
            if np.any(np.diff(runs.entries[runs.bounds[:-1], 2]) < problem.block_sizes[2]):
                self._threads = 1

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        threads, slots = min(self._threads, thread_count()), self._slots
        kind = LongLaunch if self._work > threads * _LONG_WORK_PER_THREAD else Launch
        launch = kind(
            self._program,
            threads,
            entries=self.entries,
            segments=self._segments,
            partials=queue.empty(slots * self._slot_bytes, np.uint8) if slots else None,
            tickets=queue.zeros(slots, np.int32) if slots else None,
            entry_count=self.entries.shape[0],
            **claiming(self._tasks, threads),
        )
        queue.reserve(launch)
        launch(queue, a=a, b=b, c=c, alpha=alpha, beta=_fused_beta(queue, c, beta, self._runs))


class _GpuLaunch(StackLaunch):
    def __init__(self, device: Device, kernel: Kernel, entries: int) -> None:
        config, parameters = kernel.config, kernel.parameters
        assert isinstance(config, GpuConfig)
        assert isinstance(parameters, GpuParameters)
        self._device, self._kernel, self._config = device, kernel, config
        self._program = device.load(render_kernel(kernel))
        self.task_entries = parameters.task_entries(config, entries, device.multiprocessors)

    def _grid(self, tasks: int) -> int:
        grid = self._config.thread_blocks(tasks)
        if grid * self._config.warps > self._device.most_warps:
            raise SmmValueError(f"the stack makes {tasks:,} tasks, too many for a launch; split it")
        return grid

    def _marked(self, entries: Indices, first: Indices, end: Indices) -> Indices:
        """Return the entries of these tasks, with the marks that a hinted kernel reads."""
        device, config = self._device, self._config
        wave = max(config.wave(device.resident_blocks(self._program)), 1)
        order = hints.reading_order(first, end, config.split_k, wave)
        kept_bytes = device.target.fitted.kept_share * device.cache_bytes
        return hints.with_marks(entries, order, self._kernel.problem, kept_bytes)


class AtomicLaunch(_GpuLaunch):
    """Warps take equal chunks of the stack, and add to c whenever its block changes."""

    def __init__(self, device: Device, kernel: Kernel, entries: Array | Indices) -> None:
        count = entries.shape[0]
        super().__init__(device, kernel, count)
        blocks = device.resident_blocks(self._program)
        chunk = self._config.fill_waves(count, self.task_entries, blocks, device.target)
        if isinstance(entries, np.ndarray):
            if kernel.hinted:
                first = np.arange(0, count, chunk, dtype=np.int32)
                entries = self._marked(entries, first, np.append(first[1:], np.int32(count)))
            entries = device.upload(entries)
        self.entries, tasks = entries, ceil_div(count, chunk)
        stack = {"entries": entries, "entry_count": count, "chunk": chunk, "tasks": tasks}
        self._launch = Launch(self._program, self._grid(tasks), **stack)

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        if beta != 1:
            scale(queue, c, beta)
        self._launch(queue, a=a, b=b, c=c, alpha=alpha)


class _SegmentLaunch(_GpuLaunch):
    """Warps take segments of runs. The parts of a long run meet in scratch memory."""

    def _partials(self, slots: int) -> int:
        """Return the sums in so many slots."""
        config = self._config
        assert isinstance(config, WarpTileConfig)
        return slots * config.warp_tiles * config.tile.accumulators * config.warp


class DeterministicLaunch(_SegmentLaunch):
    """For a plan. It gets its stack through `cut` or `bind`."""

    def cut(self, runs: Runs) -> Self:
        segments, entries = longest_first(runs.segments(self.task_entries)), runs.entries
        table, upload = segments.table, self._device.upload
        if self._kernel.hinted:
            entries = self._marked(entries, table[:, 0], table[:, 1])
        return self.bind(upload(entries), upload(table), segments.slots, len(runs))

    def bind(self, entries: Array, segments: Array, slots: int, runs: int) -> Self:
        """Take over the arrays, whose segments have at most `task_entries`."""
        config, tasks = self._config, segments.shape[0]
        self.entries, self._runs = entries, runs
        launch = partial(
            Launch, self._program, self._grid(tasks), tasks=tasks, entries=entries,
            segments=segments,
        )  # fmt: skip
        self._launches = PerQueue(
            lambda partials, tickets: launch(partials=partials, tickets=tickets),
            self._partials(slots), config.summed, slots * config.warp_tiles, keep=True,
        )  # fmt: skip
        return self

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        launch = self._launches.on(queue)
        if beta != 1:
            beta = _fused_beta(queue, c, beta, self._runs)
        launch(queue, a=a, b=b, c=c, alpha=alpha, beta=beta)


class PassingLaunch(_SegmentLaunch):
    """For a stack that is used once. It lives in one queue's scratch memory."""

    def room(self, queue: Queue, count: int, most_runs: int) -> Cut:
        """Return the cut that this kernel needs of a stack."""
        length = self.task_entries
        # The run that takes the most slots for its length has one entry too many for a single part.
        self._most_slots = 2 * count // (length + 1)
        tickets, pads = self._most_slots * self._config.warp_tiles, self._kernel.padded
        self._cut = room_to_cut(queue, count, length, most_runs, tickets=tickets, pads=pads)
        return self._cut

    def bind(self, queue: Queue, entries: Array, runs: int | None) -> None:
        """Prepare a launch for upper bounds, for which the kernel must be padded."""
        cut, partials = self._cut, None
        if self._most_slots:
            partials = queue.scratch(self._partials(self._most_slots), self._config.summed)
        self._tasks, self._runs = cut.rows, runs
        self._launch = Launch(
            self._program, 0, entries=entries, segments=cut.segments, partials=partials,
            tickets=cut.tickets,
        )  # fmt: skip

    def narrow(self, tally: SortTotals) -> None:
        """Take the exact counts instead."""
        self._tasks, self._runs = tally.segments, tally.runs

    def __call__(
        self, queue: Queue, a: Array, b: Array, c: Array, alpha: complex, beta: complex
    ) -> None:
        self._launch.grid = self._grid(self._tasks)
        beta = _fused_beta(queue, c, beta, self._runs)
        self._launch(queue, a=a, b=b, c=c, alpha=alpha, beta=beta, tasks=self._tasks)
