"""How many sites a 2 x 2 x 2 cluster trial needs, under ED-LEAD's design (K. Goldfeld)."""

import argparse
from functools import partial
from pathlib import Path
from time import process_time

import pymc_reparam as pr

# The baseline is ED-LEAD's; the effects are for illustration.
TRUTH = {"Intercept": -0.4, "A": -0.2, "B": -0.2, "C": -0.2}
QUARTERS = 2


def simulate_trial(rng, sites):
    return pr.simulate_cluster_trial(
        TRUTH,
        clusters=sites,
        icc=0.015,
        mean_size=[QUARTERS * size for size in (60, 90, 190, 300)],
        size_probabilities=[0.55, 0.15, 0.15, 0.15],
        random_seed=rng,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=200, help="at each number of sites")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--figures", type=Path, default=Path(), help="the output directory")
    arguments = parser.parse_args()
    sites, start = range(48, 89, 8), process_time()
    study = pr.run_study(
        simulate_trial,
        {"HEx": partial(pr.hex_factor, outcome="Y", factors=["A", "B", "C"], cluster="cluster")},
        replicates=arguments.replicates,
        scenarios={"sites": sites},
        var_names="lor",
        draws=500,
        cores=arguments.cores,
        random_seed=1,
        checkpoint=arguments.checkpoint,
    )
    if arguments.cores == 1 and not arguments.checkpoint:
        seconds = (process_time() - start) / (len(sites) * arguments.replicates)
        print(f"{seconds:.2f} CPU seconds a replicate")
    performance = pr.summarize_study(study)
    print(performance.pivot(index="sites", columns="variable", values="mean_sd").round(3))
    print(performance.groupby("sites")[["fits", "failures", "warned"]].max())
    arguments.figures.mkdir(parents=True, exist_ok=True)
    figure = pr.plot_power(performance, "sites", measure="mean_sd", target=0.13)
    figure.savefig(arguments.figures / "hex_sd.png")
