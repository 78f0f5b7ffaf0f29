"""Posteriors far from Gaussian, which the independence proposal must follow without compiling."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_moments_match, compute_moments, sample_posterior
from scipy.special import expit

import pymc_reparam as pr


def build_case(name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    counts = rng.negative_binomial(0.3, 0.3 / (0.3 + np.exp(x / 2 - 0.5)))
    if name == "sparse_ordinal":
        table = pd.DataFrame({"x": x, "y": np.round(np.exp(x / 2 + rng.normal(1, 1, len(x))))})
        return pr.regression("y ~ x", table, family="ordinal")
    if name == "rare_smooth":
        table = pd.DataFrame({"x": np.exp(x), "y": rng.binomial(1, expit(-2 - x**2 / 2))})
        return pr.regression("y ~ s(x)", table, family="bernoulli")
    return pr.regression("y ~ x", pd.DataFrame({"x": x, "y": counts}), family=name)


CASES = ["sparse_ordinal", "hurdle_negative_binomial", "zero_inflated_negative_binomial"]


@pytest.mark.parametrize("name", CASES[:2])
def test_proposal_needs_little_thinning(name):
    attrs = sample_posterior(build_case(name), draws=400).posterior.attrs
    assert attrs["sampler"] == "independence"
    assert attrs["thinning"] <= 5


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, "rare_smooth"])
def test_draws_match_nuts(name):
    model = build_case(name)
    idata = sample_posterior(model, sampler="independence", draws=2000)
    reference = sample_posterior(model, sampler="nuts", draws=2000, target_accept=0.95)
    expected = compute_moments(reference).loc[pr.summary(reference).index]
    assert_moments_match(compute_moments(idata), expected)
