import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from helpers import MAX_Z_SCORE, assert_moments_match, compute_moments
from naive_models import (
    SUITE,
    build_eight_schools,
    build_line,
    build_varying_intercepts,
    simulate_insect_counts,
)
from pytensor.graph.traversal import ancestors
from scipy import stats

import pymc_reparam as pr
from pymc_reparam import names
from pymc_reparam.graph.batched import BatchedFunction
from pymc_reparam.graph.density import LogDensity
from pymc_reparam.graph.selection import unconstrain_variable
from pymc_reparam.laplace import curvature
from pymc_reparam.samplers import nuts, output
from pymc_reparam.samplers.base import SamplerConfig
from pymc_reparam.samplers.target import Target
from pymc_reparam.transforms.approximation import approximate_posterior

RNG = np.random.default_rng(0)
GROUP, X = np.repeat(np.arange(12), 10), RNG.normal(5, 1, 120)
Y = RNG.normal(RNG.normal(size=12)[GROUP] + RNG.normal(1, 0.5, 12)[GROUP] * X)
PYTHON_MODE = {"mode": "FAST_COMPILE"}


def build_model(add_variables):
    with pm.Model() as model:
        add_variables()
    return model


def add_independent_slopes():
    a = pm.Normal("a", pm.Normal("mu_a", 0, 5), pm.HalfNormal("sd_a"), shape=12)
    b = pm.Normal("mu_b", 0, 5) + pm.Normal("z", shape=12)[GROUP] * pm.HalfNormal("sd_b")
    pm.Normal("y", a[GROUP] + b * X, pm.HalfNormal("sigma"), observed=Y)


def add_correlated_slopes(centred=True):
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    mu = pm.Normal("mu", 0, 5, shape=2)
    if centred:
        ab = pm.MvNormal("ab", mu, chol=chol, shape=(12, 2))
    else:
        ab = mu + pt.dot(chol, pm.Normal("z", shape=(2, 12))).T
    pm.Normal("y", ab[GROUP, 0] + ab[GROUP, 1] * X, pm.HalfNormal("sigma"), observed=Y)


def add_crossed():
    a = pm.StudentT("a", nu=7, mu=0, sigma=pm.HalfNormal("sd_a"), shape=12)
    b = pm.ZeroSumNormal("b", pm.HalfNormal("sd_b"), shape=5)
    eta = pm.Normal("intercept", 0, 3) + a[GROUP] + b[np.arange(120) % 5]
    pm.Bernoulli("y", logit_p=eta, observed=X > 4 + GROUP / 6)


def add_random_walk():
    first = pm.Normal.dist(3, 10)
    level = pm.GaussianRandomWalk("level", 0.1, pm.HalfNormal("step"), init_dist=first, shape=30)
    pm.Normal("y", level, pm.HalfNormal("sigma"), observed=Y[::4])


def add_wide_regression():
    design = np.random.default_rng(1).normal(10, 1, (600, 30)) * np.logspace(-2, 3, 30)
    mean = pm.Normal("intercept", 0, 100) + design @ pm.Normal("beta", 0, 100, shape=30)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=np.tile(Y, 5))


def add_potential_and_dependent_bounds():
    upper = pm.Gamma("upper", 20, 2, initval=12)
    inside = pm.Uniform("inside", 0, upper)
    pm.Potential("likelihood", pm.logp(pm.Normal.dist(inside + pm.Flat("shift") * X), Y))


def add_angles():
    pm.VonMises("y", pm.VonMises("mean", 0, 1), pm.HalfNormal("kappa", 5), observed=(X - 5) / 2)


def add_nested():
    with pm.Model("prior"):
        a, b = pm.Normal("a", 0, 10), pm.Normal("b", 0, 10)
    pm.Normal("y", a + b * X, 3, observed=Y)


