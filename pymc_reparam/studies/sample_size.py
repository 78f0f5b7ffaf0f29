"""`find_sample_size`: an adaptive search for the size at which power reaches a target.

Power at size n is modelled as Φ(Φ⁻¹(target) + slope · (√(n / size) − 1)), which is exact for a
z-test and holds near `size` for any smooth power curve. The posterior of `size` and `slope` is
computed on a grid. Each round of replicates is placed on both sides of its median.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import bdtr, bdtrc, log_ndtr, logsumexp, ndtri

from pymc_reparam._typing import Array, Seed
from pymc_reparam.errors import format_values, validate_count
from pymc_reparam.samplers.base import show_progress
from pymc_reparam.studies.performance import Success, evaluate_success, select_last_looks
from pymc_reparam.studies.run import (
    Scenarios,
    create_study,
    expand_scenarios,
    run_replicates,
    warn_of_failures,
)

_MIN_ROUND_REPLICATES = 100
_INITIAL_SIZE_COUNT = 5
_BRACKET_RATIO = 1.2
"""Later rounds run at the estimate divided and multiplied by this, which identifies the slope."""
_LOCAL_RATIO = 2.0
"""The final estimate uses the sizes within this factor of it, where the curve is accurate."""
_RANGE_TEST_LEVEL = 1e-4
_SLOPES = np.geomspace(0.05, 50, 40)
"""A z-test has the sum of its two critical values, such as 1.96 + 0.84."""


@dataclass(frozen=True, eq=False, repr=False)
class SampleSize:
    """The result of :func:`find_sample_size`.

    Attributes
    ----------
    size : int
        The smallest size in the search range whose estimated power reaches the target.
    interval : tuple of int
        A 95% interval for that size, which reflects the Monte Carlo error.
    study : pandas.DataFrame
        All replicates, as from :func:`run_study`.
    name : str
        The argument of the simulator that was searched.
    power : float
        The target.

    Examples
    --------
    >>> pr.SampleSize(351, (336, 367), pd.DataFrame(), "rows", 0.8)
    rows=351 gives 80% power (95% Monte Carlo interval 336 to 367)
    """

    size: int
    interval: tuple[int, int]
    study: pd.DataFrame
    name: str
    power: float

    def __repr__(self) -> str:
        return (
            f"{self.name}={self.size} gives {100 * self.power:.4g}% power "
            f"(95% Monte Carlo interval {self.interval[0]} to {self.interval[1]})"
        )


def find_sample_size(
    simulate: Callable[..., Any],
    model: Callable[[Any], pm.Model],
    *,
    success: Success,
    search: Mapping[str, tuple[int, ...] | range] | None = None,
    power: float = 0.8,
    replicates: int = 1500,
    scenarios: Scenarios | None = None,
    cores: int | None = None,
    random_seed: Seed = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
    **options: Any,
) -> SampleSize:
    """Find the size at which a simulated trial succeeds with probability `power`.

    Parameters
    ----------
    simulate
        As in :func:`run_study`. It receives the size as the keyword that `search` names.
    model
        A function from a table to a PyMC model.
    success
        Takes result rows and returns a bool for each, as in :func:`summarize_study`. A replicate
        succeeds if all rows of its last look do, so select the endpoint with ``var_names`` or
        ``contrasts``. A replicate whose fit fails does not succeed.
    search
        One keyword of `simulate`, with ``(lowest, highest)``, ``(lowest, highest, step)`` or a
        ``range``. By default ``{"rows": (50, 2000)}``. Power must increase with it.
    power
        The target probability of success.
    replicates
        The total over all sizes. Four times as many halve the interval.
    scenarios
        One value for each further keyword of `simulate`.
    cores, random_seed, checkpoint, progressbar, **options
        As in :func:`run_study`, including ``contrasts``, ``looks`` and ``stop``.

    Returns
    -------
    SampleSize
        With ``size``, its Monte Carlo ``interval``, and the ``study`` behind them.

    Raises
    ------
    ValueError
        If the size lies outside the range in `search`.

    Examples
    --------
    >>> result = pr.find_sample_size(
    ...     lambda rng, rows: pr.simulate_factorial({"A": 1.0}, rows=rows, random_seed=rng),
    ...     lambda trial: pr.factorial(trial, outcome="Y", factors=["A"]),
    ...     search={"rows": (20, 1000)},
    ...     success=lambda rows: rows["q5"] > 0,
    ...     var_names="lor", replicates=30, draws=200, cores=1, random_seed=1,
    ... )
    >>> result.interval[0] <= result.size <= result.interval[1]
    True
    """
    name, candidates = _parse_search({"rows": (50, 2000)} if search is None else search)
    if not 0 < power < 1:
        raise ValueError(f"power must be between 0 and 1, such as 0.8, got {power!r}.")
    for argument, function in {"model": model, "success": success}.items():
        if not callable(function):
            raise TypeError(f"{argument} must be a function, got a {type(function).__name__}.")
    validate_count("replicates", replicates, minimum=4 * _INITIAL_SIZE_COUNT)
    fixed, *others = expand_scenarios(scenarios)
    if others or name in fixed:
        raise ValueError(
            f"scenarios must give one value for each keyword other than {name!r}, got "
            f"{scenarios!r}. Call find_sample_size once for each scenario."
        )
    study = create_study(simulate, {"model": model}, scenarios=[fixed | {name: 0}], **options)
    # Without a seed, each round takes the one stored in its checkpoint.
    rng = None if random_seed is None else np.random.default_rng(random_seed)

    tables: list[pd.DataFrame] = []
    counts = pd.DataFrame({"successes": [], "trials": []}, dtype=int)
    sizes = _round_sizes(
        np.geomspace(candidates[0], candidates[-1], _INITIAL_SIZE_COUNT), candidates
    )
    with show_progress("Replicates", replicates, progressbar) as advance:
        while (done := int(counts["trials"].sum())) + len(sizes) <= replicates:
            count = min(max(_MIN_ROUND_REPLICATES, done // 2), replicates - done) // len(sizes)
            study = replace(study, scenarios=[fixed | {name: size} for size in sizes])
            directory = None if checkpoint is None else Path(checkpoint) / f"round-{len(tables)}"
            table = run_replicates(study, count, cores, rng, directory, advance)
            if table["error"].notna().all():
                raise ValueError(f"every fit failed at {name}={sizes}: {table['error'].iloc[0]}")
            table["replicate"] += table[name].map(counts["trials"]).fillna(0).astype(int)
            tables.append(table)
            counts = counts.add(_count_successes(table, name, success), fill_value=0).astype(int)
            estimate = _estimate_size(counts, power, candidates)[1]
            center = np.clip(estimate, candidates[0], candidates[-1])
            if center != estimate and _is_outside_range(counts, power, candidates):
                raise _create_range_error(name, candidates, estimate, counts, power, table)
            sizes = _round_sizes(center * _BRACKET_RATIO ** np.array([-1.0, 1.0]), candidates)

    table = pd.concat(tables).sort_values([name, "replicate"], kind="stable", ignore_index=True)
    warn_of_failures(table, [name, "replicate"])
    distances = np.abs(np.log(counts.index.to_numpy() / center))
    is_local = distances <= max(np.log(_LOCAL_RATIO), np.sort(distances)[1])
    lower, estimate, upper = _estimate_size(counts[is_local], power, candidates)
    if not candidates[0] - candidates.step < estimate <= candidates[-1]:
        raise _create_range_error(name, candidates, estimate, counts, power, table)
    lower, size, upper = (_round_up(value, candidates) for value in (lower, estimate, upper))
    return SampleSize(size, (lower, upper), table, name, power)


def _parse_search(search: Any) -> tuple[str, range]:
    if isinstance(search, Mapping) and len(search) == 1:
        [(name, bounds)] = search.items()
        if isinstance(bounds, tuple | list) and len(bounds) in (2, 3):
            for bound in bounds:
                validate_count(f"each number in search[{name!r}]", bound)
            bounds = range(bounds[0], bounds[1] + 1, *bounds[2:])
        if isinstance(bounds, range) and len(bounds) > 1 and 0 < bounds[0] < bounds[-1]:
            return name, bounds
    raise ValueError(
        f"search must map one keyword of simulate to an increasing range of at least two sizes, "
        f"such as {{'rows': (50, 2000)}}, got {search!r}."
    )


def _round_sizes(sizes: Array, candidates: range) -> list[int]:
    """Return the distinct candidates that are nearest to `sizes`, and at least two of them."""
    positions = np.clip((sizes - candidates[0]) / candidates.step, 0, len(candidates) - 1)
    indices = set(np.rint(positions).astype(int).tolist())
    if len(indices) == 1:
        below = min(int(positions.mean()), len(candidates) - 2)
        indices = {below, below + 1}
    return [candidates[index] for index in sorted(indices)]


def _round_up(size: float, candidates: range) -> int:
    return candidates[0] + candidates.step * int(np.ceil((size - candidates[0]) / candidates.step))


def _count_successes(table: pd.DataFrame, name: str, success: Success) -> pd.DataFrame:
    """Count the successful replicates and all replicates at each size."""
    rows = select_last_looks(table)
    succeeded = evaluate_success(rows[rows["error"].isna()], success)
    by_row = succeeded.reindex(rows.index, fill_value=False)
    by_replicate = by_row.groupby([rows[name], rows["replicate"]]).all()
    return by_replicate.groupby(level=0).agg(successes="sum", trials="size")


def _estimate_size(counts: pd.DataFrame, power: float, candidates: range) -> Array:
    """Return the 2.5%, 50% and 97.5% posterior quantiles of the size that gives `power`."""
    # The grid extends beyond the range, so that an answer outside it is recognized.
    grid = np.geomspace(candidates[0] / 4, candidates[-1] * 4, 1200)
    log_likelihood = np.zeros((len(_SLOPES), len(grid)))
    for size, successes, trials in counts[["successes", "trials"]].itertuples():
        z = ndtri(power) + _SLOPES[:, None] * (np.sqrt(size / grid) - 1)
        log_likelihood += successes * log_ndtr(z) + (trials - successes) * log_ndtr(-z)
    log_marginal = logsumexp(log_likelihood, axis=0)
    weights = np.exp(log_marginal - logsumexp(log_marginal))
    return np.interp([0.025, 0.5, 0.975], np.cumsum(weights) - weights / 2, grid)


def _is_outside_range(counts: pd.DataFrame, power: float, candidates: range) -> bool:
    """Test whether power is below the target at the highest size, or above it at the lowest."""
    lowest, highest = counts.loc[candidates[0]], counts.loc[candidates[-1]]
    p_too_low = bdtr(highest["successes"], highest["trials"], power)
    p_too_high = bdtrc(lowest["successes"] - 1, lowest["trials"], power)
    return bool(min(p_too_low, p_too_high) < _RANGE_TEST_LEVEL)


def _create_range_error(
    name: str,
    candidates: range,
    estimate: float,
    counts: pd.DataFrame,
    power: float,
    table: pd.DataFrame,
) -> ValueError:
    is_above = estimate > candidates[-1]
    size = candidates[-1] if is_above else candidates[0]
    successes, trials = counts.loc[size, ["successes", "trials"]]
    remedy = "Lower the lowest size."
    if is_above:
        variables = format_values(table["variable"].dropna().unique())
        remedy = f"Raise the highest size, or check that success can hold for all of {variables}."
    return ValueError(
        f"the range {candidates[0]} to {candidates[-1]} in search does not contain the size for "
        f"power={power}: at {name}={size}, {successes} of {trials} replicates succeeded. {remedy}"
    )
