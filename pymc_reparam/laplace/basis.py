"""The nested Laplace approximation of a predictor whose basis depends on the hyperparameters.

A latent Gaussian process is such a model: its predictor is b(h) + A(h) x, with independent Normal
weights x. The log likelihood is expanded in the predictor, which the data determine whatever h is,
and the weights' precision I + A(h)' W A(h) is factorized for each value of h.
"""

from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.hierarchies import MAX_HYPERPARAMETERS
from pymc_reparam.graph.selection import find_parents, iterate_predictors, iterate_products

_MIN_WEIGHTS, _MAX_WEIGHTS = 5, 300


class BasisLatentModel:
    """A `LatentModel` on the flat points of `density`, with `weights` as its latent variables."""

    is_periodic = False

    def __init__(
        self, density: LogDensity, weights: list[Tensor], outcome: Tensor, eta: Tensor
    ) -> None:
        self.density, self.start = density, density.start
        self.evaluate_logp = self.evaluate_surrogate = density
        self._weights, self._outcome, self._eta = weights, outcome, eta
        positions = np.arange(density.size)
        self.latent_indices = np.concatenate([positions[density.slices[x.name]] for x in weights])
        self.hyperparameter_indices = np.delete(positions, self.latent_indices)
        self._eta_function = density.create_evaluator([eta])

    def _evaluate_eta(self, points: Array) -> Array:
        return self._eta_function(*self.density.unravel_points(points).values())[0]

    def is_affine(self, rng: np.random.Generator) -> bool:
        """Return whether the predictor is affine in the weights, along a random line."""
        points = np.tile(self.start + 0.1 * rng.normal(size=len(self.start)), (3, 1))
        direction = rng.normal(size=len(self.latent_indices))
        points[:, self.latent_indices] += np.outer([-1, 0, 1], direction)
        lower, middle, upper = self._evaluate_eta(points)
        return bool(np.allclose(upper - middle, middle - lower))

    @cached_property
    def _transform(self) -> BatchedFunction:
        """A function of the value variables, the expansion point and z."""
        density, terms, size = self.density, self.density.terms, len(self.latent_indices)
        simplifier, eta = terms.simplifier, terms.simplifier.simplify_graph(self._eta)
        means, sds = np.zeros((2, density.size))
        for rv in self._weights:
            for array, parameter in zip((means, sds), rv.owner.op.dist_params(rv.owner)):
                values = simplifier.values[simplifier.simplify_graph(parameter)]
                array[density.slices[rv.name]] = np.broadcast_to(
                    values, density.shapes[rv.name]
                ).ravel()
        units = np.tile(means, (size + 1, 1))
        units[1 + np.arange(size), self.latent_indices] += sds[self.latent_indices]
        unit_values = density.unravel_points(units)
        replacements = {
            density.model.rvs_to_values[rv]: pt.constant(unit_values[rv.name])
            for rv in self._weights
        }
        responses = vectorize_graph(eta, replacements).reshape((size + 1, -1))
        offset, basis = responses[0], responses[1:] - responses[0]

        centre, z = eta.type(), pt.tensor(dtype="float64", shape=(size,))
        simplifier.add_input(centre, simplifier.values[eta])
        logp = terms.build_conditional_logp(self._outcome, self._eta, centre)
        gradient = pt.grad(logp.sum(), centre)
        curvature = pt.maximum(-pt.grad(gradient.sum(), centre), 0).ravel()
        information = basis @ (gradient.ravel() + curvature * (centre.ravel() - offset))
        factor = pt.linalg.cholesky(np.eye(size) + (basis * curvature) @ basis.T)
        whitened = pt.linalg.solve_triangular(factor, information, lower=True) + z
        latent = pt.linalg.solve_triangular(factor.T, whitened) * sds[self.latent_indices]
        outputs = [latent + means[self.latent_indices], -pt.log(pt.diagonal(factor)).sum()]
        return BatchedFunction([*density.variables, centre, z], outputs)

    def compute_precision(self, point: Array, is_final: bool = False) -> Array:
        """Return the predictor at `point`, around which the likelihood is expanded."""
        return self._evaluate_eta(point[None])[0]

    def count_newton_steps(self, expansion: Array, hyperparameters: Array) -> int:
        """Return 1, since the predictor's mode hardly depends on the hyperparameters."""
        return 1

    def transform_latent(
        self, expansion: Array, hyperparameters: Array, z: Array | float, step_count: int
    ) -> tuple[Array, Array]:
        """Map z to flat points; also return the log Jacobian determinants, up to a constant."""
        points = np.zeros((len(hyperparameters), self.density.size))
        points[:, self.hyperparameter_indices], points[:, self.latent_indices] = hyperparameters, z
        points[:, self.latent_indices], log_jac_dets = self._transform(
            *self.density.unravel_points(points).values(),
            np.broadcast_to(expansion, (len(points), *expansion.shape)),
            points[:, self.latent_indices],
        )
        return points, log_jac_dets


def _has_variable_basis(model: pm.Model, graphs: list[Tensor], weights: list[Tensor]) -> bool:
    """Return whether `graphs` multiply a function of `weights` by one of other variables."""
    return bool(weights) and any(
        {x.isdisjoint(weights) for x in operands if x} == {True, False}
        for operands in iterate_products(model, graphs)
    )


def find_basis_model(density: LogDensity, rng: np.random.Generator) -> BasisLatentModel | None:
    """Describe `density` as a `BasisLatentModel`, or return None if it has another structure."""
    model = density.model
    if len(model.observed_RVs) != 1 or model.potentials:
        return None
    [outcome] = model.observed_RVs
    parents = set().union(*(find_parents(model, rv) for rv in model.free_RVs))
    candidates = [
        rv
        for rv in model.free_RVs
        if isinstance(rv.owner.op, pm.Normal)
        and model.rvs_to_transforms[rv] is None
        and rv not in parents
        and not find_parents(model, rv)
    ]
    large = [rv for rv in candidates if np.prod(density.shapes[rv.name]) >= _MIN_WEIGHTS]
    if not _has_variable_basis(model, outcome.owner.inputs, large):
        return None
    for eta, bypassing in iterate_predictors(model, outcome, large):
        if not _has_variable_basis(model, [eta], large):
            break
        for weights in ([rv for rv in candidates if rv not in bypassing], large):
            latent_model = BasisLatentModel(density, weights, outcome, eta)
            is_small = len(latent_model.hyperparameter_indices) <= MAX_HYPERPARAMETERS
            is_small &= len(latent_model.latent_indices) <= _MAX_WEIGHTS
            if is_small and latent_model.is_affine(rng):
                return latent_model
    return None
