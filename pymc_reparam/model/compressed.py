"""A copy of a built model whose outcome is evaluated on as few rows as possible."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph.traversal import ancestors

from pymc_reparam.data.aggregation import compress_rows, merge_identical_rows
from pymc_reparam.data.rows import FIXED_ROWS_NAME, Rows
from pymc_reparam.model.log_density import compute_row_logp, sum_weighted_rows
from pymc_reparam.model.reparam_model import ModelParts, ReparamModel, get_parts


def has_training_rows(parts: ModelParts) -> bool:
    arrays = (shared.get_value(borrow=True) for shared in parts.data.list_arrays())
    return all(a is b or np.array_equal(a, b) for a, b in zip(arrays, parts.training_arrays))


def get_current_rows(parts: ModelParts) -> Rows:
    """The standardized rows that the model's `pm.Data` hold now."""
    rows = parts.data.map_arrays(lambda shared: shared.get_value(borrow=True))
    if len({len(values) for values in rows.list_arrays()}) > 1:
        raise ValueError("the model's pm.Data differ in length; replace them with set_data.")
    if not (rows.outcome >= (-np.inf if parts.spec.family.is_continuous else 0)).all():
        raise ValueError("the table given to set_data had no outcome, so there is nothing to fit.")
    scales = 1 if parts.column_scales is None else parts.column_scales
    return replace(rows, design=rows.design / scales)


def create_compressed_model(model: ReparamModel) -> pm.Model:
    """Only the outcome's own term changes: a user's potential still reads every row."""
    parts = get_parts(model)
    spec = parts.spec
    rows = (
        spec.compressed_rows
        if has_training_rows(parts)
        else compress_rows(merge_identical_rows(get_current_rows(parts)), spec.family)
    )
    if parts.outcome in ancestors(model.additions + model.deterministics):
        return model
    # Shared, so that the number of rows is not part of the compiled graph.
    rows = rows.map_arrays(lambda values: pytensor.shared(values, FIXED_ROWS_NAME, borrow=True))
    with pm.Model(model=None) as compressed:
        for rv in model.free_RVs:
            compressed.register_rv(
                rv,
                rv.name,
                default_transform=model.rvs_to_transforms[rv],
                initval=model.rvs_to_initial_values[rv],
            )
        for rv in model.observed_RVs:
            if rv is not parts.outcome:
                compressed.register_rv(rv, rv.name, observed=model.rvs_to_values[rv])
        compressed.potentials.extend(model.potentials)
        eta = rows.compute_predictor(parts.parameters.coefficients, parts.effects)
        row_logp = compute_row_logp(spec.family, rows, eta, parts.values, parts.effects)
        pm.Potential(parts.outcome.name, sum_weighted_rows(row_logp, rows))
    return compressed
