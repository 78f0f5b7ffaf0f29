"""Split Hamiltonian Monte Carlo, for many whitened coefficients that are each slightly skewed.

The errors of an independence proposal add up over the coordinates, so its cost grows exponentially
with their number. Here the standard normal part of the Hamiltonian is integrated exactly, as a
rotation, and only the remainder by gradient steps (Shahbaba and others, arXiv:1106.5941). A quarter
turn gives a nearly independent draw. Many walkers advance in one batch, so nothing is compiled.
"""

from collections.abc import Callable
from math import ceil

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.samplers.base import SamplerConfig, join_walkers, show_progress
from pymc_reparam.samplers.output import SamplerResult, create_result
from pymc_reparam.samplers.target import Target

_MIN_SIZE = 30
"""With fewer coefficients, a mixture proposal fits the skew."""
_MIN_WALKERS = 32
_WINDOW_LENGTH, _MIN_WARM_UP_LENGTH = 4, 16
_MAX_STEPS, _MAX_RUNS = 16, 3
_SHORT_TRAJECTORY_PROBABILITY = 0.08
_MIN_THINNED_EFFICIENCY = 0.1
_MIN_ACCEPTANCE = 0.75
_MAX_ENERGY_ERROR = 1000.0


def _has_whitened_coefficients(target: Target) -> bool:
    return len(target.dense) > 0 and not target.geometry.is_hierarchical and target.has_usable_mode


def supports_target(target: Target) -> bool:
    """One step size must suit the whole posterior, which excludes heavy tails."""
    is_regular = target.geometry.propose_modes is None
    return is_regular and len(target.dense) >= _MIN_SIZE and _has_whitened_coefficients(target)


class _Walkers:
    """Independent Markov chains, which share the centre of the rotation and the step count."""

    def __init__(self, target: Target, config: SamplerConfig) -> None:
        point, logp = target.density.build_flat_graph()
        self._function = BatchedFunction([point], [logp, pt.grad(logp, point)])
        self._rng, self._indices = config.rng, target.unwhitened
        self._origin = target.marginal_mode.point
        self._factor = target.marginal_mode.covariance_factor[self._indices]
        self._centre, self.step_count = np.zeros(len(self._origin)), 1
        self.count_per_chain = ceil(_MIN_WALKERS / config.chains)
        # A start in a steep tail would reject every trajectory.
        shape = (self.count_per_chain * config.chains, len(self._origin))
        self._z = self._rng.uniform(-1, 1, shape)
        self._logp, self._gradient = self._evaluate_gradient(self._z)

    def _map_to_points(self, z: Array) -> Array:
        offsets = z.copy()
        offsets[:, self._indices] = z[:, self._indices] @ self._factor.T
        return self._origin + offsets

    def _evaluate_gradient(self, z: Array) -> tuple[Array, Array]:
        logp, gradient = map(np.array, self._function(self._map_to_points(z)))
        gradient[:, self._indices] = gradient[:, self._indices] @ self._factor
        return logp, gradient

    @np.errstate(all="ignore")
    def run_transition(self) -> dict[str, Array]:
        """Advance each walker by one trajectory, and return its statistics."""
        rng, offset, gradient = self._rng, self._z - self._centre, self._gradient
        momentum = rng.standard_normal(offset.shape)
        initial_energy = np.vecdot(momentum, momentum) / 2 - self._logp
        angle = np.pi * rng.uniform(0.4, 0.6, (len(offset), 1)) / self.step_count
        # A short trajectory lets a walker leave a steep region, where the usual step is unstable.
        angle *= np.where(rng.random(angle.shape) < _SHORT_TRAJECTORY_PROBABILITY, 0.25, 1)
        cosine, sine = np.cos(angle), np.sin(angle)
        for _ in range(self.step_count):
            momentum += angle / 2 * (gradient + offset)
            offset, momentum = cosine * offset + sine * momentum, cosine * momentum - sine * offset
            logp, gradient = self._evaluate_gradient(self._centre + offset)
            momentum += angle / 2 * (gradient + offset)
        error = np.vecdot(momentum, momentum) / 2 - logp - initial_energy
        error = np.where(np.isfinite(error), error, np.inf)
        accepted = error < rng.standard_exponential(len(error))
        self._z[accepted] = self._centre + offset[accepted]
        self._logp[accepted], self._gradient[accepted] = logp[accepted], gradient[accepted]
        return {
            "lp": self._logp.copy(),
            "acceptance_rate": np.exp(-error.clip(0)),
            "diverging": error > _MAX_ENERGY_ERROR,
        }

    def adapt_steps(self, transition_count: int) -> bool:
        """Add steps until `transition_count` transitions need no more. False means too many."""
        stable_count = 0
        while stable_count < transition_count:
            window = [self.run_transition() for _ in range(_WINDOW_LENGTH)]
            # The gradient has a mean of zero, and cancels most of the variance of z.
            self._centre = np.nan_to_num(np.median(self._z + self._gradient, axis=0))
            stable_count += _WINDOW_LENGTH
            acceptance = np.mean([stats["acceptance_rate"] for stats in window])
            if acceptance < _MIN_ACCEPTANCE or any(stats["diverging"].any() for stats in window):
                if self.step_count >= _MAX_STEPS:
                    return False
                self.step_count, stable_count = ceil(1.3 * self.step_count), 0
        return True

    def collect_draws(
        self, config: SamplerConfig, thinning: int, advance: Callable[[float], None]
    ) -> tuple[Array, dict[str, Array]]:
        """Return points and statistics by chain and draw."""
        records = []
        for _ in range(ceil(config.draws / self.count_per_chain)):
            transitions = [self.run_transition() for _ in range(thinning)]
            diverging = np.any([stats["diverging"] for stats in transitions], axis=0)
            point = self._map_to_points(self._z)
            records.append(transitions[-1] | {"point": point, "diverging": diverging})
            advance(self.count_per_chain)
        arrays = {name: np.stack([x[name] for x in records], axis=1) for name in records[0]}
        stats = {name: join_walkers(x, config.chains, config.draws) for name, x in arrays.items()}
        return stats.pop("point"), stats


def sample_chains(target: Target, config: SamplerConfig) -> SamplerResult | None:
    """A run that diverges or stalls is repeated with twice the steps, and a slow one is thinned.

    The second happens under separation, where the prior's tail is wider than the whitening expects.
    """
    if not _has_whitened_coefficients(target):
        raise ValueError(
            "sampler='hmc' needs a builder's model in whitened coordinates, without group terms, "
            "pooled priors or added variables. Use sampler='auto' or 'nuts'."
        )
    with show_progress("Warm-up", None, config.progressbar):
        walkers = _Walkers(target, config)
        length = max(config.get_tune(0) // walkers.count_per_chain, _MIN_WARM_UP_LENGTH)
        if not walkers.adapt_steps(length) and config.is_automatic:
            return None
    thinning = 1
    for _ in range(_MAX_RUNS):
        with show_progress("Sampling", config.draws, config.progressbar) as advance:
            points, stats = walkers.collect_draws(config, thinning, advance)
        stats["n_steps"] = np.full(points.shape[:2], walkers.step_count)
        result = create_result(target, points, stats, {"sampler": "hmc", "thinning": thinning})
        if result.is_efficient:
            break
        if stats["diverging"].any() or result.efficiency < _MIN_THINNED_EFFICIENCY:
            walkers.step_count *= 2
        elif thinning == 1:
            thinning = result.estimate_thinning()
        else:
            break
    return result
