"""Adaptive Metropolis steps for a few hyperparameters, given all other parameters.

A transport map takes a standard normal reference to about the marginal posterior, and two steps
work in its coordinates.

The multiple-try step draws preconditioned Crank-Nicolson candidates from an auxiliary centre,
which makes them exchangeable with the current point (Tjelmeland, 2004). At a step size of 1 they
are independent of it.

The overrelaxed step (Adler, 1981) is for a conditional that is much narrower than the marginal.
It predicts the conditional mean from the density at fixed probe points, by a regression fitted in
the warm-up, and proposes the opposite side of it. That suppresses the random walk of Gibbs steps.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pymc_reparam._typing import Array

_MODERATE_TAIL, _HEAVY_TAIL = 0.3, 1.0
"""The second reaches the long tail of a log sd towards zero."""
_LINEAR_TAIL = 1e-3
"""For overrelaxation, whose regression is linear in the hyperparameters."""
_DEFENSIVE_PROBABILITY_RANGE = (0.03, 0.14)
"""Of a heavy tail, and of a short step, which moves a walker where the reference is too light.
Within this range it is the largest posterior sd, since a narrow posterior is nearly Gaussian."""
_CANDIDATE_COUNT = 2
_HYPERPARAMETERS_PER_STEP = 5
_MAX_SKEWNESS = 0.75
_TARGET_MOVE_RATE = 0.4
_QUANTILE_SCORE = 1.2816
"""The 90% quantile of a standard normal."""
_MIN_EXPLAINED_VARIANCE = 0.35
"""The overrelaxed step is used if the other parameters explain more than this fraction."""
_MIN_OVERRELAXED_ACCEPTANCE = 0.35
_OVERRELAXED_PROBABILITY = 0.8
_MIN_OBSERVATIONS_PER_PROBE = 15


class WarmUpStage(IntEnum):
    """What a warm-up window is run for. Every window also refits the transport maps."""

    TRANSIENT = 0
    QUADRATICS = 1
    OVERRELAXATION = 2
    FINAL = 3


class Evaluation(NamedTuple):
    """A batch of points, in which the walker varies fastest."""

    hyperparameters: Array
    logp: Array
    details: Any
    """Nested containers of arrays with the same first axis, which follow the accepted points."""


type Evaluator = Callable[[Array], Evaluation]


def _map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    if isinstance(tree, np.ndarray):
        return function(tree, *others)
    if isinstance(tree, dict):
        return dict(zip(tree, _map_arrays(function, *(list(x.values()) for x in (tree, *others)))))
    if isinstance(tree, list | tuple):
        items = [_map_arrays(function, *group) for group in zip(tree, *others)]
        return type(tree)(*items) if hasattr(tree, "_fields") else items
    return tree


def select_batch[Tree](tree: Tree, index: Array | slice) -> Tree:
    """Index the first axis of every array in nested containers."""
    return _map_arrays(lambda values: values[index], tree)


def _accept_points(current: Evaluation, walkers: Array, source: Evaluation, index: Array) -> None:
    def assign_accepted(target: Array, values: Array) -> None:
        target[walkers] = values[index]

    _map_arrays(assign_accepted, current, source)


def _evaluate_with_current(
    evaluate: Evaluator, current: Evaluation | Array, points: Array
) -> tuple[Evaluation, Evaluation]:
    """Evaluate `points` and, in the same batch, `current` if it is only an array."""
    if isinstance(current, Evaluation):
        return current, evaluate(points)
    both, count = evaluate(np.concatenate([current, points])), len(current)
    return select_batch(both, np.arange(count)), select_batch(both, slice(count, None))


class _Overrelaxation(NamedTuple):
    probes: Array
    intercept: Array
    slopes: Array
    factor: Array
    """Of the conditional covariance. Its columns have the autocorrelations `correlations`."""
    inverse_factor: Array
    correlations: Array


class HyperparameterProposal:
    """Updates the hyperparameters at `indices`."""

    def __init__(
        self, indices: Array, location: Array, covariance: Array, is_collapsed: bool
    ) -> None:
        """If `is_collapsed`, the conditional is the marginal, so overrelaxation is not tried."""
        self.indices, self.step_size = indices, 1.0
        self.update_probability = 1.0
        """Below 1 if these hyperparameters mix much faster than other parameters."""
        self._location, self.sds = location, np.sqrt(np.diag(covariance))
        self._skewness = np.zeros(len(indices))
        self._set_correlation(covariance / np.outer(self.sds, self.sds))
        self._may_overrelax = not is_collapsed
        self._probes: Array | None = None
        self._observations: list[tuple[Array, Array]] = []
        self.overrelaxation: _Overrelaxation | None = None
        self._clear_history()

    def _clear_history(self) -> None:
        self._draws: list[Array] = []
        self._overrelaxed_rates: list[float] = []
        self._move_count = 0.0

    def _set_correlation(self, correlation: Array) -> None:
        self._factor = np.linalg.cholesky(correlation + 1e-10 * np.eye(len(correlation)))
        self._inverse_factor = np.linalg.inv(self._factor)

    def _remove_skewness(self, values: Array) -> Array:
        skewness = self._skewness
        shifted, slack = (values - self._location) / self.sds + skewness, 1 - skewness**2
        return (shifted - skewness * np.sqrt(shifted**2 + slack)) / slack

    def _map_to_reference(self, values: Array, tail: Array | float = _LINEAR_TAIL) -> Array:
        return np.arcsinh(tail * (self._remove_skewness(values) @ self._inverse_factor.T)) / tail

    def _map_from_reference(
        self, reference: Array, tail: Array | float = _LINEAR_TAIL
    ) -> tuple[Array, Array]:
        """Return the hyperparameters and, up to a constant, the log Jacobian."""
        symmetric = (np.sinh(tail * reference) / tail) @ self._factor.T
        radius = np.sqrt(1 + symmetric**2)
        slopes = np.cosh(tail * reference) * (1 + self._skewness * symmetric / radius)
        skewed = symmetric + self._skewness * (radius - 1)
        return self._location + self.sds * skewed, np.log(slopes).sum(axis=-1)

    def _insert_values(self, hyperparameters: Array, values: Array) -> Array:
        points = np.repeat(hyperparameters[None], len(values), axis=0)
        points[..., self.indices] = values
        return points.reshape(-1, hyperparameters.shape[1])

    def update_walkers(
        self,
        evaluate: Evaluator,
        current: Evaluation | Array,
        rng: np.random.Generator,
        is_adapting: bool,
    ) -> Evaluation:
        """Return the walkers' new points. An `Evaluation` in `current` is overwritten."""
        if self.overrelaxation is not None and rng.random() < _OVERRELAXED_PROBABILITY:
            current = self._run_overrelaxed_step(evaluate, current, rng, is_adapting)
        else:
            if is_adapting and self._probes is not None and self.overrelaxation is None:
                current, _ = self._evaluate_probes(evaluate, current, self._probes, True)
            for _ in range(0, len(self.indices), _HYPERPARAMETERS_PER_STEP):
                current = self._run_multiple_try_step(evaluate, current, rng, is_adapting)
        assert isinstance(current, Evaluation)
        if is_adapting:
            self._draws.append(current.hyperparameters[:, self.indices])
        return current

    def _run_multiple_try_step(
        self,
        evaluate: Evaluator,
        current: Evaluation | Array,
        rng: np.random.Generator,
        is_adapting: bool,
    ) -> Evaluation:
        start = current.hyperparameters if isinstance(current, Evaluation) else current
        count, (lowest, highest) = len(start), _DEFENSIVE_PROBABILITY_RANGE
        defensive = min(max(self.sds.max(), lowest), highest)
        tail_choice, is_local, length, choice, threshold = rng.random((5, count))
        tail = np.where(tail_choice < defensive, _HEAVY_TAIL, _MODERATE_TAIL)[:, None]
        step = self.step_size * np.where(is_local < defensive, 0.1 + 0.6 * length, 1)
        correlation = np.sqrt(1 - step**2)[:, None]
        reference = rng.standard_normal((_CANDIDATE_COUNT + 1, count, len(self.indices)))
        reference *= np.sqrt(1 - correlation)
        origin = self._map_to_reference(start[:, self.indices], tail)
        reference[1:] += correlation * origin + np.sqrt(correlation) * reference[0]
        reference[0] = origin
        values, log_jacobian = self._map_from_reference(reference, tail)
        points = self._insert_values(start, values[1:])
        current, candidates = _evaluate_with_current(evaluate, current, points)
        log_weights = np.concatenate([current.logp, candidates.logp]).reshape(-1, count)
        log_weights += log_jacobian + 0.5 * np.vecdot(reference, reference)
        log_weights[~np.isfinite(log_weights)] = -np.inf
        weights = np.exp(log_weights - log_weights.max(axis=0))
        # Metropolized Gibbs sampling (Liu, 1996) never proposes the current point.
        cumulative = weights[1:].cumsum(axis=0)
        total, walkers = cumulative[-1], np.arange(count)
        chosen = (cumulative[:-1] < choice * total).sum(axis=0)
        moved = walkers[threshold * (total - weights[chosen + 1, walkers] + weights[0]) < total]
        _accept_points(current, moved, candidates, chosen[moved] * count + moved)
        if is_adapting:
            self._move_count += len(moved) * self.step_size**2
            change = np.exp(0.3 * (len(moved) / count - _TARGET_MOVE_RATE))
            self.step_size = min(1.0, self.step_size * change)
        return current

    def _evaluate_probes(
        self, evaluate: Evaluator, current: Evaluation | Array, probes: Array, is_adapting: bool
    ) -> tuple[Evaluation, Array]:
        """Return differences of the conditional log density, which do not depend on `current`."""
        start = current.hyperparameters if isinstance(current, Evaluation) else current
        points = self._insert_values(start, probes[:, None])
        current, probed = _evaluate_with_current(evaluate, current, points)
        logp = probed.logp.reshape(len(probes), -1)
        differences = (logp[1:] - logp[0]).T
        differences[~np.isfinite(differences)] = 0
        if is_adapting:
            self._observations.append((differences, start[:, self.indices]))
        return current, differences

    def _run_overrelaxed_step(
        self,
        evaluate: Evaluator,
        current: Evaluation | Array,
        rng: np.random.Generator,
        is_adapting: bool,
    ) -> Evaluation:
        fit = self.overrelaxation
        assert fit is not None
        current, differences = self._evaluate_probes(evaluate, current, fit.probes, is_adapting)
        mean = fit.intercept + differences @ fit.slopes
        origin = self._map_to_reference(current.hyperparameters[:, self.indices])
        before = (origin - mean) @ fit.inverse_factor.T
        noise = np.sqrt(1 - fit.correlations**2) * rng.standard_normal(before.shape)
        after = fit.correlations * before + noise
        reference = np.array([origin, mean + after @ fit.factor.T])
        values, log_jacobian = self._map_from_reference(reference)
        proposed = evaluate(self._insert_values(current.hyperparameters, values[1:]))
        log_ratio = proposed.logp - current.logp + log_jacobian[1] - log_jacobian[0]
        log_ratio += 0.5 * (np.vecdot(after, after) - np.vecdot(before, before))
        is_accepted = -rng.standard_exponential(len(mean)) < log_ratio
        moved = np.flatnonzero(is_accepted & np.isfinite(proposed.logp))
        _accept_points(current, moved, proposed, moved)
        if is_adapting:
            self._overrelaxed_rates.append(len(moved) / len(mean))
            self._move_count += len(moved)
        return current

    def refit_reference(self, stage: WarmUpStage) -> None:
        """End a warm-up window."""
        if not self._draws:
            return
        self._fit_transport(np.concatenate(self._draws[len(self._draws) // 5 :]))
        if stage == WarmUpStage.QUADRATICS and self._may_overrelax:
            # New quadratics change the conditional, so an earlier regression no longer holds.
            size = len(self.indices)
            simplex = np.vstack([np.zeros(size), np.eye(size)]) - 1 / (size + 1)
            self._probes, _ = self._map_from_reference(simplex)
            self.overrelaxation, self._observations = None, []
        elif self._probes is not None:
            self.overrelaxation = self._fit_overrelaxation(self._probes)
            if self.overrelaxation is None:
                self._probes = None
        self._clear_history()

    def _fit_transport(self, draws: Array) -> None:
        """Match three quantiles and the correlations, with shrinkage to the previous fit."""
        count, size = self._move_count / 2, len(self.indices)
        lower, self._location, upper = np.quantile(draws, [0.1, 0.5, 0.9], axis=0)
        weight, sd = count / (count + 10), (upper - lower) / (2 * _QUANTILE_SCORE)
        self.sds = np.sqrt(weight * sd**2 + (1 - weight) * self.sds**2)
        asymmetry = ((upper + lower) / 2 - self._location) / self.sds
        skewness = asymmetry / (np.hypot(1, _QUANTILE_SCORE) - 1) * count / (count + 40)
        # A narrow posterior on a log scale is nearly symmetric, so its estimate is mostly noise.
        limit = np.minimum(_MAX_SKEWNESS, 2 * self.sds)
        self._skewness = np.clip(skewness, -limit, limit)
        symmetric = np.clip(self._remove_skewness(draws), -3, 3)
        moments = count * symmetric.T @ symmetric / len(draws)
        moments += (10 + size**2) * self._factor @ self._factor.T
        sds = np.sqrt(np.diag(moments))
        self._set_correlation(moments / np.outer(sds, sds))

    def _fit_overrelaxation(self, probes: Array) -> _Overrelaxation | None:
        """Return None if the step is unnecessary or is rejected too often."""
        count, rates = sum(len(x) for x, _ in self._observations), self._overrelaxed_rates
        is_rejected = bool(rates) and np.mean(rates) < _MIN_OVERRELAXED_ACCEPTANCE
        if is_rejected or count < _MIN_OBSERVATIONS_PER_PROBE * len(probes):
            return None
        differences, values = map(np.concatenate, zip(*self._observations))
        reference = self._map_to_reference(values)
        design = np.column_stack([np.ones(count), differences])
        coefficients = np.linalg.lstsq(design, reference)[0]
        residuals = reference - design @ coefficients
        variances, axes = np.linalg.eigh(residuals.T @ residuals / (count - len(probes)))
        explained = 1 - variances / (reference @ axes).var(axis=0)
        if not (variances[0] > 1e-8 and explained.max() > _MIN_EXPLAINED_VARIANCE):
            return None
        sds, correlations = np.sqrt(variances), np.clip(-2 * explained, -0.95, -0.4)
        return _Overrelaxation(
            probes, coefficients[0], coefficients[1:], axes * sds, (axes / sds).T, correlations
        )
