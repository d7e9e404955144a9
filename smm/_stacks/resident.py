"""Planning on the GPU, for a stack that is there already, or is too long for the host to sort."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._core.checks import check_stack_form
from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div
from smm._core.libraries import is_device_array, look_at
from smm._devices.device import Device, Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._devices.registry import device_for
from smm._stacks.kernels.family import Kernel
from smm._stacks.launch import AtomicLaunch, DeterministicLaunch, StackLaunch, for_runs
from smm._stacks.runs import BALANCED_WINDOW, SEGMENT_FIELDS, Runs, checked_entries
from smm._stacks.sorting import (
    SortedStack,
    ascending_order,
    can_read,
    ordering_sources,
    room_to_cut,
    sorting_sources,
)

LONG = 2**17
"""A longer stack gets no cache hints, which the host makes, and so it stays on the device."""

_RANK, _REORDER = (team_kernel(f"stacks/sorting/{step}") for step in ("rank", "reorder"))
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class Bound(NamedTuple):
    """The variant of a kernel that suits a stack, and its launch."""

    kernel: Kernel
    launch: StackLaunch


def readable_on(device: Device, stack: Any) -> Array | None:
    """Return a user's stack if the device can sort it where it lies."""
    if not is_device_array(stack):
        return None
    found = look_at(stack, "stack")
    check_stack_form("stack", found.shape, found.dtype)
    is_here = not device.is_host and device_for(None, found) is device
    return found if is_here and can_read(found) else None


def refuse(queue: Queue, stack: Array, counts: Sequence[int]) -> NoReturn:
    """Have the host name the first wrong entry."""
    checked_entries(queue.download(stack), counts)
    raise SmmValueError("stack changed during the call; pass the stream that writes it")


def prepare_upload(
    device: Device, kernel: Kernel, stack: NDArray[Any], counts: Sequence[int]
) -> Runs | Bound:
    """Do as `prepare` for a host stack of native integers, apart from the user's streams."""
    with device.current(), device.queue(device.side_stream) as queue:
        queue.hold(entries := device.upload(stack))
        prepared = prepare(queue, kernel, entries, counts)
    del entries, queue
    device.free_dropped()
    return prepared


def prepare(queue: Queue, kernel: Kernel, stack: Array, counts: Sequence[int]) -> Runs | Bound:
    """Check and sort a stack that is not empty, and wait. The host is to finish a short one."""
    device, count = queue.device, stack.shape[0]
    most = counts[0] - 1, counts[1] - 1, counts[2] - 1
    if -1 in most:
        refuse(queue, stack, counts)
    is_short = count <= max(LONG, device.target.fitted.most_hinted_entries)
    device.compile_ahead(sorting_sources(device.target, stack, most[2], cuts=not is_short))
    # The kernel depends on the number of runs, so a first cut leaves them whole and counts them.
    most_runs = min(count, counts[2])
    if not is_short:
        device.compile_ahead((for_runs(kernel, count / most_runs).source,))
    whole = None if is_short else room_to_cut(queue, count, count, most_runs)
    ordered = SortedStack(queue, stack, most, whole, check=True)
    if (tally := ordered.tally()).is_wrong:
        refuse(queue, stack, counts)
    if is_short:
        return Runs(queue.download(ordered.entries))

    kernel = for_runs(kernel, count / tally.runs)
    bound = Bound(kernel, _bind(queue, kernel, ordered, tally.runs))
    queue.collect(queue.mailbox())  # After this wait, the plan may run on any stream.
    return bound


def _bind(queue: Queue, kernel: Kernel, ordered: SortedStack, runs: int) -> StackLaunch:
    """Return a launch with copies of its own of the entries and their segments."""
    device, count = queue.device, ordered.entries.shape[0]
    queue.hold(entries := device.empty((count, 3), _INT32))
    queue.copy(entries, ordered.entries)
    if not kernel.problem.deterministic:
        return AtomicLaunch(device, kernel, entries)
    launch = DeterministicLaunch(device, kernel, count)
    cut = room_to_cut(queue, count, launch.task_entries, runs)
    ordered.cut_again(cut, counts=True)
    tally = ordered.tally()
    assert cut.segments
    table = longest_first(queue, cut.segments, tally.segments, count, cut.length)
    return launch.bind(entries, table, tally.slots, runs)


def longest_first(queue: Queue, segments: Array, rows: int, entries: int, length: int) -> Array:
    """Return a table's first rows, which lie in any order, as `runs.longest_first` orders them."""
    device, width = queue.device, len(SEGMENT_FIELDS)
    target, most_key = device.target, (rows // BALANCED_WINDOW + 2) * length
    sorts = ordering_sources(target, _INT32, entries) + ordering_sources(target, _INT64, most_key)
    device.compile_ahead((*sorts, _RANK(target), _REORDER(target)))
    queue.hold(table := device.empty((rows, width), _INT32))
    keys, items = queue.scratch(rows, _INT64), ceil_div(rows, target.warp)

    starts = replace(segments.view(0, rows), strides=(width * _INT32.itemsize,))
    first = ascending_order(queue, starts, entries)
    assert first.strides
    given: dict[str, Any]
    given = {"segments": segments, "count": rows, "pitch": first.strides[0] // _INT32.itemsize}
    parallel_for(
        queue, _RANK, items, 0, ascending=first, length=length, window=BALANCED_WINDOW, keys=keys,
        **given,
    )  # fmt: skip
    second = ascending_order(queue, keys, most_key)
    parallel_for(queue, _REORDER, items, 0, first=first, second=second, to=table, **given)
    return table
