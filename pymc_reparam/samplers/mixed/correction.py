"""A correction for the way that whitened coordinates still depend on the hyperparameters.

A fixed quadratic fits the likelihood of a sparse level only near one value of its sd. Elsewhere
the whitened coordinate z has a mean other than 0 and an sd other than 1, and thousands of levels
together then determine the sd. Holding `(z - shift(h)) / stretch(h)` fixed instead removes that
to first order. By Stein's identity the slopes of `shift` and of `log(stretch)` are posterior
averages of the derivative in h of the gradient in z, which few draws estimate well.
"""

from collections.abc import Callable

import numpy as np

from pymc_reparam._typing import Array

_RELATIVE_STEP = 0.05
_MAX_DISTANCE = 3.5
"""In posterior sds; the correction saturates there."""
_MIN_INFORMATION = 0.25
"""The information that a correction must remove, relative to that of the marginal posterior."""


class WhiteningCorrection:
    """The correction of one block for the hyperparameters at `indices`."""

    def __init__(self, indices: Array) -> None:
        self._indices = indices
        self.is_active = False
        self._draws: list[Array] = []
        self._sums: Array | float = 0.0

    def record_derivatives(
        self,
        compute_gradient: Callable[[Array, Array], Array],
        hyperparameters: Array,
        z: Array,
        sds: Array,
    ) -> None:
        """`compute_gradient` gives the gradient in z for batches of hyperparameters and of z."""
        size, steps = len(self._indices), _RELATIVE_STEP * sds
        points = np.repeat(hyperparameters[None], size + 1, axis=0)
        points[np.arange(1, size + 1), :, self._indices] += steps[:, None]
        gradients = compute_gradient(np.concatenate(points), np.tile(z, (size + 1, 1)))
        gradients = gradients.reshape(size + 1, *z.shape)
        derivatives = (gradients[1:] - gradients[0]) / steps[:, None, None]
        if np.isfinite(derivatives).all():
            self._sums += np.array([derivatives, derivatives * z / 2]).sum(axis=2)
            self._draws.append(hyperparameters[:, self._indices])

    def fit_slopes(self) -> None:
        if not self._draws:
            return
        draws = np.concatenate(self._draws)
        self._centre, self._sds = draws.mean(axis=0), draws.std(axis=0) + 1e-12
        slopes = np.asarray(self._sums) / len(draws) * self._sds[:, None]
        # Larger slopes come from a few extreme draws, and do not hold over the posterior's range.
        self._shifts, self._log_stretches = slopes[0].clip(-3, 3), slopes[1].clip(-0.2, 0.2)
        information = (self._shifts**2 + 2 * self._log_stretches**2).sum(axis=1)
        self.is_active = bool(information.max() > _MIN_INFORMATION)
        self._draws, self._sums = [], 0.0

    def _compute_distance(self, hyperparameters: Array) -> Array:
        distance = (hyperparameters[:, self._indices] - self._centre) / self._sds
        return _MAX_DISTANCE * np.tanh(distance / _MAX_DISTANCE)

    def remove_dependence(self, hyperparameters: Array, z: Array) -> Array:
        """Return the coordinates that an update of the hyperparameters holds fixed."""
        if not self.is_active:
            return z
        distance = self._compute_distance(hyperparameters)
        return (z - distance @ self._shifts) * np.exp(-distance @ self._log_stretches)

    def restore_dependence(self, hyperparameters: Array, fixed: Array) -> tuple[Array, Array]:
        """Invert `remove_dependence` for a tiled batch; return z and the log Jacobian."""
        count = len(hyperparameters)
        if not self.is_active:
            return np.tile(fixed, (count // len(fixed), 1)), np.zeros(count)
        distance = self._compute_distance(hyperparameters)
        z = np.exp(distance @ self._log_stretches)
        z.reshape(-1, *fixed.shape)[:] *= fixed
        z += distance @ self._shifts
        return z, distance @ self._log_stretches.sum(axis=1)