VARIABLE_BUILDERS = {
    "independent_slopes": add_independent_slopes,
    "correlated_slopes": add_correlated_slopes,
    "non_centred_correlated_slopes": lambda: add_correlated_slopes(centred=False),
    "crossed": add_crossed,
    "random_walk": add_random_walk,
    "wide_regression": add_wide_regression,
    "potential_and_dependent_bounds": add_potential_and_dependent_bounds,
    "angles": add_angles,
    "nested": add_nested,
}
MODELS = SUITE | {
    name: lambda add_variables=add_variables: build_model(add_variables)
    for name, add_variables in VARIABLE_BUILDERS.items()
}


def assert_same_density(model, new):
    """The Jacobian comes from differences of the reported variables, not from the map's own."""
    old_density, density = LogDensity(model), LogDensity(new)
    evaluate_variables = density.create_evaluator([new[rv.name] for rv in model.free_RVs])
    unconstrain = BatchedFunction(
        model.free_RVs, [unconstrain_variable(model, rv) for rv in model.free_RVs]
    )

    def map_points(points):
        values = unconstrain(*evaluate_variables(*density.unravel_points(points).values()))
        return np.hstack([x.reshape(len(points), -1) for x in values])

    steps = 1e-4 * np.eye(density.size)
    for point in density.start + 0.8 * np.random.default_rng(1).normal(size=(3, density.size)):
        jacobian = (map_points(point + steps) - map_points(point - steps)) / 2e-4
        expected = old_density(map_points(point[None])) + np.linalg.slogdet(jacobian)[1]
        assert np.isfinite(expected)
        np.testing.assert_allclose(density(point[None]), expected, rtol=1e-9, atol=1e-5)


def draw_normal_points(model, count=400):
    return np.random.default_rng(2).normal(size=(count, LogDensity(model).size))


def compute_non_normality(model):
    """The interquartile range of the log density less a standard normal's, a robust distance."""
    z = draw_normal_points(model)
    return stats.iqr(LogDensity(model)(z) + (z**2).sum(axis=1) / 2)


def create_idata(new, count=40):
    """Create a DataTree of standard normal draws, without running a sampler."""
    result = output.create_result(Target(new), draw_normal_points(new, count)[None], {}, {})
    return output.create_datatree(Target(new), result, 0.0)


@pytest.mark.parametrize("name", MODELS)
def test_densities_agree_up_to_the_jacobian_and_the_new_one_is_nearly_normal(name):
    model = MODELS[name]()
    new = pr.reparameterize(model)
    assert len(new.free_RVs) == 1
    assert_same_density(model, new)
    assert compute_non_normality(new) < 1.5


@pytest.mark.parametrize(
    "name",
    ["line", "eight_schools", "correlated_slopes", "crossed", "random_walk", "wide_regression"],
)
def test_inverse_undoes_the_map(name):
    model = MODELS[name]()
    approximation = approximate_posterior(model, model.free_RVs)
    z = pt.vector(shape=(approximation.size,))
    points = draw_normal_points(model, 5)
    [recovered] = BatchedFunction([z], [approximation.forward(approximation.backward(z).value)])(
        points
    )
    np.testing.assert_allclose(recovered, points, atol=1e-7)


def test_low_rank_map_is_exact_beside_a_hierarchy(monkeypatch):
    monkeypatch.setattr(curvature, "_MAX_FULL_RANK_SIZE", 10)
    monkeypatch.setattr(curvature, "_MAX_DIRECTIONS", 16)
    monkeypatch.setattr(curvature, "_MAX_DENSE_SIZE", 0)
    model = build_model(add_independent_slopes)
    assert_same_density(model, pr.reparameterize(model))


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_large_model_is_whitened_without_a_dense_matrix(is_pooled):
    rng, count = np.random.default_rng(3), 10_000
    group = np.repeat(np.arange(count), 3)
    with pm.Model() as model:
        levels = pm.Normal("levels", 0, pm.HalfNormal("sd") if is_pooled else 1, shape=count)
        y = rng.normal(rng.normal(20, 1, count)[group])
        pm.Normal("y", pm.Normal("intercept", 0, 50) + levels[group], 1, observed=y)
    new = pr.reparameterize(model)
    constants = [var.data for var in ancestors([new.logp()]) if hasattr(var, "data")]
    assert max(map(np.size, constants)) < 10 * count
    assert compute_non_normality(new) < 0.1


