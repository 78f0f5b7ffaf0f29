"""Sizes and observed outcomes of the arms and subgroups of a contrast."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_reparam._typing import Array
from pymc_reparam.data.rows import Rows
from pymc_reparam.errors import ModelWarning
from pymc_reparam.families.censoring import ENTRY, UPPER, get_censoring
from pymc_reparam.families.survival import estimate_event_times
from pymc_reparam.posterior.comparisons import Cell, find_levels
from pymc_reparam.posterior.draws import Draws
from pymc_reparam.posterior.scales import is_time_to_event
from pymc_reparam.posterior.standardization import RowSelector, get_row_weights


def has_observed_arms(draws: Draws, cells: Sequence[Cell]) -> bool:
    """Whether the arms are groups of rows, as two values of a continuous covariate are not."""
    return all(find_levels(draws, name) is not None for name in cells[0].arm_values)


def summarize_cells(draws: Draws, cells: Sequence[Cell], horizon: float = np.nan) -> pd.DataFrame:
    """Return each cell's size `n`, its `mean` outcome and either its `events` or its `sd`.

    The mean of an outcome with categories is the vector of their frequencies. That of a time to
    event is the Kaplan-Meier estimate of survival at `horizon`. Other censored outcomes have none.
    """
    data, family = draws.get_data(), draws.model.encoder.response.family
    rows, table = data.rows, data.get_table()
    counts, weights, denominators = (
        rows.counts,
        rows.get_or_default("weights"),
        get_row_weights(draws),
    )
    is_censored = get_censoring(rows).any()
    selector, summaries = RowSelector(table), []
    for cell in cells:
        index = selector.select_rows(cell.arm_values | cell.selection)
        n, total = counts[index].sum(), weights[index] @ rows.outcome[index]
        summary = {"n": round(n), "mean": total / denominators[index].sum() if n else np.nan}
        if data.spec.encoder.response.exposure is not None:
            summary["exposure"] = denominators[index].sum()
        if family.categories is not None:
            totals = np.bincount(
                rows.outcome[index].astype(int), counts[index], len(family.categories)
            )
            summary["mean"] = totals / (n or np.nan)
        elif is_time_to_event(family):
            selected = rows.take_rows(index)
            times, survival = compute_kaplan_meier(selected)
            is_followed = horizon > 0 and (horizon <= times[-1] or survival[-1] == 0)
            summary["mean"] = survival[times <= horizon][-1] if is_followed else np.nan
            summary["events"] = round(estimate_event_times(selected)[1].sum())
        elif is_censored:
            summary["mean"] = np.nan
        elif family.is_continuous:
            squares = weights[index] @ (rows.outcome[index] - summary["mean"]) ** 2
            summary["sd"] = np.sqrt(squares / (n - 1)) if n > 1 else np.nan
        else:
            summary["events"] = round(total)
        summaries.append(summary)
    return pd.DataFrame(summaries)


def compute_kaplan_meier(rows: Rows) -> tuple[Array, Array]:
    """Return time 0 and each distinct time, and the product-limit estimate from that time on.

    An event within an interval counts at its midpoint. A row is at risk after its entry time.
    """
    exits, event_counts = estimate_event_times(rows)
    times, codes = np.unique(exits, return_inverse=True)
    entries = np.searchsorted(times, rows.auxiliary.get(ENTRY, np.zeros(len(rows))), "right")
    changes = np.bincount(entries, rows.counts, len(times) + 1)
    changes[1:] -= np.bincount(codes, rows.counts, len(times))
    hazards = np.bincount(codes, event_counts, len(times)) / np.maximum(changes.cumsum()[:-1], 1)
    return np.append(0, times), np.append(1, np.cumprod(1 - hazards))


def choose_horizon(draws: Draws, cells: Sequence[Cell]) -> float:
    """Choose the last round time at which a tenth of every arm is still under follow-up."""
    data = draws.get_data()
    arm_cells = cells if has_observed_arms(draws, cells) else []
    selector = RowSelector(data.get_table())
    arms = [data.rows.take_rows(selector.select_rows(cell.arm_values)) for cell in arm_cells]
    time = min(
        np.quantile(rows.outcome, 0.9, weights=rows.counts, method="inverted_cdf")
        for rows in [*arms, data.rows]
        if rows.counts.any()
    )
    step = 10 ** (np.floor(np.log10(time)) - 1)
    return float(f"{np.floor(time / step + 1e-9) * step:.2g}")


def check_follow_up(draws: Draws, horizon: float | None) -> None:
    """Warn if a nonparametric baseline hazard is extrapolated to `horizon`."""
    if horizon is None or draws.data is None or not draws.data.spec.family.predicts_hazard:
        return
    rows = draws.data.rows
    if horizon > (last := rows.auxiliary.get(UPPER, rows.outcome).max()):
        warnings.warn(
            f"horizon={horizon:g} is after the last observed time, {last:g}, so the baseline "
            f"hazard is extrapolated.",
            ModelWarning,
            stacklevel=4,
        )
