"""Standardization: average a prediction over the rows that represent each cell of a contrast."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_reparam._typing import Array
from pymc_reparam.data.aggregation import find_unique_rows
from pymc_reparam.data.labels import match_levels, normalize_level
from pymc_reparam.data.rows import Rows
from pymc_reparam.data.table import Table, factorize_column, get_level_codes
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.families.survival import STRATUM
from pymc_reparam.posterior.comparisons import Cell
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.evaluation import ParameterValues, RowFunction, iterate_blocks
from pymc_reparam.posterior.reference import (
    Settings,
    build_reference_design,
    create_table,
    get_nonproportional_exposure,
    get_strata,
)
from pymc_reparam.posterior.scales import EXPOSURE

CUBATURE_TOLERANCE = 1e-3
"""The largest error of the cubature at held-out draws, relative to the posterior's spread."""

_MIN_CUBATURE_COST = 2**26
_BATCH_ROW_COUNT = 2**14


@dataclass(frozen=True)
class WeightedRows:
    """Rows, and their weights in each cell's mean. A cell may be spread over several of these."""

    rows: Rows
    weights: sparse.csr_array
    """By cell and row."""


def create_reference_rows(draws: Draws, cells: Sequence[Cell], expand_strata: bool) -> WeightedRows:
    """Create one row for each cell, on the reference grid and without group effects.

    Baseline hazards cannot be averaged on the link scale. With `expand_strata`, a cell that sets
    no stratum therefore has one row for each.
    """
    encoder, reference = draws.model.encoder, draws.reference
    settings, auxiliary = [cell.settings for cell in cells], {}
    stratum_weights = [1.0]
    for name, levels in get_strata(encoder).items() if expand_strata else ():
        if name not in settings[0]:
            settings = [own | {name: level} for own in settings for level in levels]
            by_level = dict(zip(reference.levels[name], reference.shares.get(name, ())))
            stratum_weights = [by_level.get(level, 1 / len(levels)) for level in levels]
        auxiliary[STRATUM] = get_level_codes(name, create_table(settings).columns[name], levels)
    design, *others = (
        build_reference_design(encoder, reference, settings, parameter)
        for parameter in (None, *encoder.parameter_designs)
    )
    offset = None
    if (column := encoder.response.offset) is not None:
        offset = np.array([own.get(column, reference.means[column]) for own in settings], float)
    if reference.mean_exposure is not None:
        auxiliary[EXPOSURE] = np.full(len(settings), reference.mean_exposure)
    designs = dict(zip(encoder.parameter_designs, others))
    rows = Rows(design, None, offset=offset, parameter_designs=designs, auxiliary=auxiliary)
    count, index = len(rows) // len(cells), np.arange(len(rows) + 1)
    weights = sparse.csr_array((np.tile(stratum_weights, len(cells)), index[:-1], index[::count]))
    return WeightedRows(rows, weights)


def get_row_weights(draws: Draws) -> Array:
    """Return each fitted row's weight in a marginal mean: its count times its exposure."""
    data, exposure = draws.get_data(), draws.model.encoder.response.exposure
    return data.rows.counts * (1 if exposure is None else data.get_table().get_numbers(exposure))


class RowSelector:
    """Finds the rows of a table that have given values. Each column is indexed once."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._columns: dict[str, tuple[dict[Any, int], Array, dict[Any, Array]]] = {}

    def select_rows(self, selection: Settings) -> Array:
        """Return the indices of the rows that have all values of `selection`."""
        matches = [self._find_value(name, value) for name, value in selection.items()]
        if not matches:
            return np.arange(len(self.table))
        index = min((index for *_, index in matches), key=len)
        for codes, code, _ in matches:
            index = index[codes[index] == code]
        return index

    def _find_value(self, name: str, value: Any) -> tuple[Array, int, Array]:
        """Return the column's codes, the code of `value` or -1, and the rows that have it."""
        if name not in self._columns:
            levels, codes = factorize_column(self.table.columns[name])
            lookup = {level: code for code, level in enumerate(levels)}
            self._columns[name] = lookup, codes, pd.Series(codes).groupby(codes).indices
        lookup, codes, indices = self._columns[name]
        level = normalize_level(value)
        code = lookup[level] if level in lookup else match_levels([level], lookup)[0]
        return codes, code, indices.get(code, np.zeros(0, int))


