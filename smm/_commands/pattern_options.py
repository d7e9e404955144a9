"""The arguments that choose block patterns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from smm._bench.inputs.cells import parse_count
from smm._bench.patterns import GENERATED, BlockPattern, generate_pattern, read_pattern
from smm._core.errors import SmmValueError
from smm._core.limits import MAX_DIMENSION

_GPU_ROWS, _CPU_ROWS, _MOST_ROWS = 1728, 216, 1_000_000


def _sizes(context: Any, parameter: Any, text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    return tuple(parse_count("--block-sizes", word, MAX_DIMENSION) for word in words)


_names_argument = click.argument(
    "names",
    nargs=-1,
    metavar=f"[PATTERN.npz | {' | '.join(GENERATED)}]...",
    callback=lambda context, parameter, names: names or ("solid",),
)
_rows_option = click.option(
    "--rows",
    type=click.IntRange(1, _MOST_ROWS),
    metavar="N",
    help="The block rows of a generated pattern.  "
    f"[default: {_GPU_ROWS} on a GPU, {_CPU_ROWS} on the CPU]",
)
_sizes_option = click.option(
    "--block-sizes",
    default="",
    callback=_sizes,
    metavar="13,26",
    help="The sizes of a generated pattern's blocks.",
)


def pattern_options(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command `names`, `rows` and `block_sizes`."""
    return _names_argument(_rows_option(_sizes_option(command)))


def chosen_patterns(
    names: Sequence[str], rows: int | None, sizes: tuple[int, ...], seed: int, *, is_host: bool
) -> list[BlockPattern]:
    for name in names:
        if name not in GENERATED and not Path(name).exists():
            raise SmmValueError(f"{name} is neither a file nor one of {', '.join(GENERATED)}")
    count = rows or (_CPU_ROWS if is_host else _GPU_ROWS)
    return [
        generate_pattern(name, count, sizes or GENERATED[name], seed)
        if name in GENERATED
        else read_pattern(Path(name))
        for name in names
    ]
