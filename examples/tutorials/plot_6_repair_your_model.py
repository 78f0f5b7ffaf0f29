"""
Reparameterize your own model
=============================

You have a PyMC model, written by hand, that mixes badly. ``diagnose`` says why, and
``reparameterize`` gives a model with the same posterior that PyMC's own samplers mix well on. If
you only need the draws, call :doc:`pr.sample </any-model>` in place of ``pm.sample``.
"""

# %%
# A line through uncentred data
# -----------------------------
# Weight against height, simulated. The intercept is the weight at a height of zero, far from
# every person in the data, so it trades off against the slope.

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import pymc_reparam as pr

rng = np.random.default_rng(1)
heights = rng.normal(170, 9, 80)
weights = rng.normal(-60 + 0.8 * heights, 7)

with pm.Model() as model:
    height = pm.Data("height", heights)
    intercept = pm.Normal("intercept", 0, 200)
    slope = pm.Normal("slope", 0, 10)
    sigma = pm.HalfNormal("sigma", 20)
    pm.Normal("weight", intercept + slope * height, sigma, observed=weights, shape=height.shape)

# %%
# ``diagnose`` needs no draws, and compiles nothing.

pr.diagnose(model)

# %%
# The fix is one call. ``model`` is left as it was.

better = pr.reparameterize(model)
pr.diagnose(better)

# %%
# Both models go to the same sampler, which moves one coordinate at a time. The draws of
# ``better`` hold ``intercept``, ``slope`` and ``sigma`` under their own names, in their own units.

options = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
fits = {}
for label, variant in {"as written": model, "reparameterized": better}.items():
    with variant:
        fits[label] = pm.sample(500, tune=500, step=pm.Slice(), **options)

figure, axes = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
for ax, (label, idata) in zip(axes, fits.items()):
    ax.plot(idata.posterior["slope"].T, linewidth=0.7)
    ax.set(title=label, xlabel="draw")
axes[0].set_ylabel("slope")

pr.summary(fits["reparameterized"]).round(2)

# %%
# Your prediction code runs on the new draws unchanged, with either model.

with model:
    pm.set_data({"height": [160.0, 190.0]})
    predicted = pm.sample_posterior_predictive(
        fits["reparameterized"], predictions=True, random_seed=1, progressbar=False
    )
predicted.predictions["weight"].mean(("chain", "draw")).values.round(1)

# %%
# A funnel
# --------
# In the eight schools of Rubin (1981), the effects have a small sd when ``tau`` is small.
# No fixed linear map can undo that.

with pm.Model(coords={"school": list("ABCDEFGH")}) as schools:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    theta = pm.Normal("theta", mu, tau, dims="school")
    errors = [15, 10, 16, 11, 9, 11, 10, 18]
    pm.Normal("effect", theta, errors, observed=[28, 8, -3, 7, -1, 1, 18, 12], dims="school")

pr.diagnose(schools)

# %%
# ``reparameterize`` finds the hierarchy in the graph and whitens ``mu`` and ``theta`` anew for
# every value of ``tau``. The sampler moves in the coordinates on the right, whose conditional sd
# is constant, and the draws on the left reach small values of ``tau``.

idata = pm.sample(model=pr.reparameterize(schools), **options)
posterior = idata.posterior.to_dataset().stack(sample=("chain", "draw"))
free = posterior["mu_whitened"].values

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.scatter(posterior["theta"].sel(school="A") - posterior["mu"], posterior["tau"], s=4)
left.set(title="the posterior", xlabel="theta[A] - mu", ylabel="tau", yscale="log")
right.scatter(free[2], free[1], s=4)
right.set(title="what the sampler sees", xlabel="whitened theta[A]", ylabel="whitened tau")

print("divergences:", int(idata.sample_stats["diverging"].sum()))