def test_variables_keep_their_names_dims_and_units_and_the_model_is_unchanged():
    model = build_eight_schools()
    before = dict(model.named_vars), model.str_repr(), dict(model.coords)
    with pm.Model() as outer:
        new = pr.reparameterize(model)
    assert (dict(model.named_vars), model.str_repr(), dict(model.coords)) == before
    assert not outer.named_vars
    posterior = create_idata(new).posterior
    assert names.select_reported(list(posterior.data_vars)) == ["mu", "tau", "theta"]
    assert posterior["theta"].coords["school"].values.tolist() == list("ABCDEFGH")
    assert (posterior["tau"] > 0).all()
    assert "mu_whitened" in new.str_repr()


def test_prior_predictive_is_kept():
    new = pr.reparameterize(build_eight_schools())
    prior = pm.sample_prior_predictive(
        400, model=new, random_seed=1, compile_kwargs=PYTHON_MODE
    ).prior
    deviations = (prior["theta"] - prior["mu"]) / prior["tau"]
    exact = [(prior["mu"], stats.norm(0, 5)), (prior["tau"], stats.halfcauchy(0, 5))]
    for draws, distribution in [*exact, (deviations, stats.norm())]:
        assert stats.kstest(draws.values.ravel(), distribution.cdf).pvalue > 2 * stats.norm.sf(
            MAX_Z_SCORE
        )


@pytest.mark.parametrize("use_original", [True, False])
def test_predictive_code_runs_unchanged_on_new_data(use_original):
    model = build_line()
    new = pr.reparameterize(model)
    idata, heights = create_idata(new, 200), np.array([150.0, 400.0])
    with model if use_original else new:
        pm.set_data({"height": heights}, coords={"person": ["small", "giant"]})
        predicted = pm.sample_posterior_predictive(
            idata, predictions=True, random_seed=1, progressbar=False, compile_kwargs=PYTHON_MODE
        ).predictions["weight"]
    posterior = idata.posterior
    mean = posterior["intercept"] + posterior["slope"] * xr.DataArray(heights, dims="person")
    residuals = ((predicted - mean) / posterior["sigma"]).values.ravel()
    assert stats.kstest(residuals, "norm").pvalue > 2 * stats.norm.sf(MAX_Z_SCORE)
    assert (new if use_original else model)["height"].get_value().shape == (80,)


def test_log_likelihood_is_the_same_from_either_model():
    model = build_line()
    new = pr.reparameterize(model)
    idata = create_idata(new)
    options = {"extend_inferencedata": False, "progressbar": False, "compile_kwargs": PYTHON_MODE}
    old, actual = (pm.compute_log_likelihood(idata, model=m, **options) for m in (model, new))
    xr.testing.assert_allclose(actual["weight"], old["weight"])


def test_new_data_in_a_prior_move_the_density_but_not_the_map():
    with pm.Model() as model:
        covariate, width = pm.Data("covariate", np.linspace(0, 1, 12)), pm.Data("width", 2.0)
        mean = pm.Normal("gamma", 0, 5) * covariate
        a = pm.Normal("a", mean, width * pm.HalfNormal("tau"), shape=12)
        pm.Normal("y", a[GROUP], 2, observed=pm.Data("outcome", Y))
    new = pr.reparameterize(model)
    before = create_idata(new).posterior["a"]
    for variant in (model, new):
        pm.set_data(
            {"covariate": np.linspace(5, 2, 12), "width": 0.7, "outcome": -Y}, model=variant
        )
    xr.testing.assert_equal(create_idata(new).posterior["a"], before)
    assert_same_density(model, new)


