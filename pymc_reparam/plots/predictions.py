"""Predicted curves with their credible bands, over the fitted data."""

from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from pymc_reparam._typing import Array
from pymc_reparam.data.aggregation import merge_identical_rows
from pymc_reparam.data.table import factorize_column, get_level_codes
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.families.censoring import get_censoring
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.plots.common import create_panel_grid, escape_text
from pymc_reparam.posterior.comparisons import (
    create_comparisons,
    create_group_column_error,
    find_levels,
)
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.estimation import compute_cell_means
from pymc_reparam.posterior.evaluation import ParameterValues, create_row_function
from pymc_reparam.posterior.formatting import Labels, get_label
from pymc_reparam.posterior.observed import compute_kaplan_meier
from pymc_reparam.posterior.scales import (
    compute_survival,
    create_outcome_scale,
    is_time_to_event,
    repeat_at_times,
)
from pymc_reparam.posterior.standardization import (
    WeightedRows,
    compute_weighted_means,
    get_row_weights,
)
from pymc_reparam.posterior.summary import validate_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CURVES = 20
MAX_LEVELS = 100

_GRID_SIZE = 50
_BIN_COUNT = 8
_MAX_DRAWS = 1000
_CURVE_COST = 16
"""A curve has many points, so the cubature pays at fewer rows than in one contrast."""
_MAX_ROWS = 2000
"""The most rows of each curve that are averaged over or drawn as points."""


@dataclass(frozen=True)
class _Split:
    """A division of the fitted rows by the column `by`."""

    values: list[Any]
    """The column's levels or, if it is continuous, the median of each tertile."""
    codes: Array


@limit_blas_threads()
def plot_predictions(
    model: ReparamModel,
    idata: xr.DataTree,
    x: str,
    *,
    by: str | None = None,
    prob: float = 0.95,
    labels: Labels | None = None,
) -> Figure:
    """Plot the predicted outcome against a predictor, with credible bands, over the data.

    A curve is the mean prediction of the fitted rows if all had that value of `x`, as in a
    marginal contrast. An ordinal or categorical outcome has a curve for each category.

    For a time to event, a curve is the mean survival of the rows with one level of `x` or `by`,
    and is drawn over their Kaplan-Meier estimate.

    Parameters
    ----------
    model, idata
        A model and its draws.
    x
        A predictor: a number gives curves, and a factor gives points with intervals. For a time
        to event, the time column, or a column with one survival curve for each level or tertile.
    by
        A column of the model, with one curve for each level. A continuous one is split into
        tertiles.
    prob
        The probability of the equal-tailed bands.
    labels
        The text to show for columns and levels.

    Returns
    -------
    matplotlib.figure.Figure
        Dots are the data: single rows of a continuous outcome, and otherwise means within
        bins, with areas that increase with their sizes.

    Examples
    --------
    >>> model = pr.regression("y ~ x", {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.4, 3.9, 5.2]})
    >>> pr.plot_predictions(model, pr.sample(model, random_seed=1), "x").axes[0].get_xlabel()
    'x'
    """
    validate_probability(prob)
    draws = Draws.from_datatree(model, idata)
    step = ceil(len(draws) / _MAX_DRAWS)
    draws = replace(draws, dataset=draws.dataset.isel(draw=slice(None, None, step)))
    if by is not None:
        _check_column("by", by, model.encoder.list_columns())
    if by == x:
        raise ValueError(f"x and by must be different columns, got {x!r} for both.")
    if is_time_to_event(model.encoder.response.family):
        return _plot_survival(draws, x, by, prob, labels)
    return _plot_means(draws, x, by, prob, labels)


