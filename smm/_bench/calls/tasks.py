"""Tasks of mixed shapes: a plan, and `multiply_tasks`, both with beta=0."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.calls.contests import Contest, Entrant, Mode, Rival
from smm._bench.calls.setting import Setting
from smm._bench.checking import Verdict, tolerances
from smm._bench.inputs.tasks import TaskList
from smm._bench.pools import Pool
from smm._bench.trials import Contender
from smm._core.integers import starts_of
from smm._grouped.plans import multiply_tasks, plan_tasks
from smm._stacks.problem import make_problem

_COMPARED_AT_ONCE = 2**18


class TaskReference:
    """Every element of c, from one `numpy.matmul` for each task in double precision."""

    def __init__(self, arrays: Sequence[NDArray[Any]], tasks: NDArray[Any], largest: float) -> None:
        a, b, c = arrays
        wide = np.promote_types(c.dtype, np.float64)
        self._expected = np.zeros(len(c), wide)
        for left, right, out in blocks_of((a, b, self._expected), tasks):
            out += left.astype(wide, copy=False) @ right.astype(wide, copy=False)

        # The edges cut c into its blocks, and the gaps between them.
        m, n, k, _, _, starts = tasks.T
        self._edges = np.union1d([0, len(c)], [starts, starts + m * n])
        terms = np.bincount(np.searchsorted(self._edges, starts), k, len(self._edges) - 1)
        self._tolerances = tolerances(c.dtype, terms, largest)
        self.has_gaps = not terms.all()

    def judge(self, found: NDArray[Any]) -> Verdict:
        errors = np.empty(len(found), found.real.dtype)
        with np.errstate(all="ignore"):
            for start in range(0, len(found), _COMPARED_AT_ONCE):
                part = slice(start, start + _COMPARED_AT_ONCE)
                errors[part] = np.abs(found[part] - self._expected[part])
            worst = np.maximum.reduceat(errors, self._edges[:-1])
        return Verdict(bool(np.all(worst <= self._tolerances)), float(worst.max()))


def blocks_of(arrays: Sequence[Any], tasks: NDArray[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each task's three matrices, as views of NumPy's or PyTorch's flat arrays."""
    a, b, c = arrays
    for m, n, k, in_a, in_b, in_c in tasks.tolist():
        yield (
            a[in_a : in_a + m * k].reshape(m, k),
            b[in_b : in_b + k * n].reshape(k, n),
            c[in_c : in_c + m * n].reshape(m, n),
        )


def apart(tasks: NDArray[Any]) -> NDArray[np.int64]:
    """Return tasks whose products lie end to end, each in a block of its own."""
    return np.column_stack([tasks[:, :5], starts_of(tasks[:, :2].prod(axis=1))[:-1]])


def add_products(
    sums: NDArray[Any], first: int, tasks: NDArray[Any], products: NDArray[Any]
) -> None:
    """Add such products to the part of c that starts at `first`, if they belong there."""
    offsets, sizes = tasks[:, 5] - first, tasks[:, :2].prod(axis=1)
    rows = np.column_stack([offsets, starts_of(sizes)[:-1], sizes])
    for offset, start, size in rows[(offsets >= 0) & (offsets < len(sums))].tolist():
        sums[offset : offset + size] += products[start : start + size]


class TaskContest(Contest):
    def __init__(self, setting: Setting, listed: TaskList, deterministic: bool) -> None:
        self.setting, self._deterministic = setting, deterministic
        self._tasks, self._products = listed.tasks, listed.with_terms
        self.flops = listed.terms * make_problem((1, 1, 1), setting.dtype).flops
        self.nbytes = sum(listed.lengths) * np.dtype(setting.dtype).itemsize
        shapes = tuple((length,) for length in listed.lengths)
        pool = Pool(
            setting.device, setting.dtype, Pool.elements_for(shapes), "random", setting.seed
        )
        host, (a, b, self._first_c) = pool.take(shapes)
        self._arrays = a, b, setting.device.empty(shapes[2], setting.dtype)
        self._reference = TaskReference(host, self._products, pool.largest)

    def own_calls(self) -> Mapping[str, Contender]:
        a, b, c = map(self.setting.held, self._arrays)
        plan = plan_tasks(a, b, c, self._tasks, deterministic=self._deterministic)
        multiply = partial(multiply_tasks, deterministic=self._deterministic)
        return {
            "planned": Contender(partial(plan, a, b, c, beta=0)),
            "once": Contender(partial(multiply, a, b, c, self._tasks, beta=0)),
        }

    def check(self, contender: Contender) -> Verdict:
        device, c = self.setting.device, self._arrays[2]
        with device.queue() as queue:
            queue.copy(c, self._first_c)
        contender.call()
        return self._reference.judge(contender.result() if contender.result else device.download(c))

    def by_numpy(self) -> Contender:
        arrays = [array.exported() for array in self._arrays]
        return self._loop(arrays, np.matmul, lambda out, a, b: np.add(out, a @ b, out=out))

    def by_torch(self) -> Contender:
        torch = self.setting.libraries["torch"]
        return self._loop([*map(self.setting.tensor, self._arrays)], torch.mm, torch.Tensor.addmm_)

    def _loop(self, arrays: Sequence[Any], store: Any, add: Any) -> Contender:
        """Return a loop whose views are made ahead. A block's first product is stored."""
        firsts = set(np.unique(self._products[:, 5], return_index=True)[1].tolist())
        steps = [
            partial(store, a, b, out=c) if place in firsts else partial(add, c, a, b)
            for place, (a, b, c) in enumerate(blocks_of(arrays, self._products))
        ]

        def call() -> None:
            if self._reference.has_gaps:
                arrays[2][:] = 0
            for step in steps:
                step()

        return Contender(call)

    def by_cublas(self) -> Contender:
        device, (a, b, c), tasks = self.setting.device, self._arrays, self._products
        with device.queue() as queue:
            products = queue.zeros(int(tasks[:, :2].prod(axis=1).sum()), c.dtype)

        def summed() -> NDArray[Any]:
            add_products(sums := np.zeros(c.shape, c.dtype), 0, tasks, device.download(products))
            return sums

        call = self.setting.libraries["blas"].grouped((a, b, products), apart(tasks))
        return Contender(call, summed)


def entrant(setting: Setting, name: str, listed: TaskList, atomic: bool) -> Entrant:
    description = {
        "case": name,
        "dtype": setting.dtype,
        "schedule": "atomic" if atomic else "deterministic",
        "tasks": len(listed.tasks),
        "shapes": listed.shapes,
    }
    return Entrant(name, description, partial(TaskContest, setting, listed, not atomic))


MODE = Mode(
    name="tasks",
    things="lists",
    counts=("tasks", "shapes"),
    calls=("planned", "once"),
    unit="GFlop/s",
    rivals={
        "numpy": Rival(TaskContest.by_numpy, "a loop of matmul, on views that are made ahead"),
        "torch": Rival(TaskContest.by_torch, "a loop of addmm_, on views that are made ahead"),
        "blas": Rival(
            TaskContest.by_cublas,
            "cuBLAS's grouped GEMM, with a c for each task; the summation into C is left out",
        ),
    },
)