def iterate_sample_rows(draws: Draws, cells: Sequence[Cell]) -> Iterator[WeightedRows]:
    """Yield the distinct fitted rows under each cell's settings, in batches of bounded size."""
    encoder, table = draws.model.encoder, draws.get_data().get_table()
    response, row_weights = encoder.response.select_roles("offset"), get_row_weights(draws)
    distinct = {tuple(cell.settings.items()): cell.settings for cell in cells}
    expanded = {key: _expand_nested(draws, settings) for key, settings in distinct.items()}
    mixtures = [expanded[tuple(cell.settings.items())] for cell in cells]
    assigned = set.intersection(*(set(settings) for mixture in mixtures for settings, _ in mixture))
    varying = [name for name in encoder.list_columns() + response.columns if name not in assigned]
    varying += [name for grouping in encoder.groupings for name in grouping.by]
    if (exposure := get_nonproportional_exposure(encoder)) is not None:
        varying.append(exposure)
    keys = [getattr(table.columns[name], "codes", table.columns[name]) for name in varying]
    index, codes = find_unique_rows([np.zeros(len(table)), *keys])
    totals = np.bincount(codes, row_weights)
    sample, totals = table.take_rows(index[totals > 0]), totals[totals > 0]

    # Cells with equal settings, such as the subgroups of one arm, share their predictions.
    members: dict[tuple[tuple[str, object], ...], list[tuple[int, float]]] = {}
    for i, mixture in enumerate(mixtures):
        for settings, proportion in mixture:
            members.setdefault(tuple(settings.items()), []).append((i, proportion))
    unique_settings, selector = list(members), RowSelector(sample)
    for batch in iterate_blocks(len(members), len(sample), _BATCH_ROW_COUNT):
        entries = []
        for position, key in enumerate(unique_settings[batch]):
            for i, proportion in members[key]:
                selected = _find_stratum_rows(selector, cells[i])
                weights = proportion / totals[selected].sum() * totals[selected]
                entries.append(
                    (weights, np.full(len(selected), i), position * len(sample) + selected)
                )
        rows = _encode_counterfactuals(draws, sample, [dict(key) for key in unique_settings[batch]])
        weights, *coordinates = map(np.concatenate, zip(*entries))
        yield WeightedRows(rows, sparse.csr_array((weights, coordinates), (len(cells), len(rows))))


def _find_stratum_rows(selector: RowSelector, cell: Cell) -> Array:
    selected = selector.select_rows(cell.selection)
    if len(selected):
        return selected
    for name, value in cell.selection.items():
        if not len(selector.select_rows({name: value})):
            levels = factorize_column(selector.table.columns[name])[0]
            raise create_unknown_name_error(f"level of {name!r} in the fitted rows,", value, levels)
    raise ValueError(f"no fitted row has {cell.stratum}, so that subgroup has no marginal mean.")


def _expand_nested(draws: Draws, settings: Settings) -> list[tuple[Settings, float]]:
    """Assign, with a parent factor, the levels nested in it, in their proportions of its rows."""
    reference, table = draws.reference, draws.get_data().get_table()
    children: list[str] = []
    for name in [*reference.nesting] * len(reference.nesting):
        if name not in (*settings, *children) and {*settings, *children} & {
            *reference.get_parents(name)
        }:
            children.append(name)
    if not children:
        return [(settings, 1.0)]
    parents = {parent for name in children for parent in reference.get_parents(name)}
    index = RowSelector(table).select_rows(
        {name: settings[name] for name in parents & settings.keys()}
    )
    frame = pd.DataFrame({name: table.columns[name][index] for name in children})
    totals = (
        pd.Series(get_row_weights(draws)[index])
        .groupby([*map(frame.get, children)], observed=True)
        .sum()
    )
    levels = totals.index.to_frame().to_dict("records")
    mixture = [
        (settings | own, total / totals.sum()) for own, total in zip(levels, totals) if total
    ]
    return mixture or [(settings, 1.0)]


def _encode_counterfactuals(draws: Draws, sample: Table, settings: Sequence[Settings]) -> Rows:
    """Encode one copy of `sample` under each of `settings`."""
    encoder = draws.model.encoder
    original = sample.take_rows(np.tile(np.arange(len(sample)), len(settings)))
    columns = dict(original.columns)
    for name in {name for own in settings for name in own}:
        if all(name in own for own in settings):
            values = create_table([{name: own[name]} for own in settings]).columns[name]
            columns[name] = values[np.repeat(np.arange(len(settings)), len(sample))]
        else:
            merged = np.array(original.columns[name], object).reshape(len(settings), -1)
            for copy, own in zip(merged, settings):
                copy[:] = own.get(name, copy)
            columns[name] = pd.Categorical(merged.ravel())
    response = encoder.response.select_roles("offset")
    rows, new_levels = encoder.encode_rows(replace(original, columns=columns), response)
    # In (1 | arm:site), a site may never have had the other arm. Its rows keep their own effect.
    levels = tuple(
        np.where(codes < len(grouping.levels), codes, grouping.encode_levels(original)[0])
        if new
        else codes
        for grouping, codes, new in zip(encoder.groupings, rows.levels, new_levels)
    )
    if (exposure := get_nonproportional_exposure(encoder)) is not None:
        rows = replace(rows, auxiliary={**rows.auxiliary, EXPOSURE: original.get_numbers(exposure)})
    return replace(rows, levels=levels)


def compute_weighted_means(
    batch: WeightedRows,
    values: ParameterValues,
    create_function: Callable[[Rows], RowFunction],
    cost: float = 1,
) -> Array:
    """Compute each cell's weighted mean of a row function, by draw, cell and component.

    `cost` is that of one row at one draw, relative to an inverse link. Costly sums use a cubature.
    """
    function, row_count = create_function(batch.rows), len(batch.rows)

    def compute_exactly(selected: ParameterValues) -> Array:
        return _sum_rows(function, selected, batch.weights)

    # The rank of the predictions is at least the number of parameters.
    parameter_count = sum(array[0].size for array in values.list_arrays())
    if cost * row_count * len(values) < _MIN_CUBATURE_COST or parameter_count > len(values) / 8:
        return compute_exactly(values)
    return _compute_by_cubature(batch, values, create_function, compute_exactly)


