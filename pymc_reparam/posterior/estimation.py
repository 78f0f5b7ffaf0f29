"""Compute the draws of contrasts, and find those that depend on the prior alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.model.identification import depends_on_directions
from pymc_reparam.posterior.comparisons import Comparisons
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.evaluation import ParameterValues, create_row_function
from pymc_reparam.posterior.reference import find_modifiers, get_strata
from pymc_reparam.posterior.rowless import RowlessModel, check_knots
from pymc_reparam.posterior.scales import Scale
from pymc_reparam.posterior.standardization import (
    WeightedRows,
    compute_predictor_means,
    compute_weighted_means,
    create_reference_rows,
    iterate_sample_rows,
)

PRIOR_SENSITIVITY_THRESHOLD = 0.5
"""A contrast rests on the prior if unidentified coefficients can move it by this many sds."""

_PERTURBATION_SIZE = 5.0
"""The smallest such move of a coefficient, on the link scale or in sds of the outcome."""


@dataclass(frozen=True)
class CellMeans:
    """Each cell's mean of a quantity. The axes are draw, cell and component, such as category."""

    values: Array
    perturbed: Array | None = None
    """The same at the posterior mean, then after a step forward and back in each direction."""
    design: Array | None = None
    """Each cell's mean design row, if the quantity is the linear predictor."""


def compute_cell_means(
    draws: Draws, comparisons: Comparisons, scale: Scale, check_prior: bool = True
) -> CellMeans:
    """Average the quantity of `scale` in each cell, also at perturbed values if `check_prior`."""
    compared_strata = get_strata(draws.model.encoder).keys() & comparisons.cells[0].arm_values
    if compared_strata and scale.is_conditional:
        raise ValueError(
            f"each level of strata={compared_strata.pop()!r} has its own baseline hazard, so they "
            f"have no {scale.name}. Use scale='survival_difference' or 'rmst_difference'."
        )
    if scale.name == "time_ratio" and not has_constant_ratio(draws, comparisons):
        raise ValueError(
            "the compared arms differ in formulas['shape'], so their time_ratio is not the same "
            "at every quantile. Use scale='survival_difference' or 'rmst_difference'."
        )
    batches: Iterable[WeightedRows]
    if scale.uses_rows:
        batches = iterate_sample_rows(draws, comparisons.cells)
    else:
        check_reference_means(draws, comparisons, scale)
        reference = create_reference_rows(draws, comparisons.cells, not scale.is_predictor)
        if scale.is_predictor:
            return _compute_predictor_differences(draws, reference.rows)
        check_knots(draws.model)
        batches = [reference]
    values = ParameterValues.from_draws(draws, include_groups=scale.uses_rows)
    create_function = partial(create_row_function, values, quantity=scale.quantity)

    def compute_means(batch: WeightedRows, values: ParameterValues) -> Array:
        if values.family.has_outcome_units or (scale.is_predictor and not scale.categories):
            return compute_predictor_means(batch, values)
        return compute_weighted_means(batch, values, create_function, scale.cost)

    perturbations = _perturb_parameters(draws, values) if check_prior else None
    means, perturbed = np.zeros(()), np.zeros(())
    for batch in batches:
        means = means + compute_means(batch, values)
        if perturbations is not None:
            perturbed = perturbed + compute_means(batch, perturbations)
    return CellMeans(means, None if perturbations is None else perturbed)


def has_constant_ratio(draws: Draws, comparisons: Comparisons) -> bool:
    """Whether the arms of a survival model share their stratum and their Weibull shape."""
    encoder = draws.model.encoder
    columns = set(get_strata(encoder))
    if (design := encoder.parameter_designs.get("shape")) is not None:
        columns.update(design.encoding.columns)
    return columns.isdisjoint(comparisons.cells[0].arm_values)


def check_reference_means(draws: Draws, comparisons: Comparisons, scale: Scale) -> None:
    """Raise if a conditional contrast depends on the means of a table that is unknown."""
    if draws.data is None or draws.data.table is not None:
        return
    cell = comparisons.cells[0]
    numbers = draws.reference.means.keys() - draws.reference.levels.keys() - cell.settings.keys()
    if not scale.is_predictor or numbers & find_modifiers(draws.model.encoder, cell.arm_values):
        draws.data.get_table()


