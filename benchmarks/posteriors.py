"""One summary for every contender's draws, and whether two summaries agree."""

import json
import re
from itertools import product

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats

CHAINS, DRAWS = 4, 1000
SHORT_CHAINS, SHORT_DRAWS = 2, 500
WARM_UP = 500
"""For the peers whose own default is longer. The shorter warm-up favours them."""


def _normalize_label(label: str) -> str:
    """Formula libraries differ in the punctuation of a level: g[T.b], g[b] or gb."""
    return re.sub(r"\[T\.|[^\w:]", "", label)


def flatten_posterior(posterior: xr.Dataset, names: list[str]) -> tuple[list[str], np.ndarray]:
    """Label each element's draws. This uses no package internals, so any version can be timed."""
    labels, draws = [], []
    for name in names:
        variable = posterior[name].transpose(..., "chain", "draw")
        indices = product(*(variable[dim].values.astype(str) for dim in variable.dims[:-2]))
        labels += [f"{name}[{', '.join(index)}]" if index else name for index in indices]
        draws.append(variable.values.reshape(-1, *variable.shape[-2:]))
    return labels, np.concatenate(draws)


def summarize_draws(labels: list[str], draws: np.ndarray) -> dict:
    """`draws` has the axes parameter, chain and draw."""
    assert len(draws) == len(labels) and draws.shape[2] in (DRAWS, SHORT_DRAWS), draws.shape
    # ArviZ gives a chain that never moved the full sample size.
    has_moved = (np.ptp(draws, axis=2) > 0).all(axis=1)
    ess = np.where(has_moved, array_stats.ess(draws, method="bulk"), 1)
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=(1, 2))
    by_label = zip(
        map(_normalize_label, labels), np.transpose([median, (high - low) / 2, ess]).tolist()
    )
    return {
        "ess": float(ess.min()),
        "slowest": labels[ess.argmin()],
        "posterior": json.dumps(dict(by_label)),
    }


def are_posteriors_close(first: str, second: str, same_priors: bool) -> bool:
    """Medians and widths match within five Monte Carlo errors and an allowance.

    Under the same priors that is a tenth of a posterior sd, for every shared parameter. Under
    different ones it is half an sd, for the coefficients alone.
    """
    first_summary, second_summary = json.loads(first), json.loads(second)
    coefficients = {label for label in first_summary | second_summary if label.startswith("beta")}
    shared = first_summary.keys() & second_summary.keys()
    if not coefficients <= shared:
        return False
    labels = list(shared if same_priors else coefficients)
    medians, widths, ess = np.array(
        [[summary[label] for label in labels] for summary in (first_summary, second_summary)]
    ).T
    tolerance = (0.1 if same_priors else 0.5) + 5 * 1.25 * np.sqrt((1 / ess).sum(axis=1))
    differences = np.maximum(np.ptp(medians, axis=1), np.ptp(widths, axis=1))
    return bool((differences <= tolerance * widths.max(axis=1)).all())
