"""BLAS as a baseline. It is column-major, so it computes C^T += B^T A^T on smm's blocks."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import byref, c_longlong, c_void_p
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.checking import add_blocks
from smm._bench.trials import Contender, Trial
from smm._codegen.rendering import render
from smm._core.arrays import Array
from smm._core.checks import BLAS_LETTERS
from smm._core.dlpack import address_of
from smm._core.errors import DeviceError, SmmTypeError
from smm._core.threads import thread_count
from smm._devices.device import Device, Launch
from smm._stacks.problem import OPS, Problem

_LARGEST_UNTHREADED = 64**3
"""From this mnk on, the BLAS starts threads of its own."""
_PIECES_PER_THREAD = 8


class HostBlas:
    """A C loop over SciPy's GEMM, with the runs shared among threads as smm shares them."""

    def __call__(self, trial: Trial) -> Contender:
        from scipy.linalg import cython_blas

        device, problem, runs = trial.device, trial.problem, trial.workload.runs
        gemm = address_of(cython_blas.__pyx_capi__[f"{BLAS_LETTERS[problem.dtype]}gemm"])
        source = render(
            "bench/blas", "smm_blas", device.target, dtype=problem.dtype, problem=problem
        )
        threads = thread_count() if np.prod(problem.triplet) < _LARGEST_UNTHREADED else 1
        edges = np.linspace(0, len(runs), threads * _PIECES_PER_THREAD + 1).astype(int)
        bounds = np.unique(runs.bounds[edges])
        launch = Launch(
            device.load(source), threads, gemm=gemm, a=trial.a, b=trial.b, c=trial.c,
            entries=device.upload(runs.entries), bounds=device.upload(bounds),
            tasks=len(bounds) - 1, claim=1, next_task=0,
        )  # fmt: skip

        def call() -> None:
            with device.queue() as queue:
                launch(queue)

        return Contender(call)


class GpuBlas(ABC):
    """A BLAS on the default stream. Its batched GEMM cannot add up, so it fills scratch memory."""

    name: str

    def __init__(self, device: Device) -> None:
        self._device = device

    @abstractmethod
    def _gemm(self, letter: str, is_batched: bool, ops: tuple[str, str], *arguments: Any) -> None:
        """Call the GEMM for a dtype's letter, with the arguments that follow the two ops."""

    def gemm(self, problem: Problem, arrays: list[Array], beta: int, batch: int = 0) -> None:
        """Start c = a b + beta c, with beta 0 or 1. For a batch, the arrays hold pointers."""
        (m, n, k), (a_shape, b_shape, _) = problem.triplet, problem.block_shapes
        a, b, c = (c_void_p(array.pointer) for array in arrays)
        factors = np.array([0, 1], problem.dtype)
        alpha_at, beta_at = (c_void_p(factors[each:].ctypes.data) for each in (1, beta))
        self._gemm(
            BLAS_LETTERS[problem.dtype].upper(), bool(batch), (problem.op_b, problem.op_a), n, m, k,
            alpha_at, b, b_shape[1], a, a_shape[1], beta_at, c, n, *([batch] if batch else []),
        )  # fmt: skip

    def __call__(self, trial: Trial) -> Contender:
        device, problem, entries = self._device, trial.problem, trial.workload.runs.entries
        m, n, _ = problem.triplet
        if len(entries) == 1:
            return Contender(lambda: self.gemm(problem, [trial.a, trial.b, trial.c], beta=1))

        products = device.empty((len(entries), m, n), problem.dtype)
        indices = np.stack([entries[:, 0], entries[:, 1], np.arange(len(entries))])
        arrays = zip((trial.a, trial.b, products), indices, problem.block_sizes, strict=True)
        pointers = [
            device.upload(array.pointer + index * size * problem.itemsize)
            for array, index, size in arrays
        ]

        def result() -> NDArray[Any]:
            c = trial.host_c.copy()
            add_blocks(c, entries[:, 2], device.download(products))
            return c

        return Contender(lambda: self.gemm(problem, pointers, 0, len(entries)), result)