def _compute_predictor_differences(draws: Draws, rows: Rows) -> CellMeans:
    """Subtract the first cell before multiplying, so that a large intercept loses no precision."""
    coefficients = [draws.compute_coefficients()]
    if others := [*filter(None, draws.model.encoder.response.family.category_predictors)]:
        values = draws.compute_family_values()
        coefficients += [values[names.get_standardized_coefficients_name(x)] for x in others]
    design, offset = rows.design, rows.get_or_default("offset")
    predictors = [x @ (design - design[0]).T + (offset - offset[0]) for x in coefficients]
    return CellMeans(np.stack(predictors, axis=-1), design=design)


def compute_contrasts(means: Array, comparisons: Comparisons, scale: Scale) -> Array:
    """Compute the contrasts by draw, contrast and component. Ratios are on the log scale."""
    return comparisons.compare_cells(scale.transform(means), scale.compare)


def find_prior_dependence(
    draws: Draws, means: CellMeans, contrasts: Array, comparisons: Comparisons, scale: Scale
) -> Array:
    """Flag the contrasts that an empty cell, collinearity or separation leaves unidentified."""
    if means.design is not None:
        [differences] = comparisons.compare_cells(means.design[None])
        differences[np.abs(differences) < 1e-12 * np.abs(means.design).max(axis=0)] = 0
        flags = depends_on_directions(differences, _get_unidentified_directions(draws))
        return np.broadcast_to(flags[:, None], contrasts.shape[1:])
    if means.perturbed is None:
        return np.zeros(contrasts.shape[1:], bool)
    perturbed = compute_contrasts(means.perturbed, comparisons, scale)
    changes = np.abs(perturbed[1:] - perturbed[0]).reshape(2, -1, *perturbed.shape[1:])
    total_change = np.linalg.norm(changes.max(axis=0), axis=0)
    # The sd of a long-tailed contrast would hide the change, so estimate it from the quartiles.
    spread = np.diff(np.quantile(contrasts, [0.25, 0.75], axis=0), axis=0)[0] / 1.349
    return ~(total_change <= PRIOR_SENSITIVITY_THRESHOLD * spread + 1e-10)


def _get_unidentified_directions(draws: Draws) -> Array:
    if isinstance(draws.model, RowlessModel):
        return draws.model.unidentified_directions
    return draws.get_data().identification[0]


def _perturb_parameters(draws: Draws, values: ParameterValues) -> ParameterValues | None:
    """Move the posterior mean in each direction in which the likelihood does not decrease."""
    directions = _get_unidentified_directions(draws).T
    if not len(directions):
        return None
    if isinstance(draws.model, RowlessModel):
        column_ranges = np.clip(1 / draws.model.encoder.design.scales, 2, 100)
        unit, is_two_sided = 1.0, np.ones(len(directions))
    else:
        data = draws.get_data()
        column_ranges = np.maximum(np.ptp(data.rows.design, axis=0), 1)
        # A null direction changes no fitted row. Under separation, the data bound one side.
        change = np.linalg.norm(data.rows.design[data.rows.counts > 0] @ directions.T, axis=0)
        is_two_sided = change < 1e-6 * np.sqrt(len(data.rows)) * np.abs(directions).max(axis=1)
        unit = data.spec.outcome_scale.unit
    coordinates = values.coefficients @ directions.T / np.square(directions).sum(axis=1)
    minimum = _PERTURBATION_SIZE * unit / np.abs(directions * column_ranges).max(axis=1)
    sds = coordinates.std(axis=0)
    forward = np.maximum(minimum, sds)
    backward = np.where(is_two_sided, forward, sds)
    steps = np.vstack(
        [0 * directions[0], forward[:, None] * directions, -backward[:, None] * directions]
    )
    centre = values.map_arrays(lambda x: np.repeat(x.mean(axis=0, keepdims=True), len(steps), 0))
    return replace(centre, coefficients=centre.coefficients + steps)
