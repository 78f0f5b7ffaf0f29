"""Text labels give the levels of a clean table, or an error that names the cause."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formula_helpers import apply_design, create_mixed_table, fit_design

import pymc_reparam as pr

TABLE = create_mixed_table()
DAYS = pd.Series(pd.date_range("2024-01-01", periods=80))
BUILDERS = {
    "fixed": lambda table: pr.regression("y ~ w", table, coordinates="raw"),
    "coded": lambda table: pr.regression("y ~ C(w)", table, coordinates="raw"),
    "grouping": lambda table: pr.regression("y ~ (1 | w)", table, coordinates="raw"),
    "slope": lambda table: pr.regression("y ~ (w | g)", table, coordinates="raw"),
    "factor": lambda table: build_factorial(table, control=np.asarray(table["w"])[0]),
}


def build_factorial(table, **options):
    return pr.factorial(table, outcome="p", factors=["w"], coordinates="raw", **options)


def assign_labels(labels):
    return TABLE.assign(w=np.resize(np.array(labels, object), len(TABLE)))


@pytest.mark.parametrize("role", BUILDERS)
def test_missing_markers_are_refused_unless_the_dtype_is_categorical(role):
    for marker in ["NA", "N/A", ".", "NULL", "nan", "-", " n/a ", "#N/A", "<NA>", "?"]:
        with pytest.raises(ValueError, match="'w' contains.*marks a missing value.*categorical"):
            BUILDERS[role](assign_labels(["a", "b", marker]))
    model = BUILDERS[role](assign_labels(["FR", "NA"]).astype({"w": "category"}))
    assert "'NA'" in pr.describe(model) or "NA" in str(model.coords)


@pytest.mark.parametrize("role", BUILDERS)
def test_near_duplicates_are_refused(role):
    for label in ["north", "North.", " North", "North\xa0", "\ufeffNorth"]:
        with pytest.raises(ValueError, match="in column 'w'.*differ only in"):
            BUILDERS[role](assign_labels(["North", "South", label]))


@pytest.mark.parametrize("role", BUILDERS)
@pytest.mark.parametrize("dtype", [object, "category"])
def test_unicode_forms_are_one_level(role, dtype):
    decomposed = unicodedata.normalize("NFD", "traité")
    actual = BUILDERS[role](assign_labels([decomposed, "A", "traité", "Ａ"]).astype({"w": dtype}))
    assert actual.coords == BUILDERS[role](assign_labels(["traité", "A"])).coords


def test_any_unicode_form_finds_its_level():
    decomposed = unicodedata.normalize("NFD", "traité")
    formula = f"y ~ C(w, Treatment('{decomposed}'))"
    design, _ = fit_design(formula, assign_labels(["traité", "A"]))
    actual = apply_design(design, {"w": [decomposed, "Ａ"]}).iloc[:, 1]
    np.testing.assert_allclose(actual, [0, 1], atol=1e-12)


@pytest.mark.parametrize(
    "labels",
    [
        ["K", "1", "2", "3"],
        ["K", *map(str, range(1, 13))],
        ["0", "1", "2", "3+"],
        ["0.5", "1.5", "placebo"],
        ["+", "-"],
        ["None", "Mild"],
        ["10²", "102", "high"],
    ],
)
def test_valid_labels_are_levels(labels):
    design, _ = fit_design("y ~ w", assign_labels(labels))
    assert design.encoding.categories["w"] == sorted(labels)


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3"],
        ["1", "2", "3", "unknown"],
        ["1", "2", "3", "NA"],
        [*"123" * 26, "1", "l"],
        [*map(str, range(20, 80)), *["n/d"] * 20],
        [*map(str, np.arange(20) / 7), *["<LOD"] * 5, *map(str, range(55))],
    ],
)
def test_measurements_with_non_numeric_text_are_refused(values):
    with pytest.raises(ValueError, match="'w' holds numbers as text"):
        fit_design("y ~ w", assign_labels(values))


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d%b%Y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%SZ"],
)
def test_dates_as_text_are_refused_as_a_predictor(date_format):
    with pytest.raises(ValueError, match=r"'w' holds dates or times as text.*C\(w\)"):
        fit_design("y ~ w", TABLE.assign(w=DAYS.dt.strftime(date_format)))


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.assign(w=table.w.dt.date),
        lambda table: table.assign(w=table.w.dt.to_period("D")),
        lambda table: table.assign(w=table.w.dt.strftime("%Y-%m-%d")),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: pl.from_pandas(table).cast({"w": pl.Date}),
    ],
)
def test_dates_are_labels_in_factors_and_groupings(convert):
    table = convert(TABLE.assign(w=DAYS[TABLE.k].to_numpy()))
    assert BUILDERS["grouping"](table).coords["w"] == ("2024-01-02", "2024-01-03", "2024-01-04")
    assert fit_design("y ~ C(w)", table)[0].names[1:] == [f"C(w)[T.2024-01-0{i}]" for i in (3, 4)]
    with pytest.raises(ValueError, match="'w' holds dates or times"):
        fit_design("y ~ w", table)


@pytest.mark.parametrize("cause", ["absent", "dropped", "enum", "named"])
def test_an_empty_control_level_is_refused(cause):
    levels = ["placebo", "low", "high"]
    table = TABLE.assign(w=pd.Categorical.from_codes(TABLE.k - 1, levels, ordered=True))
    treated, options = table[table.w != "placebo"], {}
    if cause == "dropped":
        treated, options = table.assign(p=(table.p * 1).where(table.k > 1)), {"missing": "drop"}
    elif cause == "enum":
        treated = pl.from_pandas(treated).cast({"w": pl.String}).cast({"w": pl.Enum(levels)})
    elif cause == "named":
        options = {"control": "placebo"}
    with pytest.raises(ValueError, match="control level 'placebo' of factor 'w' has no rows"):
        build_factorial(treated, **options)
    model = build_factorial(treated, **options | {"control": "low"})
    assert model.encoder.factors.levels == {"w": ["low", "high"]}


@pytest.mark.parametrize("index", ["g", ["g", "x"], ["f", "y", "g"]])
def test_index_levels_are_columns(index):
    actual, expected = (
        pr.regression("y ~ log(x) + f + (1 | g)", table, coordinates="raw").parts.spec.rows
        for table in (TABLE.set_index(index), TABLE)
    )
    np.testing.assert_equal(actual.list_arrays(), expected.list_arrays())
