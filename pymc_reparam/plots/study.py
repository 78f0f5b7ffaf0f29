"""Plots of a study's results."""

from collections.abc import Sequence
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.plots.common import create_panel_grid, escape_text
from pymc_reparam.studies.performance import (
    ess_ratios,
    get_scenario_columns,
    get_stop_rules,
    has_looks,
    list_looks,
    select_mixing_rows,
    summarize_study,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXIS_LABELS = {
    "mean_sd": "mean posterior sd",
    "coverage": "coverage of the 90% interval",
    "type_1_error": "type I error",
    "expected_size": "expected size",
}
_UNBOUNDED_MEASURES = ("bias", "mean_sd", "expected_size")
"""Every other measure is a proportion."""
_Z_SCORE = 2
_REFERENCE_STYLE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 0.8}
_PROBABILITY_LIMITS = (-0.02, 1.02)


def plot_r_hat(study: pd.DataFrame) -> Figure:
    """Plot the distribution of R-hat over the replicates, for each model and variable.

    Parameters
    ----------
    study
        From :func:`run_study`. Its free variables are shown, if it includes them.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> simulate = lambda rng: pr.simulate_factorial({"A": 1}, rows=99, random_seed=rng)
    >>> build = lambda trial: pr.factorial(trial, outcome="Y", factors=["A"])
    >>> study = pr.run_study(simulate, {"trial": build}, replicates=2, cores=1)
    >>> pr.plot_r_hat(study).axes[0].get_xlabel()
    'R-hat'
    """
    rows = select_mixing_rows(study)
    return _plot_distributions(rows["r_hat"], rows["model"] + ": " + rows["variable"], "R-hat", 1)


def plot_ess_ratios(study: pd.DataFrame, model: str, baseline: str) -> Figure:
    """Plot the distribution over the replicates of one model's bulk ESS divided by another's.

    Parameters
    ----------
    study, model, baseline
        As in :func:`ess_ratios`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> simulate = lambda rng: pr.simulate_factorial({"A": 1}, rows=99, random_seed=rng)
    >>> build = lambda trial: pr.factorial(trial, outcome="Y", factors=["A"])
    >>> study = pr.run_study(simulate, {"one": build, "two": build}, replicates=2, cores=1)
    >>> pr.plot_ess_ratios(study, "two", "one").axes[0].get_xlabel()
    'bulk ESS of two / bulk ESS of one'
    """
    ratios = ess_ratios(study, model, baseline)
    axis_label = escape_text(f"bulk ESS of {model} / bulk ESS of {baseline}")
    return _plot_distributions(ratios["ratio"], ratios["variable"], axis_label, 1)


