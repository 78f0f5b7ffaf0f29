"""Small mixed models with stored NUTS references, and the statistics that are compared."""

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy.special import expit

import pymc_reparam as pr
from pymc_reparam.diagnostics.convergence import flatten_variables

QUANTILES = (0.025, 0.975)


def simulate_table():
    """`inner` is nested in `outer`; the other groupings are crossed. Only `null` has no effect."""
    rng, size = np.random.default_rng(7), 96
    table = pd.DataFrame({"x": rng.normal(size=size), "w": rng.integers(1, 4, size)})
    table["inner"] = rng.permutation(size) % 40
    table["outer"], table["row"] = table["inner"] // 5, np.arange(size)
    for name, count in {"two": 2, "three": 3, "null": 4, "crossed": 12}.items():
        table[name] = rng.integers(count, size=size)
    eta = 0.5 * table["x"] + 0.4 * rng.normal(size=8)[table["outer"]] * table["x"]
    for name, sd in {"inner": 0.7, "outer": 0.6, "two": 0.4, "three": 0.4, "crossed": 0.5}.items():
        eta += sd * rng.normal(size=size)[table[name]]
    latent = eta + rng.logistic(size=size)
    return table.assign(
        normal=eta + rng.normal(0, 0.6, size),
        heavy=eta + 0.5 * rng.standard_t(3, size),
        binary=rng.binomial(1, expit(2 * eta)),
        count=rng.poisson(table["w"] * np.exp(eta)),
        grade=np.digitize(latent, [-1, 0.3, 1.5]),
        time=np.exp(-0.5 * eta) * rng.weibull(1.5, size),
        status=rng.binomial(1, 0.75, size),
        se=rng.uniform(0.3, 1.5, size),
        saturated=rng.binomial(1, expit(3 * eta + 8 * rng.normal(size=40)[table["inner"]])),
    )


CASES = {
    "gaussian_two_groups": ("normal ~ x + (1 | two)", {}),
    "gaussian_crossed": ("normal ~ x + (1 | inner) + (x | crossed) + (1 | null)", {}),
    "gaussian_nested_slopes": (
        "normal ~ x + (x | inner) + (x | outer)",
        {"weights": "w", "priors": {"x": pr.Prior("Laplace", mu=0, b=0.1)}},
    ),
    "gaussian_smooth": ("normal ~ s(x, k=6) + (1 | inner)", {}),
    "gaussian_bounded": (
        "normal ~ x + w + (1 | inner)",
        {"priors": {"w": pr.Prior("HalfNormal", sigma=1)}},
    ),
    "gaussian_sigma_formula": ("normal ~ x + (1 | outer)", {"formulas": {"sigma": "~ x"}}),
    "meta_analysis": ("normal ~ x + (1 | row) + (1 | outer)", {"standard_error": "se"}),
    "student_t_crossed": (
        "heavy ~ x + (x | outer) + (1 | inner) + (1 | three)",
        {"family": "student_t"},
    ),
    "student_t_weighted": ("heavy ~ x + (1 | three)", {"family": "student_t", "weights": "w"}),
    "bernoulli_nested": ("binary ~ x + (1 | inner) + (1 | outer)", {"family": "bernoulli"}),
    "bernoulli_saturated": (
        "saturated ~ x + (1 | inner) + (1 | outer)",
        {"family": "bernoulli", "priors": {"sd_inner": pr.Prior("HalfNormal", sigma=10)}},
    ),
    "poisson_crossed": (
        "count ~ x + (1 | inner) + (1 | three) + (1 | null)",
        {"family": "poisson", "exposure": "w"},
    ),
    "negative_binomial_slopes": ("count ~ x + (x | outer)", {"family": "negative_binomial"}),
    "ordinal_crossed": ("grade ~ x + (1 | inner) + (1 | two)", {"family": "ordinal"}),
    "cox_frailty": ("time ~ x + (1 | outer)", {"family": "cox", "status": "status"}),
}


def build_case_model(name, **overrides):
    formula, options = CASES[name]
    return pr.regression(formula, simulate_table(), **options | overrides)


def select_draws(posterior):
    """Return the labels and the draws of the reported parameters and of a few effects."""
    reported = dict.fromkeys(label.partition("[")[0] for label in pr.summary(posterior).index)
    effects = [name for name in posterior.data_vars if name.startswith("u_")]
    effects = [name for name in effects if not name.endswith(("_standardized", "__"))]
    first_levels = {posterior[name].dims[2]: slice(2) for name in effects}
    return flatten_variables(posterior.isel(first_levels), [*reported, *effects])


def compute_statistics(posterior):
    """Compute the means, sds and `QUANTILES` of the selected draws, with their MCSEs."""
    labels, draws = select_draws(posterior)
    columns = {"mean": draws.mean(axis=(1, 2)), "sd": draws.std(axis=(1, 2))}
    columns |= {f"mcse_{name}": array_stats.mcse(draws, method=name) for name in ("mean", "sd")}
    for probability in QUANTILES:
        columns[f"q{probability}"] = np.quantile(draws, probability, axis=(1, 2))
        error = array_stats.mcse(draws, method="quantile", prob=probability)
        columns[f"mcse_q{probability}"] = error
    return pd.DataFrame(columns, pd.Index(labels, name="variable"))
