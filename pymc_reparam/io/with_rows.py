"""A fit with its rows: the table, the learned terms and the resolved priors."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table
from pymc_reparam.errors import format_values
from pymc_reparam.formula.design_qr import DesignQR
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.io.expressions import validate_expressions
from pymc_reparam.io.netcdf import Groups
from pymc_reparam.model.build import build_model_from_spec
from pymc_reparam.model.coordinates import Parameters
from pymc_reparam.model.fitted_data import find_current_data
from pymc_reparam.model.reparam_model import ReparamModel, get_parts
from pymc_reparam.model.spec import create_spec
from pymc_reparam.posterior.draws import Draws, was_given_data
from pymc_reparam.posterior.set_data import set_data_arrays, set_table

_RECOMPUTED_TYPES = (Rows, DesignQR)
"""Fields of a `ModelSpec` that follow from its table and encoder, and depend on no default."""


def extract_content(model: ReparamModel, draws_by_group: dict[str, Draws]) -> dict[str, Any]:
    """Return the plain data from which `restore_model` builds the same model."""
    parts = get_parts(model)
    if additions := [term.name for term in model.additions]:
        raise ValueError(
            f"a file cannot hold your additions {format_values(additions)}, and the posterior "
            f"depends on them. Save with rows=False, or save the draws alone with idata.to_netcdf."
        )
    control = {name: levels[0] for name, levels in model.encoder.factors.levels.items()}
    spec = replace(parts.spec, request=replace(parts.spec.request, control=control))
    values = {field.name: getattr(spec, field.name) for field in fields(spec)}
    stored = {name: x for name, x in values.items() if not isinstance(x, _RECOMPUTED_TYPES)}
    validate_expressions(stored, spec.table.columns)
    current = find_current_data(model)
    # The arrays follow from the last table, unless they were set without one.
    has_own_arrays = was_given_data(parts) and current not in model.data_history
    return {
        "spec": stored,
        "replaced_tables": list_replaced_tables(model, draws_by_group),
        "replaced_arrays": list(current.arrays.values()) if has_own_arrays else [],
        "standardized_draws": {
            group: _compute_standardized_draws(draws)
            for group, draws in draws_by_group.items()
            if not draws.omits_effects
        },
    }


def list_replaced_tables(model: ReparamModel, draws_by_group: dict[str, Draws]) -> list[Table]:
    """List the tables given to `set_data` that the draws were fitted to, then the current one."""
    used = [find_current_data(model), *(draws.find_data() for draws in draws_by_group.values())]
    tables = {id(data.table): data.table for data in used if data and data.table is not None}
    return [
        table for table in reversed(tables.values()) if table is not get_parts(model).spec.table
    ]


def restore_model(content: dict[str, Any], groups: Groups) -> ReparamModel:
    """Build the model, and convert the draws in `groups` if its whitening has changed."""
    stored = content["spec"]
    validate_expressions(content, stored["table"].columns)
    spec = create_spec(stored["request"], stored["table"], stored["encoder"])
    model = build_model_from_spec(replace(spec, **stored))
    for table in content["replaced_tables"]:
        set_table(model, table)
    if content["replaced_arrays"]:
        set_data_arrays(model, content["replaced_arrays"])
    for group, standardized in content["standardized_draws"].items():
        draws = Draws(model, groups[group])
        if not _matches_standardized_draws(draws, standardized):
            groups[group] = _recompute_free_variable(draws, standardized)
    return model


def _compute_standardized_draws(draws: Draws) -> list[Array]:
    """Return the coefficient vector and the group effects, which no coordinates affect."""
    return [
        *draws.evaluate_outputs([get_parts(draws.model).coefficient_vector]),
        *draws.compute_effects(),
    ]


def _matches_standardized_draws(draws: Draws, standardized: list[Array]) -> bool:
    free = get_parts(draws.model).free
    if draws.dataset[free.name].shape[2:] != free.type.shape:
        return False
    return all(
        np.allclose(actual, expected, 1e-13, 1e-12 * np.median(np.abs(expected), axis=0))
        for actual, expected in zip(_compute_standardized_draws(draws), standardized)
    )


def _recompute_free_variable(draws: Draws, standardized: list[Array]) -> xr.Dataset:
    """Return the draws with the free variable that maps to `standardized` in this model.

    The whitening comes from a numerical optimization, whose result varies with machine and version.
    """
    model, parts = draws.model, get_parts(draws.model)
    coordinates, to_theta = parts.coordinates, parts.spec.coefficients.to_theta
    coefficients, *effects = standardized
    theta, means = pt.vector(), {mean.name: pt.scalar() for mean in coordinates.means}
    inputs = {theta: coefficients @ to_theta.matrix.T + to_theta.shift}
    inputs |= {symbol: draws.get_flat_values(name) for name, symbol in means.items()}
    deviations = {}
    factors = draws.compute_covariance_factors() if coordinates.includes_groups else []
    for index, (factor, values) in enumerate(zip(factors, effects)):
        deviations[index] = [pt.vector() for _ in range(factor.shape[1])]
        inputs |= dict(zip(deviations[index], np.linalg.solve(factor, values).swapaxes(0, 1)))
    inputs |= {rv: draws.get_flat_values(rv.name) for rv in model.free_RVs if rv is not parts.free}
    transform = coordinates.create_transform(parts.hyperparameters)
    free = transform.forward(Parameters(theta, means, deviations))
    [free_values] = BatchedFunction(list(inputs), [free])(*inputs.values())
    [dim] = model.named_vars_to_dims[parts.free.name]
    free_draws = draws.to_dataarray(free_values, {dim: list(model.coords[dim])})
    other_draws = draws.dataset.drop_dims(names.AXIS, errors="ignore")
    return other_draws.assign({parts.free.name: free_draws})
