"""The QR decomposition of a design matrix: its rank, null space and least-squares fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.formula.design import Design
from pymc_reparam.linalg.gram import compute_gram_factor

_RELATIVE_RANK_TOLERANCE = 1e-10


class _SVD(NamedTuple):
    left_vectors: Array
    singular_values: Array
    """Zero where they are within the rounding error of the data."""
    right_vectors: Array


@dataclass(frozen=True)
class DesignQR:
    """The triangular factor of a standardized design matrix, and the projected outcome."""

    total_count: float
    """The number of individuals."""
    factor: Array
    """Upper triangular, with `factor.T @ factor` the mean of x x' over the standardized rows."""
    projection: Array
    """The outcome minus the offset, in the orthonormal basis of the columns."""
    orthogonal_norm: float
    """The root mean square of the outcome outside that basis."""
    rounding_error: Array
    """The bound on each column's error from rounding in the input data."""

    @classmethod
    def from_rows(cls, design: Design, rows: Rows, outcome_centre: float) -> DesignQR:
        """Decompose `rows.design`, whose columns are those of `design`."""
        counts = rows.counts
        outcome = rows.outcome - rows.get_or_default("offset") - outcome_centre
        factor = compute_gram_factor([rows.design, outcome[:, None]], counts / counts.sum())
        return cls(
            float(counts.sum()),
            factor[:-1, :-1],
            factor[:-1, -1],
            float(factor[-1, -1]),
            design.rounding_error,
        )

    def compute_gram_factor(self, outcome_centre: float) -> Array:
        """Return the triangular factor of the design beside the uncentred outcome."""
        factor = np.zeros((len(self.factor) + 1,) * 2)
        factor[:-1, :-1], factor[-1, -1] = self.factor, self.orthogonal_norm
        # An outcome is centred only if the first column is the intercept.
        factor[:-1, -1] = self.projection + outcome_centre * self.factor[:, 0]
        return factor * np.sqrt(self.total_count)

    def select_leading(self, column_count: int) -> DesignQR:
        """Return the decomposition of the first `column_count` columns."""
        if column_count == len(self.factor):
            return self
        leading, trailing = slice(column_count), slice(column_count, None)
        return DesignQR(
            self.total_count,
            self.factor[leading, leading],
            self.projection[leading],
            float(np.hypot(self.orthogonal_norm, np.linalg.norm(self.projection[trailing]))),
            self.rounding_error[leading],
        )

    @cached_property
    def _is_well_conditioned(self) -> bool:
        """A sufficient condition for full rank, at a small fraction of the cost of an SVD."""
        inverse, status = lapack.dtrtri(self.factor)
        tolerance = np.linalg.norm(self.rounding_error)
        tolerance += _RELATIVE_RANK_TOLERANCE * np.linalg.norm(self.factor)
        with np.errstate(all="ignore"):
            return bool(status == 0 and np.linalg.norm(inverse) * tolerance < 1)

    def _compute_svd(self, start: int = 0) -> _SVD:
        left, values, right = np.linalg.svd(self.factor[start:, start:])
        tolerance = np.abs(right) @ self.rounding_error[start:]
        tolerance += _RELATIVE_RANK_TOLERANCE * values.max(initial=0)
        return _SVD(left, np.where(values > tolerance, values, 0), right.T)

    @cached_property
    def _svd(self) -> _SVD:
        return self._compute_svd()

    @property
    def null_space(self) -> Array:
        """The directions, as columns, in which the coefficients do not change the fit."""
        if self._is_well_conditioned:
            return np.empty((len(self.factor), 0))
        return self._svd.right_vectors[:, self._svd.singular_values == 0]

    @property
    def rank(self) -> int:
        """The numerical rank of the design."""
        return len(self.factor) - self.null_space.shape[1]

    def compute_invertible_factor(self, has_intercept: bool, column_count: int) -> Array:
        """Return `factor` with the block of its first `column_count` columns made invertible.

        In the null space of those columns, after centring, the singular values are set to 1.
        """
        leading = self.select_leading(column_count)
        if leading._is_well_conditioned:
            return self.factor
        start, factor = int(has_intercept), self.factor.copy()
        _, values, right = leading._compute_svd(start)
        trailing = np.linalg.qr((right * np.where(values > 0, values, 1)).T, mode="r")
        factor[start:column_count, start:column_count] = (
            trailing * np.sign(np.diag(trailing))[:, None]
        )
        return factor

    def solve_coefficients(self, projection: Array) -> Array:
        """Return the minimum-norm coefficients whose fit is nearest to `projection`."""
        if self._is_well_conditioned:
            return solve_triangular(self.factor, projection, check_finite=False)
        left, values, right = self._svd
        is_spanned = values > 0
        return right[:, is_spanned] @ (left[:, is_spanned].T @ projection / values[is_spanned])

    @cached_property
    def residual_sd(self) -> float:
        """The residual sd of least squares; zero without residual degrees of freedom."""
        residual_norm, degrees_of_freedom = self.orthogonal_norm, self.total_count - self.rank
        if degrees_of_freedom <= 0:
            return 0.0
        if self.rank < len(self.factor):
            unspanned = self._svd.left_vectors[:, self._svd.singular_values == 0]
            residual_norm = np.hypot(residual_norm, np.linalg.norm(unspanned.T @ self.projection))
        return float(residual_norm * np.sqrt(self.total_count / degrees_of_freedom))
