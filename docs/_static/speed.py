"""Draw speed.png from the tables of benchmarks.md: python docs/_static/speed.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

page = (Path(__file__).parents[1] / "benchmarks.md").read_text(encoding="utf-8")
ratios: dict[str, list[float]] = {}
for section in page.split("\n## ")[1:]:
    title, column = section.partition("\n")[0], None
    for line in section.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if "Ratio" in cells:
            column = cells.index("Ratio")
        elif column and len(cells) > column and re.fullmatch(r"[\d.]+×", cells[column]):
            ratios.setdefault(title, []).append(float(cells[column][:-1]))

figure, axes = plt.subplots(figsize=(8, 2.6), layout="constrained")
for title, values in reversed(ratios.items()):
    axes.scatter(values, [title] * len(values), color="C0", alpha=0.6)
axes.axvline(1, color="black", linewidth=0.8)
axes.axvline(10, color="grey", linewidth=0.8, linestyle="--")
axes.set(xscale="log", xlabel="Effective draws per CPU second, relative to the peer")
axes.set_xticks([1, 10, 100], ["1×", "10×", "100×"])
axes.margins(y=0.15)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
