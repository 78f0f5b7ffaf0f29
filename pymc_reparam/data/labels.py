"""Normalization and validation of the text labels of factors and groupings."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_reparam.errors import format_values

MISSING_MARKERS = frozenset(
    {"na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "\\n"}
    | {".", "..", "-", "--", "---", "–", "—", "?", "#value!", "#div/0!", "#ref!", "#null!"}
)
"""Case-folded text that software and spreadsheets write for a missing value."""

_MISSING_NUMBER_MARKERS = frozenset(
    {"missing", "unknown", "unk", "refused", "nd", "n.d.", "nr", "error", "inf", "-inf"}
)
"""Valid labels in general, but missing values in a column that otherwise contains numbers."""

MAX_NUMERIC_LABELS = 24
"""The most distinct numbers that count as labels beside a word, as in grades K, 1, ..., 12."""

_NO_YES_PAIRS = [("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true")]
_NUMBER = re.compile(
    r"\s*[<>≤≥$€£(]?=?\s*[-+−]?[\d.,' \xa0]*\d[.,]?(?:[eE][-+]?\d+)?\s*[%$€£)]?\s*"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:[ap]m)?\s*(?:z|utc|[-+]\d\d:?\d\d)?"
_DATE = re.compile(
    rf"""\s*(?:(?:
        \d{{4}}([-/.])\d\d?\1\d\d? | \d\d?([-/.])\d\d?\2(?:\d\d|\d{{4}})
        | (?:19|20)\d\d[-/](?:0[1-9]|1[0-2])
        | \d\d?[-/ ]?{_MONTH}[-/, ]*\d{{2,4}} | {_MONTH}[ ]\d\d?,?[ ]\d{{4}}
    )(?:[T ]+{_TIME})? | {_TIME})\s*""",
    re.IGNORECASE | re.VERBOSE,
)
_OUTSIDE_SCRIPTS = re.compile(r"[^²³¹\u2070-\u209f]+")
_INVISIBLE = re.compile(r"[\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")


def normalize_level(level: Any) -> Any:
    """Convert a level to an int, a float or a str, so that 2, 2.0 and np.int8(2) are equal."""
    if isinstance(level, int | float | np.number | np.bool_):
        return int(level) if level == int(level) else float(level)
    return str(level)


def get_equivalence_key(level: Any) -> Any:
    """Return a key that is equal for all representations of one label.

    These are its Unicode forms, and a date with and without the time 00:00:00. Superscripts and
    subscripts are excluded from compatibility folding, which would equate "10²" and "102".
    """
    if not isinstance(level, str):
        return level
    if not level.isascii():
        level = _OUTSIDE_SCRIPTS.sub(lambda part: unicodedata.normalize("NFKC", part[0]), level)
    return level.removesuffix(" 00:00:00")


def get_similarity_key(level: Any) -> str:
    """Return a key that also ignores case, spacing, invisible characters and trailing stops."""
    text = get_equivalence_key(str(level))
    if not text.isascii():
        text = _INVISIBLE.sub("", text)
    return " ".join(text.casefold().split()).rstrip(" .。")


def normalize_labels(labels: Sequence[Any]) -> list[Any]:
    """Replace all Unicode forms of a label by one: NFKC if it occurs, otherwise NFC."""
    if all(label.isascii() for label in labels if isinstance(label, str)):
        return list(labels)
    keys = [get_equivalence_key(label) for label in labels]
    preferred: dict[Any, Any] = {}
    for label, key in zip(labels, keys):
        composed = unicodedata.normalize("NFC", label) if isinstance(label, str) else label
        if key not in preferred or composed == key:
            preferred[key] = composed
    return [preferred[key] for key in keys]


def match_levels(levels: Iterable[Any], known_levels: Iterable[Any]) -> list[int]:
    """Return the index of each level in `known_levels`, or -1 if no equivalent level is known."""
    levels, index = list(levels), {level: i for i, level in enumerate(known_levels)}
    if all(level in index for level in levels):
        return [index[level] for level in levels]
    by_key = {get_equivalence_key(level): i for level, i in index.items()}
    return [index.get(level, by_key.get(get_equivalence_key(level), -1)) for level in levels]


def describe_near_duplicates(levels: Iterable[Any]) -> str:
    """Describe the first two levels that have the same similarity key, or return ""."""
    first_by_key: dict[str, str] = {}
    for level in levels:
        if isinstance(level, str):
            first = first_by_key.setdefault(get_similarity_key(level), level)
            if first == level:
                continue
            if first.split() == level.split():
                difference = "spacing"
            elif first.casefold().split() == level.casefold().split():
                difference = "case"
            else:
                difference = "case, spacing, invisible characters or a trailing full stop"
            return f"{first!r} and {level!r} differ only in {difference}."
    return ""


def find_affirmative_levels(levels: list[Any]) -> list[Any] | None:
    """List the levels that mean yes, if all levels mean yes or no; otherwise return None."""
    by_spelling = {str(level).strip().casefold(): level for level in levels}
    for no, yes in _NO_YES_PAIRS:
        if by_spelling.keys() <= {no, yes} and len(by_spelling) == len(levels):
            return [by_spelling[yes]] if yes in by_spelling else []
    return None


def find_missing_markers(levels: Iterable[Any]) -> list[str]:
    """Return the levels that conventionally denote a missing value."""
    stripped = {level: level.strip().casefold() for level in levels if isinstance(level, str)}
    # In a factor coded "+" and "-", the minus sign is a level.
    exempt = {"-", "--"} if "+" in stripped.values() else set()
    markers = MISSING_MARKERS - exempt
    return [level for level, text in stripped.items() if text in markers]


def check_labels(name: str, levels: Sequence[Any]) -> None:
    """Raise a ValueError if `levels` contain missing-value markers or near duplicates."""
    if markers := find_missing_markers(levels):
        raise ValueError(
            f"column {name!r} contains {format_values(markers)}, text that usually marks a missing "
            f"value. Replace it with NaN, or read the file with na_values=. If it is a label, "
            f"give the column a categorical dtype."
        )
    if duplicates := describe_near_duplicates(levels):
        raise ValueError(
            f"in column {name!r}, {duplicates} Use one spelling for each level or, if they are "
            f"different levels, give the column a categorical dtype."
        )


def check_text_is_not_numeric(name: str, column: pd.Categorical, allow_labels: bool) -> None:
    """Raise a ValueError if most rows of `column` are dates or numbers stored as text.

    With `allow_labels`, a few repeated numbers beside a word, such as K, 1, 2, 3, are accepted.
    """
    levels = np.array([str(level) for level in column.categories.tolist()], object)
    is_date = np.array([_DATE.fullmatch(level) is not None for level in levels])
    is_number = np.array([_NUMBER.fullmatch(level) is not None for level in levels])
    if not (is_date | is_number).any():
        return
    row_counts = np.bincount(column.codes, minlength=len(levels))
    if row_counts[is_date].sum() > len(column) / 2:
        raise ValueError(
            f"column {name!r} holds dates or times as text ({format_values(levels[is_date], 3)}). "
            f"Parse it with pd.to_datetime and convert it to a number in the required unit. If "
            f"these are labels, write C({name}) or give the column a categorical dtype."
        )
    if row_counts[is_number].sum() <= len(column) / 2:
        return
    words = levels[~is_number]
    if allow_labels and _are_numeric_labels(words, row_counts[is_number], row_counts[~is_number]):
        return
    others = f", beside {format_values(words, 3)}" if len(words) else ""
    raise ValueError(
        f"column {name!r} holds numbers as text ({format_values(levels[is_number], 3)}{others}). "
        f"Convert it with pd.to_numeric, or read the file with the correct decimal= and "
        f"na_values=. If these are labels, give the column a categorical dtype."
    )


def _are_numeric_labels(words: Iterable[str], number_counts: Any, word_counts: Any) -> bool:
    """Distinguish a scale of labels from measurements with missing or mistyped values."""
    if not len(word_counts) or len(number_counts) > MAX_NUMERIC_LABELS:
        return False
    markers = MISSING_MARKERS | _MISSING_NUMBER_MARKERS
    if any(word.strip().casefold() in markers for word in words):
        return False
    # Labels repeat, and a word that is far rarer than the typical number is a data-entry error.
    is_repeated = len(number_counts) <= 4 or np.median(number_counts) >= 3
    return bool(is_repeated and word_counts.max() >= np.median(number_counts) / 5)
