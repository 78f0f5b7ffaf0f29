"""
How many clusters does a trial need?
====================================

Simulate the trial at several sizes, analyse each copy as you plan to analyse the real one, and
count the successes. The approach follows Keith Goldfeld's planning of the ED-LEAD study.
"""

# %%
# One trial
# ---------
# Clinics are randomised to two interventions, each of which lowers the log odds of an admission by
# 0.3. Most clinics are small, and patients of one clinic are slightly correlated.

import pymc_reparam as pr


def simulate_trial(rng, clinics):
    return pr.simulate_cluster_trial(
        {"Intercept": -0.4, "A": -0.3, "B": -0.3},
        clusters=clinics,
        icc=0.015,
        mean_size=[60, 200],
        size_probabilities=[0.7, 0.3],
        random_seed=rng,
    )


simulate_trial(1, clinics=24).groupby(["A", "B"]).agg(
    clinics=("cluster", "nunique"), patients=("Y", "size"), risk=("Y", "mean")
)

# %%
# Many trials
# -----------
# Each fit also records the probability that an arm is better than control. This page runs few
# replicates, on one core. For a real plan take a thousand, leave out ``cores`` so that all are
# used, and name a ``checkpoint`` directory, from which an interrupted study resumes.


def build_model(trial):
    return pr.factorial(trial, outcome="Y", factors=["A", "B"], cluster="cluster")


study = pr.run_study(
    simulate_trial,
    {"planned": build_model},
    replicates=12,
    scenarios={"clinics": [24, 40, 64]},
    statistics={"p_benefit": lambda fit: (fit.posterior["lor"] < 0).mean(["chain", "draw"])},
    var_names="lor",
    draws=250,
    cores=1,
    random_seed=1,
    progressbar=False,
)
study[["replicate", "variable", "clinics", "mean", "sd", "truth", "p_benefit"]].head(6).round(2)

# %%
# Power
# -----
# An arm succeeds if benefit is more than 95% probable. Read ``failures`` and ``warned`` first:
# they count the fits that raised an error, and those that raised a warning.

performance = pr.summarize_study(study, success=lambda rows: rows["p_benefit"] > 0.95)
performance[["clinics", "variable", "failures", "warned", "power", "power_mcse", "bias"]].round(2)

# %%
# The bars span two Monte Carlo errors each way, and four times the replicates halve them.

figure = pr.plot_power(performance, "clinics", target=0.8)

# %%
# The posterior sd varies far less between trials than success does, so a few replicates already
# estimate the precision at each size.

figure = pr.plot_power(performance, "clinics", measure="mean_sd")
