"""Read any table into complete columns of numbers, booleans or `pd.Categorical`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.data.labels import (
    check_labels,
    check_text_is_not_numeric,
    match_levels,
    normalize_labels,
    normalize_level,
)
from pymc_reparam.errors import create_unknown_name_error, format_values

type Column = Array | pd.Categorical

_NUMERIC_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean"}
_TEMPORAL_KINDS = {"datetime64", "datetime", "date", "time", "timedelta64", "timedelta", "period"}


@dataclass(frozen=True)
class Table:
    """Validated columns with no missing values and no unused categories."""

    columns: dict[str, Column]
    labels: pd.Index
    """The index label of each retained row."""
    dropped: int = 0
    """The number of incomplete rows that were removed."""
    declared: frozenset[str] = frozenset()
    """The columns whose dtype declares their values to be labels, which are not validated."""
    ordered_levels: dict[str, list[Any]] = field(default_factory=dict)
    """All categories of each ordered categorical, including those without rows."""
    temporal: frozenset[str] = frozenset()
    """The columns of dates or times. They are stored as labels in chronological order."""

    def __len__(self) -> int:
        return len(self.labels)

    def take_rows(self, rows: Array) -> Table:
        """Return the table restricted to `rows`, an array of indices or a mask."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, labels=self.labels[rows])

    def format_rows(self, is_invalid: Array) -> str:
        """Format the number and the first labels of the rows selected by a mask."""
        row_count = int(np.sum(is_invalid))
        first_labels = format_values(self.labels[is_invalid][:3])
        return f"{row_count:,} row{'s' * (row_count != 1)} (first: {first_labels})"

    def get_numbers(self, name: str) -> Array:
        """Return column `name` as floats, or raise a ValueError if it is not numeric."""
        column = self.columns[name]
        if isinstance(column, pd.Categorical) and not pd.api.types.is_numeric_dtype(
            column.categories
        ):
            self.check_not_temporal(name)
            check_text_is_not_numeric(name, column, allow_labels=False)
            raise ValueError(
                f"column {name!r} must hold numbers, not {format_values(column.categories)}."
            )
        return np.asarray(column, float)

    def get_counts(self, name: str) -> Array:
        """Return column `name` as floats that are non-negative whole numbers."""
        return self.validate_counts(name, self.get_numbers(name))

    def validate_counts(self, name: str, values: Array) -> Array:
        """Return `values` rounded, or raise a ValueError if any is negative or fractional."""
        rounded = np.round(values)
        is_invalid = (rounded < 0) | (np.abs(values - rounded) > 1e-9)
        if is_invalid.any():
            raise ValueError(
                f"column {name!r} must hold whole numbers of 0 or more, but has "
                f"{format_values(values[is_invalid][:3])} in {self.format_rows(is_invalid)}."
            )
        return rounded

    def merge_equivalent_labels(self) -> Table:
        """Return the table with the Unicode forms of each label merged into one level."""
        columns, ordered_levels = dict(self.columns), dict(self.ordered_levels)
        for name, column in self.columns.items():
            if isinstance(column, pd.Categorical):
                labels, all_labels = column.categories.tolist(), ordered_levels.get(name, [])
                merged = normalize_labels(all_labels + labels)
                if merged == all_labels + labels:
                    continue
                if all_labels:
                    ordered_levels[name] = list(dict.fromkeys(merged[: len(all_labels)]))
                columns[name] = _create_categorical(
                    merged[len(all_labels) :],
                    column.codes,
                    sort=name not in self.declared,
                    ordered=bool(column.ordered),
                )
        return replace(self, columns=columns, ordered_levels=ordered_levels)

    def validate_labels(self, name: str) -> None:
        """Raise a ValueError if text column `name` has missing-value markers or near duplicates."""
        column = self.columns[name]
        if isinstance(column, pd.Categorical) and name not in self.declared:
            check_labels(name, column.categories.tolist())

    def check_not_temporal(self, name: str) -> None:
        """Raise a ValueError if column `name` holds dates or times, which have no unit."""
        if name in self.temporal:
            raise ValueError(
                f"column {name!r} holds dates or times. Convert it to a number in the required "
                f"unit, such as days: column / pd.Timedelta(days=1) for a duration, or "
                f"(column - origin) / pd.Timedelta(days=1) for dates. To use "
                f"the dates as labels, write C({name}) or (1 | {name})."
            )


def get_column_names(data: Any, index: bool = True) -> list[Any]:
    """Return the names of the columns of `data` and, with `index`, of its index levels."""
    dataframe = _wrap_dataframe(data)
    if not isinstance(dataframe, pd.DataFrame):
        return list(dataframe if isinstance(dataframe, Mapping) else dataframe.columns)
    names = dataframe.columns.tolist()
    if index:
        names += [name for name in dataframe.index.names if name is not None and name not in names]
    return names


