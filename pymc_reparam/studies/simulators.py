"""Simulate trials whose coefficients are known: individual, cluster and stepped-wedge designs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_reparam import names
from pymc_reparam._typing import Array, Seed
from pymc_reparam.errors import format_values, validate_count
from pymc_reparam.studies.columns import CLUSTER, PERIOD, TRUTH
from pymc_reparam.studies.experiment import Coefficients, Experiment


def simulate_factorial(
    coefficients: Coefficients,
    *,
    rows: int,
    family: str = "bernoulli",
    link: str | None = None,
    balanced: bool = True,
    random_seed: Seed = None,
    **parameters: Any,
) -> pd.DataFrame:
    """Simulate an experiment in which each row is randomised to every two-level factor.

    Parameters
    ----------
    coefficients
        By term, such as ``"Intercept"``, ``"A"`` and ``"A:B"``, under 0/1 coding and on the scale
        of the link. The keys name the factors, and an omitted term is zero. For a categorical
        outcome each is a list, with the log odds of each category after the first.
    rows
        The size of the experiment.
    family, link
        As in :func:`regression`. A ``"cox"`` outcome has the cumulative hazard
        ``exp(linear predictor) * time ** shape``, where ``shape`` is 1 by default.
    balanced
        Make the arms as equal in size as possible. Otherwise each factor is an independent draw.
    random_seed
        A Generator is advanced.
    **parameters
        Those of the family: ``sigma``, ``nu``, ``alpha``, ``shape``, ``precision``,
        ``zero_probability``, ``trials`` or the list ``cutpoints``. A survival family also takes
        ``accrual``, the duration of uniform enrolment; ``follow_up``, the time from the end of
        accrual to the end of the trial; and ``dropout``, the hazard of loss to follow-up. By
        default there is no accrual period and no censoring.

    Returns
    -------
    pandas.DataFrame
        A 0/1 column for each factor, ``trials`` if the family has them, and the outcome ``Y``.
        Categories are numbered from 0. A survival trial also has ``status``, which is 1 for an
        event, and the calendar time ``enrolled``, by which its rows are sorted.
        ``attrs["truth"]`` holds the true values, which :func:`run_study` reads.

    Examples
    --------
    >>> trial = pr.simulate_factorial({"A": 0.5, "B": 0.9, "A:B": -0.4}, rows=400, random_seed=1)
    >>> list(trial.columns), round(trial.attrs["truth"]["lor[A+B]"], 3)
    (['A', 'B', 'Y'], 1.0)
    """
    validate_count("rows", rows)
    experiment = Experiment(coefficients, family, link, parameters)
    rng = np.random.default_rng(random_seed)
    arms = _allocate_units(rows, experiment.arm_count, rng, balanced)
    return experiment.simulate_table(arms, rng, order_enrolment=np.sort)


def simulate_cluster_trial(
    coefficients: Coefficients,
    *,
    clusters: int,
    icc: float = 0.02,
    mean_size: float | Sequence[float] = 50,
    size_probabilities: Sequence[float] | None = None,
    sizes: int | Sequence[int] | None = None,
    family: str = "bernoulli",
    link: str | None = None,
    random_seed: Seed = None,
    **parameters: Any,
) -> pd.DataFrame:
    """Simulate a factorial trial in which whole clusters are randomised, as evenly as possible.

    Parameters
    ----------
    clusters
        The number of clusters.
    icc
        The clusters' proportion of the variance on the scale of the link. Within a cluster that
        variance is π²/3 for a discrete outcome under the logit link, sigma² under the identity,
        and log(1 + 1/μ + 1/alpha) for a count whose mean at the intercept is μ. For any other
        continuous outcome it is the variance of the link of its positive values.
    mean_size, size_probabilities
        A cluster's size is Poisson, and at least 1. Given several means, each cluster takes one
        of them, with these probabilities or equal ones.
    sizes
        Exact sizes instead: one for all clusters, or one for each.
    coefficients, family, link, random_seed, **parameters
        As in :func:`simulate_factorial`. The coefficients are conditional on the cluster.

    Returns
    -------
    pandas.DataFrame
        As from :func:`simulate_factorial`, one row for each individual, sorted by ``cluster``.

    Examples
    --------
    >>> trial = pr.simulate_cluster_trial({"A": -0.2, "B": -0.1}, clusters=16, random_seed=1)
    >>> trial.groupby(["A", "B"])["cluster"].nunique().tolist()
    [4, 4, 4, 4]
    """
    validate_count("clusters", clusters)
    experiment = Experiment(coefficients, family, link, parameters)
    sd, rng = _compute_cluster_sd(experiment, icc), np.random.default_rng(random_seed)
    [counts] = _draw_sizes(1, clusters, mean_size, size_probabilities, sizes, rng)
    cluster = np.repeat(np.arange(clusters), counts)
    arms = _allocate_units(clusters, experiment.arm_count, rng)
    effects = rng.normal(0, sd, (clusters, experiment.predictor_count))
    table = experiment.simulate_table(arms[cluster], rng, effects[cluster], {CLUSTER: cluster})
    table.attrs[TRUTH][names.get_sd_name(CLUSTER)] = sd
    return table


def simulate_stepped_wedge(
    coefficients: Coefficients,
    *,
    clusters: int,
    periods: int,
    trend: float | Sequence[float] = 0.0,
    icc: float = 0.02,
    cac: float = 1.0,
    mean_size: float | Sequence[float] = 20,
    size_probabilities: Sequence[float] | None = None,
    sizes: int | Sequence[int] | None = None,
    family: str = "bernoulli",
    link: str | None = None,
    random_seed: Seed = None,
    **parameters: Any,
) -> pd.DataFrame:
    """Simulate a cross-sectional stepped-wedge trial.

    Every cluster is untreated in period 0. At each later period an equal number of clusters, as
    nearly as possible and in random order, starts the treatment and keeps it.

    Parameters
    ----------
    coefficients
        The effect of one factor, and optionally the intercept, such as
        ``{"Intercept": -1, "A": 0.4}``, as in :func:`simulate_factorial`.
    clusters, periods
        Their numbers. There are ``periods - 1`` steps, and at least as many clusters.
    trend
        The change of the linear predictor for each period, or a list of each period's effect.
    icc
        The correlation within a cluster and period, as in :func:`simulate_cluster_trial`.
    cac
        The cluster autocorrelation: the proportion of that variance that persists across periods.
        The rest belongs to cluster-period effects. 1 gives the model of Hussey and Hughes (2007).
    mean_size, size_probabilities, sizes
        The number of new individuals in each period, as in :func:`simulate_cluster_trial`.
    family, link, random_seed, **parameters
        As in :func:`simulate_factorial`. The periods divide ``accrual`` equally, and each
        individual keeps the treatment of their period.

    Returns
    -------
    pandas.DataFrame
        One row for each individual, sorted by ``period`` and ``cluster``, with the factor and the
        outcome ``Y``. ``attrs["truth"]`` has the labels of the formula
        ``Y ~ A + C(period) + (1 | cluster/period)``, and ``beta[period]`` for a linear trend.

    Examples
    --------
    >>> trial = pr.simulate_stepped_wedge({"A": 0.4}, clusters=6, periods=4, sizes=10)
    >>> trial.groupby("period")["A"].sum().tolist()
    [0, 20, 40, 60]
    """
    validate_count("periods", periods, minimum=3)
    validate_count("clusters", clusters, minimum=periods - 1)
    experiment = Experiment(coefficients, family, link, parameters)
    if len(experiment.factors) != 1 or experiment.factors == [PERIOD]:
        raise ValueError(
            f"coefficients must name one factor other than {PERIOD!r}, got "
            f"{format_values(experiment.factors)}. The effect of time is given as trend=."
        )
    if not 0 <= cac <= 1:
        raise ValueError(f"cac must be between 0 and 1, got {cac!r}.")
    if np.shape(trend) not in ((), (periods,)) or not np.isfinite(trend).all():
        raise ValueError(f"trend must be a finite number or {periods} of them, got {trend!r}.")
    period_effects = np.multiply(trend, 1.0 if np.ndim(trend) else np.arange(periods))
    cluster_sd, cell_sd = _compute_cluster_sd(experiment, icc) * np.sqrt([cac, 1 - cac])

    rng = np.random.default_rng(random_seed)
    counts = _draw_sizes(periods, clusters, mean_size, size_probabilities, sizes, rng)
    period, cluster = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), clusters)
    last_control_period = _allocate_units(clusters, periods - 1, rng)
    shape = (periods, clusters, experiment.predictor_count)
    effects = rng.normal(0, cluster_sd, shape[1:]) + rng.normal(0, cell_sd, shape)
    effects += period_effects[:, None, None]
    table = experiment.simulate_table(
        (period > last_control_period[cluster]).astype(int),
        rng,
        effects[period, cluster],
        {CLUSTER: cluster, PERIOD: period},
        order_enrolment=lambda fractions: (period + fractions) / periods,
    )
    truth = experiment.compute_truth(intercept_shift=period_effects[0])
    truth[names.get_sd_name(CLUSTER)] = cluster_sd
    truth[names.get_sd_name(f"{CLUSTER}:{PERIOD}")] = cell_sd
    for index, effect in enumerate(period_effects[1:] - period_effects[0], start=1):
        truth[f"{names.BETA}[C({PERIOD})[T.{index}]]"] = effect
    if not np.ndim(trend):
        truth[f"{names.BETA}[{PERIOD}]"] = period_effects[1]
    table.attrs[TRUTH] = {label: float(value) for label, value in truth.items()}
    return table


def _allocate_units(
    unit_count: int, arm_count: int, rng: np.random.Generator, balanced: bool = True
) -> Array:
    if not balanced:
        return rng.integers(arm_count, size=unit_count)
    return rng.permutation(np.resize(rng.permutation(arm_count), unit_count))


def _compute_cluster_sd(experiment: Experiment, icc: float) -> float:
    if not 0 <= icc < 1:
        raise ValueError(f"icc must be at least 0 and less than 1, got {icc!r}.")
    return float(np.sqrt(experiment.compute_residual_variance() * icc / (1 - icc)))


def _draw_sizes(
    periods: int,
    clusters: int,
    mean_size: Any,
    probabilities: Any,
    sizes: Any,
    rng: np.random.Generator,
) -> Array:
    """Return the number of individuals by period and cluster."""
    if sizes is not None:
        if np.shape(sizes) not in ((), (clusters,)):
            raise ValueError(f"sizes has {np.size(sizes)} values for {clusters} clusters.")
        for size in np.ravel(sizes).tolist():
            validate_count("each of sizes", size)
        return np.broadcast_to(sizes, (periods, clusters))
    means = np.atleast_1d(np.asarray(mean_size, float))
    if means.ndim > 1 or not len(means) or not np.all((means > 0) & np.isfinite(means)):
        raise ValueError(f"mean_size must be one or more positive numbers, got {mean_size!r}.")
    if probabilities is not None:
        weights = np.asarray(probabilities, float)
        if weights.shape != means.shape or weights.min() < 0 or not abs(weights.sum() - 1) < 1e-8:
            raise ValueError(
                f"size_probabilities must have one value for each of the {len(means)} mean sizes "
                f"and a sum of 1, got {probabilities!r}."
            )
    cluster_means = rng.choice(means, clusters, p=probabilities)
    return np.maximum(rng.poisson(cluster_means, (periods, clusters)), 1)
