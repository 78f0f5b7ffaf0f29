"""Monotone maps that give a Gaussian proposal the skew and the tails of single coordinates.

The log of a group sd that may be zero has a long tail, which a warm-up visits too rarely to
estimate. A scan along the coordinate measures it directly.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import LogDensityFunction, Mode
from pymc_reparam.laplace.multimodal import integrate_intervals

_GRID = np.sinh(np.linspace(-4.6, 4.6, 47))
"""In sds at the mode."""
_GAUSSIAN_WEIGHT = 0.05


@dataclass(frozen=True)
class MarginalMaps:
    knots: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    """By coordinate, the inputs and outputs of a piecewise linear map."""

    @classmethod
    def scan_density(cls, logp: LogDensityFunction, mode: Mode, indices: Array) -> MarginalMaps:
        knots, factor = {}, mode.covariance_factor
        for j in indices:
            sd = np.linalg.norm(factor[j])
            # The other coordinates follow their regression line, either fully or for two sds.
            distances = np.concatenate([_GRID, np.clip(_GRID, -2, 2)])
            points = mode.point + np.outer(distances, factor @ factor[j] / sd)
            points[:, j] = mode.point[j] + sd * np.tile(_GRID, 2)
            profile = logp(points).reshape(2, -1).max(axis=0)
            inputs, outputs = mode.point[j] + sd * match_quantiles(_GRID, profile)
            knots[int(j)] = inputs, outputs
        return cls(knots)

    def apply_in_place(self, points: Array) -> Array:
        """Returns the log Jacobian determinants."""
        log_jac_dets = np.zeros(len(points))
        for j, (inputs, outputs) in self.knots.items():
            slopes = np.diff(outputs) / np.diff(inputs)
            interval = np.searchsorted(inputs[1:-1], points[:, j])
            points[:, j] = outputs[interval] + slopes[interval] * (points[:, j] - inputs[interval])
            log_jac_dets += np.log(slopes)[interval]
        return log_jac_dets

    @property
    def inverse(self) -> MarginalMaps:
        return MarginalMaps({j: (outputs, inputs) for j, (inputs, outputs) in self.knots.items()})


def match_quantiles(grid: Array, profile: Array) -> Array:
    """Quantiles of a standard normal, and those of the log density `profile` on `grid`."""
    # A scan misses mass away from its line, so no tail is made much lighter than it was.
    masses = (1 - _GAUSSIAN_WEIGHT) * integrate_intervals(grid, profile)
    masses += _GAUSSIAN_WEIGHT * integrate_intervals(grid, -(grid**2) / 2)
    scores = ndtri(np.cumsum(masses)[:-1].clip(1e-12, 1 - 1e-12))
    kept = (np.abs(scores) < 4.5) & (np.diff(scores, prepend=-5) > 1e-6)
    return np.array([scores[kept], grid[1:-1][kept]])
