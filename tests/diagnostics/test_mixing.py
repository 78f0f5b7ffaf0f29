import numpy as np
import pymc as pm
import pytest
from helpers import MAX_Z_SCORE, build_article_model

import pymc_reparam as pr

SAMPLER_OPTIONS = {"cores": 1, "progressbar": False}
COLUMNS = "model sampler ess_bulk ess_tail r_hat seconds ess_per_second divergences"


def test_the_table_holds_the_worst_of_the_free_variables():
    models = {name: build_article_model(name) for name in ("raw", "centered")}
    result = pr.compare_mixing(models, samplers="gibbs", random_seed=1, **SAMPLER_OPTIONS)
    assert list(result.table) == [*COLUMNS.split(), "max_correlation", "ess_bulk_reported"]
    table, idata = result.table.set_index("model"), result.draws["centered", "gibbs"]
    free, row = pr.summary(idata, "beta_centered"), table.loc["centered"]
    assert (row.ess_bulk, row.ess_tail) == pytest.approx((free.ess_bulk.min(), free.ess_tail.min()))
    assert row.r_hat == pytest.approx(free.r_hat.max())
    assert row.ess_bulk_reported == pytest.approx(pr.summary(idata).ess_bulk.min())
    assert row.ess_bulk > 4 * table.ess_bulk["raw"]
    alone = pr.compare_mixing(
        {"c": models["centered"]}, samplers="gibbs", random_seed=1, **SAMPLER_OPTIONS
    )
    assert alone.table.ess_bulk[0] == row.ess_bulk
    assert "centered" in repr(result)


def test_any_model_and_poor_mixing_without_a_warning():
    with pm.Model() as ridge:
        x = pm.Normal("x")
        pm.Normal("y", -x, 0.02)
        pm.Deterministic("padded", pm.math.stack([x, 1.0]))
    with pm.Model() as discrete:
        pm.Normal("x", pm.Bernoulli("k", 0.5))
    models = {"ridge": ridge, "discrete": discrete}
    result = pr.compare_mixing(
        models, samplers=["slice"], tune=100, random_seed=1, **SAMPLER_OPTIONS
    )
    slow, fast = result.table.itertuples()
    assert slow.r_hat > 1.1 and slow.max_correlation > 0.99
    assert 0 < slow.ess_bulk_reported < 100 < fast.ess_bulk
    assert abs(fast.max_correlation - 5**-0.5) < MAX_Z_SCORE / np.sqrt(fast.ess_bulk)


def test_refusals():
    with pytest.raises(TypeError, match="dict of models"):
        pr.compare_mixing([pm.Model()])
    with pytest.raises(TypeError, match="'a' is a str"):
        pr.compare_mixing({"a": "y ~ x"})
    with pytest.raises(ValueError, match="Did you mean 'slice'"):
        pr.compare_mixing({"a": pm.Model()}, samplers=["nuts", "slise"])


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["metropolis", "slice"])
def test_the_factorial_articles_gain(sampler):
    models = {name: build_article_model(name) for name in ("raw", "centered", "whitened")}
    options = {"samplers": sampler, "draws": 2000, "tune": 500, "chains": 3} | SAMPLER_OPTIONS
    raw, centered, whitened = np.transpose(
        [pr.compare_mixing(models, random_seed=s, **options).table.ess_bulk for s in range(10)]
    )
    gains = np.median(centered / raw), np.median(whitened / centered)
    print(sampler, *gains)
    assert gains[0] > 4 and gains[1] > 0.8
