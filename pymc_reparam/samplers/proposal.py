"""The independence sampler's proposal.

A few coordinates, such as the logs of scales, are far from Gaussian and get a mixture. Whitening
has made the others nearly standard normal, so they get only an sd and a mean linear in the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import Mode
from pymc_reparam.samplers.marginal_maps import MarginalMaps
from pymc_reparam.samplers.mixture import Mixture, compute_student_logpdf
from pymc_reparam.samplers.ridge_maps import RidgeMap, apply_maps

DEFENSIVE_WEIGHT = 0.06
_DIAGONAL_DEFENSIVE_WEIGHT, _DIAGONAL_NU = 0.02, 4.0
_MAX_COMPONENTS = 12
_MAX_COLUMN_MAJOR_SIZE = 12


@dataclass(frozen=True)
class Proposal:
    """Draws x, replaces `x[affine_indices]` by its affine image, then applies `marginal_maps`."""

    affine_indices: Array
    centre: Array
    covariance_factor: Array
    mixture_indices: Array
    mixture: Mixture
    mode_mixture: Mixture
    """One component for each mode, from which the defensive components are made."""
    diagonal_indices: Array
    slopes: Array
    """`x[diagonal_indices]` has the mean `[1, x[mixture_indices]] @ slopes`."""
    sds: Array
    defensive_weight: float
    marginal_maps: MarginalMaps
    ridge_maps: Sequence[RidgeMap] = ()
    """Applied to all coordinates, before the affine map."""

    @classmethod
    def from_modes(
        cls,
        modes: list[Mode],
        affine_indices: Array,
        mixture_size: int,
        defensive_weight: float,
        marginal_maps: MarginalMaps | None = None,
    ) -> Proposal:
        """The mixture covers the first `mixture_size` of `affine_indices`."""
        centres = [mode.point[affine_indices] for mode in modes]
        factors = [mode.covariance_factor[affine_indices] for mode in modes]
        factor = np.linalg.qr(factors[0].T, mode="r").T
        log_masses = np.array([mode.log_mass for mode in modes])
        mixture = Mixture.from_moments(
            np.exp(log_masses - log_masses.max()) + 0.1,
            np.array([np.linalg.solve(factor, x - centres[0])[:mixture_size] for x in centres]),
            np.array([np.eye(mixture_size), *(np.linalg.solve(factor, x) for x in factors[1:])]),
        )
        mixture_indices = affine_indices[:mixture_size]
        diagonal_indices = np.delete(np.arange(len(modes[0].point)), mixture_indices)
        return cls(
            affine_indices=affine_indices,
            centre=centres[0],
            covariance_factor=factor,
            mixture_indices=mixture_indices,
            mixture=mixture,
            mode_mixture=mixture,
            diagonal_indices=diagonal_indices,
            slopes=np.zeros((mixture_size + 1, len(diagonal_indices))),
            sds=np.ones(len(diagonal_indices)),
            defensive_weight=defensive_weight,
            marginal_maps=marginal_maps or MarginalMaps(),
        )

    def draw_points(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Points, and their log densities up to a constant that all proposals of a run share."""
        mixture = self.mixture.add_defensive_components(self.mode_mixture, self.defensive_weight)
        mixture_part, size = mixture.draw_points(rng, count), len(self.diagonal_indices)
        # With few coordinates, NumPy is faster if the points are the contiguous axis.
        order: Literal["C", "F"] = "C" if size > _MAX_COLUMN_MAJOR_SIZE else "F"
        points = np.empty((count, len(self.mixture_indices) + size), order=order)
        points[:, self.mixture_indices], logq = mixture_part, mixture.compute_logpdf(mixture_part)
        if size:
            noise = rng.standard_normal((count, size))
            heavy = np.flatnonzero(rng.random(count) < _DIAGONAL_DEFENSIVE_WEIGHT)
            noise[heavy] *= np.sqrt(_DIAGONAL_NU / rng.chisquare(_DIAGONAL_NU, (len(heavy), 1)))
            logq += self._compute_noise_logpdf(noise)
            noise *= self.sds
            noise += _create_features(mixture_part) @ self.slopes
            first, last = self.diagonal_indices[[0, -1]]
            # A slice is several times faster to assign to.
            columns = slice(first, last + 1) if last - first + 1 == size else self.diagonal_indices
            points[:, columns] = noise
        points, log_jac_dets = apply_maps(self.ridge_maps, points)
        affine = self.affine_indices
        points[:, affine] = (self.centre[:, None] + self.covariance_factor @ points.T[affine]).T
        return points, logq - log_jac_dets - self.marginal_maps.apply_in_place(points)

    def _compute_noise_logpdf(self, noise: Array) -> Array:
        norms, size = np.einsum("nd,nd->n", noise, noise), noise.shape[1]
        gaussian = np.log1p(-_DIAGONAL_DEFENSIVE_WEIGHT) - (norms + size * np.log(2 * np.pi)) / 2
        heavy = np.log(_DIAGONAL_DEFENSIVE_WEIGHT) + compute_student_logpdf(
            norms, _DIAGONAL_NU, size
        )
        return np.logaddexp(gaussian, heavy) - np.log(self.sds).sum()

    def _standardize_points(self, points: Array) -> tuple[Array, Array]:
        """Undo all maps; also return the log Jacobian of those that are not affine."""
        points, affine = points.copy(), self.affine_indices
        log_jac_dets = self.marginal_maps.inverse.apply_in_place(points)
        centred = points[:, affine] - self.centre
        points[:, affine] = centred @ np.linalg.inv(self.covariance_factor).T
        points, ridge_log_jac_dets = apply_maps(self.ridge_maps, points, is_inverse=True)
        return points, log_jac_dets + ridge_log_jac_dets

    def compute_logpdf(self, points: Array) -> Array:
        """The log density that `draw_points` would return for `points`."""
        points, logq = self._standardize_points(points)
        mixture = self.mixture.add_defensive_components(self.mode_mixture, self.defensive_weight)
        logq += mixture.compute_logpdf(mixture_part := points[:, self.mixture_indices])
        if len(self.diagonal_indices):
            residuals = (
                points[:, self.diagonal_indices] - _create_features(mixture_part) @ self.slopes
            )
            logq += self._compute_noise_logpdf(residuals / self.sds)
        return logq

    def fit_points(self, points: Array, counts: Array) -> Proposal:
        """The proposal fitted to weighted points; `counts` sum to their effective number."""
        points, _ = self._standardize_points(points)
        mixture_part, size = points[:, self.mixture_indices], len(self.mixture_indices)
        proposal = replace(self, defensive_weight=min(self.defensive_weight, 2 * DEFENSIVE_WEIGHT))
        if size:
            max_count = min(int(counts.sum() / (10 + size * (size + 5) * 2)), _MAX_COMPONENTS)
            mixture = self.mixture.fit_points(mixture_part, counts, step_count=2)
            mixture = mixture.split_components(mixture_part, counts, max_count)
            proposal = replace(
                proposal,
                mixture=mixture.fit_points(mixture_part, counts),
                mode_mixture=self.mode_mixture.fit_points(mixture_part, counts, step_count=1),
            )
        if len(self.diagonal_indices):
            features, responses = _create_features(mixture_part), points[:, self.diagonal_indices]
            weighted, ridge = features.T * counts, np.eye(size + 1)
            # A sandwich estimator, since the largest weights belong to extreme features.
            factor = np.linalg.cholesky(weighted @ weighted.T + ridge)
            scores = np.linalg.solve(factor, weighted @ responses)
            slopes = np.linalg.solve(weighted @ features + ridge, factor @ _shrink_scores(scores))
            variances = counts @ (responses - features @ slopes) ** 2 / counts.sum()
            error = np.sqrt(2 / counts.sum())
            sds = np.exp(_shrink_scores(np.log(variances) / error) * error / 2)
            proposal = replace(proposal, slopes=slopes, sds=sds)
        return proposal


def _create_features(mixture_part: Array) -> Array:
    # Clipped, so that an extreme defensive draw does not shift the other coordinates far.
    return np.column_stack([np.ones(len(mixture_part)), np.clip(mixture_part, -4, 4)])


def _shrink_scores(scores: Array) -> Array:
    """Remove the noise from standard normal scores, since it accumulates over many coordinates.

    Significant scores are kept, and the others get James-Stein shrinkage.
    """
    is_significant = scores**2 > 2 * np.log(scores.shape[-1]) + 4
    mean_square = np.mean(np.where(is_significant, 1, scores**2), axis=-1, keepdims=True)
    threshold = 1 + 2 * np.sqrt(2 / scores.shape[-1])
    shrunk = scores * (1 - threshold / np.maximum(mean_square, threshold))
    return np.where(is_significant, scores, shrunk)
