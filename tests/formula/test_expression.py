"""Code in a formula gives each new row a value that does not depend on the other new rows."""

import numpy as np
import pandas as pd
import pytest
from formula_helpers import apply_design, create_mixed_table, fit_design

import pymc_reparam as pr

TABLE = create_mixed_table()
X, Z = TABLE.x, TABLE.z


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("I(x > x.median())", X.gt(X.median())),
        ("I(x > np.quantile(x, 0.9))", X.gt(X.quantile(0.9))),
        ("I((x - x.mean()) / x.std())", (X - X.mean()) / X.std()),
        ("I(x / max(x))", X / X.max()),
        ("I(x / len(x))", X / 80),
        ("I(x - x[f == 'lo'].mean())", X - X[TABLE.f == "lo"].mean()),
        ("x.clip(upper=x.quantile(0.8))", X.clip(upper=X.quantile(0.8))),
        ("np.digitize(x, np.quantile(x, [0.3, 0.6]))", np.digitize(X, X.quantile([0.3, 0.6]))),
        ("f.map(x.groupby(f).mean())", X.groupby(TABLE.f).transform("mean")),
        ("I(center(x) * center(x))", (X - X.mean()) ** 2),
        ("scale(x, center=x.median(), scale=False)", X - X.median()),
        ("x.apply(lambda v: min(v, 2))", X.clip(upper=2)),
        ("f.str.startswith('l')", TABLE.f == "lo"),
        ("f.isin(['lo', 'hi'])", TABLE.f != "mid"),
        ("I(o.cat.codes)", TABLE.o.cat.codes),
        ("I(o >= 'a')", TABLE.o != "c"),
        ("I(p & ~q)", TABLE.p & ~TABLE.q),
        ("I(p + q)", TABLE.p * 1 + TABLE.q),
        ("np.select([x > 3, x > 2], [z, -z], 0)", np.select([X > 3, X > 2], [Z, -Z], 0)),
    ],
)
def test_single_rows_get_their_training_values(code, expected):
    design, matrix = fit_design(f"y ~ {code}", TABLE)
    expected = np.asarray(expected, float)
    np.testing.assert_allclose(matrix.iloc[:, 1], expected, atol=1e-12)
    # A dict has neither the dtypes nor the categories of the training table.
    for row in (0, 1, 2, X.argmax()):
        actual = apply_design(design, TABLE.iloc[[row]].to_dict("list"))
        assert actual.iloc[0, 1] == pytest.approx(expected[row], abs=1e-12)


@pytest.mark.parametrize(
    "code",
    [
        "x.rank()",
        "I(x.rank() > 79)",
        "np.cumsum(x)",
        "x.shift(fill_value=0)",
        "np.maximum.accumulate(x)",
        "I(x - x.groupby(f).transform('mean'))",
        "k.isin(g * (x > 3.9))",
        "I(x + np.arange(80))",
        "I(x.values[::-1])",
        "x.apply('cumsum')",
    ],
)
def test_code_that_reads_other_rows_is_refused_for_new_rows(code):
    design, _ = fit_design(f"y ~ {code}", TABLE)
    with pytest.raises(ValueError, match="from the whole table"):
        apply_design(design, TABLE)


def test_aggregates_count_weighted_rows_as_copies():
    counts = TABLE.k.to_numpy(float)
    _, matrix = fit_design("y ~ I(x - x.median())", TABLE, counts)
    np.testing.assert_allclose(matrix.iloc[:, 1], X - X.repeat(TABLE.k).median(), atol=1e-12)


@pytest.mark.parametrize("name", ["C", "I", "log", "np", "scale", "max", "µg", "Sepal.Length"])
def test_a_column_may_have_the_name_of_a_function(name):
    formula = "y ~ {0} + C(f) + I(np.sqrt({0}) + log({0})) + scale(z)"
    _, actual = fit_design(formula.format(name), TABLE.rename(columns={"x": name}))
    np.testing.assert_allclose(actual, fit_design(formula.format("x"), TABLE)[1])


def test_similar_quoted_names_have_separate_states():
    table = pd.DataFrame({"a b": X, "a-b": Z, "a_b": X * Z})
    _, matrix = fit_design("y ~ center(`a b`) + center(`a-b`) + center(a_b)", table)
    np.testing.assert_allclose(matrix.iloc[:, 1:], table - table.mean(), atol=1e-12)


def test_an_ordered_comparison_may_name_a_category_without_rows():
    table = TABLE[TABLE.o != "a"]
    _, matrix = fit_design("y ~ I(o > 'a')", table)
    np.testing.assert_allclose(matrix.iloc[:, 1], table.o == "b", atol=1e-12)


def test_a_misspelt_level_of_an_operand_is_refused():
    design, _ = fit_design("y ~ I(f == 'lo')", TABLE)
    actual = apply_design(design, {"f": ["ｌｏ", "other"]}).iloc[:, 1]
    np.testing.assert_allclose(actual, [1, 0], atol=1e-12)
    with pytest.raises(ValueError, match="'lo' and 'Lo' differ only in case"):
        apply_design(design, {"f": ["Lo"]})


@pytest.mark.parametrize("outcome", ["scale(y)", "I((y - y.mean()) / y.std())"])
def test_set_data_keeps_the_state_of_the_outcome(outcome):
    model = pr.regression(f"{outcome} ~ x", TABLE, coordinates="raw")
    pr.set_data(model, TABLE[:10].assign(y=TABLE.y + 5))
    expected = (TABLE.y[:10] + 5 - TABLE.y.mean()) / TABLE.y.std()
    np.testing.assert_allclose(model["y_original"].get_value(), expected)


def test_set_data_refuses_an_outcome_that_reads_other_rows():
    model = pr.regression("y.rank() ~ x", TABLE, coordinates="raw")
    with pytest.raises(ValueError, match="from the whole table"):
        pr.set_data(model, TABLE[:10])


def test_a_computed_outcome_may_be_categorical():
    actual, expected = (
        pr.regression(f"{outcome} ~ x", TABLE, family="categorical", coordinates="raw")
        for outcome in ("C(k)", "k")
    )
    assert actual.coords["category"] == expected.coords["category"] == (2, 3)
    np.testing.assert_equal(actual.parts.spec.rows.outcome, expected.parts.spec.rows.outcome)
