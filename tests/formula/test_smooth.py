"""Penalized splines: their basis, their priors, and every function that reads a model."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from formula_helpers import apply_design, create_mixed_table, fit_design
from helpers import COORDINATES, MAX_Z_SCORE, sample_posterior, sample_prior, stack_chains
from random_models import create_random_table
from scipy import stats

import pymc_reparam as pr
from pymc_reparam.families.registry import FAMILIES
from pymc_reparam.formula.smooth import SplineBasis

TABLE = create_mixed_table(120)
TABLE["y"] = np.sin(2 * TABLE.x) * (1 + (TABLE.h == "b")) + TABLE.g / 8 + 0.2 * TABLE.y
QUICK_FAMILIES = ["ordinal", "hurdle_gamma", "weibull"]
NEW_ROWS = {"x": [-5, 1.5, 2.5, 3.5, 20], "h": list("abbab"), "g": [0] * 5}


@pytest.fixture(scope="module")
def fit():
    model = pr.regression("y ~ s(x, by=h) + (1 | g)", TABLE)
    return model, sample_posterior(model, draws=250)


def test_the_prior_precision_is_the_integrated_squared_second_derivative():
    x = np.sort(np.random.default_rng(0).lognormal(size=300))
    basis = SplineBasis.fit_values(x, np.ones(300), 12)
    design = np.column_stack([np.ones(300), (x - x.mean()) / x.std(), basis.build_matrix(x)])
    np.testing.assert_allclose(design.T @ design / 300, np.eye(12), atol=1e-8)
    grid = np.linspace(x[0] - 1, x[-1] + 1, 20_001)
    curvature = np.diff(basis.build_matrix(grid), 2, axis=0) * basis.prior_sds
    penalty = curvature.T @ curvature
    np.testing.assert_allclose(penalty / penalty[0, 0], np.eye(10), atol=1e-3)


def test_curves_are_linear_outside_the_training_range():
    design, _ = fit_design("y ~ s(x)", TABLE)
    for x in ([-100, -50, 0], [5, 6, 7]):
        rows = apply_design(design, {"x": x}).to_numpy()
        np.testing.assert_allclose(rows[1], (rows[0] + rows[2]) / 2, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "fixed_effects", "curves"),
    [
        ("x + s(x, k=5)", ["x"], ["s(x)"]),
        ("s(log(`body mass`))", ["log(`body mass`)"], ["s(log(`body mass`))"]),
        ("s(`body mass`)", ["body mass"], ["s(body mass)"]),
        ("s(x, by=h)", ["x", "h[T.b]", "x:h[T.b]"], ["s(x):h[a]", "s(x):h[b]"]),
        ("s(x, by=p)", ["x", "p", "x:p"], ["s(x):p[0]", "s(x):p[1]"]),
        ("s(x, by=z)", ["z", "x:z"], ["s(x):z"]),
        ("s(k)", ["k"], ["s(k)"]),
    ],
)
def test_the_null_space_of_the_penalty_is_among_the_fixed_effects(formula, fixed_effects, curves):
    design, matrix = fit_design(f"y ~ {formula}", TABLE)
    assert design.fixed_effects.names == ["Intercept", *fixed_effects]
    assert [smooth.name for smooth in design.smooths] == curves
    assert np.linalg.matrix_rank(matrix / matrix.abs().max()) == matrix.shape[1]
    np.testing.assert_allclose(apply_design(design, TABLE[:1]), matrix[:1], atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("s(x, z)", "one predictor"),
        ("s(x, bs='cr')", r"form s\(x\), s\(x, k=20\)"),
        ("s(x, k=2)", "from 3 to 100, got 2"),
        ("s(x, k=1000)", "from 3 to 100, got 1000"),
        ("s(k, k=5)", "at least 5 distinct values of 'k', but it has 3"),
        ("s(p)", "at least 3 distinct values"),
        ("s(f)", "one column of numbers"),
        ("s(x):f", r"write s\(x, by=g\)"),
        ("(s(x) | g)", r"write s\(x, by=g\)"),
        ("I(s(x) + 1)", "a term of its own"),
        ("s(x) + s(x, k=5)", "share the name"),
        ("s(xx)", "unknown column 'xx'"),
    ],
)
def test_errors_name_the_cause(formula, message):
    with pytest.raises(ValueError, match=message):
        fit_design(f"y ~ {formula}", TABLE)


def test_weights_count_as_copies():
    counts = TABLE.g.to_numpy()
    actual = fit_design("y ~ s(x)", TABLE, counts.astype(float))[1]
    expected = fit_design("y ~ s(x)", TABLE.loc[TABLE.index.repeat(counts)])[1]
    np.testing.assert_allclose(actual.to_numpy().repeat(counts, axis=0), expected, atol=1e-8)


def test_default_priors_do_not_depend_on_units():
    def predict_from_prior(table):
        model = pr.regression("y ~ s(x, by=z)", table, coordinates="standardized")
        return pr.predict(model, sample_prior(model, draws=5), table[:9])

    rescaled = TABLE.assign(x=TABLE.x * 86_400, y=5 + 1e3 * TABLE.y, z=TABLE.z / 1e6)
    np.testing.assert_allclose(predict_from_prior(rescaled), 5 + 1e3 * predict_from_prior(TABLE))


@pytest.mark.parametrize("coordinates", COORDINATES)
def test_the_density_is_that_of_a_mixed_model(coordinates):
    priors = dict.fromkeys(["Intercept", "coefficients"], pr.Prior("Normal", sigma=3))
    priors |= {"sd_s(x)": pr.Prior("HalfNormal", sigma=2), "sigma": pr.Prior("Exponential", lam=1)}
    model = pr.regression("y ~ s(x, k=6)", TABLE, priors=priors, coordinates=coordinates)
    outputs = [model.logp(), model["beta"], model.parts.parameters.coefficients]
    evaluate = model.compile_fn(
        model.replace_rvs_by_values(outputs), inputs=model.value_vars, mode="FAST_COMPILE"
    )
    [smooth], rng, differences = model.encoder.design.smooths, np.random.default_rng(0), []
    # With the hyperparameters fixed, every coordinate system is affine in the coefficients.
    for _ in range(3):
        point = {"sd_s(x)_log__": 0.3, "sigma_log__": -0.5}
        logp, beta, coefficients = evaluate(point | {f"beta_{coordinates}": rng.normal(size=6)})
        basis_coefficients = coefficients[2:]
        mean = (
            beta[0]
            + beta[1] * TABLE.x
            + smooth.basis.build_matrix(TABLE.x.values) @ basis_coefficients
        )
        expected = stats.norm.logpdf(TABLE.y, mean, np.exp(-0.5)).sum()
        expected += stats.norm.logpdf(beta, 0, 3).sum()
        expected += stats.norm.logpdf(
            basis_coefficients, 0, np.exp(0.3) * smooth.basis.prior_sds
        ).sum()
        differences.append(logp - expected)
    np.testing.assert_allclose(differences, differences[0], atol=1e-6)


def test_summary_and_describe_omit_the_basis(fit):
    assert set(pr.summary(fit[1]).index) == {
        *("beta[Intercept]", "beta[x]", "beta[h[T.b]]", "beta[x:h[T.b]]"),
        *("sd_s(x):h[a]", "sd_s(x):h[b]", "sigma", "sd_g"),
    }
    description = pr.describe(fit[0])
    assert "Smooth s(x):h[a]: 8 penalized basis functions" in description
    assert "Exponential(lam=0.4) on the standardized scale" in description
    assert "h[a][0]" not in description


def test_contrasts_follow_the_curves(fit):
    result = pr.contrasts(*fit, "h", at={"x": 2.4}).table.iloc[0]
    assert abs(result["mean"] - np.sin(4.8)) < MAX_Z_SCORE * result["sd"] < 0.5
    rows = {"x": [2.4, 2.4], "h": ["a", "b"]}
    expected = np.diff(stack_chains(pr.predict(*fit, rows, population=True))).mean()
    assert result["mean"] == pytest.approx(expected)
    marginal = pr.contrasts(*fit, "h", marginal=True).table.iloc[0]
    means = [pr.predict(*fit, TABLE.assign(h=level)).mean() for level in "ab"]
    assert marginal["mean"] == pytest.approx(float(means[1] - means[0]))


def test_the_log_prior_omits_the_basis(fit):
    log_prior = pr.compute_log_prior(fit[0], fit[1].copy()).log_prior
    assert log_prior["beta"].shape[2:] == (4,)
    assert "sd_s(x):h[a]_standardized" in log_prior


@pytest.mark.parametrize("rows", [True, False])
def test_a_saved_model_gives_the_same_results(fit, tmp_path, rows):
    report = pr.save(tmp_path / "fit.nc", *fit, rows=rows)
    loaded = pr.load(tmp_path / "fit.nc")
    assert rows or "knots of 's(x):h', rounded to a grid" in report
    actual, expected = (pr.predict(*x, NEW_ROWS, population=True) for x in (loaded, fit))
    np.testing.assert_allclose(actual, expected, atol=1e-9)
    for function in (
        lambda x: pr.summary(x[1]),
        lambda x: pr.contrasts(*x, "h", at={"x": 2}).table,
    ):
        pd.testing.assert_frame_equal(function(loaded), function(fit), check_like=True)


def test_set_data_keeps_the_training_basis():
    model = pr.regression("y ~ s(x)", TABLE, coordinates="standardized")
    expected = model["X_standardized"].get_value()[:7]
    pr.set_data(model, TABLE[:7])
    np.testing.assert_allclose(model["X_standardized"].get_value(), expected)


def test_setting_the_sd_to_zero_gives_a_line():
    table = pd.DataFrame({"x": np.arange(12.0), "y": np.sin(np.arange(12))})
    model = pm.do(pr.regression("y ~ s(x)", table), {"sd_s(x)": 0.0, "sigma": 1e-9})
    outcome = pm.draw(model["y"], random_seed=1, mode="FAST_COMPILE")
    np.testing.assert_allclose(np.diff(outcome, 2), 0, atol=1e-7)


def test_one_prior_covers_the_curves_of_all_levels():
    priors = {"sd_s(x):h": pr.Prior("HalfNormal"), "sd_s(x):h[b]": pr.Prior("LogNormal")}
    model = pr.regression("y ~ s(x, by=h)", TABLE, priors=priors, coordinates="raw")
    actual = {x.name: x.prior.name for x in model.parts.spec.hyperparameters if x.name != "sigma"}
    assert actual == {"sd_s(x):h[a]": "HalfNormal", "sd_s(x):h[b]": "LogNormal"}


def test_more_basis_functions_than_rows_need_no_warning():
    model = pr.regression("y ~ s(x) + s(z)", TABLE[:14])
    assert pr.summary(sample_posterior(model)).r_hat.max() < 1.01


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_FAMILIES))
        for name in FAMILIES
    ],
)
def test_every_family_recovers_a_parabola(family):
    is_survival = family in ("cox", "weibull", "exponential")
    table = create_random_table(np.random.default_rng(0), "gamma" if is_survival else family, 1500)
    # The predictor is linear in x, and therefore a parabola in `root`.
    table["root"] = np.sqrt(table.x - table.x.min()) * (2 * table.a - 1)
    options = {"family": family, "trials": "n" if FAMILIES[family].has_trials else None}
    new_rows = {"root": np.array([-1.9, 1.2, 1.9]), "z": [0, 0, 0]}
    new_rows["x"] = new_rows["root"] ** 2 + table.x.min()
    differences = []
    for term in ("s(root)", "x"):
        model = pr.regression(f"y ~ z + {term}", table, **options)
        idata = sample_posterior(model, draws=250)
        predictions = stack_chains(pr.predict(model, idata, new_rows, kind="linear"))
        differences.append(np.diff(predictions, axis=1))
    actual, expected = differences
    assert (abs(actual.mean(0) - expected.mean(0)) < 3 * actual.std(0)).all()


def test_a_smooth_in_the_formula_of_sigma_follows_the_residual_sd():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 600)
    table = {"x": x, "y": rng.normal(0, np.exp(np.sin(x)))}
    model = pr.regression("y ~ 1", table, formulas={"sigma": "~ s(x)"})
    idata, new_x = sample_posterior(model, draws=500), np.array([1.5, 3, 4.5])
    labels = set(pr.summary(idata).filter(like="sigma", axis=0).index)
    assert labels == {"sigma_beta[Intercept]", "sigma_beta[x]", "sd_sigma_s(x)"}
    responses = pr.predict(model, idata, {"x": new_x}, kind="response", random_seed=1)
    # About 100 rows inform each sd, which gives a relative standard error of 0.07.
    log_sds = np.log(stack_chains(responses).std(axis=0))
    np.testing.assert_allclose(log_sds, np.sin(new_x), atol=MAX_Z_SCORE * 0.07)
