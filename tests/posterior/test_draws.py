"""Draws are matched to their model and to the rows that they were fitted to."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from helpers import CELL_COUNTS, NO_COMPILE, sample_posterior, stack_chains
from scipy.special import expit

import pymc_reparam as pr
from pymc_reparam.model import fitted_data


def simulate_table(seed, mean):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"t": np.arange(80) % 2, "x": rng.normal(mean, 1, 80)})
    table["g"] = np.arange(80) // 16
    return table.assign(y=rng.random(80) < expit(table.x - table.t), z=rng.normal(table.x))


OLD, NEW = simulate_table(1, 0.0), simulate_table(2, 1.5)


SHORT_NUTS = partial(pm.NUTS, max_treedepth=3)


def sample_with_pymc(model, step_class=SHORT_NUTS):
    with model:
        step = step_class(compile_kwargs=NO_COMPILE["compile_kwargs"])
        options = {"compute_convergence_checks": False, "random_seed": 1}
        return pm.sample(12, tune=0, chains=1, step=step, **options, **NO_COMPILE)


def assert_averaged_over(model, idata, table):
    control, treated = (pr.predict(model, idata, table.assign(t=t)) for t in (0, 1))
    result = pr.contrasts(model, idata, "t", scale="risk_difference")
    np.testing.assert_allclose(result.draws[..., 0], (treated - control).mean("row"), atol=1e-12)
    at_mean = stack_chains(pr.predict(model, idata, {"t": [0, 1], "x": [table.x.mean()] * 2}))
    result = pr.contrasts(model, idata, "t", scale="risk_difference", marginal=False)
    np.testing.assert_allclose(stack_chains(result.draws), np.diff(at_mean), atol=1e-12)


@pytest.mark.parametrize(
    ("coordinates", "sample"),
    [
        ("whitened", sample_posterior),
        ("centered", sample_posterior),
        pytest.param("whitened", sample_with_pymc, marks=pytest.mark.slow),
    ],
)
def test_contrasts_follow_the_rows_of_each_fit(coordinates, sample):
    model = pr.regression("y ~ t + x", OLD, family="bernoulli", coordinates=coordinates)
    old_fit = sample(model)
    pr.set_data(model, NEW)
    new_fit = sample(model)
    for current in (NEW, OLD.head(50), NEW[["t", "x"]].head(3)):
        pr.set_data(model, current)
        assert_averaged_over(model, old_fit, OLD)
        assert_averaged_over(model, new_fit, NEW)


def test_an_outcome_replaced_through_pymc_keeps_the_table():
    model = pr.regression("y ~ t + x", OLD, family="bernoulli")
    pm.set_data({"y_original": NEW.y.to_numpy(float)}, model=model)
    idata = sample_posterior(model)
    assert_averaged_over(model, idata, OLD)
    pm.set_data({"X_standardized": model["X_standardized"].get_value()[::-1]}, model=model)
    idata = sample_posterior(model)
    slope = idata.posterior.beta.sel(term=["t"])
    np.testing.assert_allclose(pr.contrasts(model, idata, "t").draws, slope)
    for marginal in (True, False):
        with pytest.raises(ValueError, match="pm.set_data"):
            pr.contrasts(model, idata, "t", scale="risk_ratio", marginal=marginal)


def test_an_evicted_table_must_be_set_again(monkeypatch):
    monkeypatch.setattr(fitted_data, "MAX_HISTORY_BYTES", 0)
    model = pr.regression("y ~ t + x", OLD, family="bernoulli")
    pr.set_data(model, NEW)
    idata = sample_posterior(model)
    for count in (50, 60):
        pr.set_data(model, OLD.head(count))
    with pytest.raises(ValueError, match="set_data again"):
        pr.contrasts(model, idata, "t", marginal=True)
    pr.set_data(model, NEW)
    assert_averaged_over(model, idata, NEW)


def test_an_empty_cell_in_a_new_table_is_reported():
    design = {"outcome": "y", "trials": "n", "factors": ["A", "B"]}
    incomplete = pd.DataFrame(CELL_COUNTS)[:3]
    model = pr.factorial(CELL_COUNTS, **design)
    complete_fit = sample_posterior(model)
    with pytest.warns(pr.ModelWarning) as caught:
        pr.set_data(model, incomplete)
    assert "Empty cells: no rows are in the arms 'A+B'" in str(caught[0].message)
    assert "Empty cells" in pr.describe(model)
    flags = pr.contrasts(model, sample_posterior(model)).table["rests_on_prior"]
    assert flags.tolist() == [False, False, True]
    assert not pr.contrasts(model, complete_fit).table["rests_on_prior"].any()

    model = pr.factorial(
        CELL_COUNTS, priors=dict.fromkeys(["Intercept", "coefficients"], pr.Prior("Flat")), **design
    )
    with pytest.warns(pr.ModelWarning, match="no proper posterior"):
        pr.set_data(model, incomplete)
    with pytest.raises(ValueError, match="no proper posterior"):
        sample_posterior(model)


def create_priors(**changes):
    return {
        "x": pr.Prior("Normal", mu=0, sigma=1),
        "t": pr.Prior("Normal", mu=0, sigma=pr.Prior("HalfNormal", sigma=1)),
        "sigma": pr.Prior("HalfNormal", sigma=1),
    } | changes


CHANGED_PRIORS = [
    {"x": pr.Prior("Normal", mu=0, sigma=1.01)},
    {"x": pr.Prior("Normal", mu=0, sigma=1, on="standardized")},
    {"x": pr.Prior("Laplace", mu=0, b=1)},
    {"t": pr.Prior("Normal", mu=0, sigma=pr.Prior("HalfNormal", sigma=2))},
    {"sigma": pr.Prior("HalfNormal", sigma=2)},
    {"Intercept": pr.Prior("Normal", mu=0, sigma=5)},
]


@pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")
@pytest.mark.parametrize("source", ["sample", "metropolis", "nuts_without_checksum", "file"])
def test_draws_from_a_model_with_another_prior_are_refused(source, tmp_path):
    def build_model(**changes):
        return pr.regression("z ~ t + x", OLD, priors=create_priors(**changes), coordinates="raw")

    model = build_model()
    if source == "metropolis":
        idata = sample_with_pymc(model, pm.Metropolis)
    elif source == "nuts_without_checksum":
        idata = sample_with_pymc(model)
        del idata["constant_data"]["prior_checksum"]
    else:
        idata = sample_posterior(model, draws=20, sampler="independence")
    if source == "file":
        pr.save(tmp_path / "fit.nc", model, idata)
        loaded, loaded_draws = pr.load(tmp_path / "fit.nc")
        assert "log_prior" in pr.compute_log_prior(loaded, idata)
        idata = loaded_draws
    thinned = idata.sel(draw=slice(None, None, 2))
    assert "log_prior" in pr.compute_log_prior(build_model(), thinned)
    for changes in CHANGED_PRIORS:
        with pytest.raises(ValueError, match="not from this model.*prior"):
            pr.compute_log_prior(build_model(**changes), thinned)


@pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")
def test_the_fingerprint_covers_group_priors_and_additions(tmp_path):
    def build_model(eta=2, sd=1, penalty=1.0):
        priors = {"sd_g": pr.Prior("HalfNormal", sigma=sd), "corr_g": pr.Prior("LKJCorr", eta=eta)}
        with pr.regression("z ~ x + (x | g)", OLD, priors=priors, coordinates="qr") as model:
            if penalty:
                pm.Potential("penalty", -penalty * model["beta"][1] ** 2)
        return model

    sample_posterior(build_model(), draws=10, tune=10, sampler="independence").to_netcdf(
        tmp_path / "x.nc"
    )
    idata = xr.load_datatree(tmp_path / "x.nc")
    with build_model() as model:
        pm.Normal("forecast", model["beta"][0])
    assert len(pr.contrasts(model, idata, {"x": [0, 1]}).table) == 1
    for changes, name in [
        ({"eta": 3}, "corr_g"),
        ({"sd": 2}, "sd_g"),
        ({"penalty": 2.0}, "penalty"),
        ({"penalty": None}, "penalty"),
    ]:
        with pytest.raises(ValueError, match=f"not from this model.*{name}"):
            pr.compute_log_prior(build_model(**changes), idata)


@pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")
def test_draws_without_group_effects_give_population_results():
    model = pr.regression("z ~ t + x + (1 | g)", OLD)
    idata = sample_posterior(model, draws=40, group_effects=4)
    for compute in (
        lambda draws: pr.contrasts(model, draws, "t").draws,
        lambda draws: pr.predict(model, draws, NEW, population=True),
    ):
        expected = compute(idata.thinned_posterior)
        xr.testing.assert_allclose(compute(idata).sel(draw=expected.draw), expected)
    for compute in (
        lambda: pr.predict(model, idata, NEW),
        lambda: pr.contrasts(model, idata, "t", marginal=True),
        lambda: pr.loo(model, idata),
    ):
        with pytest.raises(ValueError, match="group_effects=.*thinned_posterior"):
            compute()


def test_a_fingerprint_distinguishes_units_and_coordinates():
    idata = sample_posterior(pr.regression("z ~ x", OLD))
    for table, options, message in [
        (OLD.assign(x=OLD.x + 1), {}, "centres and scales"),
        (OLD.assign(x=OLD.x * 2), {}, "centres and scales"),
        (OLD.assign(z=OLD.z.values[::-1]), {}, "does not reproduce"),
        (OLD, {"coordinates": "qr"}, "coordinate system"),
    ]:
        with pytest.raises(ValueError, match=f"not from this model.*{message}"):
            pr.contrasts(pr.regression("z ~ x", table, **options), idata, {"x": [0, 1]})


@pytest.mark.filterwarnings("ignore::pymc_reparam.SamplingWarning")
def test_a_column_of_the_group_terms_gets_an_error_with_the_remedy():
    model = pr.regression("z ~ t + (0 + x | g)", OLD)
    idata = sample_posterior(model, draws=20, tune=100, sampler="independence")
    for arguments in (
        {"compare": {"x": [0, 1]}},
        {"compare": "g"},
        {"compare": "t", "at": {"x": 1}},
    ):
        with pytest.raises(ValueError, match="only in the group terms.*needs a fixed effect.*u_g"):
            pr.contrasts(model, idata, **arguments)
    with pytest.raises(ValueError, match="'x' appears only in the group terms.*marginal=True"):
        pr.contrasts(model, idata, "t", by={"x": [0, 1]})
    assert len(pr.contrasts(model, idata, "t", by={"x": [0, 1]}, marginal=True).table) == 2


def test_smooths_enter_contrasts_and_loo():
    model = pr.regression("z ~ t + s(x, k=5)", OLD)
    idata = sample_posterior(model)
    expected = pr.predict(model, idata, {"t": [0, 0], "x": [-1, 1]}).diff("row")
    for marginal in (False, True):
        actual = pr.contrasts(model, idata, {"x": [-1, 1]}, marginal=marginal).draws
        np.testing.assert_allclose(actual, expected)
    assert 3 < pr.loo(model, idata).p < 8
