"""The behaviour of `sample` that is common to all samplers."""

import os
import signal
import subprocess
import sys
import time

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from helpers import assert_moments_match, compute_moments, read_fixture, sample_posterior

import pymc_reparam as pr
from pymc_reparam.model.target import create_target
from pymc_reparam.samplers import independence
from pymc_reparam.samplers.base import show_progress

SAMPLERS = ["auto", "nuts", "metropolis", "slice", "gibbs", "mode_jumping"]


@pytest.fixture(scope="module")
def model():
    return pr.factorial(read_fixture("seed_factorial"), outcome="Y", factors=["A", "B"])


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_draws_depend_on_the_seed_alone(model, sampler):
    def sample_beta(**options):
        return sample_posterior(
            model, sampler=sampler, draws=40, tune=150, chains=3, **options
        ).posterior["beta"]

    first = sample_beta()
    xr.testing.assert_equal(first, sample_beta())
    xr.testing.assert_equal(first, sample_beta(cores=2))
    assert not np.array_equal(first, sample_beta(random_seed=2))
    assert len(np.unique(first[:, -1, 0])) == 3


@pytest.mark.parametrize("name", ["built", pytest.param("discrete", marks=pytest.mark.slow)])
def test_workers_need_no_main_guard_and_give_the_same_draws(name, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(f"""
import warnings, pymc as pm, pymc_reparam as pr, pymc_reparam.samplers.steps as steps
warnings.simplefilter("ignore", pr.SamplingWarning)
print("started")
steps.MIN_PARALLEL_SECONDS = 0
with pm.Model() as discrete:
    pm.Normal("x", pm.Bernoulli("switch", 0.5))
built = pr.regression("y ~ 1", dict(y=[2.1, 3.4, 2.8, 3.0]))
options = dict(sampler="metropolis", draws=30, tune=30, chains=2, progressbar=False)
one, two = (pr.sample({name}, cores=n, random_seed=1, **options).posterior for n in (1, 2))
assert one.dataset.equals(two.dataset)
""")
    environment = os.environ | {"PYTENSOR_FLAGS": "linker=py"}
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True)
    assert (process.returncode, process.stdout.split()) == (0, [b"started"]), process.stderr


def test_nuts_refuses_tune_zero(model):
    with pytest.raises(ValueError, match="tune must be positive for sampler='nuts'"):
        sample_posterior(model, sampler="nuts", tune=0)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sample_stats_hold_the_log_density_and_only_computed_statistics(model, sampler):
    idata = sample_posterior(model, sampler=sampler, draws=20, tune=100, chains=1)
    expected = create_target(model).density(idata.posterior["beta_whitened"].values[0])
    np.testing.assert_allclose(idata.sample_stats["lp"][0], expected, rtol=1e-10)
    assert ("diverging" in idata.sample_stats) == (sampler == "nuts")


def test_a_generator_advances(model):
    rng = np.random.default_rng(0)
    first, second = (
        sample_posterior(model, draws=10, random_seed=rng).posterior["beta"] for _ in range(2)
    )
    assert not np.array_equal(first, second)


def test_the_result_is_shaped_like_pymcs(model):
    actual = sample_posterior(model, draws=20, chains=2)
    expected = pm.sample(
        20,
        tune=20,
        chains=2,
        cores=1,
        step=pm.Slice(model=model),
        model=model,
        quiet=True,
        compute_convergence_checks=False,
    )
    assert set(actual.children) == set(expected.children)
    for group in ("observed_data", "constant_data"):
        xr.testing.assert_equal(actual[group].dataset, expected[group].dataset)
    xr.testing.assert_equal(0 * actual.posterior.to_dataset(), 0 * expected.posterior.to_dataset())


@pytest.mark.parametrize("length", [301, 1000])
def test_summary_agrees_with_arviz(length):
    rng = np.random.default_rng(0)
    walk = rng.normal(size=(4, length, 2)).cumsum(axis=1) / 20 + rng.standard_t(3, (4, length, 2))
    idata = az.from_dict({"posterior": {"x": walk.round(1), "fixed": np.ones((4, length))}})
    found = pr.summary(idata)
    np.testing.assert_allclose(found.ess_bulk[:2], az.ess(idata, var_names="x")["x"])
    np.testing.assert_allclose(found.r_hat[:2], az.rhat(idata, var_names="x")["x"], rtol=1e-4)
    assert " ".join(found) == "mean median sd mad q5 q95 r_hat ess_bulk ess_tail"
    assert found.loc["fixed", ["r_hat", "ess_bulk", "ess_tail"]].isna().all()


