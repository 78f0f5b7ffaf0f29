"""Raw, centred, standardized and QR coordinates: each is one triangular map of the coefficients."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Tensor
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.linalg.arrays import compute_log_determinant, compute_qr_triangle
from pymc_reparam.model.coordinates import (
    BoundedCoefficients,
    HyperparameterValues,
    Parameters,
    combine_bases,
    invert_affine,
)
from pymc_reparam.model.predictors import Predictor
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.coefficients import Affine, create_scale_map
from pymc_reparam.priors.hyperparameters import Hyperparameter
from pymc_reparam.transforms.base import TransformResult


def _create_basis(predictor: Predictor, coordinates: str) -> Affine:
    scale = {"raw": "original", "qr": "standardized"}.get(coordinates, coordinates)
    basis = create_scale_map(scale, predictor.design, predictor.scale)
    if coordinates != "qr":
        return basis
    triangle = compute_qr_triangle(predictor.design_qr.factor, predictor.design_qr.null_space.T)
    return Affine(triangle @ basis.matrix, triangle @ basis.shift)


class LinearCoordinates:
    means: tuple[Hyperparameter, ...] = ()
    includes_groups = False

    def __init__(self, spec: ModelSpec, name: str) -> None:
        bases = [_create_basis(predictor, name) for predictor in spec.predictors.values()]
        for vector in spec.family.vector_parameters.values():
            bases.append(Affine(np.eye(vector.size), np.zeros(vector.size)))
        prior, basis = spec.coefficients, Affine.stack_maps(bases)
        is_bounded = prior.get_prior_mask("is_bounded")
        self._bounded = BoundedCoefficients(prior)
        self._maps = combine_bases(basis, prior.to_theta, is_bounded)
        self.initial_point = np.where(is_bounded, 0, basis(spec.baseline))

    def create_transform(self, hyperparameters: HyperparameterValues) -> LinearTransform:
        return LinearTransform(*self._maps, self._bounded, hyperparameters.values)


@dataclass(frozen=True)
class LinearTransform:
    """Bounded elements of z are constrained first, within bounds that may depend on `values`."""

    to_coefficients: Affine
    to_theta: Affine
    bounded: BoundedCoefficients
    values: Mapping[str, Tensor]

    def backward(self, z: Tensor) -> TransformResult[Parameters]:
        log_jac_det = create_data_constant(compute_log_determinant(self.to_theta.matrix))
        if self.bounded:
            constrained, log_term = self.bounded.constrain_coefficients(
                z[self.bounded.indices], self.values
            )
            z, log_jac_det = self._replace_bounded(z, constrained), log_jac_det + log_term
        theta, coefficients = (_apply_affine(m, z) for m in (self.to_theta, self.to_coefficients))
        return TransformResult(Parameters(theta, coefficients=coefficients), log_jac_det)

    def forward(self, value: Parameters) -> Tensor:
        z = _apply_affine(invert_affine(self.to_theta), value.theta)
        if not self.bounded:
            return z
        return self._replace_bounded(
            z, self.bounded.unconstrain_coefficients(value.theta, self.values)
        )

    def _replace_bounded(self, z: Tensor, replacements: Tensor) -> Tensor:
        source = np.arange(len(self.to_theta.shift))
        source[self.bounded.indices] = len(source) + np.arange(len(self.bounded))
        return pt.concatenate([z, replacements])[source]


def _apply_affine(affine: Affine, x: Tensor) -> Tensor:
    return create_data_constant(affine.matrix) @ x + create_data_constant(affine.shift)
