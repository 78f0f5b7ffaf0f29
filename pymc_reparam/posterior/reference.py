"""The reference grid: the values of the predictors that a conditional contrast does not set."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations, repeat
from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.aggregation import find_unique_rows
from pymc_reparam.data.table import Table, factorize_column, get_level_codes, read_table
from pymc_reparam.formula.design import compute_location_scale
from pymc_reparam.formula.encoding import Encoding
from pymc_reparam.formula.expression import compile_code
from pymc_reparam.formula.parser import get_used_columns
from pymc_reparam.model.encoder import Encoder

type Settings = dict[str, Any]
"""A value for each of some columns."""


@dataclass(frozen=True)
class ReferenceGrid:
    """The means and levels of the predictors, and which combinations of nested levels exist."""

    means: dict[str, float]
    """Of the numeric predictors and the offset."""
    levels: dict[str, list[Any]]
    """Of the factors and the 0/1 columns, with the baseline first."""
    nesting: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    """For each nested factor, the distinct rows of its parents' columns and its own."""
    shares: dict[str, list[float]] = field(default_factory=dict)
    """The weights of the levels of those factors that are not averaged equally."""
    sample_proportions: dict[str, list[float]] = field(default_factory=dict)
    """Of the levels of a factorial's two-level factors, whose columns are not centred."""
    mean_exposure: float | None = None
    """None unless the rate depends on the exposure."""

    @classmethod
    def from_data(cls, encoder: Encoder, table: Table, counts: Array) -> ReferenceGrid:
        encodings = [d.encoding for d in (encoder.design, *encoder.parameter_designs.values())]
        factors = {name for x in encodings for name in (*x.textual, *_find_numeric_factors(x))}
        categories = {name: x for encoding in encodings for name, x in encoding.categories.items()}
        means, levels = {}, dict(encoder.factors.levels)
        for name in encoder.list_columns(False) + encoder.response.select_roles("offset").columns:
            if name in levels:
                continue
            if name not in factors:
                numbers = table.get_numbers(name)
                means[name] = compute_location_scale(numbers, counts)[0]
                if numbers.min() == 0 and numbers.max() == 1 and np.isin(numbers, (0, 1)).all():
                    levels[name] = [0, 1]
            else:
                # A later table may order its levels differently, but the baseline must not move.
                present = factorize_column(table.columns[name])[0]
                order = {level: i for i, level in enumerate(categories.get(name, ()))}
                levels[name] = sorted(present, key=lambda level: order.get(level, len(order)))
        proportions = {}
        for name in encoder.factors.two_level_names:
            codes = get_level_codes(name, table.columns[name], levels[name])
            proportions[name] = (np.bincount(codes, counts, 2) / counts.sum()).tolist()
        mean_exposure = None
        if (exposure := get_nonproportional_exposure(encoder)) is not None:
            mean_exposure = float(np.average(table.get_numbers(exposure), weights=counts))
        nesting = _find_nesting(encoder, table, counts, levels)
        return cls(
            means, levels, nesting, sample_proportions=proportions, mean_exposure=mean_exposure
        )

    def weight_levels(self, encoder: Encoder) -> ReferenceGrid:
        """Weight each factor's levels by their proportions of the sample, without using its rows.

        The proportions are the weights under which the factor's centred columns average to zero.
        """
        design, shares = encoder.design, {}
        for name in self.levels.keys() - self.nesting.keys():
            is_own = [
                get_used_columns([column.term], design.encoding.columns) == [name]
                for column in design.columns
            ]
            if design.has_intercept and any(is_own):
                cells = [{name: level} for level in self.levels[name]]
                columns = build_reference_design(encoder, self, cells)[:, is_own]
                system = np.vstack([np.ones(len(cells)), columns.T])
                shares[name] = np.linalg.lstsq(system, np.eye(len(system))[0])[0].tolist()
        return replace(self, shares=shares | self.sample_proportions)

    @cached_property
    def _nested_levels(self) -> dict[str, dict[tuple[Any, ...], list[Any]]]:
        """For each nested factor, its levels within each combination of its parents."""
        lookup: dict[str, dict[tuple[Any, ...], list[Any]]] = {name: {} for name in self.nesting}
        for name, columns in self.nesting.items():
            parent_rows = zip(*(columns[parent] for parent in self.get_parents(name)))
            for key, level in zip(parent_rows, columns[name]):
                lookup[name].setdefault(key, []).append(level)
        return lookup

    @cached_property
    def _implied_parents(self) -> dict[str, dict[Any, Settings]]:
        """For each nested factor, the parents that its level determines."""
        lookup: dict[str, dict[Any, Settings]] = {}
        for name, columns in self.nesting.items():
            own = columns[name]
            parents = [
                parent
                for parent in self.get_parents(name)
                if len(set(zip(own, columns[parent]))) == len(set(own))
            ]
            lookup[name] = {
                level: {parent: columns[parent][i] for parent in parents}
                for i, level in enumerate(own)
            }
        return lookup

    def get_parents(self, name: str) -> list[str]:
        return [other for other in self.nesting.get(name, ()) if other != name]

    def complete_settings(self, settings: Settings) -> Settings | None:
        """Add the parents that nested levels imply. Return None if `settings` contradict them."""
        completed = dict(settings)
        for name in settings.keys() & self.nesting.keys():
            for parent, level in self._implied_parents[name].get(settings[name], {}).items():
                if completed.setdefault(parent, level) != level:
                    return None
        return completed

    def expand_grid(
        self, settings: Settings, names: Collection[str]
    ) -> list[tuple[Settings, float]]:
        """List the weighted combinations of the factors `names` that extend `settings`.

        Levels have equal weights. A nested factor takes the levels that exist within its parents.
        """
        points = [(settings, 1.0)]
        for name in self._sort_by_nesting(names):
            if name not in settings:
                points = [
                    (point | {name: level}, weight * proportion)
                    for point, weight in points
                    for levels in [self._get_levels_within(name, point)]
                    for level, proportion in zip(
                        levels, self.shares.get(name, repeat(1 / len(levels)))
                    )
                ]
        return points

    def _sort_by_nesting(self, names: Collection[str]) -> list[str]:
        """Return `names` and their ancestors, with parents before their children."""
        ordered = []
        for name in names:
            ordered += [*self._sort_by_nesting(self.get_parents(name)), name]
        return list(dict.fromkeys(ordered))

    def _get_levels_within(self, name: str, point: Settings) -> list[Any]:
        key = tuple(point[parent] for parent in self.get_parents(name))
        return self._nested_levels.get(name, {}).get(key, self.levels[name])