def _check_column(role: str, name: Any, known: list[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise create_unknown_name_error(f"column of the model in {role}=", name, known)


def _split_rows(draws: Draws, name: str | None) -> _Split:
    table = draws.get_data().get_table()
    if name is None:
        return _Split([None], np.zeros(len(table), int))
    if find_levels(draws, name) is None:
        numbers = pd.Series(table.get_numbers(name))
        codes = pd.factorize(pd.qcut(numbers, 3, labels=False, duplicates="drop"), sort=True)[0]
        return _Split(numbers.groupby(codes).median().tolist(), codes)
    levels, codes = factorize_column(table.columns[name])
    if len(levels) > MAX_CURVES:
        raise ValueError(f"{name!r} has {len(levels):,} levels; the limit is {MAX_CURVES} curves.")
    return _Split(levels, codes)


def _sample_rows(codes: Array) -> Array:
    """Select at most `_MAX_ROWS` rows for each code; the error is far below a line's width."""
    order = np.random.default_rng(0).permutation(len(codes))
    return np.sort(order[pd.Series(order).groupby(codes[order]).cumcount() < _MAX_ROWS])


def _plot_means(draws: Draws, x: str, by: str | None, prob: float, labels: Labels | None) -> Figure:
    encoder, data = draws.model.encoder, draws.get_data()
    family, table = encoder.response.family, data.get_table()
    _check_column("x", x, encoder.list_columns())
    if x not in encoder.list_columns(False):
        raise create_group_column_error("x", x, encoder)
    split, levels = _split_rows(draws, by), draws.reference.levels.get(x)
    if levels is not None and len(levels) > MAX_LEVELS:
        raise ValueError(f"x={x!r} has {len(levels):,} levels; the limit is {MAX_LEVELS}.")
    if levels is None:
        coordinates = table.get_numbers(x)
        grid = np.linspace(coordinates.min(), coordinates.max(), _GRID_SIZE)
    else:
        coordinates, grid = get_level_codes(x, table.columns[x], levels), np.arange(len(levels))
    compare = {x: levels or grid.tolist()}
    strata = {} if by is None else {by: split.values}
    comparisons = create_comparisons(draws, compare, by=strata, marginal=True)
    index = _sample_rows(split.codes)
    sample = replace(
        draws, data=replace(data, table=table.take_rows(index), rows=data.rows.take_rows(index))
    )
    scale = replace(create_outcome_scale(family), cost=_CURVE_COST)
    with np.errstate(all="ignore"):
        means = compute_cell_means(sample, comparisons, scale, check_prior=False).values
    # A nested factor has no cell for some combinations, which stay NaN.
    bands = np.full((3, len(split.values), len(grid), means.shape[2]), np.nan)
    cells = comparisons.cells
    curves = [split.values.index(cell.stratum_values.get(by or "")) for cell in cells]
    points = [compare[x].index(cell.arm_values[x]) for cell in cells]
    bands[:, curves, points] = np.quantile(means, [0.5, (1 - prob) / 2, (1 + prob) / 2], axis=0)

    outcome, weights = get_label(encoder.response.outcome.text, labels), get_row_weights(draws)
    totals = (data.rows.get_or_default("weights") * data.rows.outcome)[:, None]
    curve_labels = [_format_curve(value, labels) for value in split.values]
    if scale.categories:
        totals = weights[:, None] * (data.rows.outcome[:, None] == np.arange(len(scale.categories)))
        panel_titles = [f"{get_label(by, labels)}: {text}" if by else "" for text in curve_labels]
        series = [get_label(category, labels) for category in scale.categories]
        legend_title, y_label = outcome, "Probability"
    else:
        panel_titles, series = [""], curve_labels
        legend_title = "" if by is None else get_label(by, labels)
        y_label = f"{family.mean_name.capitalize()} of {outcome}"
        if encoder.response.exposure is not None:
            y_label += f" per unit of {get_label(encoder.response.exposure, labels)}"
    figure, panels = _create_panels(panel_titles, get_label(x, labels), y_label)
    colours = _choose_colours(len(series), is_ordered=family.intercept_parameter is not None)
    shows_rows = family.is_continuous and levels is None
    # The outcome of a censored row is a bound, so neither it nor a mean of it is an observation.
    is_censored = get_censoring(data.rows).any()
    for curve, category in np.ndindex(len(split.values), bands.shape[3]):
        panel, position = (panels[curve], category) if scale.categories else (panels[0], curve)
        shift = 0 if levels is None else 0.7 * ((position + 0.5) / len(series) - 0.5)
        _draw_band(
            panel, grid + shift, bands[:, curve, :, category], colours[position], levels is None
        )
        rows = index[split.codes[index] == curve] if shows_rows else split.codes == curve
        observed = coordinates[rows], totals[rows, category], weights[rows]
        if not is_censored:
            _draw_data(panel, *observed, shift, colours[position], shows_rows, levels is not None)
    if levels is not None:
        texts = [fill(get_label(level, labels), 24) for level in levels]
        do_labels_overlap = len(levels) * max(map(len, texts)) > 50
        style: Any = (
            {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if do_labels_overlap else {}
        )
        for panel in panels:
            panel.set_xticks(grid, texts, parse_math=False, **style)
            panel.set_xlim(-0.6, len(levels) - 0.4)
    caption = f"Posterior median and {100 * prob:.10g}% interval"
    caption += "" if is_censored else "; dots: observed"
    _add_legend(figure, series if len(series) > 1 else [], colours, legend_title, caption)
    return figure


def _plot_survival(
    draws: Draws, x: str, by: str | None, prob: float, labels: Labels | None
) -> Figure:
    encoder, rows = draws.model.encoder, draws.get_data().rows
    time_name = encoder.response.outcome.text
    _check_column("x", x, [time_name, *encoder.list_columns()])
    curve_name, panel_name = (by, None) if x == time_name else (x, by)
    curves, panel_split = _split_rows(draws, curve_name), _split_rows(draws, panel_name)
    titles = _label_split(draws, panel_name, panel_split, labels)
    titles = [f"{get_label(panel_name, labels)}: {text}" if panel_name else "" for text in titles]
    figure, panels = _create_panels(titles, get_label(time_name, labels), "Survival probability")
    colours, values = _choose_colours(len(curves.values)), ParameterValues.from_draws(draws)
    create_function = partial(create_row_function, values, quantity=compute_survival)
    for panel, curve in np.ndindex(len(panels), len(curves.values)):
        index = np.flatnonzero(
            (panel_split.codes == panel) & (curves.codes == curve) & (rows.counts > 0)
        )
        if not len(index):
            continue
        steps = compute_kaplan_meier(rows.take_rows(index))
        panels[panel].step(*steps, where="post", color=colours[curve], linewidth=0.9)
        sample = rows.take_rows(index[_sample_rows(np.zeros(len(index)))])
        sample = merge_identical_rows(replace(sample, outcome=np.zeros(len(sample))))
        times = np.linspace(0, 1, _GRID_SIZE) ** 1.5 * steps[0][-1]
        weights = sparse.kron(
            [sample.counts / sample.counts.sum()], sparse.eye_array(len(times)), "csr"
        )
        batch = WeightedRows(repeat_at_times(sample, times), weights)
        survival = compute_weighted_means(batch, values, create_function, _CURVE_COST)[..., 0]
        band = np.quantile(survival, [0.5, (1 - prob) / 2, (1 + prob) / 2], axis=0)
        _draw_band(panels[panel], times, band, colours[curve], is_curve=True)
    for axes in panels:
        axes.set(xlim=(0, None), ylim=(0, 1.02))
    series = _label_split(draws, curve_name, curves, labels) if curve_name else []
    caption = f"Posterior median and {100 * prob:.10g}% interval; steps: Kaplan-Meier"
    _add_legend(figure, series, colours, get_label(curve_name or "", labels), caption)
    return figure


def _label_split(draws: Draws, name: str | None, split: _Split, labels: Labels | None) -> list[str]:
    """Label each part by its level or, for a tertile, by its range."""
    if name is None or find_levels(draws, name) is not None:
        return [_format_curve(value, labels) for value in split.values]
    parts = pd.Series(draws.get_data().get_table().get_numbers(name)).groupby(split.codes)
    return [f"{part.min():.4g} to {part.max():.4g}" for _, part in parts]


def _format_curve(value: Any, labels: Labels | None) -> str:
    return get_label(float(f"{value:.4g}") if isinstance(value, float) else value, labels)


def _create_panels(titles: list[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    column_count = min(len(titles), 3 if len(titles) != 4 else 2)
    size = (5.6, 3.8) if len(titles) == 1 else (3.2, 2.9)
    figure, grid = create_panel_grid(
        ceil(len(titles) / column_count), column_count, size, sharey=True
    )
    for unused in grid.flat[len(titles) :]:
        unused.remove()
    panels = list(grid.flat[: len(titles)])
    for panel, title in zip(panels, titles):
        panel.set_title(escape_text(fill(title, 36)), fontsize="medium")
        panel.set_xlabel(escape_text(fill(x_label, int(11 * size[0]))))
        panel.spines[["top", "right"]].set_visible(False)
    for panel in grid[:, 0]:
        panel.set_ylabel(escape_text(fill(y_label, int(11 * size[1]))))
    return figure, panels


def _choose_colours(count: int, is_ordered: bool = False) -> list[Any]:
    from matplotlib import colormaps

    if is_ordered or count > 20:
        return list(colormaps["viridis"](np.linspace(0, 0.9, count)))
    return [f"C{i}" if count <= 10 else colormaps["tab20"](i) for i in range(count)]


def _draw_band(axes: Axes, grid: Array, band: Array, colour: Any, is_curve: bool) -> None:
    median, lower, upper = band
    if is_curve:
        axes.fill_between(grid, lower, upper, color=colour, alpha=0.18, linewidth=0)
        axes.plot(grid, median, color=colour)
    else:
        axes.vlines(grid, lower, upper, color=colour)
        axes.plot(grid, median, "_", color=colour, markersize=11, markeredgewidth=2)


def _draw_data(
    axes: Axes,
    coordinates: Array,
    totals: Array,
    weights: Array,
    shift: float,
    colour: Any,
    shows_rows: bool,
    is_factor: bool,
) -> None:
    """Draw single rows, or the mean outcome within each level or each quantile bin."""
    frame = pd.DataFrame({"x": coordinates * weights, "y": totals, "weight": weights})[weights > 0]
    if not shows_rows:
        bins = pd.Series(coordinates)[weights > 0]
        if not is_factor and bins.nunique() > 2 * _BIN_COUNT:
            bins = pd.qcut(bins, _BIN_COUNT, labels=False, duplicates="drop")
        frame = frame.groupby(bins).sum()
    size, alpha = 10, min(0.6, 8 / np.sqrt(len(frame) + 1))
    if not shows_rows:
        size, alpha = 8 + 36 * frame["weight"] / frame["weight"].max(), 0.75
    x, y = frame["x"] / frame["weight"] + shift, frame["y"] / frame["weight"]
    axes.scatter(x, y, size, color=colour, alpha=alpha, linewidths=0, zorder=3)


def _add_legend(
    figure: Figure, series: list[str], colours: list[Any], title: str, caption: str
) -> None:
    """Add the caption, and a legend in a margin by which the figure is widened."""
    from matplotlib.lines import Line2D

    figure.supxlabel(caption, fontsize="small", color="0.35")
    if not series:
        return
    legend = figure.legend(
        [Line2D([], [], color=colour) for colour in colours],
        [escape_text(fill(text, 28)) for text in series],
        title=escape_text(fill(title, 28)),
        loc="outside right upper",
        frameon=False,
        alignment="left",
        ncols=ceil(sum(len(text) // 28 + 1 for text in series) / 16),
    )
    width, height = figure.get_size_inches()
    figure.set_size_inches(width + legend.get_window_extent().width / figure.dpi, height)
