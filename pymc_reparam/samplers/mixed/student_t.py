"""Gibbs sampling for a Student-t likelihood, as a scale mixture of Gaussians.

Given a precision for each row, the blocks are Gaussian. The scale and the degrees of freedom are
updated with those precisions integrated out, since they would otherwise mix slowly. A level or a
coefficient that rests on a few conflicting rows has a mode for each, between which the Gibbs steps
do not move; Metropolis steps that exchange the residuals of two rows do.
"""

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.laplace.mixed import GroupStructure, MixedModel
from pymc_reparam.linalg.nested import LevelIndex, invert_triangular
from pymc_reparam.samplers.mixed.blocks import WalkerState
from pymc_reparam.samplers.mixed.gaussian import compute_row_precisions
from pymc_reparam.samplers.mixed.kernel import (
    BlockKernel,
    LikelihoodQuadratic,
    search_hyperparameters,
)
from pymc_reparam.samplers.mixed.priors import HyperparameterFunctions
from pymc_reparam.samplers.mixed.proposal import Evaluation, HyperparameterProposal, WarmUpStage

_SEARCH_ROUNDS = 3
_JUMP_PROBABILITY = 0.5
_MIN_LEVERAGE = 0.05
"""A coefficient that rests on more rows than the inverse of this is left to the Gibbs steps."""
_MAX_COEFFICIENT_JUMPS = 4


class _LevelRows:
    """Draws a uniformly random row of every level of one grouping."""

    def __init__(self, grouping: GroupStructure) -> None:
        self.index = LevelIndex(grouping.level_index, grouping.level_count)
        self.sizes = np.bincount(grouping.level_index, minlength=grouping.level_count)
        self._starts = self.sizes.cumsum() - self.sizes
        # A level without rows gets an arbitrary row; its caller must mask it.
        self._order = np.append(np.argsort(grouping.level_index, kind="stable"), 0)

    def draw_rows(self, count: int, rng: np.random.Generator) -> Array:
        offsets = rng.random((count, len(self.sizes))) * self.sizes
        return self._order[self._starts + offsets.astype(int)]


