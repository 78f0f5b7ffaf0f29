from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import MAX_Z_SCORE
from study_cases import QUICK

import pymc_reparam as pr

HAZARD, DROPOUT, ACCRUAL, FOLLOW_UP = 0.05, 0.02, 24, 12


def simulate_trial(rng, rows=300, effect=0.0):
    follow_up = {"accrual": ACCRUAL, "follow_up": FOLLOW_UP, "dropout": DROPOUT}
    coefficients = {"Intercept": np.log(HAZARD), "A": effect}
    return pr.simulate_factorial(
        coefficients, rows=rows, family="cox", random_seed=rng, **follow_up
    )


def test_event_probability_matches_lachin_and_foulkes():
    table, rate = simulate_trial(1, 40_000), HAZARD + DROPOUT
    survival = (np.exp(-rate * FOLLOW_UP) - np.exp(-rate * (ACCRUAL + FOLLOW_UP))) / (
        rate * ACCRUAL
    )
    expected = HAZARD / rate * (1 - survival)
    assert abs(table["status"].mean() - expected) < MAX_Z_SCORE * table["status"].sem()
    assert table["enrolled"].is_monotonic_increasing
    assert (table["enrolled"] + table["Y"]).max() == pytest.approx(ACCRUAL + FOLLOW_UP)


@pytest.mark.parametrize(
    ("options", "times", "statuses"),
    [
        ({"time": 4}, [4, 1, 1], [0, 0, 1]),
        ({"events": 1}, [3, 1, 1], [0, 0, 1]),
        ({"events": 2}, [5, 1, 1, 1], [1, 0, 1, 0]),
        ({"events": 2, "time": 1.5}, [1.5, 0.5], [0, 0]),
        ({"events": 9}, [5, 1, 1, 3], [1, 0, 1, 1]),
    ],
)
def test_censor_trial_by_hand(options, times, statuses):
    table = pd.DataFrame({"enrolled": [0, 1, 2, 4], "Y": [5, 1, 1, 3], "status": [1, 0, 1, 1]})
    result = pr.censor_trial(table, **options)
    assert (list(result["Y"]), list(result["status"])) == (times, statuses)


def test_censor_trial_refuses_invalid_arguments():
    with pytest.raises(ValueError, match="time= or events="):
        pr.censor_trial(simulate_trial(1))
    with pytest.raises(ValueError, match="no column 'enrolled', 'status'"):
        pr.censor_trial(pr.simulate_factorial({"A": 0}, rows=9), time=1)


def test_event_driven_looks_give_schoenfelds_standard_error():
    study = pr.run_study(
        simulate_trial,
        {"cox": partial(pr.factorial, outcome="Y", factors=["A"], family="cox", status="status")},
        replicates=2,
        looks={count: partial(pr.censor_trial, events=count) for count in (60, 120)},
        var_names="log_hazard_ratio",
        **QUICK,
    )
    assert study["look_rows"][0] < study["look_rows"][1] and (study["truth"] == 0).all()
    # An sd from 800 draws has a relative error of about 1 / sqrt(2 * ESS).
    tolerance = MAX_Z_SCORE / np.sqrt(2 * study["ess_bulk"].min())
    np.testing.assert_allclose(study["sd"], 2 / np.sqrt(study["look"]), rtol=tolerance)
