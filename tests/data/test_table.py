"""Any representation of a table gives the same posterior, or an error that names the cause."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formula_helpers import (
    FLAT_PRIORS,
    assert_same_posterior,
    build_count_model,
    build_factorial,
    build_mixed_model,
    evaluate_posterior,
    replace_value,
)
from helpers import sample_posterior, sample_prior

import pymc_reparam as pr
from pymc_reparam.data.table import factorize_column


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t.set_index(t.f.rename("label")),
        lambda t: t.set_index(pd.MultiIndex.from_arrays([t.g, t.A], names=["p", "q"])),
        lambda t: t.convert_dtypes(),
        lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
        lambda t: t.astype({"f": "string", "A": "boolean", "g": "category", "k": "int8"}),
        lambda t: t.astype({"f": "category", "A": bool, "x": object, "g": float}),
        lambda t: t.assign(f=pd.Categorical(t.f, ["hi", "lo", "unused", "mid"])),
        lambda t: t.assign(x=t.x.map(Decimal), unused=np.nan, when=pd.Timestamp("2020-01-01")),
        lambda t: pl.from_pandas(t),
        lambda t: pl.from_pandas(t).with_columns(
            pl.col("A").cast(pl.Boolean), pl.col("f").cast(pl.Categorical)
        ),
        lambda t: {name: column.to_numpy() for name, column in t.items()},
        lambda t: t.to_dict("list"),
    ],
)
def test_table_types_and_dtypes_give_the_same_posterior(table, convert):
    assert_same_posterior(build_mixed_model, table, convert(table))
    assert (
        build_mixed_model(convert(table)).coords["term"] == build_mixed_model(table).coords["term"]
    )


def test_the_table_is_neither_modified_nor_aliased(table):
    copy = table.copy(deep=True)
    arrays = {name: np.array(column) for name, column in table.items()}
    model = pr.regression("y ~ x", arrays, offset="z", coordinates="raw")
    before = evaluate_posterior(model)
    sample_posterior(build_mixed_model(table), draws=20)
    pd.testing.assert_frame_equal(table, copy)
    arrays["y"][:], arrays["x"][:], arrays["z"][:] = 0, 0, 0
    np.testing.assert_array_equal(evaluate_posterior(model), before)
    np.testing.assert_array_equal(model.parts.spec.table.columns["x"], table.x)


@pytest.mark.parametrize(
    "name",
    [
        "dose (mg/kg)",
        "âge",
        "sigma",
        "beta",
        "term",
        "row",
        "main",
        "Intercept",
        "a:b",
        "lor",
        "C",
        "draw",
        "y_original",
    ],
)
def test_any_column_name_is_valid_in_any_role(table, name):
    for column in ("y", "x", "g"):
        formula = "y ~ x + (1 | g)".replace(column, f"`{name}`")
        model = pr.regression(
            formula, table.rename(columns={column: name}), coordinates="standardized"
        )
        clean = pr.regression("y ~ x + (1 | g)", table, coordinates="standardized")
        np.testing.assert_allclose(evaluate_posterior(model), evaluate_posterior(clean))
    roles = {"Y": {"outcome": name}, "A": {"factors": [name, "B"]}, "g": {"cluster": name}}
    for column, role in roles.items():
        options = {"outcome": "Y", "factors": ["A", "B"], "cluster": "g"} | role
        model = pr.factorial(table.rename(columns={column: name}), **options, coordinates="qr")
        assert len(pr.summary(sample_prior(model, draws=4))) == 8


def test_an_outcome_named_like_a_parameter_gets_a_suffix(table):
    [observed] = pr.regression("sigma ~ x", table.rename(columns={"y": "sigma"})).observed_RVs
    assert observed.name == "sigma_observed"


def test_backticks_give_a_prior_to_a_column_named_like_a_key(table):
    priors = {"`sigma`": pr.Prior("Normal", mu=5, sigma=1e-3), "sigma": pr.Prior("HalfFlat")}
    model = pr.regression("y ~ sigma", table.rename(columns={"x": "sigma"}), priors=priors)
    assert pr.summary(sample_posterior(model)).loc["beta[sigma]", "mean"] == pytest.approx(
        5, abs=1e-3
    )


ERRORS = [
    (
        lambda t: build_factorial(t.assign(Y=np.resize(["Yes", "yes", "no"], 80))),
        "'Yes', 'no', 'yes'.*only in case",
    ),
    (lambda t: build_factorial(t.assign(Y=np.resize(["Yes", "yes"], 80))), "only in case"),
    (lambda t: build_count_model(replace_value(t, "k", 2.5, float)), r"'k'.*2\.5.*first: 7"),
    (lambda t: build_count_model(replace_value(t, "k", -1)), "'k'.*-1.*first: 7"),
    (
        lambda t: build_count_model(t.assign(n=3), family="binomial", trials="n"),
        "'k' is above the trials 'n'",
    ),
    (lambda t: build_count_model(t, family="binomial"), "trials="),
    (lambda t: build_count_model(t, exposure="A"), "exposure 'A' must be positive"),
    (lambda t: build_count_model(t, weights="x"), "'x' must hold whole numbers"),
    (lambda t: build_mixed_model(t, exposure="x"), "exposure= needs family='poisson'"),
    (
        lambda t: build_mixed_model(replace_value(t, "x", np.nan, float)),
        "'x' is missing or infinite in 1 row",
    ),
    (
        lambda t: build_mixed_model(replace_value(t, "y", np.inf, float)),
        "'y' is missing or infinite in 1 row",
    ),
    (lambda t: build_mixed_model(replace_value(t, "f", None)), "'f' is missing"),
    (lambda t: build_mixed_model(replace_value(t, "f", " ")), "'f' is missing"),
    (lambda t: build_mixed_model(replace_value(t, "g", pd.NA, "Int64")), "'g' is missing"),
    (lambda t: build_mixed_model(replace_value(t, "f", "Lo")), "'Lo' and 'lo' differ only in case"),
    (lambda t: build_mixed_model(replace_value(t, "x", "n/a")), "'x' mixes text"),
    (
        lambda t: build_mixed_model(t.assign(x=t.x.astype(str).str.replace(".", ","))),
        "'x' holds numbers as text",
    ),
    (lambda t: build_mixed_model(t.assign(y=t.y.astype(str) + " ")), "'y' holds numbers as text"),
    (lambda t: build_mixed_model(t.assign(k=t.k.astype(str))), "'k' holds numbers as text"),
    (
        lambda t: build_mixed_model(t.assign(x=pd.date_range("2020", periods=80))),
        "'x' holds dates.*unit",
    ),
    (
        lambda t: build_mixed_model(t.assign(x=np.arange(1, 81) * 0.1 / np.arange(1, 81))),
        "'x' is constant at 0.1",
    ),
    (lambda t: build_mixed_model(t.assign(f="lo")), "'f' has the single level"),
    (lambda t: build_mixed_model(t.assign(g=1)), "'g' has the single level"),
    (lambda t: build_mixed_model(t.assign(y=3.0)), "outcome 'y' is constant"),
    (lambda t: build_mixed_model(t.assign(y=2 * t.x + 1)), "fit outcome 'y' exactly"),
    (lambda t: build_mixed_model(t[:0]), "no rows"),
    (lambda t: build_mixed_model(t[:1]), "constant|single level"),
    (lambda t: build_mixed_model(pd.concat([t, t.x], axis=1)), "2 columns named 'x'"),
    (lambda t: build_mixed_model(t.rename(columns={"x": "X"})), "column 'x'. Did you mean 'X'"),
    (lambda t: build_mixed_model(t, family="gausian"), "Did you mean 'gaussian'"),
    (lambda t: build_mixed_model(t, coordinates="centred"), "Did you mean 'centered'"),
    (
        lambda t: build_mixed_model(t, priors={"sigmma": pr.Prior("HalfNormal")}),
        "Did you mean 'sigma'",
    ),
    (
        lambda t: build_mixed_model(t, priors={"two_way": pr.Prior("Normal")}),
        "unknown key of priors 'two_way'",
    ),
    (lambda t: build_mixed_model(t, priors={"sd_g": pr.Prior("Normal")}), "allows negative values"),
    (lambda t: pr.Prior("Normal", sgima=1), "Did you mean 'sigma'"),
    (lambda t: pr.Prior("normal"), "Did you mean 'Normal'"),
    (lambda t: pr.Prior("Normal", sigma=-1), "out of range"),
    (lambda t: pr.Prior("Normal", sigma=pr.Prior("Normal", mu=1)), "positive"),
    (lambda t: pr.Prior("StudentT"), "incomplete"),
    (lambda t: pr.regression("y ~ np.log(z)", t), r"'np.log\(z\)' is undefined"),
    (lambda t: pr.regression("y ~ poly(xx, 2)", t), "unknown column 'xx'"),
    (lambda t: pr.regression("y ~ x + 1 | g", t), "parentheses"),
    (lambda t: pr.regression("y ~ x +", t), "cannot read"),
    (lambda t: pr.regression("y + z ~ x", t), "one outcome"),
    (
        lambda t: pr.regression("y ~ x + I(2 * x)", t, priors=FLAT_PRIORS),
        r"'x', 'I\(2 \* x\)'.*flat",
    ),
    (lambda t: pr.regression("y ~ x * z * A", t[:5], priors=FLAT_PRIORS), "cannot separate.*flat"),
    (lambda t: build_factorial(t.assign(Y=t.Y * t.A), priors=FLAT_PRIORS), "separation.*'A'.*flat"),
    (lambda t: build_count_model(t.assign(k=0), priors=FLAT_PRIORS), "separation"),
    (lambda t: build_factorial(t, factors=["A", "A"]), "given twice"),
    (lambda t: build_factorial(t, control={"A": 2}), "unknown control level"),
]


@pytest.mark.parametrize(("build", "message"), ERRORS)
def test_errors_name_the_cause(table, build, message):
    with pytest.raises(ValueError, match=message):
        build(table)


def test_size_limits_raise_before_allocation():
    rng = np.random.default_rng(0)
    factors = [f"F{i}" for i in range(25)]
    wide_table = pd.DataFrame(rng.integers(0, 2, (200, 26)), columns=[*factors, "Y"])
    tall_table = {"y": rng.normal(size=200_000), "id": pd.Categorical(np.arange(200_000) // 2)}
    tall_table |= {"a": np.arange(200_000) % 2000, "b": np.arange(200_000) % 1999}
    for build in (
        lambda: build_factorial(wide_table, factors=factors),
        lambda: pr.regression(f"Y ~ {' * '.join(factors)}", wide_table),
        lambda: pr.regression(f"Y ~ ({' + '.join(factors)})**25", wide_table),
        lambda: pr.regression("y ~ id", tall_table),
        lambda: pr.regression("y ~ C(a):C(b)", tall_table),
    ):
        with pytest.raises(ValueError, match=r"limit is 2,048 columns.*max_order.*\(1 \| g\)"):
            build()
    with pytest.raises(ValueError, match="limit is 250,000,000 cells"):
        pr.regression("y ~ C(a)", tall_table)
    with pytest.raises(ValueError, match="limit is 10"):
        pr.regression(f"Y ~ ({' + '.join(factors[1:12])} | F0)", wide_table)
    assert len(build_factorial(wide_table, factors=factors, max_order=1).coords["arm"]) == 25


def test_missing_drop_removes_incomplete_rows(table):
    assert_same_posterior(
        build_mixed_model, table.drop(7), replace_value(table, "x", np.inf, float), missing="drop"
    )


def test_counts_may_be_floats(table):
    assert_same_posterior(build_count_model, table, table.astype({"k": float}))


@pytest.mark.parametrize(
    "values", [[True, True], [3, -1, 3, 0, 3], [2**62, -(2**62), 7], [2.0, 0.5, 2.0], [2**62 + 1]]
)
def test_factorize_column_equals_numpy(values):
    levels, codes = factorize_column(np.array(values))
    expected_levels, expected_codes = np.unique(values, return_inverse=True)
    assert (levels, list(codes)) == (list(expected_levels), list(expected_codes))
