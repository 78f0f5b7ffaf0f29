"""
Fit an arm with no events
=========================

An invented trial in which nobody who had both treatments had the event.
"""

# %%
import warnings

import pymc_reparam as pr

cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "Y": [12, 8, 7, 0], "n": [40] * 4}

# %%
# The likelihood has no maximum. The model fits all the same, and warns of what the prior decides.

with warnings.catch_warnings(record=True, action="always", category=pr.ModelWarning) as caught:
    model = pr.factorial(cells, outcome="Y", trials="n", factors=["A", "B"])
for warning in caught:
    print(warning.message, end="\n\n")

# %%
# The data say that the odds ratio of both treatments is small, and the prior says how small. The
# hollow marker shows this.

idata = pr.sample(model, random_seed=1, progressbar=False)
figure = pr.plot_contrasts(pr.contrasts(model, idata, scale="odds_ratio"))
