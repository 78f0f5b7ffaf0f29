"""Resolve the arguments of `contrasts` into cells, and into the pairs of cells to compare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from pandas.api.types import is_scalar

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.data.labels import match_levels, normalize_level
from pymc_reparam.data.table import factorize_column
from pymc_reparam.errors import create_unknown_name_error, format_values
from pymc_reparam.formula.parser import MAX_COLUMNS
from pymc_reparam.model.encoder import Encoder
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.reference import Settings
from pymc_reparam.posterior.rowless import check_knots

type Columns = str | Sequence[str] | Mapping[str, Any]

MAX_CONTRASTS = 10_000
MAX_NUMERIC_LEVELS = 12
"""A numeric column with more distinct values than this is continuous, and has no subgroups."""


class Cell(NamedTuple):
    """One arm within one stratum, which is a level of `by` or a subgroup."""

    arm: str
    stratum: str
    arm_values: Settings
    settings: Settings
    """The values that are assigned to every row."""
    stratum_values: Settings
    selection: Settings
    """The values that a row must have to be averaged over."""

    @property
    def label(self) -> str:
        return _join_labels(self.arm, self.stratum)


class Contrast(NamedTuple):
    """The indices of the two cells of a contrast and, for an interaction, of the second pair."""

    arm: int
    baseline: int
    stratum: str
    reference_pair: tuple[int, int] | None = None


@dataclass(frozen=True)
class Comparisons:
    cells: list[Cell]
    contrasts: list[Contrast]

    @property
    def is_interaction(self) -> bool:
        return self.contrasts[0].reference_pair is not None

    @property
    def arm_labels(self) -> list[str]:
        return [f"{self.cells[c.arm].arm} vs {self.cells[c.baseline].arm}" for c in self.contrasts]

    @property
    def labels(self) -> list[str]:
        return [_join_labels(arms, c.stratum) for arms, c in zip(self.arm_labels, self.contrasts)]

    def compare_cells(
        self, values: Array, compare: Callable[[Array, Array], Array] = np.subtract
    ) -> Array:
        """Map `values`, whose second axis is the cell, to values whose second is the contrast."""
        arms, baselines, _, reference_pairs = zip(*self.contrasts)
        result = compare(values[:, arms], values[:, baselines])
        if reference_pairs[0] is None:
            return result
        arms, baselines = zip(*reference_pairs)
        return result - compare(values[:, arms], values[:, baselines])


def create_comparisons(
    draws: Draws,
    compare: Columns | None,
    *,
    against: Any = None,
    pairs: bool = False,
    by: Columns = (),
    subgroups: Columns = (),
    interaction: bool = False,
    at: Mapping[str, Any] | None = None,
    marginal: bool = False,
) -> Comparisons:
    """Validate the arguments of `contrasts`, and list the cells and contrasts that they define."""
    at = {} if at is None else at
    if not isinstance(at, Mapping) or not all(map(is_scalar, at.values())):
        raise ValueError(f"at= takes one value for each column, got {at!r}; by= takes several.")
    if len(subgroups) and (len(by) or interaction):
        raise ValueError("subgroups= cannot be combined with by= or interaction=True.")
    if pairs and against is not None:
        raise ValueError(f"pairs=True compares all pairs, so leave out against={against!r}.")
    arms = list_arms(draws, compare)
    [fixed] = _create_grid(_resolve_values("at", at, draws)).values()
    role, given = ("subgroups", subgroups) if len(subgroups) else ("by", by)
    stratum_values = _resolve_values(role, given, draws, marginal)
    roles = [*next(iter(arms.values())), *stratum_values, *fixed]
    if repeated := sorted({name for name in roles if roles.count(name) > 1}):
        raise ValueError(
            f"{format_values(repeated)} is in more than one of compare=, {role}= and at=."
        )
    if len(subgroups):
        strata: dict[str, Settings] = {"": {}}
        for name, values in stratum_values.items():
            strata |= _create_grid({name: values})
    else:
        strata = _create_grid(stratum_values)
    if interaction and len(strata) < 2:
        raise ValueError("interaction=True needs by=, with at least two values.")
    count = (len(arms) * (len(arms) - 1) // 2 if pairs else len(arms) - 1) * len(strata)
    if count > MAX_CONTRASTS:
        raise ValueError(
            f"compare= and {role}= give {count:,} contrasts; the limit is {MAX_CONTRASTS:,}. "
            f"Name fewer columns."
        )
    selected = {
        name
        for name, values in stratum_values.items()
        if marginal and (len(subgroups) or _selects_rows(draws, name, values))
    }
    cells = []
    for (stratum, shared), (arm, arm_values) in product(strata.items(), arms.items()):
        requested = arm_values | shared | fixed
        # An interaction needs every cell, even one that does not exist in a nested design.
        if completed := draws.reference.complete_settings(requested) or interaction and requested:
            selection = {name: shared[name] for name in shared if name in selected}
            implied = draws.reference.complete_settings(arm_values | fixed) or requested
            settings = {
                name: value
                for name, value in completed.items()
                if name not in selection and (name in requested or name in implied or not selection)
            }
            cells.append(Cell(arm, stratum, arm_values, settings, shared, selection))
    if selected and role == "by" and len(selected) > 1 and not interaction:
        cells = _drop_empty_strata(draws, cells)
    baseline = None if against is None else _find_arm(arms, against)
    contrasts = _pair_cells(cells, baseline, pairs)
    if not contrasts:
        raise ValueError(
            f"no two arms of compare= occur at the same values of {role}= and at=, because one "
            f"factor is nested in the other. Leave the nested factor out of {role}= and at=."
        )
    return Comparisons(cells, _pair_strata(cells, contrasts) if interaction else contrasts)


def list_arms(draws: Draws, compare: Columns | None) -> dict[str, Settings]:
    """Return the values that define each arm, by label."""
    encoder = draws.model.encoder
    if compare is None and not encoder.factors.levels:
        raise ValueError(
            f"a regression has no arms, so name what to compare: one of "
            f"{format_values(encoder.list_columns())}, or values, as in compare={{'x': [0, 1]}}."
        )
    if compare is None:
        arms = encoder.factors.arms
    else:
        arms = _create_grid(_resolve_values("compare", compare, draws))
    if len(arms) < 2:
        raise ValueError(f"compare= needs at least two values, but has only {format_values(arms)}.")
    check_knots(draws.model, next(iter(arms.values())))
    return arms


def find_levels(draws: Draws, name: str) -> list[Any] | None:
    """Return the levels of a factor, a grouping or a discrete number; None if it is continuous."""
    if name in draws.reference.levels:
        return draws.reference.levels[name]
    levels = factorize_column(draws.get_data().get_table().columns[name])[0]
    is_grouping = any(name in grouping.by for grouping in draws.model.encoder.groupings)
    is_text = isinstance(levels[0], str)
    return levels if is_grouping or is_text or len(levels) <= MAX_NUMERIC_LEVELS else None


def format_level(value: Any) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _resolve_values(
    role: str, given: Columns, draws: Draws, uses_rows: bool = False
) -> dict[str, list[Any]]:
    """Return the values that each column of `given` takes: those stated, or else its levels."""
    encoder = draws.model.encoder
    if not isinstance(given, Mapping):
        given = dict.fromkeys([given] if isinstance(given, str) else given)
    resolved, known = {}, encoder.list_columns(uses_rows)
    for name, values in given.items():
        if name not in known:
            if name in encoder.list_columns():
                raise create_group_column_error(role, name, encoder)
            error = create_unknown_name_error(f"predictor in {role}=", name, known)
            if role == "subgroups":
                raise ValueError(f"{error} A subgroup's column must be in the model's formula.")
            raise error
        levels = find_levels(draws, name) if uses_rows else draws.reference.levels.get(name)
        if levels is None and role == "subgroups" and uses_rows:
            raise ValueError(
                f"subgroups= needs columns with levels, but {name!r} has more than "
                f"{MAX_NUMERIC_LEVELS} distinct numbers. Bin it with pd.cut and fit again, or give "
                f"values, as in by={{{name!r}: [1, 2]}}."
            )
        if values is None and levels is None:
            raise ValueError(
                f"{name!r} is a number, so give its values, as in {role}={{{name!r}: [1, 2]}}."
            )
        if values is None:
            resolved[name] = levels or []
        else:
            values = [values] if is_scalar(values) else values
            resolved[name] = [_match_level(value, levels) for value in values]
        if len(set(map(format_level, resolved[name]))) < max(len(resolved[name]), 1):
            raise ValueError(f"{role}= needs distinct values of {name!r}, got {resolved[name]}.")
    return resolved


def create_group_column_error(role: str, name: str, encoder: Encoder) -> ValueError:
    """Create the error for a column that only the group terms read."""
    problem = f"{name!r} appears only in the group terms of the model"
    if role in ("by", "subgroups"):
        return ValueError(f"{problem}, so {role}= needs marginal=True.")
    effects = [
        names.get_effects_name(grouping.name)
        for grouping in encoder.groupings
        if name in (*grouping.by, *grouping.design.encoding.columns)
    ]
    return ValueError(
        f"{problem}, but {role}= needs a fixed effect. Add {name!r} to the formula outside the "
        f"parentheses, or read the effect in each group from {format_values(effects)} or predict."
    )


def _match_level(value: Any, levels: list[Any] | None) -> Any:
    """Return the model's spelling of a text or date level, such as its Unicode form."""
    if levels is None or isinstance(value, Real | np.bool_):
        return value
    [index] = match_levels([normalize_level(value)], levels)
    return value if index < 0 else levels[index]


