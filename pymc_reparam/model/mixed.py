"""Describe a builder's model as a `MixedModel`, and map its states back to the model's variables.

The description's coefficients are the unbounded ones of the main predictor. Its hyperparameters
are [the model's hyperparameters, the bounded coefficients, the rest of the coefficient vector].
"""

from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.families.continuous import LocationScale
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.laplace.mixed import (
    GroupStructure,
    LocationScaleLikelihood,
    MixedModel,
    MixedState,
)
from pymc_reparam.linalg.triangular import solve_lower, sum_terms
from pymc_reparam.model.coordinates import Parameters, constrain_value
from pymc_reparam.model.log_density import (
    compute_latent_logp,
    compute_row_logp,
    create_hyperparameters,
)
from pymc_reparam.model.reparam_model import ReparamModel, get_parts
from pymc_reparam.model.reporting import stack_triangular_matrix
from pymc_reparam.model.whitened import WhitenedCoordinates


def describe_mixed_model(model: ReparamModel, rows: Rows) -> MixedModel | None:
    """Describe `model` on the distinct `rows`; return None if it is not a mixed model."""
    parts = get_parts(model)
    spec, main_size = parts.spec, len(parts.spec.design.names)
    if (
        not spec.group_priors
        or not isinstance(parts.coordinates, WhitenedCoordinates)
        or model.additions
        or any(rows.group_parameters)
        or spec.coefficients.get_prior_mask("is_bounded")[main_size:].any()
    ):
        return None
    return _MixedFrontEnd(model, parts.coordinates).create_description(rows)


