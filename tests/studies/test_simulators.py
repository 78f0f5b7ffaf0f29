from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import MAX_Z_SCORE, sample_posterior
from scipy import stats
from scipy.special import expit, softmax

import pymc_reparam as pr
from pymc_reparam.families.registry import FAMILIES

BETA = {"Intercept": -0.3, "A": 0.5, "B": 0.9, "B:A": -0.4}
ETA = np.array([-0.3, 0.6, 0.2, 0.7])
P, MU = expit(ETA), np.exp(ETA)


def assert_mean(values, expected):
    assert abs(np.mean(values) - expected) < MAX_Z_SCORE * np.std(values) / np.sqrt(len(values))


@pytest.mark.parametrize(
    ("family", "parameters", "means", "variances"),
    [
        ("bernoulli", {}, P, P * (1 - P)),
        ("binomial", {"trials": 7}, 7 * P, 7 * P * (1 - P)),
        ("poisson", {}, MU, MU),
        ("negative_binomial", {"alpha": 2}, MU, MU + MU**2 / 2),
        ("gaussian", {"sigma": 2}, ETA, [4] * 4),
        ("student_t", {"sigma": 2, "nu": 10}, ETA, [5] * 4),
        ("bernoulli", {"link": "probit"}, *stats.bernoulli(stats.norm.cdf(ETA)).stats()),
        ("gamma", {"shape": 3}, MU, MU**2 / 3),
        ("beta", {"precision": 5}, P, P * (1 - P) / 6),
        (
            "beta_binomial",
            {"precision": 5, "trials": 7},
            *stats.betabinom(7, 5 * P, 5 - 5 * P).stats(),
        ),
        ("zero_inflated_poisson", {"zero_probability": 0.3}, 0.7 * MU, 0.7 * MU * (1 + 0.3 * MU)),
        ("hurdle_gamma", {"zero_probability": 0.5, "shape": 1}, MU / 2, 0.75 * MU**2),
        ("exponential", {}, MU, MU**2),
        ("weibull", {"shape": 2}, *stats.weibull_min(2, scale=MU).stats()),
        ("lognormal", {"sigma": 0.3}, *stats.lognorm(0.3, scale=MU).stats()),
        ("cox", {"shape": 2}, *stats.weibull_min(2, scale=MU**-0.5).stats()),
    ],
)
def test_moments_in_each_arm(family, parameters, means, variances):
    table = pr.simulate_factorial(BETA, rows=40_000, family=family, random_seed=1, **parameters)
    for (_, y), mean, variance in zip(table.groupby(["A", "B"])["Y"], means, variances):
        assert len(y) == 10_000
        assert_mean(y, mean)
        assert_mean((y - mean) ** 2, variance)


def test_a_generator_is_advanced():
    rng = np.random.default_rng(1)
    first, second, again = (
        pr.simulate_factorial(BETA, rows=99, random_seed=s) for s in (rng, rng, 1)
    )
    assert first.equals(again) and not first.equals(second)
    assert first.attrs["truth"]["beta[A:B]"] == -0.4


def test_icc_sizes_and_balance():
    options = {"mean_size": [10, 60], "size_probabilities": [0.8, 0.2], "family": "gaussian"}
    table = pr.simulate_cluster_trial(
        {"A": 0, "B": 0}, clusters=4002, icc=0.2, sigma=2, random_seed=1, **options
    )
    clusters = table.groupby("cluster")
    assert_mean(clusters.size(), 20)
    assert_mean(clusters["Y"].first() * clusters["Y"].last(), 1)
    assert sorted(table.groupby(["A", "B"])["cluster"].nunique()) == [1000, 1000, 1001, 1001]
    binary = pr.simulate_cluster_trial({"A": 0}, clusters=2, icc=0.5, sizes=[3, 4])
    assert len(binary) == 7
    assert binary.attrs["truth"]["sd_cluster"] == pytest.approx(np.pi / np.sqrt(3))