def _selects_rows(draws: Draws, name: str, values: list[Any]) -> bool:
    """A covariate's level selects rows. A randomized factor or a continuous value is assigned."""
    if name in draws.model.encoder.factors.levels:
        return False
    levels = find_levels(draws, name)
    is_number = name in draws.reference.means
    return levels is not None and (not is_number or set(values) <= set(levels))


def _create_grid(values: Mapping[str, Sequence[Any]]) -> dict[str, Settings]:
    if (count := prod(map(len, values.values()))) > MAX_COLUMNS:
        raise ValueError(
            f"{format_values(values)} have {count:,} combinations; the limit is {MAX_COLUMNS:,}."
        )
    points = [dict(zip(values, point)) for point in product(*values.values())]
    return {
        ", ".join(f"{name}={format_level(value)}" for name, value in point.items()): point
        for point in points
    }


def _drop_empty_strata(draws: Draws, cells: list[Cell]) -> list[Cell]:
    """Drop the combinations of several `by` columns that no row has."""
    data = draws.get_data()
    columns = [np.asarray(data.get_table().columns[name]) for name in cells[0].selection]
    present = set(zip(*(column[data.rows.counts > 0].tolist() for column in columns)))
    return [cell for cell in cells if tuple(cell.selection.values()) in present] or cells


