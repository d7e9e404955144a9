"""The one way to a sparse product. It chooses the method."""

from functools import partial
from typing import Any, Protocol

import numpy as np

from smm._core.errors import SmmValueError
from smm._core.limits import MAX_INDEX
from smm._core.log import logger
from smm._devices.device import Queue
from smm._sparse.counting import Tally
from smm._sparse.ordering import ROWS, inherit_orders, locality_order
from smm._sparse.pattern import Pattern
from smm._sparse.symbolic import Search
from smm._sparse.triangle import Triangle
from smm._sparse.values import Values
from smm._spgemm import cost
from smm._spgemm.blockwise.product import BlockwiseProduct
from smm._spgemm.blockwise.tasks import TaskList
from smm._spgemm.factors import (
    NO_OPS,
    Factors,
    Ops,
    check_size,
    factors_of,
    search_product,
    with_filter,
)
from smm._spgemm.foresight import product_sources
from smm._spgemm.recent import Recent, repeated, room
from smm._spgemm.rowwise import RowwiseProduct
from smm._spgemm.sorted import SortedProduct
from smm._spgemm.tiled.axis import search_tiles
from smm._spgemm.tiled.kernel import TileConfig, tile_config
from smm._spgemm.tiled.product import Packer, TiledProduct, panels_of, search_grid
from smm._spgemm.tiled.survey import can_mirror, survey, tiled_axis


class Method(Protocol):
    """A product's symbolic phase, as one method needs it. A call starts the numeric one."""

    name: str
    result: Pattern

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex) -> Values: ...


class Product:
    """The symbolic phase of A @ B, within a pattern if one is given. See `Factors` for the rest.

    With `keep` it is meant for many calls, on any values with the same patterns. With `at_once`,
    one call follows on the same queue, with these values, which are ready.
    """

    def __init__(
        self,
        queue: Queue,
        a: Values,
        b: Values,
        threshold: float = 0.0,
        pattern: Pattern | None = None,
        *,
        ops: Ops = NO_OPS,
        triangle: Triangle | None = None,
        may_mirror: bool = False,
        spent: float = 0.0,
        keep: bool = False,
        at_once: bool = False,
    ) -> None:
        _check_can_wait(queue)
        self.patterns, self.ops, self.given = (a.pattern, b.pattern), ops, pattern
        self.triangle, factors = triangle, factors_of(queue, a, b, ops, triangle)
        factors = factors._replace(spent=spent) if spent else factors
        if may_mirror and triangle and not threshold and pattern is None:
            factors = factors._replace(may_mirror=True)
        self.method = method = _method(queue, factors, a, b, threshold, pattern, keep, at_once)
        logger.debug(
            "%s product on %s: %d blocks times %d give %d", method.name, queue.device.name,
            len(a.pattern), len(b.pattern), len(method.result),
        )  # fmt: skip

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex, *_: Any) -> Values:
        """Start the numeric phase. It may stand in for `multiply`, whose options it has already."""
        return self.method(queue, a, b, alpha)


def multiply(
    queue: Queue,
    a: Values,
    b: Values,
    alpha: complex = 1,
    threshold: float = 0.0,
    pattern: Pattern | None = None,
    *,
    ops: Ops = NO_OPS,
    triangle: Triangle | None = None,
    may_mirror: bool = False,
) -> Values:
    """Return alpha A @ B, by both phases, or with the structure of a `Recent` product."""
    product = Product(
        queue, a, b, threshold, pattern, ops=ops, triangle=triangle, may_mirror=may_mirror,
        at_once=True,
    )  # fmt: skip
    return product(queue, a, b, alpha)


def triangle_for(
    queue: Queue, a: Values, b: Values, ops: Ops, given: Pattern | None, *, keep: bool = False
) -> Triangle:
    """Return the half of a Hermitian A @ B to compute.

    Only in the order of the CTA tiles does it leave half of those out.
    """
    _check_can_wait(queue)
    by_number = Triangle()
    factors = factors_of(queue, a, b, ops, by_number)
    if factors.a and factors.b and (config := _likely_tiles(factors, a.dtype, given, keep)):
        order = locality_order(factors.a, ROWS)
        rows = tiled_axis(queue.device, factors.a.rows, order, config.a.length)
        return Triangle(order, rows.positions)
    return by_number


def _check_can_wait(queue: Queue) -> None:
    """Ask this before any cache is filled with work that has not run."""
    if queue.is_capturing:
        raise SmmValueError(
            "a product must wait for its pattern, which the capture of a CUDA graph forbids; "
            "make a plan beforehand"
        )


class _Nothing:
    """The method for a product without pairs."""

    name = "empty"

    def __init__(self, factors: Factors, given: Pattern | None) -> None:
        a, b = factors.a, factors.b
        self.result = Pattern.empty(a.device, a.rows, b.columns) if given is None else given

    def __call__(self, queue: Queue, a: Values, b: Values, alpha: complex) -> Values:
        return Values.zeros(queue, self.result, a.dtype)


