"""Survival and censored densities against SciPy, without sampling."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
import pytest
from helpers import MAX_Z_SCORE
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from scipy import integrate, interpolate, special, stats

from pymc_reparam.families.baseline_hazard import select_knots
from pymc_reparam.families.censoring import Censoring, add_censoring
from pymc_reparam.families.continuous import Beta, Gamma, Gaussian, StudentT
from pymc_reparam.families.links import IDENTITY, LOGIT, WIDE_LOG
from pymc_reparam.families.survival import Cox, Exponential, LogNormalTime, Weibull
from pymc_reparam.graph.batched import BatchedFunction, evaluate_constants

ETA = 0.4
CASES = {
    "weibull": (Weibull, WIDE_LOG, {"shape": 1.7}, stats.weibull_min(1.7, scale=np.exp(ETA))),
    "exponential": (Exponential, WIDE_LOG, {}, stats.expon(scale=np.exp(ETA))),
    "lognormal": (LogNormalTime, WIDE_LOG, {"sigma": 0.8}, stats.lognorm(0.8, scale=np.exp(ETA))),
    "gaussian": (Gaussian, IDENTITY, {"sigma": 2.0}, stats.norm(ETA, 2)),
    "student_t": (StudentT, IDENTITY, {"sigma": 2.0, "nu": 5.0}, stats.t(5, ETA, 2)),
    "gamma": (Gamma, WIDE_LOG, {"shape": 3.0}, stats.gamma(3, scale=np.exp(ETA) / 3)),
    "beta": (Beta, LOGIT, {"precision": 60.0}, stats.beta(*60 * special.expit([ETA, -ETA]))),
}
PARAMETRIC = ["weibull", "exponential", "lognormal"]
KNOTS = [[0.0, 0.3, 1.0, 1.2, 5.0], [0.5, 2.0]]
WEIGHTS = np.exp(np.random.default_rng(0).normal(size=11))


def create_case(name, *roles):
    family_type, link, parameters, distribution = CASES[name]
    family = add_censoring(family_type(name, link, roles))
    return family, convert_arguments(**parameters), distribution


def convert_arguments(**arguments):
    return {name: pt.constant(np.asarray(value)) for name, value in arguments.items()}


def evaluate_tensor(tensor):
    return evaluate_constants(tensor)[0]


def list_tail_points(distribution):
    probabilities = [1e-100, 1e-30, 1e-8, 0.01, 0.3]
    return np.append(distribution.ppf(probabilities), distribution.isf(probabilities[::-1]))


def compute_logp(family, arguments, outcome, code, **columns):
    codes = np.broadcast_to(code, len(outcome)).astype(int)
    arguments = arguments | convert_arguments(censoring=codes, **{"upper": outcome} | columns)
    eta = pt.constant(np.full(len(outcome), ETA))
    return evaluate_tensor(family.compute_logp(pt.constant(outcome), eta, arguments))


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_censoring_matches_scipy_far_into_the_tails(name):
    family, arguments, distribution = create_case(name, "upper")
    points = list_tail_points(distribution)
    lower, upper = points[:-1], points[1:]
    cdf, sf = distribution.cdf, distribution.sf
    interval = np.where(cdf(upper) < 0.5, cdf(upper) - cdf(lower), sf(lower) - sf(upper))
    expected = np.array(
        [distribution.logpdf(lower), np.log(sf(lower)), np.log(cdf(lower)), np.log(interval)]
    ).T.ravel()
    codes = np.tile(list(Censoring), len(lower))
    actual = compute_logp(family, arguments, lower.repeat(4), codes, upper=upper.repeat(4))
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", PARAMETRIC)
def test_delayed_entry_conditions_on_survival(name):
    family, arguments, distribution = create_case(name, "status", "entry")
    time, entry = np.array([1.0, 2.0, 3.0, 90.0]), np.array([0.0, 0.5, 0.0, 89.0])
    codes = np.array([0, 1, 1, 0])
    expected = np.where(codes, distribution.logsf(time), distribution.logpdf(time))
    actual = compute_logp(family, arguments, time, codes, entry=entry)
    np.testing.assert_allclose(actual, expected - distribution.logsf(entry), rtol=1e-10)


@pytest.mark.parametrize("name", [*PARAMETRIC, "gaussian"])
def test_gradient_is_finite_far_into_the_tails(name):
    family, arguments, _ = create_case(name, "upper", "entry")
    outcome, eta = np.full(12, 1.0), pt.vector()
    columns = {"censoring": np.tile(range(4), 3), "upper": 2 * outcome, "entry": 0 * outcome}
    logp = family.compute_logp(pt.constant(outcome), eta, arguments | convert_arguments(**columns))
    function = BatchedFunction([eta], [logp, pt.grad(logp.sum(), eta)])
    points = np.repeat([-100.0, 0.0, 100.0], 4)
    _, gradient = function.evaluate_point(points)
    upper_logp, lower_logp = (function.evaluate_point(points + step)[0] for step in (1e-5, -1e-5))
    np.testing.assert_allclose(gradient, (upper_logp - lower_logp) / 2e-5, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("name", PARAMETRIC)
def test_means_and_quantiles_match_scipy(name):
    family, arguments, distribution = create_case(name)
    eta = pt.constant(np.float64(ETA))
    assert evaluate_tensor(family.compute_mean(eta, arguments)) == pytest.approx(
        distribution.mean()
    )
    for horizon in (1e-30, 0.5, 20.0):
        actual = evaluate_tensor(family.compute_restricted_mean(horizon, eta, arguments))
        assert actual == pytest.approx(integrate.quad(distribution.sf, 0, horizon)[0], 1e-7, 0)
    log_survival = np.array([-1e-6, -0.5, -200])
    actual = evaluate_tensor(family.invert_log_survival(pt.constant(log_survival), eta, arguments))
    np.testing.assert_allclose(distribution.logsf(actual), log_survival, rtol=1e-8)


def create_cox(strata):
    family = Cox("cox", WIDE_LOG, state={"knots": KNOTS})
    return family, convert_arguments(baseline_hazard=WEIGHTS, stratum=strata)


def compute_reference_hazard(stratum, time):
    knots = KNOTS[stratum]
    spline = interpolate.BSpline(np.pad(knots, 3, "edge"), np.split(WEIGHTS, [7])[stratum], 3)
    return np.exp(ETA) * spline(np.clip(time, knots[0], knots[-1])) * (time >= knots[0])


def compute_reference_cumulative(stratum, time):
    edges = np.minimum([*KNOTS[stratum], np.inf], time)
    return sum(
        integrate.fixed_quad(lambda t: compute_reference_hazard(stratum, t), lower, upper)[0]
        for lower, upper in zip(edges, edges[1:])
    )


def test_cox_density_matches_scipy_splines():
    times = np.array([1e-100, 0.3, 0.7, 4.0, 5.0, 1e4, 0.5, 1.0, 2.0, 7.0])
    strata = np.repeat([0, 1], [6, 4])
    family, arguments = create_cox(strata)
    cumulative = np.array(list(map(compute_reference_cumulative, strata, times)))
    hazard = np.array(list(map(compute_reference_hazard, strata, times)))
    family = add_censoring(replace(family, roles=("upper",)))
    for code, expected in {
        Censoring.EXACT: np.log(hazard) - cumulative,
        Censoring.RIGHT: -cumulative,
        Censoring.LEFT: stats.expon.logcdf(cumulative),
    }.items():
        actual = compute_logp(family, arguments, times, code)
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("weight_shape", [(11,), (1, 1, 11)])
def test_cox_quantiles_invert_its_survival_function(weight_shape):
    log_survival = -np.tile(np.geomspace(1e-9, 500, 40), 2)
    family, arguments = create_cox(np.repeat([0, 1], 40))
    arguments["baseline_hazard"] = pt.constant(WEIGHTS.reshape(weight_shape))
    eta = pt.constant(np.float64(ETA))
    times = family.invert_log_survival(pt.constant(log_survival), eta, arguments)
    actual = evaluate_tensor(family.compute_log_survival(times, eta, arguments))
    np.testing.assert_allclose(actual.ravel(), log_survival, rtol=1e-6)


@pytest.mark.parametrize("horizon", [0.2, 1.1, 5.0, np.inf])
@pytest.mark.parametrize("shift", [-3.0, 0.0, 4.0])
def test_cox_restricted_mean_matches_adaptive_quadrature(horizon, shift):
    family, arguments = create_cox(np.arange(2))
    eta = pt.constant(np.full(2, ETA + shift))
    actual = evaluate_tensor(family.compute_restricted_mean(horizon, eta, arguments))
    for stratum, knots in enumerate(KNOTS):

        def compute_survival(time, stratum=stratum):
            return np.exp(-np.exp(shift) * compute_reference_cumulative(stratum, time))

        edges = np.unique(np.minimum([0, *knots, np.inf], horizon))
        expected = sum(integrate.quad(compute_survival, *x)[0] for x in zip(edges, edges[1:]))
        assert actual[stratum] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", [*PARAMETRIC, "cox"])
def test_draws_after_delayed_entry_follow_the_truncated_distribution(name):
    size = 4000
    family, arguments = create_cox(np.zeros(size, int)) if name == "cox" else create_case(name)[:2]
    eta, entry = pt.constant(np.full(size, ETA)), pt.constant(np.full(size, 0.9))
    draws = family.build_distribution(eta, arguments | {"entry": entry})
    reseed_rngs(find_rng_nodes([draws]), 1)
    draws = pt.constant(evaluate_tensor(draws))
    survival = [
        evaluate_tensor(family.compute_log_survival(x, eta, arguments)) for x in (draws, entry)
    ]
    p_value = stats.kstest(survival[1] - survival[0], "expon").pvalue
    assert p_value > 2 * stats.norm.sf(MAX_Z_SCORE)


def test_knots_do_not_depend_on_aggregation_or_on_the_unit_of_time():
    rng = np.random.default_rng(1)
    times, counts, status = rng.weibull(0.7, 300), rng.integers(1, 4, 300), rng.random(300) < 0.7
    knots = select_knots(times, counts, counts * status, 0.0)
    repeated = select_knots(
        365 * times.repeat(counts), np.ones(counts.sum()), status.repeat(counts), 0.0
    )
    np.testing.assert_allclose(repeated, 365 * np.array(knots))
    assert len(knots) > 4 and (np.diff(knots) > 0).all() and not np.isin(knots, times).any()