def _find_arm(arms: dict[str, Settings], against: Any) -> str:
    """Find the arm with this label, these values or, if one column is compared, this value."""
    for label, values in arms.items():
        if against in (label, values) or [against] == list(values.values()):
            return label
    raise create_unknown_name_error("arm in against=", against, arms)


def _pair_cells(cells: list[Cell], baseline: str | None, pairs: bool) -> list[Contrast]:
    indices: dict[str, dict[str, int]] = {}
    for index, cell in enumerate(cells):
        indices.setdefault(cell.stratum, {})[cell.arm] = index
    contrasts = []
    for stratum, arms in indices.items():
        first = min(arms.values()) if baseline is None else arms.get(baseline)
        if pairs:
            contrasts += [Contrast(j, i, stratum) for i, j in combinations(arms.values(), 2)]
        elif first is not None:
            contrasts += [Contrast(j, first, stratum) for j in arms.values() if j != first]
    return contrasts


def _pair_strata(cells: list[Cell], contrasts: list[Contrast]) -> list[Contrast]:
    """Compare each contrast with the same one in the first stratum."""
    first = cells[0].stratum
    references = [(c.arm, c.baseline) for c in contrasts if c.stratum == first]
    return [
        Contrast(c.arm, c.baseline, f"{c.stratum} vs {first}", references[i % len(references)])
        for i, c in enumerate(contrasts[len(references) :])
    ]


def _join_labels(label: str, stratum: str) -> str:
    return f"{label} | {stratum}" if stratum else label
