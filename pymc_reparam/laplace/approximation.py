"""The nested Laplace approximation of a `LatentModel`.

Two steps alternate. Given the hyperparameters, Newton's method moves the latent variables to their
conditional mode; z = 0 in the precision's factor is the Newton step. Given that expansion, the
density at z = 0 approximates the hyperparameters' marginal, whose mode, unlike the joint one, is
not at sd = 0 (Rue, Martino and Chopin, 2009).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.laplace.latent import LatentModel
from pymc_reparam.laplace.mode import Mode, find_mode
from pymc_reparam.linalg.arrays import map_arrays, replace_non_finite
from pymc_reparam.linalg.factor import Precision

_MAX_NEWTON_STEPS = 50
_MAX_ALTERNATIONS = 60
_STEP_SIZES = np.array([0, 1, 4, 0.5, 0.2, 0.03, 1e-3, 1e-6])
_FAR_FROM_MODE = 100.0
"""After a gain in log density this large, longer steps are tried too."""


@dataclass(frozen=True)
class LaplaceApproximation:
    """The hyperparameters are Gaussian, and the latent variables are Gaussian given them."""

    mean: Array
    covariance_factor: Array
    precision: Precision | None
    """None if there are no latent variables."""


class LaplaceSolver:
    """Holds the graph of the conditional mode, so that several starts can share it."""

    def __init__(
        self,
        model: LatentModel,
        bind_conditional_mode: Callable[[Precision], BatchedFunction] | None = None,
    ) -> None:
        """`bind_conditional_mode` supplies that graph's function, if the caller has cached it."""
        self._model, self._has_latent = model, len(model.latent_indices) > 0
        # Large crossed groupings converge linearly, and the last gains change no coordinate much.
        self._tolerance = max(1e-2, 1e-4 * len(model.latent_indices))
        self._shared: list[Tensor] = []
        self._conditional_mode: BatchedFunction | None = None
        self._bind_conditional_mode = bind_conditional_mode

    def _set_precision(self, precision: Precision) -> None:
        if self._bind_conditional_mode is not None:
            self._conditional_mode = self._bind_conditional_mode(precision)
            return
        if self._conditional_mode is not None:
            shared = iter(self._shared)
            map_arrays(lambda array: next(shared).set_value(array, borrow=True), precision)
            self._conditional_mode.refresh_constants()
            return

        def share_array(array: Array) -> Tensor:
            self._shared.append(pytensor.shared(array, shape=array.shape, borrow=True))
            return self._shared[-1]

        model, sizes = self._model, self._model.block_sizes
        hyperparameters, conditioning = model.build_conditioning_graph()
        factor = map_arrays(share_array, precision).create_factor(conditioning)
        latent, log_jac_det = factor.backward(
            sizes.split_vector(pt.constant(np.zeros(sizes.total)))
        )
        vector = latent.concatenate_parts() if latent.deviations else latent.dense
        self._conditional_mode = BatchedFunction([hyperparameters], [vector, log_jac_det])

    def _compute_conditional_modes(self, hyperparameters: Array) -> tuple[Array, Array]:
        model = self._model
        points = np.empty((len(hyperparameters), len(model.start)))
        points[:, model.hyperparameter_indices] = hyperparameters
        assert self._conditional_mode is not None
        points[:, model.latent_indices], log_jac_dets = self._conditional_mode(hyperparameters)
        return points, log_jac_dets

    def _evaluate_marginal(self, hyperparameters: Array) -> Array:
        points, log_jac_dets = self._compute_conditional_modes(hyperparameters)
        return replace_non_finite(self._model.evaluate_logp(points) + log_jac_dets)

    def _optimize_latent(self, point: Array) -> Array:
        model = self._model
        for _ in range(_MAX_NEWTON_STEPS):
            self._set_precision(model.compute_precision(point))
            [target], _ = self._compute_conditional_modes(point[None, model.hyperparameter_indices])
            trials = point + np.outer(_STEP_SIZES, np.nan_to_num(target - point))
            # The full step usually succeeds, and on tall data each further trial is a costly pass.
            log_densities = model.evaluate_surrogate(trials[:2])
            if not log_densities[0] - 1e-3 <= log_densities[1] < log_densities[0] + _FAR_FROM_MODE:
                log_densities = np.append(log_densities, model.evaluate_surrogate(trials[2:]))
            point = trials[log_densities.argmax()]
            if not log_densities.max() > log_densities[0] + self._tolerance:
                break
        return point

    def find_mode(self, start: Array) -> Mode:
        """A whole point, with the covariance and log density of the hyperparameters' marginal."""
        indices = self._model.hyperparameter_indices
        factor = np.eye(len(indices))
        if not self._has_latent:
            return find_mode(self._model.evaluate_logp, start, factor)
        point = self._optimize_latent(start)
        if not len(indices):
            return Mode(point, factor, float(self._model.evaluate_logp(point[None])[0]))
        for _ in range(_MAX_ALTERNATIONS):
            [previous] = self._evaluate_marginal(point[None, indices])
            mode = find_mode(self._evaluate_marginal, point[indices], factor, max_iterations=20)
            if not np.isfinite(mode.log_density):
                break
            [point], _ = self._compute_conditional_modes(mode.point[None])
            point, factor = self._optimize_latent(point), mode.covariance_factor
            if mode.log_density < previous + 2 * self._tolerance:
                break
        return Mode(point, factor, mode.log_density)

    def create_approximation(self, mode: Mode) -> LaplaceApproximation:
        model = self._model
        precision = model.compute_precision(mode.point, True) if self._has_latent else None
        mean = mode.point[model.hyperparameter_indices]
        return LaplaceApproximation(mean, mode.covariance_factor, precision)
