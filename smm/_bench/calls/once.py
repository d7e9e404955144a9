"""Stacks that are used once: `multiply_stack`, beside the same stack with a plan."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from smm._bench.baselines import stack_by_torch
from smm._bench.calls.contests import Contest, Entrant, Mode, Rival
from smm._bench.calls.setting import Setting
from smm._bench.checking import Verdict
from smm._bench.trials import Bench, Case, Contender, Trial
from smm._bench.workloads import UNIFORM, workload_size
from smm._stacks.once import multiply_stack
from smm._stacks.plans import plan_stack
from smm._stacks.problem import Triplet, make_problem

_GPU_ENTRIES, _CPU_ENTRIES = 1_000_000, 100_000


class StackContest(Contest):
    def __init__(self, setting: Setting, bench: Bench, case: Case) -> None:
        self.setting, self._trial = setting, Trial(bench, case)
        self.flops, self.nbytes = self._trial.flops, self._trial.requested_bytes

    def own_calls(self) -> Mapping[str, Contender]:
        trial, deterministic = self._trial, self._trial.problem.deterministic
        on_device = trial.device.upload(trial.workload.stack.astype(np.int64))
        a, b, c, stack = map(self.setting.held, (trial.a, trial.b, trial.c, on_device))
        multiply = partial(multiply_stack, a, b, c, stack, deterministic=deterministic)
        plan = plan_stack(a, b, c, stack, deterministic=deterministic)
        return {
            "checked": Contender(multiply),
            "unchecked": Contender(partial(multiply, check=False)),
            "planned": Contender(partial(plan, a, b, c)),
        }

    def check(self, contender: Contender) -> Verdict:
        return self._trial.check(contender)

    def by_numpy(self) -> Contender:
        (a, b, c), (ia, ib, ic) = self._trial.exported, self._trial.workload.stack.T
        return Contender(lambda: np.add.at(c, ic, a[ia] @ b[ib]))

    def by_torch(self) -> Contender:
        return stack_by_torch(self.setting.libraries["torch"], self._trial)


def entrants(
    setting: Setting, triplets: Sequence[Triplet], entries: int | None, atomic: bool
) -> list[Entrant]:
    """Without triplets, return two short stacks and a long one."""
    long = _CPU_ENTRIES if setting.device.is_host else _GPU_ENTRIES
    stacks = [(triplet, entries) for triplet in triplets] or [
        (Triplet(size, size, size), entries or usual)
        for size, usual in ((5, None), (23, None), (13, long))
    ]
    cases = [
        Case(make_problem(triplet, setting.dtype, deterministic=not atomic), count)
        for triplet, count in stacks
    ]
    bench = Bench(setting.device, cases, UNIFORM, seed=setting.seed)

    def entrant(case: Case) -> Entrant:
        problem, (count, _) = case.problem, workload_size(UNIFORM, case.problem, case.entries)
        description = {"dtype": problem.dtype, "schedule": problem.schedule, "entries": count}
        return Entrant(
            "{} x {} x {}".format(*problem.triplet),
            problem.triplet._asdict() | description,
            partial(StackContest, setting, bench, case),
        )

    return list(map(entrant, cases))


MODE = Mode(
    name="once",
    things="stacks",
    counts=("entries",),
    calls=("checked", "unchecked", "planned"),
    unit="GFlop/s",
    rivals={
        "numpy": Rival(StackContest.by_numpy, "gather, matmul and add.at"),
        "torch": Rival(StackContest.by_torch, "gather, bmm and index_add_"),
    },
)
