"""A precision with one dense block, nested groupings beside it, and groupings that cross those."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.linalg.factor import Conditioning, LatentValues, QuadraticForm, combine_forms
from pymc_reparam.linalg.levels import (
    CrossedFactor,
    Gram,
    LevelFactor,
    NestedGrouping,
    SchurComplement,
    eliminate_groupings,
)
from pymc_reparam.linalg.sparse_product import add_sparse_product
from pymc_reparam.linalg.triangular import multiply_lower, sum_terms


@dataclass(frozen=True)
class GroupBlock:
    """The data's quadratic form in one grouping. Arrays have the axes effect, column and level."""

    gram: Any
    coupling: Any
    """The precision between the effects and the dense block."""
    information: Any
    """A column for each regressor. A crossed grouping has one column, its marginal's."""
    ancestor_grams: list[Any] = field(default_factory=list)
    ancestor_levels: list[Any] = field(default_factory=list)
    """As in `NestedGrouping`."""
    row_levels: Any = None
    row_design: Any = None
    """By effect and row, times the root of the row's curvature. Only needed if groupings cross."""


@dataclass(frozen=True)
class BlockPrecision:
    noise: Any
    prior: QuadraticForm
    data: QuadraticForm
    nested: list[GroupBlock] = field(default_factory=list)
    """The finest first."""
    crossed: list[GroupBlock] = field(default_factory=list)

    def create_factor(self, conditioning: Conditioning) -> BlockFactor:
        return BlockFactor(self, conditioning)


class BlockFactor:
    """Whitens the crossed groupings marginally, and the other blocks exactly given those."""

    def __init__(self, source: BlockPrecision, conditioning: Conditioning) -> None:
        self._source, self._conditioning = source, conditioning
        self._weight = weight = conditioning.compute_data_weight(source.noise)
        self._nested_count = len(source.nested)
        self._crossed_factors = conditioning.covariance_factors[self._nested_count :]
        self._crossed = [
            CrossedFactor(
                LevelFactor(factor, _split_gram(block.gram), weight),
                [row[0] for row in _split_rows(block.information)],
            )
            for block, factor in zip(source.crossed, self._crossed_factors)
        ]

    def backward(self, z: LatentValues) -> tuple[LatentValues, Tensor]:
        crossed_z = z.deviations[self._nested_count :]
        crossed = [factor.backward(x) for factor, x in zip(self._crossed, crossed_z)]
        nested = self._condition_on_crossed(crossed)
        log_jac_det = sum_terms([nested.log_jac_det, *(x.log_jac_det for x in self._crossed)])
        latent = nested.backward(z)
        return LatentValues(latent.dense, latent.deviations + crossed), log_jac_det

    def forward(self, latent: LatentValues) -> LatentValues:
        crossed = latent.deviations[self._nested_count :]
        z = self._condition_on_crossed(crossed).forward(latent)
        crossed_z = [factor.forward(x) for factor, x in zip(self._crossed, crossed)]
        return LatentValues(z.dense, z.deviations + crossed_z)

    def _condition_on_crossed(self, deviations: Sequence[list[Tensor]]) -> _NestedFactor:
        source, conditioning = self._source, self._conditioning
        precision, information = combine_forms(
            source.prior, source.data, self._weight, conditioning.regressors
        )
        crossed_terms = []
        for block, factor, columns in zip(source.crossed, self._crossed_factors, deviations):
            for k, effect in enumerate(multiply_lower(factor, columns)):
                information -= self._weight * (block.coupling[k] @ effect)
                crossed_terms.append((block.row_levels, -block.row_design[k], effect))
        groupings = []
        for block, factor in zip(source.nested, conditioning.covariance_factors):
            vectors = [conditioning.regressors @ row for row in _split_rows(block.information)]
            for levels, design, effect in crossed_terms:
                vectors = [
                    add_sparse_product(
                        vector, block.row_levels, levels, design * block.row_design[k], effect
                    )
                    for k, vector in enumerate(vectors)
                ]
            grouping = NestedGrouping(
                factor,
                _split_gram(block.gram),
                _split_rows(block.coupling),
                vectors,
                [_split_gram(gram) for gram in block.ancestor_grams],
                block.ancestor_levels,
            )
            groupings.append(grouping)
        eliminated = eliminate_groupings(groupings, self._weight)
        return _NestedFactor(precision, information, conditioning, eliminated)


