"""The `LatentModel` of a specification. Its structure is known, so no graph is analysed."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pytensor.graph import graph_replace

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.families.links import BoundedProbabilityLink
from pymc_reparam.graph.batched import BatchedFunction, evaluate_constants
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.laplace.approximation import LaplaceApproximation, LaplaceSolver
from pymc_reparam.linalg.arrays import compute_qr_triangle, replace_non_finite
from pymc_reparam.linalg.factor import Conditioning, Precision
from pymc_reparam.linalg.triangular import sum_terms
from pymc_reparam.model.coordinates import constrain_value, unconstrain_value
from pymc_reparam.model.joint_expansion import DEFAULT_NOISE, JointExpander, compute_data_factor
from pymc_reparam.model.layout import Layout, is_pooled
from pymc_reparam.model.log_density import (
    compute_group_effects,
    compute_latent_logp,
    compute_row_logp,
    create_hyperparameters,
    sum_weighted_rows,
)
from pymc_reparam.model.precision import PrecisionAssembler, TaylorExpansion
from pymc_reparam.model.reporting import stack_triangular_matrix
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.model.whitened import SpecParameterization, WhitenedCoordinates
from pymc_reparam.priors.coefficients import Affine, Block, CoefficientPrior
from pymc_reparam.priors.hyperparameters import Hyperparameter
from pymc_reparam.priors.prior import Prior


def fit_whitening(
    spec: ModelSpec, model: SpecLatentModel | None = None
) -> tuple[WhitenedCoordinates, dict[str, Array]]:
    """The whitened coordinates of `spec`, and the unconstrained mode of each hyperparameter."""
    model = model or SpecLatentModel(spec)
    solver = model.create_solver()
    joint = solver.create_approximation(solver.find_mode(model.start))
    bounded = model.bounded_slice
    factor = compute_qr_triangle(joint.covariance_factor[bounded].T).T
    approximation = LaplaceApproximation(joint.mean[bounded], factor, joint.precision)
    modes = {name: joint.mean[indices] for name, indices in model.variable_indices.items()}
    return WhitenedCoordinates(spec, model.layout, approximation), modes


def _expand_elementwise(
    function: BatchedFunction, point: Array, step: Array, *arguments: Array
) -> TaylorExpansion:
    """Central differences of an elementwise log density.

    Convex regions, such as a Student-t's outliers, count with their absolute curvature, which in
    the tail equals the weight that iteratively reweighted least squares gives them.
    """
    step = (point + step) - point
    points = point + np.array([-1, 0, 1])[:, None] * step
    lower, centre, upper = function(points, *(np.tile(x, (3, 1)) for x in arguments))[0]
    with np.errstate(all="ignore"):
        gradient, curvature = (upper - lower) / (2 * step), (upper + lower - 2 * centre) / step**2
    is_finite = np.isfinite(curvature)
    return TaylorExpansion(point, *np.where(is_finite, [gradient, np.abs(curvature)], 0))


class PriorGraph(NamedTuple):
    """The log density of each element of theta, at typical hyperparameters."""

    theta: Tensor
    logp: Tensor
    function: BatchedFunction


def get_prior_graph(
    prior: CoefficientPrior, hyperparameters: Sequence[Hyperparameter]
) -> PriorGraph:
    return _build_prior_graph(prior.blocks, tuple((h.name, h.prior) for h in hyperparameters))


@lru_cache(maxsize=32)
def _build_prior_graph(
    blocks: tuple[Block, ...], hyperpriors: tuple[tuple[str, Prior], ...]
) -> PriorGraph:
    prior = CoefficientPrior(blocks, Affine(np.empty((0, 0)), np.empty(0)))
    theta = pt.vector("theta")
    typical = {name: pt.constant(hyperprior.support_point) for name, hyperprior in hyperpriors}
    logp = prior.compute_logp(theta, typical)
    return PriorGraph(theta, logp, BatchedFunction([theta], [logp]))


class _PriorExpander:
    """Expands the coefficients' priors over a posterior sd, so that a kink has finite curvature."""

    def __init__(self, spec: ModelSpec, data_factor: Array) -> None:
        prior = spec.coefficients
        self._logp = get_prior_graph(prior, spec.hyperparameters).function
        covariance_factor = np.linalg.solve(data_factor.T, prior.to_theta.matrix.T)
        self._data_precision = 1 / (covariance_factor**2).sum(axis=0)
        self._curvature = np.zeros(len(data_factor))

    def expand_prior(self, theta: Array) -> TaylorExpansion:
        for _ in range(3):
            step = 0.5 / np.sqrt(self._data_precision + self._curvature)
            expansion = _expand_elementwise(self._logp, theta, step)
            is_converged = (
                abs(expansion.curvature - self._curvature) <= 0.05 * self._curvature
            ).all()
            self._curvature = expansion.curvature
            if is_converged:
                break
        return expansion


