"""Kernels that are written once for the CPU and all GPUs, on templates/common/parallel_for.j2.

A *team* takes one item at a time. It is a warp on a GPU, and one thread on the CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._devices.cpu import LongLaunch, claiming, useful_threads
from smm._devices.device import Device, Launch, Queue

_GPU_THREADS = 128
_WAVES = 8
"""Several waves of teams end evenly, but each team needs its own scratch."""
_WORK_PER_THREAD = 200_000
_LONG_WORK_PER_THREAD = 50_000_000
_MOST_SCRATCH_BYTES = 256 * 2**20

TeamKernel = Callable[[Target], Source]


@functools.cache
def team_kernel(
    template: str, dtype: Any = None, *, local_bytes: int = 0, **settings: Any
) -> TeamKernel:
    """Return a kernel, given its template, the dtype of `element`, and what else that uses.

    Its name tells them all, as in smm_sparse_move_float64_transposes. On a GPU, each team gets
    `local_bytes` of shared memory.
    """
    words = [key if value is True else str(value) for key, value in settings.items() if value]
    name = "_".join(
        filter(None, ["smm", template.replace("/", "_"), dtype and np.dtype(dtype).name, *words])
    )

    @functools.cache
    def source(target: Target) -> Source:
        shared_bytes = _GPU_THREADS // target.warp * local_bytes if target.warp else 0
        return render(
            template, name, target, dtype=dtype, threads=_GPU_THREADS, shared_bytes=shared_bytes,
            **settings,
        )  # fmt: skip

    return source


def resident_teams(device: Device, scratch_bytes: int) -> int:
    """Return how many teams a GPU runs at once, if each needs scratch memory."""
    return max(1, min(device.resident_warps, _MOST_SCRATCH_BYTES // scratch_bytes))


def parallel_for(
    queue: Queue, kernel: TeamKernel, items: int, work: int, /, scratch_bytes: int = 0,
    most_teams: int = 0, **given: Any,
) -> None:  # fmt: skip
    """Start a kernel's body for each of its items, given its arguments by name.

    `work` is roughly the operations in all items. Each team gets `scratch_bytes` of zeros.
    `most_teams` keeps a GPU's launch small, for a kernel that seldom has anything to do.
    """
    if not items:
        return
    device, kind = queue.device, Launch
    if device.is_host:
        most = useful_threads(items, work, _WORK_PER_THREAD) or 1
    else:
        most = most_teams or device.resident_warps * (1 if scratch_bytes else _WAVES)
    grid = teams = most if most < items else items
    given["scratch"] = None
    if scratch_bytes:
        grid = teams = min(teams, _MOST_SCRATCH_BYTES // scratch_bytes or 1)
        given["scratch"] = queue.scratch_zeros(teams * scratch_bytes, np.uint8)
    if device.is_host:
        given |= claiming(items, teams) | {"next_team": 0}
        kind = LongLaunch if work > teams * _LONG_WORK_PER_THREAD else Launch
    else:
        given["items"], given["teams"] = items, teams
        grid = ceil_div(teams * device.target.warp, _GPU_THREADS)
    kind(device.load(kernel(device.target)), grid, given)(queue)


def bound_parallel_for(
    device: Device, kernel: TeamKernel, items: int, work: int, /, **bound: Any
) -> Callable[..., None]:
    """Return the same for a plan, without scratch. It takes a queue, and the other arguments."""
    if device.is_host or not items:  # The CPU's threads are counted at each call.
        return lambda queue, **given: parallel_for(queue, kernel, items, work, **bound, **given)
    teams = min(items, device.resident_warps * _WAVES)
    program = device.load(kernel(device.target))
    grid = ceil_div(teams * device.target.warp, _GPU_THREADS)
    return Launch(program, grid, items=items, teams=teams, scratch=None, **bound)
