"""A contraction that is mostly a batch, whose matrices are too tiny for a task each."""

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._devices.device import Queue
from smm._devices.parallel import bound_parallel_for, team_kernel
from smm._sparse import flat
from smm._tensor.pairs import Pairs
from smm._tensor.problem import Method, Problem
from smm._tensor.subscripts import among, besides

_SHARED_DEPTH = 8
"""From this k on, two lanes share a sum, and twice as many for each doubling."""


def by_elements(queue: Queue, problem: Problem, pairs: Pairs) -> Method:
    """Plan for templates/tensor/tiny_products.j2."""
    a, b, c, device = problem.a, problem.b, pairs.c, queue.device
    rows, columns = besides(c.letters, b.letters), besides(c.letters, a.letters)
    batch, summed = besides(c.letters, rows + columns), among(a.letters, b.letters)
    summed, result = besides(summed, batch), c.structure

    depths = a.fused(summed)[pairs.in_a]
    terms = int(depths @ result.volumes[pairs.in_c])
    piece, group = flat.PIECE, 1
    if not device.is_host and terms > result.elements:
        # Lanes share a long sum, and a piece has about as much work as a flat one.
        group = min(device.target.warp, 1 << (int(depths.mean()) // _SHARED_DEPTH).bit_length())
        piece = max(piece * result.elements // terms, device.target.warp // group)

    results = np.ones((5, len(result) + 1), np.int64)
    results[0] = starts_of(-(-result.volumes // piece))
    results[1] = starts_of(np.bincount(pairs.in_c, minlength=len(result)))
    results[2], results[3, :-1], results[4, :-1] = result.offsets, c.fused(rows), c.fused(columns)
    offsets = a.structure.offsets[pairs.in_a], b.structure.offsets[pairs.in_b]
    launch = bound_parallel_for(
        device, team_kernel("tensor/tiny_products", problem.dtype), int(results[0, -1]),
        terms + result.elements, results=device.upload(results), blocks=len(result), piece=piece,
        group=group, pairs=device.upload(np.stack([depths, *offsets], axis=1)),
    )  # fmt: skip

    def multiply(queue: Queue, x: Array, y: Array, alpha: complex) -> Array:
        data = queue.empty(result.elements, x.dtype)
        launch(queue, a=x, b=y, c=data, alpha_re=alpha.real, alpha_im=alpha.imag)
        return data

    return Method(
        "elements", result, problem.arranging(device, a, batch + rows + summed),
        problem.arranging(device, b, batch + summed + columns), multiply,
        problem.arranging(device, c, batch + rows + columns, is_result=True),
    )  # fmt: skip
