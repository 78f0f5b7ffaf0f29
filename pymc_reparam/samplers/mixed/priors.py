"""Batched evaluation of a mixed model's priors, and a Gaussian approximation of them."""

from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.simplification import Simplifier
from pymc_reparam.graph.summation import build_sum
from pymc_reparam.laplace.mixed import MixedModel

_PROBE_STEPS = np.array([-2.3, 0.9])


def find_dependencies(function: BatchedFunction, start: Array, *constants: Array) -> list[Array]:
    """For each output of `function`, return the mask of the elements of `start` that change it."""
    size = len(start)
    base = start + 0.1 * np.cos(np.arange(size))
    references = function.evaluate_point(base, *constants)
    masks = np.zeros((len(references), size), bool)
    for index, step in product(range(size), _PROBE_STEPS):
        outputs = function.evaluate_point(base + step * (np.arange(size) == index), *constants)
        for mask, output, reference in zip(masks, outputs, references):
            mask[index] |= not np.array_equal(output, reference, equal_nan=True)
    return list(masks)


class PriorQuadratic(NamedTuple):
    """Elementwise quadratics in the distance from `CoefficientPrior.centre`, by batch."""

    value: Array
    slope: Array
    curvature: Array


class CoefficientPrior:
    """The coefficients' prior, as a quadratic given the hyperparameters plus a residual."""

    def __init__(self, model: MixedModel) -> None:
        self._matrix, self._shift = model.prior_matrix, model.prior_shift
        self._logp = BatchedFunction(
            [model.hyperparameters, model.prior_coefficients], [model.coefficient_logp]
        )
        self._start = model.initial_hyperparameters
        centre = self._matrix @ model.initial_coefficients + self._shift
        step = np.linalg.norm(self._matrix, axis=1) / np.sqrt(model.weights.sum())
        [self.dependencies] = find_dependencies(self._logp, self._start, centre + step)
        self.set_expansion(centre, step)
        self.is_normal = self._is_quadratic()

    def set_expansion(self, centre: Array, step: Array) -> None:
        """Interpolate the log prior at `centre` and at `step` on either side."""
        self.centre, self._step = centre, step
        self._points = centre + np.array([-1, 0, 1])[:, None] * step
        self._constant: tuple[PriorQuadratic, Array, Array, Array] | None = None
        if not self.dependencies.any():
            self._constant = self._interpolate_quadratic(self._start[None])

    def fit_expansion(self, mean: Array, covariance: Array) -> None:
        """Interpolate at the Gauss-Hermite nodes of the coefficients' posterior."""
        variance = ((self._matrix @ covariance) * self._matrix).sum(axis=1)
        step = np.where(variance > 0, np.sqrt(3 * variance), self._step)
        self.set_expansion(self._matrix @ mean + self._shift, step)

    def _is_quadratic(self) -> bool:
        rng = np.random.default_rng(0)
        for scale in 10.0 ** np.arange(-2, 7):
            hyperparameters = self._start + rng.normal(size=len(self._start))
            # At the larger scales the points enclose any kink that the posterior can reach.
            points = self.centre + (np.arange(-3, 4)[:, None] + 0.37) * scale * self._step
            [logp] = self._logp(np.tile(hyperparameters, (len(points), 1)), points)
            if not (np.abs(np.diff(logp, 3, axis=0)) <= 1e-11 * np.abs(logp).max(axis=0)).all():
                return False
        return True

    def compute_quadratic(
        self, hyperparameters: Array
    ) -> tuple[PriorQuadratic | None, Array, Array, Array]:
        """Return the quadratic, and its value, gradient and precision at zero coefficients.

        The quadratic is None if it does not depend on the hyperparameters.
        """
        if self._constant is not None:
            return None, *self._constant[1:]
        return self._interpolate_quadratic(hyperparameters)

    def _get_quadratic(self, quadratic: PriorQuadratic | None) -> PriorQuadratic:
        if quadratic is None:
            assert self._constant is not None
            return self._constant[0]
        return quadratic

    def _interpolate_quadratic(
        self, hyperparameters: Array
    ) -> tuple[PriorQuadratic, Array, Array, Array]:
        count = len(hyperparameters)
        [logp] = self._logp(np.tile(hyperparameters, (3, 1)), self._points.repeat(count, axis=0))
        below, value, above = logp.reshape(3, count, -1)
        slope = (above - below) / (2 * self._step)
        curvature = np.abs(2 * value - above - below) / self._step**2
        quadratic = PriorQuadratic(value, slope, curvature)
        distance = self._shift - self.centre
        return (
            quadratic,
            _evaluate_quadratic(quadratic, distance).sum(axis=1),
            (slope - curvature * distance) @ self._matrix,
            (self._matrix.T * curvature[:, None]) @ self._matrix,
        )

    def compute_logp(self, coefficients: Array, hyperparameters: Array) -> Array:
        [logp] = self._logp(hyperparameters, coefficients @ self._matrix.T + self._shift)
        return logp.sum(axis=1)

    def compute_residual(
        self, coefficients: Array, hyperparameters: Array, quadratic: PriorQuadratic | None
    ) -> Array:
        """Return the log prior minus `quadratic`."""
        distance = coefficients @ self._matrix.T + (self._shift - self.centre)
        approximation = _evaluate_quadratic(self._get_quadratic(quadratic), distance).sum(axis=1)
        return self.compute_logp(coefficients, hyperparameters) - approximation

    def compute_residual_gradient(
        self, coefficients: Array, hyperparameters: Array, quadratic: PriorQuadratic | None
    ) -> Array:
        """Differentiate `compute_residual` over a step that smooths a kink in the prior."""
        values, step = coefficients @ self._matrix.T + self._shift, self._step / 20
        points = np.concatenate([values - step, values + step])
        below, above = np.split(self._logp(np.tile(hyperparameters, (2, 1)), points)[0], 2)
        quadratic = self._get_quadratic(quadratic)
        expected = quadratic.slope - quadratic.curvature * (values - self.centre)
        return ((above - below) / (2 * step) - expected) @ self._matrix


