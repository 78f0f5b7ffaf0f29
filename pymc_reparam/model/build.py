"""Build the PyMC model of a specification, in the chosen coordinates."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_reparam import names
from pymc_reparam._typing import Array, Tensor
from pymc_reparam.data.rows import Rows
from pymc_reparam.errors import ModelWarning, create_unknown_name_error
from pymc_reparam.graph.overhead import reduce_overhead
from pymc_reparam.graph.variables import create_data_constant, create_defined_rv
from pymc_reparam.linalg.triangular import TriangularMatrix, multiply_lower
from pymc_reparam.model.coordinates import Coordinates, HyperparameterValues, Parameters
from pymc_reparam.model.fingerprint import compute_checksum
from pymc_reparam.model.glm import GlmLatentModel, is_small_glm
from pymc_reparam.model.latent import fit_whitening
from pymc_reparam.model.linear import LinearCoordinates
from pymc_reparam.model.log_density import (
    compute_group_effects,
    compute_latent_logp,
    create_hyperparameters,
    draw_parameters,
    get_effect_dims,
    get_family_arguments,
)
from pymc_reparam.model.reparam_model import ModelParts, ReparamModel, SmallGlm
from pymc_reparam.model.reporting import (
    LikelihoodInputs,
    add_results,
    create_coords,
    get_outcome_name,
    split_coefficient_vector,
    stack_triangular_matrix,
)
from pymc_reparam.model.request import Request
from pymc_reparam.model.spec import ModelSpec, create_spec
from pymc_reparam.priors.hyperparameters import GroupPrior


@reduce_overhead()
def build_model(request: Request, data: Any) -> ReparamModel:
    """Build the model of `request` on the table `data`, and warn of what rests on the prior."""
    if request.coordinates not in names.COORDINATES:
        raise create_unknown_name_error("coordinates", request.coordinates, names.COORDINATES)
    spec = create_spec(request, data)
    for note in spec.notes:
        warnings.warn(note, ModelWarning, stacklevel=4)
    return build_model_from_spec(spec)


@reduce_overhead()
def build_model_from_spec(spec: ModelSpec) -> ReparamModel:
    """Fit the coordinates of `spec` and assemble its model."""
    if is_small_glm(spec):
        glm = SmallGlm(spec, *fit_whitening(spec, GlmLatentModel(spec)))
        return ReparamModel.defer_assembly(
            glm, partial(assemble_model, spec, glm.coordinates, glm.modes)
        )
    if spec.request.coordinates == "whitened":
        return assemble_model(spec, *fit_whitening(spec))
    return assemble_model(spec, LinearCoordinates(spec, spec.request.coordinates), {})


@reduce_overhead()
def assemble_model(
    spec: ModelSpec, coordinates: Coordinates, modes: dict[str, Array]
) -> ReparamModel:
    """Add the variables of `spec` to a new model; `modes` are starting values by name."""
    with ReparamModel(coords=create_coords(spec), model=None) as model:
        model.add_coord(names.ROW, length=len(spec.rows))
        hyperparameters = create_hyperparameters(
            spec,
            coordinates.means,
            lambda name, dist, dims: model.register_rv(dist, name, dims=dims or None),
        )
        free, parameters = _add_free_variable(model, spec, coordinates, hyperparameters)
        if coordinates.includes_groups:
            effects = compute_group_effects(parameters, hyperparameters)
        else:
            effects = [
                _add_effects(spec, prior, factor)
                for prior, factor in zip(spec.group_priors, hyperparameters.covariance_factors)
            ]
        vector, values = parameters.coefficients, hyperparameters.values | parameters.means
        inputs = add_results(
            model, spec, vector, values, hyperparameters.covariance_factors, effects
        )
        is_centred = spec.request.coordinates in ("raw", "centered")
        column_scales = spec.design.scales if is_centred else None
        data = _add_data(model, spec, column_scales)
        outcome = _add_outcome(model, spec, data, column_scales, inputs)
        pm.Data(names.CHECKSUM, compute_checksum(spec))
    coefficients, latent_values = split_coefficient_vector(spec, vector)
    starts = modes | {free.name: coordinates.initial_point}
    model.encoder = spec.encoder
    model.parts = ModelParts(
        spec=spec,
        coordinates=coordinates,
        hyperparameters=hyperparameters,
        free=free,
        parameters=replace(parameters, coefficients=coefficients),
        coefficient_vector=vector,
        values=hyperparameters.values | latent_values,
        effects=effects,
        data=data,
        column_scales=column_scales,
        training_arrays=[shared.get_value(borrow=True) for shared in data.list_arrays()],
        outcome=outcome,
        start={model.rvs_to_values[model[name]].name: x for name, x in starts.items()},
        builder_names=frozenset(model.named_vars),
    )
    return model


def _add_free_variable(
    model: pm.Model,
    spec: ModelSpec,
    coordinates: Coordinates,
    hyperparameters: HyperparameterValues,
) -> tuple[Tensor, Parameters]:
    """Add z, whose density and draws are the prior's, mapped through the transform."""
    system, z = spec.request.coordinates, pt.vector(shape=coordinates.initial_point.shape)
    transform = coordinates.create_transform(hyperparameters)
    result = transform.backward(z)
    rv = create_defined_rv(
        "MappedPrior",
        parents=list(model.free_RVs),
        draw=pt.specify_shape(
            transform.forward(draw_parameters(spec, coordinates, hyperparameters)), z.type.shape
        ),
        value=z,
        logp=compute_latent_logp(spec, coordinates.means, result.value, hyperparameters)
        + result.log_jac_det,
        start=create_data_constant(coordinates.initial_point),
    )
    if system in ("qr", "whitened"):
        dim = names.AXIS
        model.add_coord(dim, range(len(coordinates.initial_point)))
    elif spec.has_single_predictor and not (spec.family.category_predictors or spec.design.smooths):
        dim = names.TERM
    else:
        dim = names.AXIS
        model.add_coord(dim, spec.coefficient_labels)
    model.register_rv(rv, names.get_free_name(names.BETA, system), dims=(dim,))
    return rv, result.value.substitute_variable(z, rv)


