"""Cholesky factors and solves of a batch of symmetric banded matrices, linear in their size.

A batch is stored with the axes matrix, column and offset: `bands[b, j, k]` is entry (j + k, j) of
matrix b, and zero beyond its last row. Stacked along the diagonal, the matrices form one banded
matrix in LAPACK's lower storage, so that one call processes the whole batch.
"""

import numpy as np
from scipy.linalg import lapack

from pymc_reparam._typing import Array

_MAX_ENTRY = 1e100


def factor_banded(bands: Array) -> Array:
    """Return the lower Cholesky factors, in the storage of `bands`.

    A matrix that is not positive definite is first made diagonally dominant.
    """
    bands = np.nan_to_num(bands).clip(-_MAX_ENTRY, _MAX_ENTRY)
    factors, (_, size, width), first = bands.copy(), bands.shape, 0
    # The routine works in place, and stops inside a failed matrix without changing later ones.
    while info := lapack.dpbtrf(factors[first:].reshape(-1, width).T, True, overwrite_ab=True)[1]:
        first += (info - 1) // size
        factors[first] = _make_dominant(bands[first])
    return factors


def _make_dominant(bands: Array) -> Array:
    result, row_sums = bands.copy(), np.abs(bands[:, 1:]).sum(axis=1)
    for offset in range(1, bands.shape[1]):
        row_sums[offset:] += np.abs(bands[:-offset, offset])
    result[:, 0] = np.maximum(np.abs(bands[:, 0]), row_sums) * 1.01 + 1e-12
    return result


def solve_banded_factor(factors: Array, vectors: Array, transpose: bool = False) -> Array:
    """Solve L x = v, or L' x = v, for each factor L and row v of `vectors`."""
    stacked = factors.reshape(-1, factors.shape[-1]).T
    solution = lapack.dtbtrs(stacked, vectors.ravel(), "L", "T" if transpose else "N")[0]
    if len(vectors) > 1 and not np.isfinite(solution).all():
        # An overflow in one system spreads to its neighbours, since 0 * inf is NaN.
        halves = zip(np.array_split(factors, 2), np.array_split(vectors, 2))
        return np.vstack([solve_banded_factor(*half, transpose) for half in halves])
    return solution.reshape(vectors.shape)
