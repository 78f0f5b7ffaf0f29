"""The triangular factor of the Gram matrix of a tall matrix."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import lapack

from pymc_reparam._typing import Array

_BLOCK_SIZE = 2**16
"""Elements in a block of rows, which should fit in the processor's cache."""
_MIN_CHOLESKY_WORK = 10**6
"""Below this many multiplications, a QR decomposition takes less than a millisecond."""
_MAX_INVERSE_NORM = 1e3
"""Limits the relative error of the Cholesky factor in any direction to about 1e-10."""


def compute_gram_factor(matrices: Sequence[Array], weights: Array | None = None) -> Array:
    """Compute the R of a QR decomposition, without storing Q or a copy of the input.

    A Cholesky decomposition of the Gram matrix is several times faster but squares the condition
    number, so it is used only if the columns are far from collinear.

    Parameters
    ----------
    matrices
        Matrices with equal numbers of rows, which side by side form X.
    weights
        The diagonal of W, by default ones.

    Returns
    -------
    ndarray
        Square and upper triangular with a non-negative diagonal, and ``R.T @ R = X.T @ W @ X``.
    """
    row_count, column_count = len(matrices[0]), sum(matrix.shape[1] for matrix in matrices)

    def iterate_blocks() -> Iterator[Array]:
        step = max(_BLOCK_SIZE // column_count, 4 * column_count)
        for start in range(0, row_count, step):
            rows = slice(start, start + step)
            block = np.concatenate([matrix[rows].T for matrix in matrices], dtype=float)
            if weights is not None:
                block *= np.sqrt(weights[rows])
            yield block.T

    if row_count * column_count**2 >= _MIN_CHOLESKY_WORK:
        with np.errstate(all="ignore"):
            factor = _factorize_gram(np.asarray(sum(x.T @ x for x in iterate_blocks())))
        if factor is not None:
            return factor
    triangle = np.empty((0, column_count))
    for block in iterate_blocks():
        triangle = np.linalg.qr(np.vstack([triangle, block]) if len(triangle) else block, mode="r")
    factor = np.zeros((column_count, column_count))
    factor[: len(triangle)] = triangle
    return factor * np.where(np.diag(factor) < 0, -1, 1)[:, None]


def _factorize_gram(gram: Array) -> Array | None:
    """Return the Cholesky factor of `gram`, or None if it would be inaccurate."""
    norms = np.sqrt(np.diag(gram))
    factor, status = lapack.dpotrf(gram / norms / norms[:, None])
    if status != 0 or not np.linalg.norm(lapack.dtrtri(factor)[0]) < _MAX_INVERSE_NORM:
        return None
    return factor * norms