@pytest.mark.parametrize(
    ("coefficients", "options", "message"),
    [
        ({"intercept": 1, "A": 1}, {}, "written 'Intercept'"),
        ({"A:B": 1, "B:A": 1}, {}, "twice"),
        ({"A*B": 1}, {}, "not a valid term"),
        ({"A": np.nan}, {}, "finite"),
        ({}, {}, "0 factors"),
        ({"A": 1}, {"family": "gaussian"}, "needs 'sigma'"),
        ({"A": 1}, {"sigma": 1}, "bernoulli"),
        ({"A": 1}, {"icc": 1}, "icc"),
        ({"A": 1}, {"sizes": [1, 2]}, "2 values for 4"),
        ({"A": 1}, {"mean_size": [5, 9], "size_probabilities": [0.5, 0.6]}, "sum of 1"),
        ({"A": [1, 2]}, {}, "a finite number"),
        ({"A": [1, 2], "B": [1]}, {"family": "categorical"}, "each category"),
        ({"A": 1}, {"family": "ordinal"}, r"cutpoints=\[-1, 0, 1\]"),
        ({"A": 1}, {"family": "ordinal", "cutpoints": [1, 0]}, "increasing"),
        ({"A": 1}, {"family": "hurdle_poisson", "zero_probability": 30}, "between 0 and 1"),
        ({"Intercept": -0.5, "A": 1}, {"link": "log"}, "linear predictor between"),
        ({"A": 1}, {"accrual": 12}, "bernoulli"),
        ({"A": 1}, {"family": "cox", "followup": 12}, "Did you mean 'follow_up'"),
        ({"A": 1}, {"family": "cox", "dropout": -1}, "at least 0"),
    ],
)
def test_invalid_arguments_are_refused(coefficients, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pr.simulate_cluster_trial(coefficients, clusters=4, **options)


def test_category_probabilities():
    simulate = partial(pr.simulate_factorial, rows=20_000, random_seed=1)
    ordinal = simulate({"Intercept": 0.5, "A": 1}, family="ordinal", cutpoints=[0, 2])
    categorical = simulate({"Intercept": [0.5, 0], "A": [1, -1]}, family="categorical")
    expected = np.diff([0, *expit([-1.5, 0.5]), 1]), softmax([0, 1.5, -1])
    for table, probabilities in zip((ordinal, categorical), expected):
        for category, probability in enumerate(probabilities):
            assert_mean(table["Y"][table["A"] == 1] == category, probability)


@pytest.mark.parametrize("name", FAMILIES)
def test_fit_recovers_the_truth_under_its_labels(name):
    values = {
        "sigma": 0.5,
        "nu": 6,
        "alpha": 3,
        "shape": 2,
        "precision": 8,
        "zero_probability": 0.3,
    }
    parameters = {key: values[key] for key in FAMILIES[name].parameters}
    coefficients, roles = {"Intercept": 1.2, "A": -0.5}, {}
    if FAMILIES[name].has_trials:
        parameters["trials"], roles["trials"] = 6, "trials"
    if name == "ordinal":
        parameters["cutpoints"] = [-1, 0.3, 1.5]
    if name == "categorical":
        coefficients = {"Intercept": [0.6, 0], "A": [-0.5, 0.7]}
    if name in ("cox", "weibull", "exponential", "lognormal"):
        parameters |= {"accrual": 2, "follow_up": 1, "dropout": 0.1}
        roles["status"] = "status"
    options = {"family": name, "random_seed": 1} | parameters
    table = pr.simulate_factorial(coefficients, rows=1000, **options)
    model = pr.factorial(table, outcome="Y", factors=["A"], family=name, **roles)
    truth = pd.Series(table.attrs["truth"])
    summary = pr.summary(sample_posterior(model, draws=250)).loc[truth.index]
    assert ((summary["mean"] - truth).abs() < MAX_Z_SCORE * summary["sd"]).all()
    wedge = pr.simulate_stepped_wedge(coefficients, clusters=2, periods=3, **options)
    assert 0 < wedge.attrs["truth"]["sd_cluster"] < 0.3


def test_icc_of_a_continuous_outcome_is_on_the_scale_of_the_link():
    options = {"family": "weibull", "shape": 2, "random_seed": 1}
    table = pr.simulate_cluster_trial({"A": 0}, clusters=5000, sizes=2, icc=0.3, **options)
    pairs = stats.zscore(np.log(table["Y"].to_numpy())).reshape(-1, 2)
    assert_mean(pairs.prod(axis=1), 0.3)


def test_stepped_wedge_schedule_trend_and_correlations():
    options = {"family": "gaussian", "sigma": 1, "icc": 0.5, "cac": 0.6, "random_seed": 1}
    trend = np.array([0.2, 0.5, -0.3, 1.0])
    table = pr.simulate_stepped_wedge(
        {"Intercept": 2, "A": 0.7}, clusters=3000, periods=4, sizes=2, trend=trend, **options
    )
    treated = table["A"].to_numpy().reshape(4, 3000, 2)
    assert treated.mean(axis=(1, 2)) == pytest.approx([0, 1 / 3, 2 / 3, 1])
    assert (np.diff(treated, axis=0) >= 0).all()
    residuals = (table["Y"] - 2 - 0.7 * table["A"] - trend[table["period"]]).to_numpy()
    residuals = residuals.reshape(treated.shape)
    for period in residuals:
        assert_mean(period[:, 0], 0)
        assert_mean(period[:, 0] * period[:, 1], 1)
    assert_mean(residuals[0, :, 0] * residuals[3, :, 0], 0.6)
    assert table.attrs["truth"]["beta[Intercept]"] == 2.2


def test_stepped_wedge_truth_has_the_labels_of_its_model():
    options = {"family": "gaussian", "sigma": 1, "icc": 0.2, "cac": 0.6, "random_seed": 1}
    table = pr.simulate_stepped_wedge({"A": 0.5}, clusters=12, periods=4, trend=0.3, **options)
    model = pr.regression("Y ~ A + C(period) + (1 | cluster/period)", table)
    summary = pr.summary(sample_posterior(model))
    truth = pd.Series(table.attrs["truth"])[summary.index]
    assert ((summary["mean"] - truth).abs() < MAX_Z_SCORE * summary["sd"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"periods": 2}, "periods"),
        ({"clusters": 2}, "clusters.*at least 3"),
        ({"cac": 2}, "cac"),
        ({"trend": [0, 1]}, "4 of them"),
        ({"coefficients": {"A": 1, "period": 0.1}}, "trend="),
    ],
)
def test_invalid_stepped_wedge_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pr.simulate_stepped_wedge(
            **{"coefficients": {"A": 1}, "clusters": 6, "periods": 4} | options
        )


