"""Bijections that bend a standard normal into a skewed posterior with a curved ridge.

A weakly identified parameter, such as the probability of a structural zero, moves the conditional
mode and covariance of all others. A `RidgeMap` follows conditional Laplace approximations along one
direction, as in Rue, Martino and Chopin (2009). Directions that are only skewed, such as the log
gap of a sparse ordinal category, get a map of their quantiles alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import LogDensityFunction, Mode, find_mode
from pymc_reparam.samplers.marginal_maps import match_quantiles

MAX_TRACED_SIZE = 30
"""Tracing a ridge takes about 20 evaluations for each element of the Hessian."""
_MIN_DIVERGENCE = 0.25
"""In nats, of the conditional distribution at two sds from that at the mode."""
_PILOT_SIZE = 128
_MIN_SKEW = 0.3
_MAX_COSINE = 0.4
_MAX_KNOTS, _MAX_DROP, _SUBDIVISIONS = 9, 11.0, 6
_SCAN_POSITIONS = np.array([-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16.0])


@dataclass(frozen=True)
class RidgeMap:
    """Maps the position along the unit vector `direction`, and the remainder given that position.

    The position and the remainder's shift are piecewise linear; its scale is piecewise constant.
    """

    direction: Array
    inputs: Array
    outputs: Array
    shifts: Array | None = None
    """By knot, orthogonal to `direction`."""
    factors: Array | None = None
    """By interval, symmetric matrices that leave `direction` unchanged."""

    def transform_points(self, points: Array, is_inverse: bool = False) -> tuple[Array, Array]:
        """Return the images of `points` and the log Jacobian determinants."""
        inputs, outputs = (self.outputs, self.inputs) if is_inverse else (self.inputs, self.outputs)
        positions, widths = points @ self.direction, np.diff(inputs)
        intervals = np.searchsorted(inputs[1:-1], positions)
        fractions = (positions - inputs[intervals]) / widths[intervals]
        images = outputs[intervals] + fractions * np.diff(outputs)[intervals]
        points = points + np.outer(images - positions, self.direction)
        log_jac_dets = np.log(np.diff(outputs) / widths)
        if self.shifts is None or self.factors is None:
            return points, log_jac_dets[intervals]
        shifts = self.shifts[intervals] + fractions[:, None] * np.diff(self.shifts, 1, 0)[intervals]
        factors = np.linalg.inv(self.factors) if is_inverse else self.factors
        points -= shifts * is_inverse
        for index, factor in enumerate(factors):
            rows = np.flatnonzero(intervals == index)
            points[rows] = points[rows] @ factor
        points += shifts * (not is_inverse)
        return points, (log_jac_dets + np.linalg.slogdet(factors)[1])[intervals]


def apply_maps(
    maps: Sequence[RidgeMap], points: Array, is_inverse: bool = False
) -> tuple[Array, Array]:
    """Apply `maps` in order, or undo them; also return the log Jacobian determinants."""
    total = np.zeros(len(points))
    for ridge_map in reversed(maps) if is_inverse else maps:
        points, log_jac_dets = ridge_map.transform_points(points, is_inverse)
        total += log_jac_dets
    return points, total


def find_ridge_directions(logp: LogDensityFunction, directions: Array) -> Array:
    """Index the unit vectors along which the remainder's distribution changes, most of all first.

    Here and below, `logp` has its mode at the origin, where its Hessian is minus the identity.
    """
    if not 1 < directions.shape[1] <= MAX_TRACED_SIZE:
        return np.zeros(0, int)
    divergences = np.array([_estimate_divergence(logp, direction) for direction in directions])
    return np.argsort(-divergences)[: (divergences > _MIN_DIVERGENCE).sum()]


def fit_ridge_maps(logp: LogDensityFunction, directions: Array, ridges: Array) -> list[RidgeMap]:
    """Follow the best of the unit vectors `ridges`, and correct the skew along `directions`."""
    size, maps, min_error = directions.shape[1], list[RidgeMap](), np.inf
    pilot = np.random.default_rng(0).standard_normal((_PILOT_SIZE, size))
    for candidate in (_trace_ridge(logp, direction) for direction in ridges):
        points, log_jac_dets = apply_maps(candidate, pilot)
        # The mean log weight is a constant less the Kullback-Leibler divergence from the posterior.
        log_weights = logp(points) + log_jac_dets + np.vecdot(pilot, pilot) / 2
        error = -np.maximum(log_weights, np.median(log_weights) - 5).mean()
        if error < min_error:
            maps, min_error = candidate, error
    points = (_SCAN_POSITIONS[:, None] * directions[:, None]).reshape(-1, size)
    points, log_jac_dets = apply_maps(maps, points)
    profiles = (logp(points) + log_jac_dets).reshape(len(directions), -1)
    with np.errstate(invalid="ignore"):
        drops = profiles[:, _SCAN_POSITIONS == 0] - profiles[:, np.abs(_SCAN_POSITIONS) == 2]
    skews = np.abs(drops - 2).mean(axis=1)
    for index in np.argsort(-skews):
        # Correlated directions would correct the same skew twice.
        is_new = all(abs(other.direction @ directions[index]) < _MAX_COSINE for other in maps)
        if is_new and _MIN_SKEW < skews[index] < np.inf:
            quantiles = _fit_quantiles(_SCAN_POSITIONS, profiles[index])
            maps.insert(0, RidgeMap(directions[index], *quantiles))
    return maps


def _estimate_divergence(logp: LogDensityFunction, direction: Array) -> float:
    """Estimate how much the distribution of the remainder changes along `direction`."""
    steps, length = scipy.linalg.null_space(direction[None]).T, 0.5
    offsets = length * np.vstack([0 * direction, steps, -steps])
    points = np.array([offsets - 2 * direction, offsets + 2 * direction])
    values = logp(points.reshape(-1, len(direction))).reshape(2, -1)
    if not np.isfinite(values).all():
        return 0.0
    upper, lower = np.hsplit(values[:, 1:] - values[:, :1], 2)
    gradient, curvature = (upper - lower) / (2 * length), np.abs(upper + lower) / length**2
    curvature = np.maximum(curvature, 0.1)
    divergences = (gradient**2 / curvature + curvature - 1 - np.log(curvature)).sum(axis=1) / 2
    # A position with a low density has few draws, whatever its conditional distribution.
    maxima = values[:, 0] + (gradient**2 / curvature).sum(axis=1) / 2 - logp(0 * direction[None])
    return float(divergences @ np.exp(np.minimum(maxima + 2, 1.0)) / 2)


def _trace_ridge(logp: LogDensityFunction, direction: Array) -> list[RidgeMap]:
    """Follow the conditional mode along `direction` both ways, until its mass is negligible."""
    axes, origin = scipy.linalg.null_space(direction[None]), 0 * direction
    centre = Mode(origin, axes, float(logp(origin[None])[0]))
    modes, optimize = [centre], partial(find_mode, logp, max_iterations=2)
    for sign in (-1, 1):
        mode, step = centre, sign * direction
        for _ in range(_MAX_KNOTS):
            previous, mode = mode, optimize(mode.point + step, mode.covariance_factor)
            if not np.isfinite(mode.log_mass) or not _is_well_scaled(mode):
                break
            modes.append(mode)
            if mode.log_mass < max(other.log_mass for other in modes) - _MAX_DROP:
                break
            growth = 1.6 if previous.log_mass - mode.log_mass < 2.5 else 1.1
            step = growth * (mode.point - previous.point)
    modes.sort(key=lambda mode: mode.point @ direction)
    if len(modes) < 4:
        return []
    points, log_masses = np.array([m.point for m in modes]), np.array([m.log_mass for m in modes])
    positions = points @ direction
    inputs, outputs = _fit_quantiles(positions, log_masses)
    shifts = scipy.interpolate.CubicSpline(positions, points - np.outer(positions, direction))
    covariances = np.array([m.covariance_factor @ m.covariance_factor.T for m in modes])
    # Interpolating matrix logarithms keeps every factor positive definite.
    logs = _apply_to_eigenvalues(np.log, covariances + np.outer(direction, direction)) / 2
    spline = scipy.interpolate.make_interp_spline(positions, logs, k=1)
    factors = _apply_to_eigenvalues(np.exp, spline((outputs[1:] + outputs[:-1]) / 2))
    return [RidgeMap(direction, inputs, outputs, shifts(outputs), factors)]


def _is_well_scaled(mode: Mode) -> bool:
    """At a boundary of the support, the optimization shrinks an axis to nothing."""
    return bool(np.linalg.svdvals(mode.covariance_factor).min() > 1e-4)


def _apply_to_eigenvalues(function: np.ufunc, matrices: Array) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * function(values)[:, None]) @ vectors.mT


def _fit_quantiles(positions: Array, log_densities: Array) -> Array:
    """Return quantiles of a standard normal, and those of the interpolated `log_densities`."""
    knots = np.arcsinh(positions / 2)
    grid = np.append(np.linspace(knots[:-1], knots[1:], _SUBDIVISIONS, endpoint=False).T, knots[-1])
    # On this scale both a linear and a doubly exponential tail are nearly straight.
    drops = np.log(4 + np.minimum(log_densities.max() - log_densities, 1e4))
    profile = -np.exp(scipy.interpolate.CubicSpline(knots, drops)(grid))
    return match_quantiles(2 * np.sinh(grid), profile)
