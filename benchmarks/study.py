"""CPU time for one replicate of a study. PYTHONPATH may name another version of the package.

`factorial` and `gaussian` are 2 x 2 trials of 500 rows at the defaults. `article` is the factorial
article's study, with compilation; `article_jags` is the same in JAGS.
"""

import one_thread  # noqa: F401

# isort: split
import argparse
import subprocess
from functools import partial
from pathlib import Path
from runpy import run_path
from statistics import mean
from time import process_time

import pandas as pd
from markdown_table import format_number, format_table

import pymc_reparam as pr

DIRECTORY = Path(__file__).parent
COEFFICIENTS = {"Intercept": -0.8, "A": 0.5, "B": 0.9, "A:B": -0.3}


def time_replicates(run_study, replicates: int) -> float:
    start = process_time()
    study = run_study(replicates=replicates, cores=1, progressbar=False)
    seconds = process_time() - start
    assert study["error"].isna().all(), study["error"].dropna().iloc[0]
    return seconds / replicates


def time_factorial(replicates: int, family: str = "bernoulli", **parameters: float) -> float:
    def simulate_trial(rng):
        options = {"rows": 500, "family": family, "random_seed": rng}
        return pr.simulate_factorial(COEFFICIENTS, **options, **parameters)

    models = {"factorial": partial(pr.factorial, outcome="Y", factors=["A", "B"], family=family)}
    run_study = partial(pr.run_study, simulate_trial, models, random_seed=1)
    time_replicates(run_study, 1)  # Excludes the imports.
    return time_replicates(run_study, replicates)


def time_article(replicates: int) -> float:
    script = run_path(str(DIRECTORY.parent / "examples" / "studies" / "article_study.py"))
    return time_replicates(script["run_article_study"], replicates)


def time_article_in_jags(replicates: int) -> float:
    """This needs R with rjags and posterior."""
    output = subprocess.check_output(["Rscript", DIRECTORY / "study.R", str(replicates)], text=True)
    return mean(map(float, output.split()))


CASES = {
    "factorial": (time_factorial, 200),
    "gaussian": (partial(time_factorial, family="gaussian", sigma=1), 200),
    "article": (time_article, 500),
    "article_jags": (time_article_in_jags, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default, factorial")
    parser.add_argument("--replicates", type=int, help="by default, each case has its own")
    parser.add_argument("--csv", type=Path, default=Path("benchmark_studies.csv"))
    options = parser.parse_args()
    rows = []
    for case in options.cases or ["factorial"]:
        time_case, default_replicates = CASES[case]
        replicates = options.replicates or default_replicates
        milliseconds = 1000 * time_case(replicates)
        row = {"Case": case, "Replicates": replicates}
        record = pd.DataFrame([row | {"CPU ms": milliseconds, "Source": Path(pr.__file__).parent}])
        record.to_csv(options.csv, mode="a", header=not options.csv.exists(), index=False)
        rows.append(row | {"CPU ms a replicate": format_number(milliseconds)})
    print(format_table(rows))


if __name__ == "__main__":
    main()
