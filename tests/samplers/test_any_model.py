"""`sample` on a user's own model: its result, its arguments and its fallbacks."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from helpers import assert_moments_match, compute_moments, sample_posterior
from naive_models import build_eight_schools, build_line
from pytensor.compile.ops import wrap_py
from scipy import stats

import pymc_reparam as pr
from pymc_reparam.errors import ApproximationError
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.selection import unconstrain_variable
from pymc_reparam.graph.terms import LogpTerms
from pymc_reparam.samplers.graph_targets import GraphAnalysis
from pymc_reparam.samplers.selection import RULES

Y = stats.norm.ppf((np.arange(20) + 0.5) / 20)


@pytest.fixture
def python_linker():
    """Make `pm.sample` and `pm.compile` evaluate small graphs without compiling."""
    with pytensor.config.change_flags(linker="py", cxx=""):
        yield


def build_labelled_model():
    with pm.Model(coords={"arm": ["control", "treated"]}) as model:
        arm = pm.Data("arm_index", np.arange(20) % 2, dims="row")
        means, sigma = pm.Normal("means", 0, 5, dims="arm"), pm.HalfNormal("sigma")
        pm.Deterministic("difference", means[1] - means[0])
        pm.Normal("y", means[arm], sigma, observed=Y, dims="row")
    return model


def test_result_has_the_variables_of_the_unchanged_model():
    with build_labelled_model() as model:
        before = dict(model.named_vars), model.str_repr()
        idata = pr.sample(random_seed=1, progressbar=False)
    assert (dict(model.named_vars), model.str_repr()) == before
    posterior = idata.posterior
    assert list(posterior.data_vars) == ["means", "sigma", "difference"]
    assert set(posterior.coords) == {"chain", "draw", "arm"}
    assert posterior["arm"].values.tolist() == ["control", "treated"]
    np.testing.assert_allclose(posterior["difference"], np.diff(posterior["means"])[..., 0])
    np.testing.assert_array_equal(idata.observed_data["y"], Y)
    assert idata.constant_data["arm_index"].dims == ("row",)
    assert posterior.attrs["sampler"] == "independence" and posterior.attrs["sampler_reason"]


@pytest.mark.parametrize("build_model", [build_line, build_eight_schools])
def test_lp_is_the_log_density_of_the_model(build_model):
    model = build_model()
    idata = sample_posterior(model, draws=100)
    assert set(idata.posterior.data_vars) == {rv.name for rv in model.free_RVs}
    graphs = [unconstrain_variable(model, rv) for rv in model.free_RVs]
    draws = [idata.posterior[rv.name].values[0] for rv in model.free_RVs]
    values = BatchedFunction(model.free_RVs, graphs)(*draws)
    [expected] = BatchedFunction(model.value_vars, [model.logp()])(*values)
    np.testing.assert_allclose(idata.sample_stats["lp"][0], expected)


def test_draws_depend_on_the_seed_only():
    first, second = (sample_posterior(build_eight_schools(), cores=n).posterior for n in (1, 2))
    xr.testing.assert_equal(first, second)


def test_new_data_are_used():
    model = build_line()
    first = sample_posterior(model).posterior["slope"].values.mean()
    pm.set_data({"height": 2 * model["height"].get_value()}, model)
    assert sample_posterior(model).posterior["slope"].values.mean() == pytest.approx(
        first / 2, rel=0.02
    )


def test_var_names_select_variables():
    posterior = sample_posterior(build_labelled_model(), var_names=["difference"]).posterior
    assert list(posterior.data_vars) == ["difference"] and "arm" not in posterior.coords


@pytest.mark.parametrize("initvals", [{"x": 1000.5}, [{"x": 1000.5}, None, None, {"x": 1000.0}]])
def test_initvals_start_the_search(initvals):
    with pm.Model() as model:
        x = pm.Flat("x")
        pm.Potential("window", pt.switch(abs(x - 1000) < 50, -((x - 1000) ** 2) / 2, -np.inf))
    draws = sample_posterior(model, initvals=initvals).posterior["x"].values
    assert abs(draws.mean() - 1000) < 0.1 and abs(draws.std() - 1) < 0.1


@pytest.mark.usefixtures("python_linker")
def test_idata_kwargs():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", shape=2).sum(), pm.HalfNormal("sigma"), observed=Y)
    options = {"log_likelihood": True, "log_prior": True, "include_transformed": True}
    options |= {"dims": {"mean": ["part"]}, "coords": {"part": ["a", "b"]}}
    idata = sample_posterior(model, draws=20, idata_kwargs=options)
    posterior = idata.posterior
    assert posterior["mean"].coords["part"].values.tolist() == ["a", "b"]
    np.testing.assert_allclose(posterior["sigma_log__"], np.log(posterior["sigma"]))
    expected = stats.norm(posterior["mean"].sum("part"), posterior["sigma"]).logpdf(Y[3])
    np.testing.assert_allclose(idata.log_likelihood["y"][..., 3], expected)
    np.testing.assert_allclose(idata.log_prior["mean"], stats.norm.logpdf(posterior["mean"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": ["sigm"]}, "'sigm'. Did you mean 'sigma'"),
        ({"var_names": []}, "at least one"),
        ({"initvals": {"difference": 1}}, "unknown free variable in initvals 'difference'"),
        ({"initvals": [{}]}, "4 entries"),
        ({"initvals": {"means": [1, 2, 3]}}, "shape"),
        ({"target_accept": 90}, "between 0 and 1, got 90"),
        ({"idata_kwargs": {"loglik": True}}, "Did you mean 'log_likelihood'"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pr.sample(build_labelled_model(), **options)


def test_missing_model_is_refused():
    with pytest.raises(TypeError, match="No model on context stack"):
        pr.sample()
    with pytest.raises(ValueError, match="no free variables"):
        pr.sample(pm.Model())


def add_discrete_variable():
    pm.Normal("y", pm.Bernoulli("x", 0.5), observed=0.5)


def add_black_box():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def compute_logp(x):
        return np.array(-(x**2) / 2)

    pm.Potential("fit", compute_logp(pm.Flat("x")))


def add_random_deterministic():
    pm.Deterministic("noisy", pm.Normal.dist(pm.Normal("x")))


@pytest.mark.usefixtures("python_linker")
@pytest.mark.parametrize(
    ("add_variables", "reason"),
    [
        (add_discrete_variable, "'x' need the discrete steps"),
        (add_black_box, "no batched form"),
        pytest.param(add_random_deterministic, "is random", marks=pytest.mark.slow),
    ],
)
def test_other_models_go_to_pymc_with_a_reason(add_variables, reason):
    with pm.Model() as model:
        add_variables()
    posterior = sample_posterior(model, draws=40, tune=40, chains=2).posterior
    assert reason in posterior.attrs["sampler_reason"] and posterior["x"].shape == (2, 40)


@pytest.mark.slow
def test_wrong_simplification_is_detected(monkeypatch):
    compute_sums = LogpTerms.sums.func
    doubled = property(lambda terms: {key: 2 * x for key, x in compute_sums(terms).items()})
    monkeypatch.setattr(LogpTerms, "sums", doubled)
    with pm.Model() as model:
        pm.Normal("x")
    posterior = sample_posterior(model, target_accept=0.9).posterior
    assert "differs from PyMC's" in posterior.attrs["sampler_reason"]
    assert posterior["x"].values.std() == pytest.approx(1, abs=0.1)


def test_singularity_of_a_mixture_on_tied_data_is_ignored():
    observed = np.round(np.concatenate([np.tile(190 + 6 * Y, 9), np.tile(216 + 7 * Y, 7)]))
    with pm.Model() as model:
        means = pm.Normal("means", [190, 215], 15, transform=pm.distributions.transforms.ordered)
        sds = pm.Exponential("sds", 0.1, shape=2)
        pm.NormalMixture("y", pm.Dirichlet("weights", [2, 2]), means, sds, observed=observed)
    posterior = sample_posterior(model).posterior
    assert posterior.attrs["sampler"] == "independence" and posterior["sds"].min() > 3


def test_reparameterized_model_is_sampled():
    expected = compute_moments(sample_posterior(build_line()))
    actual = compute_moments(sample_posterior(pr.reparameterize(build_line()), random_seed=2))
    assert_moments_match(actual, expected)


@pytest.mark.slow
def test_divergent_nuts_is_repeated_in_whitened_coordinates(monkeypatch):
    expected = compute_moments(sample_posterior(build_eight_schools()))
    monkeypatch.setattr("pymc_reparam.samplers.selection.RULES", RULES[-1:])
    idata = sample_posterior(build_eight_schools())
    assert "whitening removes the funnels" in idata.posterior.attrs["sampler_reason"]
    assert_moments_match(compute_moments(idata), expected)


@pytest.mark.parametrize("has_loadings", [True, False])
def test_a_large_bilinear_model_skips_the_search_for_its_mode(has_loadings):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        loadings = pm.LogNormal("loadings", 0, 0.5, shape=30) if has_loadings else np.ones(30)
        ability = pm.Normal("ability", shape=(90, 1))
        difficulty = pm.Normal("difficulty", shape=30)
        pm.Normal("y", loadings * (ability - difficulty), observed=rng.normal(size=(90, 30)))
    density = LogDensity(model)
    targets = GraphAnalysis(density, [], np.zeros((0, density.size)), rng).iterate_targets()
    if has_loadings:
        with pytest.raises(ApproximationError, match="two vectors of parameters are multiplied"):
            next(targets)
    else:
        assert len(next(targets).whitened) == 120
