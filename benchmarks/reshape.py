"""The gain from `reparameterize` for each sampler, on the models of naive_models.py.

    python benchmarks/reshape.py [model ...] [--seeds 5] [--csv reshape.csv]

Every figure is a median over the seeds. ESS is the lowest bulk ESS among the original free
variables; it is given per 1,000 gradients for NUTS, and per draw for the step methods.
"""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import nutpie
import pandas as pd
from markdown_table import format_number, format_table
from naive_models import SUITE

import pymc_reparam as pr
from pymc_reparam.diagnostics.convergence import compute_r_hat_and_ess, flatten_variables
from pymc_reparam.graph.overhead import limit_blas_threads
from pymc_reparam.samplers.base import SamplerConfig
from pymc_reparam.samplers.output import SamplerResult
from pymc_reparam.samplers.selection import get_sampler
from pymc_reparam.samplers.target import Target

RUN_LENGTHS = {
    # Draws, warm-up steps and chains.
    "nuts": (1000, 400, 4),
    "low_rank": (1000, 800, 4),
    "slice": (500, 100, 2),
    "metropolis": (1500, 1000, 2),
}


def run_sampler(sampler: str, target: Target, seed: int) -> SamplerResult | None:
    """Return None if nutpie panics; its Rust exception has no importable class."""
    config = SamplerConfig(*RUN_LENGTHS[sampler], 1, np.random.default_rng(seed), False)
    low_rank = patch.object(nutpie, "sample", partial(nutpie.sample, adaptation="low_rank"))
    try:
        with low_rank if sampler == "low_rank" else nullcontext():
            return get_sampler(sampler.replace("low_rank", "nuts")).sample_chains(target, config)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        return None


def measure_model(name: str, seed_count: int) -> Iterator[dict]:
    model = SUITE[name]()
    variables = [rv.name for rv in model.free_RVs]
    targets = {"original": Target(model), "whitened": Target(pr.reparameterize(model))}
    runs = [
        (x, form) for x in RUN_LENGTHS for form in targets if (x, form) != ("low_rank", "whitened")
    ]
    for sampler, form in runs:
        for seed in range(seed_count):
            if (result := run_sampler(sampler, targets[form], seed)) is None:
                print(f"{name}: {sampler} crashed with seed {seed}, which is omitted.")
                continue
            ess = compute_r_hat_and_ess(flatten_variables(result.posterior, variables)[1])[1]
            stats = result.stats
            cost = stats["n_steps"].sum() / 1000 if "n_steps" in stats else stats["lp"].size
            yield {
                "model": name,
                "run": f"{sampler} {form}",
                "efficiency": np.nan_to_num(ess).min() / cost,
                "divergences": np.sum(stats.get("diverging", 0)),
            }


def format_report(runs: pd.DataFrame) -> str:
    rows = []
    for name, own_runs in runs.groupby("model", sort=False):
        medians = own_runs.drop(columns="model").groupby("run", sort=False).median()
        efficiency, row = medians["efficiency"], {"Model": f"`{name}`"}
        for sampler in ("nuts", "slice", "metropolis"):
            before, after = efficiency[f"{sampler} original"], efficiency[f"{sampler} whitened"]
            row[sampler] = f"{format_number(before)} → {format_number(after)}"
            row[f"{sampler} gain"] = f"{format_number(after / before)}×"
        row["low rank"] = format_number(efficiency.get("low_rank original", np.nan))
        row["divergences"] = "{:,.0f} → {:,.0f}".format(
            *medians["divergences"][["nuts original", "nuts whitened"]]
        )
        rows.append(row)
    return format_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(SUITE))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--csv", type=Path, help="a file to append every run to")
    options = parser.parse_args()
    tables = []
    with limit_blas_threads():
        for name in options.models or SUITE:
            tables.append(pd.DataFrame(measure_model(name, options.seeds)))
            if options.csv:
                tables[-1].to_csv(
                    options.csv, mode="a", header=not options.csv.exists(), index=False
                )
    print(format_report(pd.concat(tables)))
