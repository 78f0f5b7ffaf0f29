"""Simulation-based calibration: a value drawn from the prior has a uniform posterior rank.

The outcomes are drawn with NumPy, so the package's families are on one side of the comparison only.
"""

import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import sample_posterior
from scipy import special, stats

import pymc_reparam as pr
from pymc_reparam.diagnostics.convergence import flatten_variables

pytestmark = pytest.mark.slow
FALSE_POSITIVE_RATE = 1e-3
REPLICATE_COUNT, ROW_COUNT, TRIAL_COUNT = 60, 80, 6
LOG_MEANS = {"sigma": -0.5, "alpha": 1.0, "shape": 1.0, "precision": 2.0}
NOISE = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}
NORMAL = pr.Prior("Normal", mu=0, sigma=0.5)


class Simulation:
    """Draws each parameter from a prior, and records both."""

    def __init__(self, seed):
        self.rng, self.truth, self.priors = np.random.default_rng(seed), {}, {}
        self.table = pd.DataFrame({"x": self.rng.normal(0.5, 1, ROW_COUNT), "n": TRIAL_COUNT})
        self.table["g"] = np.arange(ROW_COUNT) % 10

    def draw_predictor(self, label="beta[{}]", key="{}"):
        intercept, slope = self.rng.normal(0, 0.5, 2)
        self.truth |= {label.format("Intercept"): intercept, label.format("x"): slope}
        self.priors |= {key.format("Intercept"): NORMAL, key.format("x"): NORMAL}
        return intercept + slope * self.table.x.to_numpy()

    def draw_positive(self, name):
        self.priors[name] = pr.Prior("LogNormal", mu=LOG_MEANS.get(name, -0.7), sigma=0.5)
        self.truth[name] = self.rng.lognormal(LOG_MEANS.get(name, -0.7), 0.5)
        return self.truth[name]

    def draw_effects(self):
        return self.rng.normal(0, self.draw_positive("sd_g"), 10)[self.table.g]

    def draw_base_distribution(self, family, eta):
        if family == "poisson":
            return stats.poisson(np.exp(eta))
        if family == "negative_binomial":
            alpha = self.draw_positive("alpha")
            return stats.nbinom(alpha, alpha / (alpha + np.exp(eta)))
        if family == "gamma":
            shape = self.draw_positive("shape")
            return stats.gamma(shape, scale=np.exp(eta) / shape)
        return stats.lognorm(self.draw_positive("sigma"), scale=np.exp(eta))

    def draw_ordinal(self, eta, noise):
        """Under a stated prior, the intercept is minus the first cutpoint."""
        self.priors["cutpoint_log_gaps"] = NORMAL
        offsets = np.cumsum([0, *self.rng.lognormal(0, 0.5, 2)])
        cutpoints = offsets - self.truth.pop("beta[Intercept]")
        self.truth |= {f"cutpoints[{k}|{k + 1}]": value for k, value in enumerate(cutpoints)}
        codes = np.digitize(eta + noise.rvs(size=ROW_COUNT, random_state=self.rng), offsets)
        return pd.Categorical(codes, range(4), ordered=True)

    def draw_outcome(self, family, eta, options):
        rng, noise = self.rng, NOISE[options.get("link", "logit")]
        if family == "gaussian":
            if "standard_error" in options:
                return rng.normal(eta, TRIAL_COUNT)
            return rng.normal(eta, np.exp(self.draw_predictor(*["sigma_beta[{}]"] * 2)))
        if family == "bernoulli":
            return rng.binomial(1, noise.cdf(eta))
        if family == "ordinal":
            return self.draw_ordinal(eta, noise)
        if family == "categorical":
            self.truth = {label.replace("]", ", 1]"): x for label, x in self.truth.items()}
            log_odds = np.column_stack([0 * eta, eta, self.draw_predictor("beta[{}, 2]")])
            return (log_odds + rng.gumbel(size=log_odds.shape)).argmax(axis=1)
        if family.startswith("beta"):
            precision = self.draw_positive("precision")
            risk = rng.beta(precision * noise.cdf(eta), precision * noise.sf(eta))
            return risk.clip(max=1 - 1e-16) if family == "beta" else rng.binomial(TRIAL_COUNT, risk)
        base = family.removeprefix("zero_inflated_").removeprefix("hurdle_")
        distribution = self.draw_base_distribution(base, eta)
        if base == family:
            return distribution.rvs(random_state=rng)
        if "formulas" in options:
            zero = special.expit(self.draw_predictor(*["zero_probability_beta[{}]"] * 2))
        else:
            self.priors["zero_probability"] = pr.Prior("Beta", alpha=3, beta=7)
            zero = self.truth["zero_probability"] = rng.beta(3, 7)
        lower = distribution.cdf(0) if family.startswith("hurdle") else np.zeros(ROW_COUNT)
        return distribution.ppf(rng.uniform(lower, 1)) * (rng.random(ROW_COUNT) > zero)


CASES = [
    ("gaussian", False, {"formulas": {"sigma": "~ x"}}),
    ("gaussian", True, {"formulas": {"sigma": "~ x"}}),
    ("gaussian", True, {"standard_error": "n"}),
    ("bernoulli", False, {"link": "probit"}),
    ("bernoulli", False, {"link": "cloglog"}),
    *(("ordinal", False, {"link": link}) for link in NOISE),
    ("ordinal", True, {}),
    ("categorical", False, {}),
    ("gamma", False, {}),
    ("beta", False, {}),
    ("beta_binomial", False, {"trials": "n"}),
    ("zero_inflated_poisson", False, {}),
    ("zero_inflated_negative_binomial", False, {}),
    ("hurdle_poisson", False, {"formulas": {"zero_probability": "~ x"}}),
    ("hurdle_negative_binomial", False, {}),
    ("hurdle_gamma", False, {}),
    ("hurdle_lognormal", False, {}),
]


def compute_ranks(family, has_groups, options, seed):
    simulation = Simulation(seed)
    eta = simulation.draw_predictor() + (simulation.draw_effects() if has_groups else 0)
    table = simulation.table.assign(y=simulation.draw_outcome(family, eta, options))
    formula = "y ~ x" + " + (1 | g)" * has_groups
    with warnings.catch_warnings(action="ignore", category=pr.ModelWarning):
        model = pr.regression(formula, table, family=family, priors=simulation.priors, **options)
    # A failed check is kept in the ranks: dropping it would bias them.
    with warnings.catch_warnings(action="ignore", category=pr.SamplingWarning):
        idata = sample_posterior(model, sampler="independence", draws=200, random_seed=seed)
    labels, draws = flatten_variables(idata.posterior.dataset, list(idata.posterior.data_vars))
    return {label: (draws[labels.index(label)] < x).mean() for label, x in simulation.truth.items()}


@pytest.mark.parametrize(("family", "has_groups", "options"), CASES)
def test_ranks_are_uniform(family, has_groups, options):
    ranks = pd.DataFrame(
        compute_ranks(family, has_groups, options, seed) for seed in range(REPLICATE_COUNT)
    )
    p_values = ranks.apply(lambda column: stats.kstest(column, "uniform").pvalue)
    assert p_values.min() * len(p_values) > FALSE_POSITIVE_RATE, p_values
