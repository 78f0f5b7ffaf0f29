"""The simulation study of K. Goldfeld's "Same model, better shape": 0/1 against centred coding."""

import argparse
from functools import partial
from pathlib import Path

import pymc_reparam as pr

TRUTH = {"Intercept": -0.8, "A": 0.5, "B": 0.9, "A:B": -0.3}


def simulate_trial(rng):
    return pr.simulate_factorial(TRUTH, rows=2000, balanced=False, random_seed=rng)


def build_model(trial, coordinates, scale):
    """The article gives each coding the same prior numbers, on that coding's own scale."""
    sds = {"Intercept": 2, "main": 2, "A:B": 0.2}
    priors = {key: pr.Prior("Normal", scale, mu=0, sigma=sd) for key, sd in sds.items()}
    return pr.factorial(
        trial, outcome="Y", factors=["A", "B"], priors=priors, coordinates=coordinates
    )


def run_article_study(replicates, **options):
    models = {
        "0/1": partial(build_model, coordinates="raw", scale="original"),
        "centred": partial(build_model, coordinates="centered", scale="centered"),
    }
    settings = {"sampler": "gibbs", "chains": 3, "tune": 1000, "draws": 3000, "random_seed": 824}
    # Like the article, summarize the four sampled coefficients and nothing else.
    rows = {"var_names": [], "include_free": True}
    return pr.run_study(
        simulate_trial, models, replicates=replicates, **settings, **rows, **options
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--cores", type=int)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--figures", type=Path, default=Path(), help="the output directory")
    arguments = parser.parse_args()
    study = run_article_study(
        arguments.replicates, cores=arguments.cores, checkpoint=arguments.checkpoint
    )
    print(study.groupby("model")["r_hat"].agg(["median", "std", "max"]).round(5))
    ratio = pr.ess_ratios(study, "centred", "0/1")["ratio"]
    print(f"ESS ratio: median {ratio.median():.1f}, and {(ratio > 5).mean():.1%} are above five")
    arguments.figures.mkdir(parents=True, exist_ok=True)
    pr.plot_r_hat(study).savefig(arguments.figures / "r_hat.png")
    pr.plot_ess_ratios(study, "centred", "0/1").savefig(arguments.figures / "ess_ratios.png")