def test_a_variable_whose_bound_is_data_is_not_transformed():
    with pm.Model() as model:
        sigma = pm.Uniform("sigma", 0, pm.Data("upper_bound", 10.0), initval=3)
        pm.Normal("y", pm.Normal("a", 0, 9) + pm.Normal("b", 0, 9) * X, sigma, observed=Y)
    new = pr.reparameterize(model)
    assert [rv.name for rv in new.free_RVs] == ["a_whitened", "sigma"]
    assert new.rvs_to_initial_values[new["sigma"]] == 3
    for variant in (model, new):
        pm.set_data({"upper_bound": 20.0}, model=variant)
    assert_same_density(model, new)


def test_imputed_values():
    rows = np.arange(120)
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        x = pm.Normal("x", pm.Normal("mu", 0, 10), 1, observed=np.where(rows % 40, X, np.nan))
        mean = pm.Normal("a", 0, 10) + pm.Normal("b") * x
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=np.where(rows % 50 != 1, Y, np.nan))
    new = pr.reparameterize(model)
    assert [rv.name for rv in new.free_RVs] == ["mu_whitened", "y_unobserved"]
    assert_same_density(model, new)


def test_discrete_variables_and_their_children_are_not_transformed():
    with pm.Model() as model:
        included = pm.Bernoulli("included", pm.Beta("p", 2, 2))
        extra = pm.Normal("extra", 0, 0.1 + included)
        pm.Normal("y", pm.Normal("a", 0, 9) + pm.Normal("b", 0, 9) * X + extra, 3, observed=Y)
    new = pr.reparameterize(model)
    assert [rv.name for rv in new.free_RVs] == ["p_whitened", "included", "extra"]
    density, original = LogDensity(new), LogDensity(model)
    points = np.array([[0.3, -1, 2, state, 0.2] for state in (0, 1)])
    p, a, b = density.create_evaluator([new["p"], new["a"], new["b"]])(
        *density.unravel_points(points).values()
    )
    mapped = np.column_stack([np.log(p / (1 - p)), points[:, 3:], a, b])
    np.testing.assert_allclose(np.diff(density(points)), np.diff(original(mapped)))


def test_a_named_model_and_a_second_pass():
    with pm.Model("study") as model:
        add_independent_slopes()
    new = pr.reparameterize(pr.reparameterize(model))
    assert new["sigma"].name == "study::sigma"
    assert_same_density(model, new)


def test_a_builders_model_keeps_its_type_unless_it_was_extended():
    table = pd.DataFrame({"y": Y, "x": X, "g": GROUP})
    model = pr.regression("y ~ x + (1 | g)", table, coordinates="raw")
    new = pr.reparameterize(model)
    assert type(new) is type(model) and "beta_whitened" in new.named_vars
    with model:
        pm.Potential("shrink", -(model["beta"][1] ** 2))
    assert_same_density(model, pr.reparameterize(model))


def add_unordered_mixture():
    y = np.concatenate([X - 10, X])
    pm.NormalMixture("y", [0.5, 0.5], pm.Normal("means", 0, 10, shape=2), 1, observed=y)


@pytest.mark.parametrize(
    ("add_variables", "reason"),
    [
        (add_unordered_mixture, "several modes, which differ in 'means'"),
        (lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=X), "'a', 'b' is far from"),
        (
            lambda: pm.Normal("y", pm.Normal("a", 0, 9) * pm.Normal("b", 0, 9), observed=X),
            "'a', 'b' is far from",
        ),
    ],
)
def test_without_a_usable_approximation_it_warns_and_copies(add_variables, reason):
    model = build_model(add_variables)
    with pytest.warns(pr.ReshapeWarning, match=reason):
        new = pr.reparameterize(model)
    assert new is not model and list(new.named_vars) == list(model.named_vars)
    assert_same_density(model, new)


