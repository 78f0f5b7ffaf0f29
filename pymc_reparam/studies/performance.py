"""The operating characteristics of a study, each with its Monte Carlo standard error."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_reparam.errors import create_unknown_name_error
from pymc_reparam.studies import columns
from pymc_reparam.studies.columns import FREE, LOOK, LOOK_ROWS, STOPPED

type Success = Callable[[pd.DataFrame], Any]

_EFFICACY, _FUTILITY = "efficacy", "futility"


def summarize_study(
    study: pd.DataFrame,
    *,
    truth: Mapping[str, float | str] | None = None,
    success: Success | None = None,
) -> pd.DataFrame:
    """Estimate bias, coverage, power, type I error and stopping, with Monte Carlo errors.

    Parameters
    ----------
    study
        From :func:`run_study`. A trial with several looks is summarized at its last one.
    truth
        By label, a true value or the name of the scenario's column that holds it. These add to
        the study's column ``truth``. Without a true value, bias and coverage are NaN.
    success
        Takes the rows and returns which count towards power, such as
        ``lambda rows: rows["p_negative"] > 0.95``. By default, if the study has a stop rule named
        ``"efficacy"``, the trials that it stopped. Otherwise the rows whose 90% interval excludes
        zero, or a contrast's threshold, except in trials stopped by a rule named ``"futility"``.

    Returns
    -------
    pandas.DataFrame
        One row for each scenario, model and variable, with the counts ``fits``, ``failures`` and
        ``warned``. Trials that failed are counted, and not averaged. Each estimate is followed by
        its ``_mcse``: ``bias`` of the posterior mean, ``coverage`` of the 90% interval,
        ``mean_sd``, ``power``, and ``type_1_error``, which is the rate of success where the true
        value is zero, or a contrast's threshold. With looks there are also ``expected_size`` in
        rows, and the probabilities ``stop_<rule>`` and ``stop_<rule>_at_<look>``.

    Examples
    --------
    >>> study = pr.run_study(
    ...     lambda rng: pr.simulate_factorial({"A": 1.5}, rows=400, random_seed=rng),
    ...     {"logistic": lambda trial: pr.factorial(trial, outcome="Y", factors=["A"])},
    ...     replicates=3, var_names="lor", cores=1, random_seed=1,
    ... )
    >>> pr.summarize_study(study)[["variable", "fits", "failures", "power"]]
      variable  fits  failures  power
    0   lor[A]     3         0    1.0
    """
    cell = [*get_scenario_columns(study), "model"]
    looks = list_looks(study) if has_looks(study) else []
    study = select_last_looks(study)
    failed = study["error"].notna()
    rows = study[~failed]
    true_values = _get_true_values(rows, truth or {})
    succeeded = evaluate_success(rows, success).astype(float)
    is_covered = true_values.between(rows["q5"], rows["q95"])
    measures = {
        "bias": rows["mean"] - true_values,
        "coverage": is_covered.astype(float).where(true_values.notna()),
        "mean_sd": rows["sd"],
        "power": succeeded,
        "type_1_error": succeeded.where(true_values == _get_null_values(rows)),
    }
    if looks:
        measures["expected_size"] = rows[LOOK_ROWS]
        for rule in get_stop_rules(study):
            is_stopped = rows[STOPPED] == rule
            measures[f"stop_{rule}"] = is_stopped
            for look in looks:
                measures[f"stop_{rule}_at_{look}"] = is_stopped & (rows[LOOK] == look)

    keys = [rows[name] for name in [*cell, "variable"]]
    groups = pd.DataFrame(measures, dtype=float).groupby(keys, sort=False, dropna=False)
    warned = rows["warnings"].notna().groupby(keys, sort=False, dropna=False).sum()
    means, errors = groups.mean(), groups.sem()
    estimates = {"fits": groups.size(), "warned": warned}
    for name in measures:
        estimates |= {name: means[name], f"{name}_mcse": errors[name]}
    failures = study[cell].assign(failures=failed).groupby(cell, sort=False, dropna=False).sum()
    table = failures.reset_index().merge(pd.DataFrame(estimates).reset_index(), "left", cell)
    table[["fits", "warned"]] = table[["fits", "warned"]].fillna(0).astype(int)
    return table[[*cell, "variable", "fits", "failures", *list(estimates)[1:]]]


def get_scenario_columns(study: pd.DataFrame) -> list[str]:
    """Identify the scenario's columns by position, which a CSV file preserves unlike `attrs`."""
    if not isinstance(study, pd.DataFrame):
        raise TypeError(f"study must be the table from run_study, got a {type(study).__name__}.")
    names = list(study.columns)
    for name in ("replicate", "model", "variable", *columns.SUMMARY):
        if name not in names:
            raise ValueError(f"study has no column {name!r}; pass the table from run_study.")
    return names[names.index("variable") + 1 : names.index(columns.SUMMARY[0])]


def has_looks(study: pd.DataFrame) -> bool:
    return {LOOK, LOOK_ROWS, STOPPED} <= set(study.columns)


def get_stop_rules(study: pd.DataFrame) -> list[str]:
    declared = study.attrs.get(columns.STOP_RULES, [])
    return list(dict.fromkeys([*declared, *study[STOPPED].dropna().unique()]))


def list_looks(study: pd.DataFrame) -> list[Any]:
    """List the looks that any trial reached, in the order of the design."""
    looks = study[LOOK].unique().tolist()
    return sorted(looks) if pd.api.types.is_numeric_dtype(study[LOOK]) else looks


