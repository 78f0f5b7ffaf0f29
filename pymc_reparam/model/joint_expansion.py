"""The quadratic expansion of a likelihood with several linear predictors or vector parameters.

The precision assembler takes independent rows, each with one linear argument, a gradient and a
non-negative curvature. This module expresses the joint expansion as such working rows:

- The gradient comes from the graph, and the Hessian from its forward differences.
- Predictors that contain group effects keep one working row for each row and predictor.
- The other coefficients enter those rows through their regression on the rows' design, and their
  Schur complement adds one working row for each eigenvector.

The precision of the coefficients is then the observed one, and that of coefficients and effects
together is positive semidefinite for all group sds, which row-wise cross terms would not be.

Group effects absorb part of each residual, so the joint mode underestimates a dispersion that has
a formula, down to zero. As in the EM algorithm, the expansion is therefore that of the likelihood
averaged over the conditional distribution of the effects, by a two-point rule.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pytensor
import pytensor.tensor as pt
from scipy.linalg import block_diag

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.linalg.arrays import compute_qr_triangle
from pymc_reparam.model.log_density import get_row_arguments, sum_weighted_rows
from pymc_reparam.model.precision import TaylorExpansion
from pymc_reparam.model.spec import ModelSpec

_RELATIVE_STEP = 1e-4
DEFAULT_NOISE = 2.0
"""The sd of a Gaussian outcome that is as informative as a balanced binary one about a logit."""


def compute_data_factor(spec: ModelSpec, noise: float) -> Array:
    """Approximate the triangular factor of the likelihood's precision in the coefficient vector.

    `noise` is the sd of a Gaussian outcome that is as informative about the main predictor.
    """
    factors = []
    for name, predictor in spec.predictors.items():
        design_qr, sd = predictor.design_qr, noise if name is None else DEFAULT_NOISE
        spanned = design_qr.factor * np.sqrt(design_qr.total_count) / sd
        factors.append(compute_qr_triangle(spanned, design_qr.null_space.T / predictor.scale.unit))
    for vector in spec.family.vector_parameters.values():
        information = spec.design_qr.total_count / max(vector.size, 1)
        factors.append(np.eye(vector.size) * np.sqrt(information))
    return block_diag(*factors) if len(factors) > 1 else factors[0]


class JointExpander:
    """Expands the likelihood of `spec` in its coefficient vector and its group effects."""

    def __init__(
        self, spec: ModelSpec, hyperparameters: Tensor, values: Mapping[str, Tensor], noise: float
    ) -> None:
        """`values` are functions of the flat vector `hyperparameters`."""
        family, slices = spec.family, spec.encoder.coefficient_slices
        self._rows, self._names = spec.compressed_rows, list(spec.predictors)
        self._slices = [slices[name] for name in self._names]
        self._vector_start = self._slices[-1].stop
        self._is_concave = family.is_log_concave
        self._steps = np.full((len(self._names), 1), _RELATIVE_STEP)
        self._steps[0] *= noise
        # Orthonormal designs keep the Hessian well conditioned and free of units.
        self._factor = compute_data_factor(spec, noise)
        self._inverse_factor = np.linalg.inv(self._factor)
        self._designs = [
            self._rows.get_design(name) @ self._inverse_factor[part, part]
            for name, part in zip(self._names, self._slices)
        ]

        rows = self._rows.map_arrays(create_data_constant)
        etas, free = [pt.vector() for _ in self._names], pt.vector()
        arguments = {name: values[name] for name in family.scalar_parameters}
        for (name, link), eta in zip(family.predictor_links.items(), etas[1:]):
            arguments[name] = link.inverse(eta)
        for name, vector in family.vector_parameters.items():
            start, stop = (
                end - self._vector_start for end in (slices[name].start, slices[name].stop)
            )
            arguments[name] = vector.constrain(free[start:stop])
        arguments |= get_row_arguments(rows)
        self._effect_sds = pytensor.shared(np.zeros(len(self._rows)))
        self.is_averaged = bool(family.formula_parameters) and None in rows.group_parameters
        row_logp = self.average_over_effects(
            lambda eta: family.compute_logp(rows.outcome, eta, arguments), etas[0]
        )
        gradients = pt.grad(
            sum_weighted_rows(row_logp, rows), [*etas, free], disconnected_inputs="ignore"
        )
        self._gradient = BatchedFunction([hyperparameters, *etas, free], gradients)

    def average_over_effects(self, compute_logp: Callable[[Tensor], Tensor], eta: Tensor) -> Tensor:
        """Average a row-wise density around `eta`, by the sds of the latest expansion."""
        if not self.is_averaged:
            return compute_logp(eta)
        return (compute_logp(eta - self._effect_sds) + compute_logp(eta + self._effect_sds)) / 2

    def _update_effect_sds(self, curvature: Array, group_sds: Sequence[Array]) -> None:
        """Approximate each row's conditional sd of the main predictor's group effects."""
        rows, variances = self._rows, []
        groupings = zip(rows.group_parameters, rows.levels, rows.group_designs, group_sds)
        for parameter, levels, design, sds in groupings:
            if parameter is None:
                squares = design.T**2
                information = np.array([np.bincount(levels, curvature * x) for x in squares])
                variances.append((squares / (information[:, levels] + sds[:, None] ** -2)).sum(0))
        self._effect_sds.set_value(np.sqrt(np.max(variances, axis=0)))
        self._gradient.refresh_constants()

    def expand_likelihood(
        self, hyperparameters: Array, coefficients: Array, etas: Array, group_sds: Sequence[Array]
    ) -> tuple[Rows, TaylorExpansion]:
        """Return the working rows and their expansion.

        `etas` has one row for each predictor. `group_sds`, the sds of each grouping's standardized
        effects, is needed only if `is_averaged`.
        """
        arguments = (hyperparameters, etas, coefficients[self._vector_start :])
        if self.is_averaged:
            self._update_effect_sds(
                np.abs(self._compute_derivatives(*arguments)[1][0, 0]), group_sds
            )
        row_gradient, row_hessian, gradient, hessian = self._compute_derivatives(*arguments)
        is_other = np.ones(len(coefficients), bool)
        rows, expansion = Rows(np.zeros((0, len(coefficients))), None), np.zeros((3, 0))
        if self._rows.levels:
            grouped = sorted({0, *map(self._names.index, self._rows.group_parameters)})
            for j in grouped:
                is_other[self._slices[j]] = False
            rows, expansion = self._create_group_rows(
                grouped, coefficients, etas, row_gradient, row_hessian
            )
        design = rows.design[:, ~is_other]
        cross = hessian[np.ix_(~is_other, is_other)]
        regression = np.linalg.lstsq((design.T * expansion[2]) @ design, cross, rcond=1e-10)[0]
        rows.design[:, is_other] = design @ regression
        schur_complement = hessian[np.ix_(is_other, is_other)] - cross.T @ regression
        eigenvalues, eigenvectors = np.linalg.eigh(schur_complement)
        eigenvector_design = np.zeros((len(eigenvalues), len(coefficients)))
        eigenvector_design[:, is_other] = eigenvectors.T
        other_gradient = eigenvectors.T @ (gradient[is_other] - regression.T @ gradient[~is_other])

        count = len(eigenvalues)
        padded = rows.map_arrays(lambda x: np.pad(x, [(0, count)] + [(0, 0)] * (x.ndim - 1)))
        rows = replace(padded, design=np.vstack([rows.design, eigenvector_design]) @ self._factor)
        point, *derivatives = np.hstack(
            [expansion, [np.zeros(count), other_gradient, np.abs(eigenvalues)]]
        )
        return rows, TaylorExpansion(point + rows.design @ coefficients, *derivatives)

    def _compute_derivatives(
        self, hyperparameters: Array, etas: Array, free: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Compute the gradient and the negated Hessian by row, then in the orthonormal basis."""
        count, size = len(etas), len(free)
        steps = (etas + self._steps) - etas
        # The first point is unperturbed; each other one perturbs one predictor or one element.
        perturbations = np.eye(1 + count + size)[:, 1:]
        *by_row, by_element = (
            np.nan_to_num(values, posinf=0, neginf=0)
            for values in self._gradient(
                np.tile(hyperparameters, (len(perturbations), 1)),
                *(etas[j] + perturbations[:, j, None] * steps[j] for j in range(count)),
                free + perturbations[:, count:] * _RELATIVE_STEP,
            )
        )
        row_gradient = np.array([values[0] for values in by_row])
        row_hessian = np.array([(values[0] - values[1 : 1 + count]) / steps for values in by_row])
        tail = slice(self._vector_start, None)
        to_free = self._inverse_factor[tail, tail]
        gradient, hessian = np.empty(len(self._factor)), np.empty(self._factor.shape)
        gradient[tail] = by_element[0] @ to_free
        hessian[tail, tail] = (
            to_free.T @ (by_element[0] - by_element[1 + count :]) @ to_free / _RELATIVE_STEP
        )
        for j, (part, design) in enumerate(zip(self._slices, self._designs)):
            gradient[part] = row_gradient[j] @ design
            differences = (by_row[j][0] - by_row[j][1 + count :]) / _RELATIVE_STEP
            hessian[tail, part] = to_free.T @ differences @ design
            hessian[part, tail] = hessian[tail, part].T
            for k, other in enumerate(self._slices[: j + 1]):
                hessian[part, other] = (design.T * row_hessian[j, k]) @ self._designs[k]
                hessian[other, part] = hessian[part, other].T
        return row_gradient, row_hessian, gradient, (hessian + hessian.T) / 2

    def _create_group_rows(
        self,
        grouped: list[int],
        coefficients: Array,
        etas: Array,
        row_gradient: Array,
        row_hessian: Array,
    ) -> tuple[Rows, Array]:
        """Rotate each row's `grouped` predictors into independent working rows.

        The array holds their group effects, their gradients and their curvatures.
        """
        rows, count = self._rows, len(grouped)
        blocks = row_hessian[np.ix_(grouped, grouped)].transpose(2, 0, 1)
        if self._is_concave and count > 1:
            curvatures, rotations = np.linalg.eigh(blocks)
        else:
            # An indefinite block keeps only its diagonal.
            curvatures = np.diagonal(blocks, axis1=1, axis2=2)
            rotations = np.broadcast_to(np.eye(count), blocks.shape)

        def rotate_rows(j: int, values: Array) -> Array:
            loadings = rotations[:, grouped.index(j)].T
            return (loadings[..., None] * values.reshape(len(rows), -1)).reshape(loadings.size, -1)

        design = np.zeros((count * len(rows), len(coefficients)))
        effects, gradient = np.zeros((2, len(design)))
        for j in grouped:
            fixed = rows.compute_predictor(coefficients[self._slices[j]], [], self._names[j])
            design[:, self._slices[j]] = rotate_rows(j, self._designs[j])
            effects += rotate_rows(j, etas[j] - fixed)[:, 0]
            gradient += rotate_rows(j, row_gradient[j])[:, 0]
        group_designs = tuple(
            rotate_rows(self._names.index(name), matrix)
            for name, matrix in zip(rows.group_parameters, rows.group_designs)
        )
        levels = tuple(np.tile(indices, count) for indices in rows.levels)
        working_rows = Rows(design, None, levels=levels, group_designs=group_designs)
        return working_rows, np.array([effects, gradient, np.abs(curvatures.T.ravel())])
