"""Parameters for a problem that nobody tuned, borrowed from the most similar tuned ones.

One neighbour's winner may owe its place to luck, or may fit this shape badly. So each of the
nearest proposes its parameters, and all vote for the proposals that resemble their own winner.
"""

import math
from collections.abc import Mapping

import numpy as np

from smm._codegen.targets import Target
from smm._core.integers import ceil_div
from smm._stacks.kernels.catalogue import by_rule, from_settings
from smm._stacks.kernels.family import Kernel
from smm._stacks.problem import Problem
from smm._stacks.selection.tables import Tuned

_NEIGHBOURS = 10
_FARTHEST = 4.5
"""Beyond this distance a tuned problem says less than the rules do."""
_TRAIT_SCALE = 1.5


class Predictor:
    """A vote among a table's entries, with the kernels' own rules behind it."""

    def __init__(self, entries: Mapping[Problem, Tuned]) -> None:
        self._entries = list(entries.items())
        self._features = np.array([_features(problem) for problem in entries])

    def predict(self, problem: Problem, target: Target) -> Kernel:
        proposals = self.proposals(problem, target)
        return proposals[0] if proposals else by_rule(problem, target)

    def proposals(self, problem: Problem, target: Target) -> list[Kernel]:
        """Return the neighbours' parameters that fit, each code once, the most votes first."""
        if not self._entries:
            return []
        distances = np.abs(self._features - _features(problem)).sum(axis=1)
        voters, proposals = [], dict[object, Kernel]()
        for index in np.argsort(distances, kind="stable")[:_NEIGHBOURS]:
            neighbour, tuned = self._entries[index]
            if distances[index] > _FARTHEST:
                break
            if winner := from_settings(tuned.settings, neighbour, target):
                voters.append((math.exp(-distances[index]), winner))
            if proposal := from_settings(tuned.settings, problem, target):
                proposals.setdefault(proposal.config, proposal)

        def votes(proposal: Kernel) -> float:
            return sum(weight * _likeness(proposal, winner) for weight, winner in voters)

        return sorted(proposals.values(), key=votes, reverse=True)


def _features(problem: Problem) -> list[float]:
    """Return a problem's place. The weights did best with each tuned entry left out in turn."""
    m, n, k = problem.triplet
    return [
        *(1.5 * math.log2(ceil_div(size, 8)) for size in (m, n)),  # Fragments of a tile.
        *(0.7 * math.log2(size) for size in (m, n)),
        0.5 * math.log2(ceil_div(k, 4)),
        math.log2((m + n) * k),  # What an entry reads.
        5 * problem.is_complex,
        5 * problem.is_double,
        5 * problem.deterministic,
        0.3 * (problem.op_a == "N"),
        0.3 * (problem.op_b == "N"),
    ]


def _likeness(first: Kernel, second: Kernel) -> float:
    if first.parameters.family != second.parameters.family:
        return 0.0
    pairs = zip(first.config.traits, second.config.traits, strict=True)
    return math.exp(-sum(abs(math.log2(x / y)) for x, y in pairs) / _TRAIT_SCALE)
