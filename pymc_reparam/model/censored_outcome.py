"""Read the columns of ``status=``, ``upper=`` and ``entry=`` as censoring codes and bounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.data.labels import find_affirmative_levels, match_levels, normalize_level
from pymc_reparam.data.table import Column, Table, factorize_column
from pymc_reparam.errors import format_values
from pymc_reparam.families.censoring import CENSORING, ENTRY, UPPER, Censoring
from pymc_reparam.families.family import Family


def resolve_status_event(table: Table, status: str, event: Any) -> Any:
    """Return the value of the column `status` that means an observed event.

    Every other value means right censoring, so a competing event gives a cause-specific hazard.
    """
    table.validate_labels(status)
    levels = factorize_column(table.columns[status])[0]
    found = f"status {status!r} has the values {format_values(levels)}"
    if event is None:
        if (affirmative := find_affirmative_levels(levels)) is None:
            raise ValueError(f"{found}; say which is the event, such as event={levels[-1]!r}.")
        return affirmative[0] if affirmative else None
    event = normalize_level(event)
    [index] = match_levels([event], levels)
    # A single level may be censoring alone, unless it is a misspelling of the event.
    is_misspelt = str(event).strip().casefold() == str(levels[0]).strip().casefold()
    if index < 0 and (len(levels) > 1 or is_misspelt):
        raise ValueError(f"{found}, and event={event!r} is not among them.")
    return event if index < 0 else levels[index]


def read_censoring(
    name: str, column: Column, table: Table, columns: Mapping[str, str], event: Any, family: Family
) -> tuple[Array, dict[str, Array]]:
    """Return a finite outcome for each row, and the auxiliary arrays of a censored family.

    `column` is the outcome `name`, and `columns` gives the column name of each role.
    """
    lower = Table({name: column}, table.labels, temporal=table.temporal).get_numbers(name)
    codes, outcome, auxiliary = np.full(len(table), Censoring.EXACT.value), lower, {}
    if "status" in columns:
        codes[~_read_status(table, columns["status"], event)] = Censoring.RIGHT
    if UPPER in columns:
        upper = _read_upper_bounds(name, lower, table, columns, codes == Censoring.RIGHT, family)
        codes[upper > lower] = Censoring.INTERVAL
        codes[(upper > lower) & (lower == family.support.lower)] = Censoring.LEFT
        codes[(upper > lower) & (upper >= family.support.upper)] = Censoring.RIGHT
        outcome = np.where(codes == Censoring.LEFT, upper, lower)
        auxiliary[UPPER] = np.where(codes == Censoring.INTERVAL, upper, outcome)
    outcome = family.encode_outcome(name, outcome, table)
    if ENTRY in columns:
        entry = auxiliary[ENTRY] = table.get_numbers(columns[ENTRY])
        label = f"entry {columns[ENTRY]!r}"
        _check_rows(table, entry < 0, f"{label} is negative", "Count time from an earlier origin.")
        has_upper_bound = (codes == Censoring.INTERVAL) | (codes == Censoring.LEFT)
        _check_rows(
            table,
            np.where(has_upper_bound, entry > lower, entry >= lower),
            f"{label} is not before the outcome {name!r}",
            "Count both from the same origin, and remove rows with no time at risk.",
        )
    return outcome, auxiliary | {CENSORING: codes}


def _read_status(table: Table, status: str, event: Any) -> Array:
    """Return whether each row's event was observed, in a training table or a later one."""
    levels, codes = factorize_column(table.columns[status])
    if find_affirmative_levels([event]) and find_affirmative_levels(levels) is not None:
        event = None
    event = resolve_status_event(table, status, event)
    return np.array([level == event for level in levels])[codes]


def _read_upper_bounds(
    name: str,
    lower: Array,
    table: Table,
    columns: Mapping[str, str],
    is_censored: Array,
    family: Family,
) -> Array:
    """Return each row's upper bound, which is `lower` if exact and inf if right-censored."""
    upper, label = table.get_numbers(columns[UPPER]), f"upper {columns[UPPER]!r}"
    _check_rows(
        table,
        np.isnan(lower),
        f"outcome {name!r} is missing",
        f"Write {family.support.lower:g} where only an upper bound is known, or remove the rows.",
    )
    _check_rows(
        table,
        upper < lower,
        f"{label} is below the outcome {name!r}",
        "The outcome is the lower end of the interval, and upper= is its upper end.",
    )
    if "status" not in columns:
        _check_rows(
            table,
            np.isnan(upper),
            f"{label} is missing",
            "Write np.inf where the outcome is right-censored, and the outcome where it is exact.",
        )
        return upper
    _check_rows(
        table,
        np.where(is_censored, (upper > lower) & np.isfinite(upper), np.isposinf(upper)),
        f"{label} contradicts status {columns['status']!r}",
        "A row with an event needs a finite upper bound, and a right-censored row has none.",
    )
    return np.where(is_censored, np.inf, np.fmax(upper, lower))


def _check_rows(table: Table, is_invalid: Array, problem: str, remedy: str) -> None:
    if is_invalid.any():
        raise ValueError(f"{problem} in {table.format_rows(is_invalid)}. {remedy}")
