"""Effective draws per CPU second, from the table to the draws, here and in the peers.

Each run is a fresh process with one thread and its imports done. Runs that the CSV file already
holds are not repeated. Needs Linux. To compare with another version of the package:

    python benchmarks/run.py --case logistic_2x2 --peers
    PYTHONPATH=other/source/tree python benchmarks/run.py --case logistic_2x2 --peers

The second command records its runs as `baseline`.
"""

import one_thread  # noqa: F401

# isort: split
import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import contenders
import isolation
import pandas as pd
import r_peers
import tables
from cases import CASES, SUITES
from contenders import BASELINE, OURS
from posteriors import CHAINS
from r_peers import R_PEERS, RSTANARM
from records import EMPTY, FILLING, NO_COMPILER, WARM, Records
from report import add_agreement, could_exceed, format_report

PACKAGE = contenders.get_imported_contender()
PEERS = [name for name in (*contenders.CONTENDERS, *R_PEERS) if name not in (OURS, BASELINE)]
MAX_SLOWDOWN = 3
"""A peer that is this many times slower than the best one is not repeated."""


@dataclass(frozen=True)
class CaseRunner:
    case: str
    records: Records
    timeout: float

    def read_runs(self, contender: str) -> pd.DataFrame:
        runs = self.records.read_case(self.case)
        return runs[runs["contender"] == contender]

    def record_run(
        self, contender: str, seed: int, cache: str = WARM, chains: int = CHAINS
    ) -> None:
        """Measure one run and append it, unless the file already holds it."""
        earlier = self.read_runs(contender)
        if (seed, cache, chains) in zip(earlier["seed"], earlier["cache"], earlier["chains"]):
            return
        job = (self.case, contender, seed, self.timeout, chains)
        if contender in R_PEERS:
            run = r_peers.measure_run(*job)
        elif cache == WARM and contender == PACKAGE:
            run = isolation.run_in_interpreter([sys.executable, contenders.__file__], *job)
        elif cache == WARM:
            run = isolation.run_in_fork(partial(contenders.measure_run, *job))
        else:
            script = [contenders.__file__]
            run = isolation.run_with_empty_cache(script, *job, has_compiler=cache == EMPTY)
        if run.get("filled_cache") and earlier.empty:
            cache = FILLING
        key = {"case": self.case, "contender": contender, "cache": cache, "seed": seed}
        self.records.append_run(key | run | {"chains": chains, "timeout": self.timeout})
        outcome = f"ESS {run['ess']:.0f} in {run['seconds']:.3g} s" if "ess" in run else ""
        print(*key.values(), run["status"], outcome, run.get("note", ""), file=sys.stderr)

    def repeat_run(self, contender: str, seed: int) -> None:
        """Run another seed, unless the first one failed or timed out on a warm cache."""
        runs = self.read_runs(contender)
        chains = int(runs["chains"].min())
        first = runs[(runs["cache"] == WARM) & (runs["seed"] == 1) & (runs["chains"] == chains)]
        if (first["status"] == "done").all():
            self.record_run(contender, seed, chains=chains)

    def rank_peers(self, peers: list[str]) -> pd.Series:
        """Return the rates of the competitive peers, highest first.

        A run that filled the cache is ranked without four fifths of its compile time.
        """
        runs = add_agreement(self.records.read_case(self.case))
        runs = runs[runs["contender"].isin(peers) & runs["cache"].isin([WARM, FILLING])]
        has_warm_run = runs["contender"].isin(runs["contender"][runs["cache"] == WARM])
        is_current = (runs["cache"] == WARM) | ~has_warm_run
        runs = runs[runs["agrees"] & runs["rate"].notna() & is_current]
        fraction = (runs["compile_seconds"] / runs["seconds"]).where(runs["cache"] == FILLING)
        warm_rates = runs["rate"] / (1 - 0.8 * fraction.fillna(0).clip(0, 1))
        ranked = warm_rates.groupby(runs["contender"]).max().sort_values(ascending=False)
        return ranked[ranked * MAX_SLOWDOWN >= runs["rate"].max()]


def run_case(case: str, records: Records, options: argparse.Namespace) -> None:
    runner = CaseRunner(case, records, options.timeout)
    unsupported = RSTANARM if CASES[case].family == "student_t" else ()
    peers = [peer for peer in options.peers if peer not in unsupported]
    for contender in [PACKAGE, *peers]:
        if runner.read_runs(contender).empty:
            runner.record_run(contender, 1)
    for peer in peers:
        # A timeout gives no ESS, so a peer that may still be the best is measured on one chain.
        if could_exceed(runner.read_runs(peer), runner.rank_peers(peers).max()):
            runner.record_run(peer, 1, chains=1)
    for seed in range(1, options.seeds + 1):
        runner.repeat_run(PACKAGE, seed)
        for peer in peers:
            if peer in runner.rank_peers(peers):
                runner.repeat_run(peer, seed)
    if options.cold:
        compiling = [peer for peer in runner.rank_peers(peers).index if peer not in R_PEERS]
        for seed in range(1, options.cold_seeds + 1):
            runner.record_run(PACKAGE, seed, NO_COMPILER)
            for contender in [PACKAGE, *compiling[:1]]:
                runner.record_run(contender, seed, EMPTY)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=[], help="by default, headline")
    add("--case", nargs="+", choices=CASES, default=[], metavar="NAME")
    default_peers = sorted(set(PEERS) - {"hand_qr", "hand_short", "rstanarm_rows"})
    add("--peers", nargs="*", choices=PEERS, default=default_peers, help="none runs only ours")
    add("--seeds", type=int, default=3)
    add("--limit", dest="timeout", type=float, default=60, help="CPU seconds for one run")
    add("--cold", action="store_true", help="ours and the best compiling peer, on an empty cache")
    add("--cold-seeds", type=int, default=1)
    add("--csv", type=Path, default=Path("benchmark_runs.csv"))
    choices = [OURS, BASELINE, *PEERS]
    add("--redo", nargs="*", choices=choices, help="delete these runs first; by default ours")
    add("--report", action="store_true", help="run nothing, and print what the file holds")
    add("--jobs", type=int, default=1, help="cases at a time")
    return parser.parse_args()


def _drop_unavailable(names: list[str], missing: set[str], reason: str) -> list[str]:
    for name in sorted(missing.intersection(names)):
        print(f"{name} is skipped: {reason}.", file=sys.stderr)
    return [name for name in names if name not in missing]


def main() -> None:
    options = parse_arguments()
    suites = options.suite or ["headline"] * (not options.case)
    cases = list(dict.fromkeys([*(case for s in suites for case in SUITES[s]), *options.case]))
    if not tables.DIAMONDS.exists():
        cases = _drop_unavailable(cases, {"diamonds"}, "set DIAMONDS_CSV to posteriordb's data")
    if find_spec("bambi") is None:
        options.peers = _drop_unavailable(options.peers, {"bambi"}, "it is not installed")
    if set(options.peers) & set(R_PEERS) and (missing := r_peers.find_unavailable()):
        reason = "it needs R with jsonlite, and rjags or rstanarm"
        options.peers = _drop_unavailable(options.peers, missing, reason)
    records = Records(options.csv)
    if options.redo is not None:
        records.delete_runs(options.redo or [PACKAGE], cases)
    if not options.report:
        if "bambi" in options.peers:
            import_module("bambi")
        isolation.preload_modules()
        with ProcessPoolExecutor(options.jobs, get_context("fork")) as pool:
            list(pool.map(partial(run_case, records=records, options=options), cases))
    print(format_report({case: records.read_case(case) for case in cases}, R_PEERS))


if __name__ == "__main__":
    main()