def _split_rows(array: Tensor) -> list[Tensor]:
    return [array[k] for k in range(array.type.shape[0])]


def _split_gram(gram: Tensor) -> Gram:
    rows = _split_rows(gram)
    return [[row[k] for row in rows] for k in range(gram.type.shape[1])]


class _NestedFactor:
    """The Cholesky factor of the dense block and the nested groupings."""

    def __init__(
        self,
        precision: Tensor,
        information: Tensor,
        conditioning: Conditioning,
        groupings: Sequence[SchurComplement],
    ) -> None:
        self._groupings, self._conditioning = groupings, conditioning
        for grouping in groupings:
            for slope, mean in zip(grouping.slopes, grouping.means):
                precision, information = precision - slope @ slope.T, information - slope @ mean
        if (scale := conditioning.dense_scale) is not None:
            if scale.ndim == 1:
                precision, information = scale[:, None] * precision * scale, information * scale
            else:
                precision, information = scale.T @ precision @ scale, information @ scale
            precision += np.diag(np.asarray(conditioning.is_standardized, float))
        self._triangle = pt.linalg.cholesky(precision)
        self._mean = pt.linalg.solve_triangular(self._triangle, information, lower=True)
        dense_term = -pt.log(pt.diagonal(self._triangle)).sum()
        self.log_jac_det = sum_terms([dense_term, *(x.levels.log_jac_det for x in groupings)])

    def _compute_means(
        self, index: int, dense: Tensor, coarser: list[list[Tensor]]
    ) -> list[Tensor]:
        effects = [g.compute_effects(x) for g, x in zip(self._groupings[index + 1 :], coarser)]
        return self._groupings[index].compute_means(dense, effects)

    def backward(self, z: LatentValues) -> LatentValues:
        dense = pt.linalg.solve_triangular(self._triangle.T, self._mean + z.dense, lower=False)
        scaled = self._conditioning.scale_dense(dense)
        deviations: list[list[Tensor]] = []
        for index, grouping in reversed(list(enumerate(self._groupings))):
            means = self._compute_means(index, scaled, deviations)
            shifted = [mean + x for mean, x in zip(means, z.deviations[index])]
            deviations.insert(0, grouping.levels.backward(shifted))
        return LatentValues(dense, deviations)

    def forward(self, latent: LatentValues) -> LatentValues:
        scaled, level_z = self._conditioning.scale_dense(latent.dense), []
        for index, grouping in enumerate(self._groupings):
            shifted = grouping.levels.forward(latent.deviations[index])
            means = self._compute_means(index, scaled, latent.deviations[index + 1 :])
            level_z.append([x - mean for x, mean in zip(shifted, means)])
        return LatentValues(latent.dense @ self._triangle - self._mean, level_z)


def project_semidefinite(dense: Array, coupling: Array, gram: Array) -> tuple[Array, ...]:
    """A nearby positive semidefinite matrix with the pattern of a dense block and one grouping.

    A factorization that failed at some hyperparameters would exclude them from the posterior.
    `coupling` and `gram` have the levels as their third-last axis. Returns the Schur complement of
    the dense block, the remainder of that block, the coupling and the Gram matrices.
    """
    factor, inverse = _factor_absolute(gram)
    slopes = coupling @ inverse.mT
    explained = np.einsum("...lik,...ljk->...ij", slopes, slopes)
    residual, _ = _factor_absolute(dense - explained)
    return residual @ residual.mT, explained, slopes @ factor.mT, factor @ factor.mT


def _factor_absolute(matrices: Array) -> tuple[Array, Array]:
    """F and its pseudo-inverse, where F F' is each matrix with its eigenvalues made positive."""
    scales = np.sqrt(np.abs(matrices.diagonal(0, -2, -1)))[..., None]
    scales = np.where(scales > 0, scales, 1)
    scaled = matrices / scales / scales.mT
    values, vectors = np.linalg.eigh((scaled + scaled.mT) / 2)
    roots = np.sqrt(np.abs(values))[..., None, :]
    inverse = np.divide(vectors / scales, roots, out=np.zeros_like(vectors), where=roots > 1e-5)
    return scales * vectors * roots, inverse.mT
