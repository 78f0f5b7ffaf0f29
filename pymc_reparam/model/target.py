"""Describe a builder's model to the samplers, which never see its specification."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import graph_replace

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.data.aggregation import merge_identical_rows
from pymc_reparam.data.rows import Rows
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.tiling import tile_row_sum
from pymc_reparam.model.build import build_model_from_spec
from pymc_reparam.model.compressed import (
    create_compressed_model,
    get_current_rows,
    has_training_rows,
)
from pymc_reparam.model.fitted_data import check_current_data
from pymc_reparam.model.log_density import compute_row_logp, sum_weighted_rows
from pymc_reparam.model.mixed import describe_mixed_model
from pymc_reparam.model.mode_candidates import is_unimodal, propose_modes
from pymc_reparam.model.reparam_model import ModelParts, ReparamModel, get_parts
from pymc_reparam.model.spec import ModelSpec
from pymc_reparam.model.whitened import WhitenedCoordinates
from pymc_reparam.samplers.target import Geometry, LevelDensity, Target


def create_target(model: ReparamModel) -> Target:
    check_current_data(model)
    parts = get_parts(model)
    density = LogDensity(create_compressed_model(model), parts.start, not model.additions)
    if not model.additions and density.model is not model:
        tile_row_sum(density, density.model.potentials[-1])
    variables = [x.name for x in model.free_RVs + model.deterministics]
    checked = names.select_reported([name for name in variables if name in parts.builder_names])
    checked += [rv.name for rv in model.free_RVs if rv.name not in parts.builder_names]
    effects = [names.get_effects_name(grouping.name) for grouping in parts.spec.encoder.groupings]
    return Target(model, density, _describe_geometry(model, density), checked, effects)


def _describe_geometry(model: ReparamModel, density: LogDensity) -> Geometry:
    parts, has_additions = get_parts(model), bool(model.additions)
    spec, coordinates, is_training = parts.spec, parts.coordinates, has_training_rows(parts)
    whitened = dense = np.zeros(0, int)
    create_level_density = None
    if isinstance(coordinates, WhitenedCoordinates) and is_training:
        indices, layout = (
            np.arange(density.size)[density.slices[parts.free.name]],
            coordinates.layout,
        )
        whitened, dense = indices[coordinates.dense_slice.start :], indices[coordinates.dense_slice]
        if has_additions:
            # The whitening does not account for the terms that the user has added.
            whitened, dense = np.setdiff1d(whitened, dense), dense[:0]
        has_scalar_levels = bool(layout.nested) and layout.shapes[layout.nested[0]][0] == 1
        is_unchanged = set(model.named_vars) == parts.builder_names
        is_main = has_scalar_levels and spec.encoder.group_parameters[layout.nested[0]] is None
        is_integrable = is_main and not spec.family.has_outcome_units
        if is_unchanged and is_integrable:
            create_level_density = partial(_create_level_density, parts, coordinates, density)

    def get_rows() -> Rows:
        return spec.merged_rows if is_training else merge_identical_rows(get_current_rows(parts))

    def compute_coefficients(points: Array) -> Array:
        slices, family = spec.encoder.coefficient_slices, spec.family
        others = map(names.get_standardized_coefficients_name, family.predictor_links)
        outputs = [parts.parameters.coefficients, *(parts.values[name] for name in others)]
        outputs += [parts.parameters.theta[slices[name]] for name in family.vector_parameters]
        evaluate = density.create_evaluator(outputs)
        return np.hstack(evaluate(*density.unravel_points(points).values()))

    is_searchable = spec.family.is_heavy_tailed and is_training and not has_additions
    is_searchable &= not isinstance(coordinates, WhitenedCoordinates)
    propose = None
    if has_additions or not is_unimodal(spec):
        propose = partial(propose_modes, parts, get_rows(), density, has_additions)
    return Geometry(
        whitened=whitened,
        dense=dense,
        is_analysed=True,
        is_hierarchical=spec.is_hierarchical,
        is_gaussian=spec.family.is_quadratic,
        is_separated=spec.is_separated,
        requires_mode_search=spec.family.is_heavy_tailed or has_additions,
        has_multimodal_levels=spec.family.is_heavy_tailed and bool(spec.group_priors),
        propose_modes=propose,
        compute_coefficients=compute_coefficients,
        create_whitened_target=partial(_create_whitened_target, spec) if is_searchable else None,
        create_level_density=create_level_density,
        create_mixed_model=lambda: describe_mixed_model(model, get_rows()),
    )


def _create_whitened_target(spec: ModelSpec) -> Target:
    request = replace(spec.request, coordinates="whitened")
    return create_target(build_model_from_spec(replace(spec, request=request, notes=())))


def _create_level_density(
    parts: ModelParts, coordinates: WhitenedCoordinates, density: LogDensity
) -> LevelDensity:
    g, family = coordinates.layout.nested[0], parts.spec.family
    arrays = parts.spec.compressed_rows
    rows, [level_slice] = arrays.map_arrays(pt.constant), coordinates.level_slices[g]
    unit_step = np.zeros(len(coordinates.initial_point))
    unit_step[level_slice] = 1
    # The deviations are linear in their own whitened coordinates.
    [intercept], nodes = parts.parameters.deviations[g], pt.matrix("nodes")
    shifts = (graph_replace(intercept, {parts.free: parts.free + unit_step}) - intercept) * nodes
    eta = rows.compute_predictor(parts.parameters.coefficients, parts.effects)
    loading = parts.hyperparameters.covariance_factors[g][0][0] * rows.group_designs[g][:, 0]
    at_zero, at_nodes = (
        compute_row_logp(family, rows, predictor, parts.values, parts.effects)
        for predictor in (eta, eta + pt.take(shifts, rows.levels[g], axis=1) * loading)
    )
    other_terms = density.graph - sum_weighted_rows(at_zero, rows) + pt.sqr(intercept).sum() / 2
    at_nodes = at_nodes if rows.weights is None else at_nodes * rows.weights
    return LevelDensity(
        np.arange(density.size)[density.slices[parts.free.name]][level_slice],
        arrays.levels[g],
        density.create_evaluator([other_terms, at_nodes, intercept + shifts], nodes),
    )
