"""New patterns, found on the device. The host waits once for each, to learn its size."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import ceil_div, round_up
from smm._devices.device import Device, Queue
from smm._devices.parallel import TeamKernel, parallel_for, team_kernel
from smm._sparse.axis import Axis, check_block_count
from smm._sparse.counting import Tally, add_up
from smm._sparse.ordering import inherit_orders
from smm._sparse.pattern import Pattern
from smm._sparse.values import Values
from smm._stacks.sorting import table_steps

_LEAST_MASK_WORDS = 2**20
_HEADER_WORDS, _GROUP_WORDS = 4, 33
_LEAST_PART_WORK = 16
_LOCAL_WORDS = 32 * 32
"""Of shared memory for each team on a GPU. One top of a mask covers as many."""
_CHUNK = 128
"""The blocks, or rows, that a team takes at once in a selection."""


def marking_kernel(template: str, **settings: Any) -> TeamKernel:
    """Return a kernel on templates/sparse/marking.j2."""
    return team_kernel(template, local_bytes=4 * _LOCAL_WORDS, **settings)


class Marker(NamedTuple):
    """A `marking_kernel`, its own arguments, and roughly its marks."""

    kernel: TeamKernel
    arguments: dict[str, Any]
    work: int
    mirrors: bool = False
    """Whether each block brings its mirror image, if a GPU `has_masks`. Weights are then lost."""


class Search:
    """A pattern whose rows are being marked and counted. Searches that share a tally wait once.

    With `is_scratch`, the pattern is of no use once the queue is closed.
    """

    def __init__(
        self, tally: Tally, rows: Axis, columns: Axis, marker: Marker, *, is_scratch: bool = False
    ) -> None:
        queue, count = tally.queue, len(rows)
        self._allocate = queue.scratch if is_scratch else queue.empty
        self._tally, self._axes, self._marker = tally, (rows, columns), marker
        fitted = queue.device.target.fitted
        self._tops, self._pitch = _mask_words(columns)
        self._masks, parts = None, 1
        if has_masks(queue.device, rows, columns, marker.work):
            self._masks = queue.scratch_zeros(count * self._pitch, np.uint32)
            parts = min(fitted.marking_teams, marker.work // _LEAST_PART_WORK) // count or 1
        words = ceil_div(len(columns), 32)
        is_worth = words <= min(_LOCAL_WORDS, marker.work // (count * parts or 1))
        self._local_words = words if is_worth else 0
        self.counts = queue.scratch((3, count), np.int64)
        """Each row's blocks, weight and elements."""
        self.starts = self._allocate((3, count + 1), np.int64)
        self._summary = tally.take(5)
        self._found: Pattern | None = None
        unwritten = dict.fromkeys(("starts", "block_rows", "indices", "offsets"))
        self.is_mirrored = marker.mirrors and bool(self._masks) and not queue.device.is_host
        if self.is_mirrored:
            self._run(parts, None, is_marked=False, **unwritten)
            parts = 1
        self._run(parts, self.counts, is_marked=self.is_mirrored, **unwritten)
        add_up(queue, self.counts, self.starts, self._summary)

    @property
    def weight(self) -> int:
        """Waits for the sum of the weights."""
        return self._tally.read(self._summary)[3]

    def finish(self) -> Pattern:
        """Wait for the counts, and start to write the blocks down, unless that has been done."""
        if self._found is None:
            filled, longest, blocks, _, elements = self._tally.read(self._summary)
            sizes = filled, longest, blocks, elements
            indptr = self.starts.view(0, len(self._axes[0]) + 1)
            device = self._tally.queue.device
            self._found = new = _new_pattern(device, self._allocate, *self._axes, indptr, *sizes)
            if blocks:
                self._run(
                    1, self.counts, is_marked=bool(self._masks), starts=self.starts,
                    block_rows=new.block_rows, indices=new.indices, offsets=new.offsets,
                )  # fmt: skip
            self._masks = None
        return self._found

    def _run(self, parts: int, counts: Array | None, **given: Any) -> None:
        (rows, columns), (kernel, arguments, work, _) = self._axes, self._marker
        queue, pitch = self._tally.queue, self._pitch
        if queue.device.is_host and not (self._masks or given["starts"]):
            pitch = len(columns)  # A stamp for each.
        parallel_for(
            queue, kernel, len(rows) * parts, work + len(rows),
            scratch_bytes=0 if self._masks else 4 * pitch, masks=self._masks,
            pitch=pitch, tops=self._tops, local_words=self._local_words, parts=parts,
            row_count=len(rows), heights=rows.sizes, widths=columns.sizes, counts=counts, **given,
            **arguments,
        )  # fmt: skip


def has_masks(device: Device, rows: Axis, columns: Axis, work: int) -> bool:
    """Tell whether all rows get one. They spare a second marking, but can outgrow the work."""
    most_words = min(max(work, _LEAST_MASK_WORDS), device.target.fitted.most_mask_words)
    return 0 < len(rows) * _mask_words(columns)[1] <= most_words


def _mask_words(columns: Axis) -> tuple[int, int]:
    """Return those of a row's tops, and of its whole mask."""
    groups = ceil_div(len(columns), 32 * 32)
    tops = ceil_div(groups, 32)
    return tops, round_up(_HEADER_WORDS + tops + _GROUP_WORDS * groups, 2)


