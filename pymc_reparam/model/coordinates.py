"""The interface of a coordinate system, and the operations that all of them share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import graph_replace

from pymc_reparam._compat.pymc import get_default_transform
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.linalg.arrays import invert_matrix
from pymc_reparam.linalg.triangular import TriangularMatrix
from pymc_reparam.priors.coefficients import Affine, CoefficientPrior
from pymc_reparam.priors.hyperparameters import Hyperparameter
from pymc_reparam.transforms.base import Transform


@dataclass(frozen=True)
class HyperparameterValues:
    """The parameters that a coordinate system takes as given."""

    values: dict[str, Tensor]
    covariance_factors: list[TriangularMatrix]
    """For each grouping, the Cholesky factor of its effects' covariance."""


@dataclass(frozen=True)
class Parameters:
    """The coefficients, pooled means and group effects that the sampling coordinates map to."""

    theta: Tensor
    """The coefficients on the scales of their priors."""
    means: dict[str, Tensor] = field(default_factory=dict)
    deviations: dict[int, list[Tensor]] = field(default_factory=dict)
    """By grouping, the standard normal vectors from which its effects are computed."""
    coefficients: Tensor = None
    """Those of the standardized design. Computing them from theta could lose precision."""

    def substitute_variable(self, old: Tensor, new: Tensor) -> Parameters:
        """The parameters as functions of `new`; copying a graph is faster than building it."""
        tensors = [self.theta, self.coefficients, *self.means.values()]
        tensors += [column for columns in self.deviations.values() for column in columns]
        copy = dict(zip(tensors, graph_replace(tensors, {old: new})))
        means = {name: copy[mean] for name, mean in self.means.items()}
        deviations = {g: [copy[x] for x in columns] for g, columns in self.deviations.items()}
        return Parameters(copy[self.theta], means, deviations, copy[self.coefficients])


class Coordinates(Protocol):
    """A coordinate system of one specification: a `Transform` for each hyperparameter value."""

    initial_point: Array
    """A value of z near the posterior."""
    means: tuple[Hyperparameter, ...]
    """The pooled means that z includes; the others are separate free variables."""
    includes_groups: bool

    def create_transform(self, hyperparameters: HyperparameterValues) -> Transform[Parameters]: ...


def constrain_value(dist: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """A value in the support of `dist`, by PyMC's usual transform, and the log Jacobian."""
    transform, inputs = get_default_transform(dist), dist.owner.inputs
    if transform is None:
        return free, pt.constant(0.0)
    return transform.backward(free, *inputs), transform.log_jac_det(free, *inputs).sum()


def unconstrain_value(dist: Tensor, value: Tensor) -> Tensor:
    transform = get_default_transform(dist)
    return value if transform is None else transform.forward(value, *dist.owner.inputs)


class BoundedCoefficients:
    """The coefficients whose priors have bounded support, which no linear map can respect."""

    def __init__(self, prior: CoefficientPrior) -> None:
        self.blocks = [block for block in prior.blocks if block.prior.is_bounded]
        self.indices = np.array([j for block in self.blocks for j in block.indices], int)
        ends = np.cumsum([len(block.indices) for block in self.blocks]).tolist()
        self._slices = [slice(a, b) for a, b in zip([0, *ends], ends)]

    def __len__(self) -> int:
        return len(self.indices)

    def constrain_coefficients(
        self, free: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        parts = [
            constrain_value(b.build_distribution(values), free[s])
            for b, s in zip(self.blocks, self._slices)
        ]
        return pt.concatenate([theta for theta, _ in parts]), sum(log for _, log in parts)

    def unconstrain_coefficients(self, theta: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """The free values of the bounded elements of the whole vector `theta`."""
        return pt.concatenate(
            [unconstrain_value(b.build_distribution(values), theta[b.indices]) for b in self.blocks]
        )


def invert_affine(triangle: Affine) -> Affine:
    matrix = invert_matrix(triangle.matrix)
    return Affine(matrix, -matrix @ triangle.shift)


def combine_bases(basis: Affine, to_theta: Affine, is_direct: Array) -> tuple[Affine, Affine]:
    """Maps to the coefficients and to theta, from theta where `is_direct` and `basis` elsewhere."""
    to_coefficients = invert_affine(
        Affine(
            np.where(is_direct[:, None], to_theta.matrix, basis.matrix),
            np.where(is_direct, to_theta.shift, basis.shift),
        )
    )
    matrix = np.where(
        is_direct[:, None], np.eye(len(is_direct)), to_theta.matrix @ to_coefficients.matrix
    )
    return to_coefficients, Affine(matrix, np.where(is_direct, 0, to_theta(to_coefficients.shift)))
