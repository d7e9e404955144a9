"""The library's kernels: one for each listed shape, and general ones that take any shape."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from smm._codegen.engines import WarpTile, engines_for_shape
from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.limits import MAX_DIMENSION
from smm._grouped import atomic
from smm._grouped.cpu_kernel import cpu_arithmetic
from smm._grouped.sizes import ANY
from smm._grouped.warp_tiles import Variant, warp_primitives
from smm._layout.patches import transposing_lanes
from smm._layout.transposition import GPU_GROUP_BYTES, GPU_PATCH_BYTES, transposing_kernel
from smm._library.interface import TYPES, ElementType
from smm._stacks.kernels.cpu import CpuConfig
from smm._stacks.kernels.family import KernelConfig, Parameters, render_kernel
from smm._stacks.kernels.gpu import GpuConfig, GpuParameters
from smm._stacks.problem import Problem, Triplet
from smm._stacks.sources import choose_offline

DBCSR_MAX_KERNEL_DIM = 80
"""DBCSR leaves B untransposed if n or k is larger."""

_GPU_WARPS, _GPU_SUM_REGISTERS, _GPU_LOAD_REGISTERS = 4, 72, 72
_CPU_SUMS_BYTES = 128 * 1024
_TRANSPOSED_AT_ONCE = {
    "groups": GPU_GROUP_BYTES,
    "save": GPU_PATCH_BYTES,
    "patches": GPU_PATCH_BYTES,
}


@dataclass(frozen=True)
class StackKernel:
    """A row of the library's table."""

    name: str
    type: ElementType
    triplet: Triplet
    numbers: tuple[int, ...]
    """The last fields of `struct Kernel`."""
    plain_b: bool = False
    origin: str = "general"

    @property
    def order(self) -> tuple[int, Triplet, bool]:
        return TYPES.index(self.type), self.triplet, self.plain_b


def with_plain_b(problem: Problem) -> list[Problem]:
    """Return a problem, and its twin for an untransposed B if DBCSR would call that."""
    _, n, k = problem.users_triplet
    return [problem, replace(problem, op_a="N")] if max(n, k) > DBCSR_MAX_KERNEL_DIM else [problem]


def listed_kernel(problem: Problem, target: Target) -> tuple[StackKernel, str]:
    """Return the kernel that `smm.dbcsr.process` would choose, and its source."""
    choice, plain_b = choose_offline(problem, target), problem.op_a == "N"
    source = render_kernel(choice.kernel)
    name = source.name + ("_plain_b" if plain_b else "")
    (element,) = (each for each in TYPES if each.dtype == problem.dtype)
    numbers = _numbers(choice.kernel.config, choice.kernel.parameters)
    row = StackKernel(name, element, problem.users_triplet, numbers, plain_b, choice.source)
    return row, _with_entry(
        replace(source, name=name, text=source.text.replace(source.name, name)), target
    )


def general_kernels(target: Target) -> list[tuple[StackKernel, str]]:
    """Return the kernels for any shapes and their sources, by type and then by kind."""
    kinds = [_general_for_cpu] if target.platform == "c" else [_for_gpu_tasks, _for_gpu_stacks]
    return [each for element in TYPES for kind in kinds for each in kind(element, target)]


def _general_for_cpu(element: ElementType, target: Target) -> Iterable[tuple[StackKernel, str]]:
    for kind, op_a in (("transposed_b", "T"), ("plain_b", "N")):
        name = f"smm_{element.letter}_general_{kind}"
        arithmetic = cpu_arithmetic(target, np.dtype(element.dtype), op_a)
        source = render(
            "library/cpu_tasks", name, target, dtype=element.dtype, arithmetic=arithmetic,
            sums_bytes=_CPU_SUMS_BYTES,
        )  # fmt: skip
        workspace_bytes = _CPU_SUMS_BYTES + arithmetic.workspace_bytes
        yield StackKernel(name, element, Triplet(0, 0, 0), (workspace_bytes,)), source.text


def _for_gpu_tasks(element: ElementType, target: Target) -> Iterable[tuple[StackKernel, str]]:
    dtype = np.dtype(element.dtype)
    for kind in ("rows", "light", "heavy"):
        name = f"smm_{element.letter}_general_{kind}"
        source = atomic.render_atomic(
            "library/gpu_tasks", name, target, dtype, is_heavy=kind == "heavy", op_b="N",
            weighted=False, op_a=None if kind == "rows" else "T",
            offset="long long" if kind == "rows" else "unsigned",
        )  # fmt: skip
        yield _gpu_row(source, element, target)


def _for_gpu_stacks(element: ElementType, target: Target) -> Iterable[tuple[StackKernel, str]]:
    """Yield a kernel for each size of tile that suits the type."""
    for side, batch, most_steps, chunk in target.fitted.stack_tiles:
        engine = engines_for_shape(side, side, side, np.dtype(element.dtype), target)[0]
        tile = WarpTile(engine, side // engine.rows, side // engine.columns)
        if not tile.rows == tile.columns == side or tile.accumulator_registers > _GPU_SUM_REGISTERS:
            continue
        steps = min(most_steps, _GPU_LOAD_REGISTERS // (batch * tile.step_registers))
        source = render(
            "library/gpu_stack", f"smm_{element.letter}_general_{side}", target,
            dtype=element.dtype, summed=engine.summed, threads=_GPU_WARPS * target.warp,
            uses=warp_primitives(engine, "atomic"),
            variant=Variant(ANY, ANY, ANY, tile, False, 0, 0, batch, steps),
        )  # fmt: skip
        yield _gpu_row(source, element, target, side, chunk)


def _gpu_row(
    source: Source, element: ElementType, target: Target, side: int = 0, chunk: int = 0
) -> tuple[StackKernel, str]:
    numbers = source.threads, source.threads // target.warp, source.shared_bytes, 1, 1, chunk
    row = StackKernel(source.name, element, Triplet(side, side, 0), numbers)
    return row, _with_entry(source, target)


def helper_kernels(target: Target) -> dict[str, str]:
    """Return the sources of the kernels for transposes and norms, by name."""
    itemsizes = sorted({element.itemsize for element in TYPES})
    if target.platform == "c":
        return {
            (name := f"smm_transpose_b{8 * size}"): render(
                "library/cpu_transpose", name, target, itemsize=size,
                lanes=transposing_lanes(MAX_DIMENSION, MAX_DIMENSION, size, target),
            ).text
            for size in itemsizes
        }  # fmt: skip
    sources = [render("library/norms", "smm_norms", target)]
    for size in itemsizes:
        sources += [
            transposing_kernel(target, size, kind, elements=most // size)
            for kind, most in _TRANSPOSED_AT_ONCE.items()
        ]
    return {source.name: _with_entry(source, target) for source in sources}


def _numbers(config: KernelConfig, parameters: Parameters) -> tuple[int, ...]:
    if isinstance(config, CpuConfig):
        return (config.workspace_bytes,)
    assert isinstance(config, GpuConfig)
    assert isinstance(parameters, GpuParameters)
    block = config.threads, config.warps, config.shared_bytes
    return *block, config.warp_tiles, config.split_k, parameters.chunk


def _with_entry(source: Source, target: Target) -> str:
    """Return a kernel's text, followed by the function through which the library reaches it."""
    template = "library/cpu_listed" if target.platform == "c" else "library/gpu_address"
    return render(template, source.name, target, text=source.text).text
