"""Comparisons of arms and of covariate values."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.errors import format_values
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.posterior.comparisons import (
    Columns,
    Comparisons,
    create_comparisons,
    format_level,
)
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.estimation import (
    CellMeans,
    compute_cell_means,
    compute_contrasts,
    find_prior_dependence,
)
from pymc_reparam.posterior.observed import check_follow_up, has_observed_arms, summarize_cells
from pymc_reparam.posterior.reference import find_modifiers
from pymc_reparam.posterior.rowless import RowlessModel
from pymc_reparam.posterior.scales import Scale, resolve_scale
from pymc_reparam.posterior.summary import validate_probability

CONTRAST = "contrast"


@dataclass(frozen=True, repr=False, eq=False)
class Contrasts:
    """The result of :func:`contrasts`.

    Attributes
    ----------
    table : pandas.DataFrame
        One row for each contrast: ``scale kind mean median sd lower upper threshold p_below
        p_above rests_on_prior``. With ``subgroups=``, also ``variable level n has_interaction
        n_arm n_baseline`` and, if the outcome counts events, ``events_arm events_baseline``. If
        there is one contrast for each category of the outcome, also ``category``.
    draws : xarray.DataArray
        The contrasts, by ``chain``, ``draw`` and ``contrast``.
    best : pandas.DataFrame
        For each arm, ``p_lowest`` and ``p_highest``: the probability that its mean outcome is
        the lowest or the highest, within its level of ``by``.
    scale : str
        Such as ``"lor"`` or ``"risk_difference"``.
    is_ratio, marginal : bool
        Whether the contrasts are ratios, and whether they average over the sample.
    prob : float
        The probability of the equal-tailed interval from ``lower`` to ``upper``.
    null_value : float
        The value that means no effect.
    horizon : float or None
        The time of a survival or RMST difference.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5}, rows=400, random_seed=1)
    >>> model = pr.factorial(trial, outcome="Y", factors=["A"])
    >>> pr.contrasts(model, pr.sample(model, random_seed=1)).draws.shape
    (4, 1000, 1)
    """

    scale: str
    is_ratio: bool
    marginal: bool
    prob: float
    null_value: float
    horizon: float | None = None
    _: KW_ONLY
    labels: list[str]
    columns: dict[str, Any]
    values: Array
    """By chain, draw and contrast. A study reads these arrays, and never builds the tables."""
    sample_coords: dict[str, Array]
    comparisons: Comparisons
    cell_values: Array
    """Values that rank the cells' mean outcomes, by draw, cell and category."""
    category_labels: list[str]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The summary of each contrast."""
        return pd.DataFrame(self.columns, pd.Index(self.labels, name=CONTRAST))

    @cached_property
    def draws(self) -> xr.DataArray:
        """The draws of each contrast."""
        coords = self.sample_coords | {CONTRAST: self.labels}
        return xr.DataArray(self.values, coords, list(coords), self.scale)

    @cached_property
    def best(self) -> pd.DataFrame:
        """Each arm's probability of the lowest and the highest mean outcome, within its stratum."""
        cells = self.comparisons.cells
        strata = np.array([cell.stratum for cell in cells])
        columns = {name: np.empty(self.cell_values.shape[1:]) for name in ("p_lowest", "p_highest")}
        for stratum in set(strata):
            values = self.cell_values[:, strata == stratum]
            for column, extreme in zip(columns.values(), (np.min, np.max)):
                is_best = values == extreme(values, axis=1, keepdims=True)
                weights = is_best / is_best.sum(axis=1, keepdims=True)
                column[strata == stratum] = weights.mean(axis=0)
        labels = _append_categories([cell.label for cell in cells], self.category_labels)
        flattened = {name: column.ravel() for name, column in columns.items()}
        return pd.DataFrame(flattened, pd.Index(labels, name=names.ARM))

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.4g}".format)


