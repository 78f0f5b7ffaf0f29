"""The Markov transition of one block, which all likelihoods share.

With the likelihood replaced by a quadratic, a block x is Gaussian given the hyperparameters h,
and x = mean(h) + inv(L(h)') z is a bijection of z. In these coordinates the exact density is::

    log p(h, z) = log_marginal(h) - z'z / 2 + residual(h, z)

where the residual is the true log density minus its quadratic. A transition updates h with z held
fixed, so the effects follow their sds, and then z by split Hamiltonian Monte Carlo (Shahbaba and
others, arXiv:1106.5941), which integrates the Gaussian part exactly. Where the residual is zero,
these are the two steps of a collapsed Gibbs sampler.
"""

from abc import ABC, abstractmethod
from math import ceil
from typing import NamedTuple

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.laplace.mixed import MixedModel
from pymc_reparam.laplace.mode import LogDensityFunction, find_mode
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.linalg.nested import (
    NestedCholesky,
    NestedMatrix,
    factorize_nested,
    invert_triangular,
)
from pymc_reparam.samplers.mixed.blocks import BlockLayout, WalkerState
from pymc_reparam.samplers.mixed.correction import WhiteningCorrection
from pymc_reparam.samplers.mixed.priors import (
    CoefficientPrior,
    HyperparameterFunctions,
    PriorQuadratic,
)
from pymc_reparam.samplers.mixed.proposal import (
    Evaluation,
    HyperparameterProposal,
    WarmUpStage,
    select_batch,
)

_MAX_CANCELLING_TERM = 1e14
"""Beyond this the rounding error of a log density exceeds 0.01."""
_MAX_SEARCH_BATCH_SIZE = 2**20
_TRAJECTORY_ANGLE = 0.55 * np.pi
_TARGET_ACCEPTANCE = 0.85
_MAX_LEAPFROG_STEPS = 64
_SHORT_TRAJECTORY_PROBABILITY = 0.08
"""Short steps let a walker leave a region where the usual step size is unstable."""


class UnsupportedModelError(Exception):
    """The kernels cannot sample this model. The message completes "since ..."."""


