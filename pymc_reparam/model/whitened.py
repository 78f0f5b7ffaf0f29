"""Whitened coordinates: given the hyperparameters, z is nearly standard normal in the posterior.

z is [the bounded coefficients, the dense block, the nested groupings, the crossed groupings].
"""

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.laplace.approximation import LaplaceApproximation
from pymc_reparam.linalg.arrays import compute_log_determinant, invert_matrix
from pymc_reparam.linalg.factor import Conditioning, LatentValues
from pymc_reparam.linalg.triangular import sum_terms
from pymc_reparam.model.coordinates import HyperparameterValues, Parameters
from pymc_reparam.model.layout import Layout, get_location_scale, get_parameter_name
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.transforms.whitening import WhiteningTransform


class WhitenedCoordinates:
    """`approximation` has the unconstrained bounded coefficients as its hyperparameters.

    The model's own hyperparameters stay free variables, under their own names and priors.
    """

    includes_groups = True

    def __init__(
        self, spec: ModelSpec, layout: Layout, approximation: LaplaceApproximation
    ) -> None:
        self.layout, self.means, self.approximation = layout, layout.means, approximation
        self._spec, offset = spec, len(layout.bounded)
        self.dense_slice = slice(offset, offset + layout.dense_size)
        self.level_slices = dict(zip(layout.blocked, layout.block_sizes.get_level_slices(offset)))
        """By grouping outside the dense block, and by effect, the position of its levels in z."""
        self.initial_point = np.zeros(offset + layout.block_sizes.total)

    def create_transform(
        self, hyperparameters: HyperparameterValues
    ) -> WhiteningTransform[Parameters]:
        parameterization = SpecParameterization(self._spec, self.layout, hyperparameters)
        return WhiteningTransform(parameterization, self.approximation)