@limit_blas_threads()
def contrasts(
    model: ReparamModel,
    idata: xr.DataTree,
    compare: Columns | None = None,
    *,
    against: Any = None,
    pairs: bool = False,
    by: Columns = (),
    subgroups: Columns = (),
    interaction: bool = False,
    at: Mapping[str, Any] | None = None,
    scale: str = "link",
    horizon: float | None = None,
    marginal: bool | None = None,
    threshold: float | None = None,
    prob: float = 0.9,
    group: str | None = None,
) -> Contrasts:
    """Compare arms, levels or covariate values; by default each arm with control.

    Parameters
    ----------
    model, idata
        A model and its draws.
    compare
        A column or a list of columns, whose levels are compared, or a dict of values such as
        ``{"age": [50, 70]}``. By default the arms of a factorial.
    against
        The baseline, by label or by value; by default the first.
    pairs
        Compare all pairs.
    by
        Columns, given like `compare`, within whose levels the comparison is repeated. In a
        marginal contrast, a level of a covariate selects the rows to average over.
    subgroups
        Columns of the model, groupings included. The result has an overall row, then one row for
        each level of each column, averaged over that subgroup's rows and with its counts.
    interaction
        Compare the contrast at each level of `by` with that at the first: a difference of
        differences, or a ratio of ratios.
    at
        A value to assign to each of some other predictors.
    scale
        ``"link"``; ``"odds_ratio"``, ``"risk_ratio"`` or ``"risk_difference"`` for a binary
        outcome; ``"rate_ratio"`` or ``"rate_difference"`` for counts; ``"mean_difference"``
        or ``"mean_ratio"``; ``"win_probability"`` for an ordinal outcome; or ``"hazard_ratio"``,
        ``"time_ratio"``, ``"survival_difference"`` or ``"rmst_difference"`` for a time to event.
    horizon
        The time at which survival is compared, or to which the mean survival time is restricted.
    marginal
        If true, every fitted row is predicted under each arm, with its own covariates and groups,
        and the means are compared. If false, other numbers are at their means, other factors and
        0/1 columns are averaged equally on the link scale, and group effects are zero. The
        default is false for the link scale and its exponential, and true for the other scales
        and for `subgroups`.
    threshold
        For ``p_below`` and ``p_above``, on `scale`; by default no effect.
    prob
        The probability of the equal-tailed interval.
    group
        ``"prior"`` uses the prior draws where there is also a posterior.

    Returns
    -------
    Contrasts
        The summary table, the draws, and each arm's probability of being the best.

    Examples
    --------
    >>> cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "y": [14, 22, 26, 29], "n": [50] * 4}
    >>> model = pr.factorial(cells, outcome="y", trials="n", factors=["A", "B"])
    >>> idata = pr.sample(model, random_seed=1)
    >>> list(pr.contrasts(model, idata, scale="odds_ratio", threshold=0.8).table.index)
    ['A vs control', 'B vs control', 'A+B vs control']
    >>> list(pr.contrasts(model, idata, "A", by="B", interaction=True).table.index)
    ['A=1 vs A=0 | B=1 vs B=0']
    >>> pr.contrasts(model, idata, "A", subgroups=["B"]).table["n"].tolist()
    [200, 100, 100]
    """
    draws = Draws.from_datatree(model, idata, group)
    by, subgroups = (() if columns is None else columns for columns in (by, subgroups))
    if len(subgroups) and marginal is False:
        raise ValueError(
            "subgroups= averages over each subgroup's rows; for marginal=False use by=."
        )
    marginal = True if len(subgroups) else marginal
    resolved = resolve_scale(scale, model.encoder.response.family, marginal, horizon)
    if marginal is None and resolved.uses_rows and isinstance(model, RowlessModel):
        resolved, draws = (
            replace(resolved, uses_rows=False),
            replace(draws, uses_sample_proportions=True),
        )
    comparisons = create_comparisons(
        draws,
        compare,
        against=against,
        pairs=pairs,
        by=by,
        subgroups=subgroups,
        interaction=interaction,
        at=at,
        marginal=resolved.uses_rows,
    )
    check_follow_up(draws, horizon)
    result = summarize_contrasts(draws, comparisons, resolved, threshold, prob)
    if len(subgroups):
        columns = _describe_subgroups(draws, comparisons).items()
        repeats = len(result.labels) // len(comparisons.contrasts)
        result.columns.update({name: np.repeat(x, repeats) for name, x in columns})
    return result


