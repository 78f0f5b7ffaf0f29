"""Products with a large constant matrix that exploit its structure.

The centred indicator columns of a factor are dense, but each equals one constant in nearly all
rows. Such a design is a sparse matrix plus one repeated row, so a product with it takes time in
proportion to the number of rows, whatever the number of levels.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from pymc_reparam._typing import Array
from pymc_reparam.linalg.arrays import is_upper_triangular

_MIN_DIMENSION = 64
_MIN_SIZE = 2**16
_MAX_DENSITY = 0.04
"""A sparse product takes about 15 times as long for each element as a dense one."""
_SAMPLE_ROW_COUNT = 31


class StructuredMatrix:
    """A matrix whose structure is detected at its first product. It must not be modified."""

    def __init__(self, matrix: Array) -> None:
        self._matrix = matrix

    @staticmethod
    def is_large_enough(matrix: Array) -> bool:
        """Return whether `matrix` is large enough for its structure to matter."""
        return matrix.ndim == 2 and matrix.size >= _MIN_SIZE and min(matrix.shape) >= _MIN_DIMENSION

    @cached_property
    def _decomposition(self) -> tuple[Array, sparse.csr_array] | None:
        """The repeated row and the sparse remainder, if the remainder is sparse enough."""
        matrix = self._matrix
        sample = matrix[np.linspace(0, len(matrix) - 1, _SAMPLE_ROW_COUNT).astype(int)]
        common_row = np.sort(sample, axis=0)[_SAMPLE_ROW_COUNT // 2]
        common_row[(sample == common_row).mean(axis=0) < 0.5] = 0
        if (sample != common_row).mean() > _MAX_DENSITY or not np.isfinite(common_row).all():
            return None
        differs = matrix != common_row
        if np.count_nonzero(differs) > _MAX_DENSITY * matrix.size:
            return None
        rows, columns = np.nonzero(differs)
        values = matrix[rows, columns] - common_row[columns]
        return common_row, sparse.csr_array((values, (rows, columns)), matrix.shape)

    @cached_property
    def _transpose(self) -> StructuredMatrix:
        return StructuredMatrix(self._matrix.T)

    @cached_property
    def _upper_triangle(self) -> Array | None:
        """The matrix in Fortran order, if it is square and upper triangular."""
        return np.asfortranarray(self._matrix) if is_upper_triangular(self._matrix) else None

    @property
    def is_sparse(self) -> bool:
        """Whether the matrix is a sparse one plus a repeated row."""
        return self._decomposition is not None

    def multiply_columns(self, columns: Array) -> Array:
        """Compute ``matrix @ columns`` for a two-dimensional `columns`."""
        if self._decomposition is not None:
            common_row, remainder = self._decomposition
            product = remainder @ columns
            product += common_row @ columns
            return product
        if self._upper_triangle is not None and columns.size:
            return blas.dtrmm(1.0, self._upper_triangle, columns)
        # The graph of a gradient multiplies by the transposes of such matrices.
        if self._transpose.is_sparse:
            return self._transpose.multiply_transposed(columns)
        if self._transpose._upper_triangle is not None and columns.size:
            return blas.dtrmm(1.0, self._transpose._upper_triangle, columns, trans_a=True)
        return (columns.T @ self._matrix.T).T

    def multiply_transposed(self, columns: Array) -> Array:
        """Compute ``matrix.T @ columns`` for a two-dimensional `columns`."""
        if self._decomposition is None:
            return self._matrix.T @ columns
        common_row, remainder = self._decomposition
        return remainder.T @ columns + np.outer(common_row, columns.sum(axis=0))
