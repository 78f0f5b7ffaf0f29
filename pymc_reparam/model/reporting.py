"""The named results of a model, in the user's units, connected so that `pm.do` can set them.

The sampler's coordinates determine the standardized coefficients and effects, from which each
result is computed. A result that was only a leaf of the graph would ignore `pm.do`. So the outcome
reads the standardized value plus the image of (named result - computed result). That difference
is exactly zero unless the result was replaced, and the standardized value keeps its precision.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_reparam import names
from pymc_reparam._typing import Tensor
from pymc_reparam.formula.design import Design
from pymc_reparam.graph.variables import create_data_constant
from pymc_reparam.linalg.arrays import invert_matrix
from pymc_reparam.linalg.triangular import TriangularMatrix
from pymc_reparam.model.log_density import get_effect_dims, get_free_sd_name, get_pair_dims
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.priors.hyperparameters import GroupPrior
from pymc_reparam.priors.prior import get_nested_name


@dataclass(frozen=True)
class LikelihoodInputs:
    """The parameters that the distribution of a row depends on."""

    coefficients: Tensor
    """Those of the main predictor's standardized design."""
    values: dict[str, Tensor]
    """The hyperparameters, and the rest of `Family.value_names`."""
    effects: list[list[Tensor]]


def create_coords(spec: ModelSpec) -> dict[str, Any]:
    """Create the labels of every dimension of the results."""
    family, encoder = spec.family, spec.encoder
    coords: dict[str, Any] = {names.TERM: spec.design.names[encoder.reported_terms]}
    if family.category_predictors:
        coords[names.CATEGORY] = list(family.category_predictors.values())
    for name, design in encoder.parameter_designs.items():
        coords[names.get_term_dim(name)] = design.fixed_effects.names
    for vector in family.vector_parameters.values():
        coords |= vector.coords
    if spec.arm_contrasts is not None:
        coords[names.ARM] = list(encoder.factors.arms)[1:]
    for grouping in encoder.groupings:
        effects = grouping.design.names
        coords[encoder.get_level_dim(grouping)] = grouping.levels
        coords |= dict.fromkeys(get_effect_dims(grouping), effects)
        if grouping.pairs:
            pairs = [f"{effects[i]}, {effects[j]}" for i, j in grouping.pairs]
            coords |= dict.fromkeys(get_pair_dims(grouping), pairs)
    return coords


def get_outcome_name(spec: ModelSpec, taken: set[str]) -> str:
    """Name the observed variable so that it differs from the variables and dimensions `taken`."""
    name = names.sanitize_name(spec.encoder.response.outcome.text)
    reserved = ("chain", "draw", "sample", names.CHECKSUM)
    return f"{name}_observed" if name in {*taken, *reserved} else name


