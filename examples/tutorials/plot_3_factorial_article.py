"""
Why centring helps a factorial model mix
========================================

Keith Goldfeld's article *Same model, better shape: why centering improves MCMC* fits a 2 × 2
logistic model in JAGS twice, with the treatments coded 0/1 and ±0.5. This page repeats its
analysis, with the published numbers beside ours.
"""

# %%
# The data
# --------
# The article's 2,000 simulated patients reduce to four counts.

from functools import partial

import pandas as pd

import pymc_reparam as pr

cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "Y": [137, 218, 259, 286], "n": [521, 483, 492, 504]}
pd.DataFrame(cells)

# %%
# Two codings
# -----------
# Both models give the interaction a Normal(0, 0.2) and the rest a Normal(0, 2). The article puts
# those numbers on each coding's own coefficients, so the two posteriors differ slightly. Here the
# scale of the priors and the sampler's coordinates are separate arguments.


def build_model(table, coordinates, scale, trials=None):
    sds = {"Intercept": 2, "main": 2, "A:B": 0.2}
    priors = {key: pr.Prior("Normal", scale, mu=0, sigma=sd) for key, sd in sds.items()}
    return pr.factorial(
        table,
        outcome="Y",
        factors=["A", "B"],
        trials=trials,
        priors=priors,
        coordinates=coordinates,
    )


codings = {
    "0/1": partial(build_model, coordinates="raw", scale="original"),
    "centred": partial(build_model, coordinates="centered", scale="centered"),
}
settings = {"chains": 3, "random_seed": 824, "progressbar": False}
models = {name: coding(cells, trials="n") for name, coding in codings.items()}
result = pr.compare_mixing(models, samplers="gibbs", tune=2000, draws=5000, **settings)
result.table.round(3)

# %%
# Like JAGS, ``"gibbs"`` updates one coefficient at a time. The estimates agree with the article's.
# Our updates are closer to independent, which raises every ESS and leaves the gap as it was.

ours = pd.concat(
    pr.summary(result.draws[name, "gibbs"], result.free[name]) for name in models
).filter(["mean", "sd", "r_hat", "ess_bulk"])
ours.assign(
    published_mean=[-0.937, 0.665, 0.969, -0.352, -0.210, 0.492, 0.795, -0.361],
    published_sd=[0.092, 0.117, 0.118, 0.137, 0.047, 0.094, 0.093, 0.135],
    published_ess=[1360, 1613, 1430, 1700, 9279, 9317, 8970, 9167],
).round(3)

# %%
# The log odds ratios against control hardly depend on the coding.

ours = pd.concat({name: pr.summary(result.draws[name, "gibbs"], "lor") for name in models})
ours[["mean", "sd"]].assign(
    published_mean=[0.672, 0.973, 1.286, 0.672, 0.975, 1.288],
    published_sd=[0.115, 0.116, 0.132, 0.116, 0.117, 0.134],
).round(3)

# %%
# Where the difference comes from
# -------------------------------
# The 0/1 chains are autocorrelated, and the centred draws are nearly independent.

figure = pr.plot_traces(result)

# %%
# Under 0/1 coding the intercept is the control arm alone, and each effect is measured from it: if
# one rises, the others must fall. A sampler that moves along one axis at a time crosses such a
# ridge in small steps. Centring removes the correlations.

figure = pr.plot_pairs(result)

# %%
# Many data sets
# --------------
# The article repeats the comparison on 500 simulated trials. Twenty show the same pattern, and
# ``examples/studies/article_study.py`` runs them all.

truth = {"Intercept": -0.8, "A": 0.5, "B": 0.9, "A:B": -0.3}
study = pr.run_study(
    lambda rng: pr.simulate_factorial(truth, rows=2000, balanced=False, random_seed=rng),
    codings,
    replicates=20,
    sampler="gibbs",
    draws=3000,
    include_free=True,
    cores=1,
    **settings,
)
figure = pr.plot_r_hat(study)

# %%
# As published, R-hat is lower and less variable when centred, and most ESS ratios are above five.

figure = pr.plot_ess_ratios(study, "centred", "0/1")
