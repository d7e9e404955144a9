"""The contractions that the timer makes for itself. docs/timer.md describes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smm._bench.inputs.contractions import Contraction
from smm._stacks.problem import Triplet

_CHARGES, _BOND_DIMENSION, _CHANNELS = 15, 1500, 16


def gemm(triplet: Triplet) -> Contraction:
    sizes = {mode: np.array([size]) for mode, size in triplet._asdict().items()}
    return Contraction("mk", "kn", "mn", sizes, *np.zeros((2, 1, 2), np.int64))


def _mixed(rng: np.random.Generator) -> Contraction:
    """Two sparse matrices of 100 block rows, with 17 blocks in each."""
    rows, filled = 100, 17
    sizes = {mode: rng.integers(1, 33, rows) for mode in "mnk"}
    a, b = (np.argwhere(rng.random((rows, rows)).argsort(axis=1) < filled) for _ in "ab")
    return Contraction("mk", "kn", "mn", sizes, a, b)


def _bond(rng: np.random.Generator) -> NDArray[np.int64]:
    """Return the sizes of a bond's sectors, which fall off on both sides of the middle charge."""
    weights = np.exp(-(np.linspace(-2.5, 2.5, _CHARGES) ** 2)) * rng.uniform(0.8, 1.2, _CHARGES)
    sizes: NDArray[np.int64] = np.ceil(_BOND_DIMENSION * weights / weights.sum()).astype(np.int64)
    return sizes


def _environment() -> NDArray[Any]:
    """Return where (bond, channel, bond) has blocks. A channel adds -1, 0 or 1 to the charge."""
    left, channel, right = np.ogrid[:_CHARGES, :_CHANNELS, :_CHARGES]
    allowed: NDArray[Any] = left + channel % 3 - 1 == right
    return allowed


def _sectors(rng: np.random.Generator) -> Contraction:
    """An environment of a DMRG, times a wave function of two sites, with one conserved charge."""
    bond, site = _bond(rng), np.ones(2, np.int64)
    sizes = {"a": bond, "w": np.ones(_CHANNELS, np.int64), "c": bond, "s": site, "t": site}
    left, first, second, right = np.ogrid[:_CHARGES, :2, :2, :_CHARGES]
    coords = np.argwhere(_environment()), np.argwhere(left + first + second - 1 == right)
    return Contraction("awc", "cstd", "awstd", sizes | {"d": _bond(rng)}, *coords)


def _thin(rng: np.random.Generator) -> Contraction:
    """An operator that mixes such an environment's channels: numbers, times long rows."""
    ones, channels = np.ones(_CHANNELS, np.int64), np.arange(_CHANNELS)
    sizes = {"x": ones, "w": ones, "a": _bond(rng), "c": _bond(rng)}
    coords = np.argwhere(channels[:, None] % 3 == channels % 3), np.argwhere(_environment())
    return Contraction("xw", "awc", "xac", sizes, *coords)


def _crossed(rng: np.random.Generator) -> Contraction:
    """An edge of a PEPS's environment times a site, whose summed modes lie apart in both."""
    edge, leg = _bond(rng) // 4 + 1, np.array([2, 3, 2])
    sizes = {"a": edge, "c": edge} | dict.fromkeys("bdrst", leg)
    a, b, c, d = np.ogrid[:_CHARGES, :3, :_CHARGES, :3]
    coords = np.argwhere(a + b == c + d), np.argwhere(np.indices([3] * 5).sum(axis=0) == 5)
    return Contraction("abcd", "drbst", "racst", sizes, *coords)


GENERATED: dict[str, Callable[[np.random.Generator], Contraction]] = {
    "mixed": _mixed,
    "sectors": _sectors,
    "thin": _thin,
    "gemm": lambda rng: gemm(Triplet(2048, 2048, 2048)),
}
CONTRACTIONS = {"mixed": _mixed, "sectors": _sectors, "thin": _thin, "crossed": _crossed}
"""Those for `einsum`."""
