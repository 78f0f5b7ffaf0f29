"""Describe a PyMC graph as a `MixedModel`, if its effects enter through one linear predictor.

The predictor is an array on every path from the effects to the likelihood. Its designs are read off
by evaluating it at unit vectors, so the way it is written does not matter. The description is
accepted only if its density equals the model's at random points.
"""

from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.graph.traversal import ancestors
from scipy.linalg import solve_triangular

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.selection import find_parents, find_variable_inputs, iterate_predictors
from pymc_reparam.graph.summation import find_distinct_rows, iterate_row_data, select_rows
from pymc_reparam.graph.variables import substitute_variables
from pymc_reparam.laplace.mixed import (
    GroupStructure,
    LocationScaleLikelihood,
    MixedModel,
    MixedState,
)
from pymc_reparam.laplace.multistart import is_concave
from pymc_reparam.laplace.working import WorkingCoordinates, slice_vector

_UNBOUNDED_PRIORS = (pm.Normal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic, pm.Flat)
_MAX_DISTINCT_FRACTION = 0.75
_TEST_POINT_COUNT = 4


@dataclass(frozen=True)
class _Grouping:
    """The hierarchies that share one level index."""

    variables: list[Tensor]
    indices: Array
    """The working coordinates, by effect and level."""
    level_index: Array
    """-1 for a row that does not depend on these effects."""
    responses: Array
    """The change of each row's predictor per unit of each effect's standardized deviation."""


def describe_mixed_model(coordinates: WorkingCoordinates) -> MixedModel | None:
    """Return the description of the model of `coordinates`, or None if it is not a mixed model."""
    model, hierarchies = coordinates.model, coordinates.hierarchies
    if not hierarchies or not all(
        isinstance(rv.owner.op, pm.Normal | pm.MvNormal) for rv in hierarchies
    ):
        return None
    dependent = [rv for rv in model.observed_RVs if find_parents(model, rv) & hierarchies.keys()]
    if len(dependent) != 1 or not dependent[0].ndim:
        return None
    [outcome] = dependent
    for eta, bypassing in iterate_predictors(model, outcome, hierarchies):
        if description := _MixedFrontEnd(coordinates, outcome, eta, bypassing).describe_model():
            return description
    return None


