"""The `Target` of any PyMC model: find its structure, whiten it, and search for further modes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.errors import ApproximationError
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.hierarchies import has_product_of_vectors
from pymc_reparam.graph.selection import validate_precision
from pymc_reparam.graph.starts import draw_jittered_points, draw_prior_points
from pymc_reparam.graph.variables import substitute_variables
from pymc_reparam.laplace.approximation import LaplaceSolver
from pymc_reparam.laplace.banded import find_banded_model
from pymc_reparam.laplace.basis import find_basis_model
from pymc_reparam.laplace.conditional import ConditionalModel, ConditionalSolver, create_whitening
from pymc_reparam.laplace.curvature import LowRankEstimator
from pymc_reparam.laplace.from_graph import GraphLatentModel
from pymc_reparam.laplace.mixed_from_graph import describe_mixed_model, is_log_concave
from pymc_reparam.laplace.mode import Mode, find_mode
from pymc_reparam.laplace.multimodal import Line, LineProfile, scan_line, search_modes, select_modes
from pymc_reparam.laplace.multistart import ascend_from_starts, is_concave, move_into_support
from pymc_reparam.laplace.working import WorkingCoordinates
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.samplers.selection import MAX_INDEPENDENT_EFFECTS
from pymc_reparam.samplers.target import Geometry, Target
from pymc_reparam.transforms.approximation import (
    Approximation,
    create_approximation,
    find_graph_modes,
    find_non_gaussian_variables,
    is_singular,
)

LOG_JAC_DET = "log_jac_det__"
_JITTERED_START_COUNT, _PRIOR_START_COUNT = 4, 6
_EXTENDED_START_COUNT = 32
"""Of each kind, in every further round once a second mode has been found."""
_MAX_LISTED_MODES = 8
_MAX_BILINEAR_SIZE = 100
_MIN_LOG_MASS = -8.0
_MIN_BARRIER = 2.5
"""Local maxima with a smaller drop in log density between them count as one mode."""
_MAX_PREFERRED_SPREAD, _MAX_SPREAD = 1.3, 3.5
"""Above these sds of the log weights, independence proposals are slow, and then unusable."""
_LONG_TAIL, _POLYNOMIAL_TAIL, _IMPROPER_TAIL = (4.0, 2e-3), (25.0, 3e-4), (1e4, 0.02)
"""A distance in sds, and the fraction of a line's mass beyond it that indicates such a tail."""


class MultimodalityError(ApproximationError):
    """The posterior has several modes, and no sampler can weigh them."""


class WhitenedDensity(LogDensity):
    """The density of z, where `transform(z)` gives the log Jacobian and the value variables."""

    def __init__(
        self,
        base: LogDensity,
        transform: Callable[[Array], list[Array]],
        approximation: Approximation | None = None,
    ) -> None:
        super().__init__(base.model, base.unravel_points(base.start))
        self.base, self.transform, self.approximation = base, transform, approximation
        self.start, self.log_jac_det = np.zeros(base.size), pt.dscalar(LOG_JAC_DET)

    @property
    def width(self) -> int:
        return max(self.base.width, self.size)

    def unravel_points(self, points: Array) -> dict[str, Array]:
        log_jac_dets, *values = self.transform(points)
        return dict(zip([*self.shapes, LOG_JAC_DET], [*values, log_jac_dets]))

    def __call__(self, points: Array, threads: int = 1) -> Array:
        with np.errstate(all="ignore"):
            log_jac_dets, *values = self.transform(points)
            return replace_non_finite(self.base.batched(*values, threads=threads)[0] + log_jac_dets)

    def create_evaluator(self, outputs: Sequence[Tensor], *inputs: Tensor) -> BatchedFunction:
        return self.base.create_evaluator(outputs, self.log_jac_det, *inputs)

    def build_flat_graph(self) -> tuple[Tensor, Tensor]:
        assert self.approximation is not None
        z = pt.vector("point", shape=(self.size,))
        result = self.approximation.backward(z)
        [logp] = substitute_variables([pt.add(*self.base.term_sums.values())], result.value)
        return z, logp + result.log_jac_det


@dataclass(frozen=True)
class _Whitening:
    model: WorkingCoordinates | ConditionalModel
    solver: LaplaceSolver
    mode: Mode
    density: WhitenedDensity


class GraphTarget(Target):
    """Reports some Deterministics, and the unconstrained values so that they can be verified."""

    def __init__(
        self, density: LogDensity, geometry: Geometry, deterministics: list[Tensor]
    ) -> None:
        super().__init__(density.model, density, geometry)
        self._variables = density.model.free_RVs + deterministics

    def compute_variables(self, points: Array) -> dict[str, Array]:
        values = self.density.unravel_points(points)
        derived = [var for var in self._variables if var.name not in values]
        results = self.density.create_evaluator(derived)(*values.values())
        values |= {var.name: result for var, result in zip(derived, results)}
        return {var.name: values[var.name] for var in self._variables} | values


