"""Metropolis-within-Gibbs along fixed lines, for posteriors with too many modes to list.

Each coefficient that rests on a few conflicting rows, or whose heavy-tailed prior conflicts with
the data, has two or more modes, so k of them give 2**k. Along one line, however, the conditional
density is one-dimensional, and an independence proposal fitted to a scan of it reaches every mode.
A sweep updates each such line, each direction orthogonal to them, and then proposes an affine jump
between the joint modes that are known. Many walkers of each chain are evaluated in one batch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from scipy.linalg import null_space

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mode import Mode
from pymc_reparam.laplace.multimodal import Line, LineProfile, scan_line
from pymc_reparam.samplers.base import SamplerConfig, join_walkers, show_progress
from pymc_reparam.samplers.output import SamplerResult, create_result
from pymc_reparam.samplers.target import Target

_MIN_WALKERS = 64
_WARM_UP_WINDOWS = (10, 20, 30)
_MAX_THINNING = 30
_MAX_SIZE, _MAX_SWEEP_ELEMENTS = 1_000, 4e6
"""A sweep evaluates the density once for each coordinate."""
_MAX_OVERLAP = 0.3
_BOUND = 25.0
"""Proposals are piecewise uniform in asinh(position), up to this; that is 3.6e10 sds."""


def supports_target(target: Target) -> bool:
    size = target.density.size
    is_within_limits = size <= _MAX_SIZE and size * target.density.width <= _MAX_SWEEP_ELEMENTS
    return is_within_limits and target.has_usable_mode and np.isfinite(target.main_mode.log_density)


@dataclass(frozen=True)
class _LineProposal:
    """A distribution whose CDF is piecewise linear in asinh(position)."""

    knots: Array
    cdf: Array

    @classmethod
    def fit_profile(cls, profile: LineProfile, draws: Array | None = None) -> _LineProposal:
        knots = np.concatenate([[-_BOUND], np.arcsinh(profile.positions), [_BOUND]])
        knots = np.maximum.accumulate(knots.clip(-_BOUND, _BOUND))
        # Equal mass in every interval keeps a mode reachable that the scan underestimates.
        cdf = 0.9 * np.concatenate([[0, 0], profile.masses.cumsum(), [1]])
        cdf += 0.1 * np.linspace(0, 1, len(knots))
        if draws is None:
            knots, indices = np.unique(knots, return_index=True)
            return cls(knots, np.append(cdf[indices[:-1]], 1))
        probabilities = np.linspace(0, 1, 33)
        quantiles = np.arcsinh(np.quantile(draws, probabilities))
        merged = np.union1d(knots, quantiles)
        empirical = np.interp(merged, quantiles, probabilities)
        return cls(merged, 0.3 * np.interp(merged, knots, cdf) + 0.7 * empirical)

    def draw_positions(self, rng: np.random.Generator, count: int) -> Array:
        return np.sinh(np.interp(rng.random(count), self.cdf, self.knots))

    def compute_logpdf(self, positions: Array) -> Array:
        interval = np.searchsorted(self.knots[1:-1], np.arcsinh(positions))
        slopes = np.diff(self.cdf)[interval] / np.diff(self.knots)[interval]
        return np.log(slopes / np.hypot(1, positions))


class _Ensemble:
    """Independent Markov chains, which share only the proposals that the warm-up fits."""

    def __init__(self, target: Target, config: SamplerConfig) -> None:
        self._target, self._rng, main = target, config.rng, target.main_mode
        self._level_axes = target.create_axes(main.omitted_indices)
        factor = self._extend_factor(main)
        profiles = [
            replace(p, direction=np.pad(p.direction, (0, len(factor) - len(p.direction))))
            for p in target.multimodal_profiles
        ]
        directions = np.reshape([p.direction for p in profiles], (-1, len(factor)))
        extended = Mode(main.point, factor, main.log_density)
        profiles += [
            scan_line(target.density, extended, Line(direction, np.zeros(1)))
            for direction in (null_space(directions, 1e-3).T if profiles else np.eye(len(factor)))
        ]
        directions = np.array([profile.direction for profile in profiles])
        # A long jump along one line must not change the position on a nearly orthogonal one.
        cosines = directions @ directions.T
        overlaps = np.eye(len(cosines)) + np.where(np.abs(cosines) < _MAX_OVERLAP, cosines, 0)
        duals = np.linalg.solve(overlaps, directions)
        duals /= np.vecdot(duals, directions)[:, None]
        self._steps, self._functionals = directions @ factor.T, duals @ np.linalg.inv(factor)
        self._profiles, self._proposals = profiles, [*map(_LineProposal.fit_profile, profiles)]

        self._mode_points = np.array([mode.point for mode in target.modes])
        self._mode_factors = np.array([self._extend_factor(mode) for mode in target.modes])
        self._mode_inverses = np.linalg.inv(self._mode_factors)
        self._log_volumes = np.linalg.slogdet(self._mode_factors)[1]
        self.walkers_per_chain = ceil(_MIN_WALKERS / config.chains)
        # All walkers of a chain start in one mode, so that R-hat detects jumps that fail.
        starts = target.create_starts(config.chains, config.rng)
        self.points = np.repeat(starts, self.walkers_per_chain, axis=0)
        self.logp = target.density(self.points)

    def _extend_factor(self, mode: Mode) -> Array:
        return np.hstack([mode.covariance_factor, self._level_axes])

    def _accept_proposals(self, proposed: Array, log_correction: Array) -> Array:
        logp = self._target.density(proposed)
        thresholds = self.logp - self._rng.standard_exponential(len(logp))
        is_accepted = logp + log_correction > thresholds
        self.points[is_accepted], self.logp[is_accepted] = proposed[is_accepted], logp[is_accepted]
        return is_accepted

    def _jump_between_modes(self) -> None:
        """The ordered pair of modes is uniform, and the reverse pair's map is the inverse."""
        count, mode_count = len(self.points), len(self._mode_points)
        source = self._rng.integers(mode_count, size=count)
        destination = (source + self._rng.integers(1, mode_count, count)) % mode_count
        z = np.matvec(self._mode_inverses[source], self.points - self._mode_points[source])
        proposed = self._mode_points[destination] + np.matvec(self._mode_factors[destination], z)
        self._accept_proposals(proposed, self._log_volumes[destination] - self._log_volumes[source])

    def run_sweep(self) -> Array:
        """Returns each replica's acceptance rate along the lines."""
        accepted, origin = np.zeros(len(self.points)), self._target.main_mode.point
        for step, functional, proposal in zip(self._steps, self._functionals, self._proposals):
            current = (self.points - origin) @ functional
            proposed = proposal.draw_positions(self._rng, len(current))
            correction = proposal.compute_logpdf(current) - proposal.compute_logpdf(proposed)
            points = self.points + np.outer(proposed - current, step)
            accepted += self._accept_proposals(points, correction)
        for _ in range(2 * (len(self._mode_points) - 1)):
            self._jump_between_modes()
        return accepted / len(self._steps)

    def adapt_proposals(self, sweep_count: int) -> float:
        """Run sweeps, fit the proposals to them, and return the longest autocorrelation time."""
        history = []
        for _ in range(sweep_count):
            self.run_sweep()
            history.append((self.points - self._target.main_mode.point) @ self._functionals.T)
        positions = np.array(history[sweep_count // 3 :])
        self._proposals = [
            _LineProposal.fit_profile(profile, draws)
            for profile, draws in zip(self._profiles, positions.T)
        ]
        centred = np.arcsinh(positions) - np.arcsinh(positions).mean(axis=(0, 1))
        variances = np.maximum((centred**2).mean(axis=(0, 1)), 1e-300)
        correlation = min(((centred[1:] * centred[:-1]).mean(axis=(0, 1)) / variances).max(), 0.99)
        return float((1 + correlation) / (1 - correlation))


def sample_chains(target: Target, config: SamplerConfig) -> SamplerResult:
    if not supports_target(target):
        raise ValueError(
            "sampler='mode_jumping' needs a model with a finite joint mode, or a whitened "
            f"hierarchy, and at most {_MAX_SIZE:,} coordinates. Use sampler='auto'."
        )
    with show_progress("Warm-up", None, config.progressbar):
        ensemble = _Ensemble(target, config)
        for sweep_count in _WARM_UP_WINDOWS:
            autocorrelation_time = ensemble.adapt_proposals(sweep_count)
    thinning = int(np.clip(round(autocorrelation_time / 1.5), 1, _MAX_THINNING))
    length = ceil(config.draws / ensemble.walkers_per_chain)
    while True:
        with show_progress("Sampling", length, config.progressbar) as advance:
            points, logp, acceptance = _collect_draws(ensemble, config, length, thinning, advance)
        stats = {"lp": logp, "acceptance_rate": acceptance}
        attrs = {"sampler": "mode_jumping", "thinning": thinning}
        result = create_result(target, points, stats, attrs, weighs_modes=True)
        if result.is_efficient or thinning == _MAX_THINNING:
            return result
        thinning = min(3 * thinning, _MAX_THINNING)


def _collect_draws(
    ensemble: _Ensemble,
    config: SamplerConfig,
    length: int,
    thinning: int,
    advance: Callable[[float], None],
) -> list[Array]:
    """Points, log densities and acceptance rates; a chain is the concatenation of its walkers."""
    records = []
    for _ in range(length):
        acceptance = np.mean([ensemble.run_sweep() for _ in range(thinning)], axis=0)
        records.append((ensemble.points.copy(), ensemble.logp.copy(), acceptance))
        advance(1)
    arrays = [np.stack(column, axis=1) for column in zip(*records)]
    return [join_walkers(x, config.chains, config.draws) for x in arrays]
