"""Warm-up, thinning and storage for the blockwise samplers.

All walkers advance together in one batch. Small models use several walkers for each chain, whose
draws are concatenated, because the fixed cost of a NumPy call then exceeds its arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.diagnostics.convergence import compute_bulk_ess
from pymc_reparam.laplace.mixed import MixedModel, MixedState
from pymc_reparam.samplers.base import join_walkers
from pymc_reparam.samplers.mixed.blocks import WalkerState
from pymc_reparam.samplers.mixed.gaussian import GaussianKernel
from pymc_reparam.samplers.mixed.general import GeneralKernel
from pymc_reparam.samplers.mixed.kernel import BlockKernel
from pymc_reparam.samplers.mixed.priors import HyperparameterFunctions
from pymc_reparam.samplers.mixed.proposal import WarmUpStage
from pymc_reparam.samplers.mixed.saturated import SaturationMoves
from pymc_reparam.samplers.mixed.student_t import StudentTKernel

_WARM_UP_BATCH_SIZE, _SAMPLING_BATCH_SIZE = 30_000, 110_000
"""The elements of a batched array. The warm-up needs many sweeps, however many walkers it has."""
_MIN_WALKERS, _MAX_WARM_UP_WALKERS, _MAX_WALKERS = 4, 24, 64
_MIN_DRAWS_PER_WALKER = 60
_DECORRELATION_TIMES = 3
"""Copies of a walker are discarded for this many autocorrelation times."""
_TRANSIENT_WINDOW, _MAX_TRANSIENT_SWEEPS = 8, 200
_WINDOW_FRACTIONS = {
    WarmUpStage.QUADRATICS: 0.35,
    WarmUpStage.OVERRELAXATION: 0.25,
    WarmUpStage.FINAL: 0.4,
}
_MAX_CYCLES = 3
_MIN_CYCLE_TIMES, _MIN_CYCLE_SAMPLE_SIZE = 12, 150
"""The length of the last cycle in autocorrelation times, for each walker and for all together."""
_TARGET_EFFICIENCY, _MIN_EFFICIENCY = 0.45, 0.32
"""Bulk ESS per draw: the thinning targets the first, and is doubled below the second."""
_MAX_THINNING_DOUBLINGS = 2
_ESTIMATE_SHRINKAGE = 4.0
MAX_THINNING = 64
_MONITORED_EFFECTS = 4


def create_kernel(model: MixedModel) -> BlockKernel:
    functions = HyperparameterFunctions(model)
    if model.location_scale is None:
        return GeneralKernel(model, functions)
    is_gaussian = model.location_scale.degrees_of_freedom is None
    return (GaussianKernel if is_gaussian else StudentTKernel)(model, functions)


def _centre_coefficients(model: MixedModel) -> tuple[MixedModel, Array]:
    """Move the coefficients' origin near the posterior, so that sums of squares keep precision."""
    origin = model.initial_coefficients
    if model.location_scale is not None:
        residuals = model.location_scale.outcome - model.offset - model.design @ origin
        gram = model.design.T @ model.design
        origin = origin + np.linalg.lstsq(gram, residuals @ model.design, rcond=1e-10)[0]
    centred = replace(
        model,
        offset=model.offset + model.design @ origin,
        prior_shift=model.prior_shift + model.prior_matrix @ origin,
        initial_coefficients=np.zeros_like(origin),
    )
    return centred, origin


@dataclass(frozen=True)
class MixedDraws:
    """Draws whose batch axis is ordered by chain and then by draw."""

    state: MixedState
    """Its effects hold only every `effect_thinning`-th draw of each chain."""
    log_likelihood: Array
    thinning: int
    warm_up_sweeps: int