def summarize_contrasts(
    draws: Draws,
    comparisons: Comparisons,
    scale: Scale,
    threshold: float | None,
    prob: float,
    means: CellMeans | None = None,
) -> Contrasts:
    """Compute and summarize the contrasts, from `means` if those are already known."""
    validate_probability(prob)
    null_value = 1.0 if scale.is_ratio else scale.centre * (not comparisons.is_interaction)
    threshold = null_value if threshold is None else _validate_threshold(threshold, scale)
    with np.errstate(all="ignore"):
        means = means or compute_cell_means(draws, comparisons, scale)
        values = compute_contrasts(means.values, comparisons, scale)
        if (values == scale.centre).all():
            _check_main_predictor(draws, comparisons, scale)
        rests_on_prior = find_prior_dependence(draws, means, values, comparisons, scale)
        values = (np.exp(values) if scale.is_ratio else values).reshape(len(draws), -1)
    if not np.isfinite(values).all():
        raise ValueError(
            f"the {scale.name} overflows in {(~np.isfinite(values)).any(axis=1).sum():,} of the "
            f"draws. Use conditional contrasts on scale='link', or narrower priors."
        )
    lower, median, upper = np.quantile(values, [(1 - prob) / 2, 0.5, (1 + prob) / 2], axis=0)
    table = {
        "scale": scale.name,
        "kind": "marginal" if scale.marginal else "conditional",
        "mean": values.mean(axis=0),
        "median": median,
        "sd": values.std(axis=0, ddof=1) if len(values) > 1 else median * np.nan,
        "lower": lower,
        "upper": upper,
        "threshold": np.full(len(median), threshold),
        "p_below": (values < threshold).mean(axis=0),
        "p_above": (values > threshold).mean(axis=0),
        "rests_on_prior": rests_on_prior.flatten(),
    }
    outcome = draws.model.encoder.response.outcome.text
    categories = [f"{outcome}={format_level(category)}" for category in scale.categories]
    labels = _append_categories(comparisons.labels, categories)
    if categories:
        table["category"] = list(scale.categories) * len(comparisons.contrasts)
    with np.errstate(all="ignore"):
        cell_values = scale.sign * scale.transform(means.values)
    if cell_values.shape[2] > max(len(categories), 1):
        cell_values = cell_values @ np.arange(cell_values.shape[2])[:, None]
    return Contrasts(
        scale=scale.name,
        is_ratio=scale.is_ratio,
        marginal=scale.marginal,
        prob=prob,
        null_value=null_value,
        horizon=getattr(scale.quantity, "horizon", None),
        labels=labels,
        columns=table,
        values=values.reshape(*map(len, draws.sample_coords.values()), -1),
        sample_coords=draws.sample_coords,
        comparisons=comparisons,
        cell_values=cell_values,
        category_labels=categories,
    )


def _append_categories(labels: list[str], categories: list[str]) -> list[str]:
    return [f"{label} | {category}" for label in labels for category in categories] or labels


def _check_main_predictor(draws: Draws, comparisons: Comparisons, scale: Scale) -> None:
    """Raise if the compared columns have fixed effects in ``formulas=`` only."""
    encoder, compared = draws.model.encoder, comparisons.cells[0].arm_values.keys()
    if not compared.isdisjoint(encoder.design.encoding.columns):
        return
    for parameter, design in encoder.parameter_designs.items():
        if columns := [name for name in compared if name in design.encoding.columns]:
            raise ValueError(
                f"{format_values(columns)} is in formulas[{parameter!r}] but not in the main "
                f"formula, so the model fixes its {scale.name} at no effect. Add it to the main "
                f"formula, or read its effect from {names.get_coefficients_name(parameter)!r}."
            )


def _validate_threshold(threshold: Any, scale: Scale) -> float:
    value = np.asarray(threshold)
    if value.ndim or value.dtype.kind not in "iuf" or np.isnan(value):
        raise ValueError(
            f"threshold must be one number, such as threshold=0.8, got {threshold!r}. For several, "
            f"call contrasts once for each, or compare result.draws with each."
        )
    if scale.is_ratio and value <= 0:
        raise ValueError(
            f"threshold must be positive for scale={scale.name!r}, got {threshold}; "
            f"1 means no effect."
        )
    return float(value)


def _describe_subgroups(draws: Draws, comparisons: Comparisons) -> dict[str, Any]:
    """Return the table's columns that name each contrast's subgroup and count its rows."""
    arms = [comparisons.cells[contrast.arm] for contrast in comparisons.contrasts]
    baselines = [comparisons.cells[contrast.baseline] for contrast in comparisons.contrasts]
    columns: dict[str, Any] = {
        "variable": [next(iter(cell.selection), "") for cell in arms],
        "level": ["".join(map(format_level, cell.selection.values())) for cell in arms],
        "n": summarize_cells(draws, [cell._replace(arm_values={}) for cell in arms])["n"].values,
    }
    modifiers = find_modifiers(draws.model.encoder, arms[0].arm_values)
    columns["has_interaction"] = [name in modifiers for name in columns["variable"]]
    if has_observed_arms(draws, arms):
        observed = {
            "arm": summarize_cells(draws, arms),
            "baseline": summarize_cells(draws, baselines),
        }
        for statistic in observed["arm"].columns.intersection(["n", "events"]):
            columns |= {f"{statistic}_{side}": x[statistic].values for side, x in observed.items()}
    return columns
