import json
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from arviz import from_netcdf
from helpers import (
    CELL_COUNTS,
    COORDINATES,
    sample_posterior,
    sample_prior,
)

import pymc_reparam as pr
from pymc_reparam.families.links import WIDE_LOG
from pymc_reparam.families.registry import FAMILIES
from pymc_reparam.io import with_rows
from pymc_reparam.model.build import build_model_from_spec
from pymc_reparam.priors import hyperparameters


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(5), 90
    table = pd.DataFrame({"age": rng.normal(60, 9, n), "t": rng.integers(2, size=n)})
    table["site"] = np.tile([f"St Secret {i}" for i in range(6)], 15)
    table["dose mg/é"] = pd.Categorical(rng.choice([5, 20, 10], n), [20, 10, 5], ordered=True)
    table["arm"], table["health"] = rng.choice(["drug", "none"], n), rng.choice(["ill", "well"], n)
    table["y"], table["flag"] = table.age / 9 + rng.normal(size=n), rng.random(n) < 0.5
    return table.set_axis([f"Secret patient {i}" for i in range(n)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.nc"


@pytest.fixture(scope="module")
def poisson_fit():
    model = pr.regression("y ~ np.log(n) + A", CELL_COUNTS, family="poisson")
    return model, sample_posterior(model)


def edit_specification(path, change):
    with h5py.File(path, "r+") as file:
        attrs = file["pymc_reparam"].attrs
        attrs["specification"] = change(attrs["specification"])


def test_another_process_predicts_the_same_and_samples_again(table, path):
    model = pr.regression("y ~ t + bs(age, df=4) + (1 | site)", table)
    idata = sample_posterior(model, sampler="independence")
    pr.save(path, model, idata)
    table.to_pickle(path.with_name("new.pkl"))
    script = """
import numpy as np, pandas as pd, pymc_reparam as pr
model, idata = pr.load("fit.nc")
again = pr.sample(model, sampler="independence", random_seed=1, cores=1, progressbar=False)
actual = pr.predict(model, idata, pd.read_pickle("new.pkl"))
np.savez("actual.npz", predictions=actual, beta=again.posterior.beta)
"""
    subprocess.run([sys.executable, "-W", "error", "-c", script], cwd=path.parent, check=True)
    with np.load(path.with_name("actual.npz")) as actual:
        np.testing.assert_array_equal(actual["predictions"], pr.predict(model, idata, table))
        np.testing.assert_array_equal(actual["beta"], idata.posterior.beta)
    with from_netcdf(path) as opened:
        pd.testing.assert_frame_equal(pr.summary(opened), pr.summary(idata))


BUILDERS = [
    *[
        lambda t, c=c: pr.regression("y ~ age + (age | site)", t, coordinates=c)
        for c in COORDINATES
    ],
    lambda t: pr.robust_regression("log(y) ~ flag * scale(age) + C(`dose mg/é`, contr.sum)", t),
    lambda t: pr.regression(
        "y ~ bs(age, knots=[60], lower_bound=0, upper_bound=120)", t, offset="t"
    ),
    lambda t: pr.hex_factor(
        t.assign(age=t.age.mask(t.age > 75)),
        outcome="health",
        event="ill",
        factors=["dose mg/é", "arm"],
        control="none",
        covariates=["age"],
        cluster="site",
        missing="drop",
    ),
]


@pytest.mark.parametrize("builder", BUILDERS)
def test_round_trips_with_and_without_rows(table, path, builder):
    model = builder(table)
    idata, compare = sample_prior(model, 10), {"age": [50, 70]}
    idata.attrs |= {"none": None, "flag": True, "nested": {"a": 1}}
    pr.save(path, model, idata)
    loaded, draws = pr.load(path)
    assert pr.describe(loaded) == pr.describe(model)
    xr.testing.assert_identical(pr.predict(loaded, draws, table), pr.predict(model, idata, table))

    pr.save(path, model, idata, rows=False)
    fits = [pr.load(path), (model, idata)]
    xr.testing.assert_identical(*(pr.predict(*x, table, population=True) for x in fits))
    pd.testing.assert_frame_equal(*(pr.contrasts(*x, compare).table for x in fits))
    assert set(pr.summary(fits[0][1]).index) == set(pr.summary(idata).index)


CONSTRAINED_PRIORS = {"t": pr.Prior("HalfNormal"), "age": pr.Prior("Normal", mu=pr.Prior("Normal"))}


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ t + age + (age | site) + (1 | arm)", {"priors": CONSTRAINED_PRIORS}),
        ("y ~ s(age, k=5)", {"formulas": {"sigma": "~ t + (1 | site)"}}),
        ("age ~ t + (1 | site)", {"family": "cox", "status": "flag"}),
    ],
)
def test_predictions_are_unchanged_by_another_whitening(table, path, monkeypatch, formula, options):
    def build_with_other_whitening(spec):
        rows = spec.compressed_rows
        rows = replace(rows, weights=3 * rows.get_or_default("weights"))
        return build_model_from_spec(replace(spec, compressed_rows=rows))

    model = pr.regression(formula, table, **options)
    idata = sample_prior(model, 10)
    pr.save(path, model, idata)
    monkeypatch.setattr(with_rows, "build_model_from_spec", build_with_other_whitening)
    fits = [pr.load(path), (model, idata)]
    assert not np.allclose(*(draws.prior.beta_whitened for _, draws in fits))
    predictions = [pr.predict(*fit, table, kind="response", random_seed=1) for fit in fits]
    np.testing.assert_allclose(*predictions, rtol=1e-7)


