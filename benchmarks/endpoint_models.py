"""The PyMC models that an expert would write for the cases of families.py and survival.py.

Predictors are standardized, identical rows are merged, group effects and smooths are non-centred,
and each likelihood is split or marginalized where that saves work. The priors are weak, but are
not the package's.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from endpoint_cases import Case
from scipy.interpolate import BSpline

SURVIVAL_FAMILIES = ("weibull", "exponential", "lognormal", "cox")


def _standardize_columns(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / values.std(axis=0)


def _build_smooth(x: np.ndarray):
    """Build a cubic P-spline with 10 basis functions, as a line and independent deviations."""
    knots = x.min() + np.ptp(x) * np.arange(-3, 11) / 7
    basis = BSpline(knots, np.eye(10), 3)(x) @ np.linalg.pinv(np.diff(np.eye(10), 2, axis=0))
    line = np.column_stack([np.ones(len(x)), _standardize_columns(x)])
    basis -= line @ np.linalg.lstsq(line, basis)[0]
    left, values, _ = np.linalg.svd(basis, full_matrices=False)
    design = left * values * np.sqrt(len(x)) / np.linalg.norm(values)
    deviations = pm.Exponential("sd_smooth", 1) * pm.Normal("z_smooth", shape=8)
    return pm.Normal("trend", 0, 2.5) * line[:, 1] + design @ deviations


def _compute_survival_logp(family: str, time: np.ndarray, is_event: np.ndarray, eta):
    """Compute the log likelihood of times that are divided by their mean."""
    if family == "cox":
        knots = np.append([0], np.quantile(time[is_event], [0.25, 0.5, 0.75]))
        knots = np.pad(np.append(knots, time.max()), 3, "edge")
        spline = BSpline(knots, np.diag(4 / (knots[4:] - knots[:-4])), 3)
        weights = pm.Dirichlet("weights", np.ones(len(knots) - 4))
        log_hazard = pt.log(spline(time[is_event]) @ weights) + eta[is_event]
        return log_hazard.sum() - pt.exp(eta) @ (spline.antiderivative()(time) @ weights)
    scale = 1.0 if family == "exponential" else pm.LogNormal("scale", 0, 1.5)
    z = (np.log(time) - eta) / scale
    constant = is_event.sum() * pt.log(scale)
    if family == "lognormal":
        censored = pm.logcdf(pm.Normal.dist(), -z[~is_event])
        return censored.sum() - (z[is_event] ** 2).sum() / 2 - constant
    return z[is_event].sum() - pt.exp(z).sum() - constant


def _compute_ordinal_logp(codes: np.ndarray, counts: np.ndarray, eta):
    proportions = np.bincount(codes, counts).cumsum()[:-1] / counts.sum()
    cutpoints = pm.Normal(
        "cutpoints",
        np.log(proportions / (1 - proportions)),
        2.5,
        transform=pm.distributions.transforms.ordered,
    )
    edges = pt.concatenate([[-50.0], cutpoints, [50.0]])
    return pt.log(pt.sigmoid(edges[codes + 1] - eta) - pt.sigmoid(edges[codes] - eta))


def _create_distribution(family: str, eta, trials: np.ndarray | None = None):
    """Create a distribution with its dispersion. A positive outcome has a mean near 1."""
    if family.startswith("beta"):
        precision, mean = pm.LogNormal("precision", 2.5, 2), pt.sigmoid(eta)
        shapes = {"alpha": precision * mean, "beta": precision * (1 - mean)}
        return (
            pm.Beta.dist(**shapes) if trials is None else pm.BetaBinomial.dist(n=trials, **shapes)
        )
    if family == "gamma":
        shape = pm.LogNormal("shape", 1, 2)
        return pm.Gamma.dist(shape, shape * pt.exp(-eta))
    if family == "lognormal":
        return pm.LogNormal.dist(eta, pm.Exponential("sigma", 1))
    if family == "poisson":
        return pm.Poisson.dist(pt.exp(eta))
    return pm.NegativeBinomial.dist(mu=pt.exp(eta), alpha=pm.LogNormal("alpha", 1, 2))


def _compute_zero_modified_logp(family: str, y: np.ndarray, counts: np.ndarray, eta):
    zero, is_zero = pm.Beta("zero_probability", 1, 1), y == 0
    base = family.removeprefix("hurdle_").removeprefix("zero_inflated_")
    if family.startswith("zero_inflated"):
        logp = pm.logp(_create_distribution(base, eta), y)
        total = counts[is_zero] @ pt.log(zero + (1 - zero) * pt.exp(logp[is_zero]))
        return total + counts[~is_zero] @ (logp[~is_zero] + pt.log1p(-zero))
    distribution = _create_distribution(base, eta[~is_zero])
    logp = pm.logp(distribution, y[~is_zero]) + pt.log1p(-zero)
    if base in ("poisson", "negative_binomial"):
        logp -= pt.log1mexp(pm.logp(distribution, 0))
    return counts[is_zero].sum() * pt.log(zero) + counts[~is_zero] @ logp


def _compute_gaussian_logp(case: Case, rows: pd.DataFrame, y: np.ndarray, eta, unit: float):
    if error := case.options.get("standard_error"):
        sd = pt.sqrt(pm.Exponential("tau", 1) ** 2 + (rows[error].to_numpy() / unit) ** 2)
    elif formula := case.options.get("formulas", {}).get("sigma"):
        coefficients = pm.Normal("sigma_beta", 0, [2.5, 1])
        x = _standardize_columns(rows[formula.strip("~ ")].to_numpy(float))
        sd = pt.exp(coefficients[0] + coefficients[1] * x)
    else:
        sd = pm.Exponential("sigma", 1)
    return pm.logp(pm.Normal.dist(eta, sd), y)


def _compute_likelihood(case: Case, rows: pd.DataFrame, eta, unit: float):
    family, outcome, counts = case.family, rows[case.outcome], rows["size"].to_numpy(float)
    if family == "ordinal":
        return counts @ _compute_ordinal_logp(pd.factorize(outcome, sort=True)[0], counts, eta)
    if family == "categorical":
        log_odds = pt.concatenate([np.zeros((len(rows), 1)), eta], axis=1)
        codes = pd.factorize(outcome, sort=True)[0]
        return counts @ pt.special.log_softmax(log_odds, axis=1)[np.arange(len(rows)), codes]
    y = outcome.to_numpy()
    if family in SURVIVAL_FAMILIES:
        return _compute_survival_logp(family, y / y.mean(), rows["status"].to_numpy(bool), eta)
    if family == "gaussian":
        return counts @ _compute_gaussian_logp(case, rows, (y - y.mean()) / unit, eta, unit)
    if family == "bernoulli":
        return counts @ pm.logcdf(pm.Normal.dist(), (2 * y - 1) * eta)
    if family.endswith(("gamma", "lognormal")):
        y = y / y.mean()
    if family.startswith(("zero_inflated", "hurdle")):
        return _compute_zero_modified_logp(family, y, counts, eta)
    trials = rows[case.options["trials"]].to_numpy() if "trials" in case.options else None
    return counts @ pm.logp(_create_distribution(family, eta, trials), y)


def build_model(case: Case, table: pd.DataFrame) -> pm.Model:
    """Build the model, whose `beta` holds the slopes in the units of the table."""
    rows = table[case.columns].assign(size=1)
    if case.family not in SURVIVAL_FAMILIES:
        rows = table.groupby(case.columns, as_index=False, observed=True).size()
    x, coords = rows[list(case.terms)].to_numpy(float), {"term": list(case.terms)}
    unit = table[case.outcome].std() if case.family == "gaussian" else 1.0
    if case.family == "categorical":
        coords["category"] = sorted(set(table[case.outcome]))[1:]
    with pm.Model(coords=coords) as model:
        slopes = pm.Normal("z_slopes", 0, 2.5, dims=tuple(coords))
        pm.Deterministic("beta", (slopes.T * (unit / x.std(axis=0))).T, dims=tuple(coords))
        eta = _standardize_columns(x) @ slopes
        if case.family != "ordinal":
            eta += pm.Normal("intercept", 0, 5, dims=tuple(coords)[1:] or None)
        if case.smooth:
            eta += _build_smooth(rows[case.smooth].to_numpy(float))
        # The effects of a meta-analysis are integrated out in its likelihood.
        if case.group and "standard_error" not in case.options:
            codes, levels = pd.factorize(rows[case.group])
            eta += (pm.Exponential("sd", 1) * pm.Normal("z_effects", shape=len(levels)))[codes]
        pm.Potential("likelihood", _compute_likelihood(case, rows, eta, unit))
    return model
