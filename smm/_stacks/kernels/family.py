"""What every kernel family provides: a few free parameters, and the numbers that follow."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from smm._codegen.rendering import digest, render
from smm._codegen.source import Source
from smm._codegen.targets import Target
from smm._core.checks import BLAS_LETTERS
from smm._core.errors import UnfitError
from smm._core.memo import remembered
from smm._stacks.problem import Problem


def knob(*steps: Any) -> Any:
    """Declare a parameter with the values it may take, in the order that the tuner walks them."""
    return dataclasses.field(metadata={"steps": steps})


@dataclass(frozen=True)
class KernelConfig(ABC):
    """Every number that a template needs beyond the problem. Equal ones give equal code."""

    @property
    @abstractmethod
    def rendering(self) -> dict[str, Any]:
        """The arguments of `render` that follow from it."""

    @property
    @abstractmethod
    def geometry(self) -> dict[str, int]:
        """What someone who calls the kernel without smm must know."""

    @property
    def traits(self) -> tuple[float, ...]:
        """Positive numbers whose ratios say how differently two kernels of a family work."""
        return ()


@dataclass(frozen=True)
class Parameters(ABC):
    """The free parameters of one family. A new algorithm is a subclass and a template."""

    family: ClassVar[str]
    """The family's name in tables, and the stem of its template."""
    launch_knobs: ClassVar[tuple[str, ...]] = ()
    """The parameters that change how a kernel is launched, but not its code."""

    @abstractmethod
    def config(self, problem: Problem, target: Target) -> KernelConfig:
        """Derive the template's numbers, or raise `UnfitError`."""

    @classmethod
    @abstractmethod
    def guesses(cls, problem: Problem, target: Target) -> Sequence[Self]:
        """Return a few promising settings, best first; none if the family is out of its range."""

    def for_runs(self, mean_length: float) -> Self:
        """Return these parameters adjusted to a stack whose runs have this mean length."""
        return self

    @classmethod
    def knobs(cls) -> dict[str, tuple[Any, ...]]:
        """Return the values that each parameter may take."""
        return {field.name: field.metadata["steps"] for field in dataclasses.fields(cls)}

    def neighbours(self, problem: Problem, target: Target) -> Iterator[Self]:
        """Yield the nearest settings that give other code, in each direction of each knob."""
        here = self.config(problem, target)
        for name, steps in self.knobs().items():
            place = steps.index(getattr(self, name))
            for direction in (steps[place + 1 :], steps[:place][::-1]):
                for step in () if name in self.launch_knobs else direction:
                    other = dataclasses.replace(self, **{name: step})
                    kernel = Kernel.if_fit(problem, target, other)
                    if kernel and kernel.config != here:
                        yield other
                        break


@dataclass(frozen=True)
class Kernel:
    """A family's parameters, applied to one problem on one target."""

    problem: Problem
    target: Target
    parameters: Parameters
    hinted: bool = False
    """Whether entries mark the blocks that the cache need not keep. See `_stacks/hints.py`.

    On the CPU: whether blocks of c are fetched ahead too, which pays if each has one entry.
    """
    padded: bool = False
    """Whether segments of zeros may fill up the table."""
    config: KernelConfig = dataclasses.field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", self.parameters.config(self.problem, self.target))

    @classmethod
    def if_fit(cls, problem: Problem, target: Target, parameters: Parameters) -> "Kernel | None":
        try:
            return cls(problem, target, parameters)
        except UnfitError:
            return None

    def relaunches(self, reach: int) -> Iterator["Kernel"]:
        """Yield this code under the launch settings up to `reach` steps away."""
        for name, steps in self.parameters.knobs().items():
            if name in self.parameters.launch_knobs:
                place = steps.index(getattr(self.parameters, name))
                for step in steps[max(0, place - reach) : place + reach + 1]:
                    parameters = dataclasses.replace(self.parameters, **{name: step})
                    yield dataclasses.replace(self, parameters=parameters)

    @remembered
    def source(self) -> Source:
        family = self.parameters.family
        return _render_kernel(
            family, self.problem, self.target, self.config, self.hinted, self.padded
        )

    @property
    def behaviour(self) -> tuple[KernelConfig, tuple[int, ...]]:
        """Equal for two kernels of one problem exactly when they run alike."""
        parameters = self.parameters
        return self.config, tuple(getattr(parameters, name) for name in parameters.launch_knobs)


def render_kernel(kernel: Kernel) -> Source:
    """Render a stack kernel."""
    return kernel.source


def kernel_stem(problem: Problem) -> str:
    """Return a name for a problem, such as smm_d_23x23x23_nn_atomic."""
    triplet, letter = problem.users_triplet, BLAS_LETTERS[problem.dtype]
    if problem.dbcsr:
        return f"smm_{letter}_{triplet}_dbcsr"
    return f"smm_{letter}_{triplet}_{problem.op_a}{problem.op_b}_{problem.schedule}".lower()


@functools.lru_cache(maxsize=2048)
def _render_kernel(
    family: str, problem: Problem, target: Target, config: KernelConfig, hinted: bool, padded: bool
) -> Source:
    name = (
        f"{kernel_stem(problem)}_{family}_{digest(config)}"
        + "_hinted" * hinted
        + "_padded" * padded
    )
    return render(
        f"stacks/{family}", name, target, dtype=problem.dtype, problem=problem, config=config,
        hinted=hinted, padded=padded, **config.rendering,
    )  # fmt: skip