BUILDER_ARGUMENTS = {
    "ordinal": ("grade ~ t + age + (1 | site)", {"family": "ordinal", "link": "probit"}),
    "categorical": ("grade ~ t + age + (1 | site)", {"family": "categorical"}),
    "formulas": ("y ~ t + age", {"formulas": {"sigma": "~ scale(age) + (1 | site)"}}),
    "standard_error": ("y ~ t + (1 | site)", {"standard_error": "age"}),
    "hurdle": (
        "count ~ t + age",
        {"family": "hurdle_poisson", "formulas": {"zero_probability": "~ t"}},
    ),
    "smooth": ("y ~ t + s(age, by=arm, k=5)", {}),
    "aggregate": ("scale(y) ~ t + I(age - age.mean()) + I(age > np.std(age) * 7)", {}),
    "limit": ("lower ~ t + age", {"upper": "y"}),
    "cox": ("age ~ t", {"family": "cox", "status": "flag", "entry": "y", "strata": "arm"}),
    "weibull": (
        "age ~ t",
        {"family": "weibull", "status": "health", "event": "ill", "strata": "arm"},
    ),
}


@pytest.mark.parametrize("case", BUILDER_ARGUMENTS)
def test_every_builder_argument_survives_a_round_trip(table, path, case):
    formula, options = BUILDER_ARGUMENTS[case]
    table = table.assign(
        grade=pd.cut(table.y, [0, 6, 7, 20], labels=["low", "medium", "high"]),
        count=(table.y - 6).clip(0).round(),
        lower=table.y.where(table.y > 6, -np.inf),
    )
    model = pr.regression(formula, table, **options)
    idata = sample_prior(model, 10)
    for rows in (True, False):
        pr.save(path, model, idata, rows=rows)
        fits = [pr.load(path), (model, idata)]
        keywords = {"kind": "response", "population": not rows, "random_seed": 1}
        xr.testing.assert_allclose(*(pr.predict(*fit, table, **keywords) for fit in fits))
        pd.testing.assert_frame_equal(*(pr.contrasts(*fit, "t").table for fit in fits))
        pd.testing.assert_frame_equal(*(pr.summary(fit[1]) for fit in fits), check_like=True)
        assert pr.describe(fits[0][0]).splitlines()[:6] == pr.describe(model).splitlines()[:6]
    assert b"Secret" not in path.read_bytes()


@pytest.mark.parametrize("group_effects", [False, 20])
def test_draws_without_group_effects_can_be_saved(table, path, group_effects):
    model = pr.regression("y ~ t + (1 | site)", table)
    idata = sample_posterior(model, group_effects=group_effects)
    for rows in (False, True):
        pr.save(path, model, idata, rows=rows)
        fits = [pr.load(path), (model, idata)]
        xr.testing.assert_allclose(*(pr.predict(*fit, table, population=True) for fit in fits))
        assert ("thinned_posterior" in fits[0][1]) == bool(rows and group_effects)