class _MixedFrontEnd:
    def __init__(
        self, coordinates: WorkingCoordinates, outcome: Tensor, eta: Tensor, bypassing: set[Tensor]
    ) -> None:
        self._coordinates, self._outcome, self._eta = coordinates, outcome, eta
        model, hierarchies = coordinates.model, coordinates.hierarchies
        excluded = bypassing | coordinates.structure.scales | hierarchies.keys()
        excluded |= find_variable_inputs(model, model.potentials)
        for rv in model.basic_RVs:
            if rv is not outcome and rv not in hierarchies:
                excluded |= find_parents(model, rv)
        self._coefficients = [
            rv
            for rv in model.free_RVs
            if rv not in excluded
            and isinstance(rv.owner.op, _UNBOUNDED_PRIORS)
            and model.rvs_to_transforms[rv] is None
        ]
        self._others = [x for x in model.free_RVs if x not in {*self._coefficients, *hierarchies}]
        self._coefficient_indices, self._other_indices = (
            np.concatenate([np.zeros(0, int), *(coordinates.indices[rv].ravel() for rv in group)])
            for group in (self._coefficients, self._others)
        )
        self._hyperparameters, self._prior_coefficients = (
            pt.tensor(dtype="float64", shape=indices.shape)
            for indices in (self._other_indices, self._coefficient_indices)
        )
        self._eta_function = coordinates.density.create_evaluator([eta.ravel()])

    def _evaluate_eta(self, points: Array) -> Array:
        return self._eta_function(*self._coordinates.evaluate_values(points).values())[0]

    def _substitute_vectors(self, graphs: list[Tensor]) -> list[Tensor]:
        """Express graphs in value variables in the two symbolic vectors of the description."""
        coordinates, values = self._coordinates, {}
        for variables, indices, vector in (
            (self._others, self._other_indices, self._hyperparameters),
            (self._coefficients, self._coefficient_indices, self._prior_coefficients),
        ):
            for rv in variables:
                positions = np.asarray(np.searchsorted(indices, coordinates.indices[rv]))
                values[coordinates.model.rvs_to_values[rv]] = slice_vector(vector, positions)
        return substitute_variables(graphs, values)

    def _find_groupings(self, origin: Array, offset: Array) -> list[_Grouping]:
        groupings: list[_Grouping] = []
        for rv in self._coordinates.hierarchies:
            indices = self._coordinates.get_effect_indices(rv)
            points = np.tile(origin, (2, len(indices), 1))
            for effect, levels in enumerate(indices):
                points[:, effect, levels] = np.ones(len(levels)), 1 + np.arange(len(levels))
            changes = self._evaluate_eta(points.reshape(-1, len(origin))) - offset
            responses, scaled = np.split(changes, 2)
            largest = np.abs(responses).argmax(axis=0), np.arange(len(offset))
            ratios = np.nan_to_num(scaled[largest] / responses[largest]).clip(0, indices.shape[1])
            found = _Grouping([rv], indices, ratios.round().astype(int) - 1, responses)
            for position, other in enumerate(groupings):
                levels = np.array([found.level_index, other.level_index])
                is_consistent = (levels[0] == levels[1]) | (levels.min(axis=0) < 0)
                if other.indices.shape[1] == indices.shape[1] and is_consistent.all():
                    groupings[position] = _Grouping(
                        [*other.variables, rv],
                        np.vstack([other.indices, indices]),
                        levels.max(axis=0),
                        np.vstack([other.responses, responses]),
                    )
                    break
            else:
                groupings.append(found)
        return groupings

    def _build_covariance_factor(self, grouping: _Grouping) -> Tensor:
        coordinates, size = self._coordinates, len(grouping.indices)
        scales = self._hyperparameters[
            np.searchsorted(self._other_indices, coordinates.hyperparameter_indices)
        ]
        entries, first = [[pt.constant(np.float64(0))] * size for _ in range(size)], 0
        for rv in grouping.variables:
            block = coordinates.compute_covariance_factor(rv, scales)
            for i, row in enumerate(block):
                for j, entry in row.items():
                    entries[first + i][first + j] = entry[0] if entry.ndim else entry
            first += len(block)
        return pt.stack([entry for row in entries for entry in row]).reshape((size, size))

    def describe_model(self) -> MixedModel | None:
        coordinates, indices = self._coordinates, self._coefficient_indices
        terms, start = coordinates.density.terms, coordinates.start
        origin = start.copy()
        origin[indices] = 0
        points = np.tile(origin, (len(indices) + 1, 1))
        points[1 + np.arange(len(indices)), indices] = 1
        offset, *columns = self._evaluate_eta(points)
        simplifier = terms.simplifier
        shape, eta_shape = (
            simplifier.get_shape(simplifier.simplify_graph(x)) for x in (self._outcome, self._eta)
        )
        if not len(indices) or shape != eta_shape:
            return None
        design = (np.array(columns) - offset).T
        # The second difference along a coefficient rejects most nonlinear candidates cheaply.
        points[1:] += points[1:] - origin
        if not np.allclose(self._evaluate_eta(points[1:]).T - offset[:, None], 2 * design):
            return None

        groupings = self._find_groupings(origin, offset)
        factors = [self._build_covariance_factor(grouping) for grouping in groupings]
        factor_function = BatchedFunction([self._hyperparameters], factors)
        initial_factors = factor_function.evaluate_point(start[self._other_indices])
        structures = tuple(
            GroupStructure(
                np.maximum(grouping.level_index, 0),
                grouping.indices.shape[1],
                solve_triangular(value.T, grouping.responses, check_finite=False).T,
                factor,
            )
            for grouping, factor, value in zip(groupings, factors, initial_factors)
        )
        # An orthogonal design; the identity rows keep collinear columns invertible.
        norms = np.linalg.norm(design, axis=0)
        stacked = np.vstack([design, 1e-2 * np.diag(np.where(norms > 0, norms, 1))])
        prior_matrix = np.linalg.inv(np.linalg.qr(stacked, mode="r") / np.sqrt(len(design)))

        predictor = pt.tensor(dtype="float64", shape=offset.shape)
        terms.simplifier.add_input(predictor, offset)
        row_logp = terms.build_conditional_logp(self._outcome, self._eta, predictor.reshape(shape))
        if terms.simplifier.get_shape(row_logp) != shape:
            return None
        row_logp = terms.simplifier.simplify_graph(row_logp.ravel())
        excluded = {self._outcome, *self._coefficients, *coordinates.hierarchies}
        other_logp = pt.add(0.0, *(x for term, x in terms.sums.items() if term not in excluded))
        coefficient_logp = pt.concatenate(
            [terms.elementwise[x].ravel() for x in self._coefficients]
        )

        def compute_points(state: MixedState) -> Array:
            points = np.empty((len(state.coefficients), coordinates.size))
            points[:, self._other_indices] = state.hyperparameters
            points[:, indices] = state.coefficients @ prior_matrix.T
            for grouping, factor, effects in zip(
                groupings, factor_function(state.hyperparameters), state.effects
            ):
                points[:, grouping.indices] = np.linalg.inv(factor) @ effects
            return coordinates.compute_model_points(points)

        description = MixedModel(
            design=design @ prior_matrix,
            offset=offset,
            weights=np.ones(len(offset)),
            groupings=structures,
            hyperparameters=self._hyperparameters,
            hyperparameter_logp=other_logp,
            initial_hyperparameters=start[self._other_indices],
            prior_matrix=prior_matrix,
            prior_shift=np.zeros(len(indices)),
            prior_coefficients=self._prior_coefficients,
            coefficient_logp=coefficient_logp,
            initial_coefficients=np.linalg.solve(prior_matrix, start[indices]),
            predictor=predictor,
            row_logp=row_logp,
            location_scale=self._describe_noise(),
            compute_points=compute_points,
        )
        description = self._bind_graphs(self._merge_identical_rows(description))
        return description if self._matches_density(description, groupings) else None

    def _describe_noise(self) -> LocationScaleLikelihood | None:
        simplifier, node = self._coordinates.density.terms.simplifier, self._outcome.owner
        if not isinstance(node.op, pm.Normal | pm.StudentT):
            return None
        *shape, mean, scale = map(simplifier.simplify_graph, node.op.dist_params(node))
        outcome, row_scales = simplifier.simplify_graph(self._outcome), None
        if isinstance(scale, Constant) and scale.data.size > 1:
            scale, row_scales = pt.constant(np.ones(1)), scale.data.astype(float)
        elif simplifier.get_size(scale) > 1:
            return None
        if mean is not simplifier.simplify_graph(self._eta) or any(
            simplifier.get_size(x) > 1 for x in shape
        ):
            return None
        scale, *shape = (x.squeeze().astype("float64") for x in (scale, *shape))
        if row_scales is not None:
            row_scales = np.broadcast_to(row_scales, outcome.data.shape).ravel()
        return LocationScaleLikelihood(
            outcome.data.ravel(), scale, shape[0] if shape else None, row_scales
        )

    def _merge_identical_rows(self, mixed: MixedModel) -> MixedModel:
        simplifier, noise = self._coordinates.density.terms.simplifier, mixed.location_scale
        columns = [x.level_index for x in mixed.groupings]
        columns += [
            *np.hstack([mixed.design, *(x.design for x in mixed.groupings)]).T,
            mixed.offset,
        ]
        columns += iterate_row_data(simplifier, mixed.row_logp, mixed.predictor)
        rows, codes = find_distinct_rows(columns, np.arange(len(mixed.offset)))
        if len(rows) > _MAX_DISTINCT_FRACTION * len(codes):
            return mixed
        predictor = pt.tensor(dtype="float64", shape=rows.shape)
        [row_logp] = substitute_variables(
            [select_rows(simplifier, mixed.row_logp, rows)],
            {select_rows(simplifier, mixed.predictor, rows): predictor},
        )
        if mixed.predictor in ancestors([row_logp]):
            return mixed
        if noise is not None:
            row_scales = None if noise.row_scales is None else noise.row_scales[rows]
            noise = replace(noise, outcome=noise.outcome[rows], row_scales=row_scales)
        return replace(
            mixed,
            design=mixed.design[rows],
            offset=mixed.offset[rows],
            weights=np.bincount(codes).astype(float),
            groupings=tuple(
                replace(x, level_index=x.level_index[rows], design=x.design[rows])
                for x in mixed.groupings
            ),
            predictor=predictor,
            row_logp=row_logp,
            location_scale=noise,
        )

    def _bind_graphs(self, mixed: MixedModel) -> MixedModel:
        def bind_fields[T](instance: T, *names: str) -> T:
            graphs = {x: getattr(instance, x) for x in names if getattr(instance, x) is not None}
            bound = self._substitute_vectors(list(graphs.values()))
            return replace(instance, **dict(zip(graphs, bound)))  # type: ignore[type-var]

        if (noise := mixed.location_scale) is not None:
            mixed = replace(mixed, location_scale=bind_fields(noise, "scale", "degrees_of_freedom"))
        return bind_fields(mixed, "hyperparameter_logp", "coefficient_logp", "row_logp")

    def _matches_density(self, mixed: MixedModel, groupings: list[_Grouping]) -> bool:
        coordinates, rng = self._coordinates, np.random.default_rng(0)
        inputs = [mixed.hyperparameters, mixed.prior_coefficients, mixed.predictor]
        graphs = [mixed.row_logp, mixed.coefficient_logp, mixed.hyperparameter_logp]
        if not set(ancestors(graphs)).isdisjoint(coordinates.density.variables):
            return False
        points = coordinates.start + 0.1 * rng.normal(size=(_TEST_POINT_COUNT, coordinates.size))
        coefficients = mixed.initial_coefficients + 0.1 * rng.normal(
            size=(len(points), len(mixed.prior_matrix))
        )
        points[:, self._coefficient_indices] = coefficients @ mixed.prior_matrix.T
        hyperparameters = points[:, self._other_indices]
        eta = mixed.offset + coefficients @ mixed.design.T
        factors = [x.covariance_factor for x in mixed.groupings]
        values = BatchedFunction([mixed.hyperparameters], factors)(hyperparameters)
        for structure, grouping, factor in zip(mixed.groupings, groupings, values):
            effects = factor @ points[:, grouping.indices]
            eta += (structure.design.T * effects[..., structure.level_index]).sum(axis=1)
        row_logp, coefficient_logp, logp = BatchedFunction(inputs, graphs)(
            hyperparameters, points[:, self._coefficient_indices], eta
        )
        if not _is_row_wise(mixed, hyperparameters[0], eta[0], rng):
            return False
        logp = logp + row_logp @ mixed.weights + coefficient_logp.sum(axis=1)
        logp -= (points[:, coordinates.is_effect] ** 2).sum(axis=1) / 2
        return bool(np.ptp(logp - coordinates.evaluate_logp(points)) < 1e-6 + 1e-11 * abs(logp[0]))


