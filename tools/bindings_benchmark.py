"""Time products and a density matrix from host to host, from Fortran beside Python.

Each round builds two matrices from block CSR, computes, and reads the result back into arrays that
are reused. Fortran has column-major blocks and one-based indices, and Python has its own.
"""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from density_benchmark import insulator

import smm
from smm._bench.measuring import wall_milliseconds
from smm._bench.reports import figure
from smm._bindings.blocks import read_back
from smm._commands.pattern_options import chosen_patterns, pattern_options
from smm._commands.running import Command
from smm._commands.selection import device_option
from smm._devices.device import Device
from smm._devices.registry import chosen_device

_ROUNDS, _EPS = 5, 1e-6


@dataclass
class Job:
    """The square of one matrix, or with `occupied` the density matrix of H and S."""

    name: str
    matrices: list[tuple[Any, ...]]
    """The arguments of `from_blocks`."""
    occupied: int = 0
    band_energy: float = 0


class Contest:
    """Once it is made, both sides have run once, and wait to be timed."""

    def __init__(self, job: Job, device: Device, driver: Path, file: Path) -> None:
        self._job, self._device, self._out = job, device, None
        self._write(file)
        command = [str(driver), str(file), device.name, str(_ROUNDS)]
        pipe = subprocess.PIPE
        self._fortran = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self._in_python()
        if not (self._fortran.stdout and self._fortran.stdout.readline()):
            raise click.ClickException(f"{job.name}: the Fortran program has failed")

    def timed(self) -> str:
        job, python = self._job, wall_milliseconds(self._device, self._in_python, _ROUNDS)
        fortran, error = map(float, self._fortran.communicate("\n")[0].split())
        if job.occupied:
            error = (2 * error - job.band_energy) / job.occupied
        if not abs(error) < (10 * _EPS if job.occupied else 1e-12):
            raise click.ClickException(f"{job.name}: Fortran's result is off by {error:.1e}")
        return (
            f"{job.name} fortran_ms {figure(fortran)} python_ms {figure(python)} "
            f"ratio {fortran / python:.2f} error {error:.1e}"
        )

    def _built(self, place: int) -> smm.BlockMatrix:
        return smm.BlockMatrix.from_blocks(*self._job.matrices[place], device=self._device.name)

    def _in_python(self) -> None:
        A, B, occupied = self._built(0), self._built(-1), self._job.occupied
        if occupied:
            result = smm.linalg.density_matrix(A, B, n_occupied=occupied, eps=_EPS).density
        else:
            result = A @ B
        self._out = result.to_blocks(self._out)[-1]

    def _write(self, path: Path) -> None:
        sizes = np.asarray(self._job.matrices[0][0], np.int32)
        arrays: list[Any] = [np.array([self._job.occupied, _EPS]), np.int32(len(sizes)), sizes]
        for place, (*_, indptr, indices, data) in enumerate(self._job.matrices):
            csr = np.empty(len(indptr), np.int32), np.empty(len(indices), np.int32), 0 * data
            read_back(self._built(place), *csr, base=1, column_major=True)
            arrays += [np.array([len(indices), len(data)]), *csr]
        with path.open("wb") as file:
            for each in arrays:
                file.write(each.data)


def build_driver(folder: Path) -> Path:
    source, driver = Path(__file__).with_name("bindings_driver.f90"), folder / "driver"
    for command in [
        ("smm-generate", "--bindings", folder),
        ("cmake", "-S", folder, "-B", folder),
        ("cmake", "--build", folder, "--target", "smm_matrices_fortran"),
        ("gfortran", "-O2", f"-I{folder}/modules", source, "-o", driver, f"-L{folder}",
         f"-Wl,-rpath,{folder}", "-lsmm_matrices_fortran", "-lsmm_matrices"),
    ]:  # fmt: skip
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return driver


@click.command(cls=Command, help=__doc__)
@pattern_options
@click.option("--side", type=click.IntRange(5, 100), help="Also density_benchmark.py's insulator.")
@device_option
def main(
    names: tuple[str, ...],
    rows: int | None,
    block_sizes: tuple[int, ...],
    side: int | None,
    device: str | None,
) -> int:
    home = chosen_device(device)
    patterns = chosen_patterns(names, rows, block_sizes, 0, is_host=home.is_host)
    jobs = [Job(each.name, [each.filled("float64", 0)]) for each in patterns]
    if side:
        H, S, molecules, energy = insulator(side, "cpu")
        jobs.append(Job("density", [H.to_blocks(), S.to_blocks()], 4 * molecules, energy))
    click.echo(f"# {home.describe()}")
    with tempfile.TemporaryDirectory() as folder:
        driver = build_driver(Path(folder))
        for job in jobs:
            click.echo(Contest(job, home, driver, Path(folder, "job")).timed())
    return 0


if __name__ == "__main__":
    main()