def _evaluate_quadratic(quadratic: PriorQuadratic, distance: Array) -> Array:
    return quadratic.value + distance * (quadratic.slope - 0.5 * quadratic.curvature * distance)


class HyperparameterFunctions:
    """The parts of the model that depend on the hyperparameters alone."""

    def __init__(self, model: MixedModel) -> None:
        noise = model.location_scale
        scale = pt.as_tensor(1.0 if noise is None else noise.scale).astype("float64")
        factors = [grouping.covariance_factor for grouping in model.groupings]
        self.evaluate = BatchedFunction(
            [model.hyperparameters], [model.hyperparameter_logp, scale, *factors]
        )
        """Returns the log prior, the residual scale and each grouping's covariance factor."""
        self.evaluate_logp = BatchedFunction([model.hyperparameters], [model.hyperparameter_logp])
        self.evaluate_rows = BatchedFunction(
            [model.hyperparameters, model.predictor], [model.row_logp]
        )
        start = model.initial_hyperparameters
        _, _, *self.group_dependencies = find_dependencies(self.evaluate, start)
        predictor = model.offset + model.design @ model.initial_coefficients
        predictor += 0.1 * np.cos(np.arange(len(predictor)))
        [self.row_dependencies] = find_dependencies(self.evaluate_rows, start, predictor)
        self._model, self._example = (
            model,
            {model.hyperparameters: start, model.predictor: predictor},
        )

    @cached_property
    def evaluate_likelihood(self) -> BatchedFunction:
        """The weighted sum of `evaluate_rows`, which takes fewer operations."""
        model, simplifier = self._model, Simplifier(self._example)
        total = build_sum(simplifier, simplifier.simplify_graph(model.row_logp * model.weights))
        return BatchedFunction([model.hyperparameters, model.predictor], [total])