class _MixedFrontEnd:
    def __init__(self, model: ReparamModel, coordinates: WhitenedCoordinates) -> None:
        self._model, self._parts, self._coordinates = model, get_parts(model), coordinates
        self._spec = self._parts.spec
        self._input, self._coefficients = pt.vector("hyperparameters"), pt.vector("coefficients")
        self._starts: list[Array] = []
        self._variables: dict[str, Tensor] = {}
        self._log_terms: dict[str, Tensor] = {}
        self._hyperparameters = create_hyperparameters(self._spec, (), self._add_variable)
        self._split_coefficients()

    def _add_slice(self, start: Array) -> Tensor:
        first = sum(map(len, self._starts))
        self._starts.append(np.ravel(start))
        return self._input[slice(first, first + np.size(start)) if np.ndim(start) else first]

    def _add_variable(self, name: str, dist: Tensor, dims: tuple[str, ...]) -> Tensor:
        starts = {mean.name: mean.prior.support_point for mean in self._coordinates.means}
        if name not in starts:
            starts[name] = self._parts.start[self._model.rvs_to_values[self._model[name]].name]
        value, log_jac_det = constrain_value(dist, self._add_slice(starts[name]))
        self._variables[name] = value
        self._log_terms[name] = pm.logp(dist, value).sum() + log_jac_det
        return value

    def _split_coefficients(self) -> None:
        """Write the coefficient vector as `_basis @ coefficients + _remainder(hyperparameters)`.

        The prior of `coefficients` does not depend on the remainder.
        """
        spec, bounded = self._spec, self._coordinates.layout.bounded
        matrix, shift = spec.coefficients.to_theta.matrix, spec.coefficients.to_theta.shift
        main_size, size = len(spec.design.names), len(shift)
        self._indices = indices = np.setdiff1d(np.arange(main_size), bounded.indices)
        self._prior_matrix = matrix[np.ix_(indices, indices)]
        self._basis = np.eye(size)[:, indices]
        self._remainder, self._extra_theta = pt.constant(np.zeros(size)), list[Tensor]()
        self._extra_indices = np.append(bounded.indices, np.arange(main_size, size))
        self._bounded_log_jac_det = 0.0
        if bounded:
            free = self._add_slice(self._coordinates.approximation.mean)
            theta, self._bounded_log_jac_det = bounded.constrain_coefficients(
                free, self._hyperparameters.values
            )
            inverse = np.linalg.inv(matrix)
            self._prior_matrix = np.linalg.inv(inverse[np.ix_(indices, indices)])
            self._basis = inverse[:, indices] @ self._prior_matrix
            self._remainder += inverse[:, bounded.indices] @ (theta - shift[bounded.indices])
            self._extra_theta.append(theta)
        self._main_remainder = self._remainder[:main_size]
        if size > main_size:
            others = self._add_slice(spec.baseline[main_size:])
            self._remainder = pt.concatenate([self._main_remainder, others])
            self._extra_theta.append(matrix[main_size:, main_size:] @ others + shift[main_size:])

    def _assemble_theta(self, own: Tensor, extra: list[Tensor]) -> Tensor:
        if not len(self._extra_indices):
            return own
        order = np.argsort(np.append(self._indices, self._extra_indices))
        return pt.concatenate([own, *extra])[order]

    def create_description(self, rows: Rows) -> MixedModel:
        spec, prior, indices = self._spec, self._spec.coefficients, self._indices
        values, main_size = self._hyperparameters.values, len(spec.design.names)
        theta, predictor = pt.vector("theta"), pt.vector("predictor")
        log_terms = [*self._log_terms.values(), self._bounded_log_jac_det]
        # Each part's prior is evaluated with constants in place of the other part.
        own_theta = self._assemble_theta(theta, [prior.support_point[self._extra_indices]])
        coefficient_logp = prior.compute_logp(own_theta, values)
        if self._extra_theta:
            coefficient_logp = coefficient_logp[indices]
            extra_theta = self._assemble_theta(prior.support_point[indices], self._extra_theta)
            log_terms.append(prior.compute_logp(extra_theta, values)[self._extra_indices].sum())
        design, eta, noise = rows.design, predictor, self._describe_noise(rows)
        if self._coordinates.layout.bounded:
            design, noise = rows.design @ self._basis[:main_size], None
            eta += create_data_constant(rows.design) @ self._main_remainder
        row_values = values | spec.split_coefficients(self._remainder)[1]
        constants = rows.map_arrays(create_data_constant)
        groupings = zip(rows.levels, rows.group_designs, spec.encoder.groupings)
        return MixedModel(
            design=design,
            offset=np.array(rows.get_or_default("offset"), float),
            weights=np.array(rows.get_or_default("weights"), float),
            groupings=tuple(
                GroupStructure(index, len(grouping.levels), z, stack_triangular_matrix(factor))
                for (index, z, grouping), factor in zip(
                    groupings, self._hyperparameters.covariance_factors
                )
            ),
            hyperparameters=self._input,
            hyperparameter_logp=sum_terms(log_terms),
            initial_hyperparameters=np.concatenate(self._starts, dtype=float),
            prior_matrix=self._prior_matrix,
            prior_shift=prior.to_theta.shift[indices],
            prior_coefficients=theta,
            coefficient_logp=coefficient_logp,
            initial_coefficients=np.linalg.solve(
                self._prior_matrix, prior.to_theta.matrix[indices] @ spec.baseline
            ),
            predictor=predictor,
            row_logp=compute_row_logp(spec.family, constants, eta, row_values),
            location_scale=noise,
            compute_variables=self._compute_variables,
        )

    def _describe_noise(self, rows: Rows) -> LocationScaleLikelihood | None:
        family, values = self._spec.family, self._hyperparameters.values
        if not (
            isinstance(family, LocationScale)
            and family.has_outcome_units
            and self._spec.has_single_predictor
            and set(family.roles) <= {"weights", "offset", "standard_error"}
        ):
            return None
        return LocationScaleLikelihood(
            rows.outcome,
            values.get("sigma", pt.constant(np.float64(1))),
            values["nu"] if family.is_heavy_tailed else None,
            rows.auxiliary.get("standard_error"),
        )

    @cached_property
    def _replacements(self) -> dict[Tensor, Tensor]:
        """The model's tensors that need no group effects, in terms of the description's."""
        parts, model = self._parts, self._model
        replacements = {
            model[name]: value
            for name, value in self._variables.items()
            if name not in parts.parameters.means
        }
        replacements |= {x: self._variables[name] for name, x in parts.parameters.means.items()}
        vector = self._basis @ self._coefficients + self._remainder
        return replacements | {parts.coefficient_vector: vector}

    @cached_property
    def _population_function(self) -> tuple[list[str], BatchedFunction]:
        variables = [
            variable
            for variable in self._model.free_RVs + self._model.deterministics
            if self._parts.free not in ancestors([variable], self._replacements)
        ]
        function = BatchedFunction([self._input, self._coefficients], variables, self._replacements)
        return [variable.name for variable in variables], function

    @cached_property
    def _joint_function(self) -> tuple[list[str], BatchedFunction]:
        """Its last output is the log prior density of the model's free variables."""
        spec, parts, hyperparameters = self._spec, self._parts, self._hyperparameters
        inputs = [pt.matrix("effects") for _ in spec.group_priors]
        effects = [[x[k] for k in range(len(old))] for x, old in zip(inputs, parts.effects)]
        shift = spec.coefficients.to_theta.shift[self._indices]
        parameters = Parameters(
            self._assemble_theta(
                self._prior_matrix @ self._coefficients + shift, self._extra_theta
            ),
            {name: self._variables[name] for name in parts.parameters.means},
            dict(enumerate(map(solve_lower, hyperparameters.covariance_factors, effects))),
        )
        transform = self._coordinates.create_transform(hyperparameters)
        z = transform.forward(parameters)
        log_terms = [x for name, x in self._log_terms.items() if name not in parameters.means]
        log_terms += [
            compute_latent_logp(spec, self._coordinates.means, parameters, hyperparameters),
            transform.backward(z).log_jac_det,
        ]
        replacements = self._replacements | {parts.free: z}
        for old, new in zip(parts.effects, effects):
            replacements |= dict(zip(old, new))
        variables = self._model.free_RVs + self._model.deterministics
        function = BatchedFunction(
            [self._input, self._coefficients, *inputs],
            [*variables, sum_terms(log_terms)],
            replacements,
        )
        return [variable.name for variable in variables], function

    def _compute_variables(self, state: MixedState) -> tuple[dict[str, Array], Array]:
        names, function = self._joint_function if state.effects else self._population_function
        values = function(state.hyperparameters, state.coefficients, *state.effects)
        log_prior = values[-1] if state.effects else np.full(len(state.coefficients), np.nan)
        return dict(zip(names, values)), log_prior