def plot_power(
    performance: pd.DataFrame,
    x: str,
    *,
    measure: str = "power",
    variables: str | Sequence[str] | None = None,
    target: float | None = None,
) -> Figure:
    """Plot an operating characteristic against one of the scenario's values.

    The bars span two Monte Carlo errors each way. For a proportion they are Wilson's interval,
    which stays between 0 and 1. Lines are offset horizontally so that their bars do not overlap.

    Parameters
    ----------
    performance
        From :func:`summarize_study`. Each variable, model and other scenario value gets a line.
    x
        A column of the scenarios.
    measure
        A column that has an ``_mcse``, such as ``"power"``, ``"type_1_error"``, ``"mean_sd"``,
        ``"bias"``, ``"coverage"``, ``"expected_size"`` or ``"stop_futility"``.
    variables
        Labels such as ``"lor[A]"``; by default all.
    target
        Where to draw a horizontal line.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> simulate = lambda rng, n: pr.simulate_factorial({"A": 1}, rows=n, random_seed=rng)
    >>> models = {"trial": lambda trial: pr.factorial(trial, outcome="Y", factors=["A"])}
    >>> study = pr.run_study(simulate, models, replicates=2, scenarios={"n": [50, 99]}, cores=1)
    >>> pr.plot_power(pr.summarize_study(study), "n", variables="lor[A]").axes[0].get_ylabel()
    'power'
    """
    columns = list(getattr(performance, "columns", []))
    if not (measures := [name for name in columns if f"{name}_mcse" in columns]):
        raise TypeError("performance must be the result of summarize_study(study).")
    if measure not in measures:
        raise create_unknown_name_error("measure", measure, measures)
    if x not in (scenario := columns[: columns.index("model")]):
        raise create_unknown_name_error("scenario column", x, scenario)
    known = list(performance["variable"].dropna().unique())
    selected = [variables] if isinstance(variables, str) else variables or known
    for label in set(selected) - set(known):
        raise create_unknown_name_error("variable", label, known)
    rows = performance[performance["variable"].isin(selected) & performance[measure].notna()]
    rows = rows.reset_index(drop=True)
    if rows.empty:
        raise ValueError(f"{measure!r} is missing in every row; pass truth= to summarize_study.")

    figure, [[axes]] = create_panel_grid(1, 1, (6.5, 3.6))
    if pd.api.types.is_any_real_numeric_dtype(rows[x]):
        positions = rows[x].astype(float)
    else:
        codes, levels = pd.factorize(rows[x], use_na_sentinel=False)
        positions = pd.Series(codes, rows.index, float)
        axes.set_xticks(range(len(levels)), [escape_text(fill(str(level), 18)) for level in levels])
    keys = ["variable", *(k for k in ["model", *scenario] if k != x and rows[k].nunique() > 1)]
    series = rows.loc[positions.sort_values(kind="stable").index].groupby(keys, sort=False)
    handles, labels = [], []
    for offset, (values, line) in zip(_compute_offsets(positions, len(series)), series):
        estimates = line[measure].to_numpy()
        if measure in _UNBOUNDED_MEASURES:
            errors = _Z_SCORE * line[f"{measure}_mcse"].fillna(0).to_numpy()
        else:
            errors = _compute_wilson_errors(estimates, line["fits"].to_numpy())
        handles.append(_draw_series(axes, positions[line.index] + offset, estimates, errors))
        settings = [f"{key} = {value}" for key, value in zip(keys[1:], values[1:])]
        labels.append(escape_text(fill(", ".join([values[0], *settings]), 36)))
    if target is not None:
        axes.axhline(target, **_REFERENCE_STYLE)
    if measure not in _UNBOUNDED_MEASURES:
        axes.set_ylim(np.clip(axes.get_ylim(), *_PROBABILITY_LIMITS))
    axes.set(xlabel=escape_text(x), ylabel=escape_text(_AXIS_LABELS.get(measure, measure)))
    figure.legend(handles, labels, loc="outside right upper", frameon=False)
    return figure


