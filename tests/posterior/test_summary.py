import numpy as np
import pytest
import xarray as xr
from helpers import stack_chains

import pymc_reparam as pr


@pytest.mark.parametrize(
    ("prob", "columns"), [(0.9, ["q5", "q95"]), (0.95, ["q2.5", "q97.5"]), (0.5, ["q25", "q75"])]
)
def test_interval_columns_are_named_after_their_percentiles(binomial_fit, prob, columns):
    table = pr.summary(binomial_fit[1], "lor", prob=prob)
    assert list(table.columns[4:6]) == columns
    draws = stack_chains(binomial_fit[1].posterior.lor)
    np.testing.assert_allclose(
        table[columns].T, np.quantile(draws, [0.5 - prob / 2, 0.5 + prob / 2], 0)
    )


@pytest.mark.parametrize("prob", [0, 95, "0.9", np.nan])
def test_invalid_probability_is_refused(binomial_fit, prob):
    with pytest.raises(ValueError, match="prob must be between 0 and 1"):
        pr.summary(binomial_fit[1], prob=prob)


def test_readable_labels():
    labels = {
        "Intercept": "Intercept",
        "rx[T.1_indomethacin]": "rx: 1_indomethacin",
        "C(race)[T.2]:lwt": "race: 2 × lwt",
        "time[T.10:30]:g[a]": "time: 10:30 × g: a",
        "age[T.(50, 60]]:x": "age: (50, 60] × x",
        "I(x ** 2)": "I(x ** 2)",
        "bs(x, df=4)[1]": "bs(x, df=4)[1]",
        "sigma": "beta[sigma]",
    }
    values = np.random.default_rng(1).normal(size=(2, 20, len(labels)))
    variables = {
        "beta": (("chain", "draw", "term"), values),
        "sigma": (("chain", "draw"), values[..., 0]),
    }
    draws = xr.Dataset(variables, {"term": list(labels)})
    assert list(pr.summary(draws, readable=True).index) == [*labels.values(), "sigma"]
    assert pr.summary(draws).index[1] == "beta[rx[T.1_indomethacin]]"
