"""Further moves for sparse levels whose likelihood saturates, as binary rows do under a large sd.

Such a likelihood bounds its level's effect on one side only, which no quadratic describes, and it
hardly changes when the whole predictor is multiplied by a constant. The posterior is then a ridge
along which all sds, effects and coefficients grow together. A generalized Gibbs step (Liu and
Sabatti, 2000) moves along that ridge, and Metropolis steps for each level renew the effects between
two such steps. Neither needs a factorization or a gradient.
"""

from math import ceil

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.linalg.nested import LevelIndex, invert_triangular
from pymc_reparam.samplers.mixed.blocks import WalkerState
from pymc_reparam.samplers.mixed.general import GeneralKernel
from pymc_reparam.samplers.mixed.proposal import Evaluation, HyperparameterProposal, WarmUpStage

_LEVEL_STEPS_PER_ROUND = 2
_RANDOM_WALK_SCALE = 2.4
_DIFFERENCE_STEP = 0.01
_MIN_RELATIVE_SD = 0.25
"""Below this ratio of the log scale's conditional sd to its marginal sd, the ridge is too short."""
_MIN_LEAPFROG_STEPS = 4.0
"""With fewer in a trajectory, the quadratics describe the likelihood well."""
_LEAPFROG_STEPS_PER_ROUND, _MAX_ROUNDS = 2.5, 3