class Cublas(GpuBlas):
    name = "cuBLAS"

    def __init__(self, device: Device, pathfinder: Any) -> None:
        super().__init__(device)
        self._handle = c_void_p()
        try:
            self._library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        except (RuntimeError, OSError) as error:
            raise DeviceError(
                "cuBLAS was not found; set $CUDA_HOME, or: pip install nvidia-cublas"
            ) from error
        self._call("cublasCreate_v2", byref(self._handle))

    def _gemm(self, letter: str, is_batched: bool, ops: tuple[str, str], *arguments: Any) -> None:
        name = f"cublas{letter}gemm{'Batched' if is_batched else '_v2'}"
        self._call(name, self._handle, *map(OPS.index, ops), *arguments)

    def strided(self, a: Array, b: Array, c: Array) -> Callable[[], None]:
        """Return a call that starts c = a @ b, for arrays of shape (count, rows, columns)."""
        (count, m, k), n, plain = a.shape, b.shape[2], OPS.index("N")
        alpha, beta = (np.array([factor], c.dtype).ctypes for factor in (1, 0))
        return partial(
            self._call, f"cublas{BLAS_LETTERS[c.dtype.name].upper()}gemmStridedBatched",
            self._handle, plain, plain, n, m, k,
            alpha, c_void_p(b.pointer), n, c_longlong(k * n),
            c_void_p(a.pointer), k, c_longlong(m * k),
            beta, c_void_p(c.pointer), n, c_longlong(m * n), count,
        )  # fmt: skip

    def grouped(self, arrays: Sequence[Array], tasks: NDArray[np.int64]) -> Callable[[], None]:
        """Return a call that stores the products of tasks, none empty and no two with one c."""
        dtype = arrays[0].dtype
        if dtype.kind == "c":
            raise SmmTypeError("cuBLAS has no grouped GEMM for complex numbers")
        tasks = tasks.take(np.lexsort(tasks[:, :3].T), axis=0)
        firsts = np.flatnonzero(np.diff(tasks[:, :3], axis=0, prepend=0).any(axis=1))
        shapes, counts = tasks[firsts, :3], np.diff(firsts, append=len(tasks))
        offsets = tasks[:, 3:].T
        # Only the lists of pointers are on the device.
        pointers = [
            self._device.upload(array.pointer + offset * dtype.itemsize)
            for array, offset in zip(arrays, offsets, strict=True)
        ]
        m, n, k, sizes, plain = (
            np.array(column, np.intc).ctypes
            for column in (*shapes.T, counts, [OPS.index("N")] * len(shapes))
        )
        alpha, beta = (np.full(len(shapes), factor, dtype).ctypes for factor in (1, 0))
        name = f"cublas{BLAS_LETTERS[dtype.name].upper()}gemmGroupedBatched"

        def call() -> None:
            a, b, c = (c_void_p(each.pointer) for each in pointers)
            self._call(
                name, self._handle, plain, plain, n, m, k, alpha, b, n, a, k, beta, c, n,
                len(shapes), sizes,
            )  # fmt: skip

        return call

    def _call(self, name: str, *arguments: Any) -> None:
        if not hasattr(self._library, name):
            raise DeviceError(f"this cuBLAS has no {name}; install a newer one")
        with self._device.current():
            status = getattr(self._library, name)(*arguments)
        if status:
            raise DeviceError(f"{name} failed with status {status}")


class Hipblas(GpuBlas):
    name = "hipBLAS"

    def __init__(self, device: Device) -> None:
        from smm._devices.hip import runtime

        super().__init__(device)
        self._runtime = runtime
        with device.current():
            self._handle = runtime.call_blas("hipblasCreate")

    def _gemm(self, letter: str, is_batched: bool, ops: tuple[str, str], *arguments: Any) -> None:
        runtime, name = self._runtime, f"hipblas{letter}gemm{'Batched' * is_batched}"
        with self._device.current():
            runtime.call_blas(name, self._handle, *map(runtime.blas_operation, ops), *arguments)
