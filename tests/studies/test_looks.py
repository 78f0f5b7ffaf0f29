from functools import partial

import numpy as np
import polars as pl
import pytest
from helpers import MAX_Z_SCORE
from study_cases import (
    assert_identical,
    build_logistic,
    run_sequential_study,
    run_small_study,
    simulate_trial,
)

import pymc_reparam as pr


def test_trial_ends_at_the_first_rule_that_holds(sequential_study):
    study = sequential_study
    expected = np.select(
        [study["p_above"] > 0.95, study["p_above"] < 0.3], ["efficacy", "futility"], ""
    )
    assert list(study["stopped"].fillna("")) == list(expected)
    assert set(expected) == {"efficacy", "futility", ""}
    for _, trial in study.groupby(["effect", "replicate"]):
        assert list(trial["look"]) == list(trial["look_rows"]) == [60, 120, 200][: len(trial)]
        assert trial["stopped"][:-1].isna().all()
        assert len(trial) == 3 or trial["stopped"].notna().any()


def test_rules_change_no_result(sequential_study):
    unstopped = run_sequential_study(stop=None).set_index(["effect", "replicate", "look"])
    stopped = sequential_study.set_index(["effect", "replicate", "look"]).drop(columns="stopped")
    assert len(unstopped) == 36 > len(stopped)
    assert_identical(unstopped.loc[stopped.index, stopped.columns], stopped)


@pytest.mark.parametrize(
    ("looks", "labels", "convert"),
    [
        ([40, 100], [40, 100], lambda table: table.set_axis(table.index[::-1])),
        (np.array([40.0, 100.0]), [40, 100], lambda table: table.to_dict("list")),
        ([0.4, 1.0], [0.4, 1.0], pl.from_pandas),
        ([lambda table: table[:40], 1.0], [1, 2], lambda table: table),
        ({"interim": 40, "final": 100}, ["interim", "final"], lambda table: table),
    ],
)
def test_each_look_receives_the_leading_rows(looks, labels, convert):
    table, outcomes = simulate_trial(1, 100), []

    def build_trial_model(trial):
        outcomes.append(list(trial["Y"]))
        return build_logistic(trial)

    options = {"scenarios": None, "replicates": 1, "var_names": "lor", "looks": looks}
    study = run_small_study(
        simulate=lambda rng: convert(table), models={"m": build_trial_model}, **options
    )
    assert outcomes == [list(table["Y"][:40]), list(table["Y"])]
    assert list(study["look"]) == labels and list(study["look_rows"]) == [40, 100]


def test_each_model_stops_on_its_own():
    models = dict.fromkeys(["early", "late"], build_logistic)
    stop = {"done": lambda rows: (rows["model"] == "early").all()}
    study = run_small_study(models=models, looks=[30, 60], stop=stop, replicates=1)
    assert study.groupby("model")["look"].max().to_dict() == {"early": 30, "late": 60}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"looks": [30, 100]}, "100 rows, but the simulated table has 60"),
        ({"looks": [30], "stop": {"win": lambda rows: rows["q5"] > 0}}, "one bool, got 3"),
        ({"looks": [30], "stop": {"win": lambda rows: rows["p"].max()}}, "type float64"),
    ],
)
def test_invalid_look_or_rule_fails_the_trial(options, message):
    with pytest.warns(pr.SamplingWarning, match=f"1 of 1 fits failed.*{message}"):
        study = run_small_study(scenarios={"rows": [60]}, replicates=1, **options)
    assert pr.summarize_study(study)[["fits", "failures"]].to_numpy().tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"looks": 3}, "must be a list"),
        ({"looks": []}, "empty"),
        ({"looks": [200, 100]}, "increasing"),
        ({"looks": [0, 100]}, "positive row count"),
        ({"looks": [1.5]}, "positive row count"),
        ({"stop": {"efficacy": bool}}, "stop needs looks"),
        ({"looks": [30], "stop": bool}, "dict of functions"),
        ({"looks": [30], "scenarios": {"look": [1]}}, "'look' twice"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_small_study(**options)


@pytest.mark.slow
def test_five_looks_inflate_type_1_error_to_the_classical_value():
    """Armitage, McPherson and Rowe (1969) give 14.2% for five two-sided tests at 5%."""
    study = pr.run_study(
        lambda rng: pr.simulate_factorial(
            {"A": 0}, rows=1000, family="gaussian", sigma=1, random_seed=rng
        ),
        {"linear": partial(build_logistic, family="gaussian")},
        replicates=1000,
        looks=[200, 400, 600, 800, 1000],
        statistics={
            "p_positive": lambda idata: (idata.posterior["beta"].values[..., 1] > 0).mean()
        },
        stop={"efficacy": lambda rows: rows["p_positive"] > 0.975},
        var_names="mean_difference",
        cores=1,
        random_seed=1,
    )
    row = pr.summarize_study(study).iloc[0]
    print(f"type I error {row.type_1_error:.4f} ± {row.type_1_error_mcse:.4f}")
    assert abs(row.type_1_error - 0.071) < MAX_Z_SCORE * np.sqrt(0.071 * 0.929 / row.fits)
