"""Plain batches: `bmm`, on so much memory that no cache helps."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

import numpy as np

from smm._batches.bmm import bmm
from smm._bench.calls.contests import Contest, Entrant, Mode, Rival
from smm._bench.calls.setting import Setting
from smm._bench.checking import Reference, Verdict
from smm._bench.pools import Pool
from smm._bench.trials import Contender
from smm._core.arrays import Array
from smm._core.errors import SmmError
from smm._core.limits import MAX_INDEX
from smm._core.threads import worker_count
from smm._stacks.problem import Problem, Triplet, make_problem
from smm._stacks.runs import Runs

_CUBES = range(2, 65)
_STRETCHES, _STRETCH_BYTES = 16, 2**17
_IN_A_ROW = 4
"""On a GPU, so that the host prepares a call while the last one runs."""


class BatchContest(Contest):
    """Only a sample is checked: stretches of matrices at both ends, and at random between."""

    def __init__(
        self,
        setting: Setting,
        shared: Callable[[], tuple[Pool, Array]],
        problem: Problem,
        count: int,
    ) -> None:
        self.setting, (pool, output) = setting, shared()
        self.in_a_row = 1 if setting.device.is_host else _IN_A_ROW
        self.flops, self.nbytes = count * problem.flops, count * _bytes_of_one(problem)
        (a, b, c), (*operands, self._first_c) = pool.take(problem.array_shapes([count] * 3))
        self._arrays = [*operands, output.view(0, *c.shape)]

        self._length = min(count, max(1, _STRETCH_BYTES // _bytes_of_one(problem)))
        last, rng = count - self._length, np.random.default_rng(setting.seed)
        self._starts = np.unique([0, last, *rng.integers(last + 1, size=_STRETCHES - 2)])
        sample = (self._starts[:, None] + np.arange(self._length)).ravel()
        runs = Runs(np.arange(len(sample), dtype=np.int32).repeat(3).reshape(-1, 3))
        blocks = [a[sample], b[sample], np.zeros_like(c[sample])]
        self._reference = Reference(problem, blocks, runs, pool.largest)

    def own_calls(self) -> Mapping[str, Contender]:
        a, b, c = map(self.setting.held, self._arrays)
        return {"bmm": Contender(partial(bmm, a, b, out=c))}

    def check(self, contender: Contender) -> Verdict:
        device, c = self.setting.device, self._arrays[2]
        with device.queue() as queue:
            queue.copy(c, self._first_c)
        contender.call()
        _, m, n = c.shape
        stretches = (c.view(start * m * n, self._length, m, n) for start in self._starts.tolist())
        return self._reference.judge(np.concatenate([device.download(x) for x in stretches]))

    def by_numpy(self) -> Contender:
        a, b, c = (array.exported() for array in self._arrays)
        return Contender(partial(np.matmul, a, b, out=c))

    def by_torch(self) -> Contender:
        a, b, c = map(self.setting.tensor, self._arrays)
        return Contender(partial(self.setting.libraries["torch"].bmm, a, b, out=c))

    def by_cublas(self) -> Contender:
        return Contender(self.setting.libraries["blas"].strided(*self._arrays))


def entrants(setting: Setting, triplets: Sequence[Triplet], working_set: int) -> list[Entrant]:
    """Without triplets, return the cubes from 2 to 64."""
    triplets = triplets or [Triplet(size, size, size) for size in _CUBES]
    problems = [make_problem(triplet, setting.dtype) for triplet in triplets]
    counts = {x: min(MAX_INDEX, max(1, working_set // _bytes_of_one(x))) for x in problems}

    @cache
    def shared() -> tuple[Pool, Array]:
        with ThreadPoolExecutor(worker_count()) as threads:
            list(threads.map(partial(_compile, setting), problems))
        shapes = [problem.array_shapes([count] * 3) for problem, count in counts.items()]
        elements = max(map(Pool.elements_for, shapes))
        pool = Pool(setting.device, setting.dtype, elements, "random", setting.seed)
        return pool, setting.device.empty(max(math.prod(c) for _, _, c in shapes), setting.dtype)

    return [
        Entrant(
            "{} x {} x {}".format(*problem.triplet),
            problem.triplet._asdict() | {"dtype": setting.dtype, "matrices": count},
            partial(BatchContest, setting, shared, problem, count),
        )
        for problem, count in counts.items()
    ]


def _bytes_of_one(problem: Problem) -> int:
    return sum(problem.block_sizes) * problem.itemsize


def _compile(setting: Setting, problem: Problem) -> None:
    """Multiply a short batch, so that `bmm` itself says which kernel it needs."""
    with suppress(SmmError, MemoryError):  # The contest will report it.
        with setting.device.queue() as queue:
            a, b, c = (queue.zeros(x, setting.dtype) for x in problem.array_shapes([2] * 3))
        bmm(a.exported(), b.exported(), out=c.exported())


MODE = Mode(
    name="bmm",
    things="batches",
    counts=("matrices",),
    calls=("bmm",),
    unit="TB/s",
    rivals={
        "numpy": Rival(BatchContest.by_numpy, "numpy.matmul"),
        "torch": Rival(BatchContest.by_torch, "torch.bmm"),
        "blas": Rival(BatchContest.by_cublas, "cuBLAS's strided batched GEMM"),
    },
)
