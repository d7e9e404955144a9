"""The host's cores: how many to use, and a pool of threads that survives a fork."""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from smm._core.errors import SmmValueError
from smm._core.integers import ceil_div

_SIGNAL_SECONDS = 0.1
"""A signal that reaches another thread does not wake the main one, which must look so often."""


def core_count() -> int:
    """Return the number of cores that this process may run on, within its CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_quotas()])


@functools.cache
def _quotas(root: Path = Path("/")) -> tuple[int, ...]:
    """Return the CPU quotas of this process's cgroups and their ancestors, in whole cores.

    A container may have its own group at the top of the mount, and so lack the levels below.
    """
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes())
    except OSError:
        return ()
    quotas = []
    for controllers, name in re.findall(r"^\d+:([^:]*):/(.*)$", lines, re.MULTILINE):
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (Path(name), *Path(name).parents):
            with suppress(OSError, ValueError):  # No quota is "max" in version 2, and -1 in 1.
                text = " ".join((root / mount / group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    quotas.append(ceil_div(quota, period))
    return tuple(quotas)


def thread_count() -> int:
    """Return the threads that one CPU call may use: `$SMM_NUM_THREADS`, or one for each core."""
    text = os.environ.get("SMM_NUM_THREADS", "").strip()
    if not text:
        return core_count()
    if not text.isdecimal() or not 1 <= int(text) <= 4096:
        raise SmmValueError(f"SMM_NUM_THREADS is {text!r}; set it to a number from 1 to 4096")
    return int(text)


def worker_count() -> int:
    """Return how many compilers, or other helpers, may work at once."""
    return min(core_count(), thread_count())


def run_on_threads(work: Callable[[], object], threads: int) -> None:
    """Call `work` on up to so many threads at once, this one included.

    `work` must claim its tasks from a shared counter and return when none is left, so that it
    does not matter how many of the threads take part.
    """
    if threads == 1:
        work()
        return
    helpers: list[Future[object]] = []
    try:
        with suppress(RuntimeError):  # No more threads can start, as in an exit handler.
            for _ in range(threads - 1):
                helpers.append(_pool().submit(work))
        work()
    finally:
        _wait_through_interrupts([helper for helper in helpers if not helper.cancel()])


def run_interruptibly(work: Callable[[], object], stop: Callable[[], object]) -> None:
    """Call `work`, which is long and outside Python. On an interrupt, `stop` must make it end soon.

    Only the main thread handles signals, and only in Python, so another thread stands in for it.
    """
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        work()
        return
    outcome: Future[object] = Future()  # Made first: an interrupt may come as the thread starts.

    def stand_in() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        try:
            threading.Thread(target=stand_in, name="smm").start()
        except RuntimeError:  # No more threads can start.
            stand_in()
        while not outcome.done():
            wait([outcome], _SIGNAL_SECONDS)
    except BaseException:
        stop()
        raise
    finally:
        if not outcome.cancel():
            _wait_through_interrupts([outcome])


def _wait_through_interrupts(helpers: list[Future[object]]) -> None:
    """Hold back every exception until the helpers, which use the caller's memory, have ended."""
    first: BaseException | None = None
    while helpers:
        try:
            failure = helpers[-1].exception()
            first = first or failure
            helpers.pop()
        except BaseException as interrupt:
            first = first or interrupt
    if first:
        raise first


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(core_count(), thread_count()), thread_name_prefix="smm")


os.register_at_fork(after_in_child=_pool.cache_clear)
