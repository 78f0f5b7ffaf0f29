"""The preset priors of `hex_factor` do not depend on the units of the outcome or the exposure."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_moments_match, compute_moments, sample_posterior

import pymc_reparam as pr

ARMS = pd.DataFrame({"A": [0, 1, 0, 1], "B": [0, 0, 1, 1]})
CONTRASTS = [f"mean_difference[{arm}]" for arm in ("A", "B", "A+B")]


@pytest.mark.parametrize("family", ["gaussian", "student_t"])
def test_continuous_effects_match_least_squares_in_any_unit(family):
    rng = np.random.default_rng(0)
    table = ARMS.loc[np.arange(800) % 4].assign(site=np.arange(800) // 100)
    pressure = 140 - 8 * table.A + rng.normal(0, 12, len(table))
    means = pressure.groupby([table.B, table.A]).mean().to_numpy()
    moments = []
    for unit in (1, 1e-4, 1e5):
        model = pr.hex_factor(
            table.assign(y=unit * pressure), outcome="y", factors=["A", "B"], family=family
        )
        moments.append(compute_moments(sample_posterior(model)).loc[CONTRASTS] / unit)
        assert_moments_match(moments[-1], moments[0])
    assert (abs(moments[0]["mean"] - (means[1:] - means[0])) < moments[0]["sd"] / 2).all()


def test_cluster_sd_prior_follows_the_outcome():
    table = ARMS.loc[np.arange(40) % 4].assign(site=np.arange(40) // 5, y=np.arange(40.0) % 7 * 100)
    model = pr.hex_factor(table, outcome="y", factors=["A", "B"], family="gaussian", cluster="site")
    [prior] = model.parts.spec.group_priors
    assert prior.sd.parameters == {"nu": 3, "sigma": pytest.approx(0.5 * table.y.std())}


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"family": "poisson", "exposure": "size"}, 365_000),
        ({"family": "poisson", "exposure": "size"}, 0.001),
        ({"trials": "size"}, 100_000),
    ],
)
def test_equal_arms_show_no_effect(options, size):
    model = pr.hex_factor(ARMS.assign(y=10, size=size), outcome="y", factors=["A", "B"], **options)
    contrasts = sample_posterior(model).posterior[model.encoder.contrast_name]
    assert (abs((contrasts < 0).mean(["chain", "draw"]) - 0.5) < 0.05).all()
