"""The control levels and the arms of an experiment."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formula_helpers import FLAT_PRIORS, assert_same_posterior, build_factorial
from helpers import MAX_Z_SCORE, compute_moments, sample_posterior

import pymc_reparam as pr


@pytest.mark.parametrize("values", [(-1, 1), (-0.5, 0.5), (1, 2), (False, True), ("no", "Yes")])
def test_the_lower_value_is_control(table, values):
    assert_same_posterior(build_factorial, table, table.assign(A=np.array(values)[table.A]))


def test_named_levels_need_a_control(table):
    named = table.assign(A=np.array(["placebo", "drug"])[table.A])
    for ambiguous in (named, named.astype({"A": "category"})):
        with pytest.raises(ValueError, match="control="):
            build_factorial(ambiguous)
    assert_same_posterior(build_factorial, table, named, control={"A": "placebo"})
    assert_same_posterior(build_factorial, table, named, control="placebo")
    ordered = named.assign(A=pd.Categorical(named.A, ["placebo", "drug"], ordered=True))
    assert_same_posterior(build_factorial, table, ordered)
    assert_same_posterior(
        build_factorial, table, pl.from_pandas(named).cast({"A": pl.Enum(["placebo", "drug"])})
    )


def test_arms_of_a_factor_with_three_levels(table):
    model = build_factorial(
        table, outcome="y", factors=["f", "A"], family="gaussian", control="lo", priors=FLAT_PRIORS
    )
    actual = compute_moments(sample_posterior(model), ["mean_difference"])
    cells = table.groupby(["f", "A"]).y.mean()
    arms = {
        "f=hi": ("hi", 0),
        "f=mid": ("mid", 0),
        "A": ("lo", 1),
        "f=hi+A": ("hi", 1),
        "f=mid+A": ("mid", 1),
    }
    assert list(actual.index) == [f"mean_difference[{arm}]" for arm in arms]
    expected = [cells[cell] - cells["lo", 0] for cell in arms.values()]
    assert (abs(actual["mean"] - expected) < MAX_Z_SCORE * actual.mcse_mean).all()


def test_an_empty_cell_is_named(table):
    with pytest.warns(pr.ModelWarning) as caught:
        model = build_factorial(table[table.A * table.B == 0])
    notes = " ".join(str(warning.message) for warning in caught)
    assert "no rows are in the arms 'A+B'" in notes
    assert "contrasts of the arms 'A+B' rest on the prior" in notes
    sd = pr.summary(sample_posterior(model)).sd
    assert sd["lor[A+B]"] > 5 * sd["lor[A]"]