@pytest.mark.parametrize(
    ("formula", "formulas"),
    [
        ("y ~ t + I(age > age.median())", None),
        ("y ~ t + I(age / np.max(age))", None),
        ("y ~ t", {"sigma": "~ bs(age, df=4)"}),
    ],
)
def test_order_statistics_are_saved_only_with_rows(table, path, formula, formulas):
    table = table.head(89)
    model = pr.regression(formula, table, formulas=formulas)
    idata = sample_prior(model, 10)
    pr.save(path, model, idata)
    xr.testing.assert_allclose(
        *(pr.predict(*x, table[:2]) for x in [pr.load(path), (model, idata)])
    )
    pr.save(path, model, idata, rows=False)
    assert not any(str(age)[:10].encode() in path.read_bytes() for age in table.age)
    fits = [pr.load(path), (model, idata)]
    xr.testing.assert_allclose(*(pr.contrasts(*fit, "t").draws for fit in fits))
    with pytest.raises(ValueError, match="were not saved"):
        pr.predict(*fits[0], table)


def test_changed_defaults_do_not_alter_a_saved_model(table, path, monkeypatch):
    def build_model():
        return pr.regression("t ~ age + (age | site)", table, family="poisson")

    model = build_model()
    idata = xr.DataTree.from_dict({"posterior": sample_prior(model, 10).prior.to_dataset()})
    pr.save(path, model, idata)
    monkeypatch.setitem(FAMILIES, "poisson", replace(FAMILIES["poisson"], link=WIDE_LOG))
    monkeypatch.setattr(hyperparameters, "SCALE_PRIOR", pr.Prior("HalfNormal"))
    loaded, draws = pr.load(path)
    assert pr.describe(loaded) == pr.describe(model) != pr.describe(build_model())
    actual, expected = pr.compute_log_prior(loaded, draws), pr.compute_log_prior(model, idata)
    xr.testing.assert_allclose(actual.log_prior.to_dataset(), expected.log_prior.to_dataset())


@pytest.mark.parametrize("rows", [True, False])
def test_contrasts_of_a_loaded_model_follow_the_fitted_table(table, path, rows):
    model = pr.regression("flag ~ t * age", table, family="bernoulli")
    pr.set_data(model, table.query("age > 58"))
    idata = sample_posterior(model)
    pr.set_data(model, table[["t", "age"]].head(3))
    pr.save(path, model, idata, rows=rows)
    loaded, draws = pr.load(path)
    options = {"scale": "risk_difference", "marginal": rows}
    actual, expected = (pr.contrasts(*x, "t", **options) for x in [(loaded, draws), (model, idata)])
    pd.testing.assert_frame_equal(actual.table, expected.table)
    if rows:
        assert len(loaded["X_standardized"].get_value()) == 3


def test_replaced_rows_are_saved_too(table, path):
    model = pr.regression("y ~ age", table)
    pr.set_data(model, table.head(40))
    idata = sample_posterior(model)
    pr.save(path, model, idata)
    np.testing.assert_array_equal(
        sample_posterior(pr.load(path)[0]).posterior.beta, idata.posterior.beta
    )


