"""Splitting a graph into compact parts of equal weight, by halving it again and again.

A node's place along a part is the difference of its distances from two nodes that lie far apart.
Averaging that over neighbours smooths the steps of whole-numbered distances into a flat boundary.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

_SMOOTHINGS = 12


def bisect(
    edges: tuple[NDArray[Any], NDArray[Any]], weights: NDArray[Any], parts: int
) -> NDArray[np.int32]:
    """Return each node's part. Edges have no direction."""
    count = len(weights)
    graph = sparse.csr_array((np.ones(len(edges[0])), edges), (count, count))
    found, pending = np.zeros(count, np.int32), [(graph + graph.T, np.arange(count), 0, parts)]
    while pending:
        graph, nodes, first, parts = pending.pop()
        order, left = _lengthwise(graph), parts // 2
        along = weights[nodes[order]]
        middle = np.searchsorted(np.cumsum(along) - along / 2, along.sum() * left / parts)
        halves = (order[:middle], first, left), (order[middle:], first + left, parts - left)
        for half, half_first, half_parts in halves:
            half.sort()
            found[nodes[half]] = half_first
            if half_parts > 1 and len(half) > 1:
                pending.append((graph[half][:, half], nodes[half], half_first, half_parts))
    return found


def _lengthwise(graph: Any) -> NDArray[Any]:
    """Return the nodes from one end to the other, one connected component after another."""
    _, components = csgraph.connected_components(graph, connection="strong")
    lasts = np.cumsum(np.bincount(components)) - 1
    distances = [np.zeros(len(components))]
    for _ in range(3):
        farthest = np.lexsort((distances[-1], components))[lasts]
        distances.append(csgraph.dijkstra(graph, indices=farthest, unweighted=True, min_only=True))
    places, degrees = distances[-1] - distances[-2], np.maximum(graph.sum(axis=1), 1)
    for _ in range(_SMOOTHINGS):
        places = graph @ places / degrees
    return np.lexsort((places, components))