def select_last_looks(study: pd.DataFrame) -> pd.DataFrame:
    """Keep the rows of each trial's last look, with a warning from any of its looks."""
    study = study.reset_index(drop=True)
    if not has_looks(study):
        return study
    trial = [*get_scenario_columns(study), "model", "replicate"]
    if study.duplicated([*trial, LOOK, "variable"]).any():
        raise ValueError(
            "study has the same replicate twice at one look. Before concatenating studies, give "
            "their replicates distinct numbers."
        )
    keys = [study[name] for name in trial]
    position = study[LOOK].map({look: index for index, look in enumerate(list_looks(study))})
    is_last = position == position.groupby(keys, dropna=False).transform("max")
    warnings = study["warnings"].groupby(keys, dropna=False).transform("first")
    return study.assign(warnings=warnings)[is_last]


def evaluate_success(rows: pd.DataFrame, success: Success | None) -> pd.Series:
    """Return whether each row counts towards power."""
    if success is not None:
        result = success(rows)
        if np.shape(result) != (len(rows),) or np.asarray(result).dtype != bool:
            raise ValueError("success must return a bool for each row, as rows['q5'] > 0 does.")
        return pd.Series(result, rows.index, bool)
    if has_looks(rows) and _EFFICACY in get_stop_rules(rows):
        return rows[STOPPED] == _EFFICACY
    null_values = _get_null_values(rows)
    excludes_null = (rows["q5"] > null_values) | (rows["q95"] < null_values)
    return excludes_null & (rows[STOPPED] != _FUTILITY) if has_looks(rows) else excludes_null


def _get_null_values(rows: pd.DataFrame) -> pd.Series | float:
    return rows["threshold"].fillna(0) if set(columns.CONTRAST) <= set(rows.columns) else 0.0


def _get_true_values(rows: pd.DataFrame, truth: Mapping[str, float | str]) -> pd.Series:
    true_values = rows.get(columns.TRUTH, pd.Series(np.nan, rows.index))
    for label, value in truth.items():
        is_selected = rows["variable"] == label
        if not is_selected.any():
            raise create_unknown_name_error("variable in truth=", label, rows["variable"].unique())
        if isinstance(value, str) and value not in rows:
            raise create_unknown_name_error("column in truth=", value, rows.columns)
        true_values = true_values.mask(
            is_selected, rows[value] if isinstance(value, str) else value
        )
    return true_values


def select_mixing_rows(study: pd.DataFrame) -> pd.DataFrame:
    """Select the rows of the free variables if the study has them, and otherwise all results."""
    get_scenario_columns(study)
    rows = study[study[FREE]] if FREE in study else study[study["variable"].notna()]
    if rows.empty:
        raise ValueError("study has no finished fit; its column 'error' holds the reasons.")
    return rows


def ess_ratios(study: pd.DataFrame, model: str, baseline: str) -> pd.DataFrame:
    """Divide the bulk ESS of `model` by that of `baseline`, for each table and variable.

    Parameters
    ----------
    study
        From :func:`run_study`. With ``include_free=True`` the free variables are compared, as in
        the factorial article, and otherwise the reported ones. Those whose labels differ, such as
        ``beta_raw[A]`` and ``beta_centered[A]``, are paired in their order.
    model, baseline
        Names of the study's models.

    Returns
    -------
    pandas.DataFrame
        The scenario's columns, ``replicate``, the baseline's ``variable``, and ``ratio``.

    Examples
    --------
    >>> from functools import partial
    >>> build = partial(pr.factorial, outcome="Y", factors=["A", "B"])
    >>> study = pr.run_study(
    ...     lambda rng: pr.simulate_factorial({"A": 0.5, "B": 0.9}, rows=400, random_seed=rng),
    ...     {name: partial(build, coordinates=name) for name in ["raw", "centered"]},
    ...     replicates=2, sampler="gibbs", include_free=True, cores=1, random_seed=1,
    ... )
    >>> bool(pr.ess_ratios(study, "centered", "raw")["ratio"].min() > 3)
    True
    """
    keys = [*get_scenario_columns(study), "replicate", *[LOOK] * has_looks(study), "variable"]
    rows = select_mixing_rows(study)
    for name in (baseline, model):
        if not (rows["model"] == name).any():
            raise create_unknown_name_error("model", name, rows["model"].unique())
    denominator = rows.loc[rows["model"] == baseline, [*keys, "ess_bulk"]]
    numerator = rows.loc[rows["model"] == model, [*keys, "ess_bulk"]]
    if FREE in study:
        baseline_labels = pd.Index(denominator["variable"].unique())
        model_labels = pd.Index(numerator["variable"].unique())
        if len(baseline_labels) != len(model_labels):
            raise ValueError(
                f"{model!r} has {len(model_labels)} free variables and {baseline!r} has "
                f"{len(baseline_labels)}, so they cannot be paired. Omit include_free to compare "
                f"the reported variables."
            )
        renamed = zip(
            model_labels.difference(baseline_labels, sort=False),
            baseline_labels.difference(model_labels, sort=False),
        )
        numerator = numerator.replace({"variable": dict(renamed)})
    pairs = denominator.merge(numerator, on=keys, suffixes=("_baseline", "_model"))
    if pairs.empty:
        raise ValueError(f"{model!r} and {baseline!r} share no variable in any replicate.")
    return pairs[keys].assign(ratio=pairs["ess_bulk_model"] / pairs["ess_bulk_baseline"])
