"""The library's kernels: one for each listed shape, and general ones that take any shape."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from smm._codegen.engines import WarpTile, engines_for_shape
from smm._codegen.rendering import render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.limits import MAX_DIMENSION
from smm._layout.patches import transposing_lanes
from smm._layout.transposition import GPU_GROUP_BYTES, GPU_PATCH_BYTES, transposing_kernel
from smm._library.interface import TYPES, ElementType
from smm._stacks.kernels.cpu import CpuConfig
from smm._stacks.kernels.direct import Direct
from smm._stacks.kernels.family import KernelConfig, Parameters, render_kernel
from smm._stacks.kernels.gpu import GpuConfig, GpuParameters
from smm._stacks.problem import Problem, Triplet, dbcsr_problem
from smm._stacks.sources import choose_offline

DBCSR_MAX_KERNEL_DIM = 80
"""DBCSR leaves B untransposed if n or k is larger."""

_GPU_TILES = (8, 16, 24, 32)
_GPU_SUM_REGISTERS, _GPU_K_TILE_REGISTERS, _GPU_K_TILE_STEPS = 72, 64, 4
_GPU_CHUNK, _GPU_WARPS = 4, 4
_CPU_TILE_COLUMNS = 64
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
    """Return the kernels for unlisted shapes, by type, and their sources."""
    if target.platform == "c":
        return [_general_for_cpu(element, target) for element in TYPES]
    return [each for element in TYPES for each in _general_for_gpu(element, target)]


def _general_for_cpu(element: ElementType, target: Target) -> tuple[StackKernel, str]:
    name, vectors = f"smm_general_{element.dtype}", 4 if target.vector_registers > 16 else 2
    columns_of_sums = _CPU_TILE_COLUMNS * element.itemsize // element.real_bytes
    workspace_bytes = columns_of_sums * vectors * target.vector_bytes
    source = render(
        "library/cpu_general",
        name,
        target,
        type=element,
        vectors=vectors,
        tile_columns=_CPU_TILE_COLUMNS,
    )
    return StackKernel(name, element, Triplet(0, 0, 0), (workspace_bytes,)), source.text


def _general_for_gpu(element: ElementType, target: Target) -> Iterable[tuple[StackKernel, str]]:
    """Yield a kernel for each size of tile, laid out as a direct kernel for one such tile."""
    for side in _GPU_TILES:
        cube = dbcsr_problem(Triplet(side, side, side), element.dtype)
        engine = engines_for_shape(*cube.triplet, cube.numpy_dtype, target)[0]
        tile = WarpTile(engine, side // engine.rows, side // engine.columns)
        is_exact = tile.rows == tile.columns == side
        if not is_exact or tile.accumulator_registers > _GPU_SUM_REGISTERS:
            continue
        steps = max(1, min(_GPU_K_TILE_STEPS, _GPU_K_TILE_REGISTERS // tile.step_registers))
        problem = dbcsr_problem(Triplet(side, side, steps * engine.step), element.dtype)
        parameters = Direct(
            _GPU_CHUNK, engine.name, side, side, problem.triplet.k, 1, 1, _GPU_WARPS
        )
        # It adds from its registers.
        config = parameters.config(problem, target, stages_adds=False)
        name = f"smm_general_{element.dtype}_{side}"
        source = render(
            "library/gpu_general",
            name,
            target,
            dtype=element.dtype,
            config=config,
            **config.rendering,
        )
        row = StackKernel(name, element, Triplet(side, side, 0), _numbers(config, parameters))
        yield row, _with_entry(source, target)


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
