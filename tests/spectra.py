"""Hermitian matrices for the solvers, and the dense answers."""

import numpy as np
from scipy import linalg, optimize, special


def with_levels(levels, dtype="float64", seed=0):
    """Return a full matrix with these eigenvalues."""
    rng, shape = np.random.default_rng(seed), (len(levels),) * 2
    vectors = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    vectors, _ = np.linalg.qr(vectors)
    dense = (vectors * levels) @ vectors.conj().T
    return ((dense + dense.conj().T) / 2).astype(dtype)


def chain(sites, gap, dtype="float64"):
    """Return H, S and the block sizes of a row of atoms, whose levels alternate by about a gap."""
    rng, sizes = np.random.default_rng(sites), np.resize([2, 3], sites)
    places = np.repeat(np.arange(sites), sizes)
    decay = np.exp(-1.5 * abs(places[:, None] - places))
    couplings = [with_levels(rng.normal(size=len(places)), dtype, seed) for seed in (1, 2)]
    h, s = (each / abs(each).max() * decay for each in couplings)
    h = h / 2 + np.diag(np.where(places % 2, gap, -gap))
    return h.astype(dtype), (np.eye(len(h)) + s / 3).astype(dtype), sizes


def of_levels(f, dense):
    levels, vectors = linalg.eigh(dense.astype(np.promote_types(dense.dtype, float)))
    return (vectors * f(levels)) @ vectors.conj().T


def dense_density(h, s, occupied, temperature=0):
    """Return the density matrix, and the range in which the chemical potential lies."""
    wide = np.promote_types(h.dtype, float)
    levels, vectors = linalg.eigh(h.astype(wide), None if s is None else s.astype(wide))
    if not temperature:
        lowest = vectors[:, :occupied]
        return lowest @ lowest.conj().T, levels[occupied - 1 : occupied + 1]

    def fermi(level):
        return special.expit((level - levels) / temperature)

    low, high = levels[0] - 50 * temperature, levels[-1] + 50 * temperature
    least = 1e-14 * temperature
    level = optimize.brentq(lambda level: fermi(level).sum() - occupied, low, high, xtol=least)
    return (vectors * fermi(level)) @ vectors.conj().T, (level, level)
