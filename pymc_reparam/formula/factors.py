"""The factors of an experiment: their control levels, their terms and their arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from math import comb, prod
from typing import Any

import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.data.labels import find_affirmative_levels, match_levels, normalize_level
from pymc_reparam.data.table import (
    Table,
    factorize_column,
    get_level_codes,
)
from pymc_reparam.errors import create_unknown_name_error, format_values, validate_count
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.parser import (
    MAX_COLUMNS,
    FormulaTerm,
    Variable,
    create_column_limit_error,
)

CONTROL = "control"


def create_factorial_terms(
    factors: Sequence[str], max_order: int | None
) -> tuple[FormulaTerm, ...]:
    """Create the intercept, the main effects and the interactions up to `max_order`."""
    if max_order is not None:
        validate_count("max_order", max_order)
    orders = range(min(max_order or len(factors), len(factors)) + 1)
    if (term_count := sum(comb(len(factors), order) for order in orders)) > MAX_COLUMNS:
        raise create_column_limit_error(f"{len(factors)} factors have {term_count:,} terms")
    variables = [Variable(name) for name in factors]
    return tuple(term for order in orders for term in combinations(variables, order))


@dataclass(frozen=True)
class Factors:
    """The randomized factors of an experiment. A regression has none."""

    levels: dict[str, list[Any]]
    """Each factor's levels, control first."""
    max_order: int | None = None

    @classmethod
    def fit_levels(
        cls, names: Sequence[str], table: Table, control: Any, max_order: int | None
    ) -> Factors:
        """Order the levels of the columns `names`; `control` is a dict, one level or None."""
        if control is None:
            control = {}
        elif not isinstance(control, Mapping):
            # A single value applies to every factor that has that level.
            matching = [name for name in names if _find_level(table, name, control) is not None]
            control = dict.fromkeys(matching or names, control)
        for name in control.keys() - set(names):
            raise create_unknown_name_error("factor in control=", name, names)
        levels = {name: _order_levels(name, table, control.get(name)) for name in names}
        return cls(levels, max_order)

    @property
    def two_level_names(self) -> list[str]:
        """The names of the factors with two levels."""
        return [name for name, levels in self.levels.items() if len(levels) == 2]

    def compute_codes(self, table: Table) -> dict[str, Array]:
        """Return, for each factor, the level index of each row."""
        return {
            name: get_level_codes(name, table.columns[name], levels)
            for name, levels in self.levels.items()
        }

    def recode_factors(self, table: Table) -> Table:
        """Code two-level factors as 0/1, and the others as categoricals with control first."""
        return self._assign_codes(table, self.compute_codes(table)) if self.levels else table

    def _assign_codes(self, table: Table, codes: Mapping[str, Array]) -> Table:
        columns = dict(table.columns)
        for name, levels in self.levels.items():
            columns[name] = codes[name]
            if len(levels) > 2:
                categories = pd.Index(levels, dtype=object)
                columns[name] = pd.Categorical.from_codes(codes[name], categories)
        return replace(
            table,
            columns=columns,
            declared=table.declared.union(self.levels),
            temporal=table.temporal.difference(self.levels),
        )

    @cached_property
    def arms(self) -> dict[str, dict[str, Any]]:
        """The level of every factor in each arm, control first.

        If there are more than `MAX_COLUMNS` arms, those that combine more than `max_order`
        treatments are omitted.
        """
        max_order = len(self.levels)
        if self.max_order and prod(map(len, self.levels.values())) > MAX_COLUMNS:
            max_order = min(self.max_order, max_order)
        control = {name: levels[0] for name, levels in self.levels.items()}
        arms = {}
        for order in range(max_order + 1):
            for names in combinations(self.levels, order):
                for levels in product(*(self.levels[name][1:] for name in names)):
                    treatments = dict(zip(names, levels))
                    label = self._format_arm(treatments)
                    arms[f"`{label}`" if label in arms else label] = control | treatments
        return arms

    def _format_arm(self, treatments: Mapping[str, Any]) -> str:
        parts = [
            name if len(self.levels[name]) == 2 else f"{name}={level}"
            for name, level in treatments.items()
        ]
        return "+".join(parts) or CONTROL

    @cached_property
    def _arm_codes(self) -> dict[str, Array]:
        """For each factor, the level index of each arm."""
        codes = {}
        for name, levels in self.levels.items():
            index = {level: i for i, level in enumerate(levels)}
            codes[name] = np.array([index[arm[name]] for arm in self.arms.values()])
        return codes

    def compute_arm_contrasts(self, design: Design, table: Table) -> Array:
        """Compute each treated arm's standardized design row minus that of control."""
        first_row = np.zeros(len(self.arms), int)
        columns = {name: column[first_row] for name, column in table.columns.items()}
        arm_table = Table(columns, pd.RangeIndex(len(self.arms)))
        rows = design.build_design(self._assign_codes(arm_table, self._arm_codes))
        return rows[1:] - rows[0]

    def find_empty_arms(self, table: Table, counts: Array) -> list[str]:
        """Return the labels of the arms in which `counts` sum to zero."""
        shape = tuple(map(len, self.levels.values()))
        if not shape or prod(shape) > MAX_COLUMNS:
            return []
        cells = np.ravel_multi_index(tuple(self.compute_codes(table).values()), shape)
        totals = np.bincount(cells, counts, prod(shape)).reshape(shape)
        arm_totals = totals[tuple(self._arm_codes.values())]
        return [label for label, total in zip(self.arms, arm_totals) if not total]


def _find_level(table: Table, name: str, value: Any) -> Any:
    """Return the level of column `name` that is equivalent to `value`, or None."""
    levels = table.ordered_levels.get(name) or factorize_column(table.columns[name])[0]
    [index] = match_levels([normalize_level(value)], levels)
    return None if index < 0 else levels[index]


def _order_levels(name: str, table: Table, stated_control: Any) -> list[Any]:
    """Return the levels of factor `name`, control first."""
    table.validate_labels(name)
    column = table.columns[name]
    levels, control = factorize_column(column)[0], None
    if stated_control is not None:
        if (control := _find_level(table, name, stated_control)) is None:
            raise create_unknown_name_error(f"control level of {name!r},", stated_control, levels)
    elif isinstance(column, pd.Categorical) and column.ordered:
        control = table.ordered_levels.get(name, levels)[0]
    if control is not None and control not in levels:
        raise ValueError(
            f"the control level {control!r} of factor {name!r} has no rows. Pass "
            f"control={{{name!r}: ...}} to compare against one of {format_values(levels)}."
        )
    if len(levels) < 2:
        raise ValueError(f"factor {name!r} is constant at {levels[0]!r}; remove it.")
    if len(levels) > MAX_COLUMNS:
        raise create_column_limit_error(f"factor {name!r} has {len(levels):,} levels")
    if control is None:
        control = _infer_control(name, levels)
    return [control, *(level for level in levels if level != control)]


def _infer_control(name: str, levels: list[Any]) -> Any:
    """Return the lowest of numeric levels, or the negative of a yes/no pair."""
    if not any(isinstance(level, str) for level in levels):
        return min(levels)
    if affirmative := find_affirmative_levels(levels):
        return next(level for level in levels if level not in affirmative)
    raise ValueError(
        f"factor {name!r} has the levels {format_values(levels)}, and alphabetical order does "
        f"not identify the control. Pass control={{{name!r}: ...}}, or make the column an "
        f"ordered categorical."
    )
