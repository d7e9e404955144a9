"""GFLOP/s against block size, beside the baselines and under the device's limits."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from smm._bench.baselines import require
from smm._bench.ceilings import Ceilings
from smm._bench.reports import COMPARED, rivals
from smm._bench.sweep import Result
from smm._core.errors import SmmValueError
from smm._stacks.problem import Problem

FORMATS = ("png", "svg", "pdf")
_COLOURS = {"smm": "#0072b2", COMPARED: "#d55e00", "blas": "#009e73", "torch": "#cc79a7"}


def check_can_plot(path: Path) -> None:
    """Fail before a sweep, not after it."""
    if _format(path) not in FORMATS:
        raise SmmValueError(f"--plot is {path}; end its name with .{', .'.join(FORMATS)}")
    require("matplotlib", "matplotlib", "--plot")


def draw(
    path: Path,
    results: Sequence[Result],
    compared: Mapping[Problem, float],
    ceilings: Ceilings,
    title: str,
    labels: Mapping[str, str],
) -> bytes:
    """Return the picture, in the format that its name calls for."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    series: dict[str, list[tuple[float, float]]] = {}
    memory_bound = []
    for result in results:
        outcome, size = result.outcome, math.cbrt(math.prod(result.problem.triplet))
        for name, each in {"smm": outcome, **rivals(result, compared)}.items():
            if each.gflops:
                series.setdefault(name, []).append((size, each.gflops))
        if outcome.gflops and outcome.gbytes_per_second:
            intensity = outcome.gflops / outcome.gbytes_per_second
            memory_bound.append((size, intensity * ceilings.gbytes_per_second))

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    # Only cubes lie on one curve.
    are_cubes = all(len(set(result.problem.triplet)) == 1 for result in results)
    for name, points in series.items():
        style = "o-" if are_cubes else "o"
        colour, order = _COLOURS.get(name, "#e69f00"), 3 if name == "smm" else 2
        label = _plain(labels.get(name, name))
        _plot(axes, points, style, color=colour, label=label, markersize=3, zorder=order)
    label = f"every operand from memory, at {ceilings.gbytes_per_second:,.0f} GB/s"
    _plot(axes, memory_bound, "--" if are_cubes else "_", color="grey", label=label)
    label = f"arithmetic limit, {ceilings.gflops:,.0f} GFLOP/s"
    axes.axhline(ceilings.gflops, color="grey", linestyle=":", label=label)

    axes.set(title=_plain(title), xscale="log", yscale="log", ylabel="GFLOP/s")
    axes.set_xlabel("block size" if are_cubes else "block size (cube root of mnk)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
        axis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", fontsize="small")
    picture = io.BytesIO()
    figure.savefig(picture, format=_format(path), dpi=120)
    return picture.getvalue()


def _plot(axes: Any, points: list[tuple[float, float]], style: str, **options: Any) -> None:
    if points:
        axes.plot(*zip(*sorted(points), strict=True), style, linewidth=1.2, **options)


def _format(path: Path) -> str:
    return path.suffix[1:].lower()


def _plain(text: str) -> str:
    """Keep Matplotlib from reading a file's name as a formula, or as a hidden label."""
    return " " * text.startswith("_") + text.replace("$", r"\$")
