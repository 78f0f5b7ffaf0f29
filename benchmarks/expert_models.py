"""The PyMC model that an expert would write: aggregated, standardized and non-centred.

It states the package's priors, so its posterior is the same.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from cases import Case
from formulaic import model_matrix
from scipy.special import logit

BINARY, CONTINUOUS = ("bernoulli", "binomial"), ("gaussian", "student_t")


def _aggregate_rows(case: Case, table: pd.DataFrame) -> pd.DataFrame:
    """Add `_count`, the individuals in a row, and `_size`, its trials or exposure."""
    size = case.trials or case.exposure
    table = table.assign(_size=table[size] if size else 1)
    table["_count"] = table["_size"] if case.trials else 1
    if case.family not in (*BINARY, "poisson"):
        return table
    cells = table.groupby([*case.variables, *case.groups], as_index=False, sort=False)
    return cells[[case.outcome, "_size", "_count"]].sum()


def _compute_moments(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    center = counts @ values / counts.sum()
    return center, np.sqrt(counts @ (values - center) ** 2 / (counts.sum() - 1))


def _build_standardized_predictor(case: Case, x: np.ndarray, rows: pd.DataFrame, qr: bool):
    """Return the predictor, standardized for a continuous outcome, and its coefficients."""
    counts, rate = rows["_count"].to_numpy(), rows[case.outcome].sum() / rows["_size"].sum()
    center, scale = _compute_moments(x, counts)
    z = (x - center) / scale
    cholesky_factor = np.linalg.cholesky((z.T * counts) @ z / counts.sum()).T
    if case.family in CONTINUOUS:
        baseline, prior_sd = 0, 10 if case.builder == "robust_regression" else 2.5
    else:
        baseline, prior_sd = (logit(rate), 2.5) if case.family in BINARY else (np.log(rate), 1)
    intercept = pm.Normal("intercept", baseline, max(prior_sd, 2.5))
    if qr:
        inverse, free = (
            np.linalg.inv(cholesky_factor),
            pm.Normal("free", 0, prior_sd, shape=len(cholesky_factor)),
        )
        eta, slopes = (z @ inverse) @ free, inverse @ free
    else:
        slopes = pm.Flat("free", shape=len(cholesky_factor))
        pm.Potential("joint_prior", -0.5 * pt.sqr((cholesky_factor / prior_sd) @ slopes).sum())
        eta = z @ slopes
    return intercept + eta, pt.concatenate(
        [[intercept - (center / scale) @ slopes], slopes / scale]
    )


def _build_exchangeable_predictor(x: np.ndarray, terms: list[str]):
    orders = np.array([term.count(":") + 1 for term in terms])
    parts = [pm.Normal("intercept", 0, 1, shape=1)]
    for order, name in enumerate(["main", "two_way"], 1):
        mu, sigma = pm.Normal(f"{name}_mu", 0, 0.4), pm.HalfStudentT(f"{name}_sigma", 3, 0.3)
        parts.append(mu + sigma * pm.Normal(f"{name}_z", shape=int((orders == order).sum())))
    beta = pt.concatenate([*parts, pm.Normal("higher", 0, 0.3, shape=int((orders > 2).sum()))])
    return beta[0] + x @ beta[1:], beta


def _build_group_term(case: Case, rows: pd.DataFrame, group: str, outcome_sd: float):
    """Return the term, and its reported sds and correlation."""
    index, levels = pd.factorize(rows[group])
    if case.builder == "hex_factor":
        sd = pm.HalfStudentT(f"{group}_sd", 3, 0.5)
    else:
        sd = pm.Exponential(f"{group}_sd", 1)
    intercept_z = pm.Normal(f"{group}_z", shape=len(levels))
    if (slope := case.groups[group]) is None:
        return (sd * intercept_z)[index], {f"sd_{group}": sd * outcome_sd}
    values = rows[slope].to_numpy(float)
    center, scale = _compute_moments(values, rows["_count"].to_numpy())
    slope_sd, rho = pm.Exponential(f"{group}_slope_sd", 1), 2 * pm.Beta(f"{group}_rho", 2, 2) - 1
    slope_z = rho * intercept_z + pt.sqrt(1 - rho**2) * pm.Normal(
        f"{group}_slope_z", shape=len(levels)
    )
    shift = slope_sd * center / scale
    sd_at_zero = pt.sqrt(sd**2 - 2 * rho * sd * shift + shift**2)
    return (sd * intercept_z)[index] + (slope_sd * slope_z)[index] * ((values - center) / scale), {
        f"sd_{group}[Intercept]": sd_at_zero * outcome_sd,
        f"sd_{group}[{slope}]": slope_sd * outcome_sd / scale,
        f"corr_{group}[Intercept, {slope}]": (rho * sd - shift) / sd_at_zero,
    }


def _add_likelihood(case: Case, eta, y: np.ndarray, size: np.ndarray, outcome_sd: float) -> dict:
    """Add the likelihood, and return the family's parameters."""
    if case.family in BINARY:
        pm.Potential("outcome", (y * eta - size * pt.softplus(eta)).sum())
        return {}
    if case.family == "poisson":
        pm.Potential("outcome", (y * eta - size * pt.exp(eta)).sum())
        return {}
    if case.family == "negative_binomial":
        alpha = pm.LogNormal("shape", 1, 2)
        pm.NegativeBinomial("outcome", mu=size * pt.exp(eta), alpha=alpha, observed=y)
        return {"alpha": alpha}
    robust = case.builder == "robust_regression"
    sigma = pm.Uniform("residual_sd", 1e-3, 1000) if robust else pm.Exponential("residual_sd", 1)
    if case.family == "gaussian":
        pm.Normal("outcome", eta, sigma, observed=y)
        return {"sigma": sigma * outcome_sd}
    nu = (
        pm.Exponential("degrees_of_freedom", 1 / 30)
        if robust
        else 1 + pm.Gamma("degrees_of_freedom", 2, 0.1)
    )
    pm.StudentT("outcome", nu, mu=eta, sigma=sigma, observed=y)
    return {"sigma": sigma * outcome_sd, "nu": nu}


def build_model(case: Case, table: pd.DataFrame, qr: bool) -> pm.Model:
    """Build the model. Its variable `reported` holds the parameters under the package's labels."""
    rows = _aggregate_rows(case, table)
    design = model_matrix(case.predictors, rows)
    x, terms = design.to_numpy(float)[:, 1:], list(design.columns)
    y = rows[case.outcome].to_numpy()
    center, outcome_sd = (y.mean(), y.std(ddof=1)) if case.family in CONTINUOUS else (0, 1)
    with pm.Model() as model:
        if case.builder == "hex_factor":
            eta, beta = _build_exchangeable_predictor(x, terms[1:])
        else:
            eta, beta = _build_standardized_predictor(case, x, rows, qr)
        reported_scales = {
            rv.name: rv for rv in model.free_RVs if rv.name.endswith(("_mu", "_sigma"))
        }
        for group in case.groups:
            term, scales = _build_group_term(case, rows, group, outcome_sd)
            eta, reported_scales = eta + term, reported_scales | scales
        reported_scales |= _add_likelihood(
            case, eta, (y - center) / outcome_sd, rows["_size"].to_numpy(), outcome_sd
        )
        model.add_coord("label", [*(f"beta[{term}]" for term in terms), *reported_scales])
        beta = beta * outcome_sd + center * (np.arange(len(terms)) == 0)
        reported = pt.concatenate([beta, *(value[None] for value in reported_scales.values())])
        pm.Deterministic("reported", reported, dims="label")
    return model