@pytest.mark.slow
def test_stepped_wedge_posterior_sd_matches_hussey_and_hughes():
    clusters, periods, size, icc = 24, 5, 20, 0.05
    simulate = partial(pr.simulate_stepped_wedge, {"A": 0.3}, clusters=clusters, periods=periods)
    simulate = partial(simulate, sizes=size, icc=icc, trend=0.1, family="gaussian", sigma=1)
    study = pr.run_study(
        lambda rng: simulate(random_seed=rng),
        {"mixed": partial(pr.regression, "Y ~ A + C(period) + (1 | cluster)")},
        replicates=20,
        cores=1,
        random_seed=1,
    )
    treated = simulate().groupby(["cluster", "period"])["A"].first().unstack().to_numpy()
    u, w, v = treated.sum(), (treated.sum(0) ** 2).sum(), (treated.sum(1) ** 2).sum()
    within, between = 1 / size, icc / (1 - icc)
    variance = (clusters * within * (within + periods * between)) / (
        (clusters * u - w) * within
        + (u**2 + clusters * periods * u - periods * w - clusters * v) * between
    )
    row = pr.summarize_study(study).set_index("variable").loc["beta[A]"]
    print(f"posterior sd {row.mean_sd:.5f} ± {row.mean_sd_mcse:.5f}, formula {variance**0.5:.5f}")
    # The formula takes both variances as known; the t-distribution's sd with 22 df is 5% larger.
    assert -MAX_Z_SCORE * row.mean_sd_mcse < row.mean_sd - variance**0.5 < 0.05 * variance**0.5
