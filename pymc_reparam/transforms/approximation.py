"""Whiten any PyMC model, after checking that its Laplace approximation is accurate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.errors import ApproximationError, format_values
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.selection import get_continuous_variables
from pymc_reparam.graph.starts import draw_prior_points
from pymc_reparam.graph.variables import Values
from pymc_reparam.laplace.approximation import LaplaceApproximation, LaplaceSolver
from pymc_reparam.laplace.conditional import ConditionalModel
from pymc_reparam.laplace.from_graph import GraphLatentModel
from pymc_reparam.laplace.mode import Mode
from pymc_reparam.laplace.multimodal import search_modes, select_modes
from pymc_reparam.laplace.working import WorkingCoordinates
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.transforms.base import TransformResult
from pymc_reparam.transforms.whitening import WhiteningTransform

NO_GRADIENT = (NotImplementedError, NullTypeGradError)
_MIN_LOG_MASS = -7.0
_MAX_DECAY_RATIO = 4.0
"""The factor by which the log density may decay faster or slower than the approximation's."""


class Approximation(WhiteningTransform[Values]):
    """The whitening transform of some of a model's variables, with its numerical evaluation."""

    def __init__(self, latent_model: GraphLatentModel, laplace: LaplaceApproximation) -> None:
        super().__init__(latent_model, laplace)
        self.latent_model, self.laplace = latent_model, laplace
        self.variables, self.size = latent_model.coordinates.variables, len(latent_model.start)

    def backward(self, z: Tensor) -> TransformResult[Values]:
        """Each element of `z` has the position of the working coordinate that it moves most."""
        return super().backward(z[np.argsort(self.latent_model.positions)])

    def forward(self, value: Values) -> Tensor:
        return super().forward(value)[self.latent_model.positions]

    @cached_property
    def _evaluator(self) -> BatchedFunction:
        coordinates, z = (
            self.latent_model.coordinates,
            pt.tensor(dtype="float64", shape=(self.size,)),
        )
        result = self.backward(z)
        values = result.value | {var: pt.constant(x) for var, x in coordinates.fixed.items()}
        outputs = [values[var] for var in coordinates.density.variables]
        return BatchedFunction([z], [result.log_jac_det, *outputs])

    def transform_points(self, z: Array) -> list[Array]:
        """Return the log Jacobian determinant and each value variable, for each row of `z`."""
        return self._evaluator(z)

    def evaluate_logp(self, z: Array) -> Array:
        """Evaluate the log density in whitened coordinates."""
        log_jac_dets, *values = self._evaluator(z)
        [logp] = self.latent_model.coordinates.density.batched(*values)
        return replace_non_finite(logp + log_jac_dets)

    def evaluate_values(self, z: Array) -> dict[str, Array]:
        """Every value variable of the model, fixed ones included, for each row of `z`."""
        return dict(zip(self.latent_model.coordinates.density.shapes, self._evaluator(z)[1:]))


def approximate_posterior(
    model: pm.Model, variables: Sequence[Tensor], start: Mapping[str, Array] | None = None
) -> Approximation:
    """The approximation over `variables`, given typical values of the other free variables."""
    if len(continuous := get_continuous_variables(model)) > len(variables):
        joint = approximate_posterior(model, continuous, start)
        start = {name: x[0] for name, x in joint.evaluate_values(np.zeros((1, joint.size))).items()}
    coordinates = WorkingCoordinates(LogDensity(model, start), variables)
    if not np.isfinite(coordinates.evaluate_logp(coordinates.start[None])[0]):
        raise ApproximationError(
            "the log density is not finite at the initial point",
            "model.debug(), which shows the term, and initval=, which moves the point",
        )
    try:
        with np.errstate(all="ignore"):
            return _fit_approximation(GraphLatentModel(coordinates))
    except NO_GRADIENT as error:
        raise ApproximationError(
            f"the log density has no gradient ({error})", "give its Ops a gradient"
        ) from error


def create_approximation(
    latent_model: GraphLatentModel, solver: LaplaceSolver, mode: Mode
) -> Approximation:
    """Create the whitening transform around `mode`."""
    aligned = replace(mode, covariance_factor=_align_axes(mode.covariance_factor))
    return Approximation(latent_model, solver.create_approximation(aligned))


def _fit_approximation(latent_model: GraphLatentModel) -> Approximation:
    solver, coordinates = LaplaceSolver(latent_model), latent_model.coordinates
    main, *others = find_graph_modes(solver, coordinates, _create_starts(coordinates))
    approximation = create_approximation(latent_model, solver, main)
    if names := find_non_gaussian_variables(approximation):
        raise ApproximationError(
            f"near its mode the posterior of {format_values(names)} is far from Gaussian, as on a "
            "flat or curved ridge, at a bound, or in a funnel of an unknown form",
            "tighter priors on them, or writing them in terms of what the data measure",
            names,
        )
    if others:
        distances = np.abs(others[0].point - main.point)
        names = _get_variable_names(coordinates, distances > distances.max() / 4)
        raise ApproximationError(
            f"the posterior has several modes, which differ in {format_values(names)}. "
            "Chains that all start in one would hide the others from R-hat",
            "if they are mirror images, order the components or fix a sign",
            names,
        )
    return approximation