class LikelihoodQuadratic(NamedTuple):
    """`(constant + information @ x - x @ gram @ x / 2) / scale**2`, for each walker or for all."""

    gram: NestedMatrix
    information: Array
    constant: Array

    def tile_batch(self, count: int) -> LikelihoodQuadratic:
        """Broadcast to a batch of `count`, in which the walker varies fastest."""

        def tile_walkers(values: Array, axis: int) -> Array:
            length = values.shape[axis]
            if length in (1, count):
                return values
            return np.concatenate([values] * (count // length), axis=axis)

        gram = NestedMatrix(
            tile_walkers(self.gram.dense, 0), [tile_walkers(x, -2) for x in self.gram.tiers]
        )
        return LikelihoodQuadratic(
            gram, tile_walkers(self.information, 0), tile_walkers(self.constant, 0)
        )


class Conditional(NamedTuple):
    """The Gaussian approximation of a block, for a batch of hyperparameters."""

    hyperparameters: Array
    hyperparameter_logp: Array
    factor: NestedCholesky
    """Of the precision times `scale**2`."""
    mean: Array
    """The mean of x, multiplied by the transposed factor."""
    scale: Array
    prior: PriorQuadratic | None

    def whiten_values(self, values: Array) -> Array:
        return (self.factor.multiply_transposed(values) - self.mean) / self.scale

    def unwhiten_values(self, z: Array) -> Array:
        return self.factor.solve_transposed(self.mean + self.scale * z)


def search_hyperparameters(
    logp: LogDensityFunction, current: Array, indices: Array, batch_size: int, is_collapsed: bool
) -> tuple[HyperparameterProposal, float]:
    """Move `current[0, indices]` to the mode; return a proposal there and the gain in `logp`."""

    def evaluate_points(points: Array) -> Array:
        batch = np.repeat(current, len(points), axis=0)
        batch[:, indices] = points
        chunks = np.array_split(batch, ceil(len(batch) / batch_size))
        return replace_non_finite(np.concatenate([logp(chunk) for chunk in chunks]))

    start = current[0, indices]
    [before] = evaluate_points(start[None])
    if not np.isfinite(before):
        raise UnsupportedModelError("the log density is not finite at the initial point")
    mode = find_mode(evaluate_points, start, 0.3 * np.eye(len(indices)), 8)
    current[0, indices] = mode.point
    covariance = mode.covariance_factor @ mode.covariance_factor.T
    # A flat direction would give a proposal that no warm-up window can correct.
    shrinkage = 1 / np.sqrt(np.maximum(np.diag(covariance), 1))
    covariance = covariance * np.outer(shrinkage, shrinkage)
    proposal = HyperparameterProposal(indices, mode.point, covariance, is_collapsed)
    return proposal, mode.log_density - before


class BlockKernel(ABC):
    """The sweep over blocks. A subclass supplies the likelihood's quadratic and its residual."""

    def __init__(
        self,
        model: MixedModel,
        functions: HyperparameterFunctions,
        excluded: Array,
        family_size: int = 0,
    ) -> None:
        """`excluded` is the mask of the hyperparameters that the subclass updates."""
        self.model, self.functions = model, functions
        self.layout = layout = BlockLayout(model, family_size)
        self.prior = CoefficientPrior(model)
        self.has_residual = not self.prior.is_normal
        masks = np.array(
            [np.any([functions.group_dependencies[g] for g in nest], 0) for nest in layout.nests]
        )
        if (masks.sum(axis=0) > 1).any():
            raise UnsupportedModelError("crossed groupings share a hyperparameter")
        in_priors = np.any([self.prior.dependencies, *functions.group_dependencies], axis=0)
        if (in_priors & excluded).any():
            raise UnsupportedModelError("the likelihood and a prior share a hyperparameter")
        masks[0] = ~(excluded | masks[1:].any(axis=0))
        self.hyperparameter_indices = [np.flatnonzero(mask) for mask in masks]
        self.proposals: dict[int, HyperparameterProposal] = {}
        self.step_counts = np.full(len(layout.nests), 2.0)
        """For each block, the mean number of leapfrog steps in a trajectory."""
        self._previous: tuple[LikelihoodQuadratic, Evaluation] | None = None
        self._corrections = [WhiteningCorrection(x) for x in self.hyperparameter_indices]
        self.is_adapting = self.is_fitting_quadratics = True
        self._rejection_counts: dict[int, Array] = {}
        self._coefficient_draws: list[Array] = []
        self._total_weight = model.weights.sum()

    @property
    def is_collapsed(self) -> bool:
        """Whether the hyperparameters are updated from their marginal posterior."""
        return False

    @abstractmethod
    def compute_quadratic(self, block: int, state: WalkerState) -> LikelihoodQuadratic:
        """Return the likelihood's quadratic in `block`, given the other blocks."""

    def compute_residual(self, block: int, values: Array, conditional: Conditional) -> Array:
        if self.prior.is_normal:
            return np.zeros(len(values))
        coefficients = values[:, self.layout.coefficients]
        return self.prior.compute_residual(
            coefficients, conditional.hyperparameters, conditional.prior
        )

    def compute_residual_gradient(
        self, block: int, values: Array, conditional: Conditional
    ) -> Array:
        gradient = np.zeros(values.shape)
        self.add_prior_gradient(values, conditional, gradient)
        return gradient

    def add_prior_gradient(self, values: Array, conditional: Conditional, gradient: Array) -> None:
        if not self.prior.is_normal:
            columns = self.layout.coefficients
            gradient[:, columns] += self.prior.compute_residual_gradient(
                values[:, columns], conditional.hyperparameters, conditional.prior
            )

    def compute_conditional(
        self, block: int, hyperparameters: Array, quadratic: LikelihoodQuadratic
    ) -> tuple[Conditional, Array]:
        """Return the Gaussian approximation of `block` and the log of its integral."""
        layout, count = self.layout, len(hyperparameters)
        logp, scale, *factors = self.functions.evaluate(hyperparameters)
        gram, information, constant = quadratic.tile_batch(count)
        prior, prior_value, prior_gradient, prior_precision = self.prior.compute_quadratic(
            hyperparameters
        )
        scale = scale[:, None]
        variance = scale**2
        log_marginal = logp + prior_value
        precisions = {}
        for g in (*layout.dense_groupings, *layout.nests[block]):
            inverse = invert_triangular(factors[g])
            precisions[g] = inverse.mT @ inverse * variance[..., None]
            log_diagonal = np.log(np.abs(inverse.diagonal(0, 1, 2)))
            log_marginal += self.model.groupings[g].level_count * log_diagonal.sum(axis=1)
        dense = np.zeros((count, layout.dense_size, layout.dense_size))
        dense[:, layout.coefficients, layout.coefficients] = prior_precision * variance[..., None]
        for g in layout.dense_groupings:
            columns = layout.locations[g][1]
            index = np.arange(columns.start, columns.stop).reshape(precisions[g].shape[1], -1)
            dense[:, index[:, None], index] = precisions[g][..., None]
        factor = factorize_nested(
            layout.patterns[block], gram, dense, [precisions[g] for g in layout.nests[block]]
        )
        information = np.repeat(information, count // len(information), axis=0)
        information[:, layout.coefficients] += prior_gradient * variance
        mean = factor.solve_lower(information)
        explained = 0.5 * np.vecdot(mean, mean) / variance[:, 0]
        log_marginal += explained + constant / variance[:, 0] - factor.log_determinant
        log_marginal += (mean.shape[1] - self._total_weight) * np.log(scale[:, 0])
        log_marginal[explained > _MAX_CANCELLING_TERM] = -np.inf
        return Conditional(hyperparameters, logp, factor, mean, scale, prior), log_marginal

    def compute_log_likelihood(self, state: WalkerState) -> Array:
        """Return the weighted sum of the rows' log densities, after a sweep."""
        predictor = self.layout.compute_predictor(state)
        return self.functions.evaluate_likelihood(state.hyperparameters, predictor)[0]

    def store_block(self, block: int, values: Array, state: WalkerState) -> None:
        state.set_block(block, values)

    def run_sweep(self, state: WalkerState, rng: np.random.Generator) -> None:
        """Update every parameter of every walker in place."""
        for block in reversed(range(len(self.layout.nests))):
            self._update_block(block, state, rng)
        if self.is_fitting_quadratics and not self.prior.is_normal:
            self._coefficient_draws.append(state.dense[:, self.layout.coefficients].copy())

    def _update_block(self, block: int, state: WalkerState, rng: np.random.Generator) -> None:
        quadratic, walker_count = self.compute_quadratic(block, state), len(state.dense)
        correction, proposal = self._corrections[block], self.proposals.get(block)
        current: Evaluation | Array = state.hyperparameters
        fixed = None
        if self._previous is not None and self._previous[0] is quadratic:
            current = self._previous[1]
            if self.has_residual:
                fixed = correction.remove_dependence(current.hyperparameters, current.details[1])

        def evaluate_points(hyperparameters: Array) -> Evaluation:
            nonlocal fixed
            conditional, logp = self.compute_conditional(block, hyperparameters, quadratic)
            if not self.has_residual:
                return Evaluation(hyperparameters, logp, [conditional])
            if fixed is None:
                # The first batch starts with the current points.
                z = select_batch(conditional, slice(walker_count)).whiten_values(
                    state.get_block(block)
                )
                fixed = correction.remove_dependence(state.hyperparameters, z)
            z, log_jacobian = correction.restore_dependence(hyperparameters, fixed)
            values = conditional.unwhiten_values(z)
            z_logp = self.compute_residual(block, values, conditional) - 0.5 * np.vecdot(z, z)
            details = [conditional, z, values, z_logp]
            return Evaluation(hyperparameters, logp + log_jacobian + z_logp, details)

        def compute_gradient(hyperparameters: Array, z: Array) -> Array:
            conditional, _ = self.compute_conditional(block, hyperparameters, quadratic)
            return self._compute_force(block, conditional, z)

        if proposal is not None and rng.random() < proposal.update_probability:
            current = proposal.update_walkers(evaluate_points, current, rng, self.is_adapting)
        elif not isinstance(current, Evaluation):
            current = select_batch(evaluate_points(current), np.arange(walker_count))
        if self.has_residual:
            self._run_trajectory(block, current, rng)
            _, z, values, _ = current.details
            if proposal is not None and self.is_fitting_quadratics and rng.random() < 0.5:
                sds = proposal.sds
                correction.record_derivatives(compute_gradient, current.hyperparameters, z, sds)
        else:
            [conditional] = current.details
            values = conditional.unwhiten_values(rng.standard_normal(conditional.mean.shape))
            # New row precisions can make the factorization at the current point fail.
            if (has_failed := ~np.isfinite(current.logp)).any():
                values[has_failed] = state.get_block(block)[has_failed]
        state.hyperparameters = current.hyperparameters.copy()
        self.store_block(block, values.copy(), state)
        self._previous = quadratic, current

    def _compute_force(self, block: int, conditional: Conditional, z: Array) -> Array:
        """Return the gradient of the residual in z."""
        gradient = self.compute_residual_gradient(
            block, conditional.unwhiten_values(z), conditional
        )
        return conditional.scale * conditional.factor.solve_lower(gradient)

    def _run_trajectory(self, block: int, current: Evaluation, rng: np.random.Generator) -> None:
        """Advance `current` by about a quarter period, which decorrelates a Gaussian."""
        conditional, z, values, z_logp = current.details
        walker_count, step_count = len(z), int(self.step_counts[block] + rng.random())
        jitter, is_short, shortening, threshold = rng.random((4, walker_count))
        angle = _TRAJECTORY_ANGLE / step_count * (0.85 + 0.3 * jitter)
        angle *= np.where(is_short < _SHORT_TRAJECTORY_PROBABILITY, 0.03**shortening, 1)
        if self.is_adapting:
            rejections = self._rejection_counts.setdefault(block, np.zeros(walker_count))
            angle *= 0.5 ** np.maximum(rejections - 3, 0)
        angle, momentum = angle[:, None], rng.standard_normal(z.shape)
        start_energy, position = 0.5 * np.vecdot(momentum, momentum) - z_logp, z
        for step in range(step_count + 1):
            turn = angle if 0 < step < step_count else angle / 2
            cosine, sine = np.cos(turn), np.sin(turn)
            position, momentum = (
                cosine * position + sine * momentum,
                cosine * momentum - sine * position,
            )
            if step < step_count:
                momentum += angle * self._compute_force(block, conditional, position)
        proposed = conditional.unwhiten_values(position)
        proposed_logp = self.compute_residual(block, proposed, conditional)
        proposed_logp -= 0.5 * np.vecdot(position, position)
        energy = 0.5 * np.vecdot(momentum, momentum) - proposed_logp
        acceptance = np.exp(np.minimum(replace_non_finite(start_energy - energy), 0))
        moved = threshold < acceptance
        if self.is_adapting:
            self._rejection_counts[block] = np.where(moved, 0, rejections + 1)
            count = self.step_counts[block] * np.exp(0.3 * (_TARGET_ACCEPTANCE - acceptance.mean()))
            self.step_counts[block] = np.clip(count, 1, _MAX_LEAPFROG_STEPS)
        current.logp[moved] += (proposed_logp - z_logp)[moved]
        z[moved], values[moved] = position[moved], proposed[moved]
        z_logp[moved] = proposed_logp[moved]

    def clear_cache(self) -> None:
        """Clear the cached evaluation, after the walkers or the quadratics have changed."""
        self._previous = None

    def refit_proposals(self, stage: WarmUpStage) -> None:
        """Fit the proposals for the hyperparameters to the last warm-up window."""
        for proposal in self.proposals.values():
            proposal.refit_reference(stage)

    def refit_quadratics(self) -> None:
        """Fit the Gaussian approximation to the last warm-up window."""
        self.clear_cache()
        for correction in self._corrections:
            correction.fit_slopes()
        if self._coefficient_draws:
            draws, self._coefficient_draws = np.concatenate(self._coefficient_draws), []
            if draws.size and len(draws) > 1:
                self.prior.fit_expansion(draws.mean(axis=0), np.atleast_2d(np.cov(draws.T)))

    def create_initial_state(self) -> WalkerState:
        """Return a single walker at the model's initial point."""
        dense = np.zeros((1, self.layout.dense_size))
        dense[0, self.layout.coefficients] = self.model.initial_coefficients
        nests = [np.zeros((1, design.size)) for design in self.layout.nest_designs]
        return WalkerState(self.model.initial_hyperparameters[None].copy(), dense, nests)

    def search_block(self, block: int, state: WalkerState) -> float:
        """Move the block's hyperparameters to the mode of its log marginal; return the gain."""
        if not len(indices := self.hyperparameter_indices[block]):
            return 0.0
        quadratic = self.compute_quadratic(block, state)
        size = sum(x.size for x in (quadratic.gram.dense, *quadratic.gram.tiers))
        self.proposals[block], gain = search_hyperparameters(
            lambda points: self.compute_conditional(block, points, quadratic)[1],
            state.hyperparameters,
            indices,
            max(_MAX_SEARCH_BATCH_SIZE // size, 1),
            self.is_collapsed,
        )
        return gain

    def draw_block(
        self, block: int, state: WalkerState, rng: np.random.Generator, sd: float = 1.0
    ) -> None:
        """Set the block to a draw from its Gaussian approximation, with z scaled by `sd`."""
        quadratic = self.compute_quadratic(block, state)
        conditional, logp = self.compute_conditional(block, state.hyperparameters, quadratic)
        if not np.isfinite(logp).all():
            raise UnsupportedModelError("the precision matrix is numerically singular")
        z = sd * rng.standard_normal(conditional.mean.shape)
        self.store_block(block, conditional.unwhiten_values(z), state)

    def validate_rounding_error(self, state: WalkerState) -> None:
        """Refuse a posterior near the points that are rejected for their rounding error."""
        quadratic = self.compute_quadratic(0, state)
        conditional, _ = self.compute_conditional(0, state.hyperparameters, quadratic)
        squares = ((conditional.mean / conditional.scale) ** 2).sum(axis=1)
        if not (squares < _MAX_CANCELLING_TERM / 30).all():
            raise UnsupportedModelError("the residuals are too small beside the group effects")

    def expand_prior(self, state: WalkerState) -> None:
        """Expand the coefficients' prior around the only walker of `state`."""
        quadratic = self.compute_quadratic(0, state)
        conditional, _ = self.compute_conditional(0, state.hyperparameters, quadratic)
        factor = conditional.factor.dense_inverse[0][:, self.layout.coefficients]
        covariance = conditional.scale[0] ** 2 * factor.T @ factor
        self.prior.fit_expansion(state.dense[0, self.layout.coefficients], covariance)

    @abstractmethod
    def initialize_walkers(self, count: int, rng: np.random.Generator) -> WalkerState:
        """Fit the first approximations, and return `count` walkers near the posterior."""
