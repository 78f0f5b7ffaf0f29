"""The quadratic and the residual of any row-wise likelihood.

Each row has its own quadratic, which the warm-up fits to the posterior averages of the row's
first and second derivatives. The family's own parameters join the dense block: their cross
derivatives with the predictor enter as further columns of the design.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.traversal import toposort
from pytensor.scalar.loop import ScalarLoop

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.laplace.mixed import MixedModel
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.linalg.nested import NestedMatrix
from pymc_reparam.samplers.mixed.blocks import WalkerState
from pymc_reparam.samplers.mixed.kernel import (
    BlockKernel,
    Conditional,
    LikelihoodQuadratic,
    UnsupportedModelError,
)
from pymc_reparam.samplers.mixed.priors import HyperparameterFunctions

_RELATIVE_STEP = 1e-4
"""Of the finite differences, relative to the width of a row's likelihood."""
_NEWTON_FRACTIONS = np.array([1, 0.5, 0.2, 0.03, 1e-3, 0])
_MAX_NEWTON_STEPS = 12
_MAX_SEARCH_ROUNDS = 6
_SWEEPS_PER_EXPANSION = 2


class LikelihoodGradient:
    """The gradient of the log density in the predictor and in the family's parameters.

    It affects only proposals, so finite differences can replace a missing or slow graph.
    """

    def __init__(self, model: MixedModel, functions: HyperparameterFunctions) -> None:
        self._functions, self._weights = functions, model.weights
        self.indices = np.flatnonzero(functions.row_dependencies)
        self.predictor_step = _RELATIVE_STEP
        self._analytic: BatchedFunction | None = None
        inputs = [model.hyperparameters, model.predictor]
        with suppress(NotImplementedError, NullTypeGradError):
            known = {model.row_logp: pt.constant(model.weights)}
            cost = model.hyperparameter_logp if len(self.indices) else None
            wrt = inputs[::-1] if len(self.indices) else inputs[1:]
            outputs = pt.grad(cost, wrt, known_grads=known, disconnected_inputs="ignore")
            operations = (getattr(node.op, "scalar_op", None) for node in toposort(outputs))
            if not any(isinstance(operation, ScalarLoop) for operation in operations):
                self._analytic = BatchedFunction(inputs, outputs)

    def evaluate_gradients(self, hyperparameters: Array, predictor: Array) -> tuple[Array, Array]:
        if self._analytic is None:
            return self._compute_differences(hyperparameters, predictor)
        by_row, *family = self._analytic(hyperparameters, predictor)
        return by_row, (family[0] if family else hyperparameters)[:, self.indices]

    def validate_graph(self, hyperparameters: Array, predictor: Array) -> None:
        """Drop a gradient graph that is not finite, as an unused branch can make it."""
        if not all(
            np.isfinite(x).all() for x in self.evaluate_gradients(hyperparameters, predictor)
        ):
            self._analytic = None

    def _compute_differences(self, hyperparameters: Array, predictor: Array) -> tuple[Array, Array]:
        evaluate_rows, evaluate_logp = self._functions.evaluate_rows, self._functions.evaluate_logp
        [row_logp] = evaluate_rows(hyperparameters, predictor)
        step = self.predictor_step / 10
        by_row = (evaluate_rows(hyperparameters, predictor + step)[0] - row_logp) / step
        family = np.empty((len(predictor), len(self.indices)))
        for j, index in enumerate(self.indices):
            shifted = hyperparameters.copy()
            shifted[:, index] += _RELATIVE_STEP / 10
            change = (evaluate_rows(shifted, predictor)[0] - row_logp) @ self._weights
            change += evaluate_logp(shifted)[0] - evaluate_logp(hyperparameters)[0]
            family[:, j] = change / (_RELATIVE_STEP / 10)
        return by_row * self._weights, family


class _Derivatives(NamedTuple):
    """Averages over walkers. A curvature is a negated second derivative."""

    predictor: Array
    slope: Array
    curvature: Array
    absolute_curvature: Array
    family: Array
    family_slope: Array
    family_curvature: Array
    cross_curvature: Array


