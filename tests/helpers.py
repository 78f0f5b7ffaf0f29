"""Reference data, and comparisons whose tolerances come from the Monte Carlo error."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from arviz_stats.base import array_stats
from scipy import stats

import pymc_reparam as pr
from pymc_reparam.diagnostics.convergence import flatten_variables

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
REFERENCE_DIRECTORY = Path(__file__).parents[2] / "shared" / "reference"
"""Large reference cases outside the repository. Tests skip them if they are absent."""
COORDINATES = ["raw", "centered", "standardized", "qr", "whitened"]
CELL_COUNTS = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "y": [14, 22, 26, 29], "n": [50, 60, 70, 80]}
NO_COMPILE = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False}
"""Keyword arguments with which a PyMC call evaluates its graph in Python."""
MAX_Z_SCORE = 4.5
"""Tolerance in standard errors: one false positive in 150,000 comparisons."""


def read_fixture(case, name="data"):
    return pd.read_csv(FIXTURE_DIRECTORY / case / f"{name}.csv")


def sample_posterior(model, **options):
    return pr.sample(model, **{"random_seed": 1, "cores": 1, "progressbar": False} | options)


def sample_prior(model, draws=50):
    names = [var.name for var in model.free_RVs + model.deterministics]
    return pm.sample_prior_predictive(
        draws, model, names, 1, compile_kwargs={"mode": "FAST_COMPILE"}
    )


def stack_chains(array):
    """Merge the chain and draw dimensions into one leading axis."""
    return array.values.reshape(-1, *array.shape[2:])


def build_article_model(coordinates):
    """Build the 2 x 2 factorial model of the article, with its priors."""
    sds = {"Intercept": 2, "main": 2, "A:B": 0.2}
    priors = {key: pr.Prior("Normal", mu=0, sigma=sd) for key, sd in sds.items()}
    data = read_fixture("seed_factorial")
    return pr.factorial(
        data, outcome="Y", factors=["A", "B"], priors=priors, coordinates=coordinates
    )


def compute_moments(idata, var_names=None):
    """Compute each parameter's mean and sd, with their Monte Carlo standard errors."""
    posterior = idata.posterior.to_dataset()
    labels, draws = flatten_variables(posterior, var_names or list(posterior.data_vars))
    mean, sd = draws.mean(axis=(1, 2)), draws.std(axis=(1, 2), ddof=1)
    # Standardize first, because ArviZ treats draws of a very small scale as constant.
    standardized = (draws - mean[:, None, None]) / sd[:, None, None]
    errors = {
        f"mcse_{moment}": sd * array_stats.mcse(standardized, method=moment)
        for moment in ("mean", "sd")
    }
    return pd.DataFrame({"mean": mean, "sd": sd} | errors, labels)


def assert_moments_match(actual, expected):
    """Compare `mean` and `sd` by label. An `expected` without MCSE columns is exact."""
    actual = actual.loc[expected.index]
    mcse_mean = expected.get("mcse_mean", 0)
    # A missing `mcse_sd` is assumed to have the same ratio to `mcse_mean` as in `actual`.
    mcse_sd = expected.get("mcse_sd", mcse_mean * actual.mcse_sd / actual.mcse_mean)
    for moment, expected_mcse in (("mean", mcse_mean), ("sd", mcse_sd)):
        z = (actual[moment] - expected[moment]) / np.hypot(actual[f"mcse_{moment}"], expected_mcse)
        assert (z.abs() < MAX_Z_SCORE).all(), f"z-scores of the {moment}s:\n{z.round(1)}"


def compute_rank_p_value(truths, draws):
    """Test the mean and variance of the ranks' normal scores, with a Bonferroni correction."""
    ranks = (draws < truths[:, None]).sum(axis=1)
    uniforms = (ranks + np.random.default_rng(0).random(ranks.shape)) / (draws.shape[1] + 1)
    scores = stats.norm.ppf(uniforms)
    # Under calibration every column has mean zero; the last pools the variance over parameters.
    columns = np.column_stack([scores, scores**2 - 1, (scores**2 - 1).mean(axis=1)])
    return columns.shape[1] * stats.ttest_1samp(columns, 0).pvalue.min()
