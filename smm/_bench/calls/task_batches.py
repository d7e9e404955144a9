"""A sparse product as a library would issue it: atomic batches of tasks that are on the device."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.calls.contests import Contest, Entrant, Mode, Rival
from smm._bench.calls.setting import Setting
from smm._bench.calls.tasks import TaskReference, add_products, apart
from smm._bench.checking import Verdict
from smm._bench.inputs.squares import Square
from smm._bench.patterns import BlockPattern
from smm._bench.pools import Pool
from smm._bench.trials import Contender
from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div
from smm._grouped.plans import multiply_tasks
from smm._grouped.tasks import FIELDS

_CHECKED_ROWS = 8
_QUEUED_AT_ONCE = 32
"""The stopwatch holds the device back only for so long, and a driver queues only so much."""


class SquareContest(Contest):
    """A pattern times itself. Only a few block rows are checked."""

    def __init__(self, setting: Setting, pattern: BlockPattern, length: int) -> None:
        device, dtype, square = setting.device, setting.dtype, Square(pattern)
        self.setting, self._tasks, self._length = setting, square.tasks, length
        self.flops = int(pattern.row_flops(dtype).sum())
        if not self.flops:
            raise SmmValueError("no two blocks meet, so there is nothing to time")
        shapes = ((square.factor_length,),) * 2
        pool = Pool(device, dtype, Pool.elements_for(shapes), "random", setting.seed)
        host, (a, b) = pool.take(shapes)
        self._arrays = a, b, device.empty(int(square.row_elements[-1]), dtype)
        self.nbytes = sum(array.nbytes for array in self._arrays)

        (rows,) = np.diff(square.row_elements).nonzero()
        rows = np.unique(rows[np.linspace(0, len(rows) - 1, _CHECKED_ROWS).astype(int)])
        self._sample = [range(*square.row_elements[row : row + 2]) for row in rows]
        self._sampled_tasks = [range(*square.row_tasks[row : row + 2]) for row in rows]
        self._references = []
        for part, places in zip(self._sample, self._sampled_tasks, strict=True):
            tasks = square.tasks[places] - [0, 0, 0, 0, 0, part.start]
            arrays = *host, np.empty(len(part), dtype)
            self._references.append(TaskReference(arrays, tasks[tasks[:, :3].all(1)], pool.largest))

        table, held = device.upload(square.tasks), [*map(setting.held, self._arrays)]
        multiply = partial(multiply_tasks, *held, deterministic=False, check=False)
        self._calls = [
            partial(multiply, setting.held(table.view(first * FIELDS, *batch.shape)))
            for first, batch in self._batches()
        ]

    def _batches(self) -> Iterable[tuple[int, NDArray[Any]]]:
        firsts = range(0, len(self._tasks), self._length)
        return ((first, self._tasks[first : first + self._length]) for first in firsts)

    def own_calls(self) -> Mapping[str, Contender]:
        return {"whole": Contender(partial(_call_all, self._calls))}

    def device_milliseconds(self, rounds: int) -> float:
        firsts = range(0, len(self._calls), _QUEUED_AT_ONCE)
        groups = [partial(_call_all, self._calls[x : x + _QUEUED_AT_ONCE]) for x in firsts]
        time = self.setting.device.time
        sums = (sum(time(group, 1).device for group in groups) for _ in range(rounds))
        return statistics.median(sums) * 1e3

    def check(self, contender: Contender) -> Verdict:
        device, c = self.setting.device, self._arrays[2]
        with device.queue() as queue:
            queue.clear(c)
        contender.call()
        if contender.result:
            rows = np.split(contender.result(), np.cumsum([*map(len, self._sample[:-1])], 0, int))
        else:
            rows = [device.download(c.view(part.start, len(part))) for part in self._sample]
        verdicts = [each.judge(row) for each, row in zip(self._references, rows, strict=True)]
        largest = float(np.max([verdict.max_error for verdict in verdicts]))
        return Verdict(all(verdict.ok for verdict in verdicts), largest)

    def by_cublas(self) -> Contender:
        device, (a, b, c), length = self.setting.device, self._arrays, self._length
        batches = [batch[batch[:, :3].all(axis=1)] for _, batch in self._batches()]
        most = max(int(batch[:, :2].prod(axis=1).sum()) for batch in batches)
        with device.queue() as queue:
            products = queue.zeros(most, c.dtype)
        grouped = partial(self.setting.libraries["blas"].grouped, (a, b, products))
        calls = {place: grouped(apart(batch)) for place, batch in enumerate(batches) if len(batch)}

        def summed(part: range, places: range) -> NDArray[Any]:
            sums = np.zeros(len(part), c.dtype)
            for place in calls.keys() & range(places[0] // length, places[-1] // length + 1):
                calls[place]()
                add_products(sums, part.start, batches[place], device.download(products))
            return sums

        return Contender(
            partial(_call_all, [*calls.values()]),
            lambda: np.concatenate([*map(summed, self._sample, self._sampled_tasks)]),
        )


def _call_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()


def entrant(setting: Setting, pattern: BlockPattern, length: int) -> Entrant:
    description = {
        "pattern": pattern.name,
        "dtype": setting.dtype,
        "tasks": pattern.products,
        "batches": ceil_div(pattern.products, length),
    }
    return Entrant(pattern.name, description, partial(SquareContest, setting, pattern, length))


MODE = Mode(
    name="task-batches",
    things="patterns",
    counts=("tasks", "batches"),
    calls=("whole",),
    unit="GFlop/s",
    rivals={
        "blas": Rival(
            SquareContest.by_cublas,
            "cuBLAS's grouped GEMM for each batch; the summation into C is left out",
        )
    },
    device_time=SquareContest.device_milliseconds,
)