class SaturationMoves:
    """Moves for the largest grouping of `kernel`, whose coefficients are measured from `origin`."""

    def __init__(self, kernel: GeneralKernel, origin: Array) -> None:
        self._kernel, self._origin, model = kernel, origin, kernel.model
        self._grouping_index = kernel.layout.nests[0][0]
        grouping = model.groupings[self._grouping_index]
        self._levels = LevelIndex(grouping.level_index, grouping.level_count)
        self._multipliers = np.ascontiguousarray(grouping.design.T)
        self._is_intercept = grouping.effect_count == 1 and (grouping.design == 1).all()
        self._offset = model.offset - model.design @ origin
        self._direction, self._index = self._find_scale_direction()
        self._proposal: HyperparameterProposal | None = None
        self._round_count = 0

    def _find_scale_direction(self) -> tuple[Array, int]:
        """Return the change of the hyperparameters that multiplies every sd by e.

        Also return the index of the one that sets the largest grouping's sd. The direction affects
        only the acceptance rate.
        """
        start = self._kernel.model.initial_hyperparameters
        steps = np.vstack([np.zeros(len(start)), _DIFFERENCE_STEP * np.eye(len(start))])
        _, _, *factors = self._kernel.functions.evaluate(start + steps)
        log_sds = [np.log(np.linalg.norm(factor, axis=2)) for factor in factors]
        slopes = [(values[1:] - values[0]).T / _DIFFERENCE_STEP for values in log_sds]
        jacobian = np.nan_to_num(np.vstack(slopes), posinf=0, neginf=0)
        direction = np.linalg.lstsq(jacobian, np.ones(len(jacobian)), rcond=1e-6)[0]
        return direction, int(np.abs(slopes[self._grouping_index][0]).argmax())

    def refit_moves(self, state: WalkerState, stage: WarmUpStage) -> None:
        """End a warm-up window."""
        if self._proposal is not None:
            self._proposal.refit_reference(stage)
        if stage <= WarmUpStage.QUADRATICS:
            self._select_round_count(state)

    def _select_round_count(self, state: WalkerState) -> None:
        """Enable the moves if trajectories need many steps and the posterior has the ridge."""
        kernel, self._round_count = self._kernel, 0
        block_proposal = kernel.proposals.get(0)
        if (
            kernel.step_counts[0] < _MIN_LEAPFROG_STEPS
            or block_proposal is None
            or self._index not in block_proposal.indices
            or abs(self._direction[self._index]) < 1e-3
        ):
            return
        [marginal_sd] = block_proposal.sds[block_proposal.indices == self._index]
        walker_count, predictor = len(state.dense), kernel.layout.compute_predictor(state)
        log_scales = np.repeat([-_DIFFERENCE_STEP, 0, _DIFFERENCE_STEP], walker_count)
        logp = self._compute_scaled_logp(state, predictor, log_scales).reshape(3, -1)
        precision = -np.diff(logp, 2, axis=0).mean() / _DIFFERENCE_STEP**2
        if precision * (_MIN_RELATIVE_SD * marginal_sd / self._direction[self._index]) ** 2 < 1:
            rounds = ceil(kernel.step_counts[0] / _LEAPFROG_STEPS_PER_ROUND)
            self._round_count = min(rounds, _MAX_ROUNDS)
            self._proposal = self._proposal or HyperparameterProposal(
                np.array([self._index]),
                state.hyperparameters[:, [self._index]].mean(axis=0),
                np.array([[marginal_sd**2]]),
                is_collapsed=False,
            )

    def run_rounds(self, state: WalkerState, rng: np.random.Generator) -> None:
        """Update every walker in place."""
        if not self._round_count:
            return
        predictor = self._kernel.layout.compute_predictor(state)
        for _ in range(self._round_count):
            log_likelihood = self._update_levels(state, predictor, rng)
            self._update_scale(state, predictor, log_likelihood, rng)
        self._kernel.clear_cache()

    def _compute_row_change(self, change: Array) -> Array:
        by_row = self._levels.gather_values(change)
        return by_row[:, 0] if self._is_intercept else (by_row * self._multipliers).sum(axis=1)

    def _update_levels(
        self, state: WalkerState, predictor: Array, rng: np.random.Generator
    ) -> Array:
        """Take Crank-Nicolson steps, which leave the prior invariant; return the log likelihood."""
        kernel, hyperparameters = self._kernel, state.hyperparameters

        def evaluate_levels(values: Array) -> Array:
            [row_logp] = kernel.functions.evaluate_rows(hyperparameters, values)
            return self._levels.sum_by_level(row_logp * kernel.model.weights)

        effects = kernel.layout.get_effects(state, self._grouping_index)
        factor = kernel.functions.evaluate(hyperparameters)[2 + self._grouping_index]
        curvatures = self._levels.sum_by_level(kernel.curvature * self._multipliers**2)
        information = np.vecdot(factor, factor) @ curvatures
        squared_step = np.minimum(_RANDOM_WALK_SCALE**2 / len(curvatures) / (1 + information), 1)
        step, contraction = np.sqrt(squared_step)[:, None], (1 - np.sqrt(1 - squared_step))[:, None]
        logp = evaluate_levels(predictor)
        for _ in range(_LEVEL_STEPS_PER_ROUND):
            noise = rng.standard_normal(effects.shape)
            change = step * (factor * noise if self._is_intercept else factor @ noise)
            change -= contraction * effects
            proposed_logp = evaluate_levels(predictor + self._compute_row_change(change))
            is_accepted = logp - proposed_logp < rng.standard_exponential(logp.shape)
            change *= is_accepted[:, None]
            effects += change
            predictor += self._compute_row_change(change)
            logp = np.where(is_accepted, proposed_logp, logp)
        return logp.sum(axis=1)

    def _scale_hyperparameters(self, state: WalkerState, log_scales: Array) -> Array:
        by_walker = log_scales.reshape(-1, len(state.dense), 1) * self._direction
        return (state.hyperparameters + by_walker).reshape(len(log_scales), -1)

    def _scale_coefficients(self, state: WalkerState, log_scales: Array) -> Array:
        coefficients = state.dense[:, self._kernel.layout.coefficients] + self._origin
        scaled = np.exp(log_scales).reshape(-1, len(coefficients), 1) * coefficients
        return scaled.reshape(len(log_scales), -1) - self._origin

    def _compute_scaled_prior(self, state: WalkerState, log_scales: Array) -> Array:
        """Return the log prior plus the log Jacobian; the walker varies fastest in the batch."""
        kernel, hyperparameters = self._kernel, self._scale_hyperparameters(state, log_scales)
        logp, _, *factors = kernel.functions.evaluate(hyperparameters)
        coefficients = self._scale_coefficients(state, log_scales)
        logp = logp + kernel.prior.compute_logp(coefficients, hyperparameters)
        logp += len(self._origin) * log_scales
        for g, factor in enumerate(factors):
            effects = kernel.layout.get_effects(state, g)
            inverse = invert_triangular(factor) * np.exp(log_scales)[:, None, None]
            logp += effects.shape[2] * np.log(np.abs(inverse.diagonal(0, 1, 2))).sum(axis=1)
            by_walker = inverse.reshape(-1, len(effects), *inverse.shape[1:])
            logp -= 0.5 * (by_walker @ (effects @ effects.mT) * by_walker).sum(axis=(2, 3)).ravel()
        return logp

    def _compute_scaled_logp(
        self, state: WalkerState, predictor: Array, log_scales: Array
    ) -> Array:
        scaled = np.exp(log_scales).reshape(-1, len(predictor), 1) * (predictor - self._offset)
        scaled += self._offset
        [log_likelihood] = self._kernel.functions.evaluate_likelihood(
            self._scale_hyperparameters(state, log_scales), scaled.reshape(len(log_scales), -1)
        )
        return log_likelihood + self._compute_scaled_prior(state, log_scales)

    def _update_scale(
        self, state: WalkerState, predictor: Array, log_likelihood: Array, rng: np.random.Generator
    ) -> None:
        """Multiply the sds, effects and coefficients of each walker by a common factor."""
        assert self._proposal is not None
        start, layout = state.hyperparameters, self._kernel.layout

        def compute_log_scales(hyperparameters: Array) -> Array:
            change = hyperparameters[:, self._index].reshape(-1, len(start)) - start[:, self._index]
            return change.ravel() / self._direction[self._index]

        def evaluate_points(hyperparameters: Array) -> Evaluation:
            logp = self._compute_scaled_logp(state, predictor, compute_log_scales(hyperparameters))
            return Evaluation(hyperparameters, logp, [])

        logp = log_likelihood + self._compute_scaled_prior(state, np.zeros(len(start)))
        moved = self._proposal.update_walkers(
            evaluate_points, Evaluation(start.copy(), logp, []), rng, self._kernel.is_adapting
        )
        log_scales = compute_log_scales(moved.hyperparameters)
        scales = np.exp(log_scales)[:, None]
        state.dense[:, layout.coefficients] = self._scale_coefficients(state, log_scales)
        state.hyperparameters = self._scale_hyperparameters(state, log_scales)
        for effects in (state.dense[:, layout.family.stop :], *state.nests):
            effects *= scales
        predictor += (scales - 1) * (predictor - self._offset)
