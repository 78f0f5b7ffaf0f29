"""Labels and numbers as a results table or a figure shows them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.posterior.comparisons import Cell, format_level

type Labels = Mapping[Any, str]
"""The text to show for a column, a level or an arm."""

_SCALE_TITLES = {"lor": "Log odds ratio", "rmst_difference": "RMST difference"}
_MAX_DECIMALS = 6


def get_label(value: Any, labels: Labels | None) -> str:
    """Return the text for a column or a level, on one line and without control characters."""
    text = format_level(value)
    text = str((labels or {}).get(value, (labels or {}).get(text, text)))
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def format_settings(settings: Mapping[str, Any], labels: Labels | None) -> str:
    """Name a combination of values. A single text level needs no column name."""
    [first, *others] = settings.values()
    is_self_explanatory = isinstance(first, str) and first.casefold() not in ("yes", "no", "y", "n")
    if not others and (is_self_explanatory or first in (labels or {})):
        return get_label(first, labels)
    return ", ".join(
        f"{get_label(n, labels)} = {get_label(x, labels)}" for n, x in settings.items()
    )


def format_arm(cell: Cell, labels: Labels | None) -> str:
    default = ", ".join(f"{name}={format_level(x)}" for name, x in cell.arm_values.items())
    is_text = len(cell.arm_values) == 1 and isinstance(next(iter(cell.arm_values.values())), str)
    if cell.arm in (labels or {}) or (cell.arm != default and not is_text):
        return get_label(cell.arm, labels)
    return format_settings(cell.arm_values, labels)


def format_scale(name: str, horizon: float | None = None) -> str:
    title = _SCALE_TITLES.get(name, name.replace("_", " ").capitalize())
    return title + format_horizon(name, horizon)


def format_horizon(scale_name: str, horizon: float | None) -> str:
    preposition = {"survival_difference": "at", "rmst_difference": "to"}.get(scale_name)
    return f" {preposition} time {horizon:,.10g}" if preposition and horizon else ""


def choose_decimals(lower: Array, upper: Array, minimum: int = 0) -> int:
    """Choose the decimals that show the typical interval's half-width to two digits."""
    widths = np.ravel(np.subtract(upper, lower))
    widths = widths[np.isfinite(widths) & (widths > 0)]
    decimals = 1 - int(np.floor(np.log10(np.median(widths) / 2))) if len(widths) else 2
    return max(decimals, minimum)


def format_number(value: float, decimals: int, is_positive: bool = False) -> str:
    """Format with a true minus sign. Values out of the range of `decimals` get an exponent."""
    if np.isnan(value):
        return "–"
    if is_positive and 0 < value < 0.5 * 10.0**-decimals and decimals <= _MAX_DECIMALS:
        return f"<{10.0**-decimals:.{decimals}f}"
    is_extreme = decimals > _MAX_DECIMALS or abs(value) >= 10.0 ** (10 if decimals == 0 else 6)
    text = f"{value:.2e}" if is_extreme else f"{value:z,.{decimals}f}"
    return text.replace("-", "−")


def format_probability(probability: float) -> str:
    """Draws cannot show that a probability is exactly 0 or 1."""
    if probability < 0.001 or probability > 0.999:
        return "<0.001" if probability < 0.5 else ">0.999"
    return f"{probability:.3f}"