class SearchedTarget(GraphTarget):
    """A target whose modes over the unwhitened coordinates have already been searched for."""

    can_search_modes = has_usable_mode = True

    def __init__(
        self,
        density: LogDensity,
        geometry: Geometry,
        deterministics: list[Tensor],
        modes: list[Mode],
    ) -> None:
        super().__init__(density, geometry, deterministics)
        self.modes, self.marginal_mode, self.main_mode = modes, modes[0], modes[0]


class GraphAnalysis:
    """Creates the targets of a model, in the order in which samplers should try them.

    Raises `ApproximationError` if the model cannot be evaluated in batches or approximated.
    """

    def __init__(
        self,
        density: LogDensity,
        deterministics: Sequence[Tensor],
        extra_starts: Array,
        rng: np.random.Generator,
    ) -> None:
        self._density, self._deterministics = density, list(deterministics)
        self._extra_starts, self._rng = extra_starts, rng
        self._whitening: _Whitening | None = None
        model = density.model
        validate_precision(model)
        if not density.terms.has_static_shapes:
            raise ApproximationError("an Op of the log density has no batched form", "NUTS")
        graphs = [*density.term_sums.values(), *deterministics]
        nodes = (x.owner for x in ancestors(graphs, model.basic_RVs) if x not in model.basic_RVs)
        if any(node and isinstance(node.op, RNGConsumerOp) for node in nodes):
            raise ApproximationError("the log density or a Deterministic is random", "NUTS")
        self._coordinates = WorkingCoordinates(density, model.free_RVs)
        if self._coordinates.is_periodic.any():
            raise ApproximationError("a circular variable has a periodic density", "NUTS")

    @cached_property
    def _mixed_target(self) -> Target:
        geometry = Geometry(create_mixed_model=partial(describe_mixed_model, self._coordinates))
        return GraphTarget(self._density, geometry, self._deterministics)

    def iterate_targets(self, sampler: str = "auto") -> Iterator[Target]:
        """Yield targets, each created only when the samplers of the previous one have failed."""
        coordinates = self._coordinates
        basis = None if coordinates.hierarchies else find_basis_model(self._density, self._rng)
        if not basis and not len(coordinates.latent_indices):
            yield self._create_unwhitened_target()
            return
        is_large = coordinates.is_effect.sum() > MAX_INDEPENDENT_EFFECTS
        if sampler == "blockwise" or (sampler == "auto" and is_large):
            mixed = self._mixed_target.mixed_model
            if sampler == "blockwise" or (mixed and is_log_concave(mixed)):
                yield self._mixed_target
                return
        if coordinates.structure.has_many_scales:
            raise ApproximationError("a hierarchy has too many scales to be whitened", "NUTS")
        whitening = self._fit_whitening(basis, is_optional=sampler == "auto")
        spread = _estimate_weight_spread(whitening, self._rng)
        has_mixed_model = spread > _MAX_PREFERRED_SPREAD and self._mixed_target.mixed_model
        if sampler == "auto" and spread > _MAX_SPREAD and not has_mixed_model:
            raise ApproximationError("the posterior is far from its Laplace approximation", "NUTS")
        target = self._create_whitened_target(whitening)
        if sampler != "auto" or target.is_multimodal or not has_mixed_model:
            yield target
        if not target.is_multimodal:
            yield self._mixed_target

    def create_nuts_target(self) -> Target | None:
        """Create a whitened target for NUTS, if one was fitted and it removes a funnel."""
        if self._whitening is None or not self._coordinates.hierarchies:
            return None
        density, indices = self._whitening.density, self._whitening.model.hyperparameter_indices
        if density.approximation is None or find_non_gaussian_variables(density.approximation):
            return None
        geometry = Geometry(whitened=np.delete(np.arange(density.size), indices))
        return GraphTarget(density, geometry, self._deterministics)

    def _draw_starts(self, jittered_count: int, prior_count: int) -> Array:
        density, rng = self._density, self._rng
        jittered = draw_jittered_points(density.start, jittered_count, rng)
        return np.vstack(
            [self._extra_starts, jittered, draw_prior_points(density, prior_count, rng)]
        )

    def _find_feasible_start(self, logp: Callable[[Array], Array], start: Array) -> Array:
        if np.isfinite(logp(start[None])[0]):
            return start
        candidates = self._draw_starts(_EXTENDED_START_COUNT, _EXTENDED_START_COUNT)
        if np.isinf((values := logp(candidates)).max()):
            raise ApproximationError("the log density is not finite at any start", "model.debug()")
        return candidates[values.argmax()]

    def _create_unwhitened_target(self) -> Target:
        density = self._density
        start = self._find_feasible_start(density, density.start)
        main = find_mode(density, start, np.eye(density.size))
        return self._search_target(density, main, np.zeros(0, int), lambda points: points, start)

    def _is_large_and_bilinear(self) -> bool:
        """Such a model's joint mode is slow to find, and is far from its posterior's mass."""
        coordinates = self._coordinates
        vectors = {rv for rv, indices in coordinates.indices.items() if indices.size > 1}
        return len(coordinates.latent_indices) > _MAX_BILINEAR_SIZE and has_product_of_vectors(
            coordinates.model, vectors - coordinates.structure.scales
        )

    def _fit_whitening(self, conditional: ConditionalModel | None, is_optional: bool) -> _Whitening:
        coordinates, base = self._coordinates, self._density
        if conditional is None:
            latent_model = GraphLatentModel(coordinates)
            if isinstance(latent_model.estimator, LowRankEstimator):
                conditional = find_banded_model(base, self._rng)
                if is_optional and not conditional and self._is_large_and_bilinear():
                    raise ApproximationError("two vectors of parameters are multiplied", "NUTS")
        model = conditional or coordinates
        solver = ConditionalSolver(conditional) if conditional else LaplaceSolver(latent_model)
        start = self._find_feasible_start(model.evaluate_logp, model.start)
        [mode] = find_graph_modes(solver, model, [start])
        if conditional:
            density = WhitenedDensity(base, create_whitening(conditional, mode))
        else:
            approximation = create_approximation(latent_model, solver, mode)
            density = WhitenedDensity(base, approximation.transform_points, approximation)
            mode = replace(mode, covariance_factor=approximation.laplace.covariance_factor)
        self._whitening = _Whitening(model, solver, mode, density)
        return self._whitening

    def _create_whitened_target(self, whitening: _Whitening) -> Target:
        self._search_latent_modes(whitening)
        mode, density = whitening.mode, whitening.density
        indices = whitening.model.hyperparameter_indices

        def whiten_hyperparameters(points: Array) -> Array:
            z, differences = np.zeros_like(points), (points - mode.point)[:, indices]
            z[:, indices] = np.linalg.solve(mode.covariance_factor, differences.T).T
            return z

        main = find_mode(density, density.start, _create_axes(density.size, indices))
        whitened = np.delete(np.arange(density.size), indices)
        return self._search_target(density, main, whitened, whiten_hyperparameters, main.point)

    def _search_latent_modes(self, whitening: _Whitening) -> None:
        """Raise if dispersed starts lead to another mode, unless the latent density is concave."""
        model, main = whitening.model, whitening.mode
        starts = self._draw_starts(_JITTERED_START_COUNT, 2)
        if isinstance(model, WorkingCoordinates):
            effects = starts[:, model.is_effect]
            starts[:, model.is_effect] = draw_jittered_points(
                0 * effects[0], len(starts), self._rng
            )
        starts = move_into_support(model.evaluate_logp, starts, main.point)
        directions = np.vstack([starts, -main.point]) - main.point
        directions[:, model.hyperparameter_indices] = 0
        positions = np.array([-4, -1, -0.3, 0, 0.1, 0.25, 0.4, 0.5, 0.6, 0.8, 1, 2, 5, 20])
        lines = [model.evaluate_logp(main.point + np.outer(positions, x)) for x in directions]
        if is_concave(positions, np.array(lines)):
            return
        best, *others = find_graph_modes(whitening.solver, model, [main.point, *starts])
        if others:
            raise MultimodalityError(f"the posterior has at least {len(others) + 1} modes", "NUTS")
        if best.log_density > main.log_density + 1:
            raise ApproximationError("the search first converged to a minor mode", "initvals=")

    def _search_target(
        self,
        density: LogDensity,
        main: Mode,
        whitened: Array,
        convert_starts: Callable[[Array], Array],
        feasible: Array,
    ) -> Target:
        """Search along the axes of `main` until a round of starts finds no new mode."""
        if not (np.isfinite(main.log_density) and np.isfinite(main.covariance_factor).all()):
            raise ApproximationError("the search for a mode failed", "initvals=")
        size, modes = main.covariance_factor.shape[1], [main]
        profiles = _scan_axes(density, main)
        starts = [convert_starts(self._draw_starts(_JITTERED_START_COUNT, _PRIOR_START_COUNT))]
        for profile, step in zip(profiles, main.covariance_factor.T):
            starts.append(main.point + np.outer(profile.local_maxima, step))
        while size:
            points = move_into_support(density, np.vstack(starts), feasible)
            candidates = ascend_from_starts(density, points, modes)
            optimize = partial(_find_regular_mode, density, modes[0].covariance_factor)
            found = search_modes(
                density, candidates, optimize, modes, min_barrier=_MIN_BARRIER, max_optimizations=24
            )
            previous_count, modes = len(modes), select_modes(found, _MIN_LOG_MASS)
            if len(modes) > _MAX_LISTED_MODES:
                raise MultimodalityError(f"the posterior has at least {len(modes)} modes", "NUTS")
            if len(modes) <= previous_count:
                break
            starts = [convert_starts(self._draw_starts(*[_EXTENDED_START_COUNT] * 2))]
        has_long_tail = False
        if len(modes) == 1:
            profiles = profiles if modes[0] is main else _scan_axes(density, modes[0])
            factor = np.delete(modes[0].covariance_factor, whitened, axis=0)
            if is_singular(factor) or _find_heavy_axes(profiles, *_IMPROPER_TAIL).any():
                raise ApproximationError("the posterior appears to be improper", "proper priors")
            has_long_tail = any(_find_heavy_axes(profiles, *_LONG_TAIL))
            if (is_polynomial := _find_heavy_axes(profiles, *_POLYNOMIAL_TAIL)).any():
                density, modes[0] = _compress_tails(density, modes[0], whitened, is_polynomial)
        geometry = Geometry(
            whitened=whitened,
            is_analysed=True,
            is_gaussian=True,
            is_hierarchical=has_long_tail or bool(len(whitened)),
        )
        return SearchedTarget(density, geometry, self._deterministics, modes)


