"""A plan as a form of three arrays, whose gradients are three products.

If a plan gives c = P(a, b), its form is the real number Re <c, P(a, b)>. The gradient by c is the
plan's own product, and those by a and b are its adjoints. Each is a product of the two other
arrays, and its own gradients are these three again. So they serve for derivatives of any order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from smm._core.arrays import Array
from smm._core.errors import SmmTypeError, SmmValueError
from smm._devices.device import Device, Queue
from smm._spmm.product import Move, rearrange
from smm._stacks.launch import StackLaunch
from smm._stacks.plans import run

A, B, C = range(3)
"""The sides of a form."""
OTHERS = (B, C), (A, C), (A, B)
"""For each side, the two whose product gives it."""

Start = Callable[[Queue, Array, Array, Array], None]
"""Starts to overwrite its last array with a product of the two others."""


class Side(NamedTuple):
    """What a plan takes as one of its arrays."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] | int
    """A number stands for any shape with so many elements."""

    def check(self, found: Array) -> None:
        if found.dtype != self.dtype:
            raise SmmTypeError(
                f"{found.name} has dtype {found.dtype}, but the plan is for {self.dtype}; convert "
                "it, or plan again"
            )
        if self.shape not in (found.shape, math.prod(found.shape)):
            planned = f"{self.shape} elements" if isinstance(self.shape, int) else self.shape
            raise SmmValueError(
                f"{found.name} has shape {found.shape}, but the plan is for {planned}; plan again"
            )


class Factor(NamedTuple):
    """One side's array, as a product reads its blocks."""

    side: int
    transposes: bool = False
    conjugates: bool = False

    @property
    def op(self) -> str:
        return "N" if not self.transposes else "C" if self.conjugates else "T"

    @property
    def needs_copy(self) -> bool:
        """No op conjugates without transposing."""
        return self.conjugates and not self.transposes

    def flipped(self, transposes: bool = True, conjugates: bool = True) -> "Factor":
        return Factor(self.side, self.transposes != transposes, self.conjugates != conjugates)


class Product(NamedTuple):
    """`start` gets the arrays of these factors, or their conjugates where `needs_copy` says so."""

    left: Factor
    right: Factor
    start: Start


class Form(ABC):
    """Each product is planned at its first use. Any thread may call a form, on any stream."""

    is_chained = False
    """Whether it works on the queues of block matrices."""

    def __init__(self, device: Device, sides: Sequence[Side], ops: Sequence[str] = "NN") -> None:
        self.device, self.sides, self.ops = device, sides, ops
        self._products: dict[int, Product] = {}

    def __call__(self, side: int, x: Array, y: Array, out: Array) -> None:
        """Start to write one side's product to `out`, given the two others' arrays in order."""
        arrays = dict(zip(OTHERS[side], (x, y), strict=True))
        for each, array in (*arrays.items(), (side, out)):
            self.sides[each].check(array)
        open_queue = self.device.matrix_queue if self.is_chained else self.device.queue
        with open_queue(None, out, x, y) as queue:
            *factors, start = self._products.get(side) or self._planned(queue, side)
            left, right = (
                moved(queue, arrays[each.side], Move(conjugates=each.needs_copy))
                for each in factors
            )
            start(queue, left, right, out)

    def factors(self, side: int) -> tuple[Factor, Factor]:
        """Return the left and the right factor that give one side, if c is op(a) op(b)."""
        a, b = (Factor(each, self.ops[each] != "N", self.ops[each] == "C") for each in (A, B))
        c = Factor(C)
        own, *pair = ((a, c, b.flipped()), (b, a.flipped(), c), (c, a, b))[side]
        # That pair gives op(own), so the op is undone.
        pair = [each.flipped(own.transposes, own.conjugates) for each in pair]
        left, right = (
            each if self.sides[each.side].dtype.kind == "c" else each._replace(conjugates=False)
            for each in (pair[::-1] if own.transposes else pair)
        )
        return left, right

    def _planned(self, queue: Queue, side: int) -> Product:
        if queue.is_capturing and side != C:
            raise SmmValueError(
                "the first backward pass plans its products, which the capture of a CUDA graph "
                "forbids; run one beforehand"
            )
        return self._products.setdefault(side, self.plan(queue, side))

    @abstractmethod
    def plan(self, queue: Queue, side: int) -> Product:
        """Return the product that gives one side."""


def overwriting(launch: StackLaunch | None) -> Start:
    """Return what starts a stack or a list of tasks, which may be empty."""
    return lambda queue, x, y, out: run(queue, launch, x, y, out, 1, 0)


def copy_result(queue: Queue, out: Array, result: Array) -> None:
    """Start to hand over the flat result of a product that allocates its own."""
    if out.nbytes:
        queue.copy(out, result)


def moved(queue: Queue, x: Array, move: Move) -> Array:
    """Return an array, or a conjugated or transposed copy that lasts while the queue is open."""
    if not (any(move) and x.nbytes):
        return x
    shape = x.shape[::-1] if move.transposes else x.shape
    copy, rows = queue.scratch(shape, x.dtype), shape[0] if move.transposes else 1
    rearrange(queue, x, copy, (rows, math.prod(shape) // rows), move)
    return copy
