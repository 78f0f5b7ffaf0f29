from functools import partial
from time import process_time

import numpy as np
import pandas as pd
import pytest
from helpers import MAX_Z_SCORE
from scipy.stats import norm
from study_cases import QUICK, assert_identical, build_logistic, simulate_trial

import pymc_reparam as pr
from pymc_reparam.studies import columns, sample_size


def is_positive(rows):
    return rows["q5"] > 0


@pytest.fixture
def search_curve(monkeypatch):
    """Search a known power curve, with Bernoulli draws in place of the fits."""

    def run_search(compute_power, seed=0, **options):
        def draw_replicates(study, replicates, cores, rng, *_):
            sizes = np.repeat([scenario["rows"] for scenario in study.scenarios], replicates)
            succeeded = rng.random(len(sizes)) < compute_power(sizes)
            keys = {"replicate": np.arange(len(sizes)) % replicates, "model": "m", "variable": "b"}
            summary = dict.fromkeys(columns.SUMMARY, succeeded - 0.5)
            return pd.DataFrame(keys | {"rows": sizes} | summary | {"error": None})

        monkeypatch.setattr(sample_size, "run_replicates", draw_replicates)
        options |= {"success": is_positive, "random_seed": seed, "progressbar": False}
        return pr.find_sample_size(simulate_trial, build_logistic, **options)

    return run_search


def compute_z_test_power(sizes):
    return norm.cdf(0.3 * np.sqrt(sizes / 4) - norm.ppf(0.975))


def compute_assurance(sizes):
    """Average power over an effect that is Normal(0.3, 0.15), which levels off below 1."""
    return norm.cdf((0.3 * np.sqrt(sizes / 4) - 1.96) / np.sqrt(1 + 0.15**2 * sizes / 4))


@pytest.mark.parametrize("count", [2, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("compute_power", [compute_z_test_power, compute_assurance])
def test_interval_is_calibrated(search_curve, compute_power, count):
    expected = np.argmax(compute_power(np.arange(2000)) >= 0.8)
    results = [search_curve(compute_power, seed) for seed in range(count)]
    z = [np.log(r.size / expected) / (np.ptp(np.log(r.interval)) / 3.92) for r in results]
    print(f"{expected=}, z-scores: mean {np.mean(z):.2f}, sd {np.std(z):.2f}")
    assert abs(np.mean(z)) < MAX_Z_SCORE / np.sqrt(count)
    assert np.std(z) < 1 + MAX_Z_SCORE / np.sqrt(2 * count)
    study = results[0].study
    assert len(study) == 1500 and not study.duplicated(["rows", "replicate"]).any()
    assert np.median(np.abs(compute_power(study["rows"]) - 0.8)) < 0.12


def test_sizes_follow_the_step(search_curve):
    result = search_curve(compute_z_test_power, search={"rows": range(100, 1001, 100)})
    assert result.size == 400 and (result.study["rows"] % 100 == 0).all()


@pytest.mark.parametrize(
    ("compute_power", "bounds", "message"),
    [
        (compute_z_test_power, (50, 250), "at rows=250.*Raise the highest"),
        (compute_z_test_power, (500, 5000), "at rows=500.*Lower the lowest"),
        (lambda sizes: 0.0, (50, 2000), "0 of .*all of 'b'"),
        (lambda sizes: 0.7, (50, 2000), "Raise the highest"),
        (lambda sizes: 1.0, (50, 2000), "Lower the lowest"),
    ],
)
def test_range_without_the_answer_is_refused(search_curve, compute_power, bounds, message):
    with pytest.raises(ValueError, match=f"does not contain.*{message}"):
        search_curve(compute_power, search={"rows": bounds})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": {"rows": (200, 50)}}, "increasing range"),
        ({"search": {"rows": (50, 200), "sites": (2, 9)}}, "one keyword"),
        ({"search": {"rows": (0.5, 200)}}, "at least 1"),
        ({"search": {"size": (50, 200)}}, "every fit failed.*'size'"),
        ({"power": 80}, "between 0 and 1"),
        ({"scenarios": {"effect": [0, 1]}}, "once for each scenario"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pr.find_sample_size(simulate_trial, build_logistic, success=is_positive, **QUICK | options)


def test_search_with_looks_resumes_from_a_checkpoint(tmp_path):
    search = partial(pr.find_sample_size, simulate_trial, build_logistic, success=is_positive)
    options = QUICK | {"search": {"rows": (60, 600)}, "scenarios": {"effect": 0.8}}
    options |= {"looks": [0.5, 1.0], "stop": {"efficacy": is_positive}, "var_names": "lor"}
    options |= {"replicates": 20, "checkpoint": tmp_path}
    first, second = search(**options), search(**options | {"random_seed": None})
    assert first.interval[0] < first.size == second.size < first.interval[1]
    assert_identical(first.study, second.study)
    assert pr.summarize_study(first.study)["fits"].sum() == 20


@pytest.mark.slow
def test_size_of_a_two_sample_t_test():
    """R's power.t.test(delta = 0.3, power = 0.8) gives 175.4 in each arm."""
    start = process_time()
    result = pr.find_sample_size(
        lambda rng, rows: pr.simulate_factorial(
            {"A": 0.3}, rows=rows, family="gaussian", sigma=1, random_seed=rng
        ),
        partial(pr.factorial, outcome="Y", factors=["A"], family="gaussian"),
        statistics={"p_positive": lambda idata: (idata.posterior["mean_difference"] > 0).mean()},
        success=lambda rows: rows["p_positive"] > 0.975,
        var_names="mean_difference",
        cores=1,
        random_seed=1,
    )
    print(f"{result} in {process_time() - start:.0f} CPU seconds")
    assert abs(result.size - 351) < MAX_Z_SCORE * np.ptp(result.interval) / 3.92
    assert np.ptp(result.interval) < 70
