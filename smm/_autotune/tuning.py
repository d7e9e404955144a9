"""Tuning many problems at once, so that the compilers always have work, within a budget."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from smm._autotune.judging import Judge, OutOfTimeError
from smm._autotune.search import Search
from smm._bench.trials import Bench, Case, Trial
from smm._core.threads import core_count
from smm._stacks.kernels.catalogue import all_guesses, from_settings, to_settings
from smm._stacks.kernels.family import Kernel
from smm._stacks.problem import Problem
from smm._stacks.selection.choice import knowledge
from smm._stacks.selection.tables import Table, Tuned, add_to_table, own_table

_BORROWED = 4
_ACTIVE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Finding:
    """What tuning one problem came to."""

    problem: Problem
    tuned: Tuned | None
    """None if no kernel gave the right answer."""
    gflops_before: float | None
    tried: int
    rejected: Mapping[Kernel, str]


class _Job:
    """One problem's search, and the round that it waits for."""

    def __init__(self, bench: Bench, case: Case, starts: list[Kernel], deadline: float) -> None:
        self.case, self.incumbent, self.footprint = case, starts[0], bench.footprint(case)
        self.judge = Judge(Trial(bench, case), deadline)
        self.search = Search(starts, self.judge)
        self.round = self.search.next_round()


class Tuner:
    """Tunes cases into one table. Each result is saved as it comes, and on an interrupt."""

    def __init__(self, bench: Bench, table: Path) -> None:
        self._bench, self._backend, self._table = bench, bench.backend, table
        self._saved = dict(own_table(table, self._backend.model).entries)
        self._active: list[_Job] = []
        self._batch_size = core_count() * self._backend.compiler.bundle

    def is_finished(self, case: Case) -> bool:
        """Tell whether the table has a usable entry from a whole search."""
        tuned = self._saved.get(case.problem)
        return bool(tuned and tuned.finished and self._saved_kernel(case.problem))

    def reopen(self, cases: Iterable[Case]) -> None:
        """Mark these cases' entries as unfinished, so that this run and later ones search them."""
        problems = {case.problem for case in cases} & self._saved.keys()
        entries = {problem: replace(self._saved[problem], finished=False) for problem in problems}
        self._save(entries)

    def _save(self, entries: Mapping[Problem, Tuned]) -> None:
        if entries:
            add_to_table(
                self._table, Table(self._backend.model, self._backend.target.arch, entries)
            )
            self._saved.update(entries)

    def run(
        self, cases: Sequence[Case], report: Callable[[Finding], None], budget: float = math.inf
    ) -> None:
        self._report = report
        self._waiting, self._deadline = deque(cases), time.monotonic() + budget
        try:
            with suppress(OutOfTimeError), ThreadPoolExecutor(1) as background:
                self._search_all(background)
        finally:
            self._conclude([job for job in self._active if job.search.best], finished=False)

    def _search_all(self, background: ThreadPoolExecutor) -> None:
        """A GPU times one batch while the next compiles. A CPU needs its cores for timing."""
        compiling: deque[tuple[list[_Job], Future[None]]] = deque()
        while self._waiting or self._active:
            if time.monotonic() > self._deadline:
                return
            batch = self._next_batch([job for jobs, _ in compiling for job in jobs])
            if batch:
                sources = [self._bench.source(job.case, k) for job in batch for k in job.round]
                build = self._backend.compiler.build_ahead
                compiling.append((batch, background.submit(build, sources, self._deadline)))
            if len(compiling) > 1 or not batch or self._backend.is_host:
                jobs, compiled = compiling.popleft()
                compiled.result()
                for job in jobs:
                    job.search.measure_round(job.round)
                    job.round = job.search.next_round()
                self._conclude([job for job in jobs if not job.round], finished=True)

    def _next_batch(self, busy: list[_Job]) -> list[_Job]:
        """Return the idle jobs, with new ones until their rounds fill the compilers."""
        batch = [job for job in self._active if job not in busy]
        kernels = sum(len(job.round) for job in batch)
        room = _ACTIVE_BYTES - sum(job.footprint for job in self._active)
        admitted: list[tuple[Case, list[Kernel]]] = []
        while self._waiting and kernels < self._batch_size:
            footprint = self._bench.footprint(self._waiting[0])
            if footprint > room and (self._active or admitted):
                break
            case = self._waiting.popleft()
            self._bench.pool(case.problem.dtype)
            admitted.append((case, self._starts(case.problem)))
            kernels, room = kernels + len(admitted[-1][1]), room - footprint

        def start(case: Case, starts: list[Kernel]) -> _Job:
            return _Job(self._bench, case, starts, self._deadline)

        with threadpool_limits(1), ThreadPoolExecutor(core_count()) as threads:
            started = list(threads.map(lambda each: start(*each), admitted))
        self._active += started
        return batch + started

    def _starts(self, problem: Problem) -> list[Kernel]:
        """Return the incumbent, the winners of neighbours and the other schedule, and guesses."""
        target = self._backend.target
        known = knowledge(target, self._backend.model)
        twin = known.choose(replace(problem, deterministic=not problem.deterministic)).kernel
        starts = [
            self._saved_kernel(problem) or known.choose(problem).kernel,
            *known.predictor.proposals(problem, target)[:_BORROWED],
            Kernel.if_fit(problem, target, twin.parameters),
            *all_guesses(problem, target),
        ]
        return [kernel for kernel in starts if kernel]

    def _saved_kernel(self, problem: Problem) -> Kernel | None:
        tuned = self._saved.get(problem)
        return from_settings(tuned.settings, problem, self._backend.target) if tuned else None

    def _conclude(self, jobs: list[_Job], *, finished: bool) -> None:
        backend, findings = self._backend, []
        for job in jobs:
            tuned = before = None
            if best := job.search.best:
                winner, gflops, before = job.judge.decide(job.incumbent, best)
                settings = to_settings(winner.parameters)
                tuned = Tuned(settings, gflops, backend.compiler.version, finished)
            problem = job.case.problem
            findings.append(Finding(problem, tuned, before, job.judge.tried, job.judge.rejected))
        self._save({each.problem: each.tuned for each in findings if each.tuned})
        self._active = [job for job in self._active if job not in jobs]
        for finding in findings:
            self._report(finding)