def _method(
    queue: Queue, factors: Factors, a: Values, b: Values, threshold: float, given: Pattern | None,
    keep: bool, at_once: bool,
) -> Method:  # fmt: skip
    dtype, device = a.dtype, queue.device
    if not (factors.a and factors.b and (given is None or given)):
        return _Nothing(factors, given)
    if given is None and threshold == 0:
        check_size(factors)
    is_sorted, is_tiny = cost.sorting_pays(factors, given), cost.are_tiny(factors)
    tiles = _likely_tiles(factors, dtype, given, keep)
    if factors.may_mirror and not (tiles and can_mirror(factors, tiles)):
        factors = factors._replace(may_mirror=False)
    likely = "sorted" if is_sorted else "rowwise" if is_tiny else tiles or "blockwise"
    is_plain = at_once and given is None and not (threshold or factors.is_halved)
    recent = None
    if is_plain and not (is_sorted or tiles):
        recent = repeated(a.pattern, b.pattern, factors, is_tiny)
    if recent and recent.structure is not None:
        return _again(queue, factors, recent.structure, dtype)
    device.compile_ahead(
        product_sources(
            device.target, dtype, factors, likely, is_filtered=threshold > 0,
            finds_pattern=given is None,
        )
    )  # fmt: skip
    if threshold > 0:
        factors = with_filter(queue, factors, a, b, threshold)

    tally = Tally(queue)
    method: Method | None
    if is_sorted:
        method = SortedProduct(tally, factors, given, dtype, keep)
    else:
        outline = search_product(tally, factors) if given is None else given
        if is_tiny:
            method = RowwiseProduct(queue, factors, _finished(outline), dtype)
            if recent and len(method.result) < room(factors):
                recent.structure = method.result
        else:
            # For a given pattern, the cost model may yet turn tiles down.
            ready = (a, b) if at_once and given is None else None
            method = _in_tiles(tally, factors, outline, tiles, keep, ready) if tiles else None
            if not method and isinstance(outline, Search) and outline.is_mirrored:
                outline = search_product(tally, factors := factors._replace(may_mirror=False))
            method = method or _blockwise(tally, factors, outline, dtype, keep, recent)
    inherit_orders(method.result, factors.a, factors.b)
    return method


def _again(
    queue: Queue, factors: Factors, structure: TaskList | Pattern, dtype: np.dtype[Any]
) -> Method:
    method: Method
    if isinstance(structure, Pattern):
        method = RowwiseProduct(queue, factors, structure, dtype)
    else:
        method = BlockwiseProduct(queue, factors, structure, dtype, keep=False)
    inherit_orders(method.result, factors.a, factors.b)
    return method


def _blockwise(
    tally: Tally, factors: Factors, outline: Search | Pattern, dtype: np.dtype[Any], keep: bool,
    recent: Recent | None,
) -> BlockwiseProduct:  # fmt: skip
    tasks = TaskList(tally, factors, outline, dtype.itemsize, keep, room(factors) if recent else 0)
    if recent and tasks.is_kept:
        recent.structure = tasks
    return BlockwiseProduct(tally.queue, factors, tasks, dtype, keep)


def _finished(outline: Search | Pattern) -> Pattern:
    return outline.finish() if isinstance(outline, Search) else outline


def _likely_tiles(
    factors: Factors, dtype: np.dtype[Any], given: Pattern | None, keep: bool
) -> TileConfig | None:
    """Return the tiled method's settings, if the device has it and it may pay."""
    if not cost.is_large(factors, given) or cost.sorting_pays(factors, given):
        return None
    config = tile_config(factors.a.device.target, dtype, factors.a.columns)
    return config if config and cost.tiles_may_pay(factors, config, given, keep) else None


def _in_tiles(
    tally: Tally, factors: Factors, outline: Search | Pattern, config: TileConfig, keep: bool,
    ready: tuple[Values, Values] | None,
) -> TiledProduct | None:  # fmt: skip
    """Return the tiled method, if the cost model still favours it after a survey.

    Values that are `ready` are packed right after the wait, which keeps the device busy while the
    host starts the small kernels.
    """
    given = None if isinstance(outline, Search) else outline
    tiling = _, left, right = survey(tally, factors, config)
    pays = partial(cost.tiles_pay, factors, given, config, left.packing, right.packing)
    if max(left.lines, right.lines) > MAX_INDEX or not pays():
        return None
    queue, triangle = tally.queue, factors.triangle
    is_in_order = not triangle or triangle.order is left.axis.host_order is right.axis.host_order
    by_panels = given is None and is_in_order
    panels = panels_of(queue, factors, tiling)
    tiles = search_grid(tally, panels, tiling) if by_panels else None  # It needs no blocks.
    tally.wait()  # Not behind the packing.
    packer = ready and Packer(queue, factors, tiling, *ready, queue.scratch_zeros(2, np.uint32))
    result, mirrors = _finished(outline), factors.may_mirror and by_panels
    if triangle and mirrors and isinstance(outline, Search) and not outline.is_mirrored:
        result = triangle.whole_of(queue, result)
    tiles = tiles or search_tiles(tally, result, left.axis, right.axis)
    grid = tiles.finish()
    if not (result and pays(cost.Outcome(result.elements // (1 + mirrors), len(grid)))):
        return None
    k_tiles = tiles.weight if by_panels else None
    method = TiledProduct(
        tally, factors, panels, result, tiling, grid, k_tiles, keep, packer, mirrors
    )
    if factors.is_filtered and isinstance(outline, Search):
        left_over = cost.Unskipped(outline.weight, method.rough_k_tiles)
        if not cost.filtered_tiles_pay(factors, config, left.packing, right.packing, left_over):
            return None
    return method