def test_auto_falls_back_on_nuts_when_the_run_fails(model, monkeypatch):
    monkeypatch.setattr(independence, "estimate_pareto_k", lambda log_weights: 0.9)
    idata = sample_posterior(model, tune=0)
    assert idata.posterior.attrs["sampler"] == "nuts" and "lp" in idata.sample_stats
    assert "Pareto k = 0.90" in idata.posterior.attrs["sampler_reason"]
    with pytest.warns(pr.SamplingWarning, match="Pareto k = 0.90"):
        sample_posterior(model, sampler="independence")


def test_pareto_k_detects_a_proposal_that_is_too_narrow():
    z = np.random.default_rng(0).normal(size=20_000)
    assert independence.estimate_pareto_k(z**2 / 2 * (1 - 1 / 5**2)) > 0.7
    assert independence.estimate_pareto_k(z**2 / 2 * (1 - 1 / 0.5**2)) < 0.5


def test_the_warning_names_the_parameter_that_mixes_poorly():
    table = read_fixture("robust_regression")
    raw = pr.regression("weight ~ height", table, coordinates="raw")
    with pytest.warns(pr.SamplingWarning, match=r"R-hat is .* for beta\["):
        sample_posterior(raw, sampler="gibbs", draws=200, tune=100)


def test_a_users_potential_is_included():
    table, wide = read_fixture("robust_regression"), {"Intercept": pr.Prior("Flat")}
    stated = pr.regression(
        "weight ~ height", table, priors=wide | {"height": pr.Prior("Normal", mu=1, sigma=0.3)}
    )
    with pr.regression(
        "weight ~ height", table, priors=wide | {"height": pr.Prior("Flat")}
    ) as added:
        pm.Potential("slope_prior", pm.logp(pm.Normal.dist(1, 0.3), added["beta"][1]))
        pm.Deterministic("double", 2 * added["sigma"])
    idata = sample_posterior(added)
    assert_moments_match(
        compute_moments(idata), compute_moments(sample_posterior(stated), ["beta", "sigma"])
    )
    np.testing.assert_allclose(idata.posterior["double"], 2 * idata.posterior["sigma"])


def test_discrete_variables_are_refused_by_name():
    with pm.Model() as model:
        pm.Bernoulli("switch", 0.5)
    with pytest.raises(ValueError, match="discrete 'switch'"):
        sample_posterior(model, sampler="independence")


@pytest.mark.parametrize(("delay", "is_shown"), [(60, False), (0, True)])
def test_the_bar_appears_only_after_the_delay(delay, is_shown, capsys, monkeypatch):
    monkeypatch.setattr("pymc_reparam.samplers.base.PROGRESS_DELAY", delay)
    with show_progress("Sampling", 2, True) as advance:
        time.sleep(0.1)
        advance(1)
    assert ("Sampling" in capsys.readouterr().err) == is_shown


def test_a_default_fit_compiles_nothing(tmp_path):
    script = """
import pymc_reparam as pr, pytensor.compile.maker
pytensor.compile.maker.FunctionMaker.__init__ = None
trial = pr.simulate_cluster_trial({"A": -0.2, "B": -0.1}, clusters=16, random_seed=1)
for build, cluster in ((pr.factorial, None), (pr.hex_factor, "cluster")):
    model = build(trial, outcome="Y", factors=["A", "B"], cluster=cluster)
    pr.summary(pr.sample(model, random_seed=1))
"""
    environment = {
        "PATH": "",
        "HOME": str(tmp_path),
        "PYTENSOR_FLAGS": f"base_compiledir={tmp_path}",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not [*tmp_path.rglob("*.so"), *tmp_path.rglob("*.nbc")]


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_ctrl_c_stops_a_long_run(sampler):
    script = f"""
import numpy as np, pymc_reparam as pr
rng = np.random.default_rng(0)
table = dict(x=rng.normal(size=50_000), y=rng.random(50_000) < 0.4)
model = pr.regression("y ~ x", table, family="bernoulli")
pr.sample(model, sampler={sampler!r}, draws=2, tune=2, chains=1)
print("ready", flush=True)
pr.sample(model, sampler={sampler!r}, draws=500_000)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as child:
        assert child.stdout.readline() == "ready\n"
        time.sleep(2)
        os.killpg(child.pid, signal.SIGINT)
        try:
            assert "KeyboardInterrupt" in child.communicate(timeout=10)[1]
        finally:
            child.kill()
