"""Parameters for a problem that nobody tuned, borrowed from the most similar tuned ones."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from smm._core.problem import Problem
from smm._kernels.catalogue import by_rule, from_settings
from smm._kernels.family import Kernel, ceil_div
from smm._kernels.targets import Target
from smm._tuning.tables import Tuned

_NEIGHBOURS = 12
_FARTHEST = 3.0
"""Beyond this distance a tuned problem says less than the rules do."""


class Predictor:
    """Nearest neighbours among a table's entries, with the kernels' own rules behind them."""

    def __init__(self, entries: Mapping[Problem, Tuned]) -> None:
        self._entries = entries
        self._problems = list(entries)
        self._features = np.array([_features(problem) for problem in entries])

    def predict(self, problem: Problem, target: Target) -> Kernel:
        return next(self.borrowed(problem, target), None) or by_rule(problem, target)

    def borrowed(self, problem: Problem, target: Target) -> Iterator[Kernel]:
        """Yield the neighbours' parameters that fit, nearest first."""
        if not self._problems:
            return
        distances = np.abs(self._features - _features(problem)).sum(axis=1)
        for index in islice(np.argsort(distances, kind="stable"), _NEIGHBOURS):
            settings = self._entries[self._problems[index]].settings
            kernel = distances[index] <= _FARTHEST and from_settings(settings, problem, target)
            if kernel:
                yield kernel


def _features(problem: Problem) -> NDArray[np.float64]:
    m, n, k = problem.triplet
    return np.array(
        [
            *(2 * np.log2([ceil_div(m, 8), ceil_div(n, 8)])),
            np.log2(ceil_div(k, 4)),
            *(0.3 * np.log2([m, n, k])),
            4 * problem.is_complex,
            4 * problem.is_double,
            4 * problem.deterministic,
            0.3 * (problem.op_a == "N"),
            0.3 * (problem.op_b == "N"),
        ]
    )
