"""The results of contests, as lines for people."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from smm._bench.calls.contests import Mode
from smm._bench.reports import figure, one_line, ratio_line


def result_line(mode: Mode, title: str, row: Mapping[str, Any], baselines: Iterable[str]) -> str:
    """Return the line that starts with OK or ERROR."""
    if not row["ok"]:
        return one_line(f"ERROR {title} {row['failure']}")
    speed = _speed(mode, row)
    words = ["OK", title, mode.unit, figure(speed)]
    words += [f"{key} {figure(row[key])}" for key in mode.times]
    words += [f"{key} {row[key]}" for key in mode.counts]
    words.append(f"max_error {row['max_error']:.2g}")
    for name in baselines:
        if ratio := row[f"{name}_ratio"]:
            time = figure(row[f"{name}_ms"])
            words.append(f"| {name} {figure(speed / ratio)} {time} ms {ratio:.2f}x")
        else:
            words.append(f"| {name} failed: {row[f'{name}_failure']}")
    return one_line(" ".join(words))


def summary_lines(
    mode: Mode, results: Sequence[tuple[str, Mapping[str, Any]]], baselines: Iterable[str]
) -> Iterator[str]:
    """Yield the range of the speeds and the mean of each ratio, given each title and result."""
    speeds = [(_speed(mode, row), one_line(title)) for title, row in results if row["ok"]]
    if len(speeds) > 1:
        ends = (f"{figure(speed)} at {title}" for speed, title in (min(speeds), max(speeds)))
        yield f"# {mode.unit}: from {' to '.join(ends)}"
    for name in baselines:
        key = f"{name}_ratio"
        if ratios := [(row[key], one_line(title)) for title, row in results if row[key]]:
            yield ratio_line(name, ratios)


def _speed(mode: Mode, row: Mapping[str, Any]) -> float:
    return float(row["gbytes_per_second"] / 1000 if mode.unit == "TB/s" else row["gflops"])
