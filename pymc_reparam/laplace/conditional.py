"""The Laplace solver and the whitening of models that factorize their precision numerically."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.laplace.approximation import LaplaceSolver
from pymc_reparam.laplace.banded import BandedLatentModel
from pymc_reparam.laplace.basis import BasisLatentModel
from pymc_reparam.laplace.mode import Mode

type ConditionalModel = BandedLatentModel | BasisLatentModel
"""Computes the latent variables' conditional Gaussian itself, in `transform_latent`."""

_BLOCK_ELEMENTS = 2**15


class ConditionalSolver(LaplaceSolver):
    """The conditional mode comes from a `ConditionalModel`, not from a symbolic factor."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._transform_latent = model.transform_latent

    def _set_precision(self, precision: Any) -> None:
        self._expansion = precision

    def _compute_conditional_modes(self, hyperparameters: Array) -> tuple[Array, Array]:
        return self._transform_latent(self._expansion, hyperparameters, 0.0, 1)


def create_whitening(model: ConditionalModel, mode: Mode) -> Callable[[Array], list[Array]]:
    """Create the map from z to its log Jacobian, up to a constant, and the value variables."""
    indices, block_size = model.hyperparameter_indices, max(_BLOCK_ELEMENTS // len(model.start), 1)
    expansion: Any = model.compute_precision(mode.point)
    step_count = model.count_newton_steps(expansion, mode.point[indices])

    def transform_block(z: Array) -> tuple[Array, Array]:
        hyperparameters = mode.point[indices] + z[:, indices] @ mode.covariance_factor.T
        latent = z[:, model.latent_indices]
        return model.transform_latent(expansion, hyperparameters, latent, step_count)

    def transform_points(z: Array) -> list[Array]:
        blocks = map(transform_block, np.split(z, range(block_size, len(z), block_size)))
        points, log_jac_dets = map(np.concatenate, zip(*blocks))
        return [log_jac_dets, *model.density.unravel_points(points).values()]

    return transform_points
