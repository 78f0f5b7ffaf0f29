"""Assemble a specification's structured precision from row-wise derivatives and its design."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from scipy import sparse

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.linalg.block import BlockPrecision, GroupBlock
from pymc_reparam.linalg.factor import Precision, QuadraticForm
from pymc_reparam.linalg.spectral import SpectralPrecision
from pymc_reparam.linalg.structured import StructuredMatrix
from pymc_reparam.model.layout import Layout, get_location_scale


@dataclass(frozen=True)
class TaylorExpansion:
    """Independent log densities near `point`, with their first and negated second derivatives."""

    point: Array
    gradient: Array
    curvature: Array

    def weight_design(self, design: Array, dense_size: int) -> Array:
        """The matrix W such that, for any column x, x' W is [its precision with the dense block,
        its information from each regressor]. `design` maps the working vector to the arguments."""
        weighted = design * self.curvature[:, None]
        weighted[:, dense_size:] *= -1
        weighted[:, -1] = self.gradient + self.curvature * (self.point - design[:, -1])
        return weighted


class PrecisionAssembler:
    def __init__(self, layout: Layout, rows: Rows) -> None:
        self._layout, self._rows, row_indices = layout, rows, np.arange(len(rows))
        self._sparse_design = None
        if StructuredMatrix.is_large_enough(rows.design) and not layout.dense:
            structured = StructuredMatrix(rows.design)
            self._sparse_design = structured if structured.is_sparse else None
        if self._sparse_design is None:
            self._design = rows.design @ layout.to_coefficients
        else:
            self._design = self._sparse_design.multiply_columns(layout.to_coefficients)
        self._design[:, -1] += rows.get_or_default("offset")
        for g, positions in layout.dense.items():
            self._design[row_indices, positions[:, rows.levels[g]]] = rows.group_designs[g].T
        self._transposed_designs = {
            g: [
                sparse.csr_array(
                    (column, (rows.levels[g], row_indices)), (layout.shapes[g][1], len(rows))
                )
                for column in rows.group_designs[g].T
            ]
            for g in layout.blocked
        }

    def assemble_precision(
        self,
        likelihood: TaylorExpansion,
        prior: TaylorExpansion,
        noise: Array,
        effects: Sequence[Array],
        largest_sd: float,
    ) -> Precision:
        """Only crossed groupings use the current `effects` and the finest grouping's sd."""
        layout, size = self._layout, self._layout.dense_size
        weighted = likelihood.weight_design(self._design, size)
        if self._sparse_design is None:
            products = self._design[:, :size].T @ weighted
        else:
            products = self._sparse_design.multiply_transposed(weighted)
            products = layout.to_coefficients[:, :size].T @ products
        data_form = QuadraticForm(*np.hsplit(products, [size]))
        prior_form = self._assemble_prior(prior)
        if layout.is_diagonal:
            return SpectralPrecision.diagonalize_forms(
                noise, prior_form, data_form, layout.is_quadratic
            )
        curvature, nested, crossed = likelihood.curvature, [], []
        for index, g in enumerate(layout.nested):
            coupling, information = np.hsplit(self._sum_by_level(g, weighted), [size])
            gram, *grams = (self._compute_gram(g, h, curvature) for h in layout.nested[index:])
            ancestors = accumulate(layout.parents[index:], lambda levels, parents: parents[levels])
            row_arrays = self._get_row_arrays(g, curvature)
            nested.append(GroupBlock(gram, coupling, information, grams, [*ancestors], *row_arrays))
        for g in layout.crossed:
            fraction = self._compute_residual_fraction(g, curvature, largest_sd)
            gram = self._compute_gram(g, g, curvature * fraction)
            information = self._sum_by_level(g, likelihood.gradient[:, None])
            information += np.einsum("ijl,jl->il", gram, effects[g])[:, None]
            coupling = self._sum_by_level(g, weighted[:, :size])
            row_arrays = self._get_row_arrays(g, curvature)
            crossed.append(GroupBlock(gram, coupling, information, [], [], *row_arrays))
        return BlockPrecision(noise, prior_form, data_form, nested, crossed)

    def _assemble_prior(self, prior: TaylorExpansion) -> QuadraticForm:
        layout, size = self._layout, self._layout.dense_size
        design = layout.to_theta[:, :size] * ~layout.is_direct[:, None]
        matrix = design.T @ prior.weight_design(layout.to_theta, size)
        # The basis starts with unit precision; the ridge keeps a flat direction invertible.
        rotated = np.flatnonzero(~layout.is_direct[layout.terms])
        matrix[rotated, rotated] += 1e-12
        for i, mean in enumerate(layout.means, len(layout.terms)):
            location, scale = np.array(get_location_scale(mean.prior), float)
            matrix[i, [i, -1]] += np.array([1, location]) / scale**2
        return QuadraticForm(*np.hsplit(matrix, [size]))

    def _sum_by_level(self, g: int, columns: Array) -> Array:
        """By effect of grouping `g`, column and level, the sum over rows of the two's product."""
        return np.array([(design @ columns).T for design in self._transposed_designs[g]])

    def _compute_gram(self, g: int, other: int, curvature: Array) -> Array:
        return self._sum_by_level(g, self._rows.group_designs[other] * curvature[:, None])

    def _get_row_arrays(self, g: int, curvature: Array) -> tuple[Array, ...]:
        if not self._layout.crossed:
            return ()
        return self._rows.levels[g], self._rows.group_designs[g].T * np.sqrt(curvature)

    def _compute_residual_fraction(self, g: int, curvature: Array, largest_sd: float) -> Array:
        """The fraction of each row's information on `g` not absorbed by the finest grouping."""
        layout, rows = self._layout, self._rows
        finest = rows.levels[layout.nested[0]]
        weights = curvature * rows.group_designs[layout.nested[0]][:, 0] ** 2
        cells = np.unique(finest * layout.shapes[g][1] + rows.levels[g], return_inverse=True)[1]
        level_precision = np.bincount(finest, weights)[finest] + largest_sd**-2
        return 1 - np.bincount(cells, weights)[cells] / level_precision