def test_a_file_without_rows_holds_no_value_of_the_data(table, path):
    model = pr.regression("y ~ t + bs(age, df=6) + (1 | site)", table)
    idata = sample_prior(model, 10)
    idata["log_likelihood"] = xr.Dataset({"y": ("row", table.y.values)})
    idata.attrs["note"] = idata.prior.attrs["note"] = idata.prior.beta.attrs["note"] = "Secret"
    idata.prior["own"] = idata.prior.u_site * 1
    report = pr.save(path, model, idata, rows=False)
    assert "quantiles of 'bs(age, df=6)'" in report and "not anonymisation" in report
    content = path.read_bytes()
    assert b"Secret" not in content
    knots = model.encoder.design.encoding.transform_state["bs(age, df=6)"]["knots"]
    for value in np.concatenate([table.age, table.y, knots, idata.prior.u_site.values.ravel()]):
        assert value.tobytes() not in content and str(value)[:10].encode() not in content

    loaded, draws = pr.load(path)
    assert list(draws.children) == ["prior"] and not {"site", "row", "axis"} & set(draws.prior.dims)
    expected = pr.contrasts(model, idata, "t").draws
    xr.testing.assert_allclose(pr.contrasts(loaded, draws, "t").draws, expected)
    for call, message in [
        (lambda: pr.predict(loaded, draws, table, population=True), "needs the knots"),
        (lambda: pr.contrasts(loaded, draws, {"age": [50, 60]}), "needs the knots"),
        (lambda: pr.contrasts(loaded, draws, "t", marginal=True), "without its rows"),
        (lambda: sample_posterior(loaded), "without its rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_without_rows_notes_are_dropped_and_marks_are_kept(path):
    with pytest.warns(pr.ModelWarning):
        model = pr.factorial(
            pd.DataFrame(CELL_COUNTS)[:3], outcome="y", trials="n", factors=["A", "B"]
        )
    pr.save(path, model, sample_posterior(model), rows=False)
    assert b"Empty" not in path.read_bytes()
    assert list(pr.contrasts(*pr.load(path)).table.rests_on_prior) == [False, False, True]


def test_what_cannot_be_stored_is_refused_by_name(table, path):
    model = pr.regression("y ~ I(age.round())", table)
    for rows in (True, False):
        with pytest.raises(ValueError, match="because of 'age.round'"):
            pr.save(path, model, sample_prior(model, 2), rows=rows)
    with pr.regression("y ~ age", table) as model:
        pm.Normal("extra")
    with pytest.raises(ValueError, match="additions 'extra'"):
        pr.save(path, model, sample_prior(model, 2))
    model = pr.regression("y ~ site + (0 + age | site)", table)
    with pytest.raises(ValueError, match="'site' is both a grouping and a fixed factor"):
        pr.save(path, model, sample_prior(model, 2), rows=False)
    model = pr.regression("y ~ age + (1 | site)", table, formulas={"sigma": "~ site"})
    with pytest.raises(ValueError, match="'site' is both a grouping and a fixed factor"):
        pr.save(path, model, sample_prior(model, 2), rows=False)
    assert not path.exists()


@pytest.mark.parametrize("rows", [True, False])
@pytest.mark.parametrize(
    "code",
    ["open('ran', 'w')", "np.save('ran', n)", "C(n, print)", "n.real", "[n for n in n]", "Q('\"')"],
)
def test_an_unlisted_expression_in_a_file_is_never_evaluated(
    poisson_fit, path, monkeypatch, code, rows
):
    monkeypatch.chdir(path.parent)
    pr.save(path, *poisson_fit, rows=rows)
    edit_specification(path, lambda text: text.replace('"np.log(n)"', json.dumps(code)))
    with pytest.raises(ValueError, match="loading must run no code"):
        pr.load(path)
    assert list(path.parent.iterdir()) == [path]


def test_truncated_foreign_corrupt_and_newer_files(poisson_fit, path):
    def increment_format():
        with h5py.File(path, "r+") as file:
            file["pymc_reparam"].attrs["format"] = 3

    for corrupt_file, message in [
        (lambda: path.write_bytes(path.read_bytes()[:-1000]), "truncated"),
        (lambda: path.write_text("y,x\n1,2\n"), "another type"),
        (lambda: poisson_fit[1].to_netcdf(path), "not written by pymc_reparam"),
        (
            lambda: edit_specification(path, lambda text: text.replace('"request"', '"r"')),
            "corrupt",
        ),
        (increment_format, "format 3.*Upgrade"),
    ]:
        pr.save(path, *poisson_fit)
        corrupt_file()
        with pytest.raises(ValueError, match=message):
            pr.load(path)
    with pytest.raises(FileNotFoundError):
        pr.load(path.with_name("absent.nc"))


def test_a_failed_save_leaves_the_earlier_file(poisson_fit, path, monkeypatch):
    def fail_write(tree, temporary_path, **options):
        temporary_path.write_bytes(b"half")
        raise OSError("disk full")

    pr.save(path, *poisson_fit)
    before = path.read_bytes()
    monkeypatch.setattr(xr.DataTree, "to_netcdf", fail_write)
    with pytest.raises(OSError, match="disk full"):
        pr.save(path, *poisson_fit)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