def read_table(
    data: Any, names: Iterable[str], missing: str = "error", non_finite: Collection[str] = ()
) -> Table:
    """Read and validate the columns `names`; other columns are ignored.

    Parameters
    ----------
    data
        A pandas or polars DataFrame, or a dict of arrays.
    names
        Names of columns or of index levels.
    missing
        ``"error"`` or ``"drop"``, for rows with a missing or infinite value.
    non_finite
        Names of columns of floats that keep their NaN and infinite values, for the caller to check.

    Returns
    -------
    Table
        Its columns share no memory with `data`.
    """
    if missing not in ("error", "drop"):
        raise create_unknown_name_error("value of missing=", missing, ["error", "drop"])
    dataframe, names = _wrap_dataframe(data), list(dict.fromkeys(names))
    _check_column_names(names, get_column_names(dataframe))
    raw_columns = {name: _get_series(dataframe, name) for name in names}
    labels = _get_row_labels(dataframe, raw_columns)

    columns, temporal, is_complete = {}, set(), np.ones(len(labels), bool)
    for name, series in raw_columns.items():
        kind = pd.api.types.infer_dtype(series, skipna=True)
        if kind in _TEMPORAL_KINDS or series.dtype.kind in "mM":
            temporal.add(name)
            column, is_missing = _convert_dates(series)
        elif kind in _NUMERIC_KINDS or kind == "empty":
            column, is_missing = _convert_numbers(
                series, "floating" if name in non_finite else kind
            )
            is_missing = is_missing & (name not in non_finite)
        else:
            column, is_missing = _convert_labels(name, series)
        if missing == "error" and is_missing.any():
            raise ValueError(
                f"column {name!r} is missing or infinite in "
                f"{Table({}, labels).format_rows(is_missing)}. Impute or remove those rows; "
                f"the builders remove them with missing='drop'."
            )
        columns[name] = column
        is_complete &= ~is_missing
    if not is_complete.any():
        raise ValueError(f"no row is complete in the columns {format_values(names)}.")
    if not is_complete.all():
        columns = {name: column[is_complete] for name, column in columns.items()}
        labels = labels[is_complete]

    declared, ordered_levels = set(temporal), {}
    for name, column in columns.items():
        if isinstance(column, pd.Categorical):
            if isinstance(raw_columns[name].dtype, pd.CategoricalDtype):
                declared.add(name)
                if column.ordered:
                    ordered_levels[name] = list(map(normalize_level, column.categories.tolist()))
            if not np.bincount(column.codes, minlength=len(column.categories)).all():
                columns[name] = column.remove_unused_categories()
    dropped = len(is_complete) - len(labels)
    return Table(columns, labels, dropped, frozenset(declared), ordered_levels, frozenset(temporal))


def _wrap_dataframe(data: Any) -> Any:
    """Return `data` as a pandas or narwhals DataFrame or a mapping, without copying."""
    if isinstance(data, pd.DataFrame | Mapping | nw.DataFrame):
        return data
    dataframe = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(dataframe, nw.DataFrame):
        raise TypeError(
            f"data must be a pandas or polars DataFrame or a dict of arrays, "
            f"not {type(data).__name__}."
        )
    return dataframe


def _check_column_names(names: list[str], available: list[Any]) -> None:
    for name in names:
        if name not in available:
            raise create_unknown_name_error("column", name, available)
        if available.count(name) > 1:
            raise ValueError(f"the table has {available.count(name)} columns named {name!r}.")


def _get_series(dataframe: Any, name: str) -> pd.Series:
    if isinstance(dataframe, pd.DataFrame) and name not in dataframe.columns:
        return pd.Series(dataframe.index.get_level_values(name))
    column = dataframe[name]
    if isinstance(column, pd.Series):
        return column
    if isinstance(column, nw.Series):
        values = column.to_numpy()
        if isinstance(column.dtype, nw.Enum):
            return pd.Series(pd.Categorical(values, column.dtype.categories, ordered=True))
        return pd.Series(values, dtype="category" if column.dtype == nw.Categorical else None)
    if np.ndim(column) != 1:
        raise ValueError(f"column {name!r} must be one-dimensional, not {np.shape(column)}.")
    return pd.Series(column, copy=False)


def _get_row_labels(dataframe: Any, columns: Mapping[str, pd.Series]) -> pd.Index:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns differ in length: {lengths}.")
    if isinstance(dataframe, pd.DataFrame):
        labels = dataframe.index
    elif isinstance(dataframe, Mapping):
        labels = pd.RangeIndex(len(dataframe[next(iter(columns or dataframe))]) if dataframe else 0)
    else:
        labels = pd.RangeIndex(len(dataframe))
    if not len(labels):
        raise ValueError("the table has no rows.")
    return labels