def _create_axes(size: int, indices: Array) -> Array:
    return np.equal.outer(np.arange(size), indices).astype(float)


def _estimate_weight_spread(whitening: _Whitening, rng: np.random.Generator) -> float:
    """Estimate the sd of the log importance weights of the latent variables, at the mode."""
    z = rng.normal(size=(64, whitening.density.size))
    z[:, whitening.model.hyperparameter_indices] = 0
    log_weights = np.maximum(whitening.density(z), -1e300) + (z**2).sum(axis=1) / 2
    return float(np.diff(np.quantile(log_weights, [0.16, 0.84]))[0] / 2)


def _find_regular_mode(density: LogDensity, axes: Array, start: Array) -> Mode | None:
    """Find a mode, or return None if the search ends in a singularity of the density.

    A mixture has one wherever a component's sd can shrink onto tied observations. No sampler can
    enter it, so the posterior is understood to exclude it.
    """
    mode = find_mode(density, start, axes, max_iterations=40)
    steps = np.vstack([axes.T, mode.covariance_factor.T])
    values = density(mode.point + np.vstack([steps, -steps])).reshape(2, 2, -1)
    ratios = np.linalg.norm(mode.covariance_factor, axis=1) / np.linalg.norm(axes, axis=1)
    # At a boundary the axes collapse too, but there a neighbouring point has no density.
    is_collapsed = np.nanmin(ratios) < 1e-4 and np.isfinite(values[:, 0]).all()
    drops = mode.log_density - values[:, 1]
    is_quadratic = ((drops > 0.05) & (drops < 5)).all()
    return None if is_collapsed and not is_quadratic else mode


