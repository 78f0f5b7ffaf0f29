"""Products that exploit the structure of a large matrix equal the dense products."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import MAX_Z_SCORE, assert_moments_match, compute_moments, sample_posterior
from scipy.special import digamma

import pymc_reparam as pr
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.linalg.structured import StructuredMatrix


def create_matrix(kind):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(300, 300))
    if kind == "triangular":
        return np.triu(matrix)
    if kind == "dense":
        return matrix
    design = np.eye(300)[rng.integers(0, 300, 900)] * matrix[0] + matrix[1]
    design[:, :3] = rng.normal(size=(900, 3))
    if kind == "sparse_in_sampled_rows":
        is_sampled = np.isin(np.arange(900), np.linspace(0, 899, 31).astype(int))
        design[~is_sampled] += rng.normal(size=(869, 300))
    return design


@pytest.mark.parametrize("kind", ["dense", "triangular", "indicators", "sparse_in_sampled_rows"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_products_equal_dense_products(kind, order):
    matrix = np.asarray(create_matrix(kind), order=order)
    structured, rng = StructuredMatrix(matrix), np.random.default_rng(1)
    assert structured.is_sparse == (kind == "indicators")
    right, left = rng.normal(size=(300, 5)), rng.normal(size=(len(matrix), 5))
    np.testing.assert_allclose(structured.multiply_columns(right), matrix @ right, atol=1e-11)
    np.testing.assert_allclose(structured.multiply_transposed(left), matrix.T @ left, atol=1e-11)
    transposed = StructuredMatrix(matrix.T)
    np.testing.assert_allclose(transposed.multiply_columns(left), matrix.T @ left, atol=1e-11)


def test_a_batched_function_detects_the_structure_again_after_refresh():
    shared, vector = pytensor.shared(create_matrix("indicators")), pt.vector()
    function = BatchedFunction([vector], [shared @ vector])
    points = np.random.default_rng(1).normal(size=(200, 300))
    for _ in range(2):
        np.testing.assert_allclose(function(points)[0], points @ shared.get_value().T, atol=1e-11)
        shared.get_value(borrow=True)[::2] *= 3
        function.refresh_constants()


def test_a_factor_with_many_levels_has_its_exact_posterior():
    levels = np.arange(1200) % 100
    counts = np.random.default_rng(0).poisson(np.exp(4 + np.sin(levels)))
    priors = {"coefficients": pr.Prior("Flat")}
    data = {"y": counts, "f": levels}
    model = pr.regression("y ~ 0 + C(f)", data, family="poisson", priors=priors)
    actual = compute_moments(sample_posterior(model), ["beta"])
    # Under a flat prior on its logarithm, each rate has a Gamma posterior.
    expected = digamma(np.bincount(levels, counts)) - np.log(12)
    assert (abs(actual["mean"] - expected) < MAX_Z_SCORE * actual.mcse_mean).all()


def test_a_gaussian_factor_with_many_levels_matches_least_squares():
    rng, levels = np.random.default_rng(0), np.arange(1500) % 150
    outcome = 1000 + np.sin(levels) + rng.normal(0, 0.3, 1500)
    model = pr.regression("y ~ C(f)", {"y": outcome, "f": levels})
    actual = compute_moments(sample_posterior(model), ["beta"])[1:]
    means = np.bincount(levels, outcome) / 10
    residual_sd = np.sqrt(np.sum((outcome - means[levels]) ** 2) / (1500 - 150))
    expected = pd.DataFrame(
        {"mean": means[1:] - means[0], "sd": residual_sd / 5**0.5}, actual.index
    )
    assert_moments_match(actual, expected)
