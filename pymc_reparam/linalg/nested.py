"""Batched Cholesky factorization of the precision matrix of nested groupings and a dense block.

The unknowns are the vector [dense block, tier 0, tier 1, ...]. A tier holds the effects of one
grouping, ordered by effect and then by level, and each of its levels lies within one level of
every later tier. Eliminating the tiers in order therefore causes no fill-in, and the cost is
linear in the number of levels.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dtrtri

from pymc_reparam._typing import Array
from pymc_reparam.linalg.arrays import multiply_stacks, sum_logarithms
from pymc_reparam.linalg.triangular import TriangularMatrix, solve_lower, solve_transposed

_MIN_RELATIVE_PIVOT = 1e-13
"""A smaller pivot, relative to its diagonal entry, consists mostly of rounding error."""
_MAX_CACHED_OPERATORS = 16
_MAX_GENERAL_INVERSE_SIZE = 8
"""Up to this size one batched general inverse is faster than a loop of triangular ones."""


class LevelIndex:
    """A map from the elements of the last axis to levels, with its transpose."""

    def __init__(self, index: Array, level_count: int) -> None:
        self.index, self.level_count = index, level_count
        self._order = np.argsort(index, kind="stable")
        self._sizes = np.bincount(index, minlength=level_count)
        self._operators: dict[int, sparse.csr_array] = {}

    def gather_values(self, values: Array) -> Array:
        return values.take(self.index, axis=-1)

    def sum_by_level(self, values: Array) -> Array:
        # One block-diagonal product is up to three times faster than `bincount` or `reduceat`.
        count = values.size // len(self.index)
        if (operator := self._operators.get(count)) is None:
            if len(self._operators) == _MAX_CACHED_OPERATORS:
                self._operators.clear()
            columns = (np.arange(count)[:, None] * len(self.index) + self._order).ravel()
            starts = np.append(0, np.tile(self._sizes, count).cumsum())
            operator = self._operators[count] = sparse.csr_array(
                (np.ones(values.size), columns, starts), (len(starts) - 1, values.size)
            )
        return (operator @ values.ravel()).reshape(*values.shape[:-1], -1)


@dataclass(frozen=True)
class NestedPattern:
    """The sparsity pattern of a precision matrix."""

    dense_size: int
    shapes: list[tuple[int, int]]
    """The effect count and level count of each tier."""
    ancestors: list[list[LevelIndex]]
    """For each tier and each later tier, the level that contains each of its levels."""

    def split_vector(self, vector: Array) -> tuple[Array, list[list[Array]]]:
        """Return views of the dense block and of each effect of each tier."""
        tiers, start = [], self.dense_size
        for effect_count, level_count in self.shapes:
            end = start + effect_count * level_count
            tiers.append([vector[:, i : i + level_count] for i in range(start, end, level_count)])
            start = end
        return vector[:, : self.dense_size], tiers

    def gather_ancestors(self, t: int, tiers: list[list[Array]]) -> list[Array]:
        """Return each effect of the later tiers at the levels of tier `t`."""
        return [
            ancestor.gather_values(effect)
            for later, ancestor in zip(tiers[t + 1 :], self.ancestors[t])
            for effect in later
        ]


def _join_vector(dense: Array, tiers: Sequence[Sequence[Array]]) -> Array:
    return np.concatenate([dense, *(effect for tier in tiers for effect in tier)], axis=1)


@dataclass(frozen=True)
class NestedMatrix:
    """A batch of symmetric matrices. A batch axis of length 1 broadcasts."""

    dense: Array
    tiers: list[Array]
    """Axes effect, column, batch and level. The columns are the tier's own effects, those of the
    containing level of each later tier, and the dense block."""

    def evaluate_form(self, pattern: NestedPattern, vector: Array) -> Array:
        """Return `vector @ matrix @ vector` for each element of the batch."""
        dense, tiers = pattern.split_vector(vector)
        total = np.vecdot(dense, np.matvec(self.dense, dense))
        for t, (rows, effects) in enumerate(zip(self.tiers, tiers)):
            columns = [*effects, *(2 * x for x in pattern.gather_ancestors(t, tiers))]
            for row, effect in zip(rows, effects):
                product = np.vecmat(2 * dense, row[len(columns) :].swapaxes(0, 1))
                for entry, column in zip(row, columns):
                    product += entry * column
                total += np.vecdot(product, effect)
        return total


class NestedCholesky(NamedTuple):
    """A factor L of the precision L L', so that `solve_transposed` gives correlated draws."""

    pattern: NestedPattern
    diagonals: list[TriangularMatrix]
    """For each tier, the factor of each level's own block."""
    couplings: list[list[Array]]
    """For each tier and effect, the rest of its column of L, with axes batch, column, level."""
    dense_inverse: Array
    log_determinant: Array
    """Of L. It is NaN where the matrix is not numerically positive definite."""

    def solve_lower(self, vector: Array) -> Array:
        """Return inv(L) @ vector."""
        dense, tiers = self.pattern.split_vector(vector)
        for t, ancestors in enumerate(self.pattern.ancestors):
            tiers[t] = solve_lower(self.diagonals[t], tiers[t])
            for coupling, solved in zip(self.couplings[t], tiers[t]):
                column = 0
                for later, ancestor in zip(tiers[t + 1 :], ancestors):
                    for k in range(len(later)):
                        later[k] = later[k] - ancestor.sum_by_level(coupling[:, column] * solved)
                        column += 1
                dense = dense - np.matvec(coupling[:, column:], solved)
        return _join_vector(np.matvec(self.dense_inverse, dense), tiers)

    def _multiply_couplings(self, t: int, dense: Array, tiers: list[list[Array]]) -> list[Array]:
        gathered, products = self.pattern.gather_ancestors(t, tiers), []
        for coupling in self.couplings[t]:
            product = np.vecmat(dense, coupling[:, len(gathered) :])
            for column, effect in enumerate(gathered):
                product += coupling[:, column] * effect
            products.append(product)
        return products

    def solve_transposed(self, vector: Array) -> Array:
        """Return inv(L') @ vector."""
        dense, tiers = self.pattern.split_vector(vector)
        dense = np.vecmat(dense, self.dense_inverse)
        for t in reversed(range(len(tiers))):
            products = self._multiply_couplings(t, dense, tiers)
            remainders = [effect - product for effect, product in zip(tiers[t], products)]
            tiers[t] = solve_transposed(self.diagonals[t], remainders)
        return _join_vector(dense, tiers)

    def multiply_transposed(self, vector: Array) -> Array:
        """Return L' @ vector."""
        dense, tiers = self.pattern.split_vector(vector)
        results = [self._multiply_couplings(t, dense, tiers) for t in range(len(tiers))]
        for own, effects, products in zip(self.diagonals, tiers, results):
            for row, effect in zip(own, effects):
                for j, entry in row.items():
                    products[j] += entry * effect
        return _join_vector(np.vecmat(dense, invert_triangular(self.dense_inverse)), results)