def split_coefficient_vector(spec: ModelSpec, vector: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Split the vector, and move the intercept into the parameter that absorbs it, if any."""
    coefficients, values = spec.split_coefficients(vector)
    if (name := spec.family.intercept_parameter) is not None:
        intercept = create_data_constant(spec.design.to_original[0]) @ coefficients
        coefficients = coefficients - np.eye(len(spec.design.names))[0] * intercept
        values[name] = values[name] - intercept
    return coefficients, values


def add_results(
    model: pm.Model,
    spec: ModelSpec,
    vector: Tensor,
    values: dict[str, Tensor],
    covariance_factors: list[TriangularMatrix],
    effects: list[list[Tensor]],
) -> LikelihoodInputs:
    """Add the named results to `model`, and return the likelihood's inputs as their descendants.

    `vector` is the whole coefficient vector, and `values` are the hyperparameters.
    """
    named = {
        name: value if name in model.named_vars else pm.Deterministic(name, value)
        for name, value in values.items()
    }
    for block in spec.coefficients.blocks:
        location = get_nested_name(block.name, (block.prior.location_and_scale or ("",))[0])
        if named.get(location) is not values.get(location):
            indicator = np.isin(np.arange(len(spec.coefficients.to_theta.shift)), block.indices)
            direction = np.linalg.solve(spec.coefficients.to_theta.matrix, indicator)
            vector += create_data_constant(direction) * (named[location] - values[location])
        if block.is_smooth and (sd := values[block.name]) is not named[block.name]:
            indicator = np.isin(np.arange(len(spec.coefficients.to_theta.shift)), block.indices)
            change = _compute_relative_change(sd, named[block.name])
            vector += vector * create_data_constant(indicator.astype(float)) * change
    coefficients, latent_values = split_coefficient_vector(spec, vector)
    coefficients, latent_values = _add_coefficients(spec, coefficients, latent_values)
    # Results list the coefficients before the hyperparameters, which had to be created first.
    model.deterministics.sort(key=lambda variable: variable.name in values)
    named_effects = [
        _add_group_results(spec, *arguments)
        for arguments in zip(spec.group_priors, covariance_factors, effects)
    ]
    return LikelihoodInputs(coefficients, named | latent_values, named_effects)


def _compute_relative_change(computed_sds: Tensor, named_sds: Tensor) -> Tensor:
    return (named_sds - computed_sds) / pt.maximum(computed_sds, np.finfo(float).tiny ** 0.5)


def _add_named_coefficients(
    name: str, dims: tuple[str, ...], design: Design, coefficients: Tensor, terms: slice
) -> Tensor:
    computed = create_data_constant(design.to_original[terms]) @ coefficients
    difference = pm.Deterministic(name, computed, dims=dims) - computed
    from_original = invert_matrix(design.to_original)[:, terms]
    return coefficients + create_data_constant(from_original) @ difference


def _add_coefficients(
    spec: ModelSpec, coefficients: Tensor, values: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    family, encoder, values = spec.family, spec.encoder, dict(values)
    keys = [names.get_standardized_coefficients_name(n) for n in family.category_predictors if n]
    category_dims = (names.CATEGORY,) * bool(family.category_predictors)
    if category_dims:
        coefficients = pt.stack([coefficients, *(values[key] for key in keys)], axis=1)
    coefficients = _add_named_coefficients(
        names.BETA, (names.TERM, *category_dims), spec.design, coefficients, encoder.reported_terms
    )
    if spec.arm_contrasts is not None:
        contrasts = create_data_constant(spec.arm_contrasts) @ coefficients
        pm.Deterministic(encoder.contrast_name, contrasts, dims=(names.ARM, *category_dims))
    if category_dims:
        values |= {key: coefficients[:, k] for k, key in enumerate(keys, 1)}
        coefficients = coefficients[:, 0]
    for name, design in encoder.parameter_designs.items():
        key, dims = names.get_standardized_coefficients_name(name), (names.get_term_dim(name),)
        values[key] = _add_named_coefficients(
            names.get_coefficients_name(name), dims, design, values[key], slice(design.fixed_count)
        )
    for name, vector in family.vector_parameters.items():
        values[name] = pm.Deterministic(name, values[name], dims=tuple(vector.coords))
    return coefficients, values


def stack_triangular_matrix(matrix: TriangularMatrix) -> Tensor:
    """Convert a sparse lower triangle of scalars to a dense tensor."""
    return pt.stack([pt.stack([row.get(j, 0.0) for j in range(len(matrix))]) for row in matrix])


def _add_group_results(
    spec: ModelSpec, prior: GroupPrior, factor: TriangularMatrix, columns: list[Tensor]
) -> list[Tensor]:
    grouping, dims = prior.grouping, get_effect_dims(prior.grouping)
    if grouping.is_scalar:
        sds, computed = factor[0][0], columns[0]
    else:
        to_original = create_data_constant(grouping.design.to_original)
        original_factor = to_original @ stack_triangular_matrix(factor)
        sds = pt.sqrt(pt.sqr(original_factor).sum(axis=1))
        computed = (to_original @ pt.stack(columns)).T
    effects, sd_name = computed, names.get_sd_name(grouping.name)
    named_sds = sds
    if get_free_sd_name(prior) != sd_name:
        named_sds = pm.Deterministic(sd_name, sds, dims=dims or None)
    if grouping.pairs:
        first, second = np.transpose(grouping.pairs)
        unit_rows = original_factor / sds[:, None]
        correlations = (unit_rows[first] * unit_rows[second]).sum(axis=1)
        named = pm.Deterministic(
            names.get_corr_name(grouping.name), correlations, dims=get_pair_dims(grouping)
        )
        effects += sds * _compute_correlation_change(prior, effects / sds, correlations, named)
    if named_sds is not sds:
        effects += effects * _compute_relative_change(sds, named_sds)
    level_dims = (spec.encoder.get_level_dim(grouping), *dims)
    effects = pm.Deterministic(names.get_effects_name(grouping.name), effects, dims=level_dims)
    if grouping.is_scalar:
        return [effects]
    change = (
        create_data_constant(np.linalg.inv(grouping.design.to_original)) @ (effects - computed).T
    )
    return [column + change[k] for k, column in enumerate(columns)]


def _compute_correlation_change(
    prior: GroupPrior, effects: Tensor, computed: Tensor, named: Tensor
) -> Tensor:
    """Compute what turns unit-variance `effects` with one correlation into those with another."""
    old, new = (_factorize_correlations(prior, values) for values in (computed, named))
    normals: list[Tensor] = []
    for i, row in enumerate(old):
        normals.append((effects[:, i] - sum(row[j] * normals[j] for j in range(i))) / row[i])
    changes = [
        sum((new[i][j] - old[i][j]) * normals[j] for j in range(i + 1)) for i in range(len(old))
    ]
    return pt.stack(changes, axis=1)


def _factorize_correlations(prior: GroupPrior, correlations: Tensor) -> TriangularMatrix:
    """Compute the Cholesky factor in scalar operations, with a floor on each pivot."""
    entries = {pair: correlations[k] for k, pair in enumerate(prior.grouping.pairs)}
    factor: TriangularMatrix = []
    for i in range(prior.grouping.size):
        row: dict[int, Tensor] = {}
        for j in range(i):
            residual = entries.get((j, i), 0.0) - sum(row[k] * factor[j][k] for k in range(j))
            row[j] = pt.clip(residual / factor[j][j], -1.0, 1.0)
        variance = pt.as_tensor(1.0 - sum(entry**2 for entry in row.values()), dtype="float64")
        factor.append(row | {i: pt.sqrt(pt.maximum(variance, 1e-16))})
    return factor