class SpecParameterization:
    """The map from the unconstrained bounded coefficients and the latent blocks to `Parameters`."""

    def __init__(
        self, spec: ModelSpec, layout: Layout, hyperparameters: HyperparameterValues
    ) -> None:
        self._layout, self._hyperparameters = layout, hyperparameters
        self.block_sizes, self._pooled_sds = layout.block_sizes, self._compute_pooled_sds()
        family, pattern = spec.family, self._create_scale_pattern()
        # A Student-t without a hierarchy keeps a fixed map, so that its other modes stay spherical.
        follows_noise = family.is_quadratic or (family.has_outcome_units and not layout.is_diagonal)
        self._noise = family.compute_effective_sd(hyperparameters.values) if follows_noise else None
        self._scale_diagonal, self._dense_scale = np.diag(pattern), None
        if (self._scale_diagonal > 1).any():
            is_diagonal = np.count_nonzero(pattern) == layout.dense_size
            self._scale_entries = self._compute_scale_entries()
            self._dense_scale = self._scale_entries[np.diag(pattern) if is_diagonal else pattern]

    def _constrain_bounded(self, free: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The bounded coefficients and their log Jacobian, each as a list of at most one tensor."""
        if not self._layout.bounded:
            return [], []
        theta, log_jac_det = self._layout.bounded.constrain_coefficients(
            free, self._hyperparameters.values
        )
        return [theta], [log_jac_det]

    def _create_regressors(self, bounded: list[Tensor]) -> Tensor:
        values = self._hyperparameters.values
        means = [values[name][None] for name in self._layout.conditioned_means]
        return pt.concatenate([*bounded, *means, pt.constant(np.ones(1))])

    def create_conditioning(self, hyperparameters: Tensor) -> Conditioning:
        factors = self._hyperparameters.covariance_factors
        return Conditioning(
            noise=self._noise,
            regressors=self._create_regressors(self._constrain_bounded(hyperparameters)[0]),
            dense_scale=self._dense_scale,
            is_standardized=self._scale_diagonal > 1,
            covariance_factors=[factors[g] for g in self._layout.blocked],
        )

    def compute_value(
        self, hyperparameters: Tensor, latent: LatentValues
    ) -> tuple[Parameters, Tensor]:
        layout, conditioning = self._layout, self.create_conditioning(hyperparameters)
        scaled, size = conditioning.scale_dense(latent.dense), layout.dense_size
        theta, coefficients = (
            create_data_constant(matrix[:, :size]) @ scaled
            + create_data_constant(matrix[:, size:]) @ conditioning.regressors
            for matrix in (layout.to_theta, layout.to_coefficients)
        )
        means = {mean.name: scaled[i] for i, mean in enumerate(layout.means, len(layout.terms))}
        deviations = dict(zip(layout.blocked, latent.deviations))
        for g, positions in layout.dense.items():
            deviations[g] = [latent.dense[row[0] : row[-1] + 1] for row in positions]
        log_terms = [create_data_constant(compute_log_determinant(layout.to_theta[layout.terms]))]
        log_terms += self._constrain_bounded(hyperparameters)[1]
        log_terms += [pt.log(sd).sum() for sd in self._pooled_sds]
        parameters = Parameters(theta, means, dict(sorted(deviations.items())), coefficients)
        return parameters, sum_terms(log_terms)

    def split_value(self, value: Parameters) -> tuple[Tensor, LatentValues]:
        layout, count = self._layout, len(self._layout.terms)
        bounded, free = [], pt.constant(np.zeros(0))
        if layout.bounded:
            bounded = [value.theta[layout.bounded.indices]]
            free = layout.bounded.unconstrain_coefficients(
                value.theta, self._hyperparameters.values
            )
        others = [value.means[mean.name][None] for mean in layout.means]
        others += [column for g in layout.dense for column in value.deviations[g]]
        to_theta = layout.to_theta[layout.terms]
        # Group effects have zero columns in to_theta, so their deviations can replace them here.
        remainder = pt.concatenate([*others, self._create_regressors(bounded)])
        residual = value.theta[layout.terms] - create_data_constant(to_theta[:, count:]) @ remainder
        terms = create_data_constant(invert_matrix(to_theta[:, :count])) @ residual
        if layout.pooled:
            terms = terms / self._scale_entries[self._scale_diagonal[:count]]
        deviations = [value.deviations[g] for g in layout.blocked]
        return free, LatentValues(pt.concatenate([terms, *others]), deviations)

    def _compute_pooled_sds(self) -> list[Tensor]:
        sds = []
        for block in self._layout.pooled:
            fixed_sd = (get_location_scale(block.prior) or (0, 1))[1]
            sd = self._hyperparameters.values.get(get_parameter_name(block, 1), fixed_sd)
            sds.append(pt.as_tensor(sd, dtype="float64") * np.ones(len(block.indices)))
        return sds

    def _compute_scale_entries(self) -> Tensor:
        """0, 1, the sd of each pooled term, and each dense grouping's covariance factor."""
        zero = pt.constant(np.float64(0))
        factor_entries = [
            row.get(j, zero)[None]
            for g in self._layout.dense
            for i, row in enumerate(self._hyperparameters.covariance_factors[g])
            for j in range(i + 1)
        ]
        return pt.concatenate([np.array([0.0, 1.0]), *self._pooled_sds, *factor_entries])

    def _create_scale_pattern(self) -> Array:
        """For each element of the dense block's scale matrix, its index in the scale entries."""
        layout = self._layout
        pattern = np.eye(layout.dense_size, dtype=int)
        pooled = np.searchsorted(layout.terms, [j for b in layout.pooled for j in b.indices])
        pattern[pooled, pooled] = 2 + np.arange(len(pooled))
        entry = 2 + len(pooled)
        for positions in layout.dense.values():
            for i, j in zip(*np.tril_indices(len(positions))):
                pattern[positions[i], positions[j]] = entry
                entry += 1
        return pattern
