"""A sweep's results as lines for people, and as JSON and CSV for programs."""

import csv
import io
import json
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from smm._bench.inputs.files import Speed
from smm._bench.sweep import Outcome, Result
from smm._stacks.problem import Problem, Triplet

FORMAT_VERSION = 1
COMPARED = "compare"
"""The name of the speeds from `--compare`, among the baselines."""


def figure(value: float) -> str:
    """Return a speed or a time with one decimal, or more to keep three digits."""
    return f"{value:.{max(1, 2 - math.floor(math.log10(value)))}f}"


def one_line(text: str) -> str:
    """Keep a message or a user's text from starting a line that a script would misread."""
    return " ".join(text.split())


def kind(problem: Problem) -> str:
    """Return all but the triplet, as in "float64, NT, atomic"."""
    ops = "DBCSR's layout" if problem.dbcsr else problem.op_a + problem.op_b
    return f"{problem.dtype}, {ops}, {problem.schedule}"


def match_speeds(
    speeds: Sequence[Speed], problems: Iterable[Problem]
) -> tuple[dict[Problem, float], list[str]]:
    """Return the speed to compare each problem with, and what a reader must know of them.

    That is the row with the problem's settings, or else the triplet's only row.
    """
    by_triplet: dict[Triplet, list[Speed]] = {}
    for speed in speeds:
        by_triplet.setdefault(speed.triplet, []).append(speed)
    compared, differences = {}, set[str]()
    for problem in problems:
        rows, own = by_triplet.get(problem.users_triplet, []), problem.description.items()
        rows = [row for row in rows if row.settings.items() <= own] or rows
        if len(rows) == 1:
            compared[problem] = rows[0].gflops
            differences |= {f"{key} {value}" for key, value in rows[0].settings.items() - own}
    notes = [f"the file's speeds are for {', '.join(sorted(differences))}"] if differences else []
    return compared, notes if compared else ["the file has no speed for any of these cases"]


def rivals(result: Result, compared: Mapping[Problem, float]) -> dict[str, Outcome]:
    """Return everything that a result is shown beside."""
    speed = compared.get(result.problem)
    return {**result.baselines, **({COMPARED: Outcome(gflops=speed)} if speed else {})}


def result_line(result: Result, compared: Mapping[Problem, float], *, name_kind: bool) -> str:
    """Return the line that starts with OK or ERROR."""
    problem, outcome = result.problem, result.outcome
    words = ["OK" if outcome.ok else "ERROR", "{} x {} x {}".format(*problem.users_triplet)]
    if outcome.gflops is None:
        words.append(_fault(outcome))
    else:
        row = result_row(result, {})
        figures = {"GFlop/s": "gflops", "GB/s": "gbytes_per_second"}
        figures |= {key: key for key in ("time_us", "host_us", "plan_ms")}
        words += [f"{label} {figure(row[key])}" for label, key in figures.items() if row[key]]
        words += [f"max_error {outcome.max_error:.2g}", result.source]
        for name, rival in rivals(result, compared).items():
            if rival.gflops is None:
                words.append(f"| {name} {_fault(rival)}")
            else:
                words.append(
                    f"| {name} {figure(rival.gflops)} {outcome.gflops / rival.gflops:.2f}x"
                )
    if name_kind:
        words.append(f"({kind(problem)})")
    return " ".join(words)


def summary_lines(results: Sequence[Result], compared: Mapping[Problem, float]) -> Iterator[str]:
    """Yield the geometric means of the speeds, and of each ratio."""
    speeds = [result.outcome.gflops for result in results if result.outcome.gflops]
    if len(speeds) > 1:
        yield f"# Geometric mean: {figure(statistics.geometric_mean(speeds))} GFLOP/s"
    ratios: dict[str, list[tuple[float, Triplet]]] = {}
    for result in results:
        for name, rival in rivals(result, compared).items():
            if result.outcome.gflops and rival.gflops:
                ratio = result.outcome.gflops / rival.gflops
                ratios.setdefault(name, []).append((ratio, result.problem.users_triplet))
    for name, pairs in ratios.items():
        yield ratio_line(name, pairs)


def ratio_line(name: str, pairs: Sequence[tuple[float, Any]]) -> str:
    """Sum up the ratios to a baseline, each with the case that it is for."""
    mean = statistics.geometric_mean(ratio for ratio, _ in pairs)
    (lowest, where), ahead = min(pairs), sum(ratio > 1 for ratio, _ in pairs)
    return (
        f"# Ratio to {name}: geometric mean {mean:.3f}, ahead on {ahead} of {len(pairs)}, "
        f"lowest {lowest:.2f} at {where}"
    )


def result_row(result: Result, compared: Mapping[Problem, float]) -> dict[str, Any]:
    """Return a result as JSON has it."""
    problem, outcome = result.problem, result.outcome
    row = {
        **problem.description,
        "ok": outcome.ok,
        "gflops": outcome.gflops,
        "source": result.source,
        "entries": result.entries,
        "gbytes_per_second": outcome.gbytes_per_second,
        "time_us": outcome.seconds and outcome.seconds * 1e6,
        "host_us": outcome.host_seconds and outcome.host_seconds * 1e6,
        "plan_ms": result.plan_seconds and result.plan_seconds * 1e3,
        "max_error": outcome.max_error if math.isfinite(outcome.max_error or 0) else None,
        "failure": outcome.failure,
        "parameters": result.parameters,
    }
    for name, rival in rivals(result, compared).items():
        row[f"{name}_gflops"] = rival.gflops
        row[f"{name}_ratio"] = outcome.gflops and rival.gflops and outcome.gflops / rival.gflops
    return row


def json_text(about: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> str:
    return json.dumps({"version": FORMAT_VERSION, **about, "results": rows}, indent=1) + "\n"


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return the rows without their messages, parameters and single ranks."""
    keys = dict.fromkeys(key for row in rows for key in row)
    left_out = ("failure", "parameters", "by_rank")
    columns = [*(key for key in keys if not key.endswith(left_out)), "version"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: _as_text(row[key]) for key in row} | {"version": FORMAT_VERSION})
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """Keep a spreadsheet from taking a user's file name for a formula."""
    is_formula = isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@")
    return f"'{value}" if is_formula else value


def _fault(outcome: Outcome) -> str:
    if outcome.failure is None:
        return f"max_error {outcome.max_error:.2g}"
    return f"failed: {one_line(outcome.failure)}"
