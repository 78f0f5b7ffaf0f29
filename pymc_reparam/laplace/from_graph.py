"""The `LatentModel` of any PyMC graph."""

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Tensor
from pymc_reparam.graph.variables import Values
from pymc_reparam.laplace.curvature import select_estimator
from pymc_reparam.laplace.working import WorkingCoordinates
from pymc_reparam.linalg.factor import Conditioning, LatentValues


class GraphLatentModel:
    """It is also the `Parameterization` whose values are the model's value variables."""

    def __init__(self, coordinates: WorkingCoordinates) -> None:
        self.coordinates, self.start = coordinates, coordinates.start
        self.evaluate_logp = coordinates.evaluate_logp
        self.evaluate_surrogate = coordinates.evaluate_surrogate
        self.estimator = estimator = select_estimator(coordinates)
        self.compute_precision = estimator.compute_precision
        self.create_conditioning = estimator.create_conditioning
        self.hyperparameter_indices = coordinates.hyperparameter_indices
        self.latent_indices, self.block_sizes = estimator.latent_indices, estimator.block_sizes
        self.positions = np.argsort(np.append(self.hyperparameter_indices, self.latent_indices))
        """For each working coordinate, its position in [hyperparameters, latent variables]."""

    def build_conditioning_graph(self) -> tuple[Tensor, Conditioning]:
        hyperparameters = pt.tensor(dtype="float64", shape=self.hyperparameter_indices.shape)
        return hyperparameters, self.create_conditioning(hyperparameters)

    def compute_value(self, hyperparameters: Tensor, latent: LatentValues) -> tuple[Values, Tensor]:
        if not len(self.latent_indices):
            return self.coordinates.compute_values(hyperparameters)
        point = pt.concatenate([hyperparameters, latent.concatenate_parts()])[self.positions]
        return self.coordinates.compute_values(point)

    def split_value(self, value: Values) -> tuple[Tensor, LatentValues]:
        point = self.coordinates.compute_point(value)
        latent = self.block_sizes.split_vector(point[self.latent_indices])
        return point[self.hyperparameter_indices], latent
