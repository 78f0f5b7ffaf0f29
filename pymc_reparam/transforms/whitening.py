"""The bijection from nearly standard normal coordinates z to a model's parameters."""

from typing import Protocol

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Tensor
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.laplace.approximation import LaplaceApproximation
from pymc_reparam.linalg.arrays import map_arrays
from pymc_reparam.linalg.factor import BlockSizes, Conditioning, LatentValues
from pymc_reparam.transforms.base import TransformResult


class Parameterization[Value](Protocol):
    """A front end's bijection between its parameters and a `LatentModel`'s two parts."""

    block_sizes: BlockSizes

    def create_conditioning(self, hyperparameters: Tensor) -> Conditioning: ...

    def compute_value(self, hyperparameters: Tensor, latent: LatentValues) -> tuple[Value, Tensor]:
        """The parameters and the log Jacobian determinant."""

    def split_value(self, value: Value) -> tuple[Tensor, LatentValues]:
        """The inverse of `compute_value`."""


class WhiteningTransform[Value]:
    """z holds the hyperparameters, whitened linearly, then the latent variables given them."""

    def __init__(
        self, parameterization: Parameterization[Value], approximation: LaplaceApproximation
    ) -> None:
        self._parameterization, self._approximation = parameterization, approximation
        self._precision = map_arrays(create_data_constant, approximation.precision)
        self._count = len(approximation.mean)

    def backward(self, z: Tensor) -> TransformResult[Value]:
        parameterization, approximation = self._parameterization, self._approximation
        hyperparameters, log_terms = pt.constant(np.zeros(0)), []
        if self._count:
            factor = approximation.covariance_factor
            product = (create_data_constant(factor) * z[: self._count]).sum(axis=1)
            hyperparameters = create_data_constant(approximation.mean) + product
            log_terms.append(create_data_constant(np.linalg.slogdet(factor)[1]))
        latent = parameterization.block_sizes.split_vector(z, self._count)
        if self._precision is not None:
            conditioning = parameterization.create_conditioning(hyperparameters)
            latent, log_term = self._precision.create_factor(conditioning).backward(latent)
            log_terms.append(log_term)
        value, log_term = parameterization.compute_value(hyperparameters, latent)
        return TransformResult(value, pt.add(log_term, *log_terms))

    def forward(self, value: Value) -> Tensor:
        parameterization, approximation = self._parameterization, self._approximation
        hyperparameters, latent = parameterization.split_value(value)
        parts = []
        if self._count:
            inverse = create_data_constant(np.linalg.inv(approximation.covariance_factor))
            centred = hyperparameters - create_data_constant(approximation.mean)
            parts.append((inverse * centred).sum(axis=1))
        if self._precision is not None:
            conditioning = parameterization.create_conditioning(hyperparameters)
            parts.append(
                self._precision.create_factor(conditioning).forward(latent).concatenate_parts()
            )
        return pt.concatenate(parts)