class SpecLatentModel:
    """A point is [the hyperparameters, the bounded coefficients, the latent blocks]."""

    _max_step: BatchedFunction | None = None
    """Limits the finite differences of the predictor, under a link with a bounded domain."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, unit, design_qr = spec, spec.outcome_scale.unit, spec.design_qr
        noise, origin = DEFAULT_NOISE, spec.baseline
        if spec.family.has_outcome_units:
            noise = max(design_qr.residual_sd, 1e-9 * unit) if design_qr.residual_sd else unit
            origin = spec.least_squares
        data_factor = compute_data_factor(spec, noise)
        self._prior = _PriorExpander(spec, data_factor)
        self.layout = layout = Layout(spec, self._create_basis(data_factor, origin))
        self.block_sizes = layout.block_sizes
        self._build_functions(noise)
        count = self.bounded_slice.stop
        self.start = np.concatenate([*self._starts, np.zeros(self.block_sizes.total)])
        self.hyperparameter_indices, self.latent_indices = np.split(
            np.arange(len(self.start)), [count]
        )
        if layout.bounded:
            # A bounded coefficient's typical value can overflow the likelihood.
            trials = np.tile(self.start, (20, 1))
            trials[:, self.bounded_slice] -= np.arange(0, 40, 2)[:, None]
            self.start = trials[self.evaluate_logp(trials).argmax()]

    def _create_basis(self, data_factor: Array, origin: Array) -> Affine:
        """A nearly white basis around `origin`, which keeps the Gram matrices well conditioned."""
        prior = self._spec.coefficients
        is_rotated = ~prior.get_prior_mask("is_bounded")
        for block in prior.blocks:
            is_rotated[block.indices] &= not is_pooled(block)
        curvature = self._prior.expand_prior(prior.support_point).curvature * is_rotated
        basis = compute_qr_triangle(
            data_factor, np.sqrt(curvature)[:, None] * prior.to_theta.matrix
        )
        return Affine(basis, -basis @ origin)

    def create_solver(self) -> LaplaceSolver:
        return LaplaceSolver(self)

    def _estimate_hyperparameters(self, initial_noise: float) -> dict[str, float]:
        return {
            h.free_name: initial_noise / h.unit
            for h in self._spec.hyperparameters
            if h.name == "sigma" and self._spec.family.has_outcome_units
        }

    def _build_functions(self, initial_noise: float) -> None:
        spec, layout = self._spec, self.layout
        self._input = hyperparameter_vector = pt.vector("hyperparameters")
        self._starts: list[Array] = [np.zeros(0)]
        self.variable_indices: dict[str, Array] = {}
        log_terms: list[Tensor] = []
        estimates = self._estimate_hyperparameters(initial_noise)

        def add_variable(name: str, dist: Tensor, dims: tuple[str, ...]) -> Tensor:
            typical = support_point(dist)
            candidates = [pt.full_like(typical, estimates[name])] if name in estimates else []
            start = self._select_finite(
                [unconstrain_value(dist, x) for x in (*candidates, typical)]
            )
            first = sum(map(len, self._starts))
            self.variable_indices[name] = first + np.arange(start.size).reshape(start.shape)
            self._starts.append(start.ravel())
            index = slice(first, first + start.size) if start.ndim else first
            value, log_jac_det = constrain_value(dist, hyperparameter_vector[index])
            log_terms.append(pm.logp(dist, value).sum() + log_jac_det)
            return value

        hyperparameters = create_hyperparameters(spec, layout.means, add_variable)
        values, first = hyperparameters.values, sum(map(len, self._starts))
        self.bounded_slice = slice(first, first + len(layout.bounded))
        if layout.bounded:
            typical = layout.bounded.unconstrain_coefficients(
                pt.constant(spec.coefficients.support_point), values
            )
            self._starts.append(self._select_finite([typical]))

        parameterization = SpecParameterization(spec, layout, hyperparameters)
        bounded, latent_vector = hyperparameter_vector[self.bounded_slice], pt.vector("latent")
        self._conditioning = parameterization.create_conditioning(bounded)
        parameters, log_jac_det = parameterization.compute_value(
            bounded, self.block_sizes.split_vector(latent_vector)
        )
        rows = spec.compressed_rows.map_arrays(create_data_constant)
        effects = compute_group_effects(parameters, hyperparameters)
        coefficients, latent_values = spec.split_coefficients(parameters.coefficients)
        eta = rows.compute_predictor(coefficients, effects)
        compute_logp = partial(
            compute_row_logp, spec.family, rows, values=values | latent_values, effects=effects
        )
        row_logp = compute_logp(eta)
        log_terms.append(log_jac_det)
        log_terms.append(compute_latent_logp(spec, layout.means, parameters, hyperparameters))
        factors = hyperparameters.covariance_factors
        largest_sd = factors[layout.nested[0]][0][0] if layout.crossed else 1.0
        sds = [pt.as_tensor(sd) for sd in (spec.family.compute_effective_sd(values), largest_sd)]
        inputs = [hyperparameter_vector, latent_vector]
        log_prior = sum_terms(log_terms)
        self._logp = BatchedFunction(inputs, [log_prior + sum_weighted_rows(row_logp, rows)])
        self._surrogate = self._logp
        state = [parameters.theta, parameters.coefficients, eta, *sds]
        state += map(pt.stack, effects if layout.crossed else [])
        # Differences of the density need a step on the scale of sigma, and the gradient does not.
        lacks_step = spec.family.has_outcome_units and "sigma" not in values
        self._joint = None
        if spec.has_single_predictor and not lacks_step:
            self._assembler = PrecisionAssembler(layout, spec.compressed_rows)
            if isinstance(link := spec.family.link, BoundedProbabilityLink):
                # The mode can be on the boundary, where the posterior decays over about 1 / n. A
                # barrier of that range puts the expansion at a typical point instead.
                distance = link.compute_boundary_distance(eta)
                barrier = -pt.log1p(1 / (spec.design_qr.total_count * pt.maximum(distance, 0)))
                row_logp += barrier if rows.weights is None else barrier / rows.weights
                surrogate = log_prior + sum_weighted_rows(row_logp, rows)
                self._surrogate = BatchedFunction(inputs, [surrogate])
                self._max_step = BatchedFunction([eta], [distance / 10])
            self._row_logp = BatchedFunction([eta, hyperparameter_vector], [row_logp])
        else:
            self._joint = JointExpander(spec, hyperparameter_vector, values, initial_noise)
            slices = spec.encoder.coefficient_slices
            etas = [
                rows.compute_predictor(parameters.coefficients[slices[name]], effects, name)
                for name in spec.family.predictor_links
            ]
            state[2] = pt.stack([eta, *etas])
            if self._joint.is_averaged:
                averaged = sum_weighted_rows(
                    self._joint.average_over_effects(compute_logp, eta), rows
                )
                self._surrogate = BatchedFunction(inputs, [log_prior + averaged])
                group_sds = [
                    pt.sqrt(pt.sqr(stack_triangular_matrix(f)).sum(axis=1)) for f in factors
                ]
                self._group_sds = BatchedFunction([hyperparameter_vector], group_sds)
        self._state = BatchedFunction(inputs, state)

    def _select_finite(self, candidates: list[Tensor]) -> Array:
        """The first candidate that is finite at the starting values chosen so far, else zeros."""
        start = self._input.type.filter_variable(pt.constant(np.concatenate(self._starts)))
        values = evaluate_constants(*graph_replace(candidates, {self._input: start}, strict=False))
        return next((x for x in values if np.isfinite(x).all()), np.zeros(values[-1].shape))

    def evaluate_logp(self, points: Array) -> Array:
        count = self.bounded_slice.stop
        return replace_non_finite(self._logp(points[:, :count], points[:, count:])[0])

    def evaluate_surrogate(self, points: Array) -> Array:
        count = self.bounded_slice.stop
        return replace_non_finite(self._surrogate(points[:, :count], points[:, count:])[0])

    def _expand_rows(self, hyperparameters: Array, eta: Array, noise: Array) -> TaylorExpansion:
        rows = self._spec.compressed_rows
        step = np.full(len(rows), 1e-3)
        if self._spec.family.has_outcome_units:
            step = 0.05 * np.maximum(noise, np.abs(rows.outcome - eta))
        if self._max_step is not None:
            step = np.minimum(step, self._max_step.evaluate_point(eta)[0])
        row = _expand_elementwise(self._row_logp, eta, step, hyperparameters)
        weights = rows.get_or_default("weights")
        return TaylorExpansion(eta, row.gradient * weights, row.curvature * weights)

    def compute_precision(self, point: Array, is_final: bool = False) -> Precision:
        hyperparameters, latent = np.split(point, [self.bounded_slice.stop])
        theta, coefficients, eta, noise, largest_sd, *effects = self._state.evaluate_point(
            hyperparameters, latent
        )
        if self._joint is None:
            assembler, likelihood = self._assembler, self._expand_rows(hyperparameters, eta, noise)
        else:
            sds = self._group_sds.evaluate_point(hyperparameters) if self._joint.is_averaged else []
            rows, likelihood = self._joint.expand_likelihood(
                hyperparameters, coefficients, eta, sds
            )
            self._surrogate.refresh_constants()
            assembler = PrecisionAssembler(self.layout, rows)
        return assembler.assemble_precision(
            likelihood,
            self._prior.expand_prior(theta),
            np.array(noise, float),
            effects,
            float(largest_sd),
        )

    def build_conditioning_graph(self) -> tuple[Tensor, Conditioning]:
        return self._input, self._conditioning