def factorize_nested(
    pattern: NestedPattern, matrix: NestedMatrix, dense_prior: Array, tier_priors: Sequence[Array]
) -> NestedCholesky:
    """Factorize `matrix` plus a prior precision, which is the same for all levels of a tier."""
    dense, tiers = matrix.dense + dense_prior, [list(tier) for tier in matrix.tiers]
    min_pivots = np.sqrt(_MIN_RELATIVE_PIVOT * dense.diagonal(0, 1, 2))
    diagonals, couplings = [], []
    log_determinant: Array | float = 0.0
    for t, (rows, prior) in enumerate(zip(tiers, tier_priors)):
        own: TriangularMatrix = []
        for i, row in enumerate(rows):
            entries = [row[j] + prior[:, i, j, None] for j in range(i + 1)]
            known = solve_lower(own, entries)
            pivot = entries[i]
            for entry in known:
                pivot = pivot - entry * entry
            own.append(dict(enumerate([*known, np.sqrt(pivot)])))
            log_determinant += sum_logarithms(own[i][i])
        diagonals.append(own)
        solved = solve_lower(own, [row[len(rows) :] for row in rows])
        couplings.append([coupling.swapaxes(0, 1) for coupling in solved])
        for coupling in solved:
            column = 0
            for later, ancestor in zip(tiers[t + 1 :], pattern.ancestors[t]):
                for k in range(len(later)):
                    product = coupling[column + k] * coupling[column:]
                    later[k] = later[k] - ancestor.sum_by_level(product)
                column += len(later)
            by_batch = coupling[column:].swapaxes(0, 1)
            dense -= multiply_stacks(by_batch, by_batch.mT)
    factor = _factorize_dense(dense)
    pivots = factor.diagonal(0, 1, 2)
    log_determinant += np.log(np.where(pivots > min_pivots, pivots, np.nan)).sum(axis=1)
    return NestedCholesky(
        pattern, diagonals, couplings, invert_triangular(factor), np.asarray(log_determinant)
    )


def _factorize_dense(matrices: Array) -> Array:
    with suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(matrices)
    if matrices.ndim == 2:
        return np.full_like(matrices, np.nan)
    return np.array([_factorize_dense(matrix) for matrix in matrices])


def invert_triangular(factors: Array) -> Array:
    """Invert a batch of lower triangular matrices; the inverse of a singular one is NaN."""
    if factors.shape[1] <= 1:
        return 1 / factors
    if factors.shape[1] <= _MAX_GENERAL_INVERSE_SIZE:
        with suppress(np.linalg.LinAlgError):
            # The transpose needs no pivoting, which would mix rows of different scales.
            return np.linalg.inv(factors.mT).mT
    inverses = np.empty_like(factors)
    for factor, inverse in zip(factors, inverses):
        transposed, status = dtrtri(factor.T)
        inverse[:] = np.nan if status else transposed.T
    return inverses
