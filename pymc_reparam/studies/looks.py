"""Interim analyses: which rows each look sees, and whether a rule stops the trial there."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

type Look = int | float | Callable[[Any], Any]
"""A row count, a fraction of the rows, or a function from the table to the table analysed."""
type Looks = Iterable[Look] | Mapping[Any, Look]


def parse_looks(looks: Looks | None) -> dict[Any, Look]:
    """Validate `looks` and return them by label."""
    if looks is None:
        return {}
    if not pd.api.types.is_list_like(looks, allow_sets=False):
        raise TypeError(f"looks must be a list such as [200, 400], or a dict, got {looks!r}.")
    values = [
        _parse_look(look) for look in (looks.values() if isinstance(looks, Mapping) else looks)
    ]
    if not values:
        raise ValueError("looks is empty; omit it to fit each table once.")
    labels = list(looks) if isinstance(looks, Mapping) else []
    for items, kind in ((values, int), (values, float), (labels, Real)):
        numbers: list[Any] = [item for item in items if isinstance(item, kind)]
        if any(earlier >= later for earlier, later in pairwise(numbers)):
            raise ValueError(f"looks must be strictly increasing, got {numbers}.")
    if isinstance(looks, Mapping):
        return dict(zip(looks, values))
    if set(map(type, values)) in ({int}, {float}):
        return dict(zip(values, values))
    return dict(enumerate(values, start=1))


def _parse_look(look: Any) -> Look:
    if callable(look):
        return look
    if isinstance(look, Real) and not isinstance(look, bool):
        number = float(look)
        if 0 < number <= 1 and not isinstance(look, Integral):
            return number
        if number >= 1 and number.is_integer():
            return int(number)
    raise ValueError(
        f"each of looks must be a positive row count, a fraction of the rows up to 1.0, or a "
        f"function of the table, got {look!r}."
    )


def count_rows(table: Any) -> int:
    return max(map(len, table.values())) if isinstance(table, Mapping) else len(table)


def select_look(table: Any, look: Look) -> Any:
    """Return the table that is analysed at `look`."""
    if callable(look):
        return look(table)
    total = count_rows(table)
    row_count = look if isinstance(look, int) else max(round(look * total), 1)
    if row_count > total:
        raise ValueError(
            f"looks includes {row_count:,} rows, but the simulated table has {total:,}. Simulate "
            f"more rows, or give fractions of the table, such as looks=[0.5, 1.0]."
        )
    if isinstance(table, Mapping):
        return {name: values[:row_count] for name, values in table.items()}
    return table[:row_count]


def find_stop(rules: Mapping[str, Callable[[pd.DataFrame], Any]], rows: pd.DataFrame) -> str | None:
    """Return the name of the first rule that holds for one look's result rows."""
    for name, rule in rules.items():
        result = np.asarray(rule(rows.copy(deep=False)))
        if result.size != 1 or result.dtype != bool:
            raise ValueError(
                f"the stop rule {name!r} must return one bool, got {result.size} values of type "
                f"{result.dtype}. Select one variable, or reduce with .all() or .any()."
            )
        if result.item():
            return name
    return None
