"""A PyMC model's log density in working coordinates: flat, unconstrained and non-centred."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.hierarchies import MAX_HYPERPARAMETERS, Hierarchy, find_structure
from pymc_reparam.graph.selection import find_data_inputs, find_periodic_variables
from pymc_reparam.graph.variables import Values, create_data_constant, substitute_variables
from pymc_reparam.linalg.arrays import replace_non_finite
from pymc_reparam.linalg.triangular import TriangularMatrix, sum_terms


class WorkingCoordinates:
    """Coordinates of `variables`; every other free variable is fixed at its initial value.

    The hyperparameters are the hierarchies' scales, or all of a small model that has no hierarchy.
    """

    def __init__(self, density: LogDensity, variables: Sequence[Tensor]) -> None:
        self.density, self.variables = density, list(variables)
        self.model = model = density.model
        initial_values = density.unravel_points(density.start).values()
        self.fixed = {var: x.astype(var.dtype) for var, x in zip(density.variables, initial_values)}
        starts = [self.fixed.pop(model.rvs_to_values[rv]) for rv in variables]
        ends = np.cumsum([x.size for x in starts])
        self.size = int(ends[-1])
        self.indices = {
            rv: np.arange(end - x.size, end).reshape(x.shape)
            for rv, x, end in zip(variables, starts, ends)
        }
        self.start = np.concatenate([x.ravel() for x in starts], dtype=float)

        self.structure = structure = find_structure(density, variables)
        self.hierarchies = {h.rv: self._freeze_hierarchy(h) for h in structure.hierarchies}
        self._noise = None if structure.noise is None else self._freeze_data(structure.noise)
        self.is_effect = self._create_mask(list(self.hierarchies))
        self.start[self.is_effect] = 0
        self.is_periodic = self._create_mask(find_periodic_variables(model, variables))
        is_small = not self.hierarchies and self.size <= MAX_HYPERPARAMETERS
        mask = self._create_mask(self.variables if is_small else list(structure.scales))
        self.hyperparameter_indices, self.latent_indices = map(np.flatnonzero, (mask, ~mask))
        self.part_count = 1 if self._noise is None else 2

    def _create_mask(self, variables: list[Tensor]) -> Array:
        mask = np.zeros(self.size, bool)
        for rv in variables:
            mask[self.indices[rv]] = True
        return mask

    def _freeze_data(self, graph: Tensor) -> Tensor:
        """`graph` in value variables, with its data constant: `pm.set_data` must not move a map."""
        [graph] = self.model.replace_rvs_by_values([graph])
        constants = {x: create_data_constant(x.get_value()) for x in find_data_inputs([graph])}
        return substitute_variables([graph], constants)[0]

    def _freeze_hierarchy(self, hierarchy: Hierarchy) -> Hierarchy:
        location = None if hierarchy.location is None else self._freeze_data(hierarchy.location)
        return replace(hierarchy, scale=self._freeze_data(hierarchy.scale), location=location)

    def _bind_hierarchy(self, rv: Tensor, values: Values) -> Hierarchy:
        hierarchy = self.hierarchies[rv]
        if hierarchy.location is None:
            return hierarchy
        scale, location = substitute_variables([hierarchy.scale, hierarchy.location], values)
        return replace(hierarchy, scale=scale, location=location)

    def compute_values(self, point: Tensor) -> tuple[Values, Tensor]:
        """The value variables of `variables` at a working point, and the log Jacobian."""
        values: Values = {}
        log_terms = [pt.constant(0.0)]
        for rv, indices in self.indices.items():
            value = slice_vector(point, indices)
            if rv in self.hierarchies:
                value, log_term = self._bind_hierarchy(rv, values).compute_value(value)
                log_terms.append(log_term)
            values[self.model.rvs_to_values[rv]] = value
        return values, sum_terms(log_terms)

    def compute_point(self, values: Values) -> Tensor:
        parts = []
        for rv in self.variables:
            value = values[self.model.rvs_to_values[rv]]
            if rv in self.hierarchies:
                value = self._bind_hierarchy(rv, values).compute_deviations(value)
            parts.append(value.ravel())
        return pt.concatenate(parts)

    def _substitute_hyperparameters(self, graph: Tensor, hyperparameters: Tensor) -> Tensor:
        values = {
            self.model.rvs_to_values[rv]: slice_vector(
                hyperparameters,
                np.asarray(np.searchsorted(self.hyperparameter_indices, self.indices[rv])),
            )
            for rv in self.structure.scales
        }
        return substitute_variables([graph], values)[0]

    def compute_noise(self, hyperparameters: Tensor) -> Tensor | None:
        if self._noise is None:
            return None
        return self._substitute_hyperparameters(self._noise, hyperparameters)

    def get_effect_indices(self, rv: Tensor) -> Array:
        """The working coordinates of a hierarchy, by effect and level."""
        return self.indices[rv].ravel()[self.hierarchies[rv].positions]

    def compute_covariance_factor(self, rv: Tensor, hyperparameters: Tensor) -> TriangularMatrix:
        scale = self._substitute_hyperparameters(self.hierarchies[rv].scale, hyperparameters)
        hierarchy = replace(self.hierarchies[rv], scale=scale)
        return hierarchy.compute_covariance_factor(self.indices[rv].shape)

    def compute_scale_entries(
        self, variables: Sequence[Tensor], hyperparameters: Tensor
    ) -> tuple[Array, Array, Tensor]:
        """Rows, columns and entries of the map from these hierarchies' deviations to effects."""
        rows, columns, entries = [np.zeros(0, int)], [np.zeros(0, int)], [pt.zeros(0)]
        for rv in variables:
            indices = self.get_effect_indices(rv)
            for i, row in enumerate(self.compute_covariance_factor(rv, hyperparameters)):
                for j, entry in row.items():
                    rows.append(indices[i])
                    columns.append(indices[j])
                    entries.append(entry * np.ones(indices.shape[1]))
        return np.concatenate(rows), np.concatenate(columns), pt.concatenate(entries)

    @cached_property
    def scale_evaluator(self) -> tuple[Array, Array, BatchedFunction]:
        """`compute_scale_entries` of all hierarchies, with a function that also gives the noise."""
        hyperparameters = pt.tensor(dtype="float64", shape=self.hyperparameter_indices.shape)
        rows, columns, entries = self.compute_scale_entries(list(self.hierarchies), hyperparameters)
        noise = pt.constant(1.0) if self._noise is None else self.compute_noise(hyperparameters)
        return rows, columns, BatchedFunction([hyperparameters], [entries, noise])

    def _compute_all_values(self, point: Tensor) -> tuple[Values, Tensor]:
        values, log_jac_det = self.compute_values(point)
        return values | {var: pt.constant(x) for var, x in self.fixed.items()}, log_jac_det

    @cached_property
    def _value_evaluator(self) -> BatchedFunction:
        point = pt.tensor(dtype="float64", shape=(self.size,))
        values, log_jac_det = self._compute_all_values(point)
        return BatchedFunction([point], [log_jac_det, *(values[x] for x in self.density.variables)])

    def evaluate_values(self, points: Array) -> dict[str, Array]:
        """Every value variable of the model, fixed ones included, at each working point."""
        return dict(zip(self.density.shapes, self._value_evaluator(points)[1:]))

    def compute_model_points(self, points: Array) -> Array:
        """Convert working points to flat points of `density`."""
        return np.hstack(
            [x.reshape(len(points), -1) for x in self.evaluate_values(points).values()]
        )

    def evaluate_logp(self, points: Array) -> Array:
        log_jac_dets, *values = self._value_evaluator(points)
        return replace_non_finite(self.density.batched(*values)[0] + log_jac_dets)

    @cached_property
    def _weighted_parts(self) -> tuple[list[Tensor], Tensor]:
        """The inputs (a point, and a weight for each part) and the weighted sum of the parts.

        The second part is the term that the noise scales. The first is every other term except the
        hierarchies' own priors, which count as standard normals.
        """
        logps, noise_term = self.density.term_sums, self.structure.noise_term
        others = [x for term, x in logps.items() if term not in {noise_term, *self.hierarchies}]
        parts = [sum_terms(others), logps.get(noise_term)][: self.part_count]
        point = pt.tensor(dtype="float64", shape=(self.size,))
        weights = pt.tensor(dtype="float64", shape=(self.part_count,))
        total = sum_terms([weights[i] * part for i, part in enumerate(parts)])
        [total] = substitute_variables([total], self._compute_all_values(point)[0])
        return [point, weights], total

    @cached_property
    def _surrogate_evaluator(self) -> BatchedFunction:
        inputs, total = self._weighted_parts
        return BatchedFunction(inputs, [total])

    @cached_property
    def _gradient_evaluator(self) -> BatchedFunction:
        inputs, total = self._weighted_parts
        return BatchedFunction(inputs, [pt.grad(total, inputs[0])])

    def evaluate_surrogate(self, points: Array) -> Array:
        """The log density with every hierarchy replaced by a Gaussian one."""
        [total] = self._surrogate_evaluator(points, np.ones((len(points), self.part_count)))
        return replace_non_finite(total - (points[:, self.is_effect] ** 2).sum(axis=1) / 2)

    def compute_gradient(self, points: Array) -> Array:
        """The gradient of each part at each point, with non-finite entries set to zero."""
        gradients = [
            self._gradient_evaluator(points, np.tile(weights, (len(points), 1)))[0]
            for weights in np.eye(self.part_count)
        ]
        return np.nan_to_num(gradients, posinf=0, neginf=0)


def slice_vector(vector: Tensor, indices: Array) -> Tensor:
    """The consecutive `indices` of `vector`, in their shape."""
    first = int(indices.flat[0]) if indices.size else 0
    if not indices.ndim:
        return vector[first]
    return vector[first : first + indices.size].reshape(indices.shape)