def _convert_numbers(series: pd.Series, kind: str) -> tuple[Column, Array]:
    """Return a bool, int64 or float array, and the mask of missing or infinite values."""
    dtype = {"boolean": bool, "integer": np.int64}.get(kind, float)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        values = series.to_numpy().astype(dtype)
    elif dtype is float:
        values = series.to_numpy(float, copy=True, na_value=np.nan)
    else:
        return series.to_numpy(dtype, copy=True, na_value=0), series.isna().to_numpy()
    return values, ~np.isfinite(values)


def _convert_dates(series: pd.Series) -> tuple[Column, Array]:
    """Return an ordered categorical of ISO labels, and the mask of missing values."""
    codes, dates = pd.factorize(series, sort=True)
    labels = [
        # An instant has one label in every time zone.
        str(pd.Timestamp(date).tz_convert("UTC").tz_localize(None) if _has_zone(date) else date)
        for date in dates.tolist()
    ]
    labels = [label.removesuffix(" 00:00:00") for label in labels]
    return pd.Categorical.from_codes(codes, labels, ordered=True), codes < 0


def _has_zone(value: Any) -> bool:
    return hasattr(value, "astimezone") and value.tzinfo is not None


def _convert_labels(name: str, series: pd.Series) -> tuple[Column, Array]:
    """Return a categorical, and the mask of missing or blank values."""
    is_declared = isinstance(series.dtype, pd.CategoricalDtype)
    if is_declared:
        codes, labels = series.array.codes, series.dtype.categories.tolist()
    else:
        codes, distinct = pd.factorize(series)
        labels = distinct.tolist()
        if not all(isinstance(label, str) for label in labels):
            raise ValueError(
                f"column {name!r} mixes text with other values: {format_values(labels)}."
            )
    column = _create_categorical(
        labels, codes, not is_declared, is_declared and series.dtype.ordered
    )
    return column, column.codes < 0


def _create_categorical(
    labels: list[Any], codes: Array, sort: bool, ordered: bool
) -> pd.Categorical:
    """Return `labels[codes]`, with equal labels merged and blank ones missing."""
    levels = [x for x in dict.fromkeys(labels) if not isinstance(x, str) or x.strip()]
    index = {level: i for i, level in enumerate(sorted(levels) if sort else levels)}
    codes = np.array([*(index.get(label, -1) for label in labels), -1], np.int32)[codes]
    # Only text is sorted, and an index of objects is created several times faster than Arrow's.
    categories = pd.Index(list(index), object if sort else None, tupleize_cols=False)
    dtype = pd.CategoricalDtype(categories, ordered)
    return pd.Categorical.from_codes(codes, dtype=dtype, validate=False)


def factorize_column(column: Column) -> tuple[list[Any], Array]:
    """Return the distinct values of `column` in order, and the index of each row's value."""
    if isinstance(column, pd.Categorical):
        codes, levels = column.codes, column.categories
    elif column.dtype.kind == "i" and len(column) <= 2048:
        # For a short column, sorting is several times faster than building a hash table.
        ordered = np.sort(column)
        levels = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
        codes = levels.searchsorted(column)
    elif column.dtype.kind in "bi" and len(column):
        return _factorize_integers(column.astype(np.int64, copy=False))
    else:
        codes, levels = pd.factorize(column, sort=True)
    return [normalize_level(level) for level in levels.tolist()], codes


def _factorize_integers(column: Array) -> tuple[list[Any], Array]:
    lowest, highest = int(column.min()), int(column.max())
    if highest - lowest > len(column):
        codes, levels = pd.factorize(column, sort=True)
        return levels.tolist(), codes
    # Counting is faster than hashing if the range is small.
    offsets = column - lowest
    is_present = np.bincount(offsets) > 0
    codes = offsets if is_present.all() else (np.cumsum(is_present) - 1)[offsets]
    return (np.flatnonzero(is_present) + lowest).tolist(), codes


def get_level_codes(name: str, column: Column, known: Iterable[Any]) -> Array:
    """Return the index of each row's level in `known`; an unknown level is a ValueError."""
    known = list(known)
    levels, codes = factorize_column(column)
    indices = np.array(match_levels(levels, known))
    row_indices = indices[codes]
    if (indices < 0).any() and (row_indices < 0).any():
        unseen = [levels[code] for code in np.unique(codes[row_indices < 0])]
        raise ValueError(
            f"{name!r} has levels that the model has not seen: {format_values(unseen)}. "
            f"The known levels are {format_values(known)}."
        )
    return row_indices