@pytest.mark.parametrize(
    ("add_variables", "reason"),
    [
        (lambda: pm.Poisson("n", 3), "none of its free variables"),
        (lambda: pm.Uniform("y", 0, pm.HalfNormal("top"), observed=X), "not finite"),
    ],
)
def test_warns_without_a_valid_start(add_variables, reason):
    with pytest.warns(pr.ReshapeWarning, match=reason):
        pr.reparameterize(build_model(add_variables))


@pytest.mark.parametrize("function", [pr.reparameterize, pr.diagnose])
def test_unsupported_models_are_refused(function):
    with pytest.raises(TypeError, match="not a dict"):
        function({})
    with pm.Model(), pm.Model("part") as part:
        pm.Normal("a")
    with pytest.raises(ValueError, match="'part' is nested.*model.root"):
        function(part)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a"), observed=pm.Minibatch(Y, batch_size=10), total_size=120)
    with pytest.raises(ValueError, match="'y' uses pm.Minibatch"):
        function(model)


def build_non_centred_schools():
    centred = build_eight_schools()
    errors = centred["effect"].owner.inputs[-1]
    with pm.Model(coords=centred.coords) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", dims="school"), dims="school")
        pm.Normal("effect", theta, errors, observed=centred.rvs_to_values[centred["effect"]].data)
    return model


def build_standardized_quadratic():
    temperature, counts = simulate_insect_counts()
    with pm.Model() as model:
        level, slope, curvature = pm.Flat("standardized", shape=3)
        c = pm.Deterministic("c", curvature / 5**2)
        b = pm.Deterministic("b", slope / 5 - 2 * 23 * c)
        a = pm.Deterministic("a", level - 23 * b - 23**2 * c)
        pm.Potential("prior", pm.logp(pm.Normal.dist(0, [20, 2, 0.1]), pt.stack([a, b, c])))
        t = (temperature - 23) / 5
        pm.Poisson("count", pt.exp(level + slope * t + curvature * t**2), observed=counts)
    return model


# NUTS is biased in a funnel and does not mix in the raw quadratic, so those are rewritten.
REFERENCES = SUITE | {
    "poisson_quadratic": build_standardized_quadratic,
    "eight_schools": build_non_centred_schools,
    "centred_little_data": lambda: build_varying_intercepts(False, 2, 0.3),
}


def sample_long_nuts(model, draws, target_accept):
    config = SamplerConfig(draws, 1000, 4, 1, np.random.default_rng(1), False, target_accept)
    return output.create_datatree(Target(model), nuts.sample_chains(Target(model), config), 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITE)
def test_posterior_agrees_with_a_long_reference_run(name):
    model = SUITE[name]()
    variables = [rv.name for rv in model.free_RVs]
    expected = compute_moments(sample_long_nuts(REFERENCES[name](), 10_000, 0.95), variables)
    assert_moments_match(
        compute_moments(sample_long_nuts(pr.reparameterize(model), 5_000, 0.9), variables), expected
    )


@pytest.mark.slow
def test_plain_pymc_samples_the_new_model():
    with pr.reparameterize(build_eight_schools()):
        idata = pm.sample(chains=4, cores=1, random_seed=1, progressbar=False, target_accept=0.9)
    variables = ["mu", "tau", "theta"]
    expected = compute_moments(
        sample_long_nuts(build_non_centred_schools(), 10_000, 0.95), variables
    )
    assert_moments_match(compute_moments(idata, variables), expected)


def test_mode_beyond_the_jittered_starts_is_found():
    with pm.Model() as model:
        pm.NormalMixture("x", [0.5, 0.5], [0, 40], 1, initval=0.0)
    with pytest.warns(pr.ReshapeWarning, match="several modes"):
        pr.reparameterize(model)