def _add_effects(spec: ModelSpec, prior: GroupPrior, factor: TriangularMatrix) -> list[Tensor]:
    """Add a grouping's effects as free variables, which are non-centred unless raw."""
    grouping, is_raw = prior.grouping, spec.request.coordinates == "raw"
    name = names.get_free_name(
        names.get_effects_name(grouping.name), "raw" if is_raw else "standardized"
    )
    dims = (spec.encoder.get_level_dim(grouping), *get_effect_dims(grouping))
    shape = (len(grouping.levels), grouping.size)[: len(dims)]
    if not is_raw:
        free = pm.Normal(name, shape=shape, dims=dims)
    elif grouping.is_scalar:
        free = pm.Normal(name, 0, factor[0][0], shape=shape, dims=dims)
    else:
        free = pm.MvNormal(
            name,
            np.zeros(grouping.size),
            chol=stack_triangular_matrix(factor),
            shape=shape,
            dims=dims,
        )
    columns = [free] if grouping.is_scalar else [free[:, k] for k in range(grouping.size)]
    return columns if is_raw else multiply_lower(factor, columns)


def scale_rows(rows: Rows, column_scales: Array | None) -> Rows:
    """Convert standardized rows to the scale of the model's `pm.Data`."""
    return rows if column_scales is None else replace(rows, design=rows.design * column_scales)


def _add_data(model: pm.Model, spec: ModelSpec, column_scales: Array | None) -> Rows:
    """Add a `pm.Data` for each array of the rows."""
    rows, groupings = scale_rows(spec.rows, column_scales), spec.encoder.groupings

    def add_array(name: str, values: Array | None, *column_dims: str) -> Tensor:
        if values is None:
            return None
        if values.ndim == 2 and not column_dims:
            # PyMC cannot copy a model in which only some dimensions of a variable have names.
            column_dims = (f"{name}_column",)
            model.add_coord(column_dims[0], range(values.shape[1]))
        # pm.Data would copy the values twice, which is half the cost of a tall factorial.
        data = pm.Data(name, values[:2], dims=(names.ROW, *column_dims))
        data.set_value(values.astype(data.dtype, copy=False), borrow=True)
        return data

    design_name = names.DESIGNS["standardized" if column_scales is None else "centered"]
    term_dims = [names.TERM] * (spec.family.intercept_parameter is None and not spec.design.smooths)
    return Rows(
        design=add_array(design_name, rows.design, *term_dims),
        **{field: add_array(name, getattr(rows, field)) for field, name in names.DATA.items()},
        levels=tuple(add_array(f"{g.name}_index", x) for g, x in zip(groupings, rows.levels)),
        group_designs=tuple(
            add_array(f"Z_{g.name}_standardized", x, *get_effect_dims(g))
            for g, x in zip(groupings, rows.group_designs)
        ),
        parameter_designs={
            name: add_array(
                f"X_{name}_standardized",
                x,
                *[names.get_term_dim(name)] * (not spec.encoder.get_design(name).smooths),
            )
            for name, x in rows.parameter_designs.items()
        },
        auxiliary={name: add_array(f"{name}_data", x) for name, x in rows.auxiliary.items()},
        group_parameters=rows.group_parameters,
    )


def _add_outcome(
    model: pm.Model,
    spec: ModelSpec,
    data: Rows,
    column_scales: Array | None,
    inputs: LikelihoodInputs,
) -> Tensor:
    """Add the observed variable, with one log density for each row of the user's table."""
    family, coefficients, values = spec.family, inputs.coefficients, dict(inputs.values)
    if column_scales is not None:
        divisors = create_data_constant(column_scales)
        coefficients = coefficients / divisors
        for parameter in filter(None, family.category_predictors):
            key = names.get_standardized_coefficients_name(parameter)
            values[key] = values[key] / divisors
    eta = data.compute_predictor(coefficients, inputs.effects)
    arguments = get_family_arguments(family, data, values, inputs.effects)
    rv = family.build_distribution(eta, arguments)
    if not family.has_native_density or data.weights is not None:
        value = rv.type()
        logp = family.compute_logp(value, eta, arguments)
        logp = pt.switch(family.compute_support_mask(value, arguments), logp, -np.inf)
        if data.weights is not None:
            logp = pt.switch(pt.eq(data.weights, 0), 0.0, logp) * data.weights
        rv = create_defined_rv(
            family.name.title().replace("_", ""),
            parents=[eta, *arguments.values(), *[data.weights] * (data.weights is not None)],
            draw=rv,
            value=value,
            logp=logp,
            start=pt.zeros_like(eta, dtype=rv.dtype),
        )
    name = get_outcome_name(spec, {*model.named_vars, *model.coords})
    return model.register_rv(rv, name, observed=data.outcome, dims=(names.ROW,))