def find_graph_modes(
    solver: LaplaceSolver,
    coordinates: WorkingCoordinates | ConditionalModel,
    starts: Sequence[Array],
) -> list[Mode]:
    """Find the modes with a non-negligible mass that are reached from `starts`."""

    def optimize_from(start: Array) -> Mode | None:
        try:
            mode = solver.find_mode(start)
        # SciPy's sparse factorization raises RuntimeError when a scale has underflowed.
        except np.linalg.LinAlgError, RuntimeError:
            return None
        is_finite = np.isfinite(mode.log_density) and np.isfinite(mode.covariance_factor).all()
        return mode if is_finite else None

    modes = search_modes(
        coordinates.evaluate_logp,
        starts,
        optimize_from,
        min_barrier=2,
        max_optimizations=len(starts),
        is_periodic=coordinates.is_periodic,
    )
    if not modes:
        raise ApproximationError("the search for a mode failed from every start", "an initval=")
    return select_modes(modes, _MIN_LOG_MASS, 2 * len(coordinates.hyperparameter_indices))


def _create_starts(coordinates: WorkingCoordinates) -> list[Array]:
    """Return the initial point, antithetic pairs around it, and draws from the prior."""
    start, density, rng = coordinates.start, coordinates.density, np.random.default_rng(0)
    jitter = rng.uniform(-2, 2, (2, len(start)))
    # A start costs much more with latent variables.
    draws = draw_prior_points(density, 2 if len(coordinates.latent_indices) else 12, rng)
    names = [density.model.rvs_to_values[rv].name for rv in coordinates.variables]
    offsets = np.hstack([draws[:, density.slices[name]] for name in names]) - start
    jitter = np.vstack([jitter, -jitter, offsets * ~coordinates.is_effect])
    for _ in range(12):
        if not (is_invalid := np.isinf(coordinates.evaluate_logp(start + jitter))).any():
            break
        jitter[is_invalid] /= 10
    return [start, *(start + jitter)]


def _align_axes(factor: Array) -> Array:
    """The factor of the same covariance that keeps uncorrelated coordinates on their own axes."""
    sds = np.linalg.norm(factor, axis=1, keepdims=True)
    vectors, lengths, _ = np.linalg.svd(factor / sds)
    return sds * (vectors * lengths) @ vectors.T


def _get_variable_names(coordinates: WorkingCoordinates, mask: Array) -> list[str]:
    return [rv.name for rv, indices in coordinates.indices.items() if mask[indices].any()]


def is_singular(covariance_factor: Array) -> bool:
    """Return whether a direction is so flat that only rounding error gave it a curvature."""
    normalized = covariance_factor / np.linalg.norm(covariance_factor, axis=1, keepdims=True)
    return bool(np.linalg.svdvals(normalized).min(initial=1) < 1e-10)


def find_non_gaussian_variables(approximation: Approximation) -> list[str]:
    """The variables along which the log density does not decay as a standard normal's does."""
    latent_model, size = approximation.latent_model, approximation.size
    rng, [mode_logp] = np.random.default_rng(0), approximation.evaluate_logp(np.zeros((1, size)))

    def is_gaussian(indices: Array) -> bool:
        z = np.zeros((int(np.clip(2**21 // size, 4, 32)), size))
        z[:, indices] = rng.normal(size=(len(z), len(indices)))
        z *= np.sqrt(len(indices)) / np.linalg.norm(z, axis=1, keepdims=True)
        decay = 2 * mode_logp - approximation.evaluate_logp(z) - approximation.evaluate_logp(-z)
        return bool(1 / _MAX_DECAY_RATIO < np.median(decay) / len(indices) < _MAX_DECAY_RATIO)

    mask = np.zeros(size, bool)
    mask[latent_model.hyperparameter_indices] = is_singular(approximation.laplace.covariance_factor)
    for indices in latent_model.coordinates.indices.values():
        mask[indices] |= bool(indices.size) and not is_gaussian(indices.ravel())
    if not mask.any() and not is_gaussian(np.arange(size)):
        mask[:] = True
    # A ridge involves every variable along it, whichever axis reveals it.
    factor, scales = approximation.laplace.covariance_factor, latent_model.hyperparameter_indices
    normalized = factor / np.linalg.norm(factor, axis=1, keepdims=True)
    mask[scales] = (np.abs(normalized @ normalized.T) > 0.9) @ mask[scales]
    return _get_variable_names(latent_model.coordinates, mask)
