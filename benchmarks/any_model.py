"""`sample` against nutpie on models as users write them.

    python benchmarks/any_model.py [model ...] [--seeds 3] [--csv any_model.csv]

Each run is a fresh fork on one core, timed in CPU seconds from building the model to 4 x 1,000
draws. A run that had to write to the compile cache is repeated. ESS is the lowest bulk ESS among
the free variables, and the peer is the better of nutpie's two adaptations. Runs that the CSV file
already holds are not repeated.
"""

import one_thread  # noqa: F401  # isort: skip

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import nutpie
import pandas as pd
from fallback_models import FALLBACK_MODELS
from held_out_models import HELD_OUT_MODELS
from isolation import measure_costs, preload_modules, run_in_fork
from markdown_table import format_number, format_table
from user_models import TUNING_MODELS

import pymc_reparam as pr
from pymc_reparam._compat.bambi import convert_results, get_pymc_model, is_bambi_model
from pymc_reparam.diagnostics.convergence import compute_r_hat_and_ess, flatten_variables

MODELS = TUNING_MODELS | HELD_OUT_MODELS | FALLBACK_MODELS
CONTENDERS = ("ours", "diag", "low_rank")
COLUMNS = ["model", "contender", "seed", "status", "seconds", "ess", "divergences", "megabytes"]
COLUMNS += ["sampler", "note", "means", "errors"]


def measure_run(name: str, contender: str, seed: int, timeout: float) -> dict:
    with measure_costs(timeout) as costs:
        model = MODELS[name]()
        pymc_model = get_pymc_model(model) if is_bambi_model(model) else model
        if contender == "ours":
            idata = pr.sample(model, cores=1, random_seed=seed, progressbar=False)
        else:
            # Bambi does not store the mean of each row either.
            omitted = model.family.likelihood.params if is_bambi_model(model) else ()
            kept = [x.name for x in pymc_model.free_RVs]
            kept += [x.name for x in pymc_model.deterministics if x.name not in omitted]
            compiled = nutpie.compile_pymc_model(pymc_model, var_names=kept)
            options = {"chains": 4, "cores": 1, "progress_bar": False, "save_warmup": False}
            idata = nutpie.sample(compiled, seed=seed, adaptation=contender, **options)
    if contender != "ours" and is_bambi_model(model):
        idata["posterior"] = idata.posterior.to_dataset()[kept]
        idata = convert_results(model, idata)
    names = [rv.name.removesuffix("_offset") for rv in pymc_model.free_RVs]
    draws = flatten_variables(idata.posterior.to_dataset(), names)[1]
    ess = np.nan_to_num(compute_r_hat_and_ess(draws)[1], nan=1.0)
    return costs | {
        "ess": float(ess.min()),
        "divergences": int(np.sum(idata.sample_stats.get("diverging", 0))),
        "sampler": idata.posterior.attrs.get("sampler", "nuts"),
        "means": json.dumps(draws.mean(axis=(1, 2)).tolist()),
        "errors": json.dumps((draws.std(axis=(1, 2)) / np.sqrt(ess)).tolist()),
    }


def compute_max_z_score(ours: pd.Series, peer: pd.Series) -> float:
    means, errors = (np.array([json.loads(x[key]) for x in (ours, peer)]) for key in COLUMNS[-2:])
    return float(np.max(np.abs(means[0] - means[1]) / np.hypot(*errors)))


def format_report(runs: pd.DataFrame) -> str:
    runs, rows, ratios = runs[runs["status"] == "done"], [], {}
    for name, own_runs in runs.assign(rate=runs["ess"] / runs["seconds"]).groupby(
        "model", sort=False
    ):
        medians = own_runs.groupby("contender").median(numeric_only=True)
        if "ours" not in medians.index:
            continue
        first = own_runs.groupby("contender").first()
        row = {"Model": f"`{name}`", "Sampler": first["sampler"]["ours"]}
        row |= {"Seconds": format_number(medians["seconds"]["ours"])}
        row |= {"ESS/s": format_number(medians["rate"]["ours"])}
        row |= dict.fromkeys(["Peer", "Peer ESS/s", "Ratio", "Divergences", "Largest z"], "")
        if len(medians) > 1:
            peer = medians["rate"].drop("ours").idxmax()
            ratios[name] = medians["rate"]["ours"] / medians["rate"][peer]
            row |= {
                "Peer": peer,
                "Peer ESS/s": format_number(medians["rate"][peer]),
                "Ratio": f"{format_number(ratios[name])}×",
                "Divergences": "{:.0f} / {:.0f}".format(*medians["divergences"][["ours", peer]]),
                "Largest z": f"{compute_max_z_score(first.loc['ours'], first.loc[peer]):.1f}",
            }
        rows.append(row)
    lines = [format_table(rows), ""]
    for label, group in {
        "Tuning": TUNING_MODELS,
        "Held out": HELD_OUT_MODELS,
        "Both": TUNING_MODELS | HELD_OUT_MODELS,
        "Near the fallback": FALLBACK_MODELS,
    }.items():
        if values := [ratio for name, ratio in ratios.items() if name in group]:
            mean, minimum = format_number(np.exp(np.log(values).mean())), format_number(min(values))
            lines.append(f"{label}: geometric mean {mean}× of {len(values)}, minimum {minimum}×")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(MODELS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=90, help="CPU seconds for each run")
    parser.add_argument("--csv", type=Path, default=Path("any_model.csv"))
    options = parser.parse_args()
    if not options.csv.exists():
        options.csv.write_text(",".join(COLUMNS) + "\n")
    recorded = set(pd.read_csv(options.csv)[COLUMNS[:3]].itertuples(index=False, name=None))
    preload_modules()
    for name in options.models or MODELS:
        # This reads the table, which is not timed.
        MODELS[name]()
        keys = [(name, x, seed) for x in options.contenders for seed in range(1, options.seeds + 1)]
        for key in (key for key in keys if key not in recorded):
            task = partial(measure_run, *key, options.timeout)
            if (run := run_in_fork(task))["filled_cache"]:
                run = run_in_fork(task)
            table = pd.DataFrame([dict(zip(COLUMNS, key)) | run], columns=COLUMNS)
            table.to_csv(options.csv, mode="a", header=False, index=False)
    runs = pd.read_csv(options.csv)
    print(format_report(runs))
    for run in runs[(runs["status"] != "done") | (runs["contender"] == "ours")].itertuples():
        if run.status != "done" or isinstance(run.note, str):
            print(f"{run.model}, {run.contender}, seed {run.seed}: {run.status}; {run.note}")


if __name__ == "__main__":
    main()
