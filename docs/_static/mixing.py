"""Draw mixing.png, the README's picture: python docs/_static/mixing.py"""

from pathlib import Path

import matplotlib.pyplot as plt

import pymc_reparam as pr

cells = {"A": [0, 1, 0, 1], "B": [0, 0, 1, 1], "Y": [137, 218, 259, 286], "n": [521, 483, 492, 504]}
models = {
    name: pr.factorial(cells, outcome="Y", trials="n", factors=["A", "B"], coordinates=name)
    for name in ["raw", "whitened"]
}
result = pr.compare_mixing(models, samplers="gibbs", random_seed=1)

figure, axes = plt.subplots(1, 2, figsize=(9, 2.3), sharey=True, layout="constrained")
for panel, name, colour in zip(axes, models, ["C1", "C0"]):
    idata = result.draws[name, "gibbs"]
    ess = pr.summary(idata).loc["beta[A:B]", "ess_bulk"]
    panel.plot(idata.posterior["beta"].sel(term="A:B", chain=0)[:200], colour, linewidth=0.9)
    panel.set_title(f"{name} coordinates: {ess:,.0f} effective draws of 4,000", fontsize="medium")
    panel.set(xlabel="the first draws of one chain", xlim=(0, 200))
    panel.spines[["top", "right"]].set_visible(False)
axes[0].set_ylabel("beta[A:B]")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
