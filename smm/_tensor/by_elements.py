"""A contraction that is mostly a batch, whose matrices are too tiny for a task each."""

from typing import Any

import numpy as np

from smm._core.arrays import Array
from smm._core.integers import starts_of
from smm._devices.device import Queue
from smm._devices.parallel import parallel_for, team_kernel
from smm._sparse import flat
from smm._tensor.pairs import Pairs
from smm._tensor.problem import Method, Problem
from smm._tensor.subscripts import among, besides


def by_elements(queue: Queue, problem: Problem, pairs: Pairs) -> Method:
    """Plan for templates/tensor/tiny_products.j2."""
    a, b, c, device = problem.a, problem.b, pairs.c, queue.device
    rows, columns = besides(c.letters, b.letters), besides(c.letters, a.letters)
    batch, summed = besides(c.letters, rows + columns), among(a.letters, b.letters)
    summed, result = besides(summed, batch), c.structure

    results = np.ones((5, len(result) + 1), np.int64)
    results[0] = starts_of(-(-result.volumes // flat.PIECE))
    results[1] = starts_of(np.bincount(pairs.in_c, minlength=len(result)))
    results[2], results[3, :-1], results[4, :-1] = result.offsets, c.fused(rows), c.fused(columns)
    depths = a.fused(summed)[pairs.in_a]
    offsets = a.structure.offsets[pairs.in_a], b.structure.offsets[pairs.in_b]
    pieces, work = int(results[0, -1]), int(depths @ result.volumes[pairs.in_c])
    given: dict[str, Any] = {
        "results": device.upload(results),
        "blocks": len(result),
        "pairs": device.upload(np.stack([depths, *offsets], axis=1)),
        "piece": flat.PIECE,
    }

    def multiply(queue: Queue, x: Array, y: Array, alpha: complex) -> Array:
        data = queue.empty(result.elements, x.dtype)
        parallel_for(
            queue, team_kernel("tensor/tiny_products", x.dtype), pieces, work + result.elements,
            a=x, b=y, c=data, alpha_re=alpha.real, alpha_im=alpha.imag, **given,
        )  # fmt: skip
        return data

    return Method(
        "elements", result, a.arranging(device, batch + rows + summed),
        b.arranging(device, batch + summed + columns), multiply,
        c.arranging(device, batch + rows + columns, is_result=True),
    )  # fmt: skip
