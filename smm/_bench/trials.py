"""One problem with its data and NumPy's answer, ready for any kernel to try."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm import dbcsr
from smm._bench.checking import Reference, Verdict
from smm._bench.pools import Pool
from smm._bench.workloads import make_workload, workload_size
from smm._core.errors import host_memory
from smm._devices.device import Device
from smm._stacks.kernels.family import Kernel, render_kernel
from smm._stacks.launch import variant_for
from smm._stacks.plans import StackPlan
from smm._stacks.problem import Problem
from smm._stacks.runs import Runs
from smm._stacks.selection.choice import Choice


@dataclass(frozen=True)
class Case:
    """What a user asks to have generated, timed or tuned."""

    problem: Problem
    entries: int | None = None
    tune: bool = False
    once: bool = False
    """Whether to run as a stack that has no plan does, without hints for the cache."""


@dataclass(frozen=True)
class Contender:
    """One way to do a trial's product."""

    call: Callable[[], object]
    result: Callable[[], NDArray[Any]] | None = None
    """Returns c, for a contender that leaves its products elsewhere."""


class Bench:
    """The device and the data that the trials of one sweep share."""

    def __init__(
        self,
        device: Device,
        cases: Sequence[Case],
        workload: str = "standard",
        init: str = "random",
        seed: int = 0,
    ) -> None:
        self.device, self.workload, self.init, self.seed = device, workload, init, seed
        self._elements: dict[str, int] = {}
        self._pools: dict[str, Pool] = {}
        for case in cases:
            needed, dtype = Pool.elements_for(self.shapes(case)), case.problem.dtype
            self._elements[dtype] = max(needed, self._elements.get(dtype, 0))

    def shapes(self, case: Case) -> tuple[tuple[int, ...], ...]:
        _, counts = workload_size(self.workload, case.problem, case.entries)
        return case.problem.array_shapes(counts)

    def footprint(self, case: Case) -> int:
        """Estimate the bytes that a trial needs beyond the pool."""
        entries, counts = workload_size(self.workload, case.problem, case.entries)
        return 4 * counts[2] * case.problem.block_sizes[2] * case.problem.itemsize + 48 * entries

    def source(self, case: Case, kernel: Kernel) -> str:
        """Return the text that a trial of this kernel will need compiled."""
        if not case.problem.dbcsr:
            with suppress(MemoryError):  # The trial will report it.
                runs = make_workload(self.workload, case.problem, case.entries, self.seed).runs
                kernel = variant_for(self.device, kernel, runs, once=case.once)
        return render_kernel(kernel).text

    @host_memory()
    def pool(self, dtype: str) -> Pool:
        """Return a dtype's pool. The first call fills it, and must not overlap another."""
        if dtype not in self._pools:
            elements = self._elements[dtype]
            self._pools[dtype] = Pool(self.device, dtype, elements, self.init, self.seed)
        return self._pools[dtype]


class Trial:
    """`a`, `b` and `c` are on the device. Contenders add to c."""

    @host_memory()
    def __init__(self, bench: Bench, case: Case) -> None:
        self.device, self.problem, self._once = bench.device, case.problem, case.once
        self.workload = make_workload(bench.workload, case.problem, case.entries, bench.seed)
        pool = bench.pool(case.problem.dtype)
        host, (self.a, self.b, self._first_c) = pool.take(bench.shapes(case))
        self.host_c = host[2]
        self.c = self.device.empty(self.host_c.shape, case.problem.dtype)
        self.exported = [each.exported() for each in (self.a, self.b, self.c)]
        self._reset()
        self._reference = Reference(case.problem, host, self.workload.runs, pool.largest)

    @property
    def flops(self) -> int:
        return self.problem.flops * len(self.workload.stack)

    @property
    def requested_bytes(self) -> int:
        """Each entry's operands, and c read and written once."""
        a, b, c = self.problem.block_sizes
        elements = len(self.workload.stack) * (a + b) + 2 * self.workload.block_counts[2] * c
        return elements * self.problem.itemsize

    @host_memory()
    def check(self, contender: Contender) -> Verdict:
        """Run a contender once on a fresh c, and compare every element."""
        self._reset()
        contender.call()
        found = contender.result() if contender.result else self.device.download(self.c)
        return self._reference.judge(found)

    def _reset(self) -> None:
        with self.device.queue() as queue:
            queue.copy(self.c, self._first_c)

    def planned(self, choice: Choice, runs: Runs | None = None) -> Contender:
        """Return a kernel, called through a plan."""
        counts, runs = self.workload.block_counts, runs or self.workload.runs
        plan = StackPlan(self.device, choice, runs, counts, once=self._once)
        return Contender(lambda: plan(*self.exported))

    def as_users_do(self, choice: Choice) -> Contender:
        """Return the chosen kernel, prepared from the stack as it came."""
        if not self.problem.dbcsr:
            return self.planned(choice, Runs(self.workload.stack))
        offsets = self.workload.stack * np.array(self.problem.block_sizes, np.int32) + 1
        stack = self.device.upload(offsets[:, [1, 0, 2]]).exported()
        b, a, c = (
            array.view(0, math.prod(array.shape)).exported() for array in (self.a, self.b, self.c)
        )
        triplet = self.problem.users_triplet
        return Contender(lambda: dbcsr.process(stack, a, b, c, *triplet, check=False))