def plot_stopping(study: pd.DataFrame) -> Figure:
    """Plot the cumulative probability of each stop by look, for each scenario and model.

    The curve of an efficacy rule ends at the power, or under the null at the type I error. Each
    panel states the expected size. The bars are Wilson's interval of two Monte Carlo errors.

    Parameters
    ----------
    study
        From :func:`run_study` with ``looks`` and ``stop``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> study = pr.run_study(
    ...     lambda rng: pr.simulate_factorial({"A": 1}, rows=200, random_seed=rng),
    ...     {"trial": lambda trial: pr.factorial(trial, outcome="Y", factors=["A"])},
    ...     looks=[100, 200], stop={"efficacy": lambda rows: rows["q5"] > 0},
    ...     replicates=2, var_names="lor", cores=1,
    ... )
    >>> pr.plot_stopping(study).axes[0].get_xlabel()
    'look'
    """
    cell = [*get_scenario_columns(study), "model"]
    if not has_looks(study) or not (rules := get_stop_rules(study)):
        raise ValueError("study has no stop rules; pass looks= and stop= to run_study.")
    looks, performance = list_looks(study), summarize_study(study)
    if not performance["fits"].any():
        raise ValueError("study has no finished trial; its column 'error' holds the reasons.")
    # All variables of a trial stop together, so take the one that the most trials have.
    max_fit_indices = performance.groupby(cell, sort=False, dropna=False)["fits"].idxmax()
    cells = performance.loc[max_fit_indices].query("fits > 0").to_dict("records")
    varying = [name for name in cell if performance[name].nunique(dropna=False) > 1]
    column_count = min(len(cells), 3)
    figure, axes_grid = create_panel_grid(
        -(-len(cells) // column_count), column_count, (3.6, 3), sharey=True
    )
    positions = np.arange(len(looks))
    for axes, row in zip(axes_grid.flat, cells):
        handles, totals = [], []
        for offset, rule in zip(_compute_offsets(positions, len(rules)), rules):
            cumulative = np.cumsum([row[f"stop_{rule}_at_{look}"] for look in looks]).clip(0, 1)
            errors = _compute_wilson_errors(cumulative, row["fits"])
            handles.append(_draw_series(axes, positions + offset, cumulative, errors))
            totals.append(f"{rule} {cumulative[-1]:.1%}")
        size = f"expected size {row['expected_size']:,.1f}"
        if row["fits"] > 1:
            size += f" ± {row['expected_size_mcse']:.1f}"
        title = [", ".join(f"{name} = {row[name]}" for name in varying), ", ".join(totals), size]
        axes.set_title(
            escape_text("\n".join(fill(line, 40) for line in title if line)), fontsize="medium"
        )
        axes.set_xticks(positions, [escape_text(fill(str(look), 10)) for look in looks])
        axes.set(xlabel="look", ylim=_PROBABILITY_LIMITS)
    for axes in axes_grid.flat[len(cells) :]:
        axes.set_axis_off()
    for axes in axes_grid[:, 0]:
        axes.set_ylabel("cumulative probability of stopping")
    labels = [escape_text(rule) for rule in rules]
    figure.legend(handles, labels, loc="outside lower center", ncols=len(rules), frameon=False)
    return figure


def _draw_series(axes: Any, positions: Any, estimates: Array, errors: Array) -> Any:
    return axes.errorbar(positions, estimates, errors, marker="o", markersize=4, capsize=2)


def _compute_offsets(positions: Any, series_count: int) -> Array:
    """Compute horizontal offsets that separate series within the smallest gap of `positions`."""
    gaps = np.diff(np.unique(positions))
    step = min(gaps.sum() / 50, gaps.min() / (2 * series_count)) if len(gaps) else 0.05
    return step * (np.arange(series_count) - (series_count - 1) / 2)


def _compute_wilson_errors(proportions: Array, counts: Any) -> Array:
    """Compute the distances from each proportion down and up to its Wilson score interval."""
    ratio = _Z_SCORE**2 / counts
    center = (proportions + ratio / 2) / (1 + ratio)
    half_width = np.sqrt(ratio * proportions * (1 - proportions) + ratio**2 / 4) / (1 + ratio)
    return np.abs(np.clip([center - half_width, center + half_width], 0, 1) - proportions)


def _plot_distributions(values: pd.Series, by: Any, axis_label: str, reference: float) -> Figure:
    is_finite = np.isfinite(values)
    groups = dict(list(values.where(is_finite).groupby(by, sort=False)))
    figure, [[axes]] = create_panel_grid(1, 1, (7, 0.6 + 0.4 * len(groups)))
    axes.boxplot(
        [group.dropna() for group in groups.values()],
        orientation="horizontal",
        tick_labels=list(map(escape_text, groups)),
        widths=0.6,
        flierprops={"markersize": 2, "alpha": 0.5},
    )
    axes.axvline(reference, **_REFERENCE_STYLE)
    axes.invert_yaxis()
    axes.ticklabel_format(axis="x", useOffset=False)
    if not is_finite.all():
        axis_label += f" ({(~is_finite).sum()} values are not finite, and not shown)"
    axes.set_xlabel(axis_label)
    return figure
