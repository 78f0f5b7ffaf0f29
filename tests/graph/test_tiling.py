import numpy as np
import pytest
from random_models import FAMILIES, FURTHER_FAMILIES, create_random_table

import pymc_reparam as pr
from pymc_reparam.graph import tiling
from pymc_reparam.graph.softplus_sum import sum_softplus
from pymc_reparam.linalg.arrays import sum_logarithms
from pymc_reparam.model.target import create_target


@pytest.mark.parametrize("family", FAMILIES + FURTHER_FAMILIES)
def test_tiles_and_threads_do_not_change_the_density(family, monkeypatch):
    rng = np.random.default_rng(0)
    table = create_random_table(rng, family)
    table["x"] += rng.normal(0, 0.01, len(table))
    trials = "n" if family in ("binomial", "beta_binomial") else None
    model = pr.regression("y ~ x + (1 | g)", table, family=family, trials=trials)
    whole = create_target(model).density
    monkeypatch.setattr(tiling, "_MIN_TILED_ROWS", 1)
    monkeypatch.setattr(tiling, "_MIN_ROWS_PER_PARAMETER", 0)
    monkeypatch.setattr(tiling, "_TILE_ROWS", 7 if family == "gaussian" else 50)
    tiled = create_target(model).density
    points = whole.start + rng.normal(size=(5, whole.size))
    assert type(tiled.batched) is not type(whole.batched)
    np.testing.assert_allclose(tiled(points), whole(points), rtol=1e-12)
    np.testing.assert_array_equal(tiled(points, threads=2), tiled(points))


@pytest.mark.parametrize("log_sd", [1, 8, 100])
def test_sum_logarithms_is_accurate_where_products_underflow(log_sd):
    logs = log_sd * np.random.default_rng(0).normal(-1, 1, (3, 1001))
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(sum_logarithms(np.exp(logs)), logs.sum(axis=1), rtol=1e-13)


@pytest.mark.parametrize("scale", [1, 30, 2000])
@pytest.mark.parametrize("length", [5, 32, 1001])
def test_sum_softplus_is_accurate_where_products_overflow(scale, length):
    x = scale * np.random.default_rng(0).normal(size=(3, length))
    with np.errstate(over="ignore"):
        found = sum_softplus(x)
    np.testing.assert_allclose(found, np.logaddexp(0, x).sum(axis=1), rtol=1e-13, atol=1e-13)
