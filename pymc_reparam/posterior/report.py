"""The results table of a paper."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_reparam import names
from pymc_reparam._typing import Array
from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.families.family import Family
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.model.reparam_model import ReparamModel
from pymc_reparam.posterior.comparisons import Columns, Comparisons, create_comparisons
from pymc_reparam.posterior.contrasts import Contrasts, summarize_contrasts
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.estimation import CellMeans, compute_cell_means, has_constant_ratio
from pymc_reparam.posterior.formatting import (
    Labels,
    choose_decimals,
    format_arm,
    format_horizon,
    format_number,
    format_probability,
    format_scale,
    get_label,
)
from pymc_reparam.posterior.observed import (
    check_follow_up,
    choose_horizon,
    has_observed_arms,
    summarize_cells,
)
from pymc_reparam.posterior.rendering import Grid, TextTable
from pymc_reparam.posterior.scales import (
    HORIZON_SCALES,
    Scale,
    create_outcome_scale,
    is_time_to_event,
    resolve_scale,
)
from pymc_reparam.posterior.summary import validate_probability

MAX_ARM_COLUMNS = 4
"""With more arms than this, the formatted table has a row for each arm, and is split."""

_PERCENT_SCALES = ("risk_difference", "proportion_difference", "survival_difference")
_NNT_SCALES = ("risk_difference", "survival_difference")


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """The result of :func:`report`. A prompt shows it as text, and a notebook as HTML.

    Attributes
    ----------
    table : pandas.DataFrame
        The unrounded numbers, with one row for each arm: ``n``, ``exposure``, ``events`` or ``sd``,

        ``observed``, ``adjusted``, each scale, ``p_benefit``, ``nnt`` and ``rests_on_prior``.
        Estimates are posterior medians, followed by their ``_lower`` and ``_upper`` columns.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5}, rows=400, random_seed=1)
    >>> model = pr.factorial(trial, outcome="Y", factors=["A"])
    >>> pr.report(model, pr.sample(model, random_seed=1)).to_latex().splitlines()[1]
    '\\\\toprule'
    """

    table: pd.DataFrame
    _text: TextTable

    def to_markdown(self) -> str:
        """Return a GitHub-flavoured Markdown table, followed by its notes."""
        return self._text.to_markdown()

    def to_html(self) -> str:
        """Return an HTML fragment with inline styles, which Word keeps when it is pasted."""
        return self._text.to_html()

    def to_latex(self) -> str:
        """Return a ``tabular`` environment and its notes. It needs ``booktabs`` and ``array``."""
        return self._text.to_latex()

    def _repr_html_(self) -> str:
        # Jupyter would otherwise typeset the text between two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{self.to_html()}</div>'

    def __repr__(self) -> str:
        return self._text.to_text()


@limit_blas_threads()
def report(
    model: ReparamModel,
    idata: xr.DataTree,
    compare: Columns | None = None,
    *,
    scales: str | Sequence[str] | None = None,
    prob: float = 0.95,
    against: Any = None,
    horizon: float | None = None,
    benefit: str | None = None,
    labels: Labels | None = None,
) -> Report:
    """Tabulate each arm's size, observed and adjusted outcome, and effect against the baseline.

    Adjusted outcomes and effects are marginal: every fitted row is predicted under each arm.

    Parameters
    ----------
    model, idata
        A model and its draws.
    compare, against
        The arms and their baseline, as in :func:`contrasts`.
    scales
        The effects to show, named as in :func:`contrasts`. By default the usual ones of the
        family, such as the risk difference, risk ratio and odds ratio. P(benefit) is that of the
        first.
    prob
        The probability of the equal-tailed intervals.
    horizon
        For a time to event, the time of the survival probabilities and of the restricted mean. By
        default the last at which a tenth of every arm is still under follow-up.
    benefit
        Whether a ``"lower"`` or a ``"higher"`` outcome is a benefit; by default a lower one,
        but a longer time to event. The table states the direction.
    labels
        The text to show for columns, levels and arms, such as ``{"1_drug": "Drug"}``.

    Returns
    -------
    Report
        With the numbers as ``table``, and ``to_markdown()``, ``to_html()`` and ``to_latex()``.

    Examples
    --------
    >>> cells = {"drug": [0, 1], "deaths": [52, 27], "n": [307, 295]}
    >>> model = pr.factorial(cells, outcome="deaths", trials="n", factors=["drug"])
    >>> result = pr.report(model, pr.sample(model, random_seed=1))
    >>> round(result.table.loc["drug", "nnt"])
    13
    """
    validate_probability(prob)
    if benefit not in (None, "lower", "higher"):
        raise create_unknown_name_error("value of benefit=", benefit, ["lower", "higher"])
    draws = Draws.from_datatree(model, idata)
    family = model.encoder.response.family
    comparisons = create_comparisons(draws, compare, against=against, marginal=True)
    default_scales = _list_default_scales(family, has_constant_ratio(draws, comparisons))
    scale_names = default_scales if scales is None else scales
    scale_names = [scale_names] if isinstance(scale_names, str) else scale_names
    if is_time := is_time_to_event(family):
        horizon = choose_horizon(draws, comparisons.cells) if horizon is None else horizon
        outcome_scale = resolve_scale("survival_difference", family, True, horizon)
    elif horizon is None or set(scale_names) & set(HORIZON_SCALES):
        outcome_scale = create_outcome_scale(family)
    else:
        raise ValueError(f"horizon= needs a time to event, got family={family.name!r}.")
    check_follow_up(draws, horizon)
    resolved = [
        resolve_scale(name, family, True, horizon if name in HORIZON_SCALES else None)
        for name in scale_names
    ]
    benefit = benefit or ("higher" if is_time else "lower")
    if not resolved:
        raise ValueError("scales must name at least one scale, such as 'link'.")
    builder = _ReportBuilder(draws, comparisons, outcome_scale, prob, labels, horizon)
    builder.add_observed_outcomes()
    builder.add_adjusted_outcomes()
    effects = [builder.add_effect(scale) for scale in resolved]
    if not effects[0].category_labels:
        builder.add_benefit(effects[0], resolved[0].sign, benefit)
    for effect in effects:
        if effect.scale in _NNT_SCALES and not effect.category_labels:
            builder.add_nnt(effect, benefit)
    return builder.build_report()


def _list_default_scales(family: Family, include_survival_ratio: bool) -> list[str]:
    if is_time_to_event(family):
        return [*[str(family.ratio_name)] * include_survival_ratio, *HORIZON_SCALES]
    if family.category_predictors:
        return ["risk_difference"]
    if family.categories is not None:
        return [family.ratio_name or "link", "win_probability"]
    difference, ratio = (f"{family.mean_name}_{kind}" for kind in ("difference", "ratio"))
    if family.support.lower < 0:
        return [difference]
    return [
        difference,
        ratio,
        *["odds_ratio"] * (family.mean_name == "risk" and family.ratio_name == "odds_ratio"),
    ]


@dataclass
class _ReportBuilder:
    """Collects each statistic as a column of numbers and as a line of formatted text."""

    draws: Draws
    comparisons: Comparisons
    outcome_scale: Scale
    prob: float
    labels: Labels | None
    horizon: float | None
    columns: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.arm_index = [contrast.arm for contrast in self.comparisons.contrasts]
        self.rests_on_prior = np.zeros(len(self.comparisons.cells), bool)
        with np.errstate(all="ignore"):
            self.means = compute_cell_means(self.draws, self.comparisons, self.outcome_scale)
        self.is_percent = self.outcome_scale.name in _PERCENT_SCALES
        tail = (1 - self.prob) / 2
        self.adjusted = np.quantile(self.means.values, [0.5, tail, 1 - tail], axis=0)
        self.factor = 100 if self.is_percent else 1
        _, lower, upper = self.factor * self.adjusted
        self.decimals = choose_decimals(lower, upper, int(self.is_percent))
        self.interval = f"({100 * self.prob:.10g}% CrI)"
        self.outcome_name = self.outcome_scale.name.removesuffix("_difference")
        if self.outcome_scale.categories:
            self.outcome_name = "share"
        self.outcome_title = self.outcome_name + format_horizon(
            self.outcome_scale.name, self.horizon
        )

    def _format_outcome(self, value: float) -> str:
        return format_number(self.factor * value, self.decimals)

    def _list_components(self, categories: Sequence[Any]) -> list[tuple[str, str]]:
        """Return the suffixes of the column names and of the titles, for each category."""
        return [(f"[{x}]", f": {get_label(x, self.labels)}") for x in categories] or [("", "")]

    def _fill_arms(self, values: Any, baseline: Any) -> list[Any]:
        """Spread one value for each contrast over the arms."""
        by_arm = dict(zip(self.arm_index, values))
        return [by_arm.get(i, baseline) for i in range(len(self.comparisons.cells))]

    def add_observed_outcomes(self) -> None:
        if not has_observed_arms(self.draws, self.comparisons.cells):
            return
        observed = summarize_cells(self.draws, self.comparisons.cells, self.horizon or np.nan)
        self.columns |= {name: observed[name].values for name in observed.columns.drop("mean")}
        self.lines["N"] = [f"{n:,}" for n in observed["n"]]
        if "exposure" in observed:
            title = get_label(self.draws.model.encoder.response.exposure, self.labels)
            self.lines[f"Exposure: {title}"] = [
                format_number(x, 0 if x >= 100 else 2) for x in observed["exposure"]
            ]
        if "events" in observed:
            self.lines["Events"] = [f"{events:,}" for events in observed["events"]]
        if self.outcome_name == "survival":
            self.notes.append("Observed survival is the Kaplan-Meier estimate.")
        means = np.vstack(observed["mean"].tolist())
        for values, (key, title) in zip(
            means.T, self._list_components(self.outcome_scale.categories)
        ):
            self.columns[f"observed{key}"] = values
            texts = [self._format_outcome(value) for value in values]
            title = f"Observed {self.outcome_title}{title}" + ", %" * self.is_percent
            if "sd" in observed:
                title += " (SD)"
                texts = [
                    f"{x} ({self._format_outcome(sd)})" for x, sd in zip(texts, observed["sd"])
                ]
            self.lines[title] = texts

    def add_adjusted_outcomes(self) -> None:
        for k, (key, title) in enumerate(self._list_components(self.outcome_scale.categories)):
            estimates = self.adjusted[..., k]
            self._add_columns(f"adjusted{key}", estimates)
            title = f"Adjusted {self.outcome_title}{title}{', %' * self.is_percent} {self.interval}"
            self.lines[title] = [
                "{} ({} to {})".format(*map(self._format_outcome, arm)) for arm in estimates.T
            ]
        self.outcome_line_count = len(self.lines)

    def _add_columns(self, name: str, estimates: Any) -> None:
        self.columns |= dict(zip((name, f"{name}_lower", f"{name}_upper"), estimates))

    def add_effect(self, scale: Scale) -> Contrasts:
        # Scales of the same quantity share the cell means, which are the costly part.
        means: CellMeans | None = (
            self.means if scale.quantity == self.outcome_scale.quantity else None
        )
        result = summarize_contrasts(self.draws, self.comparisons, scale, None, self.prob, means)
        is_percent = scale.name in _PERCENT_SCALES
        components = self._list_components(scale.categories)
        for k, (key, title) in enumerate(components):
            table = result.table.iloc[k :: len(components)]
            estimates = table[["median", "lower", "upper"]].to_numpy().T
            self._add_columns(f"{scale.name}{key}", [self._fill_arms(x, np.nan) for x in estimates])
            self.rests_on_prior[self.arm_index] |= table["rests_on_prior"].to_numpy()
            estimates = estimates * (100 if is_percent else 1)
            decimals = 2 if scale.is_ratio else int(is_percent)
            if not scale.is_ratio or (estimates[2] - estimates[1] < 0.04).all():
                decimals = choose_decimals(estimates[1], estimates[2], decimals)
            texts = [
                "{} ({} to {})".format(*(format_number(x, decimals, scale.is_ratio) for x in arm))
                + "†" * is_flagged
                for arm, is_flagged in zip(estimates.T, table["rests_on_prior"])
            ]
            title = (
                format_scale(scale.name, self.horizon) + title + ", percentage points" * is_percent
            )
            self.lines[f"{title} {self.interval}"] = self._fill_arms(texts, "Reference")
        if scale.is_conditional:
            self.notes.append(
                f"The {scale.name.replace('_', ' ')} is conditional on the covariates."
            )
        return result

    def add_benefit(self, effect: Contrasts, sign: int, benefit: str) -> None:
        probabilities = effect.table["p_below" if (benefit == "lower") == (sign > 0) else "p_above"]
        self.columns["p_benefit"] = self._fill_arms(probabilities, np.nan)
        name = "category" if self.outcome_scale.categories else self.outcome_name
        texts = map(format_probability, probabilities)
        self.lines[f"P(benefit: {benefit} {name})"] = self._fill_arms(texts, "")

    def add_nnt(self, difference: Contrasts, benefit: str) -> None:
        """Add the reciprocals of the risk reductions, in the notation of Altman (1998)."""
        reductions = difference.table[["median", "upper", "lower"]].to_numpy()
        if benefit == "lower":
            reductions = -reductions[:, [0, 2, 1]]
        with np.errstate(divide="ignore"):
            nnt = 1 / reductions
        self._add_columns("nnt", [self._fill_arms(x, np.nan) for x in nnt.T])
        self.lines[f"NNT {self.interval}"] = self._fill_arms(map(_format_nnt, nnt), "")
        if (nnt < 0).any():
            self.notes.append(
                "NNTB and NNTH are the numbers needed to treat for one more to benefit and to be "
                "harmed; an interval through ∞ includes no effect."
            )

    def build_report(self) -> Report:
        cells, response = self.comparisons.cells, self.draws.model.encoder.response
        columns = self.columns | {"rests_on_prior": self.rests_on_prior}
        table = pd.DataFrame(columns, pd.Index([cell.label for cell in cells], name=names.ARM))
        arms = [format_arm(cell, self.labels) for cell in cells]
        lines = [[title, *texts] for title, texts in self.lines.items()]
        grids: list[Grid] = [[["", *arms], *lines]]
        if len(arms) > MAX_ARM_COLUMNS:
            outcomes, effects = lines[: self.outcome_line_count], lines[self.outcome_line_count :]
            batches = [*batched(outcomes, 5, strict=False), *batched(effects, 3, strict=False)]
            grids = [[*zip(["", *arms], *batch)] for batch in batches]
        outcome = get_label(response.outcome.text, self.labels)
        if response.event not in (None, 1) and response.status is None:
            outcome += f" = {get_label(response.event, self.labels)}"
        if response.exposure is not None:
            outcome += f", per unit of {get_label(response.exposure, self.labels)}"
        covariates = [
            get_label(name, self.labels)
            for name in self.draws.model.encoder.list_columns()
            if name not in cells[0].arm_values
        ]
        standardized = f", adjusted by standardization for {'; '.join(covariates)}"
        notes = [
            f"Outcome: {outcome}. Estimates are posterior medians with equal-tailed credible "
            f"intervals (CrI){standardized * bool(covariates)}.",
            *self.notes,
            *["† Rests on the prior: the data do not bound it."] * bool(self.rests_on_prior.any()),
        ]
        return Report(table, TextTable(grids, notes))


def _format_nnt(values: Array) -> str:
    """Format the signed estimate and its bounds, from the largest benefit to the smallest."""
    estimate, best, worst = (
        format_number(abs(x), int(abs(x) < 10)).replace("inf", "∞") for x in values
    )
    if (values > 0).all():
        return f"{estimate} ({best} to {worst})"
    if (values < 0).all():
        return f"NNTH {estimate} ({worst} to {best})"
    return f"{'NNTB' if values[0] > 0 else 'NNTH'} {estimate} (NNTB {best} to ∞ to NNTH {worst})"
