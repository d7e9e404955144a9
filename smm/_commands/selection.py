"""The arguments by which every command chooses its triplets and kernels."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from smm._bench.inputs.cells import shown
from smm._bench.inputs.files import CaseRow, autotuned_triplets, read_cases, read_triplets
from smm._bench.inputs.triplets import parse_groups, parse_triplet
from smm._bench.reports import one_line
from smm._bench.trials import Case
from smm._bench.workloads import WORKLOADS
from smm._core.checks import DTYPES
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_ENTRIES, MAX_TRIPLETS
from smm._stacks.problem import LAYOUTS, OPS, Triplet, dbcsr_problem, make_problem

FILE = click.Path(dir_okay=False, path_type=Path)

_OP, _OP_NAMES = click.Choice(OPS, case_sensitive=False), f"[{'|'.join(OPS)}]"
_PREDICTED_SAMPLE, _LARGEST_PREDICTED = 20, 80

seed_option = click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    metavar="S",
    help="Seeds all that is drawn at random.",
)
dtype_option = click.option(
    "--dtype", type=click.Choice(DTYPES, case_sensitive=False), default="float64", show_default=True
)
atomic_option = click.option(
    "--atomic", is_flag=True, help="Allow atomic adds; the default is deterministic."
)

_OPTIONS = (
    click.argument("names", nargs=-1, metavar="[autotuned | predicted | MxNxK]..."),
    click.option("--triplets", "triplet_files", type=FILE, multiple=True,
                 help="A file with one triplet a line, or DBCSR's parameters_*.json."),
    click.option("--sizes", multiple=True, metavar="GROUPS",
                 help='Every combination within each group, as in "23, 5 13".'),
    click.option("--cases", "case_files", type=FILE, multiple=True,
                 help="A CSV file of m, n and k, with settings such as dtype for each row."),
    click.option("--sample", type=click.IntRange(1, MAX_TRIPLETS), metavar="N",
                 help="Keep a random N of the triplets."),
    seed_option,
    dtype_option,
    click.option("--op-a", type=_OP, metavar=_OP_NAMES,
                 help="T transposes a, and C conjugates too."),
    click.option("--op-b", type=_OP, metavar=_OP_NAMES, help="The same for b."),
    click.option("--layout", type=click.Choice(LAYOUTS), default="native",
                 help="dbcsr is flat, column-major and always atomic."),
    atomic_option,
)  # fmt: skip

device_option = click.option(
    "--device",
    metavar="D",
    help="cpu, cuda, hip, or a numbered GPU such as cuda:1.  "
    "[default: $SMM_DEVICE, an NVIDIA GPU, or the CPU]",
)
workload_option = click.option(
    "--workload",
    type=click.Choice(WORKLOADS),
    default="standard",
    show_default=True,
    help="The stack to time on.",
)
entries_option = click.option(
    "--entries",
    type=click.IntRange(1, MAX_ENTRIES),
    metavar="N",
    help="The length of the stack; 1 is a plain GEMM.",
)


@dataclass(frozen=True)
class Selection:
    """The arguments as they were given."""

    names: tuple[str, ...]
    triplet_files: tuple[Path, ...]
    sizes: tuple[str, ...]
    case_files: tuple[Path, ...]
    sample: int | None
    seed: int
    dtype: str
    op_a: str | None
    op_b: str | None
    layout: str
    atomic: bool

    @property
    def files(self) -> tuple[Path, ...]:
        return self.triplet_files + self.case_files

    @property
    def title(self) -> str:
        """Empty if nothing was chosen."""
        return one_line(" ".join((*self.names, *self.sizes, *map(str, self.files))))

    def cases(self, entries: int | None = None) -> list[Case]:
        """Return the chosen cases, once each, in the order given."""
        if not self.title:
            raise click.UsageError(
                "no triplets were chosen; name autotuned, predicted or triplets such as 23x23x23, "
                "or use --triplets, --sizes or --cases"
            )
        triplets = [triplet for name in self.names for triplet in self._named(name)]
        triplets += [triplet for path in self.triplet_files for triplet in read_triplets(path)]
        triplets += [triplet for groups in self.sizes for triplet in parse_groups(groups)]
        rows = [CaseRow(triplet) for triplet in dict.fromkeys(triplets)]
        rows += [row for path in self.case_files for row in read_cases(path)]
        if self.sample is not None and self.sample < len(rows):
            kept = random.Random(self.seed).sample(range(len(rows)), self.sample)
            rows = [rows[index] for index in sorted(kept)]
        return [self._case(row, entries) for row in rows]

    def _named(self, name: str) -> list[Triplet]:
        if name == "autotuned":
            return autotuned_triplets()
        if name == "predicted":
            return predicted_triplets(self.sample or _PREDICTED_SAMPLE, self.seed)
        if name in ("pack", "unpack", "matmul", "once", "bmm", "tasks"):
            raise SmmValueError(f"{name} must be smm-timer's first argument")
        if name.isdecimal():
            raise SmmValueError(
                f'{shown(name)} is one size; write a triplet as 5x5x5, or groups as --sizes "5 13"'
            )
        if not name[:1].isdecimal():
            raise SmmValueError(
                f"{shown(name)} is not autotuned, predicted or a triplet such as 23x23x23; a file "
                "goes after --triplets"
            )
        return [parse_triplet(name)]

    def _case(self, row: CaseRow, entries: int | None) -> Case:
        dtype = row.dtype or self.dtype
        op_a = row.op_a or _op(row.trans_a, self.op_a)
        op_b = row.op_b or _op(row.trans_b, self.op_b)
        atomic = row.schedule == "atomic" if row.schedule else self.atomic
        if (row.layout or self.layout) == "native":
            problem = make_problem(row.triplet, dtype, op_a, op_b, not atomic)
        elif op_a == "N" and (op_b == "N" or row.op_b == "T"):  # Reports call its B transposed.
            problem = dbcsr_problem(row.triplet, dtype)
        else:
            raise SmmValueError("DBCSR's layout has no choice of transposes; leave them out")
        return Case(problem, row.entries or entries, row.tune)


def selection_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command the shared arguments, as one `selection`."""

    @functools.wraps(command)
    def with_selection(**options: Any) -> int:
        names = (field.name for field in dataclasses.fields(Selection))
        selection = Selection(**{name: options.pop(name) for name in names})
        return command(selection=selection, **options)

    for option in reversed(_OPTIONS):
        with_selection = option(with_selection)
    return with_selection


def predicted_triplets(count: int, seed: int) -> list[Triplet]:
    """Return a sample of the triplets up to 80 that are not in autotuned.txt."""
    tuned, side = set(autotuned_triplets()), _LARGEST_PREDICTED
    numbers = random.Random(seed).sample(range(side**3), min(side**3, count + len(tuned)))
    drawn = (Triplet(x // side**2 + 1, x // side % side + 1, x % side + 1) for x in numbers)
    return sorted([triplet for triplet in drawn if triplet not in tuned][:count], key=math.prod)


def _op(transposed: bool | None, given: str | None) -> str:
    if transposed is None:
        return given or "N"
    return "T" if transposed else "N"
