"""Models without any reparameterization, on simulated data (eight schools aside)."""

from functools import partial

import numpy as np
import pymc as pm
from scipy.special import expit


def build_line():
    rng = np.random.default_rng(1)
    height = rng.normal(170, 9, 80)
    with pm.Model(coords={"person": range(80)}) as model:
        x = pm.Data("height", height, dims="person")
        intercept, slope = pm.Normal("intercept", 0, 200), pm.Normal("slope", 0, 10)
        sigma = pm.HalfNormal("sigma", 20)
        weight = rng.normal(-60 + 0.8 * height, 7)
        pm.Normal("weight", intercept + slope * x, sigma, observed=weight, dims="person")
    return model


def build_logistic():
    rng = np.random.default_rng(2)
    X = np.column_stack([np.ones(300), rng.normal(60, 8, 300), rng.normal(135, 15, 300)])
    with pm.Model(coords={"term": ["Intercept", "age", "pressure"]}) as model:
        beta = pm.Normal("beta", 0, [20, 1, 1], dims="term")
        pm.Bernoulli(
            "event", logit_p=X @ beta, observed=rng.binomial(1, expit(X @ [-8, 0.06, 0.03]))
        )
    return model


def simulate_insect_counts():
    rng = np.random.default_rng(3)
    temperature = rng.uniform(15, 30, 120)
    return temperature, rng.poisson(np.exp(2.5 - 0.02 * (temperature - 23) ** 2))


def build_poisson_quadratic():
    temperature, counts = simulate_insect_counts()
    with pm.Model() as model:
        a, b, c = pm.Normal("a", 0, 20), pm.Normal("b", 0, 2), pm.Normal("c", 0, 0.1)
        pm.Poisson("count", pm.math.exp(a + b * temperature + c * temperature**2), observed=counts)
    return model


def build_eight_schools():
    """Rubin (1981), centred."""
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, dims="school")
        errors, effects = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
        pm.Normal("effect", theta, errors, observed=effects, dims="school")
    return model


def build_varying_intercepts(centred, rows_per_group, group_sd, groups=10):
    rng = np.random.default_rng(4)
    group = np.repeat(np.arange(groups), rows_per_group)
    y = rng.normal(rng.normal(3, group_sd, groups)[group], 1)
    with pm.Model(coords={"group": range(groups)}) as model:
        mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 2)
        if centred:
            alpha = pm.Normal("alpha", mu, tau, dims="group")
        else:
            alpha = pm.Deterministic("alpha", mu + tau * pm.Normal("z", dims="group"), dims="group")
        pm.Normal("y", alpha[group], pm.HalfNormal("sigma", 2), observed=y)
    return model


def build_autoregression():
    rng = np.random.default_rng(5)
    level = np.full(200, 50.0)
    for t in range(2, 200):
        level[t] = 10 + 0.5 * level[t - 1] + 0.3 * level[t - 2] + rng.normal()
    with pm.Model() as model:
        rho, sigma = pm.Normal("rho", 0, [20, 1, 1]), pm.HalfNormal("sigma", 3)
        first = pm.Normal.dist(50, 10, shape=2)
        pm.AR("level", rho, sigma, constant=True, ar_order=2, init_dist=first, observed=level)
    return model


def build_growth_curve():
    rng = np.random.default_rng(6)
    age = np.linspace(1, 12, 60)
    length = rng.normal(80 * (1 - np.exp(-0.15 * (age + 1))), 1.5)
    with pm.Model() as model:
        limit, rate = pm.LogNormal("limit", 4, 1), pm.LogNormal("rate", -1, 1)
        birth, sigma = pm.Normal("birth", 0, 2), pm.HalfNormal("sigma", 5)
        pm.Normal(
            "length", limit * (1 - pm.math.exp(-rate * (age - birth))), sigma, observed=length
        )
    return model


def build_ordinal():
    rng = np.random.default_rng(7)
    age = rng.normal(50, 8, 200)
    grade = np.digitize(0.08 * age + rng.logistic(size=200), [3, 4, 5.2])
    with pm.Model() as model:
        slope, ordered = pm.Normal("slope", 0, 1), pm.distributions.transforms.ordered
        cuts = pm.Normal("cuts", 0, 10, shape=3, transform=ordered, initval=[-1, 0, 1])
        pm.OrderedLogistic("grade", slope * age, cuts, observed=grade, compute_p=False)
    return model


def build_survival():
    rng = np.random.default_rng(8)
    age = rng.normal(65, 8, 150)
    time = np.exp(4 - 0.04 * age) * rng.weibull(1.5, 150)
    with pm.Model() as model:
        a, b, shape = pm.Normal("a", 0, 10), pm.Normal("b", 0, 0.5), pm.Gamma("shape", 2, 1)
        lifetime = pm.Weibull.dist(shape, pm.math.exp(a + b * age))
        pm.Censored("time", lifetime, lower=None, upper=6, observed=np.minimum(time, 6))
    return model


def build_dirichlet():
    with pm.Model(coords={"party": list("ABCDE")}) as model:
        share = pm.Dirichlet("share", np.ones(5), dims="party")
        pm.Multinomial("votes", 1000, share, observed=[520, 340, 110, 24, 6], dims="party")
    return model


def build_mixture():
    rng = np.random.default_rng(9)
    waiting = np.where(rng.random(150) < 0.35, rng.normal(55, 6, 150), rng.normal(80, 6, 150))
    with pm.Model() as model:
        weights, ordered = pm.Dirichlet("weights", [2, 2]), pm.distributions.transforms.ordered
        means = pm.Normal("means", 70, 20, shape=2, transform=ordered, initval=[60, 75])
        pm.NormalMixture("waiting", weights, means, pm.HalfNormal("sd", 10), observed=waiting)
    return model


CORRELATED = {
    "line": build_line,
    "logistic": build_logistic,
    "poisson_quadratic": build_poisson_quadratic,
    "autoregression": build_autoregression,
    "growth_curve": build_growth_curve,
    "ordinal": build_ordinal,
    "survival": build_survival,
    "non_centred_much_data": partial(build_varying_intercepts, False, 50, 1.0),
}
FUNNELS = {
    "eight_schools": build_eight_schools,
    "centred_little_data": partial(build_varying_intercepts, True, 2, 0.3),
}
WELL_CONDITIONED = {
    "centred_much_data": partial(build_varying_intercepts, True, 50, 1.0),
    "non_centred_little_data": partial(build_varying_intercepts, False, 2, 0.3),
    "dirichlet": build_dirichlet,
    "mixture": build_mixture,
}
SUITE = CORRELATED | FUNNELS | WELL_CONDITIONED
