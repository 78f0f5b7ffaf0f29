"""Posteriors against ones computed outside the project."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import (
    COORDINATES,
    MAX_Z_SCORE,
    REFERENCE_DIRECTORY,
    assert_moments_match,
    compute_moments,
    read_fixture,
    sample_posterior,
)

import pymc_reparam as pr

POSTERIORDB = [
    "diamonds-diamonds",
    "earnings-logearn_interaction",
    "kidiq-kidscore_interaction",
    "kilpisjarvi_mod-kilpisjarvi",
    "sblrc-blr",
]


def build_article(on, coordinates="whitened"):
    wide, narrow = (pr.Prior("Normal", on, mu=0, sigma=sigma) for sigma in (2, 0.2))
    priors = {"Intercept": wide, "main": wide, "A:B": narrow}
    trial = read_fixture("seed_factorial")
    return pr.factorial(
        trial, outcome="Y", factors=["A", "B"], priors=priors, coordinates=coordinates
    )


def assert_matches_article(idata, on):
    expected = (
        read_fixture("seed_factorial", "posterior").set_index(["priors_on", "variable"]).loc[on]
    )
    actual = compute_moments(idata)
    assert {"beta[A:B]", "lor[A+B]"} <= set(actual.index)
    assert_moments_match(actual, expected[expected.index.isin(actual.index)])


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("on", ["original", "centered"])
def test_article_in_all_coordinates(on, coordinates):
    # Enough draws to tell the two scales' posteriors apart.
    idata = sample_posterior(build_article(on, coordinates), draws=25_000)
    assert idata.posterior.attrs["sampler"] == "independence"
    assert_matches_article(idata, on)
    with pytest.raises(AssertionError, match="z-scores"):
        assert_matches_article(idata, "centered" if on == "original" else "original")


@pytest.mark.parametrize("sampler", ["nuts", "metropolis", "slice"])
@pytest.mark.parametrize("on", ["original", "centered"])
def test_article_under_each_sampler(on, sampler):
    idata = sample_posterior(
        build_article(on), sampler=sampler, draws=3000 if sampler == "metropolis" else 1000
    )
    assert idata.posterior.attrs["sampler"] == sampler
    assert_matches_article(idata, on)


@pytest.mark.parametrize("step", [None, pm.Metropolis, pm.Slice])
@pytest.mark.parametrize(
    ("on", "coordinates"), [("original", "whitened"), ("centered", "centered")]
)
def test_article_under_plain_pymc(on, coordinates, step):
    with build_article(on, coordinates):
        idata = pm.sample(step=step and step(), chains=2, cores=1, random_seed=1, quiet=True)
    assert_matches_article(idata, on)
    assert list(pr.summary(idata).index[3:5]) == ["beta[A:B]", "lor[A]"]


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_robust_regression_matches_jags(coordinates):
    model = pr.robust_regression(
        "weight ~ height", read_fixture("robust_regression"), coordinates=coordinates
    )
    expected = read_fixture("robust_regression", "posterior").set_index("variable")
    assert_moments_match(compute_moments(sample_posterior(model, draws=5000)), expected)


@pytest.mark.parametrize("case", POSTERIORDB)
def test_posteriordb(case):
    directory = REFERENCE_DIRECTORY / "posteriordb" / case
    if not directory.exists():
        pytest.skip("the posteriordb references are not beside the checkout")
    definition = json.loads((directory / "case.json").read_text())
    priors = {key: pr.Prior(**prior) for key, prior in definition["priors"].items()}
    model = pr.regression(
        data=pd.read_csv(directory / "data.csv"), priors=priors, **definition["arguments"]
    )
    expected = pd.read_csv(directory / "posterior.csv").set_index("variable")
    assert_moments_match(compute_moments(sample_posterior(model, draws=2500)), expected)


@pytest.mark.parametrize("sampler", ["auto", "nuts"])
def test_hex_moments_and_quantiles_match_jags(sampler):
    design = {"outcome": "events", "trials": "n", "factors": list("ABC"), "cluster": "site"}
    design["priors"] = {"Intercept": pr.Prior("Normal", mu=0, sigma=1)}
    idata = sample_posterior(
        pr.hex_factor(read_fixture("hex_trial"), **design), sampler=sampler, draws=2500
    )
    expected = read_fixture("hex_trial", "posterior").set_index("variable")
    assert_moments_match(compute_moments(idata), expected)
    summary = pr.summary(idata)
    assert summary.r_hat.max() < 1.01
    if sampler == "nuts":
        assert not idata.sample_stats["diverging"].any()
    for name in ("main_sigma", "two_way_sigma", "sd_site"):
        reference_ess = (expected.sd[name] / expected.mcse_mean[name]) ** 2
        error = np.sqrt(0.05 * 0.95 * (1 / summary.ess_tail[name] + 1 / reference_ess))
        for quantile, probability in (("q5", 0.05), ("q95", 0.95)):
            assert (
                abs((idata.posterior[name] < expected[quantile][name]).mean() - probability)
                < MAX_Z_SCORE * error
            )