def _scan_axes(density: LogDensity, mode: Mode) -> list[LineProfile]:
    return [scan_line(density, mode, Line(x)) for x in np.eye(mode.covariance_factor.shape[1])]


def _find_heavy_axes(profiles: list[LineProfile], distance: float, min_mass: float) -> Array:
    tails = [x.masses[np.abs(x.positions[1:] + x.positions[:-1]) > 2 * distance] for x in profiles]
    return np.array([masses.sum() > min_mass for masses in tails], bool)


def _compress_tails(
    density: LogDensity, mode: Mode, whitened: Array, is_compressed: Array
) -> tuple[WhitenedDensity, Mode]:
    """Write the flagged axes of `mode` as sinh(z), which makes a polynomial tail exponential."""
    indices = np.delete(np.arange(density.size), whitened)

    def transform_points(z: Array) -> list[Array]:
        points, positions = z.copy(), z[:, indices]
        compressed = positions[:, is_compressed]
        positions[:, is_compressed] = np.sinh(compressed)
        points[:, indices] = mode.point[indices] + positions @ mode.covariance_factor[indices].T
        values = density.unravel_points(points)
        log_jac_dets = values.pop(LOG_JAC_DET, 0) + np.log(np.cosh(compressed)).sum(axis=1)
        return [log_jac_dets, *values.values()]

    result = WhitenedDensity(getattr(density, "base", density), transform_points)
    axes = _create_axes(density.size, indices)
    return result, Mode(result.start, axes, mode.log_density)
