"""A mixture of multivariate Student-t distributions, fitted to weighted points."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from pymc_reparam._typing import Array


def compute_student_logpdf(squared_norms: Array, nu: Array | float, size: int) -> Array:
    """The log density of the standard multivariate t with `nu` degrees of freedom."""
    exponent = (nu + size) / 2
    constant = gammaln(exponent) - gammaln(nu / 2) - size / 2 * np.log(nu * np.pi)
    return constant - exponent * np.log1p(squared_norms / nu)


@dataclass(frozen=True)
class Mixture:
    weights: Array
    means: Array
    scale_factors: Array
    nu: Array

    @classmethod
    def from_moments(cls, weights: Array, means: Array, scale_factors: Array) -> Mixture:
        # A t's random radius costs more acceptance in more dimensions, so nu grows with them.
        nu = np.full(len(weights), 8.0 + 5 * means.shape[1])
        return cls(weights / weights.sum(), means, scale_factors, nu)

    def add_defensive_components(self, source: Mixture, weight: float) -> Mixture:
        """Add wide, heavy-tailed copies of `source`, which bound the importance weights."""
        return Mixture(
            np.concatenate([(1 - weight) * self.weights, weight * source.weights]),
            np.concatenate([self.means, source.means]),
            np.concatenate([self.scale_factors, 1.5 * source.scale_factors]),
            np.concatenate([self.nu, np.full(len(source.weights), 3.0)]),
        )

    def draw_points(self, rng: np.random.Generator, count: int) -> Array:
        uniforms, bounds = rng.random(count), np.cumsum([0, *self.weights[:-1], np.inf])
        points = np.empty((self.means.shape[1], count))
        for k, (mean, factor, nu) in enumerate(zip(self.means, self.scale_factors, self.nu)):
            indices = np.flatnonzero((bounds[k] <= uniforms) & (uniforms < bounds[k + 1]))
            part = factor @ rng.standard_normal((len(mean), len(indices)))
            part *= np.sqrt(nu / rng.chisquare(nu, len(indices)))
            part += mean[:, None]
            for row, values in zip(points, part):
                row[indices] = values
        return points.T

    def _compute_joint_logpdf(self, points: Array) -> Array:
        """The log of weight times density, by component and point."""
        standardized = np.linalg.inv(self.scale_factors) @ (points.T - self.means[:, :, None])
        norms = np.einsum("kdn,kdn->kn", standardized, standardized)
        constants = np.log(self.weights) - np.linalg.slogdet(self.scale_factors)[1]
        return constants[:, None] + compute_student_logpdf(norms, self.nu[:, None], points.shape[1])

    def compute_logpdf(self, points: Array) -> Array:
        joint = self._compute_joint_logpdf(points)
        maxima = joint.max(axis=0)
        return maxima + np.log(np.exp(joint - maxima).sum(axis=0))

    def fit_points(self, points: Array, counts: Array, step_count: int = 8) -> Mixture:
        """Expectation-maximization, with `counts` summing to the effective number of points.

        The current components act as a prior of a few pseudo-points, so that none collapses.
        """
        mixture, prior_count = self, 3.0 + points.shape[1] * (points.shape[1] + 3) / 2
        prior_scatter = prior_count * self.scale_factors @ self.scale_factors.mT
        for _ in range(step_count if len(self.weights) > 1 else 1):
            joint = mixture._compute_joint_logpdf(points)
            responsibilities = np.exp(joint - joint.max(axis=0))
            responsibilities *= counts / responsibilities.sum(axis=0)
            totals = responsibilities.sum(axis=1, keepdims=True) + prior_count
            means = (responsibilities @ points + prior_count * self.means) / totals
            centred = points.T - means[:, :, None]
            scatter = (centred * responsibilities[:, None]) @ centred.mT + prior_scatter
            factors = np.linalg.cholesky(scatter / totals[:, :, None])
            mixture = Mixture.from_moments(totals[:, 0], means, factors)
        return mixture

    def split_components(self, points: Array, counts: Array, max_count: int) -> Mixture:
        """Split the largest components in the direction of their skew, up to `max_count` in all."""
        assignments = self._compute_joint_logpdf(points).argmax(axis=0)
        weights, means, factors = list(self.weights), list(self.means), list(self.scale_factors)
        for k in np.argsort(-self.weights)[: max(max_count - len(weights), 0)]:
            standardized = np.linalg.solve(factors[k], (points[assignments == k] - means[k]).T)
            skew = standardized @ (counts[assignments == k] * (standardized**2).sum(axis=0)) + 1e-9
            direction = skew / np.linalg.norm(skew)
            shift = 0.6 * factors[k] @ direction
            factors[k] = factors[k] - np.outer(shift / 3, direction)
            weights[k] /= 2
            weights.append(weights[k])
            factors.append(factors[k])
            means.append(means[k] + shift)
            means[k] = means[k] - shift
        return Mixture.from_moments(np.array(weights), np.array(means), np.array(factors))
