"""`run_study`: distribute the replicates over workers, and collect them in one table."""

import inspect
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import joblib
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pymc_reparam._typing import Seed
from pymc_reparam.errors import (
    SamplingWarning,
    create_unknown_name_error,
    format_values,
    validate_count,
)
from pymc_reparam.posterior.contrasts import contrasts as compute_contrasts
from pymc_reparam.samplers.base import show_progress
from pymc_reparam.samplers.selection import SAMPLER_NAMES
from pymc_reparam.studies import columns
from pymc_reparam.studies.checkpoint import Checkpoint
from pymc_reparam.studies.looks import Looks, parse_looks
from pymc_reparam.studies.replicate import FitSummary, ReplicateKey, Study

type Scenarios = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]] | pd.DataFrame


def run_study(
    simulate: Callable[..., Any],
    models: Mapping[str, Callable[[Any], pm.Model]],
    *,
    replicates: int,
    scenarios: Scenarios | None = None,
    statistics: Mapping[str, Callable[[xr.DataTree], Any]] | None = None,
    contrasts: Mapping[str, Mapping[str, Any]] | None = None,
    looks: Looks | None = None,
    stop: Mapping[str, Callable[[pd.DataFrame], Any]] | None = None,
    var_names: str | Sequence[str] | None = None,
    include_free: bool = False,
    sampler: str = "auto",
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Seed = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Simulate many tables, fit every model to each, and summarize every fit.

    Parameters
    ----------
    simulate
        Takes a NumPy Generator, and a scenario's values as keywords, and returns a table. It must
        draw all its randomness from that Generator.
    models
        By name, functions from a table to a PyMC model.
    replicates
        The number of tables in each scenario.
    scenarios
        A dict of lists, whose values are crossed; or a list of dicts or a DataFrame, row by row.
    statistics
        By column name, functions of a fit's DataTree. Each returns a number for the whole fit, or
        a value for each variable as a DataArray, a Dataset or a dict by label.
    contrasts
        By name, keyword arguments of :func:`contrasts`, such as
        ``{"risk": {"compare": "A", "scale": "risk_difference"}}``. Each adds a row with that name
        as its ``variable``, or rows ``name[label]`` if it has several. For a model without arms,
        ``compare`` defaults to the name.
    looks
        The analyses of each trial, in order, including the final one. Each is a number of leading
        rows, a fraction of the rows such as ``0.5`` or ``1.0``, or a function from the table to
        the table analysed then, such as :func:`censor_trial`. A dict gives them labels.
    stop
        By name, rules that take the result rows of one model at one look and return a bool. They
        are applied in order at every look, and the first that holds ends that model's trial.
    var_names
        As in :func:`summary`. ``[]`` keeps only the contrasts or the free variables.
    include_free
        Add rows for the free variables, and a column ``free`` that marks them.
    sampler, draws, tune, chains
        As in :func:`sample`.
    cores
        The number of joblib workers, by default all. Inside ``joblib.parallel_config("dask")``
        they are those of the cluster.
    random_seed
        The table depends on this alone, and not on the workers.
    checkpoint
        A directory that stores finished replicates. The same call resumes from it, and a call with
        more `replicates` extends it.
    progressbar
        Show a bar once the study has taken a second.

    Returns
    -------
    pandas.DataFrame
        ``replicate``, ``model``, ``variable``, the scenario's columns, those of :func:`summary`,
        the statistics, ``warnings`` and ``error``. A fit that fails has one row, with its error.
        Where a table has ``attrs["truth"]``, as those of the simulators do, ``truth`` holds the
        true value and ``truth_rank`` the proportion of draws below it. Contrasts add ``lower``,
        ``upper``, ``threshold``, ``p_below`` and ``p_above``. Looks add ``look`` (the number or
        label given, and otherwise 1, 2, ...), ``look_rows`` and ``stopped`` (the name of a rule,
        or missing); a trial has no rows after a stop or a failure.

    Examples
    --------
    >>> study = pr.run_study(
    ...     lambda rng, rows: pr.simulate_factorial({"A": 0.5}, rows=rows, random_seed=rng),
    ...     {"logistic": lambda trial: pr.factorial(trial, outcome="Y", factors=["A"])},
    ...     replicates=2,
    ...     scenarios={"rows": [100, 400]},
    ...     statistics={"p_negative": lambda fit: (fit.posterior.lor < 0).mean(["chain", "draw"])},
    ...     var_names="lor",
    ...     cores=1,
    ...     random_seed=1,
    ... )
    >>> study[["replicate", "variable", "rows", "truth"]]
       replicate variable  rows  truth
    0          0   lor[A]   100    0.5
    1          1   lor[A]   100    0.5
    2          0   lor[A]   400    0.5
    3          1   lor[A]   400    0.5
    """
    validate_count("replicates", replicates)
    study = create_study(
        simulate,
        models,
        scenarios=scenarios,
        statistics=statistics,
        contrasts=contrasts,
        looks=looks,
        stop=stop,
        var_names=var_names,
        include_free=include_free,
        sampler=sampler,
        draws=draws,
        tune=tune,
        chains=chains,
    )
    with show_progress("Replicates", replicates * len(study.scenarios), progressbar) as advance:
        table = run_replicates(study, replicates, cores, random_seed, checkpoint, advance)
    warn_of_failures(table, [*study.scenarios[0], "replicate", "model"])
    return table


def create_study(
    simulate: Callable[..., Any],
    models: Mapping[str, Callable[[Any], pm.Model]],
    *,
    scenarios: Scenarios | None = None,
    statistics: Mapping[str, Callable[[xr.DataTree], Any]] | None = None,
    contrasts: Mapping[str, Mapping[str, Any]] | None = None,
    looks: Looks | None = None,
    stop: Mapping[str, Callable[[pd.DataFrame], Any]] | None = None,
    var_names: str | Sequence[str] | None = None,
    include_free: bool = False,
    sampler: str = "auto",
    draws: int = 1000,
    tune: int | None = None,
    chains: int = 4,
) -> Study:
    """Validate the arguments of `run_study` that determine a replicate."""
    if not callable(simulate):
        raise TypeError(
            f"simulate must be a function of a Generator, got a {type(simulate).__name__}."
        )
    if sampler not in SAMPLER_NAMES:
        raise create_unknown_name_error("sampler", sampler, SAMPLER_NAMES)
    validate_count("draws", draws)
    validate_count("chains", chains)
    validate_count("tune", tune or 0, minimum=0)
    study = Study(
        simulate=simulate,
        models=_validate_functions("models", models),
        scenarios=expand_scenarios(scenarios),
        statistics=_validate_functions("statistics", {} if statistics is None else statistics),
        contrasts=_validate_contrasts({} if contrasts is None else contrasts),
        looks=parse_looks(looks),
        stop_rules=_validate_functions("stop", {} if stop is None else stop),
        var_names=None if var_names is None else np.atleast_1d(var_names).tolist(),
        include_free=bool(include_free),
        sampling={"sampler": sampler, "draws": draws, "tune": tune, "chains": chains},
    )
    if not study.models:
        raise ValueError("models is empty; give at least one function from a table to a model.")
    if study.stop_rules and not study.looks:
        raise ValueError("stop needs looks, such as looks=[200, 400] or looks=[0.5, 1.0].")
    if study.var_names == [] and not (include_free or study.contrasts):
        raise ValueError("var_names is empty; name a variable, or pass contrasts or include_free.")
    _validate_column_names(study)
    return study


def run_replicates(
    study: Study,
    replicates: int,
    cores: int | None,
    random_seed: Seed,
    checkpoint_directory: str | os.PathLike[str] | None,
    advance_progress: Callable[[float], None],
) -> pd.DataFrame:
    """Run the replicates of each scenario that the checkpoint does not hold."""
    validate_count("cores", 1 if cores is None else cores)
    job_count = cores or -1
    checkpoint = None if checkpoint_directory is None else Checkpoint(checkpoint_directory)
    seed = checkpoint.seed if checkpoint and random_seed is None else None
    if seed is None:
        seed = int(np.random.default_rng(random_seed).integers(2**63))
    study = replace(study, seed=seed)

    keys = list(product(range(len(study.scenarios)), range(replicates)))
    results = checkpoint.load_results(study, keys, job_count) if checkpoint else {}
    advance_progress(len(results))
    tasks = [
        joblib.delayed(_run_replicate)(study, key, checkpoint is not None)
        for key in keys
        if key not in results
    ]
    # A larger batch would delay writing finished replicates to the checkpoint.
    parallel = joblib.Parallel(job_count, return_as="generator_unordered", batch_size=1)
    for key, fits in parallel(tasks):
        results[key] = fits
        # A failure may be transient, so it is not stored and the next call retries it.
        if checkpoint and not any(fit.error for fit in fits):
            checkpoint.save_replicate(key, fits)
        advance_progress(1)
    return study.tabulate_results({key: results[key] for key in keys})


def warn_of_failures(table: pd.DataFrame, trial_columns: list[str]) -> None:
    errors = table["error"].dropna()
    if len(errors):
        total = len(table[trial_columns].drop_duplicates())
        warnings.warn(
            f"{len(errors):,} of {total:,} fits failed; the column 'error' holds the reasons. "
            f"The first: {errors.iloc[0]}",
            SamplingWarning,
            stacklevel=3,
        )


def expand_scenarios(scenarios: Scenarios | None) -> list[dict[str, Any]]:
    """Return the keyword arguments of `simulate` for each scenario."""
    if scenarios is None:
        return [{}]
    grid: list[dict[Any, Any]]
    if isinstance(scenarios, pd.DataFrame):
        grid = scenarios.to_dict("records")
    elif isinstance(scenarios, Mapping):
        axes = [axis if pd.api.types.is_list_like(axis) else [axis] for axis in scenarios.values()]
        grid = [dict(zip(scenarios, values)) for values in product(*axes)]
    else:
        grid = [dict(scenario) for scenario in scenarios]
    if not grid:
        raise ValueError("scenarios is empty; omit it, or give each name a value.")
    for index, scenario in enumerate(grid):
        if scenario.keys() != grid[0].keys():
            raise ValueError(f"the scenarios {grid[0]} and {scenario} must set the same names.")
        for name, value in scenario.items():
            if not isinstance(value, Hashable):
                raise TypeError(
                    f"the scenario value {name}={value!r} is not hashable, so it cannot label a "
                    f"row. Give a number, a string or a tuple, and look up the rest in simulate."
                )
        if scenario in grid[:index]:
            raise ValueError(f"the scenario {scenario} is given twice; raise replicates instead.")
    return grid


def _run_replicate(
    study: Study, key: ReplicateKey, with_signatures: bool
) -> tuple[ReplicateKey, list[FitSummary]]:
    return key, study.run_replicate(key, with_signatures)


def _validate_functions(argument: str, functions: Any) -> dict[str, Any]:
    if not isinstance(functions, Mapping):
        raise TypeError(
            f"{argument} must be a dict of functions by name, got a {type(functions).__name__}."
        )
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(
                f"{argument} maps names to functions, not {name!r} to a "
                f"{type(function).__name__}. Write {{'name': lambda ...: ...}}."
            )
    return dict(functions)


def _validate_contrasts(contrasts: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(contrasts, Mapping) or not all(
        isinstance(name, str) and isinstance(arguments, Mapping)
        for name, arguments in contrasts.items()
    ):
        raise TypeError(
            f"contrasts must map names to dicts of arguments, such as "
            f"{{'risk': {{'compare': 'A', 'scale': 'risk_difference'}}}}, got {contrasts!r}."
        )
    known = list(inspect.signature(compute_contrasts).parameters)[2:]
    for name, arguments in contrasts.items():
        for argument in arguments.keys() - known:
            raise create_unknown_name_error(f"argument of contrast {name!r},", argument, known)
    return {name: dict(arguments) for name, arguments in contrasts.items()}


def _validate_column_names(study: Study) -> None:
    names = ["replicate", "model", "variable", *columns.SUMMARY, "warnings", "error"]
    names += [columns.TRUTH, columns.TRUTH_RANK, columns.FREE]
    names += [*study.scenarios[0], *study.statistics]
    if study.contrasts:
        names += columns.CONTRAST
    if study.looks:
        names += [columns.LOOK, columns.LOOK_ROWS, columns.STOPPED]
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(
            f"the table would have {format_values(duplicates)} twice; rename that scenario value "
            f"or statistic."
        )