class MixedChains:
    """The walkers of one run.

    The effects are stored for every `effect_thinning`-th draw, or for none if that is None.
    `advance` receives increments of progress that sum to 1.
    """

    def __init__(
        self,
        model: MixedModel,
        chain_count: int,
        draw_count: int,
        rng: np.random.Generator,
        effect_thinning: int | None = 1,
        advance: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        centred, self._origin = _centre_coefficients(model)
        self._chain_count, self._draw_count = chain_count, draw_count
        self._effect_thinning = effect_thinning
        self._rng, self._advance, self._progress = rng, advance, 0.0
        with np.errstate(all="ignore"):
            self.kernel = create_kernel(centred)
            size = sum(g.size * (1 + model.design.shape[1] // 4) for g in model.groupings)
            if not isinstance(self.kernel, GaussianKernel):
                size = max(size, len(model.design))
            self._size = size
            self._replicas = self._count_replicas(_WARM_UP_BATCH_SIZE, _MAX_WARM_UP_WALKERS)
            self._state = self.kernel.initialize_walkers(chain_count * self._replicas, rng)
            self._saturation_moves = (
                SaturationMoves(self.kernel, self._origin)
                if isinstance(self.kernel, GeneralKernel)
                else None
            )
        self.thinning, self.warm_up_sweeps = 1, 0
        self.autocorrelation_time = 1.0

    def _count_replicas(self, batch_size: int, max_walkers: int) -> int:
        count = min(batch_size // self._size, max_walkers) // self._chain_count
        min_length = max(_MIN_DRAWS_PER_WALKER, 4 * (self._effect_thinning or 1))
        count = min(count, self._draw_count // min_length)
        # With a divisor of the draws, joining the walkers needs no copy.
        divisors = [
            n for n in range(ceil(0.6 * count), count + 1) if self._draw_count % max(n, 1) == 0
        ]
        return max(*divisors[-1:] or [count], ceil(_MIN_WALKERS / self._chain_count))

    def _add_walkers(self) -> None:
        """Copy walkers within their chains, and let the copies decorrelate."""
        replicas = self._count_replicas(_SAMPLING_BATCH_SIZE, _MAX_WALKERS)
        if replicas > self._replicas:
            first = np.arange(self._chain_count)[:, None] * self._replicas
            walkers = (first + np.arange(replicas) % self._replicas).ravel()
            self._state, self._replicas = self._state.select_walkers(walkers), replicas
            self.kernel.clear_cache()
            for _ in range(ceil(_DECORRELATION_TIMES * self.autocorrelation_time)):
                self._run_sweep()

    def _report_progress(self, fraction: float) -> None:
        self._advance(fraction - self._progress)
        self._progress = fraction

    def _run_sweep(self) -> None:
        with np.errstate(all="ignore"):
            self.kernel.run_sweep(self._state, self._rng)
            if self._saturation_moves is not None:
                self._saturation_moves.run_rounds(self._state, self._rng)

    def _get_monitored_values(self, state: WalkerState) -> Array:
        layout = self.kernel.layout
        effects = [
            layout.get_effects(state, g)[:, 0, :: ceil(grouping.level_count / _MONITORED_EFFECTS)]
            for g, grouping in enumerate(layout.model.groupings)
        ]
        return np.hstack([state.hyperparameters, state.dense[:, layout.coefficients], *effects])

    def _run_window(self, length: int, stage: WarmUpStage) -> Array:
        """Run and refit one warm-up window; return draws with axes parameter, walker and draw."""
        monitored = []
        self.kernel.is_fitting_quadratics = stage <= WarmUpStage.QUADRATICS
        for _ in range(length):
            self._run_sweep()
            monitored.append(self._get_monitored_values(self._state))
            self.warm_up_sweeps += 1
            self._report_progress(0.1 * self.warm_up_sweeps / (self.warm_up_sweeps + 100))
        with np.errstate(all="ignore"):
            self.kernel.refit_proposals(stage)
            if self.kernel.is_fitting_quadratics:
                self.kernel.refit_quadratics()
            if self._saturation_moves is not None:
                self._saturation_moves.refit_moves(self._state, stage)
        return np.transpose(monitored)

    def _run_transient_windows(self, max_sweeps: int) -> None:
        """Run short windows until every hyperparameter has stopped drifting in one direction."""
        size = self._state.hyperparameters.shape[1]
        mean, direction = self._state.hyperparameters.mean(axis=0), np.zeros(size)
        stop_counts = np.zeros(size)
        while (stop_counts < 2).any() and self.warm_up_sweeps + _TRANSIENT_WINDOW <= max_sweeps:
            draws = self._run_window(_TRANSIENT_WINDOW, WarmUpStage.TRANSIENT)[:size]
            change = draws.mean(axis=(1, 2)) - mean
            stop_counts += (np.abs(change) < 0.3 * draws.std(axis=(1, 2))) | (
                change * direction < 0
            )
            mean, direction = mean + change, change

    def _run_cycle(self, sweep_count: int) -> Array:
        """Run one window of each later stage, and return the last one's autocorrelation times."""
        draws = self._get_monitored_values(self._state).T[..., None]
        for stage, fraction in _WINDOW_FRACTIONS.items():
            if length := round(fraction * sweep_count):
                draws = self._run_window(length, stage)
        times = _compute_autocorrelation_times(draws)
        # The largest of several noisy estimates is too large, and `sample_draws` corrects a
        # thinning that is too small at no cost.
        return times / (1 + _ESTIMATE_SHRINKAGE * np.sqrt(times / draws[0].size))

    def run_warm_up(self, sweep_count: int | None = None) -> None:
        """Adapt for `sweep_count` sweeps, or by default in cycles until one was long enough."""
        if sweep_count is None:
            self._run_transient_windows(_MAX_TRANSIENT_SWEEPS)
            walker_count = len(self._state.dense)
            length = int(np.clip(1000 / walker_count, 45, 120))
            for _ in range(_MAX_CYCLES):
                times = self._run_cycle(length)
                size = length / times.max()
                if size >= _MIN_CYCLE_TIMES and size * walker_count >= _MIN_CYCLE_SAMPLE_SIZE:
                    break
                length *= 2
        else:
            self._run_transient_windows(sweep_count // 2)
            times = self._run_cycle(sweep_count - self.warm_up_sweeps)
        self.kernel.is_adapting = self.kernel.is_fitting_quadratics = False
        with np.errstate(all="ignore"):
            self.kernel.validate_rounding_error(self._state)
        self.autocorrelation_time = times.max()
        for proposal in self.kernel.proposals.values():
            ratio = (times[proposal.indices].max() + 1) / (self.autocorrelation_time + 1)
            proposal.update_probability = float(np.clip(1.5 * ratio, 0.25, 1))
        thinning = ceil(_TARGET_EFFICIENCY * self.autocorrelation_time - 0.15)
        self.thinning = int(np.clip(thinning, 1, MAX_THINNING))

    def copy_state(self) -> MixedState:
        """Return the walkers' current positions."""
        layout, state = self.kernel.layout, self._state
        return MixedState(
            state.hyperparameters.copy(),
            state.dense[:, layout.coefficients] + self._origin,
            [layout.get_effects(state, g).copy() for g in range(len(layout.model.groupings))],
        )

    def sample_draws(self) -> MixedDraws:
        """Draw from the kernel, which no longer adapts."""
        self._add_walkers()
        layout, state = self.kernel.layout, self._state
        stride, walker_count = self._effect_thinning or 1, len(state.dense)
        length = stride * ceil(self._draw_count / self._replicas / stride)
        monitored = np.empty((walker_count, length, self._get_monitored_values(state).shape[1]))
        log_likelihood = np.empty((walker_count, length))
        effects = [
            np.empty((walker_count, length // stride, g.effect_count, g.level_count))
            for g in layout.model.groupings
            if self._effect_thinning
        ]
        start, doublings, completed = 0, 0, 0.1
        while True:
            # After a doubling the bar covers half of its remainder.
            fraction = (1 - completed) * (0.9 if doublings < _MAX_THINNING_DOUBLINGS else 1)
            for draw in range(start, length):
                for _ in range(self.thinning):
                    self._run_sweep()
                monitored[:, draw] = self._get_monitored_values(state)
                log_likelihood[:, draw] = self.kernel.compute_log_likelihood(state)
                if draw % stride == 0:
                    for g, stored in enumerate(effects):
                        stored[:, draw // stride] = layout.get_effects(state, g)
                self._report_progress(completed + fraction * (draw + 1 - start) / (length - start))
            completed += fraction
            if (
                doublings == _MAX_THINNING_DOUBLINGS
                or 2 * self.thinning > MAX_THINNING
                or _compute_autocorrelation_times(monitored.transpose(2, 0, 1)).max()
                <= 1 / _MIN_EFFICIENCY
            ):
                break
            # The kernel is unchanged, so every second draw so far belongs to the thinned chain.
            start, doublings, self.thinning = ceil(length / 2), doublings + 1, 2 * self.thinning
            for array in (monitored, log_likelihood, *effects):
                array[:, : ceil(array.shape[1] / 2)] = array[:, ::2]
        self._report_progress(1.0)

        def flatten_draws(values: Array, count: int) -> Array:
            return join_walkers(values, self._chain_count, count).reshape(-1, *values.shape[2:])

        values, size = flatten_draws(monitored, self._draw_count), state.hyperparameters.shape[1]
        draws = MixedState(
            values[:, :size],
            values[:, size : size + len(self._origin)] + self._origin,
            [flatten_draws(stored, ceil(self._draw_count / stride)) for stored in effects],
        )
        log_likelihood = flatten_draws(log_likelihood, self._draw_count)
        return MixedDraws(draws, log_likelihood, self.thinning, self.warm_up_sweeps)


def _compute_autocorrelation_times(draws: Array) -> Array:
    """Return the draws per bulk ESS, for draws with axes parameter, walker and draw."""
    if draws.shape[2] < 16:
        return np.ones(len(draws))
    return draws[0].size / np.fmax(compute_bulk_ess(draws), 1)
