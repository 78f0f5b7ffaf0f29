"""Forward sampling and interventions on a reparameterized model, and graphs with unusual Ops."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
import xarray as xr
from helpers import MAX_Z_SCORE, NO_COMPILE
from naive_models import build_eight_schools
from pytensor import sparse
from pytensor.compile.ops import wrap_py
from pytensor.raise_op import Assert
from scipy import stats

import pymc_reparam as pr
from pymc_reparam.graph.density import LogDensity

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = RNG.normal(X @ [1, -1, 2])
MIN_P_VALUE = 2 * stats.norm.sf(MAX_Z_SCORE)

pytestmark = pytest.mark.usefixtures("no_c_compiler")


@pytest.fixture
def no_c_compiler():
    with pytensor.config.change_flags(cxx=""):
        yield


@pytest.fixture(scope="module")
def schools():
    return pr.reparameterize(build_eight_schools())


def sample_prior(model, draws=300):
    return pm.sample_prior_predictive(
        draws, model, random_seed=1, compile_kwargs=NO_COMPILE["compile_kwargs"]
    )


@pytest.mark.parametrize("pass_count", [1, 2])
def test_prior_draws_outside_the_range_of_the_transform_are_kept(pass_count):
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        means = pm.Normal("means", [-1, 1], 5, transform=ordered)
        precision = pm.Gamma("precision", 0.001, 0.001)
        pm.Normal("y", means[(X[:, 2] > 0) * 1], 1 / pt.sqrt(precision + 1e-6), observed=Y)
    expected = sample_prior(model)
    for _ in range(pass_count):
        model = pr.reparameterize(model)
    actual = sample_prior(model)
    for group, name in [("prior", "means"), ("prior", "precision"), ("prior_predictive", "y")]:
        draws = [x[group][name].values.reshape(300, -1) for x in (actual, expected)]
        assert np.isfinite(draws[0]).all()
        assert stats.ks_2samp(draws[0][:, -1], draws[1][:, -1]).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("sample", [sample_prior, pr.sample])
def test_intervention_on_a_parent_is_refused(schools, sample):
    with pytest.raises(ValueError, match="'mu' was replaced.*pm.do to the original model"):
        sample(pm.do(schools, {"mu": 100.0}))


def test_intervention_on_a_variable_without_replaced_children_works(schools):
    draws = sample_prior(pm.do(schools, {"theta": np.full(8, 1000.0)}))
    errors = (draws.prior_predictive["effect"].values - 1000) / [15, 10, 16, 11, 9, 11, 10, 18]
    assert stats.kstest(errors.ravel(), "norm").pvalue > MIN_P_VALUE


@pytest.mark.parametrize(
    "options",
    [
        {"sample_vars": ["theta"]},
        {"sample_vars": "mu"},
        {"sample_vars": "tau", "var_names": "effect"},
    ],
)
def test_resampling_a_replaced_variable_is_refused(schools, options):
    idata = xr.DataTree.from_dict({"posterior": sample_prior(schools, 5).prior.dataset})
    with pytest.raises(ValueError, match="cannot resample.*original model"):
        pm.sample_posterior_predictive(idata, schools, **options, **NO_COMPILE)
    recomputed = pm.compute_deterministics(idata.posterior.dataset, model=schools, **NO_COMPILE)
    np.testing.assert_allclose(recomputed["theta"], idata.posterior["theta"], rtol=1e-6)


def add_conditional_autoregression(b):
    adjacency = scipy.sparse.csr_matrix(np.eye(3, k=1) + np.eye(3, k=-1))
    return X @ b + pm.logp(pm.CAR.dist(np.zeros(3), adjacency, 0.5, 1.0), b) / 100


MEANS = {
    "ifelse": lambda b: X @ pytensor.ifelse(b[0] > -3, b, 2 * b),
    "median": lambda b: X @ b + pt.median(b) / 10,
    "sparse_dot": lambda b: sparse.dot(scipy.sparse.csr_matrix(X), b),
    "conditional_autoregression": add_conditional_autoregression,
    "mask": lambda b: X @ b + b[b < 0].sum() / 10,
    "int8_index": lambda b: X @ b + b[(np.arange(40) % 3).astype("int8")] / 10,
    "assertion": lambda b: X @ Assert("b[2] is negative")(b, b[2] > -1),
}


@pytest.mark.parametrize("name", MEANS)
def test_unusual_ops_are_whitened(name):
    with pm.Model() as model:
        pm.Normal("y", MEANS[name](pm.Normal("b", 0, 5, shape=3)), observed=Y)
    new = pr.reparameterize(model)
    density, z = LogDensity(new), np.random.default_rng(1).normal(size=(20, 3))
    [b] = density.create_evaluator([new["b"]])(z)
    assert np.ptp(density(z) - LogDensity(model)(b)) < 1e-8
    assert np.ptp(density(z) + (z**2).sum(axis=1) / 2) < 0.1


def test_single_precision_gives_a_copy():
    with pytensor.config.change_flags(floatX="float32"), pm.Model() as model:
        pm.Normal("y", X.astype("float32") @ pm.Normal("b", 0, 5, shape=3), observed=Y)
        with pytest.warns(pr.ReshapeWarning, match="'b' are not float64"):
            assert pr.reparameterize(model)["b"].dtype == "float32"


def test_op_that_raises_gives_a_copy():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def run_simulator(x):
        raise OSError("solver failed")

    with pm.Model() as model:
        pm.Potential("fit", run_simulator(pm.Normal("x")))
    with pytest.warns(pr.ReshapeWarning, match="solver failed"):
        assert [rv.name for rv in pr.reparameterize(model).free_RVs] == ["x"]
