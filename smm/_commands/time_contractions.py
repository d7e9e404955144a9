"""smm-timer einsum."""

from pathlib import Path

import click
import numpy as np

from smm._bench.calls import contractions
from smm._bench.calls.generated import CONTRACTIONS
from smm._bench.inputs.contractions import Contraction, read_contraction
from smm._bench.inputs.tasks import TaskList, fused
from smm._commands.running import Command
from smm._commands.timing_calls import Run, run_options
from smm._core.errors import SmmError, SmmValueError
from smm._tensor.subscripts import parse_subscripts


def _case(name: str, seed: int) -> tuple[Contraction, TaskList]:
    if name in CONTRACTIONS:
        contraction = CONTRACTIONS[name](np.random.default_rng(seed))
    elif Path(name).suffix or Path(name).exists():
        contraction = read_contraction(Path(name))
    else:
        raise SmmValueError(f"{name} is not a file or one of {', '.join(CONTRACTIONS)}")
    try:
        parse_subscripts(contraction.subscripts)
        return contraction, fused(contraction)
    except SmmError as error:
        raise SmmValueError(f"{name}: {error}") from None


@click.command(cls=Command)
@click.argument("names", nargs=-1, metavar=f"[CONTRACTION.npz | {' | '.join(CONTRACTIONS)}]...")
@run_options(contractions.MODE)
def main(run: Run, names: tuple[str, ...]) -> int:
    """Check and time plan_einsum and einsum; by default, on the generated contractions."""
    cases = {name: _case(name, run.seed) for name in names or CONTRACTIONS}
    return run(
        lambda setting: [
            contractions.entrant(setting, Path(name).name, *case) for name, case in cases.items()
        ],
        inputs=map(Path, names),
    )
