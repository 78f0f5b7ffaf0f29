"""Time the path from a table to a design matrix, and fits with many levels or with smooths.

Usage: python benchmarks/designs.py [--csv FILE] [CASE ...]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import one_thread  # noqa: F401 - limits BLAS before NumPy is imported

# isort: split
import numpy as np
import pandas as pd
from markdown_table import format_number, format_table

import pymc_reparam as pr
from pymc_reparam.data.table import read_table
from pymc_reparam.formula.design import Design
from pymc_reparam.formula.parser import get_used_columns, parse_formula

MIN_SECONDS = 1.0
"""A case is repeated until it has used this much CPU time."""


def simulate_table(row_count: int, level_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    codes = rng.permutation(row_count) % level_count
    table = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=list("xzuvw"))
    table["f"] = np.array([f"level {index}" for index in range(level_count)])[codes]
    table["A"], table["B"] = rng.integers(0, 2, (2, row_count))
    predictor = rng.normal(0, 0.3, level_count)[codes] + 0.2 * table.x + 0.5 * np.sin(2 * table.z)
    table["gaussian"] = predictor + rng.normal(size=row_count)
    table["poisson"] = rng.poisson(np.exp(2 + predictor))
    return table


def build_design(formula: str, data: pd.DataFrame) -> None:
    terms = parse_formula(formula).terms
    table = read_table(data, get_used_columns(terms, list(data)))
    Design.fit_terms(terms, table, np.ones(len(table)))


def fit_model(formula: str, data: pd.DataFrame) -> None:
    model = pr.regression(formula, data, family=formula.split()[0])
    pr.sample(model, cores=1, random_seed=1, progressbar=False)


CASES: dict[str, tuple[Callable[[str, pd.DataFrame], None], str, int, int]] = {
    "design_2x2": (build_design, "y ~ A * B", 500, 10),
    "design_small": (build_design, "y ~ x * A + f + log(abs(z))", 500, 10),
    "design_tall": (build_design, "y ~ x + z + u + v + w + A * B + f", 10**6, 10),
    "design_tall_smooth": (build_design, "y ~ s(z)", 10**6, 10),
    "levels_100": (fit_model, "gaussian ~ x + f", 10**4, 100),
    "levels_1000": (fit_model, "gaussian ~ x + f", 10**4, 1000),
    "poisson_levels_100": (fit_model, "poisson ~ x + f", 10**4, 100),
    "poisson_levels_1000": (fit_model, "poisson ~ x + f", 10**4, 1000),
    "smooth_small": (fit_model, "poisson ~ s(x) + s(z) + f", 10**3, 10),
    "smooth_large": (fit_model, "poisson ~ s(x) + s(z) + f", 10**4, 10),
}


def run_case(name: str) -> dict:
    function, formula, row_count, level_count = CASES[name]
    function(formula, simulate_table(500, 10))  # Excludes the lazy imports.
    task, durations = partial(function, formula, simulate_table(row_count, level_count)), []
    while sum(durations) < MIN_SECONDS:
        start = time.process_time()
        # The process clock is too coarse for a single call on a small table.
        repeat_count = 100 if function is build_design and row_count < 10**4 else 1
        for _ in range(repeat_count):
            task()
        durations.append(time.process_time() - start)
    milliseconds = 1000 * np.median(durations) / repeat_count
    return {"case": name, "rows": row_count, "levels": level_count, "CPU ms": milliseconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default all")
    parser.add_argument("--csv", type=Path, default=Path("benchmark_designs.csv"))
    arguments, rows = parser.parse_args(), []
    for name in arguments.cases or CASES:
        run = run_case(name)
        pd.DataFrame([run]).to_csv(
            arguments.csv, mode="a", header=not arguments.csv.exists(), index=False
        )
        rows.append(
            {key: str(x) for key, x in run.items()} | {"CPU ms": format_number(run["CPU ms"])}
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
