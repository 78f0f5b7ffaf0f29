import io

import numpy as np
import pandas as pd
import pytest
from study_cases import run_small_study

import pymc_reparam as pr


def test_performance_by_hand():
    table = pd.DataFrame({"replicate": range(4), "model": "m", "variable": "b", "effect": 1.0})
    mean = np.array([0.0, 1, 2, 5])
    summary = dict.fromkeys(["mean", "median", "sd", "mad"], mean) | {"q5": mean - 1.5}
    remaining = dict.fromkeys(["r_hat", "ess_bulk", "ess_tail", "warnings", "error"])
    table = table.assign(**summary, q95=mean + 1.5, **remaining)
    row = pr.summarize_study(table, truth={"b": "effect"}).iloc[0]
    assert (row.bias, row.coverage, row.mean_sd, row.power) == (1, 0.75, 2, 0.5)
    assert (row.bias_mcse, row.coverage_mcse) == pytest.approx(((14 / 12) ** 0.5, 0.25))
    row = pr.summarize_study(table, success=lambda rows: rows["mean"] > 3).iloc[0]
    assert row.power == 0.25 and np.isnan(row.coverage)


def test_stopping_by_hand(sequential_study):
    performance = pr.summarize_study(sequential_study, truth={"risk": "effect"})
    for row in performance.to_dict("records"):
        last = sequential_study[sequential_study["effect"] == row["effect"]]
        last = last.drop_duplicates("replicate", keep="last")
        assert row["fits"] == len(last) == 6
        assert row["power"] == row["stop_efficacy"] == (last["stopped"] == "efficacy").mean()
        assert row["expected_size"] == pytest.approx(last["look"].mean())
        assert row["expected_size_mcse"] == pytest.approx(last["look"].std() / 6**0.5)
        assert row["mean_sd"] == pytest.approx(last["sd"].mean())
        for rule in ("efficacy", "futility"):
            for look in (60, 120, 200):
                stops = (last["stopped"] == rule) & (last["look"] == look)
                assert row[f"stop_{rule}_at_{look}"] == stops.mean()
                assert row[f"stop_{rule}_at_{look}_mcse"] == pytest.approx(stops.sem())
    np.testing.assert_array_equal(performance["type_1_error"], [performance["power"][0], np.nan])


def test_summary_survives_a_csv_file(sequential_study):
    restored = pd.read_csv(io.StringIO(sequential_study.to_csv(index=False)))
    expected = pr.summarize_study(sequential_study)
    pd.testing.assert_frame_equal(pr.summarize_study(restored), expected, check_like=True)


def test_row_order_does_not_matter_and_duplicates_are_refused(sequential_study):
    actual = pr.summarize_study(sequential_study[::-1])[::-1].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, pr.summarize_study(sequential_study))
    with pytest.raises(ValueError, match="same replicate twice"):
        pr.summarize_study(pd.concat([sequential_study] * 2))


def test_rule_that_never_holds_has_probability_zero():
    study = run_small_study(looks=[1.0], stop={"efficacy": lambda rows: False}, replicates=1)
    assert (pr.summarize_study(study)[["power", "stop_efficacy"]] == 0).all(axis=None)


def test_default_success_of_a_ratio_is_relative_to_one():
    options = {"contrasts": {"ratio": {"scale": "odds_ratio"}}, "var_names": "lor"}
    study = run_small_study(effect=0, scenarios={"rows": [200]}, **options)
    power = pr.summarize_study(study).set_index("variable")["power"]
    assert power["ratio"] == power["lor[A]"] < 1