class StudentTKernel(BlockKernel):
    def __init__(self, model: MixedModel, functions: HyperparameterFunctions) -> None:
        super().__init__(model, functions, functions.row_dependencies)
        noise = model.location_scale
        assert noise is not None and noise.degrees_of_freedom is not None
        self._outcome, self._known_precisions = noise.outcome, compute_row_precisions(model)
        self._evaluate_noise = BatchedFunction(
            [model.hyperparameters], [noise.scale, noise.degrees_of_freedom]
        )
        self._family_indices = np.flatnonzero(functions.row_dependencies)
        self._family_proposal: HyperparameterProposal | None = None
        blocks = range(len(self.layout.nests))
        self._gram_functions = [self.layout.create_gram_function(block) for block in blocks]
        self._precisions = (model.weights * self._known_precisions)[None]
        self._level_rows = [_LevelRows(grouping) for grouping in model.groupings]
        self._directions = model.design @ np.linalg.pinv(model.design.T @ model.design)
        leverages = np.vecdot(self._directions, model.design)
        self._influential_rows = np.flatnonzero(leverages > _MIN_LEVERAGE)
        self._leverages = leverages[self._influential_rows]

    def compute_quadratic(self, block: int, state: WalkerState) -> LikelihoodQuadratic:
        outcome = self._outcome - self.layout.compute_offset(block, state)
        information = self.layout.multiply_transposed(block, self._precisions * outcome)
        gram = self._gram_functions[block](self._precisions)
        return LikelihoodQuadratic(gram, information, np.zeros(1))

    def run_sweep(self, state: WalkerState, rng: np.random.Generator) -> None:
        predictor = self.layout.compute_predictor(state)
        row_logp = self._update_family_parameters(state, predictor, rng)
        if rng.random() < _JUMP_PROBABILITY:
            _, scale, *factors = self.functions.evaluate(state.hyperparameters)
            for g, factor in enumerate(factors):
                self._jump_levels(g, state, predictor, row_logp, scale[:, None], factor, rng)
        if len(self._influential_rows):
            for _ in range(min(round(self._leverages.sum() + 0.5), _MAX_COEFFICIENT_JUMPS)):
                self._jump_coefficients(state, predictor, row_logp, rng)
        self._draw_row_precisions(state, predictor, rng)
        super().run_sweep(state, rng)

    def _evaluate_family_parameters(self, points: Array, predictor: Array) -> Evaluation:
        tiled = np.tile(predictor, (len(points) // len(predictor), 1))
        [row_logp] = self.functions.evaluate_rows(points, tiled)
        logp = row_logp @ self.model.weights + self.functions.evaluate_logp(points)[0]
        return Evaluation(points, logp, row_logp)

    def _update_family_parameters(
        self, state: WalkerState, predictor: Array, rng: np.random.Generator
    ) -> Array:
        """Return the log density of each row after the update."""
        if self._family_proposal is None:
            return self.functions.evaluate_rows(state.hyperparameters, predictor)[0]
        state.hyperparameters, _, row_logp = self._family_proposal.update_walkers(
            lambda points: self._evaluate_family_parameters(points, predictor),
            state.hyperparameters,
            rng,
            self.is_adapting,
        )
        return row_logp

    def _draw_row_precisions(
        self, state: WalkerState, predictor: Array, rng: np.random.Generator
    ) -> None:
        scale, nu = (x[:, None] for x in self._evaluate_noise(state.hyperparameters))
        squares = ((self._outcome - predictor) / scale) ** 2 * self._known_precisions
        gammas = rng.standard_gamma(self.model.weights * ((nu + 1) / 2))
        self._precisions = gammas * (2 * self._known_precisions) / (nu + squares)

    def _jump_levels(
        self,
        g: int,
        state: WalkerState,
        predictor: Array,
        row_logp: Array,
        scale: Array,
        covariance_factor: Array,
        rng: np.random.Generator,
    ) -> None:
        """Move each level along a random line, from one of its attractors to another.

        The attractors are the points where a row's residual is zero, and the prior's mode. They
        are fixed on the line and chosen symmetrically, so the reverse move is equally likely.
        """
        design, rows = self.model.groupings[g].design, self._level_rows[g]
        effects = self.layout.get_effects(state, g)
        source, target, *fixed_rows = rows.draw_rows(design.shape[1] + 1, rng)
        # The line leaves the residuals of all but one of the rows that define a mode unchanged.
        direction, basis = rng.standard_normal(design[source].shape), list[Array]()
        for row in fixed_rows:
            vector = design[row]
            for unit in basis:
                vector = vector - np.vecdot(vector, unit)[:, None] * unit
            length = np.linalg.norm(vector, axis=1, keepdims=True)
            basis.append(vector / np.where(length > 1e-9, length, np.inf))
            direction -= np.vecdot(direction, basis[-1])[:, None] * basis[-1]
        slopes = np.vecdot(design, direction[rows.index.index])
        inverse = invert_triangular(covariance_factor)
        whitened_direction = inverse @ direction.T
        prior_curvature = (whitened_direction**2).sum(axis=1)
        prior_slope = (whitened_direction * (inverse @ effects)).sum(axis=1)
        positions, widths = [], []
        for row in (source, target):
            is_prior = rng.random(len(row)) * (rows.sizes + 1) < 1
            position = (self._outcome[row] - predictor[:, row]) / slopes[row]
            width = scale / (np.abs(slopes[row]) * np.sqrt(self._known_precisions[row]))
            positions.append(np.where(is_prior, -prior_slope / prior_curvature, position))
            widths.append(np.where(is_prior, prior_curvature**-0.5, width))
        # The walkers share the pair, so each draws its own order; that keeps them independent.
        is_reversed = rng.random(prior_slope.shape) < 0.5
        stretch = np.where(is_reversed, widths[0] / widths[1], widths[1] / widths[0])
        origin, destination = np.where(is_reversed, positions[::-1], positions)
        distance = destination - origin * stretch
        proposed = predictor + rows.index.gather_values(distance) * slopes
        [proposed_logp] = self.functions.evaluate_rows(state.hyperparameters, proposed)
        log_ratio = rows.index.sum_by_level((proposed_logp - row_logp) * self.model.weights)
        log_ratio += np.log(stretch) - distance * (prior_slope + distance * prior_curvature / 2)
        is_accepted = -rng.standard_exponential(log_ratio.shape) < log_ratio
        # A row that the line holds fixed has no attractor on it.
        is_accepted &= np.minimum(np.abs(slopes[source]), np.abs(slopes[target])) > 1e-6
        effects += np.where(is_accepted, distance, 0)[:, None] * direction.T
        accepted_rows = rows.index.gather_values(is_accepted)
        np.copyto(predictor, proposed, where=accepted_rows)
        np.copyto(row_logp, proposed_logp, where=accepted_rows)

    def _jump_coefficients(
        self, state: WalkerState, predictor: Array, row_logp: Array, rng: np.random.Generator
    ) -> None:
        """Exchange residuals between an influential row and one that shares its coefficients."""
        model, count = self.model, len(predictor)
        weights = self._leverages**2
        first = rng.choice(self._influential_rows, count, p=weights / weights.sum())
        # Squared entries of the hat matrix measure how much two rows share.
        direction, walkers = self._directions[first], np.arange(count)
        slopes = direction @ model.design.T
        shared = slopes**2
        shared[walkers, first] = 0
        cumulative = shared.cumsum(axis=1)
        second = (cumulative[:, :-1] < rng.random((count, 1)) * cumulative[:, -1:]).sum(axis=1)
        positions = [
            (self._outcome[row] - predictor[walkers, row]) / slopes[walkers, row]
            for row in (first, second)
        ]
        distance = ((positions[1] - positions[0]) * rng.choice([-1, 1], count))[:, None]
        coefficients = state.dense[:, self.layout.coefficients]
        proposed, change = predictor + distance * slopes, distance * direction
        [proposed_logp] = self.functions.evaluate_rows(state.hyperparameters, proposed)
        log_ratio = (proposed_logp - row_logp) @ model.weights
        log_ratio += self.prior.compute_logp(coefficients + change, state.hyperparameters)
        log_ratio -= self.prior.compute_logp(coefficients, state.hyperparameters)
        is_accepted = -rng.standard_exponential(count) < log_ratio
        coefficients[is_accepted] += change[is_accepted]
        predictor[is_accepted] = proposed[is_accepted]
        row_logp[is_accepted] = proposed_logp[is_accepted]

    def refit_proposals(self, stage: WarmUpStage) -> None:
        super().refit_proposals(stage)
        if self._family_proposal is not None:
            self._family_proposal.refit_reference(stage)

    def _search_family_parameters(self, state: WalkerState, predictor: Array) -> None:
        if len(self._family_indices):
            self._family_proposal, _ = search_hyperparameters(
                lambda points: self._evaluate_family_parameters(points, predictor).logp,
                state.hyperparameters,
                self._family_indices,
                max(2**20 // predictor.size, 1),
                is_collapsed=False,
            )

    def initialize_walkers(self, count: int, rng: np.random.Generator) -> WalkerState:
        state = self.create_initial_state()
        predictor = self.layout.compute_predictor(state)
        for _ in range(_SEARCH_ROUNDS):
            self._draw_row_precisions(state, predictor, rng)
            for block in range(len(self.layout.nests)):
                self.search_block(block, state)
                self.draw_block(block, state, rng)
            self.expand_prior(state)
            predictor = self.layout.compute_predictor(state)
            self._search_family_parameters(state, predictor)
        return state.select_walkers(np.zeros(count, int))