def _is_row_wise(
    mixed: MixedModel, hyperparameters: Array, eta: Array, rng: np.random.Generator
) -> bool:
    """Return whether each row's density is unaffected by the predictor of every other row."""
    # Any two rows differ in some bit of their index, so one mask moves either without the other.
    bits = np.arange(len(eta)) >> np.arange(len(eta).bit_length())[:, None] & 1
    is_moved = np.vstack([np.zeros(len(eta)), bits, 1 - bits]) == 1
    function = BatchedFunction([mixed.hyperparameters, mixed.predictor], [mixed.row_logp])
    predictors = eta + is_moved * rng.uniform(0.01, 0.1, len(eta))
    [values] = function(np.tile(hyperparameters, (len(predictors), 1)), predictors)
    return bool((is_moved | np.isclose(values, values[0], rtol=1e-12, atol=1e-12)).all())


def is_log_concave(mixed: MixedModel) -> bool:
    """Return whether each row's and each coefficient's log density is concave, on a grid."""
    grid = np.sinh(np.linspace(-9, 9, 19))
    hyperparameters = np.tile(mixed.initial_hyperparameters, (len(grid), 1))
    centre = mixed.offset + mixed.design @ mixed.initial_coefficients
    function = BatchedFunction([mixed.hyperparameters, mixed.predictor], [mixed.row_logp])
    [rows] = function(hyperparameters, centre + grid[:, None])
    function = BatchedFunction(
        [mixed.hyperparameters, mixed.prior_coefficients], [mixed.coefficient_logp]
    )
    [priors] = function(hyperparameters, np.outer(grid, np.ones(len(mixed.prior_matrix))))
    return is_concave(grid, rows.T) and is_concave(grid, priors.T)
