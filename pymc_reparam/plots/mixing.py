"""Plots of a `compare_mixing` result."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pymc_reparam._typing import Array
from pymc_reparam.diagnostics import convergence
from pymc_reparam.diagnostics.mixing import MixingComparison
from pymc_reparam.errors import create_unknown_name_error, validate_count
from pymc_reparam.plots.common import create_panel_grid, escape_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_SCATTER_POINTS = 2000


def _validate_result(result: MixingComparison) -> MixingComparison:
    if not isinstance(result, MixingComparison):
        raise TypeError(f"result must come from compare_mixing, got a {type(result).__name__}.")
    return result


def _select_lowest_ess(
    result: MixingComparison, sampler: str | None, var_names: str | Sequence[str] | None, most: int
) -> dict[str, tuple[list[str], Array, Array]]:
    """Return, by title, the labels, draws and ESS of each model's lowest-ESS parameters."""
    validate_count("most", most)
    samplers = list(_validate_result(result).table["sampler"].unique())
    if (sampler := sampler or samplers[0]) not in samplers:
        raise create_unknown_name_error("sampler", sampler, samplers)
    panels = {}
    for model, free in result.free.items():
        posterior = result.draws[model, sampler].posterior.to_dataset()
        selected = [var_names] if isinstance(var_names, str) else var_names or free
        for name in selected:
            if name not in posterior.data_vars:
                raise create_unknown_name_error(
                    f"variable of model {model!r},", name, posterior.data_vars
                )
        labels, draws = convergence.flatten_variables(posterior, selected)
        ess = convergence.compute_bulk_ess(draws)
        indices = np.sort(np.argsort(ess)[:most])
        panels[escape_text(f"{model}, {sampler}")] = (
            [escape_text(labels[i]) for i in indices],
            draws[indices],
            np.nan_to_num(ess[indices]),
        )
    return panels


def plot_traces(
    result: MixingComparison,
    sampler: str | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    most: int = 6,
    draws: int = 500,
) -> Figure:
    """Plot each model's traces in a column, with the bulk ESS of the whole run.

    Parameters
    ----------
    result
        From :func:`compare_mixing`.
    sampler
        By default the first.
    var_names
        By default each model's free variables.
    most
        Where there are more parameters than this, those with the lowest ESS are shown.
    draws
        How many of each chain's first draws to show.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> model = pr.factorial(pr.simulate_factorial({"A": 1}, rows=99), outcome="Y", factors=["A"])
    >>> len(pr.plot_traces(pr.compare_mixing({"trial": model}, samplers="auto")).axes)
    2
    """
    validate_count("draws", draws)
    panels = _select_lowest_ess(result, sampler, var_names, most)
    row_count = max(len(labels) for labels, _, _ in panels.values())
    figure, axes = create_panel_grid(row_count, len(panels), (4, 1.4))
    for column, (title, (labels, values, ess)) in zip(axes.T, panels.items()):
        for panel, label, chains, ess_value in zip(column, labels, values, ess):
            panel.plot(chains[:, :draws].T, linewidth=0.5, alpha=0.8)
            panel.set_title(f"{label}: ESS {ess_value:,.0f}", fontsize="medium")
            panel.margins(x=0)
        column[0].set_title(f"{title}\n{column[0].get_title()}", fontsize="medium")
        column[len(labels) - 1].set_xlabel("draw")
        for panel in column[len(labels) :]:
            panel.set_axis_off()
    return figure


def plot_pairs(
    result: MixingComparison,
    sampler: str | None = None,
    *,
    var_names: str | Sequence[str] | None = None,
    most: int = 4,
) -> Figure:
    """Plot each model's pairs of parameters, with their correlations in the upper triangle.

    Parameters
    ----------
    result, sampler, var_names, most
        As in :func:`plot_traces`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> model = pr.factorial(pr.simulate_factorial({"A": 1}, rows=99), outcome="Y", factors=["A"])
    >>> len(pr.plot_pairs(pr.compare_mixing({"trial": model}, samplers="auto")).axes)
    4
    """
    from matplotlib import colormaps, pyplot

    panels = _select_lowest_ess(result, sampler, var_names, most)
    side_inches = 1.4 + 1.1 * max(len(labels) for labels, _, _ in panels.values())
    figure = pyplot.figure(figsize=(side_inches * len(panels), side_inches), layout="constrained")
    subfigures = figure.subfigures(1, len(panels), squeeze=False)[0]
    for subfigure, (title, (labels, values, _)) in zip(subfigures, panels.items()):
        subfigure.suptitle(title)
        pooled = values.reshape(len(values), -1)
        with np.errstate(all="ignore"):
            correlations = np.atleast_2d(np.corrcoef(pooled))
        thinned = pooled[:, :: -(-pooled.shape[1] // _MAX_SCATTER_POINTS)]
        axes = subfigure.subplots(len(labels), len(labels), squeeze=False)
        for (i, j), panel in np.ndenumerate(axes):
            if i == j:
                panel.hist(pooled[i], 30, color="0.6")
            elif i > j:
                panel.scatter(thinned[j], thinned[i], 2, alpha=0.25, linewidths=0, rasterized=True)
            else:
                panel.set_facecolor(colormaps["RdBu_r"](0.5 + 0.35 * correlations[i, j]))
                panel.text(
                    0.5,
                    0.5,
                    f"{correlations[i, j]:.2f}",
                    ha="center",
                    va="center",
                    transform=panel.transAxes,
                )
            panel.locator_params(nbins=3)
            panel.tick_params(labelsize="x-small")
            if i < len(labels) - 1:
                panel.set_xticks([])
            if j or not i:
                panel.set_yticks([])
        for label, left, bottom in zip(labels, axes[:, 0], axes[-1]):
            left.set_ylabel(label.replace("[", "\n[", 1), fontsize="small")
            bottom.set_xlabel(label.replace("[", "\n[", 1), fontsize="small")
    return figure


def plot_ess(result: MixingComparison, measure: str = "ess_bulk") -> Figure:
    """Plot the lowest ESS as bars, for each sampler and model.

    Parameters
    ----------
    result
        From :func:`compare_mixing`.
    measure
        ``"ess_bulk"``, ``"ess_tail"``, ``"ess_bulk_reported"`` or ``"ess_per_second"``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> model = pr.factorial(pr.simulate_factorial({"A": 1}, rows=99), outcome="Y", factors=["A"])
    >>> pr.plot_ess(pr.compare_mixing({"trial": model}, samplers="auto")).axes[0].get_title()
    'auto'
    """
    table = _validate_result(result).table
    if measure not in (measures := [name for name in table.columns if name.startswith("ess")]):
        raise create_unknown_name_error("measure", measure, measures)
    groups = table.groupby("sampler", sort=False)
    figure, axes = create_panel_grid(len(groups), 1, (6, 0.5 + 0.3 * len(result.free)), sharex=True)
    for panel, (sampler, rows) in zip(axes[:, 0], groups):
        positions = range(len(rows))
        bars = panel.barh(positions, rows[measure], color=[f"C{i}" for i in positions])
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_yticks(positions, map(escape_text, rows["model"]))
        panel.set(title=sampler, ylim=(len(rows) - 0.4, -0.6), xmargin=0.15)
    axes[-1, 0].set_xlabel(f"{measure}, minimum over the parameters")
    return figure
