"""The contenders that run in Python. Each goes from a table to labelled draws."""

import one_thread  # noqa: F401

# isort: split
import logging
import os
import sys
from functools import partial
from pathlib import Path

import expert_models
import hierarchies  # noqa: F401 - adds its cases
import isolation
import numpy as np
import nutpie
import pandas as pd
import tables
import xarray as xr
from cases import CASES, Case
from posteriors import DRAWS, SHORT_CHAINS, SHORT_DRAWS, WARM_UP, flatten_posterior, summarize_draws

import pymc_reparam as pr

OURS, BASELINE = "pymc_reparam", "baseline"
"""This checkout, and another source tree of the package that is on PYTHONPATH."""


def get_imported_contender() -> str:
    source = Path(pr.__file__).resolve().parents[1]
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    is_on_path = any(Path(entry).resolve() == source for entry in entries)
    return BASELINE if is_on_path and source != tables.ROOT else OURS


def fit_ours(case: Case, table: pd.DataFrame, seed: int, **options) -> xr.DataTree:
    formula = f"{case.outcome} ~ {case.terms}"
    if case.builder == "regression":
        sizes = {"trials": case.trials, "exposure": case.exposure}
        model = pr.regression(formula, table, family=case.family, **sizes)
    elif case.builder == "robust_regression":
        model = pr.robust_regression(formula, table)
    else:
        design = {"outcome": case.outcome, "factors": case.variables, "cluster": list(case.groups)}
        if case.builder == "hex_factor":
            # The published prior, which the peers state too.
            design["priors"] = {"Intercept": pr.Prior("Normal", mu=0, sigma=1)}
        model = getattr(pr, case.builder)(table, family=case.family, **design)
    return pr.sample(model, random_seed=seed, progressbar=False, **options)


def read_ours(posterior: xr.Dataset) -> tuple[list[str], np.ndarray]:
    names = dict.fromkeys(label.partition("[")[0] for label in pr.summary(posterior).index)
    return flatten_posterior(posterior, list(names))


def fit_expert_model(
    case: Case,
    table: pd.DataFrame,
    seed: int,
    adaptation: str = "diag",
    qr: bool = False,
    **options,
) -> xr.DataTree:
    compiled = nutpie.compile_pymc_model(expert_models.build_model(case, table, qr))
    return nutpie.sample(
        compiled, adaptation=adaptation, seed=seed, save_warmup=False, progress_bar=False, **options
    )


def fit_short_expert_model(case: Case, table: pd.DataFrame, seed: int, **options) -> xr.DataTree:
    sizes = {"chains": SHORT_CHAINS, "draws": SHORT_DRAWS}
    return fit_expert_model(case, table, seed, **options | sizes)


def read_expert_model(posterior: xr.Dataset) -> tuple[list[str], np.ndarray]:
    return posterior["label"].values.tolist(), flatten_posterior(posterior, ["reported"])[1]


def _create_bambi_priors(case: Case, table: pd.DataFrame) -> dict:
    """State our priors where Bambi can. It has no joint or exchangeable coefficient prior."""
    from bambi import Prior

    outcome_sd = table[case.outcome].std() if case.family in expert_models.CONTINUOUS else 1
    scale, priors = Prior("Exponential", lam=1 / outcome_sd), {}
    if case.builder == "hex_factor":
        scale = Prior("HalfStudentT", nu=3, sigma=0.5)
        priors["common"] = Prior("Normal", mu=0, sigma=0.5)
    if case.builder == "robust_regression":
        priors["nu"] = Prior("Exponential", lam=1 / 30)
    elif case.family in expert_models.CONTINUOUS:
        priors["sigma"] = scale
    if case.family == "negative_binomial":
        priors["alpha"] = Prior("LogNormal", mu=1, sigma=2)
    return priors | {f"1|{group}": Prior("Normal", mu=0, sigma=scale) for group in case.groups}


def fit_bambi(case: Case, table: pd.DataFrame, seed: int, **options) -> xr.DataTree:
    import bambi

    outcome = f"p({case.outcome}, {case.trials})" if case.trials else case.outcome
    offset = f" + offset(log({case.exposure}))" if case.exposure else ""
    family = {"student_t": "t"}.get(case.family, case.family.replace("_", ""))
    model = bambi.Model(
        f"{outcome} ~ {case.terms}{offset}",
        table,
        family=family,
        priors=_create_bambi_priors(case, table),
        categorical=list(case.groups) or None,
    )
    return model.fit(
        inference_method="nutpie", tune=WARM_UP, random_seed=seed, progressbar=False, **options
    )


def read_bambi(posterior: xr.Dataset) -> tuple[list[str], np.ndarray]:
    names = [name for name in posterior.data_vars if "|" not in name or name.endswith("_sigma")]
    labels, draws = flatten_posterior(
        posterior, [name for name in names if not name.endswith("__")]
    )
    is_scale = [label in ("sigma", "nu", "alpha") or "|" in label for label in labels]
    return [x if scale else f"beta[{x}]" for x, scale in zip(labels, is_scale)], draws


CONTENDERS = {
    OURS: (fit_ours, read_ours),
    BASELINE: (fit_ours, read_ours),
    "bambi": (fit_bambi, read_bambi),
    "hand_diag": (fit_expert_model, read_expert_model),
    "hand_short": (fit_short_expert_model, read_expert_model),
    "hand_low_rank": (partial(fit_expert_model, adaptation="low_rank"), read_expert_model),
    "hand_qr": (partial(fit_expert_model, qr=True), read_expert_model),
}


def measure_run(case_name: str, contender: str, seed: int, timeout: float, chains: int) -> dict:
    logging.disable(logging.INFO)
    case, (fit, read) = CASES[case_name], CONTENDERS[contender]
    table = case.load_table()
    with isolation.measure_costs(timeout) as costs:
        idata = fit(case, table, seed, draws=DRAWS, chains=chains, cores=1)
    stats = idata["sample_stats"]
    return {
        **costs,
        **summarize_draws(*read(idata["posterior"].to_dataset())),
        "divergences": int(stats["diverging"].sum()) if "diverging" in stats else 0,
        "sampler": idata["posterior"].attrs.get("sampler", "nuts"),
    }


if __name__ == "__main__":
    path, case_name, contender, seed, timeout, chains = sys.argv[1:]
    if contender == "bambi":
        import bambi  # noqa: F401
    isolation.preload_modules()
    job = (case_name, contender, int(seed), float(timeout), int(chains))
    isolation.write_result(Path(path), partial(measure_run, *job))
