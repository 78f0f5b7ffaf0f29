"""Encode a raw table and assign it to a model's `pm.Data`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.data.table import Table, get_column_names, read_table
from pymc_reparam.errors import ModelWarning, format_values
from pymc_reparam.model.build import scale_rows
from pymc_reparam.model.fitted_data import FittedData, get_current_arrays, record_data
from pymc_reparam.model.reparam_model import ReparamModel, get_parts

_PREDICTION_ROLES = ("trials", "exposure", "offset", "standard_error", "strata")


def set_data(model: ReparamModel, table: Any) -> None:
    """Replace the model's rows, for PyMC's own predictive calls or for another fit.

    The table is encoded with the training centres and scales, and the priors are unchanged.
    Earlier draws still refer to the rows that they were fitted to. After an error the model is
    unchanged.

    Parameters
    ----------
    model
        From a builder.
    table
        In the user's units. Without the outcome and the weights, the model predicts but cannot
        be fitted. New groups are refused: :func:`predict` takes those.

    Returns
    -------
    None
        The model is changed in place.

    Warns
    -----
    ModelWarning
        If the table has an outcome, and an empty cell, collinearity or separation.

    Examples
    --------
    >>> model = pr.regression("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]})
    >>> pr.set_data(model, {"x": [3, 3]})
    >>> model["X_standardized"].get_value().tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    spec, present = get_parts(model).spec, get_column_names(table)
    encoder, response = model.encoder, model.encoder.response
    outcome_columns = response.outcome.list_columns(spec.table.columns)
    if not all(name in present for name in outcome_columns):
        outcome_columns, response = [], response.select_roles(*_PREDICTION_ROLES)
    columns = outcome_columns + encoder.list_columns() + response.columns
    data = set_table(model, read_table(table, columns, non_finite=response.bound_columns))
    if data.has_outcome:
        for note in data.list_new_notes():
            warnings.warn(f"In a fit to the new table: {note}", ModelWarning, stacklevel=2)


def set_table(model: ReparamModel, table: Table) -> FittedData:
    """Encode `table` into the model's `pm.Data`, and record it in the model's history."""
    parts, encoder, response = get_parts(model), model.encoder, model.encoder.response
    outcome_columns = response.outcome.list_columns(parts.spec.table.columns)
    has_outcome = all(name in table.columns for name in outcome_columns)
    if not has_outcome:
        response = response.select_roles(*_PREDICTION_ROLES)
    rows, new_levels = encoder.encode_rows(table, response)
    for grouping, new in zip(encoder.groupings, new_levels):
        if new:
            raise ValueError(
                f"grouping {grouping.name!r} has levels that the model has not seen: "
                f"{format_values(new)}. The model has no effects for them; predict draws new ones."
            )
    # An absent outcome is a value of zero density. PyMC casts counts, so theirs cannot be NaN.
    absent = np.full(len(rows), np.nan if response.family.is_continuous else -1.0)
    rows = response.attach_outcome(table, rows) if has_outcome else replace(rows, outcome=absent)
    rows = replace(
        rows,
        auxiliary={name: np.zeros(len(rows)) for name in parts.data.auxiliary} | {**rows.auxiliary},
        weights=None if parts.data.weights is None else rows.get_or_default("weights"),
    )
    set_data_arrays(model, scale_rows(rows, parts.column_scales).list_arrays())
    data = FittedData(parts.spec, table, rows, get_current_arrays(model), has_outcome)
    record_data(model, data)
    return data


def set_data_arrays(model: ReparamModel, arrays: Sequence[Array]) -> None:
    # Not through pm.set_data, which refuses the NaN that marks an absent outcome.
    model.set_dim(names.ROW, len(arrays[0]))
    for shared, values in zip(get_parts(model).data.list_arrays(), arrays, strict=True):
        shared.set_value(np.array(values, shared.dtype), borrow=True)