def compile_beside_marking(queue: Queue, kernel: TeamKernel) -> None:
    """Start to compile the rest of a `Search`, and a kernel that follows it."""
    later = team_kernel("sparse/add_up"), kernel
    queue.device.compile_ahead(each(queue.device.target) for each in later)


def union_pattern(queue: Queue, a: Pattern, b: Pattern) -> Pattern:
    """Return the blocks that either has. If one of them has them all, it is that one."""
    if a is b:
        return a
    small, large = (a, b) if len(a) < len(b) else (b, a)
    union = _selection(queue, small, large, None, 0) if small else large
    inherit_orders(union, b, a)
    inherit_orders(union, a, b)
    return union


def filtered_pattern(queue: Queue, values: Values, eps: float) -> Pattern:
    """Return the blocks whose norm is not below eps. That includes those with a NaN."""
    kept = _selection(queue, values.pattern, None, values.norms(queue, eps), eps)
    inherit_orders(kept, values.pattern, values.pattern)
    return kept


def pattern_of_keys(queue: Queue, rows: Axis, columns: Axis, keys: Array, order: Array) -> Pattern:
    """Return the blocks with the keys `row * len(columns) + column`, given their `ascending_order`.

    It is for GPUs. Keys may repeat, and those beyond the last row are left out.
    """
    (count,) = keys.shape
    block_rows, indices = (queue.scratch(count, np.int32) for _ in range(2))
    indptr, marks = queue.scratch(len(rows) + 1, np.int64), queue.scratch(count, np.float64)
    # Its blocks have no elements, and so no offsets, until they are chosen.
    offered = Pattern(queue.device, rows, columns, 0, indptr, block_rows, indices, indptr)
    parallel_for(
        queue, team_kernel("sparse/selection/offer_keys", chunk=_CHUNK),
        max(count, len(rows)) // _CHUNK + 1, count, keys=keys, order=order,
        order_step=table_steps(order)[0], count=count, down=len(rows), across=len(columns),
        indptr=indptr, block_rows=block_rows, indices=indices, marks=marks,
    )  # fmt: skip
    return _selection(queue, offered, None, marks, 1)


def _selection(
    queue: Queue, offered: Pattern, base: Pattern | None, norms: Array | None, eps: float
) -> Pattern:
    """Return some offered blocks: those that a base lacks, joined to it, or else the large ones.

    A lane takes a block, so the lengths of the rows do not matter.
    """
    tally, rows, chunks = Tally(queue), offered.rows, len(offered) // _CHUNK + 1
    counts, starts = (queue.scratch((2, x), np.int64) for x in (chunks, chunks + 1))
    choice = SimpleNamespace(
        offered=offered, base=base, count=len(offered), chunks=chunks, chunk_starts=starts,
        ranks=queue.scratch(len(offered) + 1, np.int64),
    )  # fmt: skip

    def run(step: str, items: int, **given: Any) -> None:
        kernel = team_kernel(f"sparse/selection/{step}", chunk=_CHUNK)
        parallel_for(queue, kernel, items, 8 * items * _CHUNK, choice=choice, **given)

    run("choose", chunks, norms=norms, eps=eps, counts=counts)
    add_up(queue, counts, starts)
    indptr, summary = queue.empty(len(rows) + 1, np.int64), tally.take(4)
    run("count_rows", len(rows) // _CHUNK + 1, rows=len(rows), indptr=indptr, summary=summary)
    filled, longest, blocks, elements = tally.read(summary)
    if base and not blocks:
        return base
    if not base and (blocks, elements) == (len(offered), offered.elements):
        return offered
    base_blocks, base_elements = (len(base), base.elements) if base else (0, 0)
    sizes = filled, longest, blocks + base_blocks, elements + base_elements
    new = _new_pattern(queue.device, queue.empty, rows, offered.columns, indptr, *sizes)
    run(
        "write", chunks + ceil_div(base_blocks, _CHUNK), base_blocks=base_blocks,
        base_elements=base_elements, block_rows=new.block_rows, indices=new.indices,
        offsets=new.offsets,
    )  # fmt: skip
    return new


def selection_kernels() -> list[TeamKernel]:
    steps = ("choose", "count_rows", "write")
    return [team_kernel(f"sparse/selection/{step}", chunk=_CHUNK) for step in steps]


def keys_kernels() -> list[TeamKernel]:
    """Return those of `pattern_of_keys`."""
    offering = team_kernel("sparse/selection/offer_keys", chunk=_CHUNK)
    return [offering, team_kernel("sparse/add_up"), *selection_kernels()]


def _new_pattern(
    device: Device, allocate: Callable[..., Array], rows: Axis, columns: Axis, indptr: Array,
    filled: int, longest: int, blocks: int, elements: int,
) -> Pattern:  # fmt: skip
    """Return a pattern whose blocks are still to be written."""
    check_block_count(blocks)
    both, offsets = allocate(2 * blocks, np.int32), allocate(blocks, np.int64)
    arrays = indptr, both.view(0, blocks), both.view(blocks, blocks), offsets
    pattern = Pattern(device, rows, columns, elements, *arrays)
    return pattern.knowing(filled_rows=max(filled, 1), longest_row=longest)
