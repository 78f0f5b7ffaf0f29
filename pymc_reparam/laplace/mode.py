"""Find a mode and its curvature from batches of log densities alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_reparam._typing import Array

type LogDensityFunction = Callable[[Array], Array]

_DIFFERENCE_STEP = 0.25
"""The step of the finite differences, in posterior sds."""
_STEP_SIZES = np.array([16, 4, 2, 1, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-4])
_STEP_LENGTHS = np.array([1, 10, 100])


@dataclass(frozen=True)
class Mode:
    """Locally the density is that of `point + covariance_factor @ z`, with z standard normal."""

    point: Array
    covariance_factor: Array
    log_density: float

    @property
    def omitted_indices(self) -> Array:
        """The coordinates that no axis moves, such as the levels of a large grouping."""
        return np.flatnonzero(~self.covariance_factor.any(axis=1))

    def compute_step(self, z: Array) -> Array:
        """Elements of `z` beyond the axes of `covariance_factor` move the omitted coordinates."""
        axis_count = self.covariance_factor.shape[1]
        step = self.covariance_factor @ z[:axis_count]
        step[self.omitted_indices[: len(z) - axis_count]] = z[axis_count:]
        return step

    @property
    def log_volume(self) -> float:
        return float(np.linalg.slogdet(np.linalg.qr(self.covariance_factor, mode="r"))[1])

    @property
    def log_mass(self) -> float:
        """Laplace's approximation, up to a constant that depends on the number of axes."""
        return self.log_density + self.log_volume


def find_mode(
    logp: LogDensityFunction, start: Array, axes: Array, max_iterations: int = 100
) -> Mode:
    """Newton's method along the columns of `axes`, which it rescales to posterior sds.

    Differences are taken along the rescaled axes, so scales may differ by many orders of magnitude.
    """
    point, size = start, axes.shape[1]
    log_density = float(logp(point[None])[0])
    if size == 0 or not np.isfinite(log_density):
        return Mode(point, axes, log_density)
    i, j = np.triu_indices(size, 1)
    for _ in range(max_iterations):
        axes, upper, lower = _shorten_axes(logp, point, log_density, axes)
        gradient = (upper - lower) / (2 * _DIFFERENCE_STEP)
        diagonal = upper + lower - 2 * log_density
        hessian = np.diag(diagonal)
        if size > 1:
            steps = _DIFFERENCE_STEP * (axes.T[i] + axes.T[j])
            pairs = logp(np.concatenate([point + steps, point - steps])).reshape(2, -1)
            mixed = (pairs.sum(axis=0) - 2 * log_density - diagonal[i] - diagonal[j]) / 2
            hessian[i, j] = hessian[j, i] = np.where(np.isfinite(mixed), mixed, 0)
        if not np.isfinite(hessian).all():
            break
        curvature, vectors = np.linalg.eigh(-hessian / _DIFFERENCE_STEP**2)
        # The symmetric square root rotates the axes least.
        rescaling = vectors / np.sqrt(np.maximum(np.abs(curvature), 1e-2)) @ vectors.T
        axes, step = axes @ rescaling, rescaling @ gradient
        # Where the log density is exponential, even the smallest step size overshoots.
        length = np.abs(step).max()
        sizes = np.append(_STEP_SIZES, _STEP_LENGTHS / length) if length > 1e3 else _STEP_SIZES
        trials = point + sizes[:, None] * (axes @ step)
        log_densities = logp(trials)
        gain = log_densities.max() - log_density
        if gain > 0:
            point, log_density = trials[log_densities.argmax()], float(log_densities.max())
        if gain < 1e-2 and np.abs(np.log(np.abs(curvature) + 1e-300)).max() < 1:
            break
    return Mode(point, axes, log_density)


def _shorten_axes(
    logp: LogDensityFunction, point: Array, log_density: float, axes: Array
) -> tuple[Array, Array, Array]:
    """Shorten each axis until a step along it stays in the quadratic regime.

    Returns the axes, and the log densities one step up and one step down each of them.
    """
    for _ in range(40):
        steps = _DIFFERENCE_STEP * axes.T
        upper, lower = logp(np.concatenate([point + steps, point - steps])).reshape(2, -1)
        # Far from the mode, rounding error in a huge log density must not count as curvature.
        resolution = _DIFFERENCE_STEP**2 + 1e-11 * abs(log_density)
        curvature = np.abs(upper + lower - 2 * log_density) / resolution
        if (curvature < 30).all():
            break
        axes = axes / np.where(curvature < 30, 1, np.sqrt(np.minimum(curvature, 1e4)))
    return axes, upper, lower
