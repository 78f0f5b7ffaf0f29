"""The vectorized special functions against SciPy, on arrays large enough to use them."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special, stats

from pymc_reparam.families.links import compute_normal_log_cdf
from pymc_reparam.graph import special_functions
from pymc_reparam.graph.batched import BatchedFunction

RNG = np.random.default_rng(0)
REALS = np.concatenate([RNG.normal(0, 3, 20_000), RNG.uniform(-40, 40, 2000), np.arange(-20, 20)])
POSITIVES = np.concatenate([np.exp(REALS), np.arange(1, 100), 2.0 ** np.arange(-30, 30)])
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 0.0, -0.0, -1.0, 5e-324, 1e300, -1e300]
CASES = {
    "softplus": (special.softplus, REALS, 0),
    "log_ndtr": (special.log_ndtr, REALS, 1),
    "log_gamma": (special.gammaln, POSITIVES, 1),
    "log1p": (np.log1p, np.append(POSITIVES[POSITIVES < 1e12], -special.expit(REALS / 2)), 0),
    "log1mexp": (lambda x: np.log(-np.expm1(x)), -POSITIVES, 1),
}


@pytest.mark.parametrize("extra", [[], SPECIAL_VALUES], ids=["finite", "special"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", CASES)
def test_error_is_a_few_rounding_errors(name, order, extra):
    reference, values, scale = CASES[name]
    x = np.array([np.append(values, extra), np.append(extra, values)], order=order)
    x.flags.writeable = False
    with np.errstate(all="ignore"):
        actual, expected = getattr(special_functions, f"compute_{name}")(x), reference(x)
    tolerance = 10 * np.finfo(float).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def test_normal_log_cdf_has_the_inverse_mills_ratio_as_gradient():
    z, points = pt.vector(), np.array([-300.0, -20, -1, 0, 2, 20, 1e10])
    function = BatchedFunction([z], [pt.grad(compute_normal_log_cdf(z).sum(), z)])
    expected = np.exp(stats.norm.logpdf(points) - stats.norm.logcdf(points))
    np.testing.assert_allclose(function.evaluate_point(points)[0], expected, 1e-10, 1e-190)
