"""A forest plot of contrasts, laid out as a table with the intervals as one of its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.posterior.contrasts import Contrasts
from pymc_reparam.posterior.formatting import (
    Labels,
    choose_decimals,
    format_arm,
    format_number,
    format_scale,
    format_settings,
    get_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_ROWS = 200

# Lengths are in points.
_FONT_SIZE = 10
_LINE_HEIGHT = 12
_ROW_HEIGHT = 18
_GAP = 14
_AXES_WIDTH = 230
_LABEL_CHARACTERS, _HEADER_CHARACTERS = 42, 18
_INDENT = "    "


@dataclass(frozen=True)
class _Row:
    label: str
    contrast: int | None = None
    """The position in the table of contrasts; None for a heading."""
    is_bold: bool = False


@dataclass(frozen=True)
class _Column:
    header: str
    parts: list[list[str]]
    """Sub-columns that are each aligned to the right, with one text for each contrast."""


def plot_contrasts(result: Contrasts, *, labels: Labels | None = None) -> Figure:
    """Draw each contrast's median, central 50% and interval, beside its numbers.

    Ratios have a logarithmic axis. Subgroups get a heading for each variable and the counts of
    each arm. A hollow marker shows a contrast that rests on the prior, and an arrowhead an
    interval that extends beyond the axis.

    Parameters
    ----------
    result
        From :func:`contrasts`.
    labels
        The text to show for columns, levels and arms, such as ``{"sod": "Sphincter dysfunction"}``.

    Returns
    -------
    matplotlib.figure.Figure
        With one axes. Its size follows from the number of rows and the length of the labels.

    Examples
    --------
    >>> cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "y": [14, 22, 26, 29], "n": [50] * 4}
    >>> model = pr.factorial(cells, outcome="y", trials="n", factors=["A", "B"])
    >>> result = pr.contrasts(model, pr.sample(model, random_seed=1), scale="odds_ratio")
    >>> pr.plot_contrasts(result).axes[0].get_xscale()
    'log'
    """
    from matplotlib import pyplot

    if not isinstance(result, Contrasts):
        raise TypeError(f"result must come from contrasts, got a {type(result).__name__}.")
    table = result.table
    if len(table) > MAX_ROWS:
        raise ValueError(f"result has {len(table):,} contrasts; the limit is {MAX_ROWS}.")
    title, rows = _arrange_rows(result, labels)
    heights = np.array([_ROW_HEIGHT + _LINE_HEIGHT * row.label.count("\n") for row in rows])
    centres = heights.cumsum() - heights / 2
    positions = np.empty(len(table))
    for row, centre in zip(rows, centres):
        if row.contrast is not None:
            positions[row.contrast] = centre

    figure = pyplot.figure(layout="none")
    axes = figure.add_axes((0, 0, 1, 1))
    _draw_intervals(axes, result, positions)
    axes.set_ylim(heights.sum() + 4, -4)
    axes.set_yticks(centres, [row.label for row in rows], parse_math=False, fontsize=_FONT_SIZE)
    for tick, row in zip(axes.get_yticklabels(), rows):
        tick.set(ha="left", va="center", fontweight="bold" if row.is_bold else "normal")
    label_width = max(map(_measure_width, axes.get_yticklabels()))
    count_columns, estimate_column = _format_counts(result, labels), _format_estimates(result)
    left: float = _GAP
    for column in reversed(count_columns):
        left += _draw_column(axes, column, positions, 0, -left) + _GAP
    left += label_width
    axes.tick_params(axis="y", length=0, pad=left)
    right = _GAP + _draw_column(axes, estimate_column, positions, 1, _GAP)

    # The margins are known only once the text is measured, so the figure is sized last.
    headers = [column.header for column in (*count_columns, estimate_column)]
    top = 6 + _LINE_HEIGHT * max(header.count("\n") + 1 for header in headers)
    width = left + _AXES_WIDTH + right
    _draw_rule(axes, -left, right)
    if title:
        title = fill(title, int(width / 7))
        _draw_text(axes, title, (0, 1), (-left, top + 6), va="bottom", fontweight="bold")
        top += 6 + _LINE_HEIGHT * (title.count("\n") + 1)
    notes = _list_notes(table)
    _draw_text(axes, "\n".join(notes), (0, 0), (-left, -56), va="top", fontsize=_FONT_SIZE - 1.5)
    bottom, height = 56 + _LINE_HEIGHT * len(notes), heights.sum() + 8
    size = np.array([width + 2 * _GAP, bottom + height + top + _GAP])
    figure.set_size_inches(*size / 72)
    axes.set_position(
        tuple(np.array([left + _GAP, bottom, _AXES_WIDTH, height]) / np.tile(size, 2))
    )
    return figure


def _arrange_rows(result: Contrasts, labels: Labels | None) -> tuple[str, list[_Row]]:
    """Return the comparison, if all rows share it, and the rows with their headings."""
    comparisons, table = result.comparisons, result.table
    cells, entries = comparisons.cells, []
    repeats = len(table) // len(comparisons.contrasts)
    for index in range(len(table)):
        contrast = comparisons.contrasts[index // repeats]
        arm, baseline = cells[contrast.arm], cells[contrast.baseline]
        comparison = f"{format_arm(arm, labels)} vs {format_arm(baseline, labels)}"
        if result.category_labels:
            comparison += f": {get_label(table['category'].iloc[index], labels)}"
        variable = ", ".join(get_label(name, labels) for name in arm.stratum_values)
        level = ", ".join(get_label(value, labels) for value in arm.stratum_values.values())
        if contrast.reference_pair is not None:
            first = cells[contrast.reference_pair[0]].stratum_values
            level = " vs ".join(format_settings(x, labels) for x in (arm.stratum_values, first))
            variable = "Interaction"
        if variable and "has_interaction" in table and not table["has_interaction"].iloc[index]:
            variable += " *"
        entries.append((comparison, variable, level, index))
    if not any(variable for _, variable, _, _ in entries):
        return "", [_Row(_wrap_label(comparison, 0), index) for comparison, *_, index in entries]
    order = list(dict.fromkeys(comparison for comparison, *_ in entries))
    rows, depth = [], int(len(order) > 1)
    for comparison in order:
        rows += [_Row(_wrap_label(comparison, 0), is_bold=True)] * depth
        own = [entry for entry in entries if entry[0] == comparison]
        for variable, members in groupby(own, lambda entry: entry[1]):
            if variable:
                rows.append(_Row(_wrap_label(variable, depth), is_bold=not depth))
                rows += [_Row(_wrap_label(level, depth + 1), i) for *_, level, i in members]
            else:
                rows += [_Row(_wrap_label("Overall", depth), i, not depth) for *_, i in members]
    return "" if depth else order[0], rows


def _wrap_label(text: str, depth: int) -> str:
    indent = _INDENT * depth
    return fill(text, _LABEL_CHARACTERS, initial_indent=indent, subsequent_indent=indent)


def _format_counts(result: Contrasts, labels: Labels | None) -> list[_Column]:
    table, comparisons, columns = result.table, result.comparisons, []
    for side, generic in (("arm", "Arm"), ("baseline", "Reference")):
        if f"n_{side}" not in table:
            break
        arms = {
            format_arm(comparisons.cells[getattr(c, side)], labels) for c in comparisons.contrasts
        }
        name = fill(arms.pop() if len(arms) == 1 else generic, _HEADER_CHARACTERS)
        parts = [[f"{n:,}" for n in table[f"n_{side}"]]]
        if has_events := f"events_{side}" in table:
            parts.insert(0, [f"{events:,} /" for events in table[f"events_{side}"]])
        columns.append(_Column(f"{name}\n{'events / N' if has_events else 'N'}", parts))
    return columns


def _format_estimates(result: Contrasts) -> _Column:
    table, typical = result.table, _select_bounded(result.table)
    decimals = choose_decimals(typical["lower"].to_numpy(), typical["upper"].to_numpy())
    if result.is_ratio and decimals <= 3:
        decimals = 2
    parts = [
        [template.format(format_number(x, decimals, result.is_ratio)) for x in table[name]]
        for name, template in {"median": "{}", "lower": " ({} to", "upper": "{})"}.items()
    ]
    return _Column(f"{format_scale(result.scale)}\n({100 * result.prob:.10g}% CrI)", parts)


def _select_bounded(table: pd.DataFrame) -> pd.DataFrame:
    """Select the contrasts that the data bound, which set the axis limits and the decimals."""
    return table if table["rests_on_prior"].all() else table[~table["rests_on_prior"]]


def _list_notes(table: pd.DataFrame) -> list[str]:
    notes = ["Hollow marker: the estimate rests on the prior."] * bool(
        table["rests_on_prior"].any()
    )
    if "has_interaction" in table and (~table["has_interaction"] & (table["variable"] != "")).any():
        notes.append(
            "* The model has no interaction with this variable, so its levels cannot show one."
        )
    return notes


def _draw_intervals(axes: Axes, result: Contrasts, positions: Array) -> None:
    from matplotlib import ticker

    table, threshold = result.table, result.table["threshold"].iloc[0]
    bounded = _select_bounded(table)
    ends = np.array([*bounded["lower"], *bounded["upper"], result.null_value, threshold])
    ends = np.log(np.clip(ends, 1e-100, 1e100)) if result.is_ratio else ends
    limits = np.array([ends.min(), ends.max()]) + np.array([-0.05, 0.05]) * (np.ptp(ends) or 1)
    low, high = np.exp(limits) if result.is_ratio else limits
    axes.axvline(result.null_value, color="0.3", linewidth=0.8)
    if threshold != result.null_value:
        axes.axvline(threshold, color="0.3", linewidth=0.8, linestyle="--")
    if "variable" in table and (table["variable"] == "").sum() == 1:
        axes.axvline(table["median"].iloc[0], color="C0", linewidth=0.8, linestyle=":")
    quartiles = np.quantile(result.draws.values, [0.25, 0.75], axis=(0, 1))
    for bounds, width in (([table["lower"], table["upper"]], 1.2), (quartiles, 3.5)):
        start, stop = np.clip(bounds, low, high)
        axes.hlines(positions, start, stop, "C0", linewidth=width)
    for is_cut, edge, marker in (
        (table["lower"] < low, low, "<"),
        (table["upper"] > high, high, ">"),
    ):
        axes.plot(
            [edge] * is_cut.sum(), positions[is_cut], f"C0{marker}", markersize=5, clip_on=False
        )
    faces = np.where(table["rests_on_prior"], "white", "C0").tolist()
    medians = np.clip(table["median"], low, high)
    axes.scatter(medians, positions, 45, clip_on=False, facecolors=faces, edgecolors="C0", zorder=3)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    if result.is_ratio:
        axes.set_xscale("log")
        steps = (1, 1.5, 2, 3, 5, 7) if high < 6 * low else (1, 2, 5) if high < 200 * low else (1,)
        locator = (
            ticker.MaxNLocator(5) if high < 3 * low else ticker.LogLocator(subs=steps, numticks=6)
        )
        axes.xaxis.set(major_locator=locator, minor_locator=ticker.NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(low, high)
    axes.tick_params(axis="x", labelsize=_FONT_SIZE)
    axes.grid(False)
    axes.spines[["top", "left", "right"]].set_visible(False)
    name = format_scale(result.scale, result.horizon)
    name = name if name[1].isupper() else name.lower()
    axes.set_xlabel(
        f"{table['kind'].iloc[0].title()} {name}\n"
        f"median, 50% and {100 * result.prob:.10g}% interval",
        fontsize=_FONT_SIZE,
    )


def _draw_column(axes: Axes, column: _Column, positions: Array, side: int, offset: float) -> float:
    """Draw a column `offset` points from the left (0) or right (1) edge, and return its width."""
    header = _draw_text(axes, column.header, (side, 1), (0, 4), ha="center", va="bottom")
    parts = [
        [
            _draw_text(axes, text, (side, y), (0, 0), "data", ha="right")
            for text, y in zip(part, positions)
        ]
        for part in column.parts
    ]
    # Digits have equal widths, so only the longest texts need measuring.
    widths = [
        4 + max(map(_measure_width, sorted(part, key=lambda text: len(text.get_text()))[-3:]))
        for part in parts
    ]
    width = max(sum(widths), _measure_width(header))
    centre = offset + (width / 2 if side else -width / 2)
    header.set_x(centre)
    for part, edge in zip(parts, centre - sum(widths) / 2 + np.cumsum(widths)):
        for text in part:
            text.set_x(edge)
    return width


def _draw_text(
    axes: Axes,
    text: str,
    anchor: tuple[float, float],
    offset: tuple[float, float],
    y_coordinates: str = "axes fraction",
    **style: Any,
) -> Any:
    defaults: dict[str, Any] = {"fontsize": _FONT_SIZE, "va": "center", "parse_math": False}
    return axes.annotate(
        text,
        anchor,
        offset,
        ("axes fraction", y_coordinates),
        "offset points",
        annotation_clip=False,
        **defaults | style,
    )


def _draw_rule(axes: Axes, left: float, right: float) -> None:
    """Draw the line under the headers, between these offsets from the edges of the axes."""
    ends: Sequence[float] = (left / _AXES_WIDTH, 1 + right / _AXES_WIDTH)
    axes.plot(ends, (1, 1), color="0.3", linewidth=0.8, clip_on=False, transform=axes.transAxes)


def _measure_width(text: Any) -> float:
    return float(text.get_window_extent().width * 72 / text.get_figure().dpi)