class GeneralKernel(BlockKernel):
    def __init__(self, model: MixedModel, functions: HyperparameterFunctions) -> None:
        dependencies = functions.row_dependencies
        super().__init__(model, functions, dependencies, int(dependencies.sum()))
        self.has_residual = True
        self._gradient = LikelihoodGradient(model, functions)
        self._family_indices = self._gradient.indices
        self._derivative_sums: _Derivatives | None = None
        self._window_length = 0
        self._offset = model.offset[None]

    def _compute_derivatives(self, state: WalkerState) -> _Derivatives:
        hyperparameters, predictor = state.hyperparameters, self.layout.compute_predictor(state)
        gradient, step = self._gradient, self._gradient.predictor_step
        slope, family_slope = gradient.evaluate_gradients(hyperparameters, predictor)
        curvature = (
            slope - gradient.evaluate_gradients(hyperparameters, predictor + step)[0]
        ) / step
        size = len(self._family_indices)
        cross, family_curvature = np.empty((size, predictor.shape[1])), np.empty((size, size))
        for j, index in enumerate(self._family_indices):
            shifted = hyperparameters.copy()
            shifted[:, index] += _RELATIVE_STEP
            by_row, family = gradient.evaluate_gradients(shifted, predictor)
            cross[j] = (slope - by_row).mean(axis=0) / _RELATIVE_STEP
            family_curvature[j] = (family_slope - family).mean(axis=0) / _RELATIVE_STEP
        by_walker = [predictor, slope, curvature, np.abs(curvature)]
        by_walker += [hyperparameters[:, self._family_indices], family_slope]
        return _Derivatives._make([*(x.mean(axis=0) for x in by_walker), family_curvature, cross])

    def _set_quadratics(self, derivatives: _Derivatives) -> None:
        """Fit `information * e - curvature * e**2 / 2` to each row.

        Here e is the predictor plus the row's combination of the family parameters.
        """
        if not all(np.isfinite(x).all() for x in derivatives):
            raise UnsupportedModelError("the gradient of the likelihood is not finite")
        curvature = np.maximum(derivatives.curvature, 0.3 * derivatives.absolute_curvature)
        typical = curvature.sum() / self.model.weights.sum()
        if typical > 0:
            self._gradient.predictor_step = _RELATIVE_STEP / np.sqrt(max(typical, 1e-30))
        cross = derivatives.cross_curvature
        design = np.divide(cross, curvature, np.zeros_like(cross), where=curvature > 1e-6 * typical)
        self.curvature, self._family_design = curvature, design
        expanded_at = derivatives.predictor + derivatives.family @ design
        self._information = derivatives.slope + curvature * expanded_at
        # The remainder is made positive definite, so that no factorization can fail.
        total = (derivatives.family_curvature + derivatives.family_curvature.T) / 2
        scales = np.sqrt(np.abs(np.diag(total))) + 1e-2
        outer = np.outer(scales, scales)
        values, vectors = np.linalg.eigh((total - design * curvature @ design.T) / outer)
        values = np.maximum(np.maximum(values, -0.1 * values), 1e-8)
        self._family_precision = vectors * values @ vectors.T * outer + 1e-2 * np.eye(len(total))
        self._family_information = derivatives.family_slope - design @ derivatives.slope
        self._family_information += self._family_precision @ derivatives.family
        self._grams: list[NestedMatrix] = []
        for block in range(len(self.layout.nests)):
            gram = self.layout.create_gram_function(block, design.T)(curvature[None])
            gram.dense[:, self.layout.family, self.layout.family] += self._family_precision
            self._grams.append(gram)
        self._quadratic: LikelihoodQuadratic | None = None

    def _multiply_transposed(self, block: int, row_values: Array) -> Array:
        product = self.layout.multiply_transposed(block, row_values)
        product[:, self.layout.family] = row_values @ self._family_design.T
        return product

    def compute_quadratic(self, block: int, state: WalkerState) -> LikelihoodQuadratic:
        if self._quadratic is None or len(self.layout.nests) > 1:
            self._offset = self.layout.compute_offset(block, state)
            row_values = self._information - self.curvature * self._offset
            information = self._multiply_transposed(block, row_values)
            information[:, self.layout.family] += self._family_information
            self._quadratic = LikelihoodQuadratic(self._grams[block], information, np.zeros(1))
        return self._quadratic

    def _compute_arguments(
        self, block: int, values: Array, conditional: Conditional
    ) -> tuple[Array, Array, Array]:
        """Return the hyperparameters, the predictor and the argument of each row's quadratic."""
        predictor = self.layout.multiply_design(block, values)
        by_walker = predictor.reshape(-1, *self._offset.shape)
        by_walker += self._offset
        if not len(self._family_indices):
            return conditional.hyperparameters, predictor, predictor
        hyperparameters, family = conditional.hyperparameters.copy(), values[:, self.layout.family]
        hyperparameters[:, self._family_indices] = family
        return hyperparameters, predictor, predictor + family @ self._family_design

    def compute_residual(self, block: int, values: Array, conditional: Conditional) -> Array:
        hyperparameters, predictor, argument = self._compute_arguments(block, values, conditional)
        [log_likelihood] = self.functions.evaluate_likelihood(hyperparameters, predictor)
        residual = super().compute_residual(block, values, conditional)
        residual += log_likelihood - argument @ self._information
        residual += 0.5 * (np.square(argument) @ self.curvature)
        if len(self._family_indices):
            family = values[:, self.layout.family]
            residual += self.functions.evaluate_logp(hyperparameters)[0]
            residual -= conditional.hyperparameter_logp + family @ self._family_information
            residual += 0.5 * np.vecdot(family @ self._family_precision, family)
        return residual

    def compute_residual_gradient(
        self, block: int, values: Array, conditional: Conditional
    ) -> Array:
        hyperparameters, predictor, argument = self._compute_arguments(block, values, conditional)
        slope, family_slope = self._gradient.evaluate_gradients(hyperparameters, predictor)
        row_values = argument * self.curvature
        row_values -= self._information
        if len(self._family_indices):
            family_slope = family_slope + row_values @ self._family_design.T
            family_slope += values[:, self.layout.family] @ self._family_precision
            family_slope -= self._family_information
        row_values += slope
        gradient = self.layout.multiply_transposed(block, row_values)
        gradient[:, self.layout.family] = family_slope
        self.add_prior_gradient(values, conditional, gradient)
        return gradient

    def store_block(self, block: int, values: Array, state: WalkerState) -> None:
        super().store_block(block, values, state)
        state.hyperparameters[:, self._family_indices] = values[:, self.layout.family]

    def run_sweep(self, state: WalkerState, rng: np.random.Generator) -> None:
        super().run_sweep(state, rng)
        if self.is_fitting_quadratics:
            self._window_length += 1
            if self._window_length % _SWEEPS_PER_EXPANSION == 0:
                sums = self._compute_derivatives(state)
                if self._derivative_sums is not None:
                    sums = _Derivatives._make(map(np.add, sums, self._derivative_sums))
                self._derivative_sums = sums

    def refit_quadratics(self) -> None:
        super().refit_quadratics()
        if self._derivative_sums is not None:
            count = self._window_length // _SWEEPS_PER_EXPANSION
            self._set_quadratics(_Derivatives._make(x / count for x in self._derivative_sums))
        self._derivative_sums, self._window_length = None, 0

    def _run_newton_step(self, block: int, state: WalkerState) -> float:
        """Move the block towards its conditional mode, and return the gain in log density."""
        quadratic = self.compute_quadratic(block, state)
        conditional, _ = self.compute_conditional(block, state.hyperparameters, quadratic)
        z = conditional.whiten_values(state.get_block(block))

        def evaluate_step(fraction: float) -> tuple[float, Array]:
            values = conditional.unwhiten_values((1 - fraction) * z)
            logp = self.compute_residual(block, values, conditional)
            logp -= 0.5 * (1 - fraction) ** 2 * np.vecdot(z, z)
            return replace_non_finite(logp)[0], values

        before, _ = evaluate_step(0)
        if not np.isfinite(before):
            raise UnsupportedModelError("the log density is not finite at the initial point")
        for fraction in _NEWTON_FRACTIONS:
            logp, values = evaluate_step(fraction)
            if logp >= before:
                break
        self.store_block(block, values, state)
        return logp - before

    def initialize_walkers(self, count: int, rng: np.random.Generator) -> WalkerState:
        state, blocks = self.create_initial_state(), range(len(self.layout.nests))
        state.dense[:, self.layout.family] = state.hyperparameters[:, self._family_indices]
        predictor = self.layout.compute_predictor(state)
        self._gradient.validate_graph(state.hyperparameters, predictor)
        self._gradient.predictor_step *= max(np.abs(predictor).max(), 1)
        for _ in range(_MAX_SEARCH_ROUNDS):
            for _ in range(_MAX_NEWTON_STEPS):
                self._set_quadratics(self._compute_derivatives(state))
                if sum(self._run_newton_step(block, state) for block in blocks) < 1:
                    break
            self.expand_prior(state)
            gain = 0.0
            for block in blocks:
                gain += self.search_block(block, state)
                self._run_newton_step(block, state)
            if gain < 1:
                break
        state = state.select_walkers(np.zeros(count, int))
        # A full-width draw can occur where an exponential link makes every trajectory unstable.
        for block in blocks:
            self.draw_block(block, state, rng, sd=0.5)
        return state
