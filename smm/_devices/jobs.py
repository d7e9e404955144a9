"""Running a C kernel on several threads, which claim its tasks from a counter in its job."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._core.integers import ceil_div, round_up
from smm._core.threads import run_on_threads, thread_count
from smm._stacks.kernels.cpu import CACHE_LINE

BYTES_PER_THREAD = 2**20
"""Less than this is moved sooner than another thread is woken."""

_CLAIMS_PER_THREAD = 16


def useful_threads(tasks: int, work: int, work_per_thread: int) -> int:
    """Return the threads for some work, if each is worth waking only for so much of it."""
    return min(thread_count(), tasks, ceil_div(work, work_per_thread))


def claim_size(tasks: int, threads: int) -> int:
    """Return how many tasks a thread takes at a time."""
    return ceil_div(tasks, threads * _CLAIMS_PER_THREAD)


def workspaces(threads: int, nbytes: int) -> NDArray[np.uint8]:
    """Return a row of memory for each thread, in cache lines of its own."""
    pitch = round_up(max(nbytes, 1), CACHE_LINE)
    memory = np.empty(threads * pitch + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][: threads * pitch].reshape(threads, pitch)


def run_job(function: Any, job: ctypes.Structure, memory: NDArray[np.uint8]) -> None:
    """Call `function(job, workspace)` on as many threads as there are workspaces."""
    rows = iter(list(memory))
    run_on_threads(lambda: function(ctypes.byref(job), next(rows).ctypes), len(memory))
