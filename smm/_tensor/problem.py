"""What a contraction is planned from, and what each method makes of that."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smm._core.arrays import Array
from smm._devices.device import Device, Queue
from smm._tensor.keys import MOST_KEYS, Integers
from smm._tensor.permutation import Side, Step, rearranging, unmoved
from smm._tensor.structure import Mode, Structure, product_of


class Operand(NamedTuple):
    """A structure whose modes have letters. The result is one too."""

    letters: str
    structure: Structure
    conjugates: bool = False
    norms: NDArray[np.float64] | None = None
    """Of its blocks, if small products are to be skipped."""

    def axes(self, letters: str) -> list[int]:
        return [self.letters.index(letter) for letter in letters]

    def coords(self, letters: str) -> Integers:
        return self.structure.coords.take(self.axes(letters), axis=0)

    def keys(self, weights: dict[str, int]) -> Integers:
        """Return for each block the sum of its coordinates, each times its mode's weight."""
        keys = np.zeros(len(self.structure), np.int64)
        for letter, row in zip(self.letters, self.structure.coords, strict=True):
            if letter in weights:
                keys += row * weights[letter]
        return keys

    def fused(self, letters: str) -> Integers:
        """Return the product of each block's extents along some modes."""
        return product_of(self.structure.extents, self.axes(letters))


class Problem(NamedTuple):
    a: Operand
    b: Operand
    letters: str
    """Of the result."""
    modes: dict[str, Mode]
    dtype: np.dtype[Any]
    pattern: Structure | None = None
    """The blocks that the result must have, and no others."""
    threshold: float = 0.0
    """The products that are skipped for one block of the result add up to less than this."""

    @property
    def result_modes(self) -> tuple[Mode, ...]:
        return tuple(self.modes[letter] for letter in self.letters)

    def counts(self, letters: str) -> list[int]:
        return [len(self.modes[letter]) for letter in letters]

    def weights(self, letters: str) -> dict[str, int] | None:
        """Return those that put `Operand.keys` in order of some modes, if no key overflows."""
        weights, span = {}, 1
        for letter in reversed(letters):
            weights[letter] = span
            span *= len(self.modes[letter]) or 1
        return weights if span <= MOST_KEYS else None

    def long(self, letters: str) -> str:
        """Leave out the modes whose sizes are at most 1. Their place in a block means nothing."""
        return "".join(letter for letter in letters if self.modes[letter].largest > 1)

    def arranging(
        self, device: Device, operand: Operand, order: str, offsets: Integers | None = None, *,
        is_result: bool = False,
    ) -> Step:  # fmt: skip
        """Return what puts the modes into an order, and the blocks at offsets; or the way back."""
        structure = operand.structure
        if offsets is None and order == self.long(operand.letters):
            return unmoved(conjugates=operand.conjugates)
        side = Side(structure.offsets[:-1] if offsets is None else offsets, operand.axes(order))
        return rearranging(
            device, self.dtype, structure, side, is_source=is_result, conjugates=operand.conjugates
        )


class Method(NamedTuple):
    """A planned contraction: three arrangements around a product of matrices."""

    name: str
    result: Structure
    arrange_a: Step
    arrange_b: Step
    multiply: Callable[[Queue, Array, Array, complex], Array]
    arrange_c: Step

    def __call__(self, queue: Queue, a: Array, b: Array, alpha: complex = 1) -> Array:
        """Return the result's data, given that of the operands."""
        product = self.multiply(queue, self.arrange_a(queue, a), self.arrange_b(queue, b), alpha)
        return self.arrange_c(queue, product)
