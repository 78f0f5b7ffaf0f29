"""Quasi-Newton ascent from many starts at once, to find modes other than the known ones.

All starts share each batched call of the density. Most converge to a known mode and stop early.
"""

from collections.abc import Sequence

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import LogDensityFunction, Mode

_MAX_ITERATIONS = 40
_DIFFERENCE_STEP = 1e-3
"""In sds of the main mode."""
_STEP_SIZES = np.array([16, 4, 1, 0.25])
_RELATIVE_LENGTHS = np.array([0.7, 0.2, 0.03, 0.003])
"""Step lengths as fractions of the distance to the main mode, independent of the curvature."""


def move_into_support(logp: LogDensityFunction, points: Array, centre: Array) -> Array:
    """Move each point towards `centre` until its log density is finite and not extreme."""
    points, pending = points.copy(), np.arange(len(points))
    threshold = 1e6 * (min(logp(centre[None])[0], 0) - 1e3)
    for _ in range(16):
        if not len(pending := pending[~(logp(points[pending]) > threshold)]):
            break
        points[pending] = centre + (points[pending] - centre) / 3
    return points


def is_concave(positions: Array, values: Array) -> bool:
    """Return whether each row of `values` is concave in `positions`, where it is finite."""
    slopes = np.diff(values) / np.diff(positions)
    tolerance = 1e-6 * (1 + np.abs(slopes[:, 1:])) + 1e-10 * np.abs(values[:, 2:])
    return not (np.diff(slopes) > tolerance).any()


def ascend_from_starts(logp: LogDensityFunction, starts: Array, modes: Sequence[Mode]) -> Array:
    """Run BFGS along the axes of `modes[0]`; return the end points outside all of `modes`.

    The end points are in decreasing order of log density.
    """
    axes = modes[0].covariance_factor
    size, inverses = axes.shape[1], [np.linalg.pinv(mode.covariance_factor) for mode in modes]
    points, values = starts.copy(), logp(starts)
    inverse_hessians = np.tile(np.eye(size), (len(points), 1, 1))
    gradients, steps = np.zeros((2, len(points), size))
    is_outside = np.isfinite(values)
    is_active = is_outside.copy()
    for _ in range(_MAX_ITERATIONS):
        for mode, inverse in zip(modes, inverses):
            squared_distances = (((points - mode.point) @ inverse.T) ** 2).sum(axis=1)
            is_near = (squared_distances < size + 4) & (values < mode.log_density + 1)
            is_outside &= ~is_near
        if not len(active := np.flatnonzero(is_active & is_outside)):
            break
        probes = points[active, None] + _DIFFERENCE_STEP * axes.T
        differences = logp(probes.reshape(-1, len(axes))).reshape(-1, size) - values[active, None]
        gradient = np.nan_to_num(differences, neginf=-1.0) / _DIFFERENCE_STEP
        inverse_hessians[active] = _update_bfgs(
            inverse_hessians[active], steps[active], gradients[active] - gradient
        )
        gradients[active], direction = gradient, np.matvec(inverse_hessians[active], gradient)
        distance = np.linalg.norm((points[active] - modes[0].point) @ inverses[0].T, axis=1)
        ratio = distance / (np.linalg.norm(direction, axis=1) + 1e-300)
        sizes = np.hstack(
            [np.tile(_STEP_SIZES, (len(active), 1)), np.outer(ratio, _RELATIVE_LENGTHS)]
        )
        trials = points[active, None] + sizes[..., None] * (direction @ axes.T)[:, None]
        trial_values = logp(trials.reshape(-1, len(axes))).reshape(sizes.shape)
        best = np.arange(len(active)), trial_values.argmax(axis=1)
        gain = trial_values[best] - values[active]
        is_active[active], steps[active] = gain > 1e-2, sizes[best][:, None] * direction
        improved = active[gain > 0]
        points[improved], values[improved] = trials[best][gain > 0], trial_values[best][gain > 0]
    return points[is_outside][np.argsort(-values[is_outside])]


def _update_bfgs(inverse_hessians: Array, steps: Array, changes: Array) -> Array:
    """Apply the BFGS update wherever the curvature along the step is positive."""
    curvature = np.vecdot(steps, changes)[:, None, None]
    weight = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 1e-12)
    projection = np.eye(steps.shape[1]) - weight * steps[:, :, None] * changes[:, None]
    updated = projection @ inverse_hessians @ projection.mT
    return updated + weight * steps[:, :, None] * steps[:, None]
