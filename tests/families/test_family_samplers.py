"""Every sampler and coordinate system gives one posterior for the families with several parts."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import COORDINATES, assert_moments_match, compute_moments, sample_posterior
from random_models import create_random_table

import pymc_reparam as pr
from pymc_reparam.graph.density import LogDensity

CASES = {
    "ordinal": {"link": "probit"},
    "categorical": {},
    "gaussian": {"formulas": {"sigma": "~ z"}},
    "beta": {"link": "cloglog"},
    "hurdle_negative_binomial": {"formulas": {"zero_probability": "~ z"}},
}


def build_case(family, terms="x", coordinates="whitened"):
    table = create_random_table(np.random.default_rng(0), family)
    options = CASES[family] | {"family": family, "coordinates": coordinates}
    return pr.regression(f"y ~ {terms}", table, **options)


def assert_same_posterior(idata, reference_model):
    reference = sample_posterior(reference_model, sampler="independence", random_seed=2)
    expected = compute_moments(reference).loc[pr.summary(reference).index]
    assert_moments_match(compute_moments(idata), expected)


@pytest.mark.parametrize("family", ["ordinal", "gaussian"])
def test_blockwise_sampler_agrees(family):
    model = build_case(family, "x + (1 | g)")
    assert_same_posterior(sample_posterior(model, sampler="blockwise"), model)


@pytest.mark.parametrize("coordinates", COORDINATES[:4])
def test_coordinates_agree(coordinates):
    idata = sample_posterior(build_case("ordinal", coordinates=coordinates))
    assert_same_posterior(idata, build_case("ordinal"))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["nuts", "metropolis", "slice", "gibbs", "pymc"])
@pytest.mark.parametrize("family", CASES)
def test_compiled_samplers_agree(family, sampler):
    model = build_case(family)
    if sampler == "pymc":
        idata = pm.sample(model=model, chains=2, cores=1, random_seed=1, quiet=True)
    else:
        draws = 4000 if sampler == "metropolis" else 1000
        # Updates of one coordinate cross the ridge of alpha and the intercept in about 20 sweeps.
        draws *= 8 if family == "hurdle_negative_binomial" and sampler != "nuts" else 1
        idata = sample_posterior(model, sampler=sampler, draws=draws)
    assert_same_posterior(idata, model)


def test_whitening_is_centred_on_sigma_when_groups_have_two_rows():
    rng, subject = np.random.default_rng(0), np.arange(2000) // 2
    outcome = rng.normal(0, 3, 1000)[subject] + rng.normal(0, 1 + subject % 2)
    table = pd.DataFrame({"subject": subject, "arm": subject % 2, "y": outcome})
    model = pr.regression("y ~ arm + (1 | subject)", table, formulas={"sigma": "~ 0 + C(arm)"})
    density = LogDensity(model, model.parts.start, is_stable=True)
    evaluator = density.create_evaluator([model["sigma_beta"]])
    [centre] = evaluator.evaluate_point(*density.unravel_points(density.start).values())
    # The joint mode is lower by more than log(sqrt(2)) = 0.35; the standard error is 0.03.
    expected = np.log(table.groupby(["arm", "subject"]).y.var().groupby("arm").mean()) / 2
    np.testing.assert_allclose(centre, expected, atol=0.03)