def get_strata(encoder: Encoder) -> dict[str, list[Any]]:
    """Return the levels of the column that stratifies the baseline hazard, if there is one."""
    state = encoder.response.state
    return {state["strata_column"]: state["strata"]} if "strata" in state else {}


def get_nonproportional_exposure(encoder: Encoder) -> str | None:
    """Return the column of ``exposure=`` if the expected outcome is not proportional to it."""
    return None if encoder.response.family.has_proportional_mean else encoder.response.exposure


def find_modifiers(encoder: Encoder, names: Collection[str]) -> set[str]:
    """Find the columns that share a fixed or a group term with any of `names`."""
    columns = encoder.list_columns()
    terms = [get_used_columns([term], columns) for term in encoder.design.encoding.terms]
    terms += [[*grouping.by, *grouping.design.encoding.columns] for grouping in encoder.groupings]
    return {name for term in terms if not set(term).isdisjoint(names) for name in term}


def create_table(rows: Sequence[Settings]) -> Table:
    return read_table({name: [row[name] for row in rows] for name in rows[0]}, rows[0])


def build_reference_design(
    encoder: Encoder,
    reference: ReferenceGrid,
    cells: Sequence[Settings],
    parameter: str | None = None,
) -> Array:
    """Build each cell's design row, with other numbers at their means and factors averaged."""
    design, predictors = encoder.get_design(parameter), encoder.list_columns(False)
    defaults = {
        name: reference.levels[name][0] if name in reference.levels else reference.means[name]
        for name in predictors
    }
    # Average term by term, since the grid of all factors together can have billions of points.
    columns_by_factors: dict[tuple[str, ...], list[int]] = {}
    for j, column in enumerate(design.columns):
        used = get_used_columns([column.term], predictors)
        factors = tuple(name for name in used if name in reference.levels and name not in cells[0])
        columns_by_factors.setdefault(factors, []).append(j)
    grids = [
        reference.expand_grid(cell, factors) for factors in columns_by_factors for cell in cells
    ]
    averages = np.empty((len(grids), len(design.columns)))
    start = 0
    # Encoding has a fixed cost per call, so encode as many grids at once as memory allows.
    while start < len(grids):
        sizes = np.cumsum([len(grid) for grid in grids[start:]])
        stop = start + max(int(np.searchsorted(sizes, 2**22 // len(design.columns))), 1)
        points, weights = zip(*(item for grid in grids[start:stop] for item in grid))
        matrix = encoder.build_fixed_design(
            create_table([defaults | point for point in points]), parameter
        )
        offsets = np.append(0, sizes[: stop - start - 1])
        averages[start:stop] = np.add.reduceat(matrix * np.array(weights)[:, None], offsets)
        start = stop
    rows = np.empty((len(cells), len(design.columns)))
    for block, columns in zip(
        np.split(averages, len(columns_by_factors)), columns_by_factors.values()
    ):
        rows[:, columns] = block[:, columns]
    return rows


def _find_nesting(
    encoder: Encoder, table: Table, counts: Array, levels: Mapping[str, Sequence[Any]]
) -> dict[str, dict[str, list[Any]]]:
    """Find the factors that are nested in others, in the formula or in the rows.

    A factor is nested in the formula if it never appears without its parent, as in `a / b`, and
    in the rows if its level determines the parent's. The factors of a factorial are crossed.
    """
    predictors = encoder.design.encoding.columns
    names = [name for name in predictors if name in levels]
    if len(names) < 2 or set(names) <= set(encoder.factors.levels):
        return {}
    terms = [get_used_columns([term], predictors) for term in encoder.design.encoding.terms]
    term_indices = {name: {i for i, term in enumerate(terms) if name in term} for name in names}
    factorized = {name: factorize_column(table.columns[name]) for name in names}
    codes = {name: factorized[name][1][counts > 0] for name in names}
    parents: dict[str, list[str]] = {}
    for child, parent in permutations(names, 2):
        if child in encoder.factors.levels or child in _list_ancestors(parents, parent):
            continue
        if term_indices[child] < term_indices[parent] or (
            _is_function_of(codes[parent], codes[child])
            and not _is_function_of(codes[child], codes[parent])
        ):
            parents.setdefault(child, []).append(parent)
    nesting = {}
    for child, own_parents in parents.items():
        columns = [*own_parents, child]
        index = find_unique_rows([codes[name] for name in columns])[0]
        if len(index) < np.prod([float(len(levels[name])) for name in columns]):
            nesting[child] = {
                name: [factorized[name][0][code] for code in codes[name][index]] for name in columns
            }
    return nesting


def _list_ancestors(parents: Mapping[str, list[str]], name: str) -> list[str]:
    return [
        x for parent in parents.get(name, ()) for x in (parent, *_list_ancestors(parents, parent))
    ]


def _is_function_of(values: Array, keys: Array) -> bool:
    """Whether rows with equal `keys` have equal `values`. A subsample rejects most pairs."""
    for step in (len(keys) // 500 + 1, 1):
        lookup = np.empty(int(keys[::step].max()) + 1, values.dtype)
        lookup[keys[::step]] = values[::step]
        if (lookup[keys[::step]] != values[::step]).any():
            return False
    return True


def _find_numeric_factors(encoding: Encoding) -> set[str]:
    """Find the columns that appear as C(column)."""
    variables = {variable for term in encoding.terms for variable in term if variable.is_code}
    compiled = [compile_code(variable, frozenset(encoding.columns)) for variable in variables]
    return {code.factor_column for code in compiled if code.factor_column is not None}
