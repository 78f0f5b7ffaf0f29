import re

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from helpers import CELL_COUNTS, MAX_Z_SCORE, sample_prior, stack_chains

import pymc_reparam as pr


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(3), 60
    columns = {"x": rng.normal(2000, 9, n), "y": rng.normal(37, 2, n), "g": np.arange(n) % 5}
    factors = {"arm": np.tile(["drug", "placebo"], 30), "B": np.arange(n) // 30}
    return pd.DataFrame(columns | factors | {"health": rng.choice(["alive", "dead"], n)})


def test_rows_event_control_and_pooled_priors(table):
    incomplete = table.assign(x=table.x.mask(table.index < 3))
    design = {"factors": ["arm", "B"], "covariates": ["x"], "cluster": "g", "control": "placebo"}
    text = pr.describe(
        pr.hex_factor(incomplete, outcome="health", event="dead", missing="drop", **design)
    )
    for expected in [
        "57 used; 3 dropped",
        "Event: health = 'dead'",
        "Factor arm: control 'placebo'",
        "Coordinates: whitened",
        "Grouping g: 5 groups",
        r"main +Normal\(mu=main_mu, sigma=main_sigma\) on the original scale, for 'arm', 'B'",
        r"two_way_sigma +HalfStudentT\(nu=3, sigma=0.3\)",
        r"sd_g +HalfStudentT\(nu=3, sigma=0.5\) on the original scale",
    ]:
        assert re.search(expected, text)
    assert repr(text) == text


def test_each_prior_has_its_scale_and_defaults_are_marked(table):
    priors = {"x": pr.Prior("Laplace", "centered", mu=1, b=2), "corr_g": pr.Prior("LKJCorr", eta=4)}
    priors["sd_g"] = pr.Prior("HalfNormal", sigma=[1, 2])
    model = pr.regression("y ~ x + (B | g)", table, family="student_t", priors=priors)
    for expected in [
        r"x +Laplace\(mu=1, b=2\) on the centered scale\n",
        r"sd_g +HalfNormal\(sigma=\[1, 2\]\) on the original scale\n",
        r"corr_g +LKJCorr\(eta=4\)",
        rf"sigma +Exponential\(lam=1\) on the standardized scale, in units of {table.y.std():.4g}",
        r"nu +Gamma.*plus 1 \(default\)",
    ]:
        assert re.search(expected, pr.describe(model))


def test_the_implied_defaults_are_those_of_prior_draws(table):
    model, draws = pr.regression("y ~ x * B + I(x**2)", table, coordinates="qr"), 1000
    mean, sd = np.array(re.findall(r"mean (\S+), sd (\S+)", pr.describe(model)), float).T
    beta = stack_chains(sample_prior(model, draws).prior.beta)
    assert (np.abs(beta.mean(axis=0) - mean) < MAX_Z_SCORE * sd / np.sqrt(draws)).all()
    assert (np.abs(beta.std(axis=0) / sd - 1) < MAX_Z_SCORE / np.sqrt(2 * draws)).all()


def test_notes_additions_and_replaced_data():
    with pytest.warns(pr.ModelWarning):
        model = pr.factorial(
            pd.DataFrame(CELL_COUNTS)[:3], outcome="y", trials="n", factors=["A", "B"]
        )
    with model:
        pm.Potential("penalty", -(model["beta"][1] ** 2))
    pr.set_data(model, CELL_COUNTS)
    text = pr.describe(model)
    assert "Empty cells" in text and "additions: 'penalty'" in text and "4 other rows" in text
    with pytest.raises(TypeError, match="builders"):
        pr.describe(pm.Model())
