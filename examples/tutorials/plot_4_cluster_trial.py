r"""
Analysing a cluster-randomised factorial trial
==============================================

Three interventions are tested at once, and whole clinics are randomised to their eight
combinations. The model is Keith Goldfeld's hierarchical exchangeable (HEx) factorial model, made
for the ED-LEAD study. The trial here is simulated, so that the truth is known.
"""

# %%
# The trial
# ---------
# The outcome is an admission to hospital. A and B lower its log odds, C does nothing, and A and B
# together do a little less than their sum.

import pymc_reparam as pr

truth = {"Intercept": -0.4, "A": -0.4, "B": -0.3, "C": 0.0, "A:B": 0.1}
trial = pr.simulate_cluster_trial(truth, clusters=48, icc=0.015, mean_size=100, random_seed=1)
trial.groupby(["A", "B", "C"]).agg(
    clinics=("cluster", "nunique"), patients=("Y", "size"), risk=("Y", "mean")
).round(2)

# %%
# The model
# ---------
# For a patient of clinic :math:`c`,
#
# .. math::
#
#    \operatorname{logit} P(Y = 1) = \beta_0 + \sum_j \beta_j x_j + \sum_{j<k} \beta_{jk} x_j x_k
#    + \beta_{123} x_1 x_2 x_3 + u_c, \qquad u_c \sim \mathrm{N}(0, \sigma_u).
#
# The three main effects come from one Normal, whose mean and sd are estimated, and the three
# two-way interactions from another. Each effect is thus shrunk towards the others, as far as the
# data show them to be similar.

model = pr.hex_factor(trial, outcome="Y", factors=["A", "B", "C"], cluster="cluster")
print(pr.describe(model))

# %%
# Each of the three sds makes a funnel, which the default :doc:`coordinates </coordinates>` remove.

idata = pr.sample(model, random_seed=1, progressbar=False)
summary = pr.summary(idata)[["mean", "sd", "q5", "q95", "r_hat", "ess_bulk"]]
summary.round(2)

# %%
# Each arm against control
# ------------------------
# These odds ratios compare two clinics that have the same clinic effect. The dashed line is a
# benefit that was thought worth having, and ``p_below`` is the probability of reaching it.

arms = pr.contrasts(model, idata, scale="odds_ratio", threshold=0.8)
figure = pr.plot_contrasts(arms)
arms.table[["median", "lower", "upper", "p_below"]].round(2)

# %%
# Which arm has the lowest risk? In truth A+B and A+B+C tie, since C does nothing. This trial
# happens to favour A+B strongly: with six clinics to an arm, a ranking can mislead.

arms.best.round(2)

# %%
# One intervention at a time
# --------------------------
# A factorial trial uses every clinic for every question. This is the log odds ratio of A, averaged
# over B and C. The truth is -0.35, which this trial overstates.

columns = ["mean", "lower", "upper"]
pr.contrasts(model, idata, "A").table[columns].round(2)

# %%
# Does B change what A does? The truth is 0.1. The difference of two effects is measured less
# precisely than their average.

pr.contrasts(model, idata, "A", by="B", interaction=True).table[columns].round(2)

# %%
# Admissions prevented
# --------------------
# A marginal contrast predicts every patient, in their own clinic, under each arm.

prevented = pr.contrasts(model, idata, scale="risk_difference", marginal=True)
prevented.table[columns].round(3)

# %%
# Why the clinics are in the model
# --------------------------------
# Without ``cluster=``, patients count as independent and the intervals are too narrow. These are
# the posterior sds of the log odds ratios with and without it.

naive = pr.hex_factor(trial, outcome="Y", factors=["A", "B", "C"])
naive_sd = pr.summary(pr.sample(naive, random_seed=1, progressbar=False), "lor")["sd"]
summary.loc[naive_sd.index, ["sd"]].assign(sd_without_clinics=naive_sd).round(3)