def compute_predictor_means(batch: WeightedRows, values: ParameterValues) -> Array:
    """Compute each cell's mean of the main linear predictor, by averaging the designs first."""
    rows, weights = batch.rows, batch.weights
    means = values.coefficients @ (weights @ rows.design).T + weights @ rows.get_or_default(
        "offset"
    )
    groupings = zip(rows.levels, rows.group_designs, values.effects, rows.group_parameters)
    for levels, design, effects, parameter in groupings:
        for k in range(design.shape[1] if parameter is None else 0):
            entries = design[:, k], (np.arange(len(rows)), levels)
            by_level = weights @ sparse.csr_array(entries, (len(rows), effects.shape[2]))
            means += (by_level @ effects[:, k].T).T
    return means[..., None]


def _sum_rows(function: RowFunction, values: ParameterValues, weights: sparse.csr_array) -> Array:
    cell_count, row_count = weights.shape
    is_dense = cell_count * row_count <= max(4 * weights.nnz, 2**12)
    matrix, sums = weights.toarray() if is_dense else weights, []
    for block in iterate_blocks(len(values), row_count, max(2**17, min(8 * row_count, 2**22))):
        by_row = function(values.select_draws(block))
        # An infinite value times the zero weight of another cell would be NaN.
        operator = matrix if np.isfinite(by_row.sum()) else weights
        product = operator @ np.moveaxis(by_row, 1, 0).reshape(row_count, -1)
        sums.append(product.reshape(cell_count, len(by_row), -1).swapaxes(0, 1))
    return np.concatenate(sums)


def _compute_by_cubature(
    batch: WeightedRows,
    values: ParameterValues,
    create_function: Callable[[Rows], RowFunction],
    compute_exactly: Callable[[ParameterValues], Array],
) -> Array:
    """Replace a sum over many rows by a reweighted subsample that reproduces it.

    Over a concentrated posterior, the matrix of predictions by draw and row has a low numerical
    rank. Weights for a subsample of rows are fitted to the exact sums at some draws, and are used
    only if they reproduce the exact sums at held-out draws. Otherwise the number of exact draws
    doubles, until all draws are exact.
    """
    rng, order = np.random.default_rng(0), _order_draws(values)
    cumulative = np.cumsum(batch.weights.sum(axis=0))
    exact = compute_exactly(values.select_draws(order[:16]))
    while len(exact) <= min(len(values) / 4, len(batch.rows) / 24):
        count = len(exact)
        exact = np.concatenate(
            [exact, compute_exactly(values.select_draws(order[count : 2 * count]))]
        )
        if not np.isfinite(exact).all():
            break
        nodes = np.unique(
            np.searchsorted(cumulative, rng.uniform(0, cumulative[-1], 128 + 8 * count))
        )
        function = create_function(batch.rows.take_rows(nodes))
        inputs = function(values.select_draws(order[: 2 * count])).reshape(2 * count, -1)
        outputs = exact.reshape(2 * count, -1)
        # Every fourth draw is held out, and that includes some of the most extreme ones.
        is_held_out = np.arange(2 * count) % 4 == 0
        input_mean, output_mean = (
            inputs[~is_held_out].mean(axis=0),
            outputs[~is_held_out].mean(axis=0),
        )
        inputs, outputs = inputs - input_mean, outputs - output_mean
        weights = np.linalg.lstsq(inputs[~is_held_out], outputs[~is_held_out], rcond=1e-10)[0]
        error = np.abs(inputs[is_held_out] @ weights - outputs[is_held_out]).max(axis=0)
        spread = np.median(np.abs(outputs), axis=0)
        if (error <= CUBATURE_TOLERANCE * spread + 1e-13 * np.abs(output_mean)).all():
            blocks = map(values.select_draws, iterate_blocks(len(values), len(input_mean)))
            sums = [(function(x).reshape(len(x), -1) - input_mean) @ weights for x in blocks]
            result = (np.concatenate(sums) + output_mean).reshape(-1, *exact.shape[1:])
            result[order[: len(exact)]] = exact
            return result
    result = np.empty((len(values), *exact.shape[1:]))
    result[order[: len(exact)]] = exact
    if len(exact) < len(values):
        result[order[len(exact) :]] = compute_exactly(values.select_draws(order[len(exact) :]))
    return result


def _order_draws(values: ParameterValues) -> Array:
    """Shuffle the draws, and put first those whose coefficients are farthest from the mean."""
    deviations = values.coefficients - values.coefficients.mean(axis=0)
    distance = np.abs(deviations / (deviations.std(axis=0) + 1e-300)).max(axis=1)
    order = np.argsort(-distance)
    np.random.default_rng(0).shuffle(order[8:])
    return order
